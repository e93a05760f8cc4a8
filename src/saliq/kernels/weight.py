"""A quantized weight, packed for the kernels of one device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from saliq.kernels import bit_widths, layouts, records
from saliq.kernels.cpu import huge_pages
from saliq.kernels.layouts import INTERLEAVED, PANEL
from saliq.schemes.inputs import InputScheme
from saliq.schemes.weight import FloatLevels, QuantizedWeight


@dataclass(frozen=True)
class KernelWeight:
    """What `linear` multiplies by. Only `layout` says what the tensors hold."""

    tensors: tuple[Tensor, ...]
    layout: str
    out_features: int
    in_features: int
    group_width: int
    inputs: InputScheme | None = None  # how they are rounded

    @property
    def description(self) -> tuple[str, int, int, int]:
        """The fields between the tensors and the inputs, in order."""
        return self.layout, self.out_features, self.in_features, self.group_width

    @property
    def kind(self) -> tuple[object, ...]:
        """Weights of one kind can be multiplied as one."""
        rounding = self.inputs, self.inputs and self.inputs.global_scale
        return self.layout, self.in_features, self.group_width, self.step_dtype, *rounding

    @property
    def step_dtype(self) -> torch.dtype:
        found = records.LAYOUTS.get(self.layout)
        return found.step_dtype if found else self.tensors[1].dtype

    @property
    def bits(self) -> int:
        return bits_of(self.layout)

    def restore(self) -> QuantizedWeight:
        """The weight that was prepared, exactly."""
        if self.layout == INTERLEAVED:
            padded = layouts.unpack_interleaved(self.tensors, self.in_features)
        elif self.layout in bit_widths.BITS:
            padded = bit_widths.unpack(self.tensors, self.in_features, self.bits)
        else:
            layout = records.LAYOUTS[self.layout]
            padded = records.unpack(layout, self.tensors, self.in_features, self.group_width)
        return replace(padded.rows(slice(self.out_features)), inputs=self.inputs)

    def outputs(self, start: int, stop: int) -> "KernelWeight":
        """A view of some outputs. `start` is a multiple of 64."""
        stop = min(stop, self.out_features)
        tensors = tuple(tensor[start // PANEL : -(-stop // PANEL)] for tensor in self.tensors)
        return replace(self, tensors=tensors, out_features=stop - start)


def bits_of(layout: str) -> int:
    found = records.LAYOUTS.get(layout)
    return found.bits if found else bit_widths.BITS.get(layout, 4)


def prepare(weight: QuantizedWeight, device: torch.device) -> KernelWeight:
    """Pack `weight` on `device`, in the layout that its fastest kernels read."""
    if weight.bits > 4 and weight.bits not in bit_widths.LAYOUTS:
        raise ValueError(f"The kernels hold codes of 8 or at most 6 bits, not {weight.bits}.")
    moved = weight.mapped(lambda tensor: tensor.to(device))
    is_plain = weight.inputs is None and not isinstance(weight.levels, FloatLevels)
    if (moved.codes.is_cuda or not is_plain) and records.can_hold(moved):
        return prepare_records(moved)
    if not is_plain:
        raise ValueError(
            "The kernels take small floats and rounded inputs only in groups that 8 divides."
        )
    if layout := bit_widths.LAYOUTS.get(weight.bits):
        return KernelWeight(bit_widths.pack(moved), layout, *_shape(moved))
    return KernelWeight(layouts.pack_interleaved(moved), INTERLEAVED, *_shape(moved))


def prepare_records(weight: QuantizedWeight) -> KernelWeight:
    layout, tensors = records.pack(weight)
    return KernelWeight(tensors, layout.name, *_shape(weight), weight.inputs)


def _shape(weight: QuantizedWeight) -> tuple[int, int, int]:
    return weight.out_features, weight.in_features, weight.group_width


def _concatenated(weights: Sequence[KernelWeight]) -> tuple[Tensor, ...]:
    return tuple(map(huge_pages.concatenate, zip(*(w.tensors for w in weights), strict=True)))


def join(weights: Sequence[KernelWeight]) -> KernelWeight | None:
    """A copy with the outputs of `weights` in turn, or `None` if they do not fit together."""
    kinds = {(weight.kind, weight.tensors[0].device) for weight in weights}
    if len(kinds) != 1 or any(weight.out_features % PANEL for weight in weights[:-1]):
        return None
    outputs = sum(weight.out_features for weight in weights)
    return replace(weights[0], tensors=_concatenated(weights), out_features=outputs)


@dataclass(frozen=True)
class WeightStack:
    """The weights of several experts, of one shape. `stack[i]` is a view of one."""

    joined: KernelWeight  # one expert's shape, with every expert's panels in turn
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, expert: int) -> KernelWeight:
        tensors = (t.unflatten(0, (self.count, -1))[expert] for t in self.joined.tensors)
        return replace(self.joined, tensors=tuple(tensors))


def stack(weights: Sequence[KernelWeight]) -> WeightStack:
    """Copy `weights` into one stack. To hold them once, keep its views in place of them."""
    if len({(weight.kind, weight.out_features) for weight in weights}) != 1:
        raise ValueError("A stack needs at least one weight, and all of one shape and layout.")
    return WeightStack(replace(weights[0], tensors=_concatenated(weights)), len(weights))
