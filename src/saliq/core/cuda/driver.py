"""The few calls to the CUDA driver that loading and launching a kernel take."""

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

import torch

from saliq.core.torch_compat import current_stream_handle

# Values of the driver's enumerations.
_OUT_OF_MEMORY = 2
_REGISTERS, _MAX_DYNAMIC_SHARED_BYTES, _SHARED_CARVEOUT = 4, 8, 9
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6
_UINT16, _SWIZZLE_128_BYTES, _L2_PROMOTION_128_BYTES = 1, 3, 2

TENSOR_MAP_BYTES = 128


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{name} failed: {(text.value or b'unknown error').decode()}")


@functools.cache
def _context(device: int) -> c_void_p:
    handle, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(handle), device)
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


def _call_on(device: int, name: str, *arguments: Any) -> None:
    """The calling thread may have another device current, or none."""
    _call("cuCtxPushCurrent_v2", _context(device))
    try:
        _call(name, *arguments)
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


class Function:
    """A kernel whose one parameter is a structure. It stays loaded for the life of the process."""

    def __init__(self, code: bytes, name: str, device: int, shared_limit: int) -> None:
        module, registers = c_void_p(), c_int()
        self.device, self._handle = device, c_void_p()
        _call_on(device, "cuModuleLoadData", byref(module), code)
        _call_on(device, "cuModuleGetFunction", byref(self._handle), module, name.encode())
        # Kernels that divide shared memory and cache differently cannot share a multiprocessor.
        for attribute, value in (_MAX_DYNAMIC_SHARED_BYTES, shared_limit), (_SHARED_CARVEOUT, 100):
            _call_on(device, "cuFuncSetAttribute", self._handle, attribute, value)
        _call_on(device, "cuFuncGetAttribute", byref(registers), _REGISTERS, self._handle)
        self.registers = registers.value

    def launcher(
        self, blocks: int, threads: int, shared_bytes: int, cluster: int, may_start_early: bool
    ) -> Callable[[bytes], None]:
        """What launches this on PyTorch's current stream, given the structure's bytes."""
        device, handle = self.device, self._handle

        @functools.lru_cache(maxsize=64)
        def configuration(stream: int, is_early: bool) -> _Configuration:
            listed = []
            if cluster > 1:
                listed.append(_Attribute(_CLUSTER_DIMENSION, (cluster, 1, 1)))
            if is_early:
                listed.append(_Attribute(_PROGRAMMATIC_SERIALIZATION, (1,)))
            array = (_Attribute * 2)(*listed)
            shape = (blocks, 1, 1), (threads, 1, 1)
            return _Configuration(*shape, shared_bytes, stream, array, len(listed))

        def launch(arguments: bytes) -> None:
            # Outside a graph the host is the slower side, and the kernel before may be the one
            # that packs the weights.
            is_early = may_start_early and torch.cuda.is_current_stream_capturing()
            chosen = configuration(current_stream_handle(device), is_early)
            parameters = byref(c_char_p(arguments))
            _call_on(device, "cuLaunchKernelEx", byref(chosen), handle, parameters, None)

        return launch


@functools.lru_cache(maxsize=1024)
def tensor_map(device: int, address: int, rows: int, columns: int, box_rows: int) -> bytes:
    """Describes a 16-bit matrix to Hopper's copy engine, in swizzled boxes of 64 columns."""
    buffer = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % TENSOR_MAP_BYTES
    matrix = (_UINT16, 2, c_void_p(address), (c_uint64 * 2)(columns, rows))
    strides = ((c_uint64 * 1)(2 * columns), (c_uint * 2)(64, box_rows), (c_uint * 2)(1, 1))
    modes = (0, _SWIZZLE_128_BYTES, _L2_PROMOTION_128_BYTES, 0)
    _call_on(device, "cuTensorMapEncodeTiled", c_void_p(aligned), *matrix, *strides, *modes)
    return ctypes.string_at(aligned, TENSOR_MAP_BYTES)
