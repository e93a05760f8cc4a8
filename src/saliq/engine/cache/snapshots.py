"""Prefix reuse where there are no pages to share: whole caches of earlier prompts."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

from saliq.engine.cache.prefix_tree import common_length
from saliq.hf.caches import cache_bytes, cache_kind, keeps_every_token, shorten

_MOST_SNAPSHOTS = 16


class CachedPrefix(NamedTuple):
    """A transformers cache, and how many tokens it holds."""

    cache: Any
    length: int


@dataclass(eq=False)
class _Snapshot:
    key: bytes
    tokens: list[int]
    cache: Any

    def usable(self, shared: int) -> int:
        """Windows and recurrent states cannot be taken back to an earlier token."""
        length = len(self.tokens)
        can_shorten = keeps_every_token(self.cache) and cache_kind(self.cache, length)
        return shared if shared == length or can_shorten else 0


class Snapshots:
    """The latest that fit in `most_bytes`. Without that, there is one conversation to remember."""

    def __init__(self, most_bytes: int | None) -> None:
        self._most_bytes = most_bytes
        self._kept: list[_Snapshot] = []

    def find(self, key: bytes, tokens: list[int], shortest: int) -> tuple[CachedPrefix | None, int]:
        """The longest start for `tokens`; and where they part from the most similar prompt."""
        shared = {one: common_length(one.tokens, tokens) for one in self._kept if one.key == key}
        best = max(shared, key=lambda one: one.usable(shared[one]), default=None)
        parting = max(shared.values(), default=0)
        if self._most_bytes is None:
            self._kept, parting = [], 0
        if best is None or (length := best.usable(shared[best])) < shortest:
            return None, parting
        cache = best.cache
        if self._most_bytes is not None:
            self._kept.sort(key=lambda one: one is best)
            cache = copy.deepcopy(cache)
        if length < len(best.tokens):
            shorten(cache, length)
        return CachedPrefix(cache, length), parting

    def add(self, key: bytes, tokens: list[int], cache: Any, is_in_use: bool) -> None:
        most = self._most_bytes
        if most is not None and cache_bytes(cache) > most:
            return
        others = [one for one in self._kept if (one.key, one.tokens) != (key, tokens)]
        self._kept = [*others, _Snapshot(key, tokens, copy.deepcopy(cache) if is_in_use else cache)]
        del self._kept[:-_MOST_SNAPSHOTS]
        while most is not None and sum(cache_bytes(one.cache) for one in self._kept) > most:
            del self._kept[0]
