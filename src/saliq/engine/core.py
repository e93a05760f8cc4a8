"""The engine: requests join, tokens come out, and finished replies leave."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from saliq.core.errors import ResourceError, SettingsError
from saliq.engine.cache.manager import CacheSettings
from saliq.engine.drafting import Drafter
from saliq.engine.media import Media
from saliq.engine.model_runner import ModelRunner
from saliq.engine.request import Event, Reply, Request, TokenOutput
from saliq.engine.runners.capabilities import SAMPLE_TOKENS
from saliq.engine.sampling import Choice, SamplingParams
from saliq.engine.scheduler import Scheduler
from saliq.engine.sequence import Sequence, fail, failing
from saliq.hf.config import context_length

DEFAULT_CONTEXT = 8192
DEFAULT_NEW_TOKENS = 256
# Text that is longer than this for each token of context is refused without being tokenized.
CHARACTERS_A_TOKEN = 32

_SAMPLE = (
    "The river rises in the northern hills, passes three old towns and a ruined mill, and then "
    "turns east to reach the sea in early spring, when the snow has gone."
)


class _Row(NamedTuple):
    """The logits for a sequence's next token, and then those after each of its drafts."""

    seq: Sequence
    logits: list[Tensor]
    drafts: tuple[int, ...]


class Engine:
    """Writes up to `max_batch` replies at a time. Others wait their turn. It is not thread-safe.

    If it `runs_ahead`, a GPU is at the next pass while the last one's tokens become text. Without
    a tokenizer they do not. `most_context` is what its cache can hold of one sequence.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase | None,
        max_batch: int = 1,
        cache: CacheSettings | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        words = range(10, 50)
        if tokenizer is not None:
            words = tokenizer.encode(_SAMPLE, add_special_tokens=False, verbose=False)
        sample = list(islice(cycle(words), SAMPLE_TOKENS))
        self.runner = ModelRunner(model, sample, max_batch, cache or CacheSettings())
        self.scheduler = Scheduler(self.runner, drafter)
        path, fused = self.runner.fast_path, self.runner.fused
        self.runs_ahead = path is not None and path.has_graphs
        self.most_context = sys.maxsize if fused is None else fused.kv_cache.most_tokens
        self.num_drafted = self.num_accepted = 0
        self._model, self._tokenizer = model, tokenizer
        self._rows: list[_Row] = []
        self._choice: Choice | None = None

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> Sequence:
        if len(request.prompt) >= self.most_context:
            raise ResourceError(f"The KV cache holds {self.most_context:,} tokens at most.")
        seq = Sequence(request, self._model, self._tokenizer, self.most_context)
        self.scheduler.waiting.append(seq)
        return seq

    def cancel(self, request: Request, is_spoiled: bool = False) -> None:
        """If it `is_spoiled`, a pass was cut short, and nothing of its cache is kept."""
        for seq in (*self.scheduler.running, *self.scheduler.waiting):
            if seq.request is request:
                seq.ending = "failure" if is_spoiled else "cancelled"
        self.scheduler.retire()
        if self.is_idle:
            self._rows, self._choice = [], None

    def step(self) -> list[Event]:
        """Schedule, run and postprocess one pass.

        A failure ends the requests that it touches, and is their last event.
        """
        events: list[Event] = []
        with torch.inference_mode():
            chunks = self.scheduler.schedule(events)
            pending = None if self._choice is None else self._choice.on_device
            logits = self.runner.run(chunks, pending, events)
            self._postprocess(events)  # The last pass's, if this one ran ahead of it.
            rows = [_Row(seq, logits[seq], drafts) for seq, _, drafts in chunks if seq in logits]
            self.num_drafted += sum(len(row.drafts) for row in rows)
            self._sample(rows, events)
            if not self._can_run_ahead():
                self._postprocess(events)
            self.scheduler.retire()
        return events

    def _sample(self, rows: list[_Row], events: list[Event]) -> None:
        """Logits do not count if the pass ran ahead on a token that was then drawn again."""
        rows = [row for row in rows if row.seq.ending is None and not row.seq.num_uncomputed]
        if not rows:
            return
        with failing([row.seq for row in rows], events):
            samplers = [row.seq.sampler for row in rows if row.seq.sampler is not None]
            self._choice = Choice(samplers, torch.stack([row.logits[0] for row in rows]))
            self._rows = rows
            for place, index in enumerate(self._choice.order):
                rows[index].seq.pending = place

    def _can_run_ahead(self) -> bool:
        return (
            self.runs_ahead
            and all(self.runner.can_run_ahead(row.seq) and not row.drafts for row in self._rows)
            and not self.scheduler.expects_drafts()
        )

    def _postprocess(self, events: list[Event]) -> None:
        """Wait for the tokens that are being drawn, and draw on while they are the drafts."""
        while (choice := self._choice) is not None:
            rows, accepted, self._rows, self._choice = self._rows, [], [], None
            drawn: list[tuple[int | None, bool]] = []
            with failing([row.seq for row in rows], events):
                drawn = choice.tokens()
            for (seq, logits, drafts), (token, is_redrawn) in zip(rows, drawn, strict=False):
                seq.pending = None
                if is_redrawn:
                    seq.num_computed = min(seq.num_computed, len(seq.tokens))
                try:
                    if seq.ending is None:
                        events.append((seq.request, seq.append(token, logits[0])))
                except Exception as error:
                    fail([seq], error, events)
                if drafts[:1] == (token,):
                    seq.num_computed += 1
                    accepted.append(_Row(seq, logits[1:], drafts[1:]))
            self.num_accepted += len(accepted)
            self._sample(accepted, events)


def _scaled_context(config: PretrainedConfig) -> int | None:
    """Model cards say to add YaRN to a config, and leave its stated length as it is."""
    stated = context_length(config)
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if stated is None or rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return stated
    original = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(original * rope["factor"]))


def usable_context(config: PretrainedConfig, asked: int | None = None) -> int:
    stated = _scaled_context(config)
    if asked is not None and not 2 <= asked <= (stated or asked):
        allowed = f"from 2 to the model's {stated:,}" if stated else "at least 2"
        raise SettingsError(f"--max-context must be {allowed}, not {asked:,}.")
    return asked or stated or DEFAULT_CONTEXT


def max_reply_tokens(config: PretrainedConfig, prompt: list[int]) -> int | None:
    """How many tokens still fit after `prompt`; `None` if the model states no limit."""
    context = _scaled_context(config)
    if context is not None and len(prompt) >= context:
        raise SettingsError(
            f"The prompt has {len(prompt):,} tokens, and the model's context of {context:,} "
            "must hold the reply too. Shorten the prompt."
        )
    return None if context is None else context - len(prompt)


def run_request(
    engine: Engine, request: Request, is_stopped: Callable[[], bool] = lambda: False
) -> Iterator[TokenOutput]:
    """Run `request` on an idle engine. `is_stopped` is asked between forward passes."""
    engine.add(request)
    is_in_step = False
    try:
        while not (engine.is_idle or is_stopped()):
            is_in_step = True
            events = engine.step()
            is_in_step = False
            for _, outcome in events:
                if isinstance(outcome, Exception):
                    raise outcome
                yield outcome
    finally:
        engine.cancel(request, is_spoiled=is_in_step)


def stream_reply(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[int],
    sampling: SamplingParams,
    on_text: Callable[[str], object],
    media: Media | None = None,
    is_fp8: bool = False,
    drafter: Drafter | None = None,
) -> Reply:
    """Call `on_text` with each part of the text. An exception from it stops the reply."""
    limit = sampling.max_new_tokens or model.generation_config.max_new_tokens or DEFAULT_NEW_TOKENS
    context = len(prompt) + (max_reply_tokens(model.config, prompt) or limit)
    request = Request(prompt, replace(sampling, max_new_tokens=limit), context, media or {})
    engine = Engine(model, tokenizer, 1, CacheSettings(is_fp8=is_fp8, reuses=False), drafter)
    for output in run_request(engine, request):
        if output.text:
            on_text(output.text)
    assert output.reply is not None
    return output.reply
