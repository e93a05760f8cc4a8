"""Choosing tokens in a call of `generate`, whose processors and seeds are for a whole batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from saliq.engine.sampling import NO_TOKEN, Filters, split_filters, to_device, weights_of


@dataclass
class BatchSampler:
    """Gives the tokens that transformers' loop would, from the same state of PyTorch's generator.

    After one of the `ends`, a row gets `padding`. Each step is added to `logits` and to `scores`,
    unless they are `None`.
    """

    ids: Tensor
    processors: Sequence[Any]
    do_sample: bool
    ends: Sequence[int]
    padding: int
    logits: list[Tensor] | None
    scores: list[Tensor] | None

    def __post_init__(self) -> None:
        self._filters = Filters()
        if self.do_sample and self.scores is None:
            self.processors, self._filters = split_filters(self.processors)
        self._ends = to_device(self.ends, torch.long, self.ids.device)
        self._has_ended = self.ids.new_zeros(len(self.ids), dtype=torch.bool)

    def __call__(self, rows: list[int], logits: Tensor) -> Tensor:
        """A token for each of the `rows` that are still running."""
        places = None
        if rows != list(range(len(self.ids))):
            places = to_device(rows, torch.long, logits.device)
            logits = logits.new_zeros(len(self.ids), logits.shape[1]).index_copy_(0, places, logits)
        scores = logits
        for processor in self.processors:
            scores = processor(self.ids, scores)
        for kept, step in (self.logits, logits), (self.scores, scores):
            if kept is not None:
                kept.append(step)
        if self.do_sample:
            # This race is how `torch.multinomial` draws.
            weights = _filtered_weights(scores, self._filters)
            scores = weights / torch.empty_like(weights).exponential_()
        highest, tokens = scores.max(-1)
        tokens = tokens.where(~highest.isnan(), NO_TOKEN)
        if self.ends and len(self.ids) > 1:
            tokens = tokens.masked_fill(self._has_ended, self.padding)
            self._has_ended |= (tokens[:, None] == self._ends).any(1)
        if self.processors:
            self.ids = torch.cat([self.ids, tokens.clamp(min=0)[:, None]], dim=1)
        return tokens if places is None else tokens[places]


def _filtered_weights(scores: Tensor, filters: Filters) -> Tensor:
    """In a few kernels, where transformers' filters launch about fifty."""
    scores = scores / filters.temperature
    if filters.top_k or filters.top_p < 1:
        best = scores.topk(min(filters.top_k or scores.shape[1], scores.shape[1])).values
        if filters.top_p < 1:
            shares = best.softmax(-1)
            likelier = shares.cumsum(-1) - shares
            best = best.where((likelier < filters.top_p) | (likelier == 0), math.inf)
        scores = scores.masked_fill(scores < best.amin(-1, keepdim=True), -math.inf)
    return weights_of(scores, replace(filters, temperature=1.0))
