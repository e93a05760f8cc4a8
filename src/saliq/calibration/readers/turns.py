"""Turns as data sets and APIs keep them, to the messages that chat templates take."""

from collections.abc import Mapping
from typing import Any

from saliq.calibration.notes import Notes, listed
from saliq.calibration.readers.tools import call_from, to_calls
from saliq.calibration.readers.values import (
    as_json,
    as_text,
    filled_fields,
    first_of,
    is_blank,
    native,
    parse_list,
    parse_nested,
    plain_name,
)
from saliq.calibration.samples import ChatSample, Message, Sample, tidy
from saliq.core.errors import CalibrationError

REASONING_TYPES = ("thinking", "reasoning")
CALL_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "function_call")
RESULT_TYPES = ("tool_result", "mcp_tool_result", "function_call_output", "function_response")
# Gemini and Bedrock name a part by its one key.
_KEYS_AS_TYPES = {
    "functioncall": "function_call",
    "function_call": "function_call",
    "functionresponse": "function_response",
    "function_response": "function_response",
    "tooluse": "tool_use",
    "toolresult": "tool_result",
}

_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_ROLE_ALIASES = {
    "human": "user",
    "prompter": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
    "tool_response": "tool",
}
_CHAT_ROLES = {"system", "developer", "user", "assistant", "tool", *_ROLE_ALIASES}


def data_as_json(result: Any) -> Any:
    """A tool may return any mapping or list of them, which is no list of parts."""
    members = result if isinstance(result, list) else [result]
    mappings = [filled_fields(member) for member in members if isinstance(member, Mapping)]
    if all(not fields.keys().isdisjoint(("type", "text", *_KEYS_AS_TYPES)) for fields in mappings):
        return result
    return as_json(result)


class Content:
    def __init__(self, value: Any, notes: Notes) -> None:
        self._notes = notes
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.results: list[Message] = []
        self._add(value)
        self.text = "\n".join(filter(None, self._texts))
        self.reasoning = "\n\n".join(filter(None, self._thoughts))

    def _add(self, value: Any) -> None:
        value = native(value)
        if isinstance(value, list):
            for part in value:
                self._add(part)
        elif isinstance(value, Mapping):
            self._add_part(filled_fields(value))
        else:
            self._texts.append(as_text(value))

    def _add_part(self, fields: dict[str, Any]) -> None:
        kind = plain_name(fields.pop("type", ""))
        for key, named in _KEYS_AS_TYPES.items():
            if isinstance(fields.get(key), Mapping):
                kind, fields = named, filled_fields(fields[key])
                break
        if kind in CALL_TYPES:
            self.calls.append(call_from(fields))
        elif kind in RESULT_TYPES:
            self.results.append(self._result(fields))
        elif kind in REASONING_TYPES or fields.get("thought") is True:
            thought = first_of(fields, *REASONING_TYPES, "text", "content", "summary")
            self._thoughts.append(as_text(thought))
            if not self._thoughts[-1]:
                self._leave_out(kind)
        elif text := as_text(first_of(fields, "text", "refusal")):
            self._texts.append(text)
        elif fields or kind not in ("", "text"):
            self._leave_out(kind or next(iter(fields)))

    def _result(self, fields: dict[str, Any]) -> Message:
        body = first_of(fields, "content", "output", "response", "result")
        message = {"role": "tool", "content": Content(data_as_json(body), self._notes).text}
        if call_id := first_of(fields, "tool_use_id", "tooluseid", "call_id", "toolcallid", "id"):
            message["tool_call_id"] = call_id
        if name := first_of(fields, "name", "toolname"):
            message["name"] = name
        return message

    def _leave_out(self, kind: str) -> None:
        self._notes.name_once("Parts of turns left out:", [kind])


def is_chat_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    fields = {plain_name(key): field for key, field in value.items()}
    return plain_name(_pop_any(fields, _ROLE_KEYS)) in _CHAT_ROLES


def parse_turns(value: Any) -> Any:
    """A table's cell holds messages as JSON. Any other JSON in it is what was said."""
    parsed = parse_list(value)
    are_turns = isinstance(parsed, list) and parsed and all(map(is_chat_message, parsed))
    return parsed if are_turns else value


def to_conversation(turns: list[Any], tools: list[Any] | None, notes: Notes) -> list[Sample]:
    messages = to_messages(turns, notes)
    if all(is_blank(v) for message in messages for k, v in message.items() if k != "role"):
        return []
    return [ChatSample(messages, tools)]


def to_messages(turns: list[Any], notes: Notes) -> list[Message]:
    return [message for turn in _gathered(turns) for message in _read_turn(turn, notes)]


def _gathered(turns: list[Any]) -> list[dict[str, Any]]:
    """OpenAI's Responses API lists reasoning, calls and results beside the turns, with no role."""
    found: list[dict[str, Any]] = []
    loose: list[Any] = []
    for turn in turns:
        if not isinstance(turn, Mapping):
            raise CalibrationError(f"a message must be a mapping, not {type(turn).__name__}")
        fields = {plain_name(key): native(value) for key, value in turn.items()}
        has_role = any(not is_blank(fields.get(key)) for key in _ROLE_KEYS)
        kind = None if has_role else plain_name(fields.get("type"))
        if kind in (*REASONING_TYPES, *CALL_TYPES):
            loose.append(turn)
            continue
        if kind in RESULT_TYPES:
            fields = {"role": "user", "content": [turn]}
        elif not has_role or fields.keys().isdisjoint(
            (*_CONTENT_KEYS, "tool_calls", "function_call")
        ):
            raise CalibrationError(
                "a message needs 'role' and 'content' (or 'from' and 'value'), "
                f"but has {listed(turn)}"
            )
        if loose and fields.get("role") == "assistant":
            fields["content"] = [*loose, fields.get("content")]
        elif loose:
            found.append({"role": "assistant", "content": loose})
        found.append(fields)
        loose = []
    if loose:
        found.append({"role": "assistant", "content": loose})
    return found


def _read_turn(fields: dict[str, Any], notes: Notes) -> list[Message]:
    """Several messages for a turn that carries the results of tools."""
    role = plain_name(_pop_any(fields, _ROLE_KEYS)).rstrip(".:")
    body = _pop_any(fields, _CONTENT_KEYS)
    if role in CALL_TYPES and (calls := _calls_in(body)):  # ShareGPT gives a call a role.
        role, body, fields["tool_calls"] = "assistant", None, calls
    elif calls := _calls_in(fields.get("function_call")):
        fields |= {"function_call": None, "tool_calls": fields.get("tool_calls") or calls}
    role = _ROLE_ALIASES.get(role, role)
    content = Content(data_as_json(body) if role == "tool" else body, notes)
    message: Message = {"role": role, "content": content.text}
    # Parquet gives every message every key, and templates test for a key's presence.
    for key, value in fields.items():
        if not is_blank(value):
            message.setdefault(key, tidy(value) if isinstance(value, str) else value)
    if content.reasoning:
        message.setdefault("reasoning_content", content.reasoning)
    if calls := to_calls(message.pop("tool_calls", None)) or content.calls:
        message["tool_calls"] = calls
    if content.results and not (content.text or content.reasoning or calls):
        return content.results
    if message["role"] == "assistant":
        return [message, *content.results]
    return [*content.results, message]


def _calls_in(value: Any) -> list[Any]:
    value = parse_nested(value)
    calls = value if isinstance(value, list) else [value]
    if all(isinstance(call, Mapping) and call.get("name") for call in calls):
        return list(map(call_from, calls))
    return []


def _pop_any(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields.pop(key) for key in keys if fields.get(key) is not None), None)
