"""A checkpoint's tensors as another format has them, produced a layer at a time."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from saliq.conversion.outline import Outline
from saliq.conversion.packed import PackedCheckpoint
from saliq.core.errors import ModelError, SettingsError
from saliq.core.scheme import Scheme
from saliq.formats import LAYOUTS, activation_scales
from saliq.models.experts import Experts

# Tensors that stay in one file, with the name that sorts them among the others.
Unit = tuple[str, dict[str, Tensor]]


def natural_order(name: str) -> list[tuple[int, str]]:
    """Block 2 before block 10."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", name)]


def divisor_keys(packed: PackedCheckpoint) -> list[str]:
    """The stored `act.scales` and their kin."""
    ends = tuple(f".{mlp.activation}.scales" for mlp in activation_scales.FAMILIES.values())
    return [key for key in packed.float_keys if key.endswith(ends)]


def effective_divisors(packed: PackedCheckpoint) -> dict[str, Tensor]:
    """Those that are not all ones."""
    stored = packed.checkpoint.read(divisor_keys(packed))
    for key, divisor in stored.items():
        if divisor.ndim != 1 or not (divisor.isfinite() & (divisor != 0)).all():
            raise ModelError(f"The tensor {key} is not a vector of finite, non-zero divisors.")
    return {key: divisor for key, divisor in stored.items() if (divisor != 1).any()}


def expected_divisors(packed: PackedCheckpoint) -> dict[str, int]:
    """Those that transformers looks for, with their lengths."""
    outputs = {
        key.removesuffix(".weight"): shape[0]
        for key in packed.float_keys
        if len(shape := packed.checkpoint.tensors[key].shape) == 2
    }
    outputs |= {layer: size[0] for layer, size in packed.layers.items()}
    return activation_scales.expected_scales(packed.location.config.get("model_type"), outputs)


def _redundant_keys(packed: PackedCheckpoint, outline: Outline) -> set[str]:
    """Second copies of tied tensors, and the zero biases that AutoGPTQ gave every layer."""
    keys = {name: key for key, name in outline.names.items()}
    redundant = set()
    for twin, original in outline.ties.items():
        if twin in keys and original in keys:
            stored = packed.checkpoint.read([keys[twin], keys[original]])
            if torch.equal(*stored.values()):
                redundant.add(keys[twin])
    expected = {} if outline.model is None else outline.model.state_dict()
    for key in (f"{layer}.bias" for layer in outline.packed):
        is_unwanted = expected and key in outline.names and outline.names[key] not in expected
        if is_unwanted and not packed.checkpoint.read([key])[key].any():
            redundant.add(key)
    return redundant


class _Producer:
    def __init__(self, packed: PackedCheckpoint, outline: Outline) -> None:
        self.packed, self.outline = packed, outline
        self._dropped = _redundant_keys(packed, outline)

    def _float_keys(self) -> list[str]:
        return [key for key in self.packed.float_keys if key not in self._dropped]

    def _read(self, key: str) -> Tensor:
        return self.packed.checkpoint.read([key])[key]


class Repacked(_Producer):
    """The same codes in another layout."""

    def __init__(
        self,
        packed: PackedCheckpoint,
        outline: Outline,
        format: str,
        target: str,
        scheme: Scheme,
        schemes: Mapping[str, Scheme] | None = None,
    ) -> None:
        """`schemes` has those of the layers that need not have `scheme`."""
        super().__init__(packed, outline)
        self._layout = LAYOUTS[format]
        self._schemes = dict.fromkeys(packed.layers, scheme) | dict(schemes or {})
        self._ones: dict[str, int] = {}
        if target != "vllm" and "awq" in format:
            wanted = expected_divisors(packed)
            self._ones = {key: wanted[key] for key in wanted.keys() - set(packed.float_keys)}
            return
        if key := min(effective_divisors(packed), default=None):
            raise SettingsError(
                f"{key} rescales an activation, for which {'vLLM' if target == 'vllm' else format} "
                "has no place, and it cannot be folded into packed weights. --format dense folds "
                "it; or run `saliq quantize` on the original model."
            )
        self._dropped.update(divisor_keys(packed))

    def __iter__(self) -> Iterator[Unit]:
        layers = self.packed.layers
        floats = set(self._float_keys())
        biases = floats & {f"{layer}.bias" for layer in layers}
        for name in sorted([*layers, *floats - biases, *self._ones], key=natural_order):
            if name in layers:
                yield name, self._layer(name, f"{name}.bias" in biases)
            elif name in self._ones:
                yield name, {name: activation_scales.ones(self._ones[name])}
            else:
                yield name, {name: self._read(name)}

    def _encoded(self, layer: str) -> dict[str, Tensor]:
        packed, scheme = self.packed, self._schemes[layer]
        is_alike = (packed.format, packed.schemes[layer]) == (self._layout.format, scheme)
        parts = {part: info.dtype for part, info in packed.parts(layer).items()}
        if is_alike and self._layout.is_as_encoded(parts, scheme):
            return packed.read_encoded(layer)
        return self._layout.encode(packed.read(layer), scheme)

    def _layer(self, layer: str, has_bias: bool) -> dict[str, Tensor]:
        tensors = self._encoded(layer)
        if has_bias:
            bias = self._read(f"{layer}.bias")
            like_steps = bias.to(tensors[self._layout.steps_part].dtype)
            tensors["bias"] = like_steps if torch.equal(like_steps.to(bias.dtype), bias) else bias
        return {f"{layer}.{part}": tensor for part, tensor in tensors.items()}


