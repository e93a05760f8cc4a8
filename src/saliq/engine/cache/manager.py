"""Who holds which pages. vLLM calls this its block manager.

A page is free, or held by sequences, or idle: kept in the prefix tree, or in a snapshot of
recurrent states, until its memory is needed.
"""

import bisect
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from saliq.core.host_memory import free_host_memory
from saliq.engine.cache.layout import KVLayout
from saliq.engine.cache.pool import PagePool
from saliq.engine.cache.prefix_tree import Node
from saliq.engine.cache.state_snapshots import StateSnapshot, StateSnapshots
from saliq.kernels.fused_ops import LAG, PAGE

# Where memory is shared with other work, the cache grows no further for the sake of idle pages.
MODEST_BYTES = 2 << 30
# Of a GPU, for a pass's activations and logits, CUDA graphs and vision towers.
_WORKING_BYTES = 6 << 30
# A snapshot in the middle of a prompt costs a pass, and must spare later prompts so many tokens.
_WORTH_A_SNAPSHOT = 32
_NO_CONTEXT_IS_LONGER = 1 << 30


@dataclass(frozen=True)
class CacheSettings:
    """Without `most_bytes` it grows as it must. If it `reuses`, prompts share what they can."""

    most_bytes: int | None = None
    is_fp8: bool = False
    reuses: bool = True


