"""Tools and calls of them, from the forms that APIs log to the one that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from saliq.calibration.readers.values import as_json, filled_fields, first_of, native, parse_nested
from saliq.calibration.samples import LONE_SURROGATE, Message


def to_tools(value: Any) -> list[Any] | None:
    tools = parse_nested(native(value))
    if not isinstance(tools, list) or not tools:
        return None
    return [_to_tool(parse_nested(tool)) for tool in tools]


def _to_tool(tool: Any) -> Any:
    if not isinstance(tool, Mapping):
        return tool
    if isinstance(tool.get("function"), Mapping):
        return {**tool, "function": _with_mapping(tool["function"], "parameters")}
    if tool.get("input_schema") is None:
        return _with_mapping(tool, "parameters")
    function = {key: tool[key] for key in ("name", "description") if key in tool}
    function["parameters"] = _to_mapping(tool["input_schema"])
    return {"type": "function", "function": function}


def to_calls(value: Any) -> Any:
    """A message's `tool_calls`, with each call's arguments as a mapping."""
    calls = parse_nested(value)
    if isinstance(calls, Mapping):
        calls = [calls]
    if not isinstance(calls, list):
        return value
    return [_to_call(parse_nested(call)) for call in calls]


def _to_call(call: Any) -> Any:
    if not isinstance(call, Mapping):
        return call
    if isinstance(function := parse_nested(call.get("function")), Mapping):
        return {**call, "function": _with_mapping(function, "arguments")}
    return _with_mapping(call, "arguments")


def call_from(part: Mapping[Any, Any]) -> dict[str, Any]:
    """From a `tool_use` part, a `function_call` or their like."""
    fields = filled_fields(part)
    if isinstance(fields.get("function"), Mapping):
        fields |= filled_fields(fields["function"])
    function = {
        "name": first_of(fields, "name", "toolname"),
        "arguments": _to_mapping(first_of(fields, "arguments", "input", "args")),
    }
    if (call_id := first_of(fields, "call_id", "toolcallid", "id")) is None:
        return {"type": "function", "function": function}
    return {"id": call_id, "type": "function", "function": function}


def _with_mapping(holder: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return {**holder, key: _to_mapping(holder[key])} if key in holder else holder


def _to_mapping(value: Any) -> Any:
    """Text that is no JSON object, as from a model that was cut off, stays as it is."""
    if not isinstance(value, str):
        return {} if value is None else value
    text = value.strip() or "{}"
    if text.startswith('"{'):  # A logger encoded the JSON text once more.
        try:
            text = json.loads(text)
        except ValueError:
            return value
    parsed = parse_nested(text)
    # An escape for half of an emoji is harmless until it is decoded.
    is_sound = isinstance(parsed, dict) and not LONE_SURROGATE.search(as_json(parsed))
    return parsed if is_sound else value


def functions_called(message: Message) -> list[Mapping[str, Any]]:
    """Each with its `name` and `arguments`."""
    calls = message.get("tool_calls")
    return [_function_of(call) for call in calls] if isinstance(calls, list) else []


def _function_of(call: Any) -> Mapping[str, Any]:
    if not isinstance(call, Mapping):
        return {}
    return call["function"] if isinstance(call.get("function"), Mapping) else call


def tool_names(tools: list[Any] | None) -> list[str]:
    return [str(_function_of(tool).get("name", "")) for tool in tools or ()]


def with_arguments_as_text(message: Message) -> Message:
    """For the templates that join arguments to other text."""
    if not functions_called(message):
        return message
    return {**message, "tool_calls": [_as_text(call) for call in message["tool_calls"]]}


def _as_text(call: Any) -> Any:
    function = _function_of(call)
    if not isinstance(function.get("arguments"), Mapping):
        return call
    changed = {**function, "arguments": as_json(function["arguments"])}
    return changed if function is call else {**call, "function": changed}
