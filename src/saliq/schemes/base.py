"""What a number format must provide, and what follows from that.

A weight is `level * step`. A code and its group's zero point give the level, and the step is the
group's scale. Grids and weights are float32 and `[in, out]`, as in the solver, unless it says so.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from saliq.schemes import PER_CHANNEL
from saliq.schemes.inputs import InputScheme
from saliq.schemes.minifloat import Minifloat, with_mantissa
from saliq.schemes.weight import QuantizedWeight

SMALLEST_STEP = 2.0**-24
LARGEST_STEP = 65280.0  # The largest number that float16 and bfloat16 both have.
_BFLOAT16_MANTISSA = 7


class StepType(NamedTuple):
    """The steps that a file can hold."""

    least: float
    most: float
    mantissa: int | None  # bits, if fewer than float32 has
    is_half: bool = False  # whether float16 must hold them too

    @property
    def dropped_bits(self) -> int:
        """Of float32's mantissa."""
        return 0 if self.mantissa is None else 23 - self.mantissa

    def nearest(self, steps: Tensor) -> Tensor:
        steps = steps.clamp(self.least, self.most)
        if self.mantissa == _BFLOAT16_MANTISSA:
            steps = steps.bfloat16()
        elif self.mantissa is not None:
            steps = with_mantissa(steps, self.mantissa)
        return (steps.half() if self.is_half else steps).float()


class Grid(NamedTuple):
    """`[..., groups, out]`. Every step is exactly what its file will hold."""

    steps: Tensor
    zeros: Tensor

    def best(self, errors: Tensor) -> "Grid":
        """From candidates along the first axis, each group's one with the least error."""
        choice = errors.min(0, keepdim=True).indices
        return Grid(self.steps.gather(0, choice)[0], self.zeros.gather(0, choice)[0])


