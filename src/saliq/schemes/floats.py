"""Levels that are small floats: FP8 by channel or by block, NVFP4 and MXFP4."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from saliq.schemes import PER_CHANNEL
from saliq.schemes.base import Grid, Scheme, StepType
from saliq.schemes.minifloat import E2M1, E4M3, Minifloat, global_scale_for, microscaling_steps
from saliq.schemes.weight import FloatLevels, QuantizedWeight

FP8_BLOCK = 128
# Room for what channel scales and error feedback add: above the peak, and above the typical weight.
_OVER_PEAK, _OVER_TYPICAL = 2.0, 256.0


@functools.cache
def on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


def _reach(weight: Tensor) -> float:
    """The largest weight that a layer's grid should hold."""
    peak = torch.linalg.vector_norm(weight, torch.inf)
    # A sample will do, and needs no float32 copy of a stack of experts.
    typical = weight[..., :: weight.shape[-1] // 64 | 1].float().square().mean().sqrt()
    return max(_OVER_PEAK * float(peak), _OVER_TYPICAL * float(typical))


@dataclass(frozen=True)
class FloatScheme(Scheme):
    """Codes are the floats' own bits. There are no zero points."""

    symmetric: bool = True

    elements: ClassVar[Minifloat]
    # The factors on plain rounding's step that are tried.
    stretches: ClassVar[tuple[float, ...]] = (1.0,)
    has_fused_loops = True

    @property
    def largest_level(self) -> float:
        return self.elements.largest

    def nearest(self, in_steps: Tensor, zeros: Tensor) -> Tensor:
        return self.elements.codes(in_steps.float())

    def fold_bounds(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        low, high = weight.steps.float().aminmax(dim=-1)
        return high / self.step_type.most, low / self.step_type.least

    def plain_steps(self, peaks: Tensor) -> Tensor:
        return peaks / self.largest_level

    def _grid(self, steps: Tensor) -> Grid:
        steps = self.storable(steps)
        return Grid(steps, torch.zeros_like(steps))

    def spanning(self, low: Tensor, high: Tensor) -> Grid:
        return self._grid(self.plain_steps(self.extent(low, high)))

    def candidates(self, low: Tensor, high: Tensor) -> Grid:
        stretches = on_device(self.stretches, low.device).view(-1, *[1] * low.ndim)
        return self._grid(self.plain_steps(self.extent(low, high)) * stretches)


@dataclass(frozen=True)
class Fp8(FloatScheme):
    """E4M3, with a step for each output."""

    bits: int = 8
    group_size: int = PER_CHANNEL

    elements = E4M3
    levels = FloatLevels(E4M3)
    # Levels repeat in each octave, so these place a row's largest weights in every way.
    stretches = tuple(2 ** (count / 8) for count in range(8))
    step_dtype = torch.float16
    gains_from_scales = False


@dataclass(frozen=True)
class Fp8Block(FloatScheme):
    """E4M3, with a step for each block of 128 by 128.

    Steps are powers of two, which alone survive vLLM's rounding them again for DeepGEMM. Such a
    step moves only the ends of E4M3's 18 octaves, so all of a layer's blocks take the same one.
    """

    bits: int = 8
    group_size: int = FP8_BLOCK

    elements = E4M3
    levels = FloatLevels(E4M3)
    step_dtype = torch.float16
    gains_from_scales = False
    folds_octaves = True
    output_multiple = FP8_BLOCK

    @property
    def step_type(self) -> StepType:
        return StepType(1 / self.global_scale, 1 / self.global_scale, mantissa=0)

    def fitted_to(self, weight: Tensor) -> Self:
        scale = global_scale_for(_reach(weight), E4M3.largest)
        return replace(self, global_scale=min(max(scale, 2.0**-15), 2.0**24))  # float16's range


@dataclass(frozen=True)
class Fp4(FloatScheme):
    """E2M1. Its steps are too coarse to take up any fold but by a power of two."""

    elements = E2M1
    levels = FloatLevels(E2M1)
    step_dtype = torch.bfloat16
    folds_octaves = True


@dataclass(frozen=True)
class Nvfp4(Fp4):
    """Steps are E4M3 over the layer's global scale. Marlin takes subnormal ones for zero."""

    group_size: int = 16

    # Every step that E4M3 has, from where the peak is clipped by a sixth to where it is 3.5 steps.
    stretches = tuple(2 ** (count / 11) for count in range(-3, 9))
    noise = 0.0016

    @property
    def step_type(self) -> StepType:
        least, most = 2.0**E4M3.least_exponent, E4M3.largest
        return StepType(least / self.global_scale, most / self.global_scale, E4M3.mantissa)

    def fitted_to(self, weight: Tensor) -> Self:
        largest = E2M1.largest * E4M3.largest
        return replace(self, global_scale=global_scale_for(_reach(weight), largest))


@dataclass(frozen=True)
class Mxfp4(Fp4):
    """Steps are powers of two (E8M0)."""

    group_size: int = 32

    stretches = (1.0, 0.5, 2.0)
    noise = 0.0022

    @property
    def step_type(self) -> StepType:
        """Within what a float16 engine can hold."""
        return StepType(2.0**-23, 2.0**13, mantissa=0)

    def plain_steps(self, peaks: Tensor) -> Tensor:
        return microscaling_steps(peaks)
