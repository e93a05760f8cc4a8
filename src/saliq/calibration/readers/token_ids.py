"""Rows of token ids, whether they were saved as numbers or as text."""

import re
from typing import Any

from saliq.calibration.readers.values import is_blank, native, parse_list
from saliq.calibration.samples import Sample, TokenIds
from saliq.core.errors import CalibrationError

# A column with a gap in it is saved as floats.
_NUMERAL = re.compile(r"\s*(-?[0-9]{1,18})(?:\.0+)?\s*")
_BETWEEN_NUMERALS = re.compile(r"[\s,;]+")
_ONLY_NUMERALS = re.compile(r"""[0-9\s,;'"\[\]]+""")
# Fewer may be a date or an amount.
_FEWEST_UNMARKED_IDS = 4


def is_row_of_numerals(value: Any) -> bool:
    if not isinstance(value, list) or len(value) < 2:
        return False
    return all(isinstance(part, str) and _NUMERAL.fullmatch(part) for part in value)


def spells_ids(value: Any) -> bool:
    """Whether a text that no column's name vouches for is nothing but ids."""
    if not isinstance(value, str) or not _ONLY_NUMERALS.fullmatch(value):
        return False
    count = len(re.findall(r"[0-9]+", value))
    return count >= (2 if value.lstrip().startswith("[") else _FEWEST_UNMARKED_IDS)


def read_ids(value: Any, mask: Any = None) -> list[Sample]:
    """One sample for a row, several for a batch."""
    values = _as_list(value)
    if not values:
        return []
    masks = None if mask is None else _as_list(mask)
    if masks is not None and len(masks) != len(values):
        raise CalibrationError("attention_mask and input_ids differ in shape")
    if _is_row(values[0]):
        rows = zip(values, masks or [None] * len(values), strict=True)
        return [sample for row, row_mask in rows for sample in read_ids(row, row_mask)]
    ids = [value if type(value) is int else _to_id(value) for value in values]
    if masks is not None:
        ids = [token for token, flag in zip(ids, masks, strict=True) if _is_shown(flag)]
    return [TokenIds(ids, may_be_padded=mask is None)] if ids else []


def _is_row(value: Any) -> bool:
    return isinstance(native(value), list) or (
        isinstance(value, str) and len(_split(value)) > 1 and bool(_ONLY_NUMERALS.fullmatch(value))
    )


def _as_list(value: Any) -> list[Any]:
    value = parse_list(native(value))
    if is_blank(value):
        return []
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    # NumPy wraps one row over several lines, so where there are brackets, they mark the rows.
    if "[" in value:
        rows = [row for row in value.split("]") if _split(row)]
    else:
        rows = [row for row in value.splitlines() if _split(row)]
    if len(rows) > 1 and any(len(_split(row)) > 1 for row in rows):
        return list(map(_split, rows))
    return _split(value)


def _split(text: str) -> list[str]:
    parts = (part.strip("[]'\"") for part in _BETWEEN_NUMERALS.split(text))
    return [part for part in parts if part]


def _to_id(value: Any) -> int:
    value = native(value)
    if type(value) is int:
        return value
    if isinstance(value, str) and (numeral := _NUMERAL.fullmatch(value)):
        return int(numeral[1])
    if value == "...":
        raise CalibrationError("a row of token ids was saved with '...' for its middle")
    raise CalibrationError(f"token ids must be integers, but one is {value!r:.40}")


def _is_shown(flag: Any) -> bool:
    if isinstance(flag, str):
        return flag.strip().lower() not in ("0", "0.", "0.0", "false")
    return bool(flag)
