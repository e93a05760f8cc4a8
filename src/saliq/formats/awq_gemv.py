"""AutoAWQ's `gemv` and `gemv_fast`, which are also llm-awq's v1 and v2.

Both pad each row's groups with zeros, to a length that suits their kernels.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from saliq.formats.awq_gemm import AutoAwq
from saliq.formats.bitstream import NIBBLES_PER_WORD, pack_nibbles, unpack_nibbles
from saliq.formats.format import (
    Rounding,
)
from saliq.formats.layout import Layout, Shapes, Slot, Tensors, group_count
from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight

_KERNEL_GROUP = 128


class Padded(Layout):
    groups_axis: int

    def obstacle(self, outputs: int, inputs: int, scheme: Scheme) -> str | None:
        width = scheme.group_width(inputs)
        if width < _KERNEL_GROUP and width not in (32, 64):
            return f"its groups hold {width} inputs, and not 32, 64, or 128 and more"
        return super().obstacle(outputs, inputs, scheme)

    def count_groups(self, steps: Tensor) -> int:
        """The groups of stored `steps` that come before the padding."""
        used = (steps != 0).any(dim=1 - self.groups_axis).nonzero()
        return int(used[-1]) + 1 if len(used) else 0

    def _padded_groups(self, inputs: int, scheme: Scheme) -> int:
        unit = NIBBLES_PER_WORD * max(1, _KERNEL_GROUP // scheme.group_width(inputs))
        return -(-group_count(inputs, scheme) // unit) * unit

    def _pad(self, grid: Tensor, inputs: int, scheme: Scheme) -> Tensor:
        return pad(grid, (0, self._padded_groups(inputs, scheme) - grid.shape[1])).contiguous()


class Gemv(Padded):
    """Eight neighbouring inputs in each int32."""

    format = "awq-gemv"
    groups_axis = 1
    input_multiple = 8

    def slots(self, outputs: int, inputs: int, scheme: Scheme) -> dict[str, Slot]:
        groups = self._padded_groups(inputs, scheme)
        return {
            "qweight": Slot((outputs, inputs // NIBBLES_PER_WORD), torch.int32),
            "qzeros": Slot((outputs, groups // NIBBLES_PER_WORD), torch.int32),
            "scales": Slot((outputs, groups), torch.float16),
        }

    def size(self, shapes: Shapes, bits: int = 4) -> tuple[int, int, int]:
        outputs, words = shapes["qweight"]
        return outputs, words * NIBBLES_PER_WORD, shapes["scales"][1]

    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        return {
            "qweight": pack_nibbles(weight.codes),
            "qzeros": pack_nibbles(self._pad(weight.zeros, weight.in_features, scheme)),
            "scales": self._pad(self.stored_steps(weight.steps), weight.in_features, scheme),
        }

    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
        codes = unpack_nibbles(tensors["qweight"])
        return QuantizedWeight(codes, *self.decode_grid(tensors, scheme))

    def decode_grid(self, tensors: Tensors, scheme: Scheme) -> tuple[Tensor, Tensor]:
        groups = group_count(tensors["qweight"].shape[1] * NIBBLES_PER_WORD, scheme)
        return tensors["scales"][:, :groups], unpack_nibbles(tensors["qzeros"])[:, :groups]


class GemvFast(Padded):
    """Tiles of 4 outputs by 64 inputs in int16, and zero points multiplied by their steps."""

    format = "awq-gemv-fast"
    zeros_part = "qzeros"
    groups_axis = 0
    input_multiple = 64

    def slots(self, outputs: int, inputs: int, scheme: Scheme) -> dict[str, Slot]:
        grid = Slot((self._padded_groups(inputs, scheme), outputs), torch.float16)
        codes = Slot((outputs // 4, inputs), torch.int16)
        return {"qweight": codes, self.zeros_part: grid, "scales": grid}

    def size(self, shapes: Shapes, bits: int = 4) -> tuple[int, int, int]:
        tiles, inputs = shapes["qweight"]
        return 4 * tiles, inputs, shapes["scales"][0]

    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        outputs, inputs = weight.codes.shape
        # [output // 4, output % 4, input // 64, half of the tile, nibble, input % 8]
        tiles = weight.codes.reshape(outputs // 4, 4, inputs // 64, 2, 4, 8)
        ordered = tiles.permute(0, 2, 1, 3, 5, 4).reshape(outputs // 4, -1)
        steps = self._pad(self.stored_steps(weight.steps), inputs, scheme)
        offsets = -(steps.float() * self._pad(weight.zeros, inputs, scheme))
        return {
            "qweight": pack_nibbles(ordered, torch.int16),
            self.zeros_part: offsets.to(steps.dtype).T.contiguous(),
            "scales": steps.T.contiguous(),
        }

    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
        tiles, inputs = tensors["qweight"].shape
        ordered = unpack_nibbles(tensors["qweight"]).view(tiles, inputs // 64, 4, 2, 8, 4)
        codes = ordered.permute(0, 2, 1, 3, 5, 4).reshape(4 * tiles, inputs)
        return QuantizedWeight(codes, *self.decode_grid(tensors, scheme))

    def decode_grid(self, tensors: Tensors, scheme: Scheme) -> tuple[Tensor, Tensor]:
        groups = group_count(tensors["qweight"].shape[1], scheme)
        steps, offsets = tensors["scales"][:groups].T, tensors[self.zeros_part][:groups].T
        # Under a step of zero, every zero point means the same.
        zeros = torch.where(steps == 0, scheme.middle_code, -offsets.float() / steps.float())
        whole = zeros.round()
        # Rounding to bfloat16 moves a zero point by 0.06 at most.
        fits = ((zeros - whole).abs() < 0.125) & (whole >= 0) & (whole <= scheme.max_code)
        if not fits.all():
            raise ValueError(f"its {self.zeros_part} are not whole zero points times its scales")
        return steps, whole.to(torch.uint8)


class AwqGemv(AutoAwq):
    name, version, layout = "awq-gemv", "gemv", Gemv()
    transformers = replace(AutoAwq.transformers, needs_gpu=True)


class AwqGemvFast(AutoAwq):
    name, version, layout = "awq-gemv-fast", "gemv_fast", GemvFast()
    transformers = AwqGemv.transformers

    def has_offsets(self, scheme: Scheme) -> bool:
        return True

    def rounding_notes(self, rounding: Rounding) -> list[str]:
        if not rounding.offset_error:
            return []
        return [
            "Zero points are stored times their steps. saliq recovers them exactly; kernels "
            f"that use them so are off by up to {rounding.offset_error:.2g} of a step."
        ]
