"""Triton kernels for `records`. They take any dtype, on any GPU."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from saliq.kernels.layouts import PANEL
from saliq.kernels.records import CHUNK, LAYOUTS, span
from saliq.kernels.spec import MatmulSpec, Multiply
from saliq.kernels.triton.unpacking import record_weights
from saliq.kernels.weight import KernelWeight

_PANEL, _CHUNK = tl.constexpr(PANEL), tl.constexpr(CHUNK)
# Programs wanted on each multiprocessor before the inputs are no longer split.
_OCCUPANCY = 4
_MAX_SPLIT = 8


@triton.jit
def _find_rows(
    bounds: tl.tensor,
    tile: tl.tensor,
    rows: int,
    experts: int,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert, first row and end of its rows, when each expert's rows have their own tiles."""
    each = tl.arange(0, EXPERTS)
    firsts = tl.minimum(tl.maximum(tl.load(bounds + tl.minimum(each, experts)), 0), rows)
    ends = tl.minimum(tl.maximum(tl.load(bounds + tl.minimum(each + 1, experts)), firsts), rows)
    own = ((ends - firsts + ROWS - 1) // ROWS).to(tl.int32)
    within = tile - (tl.cumsum(own, 0) - own)
    found = (within >= 0) & (within < own)
    return (
        tl.sum(tl.where(found, each, 0)),
        tl.sum(tl.where(found, firsts + within * ROWS, 0)),
        tl.sum(tl.where(found, ends, 0)),
    )


@triton.jit(do_not_specialize=["rows", "experts", "row_tiles"])
def _product(
    x: tl.tensor,
    records: tl.tensor,
    divisors: tl.tensor,
    bias: tl.tensor,
    bounds: tl.tensor,
    result: tl.tensor,
    rows: int,
    experts: int,
    row_tiles: int,
    in_features: int,
    out_features: int,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BITS: tl.constexpr,
    IS_FLOAT: tl.constexpr,
    SPAN: tl.constexpr,
    STEP_BYTES: tl.constexpr,
    BFLOAT_STEPS: tl.constexpr,
) -> None:
    """Writes `result[split, rows, out]`. A program has one panel, and one split of the inputs."""
    tile, panel = tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles
    split, splits = tl.program_id(1), tl.num_programs(1)
    if bounds is None:
        expert, first, end = 0, tile.to(tl.int64) * ROWS, rows
    else:
        expert, first, end = _find_rows(bounds, tile, rows, experts, ROWS, EXPERTS)
    if first >= end:
        return
    own_rows = first + tl.arange(0, ROWS)
    chunks = tl.cdiv(in_features, _CHUNK)
    stored = expert * tl.cdiv(out_features, _PANEL) + panel

    sums = tl.zeros((_PANEL, ROWS), tl.float32)
    for chunk in range(chunks * split // splits, chunks * (split + 1) // splits):
        inputs = chunk * _CHUNK + tl.arange(0, _CHUNK)
        inside = (own_rows < end)[None, :] & (inputs < in_features)[:, None]
        values = tl.load(x + own_rows[None, :] * in_features + inputs[:, None], inside, 0.0)
        weights = record_weights(
            records, divisors, stored, chunk, in_features,
            BITS, IS_FLOAT, SPAN, STEP_BYTES, BFLOAT_STEPS,
        )  # fmt: skip
        sums = tl.dot(weights.to(values.dtype), values, sums, input_precision="ieee")

    outputs = panel * _PANEL + tl.arange(0, _PANEL)
    if bias is not None:
        biased = tl.where(split == 0, out_features, 0)
        sums += tl.load(bias + outputs, outputs < biased, 0.0).to(tl.float32)[:, None]
    places = (split * rows + own_rows)[None, :] * out_features + outputs[:, None]
    tl.store(result + places, sums, (own_rows < end)[None, :] & (outputs < out_features)[:, None])


@triton.jit
def _expand(
    records: tl.tensor,
    divisors: tl.tensor,
    dense: tl.tensor,
    in_features: int,
    out_features: int,
    BITS: tl.constexpr,
    IS_FLOAT: tl.constexpr,
    SPAN: tl.constexpr,
    STEP_BYTES: tl.constexpr,
    BFLOAT_STEPS: tl.constexpr,
) -> None:
    chunks = tl.cdiv(in_features, _CHUNK)
    panel, chunk = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    outputs = panel.to(tl.int64) * _PANEL + tl.arange(0, _PANEL)[:, None]
    inputs = chunk * _CHUNK + tl.arange(0, _CHUNK)[None, :]
    inside = (outputs < out_features) & (inputs < in_features)
    weights = record_weights(
        records, divisors, panel, chunk, in_features, BITS, IS_FLOAT, SPAN, STEP_BYTES, BFLOAT_STEPS
    )
    tl.store(dense + outputs * in_features + inputs, weights, inside)


def _tensors(weight: KernelWeight) -> tuple[Tensor | None, ...]:
    return (*weight.tensors, None)[:2]


def _description(weight: KernelWeight) -> dict[str, int]:
    return {
        "in_features": weight.in_features,
        "out_features": weight.out_features,
        "BITS": weight.bits,
        "IS_FLOAT": LAYOUTS[weight.layout].elements is not None,
        "SPAN": span(weight.group_width, weight.in_features),
        "STEP_BYTES": weight.step_dtype.itemsize,
        "BFLOAT_STEPS": weight.step_dtype == torch.bfloat16,
    }


def expand(weight: KernelWeight, dtype: torch.dtype) -> Tensor:
    codes = weight.tensors[0]
    dense = codes.new_empty(weight.out_features, weight.in_features, dtype=dtype)
    programs = len(codes) * triton.cdiv(weight.in_features, CHUNK)
    with torch.cuda.device_of(codes):
        _expand[(programs,)](*_tensors(weight), dense, **_description(weight))
    return dense


def _multiply(
    spec: MatmulSpec, height: int, split: int, x: Tensor, weight: KernelWeight, extra: Tensor | None
) -> Tensor:
    rows, experts, row_tiles = spec.rows, spec.experts, spec.row_tiles(height)
    extra = None if extra is None else extra.contiguous()
    allocate = x.new_zeros if experts else x.new_empty
    shape = (*x.shape[:-1], weight.out_features)
    result = allocate((split, *shape), dtype=torch.float32) if split > 1 else allocate(shape)
    with torch.cuda.device_of(x):
        _product[(row_tiles * spec.panels, split)](
            x.contiguous(),
            *_tensors(weight),
            *((None, extra) if experts else (extra, None)),
            result,
            rows,
            experts,
            row_tiles,
            ROWS=height,
            EXPERTS=triton.next_power_of_2(max(experts, 1)),
            num_stages=2,
            **_description(weight),
        )
    # Atomic additions would save this pass, but their order would vary from run to run.
    return result.sum(0, dtype=torch.float32).to(x.dtype) if split > 1 else result


def tiling(spec: MatmulSpec, processors: int) -> tuple[int, int]:
    """The rows of a tile, and the programs that share its inputs."""
    tallest = 16 if spec.dtype == torch.float32 else 64
    height = min(max(triton.next_power_of_2(spec.typical_rows), 16), tallest)
    programs = spec.row_tiles(height) * spec.panels
    return height, max(min(_OCCUPANCY * processors // programs, spec.chunks // 4, _MAX_SPLIT), 1)


def product(spec: MatmulSpec, height: int, split: int) -> Multiply:
    return functools.partial(_multiply, spec, height, split)
