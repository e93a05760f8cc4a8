"""One pass as numbers: which tokens it has, and where their pages are."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from saliq.engine.cache.manager import PageTable
from saliq.kernels.fused_ops import LAG, TILE, Rows

# So few tokens of a sequence fill too little of a tile, and attend each on its own.
MOST_ALONE = 8


class Span(NamedTuple):
    """A sequence's `tokens` from `column` on. The last few, as `logits` says, get logits.

    Recurrent states stay behind by `unsettled` tokens, which a later span may then replace.
    """

    table: PageTable
    column: int
    tokens: Sequence[int]
    logits: int = 1
    positions: Sequence[int] | None = None
    unsettled: int = 0

    @property
    def num_settled(self) -> int:
        """Of its sequence, after its pass."""
        settled = self.table.num_settled
        assert settled <= self.column <= settled + LAG and self.unsettled <= LAG
        return max(settled, self.column + len(self.tokens) - self.unsettled)


class Shape(NamedTuple):
    """What a graph holds fixed. Logits are for `picks` rows, or with none, for all.

    `Rows` explains the others.
    """

    rows: int
    alone: int
    tiles: int
    picks: int
    splits: int
    apart: bool
    is_fp8: bool
    is_exact: bool = False
    is_recurrent: bool = False

    @property
    def spans(self) -> int:
        """The most that recurrent layers may be told of."""
        return self.is_recurrent and min(self.alone + self.tiles, self.rows)

    @classmethod
    def of(cls, spans: Sequence[Span], is_fp8: bool, most_alone: int = MOST_ALONE) -> "Shape":
        lengths = [len(span.tokens) for span in spans]
        rows, picks = sum(lengths), sum(span.logits for span in spans)
        alone = sum(length for length in lengths if length <= most_alone)
        tiles = sum(-(-length // TILE) for length in lengths if length > most_alone)
        picks = 0 if picks == rows == alone else max(picks, 1)
        return cls(rows, alone, tiles, picks, 1, len(spans) == rows == alone, is_fp8)


class Inputs(NamedTuple):
    rows: Rows
    tokens: Tensor
    positions: Tensor
    picks: Tensor

    @classmethod
    def within(cls, numbers: Tensor, shape: Shape) -> "Inputs":
        """Views of what `flattened` gave, which may have more after it."""
        sizes = [3 * shape.rows, shape.rows, shape.rows, 2 * shape.tiles, shape.picks]
        sizes.append(5 * shape.spans)
        table, tokens, positions, tiles, picks, spans, pages = numbers.split(
            [*sizes, len(numbers) - sum(sizes)]
        )
        rows = Rows(
            table.view(3, shape.rows), pages, tiles.view(2, shape.tiles),
            shape.alone, shape.apart, shape.splits, shape.is_fp8,
            spans.view(5, shape.spans) if shape.is_recurrent else None,
        )  # fmt: skip
        return cls(rows, tokens, positions, picks)

    @contextmanager
    def rehearsed(self) -> Iterator[None]:
        """Within this, a pass leaves recurrent states as they are, and so can be repeated."""
        if self.rows.spans is None:
            yield
            return
        settled = self.rows.spans[-1].clone()
        self.rows.spans[-1].fill_(-1)
        try:
            yield
        finally:
            self.rows.spans[-1].copy_(settled)


def row_order(spans: Sequence[Span], most_alone: int = MOST_ALONE) -> list[int]:
    """Spans that attend alone come first among the rows."""
    return sorted(range(len(spans)), key=lambda at: len(spans[at].tokens) > most_alone)


def flattened(spans: Sequence[Span], shape: Shape, most_alone: int = MOST_ALONE) -> "array[int]":
    """Logits come in the order given."""
    starts, columns, alone, tokens, positions = (list[int]() for _ in range(5))
    pages = array("q")
    tiles, recurrent, stops = [], [], [0] * len(spans)
    for index in row_order(spans, most_alone):
        table, column, own_tokens, _, own_positions, _ = spans[index]
        count, position = len(own_tokens), column + table.origin.shift
        if count > most_alone:
            tiles += [
                (column + at, len(tokens) + at, min(TILE, count - at))
                for at in range(0, count, TILE)
            ]
        starts += [len(pages)] * count
        columns += range(column, column + count)
        alone += [count <= most_alone] * count
        tokens += own_tokens
        positions += own_positions or range(position, position + count)
        pages += table.pages
        stops[index] = len(tokens)
        if shape.is_recurrent:
            settled = table.num_settled, spans[index].num_settled
            recurrent.append((len(tokens) - count, count, len(pages), *settled))
            pages.fromlist(table.state_pages)
    # The longest tiles start first, so that a GPU ends on short ones.
    tiles.sort(reverse=True)
    pairs = zip(spans, stops, strict=True) if shape.picks else ()
    picks = [row for span, stop in pairs for row in range(stop - span.logits, stop)]
    numbers = array("q")
    for field, size, filler in (
        (starts, shape.rows, 0),
        (columns, shape.rows, -1),
        (alone, shape.rows, shape.apart),
        (tokens, shape.rows, 0),
        (positions, shape.rows, 0),
        ([row for _, row, _ in tiles], shape.tiles, 0),
        ([count for _, _, count in tiles], shape.tiles, 0),
        (picks, shape.picks, 0),
        *(([own[at] for own in recurrent], shape.spans, 0) for at in range(5)),
    ):
        numbers.fromlist(field + [filler] * (size - len(field)))
    return numbers + pages
