"""The engine's sequences in the model's own forward pass, with transformers' caches."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from saliq.core.errors import SaliqError
from saliq.engine.cache.manager import MODEST_BYTES, CacheSettings
from saliq.engine.cache.snapshots import Snapshots
from saliq.engine.media import has_pictures, lengthened
from saliq.engine.request import Event, Request
from saliq.engine.runners.capabilities import Capabilities, rope_switch_length
from saliq.engine.runners.eager_batch import EagerBatch
from saliq.engine.runners.eager_sequence import EagerSequence
from saliq.engine.runners.fused import FastPath
from saliq.engine.sequence import Chunk, Sequence, failing
from saliq.hf.caches import keeps_every_token

# Every row is padded to the longest, so one long prompt must not join many short ones.
_FREE_PADDING = 1024
# Templates may write the start of a reply differently once it is history.
_UNSETTLED_TOKENS = 16


class EagerRunner:
    """With a `max_batch` above 1, sequences share passes where the model allows it.

    Beside a fast path, whose trial has shown that sequences can take turns, they never do.
    """

    def __init__(
        self,
        model: Any,
        sample: list[int],
        max_batch: int,
        settings: CacheSettings,
        path: FastPath | None,
    ) -> None:
        self._model, self._path = model, path
        self._capabilities = Capabilities(model, sample)
        self._rope_switch = rope_switch_length(model.config.get_text_config())
        is_shared = max_batch > 1 and (path is not None or self._capabilities.interleaves)
        self.max_batch = max_batch if is_shared else 1
        self.is_batching = is_shared and path is None and self._capabilities.batches
        self.follows_one_conversation = settings.reuses and not is_shared
        kept_bytes = min(MODEST_BYTES, (settings.most_bytes or MODEST_BYTES) // 8)
        self._snapshots = Snapshots(kept_bytes if is_shared else None) if settings.reuses else None
        self._snapshot_lengths: dict[Sequence, list[int]] = {}
        self._batches: list[EagerBatch] = []
        self._unbatched: set[EagerSequence] = set()
        self._open: set[Sequence] = set()

    @property
    def resumes(self) -> bool:
        is_shown = self._path is not None and not self._path.layout.has_states
        return is_shown or self._capabilities.resumes

    def open(self, seq: Sequence) -> None:
        # Pages keep the prompts of those that have any, but not opaque states.
        is_paged = seq.table is not None and seq.table.key is not None
        snapshots = (
            None if is_paged or self._snapshots is None or not self.resumes else self._snapshots
        )
        start, parting = None, 0
        if snapshots is not None:
            key, shortest = self._key(seq, len(seq.tokens)), max(seq.end_of_pictures, 1)
            start, parting = snapshots.find(key, seq.tokens[:-1], shortest)
        media = lengthened(seq.request.media, len(seq.tokens))
        settings = {} if seq.sampler else seq.generation_settings
        with _interruptible(seq):
            seq.eager = EagerSequence(self._model, seq.tokens, media, settings, start)
        seq.num_computed = seq.eager.num_computed
        self._open.add(seq)
        if snapshots is not None:
            self._snapshot_lengths[seq] = self._where_to_snapshot(seq, parting)
            self._take_snapshot(seq)

    def chunk_end(self, seq: Sequence, most: int) -> int:
        stop = len(seq.tokens)
        is_text = seq.num_computed > 0 or not seq.end_of_pictures
        if stop - seq.num_computed > most and is_text and stop < self._rope_switch and self.resumes:
            stop = seq.num_computed + most
        return min([stop, *self._snapshot_lengths.get(seq, ())])

    def run(self, chunks: list[Chunk], events: list[Event]) -> dict[Sequence, Tensor]:
        """Every sequence that is decoding must be among them."""
        logits: dict[Sequence, Tensor] = {}
        decoding = {seq: seq.eager for seq, *_ in chunks if seq.eager and seq.eager.is_computed}
        with failing(decoding, events):
            logits |= self._decode(decoding)
        for seq, stop, _ in chunks:
            if seq.eager is not None and seq not in decoding:
                with failing([seq], events), _interruptible(seq):
                    row = seq.eager.forward(stop if stop < len(seq.tokens) else None)
                    seq.num_computed = stop
                    self._take_snapshot(seq)
                    if stop == len(seq.tokens):
                        logits[seq] = row
        return logits

    def close(self, seq: Sequence) -> None:
        is_kept = self.follows_one_conversation and seq in self._snapshot_lengths
        if is_kept and seq.ending != "failure" and seq.eager is not None:
            self.remember(seq, seq.eager.cache)
        self.forget(seq)

    def remember(self, seq: Sequence, cache: Any, is_in_use: bool = False) -> None:
        """`cache` holds its computed tokens."""
        count = seq.num_computed
        if self._snapshots is not None and count >= max(seq.end_of_pictures, 1):
            key = self._key(seq, max(count, len(seq.request.prompt)))
            self._snapshots.add(key, seq.tokens[:count], cache, is_in_use)

    def forget(self, seq: Sequence) -> None:
        seq.eager = None
        self._snapshot_lengths.pop(seq, None)
        self._open.discard(seq)
        if not self._open:
            self._batches, self._unbatched = [], set()

    def _key(self, seq: Sequence, length: int) -> bytes:
        return seq.key + bytes([length < self._rope_switch])

    def _where_to_snapshot(self, seq: Sequence, parting: int) -> list[int]:
        assert seq.eager is not None
        length = len(seq.tokens)
        if keeps_every_token(seq.eager.cache):
            # One conversation's cache is kept when its reply ends. Others are used up by a batch.
            return [] if self.follows_one_conversation else [length]
        if length >= self._rope_switch:
            return []
        least = max(seq.num_computed, seq.end_of_pictures)
        lengths = {max(least, length - _UNSETTLED_TOKENS)}
        if parting > least + _UNSETTLED_TOKENS:  # Probably the end of a system prompt.
            lengths.add(parting)
        return sorted(lengths)

    def _take_snapshot(self, seq: Sequence) -> None:
        lengths = self._snapshot_lengths.get(seq, [])
        if lengths[:1] == [seq.num_computed] and seq.eager is not None:
            self.remember(seq, seq.eager.cache, is_in_use=True)
            del lengths[0]

    def _decode(self, seqs: dict[Sequence, EagerSequence]) -> dict[Sequence, Tensor]:
        for seq, own in seqs.items():
            own.tokens.append(seq.tokens[-1])
        if self.is_batching:
            self._regroup(list(seqs.values()))
        logits: dict[EagerSequence, Tensor] = {}
        for batch in self._batches:
            logits.update(zip(batch.seqs, batch.decode(), strict=True))
        found = {seq: logits[own] if own in logits else own.forward() for seq, own in seqs.items()}
        for seq in seqs:
            seq.num_computed += 1
        return found

    def _regroup(self, seqs: list[EagerSequence]) -> None:
        batched = {seq for batch in self._batches for seq in batch.seqs}
        self._unbatched &= set(seqs)
        for seq in seqs:
            if seq in batched and len(seq.tokens) >= self._rope_switch:
                seq.start_over()
                self._unbatched.add(seq)
        staying = set(seqs) - self._unbatched
        groups = [[batch] for batch in self._batches if staying.intersection(batch.seqs)]
        for seq in seqs:
            if seq in staying and seq not in batched:
                self._place(seq, groups, staying)
        self._batches = [
            EagerBatch.merged(group, staying) if _has_changed(group, batched, staying) else group[0]
            for group in groups
        ]

    def _place(
        self, seq: EagerSequence, groups: list[list[EagerBatch]], staying: set[EagerSequence]
    ) -> None:
        newcomer = EagerBatch.of(seq) if self._can_join(seq) else None
        if newcomer is None:
            self._unbatched.add(seq)
            return
        for group in groups:
            lengths = [one.num_computed for batch in group for one in batch.seqs if one in staying]
            shortest, longest = (min(seq.num_computed, *lengths), max(seq.num_computed, *lengths))
            if group[0].kind == newcomer.kind and longest <= 2 * shortest + _FREE_PADDING:
                group.append(newcomer)
                return
        groups.append([newcomer])

    def _can_join(self, seq: EagerSequence) -> bool:
        if has_pictures(seq.media):
            return self._rope_switch == math.inf and self._capabilities.batches_with_media(seq)
        return len(seq.tokens) < self._rope_switch


def _has_changed(
    group: list[EagerBatch], batched: set[EagerSequence], staying: set[EagerSequence]
) -> bool:
    return any(one not in batched or one not in staying for batch in group for one in batch.seqs)


class _Interruptible(TorchFunctionMode):
    """A CPU can take minutes over a picture, so each operation asks whether it is still wanted."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._request.is_cancelled:
            raise SaliqError("The request was cancelled.")
        return func(*args, **kwargs or {})


def _interruptible(seq: Sequence) -> AbstractContextManager[Any]:
    return _Interruptible(seq.request) if seq.end_of_pictures else nullcontext()
