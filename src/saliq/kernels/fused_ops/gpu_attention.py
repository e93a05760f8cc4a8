"""Attention over a paged KV cache, in Triton.

It keeps a running softmax (Milakov and Gimelshein, 2018) over pages (Kwon and others, 2023).
Prompts attend in tiles, as in FlashAttention-2 (Dao, 2023), and a lone token's long context is
split among programs, as in Flash-Decoding (Dao, Haziza, Massa and Sizov, 2023).
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from saliq.kernels.fused_ops.settings import PAGE, TILE, AttentionSpec, Rotation, Rows

_PAGE = tl.constexpr(PAGE)
LOG2_E = tl.constexpr(1.4426950408889634)
# How a page stores numbers: as they are, or as E4M3, which older chips convert by shifting bits.
_PLAIN, _FP8, _FP8_BY_BITS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# The least that a tensor core multiplies.
_LEAST = 16
# With one warp each, these would leave most of a chip idle.
_FEW_PROGRAMS = 256
# Each would otherwise cost another compilation for some of its values.
VARYING: dict[str, Any] = {
    "do_not_specialize": ["rows", "place", "kv_group", "kv_groups", "window"],
    "do_not_specialize_on_alignment": ["table", "pages", "tiles"],
}


@triton.jit
def await_inputs(overlaps: tl.constexpr):  # type: ignore[no-untyped-def]
    """On Hopper, the next product may start to fetch its weights while this kernel runs."""
    if overlaps:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def _prepared(  # type: ignore[no-untyped-def]
    starts, inside, weight, epsilon, offset, cosines, sines, row,
    width: tl.constexpr, padded: tl.constexpr, turned: tl.constexpr,
):  # fmt: skip
    """The heads at `starts` [heads, 1], normalized and turned."""
    channels = tl.arange(0, padded)[None, :]
    is_low = channels < turned // 2
    partners = tl.where(is_low, channels + turned // 2, channels - turned // 2)
    x = tl.load(starts + channels, inside & (channels < width), 0.0).to(tl.float32)
    size = 1.0
    if weight is not None:
        size = tl.rsqrt(tl.sum(x * x, 1)[:, None] / width + epsilon)
        x *= size * (tl.load(weight + channels, channels < width, 0.0).to(tl.float32) + offset)
    if turned > 0:
        turns = channels < turned
        other = tl.load(starts + partners, inside & turns, 0.0).to(tl.float32)
        if weight is not None:
            other *= size * (tl.load(weight + partners, turns, 0.0).to(tl.float32) + offset)
        cosine = tl.load(cosines + row * turned + channels, turns, 1.0).to(tl.float32)
        sine = tl.load(sines + row * turned + channels, turns, 0.0).to(tl.float32)
        x = x * cosine + tl.where(is_low, -other, other) * sine
    return x.to(starts.dtype.element_ty)


@triton.jit
def _capped(scores, softcap: tl.constexpr):  # type: ignore[no-untyped-def]
    if softcap > 0:
        scores = softcap * (2 * tl.sigmoid(2 / softcap * scores) - 1)
    return scores


@triton.jit
def page_at(pages, column, kv_groups, dtype: tl.constexpr, storage: tl.constexpr):  # type: ignore[no-untyped-def]
    """`pages` starts at the sequence's first page of this layer's group."""
    address = tl.load(pages + column // _PAGE * kv_groups, column >= 0, 0)
    element: tl.constexpr = dtype if storage == _PLAIN else tl.uint8
    return tl.multiple_of(address.to(tl.pointer_type(element)), 16)


@triton.jit
def decoded(held, dtype: tl.constexpr, storage: tl.constexpr):  # type: ignore[no-untyped-def]
    """E4M3 is float16's upper bits, for a number 256 times smaller."""
    if storage == _FP8:
        held = held.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif storage == _FP8_BY_BITS:
        bits = held.to(tl.int32)
        held = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        held *= 256
    return held.to(dtype)


@triton.jit
def encoded(values, storage: tl.constexpr):  # type: ignore[no-untyped-def]
    if storage != _PLAIN:
        smaller = (tl.clamp(values.to(tl.float32), -448.0, 448.0) / 256).to(tl.float16)
        bits = smaller.to(tl.uint16, bitcast=True).to(tl.int32)
        nearest = ((bits & 0x7FFF) + 0x3F + (bits >> 7 & 1)) >> 7
        values = (nearest & 0x7F | bits >> 8 & 0x80).to(tl.uint8)
    return values


