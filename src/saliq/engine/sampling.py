"""From logits to the next token, for many rows at once, on the logits' device.

Top-p needs no sorting: a token is drawn from all of them, and kept if those that are likelier
have less than that share. This is rejection sampling, as in FlashInfer (Xing and others, 2025).
"""

import functools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from random import Random
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from saliq.core.errors import ModelError, SettingsError
from saliq.engine.media import Media
from saliq.hf.generation import Rules, prepare, without_pixels

# Dividing logits by less would overflow them, and the draw is greedy by then anyway.
_LOWEST_TEMPERATURE = 1e-5
_LOWEST_LOGPROB = -9999.0
_MOST_KNOWN_RULES = 64
_FILTER_SETTINGS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
_ALLOWED: dict[str, tuple[Callable[[float], bool], str]] = {
    "max_new_tokens": (lambda value: value >= 1, "at least 1"),
    "temperature": (lambda value: 0 <= value < math.inf, "0 or more"),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "seed": (lambda value: 0 <= value < 1 << 64, "from 0 to 2**64 - 1"),
    "top_k": (lambda value: value >= 0, "0 or more"),
    "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda value: 0.1 <= value <= 10, "from 0.1 to 10"),
}

# A running sum over a whole vocabulary is slow, so a block is drawn first, and then a token in it.
_BLOCK, _NARROWEST_BLOCK = 256, 32
# Trying again costs a GPU more than a few spare draws do.
_DRAWS_AT_ONCE = {"cpu": 1, "cuda": 4}
NO_TOKEN, _REJECTED = -1, -2
# What draws tokens for some rows of a batch from their logits, and one row's number.
BatchRow = tuple[Callable[[list[int], Tensor], Tensor], int]
NOT_FINITE = "The model's logits are not finite. Try --dtype bfloat16 or float32."


@dataclass(frozen=True)
class SamplingParams:
    """`None` leaves a setting to the model's generation config. Temperature 0 is greedy.

    `logprobs` asks for each token's log-probability, with that many of the likeliest tokens.
    `prompt_logprobs` asks the same for the prompt's. Only the limit on tokens and the context end
    a reply before it has `min_tokens`.
    """

    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        for name, (is_allowed, allowed) in _ALLOWED.items():
            if (value := getattr(self, name)) is not None and not is_allowed(value):
                raise SettingsError(f"--{name.replace('_', '-')} must be {allowed}, not {value}.")

    def generation_settings(self) -> dict[str, Any]:
        """What to override in the generation config."""
        kinds = {"temperature": float, "top_k": int, "top_p": float, "min_p": float}
        given = {name: getattr(self, name) for name in kinds}
        settings = {name: kinds[name](value) for name, value in given.items() if value is not None}
        if settings.get("temperature", 1) < _LOWEST_TEMPERATURE:
            settings = {"do_sample": False}
        elif settings:
            settings["do_sample"] = True
        if self.repetition_penalty is not None:
            settings["repetition_penalty"] = float(self.repetition_penalty)
        return settings


@dataclass(frozen=True)
class Filters:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def split_filters(processors: Sequence[Any]) -> tuple[list[Any], Filters]:
    """The usual filters come last. Taken out, they can be applied to many rows at once."""
    others, filters = list(processors), Filters()
    for kind, name in reversed(_FILTER_SETTINGS.items()):
        last = others[-1] if others else None
        keeps = getattr(last, "min_tokens_to_keep", 1), getattr(last, "filter_value", -math.inf)
        if type(last) is kind and keeps == (1, -math.inf):
            filters = replace(filters, **{name: getattr(others.pop(), name)})
    return others, filters


@dataclass(frozen=True)
class Logprobs:
    """The model's own opinion, before penalties, temperature and filters."""

    chosen: float
    likeliest: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class PromptLogprobs(Logprobs):
    """`rank` is 1 if the prompt has the likeliest token."""

    rank: int


