"""A chat request, in the terms of the model's chat template."""

import hashlib
import inspect
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pydantic_core import from_json
from transformers import PreTrainedTokenizerBase

from saliq.engine.prompt import Prompter
from saliq.serving.errors import ApiError, shortened
from saliq.serving.images import Images
from saliq.serving.parsing import CALL_ID_LENGTH, ReplyForm
from saliq.serving.schemas import ChatRequest, Message, TextPart, ToolCall
from saliq.serving.syntax import (
    THINKING_KEYS,
    CallSyntax,
    Json,
    ThinkingSyntax,
    call_syntax,
    thinking_syntax,
)
from saliq.serving.validation import UNSUPPORTED
from saliq.vision.prompts import Prompt

# These would steer transformers rather than the template, and one would replace the template.
_RESERVED = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *("messages", "conversations", "processor_kwargs"),
} - {"documents"}
_TAIL_TOKENS = 32


class Conversations:
    """`ends` are the tokens that end a reply."""

    def __init__(self, prompter: Prompter, ends: Sequence[int]) -> None:
        self._prompter, self._ends = prompter, ends

    def encode(self, request: ChatRequest) -> Prompt:
        options = self._variables(request)
        if request.functions:
            self._require_calls("tools")
            shown = {"name", "description", "parameters"}
            options["tools"] = [
                {"type": "function", "function": one.model_dump(include=shown)}
                for one in request.functions
            ]
        if request.continue_final_message:
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        elif request.add_generation_prompt is not None:
            options["add_generation_prompt"] = request.add_generation_prompt
        images = Images(self._prompter.sees)
        names = {call.id: call.function.name for one in request.messages for call in one.tool_calls}
        turns = [
            self._turn(message, f"messages[{at}]", images, names)
            for at, message in enumerate(request.messages)
        ]
        return self._prompter.encode(turns, **options)

    def reply_form(self, request: ChatRequest, prompt: list[int]) -> ReplyForm:
        thinking, starts_in_thinking = self._thinking, False
        if thinking is not None:
            tail = self._prompter.tokenizer.decode(prompt[-_TAIL_TOKENS:]).rstrip()
            starts_in_thinking = tail.endswith(thinking.opening)
            if tail.endswith(thinking.closing):
                thinking = None
        return ReplyForm(
            thinking,
            starts_in_thinking,
            self._calls if request.functions else None,
            {one.name: one.parameters for one in request.functions},
            is_json=request.reply_schema is not None,
        )

    def marks(self, form: ReplyForm) -> dict[int, str]:
        """The special tokens that the parser must see."""
        literals = form.calls.literals if form.calls else []
        if form.thinking is not None:
            literals += [form.thinking.opening, form.thinking.closing]
        if not literals:
            return {}
        syntax = "\n".join(literals)
        return {token: text for token, text in self._special_tokens.items() if text in syntax}

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        added = self._prompter.tokenizer.added_tokens_decoder
        return {token: one.content for token, one in added.items() if one.special}

    @cached_property
    def _thinking(self) -> ThinkingSyntax | None:
        return thinking_syntax(self._prompter)

    @cached_property
    def _calls(self) -> CallSyntax | None:
        ends = self._prompter.tokenizer.convert_ids_to_tokens(list(self._ends))
        return call_syntax(self._prompter, [end for end in ends if end])

    @cached_property
    def _template_words(self) -> set[str]:
        template = self._prompter.chat_template
        sources = template.values() if isinstance(template, dict) else [template or ""]
        return {word for source in sources for word in re.findall(r"\w+", source)}

    def _require_calls(self, param: str) -> CallSyntax:
        if self._calls is None:
            message = "This model's chat template shows no way to call tools that saliq can read."
            raise ApiError(400, message, param, UNSUPPORTED)
        return self._calls

    def _variables(self, request: ChatRequest) -> Json:
        """Those that the template never mentions change nothing, and are left out."""
        if reserved := sorted(_RESERVED & request.chat_template_kwargs.keys()):
            param = f"chat_template_kwargs.{shortened(reserved[0])}"
            raise ApiError(400, f"`{param}` is not a variable that a request may set.", param)
        given: Json = {}
        if (effort := request.reasoning_effort) is not None:
            given = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        given |= request.chat_template_kwargs
        used = {name: value for name, value in given.items() if name in self._template_words}
        return {name: value for name, value in used.items() if value is not None}

    def _turn(self, message: Message, param: str, images: Images, names: dict[str, str]) -> Json:
        parts: list[Any] = [
            part.text
            if isinstance(part, TextPart)
            else images.read(part.image_url, f"{param}.content[{at}].image_url.url")
            for at, part in enumerate(message.content or ())
        ]
        is_text = all(isinstance(part, str) for part in parts)
        content = ["\n".join(parts)] if is_text else parts
        turn: Json = {"role": "system" if message.role == "developer" else message.role}
        if name := message.name or names.get(message.tool_call_id or ""):
            turn["name"] = name
        if thought := message.reasoning_content or message.reasoning:
            turn |= dict.fromkeys(THINKING_KEYS, thought)
        if message.tool_call_id is not None:
            self._require_calls(f"{param}.role")
            turn["tool_call_id"] = _template_id(message.tool_call_id)
        if message.tool_calls:
            syntax = self._require_calls(f"{param}.tool_calls")
            calls = [
                _call(call, f"{param}.tool_calls[{at}].function.arguments")
                for at, call in enumerate(message.tool_calls)
            ]
            if syntax.is_in_template:
                turn["tool_calls"] = calls
            else:
                content.append(syntax.spelled([call["function"] for call in calls]))
        return turn | {"content": "".join(content) if is_text else content}


def _call(call: ToolCall, param: str) -> Json:
    """Clients send arguments as JSON text, and templates want a mapping."""
    arguments: Any = call.function.arguments
    if isinstance(arguments, str):
        try:
            # A call that `max_tokens` cut short comes back in the history too.
            arguments = from_json(arguments.strip() or "{}", allow_partial=True)
        except ValueError:
            arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(400, f"`{param}` must be a JSON object.", param)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _template_id(call.id), "type": "function", "function": function}


def _template_id(call_id: str) -> str:
    if len(call_id) == CALL_ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:CALL_ID_LENGTH]
