"""CSV and TSV as spreadsheets write them: any delimiter, with titles above the header."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from saliq.calibration import limits
from saliq.calibration.notes import Notes
from saliq.calibration.readers import headers
from saliq.calibration.readers.decoding import FileText
from saliq.calibration.readers.headers import Probes, Row, Table
from saliq.core.errors import CalibrationError
from saliq.core.text import counted

_DELIMITERS = ",\t;|"
# A table of one column has no delimiter, so its commas need not have been quoted.
_NO_DELIMITER = "\x1f"
_DELIMITER_LINE = re.compile(r'\s*"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_ROWS_TO_FIND_HEADER = 30
_PROBE_CHARACTERS = limits.MIB


def table_items(decoded: FileText, name: str, column: str | None, notes: Notes) -> Iterator[Any]:
    text, delimiters = _without_delimiter_line(decoded.text)
    # The limit is global and lazy readers share it, so it is raised and left.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    probes = {delimiter: _first_rows(text, delimiter) for delimiter in delimiters}
    if not any(probes.values()):
        return
    table = headers.find_table(probes, column)
    has_header = headers.has_header(table, probes)
    line = probes[table.delimiter][table.header_index].line
    if len(table.header) == 1:
        table = replace(table, delimiter=_lone_column_delimiter(probes, table))
    elif not has_header:
        raise CalibrationError(
            f"{name} seems to have no header row; add one that calls the text's column 'text'."
        )
    if table.header_index:
        above = counted(table.header_index, "row")
        notes.add(f"The header of {name} is on line {line}. Skipped {above} above it.")
    rows = _rows(text, table.delimiter, name, decoded.complete)
    first_data_row = table.header_index + 1 if has_header else table.header_index
    for line, cells in rows[first_data_row:]:
        if not has_header:
            yield cells[0]
        elif _trimmed(cells) != table.header:  # joined exports repeat their header
            yield _record(table, cells, f"{name}, line {line}")


def has_known_header(text: str, column: str | None) -> bool:
    """Excel saves "Unicode Text" as a .txt file that is a table with tabs."""
    names = text[:1000].lstrip().partition("\n")[0].split("\t")
    return len(names) > 1 and headers.names_a_column(names, column)


def _without_delimiter_line(text: str) -> tuple[str, str]:
    if stated := _DELIMITER_LINE.match(text):
        return "\n" * stated[0].count("\n") + text[stated.end() :], stated[1]
    return text, _DELIMITERS


def _reader(text: str, delimiter: str, **options: Any) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **options)


def _first_rows(text: str, delimiter: str) -> list[Row]:
    reader = _reader(text[:_PROBE_CHARACTERS], delimiter)
    rows: list[Row] = []
    line = 1
    for cells in map(_trimmed, reader):
        if cells:
            rows.append(Row(cells, line, last_line=reader.line_num))
        if len(rows) == _ROWS_TO_FIND_HEADER:
            break
        line = reader.line_num + 1
    return rows


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _lone_column_delimiter(probes: Probes, table: Table) -> str:
    """Empty columns may trail the only one; then the header is bare under one delimiter alone."""
    bare = [d for d, rows in probes.items() if any(row.cells == table.header for row in rows)]
    return bare[0] if len(bare) == 1 else _NO_DELIMITER


def _rows(text: str, delimiter: str, name: str, complete: bool) -> list[tuple[int, list[str]]]:
    try:
        return _parse(_reader(text, delimiter, strict=True), name, complete)
    except CalibrationError:
        if delimiter not in ("\t", _NO_DELIMITER):
            raise
        # Many programs write these with no quoting, so a quotation mark is part of the text.
        return _parse(_reader(text, delimiter, quoting=csv.QUOTE_NONE), name, complete)


def _parse(reader: Any, name: str, complete: bool) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line it starts on."""
    rows: list[tuple[int, list[str]]] = []
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append((line, cells))
            if len(rows) > limits.RECORDS + _ROWS_TO_FIND_HEADER:
                return rows
            line = reader.line_num + 1
    except csv.Error as error:
        if not complete and "end of data" in str(error):
            return rows
        raise CalibrationError(
            f"{name}, line {line}: a quotation mark is not closed, or text follows it. "
            'Inside a quoted field, write " as "".'
        ) from None
    return rows if complete else rows[:-1]


def _record(table: Table, cells: list[str], place: str) -> dict[str, str]:
    if (width := len(_trimmed(cells))) > len(table.header):
        raise CalibrationError(
            f"{place} has {width} fields, but the header has {len(table.header)}. "
            f"Put quotation marks around text that contains {table.delimiter!r}."
        )
    record: dict[str, str] = {}
    for name, cell in zip(table.header, cells, strict=False):
        while name in record:  # keep columns of one name apart, so that they can be reported
            name += " "
        record[name] = cell
    return record
