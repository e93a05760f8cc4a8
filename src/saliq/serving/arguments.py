"""The types of arguments that a model writes between tags, where a string has no quotes."""

import json
from typing import Any

from pydantic_core import from_json

from saliq.serving.syntax import Json

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Templates print these with Python's `str`, so models have learned to.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def properties_of(parameters: Json) -> Json:
    properties = parameters.get("properties")
    return properties if isinstance(properties, dict) else {}


def alternatives(schema: Any, root: Json) -> list[Json]:
    """The plain schemas of which a value must fit one."""
    found, waiting, seen = [], [schema], set()
    while waiting:
        one = waiting.pop()
        if not isinstance(one, dict) or id(one) in seen:
            continue
        seen.add(id(one))
        options = one.get("anyOf") or one.get("oneOf") or one.get("allOf")
        if isinstance(one.get("$ref"), str):
            target: Any = root
            for step in one["$ref"].split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            waiting.append(target)
        elif isinstance(options, list):
            waiting += options
        else:
            found.append(one)
    return found


def listed_values(schema: Json) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: Any, root: Json) -> set[str]:
    """Empty if the schema does not say."""
    types: set[str] = set()
    for one in alternatives(schema, root):
        stated = one.get("type") or [_TYPE_NAMES[type(value)] for value in listed_values(one) or ()]
        types.update(map(str, stated if isinstance(stated, list) else [stated]))
    return types


def as_json(text: str, types: set[str]) -> str:
    word = text.strip()
    try:
        value = from_json(_PYTHON_WORDS.get(word, word), allow_inf_nan=False)
    except ValueError:
        value = text
    kind = _TYPE_NAMES[type(value)]
    is_expected = kind in types or (kind == "integer" and "number" in types)
    if "string" in types and (kind == "string" or not is_expected):
        value = text
    return json.dumps(value, ensure_ascii=False)
