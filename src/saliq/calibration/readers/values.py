"""What a single value is, whichever program saved it."""

import ast
import json
import math
import unicodedata
from collections.abc import Mapping
from typing import Any

from saliq.calibration.samples import tidy


def plain_name(name: object) -> str:
    """A column's name without regard to case or spacing."""
    return "_".join(unicodedata.normalize("NFKC", str(name)).casefold().replace("-", " ").split())


def native(value: Any) -> Any:
    """Tensors, arrays and tuples as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list):
        return not value
    # pandas spells an empty cell NaN or NA.
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"


def filled_fields(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """By plain name. Parquet gives every record every key, so a blank field counts as absent."""
    fields = ((plain_name(key), native(value)) for key, value in mapping.items())
    return {name: value for name, value in fields if not is_blank(value)}


def first_of(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def as_text(value: Any) -> str:
    """The text of a field, which may be missing, a number, or a list of typed parts."""
    value = native(value)
    if is_blank(value):
        return ""
    if isinstance(value, list):
        return "\n".join(filter(None, map(as_text, value)))
    if isinstance(value, Mapping):
        return as_text(value.get("text"))
    return tidy(str(value))


def as_json(value: Any) -> str:
    """As chat templates print it."""
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)


def parse_list(value: Any) -> Any:
    """A table's cell holds a list as JSON or, from pandas, as Python."""
    return _parsed(value, "[")


def parse_nested(value: Any) -> Any:
    """As `parse_list`, for a mapping too."""
    return _parsed(value, "[", "{")


def _parsed(value: Any, *openings: str) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(openings):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError):
                continue
    return value
