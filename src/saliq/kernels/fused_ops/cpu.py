"""The fused ops in `cpu.c` and `cpu_delta.c`."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from saliq.core.devices import has_fast_bfloat16
from saliq.core.native import load_library
from saliq.kernels.cpu import graph, matmul
from saliq.kernels.fused_ops.settings import (
    AttentionSpec,
    DeltaSpec,
    DeltaWeights,
    MixtureOps,
    Norm,
    Rotation,
    Rows,
)

SOURCE = Path(__file__).with_suffix(".c")
DELTA_SOURCE = SOURCE.with_name("cpu_delta.c")

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_WIDEST_VECTOR = 16
_FINALISTS = 32


class _Norm(ctypes.Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float), ("offset", c_float))


class _Heads(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("queries", "keys", "width", "window")),
        *((name, c_int64) for name in ("place", "kv_group", "kv_groups", "is_fp8", "is_latent")),
        *((name, c_float) for name in ("scale", "softcap")),
        *((name, _Norm) for name in ("query_norm", "key_norm")),
        ("sinks", c_void_p),
    )


class _DeltaLayer(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("key_heads", "value_heads", "key_dim", "value_dim", "taps")),
        *((name, c_int64) for name in ("slots", "slot_width", "cell_bytes", "cells_per_page")),
        ("first_cell", c_int64),
        *((name, c_int64 * 6) for name in ("starts", "strides")),
        *((name, c_void_p) for name in ("convolution", "log_rates", "step_biases", "gains")),
        ("epsilon", c_float),
    )


def _described(norm: Norm | None) -> tuple[int, float, float]:
    return (0, 0, 0) if norm is None else (norm.weight.data_ptr(), norm.epsilon, norm.offset)


class NativeOps:
    name = "C"
    mixture: MixtureOps | None = None  # A CPU takes experts one by one.

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._library, self._dtype, self._team = library, _DTYPES.index(dtype), matmul.team()
        # PyTorch's products are slow for few rows, but may have bfloat16 instructions for more.
        is_native = dtype == torch.bfloat16 and has_fast_bfloat16(torch.device("cpu"))
        self._streamed_rows = 3 if is_native else 32
        pointer, size, threads = c_void_p, c_int64, (c_void_p, c_int)
        library.normalize.argtypes = (c_int, pointer, c_float, c_float, *[pointer] * 4, size, size)
        library.gate.argtypes = (c_int, c_int, pointer, pointer, size, size)
        library.attend.argtypes = (c_int, *[pointer] * 4, size, size, *[pointer] * 3, *threads)
        library.multiply.argtypes = (c_int, *[pointer] * 3, *[size] * 3, *threads)

    def normalize(self, x: Tensor, norm: Norm, addend: Tensor | None) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        addend = None if addend is None else addend.contiguous()
        sums, out = x if addend is None else torch.empty_like(x), torch.empty_like(x)
        added = None if addend is None else addend.data_ptr()
        tensors = x.data_ptr(), added, sums.data_ptr(), out.data_ptr()
        sizes = x.numel(), x.shape[-1]
        graph.call(self._library.normalize, self._dtype, *_described(norm), *tensors, *sizes)
        return sums, out

    def gate(self, both: Tensor, activation: int) -> Tensor:
        both, width = both.contiguous(), both.shape[-1] // 2
        out = both.new_empty((*both.shape[:-1], width))
        tensors = both.data_ptr(), out.data_ptr()
        graph.call(self._library.gate, self._dtype, activation, *tensors, out.numel(), width)
        return out

    def attend(
        self, qkv: Tensor, rotation: Rotation | None, heads: AttentionSpec, rows: Rows
    ) -> Tensor:
        qkv, h = qkv.contiguous(), heads
        out = qkv.new_empty((*qkv.shape[:-1], h.num_heads * h.head_dim))
        described = _Heads(
            h.num_heads, h.num_kv_heads, h.head_dim, h.window,
            h.place, h.kv_group, h.kv_groups, rows.is_fp8, h.latent_dim > 0,
            h.scale, h.softcap, _described(h.query_norm), _described(h.key_norm),
            None if h.sinks is None else h.sinks.data_ptr(),
        )  # fmt: skip
        rotary = 0, 0, 0
        if rotation is not None:
            cosines, sines = rotation[0].contiguous(), rotation[1].contiguous()
            rotary = cosines.data_ptr(), sines.data_ptr(), cosines.shape[-1]
        graph.call(
            self._library.attend, self._dtype, ctypes.byref(described), qkv.data_ptr(), *rotary,
            rows.table.shape[1], rows.table.data_ptr(), rows.pages.data_ptr(), out.data_ptr(),
            self._team, torch.get_num_threads(),
        )  # fmt: skip
        if h.latent_dim:
            return out.unflatten(-1, (h.num_heads, -1))[..., : h.latent_dim].flatten(-2)
        return out

    @cached_property
    def _recur(self) -> Any:
        """Few models need it, so it is built apart."""
        if (library := load_library(DELTA_SOURCE)) is None:
            raise RuntimeError(f"{DELTA_SOURCE.name} did not compile")
        library.recur.argtypes = (c_int, *[c_void_p] * 7, c_int64, c_void_p, c_int)
        return library.recur

    def recur(
        self, wide: Tensor, narrow: Tensor, spec: DeltaSpec, weights: DeltaWeights, rows: Rows
    ) -> Tensor:
        assert rows.spans is not None
        wide, narrow, s = wide.contiguous(), narrow.contiguous(), spec
        out = wide.new_empty((*wide.shape[:-1], s.value_heads * s.value_dim))
        described = _DeltaLayer(
            s.key_heads, s.value_heads, s.key_dim, s.value_dim, s.taps, s.slots, s.slot_width,
            s.cell_bytes, s.cells_per_page(rows.is_fp8), s.first_cell,
            *s.places(weights.is_interleaved), *(one.data_ptr() for one in weights.tensors),
            weights.epsilon,
        )  # fmt: skip
        tensors = wide, narrow, out, rows.table[1], rows.spans, rows.pages
        graph.call(
            self._recur, self._dtype, ctypes.byref(described), *(t.data_ptr() for t in tensors),
            rows.spans.shape[1], self._team, torch.get_num_threads(),
        )  # fmt: skip
        return out

    def rescore(self, logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        finalists = logits.topk(min(_FINALISTS, len(weight)), sorted=False).indices
        theirs = (weight[finalists] * x[..., None, :]).sum(-1)
        return logits.scatter_(-1, finalists, theirs if bias is None else theirs + bias[finalists])

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        outputs, inputs = weight.shape
        rows = x.numel() // inputs
        fits = weight.is_contiguous() and x.shape[-1] == inputs and inputs % _WIDEST_VECTOR == 0
        if not fits or (rows > self._streamed_rows and x.dtype == weight.dtype):
            return torch.nn.functional.linear(x, weight.to(x.dtype), bias)
        wide = x.float().contiguous()
        out = wide.new_empty((*x.shape[:-1], outputs))
        tensors = weight.data_ptr(), wide.data_ptr(), out.data_ptr()
        threads = self._team, torch.get_num_threads()
        sizes = rows, outputs, inputs
        graph.call(self._library.multiply, _DTYPES.index(weight.dtype), *tensors, *sizes, *threads)
        return (out if bias is None else out.add_(bias)).to(x.dtype)


def native_ops(dtype: torch.dtype) -> NativeOps | None:
    # If the products cannot be built, that has had its notice, and one is enough.
    library = load_library(SOURCE) if dtype in _DTYPES and load_library(matmul.SOURCE) else None
    return None if library is None else NativeOps(library, dtype)
