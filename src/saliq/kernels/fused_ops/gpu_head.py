"""Giving the likeliest tokens their exact logits, once a coarse copy of the head has found them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from saliq.kernels.fused_ops.gpu_attention import await_inputs

# Far more than the error of a logit from 8-bit weights, and twice bfloat16's spacing below 128.
MARGIN = 1.0
# Of each block of tokens, so many can be rescored.
BLOCK, MOST_OF_A_BLOCK = 256, 8
_PEAK_BLOCK = 2048


@triton.jit
def _find_peaks(  # type: ignore[no-untyped-def]
    logits, peaks, words, block: tl.constexpr, overlaps: tl.constexpr
):
    await_inputs(overlaps)
    row, tokens = tl.program_id(1), tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(logits + row * words + tokens, tokens < words, float("-inf")).to(tl.float32)
    tl.store(peaks + row * tl.num_programs(0) + tl.program_id(0), tl.max(values, 0))


@triton.jit
def _rescore(  # type: ignore[no-untyped-def]
    logits, peaks, x, weight, bias, words, width, count, margin, most, block: tl.constexpr,
    padded_count: tl.constexpr, padded_width: tl.constexpr, overlaps: tl.constexpr,
):  # fmt: skip
    await_inputs(overlaps)
    row, first = tl.program_id(1), tl.program_id(0) * block
    each, own, channels = (
        tl.arange(0, padded_count),
        tl.arange(0, block),
        tl.arange(0, padded_width),
    )
    least = tl.max(tl.load(peaks + row * count + each, each < count, float("-inf")), 0) - margin
    logits += row * words + first
    left = tl.load(logits + own, first + own < words, float("-inf")).to(tl.float32)
    left = tl.where(left >= least, left, float("-inf"))
    for _ in range(tl.minimum(tl.sum((left > float("-inf")).to(tl.int32), 0), most)):
        place = tl.argmax(left, 0)
        token = (first + place).to(tl.int64)
        inputs = tl.load(x + row * width + channels, channels < width, 0.0).to(tl.float32)
        weights = tl.load(weight + token * width + channels, channels < width, 0.0).to(tl.float32)
        logit = tl.sum(inputs * weights, 0)
        if bias is not None:
            logit += tl.load(bias + token).to(tl.float32)
        tl.store(logits + place, logit)
        left = tl.where(own == place, float("-inf"), left)


def rescore(
    logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """In place, for the tokens within `MARGIN` of their row's largest logit."""
    words, width = weight.shape
    rows, count = x.numel() // width, triton.cdiv(words, _PEAK_BLOCK)
    peaks = logits.new_empty((rows, count), dtype=torch.float32)
    _find_peaks[count, rows](logits, peaks, words, _PEAK_BLOCK, **options)
    _rescore[triton.cdiv(words, BLOCK), rows](
        logits, peaks, x.contiguous(), weight.contiguous(), bias, words, width, count, MARGIN,
        MOST_OF_A_BLOCK, BLOCK, triton.next_power_of_2(count), triton.next_power_of_2(width),
        **options,
    )  # fmt: skip
    return logits
