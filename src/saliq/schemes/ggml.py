"""llama.cpp's block types. In a K-quant, steps and minima are whole multiples of a block's units.

The largest multiple in a block is always the largest that can be stored, so its steps tell its
unit, and a weight needs no more tensors than any other scheme's.
"""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from saliq.schemes.affine import zeros_of
from saliq.schemes.base import LARGEST_STEP, SMALLEST_STEP, Grid, StepType
from saliq.schemes.floats import on_device
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.weight import QuantizedWeight

SMALL_BLOCK, SUPER_BLOCK = 32, 256
NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_MIDPOINTS = tuple((low + high) / 2 for low, high in itertools.pairwise(NONLINEAR_LEVELS))


def _along_new_axis(values: tuple[float, ...], like: Tensor) -> Tensor:
    return on_device(values, like.device).view(-1, *[1] * like.ndim)


@dataclass(frozen=True, kw_only=True)
class GgmlScheme(IntegerScheme):
    """By itself, it only names a type that is read and not solved for."""

    name: str
    block: int  # weights
    block_bytes: int
    top: int = 1  # the largest multiple of a unit
    # What the solver leaves, over what it does at 4 bits with a zero point for each 32 weights.
    error: float = field(default=0.0, compare=False)

    step_dtype = torch.float32
    refits_steps = False

    @property
    def is_plain(self) -> bool:
        return False

    @property
    def step_type(self) -> StepType:
        return StepType(SMALLEST_STEP, LARGEST_STEP, mantissa=None)

    def row_bytes(self, inputs: int) -> int:
        return inputs // self.block * self.block_bytes

    def in_units(self, values: Tensor, least: int = 1) -> tuple[Tensor, Tensor]:
        """Each block's unit, and the multiples of it that are nearest to `values` `[groups, out]`.

        They are `[blocks, 1, out]` and `[blocks, groups in a block, out]`.
        """
        by_block = values.unflatten(-2, (-1, self.block // self.group_size))
        sizes = by_block.abs()
        peaks = sizes.amax(-2, keepdim=True)
        units = (peaks / self.top).clamp_(least * SMALLEST_STEP, LARGEST_STEP).half().float()
        multiples = sizes.mul_(self.top / peaks.clamp_(min=1e-30)).round_().clamp_(min=least)
        return units, multiples.where(by_block >= 0, -multiples)

    def _stored(self, values: Tensor, least: int = 1) -> Tensor:
        units, multiples = self.in_units(values, least)
        return multiples.mul_(units).flatten(-3, -2)

    def _moved(self, values: Tensor, moves: tuple[float, ...], least: int = 1) -> Tensor:
        """Along a new first axis, with so many units more. Those that tell the unit stay."""
        units, multiples = self.in_units(values, least)
        sizes = multiples.abs()
        moved = (sizes + _along_new_axis(moves, sizes)).clamp_(least, self.top)
        signed_units = units.where(multiples >= 0, -units)
        return moved.where(sizes < self.top, sizes).mul_(signed_units).flatten(-3, -2)

    def settled(self, grid: Grid) -> Grid:
        return Grid(self._stored(grid.steps), grid.zeros)

    def fold(self, weight: QuantizedWeight, divisors: Tensor) -> QuantizedWeight:
        grid = self.settled(Grid((weight.steps / divisors[..., None]).mT, weight.zeros.float().mT))
        return replace(weight, steps=grid.steps.mT, zeros=grid.zeros.to(self.zero_dtype).mT)

    def fold_bounds(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        """Units are often float16's subnormals, and must not lose the bits that the codes need."""
        units = self.in_units(weight.steps.mT)[0][..., 0, :]
        least_unit = SMALLEST_STEP * (2 << self.bits)
        return units.amax(-2) / LARGEST_STEP, (units.mean(-2) / least_unit).clamp_(min=1)

    def peaks(self, weight: QuantizedWeight) -> Tensor:
        return weight.steps.abs().amax(-1) * self.largest_level


@dataclass(frozen=True, kw_only=True)
class Signed(GgmlScheme):
    """Its levels reach further below 0 than above. A negative step turns them round."""

    symmetric: bool = True
    stretches: tuple[float, ...] = field(default=(1.0,), compare=False)  # of plain rounding's step

    @property
    def _lowest_level(self) -> float:
        return -self.middle_code

    def _grid(self, steps: Tensor) -> Grid:
        steps = self.storable(steps.abs()).copysign_(steps)
        return Grid(steps, torch.full_like(steps, self.middle_code))

    def _plain_steps(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.where(high > -low, high, low) / self._lowest_level

    def spanning(self, low: Tensor, high: Tensor) -> Grid:
        return self._grid(self._plain_steps(low, high))

    def candidates(self, low: Tensor, high: Tensor) -> Grid:
        return self._grid(self._plain_steps(low, high) * _along_new_axis(self.stretches, low))

    def nearby(self, grid: Grid) -> Grid | None:
        if self.top == 1:
            return None
        steps = self._moved(grid.steps, (0, -1, 1))
        return Grid(steps, grid.zeros.expand_as(steps))


@dataclass(frozen=True, kw_only=True)
class Nonlinear(Signed):
    """Its levels lie closer together near 0."""

    table = NONLINEAR_LEVELS

    @property
    def _lowest_level(self) -> float:
        return NONLINEAR_LEVELS[0]

    @property
    def largest_level(self) -> float:
        return -NONLINEAR_LEVELS[0]

    @staticmethod
    def levels(codes: Tensor, zeros: Tensor) -> Tensor:
        return on_device(NONLINEAR_LEVELS, codes.device)[codes.int()]

    def nearest(self, in_steps: Tensor, zeros: Tensor) -> Tensor:
        edges = on_device(_MIDPOINTS, in_steps.device)
        return torch.bucketize(in_steps.float().contiguous(), edges, out_int32=True).to(torch.uint8)


@dataclass(frozen=True, kw_only=True)
class WithMinima(GgmlScheme):
    """`code * step - minimum`. Its zero points are the fractions that say the same."""

    # How much of each end of a group's range may be given up, in steps.
    trims: tuple[float, ...] = field(default=(0.0,), compare=False)

    zero_dtype = torch.float32

    def nearest(self, in_steps: Tensor, zeros: Tensor) -> Tensor:
        return in_steps.add_(zeros).round_().clamp_(0, self.max_code).to(torch.uint8)

    def spanning(self, low: Tensor, high: Tensor) -> Grid:
        steps = self.storable((high - low) / self.max_code)
        return Grid(steps, -low / steps)

    def candidates(self, low: Tensor, high: Tensor) -> Grid:
        below, above = zip(*itertools.product(self.trims, repeat=2), strict=True)
        step = (high - low) / self.max_code
        trimmed_low = (low + step * _along_new_axis(below, low)).clamp_(max=0)
        return self.spanning(trimmed_low, high - step * _along_new_axis(above, low))

    def settled(self, grid: Grid) -> Grid:
        steps = self._stored(grid.steps)
        return Grid(steps, zeros_of(-self._stored(grid.zeros * grid.steps, least=0), steps))

    def nearby(self, grid: Grid) -> Grid | None:
        if self.top == 1:
            return None
        of_steps, of_minima = zip(*itertools.product((0, -1, 1), repeat=2), strict=True)
        steps = self._moved(grid.steps, of_steps)
        return Grid(steps, self._moved(grid.zeros * grid.steps, of_minima, least=0).div_(steps))


def _stretches(first: float, last: float, count: int = 12) -> tuple[float, ...]:
    return tuple(first + (last - first) * index / (count - 1) for index in range(count))


def _super(name: str, size: int, top: int, error: float) -> dict[str, Any]:
    return {"name": name, "block": SUPER_BLOCK, "block_bytes": size, "top": top, "error": error}


def _small(name: str, size: int, error: float) -> dict[str, Any]:
    return {"name": name, "block": SMALL_BLOCK, "block_bytes": size, "error": error}


_TRIMS = (0.0, 0.25, -0.25, 0.5)
_EITHER_WAY = (*_stretches(1.16, 0.88, 8), *_stretches(-1.2, -1.05, 4))
# The errors are means over four of SmolLM2-135M-Instruct's layers, which differ by up to 5%.
TYPES: dict[str, GgmlScheme] = {
    scheme.name: scheme
    for scheme in (
        WithMinima(2, 16, trims=(0.0, 0.25, 0.5), **_super("Q2_K", 84, 15, 11.9)),
        Signed(3, 16, stretches=_stretches(1.12, 0.79), **_super("Q3_K", 110, 31, 3.57)),
        Nonlinear(4, 32, stretches=_EITHER_WAY, **_super("IQ4_XS", 136, 31, 0.93)),
        WithMinima(4, 32, trims=_TRIMS, **_super("Q4_K", 144, 63, 0.85)),
        WithMinima(5, 32, trims=_TRIMS, **_super("Q5_K", 176, 63, 0.209)),
        Signed(6, 16, stretches=_stretches(1.09, 0.98), **_super("Q6_K", 210, 127, 0.049)),
        Signed(4, 32, stretches=_stretches(1.1, 0.88), **_small("Q4_0", 18, 1.13)),
        Nonlinear(4, 32, stretches=_EITHER_WAY, **_small("IQ4_NL", 18, 0.93)),
        WithMinima(4, 32, trims=_TRIMS, **_small("Q4_1", 20, 0.85)),
        Signed(5, 32, stretches=_stretches(1.08, 0.95), **_small("Q5_0", 22, 0.278)),
        WithMinima(5, 32, trims=_TRIMS, **_small("Q5_1", 24, 0.203)),
        Signed(8, 32, stretches=_stretches(1.016, 1.004, 4), **_small("Q8_0", 34, 0.0044)),
    )
}
