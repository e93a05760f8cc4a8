"""The Triton product for a row or two at any width but 4: two instructions a weight.

Tensor cores would wait for the codes to be unpacked and shuffled into their order. Here a code is
masked where it lies and read as a subnormal float, which GPUs multiply at full speed, by an input
that has been scaled up to match.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from saliq.kernels.bit_widths import BLOCK
from saliq.kernels.layouts import PANEL, STRIP
from saliq.kernels.spec import MatmulSpec, Multiply
from saliq.kernels.triton.matmul import _find_rows
from saliq.kernels.triton.unpacking import quad_codes
from saliq.kernels.weight import KernelWeight

_PANEL, _STRIP, _BLOCK = tl.constexpr(PANEL), tl.constexpr(STRIP), tl.constexpr(BLOCK)
# Inputs are raised by 2**64, and a subnormal's lowest bit is worth 2**-149.
_RAISE, _LOWER = tl.constexpr(2.0**64), tl.constexpr(2.0**85)


@triton.jit
def _add_quad(
    sums: tl.tensor,
    x_sums: tl.tensor,
    word: tl.tensor,
    x: tl.tensor,
    quad: tl.constexpr,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The quad's codes lie `SHIFT` bits up in each byte of `word`."""
    for byte in tl.static_range(4):
        half = word >> byte // 2 * 16
        code = (half & ((1 << BITS) - 1 << SHIFT + byte % 2 * 8)).to(tl.float32, bitcast=True)
        value = tl.load(x + (quad // 2 * 8 + 2 * byte + quad % 2)).to(tl.float32)
        sums = tl.fma(code, value * (_RAISE / (1 << SHIFT + byte % 2 * 8)), sums)
        x_sums += value
    return sums, x_sums


@triton.jit
def _block_sums(blocks: tl.tensor, x: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each block, the sum of codes times inputs, and that of the inputs."""
    PER_BYTE: tl.constexpr = 8 // BITS
    sums, x_sums = tl.zeros(blocks.shape, tl.float32), tl.zeros(x.shape, tl.float32)
    for quad in tl.static_range(PER_BYTE * BITS):
        word = tl.load(blocks + quad // PER_BYTE * _STRIP)
        sums, x_sums = _add_quad(sums, x_sums, word, x, quad, quad % PER_BYTE * BITS, BITS)
    for split in tl.static_range(PER_BYTE * BITS, 8):
        sums, x_sums = _add_quad(sums, x_sums, quad_codes(blocks, split, BITS), x, split, 0, BITS)
    return sums * _LOWER, x_sums


@triton.jit(do_not_specialize=["rows", "experts"])
def _product(
    x: tl.tensor,
    words: tl.tensor,
    steps: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    bounds: tl.tensor,
    result: tl.tensor,
    rows: int,
    experts: int,
    in_features: int,
    out_features: int,
    STRIPS: tl.constexpr,
    BLOCKS: tl.constexpr,
    EXPERTS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """A program has one row and `STRIPS` strips, and takes `BLOCKS` blocks of inputs at a time."""
    tile, top = tl.program_id(0) % rows, tl.program_id(0) // rows * (STRIPS * _STRIP)
    if bounds is None:
        expert, row, end = 0, tile.to(tl.int64), rows
    else:
        expert, row, end = _find_rows(bounds, tile, rows, experts, 1, EXPERTS)
    if row >= end:
        return
    count, first = in_features // _BLOCK, expert * tl.cdiv(out_features, _PANEL) * _PANEL + top
    strips, lanes = tl.arange(0, STRIPS)[:, None, None], tl.arange(0, _STRIP)[None, None, :]
    words += first.to(tl.int64) * count * BITS
    grid = (first // _PANEL).to(tl.int64) * _PANEL * (in_features // GROUP) + top % _PANEL

    totals = tl.zeros((STRIPS, BLOCKS, _STRIP), tl.float32)
    for start in range(0, count, BLOCKS):
        wanted = start + tl.arange(0, BLOCKS)[None, :, None]
        own = tl.minimum(wanted, count - 1)
        groups = own * _BLOCK // GROUP * _PANEL + strips * _STRIP + lanes
        step, zero = tl.load(steps + grid + groups), tl.load(zeros + grid + groups)
        blocks = words + ((strips * count + own) * (BITS * _STRIP) + lanes)
        sums, x_sums = _block_sums(blocks, x + row * in_features + own * _BLOCK, BITS)
        sums = (sums - zero.to(tl.float32) * x_sums) * step.to(tl.float32)
        totals += tl.where(wanted < count, sums, 0.0)

    outputs = top + tl.arange(0, STRIPS)[:, None] * _STRIP + tl.arange(0, _STRIP)[None, :]
    values = tl.sum(totals, 1)
    if bias is not None:
        values += tl.load(bias + outputs, outputs < out_features, 0.0).to(tl.float32)
    tl.store(result + row * out_features + outputs, values, outputs < out_features)


def _multiply(
    spec: MatmulSpec,
    strips: int,
    blocks: int,
    x: Tensor,
    weight: KernelWeight,
    extra: Tensor | None,
) -> Tensor:
    rows, experts = spec.rows, spec.experts
    extra = None if extra is None else extra.contiguous()
    result = (x.new_zeros if experts else x.new_empty)((*x.shape[:-1], weight.out_features))
    with torch.cuda.device_of(x):
        _product[(rows * triton.cdiv(weight.out_features, strips * STRIP),)](
            x.contiguous(),
            *weight.tensors,
            *((None, extra) if experts else (extra, None)),
            result,
            rows,
            experts,
            weight.in_features,
            weight.out_features,
            STRIPS=strips,
            BLOCKS=blocks,
            EXPERTS=triton.next_power_of_2(max(experts, 1)),
            GROUP=weight.group_width,
            BITS=weight.bits,
            num_warps=strips * blocks // 16,  # A thread has eight outputs and one block.
            num_stages=1,
        )
    return result


def tiling(spec: MatmulSpec) -> tuple[int, int]:
    """The strips of a program, and the blocks that it takes at a time."""
    blocks = triton.next_power_of_2(spec.in_features // BLOCK + 1) // 2
    return 1, min(max(blocks, 16), 128)


def product(spec: MatmulSpec, strips: int, blocks: int) -> Multiply:
    return functools.partial(_multiply, spec, strips, blocks)
