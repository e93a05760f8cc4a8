"""compressed-tensors' `float-quantized` and `int-quantized`: `weight` has a byte for each code."""

import torch
from torch import Tensor

from saliq.formats.layout import Layout, Shapes, Slot, Tensors, group_count, middle_zeros
from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight

_NOT_A_NUMBER = 0x7F


class ByteCodes(Layout):
    """A step serves `Scheme.output_multiple` outputs, and the last block may be cut short."""

    format = "compressed-tensors"
    codes_part = "weight"
    steps_part = "weight_scale"
    step_dtypes = (torch.float16, torch.bfloat16, torch.float32)
    widths = (8,)
    output_multiple = 1

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name, self._dtype = name, dtype
        # Signed integers differ from our codes in their top bit.
        self._flip = 0 if dtype.is_floating_point else 0x80

    def slots(self, outputs: int, inputs: int, scheme: Scheme) -> dict[str, Slot]:
        blocks = -(-outputs // scheme.output_multiple), group_count(inputs, scheme)
        return {
            "weight": Slot((outputs, inputs), self._dtype),
            "weight_scale": Slot(blocks, torch.float16),
        }

    def size(self, shapes: Shapes, bits: int = 8) -> tuple[int, int, int]:
        outputs, inputs = shapes["weight"]
        return outputs, inputs, shapes["weight_scale"][1]

    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        steps = weight.steps[..., :: scheme.output_multiple, :]
        return {
            "weight": (weight.codes ^ self._flip).contiguous().view(self._dtype),
            "weight_scale": self.stored_steps(steps).contiguous(),
        }

    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
        codes = tensors["weight"].view(torch.uint8) ^ self._flip
        if scheme.elements and (codes & _NOT_A_NUMBER).max() == _NOT_A_NUMBER:
            raise ValueError("some of its weights are NaN")
        return scheme.holding(codes, *self.decode_grid(tensors, scheme))

    def decode_grid(self, tensors: Tensors, scheme: Scheme) -> tuple[Tensor, Tensor]:
        steps = tensors["weight_scale"].repeat_interleave(scheme.output_multiple, 0)
        steps = steps[: len(tensors["weight"])]
        return steps, middle_zeros(steps, scheme)
