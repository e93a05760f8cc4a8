"""Sequences that take their next token in one forward pass."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from saliq.engine.runners.eager_sequence import EagerSequence
from saliq.hf.caches import cache_kind, has_attention, stack_caches


@dataclass
class EagerBatch:
    """Each sequence has one new token when `decode` is called. Only equal kinds can be merged."""

    seqs: list[EagerSequence]
    kind: Hashable
    cache: Any
    positions: Tensor | None  # [..., rows, 1]; a vision model has several for each token.
    flags: dict[str, Any]

    @classmethod
    def of(cls, seq: EagerSequence) -> Self | None:
        """To be merged, which uses up the sequence's cache. `None` if that cannot be stacked."""
        kind = cache_kind(seq.cache, seq.num_computed)
        if kind is None:
            return None
        inputs = seq.next_inputs()
        positions = inputs.get("position_ids")
        flags = {name: one for name, one in inputs.items() if isinstance(one, int | None)}
        shape = None if positions is None else positions.shape
        return cls([seq], (kind, shape), seq.cache, positions, flags)

    @classmethod
    def merged(cls, batches: list[Self], staying: Collection[EagerSequence]) -> Self:
        """Use up `batches` to make one of those of their sequences that are `staying`."""
        parts = [
            (batch, rows)
            for batch in batches
            if (rows := [row for row, seq in enumerate(batch.seqs) if seq in staying])
        ]
        seqs = [batch.seqs[row] for batch, rows in parts for row in rows]
        longest = max(seq.num_computed for seq in seqs)
        cache = stack_caches([(batch.cache, rows) for batch, rows in parts], longest)
        positions = [
            one.positions[..., rows, :] for one, rows in parts if one.positions is not None
        ]
        joined = torch.cat(positions, dim=-2) if positions else None
        return replace(batches[0], seqs=seqs, cache=cache, positions=joined)

    def decode(self) -> Tensor:
        """Logits `[rows, vocabulary]`."""
        first = self.seqs[0]
        ids = first.rules.prompt.new_tensor([seq.tokens[-1:] for seq in self.seqs])
        inputs = self.flags | {"input_ids": ids, str(first.cache_name): self.cache}
        for seq in self.seqs:
            seq.num_computed += 1
        lengths = [seq.num_computed for seq in self.seqs]
        if min(lengths) < max(lengths) and has_attention(self.cache):
            age = torch.arange(max(lengths), 0, -1, device=ids.device)
            inputs["attention_mask"] = (age <= ids.new_tensor(lengths)[:, None]).long()
        if self.positions is not None:
            inputs["position_ids"], self.positions = self.positions, self.positions + 1
        return first.model(**inputs, return_dict=True).logits[:, -1].float()
