"""Which tokens go into the engine's next pass.

Replies get a token each, and prompts share what is left of the budget, as in Sarathi-Serve (Agrawal
and others, 2024). Requests are admitted in order, while their prompts fit the cache. When replies
outgrow it, the newest gives way, and is read again later.
"""

from collections import deque

from saliq.core.errors import ResourceError
from saliq.engine.drafting import Drafter
from saliq.engine.model_runner import ModelRunner
from saliq.engine.request import Event
from saliq.engine.sequence import Chunk, Sequence, fail, failing

# A prompt waits for another to be read if that spares it this many tokens.
_WORTH_WAITING_FOR = 32
_FULL = "The KV cache cannot hold this conversation. Shorten it, or give the cache more memory."


class Scheduler:
    """`running` is in the order of admission. A pass takes about `max_tokens`."""

    def __init__(self, runner: ModelRunner, drafter: Drafter | None = None) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.max_tokens = runner.max_tokens
        self.num_preemptions = 0
        self._runner, self._drafter = runner, drafter

    def schedule(self, events: list[Event]) -> list[Chunk]:
        chunks: dict[Sequence, Chunk] = {}
        preemptions = self.num_preemptions
        for seq in [one for one in self.running if one.num_uncomputed == 1 and one.room > 0]:
            self._add(Chunk(seq, seq.length), chunks, events)
        if preemptions == self.num_preemptions:
            self._admit(events)
        self._add_prompts(chunks, events)
        self._add_drafts(chunks, events)
        if self._drafter is not None and self._runner.fused is not None:
            is_asked = len(self.running) <= self._drafter.most_sequences
            self._runner.fused.observer = self._drafter.observer if is_asked else None
        return list(chunks.values())

    def expects_drafts(self) -> bool:
        """Whether the next pass should wait for the last one's tokens, to guess what follows."""
        seqs = self._draftable()
        return self._drafter is not None and any(map(self._drafter.is_promising, seqs))

    def retire(self) -> None:
        """Drop those that have ended."""
        for seq in [one for one in self.running if one.ending is not None]:
            self._close(seq)
        if any(seq.ending is not None for seq in self.waiting):
            self.waiting = deque(seq for seq in self.waiting if seq.ending is None)

    def _add(self, chunk: Chunk, chunks: dict[Sequence, Chunk], events: list[Event]) -> None:
        seq = chunk.seq
        if seq.table is None and seq.eager is None:  # It has just given way.
            return
        if self._runner.must_start_over(seq):
            self._preempt(seq)
            return
        while not self._runner.reserve(seq, chunk.stop):
            if len(self.running) == 1:
                fail([seq], ResourceError(_FULL), events)
                return
            newest = self.running[-1]
            self._preempt(newest)
            chunks.pop(newest, None)
            if newest is seq:
                return
        chunks[seq] = chunk

    def _preempt(self, seq: Sequence) -> None:
        self._close(seq)
        self.waiting.appendleft(seq)
        self.num_preemptions += 1

    def _close(self, seq: Sequence) -> None:
        self.running.remove(seq)
        self._runner.close(seq)
        if self._drafter is not None:
            self._drafter.close(seq)

    def _admit(self, events: list[Event]) -> None:
        if not self.waiting or len(self.running) >= self._runner.max_batch:
            return
        reading = [seq for seq in self.running if seq.num_uncomputed > 1]
        spare = sum(map(self._runner.pages_to_spare, self.running))
        deferred = []
        while self.waiting and len(self.running) < self._runner.max_batch:
            seq = self.waiting.popleft()
            if self._is_better_later(seq, reading):
                deferred.append(seq)
                continue
            with failing([seq], events):
                if not self._runner.open(seq, spare):
                    if not self.running:
                        raise ResourceError(_FULL)
                    deferred.append(seq)
                    break
                reading.append(seq)
            self.running.append(seq)  # If it has failed, `retire` closes it.
            spare += self._runner.pages_to_spare(seq)
        self.waiting.extendleft(reversed(deferred))

    def _is_better_later(self, seq: Sequence, reading: list[Sequence]) -> bool:
        """Pictures are read for one request at a time, and a shared prefix only once."""
        if seq.end_of_pictures and any(other.end_of_pictures for other in reading):
            return True
        if not self._runner.reuses:
            return False
        for other in reading:
            stop = other.num_computed + _WORTH_WAITING_FOR
            if (
                stop < min(len(seq.tokens), len(other.tokens))
                and (seq.key, seq.tokens[stop]) == (other.key, other.tokens[stop])
                and seq.tokens[:stop] == other.tokens[:stop]
            ):
                return True
        return False

    def _add_prompts(self, chunks: dict[Sequence, Chunk], events: list[Event]) -> None:
        """Half of the budget is first offered to short prompts, so none waits for a long one."""
        reading = [
            seq
            for seq in self.running
            if seq not in chunks and seq.ending is None and seq.num_uncomputed and seq.room > 0
        ]
        budget = max(self.max_tokens - len(chunks), self.max_tokens // 2)
        short, offered = dict[Sequence, None](), budget // 2
        for seq in sorted(reading, key=lambda one: one.num_uncomputed):
            if (offered := offered - seq.num_uncomputed) >= 0:
                short[seq] = None
        for seq in short | dict.fromkeys(reading):
            if budget <= 0:
                break
            stop = self._runner.chunk_end(seq, budget)
            budget -= stop - seq.num_computed
            self._add(Chunk(seq, stop), chunks, events)

    def _draftable(self) -> list[Sequence]:
        """Drafts pay only while a pass is bound by reading the weights."""
        seqs = self.running
        if self._drafter is None or len(seqs) > self._drafter.most_sequences:
            return []
        if any(seq.num_uncomputed > 1 for seq in seqs):
            return []
        return [seq for seq in seqs if seq.ending is None and self._runner.most_drafts(seq) > 0]

    def _add_drafts(self, chunks: dict[Sequence, Chunk], events: list[Event]) -> None:
        seqs = [seq for seq in self._draftable() if seq in chunks and seq.pending is None]
        if self._drafter is None or not seqs:
            return
        proposals: dict[Sequence, list[int]] = {}
        with failing(seqs, events):
            proposals = self._drafter.propose({seq: self._runner.most_drafts(seq) for seq in seqs})
        for seq, drafts in proposals.items():
            if self._runner.reserve(seq, seq.length + len(drafts)):
                chunks[seq] = Chunk(seq, seq.length, tuple(drafts))
