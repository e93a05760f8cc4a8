"""OpenAI's Responses API, as a translation to and from chat. Nothing is stored."""

from collections.abc import Callable
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from saliq.serving import limits
from saliq.serving.answers import Answer
from saliq.serving.errors import ApiError
from saliq.serving.parsing import Block, Delta
from saliq.serving.prompts import Job
from saliq.serving.schemas import ChatRequest, Count, Effort, Function, NamedSchema
from saliq.serving.syntax import Json
from saliq.serving.validation import ApiObject, as_parts, as_typed


class _Text(ApiObject):
    ignored: ClassVar = ("annotations", "logprobs", "parsed")
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class _Image(ApiObject):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"

    def as_chat(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url, "detail": self.detail}}


_Parts = Annotated[
    list[Annotated[_Text | _Image, Field(discriminator="type")]],
    Field(max_length=limits.PARTS),
    BeforeValidator(as_parts),
]


class _Item(ApiObject):
    ignored: ClassVar = (
        "id",
        "status",
        "phase",
        "summary",
        "encrypted_content",
        "parsed_arguments",
    )


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: list[_Text] = Field([], max_length=limits.PARTS)


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _CallOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: _Parts


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _typed(item: Any) -> Any:
    return {"type": "message"} | item if isinstance(item, dict) else item


