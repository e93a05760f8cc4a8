"""Putting a checkpoint's packed tensors in place of a model's linear layers and experts."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from saliq.checkpoint.draft_weights import draft_keys
from saliq.conversion.packed import PackedCheckpoint
from saliq.core import torch_compat
from saliq.core.errors import ModelError
from saliq.formats import cache_scales
from saliq.formats.vllm_names import leaf
from saliq.hf.batched_experts import expert_lists, list_experts_as_stored
from saliq.hf.cache_hooks import caching_attentions
from saliq.hf.experts import DOWN, Experts
from saliq.hf.internals import ignore_unexpected_keys, skip_initializing
from saliq.hf.linears import is_linear, linear_shape
from saliq.hf.pretrained import Edit
from saliq.hf.stored_modules import ExpertPlace, locate_experts, locate_modules
from saliq.kernels.layouts import PANEL
from saliq.layers.activations import (
    ScaledActivation,
    fold_activation_scales,
    fold_when_saved_as_float,
)
from saliq.layers.blocks import BlockLinear
from saliq.layers.embedding import emptied
from saliq.layers.expanding import ExpandingLinear
from saliq.layers.experts import GROUPED_DEVICES, PackedExperts
from saliq.layers.fp8_cache import round_cache, stop_rounding
from saliq.layers.linear import (
    MARKER,
    KernelLinear,
    PackedLinear,
    PackedModule,
    QuantizedLinear,
    ReorderedLinear,
    unpack,
)
from saliq.runtime.adapters import watch_for_adapters
from saliq.runtime.host_experts import experts_for_host
from saliq.runtime.offload import Offload
from saliq.runtime.saved_config import Declaration, is_awkward_as_awq, saved_forms
from saliq.runtime.saving import check_when_saved
from saliq.schemes.base import Scheme
from saliq.schemes.ggml import GgmlScheme
from saliq.schemes.weight import QuantizedWeight

# Of experts that are packed at once. One layer of a dense 8B has as many.
_BATCH_WEIGHTS = 1 << 25


class Packing(Edit):
    """transformers loads the float tensors around empty packed layers, which are filled last."""

    def __init__(self, source: PackedCheckpoint, device: torch.device | None = None) -> None:
        """`device` is for a model that transformers leaves on the CPU, to be moved afterwards."""
        self._source = source
        self._device = device
        self._stored_names: dict[str, str] = {}  # of the packed layers, by name in the model
        self._owners: dict[str, str] = {}  # the module of experts that a layer is in

    def before_loading(self, model: PreTrainedModel) -> None:
        layers = self._source.layers
        list_experts_as_stored(model, (*layers, *self._source.float_keys))
        experts = locate_experts(model, layers)
        linears = locate_modules(model, layers.keys() - experts.keys())
        scaled = [key for key in self._source.float_keys if key.endswith(".scales")]
        activations = locate_modules(model, [key.removesuffix(".scales") for key in scaled])
        self._replace_experts(model, experts)
        drafts = draft_keys(self._source.location.config, linears)
        for stored_name, name in linears.items():
            if name is None and stored_name in drafts:
                continue
            if name is not None and isinstance(model.get_submodule(name), nn.Embedding):
                self._empty_embeddings(model, stored_name, name, linears.values())
            else:
                self._replace_linear(model, stored_name, name)
        for stored_name, name in activations.items():
            if name is not None and not (activation := model.get_submodule(name)).state_dict():
                channels = self._source.checkpoint.tensors[f"{stored_name}.scales"].count
                model.set_submodule(name, ScaledActivation(activation, torch.ones(channels)))
        parts = {part for layer in layers for part in self._source.parts(layer)}
        parts.update(cache_scales.PARTS if self._source.has_fp8_cache else ())
        if "weight" in parts:  # Other modules' keys end so too.
            leaves = {leaf(layer) for layer in layers}
            parts = parts - {"weight"} | {rf"{re.escape(name)}\.weight" for name in leaves}
        ignore_unexpected_keys(model, rf"\.({'|'.join(sorted(parts))})$")

    def reserved_bytes(self, name: str) -> int | None:
        layer, _, last = name.rpartition(".")
        if last != MARKER or layer not in self._stored_names:
            return None
        return sum(info.bytes for info in self._source.parts(self._stored_names[layer]).values())

    def after_loading(self, model: PreTrainedModel) -> None:
        """Repacks a little at a time, so that no weight is held twice for long."""
        offload = Offload(model)
        offload.materialize()
        declaration = Declaration(model.config, self._stored_names)
        forms = saved_forms(model, self._source)
        for_host = self._experts_for_host(model)
        for owner, names in groupby(self._stored_names, lambda name: self._owners.get(name, name)):
            layers: dict[str, Any] = {name: model.get_submodule(name) for name in names}
            for batch in self._batches(layers, offload):
                self._fill({name: layers[name] for name in batch}, offload)
            for name, layer in layers.items():
                layer.saved_as = forms[self._stored_names[name]]
                layer.on_unpack = partial(declaration.strike, name)
            if owner in for_host:
                for_host[owner].keep_in_host()
        if self._source.has_fp8_cache:
            self._round_caches(model)
        torch_compat.add_state_dict_hook(model, fold_when_saved_as_float)
        if is_awkward_as_awq(model, self._source) or not self._source.scheme.is_plain:
            check_when_saved(model)
        watch_for_adapters(model, self._source.location.root)

    def _device_of(self, layer: nn.Module) -> torch.device:
        return self._device or layer.get_buffer(MARKER).device

    def _batches(self, layers: Mapping[str, Any], offload: Offload) -> Iterator[list[str]]:
        """A GPU packs a small layer in less time than the host takes to ask for it."""
        alike: dict[Any, list[str]] = defaultdict(list)
        for name, layer in layers.items():
            stored_name, device = self._stored_names[name], self._device_of(layer)
            is_plain = type(layer) is PackedLinear and layer.out_features % PANEL == 0
            if is_plain and device.type in GROUPED_DEVICES and offload.store(name) is None:
                size = layer.out_features, layer.in_features
                alike[size, device, self._source.schemes[stored_name]].append(name)
            else:
                yield [name]
        for (size, *_), names in alike.items():
            count = max(_BATCH_WEIGHTS // math.prod(size), 1)
            yield from (names[start : start + count] for start in range(0, len(names), count))

    def _fill(self, layers: Mapping[str, Any], offload: Offload) -> None:
        first, stored_names = next(iter(layers.values())), [self._stored_names[n] for n in layers]
        device = self._device_of(first)
        weights = self._source.read_onto(stored_names, device)
        if isinstance(first, KernelLinear):
            weights = list(map(with_narrow_steps, weights, stored_names))
        if len(weights) > 1 and len({weight.steps.dtype for weight in weights}) == 1:
            PackedLinear.hold_together(list(layers.values()), weights, device)
            return
        for (name, layer), weight in zip(layers.items(), weights, strict=True):
            layer.hold(weight, device, offload.store(name))

    def _experts_for_host(self, model: PreTrainedModel) -> dict[str, Any]:
        """The modules of experts that the GPU has no room for, by name."""
        if self._device is None or self._device.type != "cuda":
            return {}
        sizes = {name: self.reserved_bytes(f"{name}.{MARKER}") or 0 for name in self._stored_names}
        chosen = experts_for_host(model, sizes, self._device)
        return {name: model.get_submodule(name) for name in chosen}

    def _round_caches(self, model: PreTrainedModel) -> None:
        source, attentions = self._source, caching_attentions(model)
        if not attentions:
            raise ModelError(f"saliq cannot round the cache of {type(model).__name__} to FP8.")
        parents = {key.rpartition(".")[0] for key in cache_scales.scale_keys(source.float_keys)}
        stored = {name: own for own, name in locate_modules(model, parents).items()}
        for name, attention in attentions.items():
            keys = [f"{stored.get(name, name)}.{part}" for part in cache_scales.PARTS]
            if missing := [key for key in keys if key not in source.checkpoint.tensors]:
                raise ModelError(f"The tensor {missing[0]} is missing from {source.folder}.")
            scales = source.checkpoint.read(keys)
            for key, scale in scales.items():
                is_shaped = scale.numel() == 1 or scale.shape[1:] == (1, 1)
                if not (is_shaped and (scale.float().isfinite() & (scale.float() > 0)).all()):
                    raise ModelError(f"The tensor {key} is not a positive scale for a cache.")
            round_cache(attention, [scales[key].clone() for key in keys])

    def _reserve(self, layer: PackedModule, name: str, stored_name: str) -> None:
        size = layer.out_features, layer.in_features
        if (stored := tuple(self._source.layers[stored_name])) != size:
            raise ModelError(
                f"{stored_name} in {self._source.folder} has {stored[1]} inputs and {stored[0]} "
                f"outputs, but the configuration calls for {size[1]} and {size[0]}."
            )
        layer.register_buffer(MARKER, torch.empty(1, device="meta"), persistent=False)
        self._stored_names[name] = stored_name

    def _empty_layer(
        self, name: str, stored_name: str, size: tuple[int, int], like: Tensor, bias: object = None
    ) -> QuantizedLinear:
        layer = _layer_for(self._source.schemes[stored_name])(
            size[1], size[0], bias if isinstance(bias, nn.Parameter) else None, like.dtype
        )
        self._reserve(layer, name, stored_name)
        if layer.bias is None:
            skip_initializing(layer)
        return layer

    def _empty_embeddings(
        self, model: PreTrainedModel, stored_name: str, name: str, packed: Collection[str | None]
    ) -> None:
        """A head that is tied to them multiplies by the same codes."""
        for tied, original in model.all_tied_weights_keys.items():
            if original == f"{name}.weight" and (head := tied.rpartition(".")[0]) not in packed:
                self._replace_linear(model, stored_name, head)
        table: Any = model.get_submodule(name)
        self._reserve(emptied(table), name, stored_name)

    def _replace_linear(self, model: PreTrainedModel, stored_name: str, name: str | None) -> None:
        if name is None or not is_linear(linear := model.get_submodule(name)):
            raise ModelError(
                f"{self._source.folder} holds a packed layer {stored_name}, but "
                f"{type(model).__name__} has no such linear layer. Either the configuration "
                "does not belong to these weights, or transformers would have to split or merge "
                "this layer."
            )
        size, weight = linear_shape(linear), linear.get_parameter("weight")
        model.set_submodule(name, self._empty_layer(name, stored_name, size, weight, linear.bias))

    def _replace_experts(self, model: PreTrainedModel, places: Mapping[str, ExpertPlace]) -> None:
        by_module: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
        for stored_name, place in places.items():
            by_module[place.module][place.index, place.role] = stored_name
        for name, found in by_module.items():
            layout = Experts.of(model.get_submodule(name))
            sizes = dict.fromkeys(layout.parts, (layout.intermediate, layout.hidden))
            sizes[DOWN] = (layout.hidden, layout.intermediate)
            self._check_experts(name, layout, found)
            leaves = {role: found[0, role].rpartition(".")[2] for role in sizes}
            like = layout.module.down_proj
            experts = [
                {
                    role: self._empty_layer(
                        f"{name}.{i}.{leaves[role]}", found[i, role], size, like
                    )
                    for role, size in sizes.items()
                }
                for i in range(layout.count)
            ]
            model.set_submodule(name, PackedExperts(layout, leaves, experts))
            self._owners |= {f"{name}.{i}.{leaves[role]}": name for i, role in found}

    def _check_experts(
        self, name: str, layout: Experts, found: Mapping[tuple[int, str], str]
    ) -> None:
        folder = self._source.folder
        wanted = {(index, role) for index in range(layout.count) for role in (*layout.parts, DOWN)}
        if extra := found.keys() - wanted:
            raise ModelError(
                f"{folder} holds {found[min(extra)]}, but the configuration calls for "
                f"only {layout.count} experts."
            )
        if missing := wanted - found.keys():
            index, role = min(missing)
            raise ModelError(
                f"The packed {role} of expert {index} in {name} is missing from {folder}. "
                "A layer's experts are all packed, or none."
            )


def _layer_for(scheme: Scheme) -> type[QuantizedLinear]:
    if isinstance(scheme, GgmlScheme):
        return BlockLinear
    if not scheme.is_plain:
        return ExpandingLinear
    return ReorderedLinear if scheme.is_reordered else PackedLinear


def with_narrow_steps(weight: QuantizedWeight, layer: str) -> QuantizedWeight:
    """Kernels take 16-bit steps. Wider ones were nearly always cast up from 16 bits."""
    steps = weight.steps
    if steps.dtype in (torch.float16, torch.bfloat16):
        return weight
    was_bfloat16 = torch.equal(steps.bfloat16().to(steps.dtype), steps)
    steps = steps.bfloat16() if was_bfloat16 else steps.half()
    if not steps.isfinite().all():
        raise ModelError(f"The scales of {layer} do not fit 16 bits.")
    return replace(weight, steps=steps)


@torch.no_grad()
def dequantize(model: PreTrainedModel) -> None:
    """Give `model` the float layers that transformers builds, with the same function."""
    for name, module in list(model.named_modules()):
        if isinstance(module, PackedExperts):
            model.set_submodule(name, module.fused())
    for module in model.modules():
        if isinstance(module, PackedModule):
            module.on_unpack = None
            unpack(module).requires_grad_()
    for name, experts in expert_lists(model).items():
        model.set_submodule(name, experts.stacked())
    fold_activation_scales(model)
    stop_rounding(model)
    vars(model.config).pop("quantization_config", None)
