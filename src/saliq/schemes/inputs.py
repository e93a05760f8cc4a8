"""How an engine rounds a linear's inputs, anew at each call."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from saliq.schemes import PER_CHANNEL
from saliq.schemes.minifloat import (
    E2M1,
    E4M3,
    Minifloat,
    global_scale_for,
    microscaling_steps,
    with_mantissa,
)

PER_TOKEN = PER_CHANNEL
_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class InputScheme(ABC):
    """`group_size` consecutive inputs of a token share a step, which follows from their peak."""

    group_size: int = PER_TOKEN
    # One layer's, from its calibration. Until it is known, steps have no limits.
    global_scale: float | None = field(default=None, compare=False)

    elements: ClassVar[Minifloat | None] = None
    has_global_scale: ClassVar[bool] = False

    @property
    def bits(self) -> int:
        return self.elements.bits if self.elements else 8

    @abstractmethod
    def steps(self, peaks: Tensor) -> Tensor: ...

    def reaching(self, reach: float) -> Self:
        """For a layer whose inputs must not be clipped below `reach`."""
        return self

    def group_width(self, channels: int) -> int:
        return channels if self.group_size == PER_TOKEN else self.group_size

    def divisors(self, peaks: Tensor) -> Tensor:
        """The steps, none of which is zero."""
        return self.steps(peaks).clamp_(min=_TINY)

    def rounded(self, inputs: Tensor) -> Tensor:
        """`[..., in]`, in float32."""
        width = self.group_width(inputs.shape[-1])
        groups = inputs.float().unflatten(-1, (inputs.shape[-1] // width, width))
        steps = self.divisors(groups.abs().amax(-1, keepdim=True))
        if self.elements:
            levels = self.elements.rounded(groups / steps)
        else:
            levels = (groups / steps).round_().clamp_(-128, 127)
        return levels.mul_(steps).flatten(-2)


@dataclass(frozen=True)
class Int8Inputs(InputScheme):
    def steps(self, peaks: Tensor) -> Tensor:
        return peaks / 127.5


@dataclass(frozen=True)
class Fp8Inputs(InputScheme):
    elements = E4M3

    def steps(self, peaks: Tensor) -> Tensor:
        return peaks / E4M3.largest


@dataclass(frozen=True)
class Nvfp4Inputs(InputScheme):
    group_size: int = 16

    elements = E2M1
    has_global_scale = True

    def steps(self, peaks: Tensor) -> Tensor:
        if self.global_scale is None:
            return with_mantissa(peaks / E2M1.largest, E4M3.mantissa)
        return E4M3.rounded(peaks / E2M1.largest * self.global_scale).div_(self.global_scale)

    def reaching(self, reach: float) -> Self:
        return replace(self, global_scale=global_scale_for(reach, E2M1.largest * E4M3.largest))


@dataclass(frozen=True)
class Mxfp4Inputs(InputScheme):
    group_size: int = 32

    elements = E2M1

    def steps(self, peaks: Tensor) -> Tensor:
        return microscaling_steps(peaks)