@triton.jit
def _own_key_and_value(  # type: ignore[no-untyped-def]
    token, head, weight, epsilon, offset, cosines, sines, row,
    keys: tl.constexpr, group: tl.constexpr, width: tl.constexpr, padded: tl.constexpr,
    turned: tl.constexpr,
):  # fmt: skip
    channels, one = tl.arange(0, padded)[None, :], tl.zeros((1, 1), tl.int32)
    key = _prepared(
        token + (group * keys + head) * width + one, one == 0, weight, epsilon, offset,
        cosines, sines, row, width, padded, turned,
    )  # fmt: skip
    return key, tl.load(
        token + ((group + 1) * keys + head) * width + channels, channels < width, 0.0
    )


@triton.jit
def _remember(  # type: ignore[no-untyped-def]
    key, value, pages, column, kv_groups, place,
    keys: tl.constexpr, width: tl.constexpr, padded: tl.constexpr, storage: tl.constexpr,
):  # fmt: skip
    """`place` is the key head's. A negative column stores nothing."""
    channels = tl.arange(0, padded)[None, :]
    held = page_at(pages, column, kv_groups, key.dtype, storage)
    held += place * _PAGE + column % _PAGE * width + channels
    is_kept = channels < tl.where(column >= 0, width, 0)
    tl.store(held, encoded(key, storage), is_kept)
    tl.store(held + keys * width * _PAGE, encoded(value, storage), is_kept)


