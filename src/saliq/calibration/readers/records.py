"""A stream of items, which may be records with named fields, to a stream of samples."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from saliq.calibration import limits
from saliq.calibration.notes import Notes, listed
from saliq.calibration.readers import columns, illustrated
from saliq.calibration.readers.exchanges import RecordFields, read_conversation, read_exchange
from saliq.calibration.readers.items import to_samples
from saliq.calibration.readers.token_ids import is_row_of_numerals, read_ids, spells_ids
from saliq.calibration.readers.turns import parse_turns
from saliq.calibration.readers.values import (
    as_text,
    filled_fields,
    is_blank,
    native,
    parse_list,
    plain_name,
)
from saliq.calibration.samples import Found, Sample
from saliq.core.errors import CalibrationError
from saliq.core.text import counted

_RECORDS_TO_CHOOSE_A_COLUMN = 50


def read_items(
    items: Iterable[Any],
    name: str,
    column: str | None,
    notes: Notes,
    media_folder: Path | None,
    most: int | None = None,
) -> Iterator[Found]:
    """The samples in the first `most` items. `name` says in messages where they came from.

    Media are looked up in `media_folder`, which is `None` for a model that reads only text.
    """
    most = limits.RECORDS if most is None else most
    stream = iter(items)
    head = list(islice(stream, _RECORDS_TO_CHOOSE_A_COLUMN))
    has_media = any(map(illustrated.names_media, head))
    if has_media and media_folder is None:
        notes.add(f"This model reads only text, so the images and videos of {name} are left out.")
    try:
        reader = _RecordReader(list(map(illustrated.without_media, head)), column, notes, has_media)
    except CalibrationError as error:
        raise CalibrationError(f"{name}: {error}.") from None
    for number, item in enumerate(chain(head, stream), start=1):
        if number > most:
            notes.add(f"Only the first {counted(most, 'record')} of {name} were read.")
            break
        try:
            if media_folder is None:
                yield from reader.read_any(item)
            else:
                yield from illustrated.read_item(item, media_folder, reader.read_any)
        except CalibrationError as error:
            raise CalibrationError(f"{name}, record {number}: {error}.") from None
    if reader.without_column:
        notes.add(f"Skipped {counted(reader.without_column, 'record')} of {name} with no text.")


class _RecordReader:
    """Settles from the first records where the text is, then reads each record."""

    def __init__(
        self, head: list[Any], column: str | None, notes: Notes, has_media: bool = False
    ) -> None:
        self._notes = notes
        self._column = column
        self.without_column = 0
        records = [item for item in head if isinstance(item, Mapping) and item]
        if column is not None and head and not records:
            notes.add(f"--calib-column {column} has no effect on data without columns.")
        if records and not any(columns.wanted(record, column) for record in records):
            self._column = _unknown_column(records, column, has_media)
        # One text that is all numbers, among others, is still text.
        self._has_spelled_ids = _all_spell_ids(head, self._column)
        if self._has_spelled_ids:
            notes.add("The numbers were read as token ids. In a column 'text' they would be text.")

    def read_any(self, item: Any) -> list[Sample]:
        if isinstance(item, Mapping):
            return self.read(item)
        return read_ids(item) if self._spells_ids(item) else to_samples(item, self._notes)

    def read(self, record: Mapping[Any, Any]) -> list[Sample]:
        values = ((plain_name(key), native(value)) for key, value in record.items())
        filled = [(name, value) for name, value in values if not is_blank(value)]
        fields = RecordFields(dict(filled))
        wanted = columns.wanted(fields.values, self._column) or self._unanswered(record)
        if not wanted:
            self.without_column += bool(filled)
            return []
        if wanted in columns.EXCHANGES:
            self._notes.add(f"Read columns {listed(wanted)} as conversations.")
            samples = read_exchange(fields, wanted[0], wanted[1], self._notes)
        else:
            rivals = [value for name, value in filled if name in wanted]
            if any(value != rivals[0] for value in rivals[1:]):
                names = [key for key in record if plain_name(key) in wanted]
                fix = columns.NAME_ONE if len(wanted) > 1 else "rename one"
                raise CalibrationError(f"the text could be in any of {listed(names)}; {fix}")
            if len(record) > 1:
                self._notes.add(f"Read column {wanted[0]!r}.")
            fields.used.update(wanted)
            samples = self._read_field(wanted[0], fields)
        self._notes.name_once("Columns left out:", fields.unused())
        return samples

    def _unanswered(self, record: Mapping[Any, Any]) -> tuple[str, ...]:
        """A question whose answer is blank is still worth reading."""
        pair = columns.wanted(record, self._column)
        return pair if pair in columns.EXCHANGES else ()

    def _spells_ids(self, value: Any) -> bool:
        return self._has_spelled_ids and spells_ids(value)

    def _read_field(self, name: str, fields: RecordFields) -> list[Sample]:
        value = fields.values[name]
        if name in columns.TOKEN_IDS or self._spells_ids(value):
            return read_ids(value, fields.take("attention_mask"))
        if name in columns.CONVERSATION:
            value = parse_list(value)
            if isinstance(value, str) and value.startswith("["):
                raise CalibrationError(f"{name!r} is not a valid JSON list")
        elif name not in columns.TEXT:
            value = parse_turns(value)
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            return read_conversation(value, fields, self._notes)
        if isinstance(value, Mapping):
            return _RecordReader([value], None, self._notes).read(value)
        if isinstance(value, int | float):  # a spreadsheet made a number of it
            value = str(value)
        if name in columns.TEXT and is_row_of_numerals(value):
            value = as_text(value)
        return to_samples(value, self._notes, fields.take("attention_mask"))


def _unknown_column(
    records: list[Mapping[Any, Any]], column: str | None, has_media: bool
) -> str | None:
    if column is not None:
        names = dict.fromkeys(name for record in records for name in record)
        raise CalibrationError(f"no column {column!r}; the columns are {listed(names)}")
    return (columns.beside_media if has_media else columns.only_text_column)(records)


def _all_spell_ids(head: list[Any], column: str | None) -> bool:
    name = None if column is None else plain_name(column)
    if name in (*columns.TEXT, *columns.TOKEN_IDS):
        return False
    values = []
    for item in head:
        if not isinstance(item, Mapping):
            values.append(native(item))
        elif name is not None:
            values.append(filled_fields(item).get(name))
    values = [value for value in values if not is_blank(value)]
    return bool(values) and all(map(spells_ids, values))
