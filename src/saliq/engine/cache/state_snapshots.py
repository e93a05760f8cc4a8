"""Recurrent states that later prompts can go on from. Unlike keys, they hold for one length."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(eq=False)
class StateSnapshot:
    """Its `pages` serve for any number of its `tokens` from `num_settled` on."""

    key: bytes
    tokens: Sequence[int]
    num_settled: int
    pages: list[int]

    def usable(self, tokens: Sequence[int]) -> int:
        """How many of `tokens`."""
        own, length = self.tokens, self.num_settled
        most = min(len(own), len(tokens))
        # Comparing one token first spares copying most of them.
        if length > most or (length and own[length - 1] != tokens[length - 1]):
            return 0
        if own[:length] != tokens[:length]:
            return 0
        while length < most and own[length] == tokens[length]:
            length += 1
        return length


class StateSnapshots:
    """They are found by their tokens, and dropped by any of their pages."""

    def __init__(self) -> None:
        self._by_key: dict[bytes, list[StateSnapshot]] = {}
        self._by_page: dict[int, StateSnapshot] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._by_page

    def find(self, key: bytes, tokens: Sequence[int]) -> tuple[StateSnapshot | None, int]:
        """The one that serves for the most of `tokens`, and for how many."""
        found = ((one, one.usable(tokens)) for one in self._by_key.get(key, ()))
        best, length = max(found, key=lambda pair: pair[1], default=(None, 0))
        return best if length else None, length

    def has_as_good(self, key: bytes, tokens: Sequence[int], num_settled: int) -> bool:
        earlier = (one for one in self._by_key.get(key, ()) if one.num_settled <= num_settled)
        return any(one.usable(tokens) == len(tokens) for one in earlier)

    def add(self, snapshot: StateSnapshot) -> None:
        self._by_key.setdefault(snapshot.key, []).append(snapshot)
        self._by_page |= dict.fromkeys(snapshot.pages, snapshot)

    def drop(self, page: int) -> list[int]:
        """The one that has `page`, if any has. Returns its other pages."""
        if (snapshot := self._by_page.get(page)) is None:
            return []
        self._by_key[snapshot.key].remove(snapshot)
        if not self._by_key[snapshot.key]:
            del self._by_key[snapshot.key]
        for own in snapshot.pages:
            del self._by_page[own]
        return [own for own in snapshot.pages if own != page]
