"""The requests for chat and completions that are understood. Anything else in one is refused."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from saliq.engine.sampling import SamplingParams
from saliq.serving import limits
from saliq.serving.errors import ApiError
from saliq.serving.validation import ApiObject, JsonSchema, as_parts, as_typed, listed

_COMPLETION_TOKENS = 16


def _as_prompts(value: Any) -> Any:
    is_one = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_one else listed(value)


Count = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
StopString = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
TokenName = Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,8})$")]
Bias = Annotated[float, Field(ge=-100, le=100)]
Token = Annotated[int, Field(ge=0)]
Tokens = Annotated[list[Token], Field(min_length=1, fail_fast=True)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TextPart(ApiObject):
    type: Literal["text"]
    text: str


class ImageUrl(ApiObject):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(ApiObject):
    type: Literal["image_url"]
    image_url: ImageUrl


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
Parts = Annotated[list[Part], Field(max_length=limits.PARTS), BeforeValidator(as_parts)]


class FunctionCall(ApiObject):
    ignored: ClassVar = ("parsed_arguments",)
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(ApiObject):
    ignored: ClassVar = ("index",)
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(ApiObject):
    idle: ClassVar = {"annotations": []}
    ignored: ClassVar = ("parsed", "provider_specific_fields")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = Field([], max_length=limits.TOOLS)
    tool_call_id: str | None = None


class Function(ApiObject):
    name: ToolName
    description: str = ""
    parameters: JsonSchema = Field({"type": "object", "properties": {}})
    strict: bool = False


class Tool(ApiObject):
    type: Literal["function"]
    function: Function


class FunctionName(ApiObject):
    name: ToolName


class ToolChoice(ApiObject):
    type: Literal["none", "auto", "required", "function"]
    function: FunctionName | None = None

    @model_validator(mode="after")
    def _names_its_function(self) -> "ToolChoice":
        if (self.type == "function") != (self.function is not None):
            raise ValueError("The type `function` and the field `function` go together")
        return self


class NamedSchema(ApiObject):
    """It is enforced, whatever `strict` says."""

    ignored: ClassVar = ("name", "description", "strict")
    content: JsonSchema = Field({}, alias="schema")


class ResponseFormat(ApiObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("The type `json_schema` and the field `json_schema` go together")
        return self


class StreamOptions(ApiObject):
    include_usage: bool = False


class ApiRequest(ApiObject):
    idle: ClassVar = {"best_of": 1, "skip_special_tokens": True}
    model: str | None = None
    max_tokens: Count | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    logit_bias: dict[TokenName, Bias] = Field({}, max_length=limits.BIASED_TOKENS)
    stop: Annotated[
        list[StopString], Field(max_length=limits.STOP_STRINGS), BeforeValidator(listed)
    ] = Field([])
    stop_token_ids: list[Token] = Field([], max_length=limits.STOP_TOKENS)
    ignore_eos: bool = False
    prompt_logprobs: Alternatives | None = None
    response_format: ResponseFormat | None = None

    @property
    def asked_tokens(self) -> int | None:
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """`None` unless log-probabilities are wanted."""
        raise NotImplementedError

    @property
    def prompt_alternatives(self) -> int | None:
        return self.prompt_logprobs

    @property
    def reply_schema(self) -> dict[str, Any] | None:
        if self.response_format is None or self.response_format.type == "text":
            return None
        named = self.response_format.json_schema
        return {"type": "object"} if named is None else named.content

    def sampling(self, choice: int) -> SamplingParams:
        """A prompt's first choice scores it for all."""
        return SamplingParams(
            max_new_tokens=self.asked_tokens or None,
            temperature=0 if self.top_p == 0 else self.temperature,
            top_p=self.top_p or None,
            seed=None if self.seed is None else (self.seed + (choice << 48)) % (1 << 64),
            top_k=0 if self.top_k == -1 else self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            stop=self.stop,
            logprobs=self.alternatives,
            prompt_logprobs=None if choice else self.prompt_alternatives,
            stop_token_ids=self.stop_token_ids,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
        )

    def check(self) -> None:
        if self.stream_options is not None and not self.stream:
            raise ApiError(400, "`stream_options` needs `stream`.", "stream_options")
        if self.prompt_logprobs is not None and self.stream:
            raise ApiError(400, "`prompt_logprobs` cannot be streamed.", "prompt_logprobs")
        if self.asked_tokens is not None and self.min_tokens > self.asked_tokens:
            raise ApiError(400, "`min_tokens` is more than `max_tokens`.", "min_tokens")


