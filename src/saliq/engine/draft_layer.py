"""Guessing with a model's own layer for multi-token prediction (DeepSeek-AI, 2024).

It reads a token's embedding beside the model's last hidden state at the token before, and so tells
the token after. Here it is a model of one block, and takes the fast path like any other.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from saliq.core.errors import SettingsError
from saliq.engine.cache.manager import CacheSettings, KVCache, PageTable
from saliq.engine.drafting import PromptLookup, add_likeliest
from saliq.engine.runners.fused import fast_path, obstacle_to_speed
from saliq.engine.runners.fused.passes import Span
from saliq.engine.sequence import Observer, Sequence

# From tokens and the hidden states before them to what the block reads.
Joining = Callable[[Tensor, Tensor], Tensor]

# The block sees no more of a prompt than its end. The hidden states tell of the rest.
_MOST_UNREAD = 2048
_CHUNK = 512
_PLACES = 4 * _CHUNK  # A chunk for each sequence, and any token of the fast path's trial.


@dataclass
class _Context:
    """The block has `read` the model's columns from `first` on. Those after them are `unread`."""

    table: PageTable
    first: int
    unread: Tensor
    read: int = 0

    @property
    def next_column(self) -> int:
        return self.first + self.read


class DraftLayer:
    """Where a lookup has a guess, that comes first: it costs nothing, and goes further."""

    def __init__(self, target: Any, model: Any, joining: Joining, settings: CacheSettings) -> None:
        """`model` has the one block, and the `target`'s head. It loses its embeddings."""
        device, width = model.device, model.config.hidden_size
        # Its tokens are places in this table, so that its graphs need no other input.
        noise = torch.randn(_PLACES, width, generator=torch.Generator().manual_seed(0))
        self._inputs = noise.to(device, model.dtype)
        model.set_input_embeddings(nn.Embedding.from_pretrained(self._inputs).eval())
        for own in (target, model):
            if (path := fast_path(own)) is None or path.layout.has_opaque_states:
                reason = obstacle_to_speed(own) or "its recurrent states cannot be taken back"
                raise SettingsError(f"This model cannot guess with its own layer: {reason}.")
        assert path is not None
        self._lookup = PromptLookup(device)
        self.most_sequences = self._lookup.most_sequences
        self.observer: Observer | None = self._observe
        self._path, self._joining = path, joining
        self._kv_cache = KVCache(path.layout, settings, _CHUNK)
        self._contexts: dict[Sequence, _Context] = {}

    def is_promising(self, seq: Sequence) -> bool:
        return True

    def propose(self, most: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts = self._lookup.propose(most)
        hidden = {
            seq: self._contexts[seq].unread
            for seq, count in most.items()
            if not drafts[seq] and self._catch_up(seq, count)
        }
        confidence = dict.fromkeys(hidden, 1.0)
        while confidence:
            given = {seq: hidden[seq] for seq in confidence}
            logits, hidden = self._run(given, {seq: drafts[seq] for seq in given})
            add_likeliest(logits, drafts, confidence, most)
        return drafts

    def close(self, seq: Sequence) -> None:
        self._lookup.close(seq)
        self._forget(seq)

    def _forget(self, seq: Sequence) -> None:
        if (context := self._contexts.pop(seq, None)) is not None:
            self._kv_cache.release(context.table)

    def _observe(self, seq: Sequence, column: int, hidden: Tensor) -> None:
        """After a gap, such as a reused prompt leaves, the block begins anew."""
        context = self._contexts.get(seq)
        if context and 0 <= column - context.next_column <= len(context.unread):
            hidden = torch.cat((context.unread[: column - context.next_column], hidden))
            if len(hidden) <= _MOST_UNREAD:
                context.unread = hidden
                return
            column = context.next_column
        self._forget(seq)
        if (table := self._kv_cache.open([], None)) is not None:
            skipped = max(0, len(hidden) - _MOST_UNREAD)
            self._contexts[seq] = _Context(table, column + skipped, hidden[skipped:])

    def _catch_up(self, seq: Sequence, room: int) -> bool:
        """Drop what wrong guesses gave, and read all but a last chunk. False if it cannot guess."""
        context = self._contexts.get(seq)
        if not (context and 0 < seq.length - 1 - context.next_column <= len(context.unread)):
            return False
        context.unread = context.unread[: seq.length - 1 - context.next_column]
        while True:
            self._kv_cache.slide(context.table, context.read)
            stop = context.read + min(len(context.unread), _CHUNK)
            if not self._kv_cache.extend(context.table, stop + room):
                self._forget(seq)
                return False
            if len(context.unread) <= _CHUNK:
                return True
            self._run({seq: context.unread[:_CHUNK]}, {seq: []})

    def _run(
        self, hidden: Mapping[Sequence, Tensor], drafts: Mapping[Sequence, list[int]]
    ) -> tuple[Tensor, dict[Sequence, Tensor]]:
        """The logits after each sequence's `hidden`, and the block's own state in their place.

        With `drafts`, that is the state before the last of them. Otherwise it is what is unread.
        """
        spans, tokens = [], list[int]()
        for seq, rows in hidden.items():
            context, places = self._contexts[seq], range(len(tokens), len(tokens) + len(rows))
            if guessed := drafts[seq]:
                spans.append(Span(context.table, context.read + len(guessed) - 1, places))
                tokens.append(guessed[-1])
            else:
                spans.append(Span(context.table, context.read, places))
                tokens += seq.tokens[context.next_column + 1 : context.next_column + 1 + len(rows)]
                context.read, context.unread = context.read + len(rows), context.unread[len(rows) :]
        ids = torch.tensor(tokens, device=self._inputs.device)
        self._inputs[: len(ids)] = self._joining(ids, torch.cat([*hidden.values()]))
        seqs, last = list(hidden), {}
        logits = self._path.run(
            self._kv_cache, spans, on_hidden=lambda at, own: last.update({seqs[at]: own[-1:]})
        )
        return logits, last
