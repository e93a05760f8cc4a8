"""Attention to latents (DeepSeek-AI, 2024), in Triton.

All heads share one key for a token, whose first channels are also its value. That is too wide for
the usual kernels, so a program takes a few heads of one row, in prompts too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from saliq.kernels.fused_ops import gpu_attention as usual
from saliq.kernels.fused_ops.gpu_attention import await_inputs, decoded, encoded, page_at
from saliq.kernels.fused_ops.settings import PAGE, AttentionSpec, Rows

_PAGE = tl.constexpr(PAGE)
_HEADS = 16


@triton.jit(**usual.VARYING)
def _store(  # type: ignore[no-untyped-def]
    qkv, table, pages, rows, place, kv_group, kv_groups,
    heads: tl.constexpr, width: tl.constexpr, storage: tl.constexpr, padded: tl.constexpr,
    overlaps: tl.constexpr,
):  # fmt: skip
    await_inputs(overlaps)
    row, channels = tl.program_id(0).to(tl.int64), tl.arange(0, padded)
    column = tl.load(table + rows + row).to(tl.int32)
    key = tl.load(qkv + (row * (heads + 2) + heads) * width + channels, channels < width)
    held = page_at(pages + tl.load(table + row) + kv_group, column, kv_groups, key.dtype, storage)
    held += place * _PAGE + column % _PAGE * width + channels
    tl.store(held, encoded(key, storage), channels < tl.where(column >= 0, width, 0))


@triton.jit(**usual.VARYING)
def _attend(  # type: ignore[no-untyped-def]
    qkv, table, pages, rows, place, kv_group, kv_groups, scale, out, masses,
    heads: tl.constexpr, width: tl.constexpr, storage: tl.constexpr, rank: tl.constexpr,
    padded_rank: tl.constexpr, padded_rest: tl.constexpr, height: tl.constexpr,
    block: tl.constexpr, overlaps: tl.constexpr,
):  # fmt: skip
    """`scale` gives scores in base 2."""
    await_inputs(overlaps)
    row, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    members = tl.program_id(1) * height + tl.arange(0, height)[:, None]
    low, high = tl.arange(0, padded_rank)[None, :], rank + tl.arange(0, padded_rest)[None, :]
    starts = qkv + (row * (heads + 2) + members) * width
    absorbed = tl.load(starts + low, (members < heads) & (low < rank), 0.0)
    turned = tl.load(starts + high, (members < heads) & (high < width), 0.0)
    dtype: tl.constexpr = absorbed.dtype
    pages += tl.load(table + row) + kv_group
    end = tl.load(table + rows + row).to(tl.int32) + 1

    top, mass = tl.full((height,), -1e30, tl.float32), tl.zeros((height,), tl.float32)
    sums = tl.zeros((height, padded_rank), tl.float32)
    share = tl.cdiv(end, splits * block) * block
    for at in range(split * share, tl.minimum((split + 1) * share, end), block):
        columns = at + tl.arange(0, block)
        held = page_at(pages, at, kv_groups, dtype, storage) + place * _PAGE
        held += (at - at // _PAGE * _PAGE + tl.arange(0, block)[:, None]) * width
        latents = tl.load(held + low, (columns[:, None] < end) & (low < rank), 0)
        rest = tl.load(held + high, (columns[:, None] < end) & (high < width), 0)
        latents = decoded(latents, dtype, storage)
        scores = tl.dot(absorbed, latents.T, input_precision="ieee")
        scores = tl.dot(turned, decoded(rest, dtype, storage).T, scores, input_precision="ieee")
        scores = tl.where(columns[None, :] < end, scores * scale, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        top, mass = higher, mass * fading + tl.sum(weights, 1)
        sums = tl.dot(weights.to(dtype), latents, sums * fading[:, None], input_precision="ieee")

    slots, mass = (row * heads + members) * splits + split, tl.maximum(mass, 1e-30)
    if masses is None:
        sums /= mass[:, None]
    else:
        tl.store(masses + 2 * slots, top[:, None], members < heads)
        tl.store(masses + 2 * slots + 1, mass[:, None], members < heads)
    tl.store(out + slots * rank + low, sums, (members < heads) & (low < rank))


def attend(qkv: Tensor, heads: AttentionSpec, rows: Rows, chip: usual.Chip) -> Tensor:
    qkv, count, rank = qkv.contiguous(), rows.table.shape[1], heads.latent_dim
    places = rows.table, rows.pages, count, heads.place, heads.kv_group, heads.kv_groups
    sizes = heads.num_heads, heads.head_dim, usual.storage_of(rows, chip)
    _store[(count,)](qkv, *places, *sizes, usual.padded_size(heads.head_dim), **chip.options)
    # With a prompt there are programs enough.
    splits = 1 if rows.tiles.shape[1] or rows.alone < count else rows.splits
    out = parts = qkv.new_zeros((*qkv.shape[:-1], heads.num_heads * rank))
    masses = None
    if splits > 1:
        parts = qkv.new_empty((count * heads.num_heads * splits, rank), dtype=torch.float32)
        masses = parts.new_empty((len(parts), 2))
    is_quick = chip.is_roomy and qkv.element_size() == 2
    _attend[count, triton.cdiv(heads.num_heads, _HEADS), splits](
        qkv, *places, heads.scale * usual.LOG2_E.value, parts, masses, *sizes, rank,
        usual.padded_size(rank), usual.padded_size(heads.head_dim - rank), _HEADS,
        32 if is_quick else 16, num_warps=4, num_stages=5 if is_quick else 2, **chip.options,
    )  # fmt: skip
    if masses is not None:
        usual.combine[heads.num_heads, count](
            parts, masses, rows.table, count, out, splits, rank, usual.padded_size(rank),
            **chip.options,
        )  # fmt: skip
    return out
