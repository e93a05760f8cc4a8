"""A request to the engine, and what comes back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from saliq.engine.cache.transfer import Prefilled
from saliq.engine.media import Media
from saliq.engine.sampling import BatchRow, Constraint, Logprobs, PromptLogprobs, SamplingParams

Ending = Literal["model", "stop", "limit", "context"]


@dataclass(frozen=True)
class Reply:
    tokens: tuple[int, ...]
    ended_by: Ending
    stop_string: str | None = None


@dataclass(frozen=True)
class TokenOutput:
    """A new token, and the text that it completes. A request's last output has the `reply`."""

    token: int
    text: str
    logprobs: Logprobs | None
    reply: Reply | None


@dataclass(eq=False)
class Request:
    """One reply to write. It stays within `context` tokens, the prompt included.

    `marks` are special tokens to write out in the text. Any thread may set `is_cancelled`, to cut
    short the reading of its pictures.

    In a call of `generate` it is a `batch_row`. Its prompt may be `prefilled` already, and then
    comes with the logits after it.

    Before the first output, the engine says how many tokens of the prompt it `reused`, and if
    `sampling` asks for them, sets `prompt_logprobs` for all the prompt's tokens but the first.
    """

    prompt: list[int]
    sampling: SamplingParams
    context: int
    media: Media = field(default_factory=dict)
    constraint: Constraint | None = None
    marks: Mapping[int, str] = field(default_factory=dict)
    is_cancelled: bool = False
    batch_row: BatchRow | None = None
    prefilled: tuple[Prefilled, Tensor] | None = None
    reused: int = 0
    prompt_logprobs: list[PromptLogprobs] | None = None


Event = tuple[Request, TokenOutput | Exception]


def end_tokens(model: Any, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """A chat fine-tune often changes the tokenizer's end token and forgets the config's."""
    own = None if tokenizer is None else tokenizer.eos_token_id
    return [*listed(model.generation_config.eos_token_id), *listed(own)]


def listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
