"""Which stored tensors each of a model's own is made from, by transformers' loading rules."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from saliq.checkpoint.weight_files import TensorInfo
from saliq.core.errors import ModelError, first_line


@dataclass(frozen=True, eq=False)
class Origin:
    """One stored tensor as it is, or several that a `converter` merges or splits."""

    name: str  # of the first tensor that is made
    keys: tuple[str, ...]
    converter: WeightConverter | None = None
    patterns: tuple[str, ...] = ()  # which of the converter's sources each key is

    @property
    def is_stacked(self) -> bool:
        """Whether the stored tensors are only laid side by side."""
        operations = self.converter.operations if self.converter else []
        return all(isinstance(step, MergeModulelist | Concatenate) for step in operations)

    def transposes(self, stored: tuple[int, ...], expected: tuple[int, ...]) -> bool | None:
        """For these shapes. `None` unless transposing is all that the converter may do."""
        match self.converter.operations if self.converter else []:
            case [Transpose() as step]:
                return not step.check_dims or stored != expected
        return None

    def make(self, stored: Mapping[str, Tensor], model: PreTrainedModel) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: stored[self.keys[0]]}
        converter = copy.deepcopy(self.converter)
        for key, pattern in zip(self.keys, self.patterns, strict=True):
            converter.add_tensor(self.name, key, pattern, stored[key])  # type: ignore[arg-type]
        made = converter.convert(self.name, model=model, config=model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}

    def shapes(
        self, tensors: Mapping[str, TensorInfo], model: PreTrainedModel
    ) -> dict[str, tuple[int, ...]]:
        """Of what `make` returns, without reading anything."""
        if self.converter is None:
            return {self.name: tensors[self.keys[0]].shape}
        empty = {key: torch.empty(tensors[key].shape, device="meta") for key in self.keys}
        try:
            return {name: tuple(made.shape) for name, made in self.make(empty, model).items()}
        except Exception as error:  # Each operation raises what it likes.
            raise ModelError(
                f"The tensors that make up {self.name}, such as {self.keys[0]}, do not fit "
                f"together. One is missing or misshapen ({first_line(error)})."
            ) from error


class LoadingRules:
    """How transformers renames, merges and ignores keys as it loads `model`."""

    def __init__(self, model: PreTrainedModel) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._expected = model.state_dict()

    def destination(self, key: str) -> tuple[str, str | None]:
        """The name that `key` is loaded under, and the converter's pattern if one applies."""
        name, pattern = self._apply_all(key, self._expected)
        if name not in self._expected and key in self._expected:
            return key, None
        return name, pattern

    def renamed(self, key: str, known: dict[str, Any]) -> list[str]:
        """`key` under the renamings alone, and as it stands, for a model of the `known` names."""
        return [
            rename_source_key(key, renamings, [], self._prefix, known)[0]
            for renamings in (self._renamings, [])
        ]

    def converted(self, key: str, known: dict[str, Any]) -> tuple[str, int | None]:
        """The tensor that `key` goes into and, if it is converted, its place among the sources."""
        name, pattern = self._apply_all(key, known)
        sources = [converter.source_patterns for converter in self._converters]
        return name, next((listed.index(pattern) for listed in sources if pattern in listed), None)

    def _apply_all(self, key: str, known: dict[str, Any]) -> tuple[str, str | None]:
        return rename_source_key(key, self._renamings, self._converters, self._prefix, known)

    def origins(self, tensors: Mapping[str, TensorInfo]) -> list[Origin]:
        """For the `tensors` that transformers would load."""
        plain: dict[str, Origin] = {}
        converted = defaultdict(list)
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = self.destination(key)
            if name in self._expected and pattern is None:
                plain[name] = Origin(name, (key,))
            elif name in self._expected and pattern is not None:
                converted[name].append((key, pattern))
        return [*plain.values(), *(self._origin_of(*found) for found in converted.items())]

    def _origin_of(self, name: str, sources: list[tuple[str, str]]) -> Origin:
        converter = next(
            c for c in reversed(self._converters) if sources[0][1] in c.source_patterns
        )
        sources = sorted(sources, key=lambda source: converter.source_patterns.index(source[1]))
        keys, patterns = zip(*sources, strict=True)
        return Origin(name, keys, converter, patterns)
