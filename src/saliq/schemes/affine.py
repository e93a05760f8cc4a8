"""Evenly spaced levels from any float: `code * step + minimum`, as MLX has them."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from saliq.schemes.base import Grid
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.weight import QuantizedWeight

_LEAST_STEP = 1e-30


def zeros_of(minima: Tensor, steps: Tensor) -> Tensor:
    """The fractional zero points under which the code 0 stands for `minima`."""
    return -minima.float() / torch.where(steps == 0, _LEAST_STEP, steps.float())


@dataclass(frozen=True)
class Affine(IntegerScheme):
    """Its zero points are fractions, which fits a group's range better than whole ones can."""

    dtype: torch.dtype = field(default=torch.float16, compare=False)  # of steps and minima

    zero_dtype = torch.float32

    @property
    def is_plain(self) -> bool:
        return False

    def at(self, bits: int) -> Self:
        return replace(self, bits=bits)

    def nearest(self, in_steps: Tensor, zeros: Tensor) -> Tensor:
        return in_steps.add_(zeros).round_().clamp_(0, self.max_code).to(torch.uint8)

    def spanning(self, low: Tensor, high: Tensor) -> Grid:
        steps = self.storable((high - low) / self.max_code)
        return Grid(steps, self.max_code / 2 - (low + high) / (2 * steps))

    def minima(self, weight: QuantizedWeight) -> Tensor:
        return (weight.steps.float() * -weight.zeros.float()).to(self.dtype)

    def _with_storable_minima(self, weight: QuantizedWeight) -> QuantizedWeight:
        return replace(weight, zeros=zeros_of(self.minima(weight), weight.steps))

    def as_weight(self, codes: Tensor, grid: Grid) -> QuantizedWeight:
        return self._with_storable_minima(super().as_weight(codes, grid))

    def fold(self, weight: QuantizedWeight, divisors: Tensor) -> QuantizedWeight:
        return self._with_storable_minima(super().fold(weight, divisors))
