"""Which pages hold which prompts: a tree with a page's tokens at each node.

Tokens are compared, not hashed, so no prompt can be taken for another. SGLang's RadixAttention
(Zheng and others, 2024) keeps such a tree.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from saliq.kernels.fused_ops import PAGE

Tokens = tuple[int, ...]


@dataclass(eq=False)
class Node:
    """`pages` are by KV group, less those that were evicted. Only a leaf may be short of a page."""

    tokens: Tokens
    parent: "Node | None"
    pages: dict[int, int] = field(default_factory=dict)
    children: dict[Tokens, "Node"] = field(default_factory=dict)
    ordered: list[Tokens] = field(default_factory=list)

    def child(self, tokens: Tokens) -> "Node":
        """It is made if there is none."""
        if tokens not in self.children:
            self.children[tokens] = Node(tokens, self)
            bisect.insort(self.ordered, tokens)
        return self.children[tokens]

    def path(self, tokens: Sequence[int]) -> Iterator[tuple["Node", int]]:
        """The nodes along `tokens`, and how many have matched by the end of each."""
        node = self
        for start in range(0, len(tokens), PAGE):
            wanted = tuple(tokens[start : start + PAGE])
            if len(wanted) < PAGE or wanted not in node.children:
                # Whichever shares the most with it is next to it in order.
                at = bisect.bisect_left(node.ordered, wanted)
                nearby = node.ordered[max(at - 1, 0) : at + 1]
                count, best = max(
                    ((common_length(one, wanted), one) for one in nearby), default=(0, ())
                )
                if count:
                    yield node.children[best], start + count
                return
            node = node.children[wanted]
            yield node, start + PAGE

    def prune(self) -> None:
        """Take it out of the tree if it leads to no page, and so on upwards."""
        node = self
        while (parent := node.parent) is not None and not (node.pages or node.children):
            del parent.children[node.tokens]
            del parent.ordered[bisect.bisect_left(parent.ordered, node.tokens)]
            node.parent, node = None, parent


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Both must be of one type."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])
