"""Handing calls of a model's `generate` to the engine, through its `custom_generate`.

transformers prepares the call as always. What the engine does not do, such as beam search, it then
does itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
import transformers
from torch import Tensor

from saliq.core import torch_compat
from saliq.engine.batch_sampling import BatchSampler
from saliq.engine.cache.manager import CacheSettings
from saliq.engine.cache.transfer import Prefilled, copy_out
from saliq.engine.core import Engine
from saliq.engine.request import Request
from saliq.engine.runners.capabilities import rope_switch_length
from saliq.engine.runners.fused import FastPath, fast_path
from saliq.engine.runners.fused.building import forget
from saliq.engine.runners.fused.path import cache_in, last_positions
from saliq.engine.sampling import SamplingParams
from saliq.hf import generation
from saliq.hf.caches import is_plain

_USUAL: Any = transformers.GenerationMixin.generate
_ATTRIBUTE = "_saliq_engine"
_USUAL_INPUTS = ("attention_mask", "position_ids", "use_cache", "logits_to_keep")
_OTHER_LOOPS = ("custom_generate", "assistant_model", "synced_gpus")
_UNUSUAL_SETTINGS = (
    "disable_compile",
    "compile_config",
    "cache_implementation",
    "output_attentions",
    "output_hidden_states",
    "prefill_chunk_size",
    "is_assistant",
    "token_healing",
)
# Nobody waits for a token while its prompts are read.
_PASS_TOKENS = 2048


class _UnsuitedCallError(Exception):
    """Raised before anything of the caller's has been changed."""


class _Mark:
    """On a model whose calls go to the engine. It prepares the class, in a new process too.

    `generate` is replaced in the class, since a function kept on the model would either keep that
    from being freed, or lose it in `load(...).generate(...)`.
    """

    def __init__(self, kind: Any) -> None:
        self._kind, kind.generate = kind, _generate

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mark, (self._kind,)


def speed_up(model: Any) -> None:
    """Affects this object alone. The fast path is built when `generate` first needs it."""
    if model.can_generate() and getattr(type(model), "generate", None) in (_USUAL, _generate):
        vars(model)[_ATTRIBUTE] = _Mark(type(model))
    name = torch_compat.MOVE_METHOD
    vars(model)[name] = generation.Override(model, name, _move)


