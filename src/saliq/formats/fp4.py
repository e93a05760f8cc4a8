"""compressed-tensors' NVFP4 and MXFP4: two codes in a byte, and a byte for each step."""

import math
from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from saliq.formats import bitstream
from saliq.formats.layout import Layout, Shapes, Slot, Tensors, group_count, middle_zeros
from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight

GLOBAL_PART, INPUT_GLOBAL_PART = "weight_global_scale", "input_global_scale"
_EXPONENT_BIAS = 127


class _Fp4(Layout):
    format = "compressed-tensors"
    codes_part = "weight_packed"
    steps_part = "weight_scale"
    output_multiple = 1

    @abstractmethod
    def _stored_steps(self, weight: QuantizedWeight) -> Tensor: ...

    @abstractmethod
    def _steps(self, tensors: Tensors) -> Tensor: ...

    def slots(self, outputs: int, inputs: int, scheme: Scheme) -> dict[str, Slot]:
        return {
            "weight_packed": Slot((outputs, inputs // 2), torch.uint8),
            "weight_scale": Slot((outputs, group_count(inputs, scheme)), self.step_dtypes[0]),
        }

    def size(self, shapes: Shapes, bits: int = 4) -> tuple[int, int, int]:
        outputs, pairs = shapes["weight_packed"]
        return outputs, 2 * pairs, shapes["weight_scale"][1]

    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        return {
            "weight_packed": bitstream.pack_nibbles(weight.codes, torch.uint8),
            "weight_scale": self._stored_steps(weight).contiguous(),
        }

    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
        codes = bitstream.unpack_nibbles(tensors["weight_packed"])
        return scheme.holding(codes, *self.decode_grid(tensors, scheme))

    def decode_grid(self, tensors: Tensors, scheme: Scheme) -> tuple[Tensor, Tensor]:
        if not (steps := self._steps(tensors)).isfinite().all():
            raise ValueError("some of its steps are not finite")
        return steps, middle_zeros(steps, scheme)


def _global_scale(tensors: Tensors, part: str) -> float:
    if not 0 < (scale := float(tensors[part])) < math.inf:
        raise ValueError(f"its {part} is {scale}")
    return scale


def _has_input_scale(scheme: Scheme) -> bool:
    return scheme.inputs is not None and scheme.inputs.has_global_scale


class Nvfp4Packed(_Fp4):
    """The global scales divide."""

    name = "nvfp4-pack-quantized"
    step_dtypes = (torch.float8_e4m3fn,)

    def _stored_steps(self, weight: QuantizedWeight) -> Tensor:
        return (weight.steps.float() * weight.global_scale).to(torch.float8_e4m3fn)

    def _steps(self, tensors: Tensors) -> Tensor:
        return tensors["weight_scale"].float() / _global_scale(tensors, GLOBAL_PART)

    def slots(self, outputs: int, inputs: int, scheme: Scheme) -> dict[str, Slot]:
        parts = [GLOBAL_PART, INPUT_GLOBAL_PART] if _has_input_scale(scheme) else [GLOBAL_PART]
        scales = dict.fromkeys(parts, Slot((1,), torch.float32))
        return super().slots(outputs, inputs, scheme) | scales

    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        scales = {GLOBAL_PART: weight.global_scale}
        if _has_input_scale(scheme):
            assert weight.inputs is not None and weight.inputs.global_scale is not None
            scales[INPUT_GLOBAL_PART] = weight.inputs.global_scale
        shape = (*weight.codes.shape[:-2], 1)
        return super().encode(weight, scheme) | {
            part: weight.codes.new_full(shape, scale, dtype=torch.float32)
            for part, scale in scales.items()
        }

    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
        inputs = scheme.inputs
        if inputs is not None and inputs.has_global_scale:
            inputs = replace(inputs, global_scale=_global_scale(tensors, INPUT_GLOBAL_PART))
        scale = _global_scale(tensors, GLOBAL_PART)
        return super().decode(tensors, replace(scheme, global_scale=scale, inputs=inputs))


class Mxfp4Packed(_Fp4):
    """A step is stored as its exponent."""

    name = "mxfp4-pack-quantized"
    step_dtypes = (torch.uint8,)

    def _stored_steps(self, weight: QuantizedWeight) -> Tensor:
        exponents = torch.frexp(weight.steps.float()).exponent
        return (exponents + (_EXPONENT_BIAS - 1)).to(torch.uint8)

    def _steps(self, tensors: Tensors) -> Tensor:
        return tensors["weight_scale"].view(torch.float8_e8m0fnu).float()
