"""Rounding a linear's inputs in Triton, in two passes over them where PyTorch takes a dozen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from saliq.schemes.inputs import InputScheme
from saliq.solver.loops.gpu import nearest_levels

_TILE = 2048


@triton.jit(do_not_specialize=["count"])
def _peaks(
    inputs: tl.tensor,
    scale: tl.tensor,
    peaks: tl.tensor,
    count: int,
    n: int,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    groups = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    found = tl.zeros((GROUPS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        within = (start + tl.arange(0, COLUMNS))[None, :]
        inside = (groups < count)[:, None] & (within < WIDTH)
        values = tl.load(inputs + groups.to(tl.int64)[:, None] * WIDTH + within, inside, 0.0)
        own = tl.load(scale + (groups % (n // WIDTH))[:, None] * WIDTH + within, inside, 1.0)
        found = tl.maximum(found, tl.abs(tl.div_rn(values.to(tl.float32), own)))
    tl.store(peaks + groups, tl.max(found, 1), groups < count)


@triton.jit
def _rounded(
    inputs: tl.tensor,
    scale: tl.tensor,
    steps: tl.tensor,
    result: tl.tensor,
    n: int,
    WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
    MANTISSA: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = channels < n
    own = tl.load(scale + channels, inside, 1.0)
    step = tl.load(steps + token * (n // WIDTH) + channels // WIDTH, inside, 1.0)
    values = tl.load(inputs + token * n + channels, inside, 0.0).to(tl.float32)
    in_steps = tl.div_rn(tl.div_rn(values, own), step)
    levels = nearest_levels(in_steps, 128.0, LARGEST, MANTISSA, LEAST_EXPONENT)
    tl.store(result + token * n + channels, levels * step * own, inside)


def rounded_under(scheme: InputScheme, scale: Tensor, inputs: Tensor, dtype: torch.dtype) -> Tensor:
    """`scale` is `[in]`."""
    channels, scale, inputs = len(scale), scale.contiguous(), inputs.contiguous()
    width, kind = scheme.group_width(channels), scheme.elements
    peaks = scale.new_empty(count := inputs.numel() // width)
    columns = min(triton.next_power_of_2(width), _TILE)
    groups = _TILE // columns
    _peaks[(triton.cdiv(count, groups),)](
        inputs, scale, peaks, count, channels, width, groups, columns
    )
    levels = (int(kind.largest), kind.mantissa, kind.least_exponent) if kind else (255, 0, 0)
    result = torch.empty_like(inputs, dtype=dtype)
    _rounded[inputs.numel() // channels, triton.cdiv(channels, _TILE)](
        inputs, scale, scheme.divisors(peaks), result, channels, width, *levels, _TILE
    )
    return result
