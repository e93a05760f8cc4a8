"""Evenly spaced levels: `(code - zero) * step`, with float16 steps."""

import functools
import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from saliq.schemes import PER_CHANNEL
from saliq.schemes.base import Grid, Scheme
from saliq.schemes.minifloat import E4M3
from saliq.schemes.weight import QuantizedWeight, integer_levels

# Factors on a group's minimum and on its maximum.
_SHRINKS = [
    *itertools.product((1.0, 0.93, 0.86), repeat=2),
    *((shrink, shrink) for shrink in (0.79, 0.7, 0.58)),
]
_SYMMETRIC_SHRINKS = [(1 - 0.04 * count,) * 2 for count in range(12)]


@functools.cache
def _shrinks(symmetric: bool, device: torch.device) -> Tensor:
    shrinks = _SYMMETRIC_SHRINKS if symmetric else _SHRINKS
    return torch.tensor(shrinks, dtype=torch.float32, device=device).T.contiguous()


@dataclass(frozen=True)
class IntegerScheme(Scheme):
    step_dtype = torch.float16
    has_fused_loops = True
    levels = staticmethod(integer_levels)

    @property
    def largest_level(self) -> float:
        return self.max_code

    def nearest(self, in_steps: Tensor, zeros: Tensor) -> Tensor:
        return in_steps.round_().add_(zeros).clamp_(0, self.max_code).to(torch.uint8)

    def spanning(self, low: Tensor, high: Tensor) -> Grid:
        if self.symmetric:
            middle = self.middle_code
            steps = self.storable(torch.maximum(-low / middle, high / (middle - 1)))
            return Grid(steps, torch.full_like(steps, middle))
        steps = self.storable((high - low) / self.max_code)
        return Grid(steps, (-low / steps).round_().clamp_(0, self.max_code))

    def candidates(self, low: Tensor, high: Tensor) -> Grid:
        """They give up each group's extremes for a finer step. The first gives up none."""
        shrinks = _shrinks(self.symmetric, low.device).view(2, -1, *[1] * low.ndim)
        return self.spanning(low * shrinks[0], high * shrinks[1])

    def extent(self, low: Tensor, high: Tensor) -> Tensor:
        return super().extent(low, high) if self.symmetric else high.sub_(low)


@dataclass(frozen=True)
class Int8(IntegerScheme):
    """With a step for each output, as int8 products need."""

    bits: int = 8
    group_size: int = PER_CHANNEL
    symmetric: bool = True

    noise = 1 / (12 * 127**2)

    def exact_divisors(self, weight: QuantizedWeight, divisors: Tensor) -> Tensor:
        """Rounding a step to bfloat16 would add a good part of the error that 8 bits have."""
        steps = weight.steps[..., 0].float()
        return steps / self.storable(steps / divisors)


@dataclass(frozen=True)
class Int4ForFp8(IntegerScheme):
    """vLLM turns each output's steps into E4M3 times a float, with the largest at 448."""

    symmetric: bool = True

    refits_steps = False
    noise = 1 / (12 * 8**2)
    output_multiple = 128

    def settled(self, grid: Grid) -> Grid:
        unit = grid.steps.amax(-2, keepdim=True) / E4M3.largest
        # It then divides them by 8, which must not leave the normal numbers.
        relative = E4M3.rounded((grid.steps / unit).clamp_(min=8 * 2.0**E4M3.least_exponent))
        return Grid(self.storable(relative.mul_(unit)), grid.zeros)

    def fold(self, weight: QuantizedWeight, divisors: Tensor) -> QuantizedWeight:
        steps = super().fold(weight, divisors).steps.float().mT
        steps = self.settled(Grid(steps, weight.zeros.mT)).steps.mT
        return replace(weight, steps=steps.to(self.step_dtype))
