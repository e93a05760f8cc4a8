"""gpt-oss's packed experts, in the one way that vLLM reads them.

That is symmetric compressed-tensors under vLLM's own names, with no `weight_shape`, and with each
expert's gate and up in one tensor whose rows alternate. The rest of saliq sees them apart.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from saliq.checkpoint.weight_files import TensorInfo
from saliq.checkpoint.weights import View, Weights
from saliq.conversion import mlx_tensors
from saliq.conversion.staging import Unit
from saliq.core.errors import ModelError
from saliq.formats.compressed_layouts import SHAPE_PART
from saliq.formats.format import Format
from saliq.formats.registry import COMPRESSED_TENSORS, MLX
from saliq.formats.vllm_names import experts_of
from saliq.hf.experts import DOWN, GATE, UP
from saliq.schemes.base import Scheme

MODEL_TYPES = ("gpt_oss",)
_PARTS = ("weight_packed", "weight_scale")
_JOINED_KEY = re.compile(rf"(.*\.experts\.\d+)\.(w13|w2)_({'|'.join(_PARTS)})")
# The projections in each tensor, with their rows.
_ROWS = {"w13": {GATE: slice(0, None, 2), UP: slice(1, None, 2)}, "w2": {DOWN: slice(None)}}


def are_joined(config: Mapping[str, Any], format: Format, schemes: Mapping[str, Scheme]) -> bool:
    """Whether layers of these `schemes` are to be written so."""
    if format is MLX:  # It stacks them.
        return any(map(experts_of, schemes))
    if config.get("model_type") not in MODEL_TYPES or format is not COMPRESSED_TENSORS:
        return False
    experts = {scheme for layer, scheme in schemes.items() if experts_of(layer)}
    return {scheme.symmetric and scheme.is_plain for scheme in experts} == {True}


def joined(units: Iterable[Unit], format: Format) -> Iterator[Unit]:
    return mlx_tensors.stacked(units) if format is MLX else _for_vllm(units)


def _for_vllm(units: Iterable[Unit]) -> Iterator[Unit]:
    """`units` have each expert's gate before its up."""
    gates: dict[str, Tensor] = {}
    for layer, tensors in units:
        expert, _, projection = layer.rpartition(".")
        if not experts_of(layer):
            yield layer, tensors
        elif projection == GATE:
            gates = {part: tensors[f"{layer}.{part}"] for part in _PARTS}
        elif projection == UP:
            pairs = {p: torch.stack((gates[p], tensors[f"{layer}.{p}"]), dim=1) for p in _PARTS}
            yield layer, {f"{expert}.w13_{p}": pair.flatten(0, 1) for p, pair in pairs.items()}
        else:
            yield layer, {f"{expert}.w2_{p}": tensors[f"{layer}.{p}"] for p in _PARTS}


class SplitExperts(View):
    """Such a checkpoint, with a layer for each projection as any other mixture has."""

    def __init__(self, base: Weights) -> None:
        super().__init__(base)
        self._places: dict[str, tuple[str, slice]] = {}
        self._shapes: dict[str, tuple[int, int]] = {}
        for found in filter(None, map(_JOINED_KEY.fullmatch, base.tensors)):
            expert, stack, part = found.groups()
            info = self.tensors.pop(found.string)
            hidden, intermediate = self._rows(expert, "w2"), self._rows(expert, "w13") // 2
            for projection, rows in _ROWS[stack].items():
                layer = f"{expert}.{projection}"
                shape = (len(range(info.shape[0])[rows]), *info.shape[1:]) if info.shape else ()
                self.tensors[f"{layer}.{part}"] = replace(info, shape=shape)
                self._places[f"{layer}.{part}"] = found.string, rows
                self.tensors[f"{layer}.{SHAPE_PART}"] = TensorInfo((2,), torch.int64, info.file)
                self._shapes[f"{layer}.{SHAPE_PART}"] = (
                    (hidden, intermediate) if projection == DOWN else (intermediate, hidden)
                )

    def _rows(self, expert: str, stack: str) -> int:
        info = self.base.tensors.get(key := f"{expert}.{stack}_{_PARTS[0]}")
        if info is None or len(info.shape) != 2:
            raise ModelError(f"The tensor {key} is missing from {self.folder}, or is no matrix.")
        return info.shape[0]

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        wanted = set(names)
        shapes = {name: torch.tensor(self._shapes[name]) for name in wanted & self._shapes.keys()}
        places = {name: self._places[name] for name in wanted & self._places.keys()}
        others = self.base.read(wanted - shapes.keys() - places.keys())
        stored = self.base.read({key for key, _ in places.values()})
        split = {name: stored[key][rows].contiguous() for name, (key, rows) in places.items()}
        return others | shapes | split


def split_if_joined(checkpoint: Weights) -> Weights:
    is_joined = any(map(_JOINED_KEY.fullmatch, checkpoint.tensors))
    return SplitExperts(checkpoint) if is_joined else checkpoint
