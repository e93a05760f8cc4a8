"""A quantized checkpoint in any format that saliq reads. Its tensors say which."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from saliq.conversion.locating import Location, locate
from saliq.core.errors import ModelError
from saliq.core.scheme import PER_CHANNEL, Scheme
from saliq.core.weight import QuantizedWeight
from saliq.formats import awq_gemm, gptq
from saliq.formats.awq_gemv import Padded
from saliq.formats.compressed_tensors import SHAPE_PART, ZEROS_PART
from saliq.formats.entries import LEGACY_FILES, Declared, UnknownFormatError, parse_entry
from saliq.formats.layout import Layout, Slot
from saliq.formats.recognition import LAYOUTS, PARTS, TELLING_PARTS, recognise
from saliq.models.checkpoint import Checkpoint
from saliq.models.weight_files import TensorInfo

Parts = dict[str, TensorInfo]
_PADDED_SAMPLE = 16


@dataclass(frozen=True)
class _Size:
    outputs: int
    inputs: int
    groups: int
    bits: int


def _packed_parts(checkpoint: Checkpoint) -> dict[str, Parts]:
    found: dict[str, Parts] = defaultdict(dict)
    for key, info in checkpoint.tensors.items():
        layer, _, part = key.rpartition(".")
        if layer and part in PARTS:
            found[layer][part] = info
    return {name: parts for name, parts in found.items() if parts.keys() & TELLING_PARTS}


def _describe(slot: Slot | TensorInfo) -> str:
    return f"{slot.dtype} {list(slot.shape)}"


def _fits(info: TensorInfo, slot: Slot) -> bool:
    if slot.dtype.is_floating_point:
        typed = info.dtype.is_floating_point and info.dtype.itemsize > 1
    elif len(slot.shape) == 1:  # Writers differ on the width of `g_idx` and `weight_shape`.
        typed = info.dtype in (torch.int32, torch.int64)
    else:
        typed = info.dtype == slot.dtype
    return typed and info.shape == slot.shape


class PackedCheckpoint:
    """Opening checks every packed tensor's shape and type. Layers go by their stored names.

    `schemes` has each layer's, and `scheme` is that of most weights. All have one group size.
    """

    def __init__(
        self, location: Location, checkpoint: Checkpoint, declared: Declared | None
    ) -> None:
        self.location = location
        self.folder = location.folder
        self.checkpoint = checkpoint
        self._origin = location.file or location.folder
        self._parts = _packed_parts(checkpoint)
        self.layout = self._choose_layout(declared)
        self.format = self.layout.format
        # A file that was named need not be the one that its folder's configuration is about.
        is_unrelated = declared and location.file and declared.format != self.format
        self.declared = None if is_unrelated else declared
        stated = self._stated_inputs()
        sizes = {layer: self._size(layer, stated.get(layer)) for layer in self._parts}
        self.layers = {layer: (size.outputs, size.inputs) for layer, size in sizes.items()}
        self.schemes = self._schemes(sizes)
        weights: Counter[Scheme] = Counter()
        for layer, (outputs, inputs) in self.layers.items():
            weights[self.schemes[layer]] += outputs * inputs
        self.scheme = max(weights, key=lambda scheme: (weights[scheme], scheme.bits))
        for layer in self.layers:
            self._check_layer(layer)
        self.packed_keys = {f"{name}.{part}" for name in self._parts for part in self._parts[name]}
        self.float_keys = [key for key in checkpoint.tensors if key not in self.packed_keys]

    @property
    def widths(self) -> dict[int, int]:
        """The number of layers that have each."""
        return dict(sorted(Counter(scheme.bits for scheme in self.schemes.values()).items()))

    def parts(self, layer: str) -> Parts:
        return self._parts[layer]

    def read(self, layer: str, device: torch.device | str = "cpu") -> QuantizedWeight:
        stored = self._stored(layer)
        return self.decode(layer, {part: t.to(device, copy=True) for part, t in stored.items()})

    def decode(self, layer: str, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
        with self._reading(layer, tensors):
            return self.layout.decode(tensors, self.schemes[layer])

    def read_grid(self, layer: str) -> tuple[Tensor, Tensor]:
        """A layer's steps and zero points."""
        tensors = self._stored(layer)
        with self._reading(layer, tensors):
            return self.layout.decode_grid(tensors, self.schemes[layer])

    def read_encoded(self, layer: str) -> dict[str, Tensor]:
        """A layer's tensors as they are stored, once its grid has been checked."""
        tensors = self._stored(layer)
        with self._reading(layer, tensors):
            self.layout.decode_grid(tensors, self.schemes[layer])
        return tensors

    def contradictions(self) -> list[str]:
        """What the configuration declares, but the tensors do not bear out."""
        if (declared := self.declared) is None:
            return []
        found = []
        # transformers has one name for all of llm-awq's generations.
        if declared.format not in (self.format, "llm-awq"):
            found.append(f"the format {declared.format}, but the tensors are {self.format}")
        if declared.group_size not in (None, self.scheme.group_size):
            found.append(
                f"the group size {declared.group_size}, "
                f"but the tensors have the group size {self.scheme.group_size}"
            )
        for scheme in dict.fromkeys(self.schemes.values()):
            if (symmetric := declared.widths.get(scheme.bits)) is None:
                listed = " and ".join(map(str, sorted(declared.widths)))
                found.append(f"the bit width {listed}, but there are tensors of {scheme.bits} bits")
            elif self.format == "compressed-tensors" and symmetric != scheme.symmetric:
                found.append(f"symmetric: {symmetric}, but the tensors say otherwise")
        return [f"{self.location.entry_file} declares {text}." for text in found]

    def _stored(self, layer: str) -> dict[str, Tensor]:
        stored = self.checkpoint.read(f"{layer}.{part}" for part in self._parts[layer])
        return {part: stored[f"{layer}.{part}"] for part in self._parts[layer]}

    @contextmanager
    def _reading(self, layer: str, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        if not tensors[self.layout.steps_part].isfinite().all():
            raise ModelError(
                f"The tensor {layer}.{self.layout.steps_part} holds NaN or infinite values."
            )
        try:
            yield
        except ValueError as error:
            raise ModelError(f"{layer} in {self._origin} cannot be read: {error}.") from error

    def _choose_layout(self, declared: Declared | None) -> Layout:
        """Most layers decide, so that a damaged one is named as such."""
        guesses = (
            recognise({part: Slot(info.shape, info.dtype) for part, info in parts.items()})
            for parts in self._parts.values()
        )
        votes = Counter(layout.format for layout in guesses if layout)
        if not votes and declared is None:
            raise UnknownFormatError(
                f"The tensors of {next(iter(self._parts))} in {self._origin} "
                "fit no layout that saliq knows."
            )
        name = votes.most_common(1)[0][0] if votes or declared is None else declared.format
        return (declared and name == "gptq" and declared.gptq) or LAYOUTS[name]

    def _missing(self, layer: str, part: str) -> ModelError:
        return ModelError(f"The tensor {layer}.{part} is missing from {self._origin}.")

    def _stated_inputs(self) -> dict[str, int]:
        """Only they tell the width of a layer that has no zero points."""
        keys = {
            f"{layer}.{SHAPE_PART}": layer
            for layer, parts in self._parts.items()
            if SHAPE_PART in parts and _fits(parts[SHAPE_PART], Slot((2,), torch.int64))
        }
        return {keys[key]: int(shape[1]) for key, shape in self.checkpoint.read(keys).items()}

    def _size(self, layer: str, stated_inputs: int | None) -> _Size:
        parts = self._parts[layer]
        for part in (self.layout.codes_part, self.layout.steps_part):
            if part not in parts:
                raise self._missing(layer, part)
            if len(parts[part].shape) != 2 or not parts[part].count:
                raise ModelError(
                    f"The tensor {layer}.{part} in {self._origin} is {_describe(parts[part])}, "
                    f"but {self.format} calls for a matrix."
                )
        shapes = {part: info.shape for part, info in parts.items()}
        # A damaged layer is described as one of the declared width.
        declared = next(iter(self.declared.widths if self.declared else ()), awq_gemm.BITS)
        bits = self.layout.bits_of(shapes, stated_inputs) or declared
        return _Size(*self.layout.size(shapes, bits), bits)

    def _unpadded(self, layout: Padded, sizes: Mapping[str, _Size]) -> list[_Size]:
        sample = list(sizes)[:_PADDED_SAMPLE]
        steps = self.checkpoint.read(f"{layer}.scales" for layer in sample)
        return [
            replace(sizes[layer], groups=layout.count_groups(steps[f"{layer}.scales"].float()))
            for layer in sample
        ]

    def _group_size(self, sizes: Mapping[str, _Size]) -> int:
        layout = self.layout
        seen = self._unpadded(layout, sizes) if isinstance(layout, Padded) else [*sizes.values()]
        widths = Counter(max(1, size.inputs // size.groups) for size in seen if size.groups)
        declared = self.declared.group_size if self.declared else None
        candidates = [*filter(None, [declared]), *(w for w, _ in widths.most_common(1))]

        def layers_that_fit(group_size: int) -> int:
            width = Scheme(group_size=group_size).group_width
            return sum(size.groups * width(size.inputs) == size.inputs for size in seen)

        return max([*candidates, PER_CHANNEL], key=layers_that_fit)

    def _schemes(self, sizes: Mapping[str, _Size]) -> dict[str, Scheme]:
        group_size, by_width = self._group_size(sizes), defaultdict(list)
        for layer, size in sizes.items():
            by_width[size.bits].append(layer)
        of_width = {
            bits: Scheme(bits, group_size, self._is_symmetric(bits, layers))
            for bits, layers in by_width.items()
        }
        return {layer: of_width[size.bits] for layer, size in sizes.items()}

    def _is_symmetric(self, bits: int, layers: list[str]) -> bool:
        if self.format == "compressed-tensors":
            return not any(ZEROS_PART in self._parts[layer] for layer in layers)
        return self.format == "awq-marlin" or bool(self.declared and self.declared.widths.get(bits))

    def _check_layer(self, layer: str) -> None:
        parts, size, scheme = self._parts[layer], self.layers[layer], self.schemes[layer]
        slots = self.layout.slots(*size, scheme)
        if missing := sorted(slots.keys() - parts.keys() - {gptq.INDEX_PART}):
            raise self._missing(layer, missing[0])
        if "weight_g_idx" in parts:
            raise UnknownFormatError(
                f"The inputs of {layer} in {self._origin} are reordered (actorder), "
                "which saliq cannot hold."
            )
        kind = f"{self.format} with {scheme.bits} bits and the group size {scheme.group_size}"
        wrong = [part for part in slots if part in parts and not _fits(parts[part], slots[part])]
        codes, steps = self.layout.codes_part, self.layout.steps_part
        # The size was read off the codes. If all else disagrees, they are the likelier culprit.
        if self.layout.obstacle(*size, scheme) or (len(wrong) > 1 and codes not in wrong):
            raise ModelError(
                f"The tensor {layer}.{codes} in {self._origin} is {_describe(parts[codes])}, but "
                f"beside {steps} of {list(parts[steps].shape)}, {kind} calls for another shape."
            )
        if wrong:
            raise ModelError(
                f"The tensor {layer}.{wrong[0]} in {self._origin} is "
                f"{_describe(parts[wrong[0]])}, but {kind} calls for {_describe(slots[wrong[0]])}."
            )
        stray = [f"{layer}.{part}" for part in sorted(parts.keys() - slots.keys())]
        if stray:
            raise ModelError(f"The tensor {stray[0]} in {self._origin} is no part of {kind}.")


def open_located(location: Location, *, strict: bool = True) -> PackedCheckpoint | None:
    """Unless `strict`, the tensors overrule a configuration that contradicts them."""
    entry, entry_file = location.entry, location.entry_file
    declared = None if entry is None else parse_entry(entry, str(entry_file))
    checkpoint = location.open_checkpoint()
    if not _packed_parts(checkpoint):
        if declared is None or (entry_file and entry_file.name in LEGACY_FILES):
            return None
        raise ModelError(
            f"{location.folder} claims to be {declared.format}, "
            f"but holds no `{LAYOUTS[declared.format].codes_part}` tensor."
        )
    packed = PackedCheckpoint(location, checkpoint, declared)
    if strict and (contradictions := packed.contradictions()):
        raise ModelError(f"{contradictions[0]} `saliq convert` writes a copy that agrees.")
    return packed


def open_packed(
    path: str | os.PathLike[str], model: str | os.PathLike[str] | None = None
) -> PackedCheckpoint | None:
    """`None` if nothing is quantized. `model` is the folder that a file of weights belongs to."""
    return open_located(locate(path, model))