@dataclass(frozen=True)
class _Stack:
    """One 3-D tensor of experts, with each packed layer's expert and rows in it."""

    experts: Experts
    shape: torch.Size
    places: dict[str, tuple[int, slice]]


class Dequantized(_Producer):
    """Ordinary weights in `dtype`. Unless `cast_all`, what was never packed keeps its type."""

    def __init__(
        self, packed: PackedCheckpoint, outline: Outline, dtype: torch.dtype, cast_all: bool
    ) -> None:
        super().__init__(packed, outline)
        self._dtype, self._cast_all = dtype, cast_all
        self._dropped.update(divisor_keys(packed))
        self._divisors = {
            f"{self._consumer(key, len(divisor))}.weight": divisor.float()
            for key, divisor in effective_divisors(packed).items()
        }
        self._stacks = self._find_stacks()

    def _consumer(self, key: str, inputs: int) -> str:
        for layer in activation_scales.consumer_of(key):
            info = self.packed.checkpoint.tensors.get(f"{layer}.weight")
            if self.packed.layers.get(layer, info.shape if info else ())[1:] == (inputs,):
                return layer
        raise ModelError(f"No linear layer beside {key} has its {inputs} inputs.")

    def _find_stacks(self) -> dict[str, _Stack]:
        by_module = defaultdict(list)
        for layer in self.outline.stacked:
            by_module[self.outline.experts[layer].module].append(layer)
        stacks = {}
        for name, layers in by_module.items():
            assert self.outline.model is not None
            module = self.outline.model.get_submodule(name)
            experts, places = Experts.of(module), self.outline.experts
            for stack, rows in experts.stacks.items():
                stacks[f"{layers[0].rsplit('.', 2)[0]}.{stack}"] = _Stack(
                    experts,
                    module.get_parameter(stack).shape,
                    {
                        layer: (places[layer].index, rows[places[layer].role])
                        for layer in layers
                        if places[layer].role in rows
                    },
                )
        return stacks

    def __iter__(self) -> Iterator[Unit]:
        weights = {f"{layer}.weight" for layer in self.packed.layers.keys() - self.outline.stacked}
        for key in sorted([*weights, *self._stacks, *self._float_keys()], key=natural_order):
            if key in self._stacks:
                tensor = self._stack(self._stacks[key])
            elif key in weights:
                tensor = self._weight(key.removesuffix(".weight"))
            else:
                tensor = self._float(key)
            yield key, {key: tensor}

    def _cast(self, key: str, tensor: Tensor) -> Tensor:
        if key in self._divisors:
            tensor = tensor.float() / self._divisors[key]
        cast = tensor.to(self._dtype)
        if cast.isinf().any() and not tensor.isinf().any():
            raise SettingsError(f"{key} overflows {self._dtype}. Add --dtype float32.")
        return cast

    def _weight(self, layer: str) -> Tensor:
        weight = self._cast(f"{layer}.weight", self.packed.read(layer).dequantize())
        return (weight.T if layer in self.outline.transposed else weight).contiguous()

    def _stack(self, stack: _Stack) -> Tensor:
        whole = torch.empty(stack.shape, dtype=self._dtype)
        for layer, (index, rows) in stack.places.items():
            stack.experts.oriented(whole)[index, rows] = self._weight(layer)
        return whole

    def _float(self, key: str) -> Tensor:
        tensor = self._read(key)
        is_touched = key in self._divisors or key.removesuffix(".bias") in self.packed.layers
        is_cast = tensor.is_floating_point() and (self._cast_all or is_touched)
        return self._cast(key, tensor) if is_cast else tensor