@dataclass(frozen=True)
class Scheme(ABC):
    """`group_size` consecutive inputs of a row share one step and one zero point."""

    bits: int = 4
    group_size: int = 128
    symmetric: bool = False
    # For the solver alone: engines cast a bfloat16 model's steps to that type.
    steps_fit_bfloat16: bool = False
    inputs: InputScheme | None = field(default=None, kw_only=True)  # if engines round them too
    is_reordered: bool = field(default=False, kw_only=True)  # in others' files, by act-order
    # One layer's, from `fitted_to`. It places the range of the steps.
    global_scale: float = field(default=1.0, kw_only=True, compare=False)

    # The float type of the levels. Without one, the fused loops take them for integers.
    elements: ClassVar[Minifloat | None] = None
    # Levels in rising order, if they are neither.
    table: ClassVar[tuple[int, ...] | None] = None
    # It holds every storable step exactly.
    step_dtype: ClassVar[torch.dtype] = torch.float32
    zero_dtype: ClassVar[torch.dtype] = torch.uint8
    # Whether the solver's compiled loops compute this scheme. Its PyTorch loops take any.
    has_fused_loops: ClassVar[bool] = False
    # Whether a group's step may change by itself, once the grid is `settled`.
    refits_steps: ClassVar[bool] = True
    # Not so where every weight has the same relative error, whatever is beside it.
    gains_from_scales: ClassVar[bool] = True
    # Whether only powers of two can be folded into the steps.
    folds_octaves: ClassVar[bool] = False
    # A weight's mean squared error over its group's squared `extent`. For schemes with `inputs`.
    noise: ClassVar[float] = 0.0
    output_multiple: ClassVar[int] = 1

    @property
    def is_plain(self) -> bool:
        """Whether it is integer weights beside float inputs, which every format is made for."""
        return self.elements is None and self.inputs is None

    @property
    def max_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def middle_code(self) -> int:
        """The zero point of every group of symmetric integers."""
        return 1 << (self.bits - 1)

    @property
    def step_type(self) -> StepType:
        mantissa = _BFLOAT16_MANTISSA if self.steps_fit_bfloat16 else None
        return StepType(SMALLEST_STEP, LARGEST_STEP, mantissa, is_half=True)

    @property
    @abstractmethod
    def largest_level(self) -> float:
        """No level's magnitude is above this."""

    @abstractmethod
    def levels(self, codes: Tensor, zeros: Tensor) -> Tensor:
        """What uint8 `codes` stand for, in steps, as a new float32 tensor."""

    @abstractmethod
    def nearest(self, in_steps: Tensor, zeros: Tensor) -> Tensor:
        """The uint8 codes whose levels are nearest to `in_steps`, which may be overwritten."""

    @abstractmethod
    def spanning(self, low: Tensor, high: Tensor) -> Grid:
        """The grid that reaches from `low` <= 0 to `high` >= 0."""

    @abstractmethod
    def candidates(self, low: Tensor, high: Tensor) -> Grid:
        """Along a new first axis, the grids worth trying for groups with these extremes."""

    def at(self, bits: int) -> Self:
        """Integers at that width. At 8 bits zero points gain little, and few kernels take them."""
        return replace(self, bits=bits, symmetric=self.symmetric or bits == 8)

    def fitted_to(self, weight: Tensor) -> Self:
        """For a `weight` that engines run as one layer, or a stack of them."""
        return self

    def storable(self, steps: Tensor) -> Tensor:
        """The nearest positive steps that a file can hold, as float32."""
        return self.step_type.nearest(steps)

    def settled(self, grid: Grid) -> Grid:
        """With whatever ties the steps of an output to each other."""
        return grid

    def nearby(self, grid: Grid) -> Grid | None:
        """Further candidates, where settling `grid` has moved it off the best one."""
        return None

    def extent(self, low: Tensor, high: Tensor) -> Tensor:
        """What the rounding error of such a group is proportional to. May overwrite `high`."""
        return torch.maximum(-low, high)

    def group_width(self, in_features: int) -> int:
        return in_features if self.group_size == PER_CHANNEL else self.group_size

    def as_weight(self, codes: Tensor, grid: Grid) -> QuantizedWeight:
        steps, zeros = grid.steps.to(self.step_dtype), grid.zeros.to(self.zero_dtype)
        return self.holding(codes.mT, steps.mT, zeros.mT)

    def holding(self, codes: Tensor, steps: Tensor, zeros: Tensor) -> QuantizedWeight:
        """The tensors are `[out, in]` and `[out, groups]`."""
        return QuantizedWeight(
            codes, steps, zeros, self.bits, self.levels, self.global_scale, self.inputs
        )

    def blank(self, shape: torch.Size, device: torch.device) -> QuantizedWeight:
        """All bytes zero, for a weight or a stack of them that will be solved in pieces."""
        *stack, inputs, outputs = shape
        codes = torch.zeros(shape, dtype=torch.uint8, device=device)
        zeros = codes.new_zeros(*stack, inputs // self.group_width(inputs), outputs)
        return self.as_weight(codes, Grid(torch.zeros_like(zeros, dtype=self.step_dtype), zeros))

    def on_grid(self, weight: Tensor, steps: Tensor, zeros: Tensor) -> QuantizedWeight:
        """Round a `weight` `[out, in]` in its own type. `steps` and `zeros` are `[out, groups]`."""
        groups = weight.detach().unflatten(1, (steps.shape[1], -1))
        codes = self.nearest(groups / steps[..., None], zeros[..., None]).flatten(1)
        return self.holding(codes, steps, zeros.to(torch.uint8))

    def fold(self, weight: QuantizedWeight, divisors: Tensor) -> QuantizedWeight:
        """With each output divided by its entry in `divisors`, as nearly as steps can say so."""
        steps = self.storable(weight.steps.float() / divisors[..., None])
        return replace(weight, steps=steps.to(self.step_dtype))

    def fold_bounds(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor] | None:
        """For each output, the least and the most divisor under which its steps stay storable."""
        return None

    def exact_divisors(self, weight: QuantizedWeight, divisors: Tensor) -> Tensor:
        """Nearby ones that `fold` applies without rounding, where the scheme needs that."""
        return divisors

    def peaks(self, weight: QuantizedWeight) -> Tensor:
        """For each output, a bound on the magnitude of its weights."""
        return weight.steps.amax(-1).float() * self.largest_level
