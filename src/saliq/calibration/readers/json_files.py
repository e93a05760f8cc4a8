"""JSON and JSON Lines, told apart by content, since people use either name for both."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from saliq.calibration.readers.containers import items_of
from saliq.calibration.readers.decoding import FileText
from saliq.core.errors import CalibrationError

# Not strict, so that a raw tab or line break inside a string is taken as meant.
_DECODER = json.JSONDecoder(strict=False)
_NEXT_VALUE = re.compile(r"[^\s,]")
_ARRAY_START = re.compile(r"\s*\[")


def json_items(decoded: FileText, name: str, column: str | None) -> Iterable[Any]:
    values = _values(decoded, 0, name)
    head = list(islice(values, 2))
    if len(head) == 1:
        return items_of(head[0], column)
    if head or decoded.complete:
        return chain(head, values)
    if array := _ARRAY_START.match(decoded.text):
        return _values(decoded, array.end(), name)
    raise CalibrationError(
        f"{name} is one JSON value too large to read whole; save it as a list or as JSON Lines."
    )


def has_json_record_first(text: str) -> bool:
    """For files whose name does not tell: a pipe, or JSON Lines saved as .txt."""
    line = text.lstrip().partition("\n")[0]
    try:
        return line.startswith(('{"', '[{"')) and bool(_DECODER.decode(line))
    except (ValueError, RecursionError):
        return False


def _values(decoded: FileText, position: int, name: str) -> Iterator[Any]:
    text = decoded.text
    while start := _NEXT_VALUE.search(text, position):
        try:
            value, position = _DECODER.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            if not decoded.complete and _ran_off_the_end(error):
                return
            raise CalibrationError(
                f"{name}, line {error.lineno}, column {error.colno}: not valid JSON "
                f"({error.msg.removesuffix(' at')})."
            ) from None
        except (RecursionError, ValueError) as error:
            raise CalibrationError(f"{name} cannot be read as JSON: {error}.") from None
        yield value


def _ran_off_the_end(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated string") or "\n" not in error.doc[error.pos :]
