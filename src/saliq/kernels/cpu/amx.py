"""The kernel in `amx.c`, for prompts and batches on processors with matrix tiles."""

import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from saliq.core import torch_compat
from saliq.core.native import load_library
from saliq.kernels.cpu import graph, matmul
from saliq.kernels.layouts import INTERLEAVED
from saliq.kernels.spec import Candidate, Kernel, MatmulSpec, Multiply
from saliq.kernels.weight import KernelWeight

SOURCE = Path(__file__).with_suffix(".c")
# The inputs that a tile takes at a time.
STEP = 32
# Up to these rows, rebuilding the weights as bfloat16 costs more than the tiles save.
VECTOR_ROWS = 16


class _Plan(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("rows", "out_features", "in_features", "group_width")),
        *((name, c_int64) for name in ("bfloat_steps", "bfloat_values")),
        ("team", c_void_p),
    )


@functools.cache
def _may_use_tiles() -> bool:
    return torch_compat.request_amx()


def library() -> ctypes.CDLL | None:
    """`None` without the tiles, or with a compiler that is too old to know them."""
    # If the other products cannot be built, that has had its notice, and one is enough.
    built = load_library(SOURCE) if _may_use_tiles() and load_library(matmul.SOURCE) else None
    return built if built and c_int.in_dll(built, "has_tiles") else None


def product(built: ctypes.CDLL, spec: MatmulSpec) -> Multiply:
    function, outputs = built.multiply, spec.out_features
    function.argtypes = (ctypes.POINTER(_Plan), *[c_void_p] * 4, c_int, c_void_p, c_void_p)
    function.restype = matmul.require_memory
    is_bfloat = spec.dtype == torch.bfloat16
    shape = (spec.rows, outputs, spec.in_features, spec.group_width)
    plan = _Plan(*shape, spec.step_dtype == torch.bfloat16, is_bfloat, matmul.team())

    def multiply(x: Tensor, weight: KernelWeight, bias: Tensor | None) -> Tensor:
        inputs = (x if is_bfloat else x.float()).contiguous()
        result = inputs.new_empty((*x.shape[:-1], outputs))
        bias = None if bias is None else bias.float().contiguous()
        tensors = (tensor.data_ptr() for tensor in (*weight.tensors, result))
        added = None if bias is None else bias.data_ptr()
        graph.call(function, plan, *tensors, torch.get_num_threads(), inputs.data_ptr(), added)
        return result.to(x.dtype)

    return multiply


def candidates(spec: MatmulSpec) -> Iterator[Candidate]:
    fits = (
        (spec.layout, spec.device.type, spec.step_dtype.itemsize) == (INTERLEAVED, "cpu", 2)
        and spec.rows > VECTOR_ROWS
        and spec.group_width % 8 == 0
        and spec.in_features % STEP == 0
    )
    # Bfloat16 is finer than the 8 bits to which wider activations would otherwise be rounded.
    is_large = spec.out_features * spec.in_features >= matmul.ROUNDED_WEIGHTS
    is_fine = spec.dtype == torch.bfloat16 or (is_large and not spec.exact)
    if fits and is_fine and (built := library()):
        yield Candidate("AMX", lambda: Kernel("cpu-amx", product(built, spec)))
