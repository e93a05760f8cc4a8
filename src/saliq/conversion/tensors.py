"""A checkpoint's tensors as another format has them, produced a layer at a time."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from saliq.conversion.contents import Contents
from saliq.conversion.layer_map import LayerMap
from saliq.conversion.packed import PackedCheckpoint
from saliq.conversion.staging import Unit
from saliq.core.errors import ModelError, SettingsError
from saliq.formats import activation_scales
from saliq.formats.cache_scales import scale_keys
from saliq.formats.format import Format
from saliq.formats.registry import LAYOUTS, MLX
from saliq.hf.batched_experts import STACKS, expert_lists
from saliq.hf.experts import Experts
from saliq.hf.result_keys import moved_to_embeddings
from saliq.schemes.base import Scheme


def natural_order(name: str) -> list[tuple[int, str]]:
    """Block 2 before block 10."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", name)]


def has_divisors(format: Format, target: str | None) -> bool:
    """Whether a result gets the `act.scales` that transformers expects, and vLLM refuses."""
    return format.transformers.expects_divisors and target != "vllm"


def divisor_keys(packed: Contents) -> list[str]:
    """The stored `act.scales` and their kin."""
    ends = tuple(f".{mlp.activation}.scales" for mlp in activation_scales.FAMILIES.values())
    return [key for key in packed.float_keys if key.endswith(ends)]


def effective_divisors(packed: Contents) -> dict[str, Tensor]:
    """Those that are not all ones."""
    stored = packed.checkpoint.read(divisor_keys(packed))
    for key, divisor in stored.items():
        if divisor.ndim != 1 or not (divisor.isfinite() & (divisor != 0)).all():
            raise ModelError(f"The tensor {key} is not a vector of finite, non-zero divisors.")
    return {key: divisor for key, divisor in stored.items() if (divisor != 1).any()}


def expected_divisors(packed: Contents) -> dict[str, int]:
    """Those that transformers looks for, with their lengths."""
    outputs = {
        key.removesuffix(".weight"): shape[0]
        for key in packed.float_keys
        if len(shape := packed.checkpoint.tensors[key].shape) == 2
    }
    outputs |= {layer: size[0] for layer, size in packed.layers.items()}
    return activation_scales.expected_scales(packed.location.config.get("model_type"), outputs)


def _redundant_keys(packed: PackedCheckpoint, layer_map: LayerMap) -> set[str]:
    """Second copies of tied tensors, and the zero biases that AutoGPTQ gave every layer."""
    keys = {name: key for key, name in layer_map.names.items()}
    redundant = set()
    for tied, original in layer_map.ties.items():
        if tied in keys and original in keys:
            stored = packed.checkpoint.read([keys[tied], keys[original]])
            if torch.equal(*stored.values()):
                redundant.add(keys[tied])
    expected = {} if layer_map.model is None else layer_map.model.state_dict()
    for key in (f"{layer}.bias" for layer in layer_map.packed):
        is_unwanted = expected and key in layer_map.names and layer_map.names[key] not in expected
        if is_unwanted and not packed.checkpoint.read([key])[key].any():
            redundant.add(key)
    return redundant


def _moved_keys(layer_map: LayerMap) -> dict[str, str]:
    """A tied table that is stored under the head's key alone goes under the embeddings'."""
    if layer_map.model is None or layer_map.has_packed_head:
        return {}
    return moved_to_embeddings(
        layer_map.model, {name: key for key, name in layer_map.names.items()}
    )


class _Producer:
    def __init__(self, packed: PackedCheckpoint, layer_map: LayerMap) -> None:
        self.packed, self.layer_map = packed, layer_map
        self._dropped = _redundant_keys(packed, layer_map)
        self._new_keys = _moved_keys(layer_map)

    def _float_keys(self) -> list[str]:
        return [key for key in self.packed.float_keys if key not in self._dropped]

    def _read(self, key: str) -> Tensor:
        return self.packed.checkpoint.read([key])[key]