def _move(model: Any, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Behind `to` and the like. A fused model would keep the weights on the old device."""
    before = model.device, model.dtype
    result = usual(*args, **kwargs)
    if (model.device, model.dtype) != before:
        forget(model)
    return result


@wraps(_USUAL)
def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    usual = partial(transformers.GenerationMixin.generate, model)
    is_unusual = len(args) > 2 or any(map(kwargs.get, (*_OTHER_LOOPS, *_UNUSUAL_SETTINGS)))
    if is_unusual or _ATTRIBUTE not in vars(model):
        return usual(*args, **kwargs)
    if (path := fast_path(model)) is None:
        return usual(*args, **kwargs)

    def decode(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        prepared = input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs
        call = _Call(model, path, *prepared, has_positions=kwargs.get("position_ids") is not None)
        return call.run(kwargs.get("streamer"), bool(kwargs.get("logits_processor")))

    own = {"streamer": None, "custom_generate": decode} | _stops_as_criteria(model, args, kwargs)
    try:
        return usual(*args, **kwargs | own)
    except _UnsuitedCallError:
        pass
    return usual(*args, **kwargs)


def _stops_as_criteria(model: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Beside `custom_generate`, transformers forgets the tokenizer that stop strings need."""
    given = args[1] if len(args) > 1 else kwargs.get("generation_config")
    usual = getattr(given, "stop_strings", None) or model.generation_config.stop_strings
    strings, tokenizer = kwargs.get("stop_strings", usual), kwargs.get("tokenizer")
    if strings is None or tokenizer is None:
        return {}
    criteria = transformers.StoppingCriteriaList(kwargs.get("stopping_criteria") or ())
    criteria.append(transformers.StopStringCriteria(tokenizer, strings))
    return {"stop_strings": None, "stopping_criteria": criteria}


@dataclass
class _Call:
    """Each row is a request. If the caller will see the cache, all rows go on to the end."""

    model: Any
    path: FastPath
    ids: Tensor
    processors: Any
    criteria: Any
    settings: Any
    inputs: dict[str, Any]
    has_positions: bool

    def __post_init__(self) -> None:
        self.cache_name, self.cache = cache_in(self.inputs)
        given = frozenset(name for name, one in self.inputs.items() if one is not None)
        self.media = given - {self.cache_name, *_USUAL_INPUTS}
        self.is_own_cache = generation.is_callers_cache(self.cache)
        self.shows_cache = self.is_own_cache or bool(self.settings.return_dict_in_generate)
        known = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)
        self.has_own_criteria = any(type(one) not in known for one in self.criteria)
        ends = (one.eos_token_id for one in self.criteria if hasattr(one, "eos_token_id"))
        self.ends = [token for some in ends for token in torch.as_tensor(some).flatten().tolist()]
        self.limit = max((self.criteria.max_length or 0) - self.ids.shape[1], 1)

    def run(self, streamer: Any, has_own_processors: bool) -> Any:
        lengths, sampler = self._lengths(), self._sampler()
        requests = self._requests(lengths, sampler)
        engine = Engine(self.model, None, len(requests), CacheSettings(reuses=False))
        # A batch is read in one pass, so that its rows draw their tokens in step.
        engine.scheduler.max_tokens = sum(lengths) if len(lengths) > 1 else _PASS_TOKENS
        # If only this call knows when to stop, an engine that runs ahead draws once too often.
        is_noticed = has_own_processors or self.settings.do_sample
        engine.runs_ahead &= not (is_noticed and (self.shows_cache or self.has_own_criteria))
        # States that a pass ahead has left unsettled could not be handed back.
        engine.runs_ahead &= not (self.shows_cache and self.path.layout.recurrent)
        seqs = [engine.add(request) for request in requests]
        columns = self._decode(engine, requests, sampler, streamer)
        sequences = torch.cat([self.ids, self.ids.new_tensor(columns).T], dim=1)
        if self.shows_cache and engine.runner.fused is not None:
            added = len(columns) - 1
            rows = [(seq.table, len(seq.request.prompt) + added) for seq in seqs if seq.table]
            copy_out(engine.runner.fused.kv_cache, rows, self.cache, added)
        if not self.settings.return_dict_in_generate:
            return sequences
        outputs = {"sequences": sequences, self.cache_name: self.cache}
        for name, steps in ("scores", sampler.scores), ("logits", sampler.logits):
            if steps is not None:  # The copies can be changed outside inference mode.
                outputs[name] = tuple(step.clone() for step in steps[: len(columns)])
        return generation.GenerateDecoderOnlyOutput(**outputs)

    def _sampler(self) -> BatchSampler:
        settings, padding = self.settings, self.settings.pad_token_id
        return BatchSampler(
            self.ids.to(self.model.device),
            list(self.processors),
            bool(settings.do_sample),
            self.ends,
            next(iter(self.ends), 0) if padding is None else padding,
            [] if settings.return_dict_in_generate and settings.output_logits else None,
            [] if settings.return_dict_in_generate and settings.output_scores else None,
        )

    def _lengths(self) -> list[int]:
        """Of the prompts, without their padding."""
        settings, inputs = self.settings, self.inputs
        text_config = self.model.config.get_text_config()
        embeddings, positions = inputs.get("inputs_embeds"), inputs.get("position_ids")
        width = (self.ids if embeddings is None else embeddings).shape[1]
        mask = inputs.get("attention_mask")
        mask = torch.ones(len(self.ids), width, device="cpu") if mask is None else mask.cpu()
        lengths = (mask != 0).sum(1)
        left_padded = torch.arange(width, 0, -1, device="cpu") <= lengths[:, None]
        is_suited = (
            settings.get_generation_mode() in generation.ONE_TOKEN_AT_A_TIME
            and not any(getattr(settings, name, None) for name in _UNUSUAL_SETTINGS)
            and settings.use_cache
            and is_plain(self.cache)
            and positions is not None
            and positions.shape[-1] == width
            and torch.equal(mask != 0, left_padded)
            and lengths.min() > 0
            and self.criteria.max_length is not None
            and width + self.limit < rope_switch_length(text_config)
            and (text_config is not self.model.config or self.media <= {"inputs_embeds"})
            and not self.path.distrusts(self.media)
            and not (self.is_own_cache and (self.media or self.cache.get_seq_length() >= width))
        )
        if not is_suited:
            raise _UnsuitedCallError
        return lengths.tolist()

    def _requests(self, lengths: list[int], sampler: BatchSampler) -> list[Request]:
        prefilled: list[Any] = [None] * len(lengths)
        is_opaque = self.path.layout.has_opaque_states
        if self.media or self.shows_cache or self.has_positions or is_opaque:
            prefilled, prompts = self._prefill(lengths), [[0] * length for length in lengths]
        else:
            rows = zip(self.ids.tolist(), lengths, strict=True)
            prompts = [tokens[-length:] for tokens, length in rows]
            # An unknown token must fail as it usually does, and not in a graph.
            vocabulary = self.model.get_input_embeddings().weight.shape[0]
            if not 0 <= min(map(min, prompts)) <= max(map(max, prompts)) < vocabulary:
                raise _UnsuitedCallError
        limit, ends = (self.limit + 1, []) if self.shows_cache else (self.limit, self.ends)
        sampling = SamplingParams(limit, stop_token_ids=ends, ignore_eos=True)
        return [
            Request(
                one, sampling, len(one) + limit, batch_row=(sampler, row), prefilled=prefilled[row]
            )
            for row, one in enumerate(prompts)
        ]

    def _prefill(self, lengths: list[int]) -> list[tuple[Prefilled, Tensor]]:
        """By the model's own pass, for the whole batch."""
        model, cached = self.model, self.cache.get_seq_length() if self.is_own_cache else 0
        new = self.ids.shape[1] - cached if cached else None
        given = model.prepare_inputs_for_generation(
            self.ids, next_sequence_length=new, is_first_iteration=True, **self.inputs
        )
        outputs = model(**given, return_dict=True)
        logits = outputs.logits[:, -1].to(torch.float32, copy=True)
        ids = torch.cat([self.ids, logits.argmax(-1, keepdim=True).to(self.ids.device)], dim=1)
        after = generation.inputs_after(model, outputs, dict(self.inputs))
        following = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **after)
        if not self.path.goes_on_from(self.media, model, following, lengths[0]):
            if self.is_own_cache:
                raise ValueError("The cache that `generate` was given does not fit this model.")
            raise _UnsuitedCallError
        self.cache = cache_in(following)[1]
        return [
            (Prefilled(self.cache, row, position), logits[row])
            for row, position in enumerate(last_positions(following))
        ]

    def _decode(
        self, engine: Engine, requests: list[Request], sampler: BatchSampler, streamer: Any
    ) -> list[list[int]]:
        """The new tokens of each step."""
        ids, columns, done = self.ids, list[list[int]](), set[Request]()
        if streamer is not None:
            streamer.put(ids.cpu())
        while len(done) < len(requests) and len(columns) < self.limit:
            drawn = _next_tokens(engine)
            # Without an end token, transformers has rows that are done go on.
            column = [
                sampler.padding if self.ends and one in done else drawn[one] for one in requests
            ]
            columns.append(column)
            are_done = [token in self.ends for token in column]
            if self.has_own_criteria:
                ids = torch.cat([ids, ids.new_tensor(column)[:, None]], dim=1)
                scores = None if sampler.scores is None else tuple(sampler.scores[: len(columns)])
                are_done = self.criteria(ids, scores).tolist()
            done.update(one for one, is_done in zip(requests, are_done, strict=True) if is_done)
            if streamer is not None:
                streamer.put(torch.tensor(column, device="cpu"))
        if streamer is not None:
            streamer.end()
        return columns


def _next_tokens(engine: Engine) -> dict[Request, int]:
    drawn: dict[Request, int] = {}
    while not (drawn or engine.is_idle):
        for request, outcome in engine.step():
            if isinstance(outcome, Exception):
                raise outcome
            drawn[request] = outcome.token
    return drawn
