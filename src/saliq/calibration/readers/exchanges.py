"""A conversation from a record's columns: question, answer, history, reasoning, system, tools."""

from collections.abc import Mapping
from typing import Any

from saliq.calibration.notes import Notes
from saliq.calibration.readers import columns
from saliq.calibration.readers.tools import to_tools
from saliq.calibration.readers.turns import (
    is_chat_message,
    parse_turns,
    to_conversation,
    to_messages,
)
from saliq.calibration.readers.values import as_text, filled_fields, native, parse_list, plain_name
from saliq.calibration.samples import Message, Sample

_PAIRS = (("user", "assistant"), ("human", "assistant"), ("user", "bot"), *columns.EXCHANGES)


class RecordFields:
    """A record's fields that are not blank, and which of them went into a sample."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.used: set[str] = set()

    def take(self, name: str) -> Any:
        self.used.add(name)
        return self.values.get(name)

    def unused(self) -> list[str]:
        """Numbers and flags were never meant as text."""
        texts = (n for n, value in self.values.items() if not isinstance(value, int | float))
        return [name for name in texts if name not in self.used]


def read_conversation(turns: list[Any], fields: RecordFields, notes: Notes) -> list[Sample]:
    has_system = "system" in map(plain_name, turns[0].values())
    opening = [] if has_system else _messages("system", columns.SYSTEM, fields, notes)
    return to_conversation(opening + turns, _tools(fields), notes)


def read_exchange(fields: RecordFields, question: str, answer: str, notes: Notes) -> list[Sample]:
    asked = _messages("user", (question, *columns.CONTEXT), fields, notes)
    answered = _messages("assistant", (answer,), fields, notes)
    # Preference data may repeat the prompt in the chosen conversation.
    if asked and asked[-1]["role"] == "user" and asked[-1] in answered[:-1]:
        asked = [message for message in asked if message not in answered]
    if not (turns := asked + answered):
        return []
    if answered and answered[-1]["role"] == "assistant":
        _add_reasoning(answered[-1], fields)
    systems = _messages("system", columns.SYSTEM, fields, notes)
    if history := _history(fields):
        own = [turns.pop(0)] if turns[0]["role"] == "system" else []
        turns = own + history + turns
    return to_conversation(systems + turns, _tools(fields), notes)


def _messages(
    role: str, names: tuple[str, ...], fields: RecordFields, notes: Notes
) -> list[Message]:
    first = parse_turns(fields.values.get(names[0]))
    if is_chat_message(first):
        first = [first]
    # TRL's prompts and completions are already lists of messages.
    if isinstance(first, list) and all(map(is_chat_message, first)):
        fields.used.add(names[0])
        return to_messages(first, notes)
    if isinstance(first, list) and all(isinstance(p, Mapping) and "type" in p for p in first):
        fields.used.add(names[0])
        return to_messages([{"role": role, "content": first}], notes)
    texts = {name: text for name in names if (text := as_text(fields.values.get(name)))}
    fields.used.update(texts)
    return [{"role": role, "content": "\n\n".join(texts.values())}] if texts else []


def _add_reasoning(answer: Message, fields: RecordFields) -> None:
    if "</think>" in answer["content"] or not answer.keys().isdisjoint(columns.REASONING):
        return
    for name in columns.REASONING:
        value = fields.values.get(name)
        if isinstance(value, str | list) and (text := as_text(value)):
            answer["reasoning_content"] = text
            fields.used.add(name)
            return


def _history(fields: RecordFields) -> list[Any]:
    for name in columns.HISTORY:
        entries = parse_list(fields.values.get(name))
        if not isinstance(entries, list):
            continue
        if all(isinstance(entry, str) for entry in entries):  # The two speak in turn.
            entries = [entries[start : start + 2] for start in range(0, len(entries), 2)]
        exchanges = [_earlier_turns(native(entry)) for entry in entries]
        if all(exchanges):
            fields.used.add(name)
            return [turn for turns in exchanges for turn in turns]
    return []


def _earlier_turns(entry: Any) -> list[Any]:
    """Empty for an entry that is neither a message nor a question with its answer."""
    if is_chat_message(entry):
        return [entry]
    if isinstance(entry, Mapping):
        named = filled_fields(entry)
        entry = next(([named[q], named[a]] for q, a in _PAIRS if q in named and a in named), None)
    if not isinstance(entry, list) or len(entry) != 2:
        return []
    return [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]


def _tools(fields: RecordFields) -> list[Any] | None:
    for name in columns.TOOLS:
        if tools := to_tools(fields.values.get(name)):
            fields.used.add(name)
            return tools
    return None
