"""A model to be quantized: its skeleton, and where on disk each of its tensors is."""

import copy
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from saliq.checkpoint.config import read_stored_config
from saliq.checkpoint.hub.resolving import hub_origin
from saliq.checkpoint.side_files.selection import ADAPTER_CONFIG_FILE, side_paths
from saliq.checkpoint.weights import CheckpointWithDrafts, Weights
from saliq.core.errors import ModelError
from saliq.core.names import CONFIG_FILE
from saliq.hf.auto_classes import require_text_input
from saliq.hf.batched_experts import list_experts
from saliq.hf.config import build_config
from saliq.hf.experts import Experts, is_experts
from saliq.hf.model_quirks import may_be_missing
from saliq.hf.origins import LoadingRules, Origin
from saliq.hf.result_keys import (
    expert_templates,
    moved_to_embeddings,
    per_expert_templates,
    published_keys,
)
from saliq.hf.skeleton import Block, build_skeleton, tied_names
from saliq.hf.tokenizer import with_tokenizer_of
from saliq.source import four_bits, fp8
from saliq.source.lora.adapter import Adapter
from saliq.source.unstacking import unstacked
from saliq.structure.blocks import find_blocks

_PACKED_KEY = re.compile(r"\.(qweight|weight_packed)$")


def _refuse_quantized(folder: Path, evidence: str) -> ModelError:
    return ModelError(f"{folder} is already quantized ({evidence}). Start from the original model.")


def _open_floats(folder: Path, checkpoint: Weights | None) -> tuple[dict[str, Any], Weights]:
    """The config's content and the weights, with FP8 and 4-bit experts decoded."""
    stored = read_stored_config(folder)
    refusal = _refuse_quantized(folder, f"{CONFIG_FILE} has a quantization_config")
    kind = four_bits.declared_kind(stored, folder)
    if fp8.quantization_entry(stored) and not (kind or fp8.is_fp8(stored)):
        raise refusal
    checkpoint = checkpoint or CheckpointWithDrafts(folder)
    if kind is not None:
        if not four_bits.packs_only_experts(kind, checkpoint):
            raise refusal
        return fp8.without_quantization(stored), four_bits.DecodedExperts(checkpoint, stored, kind)
    if packed := next(filter(_PACKED_KEY.search, checkpoint.tensors), None):
        raise _refuse_quantized(folder, f"it holds {packed}")
    if fp8.is_fp8(stored) or fp8.holds_scaled_fp8(checkpoint):
        return fp8.without_quantization(stored), fp8.DecodedWeights(checkpoint, stored)
    return stored, checkpoint


