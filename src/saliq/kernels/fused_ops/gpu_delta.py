"""`FusedOps.recur` in Triton. A program has one value head of one span, and its state in registers.

Tokens are taken 16 at a time, in the chunked form of the delta rule (Yang, Kautz and Hatamizadeh,
2025). So a step that first goes over unsettled tokens again takes no longer for it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from saliq.kernels.fused_ops.gpu_attention import Chip, await_inputs
from saliq.kernels.fused_ops.settings import LAG, DeltaSpec, DeltaWeights, Rows

_CHUNK = tl.constexpr(16)
assert _CHUNK.value >= LAG, "A span's last chunk must hold all that it leaves unsettled."


@triton.jit
def _inputs(  # type: ignore[no-untyped-def]
    given, history, columns, inside, column,
    stride: tl.constexpr, slots: tl.constexpr, slot_width: tl.constexpr,
):  # fmt: skip
    """From the pass, whose first token has `column` and is at `given`, or from the `history`."""
    inside &= columns >= 0
    own = tl.load(given + (columns - column).to(tl.int64) * stride, inside & (columns >= column), 0)
    earlier = tl.load(history + columns % slots * slot_width, inside & (columns < column), 0)
    return tl.where(columns >= column, own, earlier).to(tl.float32)


@triton.jit
def _convolved(  # type: ignore[no-untyped-def]
    given, history, weights, columns, is_read, column,
    width: tl.constexpr, padded: tl.constexpr, taps: tl.constexpr,
    stride: tl.constexpr, slots: tl.constexpr, slot_width: tl.constexpr,
):  # fmt: skip
    channels = tl.arange(0, padded)[None, :]
    sums = tl.zeros((_CHUNK, padded), tl.float32)
    for tap in tl.static_range(taps):
        x = _inputs(
            given + channels, history + channels, columns[:, None] + 1 - taps + tap,
            is_read[:, None] & (channels < width), column, stride, slots, slot_width,
        )  # fmt: skip
        sums += x * tl.load(weights + channels * taps + tap, channels < width, 0).to(tl.float32)
    return sums * tl.sigmoid(sums)


@triton.jit
def _remember(  # type: ignore[no-untyped-def]
    given, history, column, stop,
    width: tl.constexpr, padded: tl.constexpr,
    stride: tl.constexpr, slots: tl.constexpr, slot_width: tl.constexpr,
):  # fmt: skip
    channels, columns = tl.arange(0, padded)[None, :], stop - 1 - tl.arange(0, _CHUNK)[:, None]
    inside = (columns >= tl.maximum(column, stop - slots)) & (channels < width)
    x = tl.load(given + (columns - column).to(tl.int64) * stride + channels, inside)
    tl.store(history + columns % slots * slot_width + channels, x, inside)


@triton.jit
def _product(a, b, dtype: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.dot(a.to(dtype), b.to(dtype), input_precision="ieee")


@triton.jit
def _inverse(lower):  # type: ignore[no-untyped-def]
    """Of the identity plus what is below the diagonal of `lower`, by blocks of doubling size."""
    down, along = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    lower = tl.where(down > along, lower, 0)
    inverse = tl.where(down == along, 1.0, tl.where(down ^ along == 1, -lower, 0))
    for level in tl.static_range(1, 4):
        corners = tl.where((down ^ along) >> level == 1, lower, 0)
        inverse -= _product(_product(inverse, corners, tl.float32), inverse, tl.float32)
    return inverse


@triton.jit(
    do_not_specialize=["first_cell"], do_not_specialize_on_alignment=["firsts", "spans", "pages"]
)
def _recur(  # type: ignore[no-untyped-def]
    wide, narrow, out, convolution, log_rates, step_biases, gains, firsts, spans, pages,
    first_cell, epsilon,
    key_heads: tl.constexpr, group: tl.constexpr, key_dim: tl.constexpr, value_dim: tl.constexpr,
    padded_key: tl.constexpr, padded_value: tl.constexpr, taps: tl.constexpr,
    slots: tl.constexpr, slot_width: tl.constexpr,
    cell_bytes: tl.constexpr, cells_per_page: tl.constexpr,
    starts: tl.constexpr, strides: tl.constexpr, overlaps: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = out.dtype.element_ty
    heads: tl.constexpr = key_heads * group
    stride: tl.constexpr = 2 * (key_heads * key_dim + heads * value_dim)
    await_inputs(overlaps)
    head, apart = tl.program_id(0), tl.num_programs(1)
    spans += tl.program_id(1)
    count = tl.load(spans + apart).to(tl.int32)
    if count == 0:
        return
    row = tl.load(spans)
    column, settled = tl.load(firsts + row).to(tl.int32), tl.load(spans + 3 * apart).to(tl.int32)
    kept, stop, cell = tl.load(spans + 4 * apart).to(tl.int32), column + count, first_cell + head
    address = tl.load(pages + tl.load(spans + 2 * apart) + cell // cells_per_page)
    address += cell % cells_per_page * cell_bytes
    stored = tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)
    history = (stored + key_dim * value_dim).to(tl.pointer_type(dtype))
    key_history, value_history = history + key_dim, history + 2 * key_dim
    last_history = value_history + value_dim

    key_head, member = head // group, head % group
    wide, narrow = wide + row * stride, narrow + row * 2 * heads + member
    queries = wide + starts[0] + key_head * strides[0]
    keys = wide + starts[1] + key_head * strides[1]
    values = wide + starts[2] + key_head * strides[2] + member * value_dim
    gates = wide + starts[3] + key_head * strides[3] + member * value_dim
    strengths = narrow + starts[4] + key_head * strides[4]
    steps = narrow + starts[5] + key_head * strides[5]
    query_taps = convolution + key_head * key_dim * taps
    key_taps = query_taps + key_heads * key_dim * taps
    value_taps = convolution + (2 * key_heads * key_dim + head * value_dim) * taps
    rate = tl.exp(tl.load(log_rates + head).to(tl.float32))
    bias = tl.load(step_biases + head).to(tl.float32)

    lines, channels = tl.arange(0, padded_key)[:, None], tl.arange(0, padded_value)[None, :]
    stored += lines * value_dim + channels
    in_state = (lines < key_dim) & (channels < value_dim)
    state = tl.load(stored, in_state & (lines < tl.where(settled > 0, key_dim, 0)), 0.0)
    factors = tl.load(gains + channels, channels < value_dim, 0).to(tl.float32)
    places = tl.arange(0, _CHUNK)
    # The last chunk ends with the span, so the state takes in all of each earlier one.
    start = stop - tl.cdiv(stop - settled, _CHUNK) * _CHUNK
    while start < stop:
        columns = start + places
        is_read = columns >= settled
        q = _convolved(
            queries, history, query_taps, columns, is_read, column,
            key_dim, padded_key, taps, stride, slots, slot_width,
        )  # fmt: skip
        k = _convolved(
            keys, key_history, key_taps, columns, is_read, column,
            key_dim, padded_key, taps, stride, slots, slot_width,
        )  # fmt: skip
        v = _convolved(
            values, value_history, value_taps, columns, is_read, column,
            value_dim, padded_value, taps, stride, slots, slot_width,
        )  # fmt: skip
        q *= tl.rsqrt(tl.sum(q * q, 1) + 1e-6)[:, None]
        k *= tl.rsqrt(tl.sum(k * k, 1) + 1e-6)[:, None]
        strength = tl.sigmoid(
            _inputs(strengths, last_history, columns, is_read, column, 2 * heads, slots, slot_width)
        )[:, None]
        step = bias + _inputs(
            steps, last_history + 1, columns, is_read, column, 2 * heads, slots, slot_width
        )
        # A slow head's decay lies in the last digits of one plus this.
        rise = tl.exp(-tl.abs(step))
        tail = tl.where(rise < 1e-2, rise * (1 - rise * (0.5 - rise / 3)), tl.log(1 + rise))
        decays = tl.where(is_read, -rate * (tl.maximum(step, 0) + tail), 0)

        is_before = places[:, None] > places[None, :]
        between = tl.cumsum(tl.where(is_before, decays[:, None], 0), 0)
        fading = tl.where(places[:, None] >= places[None, :], tl.exp(between), 0)
        remaining = tl.exp(tl.cumsum(decays, 0))[:, None]
        inverse = _inverse(strength * fading * _product(k, tl.trans(k), dtype))
        wanted = strength * (v - remaining * _product(k, state, dtype))
        changes = _product(inverse, wanted, dtype)
        read = _product(fading * _product(q, tl.trans(k), dtype), changes, dtype)
        read = (read + remaining * _product(q, state, dtype)) * key_dim**-0.5

        is_own = (columns[:, None] >= column) & (channels < value_dim)
        offsets = (columns[:, None] - column).to(tl.int64)
        gate = tl.load(gates + offsets * stride + channels, is_own, 0).to(tl.float32)
        read *= tl.rsqrt(tl.sum(read * read, 1) / value_dim + epsilon)[:, None]
        outputs = out + ((row + offsets) * heads + head) * value_dim + channels
        tl.store(outputs, read * factors * gate * tl.sigmoid(gate), is_own)

        is_kept = columns < tl.where(kept < 0, stop, kept)
        decays = tl.where(is_kept, decays, 0)
        after = tl.sum(tl.where(is_before, decays[:, None], 0), 0)
        k = tl.where(is_kept[:, None], k * tl.exp(after)[:, None], 0)
        changes = tl.where(is_kept[:, None], changes, 0)
        state = state * tl.exp(tl.sum(decays, 0)) + _product(tl.trans(k), changes, dtype)
        start += _CHUNK

    if kept >= 0:
        tl.debug_barrier()  # Every thread has read the history.
        tl.store(stored, state, in_state)
        _remember(queries, history, column, stop, key_dim, padded_key, stride, slots, slot_width)
        _remember(keys, key_history, column, stop, key_dim, padded_key, stride, slots, slot_width)
        _remember(
            values, value_history, column, stop, value_dim, padded_value, stride, slots, slot_width
        )
        _remember(strengths, last_history, column, stop, 1, 1, 2 * heads, slots, slot_width)
        _remember(steps, last_history + 1, column, stop, 1, 1, 2 * heads, slots, slot_width)


def constants(spec: DeltaSpec, is_interleaved: bool, is_fp8: bool) -> dict[str, object]:
    if spec.slots > _CHUNK.value:
        raise ValueError(f"A convolution of {spec.taps} taps is too long.")
    starts, strides = spec.places(is_interleaved)
    return {
        "key_heads": spec.key_heads,
        "group": spec.value_heads // spec.key_heads,
        "key_dim": spec.key_dim,
        "value_dim": spec.value_dim,
        "padded_key": max(triton.next_power_of_2(spec.key_dim), _CHUNK.value),
        "padded_value": max(triton.next_power_of_2(spec.value_dim), _CHUNK.value),
        "taps": spec.taps,
        "slots": spec.slots,
        "slot_width": spec.slot_width,
        "cell_bytes": spec.cell_bytes,
        "cells_per_page": spec.cells_per_page(is_fp8),
        "starts": starts,
        "strides": strides,
    }


def recur(
    wide: Tensor, narrow: Tensor, spec: DeltaSpec, weights: DeltaWeights, rows: Rows, chip: Chip
) -> Tensor:
    assert rows.spans is not None
    shape = (*wide.shape[:-1], spec.value_heads * spec.value_dim)
    # No program writes a filler's row, and a router must find numbers there.
    out = torch.zeros(shape, dtype=wide.dtype, device=wide.device)
    _recur[spec.value_heads, rows.spans.shape[1]](
        wide.contiguous(), narrow.contiguous(), out, *weights.tensors,
        rows.table[1], rows.spans, rows.pages, spec.first_cell, weights.epsilon,
        **constants(spec, weights.is_interleaved, rows.is_fp8), num_warps=8, **chip.options,
    )  # fmt: skip
    return out