class Repacked(_Producer):
    """The same codes in the layout of a `format`, but for the keys that are `written` already."""

    def __init__(
        self,
        packed: PackedCheckpoint,
        layer_map: LayerMap,
        format: Format,
        target: str | None,
        schemes: Mapping[str, Scheme],
        written: Collection[str],
    ) -> None:
        super().__init__(packed, layer_map)
        self._dropped.update(written)
        self._layout = LAYOUTS[format.name]
        self._schemes = schemes
        self._ones: dict[str, int] = {}
        if has_divisors(format, target):
            wanted = expected_divisors(packed)
            self._ones = {key: wanted[key] for key in wanted.keys() - set(packed.float_keys)}
            return
        if key := min(effective_divisors(packed), default=None):
            reader = "vLLM" if target == "vllm" else format.name
            raise SettingsError(
                f"{key} rescales an activation, for which {reader} "
                "has no place, and it cannot be folded into packed weights. --format dense folds "
                "it; or run `saliq quantize` on the original model."
            )
        self._dropped.update(divisor_keys(packed))

    def __iter__(self) -> Iterator[Unit]:
        steps = self._layout.steps_part
        layers = {name for name in self.packed.layers if f"{name}.{steps}" not in self._dropped}
        floats = set(self._float_keys())
        biases = floats & {f"{layer}.bias" for layer in layers}
        for name in sorted([*layers, *floats - biases, *self._ones], key=natural_order):
            if name in layers:
                yield name, self._layer(name, f"{name}.bias" in biases)
            elif name in self._ones:
                yield name, {name: activation_scales.ones(self._ones[name])}
            else:
                yield name, {self._new_keys.get(name, name): self._read(name)}

    def _encoded(self, layer: str) -> dict[str, Tensor]:
        packed, scheme = self.packed, self._schemes[layer]
        is_alike = packed.layout_of(layer) is self._layout and packed.schemes[layer] == scheme
        parts = {part: info.dtype for part, info in packed.parts(layer).items()}
        if is_alike and self._layout.is_as_encoded(parts, scheme):
            return packed.read_encoded(layer)
        weight = packed.read(layer)
        if (copies := weight.group_width // scheme.group_width(weight.in_features)) > 1:
            steps, zeros = (t.repeat_interleave(copies, 1) for t in (weight.steps, weight.zeros))
            weight = replace(weight, steps=steps, zeros=zeros)
        return self._layout.encode(weight, scheme)

    def _layer(self, layer: str, has_bias: bool) -> dict[str, Tensor]:
        tensors = self._encoded(layer)
        if has_bias:
            bias = self._read(f"{layer}.bias")
            step_dtype = tensors[self._layout.steps_part].dtype
            like_steps = bias.to(step_dtype) if step_dtype.itemsize > 1 else bias
            # MLX would go on in float32 after adding one 16-bit type to the other.
            is_forced = self._layout is MLX.layout and bool(like_steps.isfinite().all())
            is_exact = torch.equal(like_steps.to(bias.dtype), bias)
            tensors["bias"] = like_steps if is_forced or is_exact else bias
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
        self, packed: PackedCheckpoint, layer_map: LayerMap, dtype: torch.dtype, cast_all: bool
    ) -> None:
        super().__init__(packed, layer_map)
        self._dtype, self._cast_all = dtype, cast_all
        self._dropped.update(divisor_keys(packed))
        self._dropped.update(scale_keys(packed.float_keys) if packed.has_fp8_cache else ())
        self._divisors = {
            f"{self._consumer(key, len(divisor))}.weight": divisor.float()
            for key, divisor in effective_divisors(packed).items()
        }
        self._stacks = self._find_stacks()

    def losses(self) -> list[str]:
        losses, dtype = [], str(self._dtype).removeprefix("torch.")
        if self._dtype != torch.float32:
            top = max(scheme.largest_level for scheme in self.packed.schemes.values())
            bound = top * torch.finfo(self._dtype).eps / 2
            losses.append(
                f"Weights are rounded to {dtype}, which moves them by up to {bound:.2g} of "
                "a step. --dtype float32 avoids that."
            )
        if any(scheme.inputs for scheme in self.packed.schemes.values()):
            losses.append("Inputs are no longer rounded, so this computes a little otherwise.")
        if self.packed.has_fp8_cache:
            losses.append("The scales of the FP8 cache are dropped.")
        if self._divisors:
            losses.append(
                f"Activation scales are folded into the next layer, and rounded to {dtype}."
            )
        return losses

    def _consumer(self, key: str, inputs: int) -> str:
        for layer in activation_scales.consumer_of(key):
            info = self.packed.checkpoint.tensors.get(f"{layer}.weight")
            if self.packed.layers.get(layer, info.shape if info else ())[1:] == (inputs,):
                return layer
        raise ModelError(f"No linear layer beside {key} has its {inputs} inputs.")

    def _find_stacks(self) -> dict[str, _Stack]:
        by_module = defaultdict(list)
        for layer in self.layer_map.stacked:
            by_module[self.layer_map.experts[layer].module].append(layer)
        stacks = {}
        for name, layers in by_module.items():
            assert self.layer_map.model is not None
            module = self.layer_map.model.get_submodule(name)
            experts, places = Experts.of(module), self.layer_map.experts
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

    def _find_batches(self) -> dict[str, list[list[str]]]:
        """For each stack of an `ExpertList`, the layers that lie side by side in each expert."""
        layer_map = self.layer_map
        if layer_map.model is None:
            return {}
        layers = {module: layer for layer, module in (layer_map.floats | layer_map.packed).items()}
        batches = {}
        for name, experts in expert_lists(layer_map.model).items():
            for stack, roles in STACKS.items():
                rows = [[layers[f"{name}.{i}.{r}"] for r in roles] for i in range(len(experts))]
                batches[f"{rows[0][0].rsplit('.', 2)[0]}.{stack}"] = rows
        return batches

    def __iter__(self) -> Iterator[Unit]:
        weights = {
            f"{layer}.weight" for layer in self.packed.layers.keys() - self.layer_map.stacked
        }
        batches = self._find_batches()
        batched = {f"{n}.weight" for rows in batches.values() for row in rows for n in row}
        keys = {*weights, *self._stacks, *batches, *self._float_keys()} - batched
        for key in sorted(keys, key=natural_order):
            if key in self._stacks:
                tensor = self._stack(self._stacks[key])
            elif key in batches:
                tensor = self._batch(batches[key])
            elif key in weights:
                tensor = self._weight(key.removesuffix(".weight"))
            else:
                tensor = self._float(key)
            yield key, {self._new_keys.get(key, key): tensor}

    def _cast(self, key: str, tensor: Tensor) -> Tensor:
        if key in self._divisors:
            tensor = tensor.float() / self._divisors[key]
        cast = tensor.to(self._dtype)
        if cast.isinf().any() and not tensor.isinf().any():
            raise SettingsError(f"{key} overflows {self._dtype}. Add --dtype float32.")
        return cast

    def _weight(self, layer: str) -> Tensor:
        weight = self._cast(f"{layer}.weight", self.packed.read(layer).dequantize())
        return (weight.T if layer in self.layer_map.transposed else weight).contiguous()

    def _stack(self, stack: _Stack) -> Tensor:
        whole = torch.empty(stack.shape, dtype=self._dtype)
        for layer, (index, rows) in stack.places.items():
            stack.experts.oriented(whole)[index, rows] = self._weight(layer)
        return whole

    def _batch(self, experts: list[list[str]]) -> Tensor:
        def weight(layer: str) -> Tensor:
            is_packed = layer in self.packed.layers
            return self._weight(layer) if is_packed else self._float(f"{layer}.weight")

        return torch.stack([torch.cat(list(map(weight, layers))).T for layers in experts])

    def _float(self, key: str) -> Tensor:
        tensor = self._read(key)
        is_touched = key in self._divisors or key.removesuffix(".bias") in self.packed.layers
        is_cast = tensor.is_floating_point() and (self._cast_all or is_touched)
        return self._cast(key, tensor) if is_cast else tensor