@triton.jit
def _take_in(  # type: ignore[no-untyped-def]
    queries, top, mass, sums, pages, kv_groups, place, scale, start, stop, first, end, lows, highs,
    keys: tl.constexpr, width: tl.constexpr, padded: tl.constexpr, softcap: tl.constexpr,
    block: tl.constexpr, storage: tl.constexpr, is_masked: tl.constexpr,
):  # fmt: skip
    """Adds the blocks from `start` to `stop` to a running softmax, whose scores are in base 2.

    If it `is_masked`, only columns from `first` to before `end` hold numbers, and each query sees
    those from its `lows` to its `highs`.
    """
    dtype: tl.constexpr = queries.dtype
    channels = tl.arange(0, padded)[None, :]
    for at in range(start, stop, block):
        columns = at + tl.arange(0, block)
        held = page_at(pages, at, kv_groups, dtype, storage) + (
            place * _PAGE + (at - at // _PAGE * _PAGE) * width
        )
        held += tl.arange(0, block)[:, None] * width + channels
        if is_masked or width < padded:
            inside = (columns[:, None] >= first) & (columns[:, None] < end) & (channels < width)
            some_keys = tl.load(held, inside, 0)
            some_values = tl.load(held + keys * width * _PAGE, inside, 0)
        else:
            some_keys = tl.load(held)
            some_values = tl.load(held + keys * width * _PAGE)
        scores = tl.dot(queries, decoded(some_keys, dtype, storage).T, input_precision="ieee")
        factor = scale * LOG2_E
        if softcap > 0:
            scores, factor = _capped(scores * scale, softcap), LOG2_E
        if is_masked:
            is_seen = (columns[None, :] >= lows) & (columns[None, :] <= highs)
            scores = tl.where(is_seen, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * factor)
        weights, fading = tl.exp2(scores * factor - higher[:, None]), tl.exp2(top - higher)
        top, mass = higher, mass * fading + tl.sum(weights, 1)
        sums *= fading[:, None]
        some_values = decoded(some_values, dtype, storage)
        sums = tl.dot(weights.to(dtype), some_values, sums, input_precision="ieee")
    return top, mass, sums


@triton.jit
def _prefetch(  # type: ignore[no-untyped-def]
    pages, start, end, kv_groups, place, keys: tl.constexpr, width: tl.constexpr,
    padded: tl.constexpr, block: tl.constexpr, like, storage: tl.constexpr,
):  # fmt: skip
    """Has the L2 cache fetch two blocks of keys and values, as far as they are in one page."""
    if start < end:
        held = page_at(pages, start, kv_groups, like.dtype.element_ty, storage) + place * _PAGE
        lines = start % _PAGE * width + tl.arange(0, 2 * block * padded // 32) * 32
        both = tl.arange(0, 2)[:, None] * (keys * width * _PAGE)
        places = held + both + tl.minimum(lines, _PAGE * width - 1)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [places], tl.int32, False, 1)


@triton.jit(**VARYING)
def _store(  # type: ignore[no-untyped-def]
    qkv, cosines, sines, query_weight, key_weight, query_epsilon, query_offset, key_epsilon,
    key_offset, table, pages, rows, place, kv_group, kv_groups, out,
    turned: tl.constexpr, keys: tl.constexpr, group: tl.constexpr, width: tl.constexpr,
    padded: tl.constexpr, storage: tl.constexpr, height: tl.constexpr, overlaps: tl.constexpr,
):  # fmt: skip
    """Keys and values go to their pages, and queries to `out`, for a tile to replace."""
    await_inputs(overlaps)
    head, row = tl.program_id(0) % keys, (tl.program_id(0) // keys).to(tl.int64)
    token = qkv + row * ((group + 2) * keys * width)
    key, value = _own_key_and_value(
        token, head, key_weight, key_epsilon, key_offset, cosines, sines, row,
        keys, group, width, padded, turned,
    )  # fmt: skip
    members, channels = tl.arange(0, height)[:, None], tl.arange(0, padded)[None, :]
    queries = _prepared(
        token + (head * group + members) * width, members < group, query_weight, query_epsilon,
        query_offset, cosines, sines, row, width, padded, turned,
    )  # fmt: skip
    slots = (row * keys + head) * group + members
    tl.store(out + slots * width + channels, queries, (members < group) & (channels < width))
    pages += tl.load(table + row) + kv_group
    column = tl.load(table + rows + row).to(tl.int32)
    _remember(
        key, value, pages, column, kv_groups, place + head * width, keys, width, padded, storage
    )


@triton.jit(**VARYING)
def _attend_alone(  # type: ignore[no-untyped-def]
    qkv, cosines, sines, query_weight, key_weight, query_epsilon, query_offset, key_epsilon,
    key_offset, table, pages, rows, place, kv_group, kv_groups, sinks, window, scale, out, masses,
    turned: tl.constexpr, keys: tl.constexpr, group: tl.constexpr, width: tl.constexpr,
    padded: tl.constexpr, storage: tl.constexpr, softcap: tl.constexpr, height: tl.constexpr,
    block: tl.constexpr, overlaps: tl.constexpr,
):  # fmt: skip
    """One program serves a row's queries that share a key head. Its own token comes from `qkv`."""
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    pages += tl.load(table + row) + kv_group
    is_alone = tl.load(table + 2 * rows + row) != 0
    column = tl.where(is_alone, tl.load(table + rows + row).to(tl.int32), -1)
    place += head * width
    first = tl.where(window > 0, tl.maximum(column - window + 1, 0), 0)
    start = first // block * block
    share = tl.cdiv(tl.maximum(column - start, 0), splits * block) * block
    start += split * share
    # The tables were there before the pass began, so the cache can be on its way already.
    if overlaps:
        _prefetch(pages, start, column, kv_groups, place, keys, width, padded, block, qkv, storage)
    await_inputs(overlaps)

    token = qkv + row * ((group + 2) * keys * width)
    own_key, own_value = _own_key_and_value(
        token, head, key_weight, key_epsilon, key_offset, cosines, sines, row,
        keys, group, width, padded, turned,
    )  # fmt: skip
    members, channels = tl.arange(0, height)[:, None], tl.arange(0, padded)[None, :]
    queries = _prepared(
        token + (head * group + members) * width, members < group, query_weight, query_epsilon,
        query_offset, cosines, sines, row, width, padded, turned,
    )  # fmt: skip
    own_score = tl.sum(queries.to(tl.float32) * own_key.to(tl.float32), 1)
    # Every split starts from the token's own score, but only the first counts it.
    top = _capped(own_score * scale, softcap) * LOG2_E
    mass = tl.zeros((height,), tl.float32) + (split == 0).to(tl.float32)
    if sinks is not None:
        each = tl.arange(0, height)
        sink = tl.load(sinks + head * group + each, each < group, 0.0).to(tl.float32) * LOG2_E
        peak = tl.maximum(top, sink)
        sums = (mass * tl.exp2(top - peak))[:, None] * own_value.to(tl.float32)
        top, mass = peak, mass * (tl.exp2(top - peak) + tl.exp2(sink - peak))
    else:
        sums = mass[:, None] * own_value.to(tl.float32)

    top, mass, sums = _take_in(
        queries, top, mass, sums, pages, kv_groups, place, scale,
        start, tl.minimum(start + share, column), first, column, first, column - 1,
        keys, width, padded, softcap, block, storage, True,
    )  # fmt: skip

    slots = ((row * keys + head) * group + members) * splits + split
    is_written = members < tl.where(is_alone, group, 0)
    if masses is None:
        sums /= mass[:, None]
    else:
        tl.store(masses + 2 * slots, top[:, None], is_written)
        tl.store(masses + 2 * slots + 1, mass[:, None], is_written)
    tl.store(out + slots * width + channels, sums, is_written & (channels < width))
    column = tl.where(split == 0, column, -1)
    _remember(own_key, own_value, pages, column, kv_groups, place, keys, width, padded, storage)


@triton.jit(**VARYING)
def combine(  # type: ignore[no-untyped-def]
    parts, masses, table, rows, out,
    splits: tl.constexpr, width: tl.constexpr, padded: tl.constexpr, overlaps: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1)
    slot, channels = row * tl.num_programs(0) + tl.program_id(0), tl.arange(0, padded)
    is_alone = tl.load(table + 2 * rows + row) != 0
    await_inputs(overlaps)
    slots = slot * splits + tl.arange(0, splits)
    tops = tl.load(masses + 2 * slots)
    fading = tl.exp2(tops - tl.max(tops, 0))
    mass = tl.sum(fading * tl.load(masses + 2 * slots + 1), 0)
    sums = tl.load(parts + slots[:, None] * width + channels, channels[None, :] < width, 0.0)
    result = tl.sum(sums * fading[:, None], 0) / mass
    tl.store(out + slot * width + channels, result, channels < tl.where(is_alone, width, 0))


@triton.jit(**VARYING)
def _attend_tiles(  # type: ignore[no-untyped-def]
    tiles, table, pages, rows, place, kv_group, kv_groups, sinks, window, scale, out,
    keys: tl.constexpr, group: tl.constexpr, width: tl.constexpr, padded: tl.constexpr,
    storage: tl.constexpr, softcap: tl.constexpr, has_window: tl.constexpr, height: tl.constexpr,
    block: tl.constexpr, overlaps: tl.constexpr,
):  # fmt: skip
    """One program serves one query head, for `height` rows of a tile."""
    await_inputs(overlaps)
    head, skipped, tile = tl.program_id(0), tl.program_id(1) * height, tl.program_id(2)
    row = tl.load(tiles + tile) + skipped
    count = tl.minimum(tl.load(tiles + tl.num_programs(2) + tile).to(tl.int32) - skipped, height)
    if count <= 0:
        return
    pages += tl.load(table + row) + kv_group
    column = tl.load(table + rows + row).to(tl.int32)
    place += head // group * width

    members, channels = tl.arange(0, height)[:, None], tl.arange(0, padded)[None, :]
    out += (row * (keys * group) + head) * width
    slots = members * (keys * group * width) + channels
    inside = (members < count) & (channels < width)
    queries = tl.load(out + slots, inside, 0.0)
    top, mass = tl.full((height,), -1e30, tl.float32), tl.zeros((height,), tl.float32)
    if sinks is not None:
        top, mass = mass + tl.load(sinks + head).to(tl.float32) * LOG2_E, mass + 1
    sums = tl.zeros((height, padded), tl.float32)

    # Blocks from `clear` to `diagonal` are seen whole by every row.
    highs, end, diagonal = column + members, column + count, (column + 1) // block * block
    first, clear, lows = 0, 0, 0
    if has_window:
        first, lows = tl.maximum(column - window + 1, 0), highs - window + 1
        clear = tl.minimum(tl.cdiv(tl.maximum(end - window, 0), block) * block, diagonal)
        top, mass, sums = _take_in(
            queries, top, mass, sums, pages, kv_groups, place, scale,
            first // block * block, clear, first, end, lows, highs,
            keys, width, padded, softcap, block, storage, True,
        )  # fmt: skip
    top, mass, sums = _take_in(
        queries, top, mass, sums, pages, kv_groups, place, scale,
        clear, diagonal, first, end, lows, highs,
        keys, width, padded, softcap, block, storage, False,
    )  # fmt: skip
    top, mass, sums = _take_in(
        queries, top, mass, sums, pages, kv_groups, place, scale,
        diagonal, end, first, end, lows, highs,
        keys, width, padded, softcap, block, storage, True,
    )  # fmt: skip
    tl.store(out + slots, sums / tl.maximum(mass, 1e-30)[:, None], inside)


class Chip(NamedTuple):
    """One that `is_roomy` has 200 KiB of shared memory for a program. Others may have 64."""

    overlaps: bool
    is_roomy: bool
    has_fp8: bool

    @property
    def options(self) -> dict[str, Any]:
        return {"overlaps": True, "launch_pdl": True} if self.overlaps else {"overlaps": False}


class Tiling(NamedTuple):
    """`height` rows of queries meet a `block` of columns at a time."""

    height: int
    block: int
    num_warps: int
    num_stages: int


# Looking up a page takes as many stages as loading it, so five keep two blocks in flight.
def tiling_alone(chip: Chip, group: int, head_bytes: int, splits: int, programs: int) -> Tiling:
    height = padded_size(group)
    block = min(max((1 << 13) // head_bytes, _LEAST), 64)
    if not chip.is_roomy:
        return Tiling(height, block, 4, 3)
    if height * head_bytes > 1 << 12:
        return Tiling(height, block, 4, 5)
    if programs > _FEW_PROGRAMS:  # Its sums fit one warp's registers, which spares all waiting.
        return Tiling(height, block, 1, 5)
    return Tiling(height, min(2 * block, 64), 4, 5 if splits <= 2 else 3)


def tiling_together(chip: Chip, head_bytes: int) -> Tiling:
    if chip.is_roomy:
        height = min(max((1 << 15) // head_bytes, _LEAST), TILE)
        return Tiling(height, min(height, PAGE), 8 if height == TILE else 4, 5)
    height = min(max((1 << 14) // head_bytes, _LEAST), TILE)
    return Tiling(height, max(height // 2, _LEAST), 4, 3)


def attend(
    qkv: Tensor, rotation: Rotation | None, heads: AttentionSpec, rows: Rows, chip: Chip
) -> Tensor:
    count, splits, width = rows.table.shape[1], rows.splits, heads.head_dim
    group, padded = heads.num_heads // heads.num_kv_heads, padded_size(width)
    out = qkv.new_empty((*qkv.shape[:-1], heads.num_heads * width))
    cosines, sines = [part.contiguous() for part in rotation] if rotation else (None, None)
    turned = rotation[0].shape[-1] if rotation else 0
    norms = heads.query_norm, heads.key_norm
    tokens = (
        qkv.contiguous(), cosines, sines, *(norm and norm.weight for norm in norms),
        *(number for n in norms for number in ((n.epsilon, n.offset) if n else (0.0, 0.0))),
    )  # fmt: skip
    places = rows.table, rows.pages, count, heads.place, heads.kv_group, heads.kv_groups
    scoring = heads.sinks, heads.window, heads.scale
    sizes = heads.num_kv_heads, group, width, padded, storage_of(rows, chip)
    # Without tensor cores, large blocks take long to compile.
    head_bytes = padded * (2 if qkv.element_size() == 2 else 64)

    if not rows.apart:  # They read each other's keys. Those alone store theirs again, to no harm.
        _store[(count * heads.num_kv_heads,)](
            *tokens, *places, out, turned, *sizes, triton.next_power_of_2(group),
            num_warps=1 if group * padded <= 1024 else 4, **chip.options,
        )  # fmt: skip
    if rows.alone:
        parts, masses = out, None
        if splits > 1:
            size = (rows.alone * heads.num_heads * splits, width)
            parts = qkv.new_empty(size, dtype=torch.float32)
            masses = parts.new_empty((len(parts), 2))
        grid = rows.alone, heads.num_kv_heads, splits
        tiling = tiling_alone(chip, group, head_bytes, splits, math.prod(grid))
        _attend_alone[grid](
            *tokens, *places, *scoring, parts, masses, turned, *sizes, heads.softcap,
            **tiling._asdict(), **chip.options,
        )  # fmt: skip
        if splits > 1:
            combine[heads.num_heads, rows.alone](
                parts, masses, rows.table, count, out, splits, width, padded, **chip.options
            )
    if tiles := rows.tiles.shape[1]:
        tiling = tiling_together(chip, head_bytes)
        _attend_tiles[heads.num_heads, TILE // tiling.height, tiles](
            rows.tiles, *places, *scoring, out, *sizes, heads.softcap, heads.window > 0,
            **tiling._asdict(), **chip.options,
        )  # fmt: skip
    return out


def storage_of(rows: Rows, chip: Chip) -> int:
    return ((_FP8 if chip.has_fp8 else _FP8_BY_BITS) if rows.is_fp8 else _PLAIN).value


def padded_size(size: int) -> int:
    return max(triton.next_power_of_2(size), _LEAST)
