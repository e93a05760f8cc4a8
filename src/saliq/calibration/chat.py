"""A conversation to the text that the model would see."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from saliq.calibration.notes import Notes, listed
from saliq.calibration.readers.columns import is_wordy
from saliq.calibration.readers.tools import functions_called, tool_names, with_arguments_as_text
from saliq.calibration.readers.values import as_json
from saliq.calibration.samples import ChatSample, Message
from saliq.core.errors import CalibrationError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates print today's date, which would change the fingerprint of a run overnight.
FIXED_DATE = datetime(2025, 1, 1)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(?P<format>"[^"]*"|'[^']*')\s*\)""")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_INLINE_REASONING = re.compile(r"(?:<think>)?(.*?)</think>", re.DOTALL)
# `apply_chat_template` would take these for itself, and tokenize or pad.
_RESERVED_OPTIONS = {"conversation", "tokenize", "padding", "truncation", "max_length"}
_RESERVED_OPTIONS |= {"return_tensors", "return_dict", "return_assistant_tokens_mask"}
_OPTIONS_OF_TRANSFORMERS = {"chat_template", "add_generation_prompt", "continue_final_message"}


def undated(template: str) -> str:
    return _DATE_CALL.sub(lambda call: FIXED_DATE.strftime(call["format"]), template)


class TemplateRejection(CalibrationError):
    """The chat template cannot render one conversation, though it may render others."""


class ChatRenderer:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any], notes: Notes
    ) -> None:
        if reserved := sorted(_RESERVED_OPTIONS.intersection(options)):
            raise CalibrationError(f"--template-option cannot set {listed(reserved)}.")
        self._tokenizer = tokenizer
        self._options = options
        self._notes = notes
        template = options.get("chat_template") or getattr(tokenizer, "chat_template", None)
        self.has_template = bool(template)
        for key in options:
            is_used = re.search(rf"\b{re.escape(key)}\b", str(template or "").replace("\\n", " "))
            if not is_used and key not in _OPTIONS_OF_TRANSFORMERS:
                notes.add(f"--template-option {key} has no effect: no chat template here uses it.")

    def render(self, conversation: ChatSample) -> str:
        text = self._render(conversation) if self.has_template else as_plain_text(conversation)
        form = "The chat template" if self.has_template else "Plain text"
        for part in _left_out(conversation, text):
            self._notes.add(f"{form} leaves out {part}.")
        if self.has_template and self._ignores_calls(conversation, text):
            self._notes.add("The chat template leaves out tool calls.")
        return text

    def _ignores_calls(self, conversation: ChatSample, text: str) -> bool:
        """A tool's name in the text proves nothing, since the list of tools has it too."""
        messages = conversation.messages
        if not any("tool_calls" in message for message in messages):
            return False
        without = [{k: v for k, v in message.items() if k != "tool_calls"} for message in messages]
        try:
            return self._render(ChatSample(without, conversation.tools)) == text
        except TemplateRejection:
            return False

    def _render(self, conversation: ChatSample) -> str:
        messages = conversation.messages
        try:
            return self._keeping_reasoning(messages, conversation.tools)
        except TemplateRejection:
            if len(messages) < 2 or messages[0]["role"] != "system":
                raise
        text = self._keeping_reasoning(_without_system_role(messages), conversation.tools)
        self._notes.add("The chat template has no system role; such text opens the first turn.")
        return text

    def _keeping_reasoning(self, messages: list[Message], tools: list[Any] | None) -> str:
        """Templates drop the reasoning of past turns, but the model does run on what it thinks."""
        text = self._apply(messages, tools)
        lost = [i for i, message in enumerate(messages) if _reasoning(message) not in text]
        if not lost or self._thinking_is_off():
            return text
        markers = {index: f"@@saliq-turn-{index}@@" for index in lost}
        masked = list(messages)
        for index, marker in markers.items():
            kept = {k: v for k, v in messages[index].items() if k not in _REASONING_KEYS}
            masked[index] = {**kept, "content": marker}
        text = self._apply(masked, tools)
        for index, marker in markers.items():
            text = text.replace(marker, _with_reasoning(messages[index]))
        self._notes.add("The chat template drops reasoning text; it was put back.")
        return text

    def _thinking_is_off(self) -> bool:
        return any("think" in key and not value for key, value in self._options.items())

    def _undated_template(self, tools: list[Any] | None) -> str:
        try:
            source = self._tokenizer.get_chat_template(self._options.get("chat_template"), tools)
        except ValueError as error:
            raise TemplateRejection(
                "The tokenizer has several chat templates and no default; choose one with "
                "--template-option chat_template=NAME."
            ) from error
        return undated(source)

    def _apply(self, messages: list[Message], tools: list[Any] | None) -> str:
        awaits_answer = messages[-1]["role"] != "assistant"
        options: dict[str, Any] = {
            "tools": tools,
            "add_generation_prompt": awaits_answer,
            **self._options,
            "chat_template": self._undated_template(tools),
        }
        failures, as_python = [], ""
        for form in _forms(messages):
            try:
                text = str(self._tokenizer.apply_chat_template(form, tokenize=False, **options))
            except Exception as error:  # a template is a program, and may fail in any way
                failures.append(first_line(error))
                continue
            if not _shows_content(text, messages):
                failures.append("it leaves out what was said")
            elif _shows_python(text, form):
                as_python = as_python or text
            else:
                return text
        if as_python:
            return as_python
        roles = listed(message["role"] for message in messages)
        raise TemplateRejection(
            f"The chat template rejects a conversation with the roles {roles}: {failures[0]}"
        )