class ChatRequest(ApiRequest):
    idle: ClassVar = ApiRequest.idle | {
        "echo": False,
        "modalities": ["text"],
        "verbosity": "medium",
    }
    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_typed)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field({}, max_length=limits.TEMPLATE_VARIABLES)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @property
    def asked_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def functions(self) -> list[Function]:
        """Those that the model is told of."""
        return [] if self.tool_choice.type == "none" else [tool.function for tool in self.tools]

    def check(self) -> None:
        super().check()
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs`.", "top_logprobs")
        if self.max_tokens not in (None, self.asked_tokens):
            raise ApiError(400, "`max_tokens` contradicts `max_completion_tokens`.", "max_tokens")
        if self.continue_final_message and self.add_generation_prompt:
            message = "`continue_final_message` contradicts `add_generation_prompt`."
            raise ApiError(400, message, "continue_final_message")
        for at, one in enumerate(self.messages):
            _check_message(one, f"messages[{at}]")
        self._check_tools()

    def _check_tools(self) -> None:
        names = {tool.function.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise ApiError(400, "Two tools have the same name.", "tools")
        if sum(len(tool.model_dump_json()) for tool in self.tools) > limits.TOOLS_CHARACTERS:
            message = f"The tools may have at most {limits.TOOLS_CHARACTERS:,} characters in all."
            raise ApiError(400, message, "tools")
        if self.tool_choice.type == "required" and not names:
            raise ApiError(400, "`tool_choice` requires a call, but there are no `tools`.", "tools")
        if (chosen := self.tool_choice.function) is not None and chosen.name not in names:
            raise ApiError(400, f"`tools` has no {chosen.name!r}.", "tool_choice")


def _check_message(message: Message, param: str) -> None:
    if message.content is None and message.role != "assistant":
        raise ApiError(400, f"`{param}` needs `content`.", f"{param}.content")
    if message.tool_calls and message.role != "assistant":
        raise ApiError(400, "Only the assistant calls tools.", f"{param}.tool_calls")
    if (message.role == "tool") != (message.tool_call_id is not None):
        text = "The role `tool` and the field `tool_call_id` go together."
        raise ApiError(400, text, f"{param}.tool_call_id")


class CompletionRequest(ApiRequest):
    idle: ClassVar = ApiRequest.idle | {"suffix": ""}
    prompt: Annotated[
        list[str | Tokens],
        Field(min_length=1, max_length=limits.CHOICES),
        BeforeValidator(_as_prompts),
    ]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: Alternatives | None = None
    echo: bool = False

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompt_alternatives(self) -> int | None:
        asked = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return max((count for count in asked if count is not None), default=None)

    def sampling(self, choice: int) -> SamplingParams:
        # The engine writes one token at least. If none is wanted, it is not shown.
        most = _COMPLETION_TOKENS if self.max_tokens is None else self.max_tokens
        return replace(super().sampling(choice), max_new_tokens=max(most, self.min_tokens, 1))

    def check(self) -> None:
        super().check()
        if len(self.prompt) * self.n > limits.CHOICES:
            raise ApiError(400, f"A request may ask for at most {limits.CHOICES} choices.", "n")
        if self.max_tokens == 0 and not self.echo:
            raise ApiError(400, "`max_tokens` may be 0 only with `echo`.", "max_tokens")
