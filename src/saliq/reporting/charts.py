"""The geometry of the charts, in percentages, so that a chart stretches but not its text."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from saliq.reporting.account import Layer
from saliq.reporting.blocks import ByBlock, labels_of, number_of
from saliq.reporting.coverage import CLASSES, Coverage

MOST_PANELS = 24
_MOST_DECADES = 4

Pair = tuple[float, float]  # before and after


@dataclass(frozen=True)
class Column:
    left: float
    width: float
    hint: str


@dataclass(frozen=True)
class Panel:
    title: str
    before: str  # SVG paths in a box of 100 by 100
    after: str
    between: str
    ratio: float | None
    columns: list[Column]
    widths: list[tuple[int, Column]]


@dataclass(frozen=True)
class Panels:
    """All on one logarithmic axis."""

    panels: list[Panel]
    ticks: dict[float, str]  # by distance from the top
    compare: bool
    ends: tuple[str, str]  # the first block and the last
    omitted: int


@dataclass(frozen=True)
class Axis:
    low: int
    high: int

    @classmethod
    def around(cls, values: Sequence[float]) -> "Axis":
        powers = [math.log10(value) for value in values if value > 0] or [0.0]
        high = math.ceil(max(powers))
        return cls(max(min(math.floor(min(powers)), high - 1), high - _MOST_DECADES), high)

    def depth(self, value: float) -> float:
        """What is below the axis lies on it."""
        power = max(math.log10(value), self.low) if value > 0 else self.low
        return round(100 * (self.high - power) / (self.high - self.low), 1)


def _line(points: Sequence[Pair]) -> str:
    # The closing stroke of no length makes a lone point show.
    return "M" + "L".join(f"{x:.1f} {y:g}" for x, y in points) + "h0"


def _runs(places: Sequence[int]) -> Iterator[list[int]]:
    """A line breaks at blocks that lack the layer."""
    for _, run in groupby(enumerate(sorted(places)), key=lambda entry: entry[1] - entry[0]):
        yield [place for _, place in run]


def panels(
    parts: Mapping[str, ByBlock],
    blocks: Sequence[str],
    measure: Callable[[Layer], Pair],
    spell: Callable[[float, int], str],
    compare: bool,
) -> Panels | None:
    """A panel for each part, in which layers that share a block are averaged.

    `spell` writes a value with so many significant digits. Unless `compare`, only the second of
    each pair is drawn.
    """

    def mean(layers: list[Layer]) -> Pair:
        before, after = map(statistics.fmean, zip(*map(measure, layers), strict=True))
        return before, after

    if not parts:
        return None
    place_of, width = {block: i for i, block in enumerate(blocks)}, 100 / len(blocks)
    labels = labels_of(blocks)
    shown = dict(list(parts.items())[:MOST_PANELS])
    means = {part: {place_of[b]: mean(own) for b, own in by.items()} for part, by in shown.items()}
    axis = Axis.around([v for pairs in means.values() for pair in pairs.values() for v in pair])

    def panel(part: str) -> Panel:
        pairs = means[part]
        before, after = (
            [
                [((i + 0.5) * width, axis.depth(pairs[i][side])) for i in run]
                for run in _runs([*pairs])
            ]
            for side in (0, 1)
        )
        ratios = [now / was for was, now in pairs.values() if was and compare]
        columns = []
        for i, (was, now) in pairs.items():
            figures = f"{spell(was, 2)} → {spell(now, 2)}" if compare else spell(now, 2)
            columns.append(Column(i * width, width, f"Block {labels[i]}: {figures}"))
        bits = [layers[0].bits for layers in shown[part].values()]
        return Panel(
            part,
            "".join(map(_line, before)),
            "".join(map(_line, after)),
            "".join(_line(a + b[::-1]) + "z" for a, b in zip(before, after, strict=True)),
            statistics.median(ratios) if ratios else None,
            columns,
            list(zip(bits, columns, strict=True)),
        )

    ticks = {
        axis.depth(10.0**power): spell(10.0**power, 1) for power in range(axis.low, axis.high + 1)
    }
    ends = labels[0], labels[-1]
    return Panels(list(map(panel, shown)), ticks, compare, ends, len(parts) - len(shown))


def stacks(coverage: Coverage) -> list[tuple[Column, list[Pair]]]:
    """For each block, the top and the height of each class. The least served are on top."""
    width, found = 100 / len(coverage.classes), []
    for place, (block, counts) in enumerate(coverage.classes.items()):
        heights = [100 * count / sum(counts) for count in counts]
        told = "; ".join(f"{label}: {n}" for label, n in zip(CLASSES.values(), counts, strict=True))
        column = Column(
            place * width, width, f"Block {number_of(block)}, experts by tokens. {told}"
        )
        found.append((column, [(sum(heights[:i]), height) for i, height in enumerate(heights)]))
    return found
