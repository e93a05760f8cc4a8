"""The C kernels in `matmul.c`: which one suits a matmul, and the threads that run them."""

import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_uint, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from saliq.core import torch_compat
from saliq.core.devices import has_fast_bfloat16
from saliq.core.native import load_library, run_split
from saliq.kernels import dequant_matmul
from saliq.kernels.bit_widths import fewest_inputs
from saliq.kernels.cpu import graph
from saliq.kernels.layouts import PANEL
from saliq.kernels.spec import Candidate, Kernel, MatmulSpec, Multiply
from saliq.kernels.weight import KernelWeight

SOURCE = Path(__file__).with_suffix(".c")
BLOCK = 32
# A smaller weight is always multiplied exactly: rounding would save only microseconds.
ROUNDED_WEIGHTS = 1 << 18
# Past these rows, expanding the weight for the BLAS wins: in float32, and with AMX in bfloat16.
EXACT_ROWS, AMX_ROWS = 128, 96
# Below this many multiplications, waking threads costs more than it saves.
_THREAD_WORK = 1 << 19

_Work = ctypes.CFUNCTYPE(None, c_void_p)


class _Plan(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "out_features", "in_features", "group_width")),
        *((name, c_int64) for name in ("bfloat_steps", "bfloat_values", "rounded")),
        ("team", c_void_p),
    )


@ctypes.CFUNCTYPE(None, _Work, c_void_p, c_uint, c_uint)
def _python_team(work: "ctypes._CFunctionType", job: int, threads: int, _flags: int) -> None:
    run_split(lambda _start, _stop: work(job), threads)


@functools.cache
def team() -> c_void_p:
    """PyTorch's own workers spin between operations, so other threads would compete with them."""
    return torch_compat.openmp_parallel() or ctypes.cast(_python_team, c_void_p)


def require_memory(has_succeeded: int) -> None:
    if not has_succeeded:
        raise MemoryError("There is no memory left for the inputs of a product.")


@functools.cache
def _declared(library: ctypes.CDLL) -> ctypes.CDLL:
    common: list[Any] = [ctypes.POINTER(_Plan), *[c_void_p] * 4, c_int]
    library.multiply.argtypes = (*common, c_void_p, c_void_p)
    library.multiply.restype = require_memory
    library.expand.argtypes, library.expand.restype = (*common, c_int64), None
    return library


def _plan(spec: MatmulSpec, rounded: bool = False) -> _Plan:
    shape = (spec.rows, spec.out_features, spec.in_features, spec.group_width)
    dtypes = (spec.step_dtype, spec.dtype)
    return _Plan(*shape, *(dtype == torch.bfloat16 for dtype in dtypes), rounded, team())


def _value_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 else dtype


def product(library: ctypes.CDLL, spec: MatmulSpec, rounded: bool) -> Multiply:
    function, plan = _declared(library).multiply, _plan(spec, rounded)
    dtype, outputs = _value_dtype(spec.dtype), spec.out_features
    is_shared = spec.rows * outputs * spec.in_features >= _THREAD_WORK and outputs > PANEL

    def multiply(x: Tensor, weight: KernelWeight, bias: Tensor | None) -> Tensor:
        inputs = (x if x.dtype == dtype else x.to(dtype)).contiguous()
        result = inputs.new_empty((*x.shape[:-1], outputs))
        bias = None if bias is None else bias.float().contiguous()
        words, steps, zeros = weight.tensors
        # All threads or one: a team of another size would make OpenMP retire the spare ones.
        threads = torch.get_num_threads() if is_shared else 1
        tensors = (words.data_ptr(), steps.data_ptr(), zeros.data_ptr(), result.data_ptr())
        added = None if bias is None else bias.data_ptr()
        graph.call(function, plan, *tensors, threads, inputs.data_ptr(), added)
        return result if x.dtype == dtype else result.to(x.dtype)

    return multiply


def expand(library: ctypes.CDLL, weight: KernelWeight, dtype: torch.dtype) -> Tensor:
    spec = MatmulSpec.of(weight, 1, dtype)
    # A little more than a row keeps a panel's rows from sharing a few cache sets.
    stride = spec.panels * PANEL + 32
    dense = weight.tensors[0].new_empty(weight.in_features, stride, dtype=_value_dtype(dtype))
    threads = torch.get_num_threads() if dense.numel() >= _THREAD_WORK else 1
    pointers = (tensor.data_ptr() for tensor in (*weight.tensors, dense))
    _declared(library).expand(_plan(spec), *pointers, threads, stride)
    return dense.T[: weight.out_features].to(dtype)


def can_round(library: ctypes.CDLL) -> bool:
    return bool(c_int.in_dll(library, "can_round"))


def _best(library: ctypes.CDLL, spec: MatmulSpec) -> Kernel:
    expander = functools.partial(expand, library)
    rounds = (
        not spec.exact
        and can_round(library)
        and spec.group_width % BLOCK == 0
        and spec.out_features * spec.in_features >= ROUNDED_WEIGHTS
    )
    is_bfloat = spec.dtype == torch.bfloat16 and has_fast_bfloat16(spec.device)
    if is_bfloat and spec.rows > AMX_ROWS and (not rounds or torch_compat.cpu_has_amx()):
        working_dtype = torch.bfloat16
    elif not rounds and spec.rows > EXACT_ROWS:
        working_dtype = torch.float32
    else:
        name = "cpu-int8" if rounds else "cpu-exact"
        return Kernel(name, product(library, spec, rounds), expander)
    multiply = functools.partial(dequant_matmul.multiply, expander, dtype=working_dtype)
    return Kernel("cpu-dequant", multiply, expander)


def candidates(spec: MatmulSpec) -> Iterator[Candidate]:
    width, bits = spec.group_width, spec.bits
    fits = width % fewest_inputs(bits) == 0 and spec.step_dtype.itemsize == 2
    if fits and (library := load_library(SOURCE, *([] if bits == 4 else [f"BITS={bits}"]))):
        yield Candidate("C", functools.partial(_best, library, spec))
