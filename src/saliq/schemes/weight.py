"""The one quantized weight type: formats encode it, and kernels multiply by it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from saliq.schemes.inputs import InputScheme
from saliq.schemes.minifloat import Minifloat


def integer_levels(codes: Tensor, zeros: Tensor) -> Tensor:
    return codes.to(torch.float32).sub_(zeros)


@dataclass(frozen=True)
class FloatLevels:
    """Codes are a small float's own bits."""

    elements: Minifloat

    def __call__(self, codes: Tensor, zeros: Tensor) -> Tensor:
        return self.elements.levels(codes)


@dataclass(frozen=True)
class QuantizedWeight:
    """`weight[n, k] = levels(codes[n, k], zeros[n, j]) * steps[n, j]`; `j = k // group_width`.

    The tensors may be strided views. A stack of experts has one more axis, in front.
    """

    codes: Tensor  # uint8 [out, in]
    steps: Tensor  # of any float type, [out, groups]
    zeros: Tensor  # uint8, or float32 if they are fractions, [out, groups]
    bits: int = 4
    levels: Callable[[Tensor, Tensor], Tensor] = integer_levels  # its scheme's
    global_scale: float = 1.0  # NVFP4's files hold the steps times this
    inputs: InputScheme | None = None  # how they are rounded before they meet this weight
    order: Tensor | None = None  # the input that each column of codes is for, if not its own

    @classmethod
    def joined(cls, parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """With the outputs of all `parts`."""
        if len(parts) == 1:
            return parts[0]
        fields = zip(*(part.tensors for part in parts), strict=True)
        codes, steps, zeros = (torch.cat([t.mT for t in tensors], -1).mT for tensors in fields)
        return replace(parts[0], codes=codes, steps=steps, zeros=zeros)

    @property
    def out_features(self) -> int:
        return self.codes.shape[-2]

    @property
    def in_features(self) -> int:
        return self.codes.shape[-1]

    @property
    def group_width(self) -> int:
        return self.in_features // self.steps.shape[-1]

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes, self.steps, self.zeros

    def dequantize(self) -> Tensor:
        """The weight `[out, in]` in float32, which holds it exactly."""
        codes = self.codes.unflatten(-1, (-1, self.group_width))
        values = self.levels(codes, self.zeros[..., None]).mul_(self.steps[..., None]).flatten(-2)
        return values if self.order is None else values[..., self.order.argsort().to(values.device)]

    def copy_(self, other: "QuantizedWeight") -> None:
        for place, values in zip(self.tensors, other.tensors, strict=True):
            place.copy_(values)

    def rows(self, rows: slice | Tensor) -> "QuantizedWeight":
        return self.mapped(lambda tensor: tensor[..., rows, :])

    def expert(self, index: int | slice) -> "QuantizedWeight":
        return self.mapped(lambda tensor: tensor[index])

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """With the same `change` made to codes, steps and zero points."""
        codes, steps, zeros = map(change, self.tensors)
        return replace(self, codes=codes, steps=steps, zeros=zeros)
