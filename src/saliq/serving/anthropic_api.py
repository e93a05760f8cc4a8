"""Anthropic's Messages API, as a translation to and from chat."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from saliq.serving import limits
from saliq.serving.answers import Answer
from saliq.serving.errors import ApiError
from saliq.serving.parsing import Block, Delta
from saliq.serving.prompts import Job, Prompts
from saliq.serving.schemas import ChatRequest, Count, Effort, StopString, ToolName
from saliq.serving.syntax import Json
from saliq.serving.validation import ApiObject, JsonSchema, as_parts

_CHOICES = {"auto": "auto", "any": "required", "tool": "function", "none": "none"}
_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Text(ApiObject):
    ignored: ClassVar = ("citations", "parsed_output")
    type: Literal["text"]
    text: str

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class _Base64(ApiObject):
    ignored: ClassVar = ("media_type",)
    type: Literal["base64"]
    data: str


class _Image(ApiObject):
    type: Literal["image"]
    source: Annotated[_Base64, Field(discriminator="type")]

    def as_chat(self) -> Json:
        return {"type": "image_url", "image_url": {"url": f"data:;base64,{self.source.data}"}}


class _Thinking(ApiObject):
    ignored: ClassVar = ("signature",)
    type: Literal["thinking"]
    thinking: str


class _ToolUse(ApiObject):
    ignored: ClassVar = ("caller",)
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(ApiObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[_Text | _Image, Field(discriminator="type")]],
        Field(max_length=limits.PARTS),
        BeforeValidator(as_parts),
    ] = Field([])
    is_error: bool = False


_Block = Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(ApiObject):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Block], Field(max_length=limits.PARTS), BeforeValidator(as_parts)]


class _Tool(ApiObject):
    ignored: ClassVar = ("eager_input_streaming", "defer_loading")
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: JsonSchema
    strict: bool = False


class _ToolChoice(ApiObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(ApiObject):
    """The budget is a target in Anthropic's API too. Only `max_tokens` is a limit."""

    ignored: ClassVar = ("budget_tokens", "display")
    type: Literal["enabled", "adaptive", "disabled"]


class _Format(ApiObject):
    type: Literal["json_schema"]
    content: JsonSchema = Field(alias="schema")


class _OutputOptions(ApiObject):
    effort: Effort | None = None
    format: _Format | None = None


class _Request(ApiObject):
    # Its edits only spare tokens.
    ignored: ClassVar = ("context_management",)
    model: str | None = None
    messages: list[_Message] = Field(min_length=1, max_length=limits.MESSAGES)
    system: Annotated[list[_Text], BeforeValidator(as_parts)] = Field([], max_length=limits.PARTS)
    max_tokens: Count | None = None
    stop_sequences: list[StopString] = Field([], max_length=limits.STOP_STRINGS)
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: list[_Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions = _OutputOptions()


def parse_request(body: bytes) -> ChatRequest:
    given = _Request.parse(body)
    choice, output = given.tool_choice, given.output_config
    messages = [turn for message in given.messages for turn in _turns(message)]
    if given.system:
        messages.insert(0, {"role": "system", "content": [one.as_chat() for one in given.system]})
    last = messages[-1]
    chat = given.model_dump(
        include={"model", "max_tokens", "stream", "temperature", "top_p", "top_k"}
    )
    chat |= {
        "messages": messages,
        "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
        "stop": given.stop_sequences,
        "tools": [{"type": "function", "function": _function(tool)} for tool in given.tools],
        "tool_choice": {
            "type": _CHOICES[choice.type],
            "function": choice.name and {"name": choice.name},
        },
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": output.effort,
    }
    if given.thinking is not None:
        chat["chat_template_kwargs"] = {"enable_thinking": given.thinking.type != "disabled"}
    if output.format is not None:
        schema = {"schema": output.format.content}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    return ChatRequest.of(chat)


def count_tokens(prompts: Prompts, body: bytes) -> Json:
    request = parse_request(body)
    prompts.require_name(request.model)
    return {"input_tokens": len(prompts.encode_chat(request).ids)}


def _function(tool: _Tool) -> Json:
    same = tool.model_dump(include={"name", "description", "strict"})
    return same | {"parameters": tool.input_schema}


def _turns(message: _Message) -> list[Json]:
    """Each result of a tool is a message of its own in a chat."""
    results: list[Json] = []
    turn: Json = {"role": message.role, "content": [], "tool_calls": []}
    for block in message.content:
        if isinstance(block, _ToolResult):
            content = [{"type": "text", "text": "Error:"}] if block.is_error else []
            content += [part.as_chat() for part in block.content]
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
        elif isinstance(block, _ToolUse):
            function = {"name": block.name, "arguments": block.input}
            turn["tool_calls"].append({"id": block.id, "function": function})
        elif isinstance(block, _Thinking):
            turn["reasoning_content"] = block.thinking
        else:
            turn["content"].append(block.as_chat())
    return results if results and not turn["content"] else [*results, turn]


class AnthropicAnswer(Answer):
    id_prefix = "msg_"

    def __init__(self, job: Job, name: str, spell: Callable[[int], bytes]) -> None:
        super().__init__(job, name, spell)
        self._begun = 0  # Blocks that the stream has announced.

    @staticmethod
    def error_body(error: ApiError) -> Json:
        usual = "api_error" if error.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(error.status, usual)
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def whole(self) -> Json:
        content = [_block(block, block.text) for block in self._parsers[0].blocks]
        return self._message() | self._stop() | {"content": content}

    def _events(self, index: int, deltas: list[Delta]) -> list[Json]:
        events: list[Json] = []
        if len(self._outputs[0]) == 1:
            events.append({"type": "message_start", "message": self._message()})
        for delta in deltas:
            if delta.is_first:
                events += self._ending()
                self._begun += 1
                events.append(self._block_event("start", content_block=_block(delta.block, "")))
            if delta.text:
                kind, field = _DELTAS[delta.block.kind]
                events.append(self._block_event("delta", delta={"type": kind, field: delta.text}))
        if self.is_complete:
            last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
            events += [*self._ending(), last, {"type": "message_stop"}]
        return events

    def _ending(self) -> list[Json]:
        return [self._block_event("stop")] if self._begun else []

    def _block_event(self, stage: str, **fields: Any) -> Json:
        return {"type": f"content_block_{stage}", "index": self._begun - 1, **fields}

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        reply = self._outputs[0][-1].reply
        assert reply is not None
        if self._is_cut_short(0):
            reason = "max_tokens"
        elif reply.stop_string in self._job.request.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
        else:
            reason = "tool_use" if self._has_calls(0) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self._prompt_tokens - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._written_tokens,
        }


def _block(block: Block, text: str) -> Json:
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": text}
    try:
        arguments = from_json(text, allow_inf_nan=False, allow_partial=True)
    except ValueError:
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
