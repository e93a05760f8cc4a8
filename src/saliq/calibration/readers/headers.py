"""Which delimiter a table has, and which of its first rows is the header."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import TypeAlias

from saliq.calibration.readers import columns
from saliq.calibration.readers.values import plain_name

_LONGEST_NAME_WORDS = 4
_NUMBER_OR_DATE = re.compile(r"[-+#$]?\d[\d\s.,:/%TZ+-]*")


@dataclass(frozen=True)
class Row:
    cells: list[str]  # without the empty ones at the end
    line: int
    last_line: int


@dataclass(frozen=True)
class Table:
    delimiter: str
    # Counted in rows that are not blank.
    header_index: int
    header: list[str]


# The first rows, as each delimiter would split them.
Probes: TypeAlias = dict[str, list[Row]]


def find_table(probes: Probes, column: str | None) -> Table:
    """The widest early row that names a column we are looking for, unless it is data."""
    regular = _regular_table(probes)
    named = [
        Table(delimiter, index, row.cells)
        for delimiter, rows in probes.items()
        for index, row in enumerate(rows)
        if names_a_column(row.cells, column)
    ]
    headers = [
        table
        for table in named
        if not _is_part_of_a_cell(table, regular, probes)
        and not _is_data_under_a_header(table, probes[table.delimiter], column)
    ]
    return max(headers, key=lambda table: len(table.header), default=regular)


def names_a_column(cells: list[str], column: str | None) -> bool:
    return bool(columns.wanted(cells, column)) and all(map(_could_be_name, cells))


def has_header(table: Table, probes: Probes) -> bool:
    cells, below = table.header, probes[table.delimiter][table.header_index + 1 :]
    if not all(map(_could_be_name, cells)):
        return False
    is_like_data = any(map(_is_number, cells)) and any(map(columns.is_wordy, cells))
    return not is_like_data or _names_over_numbers(cells, below) > 0


def _could_be_name(cell: str) -> bool:
    return len(cell.split()) <= _LONGEST_NAME_WORDS and not cell.endswith((".", "!", "\u3002"))


def _is_number(cell: str) -> bool:
    return bool(_NUMBER_OR_DATE.fullmatch(cell))


def _column(rows: list[Row], place: int) -> list[str]:
    return [cell for row in rows for cell in row.cells[place : place + 1] if cell]


def _names_over_numbers(cells: list[str], below: list[Row]) -> int:
    count = 0
    for place, cell in enumerate(cells):
        under = _column(below, place)
        if cell and not _is_number(cell) and under and all(map(_is_number, under)):
            count += 1
    return count


def _is_part_of_a_cell(table: Table, regular: Table, probes: Probes) -> bool:
    """A text may hold a table of its own, or the word `text` on a line or between bars."""
    if table.delimiter == regular.delimiter or len(regular.header) == 1:
        return False
    rows, regular_rows = probes[table.delimiter], probes[regular.delimiter]
    line = rows[table.header_index].line
    if any(row.line < line <= row.last_line for row in regular_rows):
        return True
    is_under_header = line > regular_rows[regular.header_index].line
    below = rows[table.header_index + 1 :]
    splits_the_rest = 2 * sum(len(row.cells) > 1 for row in below) > len(below)
    return is_under_header and len(table.header) > 1 and not splits_the_rest


def _is_data_under_a_header(table: Table, rows: list[Row], column: str | None) -> bool:
    """Titles may be as wide as the header, so a row is judged by how it resembles the others."""
    cells, index = table.header, table.header_index
    above = [row for row in rows[:index] if len(row.cells) >= len(cells)]
    if not above:
        return False
    # Joined exports repeat their header.
    below = [row for row in rows[index + 1 :] if row.cells != cells]
    others = above[1:] + below
    signs = sum(map(_is_number, cells))
    signs += sum(cell in _column(others, place) for place, cell in enumerate(cells))
    wanted = columns.wanted(cells, column)
    named = [place for place, cell in enumerate(cells) if plain_name(cell) in wanted]
    holds_labels = all(_is_label(cell) for place in named for cell in _column(others, place))
    has_text = any(columns.is_wordy(cell) for row in [rows[index], *others] for cell in row.cells)
    if holds_labels and has_text:
        signs += 1
    return signs > _names_over_numbers(cells, below)


def _is_label(cell: str) -> bool:
    return cell[0].isalpha() and not columns.is_wordy(cell)


def _regular_table(probes: Probes) -> Table:
    """The delimiter that gives most rows one width; the first row that wide is the header."""
    best, most_rows = None, 0
    for delimiter, probe in probes.items():
        rows = [row.cells for row in probe]
        for width, count in Counter(map(len, rows)).most_common(1):
            if width > 1 and count > max(most_rows, len(rows) / 2):
                wide = [i for i, cells in enumerate(rows) if len(cells) >= width]
                # A row of group titles has gaps. A header has none, but for an index column.
                index = next((i for i in wide[:2] if all(rows[i][1:])), wide[0])
                best, most_rows = Table(delimiter, index, rows[index]), count
    delimiter, probe = next((delimiter, probe) for delimiter, probe in probes.items() if probe)
    return best or Table(delimiter, 0, [delimiter.join(probe[0].cells)])
