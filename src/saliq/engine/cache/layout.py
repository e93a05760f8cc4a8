"""What a model keeps for each token, and where that lies in a page."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from saliq.hf.caches import has_attention, is_plain, states_of
from saliq.kernels.fused_ops import PAGE, AttentionSpec, DeltaSpec

# Smaller pages would waste less, but each KV group is one more page to look after.
_USUAL_GROUPS = 8


@dataclass(frozen=True)
class KVLayout:
    """`layers` go by their index in the model's cache. Those with one window form KV groups.

    Every group's pages have `token_elements` for a token, so that one pool serves them all, and
    the states of the `recurrent` layers too. A model that `has_opaque_states` has recurrent states
    that only its own code can update. One that `needs_cache` has other layers that keep no keys,
    and its code expects a cache in every pass.
    """

    layers: dict[int, AttentionSpec]
    windows: tuple[int, ...]
    token_elements: int
    recurrent: dict[int, DeltaSpec]
    has_opaque_states: bool
    needs_cache: bool
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, cache: Any, has_latents: bool, pages_states: bool = False) -> Self | None:
        """`None` unless `cache` has been used, and has keys and values of one shape.

        In a model that `has_latents`, a layer with one head has those in place of its keys, and
        the rotary part of its key in place of its values. If it `pages_states`, they must all be
        those of the delta rule.
        """
        if not is_plain(cache) or not has_attention(cache):
            return None
        layers = {}
        for index, layer in enumerate(cache.layers):
            if getattr(layer, "keys", None) is None:
                continue
            if layer.keys.ndim != 4:
                return None
            like, (_, count, _, head_dim) = layer.keys, layer.keys.shape
            window = layer.sliding_window if layer.is_sliding else 0
            if has_latents and count == 1 and not window:
                width = head_dim + layer.values.shape[3]
                layers[index] = AttentionSpec(1, 1, width, latent_dim=head_dim)
            elif layer.keys.shape == layer.values.shape:
                layers[index] = AttentionSpec(count, count, head_dim, window=window)
            else:
                return None
        recurrent = _recurrent_layers(cache, like.dtype) if pages_states else {}
        if recurrent is None or (recurrent and any(one.window for one in layers.values())):
            return None
        # A page of one-byte numbers must hold a cell too.
        least = (-(-one.cell_bytes // (16 * PAGE)) * 16 for one in recurrent.values())
        size = max([_page_elements(list(layers.values())), *least])
        layers, windows = _grouped(layers, size)
        recurrent = {at: replace(one, page_elements=PAGE * size) for at, one in recurrent.items()}
        is_opaque = not recurrent and bool(states_of(cache.layers))
        needs_cache = is_opaque or len(layers) + len(recurrent) < len(cache.layers)
        return cls(
            layers, windows, size, recurrent, is_opaque, needs_cache, like.dtype, like.device
        )

    @property
    def has_states(self) -> bool:
        return self.has_opaque_states or bool(self.recurrent)

    def state_pages(self, is_fp8: bool) -> int:
        """How many a sequence takes, whatever its length."""
        ends = (
            -(-(one.first_cell + one.value_heads) // one.cells_per_page(is_fp8))
            for one in self.recurrent.values()
        )
        return max(ends, default=0)


def _recurrent_layers(cache: Any, dtype: torch.dtype) -> dict[int, DeltaSpec] | None:
    """`None` unless their cells are all alike."""
    found, cells = {}, 0
    for index, layer in enumerate(cache.layers):
        if not (states := states_of([layer])):
            continue
        if [state.ndim for state in states] != [3, 4]:
            return None
        (_, channels, taps), (_, heads, key_dim, value_dim) = (state.shape for state in states)
        key_heads = (channels - heads * value_dim) // (2 * key_dim)
        found[index] = DeltaSpec(key_heads, heads, key_dim, value_dim, taps, dtype, cells)
        cells += heads
    return found if len({replace(one, first_cell=0) for one in found.values()}) == 1 else None


def _elements(heads: AttentionSpec) -> int:
    return math.prod(heads.page_shape) // PAGE


def _page_elements(layers: list[AttentionSpec]) -> int:
    """Enough for all the layers of the window that has the least."""
    by_window: Counter[int] = Counter()
    for heads in layers:
        by_window[heads.window] += _elements(heads)
    widest = max(map(_elements, layers))
    return max(
        min(by_window.values()), widest, by_window.total() // _USUAL_GROUPS // widest * widest
    )


def _grouped(
    layers: dict[int, AttentionSpec], size: int
) -> tuple[dict[int, AttentionSpec], tuple[int, ...]]:
    placed, windows, used = {}, list[int](), 0
    for index, heads in sorted(layers.items(), key=lambda pair: pair[1].window):
        if windows[-1:] != [heads.window] or used + _elements(heads) > size:
            windows.append(heads.window)
            used = 0
        placed[index] = replace(heads, place=used, kv_group=len(windows) - 1)
        used += _elements(heads)
    final = {index: replace(placed[index], kv_groups=len(windows)) for index in layers}
    return final, tuple(windows)
