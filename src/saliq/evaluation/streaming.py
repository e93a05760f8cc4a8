"""A float model's logits, with only one of its blocks in memory at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from saliq.hf.paused_forward import Finished, PausedForward
from saliq.hf.skeleton import lent
from saliq.source.model import Source, as_float32
from saliq.source.walk import Walk

# The weights are read once for so many tokens, whose hidden states wait on the device.
TOKENS_AT_ONCE = 1 << 14


def streamed_logits(
    source: Source, rows: Sequence[list[int]], device: torch.device
) -> Iterator[Tensor]:
    """For each of `rows` in turn, its float32 logits `[tokens, vocabulary]`."""
    count = max(1, TOKENS_AT_ONCE // max(map(len, rows)))
    for start in range(0, len(rows), count):
        yield from _one_pass(source, rows[start : start + count], device)


def _one_pass(source: Source, rows: Sequence[list[int]], device: torch.device) -> Iterator[Tensor]:
    forwards = [
        PausedForward(partial(source.model, torch.tensor([row], device=device), use_cache=False))
        for row in rows
    ]
    with Walk(source, device, forwards) as walk:
        for paused in forwards:
            paused.resume()
        for block, weights in walk.through(source.blocks):
            for name in weights:
                weights[name] = as_float32(weights[name])
            with lent(block.module, weights):
                for paused in forwards:
                    paused.resume()
                    if block is not source.blocks[-1]:
                        paused.resume()
        walk.lend_outer(head=True)
        for paused in forwards:
            logits = cast(Finished, paused.resume()).output.logits[0]
            paused.close()
            yield logits
