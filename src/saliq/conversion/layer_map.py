"""What a checkpoint's stored layers are in the model that transformers builds for it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from saliq.checkpoint.draft_weights import draft_keys
from saliq.checkpoint.weight_files import TensorInfo
from saliq.conversion.contents import Contents
from saliq.hf.batched_experts import list_experts_as_stored
from saliq.hf.config import read_config
from saliq.hf.experts import Experts, is_experts
from saliq.hf.linears import is_linear
from saliq.hf.model_quirks import initializer_needs_weight, may_be_missing, may_be_unexpected
from saliq.hf.origins import LoadingRules
from saliq.hf.skeleton import build_skeleton, tower_of
from saliq.hf.stored_modules import ExpertPlace, locate_experts
from saliq.schemes.base import Scheme

_EMBEDDING = re.compile(r"embed|\bwte\b|\bwpe\b")
_HEADS = ("lm_head", "embed_out", "output_layer", "output")


@dataclass
class LayerMap:
    """A *layer* is named as in the files, and a *module* as in the running model.

    Without a `model`, as for one that brings its own code, the two are taken to be the same.
    """

    model: PreTrainedModel | None
    packed: dict[str, str]  # layer -> module, but for `experts`
    floats: dict[str, str]  # layer -> module: the linears and routers that are not packed
    experts: dict[str, ExpertPlace] = field(default_factory=dict)
    # Of those, the ones that transformers reads in float only as one tensor for all experts.
    stacked: set[str] = field(default_factory=set)
    transposed: set[str] = field(default_factory=set)  # packed layers that are GPT-2's Conv1D
    embeddings: str | None = None  # the layer, if they are among the `packed`
    names: dict[str, str] = field(default_factory=dict)  # stored key -> the model's tensor
    converted: set[str] = field(default_factory=set)  # float weights that it merges or splits
    faults: list[str] = field(default_factory=list)  # where the tensors do not fit the model

    @property
    def head(self) -> str | None:
        """The output head's module."""
        if self.model is None:
            modules = [*self.packed.values(), *self.floats.values()]
            return next((name for name in modules if name.rpartition(".")[2] in _HEADS), None)
        head = self.model.get_output_embeddings()
        return next((name for name, module in self.model.named_modules() if module is head), None)

    @property
    def has_packed_head(self) -> bool:
        return self.head in self.packed.values()

    @property
    def ties(self) -> dict[str, str]:
        """Each of the model's tensors that is tied to another, with that other."""
        if self.model is None or self.has_packed_head:
            return {}
        return dict(self.model.all_tied_weights_keys)

    def float_modules(self) -> list[str]:
        """In both spellings, since loaders differ on which of them they match."""
        names = {*self.floats, *self.floats.values()}
        if self.embeddings and self.model:
            # Loaders find packed embeddings by their class, so other tables must be left out.
            tables = (n for n, m in self.model.named_modules() if isinstance(m, nn.Embedding))
            names |= set(tables) - {self.packed[self.embeddings]}
        return sorted(names)

    def module_of(self, layer: str) -> str:
        """The module that a packed layer is, or is part of."""
        return self.experts[layer].module if layer in self.experts else self.packed[layer]

    def packed_modules(self) -> list[str]:
        """In both spellings too."""
        layers = [*self.packed, *self.experts]
        return sorted({*layers, *map(self.module_of, layers)})

    def drafts(self) -> set[str]:
        """The float layers that the model has no place for: those for speculative decoding."""
        if self.model is None:
            return set()
        modules = dict(self.model.named_modules())
        return {layer for layer, module in self.floats.items() if module not in modules}

    def packed_in_tower(self) -> list[str]:
        if self.model is None or (tower := tower_of(self.model)) is None:
            return []
        modules, inner = dict(self.model.named_modules()), set(tower.modules())
        return [layer for layer, name in self.packed.items() if modules.get(name) in inner]

    def named(self, usual: Scheme, schemes: Mapping[str, Scheme]) -> dict[str, Scheme]:
        """In both spellings, the layers of another scheme, and tables: vLLM's are no `Linear`."""
        head = self.head
        return {
            name: scheme
            for layer, scheme in schemes.items()
            for name in (layer, self.module_of(layer))
            if scheme != usual or self.module_of(layer) == head or layer == self.embeddings
        }

    def can_unpack(self, schemes: Mapping[str, Scheme]) -> bool:
        """Whether transformers could unpack the layers while loading, before the initializers.

        It would take a Conv1D's weight for a Linear's, and give every linear one scheme.
        """
        return not self.transposed and len({schemes[layer] for layer in self.packed}) < 2

    def unloadable(self, keeps_class: bool) -> list[str]:
        """One packed module of each kind at which the model's initializers stop transformers."""
        if (model := self.model) is None or self.faults:
            return []
        modules = dict(model.named_modules())
        names = [name for name in reversed(self.packed.values()) if name in modules]
        kinds = {re.sub(r"\d+\.", "", name): name for name in names}
        return [n for n in kinds.values() if initializer_needs_weight(model, n, keeps_class)]


