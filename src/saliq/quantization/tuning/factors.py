"""The factors on a model's steps, with Adam's moments. They wait on the host, and are saved."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from saliq.conversion.staging import write_tensors
from saliq.core.files import file_digest
from saliq.hf.skeleton import Block
from saliq.quantization.blocks.forward import SolvedLinear
from saliq.quantization.resume.journal import intact_record, read_tensors, write_record

Layers = Mapping[str, SolvedLinear]

_RECORD_FILE = "factors.json"
_MOMENTUM, _MEMORY = 0.9, 0.99
_WARMING_SHARE = 0.05
# For levels one step apart from end to end. With more bits, steps have less far to move.
_RATE = 2.0**-6


def by_layer(flat: Tensor, layers: Layers) -> dict[str, Tensor]:
    """Views in the shapes of the layers' steps."""
    steps = [solved.weight.steps for solved in layers.values()]
    parts = flat.split([own.numel() for own in steps])
    return {
        name: part.view(own.shape) for name, part, own in zip(layers, parts, steps, strict=True)
    }


def blank(layers: Layers, device: torch.device) -> Tensor:
    return torch.zeros(sum(own.weight.steps.numel() for own in layers.values()), device=device)


class StepFactors:
    def __init__(self, folder: Path, updates: int) -> None:
        """Goes on from what `folder` has of a descent of so many `updates`."""
        self._folder, self.updates, self.done = folder, updates, 0
        # By block: the factors' logarithms, and the two moments of their gradients.
        self._states: dict[str, Tensor] = {}
        if (record := intact_record(folder / _RECORD_FILE)) and record["updates"] == updates:
            self.done = record["done"]
            self._states = read_tensors(self._path())

    def _path(self) -> Path:
        return self._folder / f"factors-{self.done:06d}"

    def save(self) -> None:
        write_tensors(path := self._path(), self._states)
        digests = {path.name: file_digest(path)}
        record = {"updates": self.updates, "done": self.done, "digests": digests}
        write_record(self._folder / _RECORD_FILE, record)
        for older in set(self._folder.glob("factors-*")) - {path}:
            older.unlink()

    def _state(self, block: Block, layers: Layers) -> Tensor:
        if block.name not in self._states:
            self._states[block.name] = blank(layers, torch.device("cpu")).repeat(3, 1)
        return self._states[block.name]

    def of(self, block: Block, layers: Layers, device: torch.device) -> dict[str, Tensor]:
        return by_layer(self._state(block, layers)[0].to(device).exp(), layers)

    def applied(self, block: Block, layers: Layers, device: torch.device) -> Layers:
        factors = self.of(block, layers, device)
        return {
            name: replace(own, weight=replace(own.weight, steps=own.weight.steps * factors[name]))
            for name, own in layers.items()
        }

    def descend(self, block: Block, layers: Layers, gradient: Tensor) -> None:
        """One block's part of the next update. `gradient` is laid out as a `blank`."""
        stored, count = self._state(block, layers), self.done + 1
        logarithms, means, squares = state = stored.to(gradient.device)
        means.lerp_(gradient, 1 - _MOMENTUM)
        squares.lerp_(gradient.square(), 1 - _MEMORY)
        share = min(count / math.ceil(_WARMING_SHARE * self.updates), 1 - self.done / self.updates)
        rate = _RATE * share * math.sqrt(1 - _MEMORY**count) / (1 - _MOMENTUM**count)
        moves = (means / squares.sqrt()).nan_to_num_(0, 0, 0)
        for name, move in by_layer(moves, layers).items():
            move *= rate / 2 ** layers[name].weight.bits
        logarithms -= moves
        stored.copy_(state)