def prompt_logprobs(logits: Tensor, tokens: Tensor, alternatives: int) -> list[PromptLogprobs]:
    """For `tokens` `[positions]`, from the `logits` `[positions, vocabulary]` before each."""
    logprobs = logits.float().log_softmax(-1).clamp(min=_LOWEST_LOGPROB)
    if logprobs.isnan().any():
        raise ModelError(NOT_FINITE)
    chosen = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > chosen).sum(-1) + 1
    values, likeliest = logprobs.topk(min(alternatives, logprobs.shape[1]))
    columns = (one.tolist() for one in (chosen[:, 0], likeliest, values, ranks))
    return [
        PromptLogprobs(own, tuple(zip(others, theirs, strict=True)), rank)
        for own, others, theirs, rank in zip(*columns, strict=True)
    ]


class Constraint(Protocol):
    """Decides which tokens one reply may go on with."""

    def forbidden(self, vocabulary: int) -> Tensor:
        """Booleans `[vocabulary]`, on the CPU."""

    def advance(self, token: int) -> None:
        """Raises a `SaliqError` if the reply cannot go on."""


class RuleBook:
    """Resolves settings as `generate` does, and only once if they come to nothing but filters."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._known: dict[str, Rules] = {}

    def __call__(self, prompt: list[int], media: Media, settings: Mapping[str, Any]) -> Rules:
        key = repr(({**settings} | {"max_new_tokens": None}, vars(self._model.generation_config)))
        if (known := self._known.get(key)) is not None:
            return known._replace(prompt=to_device([prompt], torch.long, known.prompt.device))
        *_, rules = prepare(self._model, prompt, without_pixels(media), settings)
        if all(type(one) in _FILTER_SETTINGS for one in rules.processors):
            if len(self._known) == _MOST_KNOWN_RULES:
                self._known.clear()
            self._known[key] = rules
        return rules


class Sampler:
    """One reply's part in the choice. It has its own random numbers, so a seed holds in a batch.

    `ends` are the tokens that `min_tokens` holds off. A `batch_row` leaves the choice to its batch.
    """

    def __init__(
        self,
        sampling: SamplingParams,
        rules: Rules,
        ends: Sequence[int] = (),
        constraint: Constraint | None = None,
        batch_row: BatchRow | None = None,
    ) -> None:
        self.random = random.Random(sampling.seed)
        self.batch_row = batch_row
        self._constraint = constraint
        self._sampling = sampling
        self._history = rules.prompt
        self._prompt_length = rules.prompt.shape[1]
        self._unrecorded: list[int] = []
        self._processors, filters = split_filters(rules.processors)
        self.filters = filters if rules.do_sample else None
        penalties = sampling.presence_penalty or sampling.frequency_penalty
        forbids = sampling.min_tokens or constraint
        self.adjusts = bool(sampling.logit_bias or penalties or self._processors or forbids)
        if sampling.min_tokens:
            self._ends = to_device(ends, torch.long, rules.prompt.device)
        if sampling.logit_bias:
            device = rules.prompt.device
            self._biased = to_device(list(sampling.logit_bias), torch.long, device)
            self._biases = to_device(list(sampling.logit_bias.values()), torch.float32, device)

    def adjusted(self, logits: Tensor) -> Tensor:
        sampling = self._sampling
        if self._constraint is not None:
            forbidden = self._constraint.forbidden(len(logits))
            logits = logits.masked_fill(forbidden.to(logits.device), -math.inf)
        if sampling.min_tokens and self._written() < sampling.min_tokens:
            logits = logits.index_fill(0, self._ends, -math.inf)
        if sampling.logit_bias:
            logits = logits.index_add(0, self._biased, self._biases)
        if sampling.presence_penalty or sampling.frequency_penalty:
            written = self._tokens()[0, self._prompt_length :]
            counts = torch.zeros_like(logits).index_add_(0, written, logits.new_ones(len(written)))
            logits = logits - sampling.frequency_penalty * counts
            logits = logits - sampling.presence_penalty * (counts > 0)
        for processor in self._processors:
            logits = processor(self._tokens(), logits[None].clone())[0]
        return logits

    def record(self, token: int, logits: Tensor) -> Logprobs | None:
        self._unrecorded.append(token)
        if self._sampling.logprobs is None:
            return None
        logprobs = logits.log_softmax(-1).clamp(min=_LOWEST_LOGPROB)
        values, tokens = logprobs.topk(min(self._sampling.logprobs, len(logprobs)))
        likeliest = tuple(zip(tokens.tolist(), values.tolist(), strict=True))
        return Logprobs(logprobs[token].item(), likeliest)

    def _written(self) -> int:
        return self._history.shape[1] - self._prompt_length + len(self._unrecorded)

    def _tokens(self) -> Tensor:
        if self._unrecorded:
            recent = to_device([self._unrecorded], torch.long, self._history.device)
            self._history, self._unrecorded = torch.cat([self._history, recent], dim=1), []
        return self._history


class Choice:
    """A token for each row of `logits`, begun now and waited for in `tokens`.

    Until then, `on_device` has them for the rows in `order`.
    """

    def __init__(self, samplers: Sequence[Sampler], logits: Tensor) -> None:
        self.order, self._draws = _begun(samplers, logits)
        first, *others = (one.tokens for one in self._draws)
        # Kept, since another stream reads it.
        self._drawn = torch.cat([first, *others]) if others else first
        self._on_host, self._arrival = _fetched(self._drawn)
        self.on_device = self._drawn.clamp(min=0)

    def tokens(self) -> list[tuple[int | None, bool]]:
        """`None` where the logits are not numbers; and whether `on_device` had another."""
        if self._arrival is not None:
            self._arrival.synchronize()
        drawn = self._on_host.tolist()
        unsettled, found = iter(drawn), []
        for one in self._draws:
            found += one.settle(list(islice(unsettled, len(one.tokens))))
        return [
            (None if token == NO_TOKEN else token, token != first)
            for _, token, first in sorted(zip(self.order, found, drawn, strict=True))
        ]


@functools.cache
def _fetching_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _fetched(tokens: Tensor) -> tuple[Tensor, torch.cuda.Event | None]:
    """Beside the next pass, which need not wait for it. `tokens` must live until the event."""
    if not tokens.is_cuda:
        return tokens.cpu(), None
    stream = _fetching_stream(tokens.device)
    stream.wait_stream(torch.cuda.current_stream(tokens.device))
    with torch.cuda.stream(stream):
        return tokens.to("cpu", non_blocking=True), stream.record_event()


def _begun(samplers: Sequence[Sampler], logits: Tensor) -> tuple[list[int], list["Draw"]]:
    """Rows with the same filters are drawn together, in the order that is returned."""
    if places := [one.batch_row for one in samplers if one.batch_row is not None]:
        return list(range(len(places))), [Draw(places[0][0]([row for _, row in places], logits))]
    alike: dict[Filters | None, list[int]] = defaultdict(list)
    for row, sampler in enumerate(samplers):
        alike[sampler.filters].append(row)
    draws = []
    for filters, rows in alike.items():
        scores = logits
        if len(rows) < len(logits) or any(samplers[row].adjusts for row in rows):
            scores = torch.stack([samplers[row].adjusted(logits[row]) for row in rows])
        draws.append(draw(scores, filters, [samplers[row].random for row in rows]))
    return [row for rows in alike.values() for row in rows], draws


@dataclass(frozen=True)
class Draw:
    """A GPU may still be at the `tokens`. Once they are read, `settle` replaces any rejected.

    `NO_TOKEN` stands for a row whose scores are not numbers.
    """

    tokens: Tensor
    settle: Callable[[list[int]], list[int]] = list


def draw(scores: Tensor, filters: Filters | None, randoms: Sequence[Random]) -> Draw:
    """With no filters, the likeliest."""
    if filters is None:
        highest, tokens = _highest(scores)
        # This is `~isfinite`, in fewer kernels.
        return Draw(tokens.masked_fill_((highest - highest).isnan(), NO_TOKEN))
    if filters.top_k:
        scores, tokens = scores.topk(min(filters.top_k, scores.shape[1]))
        weights = weights_of(scores, filters)
        if filters.top_p < 1:
            weights = weights * (weights.cumsum(-1) - weights < filters.top_p)
        places = _places(weights, _uniforms(randoms, 1, scores.device))
        return Draw(tokens.gather(-1, places)[:, 0].where(weights[:, 0] > 0, NO_TOKEN))
    weights = weights_of(scores, filters)
    spare = -weights.shape[1] % _BLOCK
    return _within(pad(weights, (0, spare)) if spare else weights, filters.top_p, randoms)


def _highest(scores: Tensor) -> tuple[Tensor, Tensor]:
    """`scores.max(-1)`, in which a GPU would leave each row to one multiprocessor."""
    width = math.gcd(scores.shape[1], _BLOCK)
    if scores.is_cpu or width < _NARROWEST_BLOCK:
        return scores.max(-1)
    peaks, places = scores.unflatten(1, (-1, width)).max(-1)
    highest, blocks = peaks.max(-1)
    return highest, places.gather(1, blocks[:, None])[:, 0].add_(blocks, alpha=width)


def weights_of(scores: Tensor, filters: Filters) -> Tensor:
    weights = (scores / filters.temperature).softmax(-1)
    if filters.min_p:
        return weights * (weights >= filters.min_p * weights.amax(-1, keepdim=True))
    return weights


def _within(weights: Tensor, top_p: float, randoms: Sequence[Random]) -> Draw:
    count = _DRAWS_AT_ONCE[weights.device.type] if top_p < 1 else 1
    outer, inner = _uniforms(randoms, 2 * count, weights.device).chunk(2, -1)
    blocks = weights.unflatten(1, (-1, _BLOCK))
    starts = _places(blocks.sum(-1), outer)
    chosen = blocks.gather(1, starts[..., None].expand(-1, -1, _BLOCK))
    drawn = _places(chosen, inner[..., None])[..., 0].add_(starts, alpha=_BLOCK)
    own = weights.gather(1, drawn)
    if top_p == 1:
        return Draw(drawn.where(own > 0, NO_TOKEN)[:, 0])
    likelier = weights[:, None].where(weights[:, None] > own[..., None], 0)
    is_kept, first = (likelier.sum(-1) < top_p).max(-1, keepdim=True)

    def settle(found: list[int]) -> list[int]:
        rows = [row for row, token in enumerate(found) if token == _REJECTED]
        if not rows:
            return found
        # Whatever is kept is likelier than these were, so each round has fewer to draw from.
        again = _within(likelier[rows, own[rows].argmax(-1)], top_p, [randoms[r] for r in rows])
        better = iter(again.settle(again.tokens.tolist()))
        return [next(better) if token == _REJECTED else token for token in found]

    tokens = drawn.gather(1, first).where(is_kept, _REJECTED)
    return Draw(tokens.where(own[:, :1] > 0, NO_TOKEN)[:, 0], settle)


def _places(weights: Tensor, uniforms: Tensor) -> Tensor:
    totals = weights.cumsum(-1, dtype=torch.float64)
    places = torch.searchsorted(totals, uniforms * totals[..., -1:], right=True)
    return places.clamp_(max=weights.shape[-1] - 1)


def _uniforms(randoms: Sequence[Random], count: int, device: torch.device) -> Tensor:
    return to_device(
        [[one.random() for _ in range(count)] for one in randoms], torch.float64, device
    )


def to_device(numbers: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An ordinary copy would wait for the GPU to finish, and only then could more be launched."""
    source = torch.tensor(numbers, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return source.to(device, non_blocking=True)