def _float_matrices(packed: Contents) -> list[str]:
    return [
        key.removesuffix(".weight")
        for key in packed.float_keys
        if key.endswith(".weight") and len(packed.checkpoint.tensors[key].shape) == 2
    ]


def _by_names(packed: Contents) -> LayerMap:
    floats = [
        name for name in _float_matrices(packed) if name in _HEADS or not _EMBEDDING.search(name)
    ]
    if not any(name.rpartition(".")[2] in _HEADS for name in (*floats, *packed.layers)):
        floats.append(_HEADS[0])  # It is tied, and so not stored.
    return LayerMap(None, {name: name for name in packed.layers}, {name: name for name in floats})


class _Matching:
    """Loads the checkpoint's headers into a model, as if every packed layer were dense."""

    def __init__(self, packed: Contents, model: PreTrainedModel) -> None:
        self.packed, self.model = packed, model
        self.rules = LoadingRules(model)
        self.modules = dict(model.named_modules())
        self.expected = model.state_dict()
        self.drafts = draft_keys(packed.location.config, packed.layers)
        self.layer_map = LayerMap(model, {}, {}, locate_experts(model, packed.layers))

    def run(self) -> LayerMap:
        layer_map = self.layer_map
        for key in self.packed.float_keys:
            layer_map.names[key], converter = self.rules.destination(key)
            is_loaded = layer_map.names[key] in self.expected
            if converter is not None and is_loaded and key.endswith(".weight"):
                layer_map.converted.add(key)
        for layer in self.packed.layers:
            self._place(layer)
        layer_map.floats = dict(self._floats())
        layer_map.faults += self._faults()
        return layer_map

    def _place(self, layer: str) -> None:
        layer_map = self.layer_map
        name, converter = self.rules.destination(f"{layer}.weight")
        if layer in layer_map.experts:
            if converter is None or name not in self.expected:
                layer_map.stacked.add(layer)
            return
        layer_map.packed[layer] = name.removesuffix(".weight")
        module = self.modules.get(layer_map.packed[layer])
        if module is not None and is_linear(module):
            if not isinstance(module, nn.Linear):
                layer_map.transposed.add(layer)
        elif isinstance(module, nn.Embedding):
            layer_map.embeddings = layer
        elif not (may_be_unexpected(self.model, name) or layer in self.drafts):
            layer_map.faults.append(
                f"{layer} is packed, but {type(self.model).__name__} has no such linear layer."
            )

    def _floats(self) -> Iterator[tuple[str, str]]:
        taken = {
            *self.layer_map.packed.values(),
            *(p.module for p in self.layer_map.experts.values()),
        }
        for layer in _float_matrices(self.packed):
            name = self.layer_map.names[f"{layer}.weight"].rpartition(".")[0]
            if not isinstance(self.modules.get(name), nn.Embedding):
                taken.add(name)
                yield layer, name
        for key in self.packed.float_keys:
            layer = key.rpartition(".")[0]
            if layer.endswith(".experts") and len(self.packed.checkpoint.tensors[key].shape) == 3:
                yield layer, self.layer_map.names[key].rpartition(".")[0]
        for name, module in self.modules.items():  # Tied heads, and what is stored fused.
            if name not in taken and (is_linear(module) or is_experts(module)):
                yield name, name

    def _as_dense(self) -> dict[str, TensorInfo]:
        tensors = {key: self.packed.checkpoint.tensors[key] for key in self.packed.float_keys}
        for layer in self.layer_map.packed:
            outputs, inputs = self.packed.layers[layer]
            size = (inputs, outputs) if layer in self.layer_map.transposed else (outputs, inputs)
            tensors[f"{layer}.weight"] = TensorInfo(size, torch.float16, self.packed.folder)
        return tensors

    def _faults(self) -> Iterator[str]:
        tensors, supplied = self._as_dense(), set()
        for origin in self.rules.origins(tensors):
            for name, shape in origin.shapes(tensors, self.model).items():
                supplied.add(name)
                if name in self.expected and shape != self.expected[name].shape:
                    yield (
                        f"{origin.keys[0]} has the shape {list(shape)}, but the configuration "
                        f"calls for {list(self.expected[name].shape)}."
                    )
        layers_of = defaultdict(list)
        for layer, place in self.layer_map.experts.items():
            layers_of[place.module].append(layer)
        for module, layers in layers_of.items():
            experts = Experts.of(self.modules[module])
            supplied |= {f"{module}.{stack}" for stack in experts.stacks}
            yield from self._expert_faults(module, experts, layers)
        yield from self._missing(supplied)

    def _expert_faults(self, module: str, experts: Experts, layers: list[str]) -> Iterator[str]:
        sizes = dict.fromkeys(experts.parts, (experts.intermediate, experts.hidden))
        sizes["down_proj"] = (experts.hidden, experts.intermediate)
        wanted = {(i, role): size for i in range(experts.count) for role, size in sizes.items()}
        places = self.layer_map.experts
        found = {(places[n].index, places[n].role): self.packed.layers[n] for n in layers}
        if found != wanted:
            index, role = min(place for place, _ in found.items() ^ wanted.items())
            yield (
                f"The packed {role} of expert {index} in {module} is missing, misshapen or one "
                "too many. A layer's experts are all packed, or none."
            )

    def _missing(self, supplied: set[str]) -> Iterator[str]:
        for pair in self.layer_map.ties.items():
            supplied = supplied.union(pair) if supplied.intersection(pair) else supplied
        missing = [
            name
            for name, _ in self.model.named_parameters()
            if name not in supplied and not may_be_missing(self.model, name)
        ]
        if missing:
            more = f", with {len(missing) - 1} more" if len(missing) > 1 else ""
            yield f"The tensor {missing[0]} is missing{more}."


def layer_map_in(model: PreTrainedModel, packed: Contents) -> LayerMap:
    """`model` is on the meta device, buffers and all."""
    list_experts_as_stored(model, (*packed.layers, *packed.float_keys))
    return _Matching(packed, model).run()


def make_layer_map(packed: Contents, trust_remote_code: bool) -> LayerMap:
    stored = packed.location.config
    has_code = bool(stored.get("auto_map"))
    is_native = str(stored.get("model_type")) in transformers.CONFIG_MAPPING
    if not is_native and not (has_code and trust_remote_code):
        return _by_names(packed)
    config = read_config(packed.folder, trust_remote_code)
    with torch.device("meta"):  # Buffers too, which a configuration can make any size.
        model = build_skeleton(config, trust_remote_code)
    layer_map = layer_map_in(model, packed)
    # A model's own code may lay its tensors out otherwise than its namesake in transformers.
    return (
        _by_names(packed) if layer_map.faults and has_code and not trust_remote_code else layer_map
    )
