"""The model's part in decoding: chunks in, logits out. Nothing above this runs the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from saliq.core.errors import SettingsError
from saliq.engine.cache.manager import CacheSettings
from saliq.engine.cache.transfer import copy_out
from saliq.engine.request import Event
from saliq.engine.runners.capabilities import rope_switch_length
from saliq.engine.runners.eager import EagerRunner
from saliq.engine.runners.fused import fast_path, obstacle_to_speed
from saliq.engine.runners.fused.path import FULL_PASS_ROWS
from saliq.engine.runners.fused.runner import FusedRunner
from saliq.engine.sampling import PromptLogprobs, RuleBook, prompt_logprobs
from saliq.engine.sequence import Chunk, Sequence, failing
from saliq.hf.generation import Rules
from saliq.hf.logits import logits_in_parts, positions_at_once

# Running replies get a token for each pass, so a pass must stay short.
PASS_TOKENS = {"cpu": 256, "cuda": FULL_PASS_ROWS}
_MOST_DRAFTS = 7
# cuDNN's attention plans anew for every length, and decoding never has the same length twice.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class ModelRunner:
    """A sequence is `open`ed, has its chunks `reserve`d and `run`, and is `close`d.

    The `fused` runner takes all that it can. The `eager` one has the rest: other models, sequences
    past a switch of RoPE, and prompts with opaque states or pictures, which it then hands over.
    """

    def __init__(
        self, model: Any, sample: list[int], max_batch: int, settings: CacheSettings
    ) -> None:
        self.model, self.max_tokens = model, PASS_TOKENS[model.device.type]
        self._rope_switch = rope_switch_length(model.config.get_text_config())
        self._rules = RuleBook(model)
        self.fast_path = path = fast_path(model)
        if path is None and settings.is_fp8:
            reason = obstacle_to_speed(model)
            raise SettingsError(
                f"An FP8 cache needs the fast path, which this model lacks: {reason}."
            )
        self.fused = FusedRunner(path, settings, self.max_tokens) if path else None
        with _running():
            self.eager = EagerRunner(model, sample, max_batch, settings, path)
            self.reuses = settings.reuses and (self._shares_pages or self.eager.resumes)
        self.max_batch = max_batch if path else self.eager.max_batch
        self.is_batching = max_batch > 1 and (path is not None or self.eager.is_batching)
        # A cache with opaque states, which is brought up to date at the end, for the next turn.
        self._kept: dict[Sequence, tuple[Any, int]] = {}

    @property
    def _shares_pages(self) -> bool:
        return self.fast_path is not None and not self.fast_path.layout.has_opaque_states

    def open(self, seq: Sequence, spare_pages: int) -> bool:
        """Find what is cached of it, and room for the rest. False if there is none now."""
        request = seq.request
        if self._is_fused(seq):
            assert self.fused is not None
            if not self.fused.open(seq, spare_pages):
                return False
        with _running():
            if seq.table is None or (self.fused and self.fused.needs_own_pass(seq)):
                self.eager.open(seq)
            if seq.sampler is None:
                seq.begin(self._rules_for(seq))
                if request.sampling.prompt_logprobs is not None:
                    request.prompt_logprobs = self._score(seq, request.sampling.prompt_logprobs)
        return True

    def pages_to_spare(self, seq: Sequence) -> int:
        """What others must leave to it."""
        return 0 if self.fused is None else self.fused.pages_to_spare(seq)

    def must_start_over(self, seq: Sequence) -> bool:
        """Its keys were turned by angles that the model now changes."""
        return seq.eager is None and seq.length >= self._rope_switch

    def chunk_end(self, seq: Sequence, most: int) -> int:
        """Where a chunk of about `most` more tokens should end."""
        if seq.eager is not None:
            with _running():
                if self._hands_over_early(seq):
                    return seq.end_of_pictures
                return self.eager.chunk_end(seq, most)
        parting = seq.table.parting if seq.table else 0
        return min(parting if seq.num_computed < parting else seq.length, seq.num_computed + most)

    def most_drafts(self, seq: Sequence) -> int:
        if seq.eager is not None or not self._shares_pages:
            return 0
        return int(min(_MOST_DRAFTS, seq.room - 1, self._rope_switch - 1 - seq.length))

    def can_run_ahead(self, seq: Sequence) -> bool:
        """Whether a pass on a token that is still on the device could be taken back."""
        return seq.eager is None and self._shares_pages

    def reserve(self, seq: Sequence, stop: int) -> bool:
        return (
            self.fused is None or seq.table is None or self.fused.kv_cache.extend(seq.table, stop)
        )

    def run(
        self, chunks: list[Chunk], pending: Tensor | None, events: list[Event]
    ) -> dict[Sequence, list[Tensor]]:
        """Logits after the last token and after each draft, for the chunks that reach that far.

        `pending` has the tokens that are still on the device. So may the logits be.
        """
        logits: dict[Sequence, list[Tensor]] = {}
        chunks = [chunk for chunk in chunks if chunk.seq.ending is None]
        own = [chunk for chunk in chunks if chunk.seq.eager is not None]
        if self.fused is not None:
            logits |= self.fused.run(
                [one for one in chunks if one.seq.eager is None], pending, events
            )
        if own:
            with _running():
                early = [chunk.seq for chunk in own if self._hands_over_early(chunk.seq)]
                for seq, row in self.eager.run(own, events).items():
                    logits[seq] = [row]
                    if seq.table is not None and seq.eager is not None:
                        with failing([seq], events):
                            self._hand_over(seq, seq.eager.inputs_after(int(row.argmax())))
                for seq in early:
                    if seq.ending is None and seq.eager is not None:
                        with failing([seq], events):
                            self._hand_over(seq, seq.eager.next_inputs(seq.num_computed + 1))
        return logits

    def close(self, seq: Sequence) -> None:
        kept, has_failed = self._kept.pop(seq, None), seq.ending == "failure"
        if self.fused is not None and seq.table is not None:
            if kept is not None and not has_failed:
                cache, length = kept
                rows = [(seq.table, seq.num_computed)]
                with _running():
                    copy_out(self.fused.kv_cache, rows, cache, seq.num_computed - length)
                self.eager.remember(seq, cache)
            self.fused.close(seq)
        if seq.eager is not None:
            self.eager.close(seq)
        seq.num_computed = 0

    def _rules_for(self, seq: Sequence) -> Rules:
        if seq.request.batch_row is not None:
            return Rules(torch.empty(1, 0), [], False)
        if seq.eager is not None:
            return seq.eager.rules
        return self._rules(seq.tokens, seq.request.media, seq.generation_settings)

    def _is_fused(self, seq: Sequence) -> bool:
        """A sequence can only start over at the switch of RoPE if it is text."""
        if self.fast_path is None or self.fast_path.distrusts(frozenset(seq.request.media)):
            return False
        return (
            self._rope_switch == torch.inf
            if seq.end_of_pictures
            else seq.length < self._rope_switch
        )

    def _hands_over_early(self, seq: Sequence) -> bool:
        """Right after its pictures, so that there are recurrent states for any text after them."""
        has_pages = seq.table is not None and bool(seq.table.state_pages)
        is_before = seq.num_computed < seq.end_of_pictures < len(seq.tokens)
        return has_pages and is_before and self.eager.resumes

    def _hand_over(self, seq: Sequence, following: dict[str, Any]) -> None:
        assert self.fused is not None and seq.eager is not None
        cache = seq.eager.cache
        if not self.fused.take_over(seq, following):
            return
        if self.eager.follows_one_conversation and not self._shares_pages:
            self._kept[seq] = cache, seq.num_computed
        self.eager.forget(seq)

    def _score(self, seq: Sequence, alternatives: int) -> list[PromptLogprobs]:
        """For a prompt of text, from its second token on. This takes a pass of its own."""
        model = getattr(self.model, "llm", self.model)  # VILA's tower has no part in it.
        ids = torch.tensor(seq.tokens, device=model.device)
        positions = positions_at_once(self.model.config.get_text_config().vocab_size)
        found: list[PromptLogprobs] = []
        for logits in logits_in_parts(model, ids, positions):
            following = ids[len(found) + 1 :][: len(logits)]
            found += prompt_logprobs(logits[: len(following)], following, alternatives)
        return found


@contextmanager
def _running() -> Iterator[None]:
    with torch.inference_mode(), sdpa_kernel(_ATTENTION):
        yield
