"""How compressed-tensors stores a layer, which depends on its scheme.

In `pack-quantized`, signed values are stored plus half their range, which makes them our codes.
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from saliq.formats import bitstream, group_index
from saliq.formats.bitstream import WORD_BITS, words_for
from saliq.formats.byte_codes import ByteCodes
from saliq.formats.fp4 import Mxfp4Packed, Nvfp4Packed
from saliq.formats.layout import Layout, Shapes, Slot, Tensors, group_count, middle_zeros
from saliq.schemes import WIDTHS
from saliq.schemes.base import Scheme
from saliq.schemes.floats import Fp8, Fp8Block, Mxfp4, Nvfp4
from saliq.schemes.integer import Int8
from saliq.schemes.weight import QuantizedWeight

ZEROS_PART = "weight_zero_point"
SHAPE_PART = "weight_shape"
INDEX_PART = "weight_g_idx"  # Older releases wrote it, and none reads it any more.


class PackQuantized(Layout):
    format, name = "compressed-tensors", "pack-quantized"
    codes_part = "weight_packed"
    steps_part = "weight_scale"
    step_dtypes = (torch.float16, torch.bfloat16, torch.float32)
    widths = WIDTHS
    output_multiple = 1
    input_multiple = 8

    def slots(self, outputs: int, inputs: int, scheme: Scheme) -> dict[str, Slot]:
        groups = group_count(inputs, scheme)
        slots = {
            "weight_packed": Slot((outputs, words_for(inputs, scheme.bits)), torch.int32),
            "weight_scale": Slot((outputs, groups), torch.float16),
            SHAPE_PART: Slot((2,), torch.int64),
        }
        if not scheme.symmetric:
            slots[ZEROS_PART] = Slot((words_for(outputs, scheme.bits), groups), torch.int32)
        if scheme.is_reordered:
            slots[INDEX_PART] = Slot((inputs,), torch.int32)
        return slots

    def size(self, shapes: Shapes, bits: int = 4) -> tuple[int, int, int]:
        outputs, words = shapes["weight_packed"]
        return outputs, words * WORD_BITS // bits, shapes["weight_scale"][1]

    def bits_of(self, shapes: Shapes, stated_inputs: int | None) -> int | None:
        room = shapes["weight_packed"][1] * WORD_BITS
        return next((bits for bits in self.widths if (stated_inputs or 0) * bits == room), None)

    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        """Of a stack of experts, every tensor has their axis in front."""
        *stack, outputs, inputs = weight.codes.shape
        tensors = {
            "weight_packed": bitstream.pack(weight.codes, scheme.bits),
            "weight_scale": self.stored_steps(weight.steps).contiguous(),
            SHAPE_PART: torch.tensor([outputs, inputs]).repeat(*stack, 1),
        }
        if not scheme.symmetric:
            tensors[ZEROS_PART] = bitstream.pack(weight.zeros.mT, scheme.bits).mT.contiguous()
        return tensors

    def is_symmetric(self, parts: Collection[str]) -> bool:
        return ZEROS_PART not in parts

    def is_as_encoded(self, parts: Mapping[str, torch.dtype], scheme: Scheme) -> bool:
        written = {part: slot.dtype for part, slot in self.slots(1, 1, scheme).items()}
        return scheme.is_plain and parts == written

    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
        codes = bitstream.unpack(tensors["weight_packed"], scheme.bits)
        weight = scheme.holding(codes, *self.decode_grid(tensors, scheme))
        return group_index.sorted_by_group(weight, tensors.get(INDEX_PART))

    def decode_grid(self, tensors: Tensors, scheme: Scheme) -> tuple[Tensor, Tensor]:
        shapes = {part: tensor.shape for part, tensor in tensors.items()}
        outputs, inputs, _ = self.size(shapes, scheme.bits)
        if (stated := tensors[SHAPE_PART].tolist()) != [outputs, inputs]:
            raise ValueError(f"its weight_shape is {stated}, but its codes are {[outputs, inputs]}")
        steps = tensors["weight_scale"]
        if ZEROS_PART not in tensors:
            return steps, middle_zeros(steps, scheme)
        zeros = bitstream.unpack(tensors[ZEROS_PART].T.contiguous(), scheme.bits)
        return steps, zeros[:, :outputs].T


_PACK_QUANTIZED = PackQuantized()
_BY_SCHEME: dict[type[Scheme], Layout] = {
    **dict.fromkeys((Fp8, Fp8Block), ByteCodes("float-quantized", torch.float8_e4m3fn)),
    Int8: ByteCodes("int-quantized", torch.int8),
    Nvfp4: Nvfp4Packed(),
    Mxfp4: Mxfp4Packed(),
}


def layout_for(scheme: Scheme) -> Layout:
    return _BY_SCHEME.get(type(scheme), _PACK_QUANTIZED)


class AnyScheme(PackQuantized):
    """Each layer as its scheme has it. What is asked without a scheme is about integers."""

    def slots(self, outputs: int, inputs: int, scheme: Scheme) -> dict[str, Slot]:
        return layout_for(scheme).slots(outputs, inputs, scheme)

    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        return layout_for(scheme).encode(weight, scheme)

    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
        return layout_for(scheme).decode(tensors, scheme)

    def decode_grid(self, tensors: Tensors, scheme: Scheme) -> tuple[Tensor, Tensor]:
        return layout_for(scheme).decode_grid(tensors, scheme)

    def obstacle(self, outputs: int, inputs: int, scheme: Scheme) -> str | None:
        return layout_for(scheme).obstacle(outputs, inputs, scheme)
