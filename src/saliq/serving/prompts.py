"""From a request's body to the engine's requests that will answer it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from saliq.core.errors import SaliqError
from saliq.engine.core import CHARACTERS_A_TOKEN
from saliq.engine.media import has_pictures
from saliq.engine.prompt import Prompter
from saliq.engine.request import Request
from saliq.serving.conversation import Conversations
from saliq.serving.errors import ApiError, shortened
from saliq.serving.grammars import AllowedCall, Demands, GrammarConstraint, Grammars
from saliq.serving.parsing import ReplyForm
from saliq.serving.schemas import ApiRequest, ChatRequest, CompletionRequest, TextPart
from saliq.vision.prompts import Prompt

_TOO_LONG = "context_length_exceeded"


@dataclass(frozen=True)
class Job:
    """`choices` has `n` requests for the first prompt, then `n` for the next.

    `echoes` are the prompts as text, if the request wants them back.
    """

    request: ApiRequest
    choices: list[Request]
    form: ReplyForm
    echoes: list[str]

    @property
    def prompts(self) -> list[Request]:
        return self.choices[:: self.request.n]

    @property
    def media_bytes(self) -> int:
        values = [value for one in self.prompts for value in one.media.values()]
        parts = (part for one in values for part in (one if isinstance(one, list) else [one]))
        return sum(part.nbytes for part in parts if torch.is_tensor(part))


class Prompts:
    """The model answers to any of `names`, and ends a reply with any of `ends`.

    One thread at a time may encode.
    """

    def __init__(
        self,
        prompter: Prompter,
        names: Sequence[str],
        context: int,
        vocabulary: int,
        ends: Sequence[int],
    ) -> None:
        self.names, self.context, self.sees = names, context, prompter.sees
        self.tokenizer = prompter.tokenizer
        self._prompter = prompter
        self._vocabulary = vocabulary
        self._conversations = Conversations(prompter, ends)
        self._grammars = Grammars(prompter.tokenizer, vocabulary, ends)

    def require_name(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            message = f"This server has the model {self.names[0]!r}, not {shortened(name)!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def job(self, request: ApiRequest) -> Job:
        self.require_name(request.model)
        self.require_tokens([int(token) for token in request.logit_bias], "logit_bias")
        self.require_tokens(request.stop_token_ids, "stop_token_ids")
        if isinstance(request, ChatRequest):
            param, prompts = "messages", [self.encode_chat(request)]
            form, echoes = self._conversations.reply_form(request, prompts[0].ids), []
        else:
            assert isinstance(request, CompletionRequest)
            param, prompts = "prompt", [Prompt(self.encode_plain(one)) for one in request.prompt]
            form = ReplyForm()
            echoes = [self.as_text(one) for one in request.prompt] if request.echo else []
        for prompt in prompts:
            self._require_fit(len(prompt.ids), request.asked_tokens or request.min_tokens, param)
            self.require_tokens(prompt.ids, param)
            if request.prompt_logprobs is not None and has_pictures(prompt.extras):
                raise ApiError(400, "A prompt with images cannot be scored.", "prompt_logprobs")
        constraint, marks = self._constraint(request, form), self._conversations.marks(form)
        choices = [
            Request(
                prompt.ids,
                request.sampling(choice),
                self.context,
                prompt.extras,
                constraint=constraint.copy() if constraint else None,
                marks=marks,
            )
            for prompt in prompts
            for choice in range(request.n)
        ]
        return Job(request, choices, form, echoes)

    def encode_chat(self, request: ChatRequest) -> Prompt:
        self.require_short(_characters_in(request), "messages")
        with _blaming("messages"):
            return self._conversations.encode(request)

    def encode_plain(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        self.require_short(len(prompt), "prompt")
        with _blaming("prompt"):
            return self._prompter.encode_raw([prompt]).ids

    def as_text(self, prompt: str | list[int], param: str = "prompt") -> str:
        if isinstance(prompt, str):
            return prompt
        self.require_tokens(prompt, param)
        if len(prompt) > self.context:
            self._require_fit(len(prompt), None, param)
        return str(self.tokenizer.decode(prompt, clean_up_tokenization_spaces=False))

    def require_tokens(self, tokens: list[int], param: str) -> None:
        if (highest := max(tokens, default=0)) >= self._vocabulary:
            message = f"The model has {self._vocabulary:,} tokens, and no token {highest}."
            raise ApiError(400, message, param)

    def require_short(self, characters: int, param: str) -> None:
        if characters > self.context * CHARACTERS_A_TOKEN:
            message = f"{characters:,} characters do not fit a context of {self.context:,} tokens."
            raise ApiError(400, message, param, _TOO_LONG)

    def _require_fit(self, prompt: int, reply: int | None, param: str) -> None:
        if not prompt:
            raise ApiError(400, "The prompt is empty.", param)
        if prompt + (reply or 1) > self.context:
            asked = f"{reply:,} more are asked for" if reply else "the reply must fit too"
            message = f"The context holds {self.context:,} tokens. The prompt has {prompt:,}"
            raise ApiError(400, f"{message}, and {asked}.", param, _TOO_LONG)

    def _constraint(self, request: ApiRequest, form: ReplyForm) -> GrammarConstraint | None:
        demands = _demands(request)
        if demands is None:
            return None
        if request.ignore_eos or request.min_tokens:
            param = "ignore_eos" if request.ignore_eos else "min_tokens"
            raise ApiError(400, f"`{param}` cannot prolong a reply that a schema ends.", param)
        return self._grammars.constraint(form, demands)


def _demands(request: ApiRequest) -> Demands | None:
    """`None` if the model may write what it likes."""
    schema = request.reply_schema
    if not (isinstance(request, ChatRequest) and request.functions):
        return None if schema is None else Demands(schema)
    chosen = request.tool_choice.function
    must_call = request.tool_choice.type != "auto"
    is_parallel = request.parallel_tool_calls and chosen is None
    calls = [
        AllowedCall(one.name, one.parameters if must_call or one.strict else None, one.strict)
        for one in request.functions
        if chosen is None or one.name == chosen.name
    ]
    if schema is None and is_parallel and not (must_call or any(one.is_strict for one in calls)):
        return None
    return Demands(schema, calls, must_call, is_parallel)


def _characters_in(request: ChatRequest) -> int:
    count = len(str(request.chat_template_kwargs))
    count += sum(len(one.model_dump_json()) for one in request.functions)
    for message in request.messages:
        count += sum(len(one.text) for one in message.content or () if isinstance(one, TextPart))
        count += sum(len(call.function.model_dump_json()) for call in message.tool_calls)
        count += len(message.name or "") + len(message.reasoning_content or message.reasoning or "")
    return count


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except SaliqError as error:
        raise ApiError(400, str(error), param) from None
