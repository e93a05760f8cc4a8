"""Keys and values between transformers' caches and pages, for what a model's own pass must read."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from saliq.engine.cache.layout import KVLayout
from saliq.engine.cache.manager import KVCache, PageTable
from saliq.hf.caches import count_linear_tokens, is_plain, states_of
from saliq.kernels.fused_ops import PAGE, AttentionSpec, DeltaSpec


class Prefilled(NamedTuple):
    """A prompt in one `row` of a transformers cache. `position` is that of the next token."""

    cache: Any
    row: int
    position: int


def can_copy(layout: KVLayout, cache: Any, length: int) -> bool:
    """Whether `cache` has what `layout` describes for its last `length` tokens, and no more."""
    if not is_plain(cache):
        return False
    # Some layers keep keys only if there are pictures to attend to.
    keyed = {
        at: one for at, one in enumerate(cache.layers) if getattr(one, "keys", None) is not None
    }
    return keyed.keys() == layout.layers.keys() and all(
        [(part.shape[1], part.shape[3]) for part in (one.keys, one.values)]
        == [(heads.num_kv_heads, width) for width in _widths(heads)]
        and one.keys.shape[2] >= _seen(heads, length)
        and (one.keys.dtype, one.keys.device) == (layout.dtype, layout.device)
        for one, heads in zip(keyed.values(), layout.layers.values(), strict=True)
    )


def copy_in(kv_cache: KVCache, table: PageTable, source: Prefilled, length: int) -> None:
    """The row's last `length` tokens. Opaque states stay where they are, and are used there."""
    for index, heads in kv_cache.layout.layers.items():
        layer, count = source.cache.layers[index], _seen(heads, length)
        both = [one[source.row, :, one.shape[2] - count :] for one in (layer.keys, layer.values)]
        if kv_cache.is_fp8:
            largest = torch.finfo(kv_cache.pool.dtype).max
            both = [one.clamp(-largest, largest) for one in both]
        for paged, plain in _by_page(kv_cache, table, heads, length, both):
            paged.copy_(plain)
    if kv_cache.layout.has_opaque_states:
        table.states = [state[source.row, None] for state in states_of(source.cache.layers)]
    for index, spec in kv_cache.layout.recurrent.items():
        recent, state = (one[source.row] for one in states_of([source.cache.layers[index]]))
        in_slots, channels, taps = _recent_inputs(spec, length, state.device)
        for some, states, slots in kv_cache.pool.cells(table.state_pages, spec):
            states.copy_(state[some])
            slots[in_slots] = recent[channels[some], taps].to(slots.dtype)
        table.num_settled = length


def copy_out(
    kv_cache: KVCache, rows: Sequence[tuple[PageTable, int]], cache: Any, count: int
) -> None:
    """Add to `cache` the last `count` tokens of each table, which comes with its length."""
    layout = kv_cache.layout
    for index, heads in layout.layers.items():
        shape = (len(rows), heads.num_kv_heads, count)
        both = [
            torch.zeros(*shape, width, dtype=layout.dtype, device=layout.device)
            for width in _widths(heads)
        ]
        for row, (table, length) in enumerate(rows):
            seen = [one[row, :, count - _seen(heads, count) :] for one in both]
            for paged, plain in _by_page(kv_cache, table, heads, length, seen):
                plain.copy_(paged)
        cache.layers[index].update(*both)
    for row, (table, length) in enumerate(rows):
        for index, spec in layout.recurrent.items():
            assert table.num_settled == length
            in_slots, channels, taps = _recent_inputs(spec, length, layout.device)
            with torch.inference_mode():  # The cache's states may have been made in it.
                recent, state = (one[row] for one in states_of([cache.layers[index]]))
                for some, states, slots in kv_cache.pool.cells(table.state_pages, spec):
                    state[some] = states
                    recent[channels[some], taps] = slots[in_slots].to(recent.dtype)
    count_linear_tokens(cache, count)


def _recent_inputs(
    spec: DeltaSpec, length: int, device: torch.device
) -> tuple[tuple[slice, Tensor, slice], Tensor, Tensor]:
    """The convolution's last inputs: where slots have them, and a cache's channels and taps.

    Either gives `[heads, tokens, channels]`.
    """
    keys = spec.key_heads * spec.key_dim
    queries = torch.arange(keys, device=device).view(spec.key_heads, -1)
    queries = queries.repeat_interleave(spec.value_heads // spec.key_heads, 0)
    values = torch.arange(spec.value_heads * spec.value_dim, device=device).view(len(queries), -1)
    channels = torch.cat([queries, keys + queries, 2 * keys + values], 1)[:, None]
    ages = torch.arange(1, min(spec.taps, length) + 1, device=device)
    in_slots = slice(None), (length - ages) % spec.slots, slice(channels.shape[-1])
    return in_slots, channels, spec.taps - ages[:, None]


def _seen(heads: AttentionSpec, count: int) -> int:
    """How many of the last `count` tokens the next one attends to."""
    return min(count, heads.window - 1) if heads.window else count


def _widths(heads: AttentionSpec) -> tuple[int, int]:
    return heads.latent_dim or heads.head_dim, heads.head_dim - heads.latent_dim


def _by_page(
    kv_cache: KVCache, table: PageTable, heads: AttentionSpec, stop: int, both: list[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """`both` are keys and values `[heads, tokens, width]`, for the last tokens before `stop`."""
    start = stop - both[0].shape[1]
    for index in range(start // PAGE, -(-stop // PAGE)):
        low, high = max(start, index * PAGE), min(stop, (index + 1) * PAGE)
        page = kv_cache.pool.layer(table.page(index, heads.kv_group), heads)
        for paged, plain in zip(page, both, strict=True):
            yield paged.narrow(1, low % PAGE, high - low), plain.narrow(1, low - start, high - low)
