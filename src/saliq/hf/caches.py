"""Stacking and shortening transformers' caches.

Stacked rows are padded on the left, as in a batch that transformers generates from.
"""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

# A source and the rows to take from it.
Part = tuple[Any, Sequence[int]]

_SPARE_COLUMNS = 128
STATES = ("conv_states", "recurrent_states")
_PLAIN = (DynamicLayer, getattr(cache_utils, "DummyLayer", DynamicLayer))
_STACKABLE = (
    *_PLAIN,
    DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


def is_plain(cache: Any) -> bool:
    """Whether it has nothing but keys, values and recurrent states, where we know to look."""
    is_dynamic = type(cache) is DynamicCache and not cache.offloading
    return is_dynamic and all(type(layer) in _STACKABLE for layer in cache.layers)


def states_of(layers: Sequence[Any]) -> list[Tensor]:
    tables = (getattr(layer, name, {}) for layer in layers for name in STATES)
    return [state for table in tables for state in table.values() if state is not None]


def cache_kind(cache: Any, length: int) -> Hashable | None:
    """Equal for caches that can be stacked; `None` unless this one plainly has `length` tokens."""
    if not is_plain(cache):
        return None
    kind: list[Any] = []
    for layer in cache.layers:
        if _has_keys(layer) and layer.keys.shape[2:-1] != (_columns(layer, length),):
            return None
        states = [state for name in STATES for state in getattr(layer, name, {}).values()]
        shapes = tuple(None if state is None else state.shape for state in states)
        kind.append((type(layer), _has_keys(layer), shapes))
    return tuple(kind)


def has_attention(cache: Any) -> bool:
    return any(map(_has_keys, cache.layers))


def keeps_every_token(cache: Any) -> bool:
    """Windows and recurrent states forget, so they cannot be taken back to an earlier token."""
    return type(cache) is DynamicCache and all(type(layer) in _PLAIN for layer in cache.layers)


def shorten(cache: Any, length: int) -> None:
    for layer in filter(_has_keys, cache.layers):
        layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]


def cache_bytes(cache: Any) -> int:
    held = (one for layer in cache.layers for one in vars(layer).values() if torch.is_tensor(one))
    return sum(tensor.nbytes for tensor in (*held, *states_of(cache.layers)))


def count_linear_tokens(cache: Any, count: int) -> None:
    """For recurrent states that have taken `count` tokens elsewhere."""
    for layer in cache.layers:
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear = layer.cumulative_length_linear + count


def spoil_recurrent_states(cache: Any) -> bool:
    """Fill them with NaN, to see whether they are read. False if there are none."""
    held = (getattr(layer, "recurrent_states", {}).values() for layer in cache.layers)
    spoiled = [state.fill_(torch.nan) for states in held for state in states if state is not None]
    return bool(spoiled)


def stack_caches(parts: Sequence[Part], longest: int) -> Any:
    """Use up caches of one kind, a layer at a time, so that they are never in memory twice."""
    stacked = copy.copy(parts[0][0])
    stacked.layers = []
    while parts[0][0].layers:
        layers = [(cache.layers.pop(0), rows) for cache, rows in parts]
        stacked.layers.append(_stack_layers(layers, longest))
    return stacked


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def _columns(layer: Any, length: int) -> int:
    return min(length, layer.sliding_window - 1) if layer.is_sliding else length


def _stack_layers(parts: Sequence[Part], longest: int) -> Any:
    layer = copy.copy(parts[0][0])
    if _has_keys(layer):
        columns = _columns(layer, longest)
        layer.key_buffer = _GrowingBuffer([(one.keys, rows) for one, rows in parts], columns)
        layer.value_buffer = _GrowingBuffer([(one.values, rows) for one, rows in parts], columns)
        layer.keys, layer.values = layer.key_buffer.last(columns), layer.value_buffer.last(columns)
        layer.__class__ = _BUFFERED.get(type(layer), type(layer))
        if layer.is_sliding:
            layer.cumulative_length = longest
        if not isinstance(layer, _BufferedLayer):
            del layer.key_buffer, layer.value_buffer
    for name in STATES:
        if hasattr(layer, name):
            setattr(layer, name, _stack_states([(getattr(one, name), rows) for one, rows in parts]))
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, longest)
    return layer


def _stack_states(parts: Sequence[Part]) -> dict[int, Tensor | None]:
    return {
        key: None
        if first is None
        else torch.cat([states[key][list(rows)] for states, rows in parts])
        for key, first in parts[0][0].items()
    }


class _GrowingBuffer:
    """Keys or values `[rows, heads, columns, width]` that grow without being copied each time."""

    def __init__(self, parts: Sequence[Part], columns: int) -> None:
        self._fill(parts, columns)

    def last(self, columns: int) -> Tensor:
        return self._buffer[:, :, self._end - columns : self._end]

    def append(self, held: Tensor, column: Tensor) -> Tensor:
        """`held`, which are the last columns, and then one more."""
        if self._end == self._buffer.shape[2]:
            self._fill([(held, range(len(held)))], held.shape[2])
        self._end += 1
        self.last(1).copy_(column)
        return self.last(held.shape[2] + 1)

    def _fill(self, parts: Sequence[Part], columns: int) -> None:
        first, height = parts[0][0], sum(len(rows) for _, rows in parts)
        # Masked columns are still multiplied, so they must hold numbers.
        buffer = first.new_zeros(height, first.shape[1], columns + _SPARE_COLUMNS, first.shape[3])
        top = 0
        for source, rows in parts:
            taken = source[:, :, -columns:]
            if len(rows) < len(source):
                taken = torch.cat([taken[row : row + 1] for row in rows])
            buffer[top : top + len(rows), :, columns - taken.shape[2] : columns] = taken
            top += len(rows)
        self._buffer, self._end = buffer, columns


class _BufferedLayer(DynamicLayer):
    key_buffer: _GrowingBuffer
    value_buffer: _GrowingBuffer

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        assert self.keys is not None and self.values is not None
        self.keys = self.key_buffer.append(self.keys, key_states)
        self.values = self.value_buffer.append(self.values, value_states)
        return self.keys, self.values


class _BufferedWindow(_BufferedLayer, DynamicSlidingWindowLayer):
    is_sliding = True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        keys, values = super().update(key_states, value_states)
        self.cumulative_length += 1
        kept = _columns(self, self.cumulative_length)
        self.keys, self.values = keys[:, :, -kept:], values[:, :, -kept:]
        return keys, values


_BUFFERED: dict[Any, Any] = {
    DynamicLayer: _BufferedLayer,
    DynamicSlidingWindowLayer: _BufferedWindow,
}