_AnyItem = Annotated[
    _Message | _Reasoning | _Call | _CallOutput,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class _Tool(Function):
    type: Literal["function"]


class _ToolChoice(ApiObject):
    type: Literal["none", "auto", "required", "function"]
    name: str | None = None


class _Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class _TextOptions(ApiObject):
    idle: ClassVar = {"verbosity": "medium"}
    format: _Format = _Format(type="text", schema={})


class _ReasoningOptions(ApiObject):
    ignored: ClassVar = ("summary", "generate_summary")
    effort: Effort | None = None


class _Request(ApiObject):
    idle: ClassVar = {"background": False, "truncation": "disabled", "top_logprobs": 0}
    ignored: ClassVar = ("stream_options",)
    model: str | None = None
    input: Annotated[
        list[_AnyItem],
        Field(min_length=1, max_length=limits.MESSAGES),
        BeforeValidator(_as_items),
    ]
    instructions: str | None = None
    include: list[Literal["reasoning.encrypted_content"]] = Field([], fail_fast=True)
    max_output_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool = False
    tools: list[_Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: Annotated[_ToolChoice, BeforeValidator(as_typed)] = _ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()


def parse_request(body: bytes) -> ChatRequest:
    given = _Request.parse(body)
    choice, form = given.tool_choice, given.text.format
    same = {"model", "temperature", "top_p", "stream", "parallel_tool_calls"}
    schema = {"schema": form.content} if form.type == "json_schema" else None
    return ChatRequest.of(
        given.model_dump(include=same)
        | {
            "messages": _messages(given),
            "max_tokens": given.max_output_tokens,
            "tools": [
                {"type": "function", "function": tool.model_dump(exclude={"type"})}
                for tool in given.tools
            ],
            "tool_choice": {"type": choice.type, "function": choice.name and {"name": choice.name}},
            "response_format": {"type": form.type, "json_schema": schema},
            "reasoning_effort": given.reasoning.effort,
        }
    )


def _messages(given: _Request) -> list[Json]:
    """The items of one reply are one message in a chat."""
    messages: list[Json] = []
    if given.instructions:
        messages.append({"role": "system", "content": given.instructions})
    for item in given.input:
        if isinstance(item, _CallOutput):
            content = [part.as_chat() for part in item.output]
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            continue
        if isinstance(item, _Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": [one.as_chat() for one in item.content]})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        if isinstance(item, _Message):
            messages[-1]["content"] += [part.as_chat() for part in item.content]
        elif isinstance(item, _Reasoning):
            messages[-1]["reasoning_content"] = "".join(part.text for part in item.content)
        else:
            function = {"name": item.name, "arguments": item.arguments}
            messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
    return messages


_ITEM_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "thinking": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class ResponsesAnswer(Answer):
    id_prefix = "resp_"

    def __init__(self, job: Job, name: str, spell: Callable[[int], bytes]) -> None:
        super().__init__(job, name, spell)
        self._blocks = self._parsers[0].blocks
        self._begun = 0  # Blocks that the stream has announced.
        self._numbers = count()

    def whole(self) -> Json:
        is_cut_short = self._is_cut_short(0)
        return self._response() | {
            "status": "incomplete" if is_cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "output": [self._item(at, is_done=True) for at in range(len(self._blocks))],
            "usage": {
                "input_tokens": self._prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": self._cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": self._written_tokens,
                "output_tokens_details": {"reasoning_tokens": self._thinking_tokens},
                "total_tokens": self._prompt_tokens + self._written_tokens,
            },
        }

    def error_event(self, error: ApiError) -> Json:
        reason = {"code": "server_error", "message": str(error)}
        failed = self._response() | {"status": "failed", "error": reason}
        return self._event("failed", response=failed)

    def _events(self, index: int, deltas: list[Delta]) -> list[Json]:
        events = []
        if len(self._outputs[0]) == 1:
            names = ("created", "in_progress")
            events += [self._event(name, response=self._response()) for name in names]
        for delta in deltas:
            if delta.is_first:
                events += self._ending() + self._beginning()
            if delta.text:
                events.append(self._text_event("delta", delta=delta.text))
        if self.is_complete:
            whole = self.whole()
            events += [*self._ending(), self._event(whole["status"], response=whole)]
        return events

    def _beginning(self) -> list[Json]:
        at, block = self._begun, self._blocks[self._begun]
        self._begun += 1
        item = self._item(at, is_done=False)
        events = [self._event("output_item.added", output_index=at, item=item)]
        if block.kind != "call":
            events.append(self._event("content_part.added", **self._place(), part=_part(block, "")))
        return events

    def _ending(self) -> list[Json]:
        if not self._begun:
            return []
        at, block = self._begun - 1, self._blocks[self._begun - 1]
        if block.kind == "call":
            events = [self._text_event("done", name=block.name, arguments=block.text)]
        else:
            events = [
                self._text_event("done", text=block.text),
                self._event("content_part.done", **self._place(), part=_part(block, block.text)),
            ]
        item = self._item(at, is_done=True)
        return [*events, self._event("output_item.done", output_index=at, item=item)]

    def _text_event(self, stage: str, **fields: Any) -> Json:
        kind = self._blocks[self._begun - 1].kind
        if kind == "text":
            fields["logprobs"] = []
        return self._event(f"{_EVENT_NAMES[kind]}.{stage}", **self._place(), **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _place(self) -> Json:
        at = self._begun - 1
        place = {"item_id": self._item_id(at), "output_index": at}
        return place if self._blocks[at].kind == "call" else place | {"content_index": 0}

    def _item_id(self, at: int) -> str:
        prefix = _ITEM_PREFIXES[self._blocks[at].kind]
        return f"{prefix}_{self._id.removeprefix(self.id_prefix)}{at}"

    def _item(self, at: int, is_done: bool) -> Json:
        block, status = self._blocks[at], "in_progress"
        if is_done:
            is_cut_short = block is self._blocks[-1] and self._is_cut_short(0)
            status = "incomplete" if is_cut_short else "completed"
        item: Json = {"id": self._item_id(at), "status": status}
        if block.kind == "call":
            call = {"type": "function_call", "call_id": block.call_id, "name": block.name}
            return item | call | {"arguments": block.text if is_done else ""}
        item["content"] = [_part(block, block.text)] if is_done else []
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _response(self) -> Json:
        request = self._job.request
        assert isinstance(request, ChatRequest)
        chosen = request.tool_choice.function
        named = chosen and {"type": "function", "name": chosen.name}
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            "max_output_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "tools": [{"type": "function", **one.function.model_dump()} for one in request.tools],
            "tool_choice": named or request.tool_choice.type,
            "parallel_tool_calls": request.parallel_tool_calls,
        }


def _part(block: Block, text: str) -> Json:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