class Source:
    """Opening reads no weights, but finds any that are missing or misshapen.

    A *name* is a tensor's in the running model, and a *key* is one in a file.
    """

    def __init__(
        self,
        folder: Path,
        trust_remote_code: bool,
        adapter: str | os.PathLike[str] | None = None,
        checkpoint: Weights | None = None,
    ) -> None:
        """`checkpoint` stands in for the folder's own weight files."""
        self.folder = folder
        self.trust_remote_code = trust_remote_code
        self.side_files = side_paths(folder)  # by their names in the result
        self.notes: list[str] = []
        self.rotation_seed: int | None = None
        stored, weights = _open_floats(folder, checkpoint)
        self.side_files |= {name: folder / name for name in weights.drafts.whole_files}
        self._open(stored, weights)
        if isinstance(weights, fp8.DecodedWeights) and weights.scaled:
            dtype = str(weights.dtype).removeprefix("torch.")
            self.notes.append(f"{len(weights.scaled)} FP8 tensors are read as {dtype}.")
        elif isinstance(weights, four_bits.DecodedExperts):
            dtype, count = str(weights.dtype).removeprefix("torch."), len(weights.coded)
            self.notes.append(
                f"{count} {weights.kind.NAME} tensors are read as {dtype}. They have 4 bits "
                "already, so rounding them again adds error, and saves room only with fewer."
            )
        self.adapter = None if adapter is None else Adapter(adapter)
        if self.adapter is not None:
            self._merge(self.adapter)
        elif (folder / ADAPTER_CONFIG_FILE).is_file():
            self.notes.append(f"The adapter in {folder} is left out. --adapter would merge it.")
        if unloaded := sorted(self.unloaded_keys()):
            self.notes.append(
                f"Copied as they are: {len(unloaded)} tensors that {type(self.model).__name__} "
                f"does not load, such as {unloaded[0]}."
            )

    def _merge(self, adapter: Adapter) -> None:
        self._open(*adapter.merge(self.stored_config, self.checkpoint, self.model, self.build))
        files = with_tokenizer_of(self.side_files, side_paths(adapter.folder))
        tokenizer = ", with its tokenizer files" if files != self.side_files else ""
        self.side_files = files
        self.notes.append(f"Merging the adapter {adapter.name}{tokenizer}.")

    def build(self, stored_config: dict[str, Any]) -> PreTrainedModel:
        """The skeleton that another config would give."""
        config = build_config(stored_config, self.folder, self.trust_remote_code)
        model = build_skeleton(config, self.trust_remote_code)
        list_experts(model)
        return model

    def reopened(self, stored_config: dict[str, Any], weights: Weights) -> "Source":
        """This source with another config, and a view of its weights to match."""
        other = copy.copy(self)
        other._open(stored_config, weights)
        return other

    def rotated_as(self, weights: Weights, seed: int) -> "Source":
        """The same skeleton, with `weights` that the rotation of this `seed` is folded into."""
        other = copy.copy(self)
        other.checkpoint, other.rotation_seed = weights, seed
        return other

    def _open(self, stored_config: dict[str, Any], weights: Weights) -> None:
        self.stored_config = stored_config
        self.config = build_config(stored_config, self.folder, self.trust_remote_code)
        require_text_input(self.config, self.folder)
        self.model = self.build(stored_config)
        self.checkpoint = self.unrotated = unstacked(weights, self.model)
        self.ties = tied_names(self.model)
        self.structures: dict[frozenset[str], Any] = {}  # as traced, by the layers to be packed
        self._rules = LoadingRules(self.model)
        self.origins: dict[str, Origin] = {}  # by name; tied tensors may share one
        self._written: dict[str, str] = {}
        self._locate_tensors()
        self._account_for_tensors()
        self.blocks = find_blocks(self.model)
        self._expert_keys: dict[str, list[str]] = {}
        for name, module in self.model.named_modules():
            if is_experts(module):
                self._name_experts(name, Experts.of(module))

    def describe(self) -> dict[str, Any]:
        return {
            "architecture": type(self.model).__name__,
            "model_type": self.config.model_type,
            "blocks": len(self.blocks),
            "parameters": sum(parameter.numel() for parameter in self.model.parameters()),
            **hub_origin(self.folder),
        }

    def _locate_tensors(self) -> None:
        expected, stored = self.model.state_dict(), self.checkpoint.tensors
        for origin in self._rules.origins(stored):
            if is_experts(owner := self.model.get_submodule(origin.name.rpartition(".")[0])):
                per_expert_templates(origin.keys, Experts.of(owner).count)  # Names a missing one.
            for name, shape in origin.shapes(stored, self.model).items():
                if name in expected:
                    self._check_tensor(origin, shape, expected[name])
                    self.origins[name] = origin
                    self._written[name] = origin.keys[0] if origin.converter is None else name

    def _check_tensor(self, origin: Origin, shape: tuple[int, ...], expected: Tensor) -> None:
        key, dtype = origin.keys[0], self.checkpoint.tensors[origin.keys[0]].dtype
        if expected.is_meta and expected.is_floating_point():
            if dtype.itemsize == 1:
                raise _refuse_quantized(self.folder, f"{key} is {dtype}")
            if not dtype.is_floating_point:
                raise ModelError(f"The tensor {key} is {dtype}, where floats are expected.")
        if shape != tuple(expected.shape):
            others = len(origin.keys) - 1
            merged = f", merged with {others} more (one may be missing)," if others else ""
            raise ModelError(
                f"The tensor {key}{merged} has the shape {list(shape)}, but {CONFIG_FILE} "
                f"calls for {list(expected.shape)}."
            )

    def _account_for_tensors(self) -> None:
        missing = []
        for name, expected in self.model.state_dict().items():
            if stored := [t for t in (name, *self.ties.get(name, ())) if t in self.origins]:
                self.origins[name] = self.origins[stored[0]]
            elif expected.is_meta or not may_be_missing(self.model, name):
                missing.append(name)
        if missing:
            more = f", with {len(missing) - 1} more" if len(missing) > 1 else ""
            raise ModelError(f"The tensor {missing[0]} is missing from {self.folder}{more}.")

    def _name_experts(self, path: str, experts: Experts) -> None:
        for stack, parts in experts.stacks.items():
            name = f"{path}.{stack}"
            self._expert_keys[name] = expert_templates(
                self.model, name, self.origins[name], list(parts), experts.count
            )
        if self.origins[name].keys == (name,) and not self._expert_keys[name][0].startswith(path):
            # Their router moves with them, to the parent module that engines look in.
            parent = path.rpartition(".")[0]
            for sibling in self.model.get_submodule(parent).state_dict(prefix=f"{parent}."):
                if len(keys := published_keys(self.model, sibling)) == 1:
                    self._written[sibling] = keys[0]

    def own_key(self, name: str) -> str:
        """The key that a tensor is written under. One that is converted on loading has its name."""
        return self._written.get(name, name)

    def moved_keys(self) -> dict[str, str]:
        """From the source's key to the result's, for a tensor that is copied under another."""
        own = {name: o.keys[0] for name, o in self.origins.items() if o.name == name}
        return moved_to_embeddings(self.model, own)

    def stored_name(self, module: str) -> str:
        """A module's name as the keys of its float tensors have it, or a bare tensor's key."""
        if module in self.origins:
            return self.own_key(module)
        own = self.model.get_submodule(module).named_parameters(module, recurse=False)
        name = next(own)[0]
        if (
            (origin := self.origins.get(name))
            and len(origin.keys) > 1
            and name in self._expert_keys
        ):
            return self._expert_keys[name][0].partition(".{}")[0]
        return self.own_key(name).rpartition(".")[0]

    def module_key(self, name: str) -> str:
        """What the keys of a linear's packed tensors start with."""
        key = self.own_key(f"{name}.weight")
        if not key.endswith(".weight"):
            return name
        packed = key.removesuffix("weight") + "qweight"
        # A rule for the whole key would not apply to the packed ones, and those would be lost.
        found = self._rules.destination(packed)[0].removesuffix(".qweight")
        return key.removesuffix(".weight") if name.endswith(found) or found.endswith(name) else name

    def expert_keys(self, stack: str) -> list[str]:
        """As `module_key` for each projection in a stack, with a gap for the expert's number."""
        return self._expert_keys[stack]

    def can_rewrite(self, name: str) -> bool:
        """Whether a tensor could be written with other values, and be loaded as it was written."""
        return self._rules.destination(self.own_key(name)) == (name, None)

    def block_names(self, block: Block) -> dict[str, str]:
        """The full names of a block's stored tensors, by their names within it."""
        paths = {name: block.path(name) for name in block.module.state_dict()}
        return {name: path for name, path in paths.items() if path in self.origins}

    def outer_names(self) -> list[str]:
        prefixes = tuple(block.path("") for block in self.blocks)
        return [name for name in self.origins if not name.startswith(prefixes)]

    def stored_keys(self, names: Iterable[str]) -> set[str]:
        return {key for name in names for key in self.origins[name].keys}

    def unloaded_keys(self) -> set[str]:
        return self.checkpoint.tensors.keys() - self.stored_keys(self.origins)

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        stored = self.checkpoint.read(self.stored_keys(names))
        made: dict[str, Tensor] = {}
        for origin in {self.origins[name] for name in names}:
            made |= origin.make(stored, self.model)
        return {name: made.get(name, made[self.origins[name].name]) for name in names}

    def read_block(self, block: Block) -> dict[str, Tensor]:
        names = self.block_names(block)
        tensors = self.read(names.values())
        return {name: tensors[path] for name, path in names.items()}

    def read_float32(self, names: Collection[str], device: torch.device) -> dict[str, Tensor]:
        tensors = self.read(names)
        distinct = {id(tensor): tensor for tensor in tensors.values()}
        moved = {key: as_float32(tensor.to(device)) for key, tensor in distinct.items()}
        return {name: moved[id(tensor)] for name, tensor in tensors.items()}

    def as_stored(
        self, block: Block, tensors: Mapping[str, Tensor], changed: Collection[str]
    ) -> dict[str, Tensor]:
        """A block's float `tensors` by key. A conversion of which nothing `changed` is undone."""
        names = self.block_names(block)
        rewritten = {self.origins[names[name]] for name in changed}
        stored = {}
        for name, tensor in tensors.items():
            origin = self.origins[names[name]]
            if origin.converter is None or origin in rewritten:
                stored[self.own_key(names[name])] = tensor
            else:
                stored |= self.checkpoint.read(origin.keys)
        return stored


def as_float32(tensor: Tensor) -> Tensor:
    """Tables of integers stay as they are."""
    return tensor.float() if tensor.is_floating_point() else tensor
