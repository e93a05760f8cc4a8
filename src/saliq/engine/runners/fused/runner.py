"""The engine's sequences on the fast path, in the paged KV cache."""

import logging
from typing import Any

from torch import Tensor

from saliq.engine.cache.manager import CacheSettings, KVCache, Origin
from saliq.engine.cache.transfer import Prefilled, copy_in
from saliq.engine.request import Event
from saliq.engine.runners.fused.graphs import Pending
from saliq.engine.runners.fused.passes import Span
from saliq.engine.runners.fused.path import FastPath, cache_in, last_positions
from saliq.engine.sequence import Chunk, Observer, Sequence, failing
from saliq.kernels.fused_ops import LAG

logger = logging.getLogger(__name__)


class FusedRunner:
    def __init__(self, path: FastPath, settings: CacheSettings, most_new: int) -> None:
        self.kv_cache = KVCache(path.layout, settings, most_new)
        self.observer: Observer | None = None
        self._path = path

    def open(self, seq: Sequence, spare_pages: int) -> bool:
        """False if there is no room for it now."""
        seq.table = table = self.kv_cache.open(seq.tokens, seq.key, spare_pages)
        if table is None:
            return False
        seq.num_computed = table.num_shared
        prefilled = seq.request.prefilled
        if prefilled is not None or self.needs_own_pass(seq):
            self.kv_cache.slide(table, len(seq.tokens))
            if not self.kv_cache.extend(table, len(seq.tokens)):
                self.close(seq)
                return False
        if prefilled is not None:
            self._copy_in(seq, prefilled[0], len(seq.tokens))
            seq.num_computed = len(seq.tokens) - 1
        return True

    def needs_own_pass(self, seq: Sequence) -> bool:
        """Whether the model's own code must read its prompt."""
        if seq.request.prefilled is not None:
            return False
        has_new_media = bool(seq.request.media and not seq.num_computed)
        return has_new_media or self._path.layout.has_opaque_states

    def pages_to_spare(self, seq: Sequence) -> int:
        """For the rest of its prompt and the start of its reply, so that none gives way at once."""
        if seq.table is None:
            return 0
        return self.kv_cache.missing(seq.table, seq.length + min(seq.room, 64))

    def take_over(self, seq: Sequence, following: dict[str, Any]) -> bool:
        """From the model's own pass, if it can. `following` are its inputs for one more token."""
        assert seq.eager is not None and seq.table is not None
        kind, length = frozenset(seq.request.media), seq.num_computed
        if not self._path.goes_on_from(kind, seq.eager.model, following, length):
            self.kv_cache.release(seq.table)
            seq.table = None
            return False
        self._copy_in(
            seq, Prefilled(cache_in(following)[1], 0, last_positions(following)[0]), length
        )
        self.kv_cache.commit(seq.table, seq.tokens, length, is_end=True)
        return True

    def run(
        self, chunks: list[Chunk], pending: Tensor | None, events: list[Event]
    ) -> dict[Sequence, list[Tensor]]:
        logits = {}
        for seq, *_ in chunks:
            if seq.request.prefilled is not None:
                logits[seq], seq.request.prefilled = [seq.request.prefilled[1]], None
                seq.num_computed += 1
        chunks = [chunk for chunk in chunks if chunk.seq not in logits]
        replies = [chunk for chunk in chunks if chunk.stop - chunk.seq.num_computed == 1]
        prompts = [[chunk] for chunk in chunks if chunk.stop - chunk.seq.num_computed > 1]
        parts = [replies, *prompts] if replies else prompts
        if self._path.layout.recurrent and chunks:
            parts = [chunks]  # A pass that failed may have updated some states.
        elif len(parts) > 1:
            try:
                return logits | self._run(chunks, pending)
            except Exception:  # One prompt may be to blame, so each is tried on its own.
                logger.debug("A pass failed.", exc_info=True)
        for part in parts:
            with failing([chunk.seq for chunk in part], events):
                logits |= self._run(part, pending)
        return logits

    def close(self, seq: Sequence) -> None:
        assert seq.table is not None
        is_spoiled = seq.ending == "failure"
        if seq.eager is None and not is_spoiled:
            self.kv_cache.close(seq.table, seq.tokens, min(seq.num_computed, len(seq.tokens)))
        else:
            self.kv_cache.release(seq.table, is_spoiled)
        seq.table = None

    def _run(self, chunks: list[Chunk], pending: Tensor | None) -> dict[Sequence, list[Tensor]]:
        chunks = sorted(chunks, key=lambda chunk: chunk.seq.pending is None)
        spans = list(map(_span, chunks))
        count = sum(chunk.seq.pending is not None for chunk in chunks)
        on_device = Pending(pending, count) if pending is not None and count else None

        def observe(index: int, hidden: Tensor) -> None:
            assert self.observer is not None
            self.observer(chunks[index].seq, spans[index].column, hidden)

        on_hidden = observe if self.observer else None
        rows = iter(self._path.run(self.kv_cache, spans, on_device, on_hidden=on_hidden).unbind())
        logits = {}
        for (seq, stop, _), span in zip(chunks, spans, strict=True):
            seq.num_computed = stop
            known = min(stop, len(seq.tokens))
            self.kv_cache.commit(span.table, seq.tokens, known, _is_end(seq, stop))
            if span.logits:
                logits[seq] = [next(rows) for _ in range(span.logits)]
        return logits

    def _copy_in(self, seq: Sequence, source: Prefilled, length: int) -> None:
        assert seq.table is not None
        copy_in(self.kv_cache, seq.table, source, length)
        # What a window had forgotten by now is not in the pages.
        is_whole = not any(0 < window <= length for window in self._path.layout.windows)
        shortest = max(seq.end_of_pictures, 1) if is_whole else length
        seq.table.origin = Origin(source.position - length, shortest)


def _is_end(seq: Sequence, stop: int) -> bool:
    """Whether other prompts are likely to go on from about here."""
    assert seq.table is not None
    return stop in (len(seq.request.prompt), seq.table.parting)


def _span(chunk: Chunk) -> Span:
    seq, stop, drafts = chunk
    assert seq.table is not None
    if seq.pending is not None:
        return Span(seq.table, seq.num_computed, [seq.pending], unsettled=1)
    tokens = [*seq.tokens[seq.num_computed : stop], *drafts]
    logits = 1 + len(drafts) if stop == seq.length else 0
    # A snapshot then serves for a few tokens less too: templates rewrite the start of a reply.
    unsettled = LAG if _is_end(seq, stop) and seq.table.key is not None else len(drafts)
    return Span(seq.table, seq.num_computed, tokens, logits, unsettled=unsettled)
