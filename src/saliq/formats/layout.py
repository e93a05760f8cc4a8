"""What every way of storing a layer has in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from saliq.formats import bitstream
from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight

Shapes = Mapping[str, tuple[int, ...]]
Tensors = Mapping[str, Tensor]


class Slot(NamedTuple):
    """One stored tensor. Where `dtype` is a float, files may hold any float."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Layout(ABC):
    """A layer's tensors are keyed by the last part of their names, such as `qweight`."""

    format: str
    name: str  # where its format has several
    codes_part = "qweight"
    steps_part = "scales"
    # The types in which steps can be written. Others become the first.
    step_dtypes: tuple[torch.dtype, ...] = (torch.float16,)
    widths: tuple[int, ...] = (4,)
    # At 4 bits. Where one is above 1, the values along that axis must fill whole words.
    output_multiple = 8
    input_multiple = 1

    @abstractmethod
    def slots(self, outputs: int, inputs: int, scheme: Scheme) -> dict[str, Slot]: ...

    @abstractmethod
    def size(self, shapes: Shapes, bits: int = 4) -> tuple[int, int, int]:
        """Outputs, inputs and groups, by the shapes of codes and steps. Padding counts too."""

    def bits_of(self, shapes: Shapes, stated_inputs: int | None) -> int | None:
        """A layer's width, if its tensors tell. Some layouts state the inputs in a tensor."""
        return self.widths[0]

    @abstractmethod
    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]: ...

    @abstractmethod
    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight: ...

    @abstractmethod
    def decode_grid(self, tensors: Tensors, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """Steps and zero points `[out, groups]`, without the cost of unpacking the codes."""

    def is_symmetric(self, parts: Collection[str]) -> bool | None:
        """Whether a layer with these parts has no zero points, if that shows."""
        return None

    def is_as_encoded(self, parts: Mapping[str, torch.dtype], scheme: Scheme) -> bool:
        """Whether decoding a layer with these parts and encoding it is sure to change nothing."""
        return False

    def obstacle(self, outputs: int, inputs: int, scheme: Scheme) -> str | None:
        """Why a layer of this size cannot be stored, if it cannot."""
        if scheme.bits not in self.widths:
            return f"it has {scheme.bits} bits"
        needs = (
            (outputs, "outputs", _at_width(self.output_multiple, scheme.bits)),
            (inputs, "inputs", _at_width(self.input_multiple, scheme.bits)),
            (inputs, "inputs", scheme.group_width(inputs)),
        )
        for count, what, multiple in needs:
            if count % multiple:
                return f"its {count} {what} are not a multiple of {multiple}"
        return None

    def stored_bytes(self, outputs: int, inputs: int, scheme: Scheme) -> int:
        slots = self.slots(outputs, inputs, scheme).values()
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in slots)

    def stored_steps(self, steps: Tensor) -> Tensor:
        return steps if steps.dtype in self.step_dtypes else steps.to(self.step_dtypes[0])


def _at_width(multiple: int, bits: int) -> int:
    return 1 if multiple == 1 else math.lcm(multiple, bitstream.whole_words(bits))


def group_count(inputs: int, scheme: Scheme) -> int:
    return inputs // scheme.group_width(inputs)


def middle_zeros(steps: Tensor, scheme: Scheme) -> Tensor:
    """The zero points of a layout that stores none."""
    return torch.full_like(steps, 0 if scheme.elements else scheme.middle_code, dtype=torch.uint8)
