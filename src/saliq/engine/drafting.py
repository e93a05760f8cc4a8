"""Speculative decoding (Leviathan, Kalman and Matias, 2023): guesses that one pass then checks.

A reply draws each token as it would have anyway, and goes on for as long as the guess was that
token. So drafts change nothing but rounding, whatever the sampling and the seed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from saliq.core.errors import SettingsError
from saliq.engine.cache.manager import CacheSettings, KVCache, PageTable
from saliq.engine.cache.prefix_tree import common_length
from saliq.engine.runners.capabilities import rope_switch_length
from saliq.engine.runners.fused import fast_path, obstacle_to_speed
from saliq.engine.runners.fused.passes import Span
from saliq.engine.sequence import Observer, Sequence
from saliq.hf.config import context_length

_MOST_SEQUENCES = {"cpu": 1, "cuda": 4}
# The longer the match, the more of what followed it is guessed.
_DRAFTS_BY_MATCH = {8: 7, 5: 4, 3: 2}
# A draft model stops once the chance of all its tokens so far, in its own opinion, is less.
_LEAST_CONFIDENCE = 0.4
_DRAFT_CHUNK = 512


class Drafter(Protocol):
    """It is asked only while at most `most_sequences` are running."""

    most_sequences: int
    observer: Observer | None

    def is_promising(self, seq: Sequence) -> bool:
        """Whether it is likely to have a guess after one more token."""

    def propose(self, most: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many tokens for each."""

    def close(self, seq: Sequence) -> None: ...


class PromptLookup:
    """Guesses that the last tokens go on as they did the time before (Saxena, 2023)."""

    observer: Observer | None = None

    def __init__(self, device: torch.device) -> None:
        self.most_sequences = _MOST_SEQUENCES[device.type]
        # A character for each token, since strings are searched fast.
        self._texts: dict[Sequence, str] = {}

    def is_promising(self, seq: Sequence) -> bool:
        return bool(self._guess(seq))

    def propose(self, most: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {seq: self._guess(seq)[:count] for seq, count in most.items()}

    def close(self, seq: Sequence) -> None:
        self._texts.pop(seq, None)

    def _guess(self, seq: Sequence) -> list[int]:
        text = self._texts.get(seq, "")
        text = self._texts[seq] = text + "".join(map(chr, seq.tokens[len(text) :]))
        guess = []
        for length, count in sorted(_DRAFTS_BY_MATCH.items()):
            if (found := text.rfind(text[-length:], 0, -1)) < 0:
                break
            # A match that runs into the end is a loop, which is guessed to go on.
            guess = (seq.tokens[found + length :][:count] * count)[:count]
        return guess


def add_likeliest(
    logits: Tensor,
    drafts: Mapping[Sequence, list[int]],
    confidence: dict[Sequence, float],
    most: Mapping[Sequence, int],
) -> None:
    """`logits` are for the sequences in `confidence`. Those that guess no further leave that."""
    chances, tokens = (one.tolist() for one in logits.softmax(-1).max(-1))
    for seq, chance, token in zip(list(confidence), chances, tokens, strict=True):
        drafts[seq].append(token)
        confidence[seq] *= chance
        if len(drafts[seq]) == most[seq] or not confidence[seq] >= _LEAST_CONFIDENCE:
            del confidence[seq]


@dataclass
class _Shadow:
    """A sequence as the draft model has it. Its cache holds `tokens`, guesses included."""

    table: PageTable
    tokens: list[int] = field(default_factory=list)


class DraftModel:
    """Guesses with a small model that has the same tokens, and a KV cache of its own."""

    observer: Observer | None = None

    def __init__(self, model: Any, vocabulary: int, settings: CacheSettings) -> None:
        path = fast_path(model)
        if path is None or path.layout.has_opaque_states:
            reason = obstacle_to_speed(model) or "its recurrent states cannot be taken back"
            raise SettingsError(f"The --draft model cannot guess quickly: {reason}.")
        config = model.config.get_text_config()
        self.most_sequences = _MOST_SEQUENCES[path.layout.device.type]
        self._path, self._kv_cache = path, KVCache(path.layout, settings, _DRAFT_CHUNK)
        self._vocabulary = min(vocabulary, config.vocab_size)
        self._most_tokens = min(context_length(config) or torch.inf, rope_switch_length(config))
        self._shadows: dict[Sequence, _Shadow] = {}

    def is_promising(self, seq: Sequence) -> bool:
        return not seq.end_of_pictures and seq.length < self._most_tokens

    def propose(self, most: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, list[int]] = {seq: [] for seq in most}
        confidence = {seq: 1.0 for seq, count in most.items() if self._catch_up(seq, count)}
        while confidence:
            spans = [self._span(seq, seq.tokens + drafts[seq]) for seq in confidence]
            logits = self._path.run(self._kv_cache, spans)[:, : self._vocabulary]
            add_likeliest(logits, drafts, confidence, most)
        return drafts

    def close(self, seq: Sequence) -> None:
        if (shadow := self._shadows.pop(seq, None)) is not None:
            if seq.ending == "failure":
                self._kv_cache.release(shadow.table, is_spoiled=True)
            else:
                known = common_length(shadow.tokens, seq.tokens)
                self._kv_cache.close(shadow.table, seq.tokens, known)

    def _catch_up(self, seq: Sequence, room: int) -> bool:
        """Drop wrong guesses, and read all but a last chunk. False if it cannot guess for `seq`."""
        if seq.end_of_pictures or seq.length + room >= self._most_tokens:
            return False
        if seq not in self._shadows:
            if (table := self._kv_cache.open(seq.tokens, seq.key)) is None:
                return False
            self._shadows[seq] = _Shadow(table, seq.tokens[: table.num_shared])
        shadow = self._shadows[seq]
        del shadow.tokens[min(common_length(shadow.tokens, seq.tokens), seq.length - 1) :]
        if max(seq.tokens[len(shadow.tokens) :]) >= self._vocabulary:
            return False
        while True:
            self._kv_cache.commit(shadow.table, seq.tokens, len(shadow.tokens), is_end=False)
            stop = len(shadow.tokens) + _DRAFT_CHUNK
            if not self._kv_cache.extend(shadow.table, min(stop, seq.length) + room):
                return False
            if stop >= seq.length:
                return True
            self._path.run(self._kv_cache, [self._span(seq, seq.tokens[:stop])])

    def _span(self, seq: Sequence, tokens: list[int]) -> Span:
        shadow = self._shadows[seq]
        column, shadow.tokens = len(shadow.tokens), tokens
        unsettled = max(0, len(tokens) - seq.length + 1)  # The last known token may be read again.
        return Span(shadow.table, column, tokens[column:], unsettled=unsettled)
