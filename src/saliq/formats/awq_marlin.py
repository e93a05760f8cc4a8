"""AutoAWQ's `marlin`: symmetric codes in the order in which tensor cores consume them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from saliq.formats.awq_gemm import AutoAwq
from saliq.formats.bitstream import pack_nibbles, unpack_nibbles
from saliq.formats.format import (
    Names,
    Schemes,
)
from saliq.formats.layout import Layout, Shapes, Slot, Tensors, group_count, middle_zeros
from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight

# A tile's axes are [n // 64, n // 16 % 4, n // 8 % 2, n % 8] for output n,
# then [k // 16, k // 8 % 2, k // 2 % 4, k % 2] for input k. They are stored in this order.
_STORED_AXES = (4, 0, 3, 6, 1, 7, 2, 5)
_NATURAL_AXES = tuple(_STORED_AXES.index(axis) for axis in range(8))


def _tile_shape(outputs: int, inputs: int) -> tuple[int, ...]:
    return outputs // 64, 4, 2, 8, inputs // 16, 2, 4, 2


def _shuffled(steps: Tensor) -> Tensor:
    """Steps `[groups, out]` as they are stored. The shuffle is its own inverse."""
    groups = len(steps)
    tile = (4, 4, 2) if groups == 1 else (8, 8, 1)
    return steps.reshape(groups, -1, *tile).transpose(2, 3).reshape(groups, -1)


class Marlin(Layout):
    format = "awq-marlin"
    output_multiple = 64
    input_multiple = 16

    def obstacle(self, outputs: int, inputs: int, scheme: Scheme) -> str | None:
        if not scheme.symmetric:
            return "it has zero points, which only `saliq quantize --symmetric` avoids"
        return super().obstacle(outputs, inputs, scheme)

    def is_symmetric(self, parts: Names) -> bool:
        return True

    def slots(self, outputs: int, inputs: int, scheme: Scheme) -> dict[str, Slot]:
        return {
            "qweight": Slot((inputs // 16, 2 * outputs), torch.int32),
            "scales": Slot((group_count(inputs, scheme), outputs), torch.float16),
        }

    def size(self, shapes: Shapes, bits: int = 4) -> tuple[int, int, int]:
        tiles, words = shapes["qweight"]
        return words // 2, 16 * tiles, shapes["scales"][0]

    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        outputs, inputs = weight.codes.shape
        tiles = weight.codes.reshape(_tile_shape(outputs, inputs)).permute(_STORED_AXES)
        return {
            "qweight": pack_nibbles(tiles.reshape(inputs // 16, -1)),
            "scales": _shuffled(self.stored_steps(weight.steps).T).contiguous(),
        }

    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
        outputs, inputs, _ = self.size({part: tensor.shape for part, tensor in tensors.items()})
        shape = _tile_shape(outputs, inputs)
        tiles = unpack_nibbles(tensors["qweight"]).view([shape[axis] for axis in _STORED_AXES])
        codes = tiles.permute(_NATURAL_AXES).reshape(outputs, inputs)
        return QuantizedWeight(codes, *self.decode_grid(tensors, scheme))

    def decode_grid(self, tensors: Tensors, scheme: Scheme) -> tuple[Tensor, Tensor]:
        steps = _shuffled(tensors["scales"]).T
        return steps, middle_zeros(steps, scheme)


class AwqMarlin(AutoAwq):
    name, version, layout = "awq-marlin", "marlin", Marlin()
    transformers = replace(AutoAwq.transformers, refusal="It refuses the marlin layout.")

    def make_entry(
        self, scheme: Scheme, packed: Names, floats: Names, named: Schemes
    ) -> dict[str, Any]:
        return super().make_entry(scheme, packed, floats, named) | {"zero_point": False}