def affordable_bytes(device: torch.device) -> int:
    """What a server's cache may take of the memory that is free now."""
    if device.type == "cpu":
        return free_host_memory() // 2
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    return free - min(free // 3, _WORKING_BYTES)


@dataclass(frozen=True)
class Origin:
    """How a prompt begins. A token's position is its column plus `shift`, as pictures may have it.

    A later prompt can go on from no fewer than `shortest` tokens.
    """

    shift: int = 0
    shortest: int = 1


@dataclass(eq=False)
class PageTable:
    """One sequence's `pages`: for each `PAGE` of its tokens, one for each KV group.

    Those before a group's `first_pages` are 0, since its window has left them. `key` tells its
    pictures from others, or is `None` if it shares nothing. `num_shared` of its tokens are in the
    tree, below and at `node`. Opaque recurrent `states` go with it.

    Other recurrent states are in its `state_pages`, and have taken in `num_settled` tokens. At
    `parting`, its prompt leaves earlier ones, probably where a system prompt ends.
    """

    key: bytes | None
    first_pages: list[int]
    pages: "array[int]" = field(default_factory=lambda: array("q"))
    origin: Origin = field(default_factory=Origin)
    node: Node | None = None
    num_shared: int = 0
    states: list[Tensor] = field(default_factory=list)
    state_pages: list[int] = field(default_factory=list)
    num_settled: int = 0
    parting: int = 0

    def page(self, index: int, group: int) -> int:
        return self.pages[index * len(self.first_pages) + group]


class KVCache:
    """A pass adds at most `most_new` tokens to a sequence, which bounds what a window holds."""

    def __init__(self, layout: KVLayout, settings: CacheSettings, most_new: int = PAGE) -> None:
        self.layout, self.is_fp8, self.most_new = layout, settings.is_fp8, most_new
        self.pool = PagePool(layout, settings.is_fp8, settings.most_bytes)
        self._reuses = settings.reuses and not layout.has_opaque_states
        self._is_modest = settings.most_bytes is None or layout.device.type == "cpu"
        self._state_pages = layout.state_pages(settings.is_fp8)
        self._tree, self._snapshots = Node((), None), StateSnapshots()
        self._origins: WeakKeyDictionary[Node, Origin] = WeakKeyDictionary()
        self._nodes: dict[int, Node] = {}
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def num_held(self) -> int:
        return len(self._holders)

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> float:
        return self.pool.limit - self.num_held

    @property
    def most_tokens(self) -> int:
        """Of a sequence that has the cache to itself. It may begin by copying pages."""
        pages = self.pool.limit - len(self.layout.windows) - (1 + self._reuses) * self._state_pages
        return bisect.bisect_right(range(1, _NO_CONTEXT_IS_LONGER), pages, key=self._pages_for)

    def missing(self, table: PageTable, length: int) -> int:
        """The pages that it still needs on its way to `length` tokens."""
        return max(0, self._pages_for(length) - len(table.pages) + sum(table.first_pages))

    def open(self, tokens: Sequence[int], key: bytes | None, spare: int = 0) -> PageTable | None:
        """A table that has the first `num_shared` of `tokens` already, but never the last.

        `None` unless all of them fit, with `spare` pages left.
        """
        groups = len(self.layout.windows)
        table = PageTable(key if self._reuses else None, [0] * groups)
        snapshot = self._find_prefix(table, tokens[:-1])
        sources = [*map(self._hold, snapshot.pages)] if snapshot else []
        # Its owner may still be writing to the last page, so that is copied.
        copies = groups if table.num_shared % PAGE else 0
        needed = self.missing(table, len(tokens)) + copies + self._state_pages + spare
        fits = (
            self.available >= needed
            and self._copy_last_pages(table, copies)
            and self._take_state_pages(table.state_pages, sources)
        )
        self._let_go_of_all(sources)
        if not fits:
            self.release(table)
        return table if fits else None

    def extend(self, table: PageTable, length: int) -> bool:
        """Give it pages for `length` tokens. False if there are too few."""
        groups = len(table.first_pages)
        for at in range(len(table.pages), -(-length // PAGE) * groups):
            page = 0 if at // groups < table.first_pages[at % groups] else self._take_page()
            if page is None:
                return False
            table.pages.append(page)
        return True

    def commit(self, table: PageTable, tokens: Sequence[int], count: int, is_end: bool) -> None:
        """Its first `count` tokens are final.

        Only at an end is a part of a page shared, and a copy of the recurrent states.
        """
        self._share(table, tokens, count if is_end else count // PAGE * PAGE)
        self.slide(table, count)
        has_room = is_end and self.available >= self._state_pages
        if has_room and (snapshot := self._new_snapshot(table, tokens, count)):
            if self._take_state_pages(snapshot.pages, table.state_pages):
                self._snapshots.add(snapshot)
            self._let_go_of_all([*snapshot.pages])

    def close(self, table: PageTable, tokens: Sequence[int], count: int) -> None:
        """`release` it, and leave its first `count` tokens to later prompts."""
        self._share(table, tokens, count)
        self.slide(table, count)
        if snapshot := self._new_snapshot(table, tokens, count):
            snapshot.pages += table.state_pages
            self._snapshots.add(snapshot)
        self.release(table)

    def slide(self, table: PageTable, count: int) -> None:
        """Let go of the pages that no token sees, from the last of its first `count` on."""
        groups = len(table.first_pages)
        for group, window in enumerate(self.layout.windows):
            if window and (first := _first_page(window, count - 1)) > table.first_pages[group]:
                stop = min(first * groups, len(table.pages))
                for at in range(table.first_pages[group] * groups + group, stop, groups):
                    self._let_go(table.pages[at])
                    table.pages[at] = 0
                table.first_pages[group] = first

    def release(self, table: PageTable, is_spoiled: bool = False) -> None:
        """Later pages are evicted first, since they are of no use without the earlier ones."""
        self._let_go_of_all(table.state_pages)
        while table.pages:
            if page := table.pages.pop():
                if is_spoiled:
                    self._unshare(page)
                self._let_go(page)

    def _pages_for(self, length: int) -> int:
        whole = -(-length // PAGE)
        return sum(
            min(whole, (window + self.most_new) // PAGE + 2) if window else whole
            for window in self.layout.windows
        )

    def _copy_last_pages(self, table: PageTable, count: int) -> bool:
        for at in range(len(table.pages) - count, len(table.pages)):
            if (page := self._take_page()) is None:
                return False
            self.pool.copy(table.pages[at], page)
            self._let_go(table.pages[at])
            table.pages[at] = page
        return True

    def _take_state_pages(self, pages: list[int], sources: list[int]) -> bool:
        """Into `pages`, as copies if there are `sources`. False if there are too few."""
        while len(pages) < self._state_pages:
            if (page := self._take_page()) is None:
                return False
            pages.append(page)
        for source, page in zip(sources, pages, strict=False):
            self.pool.copy(source, page)
        return True

    def _new_snapshot(
        self, table: PageTable, tokens: Sequence[int], count: int
    ) -> StateSnapshot | None:
        """With no pages yet. `None` if it would be of no use."""
        if not table.state_pages or table.key is None or count < max(table.num_settled, 1):
            return None
        given = table.key, tokens[:count], table.num_settled
        return None if self._snapshots.has_as_good(*given) else StateSnapshot(*given, [])

    def _find_prefix(self, table: PageTable, tokens: Sequence[int]) -> StateSnapshot | None:
        root = None if table.key is None else self._tree.children.get(tuple(table.key))
        if root is None:
            return None
        origin, path = self._origins[root], list(root.path(tokens))
        # For each group, the last node so far that has lost its page.
        gaps = [-1] * len(self.layout.windows)
        for index, (node, length) in enumerate(path):
            gaps = [gap if group in node.pages else index for group, gap in enumerate(gaps)]
            firsts = [_first_page(window, length - 1) for window in self.layout.windows]
            if length >= origin.shortest and all(map(int.__lt__, gaps, firsts)):
                table.num_shared, table.first_pages = length, firsts
        snapshot = self._back_to_snapshot(table, tokens, origin) if self._state_pages else None
        if not (count := -(-table.num_shared // PAGE)):
            return None
        whole = table.num_shared // PAGE
        table.origin, table.node = origin, path[whole - 1][0] if whole else None
        for index, (node, _) in enumerate(path[:count]):
            for group, first in enumerate(table.first_pages):
                table.pages.append(self._hold(node.pages[group]) if index >= first else 0)
        return snapshot

    def _back_to_snapshot(
        self, table: PageTable, tokens: Sequence[int], origin: Origin
    ) -> StateSnapshot | None:
        """Keys and values are of use only as far as there are states to go with them."""
        assert table.key is not None
        snapshot, length = self._snapshots.find(table.key, tokens[: table.num_shared])
        if length < origin.shortest:
            snapshot, length = None, 0
        if length + _WORTH_A_SNAPSHOT <= table.num_shared <= len(tokens) - LAG:
            table.parting = table.num_shared
        table.num_shared, table.num_settled = length, snapshot.num_settled if snapshot else 0
        return snapshot

    def _share(self, table: PageTable, tokens: Sequence[int], count: int) -> None:
        while table.key is not None and table.num_shared < count:
            self._share_next_page(table, tokens, count)

    def _share_next_page(self, table: PageTable, tokens: Sequence[int], most: int) -> None:
        index = table.num_shared // PAGE
        table.num_shared = min((index + 1) * PAGE, most)
        parent = table.node or self._root(table)
        node = parent.child(tuple(tokens[index * PAGE : table.num_shared]))
        for group in range(len(table.first_pages)):
            if (page := table.page(index, group)) and self._nodes.get(page) is not node:
                self._unshare(page)  # It may be there with fewer tokens.
                if node.pages.setdefault(group, page) == page:
                    self._nodes[page] = node
        if len(node.tokens) == PAGE:
            table.node = node

    def _root(self, table: PageTable) -> Node:
        assert table.key is not None
        root = self._tree.child(tuple(table.key))
        shortest = max(self._origins.get(root, table.origin).shortest, table.origin.shortest)
        self._origins[root] = Origin(table.origin.shift, shortest)
        return root

    def _unshare(self, page: int) -> None:
        if (node := self._nodes.pop(page, None)) is not None:
            node.pages = {group: one for group, one in node.pages.items() if one != page}
            node.prune()
        for other in self._snapshots.drop(page):
            if other in self._idle:
                del self._idle[other]
                self.pool.free.append(other)

    def _take_page(self) -> int | None:
        pool = self.pool
        is_large_enough = self._is_modest and pool.size * pool.page_bytes >= MODEST_BYTES
        if not pool.free and not (is_large_enough and self._idle):
            pool.grow()
        if pool.free:
            return self._hold(pool.free.pop())
        if not self._idle:
            return None
        page = next(iter(self._idle))
        self._unshare(page)
        return self._hold(page)

    def _hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] += 1
        return page

    def _let_go_of_all(self, pages: list[int]) -> None:
        while pages:
            self._let_go(pages.pop())

    def _let_go(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            if page in self._nodes or page in self._snapshots:
                self._idle[page] = None
            else:
                self.pool.free.append(page)


def _first_page(window: int, column: int) -> int:
    """The first that the token in `column` sees."""
    return max(column - window + 1, 0) // PAGE if window else 0
