"""What a mixture does around its experts' products, in Triton. None of it waits for the host."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from saliq.kernels.fused_ops.gpu_attention import await_inputs

_CHANNELS, _FEW_PAIRS, _MANY_PAIRS = 1024, 128, 2048
# Up to these, a router's product takes less time than cuBLAS needs to start.
_FEW_TOKENS = 16


@triton.jit
def _score(  # type: ignore[no-untyped-def]
    x, weight, logits, width, block: tl.constexpr, overlaps: tl.constexpr
):
    expert, token, channels = tl.program_id(0), tl.program_id(1), tl.arange(0, block)
    own = tl.load(weight + expert * width + channels, channels < width, 0.0).to(tl.float32)
    await_inputs(overlaps)
    values = tl.load(x + token * width + channels, channels < width, 0.0).to(tl.float32)
    tl.store(logits + token * tl.num_programs(0) + expert, tl.sum(own * values, 0))


@triton.jit
def _route(  # type: ignore[no-untyped-def]
    logits, shares, choices, experts: tl.constexpr, top_k: tl.constexpr, normalizes: tl.constexpr,
    padded: tl.constexpr, padded_k: tl.constexpr, overlaps: tl.constexpr,
):  # fmt: skip
    await_inputs(overlaps)
    token, each, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, padded), tl.arange(0, padded_k)
    scores = tl.load(logits + token * experts + each, each < experts, float("-inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores, 0))
    total = tl.sum(weights, 0)
    # Sizes are in the order of their bits, NaN above all, and a warp reduces integers in one step.
    left = tl.where(each < experts, weights.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    bits, chosen = tl.zeros((padded_k,), tl.int32), tl.zeros((padded_k,), tl.int64)
    for rank in tl.static_range(top_k):
        highest = tl.max(left, 0)
        expert = tl.min(tl.where(left == highest, each, padded), 0)
        bits = tl.where(ranks == rank, highest, bits)
        chosen = tl.where(ranks == rank, expert, chosen)
        left = tl.where(each == expert, -1, left)
    best = bits.to(tl.float32, bitcast=True) / total
    if normalizes:
        best /= tl.sum(best, 0)
    tl.store(shares + token * top_k + ranks, best, ranks < top_k)
    tl.store(choices + token * top_k + ranks, chosen, ranks < top_k)


@triton.jit(do_not_specialize=["pairs"])
def _sort(choices, bounds, places, pairs, block: tl.constexpr, overlaps: tl.constexpr):  # type: ignore[no-untyped-def]
    """A counting sort, with a program for each expert. The last has the pairs that choose none."""
    await_inputs(overlaps)
    expert, last = tl.program_id(0), tl.num_programs(0) - 1
    counts = tl.zeros((block,), tl.int32)
    for start in range(0, pairs, block):
        some = start + tl.arange(0, block)
        counts += (tl.load(choices + some, some < pairs, last) < expert).to(tl.int32)
    place = tl.sum(counts, 0)
    tl.store(bounds + expert, place)
    for start in range(0, pairs, block):
        some = start + tl.arange(0, block)
        is_ours = tl.minimum(tl.load(choices + some, some < pairs, -1), last) == expert
        tl.store(places + some, place + tl.cumsum(is_ours.to(tl.int32), 0) - 1, is_ours)
        place += tl.sum(is_ours.to(tl.int32), 0)


@triton.jit
def _spread(  # type: ignore[no-untyped-def]
    x, places, out, width, top_k: tl.constexpr, block: tl.constexpr, overlaps: tl.constexpr
):
    await_inputs(overlaps)
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    values = tl.load(x + token * width + channels, channels < width)
    for rank in tl.static_range(top_k):
        place = tl.load(places + token * top_k + rank).to(tl.int64)
        tl.store(out + place * width + channels, values, channels < width)


@triton.jit
def _collect(  # type: ignore[no-untyped-def]
    outputs, places, choices, shares, out, width, experts,
    top_k: tl.constexpr, block: tl.constexpr, overlaps: tl.constexpr,
):  # fmt: skip
    await_inputs(overlaps)
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    sums = tl.zeros((block,), tl.float32)
    for rank in tl.static_range(top_k):
        pair = token * top_k + rank
        place = tl.load(places + pair).to(tl.int64)
        values = tl.load(outputs + place * width + channels, channels < width, 0.0).to(tl.float32)
        share = tl.load(shares + pair).to(tl.float32)
        sums += tl.where(tl.load(choices + pair) < experts, share * values, 0.0)
    tl.store(out + token * width + channels, sums, channels < width)


@dataclass
class TritonMixtureOps:
    options: dict[str, Any]

    def score(self, x: Tensor, weight: Tensor) -> Tensor:
        (tokens, width), experts = x.shape, len(weight)
        if not 0 < tokens <= _FEW_TOKENS:
            return torch.nn.functional.linear(x, weight)
        logits = x.new_empty((tokens, experts))
        _score[experts, tokens](
            x.contiguous(), weight.contiguous(), logits, width, triton.next_power_of_2(width),
            **self.options,
        )  # fmt: skip
        return logits

    def route(
        self, logits: Tensor, top_k: int, normalizes: bool, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        shares = logits.new_empty((tokens, top_k), dtype=dtype)
        choices = logits.new_empty((tokens, top_k), dtype=torch.long)
        _route[(tokens,)](
            logits.contiguous(), shares, choices, experts, top_k, normalizes,
            triton.next_power_of_2(experts), triton.next_power_of_2(top_k),
            num_warps=1, **self.options,
        )  # fmt: skip
        return shares, choices

    def spread(self, x: Tensor, choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        (tokens, top_k), width, pairs = choices.shape, x.shape[1], choices.numel()
        bounds = x.new_empty(experts + 1, dtype=torch.int32)
        places, out = bounds.new_empty(choices.shape), x.new_empty((pairs, width))
        block, warps = (_FEW_PAIRS, 1) if pairs <= _FEW_PAIRS else (_MANY_PAIRS, 8)
        _sort[(experts + 1,)](
            choices.contiguous(), bounds, places, pairs, block, num_warps=warps, **self.options
        )
        _spread[tokens, triton.cdiv(width, _CHANNELS)](
            x.contiguous(), places, out, width, top_k, _CHANNELS, **self.options
        )
        return out, bounds, places

    def collect(
        self, outputs: Tensor, places: Tensor, choices: Tensor, shares: Tensor, experts: int
    ) -> Tensor:
        (tokens, top_k), width = choices.shape, outputs.shape[1]
        out = outputs.new_empty((tokens, width))
        _collect[tokens, triton.cdiv(width, _CHANNELS)](
            outputs, places, choices.contiguous(), shares.contiguous(), out, width, experts,
            top_k, _CHANNELS, **self.options,
        )  # fmt: skip
        return out