def as_plain_text(conversation: ChatSample) -> str:
    turns = []
    for message in conversation.messages:
        lines = [_with_reasoning(message), *map(as_json, functions_called(message))]
        turns.append(f"{message['role'].capitalize()}: " + "\n".join(filter(None, lines)))
    return "\n\n".join(turns)


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """The same conversation as one template or another wants it, the usual way first."""
    yield messages
    yield _with_typed_parts(messages)
    if any(map(functions_called, messages)):
        with_text = list(map(with_arguments_as_text, messages))
        yield with_text
        yield _with_typed_parts(with_text)


def _with_typed_parts(messages: list[Message]) -> list[Message]:
    """The only form that some templates of vision models understand."""
    return [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]


def _last_word(content: str) -> str:
    """One word has to do, since templates trim, escape and split what they are given."""
    return "".join(re.findall(r"\w+", content[-200:])[-1:])


def _shows_content(text: str, messages: list[Message]) -> bool:
    words = [word for message in messages if (word := _last_word(message["content"]))]
    return any(word in text for word in words) if words else bool(text.strip())


def _shows_python(text: str, messages: list[Message]) -> bool:
    """A template that expects arguments as JSON text prints a mapping without complaint."""
    for message in messages:
        for function in functions_called(message):
            if isinstance(arguments := function.get("arguments"), Mapping) and arguments:
                is_quoted = any(str(arguments) in other["content"] for other in messages)
                if str(arguments) in text and not is_quoted:
                    return True
    return False


def _left_out(conversation: ChatSample, text: str) -> Iterator[str]:
    if any(name not in text for name in tool_names(conversation.tools)):
        yield "the list of tools"
    for message in conversation.messages:
        if _last_word(message["content"]) not in text:
            yield f"turns of the role {listed([message['role']])}"
        for key, value in message.items():
            if key in ("content", "tool_calls") or not is_wordy(value):
                continue
            if not isinstance(value, str) or _last_word(value) not in text:
                yield f"the field {listed([key])} of a turn"


def _without_system_role(messages: list[Message]) -> list[Message]:
    system, first, *rest = messages
    return [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]


def _separate_reasoning(message: Message) -> str:
    return next((message[key] for key in _REASONING_KEYS if isinstance(message.get(key), str)), "")


def _reasoning(message: Message) -> str:
    inline = _INLINE_REASONING.match(message["content"])
    return _separate_reasoning(message) or (inline[1].strip() if inline else "")


def _with_reasoning(message: Message) -> str:
    reasoning = _separate_reasoning(message)
    return (f"<think>\n{reasoning}\n</think>\n\n" if reasoning else "") + message["content"]
