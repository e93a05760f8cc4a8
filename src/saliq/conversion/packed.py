"""A quantized checkpoint in any format that saliq reads. Its tensors say which."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from saliq.checkpoint.weight_files import TensorInfo
from saliq.checkpoint.weights import Weights
from saliq.conversion.contents import Contents, Tally
from saliq.conversion.joined_experts import SplitExperts, split_if_joined
from saliq.conversion.locating import Location, locate
from saliq.conversion.mlx_tensors import MlxWeights
from saliq.conversion.modelopt import ModelOptWeights
from saliq.core.errors import ModelError
from saliq.formats import awq_gemm, compressed_layouts, gptq
from saliq.formats.awq_gemv import Padded
from saliq.formats.compressed_layouts import SHAPE_PART, layout_for
from saliq.formats.config_fields import UnknownFormatError
from saliq.formats.dialects import MODELOPT
from saliq.formats.format import Declared, Format, Schemes, Sizes
from saliq.formats.gguf import WHOLE_BLOCKS
from saliq.formats.group_index import is_in_runs
from saliq.formats.layout import Layout, Shapes, Slot
from saliq.formats.quant_config import LEGACY_FILES, parse_entry
from saliq.formats.registry import (
    COMPRESSED_TENSORS,
    FORMATS,
    GGUF,
    LAYOUTS,
    MLX,
    PARTS,
    TELLING_PARTS,
    recognise,
)
from saliq.formats.vllm_names import experts_of
from saliq.schemes import PER_CHANNEL
from saliq.schemes.affine import Affine
from saliq.schemes.base import Scheme
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.named import name_of
from saliq.schemes.weight import QuantizedWeight

Parts = dict[str, TensorInfo]
_PADDED_SAMPLE = 16
_INDEX_PARTS = (gptq.INDEX_PART, compressed_layouts.INDEX_PART)


@dataclass(frozen=True)
class _Size:
    outputs: int
    inputs: int
    groups: int
    bits: int

    def fits(self, scheme: Scheme) -> bool:
        return self.groups * scheme.group_width(self.inputs) == self.inputs


def _packed_parts(checkpoint: Weights, may_be_weight: bool) -> dict[str, Parts]:
    """If codes `may_be_weight`, that tensor marks a packed layer too, unless it is a wide float."""
    found: dict[str, Parts] = defaultdict(dict)
    for key, info in checkpoint.tensors.items():
        layer, _, part = key.rpartition(".")
        is_narrow = info.dtype.itemsize == 1 or info.dtype == torch.uint32
        is_codes = may_be_weight and part == "weight" and is_narrow
        if layer and (part in PARTS or is_codes):
            found[layer][part] = info
    telling = {*TELLING_PARTS, "weight"}
    return {name: parts for name, parts in found.items() if parts.keys() & telling}


def _describe(slot: Slot | TensorInfo) -> str:
    return f"{slot.dtype} {list(slot.shape)}"


def _fits(info: TensorInfo, slot: Slot) -> bool:
    if slot.dtype.is_floating_point and slot.dtype.itemsize > 1:
        typed = info.dtype.is_floating_point and info.dtype.itemsize > 1
    elif len(slot.shape) == 1:  # Writers differ on the width of `g_idx` and `weight_shape`.
        typed = info.dtype in (torch.int32, torch.int64)
    else:
        typed = info.dtype == slot.dtype
    return typed and (info.shape or (1,)) == slot.shape


def _layout(format: Format, declared: Declared | None) -> Layout:
    if declared and declared.format is format and declared.layout:
        return declared.layout
    return LAYOUTS[format.name]


class PackedCheckpoint(Contents):
    """Its layers can be read."""

    is_written = True

    def __init__(
        self,
        location: Location,
        checkpoint: Weights,
        declared: Declared | None,
        format: Format,
        layers: Sizes,
        schemes: Schemes,
    ) -> None:
        self.layout = _layout(format, declared)
        self._parts = _packed_parts(checkpoint, format in (COMPRESSED_TENSORS, MLX))
        self.packed_keys = {f"{name}.{part}" for name in layers for part in self._parts[name]}
        floats = [key for key in checkpoint.tensors if key not in self.packed_keys]
        super().__init__(location, checkpoint, declared, format, layers, schemes, floats)
        self.has_joined_experts = isinstance(checkpoint, SplitExperts)

    def layout_of(self, layer: str) -> Layout:
        return self.layout

    def size(self) -> dict[str, Any]:
        return Tally.of(self.checkpoint.tensors, self.packed_keys).summary(self.layers)

    def parts(self, layer: str) -> Parts:
        return self._parts[layer]

    def read(self, layer: str) -> QuantizedWeight:
        return self.read_onto([layer], torch.device("cpu"))[0]

    def read_onto(self, layers: Sequence[str], device: torch.device) -> list[QuantizedWeight]:
        """All are copied before any is decoded, since a copy waits for a GPU's earlier work."""
        stored = self._stored(layers)
        moved = [{part: t.to(device, copy=True) for part, t in own.items()} for own in stored]
        weights = []
        for layer, on_host, tensors in zip(layers, stored, moved, strict=True):
            with self._reading(layer, on_host):
                weights.append(self.layout_of(layer).decode(tensors, self.schemes[layer]))
        return weights

    def read_grid(self, layer: str) -> tuple[Tensor, Tensor]:
        """A layer's steps and zero points."""
        [tensors] = self._stored([layer])
        with self._reading(layer, tensors):
            return self.layout_of(layer).decode_grid(tensors, self.schemes[layer])

    def read_encoded(self, layer: str) -> dict[str, Tensor]:
        """A layer's tensors as they are stored, once its grid has been checked."""
        [tensors] = self._stored([layer])
        with self._reading(layer, tensors):
            self.layout_of(layer).decode_grid(tensors, self.schemes[layer])
        return tensors

    def _stored(self, layers: Sequence[str]) -> list[dict[str, Tensor]]:
        keys = [{part: f"{layer}.{part}" for part in self._parts[layer]} for layer in layers]
        stored = self.checkpoint.read(key for own in keys for key in own.values())
        return [{part: stored[key] for part, key in own.items()} for own in keys]

    @contextmanager
    def _reading(self, layer: str, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        steps = self.layout_of(layer).steps_part
        if tensors[steps].is_floating_point() and not tensors[steps].float().isfinite().all():
            raise ModelError(f"The tensor {layer}.{steps} holds NaN or infinite values.")
        try:
            yield
        except ValueError as error:
            origin = self.location.file or self.folder
            raise ModelError(f"{layer} in {origin} cannot be read: {error}.") from error


class _GgufCheckpoint(PackedCheckpoint):
    def layout_of(self, layer: str) -> Layout:
        return WHOLE_BLOCKS

    def size(self) -> dict[str, Any]:
        assert self.location.gguf is not None
        return self.location.gguf.size()


class _Detection:
    """Reads a checkpoint's format and schemes off its tensors, and checks every shape and type."""

    def __init__(self, location: Location, checkpoint: Weights, declared: Declared | None) -> None:
        self.location, self.checkpoint = location, checkpoint
        self._origin = location.file or location.folder
        self._parts = _packed_parts(checkpoint, bool(declared and declared.groups))
        self.format = self._choose_format(declared)
        # A file that was named need not be the one that its folder's configuration is about.
        is_unrelated = declared and location.file and declared.format is not self.format
        self.declared = None if is_unrelated else declared
        self.layout = _layout(self.format, self.declared)

    def open(self) -> PackedCheckpoint:
        declared = self.declared
        if declared and declared.groups and declared.format is self.format:
            layers, schemes = self._as_declared(declared)
        else:
            layers, schemes = self._as_shown()
        if self._is_reordered(layers, schemes):
            schemes = {layer: replace(own, is_reordered=True) for layer, own in schemes.items()}
        return PackedCheckpoint(
            self.location, self.checkpoint, declared, self.format, layers, schemes
        )

    def _is_reordered(self, layers: Sizes, schemes: Schemes) -> bool:
        """By the indexes themselves, since `desc_act` is also set where they are in order."""
        for layer, (_, inputs) in layers.items():
            groups = inputs // schemes[layer].group_width(inputs)
            for key in (f"{layer}.{part}" for part in _INDEX_PARTS if part in self._parts[layer]):
                if not is_in_runs(self.checkpoint.read([key])[key], groups):
                    return True
        return False

    def _as_shown(self) -> tuple[Sizes, Schemes]:
        stated = self._stated_inputs()
        sizes = {layer: self._size(layer, stated.get(layer)) for layer in self._parts}
        layers = {layer: (size.outputs, size.inputs) for layer, size in sizes.items()}
        schemes = self._schemes(sizes)
        for layer, size in layers.items():
            self._check_layer(layer, size, schemes[layer])
        return layers, schemes

    def _as_declared(self, declared: Declared) -> tuple[Sizes, Schemes]:
        """Each layer has the first of its possible schemes that its tensors fit."""
        layers, schemes = {}, {}
        for layer, possible in self.format.declared_schemes(declared, self._parts).items():
            faults = []
            for scheme in possible:
                try:
                    layers[layer], schemes[layer] = self._size_in(layer, scheme), scheme
                    break
                except ModelError as fault:
                    faults.append(fault)
            else:
                raise faults[0]
            if isinstance(scheme, Affine):
                schemes[layer] = replace(scheme, dtype=self._parts[layer]["scales"].dtype)
        return layers, schemes

    def _size_in(self, layer: str, scheme: Scheme) -> tuple[int, int]:
        layout = self._own_layout(scheme)
        outputs, inputs, _ = layout.size(self._shapes(layer, layout), scheme.bits)
        if inputs % scheme.group_width(inputs):
            raise UnknownFormatError(
                f"{layer} in {self._origin} has {inputs} inputs, which do not fill "
                f"{name_of(scheme)}'s groups of {scheme.group_size}."
            )
        self._check_layer(layer, (outputs, inputs), scheme)
        return outputs, inputs

    def _own_layout(self, scheme: Scheme) -> Layout:
        return layout_for(scheme) if self.format is COMPRESSED_TENSORS else self.layout

    def _choose_format(self, declared: Declared | None) -> Format:
        """Most layers decide, so that a damaged one is named as such."""
        guesses = (
            recognise({part: Slot(info.shape, info.dtype) for part, info in parts.items()})
            for parts in self._parts.values()
        )
        votes = Counter(layout.format for layout in guesses if layout)
        if votes:
            return FORMATS[votes.most_common(1)[0][0]]
        if declared is None:
            raise UnknownFormatError(
                f"The tensors of {next(iter(self._parts))} in {self._origin} "
                "fit no layout that saliq knows."
            )
        return declared.format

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

    def _shapes(self, layer: str, layout: Layout) -> Shapes:
        parts = self._parts[layer]
        for part in (layout.codes_part, layout.steps_part):
            if part not in parts:
                raise self._missing(layer, part)
            if len(parts[part].shape) != 2 or not parts[part].count:
                raise ModelError(
                    f"The tensor {layer}.{part} in {self._origin} is {_describe(parts[part])}, "
                    f"but {self.format.name} calls for a matrix."
                )
        return {part: info.shape for part, info in parts.items()}

    def _size(self, layer: str, stated_inputs: int | None) -> _Size:
        shapes = self._shapes(layer, self.layout)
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
            scheme = IntegerScheme(group_size=group_size)
            return sum(size.fits(scheme) for size in seen)

        return max([*candidates, PER_CHANNEL], key=layers_that_fit)

    def _schemes(self, sizes: Mapping[str, _Size]) -> dict[str, Scheme]:
        """Layers of a kind are judged together, so that a lost zero point shows as damage."""
        usual, kinds = self._group_size(sizes), defaultdict(list)
        possible = self.declared.group_sizes if self.declared else ()
        mixed_widths = self.declared.mixed_widths if self.declared else ()
        for layer, size in sizes.items():
            kinds[size.bits, size.bits in mixed_widths and bool(experts_of(layer))].append(layer)
        schemes: dict[str, Scheme] = {}
        for (bits, _), layers in kinds.items():
            scheme = IntegerScheme(bits, usual, self._is_symmetric(bits, layers))
            others = [replace(scheme, group_size=size) for size in possible]
            for layer in layers:
                schemes[layer] = next((own for own in others if sizes[layer].fits(own)), scheme)
        return {layer: schemes[layer] for layer in sizes}

    def _is_symmetric(self, bits: int, layers: list[str]) -> bool:
        shown = self.layout.is_symmetric({part for layer in layers for part in self._parts[layer]})
        if shown is not None:
            return shown
        return bool(self.declared and self.declared.widths.get(bits))

    def _check_layer(self, layer: str, size: tuple[int, int], scheme: Scheme) -> None:
        parts = self._parts[layer]
        has_index = compressed_layouts.INDEX_PART in parts
        slots = self.layout.slots(*size, replace(scheme, is_reordered=has_index))
        if missing := sorted(slots.keys() - parts.keys() - {gptq.INDEX_PART}):
            raise self._missing(layer, missing[0])
        kind = f"{self.format.name} with {scheme.bits} bits and the group size {scheme.group_size}"
        kind = kind if scheme.is_plain else name_of(scheme)
        wrong = [part for part in slots if part in parts and not _fits(parts[part], slots[part])]
        codes, steps = self._own_layout(scheme).codes_part, self.layout.steps_part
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
    if (gguf := location.gguf) is not None:
        arguments = location, gguf, None, GGUF, gguf.layers, gguf.schemes
        return _GgufCheckpoint(*arguments) if gguf.layers else None
    entry, entry_file = location.entry, location.entry_file
    declared = None if entry is None else parse_entry(entry, str(entry_file))
    checkpoint = split_if_joined(location.open_checkpoint())
    if declared and declared.format is MLX:
        checkpoint = MlxWeights(checkpoint)
    if declared and declared.dialect is MODELOPT:
        checkpoint = ModelOptWeights(checkpoint, declared.groups[0][0].inputs is not None)
    if not _packed_parts(checkpoint, bool(declared and declared.groups)):
        if declared is None or (entry_file and entry_file.name in LEGACY_FILES):
            return None
        raise ModelError(
            f"{location.folder} claims to be {declared.format.name}, "
            f"but holds no `{LAYOUTS[declared.format.name].codes_part}` tensor."
        )
    packed = _Detection(location, checkpoint, declared).open()
    if strict and (contradictions := packed.contradictions()):
        raise ModelError(f"{contradictions[0]} `saliq convert` writes a copy that agrees.")
    return packed


def open_packed(
    path: str | os.PathLike[str], model: str | os.PathLike[str] | None = None
) -> PackedCheckpoint | None:
    """`None` if nothing is quantized. `model` is the folder that a file of weights belongs to."""
    return open_located(locate(path, model))
