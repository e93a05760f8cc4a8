"""Finds the items in a whole JSON document or a Python object, whatever its shape."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from saliq.calibration.notes import listed
from saliq.calibration.readers import columns
from saliq.calibration.readers.token_ids import is_row_of_numerals
from saliq.calibration.readers.turns import is_chat_message
from saliq.calibration.readers.values import native, plain_name
from saliq.core.errors import CalibrationError


def items_of(data: Any, column: str | None) -> Iterable[Any]:
    if hasattr(data, "itertuples"):  # a DataFrame would give its column names
        return (dict(zip(data.columns, row, strict=True)) for row in data.itertuples(index=False))
    if hasattr(data, "to_batches"):  # and an Arrow table its columns
        return (row for batch in data.to_batches(256) for row in batch.to_pylist())
    if isinstance(data, Mapping):
        return _items_of_mapping(data, column)
    if getattr(data, "ndim", None) == 1 or isinstance(data, tuple | range):
        data = native(data)
    is_one_sample = isinstance(data, list) and _is_one_sample(data, column)
    return [data] if is_one_sample or not _is_collection(data) else data


def _is_collection(value: Any) -> bool:
    # A torch Dataset can be iterated, though it has only `__getitem__`.
    is_iterable = isinstance(value, Iterable) or hasattr(value, "__getitem__")
    is_scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", None) == 0
    return is_iterable and not is_scalar


def _is_one_sample(values: list[Any], column: str | None) -> bool:
    """A row of ids or a conversation, given without a list around it."""
    if not values:
        return False
    if isinstance(values[0], int) or is_row_of_numerals(values):
        return True
    return column is None and is_chat_message(values[0])


def _items_of_mapping(data: Mapping[Any, Any], column: str | None) -> Iterable[Any]:
    """A mapping is one record, a table by columns, or a wrapper such as `{"train": [...]}`."""
    fields = {plain_name(key): value for key, value in data.items()}
    if not (wanted := columns.wanted(fields, column)):
        return _unwrapped(fields, column)
    table = {key: found for key, value in fields.items() if (found := _cells(value)) is not None}
    if (cells := table.get(wanted[0])) is None:
        return [data]
    are_texts = wanted[0] in columns.TEXT and is_row_of_numerals(cells)
    if _is_one_sample(cells, None) and not are_texts:
        return [data]
    return _transposed(table, len(cells))


def _cells(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping) and all(str(key).isdigit() for key in value):
        return list(value.values())  # pandas writes a column as {"0": ..., "1": ...}
    if not _is_collection(value):
        return None
    return native(value) if getattr(value, "ndim", None) == 1 else list(value)


def _transposed(table: dict[str, list[Any]], length: int) -> Iterator[dict[str, Any]]:
    full = {key: cells for key, cells in table.items() if len(cells) == length}
    return (dict(zip(full, row, strict=True)) for row in zip(*full.values(), strict=True))


def _unwrapped(fields: dict[str, Any], column: str | None) -> Iterable[Any]:
    lists = {key: value for key, value in fields.items() if _is_collection(value)}
    if any(isinstance(value, str) and columns.is_wordy(value) for value in fields.values()):
        # Beside running text, a list of tags or numbers is not the data.
        lists = {key: value for key, value in lists.items() if columns.is_wordy(value)}
    if "train" in lists or len(lists) == 1:
        return items_of(lists.get("train", next(iter(lists.values()))), column)
    if lists:
        raise CalibrationError(
            f"The calibration data holds several lists, {listed(lists)}; {columns.NAME_ONE}."
        )
    if not all(isinstance(value, Mapping) for value in fields.values()):
        return [fields]
    records = list(fields.values())
    return _items_of_mapping(records[0], column) if len(records) == 1 else records
