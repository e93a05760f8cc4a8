"""A peft LoRA adapter, and the model that merging it gives."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from transformers import PreTrainedModel

from saliq.checkpoint.hub.downloads import ADAPTER_WEIGHTS
from saliq.checkpoint.hub.resolving import adapter_folder
from saliq.checkpoint.side_files.selection import ADAPTER_CONFIG_FILE
from saliq.checkpoint.weights import Checkpoint, Weights
from saliq.core.errors import ModelError
from saliq.core.files import file_digest
from saliq.hf.auto_classes import classifier_class
from saliq.hf.origins import LoadingRules
from saliq.hf.skeleton import tied_names
from saliq.source.lora.merging import Change, MergedWeights
from saliq.source.lora.places import ChangeFinder
from saliq.source.lora.settings import AdapterSettings

_CLASSIFIER_HEAD = re.compile(r"(.*\.)?(score|classifier)(\.modules_to_save(\.default)?)?\.weight")

Stored = dict[str, Any]  # a config file's content


def with_text_setting(stored: Stored, name: str, value: object) -> Stored:
    """Multimodal configs hold the language model's settings inside, and some outside too."""
    if not isinstance(inner := stored.get("text_config"), dict):
        return stored | {name: value}
    outer = {name: value} if name in stored or name == "tie_word_embeddings" else {}
    return stored | outer | {"text_config": inner | {name: value}}


def _loaded_keys(model: PreTrainedModel, weights: Weights) -> set[str]:
    return {key for origin in LoadingRules(model).origins(weights.tensors) for key in origin.keys}


class Adapter:
    def __init__(self, name_or_path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name_or_path)
        self.folder = adapter_folder(name_or_path)
        self.settings = AdapterSettings(self.folder / ADAPTER_CONFIG_FILE)
        self.weights = Checkpoint(self.folder, ADAPTER_WEIGHTS)
        if not self.weights.tensors:
            raise ModelError(f"The adapter {self.folder} holds no tensors.")

    @functools.cached_property
    def fingerprint(self) -> str:
        digests = [*map(file_digest, self.weights.files), self.settings.arithmetic()]
        return xxhash.xxh3_128_hexdigest(repr(digests).encode())

    def merge(
        self,
        stored: Stored,
        base: Weights,
        model: PreTrainedModel,
        build: Callable[[Stored], PreTrainedModel],
    ) -> tuple[Stored, Weights]:
        """The merged model's config and weights. `build` makes skeletons, as it did `model`."""
        dropped: set[str] = set()
        if (for_task := self._for_task(stored, model)) != stored:
            stored, original, model = for_task, model, build(for_task)
            dropped = _loaded_keys(original, base) - _loaded_keys(model, base)
        finder = ChangeFinder(model, base, self.weights, self.settings)
        changes = dict(finder.changes)

        table = model.get_input_embeddings()
        for name, module in model.named_modules():
            change = changes.get(finder.key_of(f"{name}.weight")) if module is table else None
            if change is not None and change.info.shape != module.weight.shape:
                stored = with_text_setting(stored, "vocab_size", change.info.shape[0])
        if self._unties(finder, model, base, changes):
            stored = with_text_setting(stored, "tie_word_embeddings", False)
            if any(len(names) > 1 for names in tied_names(build(stored)).values()):
                raise ModelError(
                    f"The adapter {self.folder} changes tied weights apart, and "
                    f"{type(model).__name__} cannot untie them."
                )
        return stored, MergedWeights(base, self.weights, changes, dropped, [self.settings.path])

    def _for_task(self, stored: Stored, model: PreTrainedModel) -> Stored:
        """A classifier is often trained on a language model, with its head in the adapter."""
        architecture = classifier_class(self.settings.task, model.config.model_type)
        tensors = self.weights.tensors
        heads = [tensors[key].shape for key in tensors if _CLASSIFIER_HEAD.fullmatch(key)]
        if architecture is None or len(heads) != 1 or len(heads[0]) != 2:
            return stored
        stored = stored | {"architectures": [architecture]}
        if heads[0][0] == model.config.num_labels:
            return stored
        labels = [f"LABEL_{index}" for index in range(heads[0][0])]
        return {name: value for name, value in stored.items() if name != "num_labels"} | {
            "id2label": {str(index): label for index, label in enumerate(labels)},
            "label2id": {label: index for index, label in enumerate(labels)},
        }

    def _unties(
        self,
        finder: ChangeFinder,
        model: PreTrainedModel,
        base: Weights,
        changes: dict[str, Change],
    ) -> bool:
        """Whether tied tensors end up different. `changes` is completed or trimmed to match."""
        are_parted = False
        for names in {tuple(names) for names in tied_names(model).values() if len(names) > 1}:
            tied = {key: finder.change_of(key) for key in map(finder.key_of, names)}
            if not tied.keys() & changes.keys():
                continue
            if self._are_alike(base, tied):
                first = next(iter(tied.values()))
                for key in tied:
                    changes.pop(key, None)
                changes |= {key: first for key in tied if key in base.tensors}
            else:
                changes |= tied
                are_parted = True
        return are_parted

    def _are_alike(self, base: Weights, tied: dict[str, Change]) -> bool:
        first, *others = MergedWeights(base, self.weights, tied).read(tied).values()
        # One product, taken in two orders, may round differently.
        rounding = torch.finfo(first.dtype).eps
        return all(
            other.shape == first.shape and torch.allclose(other.to(first), first, rounding, 1e-7)
            for other in others
        )
