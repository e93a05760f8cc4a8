"""Rows in which a model is shown images and video."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Self, TypeAlias

from saliq.calibration.notes import Notes
from saliq.calibration.samples import Illustrated
from saliq.core.errors import CalibrationError
from saliq.core.text import counted

_FAILURES_IN_A_ROW = 32


class MediaRow(list[int]):
    """The ids of a row with media. `digest` tells which media; the pixels are not kept."""

    pixel_values = 0  # that a tower is given at once

    def __init__(self, ids: Sequence[int], digest: str) -> None:
        super().__init__(ids)
        self.digest = digest

    @property
    def positions(self) -> int:
        """The most that it gives any block."""
        return len(self)

    def with_ids(self, ids: list[int]) -> Self:
        """These media with the ids that a journal kept, for a row whose ids the model writes."""
        raise LookupError("The ids follow from the media.")


def positions_of(row: list[int]) -> int:
    return row.positions if isinstance(row, MediaRow) else len(row)


# Raises `CalibrationError` for a sample that cannot be used, though others may.
Show: TypeAlias = Callable[[Illustrated], MediaRow]


def rows_filled(rows: Sequence[Sequence[int]], seq_len: int) -> int:
    """Media are never cut, so a row may be as long as several."""
    return sum(math.ceil(len(row) / seq_len) for row in rows)


def draw_media_rows(
    found: Sequence[Illustrated], show: Show, quota: int, spare: int, seq_len: int, notes: Notes
) -> tuple[list[list[int]], list[list[int]]]:
    """Rows that fill about `quota`, and at most `spare` more with other media."""
    failures: list[str] = []
    shown = _shown(found, show, failures)
    rows: list[MediaRow] = []
    while rows_filled(rows, seq_len) < quota and (row := next(shown, None)) is not None:
        rows.append(row)
    seen = {row.digest for row in rows}
    unseen = (row for row in islice(shown, _FAILURES_IN_A_ROW) if row.digest not in seen)
    held_out = list(islice(unseen, spare))
    if failures:
        if not rows and not held_out:
            raise CalibrationError(failures[0])
        notes.add(f"Skipped {counted(len(failures), 'sample')} with media. {failures[0]}")
    if rows:
        notes.add(f"Showing {len(rows):,} of {counted(len(found), 'sample')} with images or video.")
    return list(rows), list(held_out)


def _shown(found: Sequence[Illustrated], show: Show, failures: list[str]) -> Iterator[MediaRow]:
    in_a_row = 0
    for sample in found:
        try:
            yield show(sample)
            in_a_row = 0
        except CalibrationError as error:
            failures.append(str(error))
            if (in_a_row := in_a_row + 1) == _FAILURES_IN_A_ROW:
                return
