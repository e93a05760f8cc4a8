"""Floats of a few bits, computed in float32 so that any device has them."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

_EXPONENT_BITS = 0x7F800000
_MANTISSA, _BIAS = 23, 127


def octave(values: Tensor) -> Tensor:
    """The largest power of two that is not above each magnitude."""
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def with_mantissa(values: Tensor, bits: int, least_octave: float = 0.0) -> Tensor:
    """Rounded half to even. Below `least_octave`, the spacing stays as it is there."""
    # Adding a number this much larger drops the unwanted bits.
    large = octave(values).clamp_(min=least_octave).mul_(1.5 * 2.0 ** (_MANTISSA - bits))
    return (values + large).sub_(large)


def global_scale_for(reach: float, largest: float) -> float:
    """The largest power of two that takes `reach` no further than `largest`.

    Such a factor changes no mantissa, so engines apply it without rounding, in any float type.
    """
    if not 0 < reach < math.inf:
        return 1.0
    return 2.0 ** min(max(math.floor(math.log2(largest / reach)), -60), 60)


@dataclass(frozen=True)
class Minifloat:
    """A sign, an exponent and a mantissa, with subnormals and without infinities."""

    bits: int
    mantissa: int
    least_exponent: int  # of a normal number
    largest: float

    def rounded(self, values: Tensor) -> Tensor:
        clamped = values.clamp(-self.largest, self.largest)
        return with_mantissa(clamped, self.mantissa, 2.0**self.least_exponent)

    def codes(self, values: Tensor) -> Tensor:
        """Of the nearest levels, as uint8."""
        levels = self.rounded(values)
        octaves = octave(levels).clamp_(min=2.0**self.least_exponent)
        exponents = (octaves.view(torch.int32) >> _MANTISSA) - (_BIAS + self.least_exponent)
        within = levels.abs().div_(octaves).mul_(1 << self.mantissa).to(torch.int32)
        signs = (levels < 0).to(torch.int32) << (self.bits - 1)
        return (signs + (exponents << self.mantissa) + within).to(torch.uint8)

    def levels(self, codes: Tensor) -> Tensor:
        # In the order of the codes' memory, which the solver keeps transposed.
        order = sorted(range(codes.ndim), key=codes.stride, reverse=True)
        indices = codes.permute(order).to(torch.int32, memory_format=torch.contiguous_format)
        found = _table(self, codes.device).index_select(0, indices.view(-1)).view(indices.shape)
        return found.movedim(tuple(range(codes.ndim)), tuple(order))


@functools.cache
def _table(kind: Minifloat, device: torch.device) -> Tensor:
    magnitudes = []
    for code in range(1 << (kind.bits - 1)):
        exponent, fraction = divmod(code, 1 << kind.mantissa)
        whole = fraction + (1 << kind.mantissa if exponent else 0)
        size = whole * 2.0 ** (max(exponent - 1, 0) + kind.least_exponent - kind.mantissa)
        magnitudes.append(size if size <= kind.largest else math.nan)
    levels = [*magnitudes, *(-size for size in magnitudes)]
    with torch.inference_mode(False):
        return torch.tensor(levels, dtype=torch.float32, device=device)


E2M1 = Minifloat(bits=4, mantissa=1, least_exponent=0, largest=6.0)
E4M3 = Minifloat(bits=8, mantissa=3, least_exponent=-6, largest=448.0)


def microscaling_steps(peaks: Tensor) -> Tensor:
    """MXFP4's usual powers of two, under which a group's peak is from 3.5 to 7 steps."""
    return octave(with_mantissa(peaks, E2M1.mantissa)).div_(4)
