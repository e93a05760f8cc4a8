"""What each block is given on the way forward, kept until the way back."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from saliq.core.torch_compat import tree_flatten, tree_unflatten
from saliq.hf.paused_forward import Entering
from saliq.hf.skeleton import Block
from saliq.quantization.memory.transfers import Transfers
from saliq.quantization.resume.journal import read_tensors
from saliq.structure.probe import copied


@dataclass(frozen=True)
class _Shelved:
    """Masks and the like are shared."""

    block: Block
    states: dict[str, Tensor] | Path
    rest: list[Any]
    layout: Any


class Shelf:
    def __init__(self, folder: Path, transfers: Transfers, room: int) -> None:
        """Hidden states beyond the device's `room` wait in files."""
        self._folder, self._transfers, self._room = folder, transfers, room
        self._shelved: list[_Shelved] = []

    def put(self, entry: Entering, batch: int) -> None:
        leaves, layout = tree_flatten((entry.args, entry.kwargs))
        # Casting is left to the device, here and below: a move that casts does so on the host.
        states = {
            str(place): leaf.bfloat16()
            for place, leaf in enumerate(leaves)
            if isinstance(leaf, Tensor)
            and (leaf.shape, leaf.dtype) == (entry.hidden.shape, torch.float32)
        }
        rest = [None if str(place) in states else leaf for place, leaf in enumerate(leaves)]
        self._room -= sum(hidden.nbytes for hidden in states.values())
        if self._room >= 0:
            self._shelved.append(_Shelved(entry.block, states, rest, layout))
            return
        path = self._folder / f"given-{entry.block.index:05d}-{batch:05d}"
        self._transfers.write(functools.partial(save_file, filename=path), states)
        self._shelved.append(_Shelved(entry.block, path, rest, layout))

    def _read(self, shelved: _Shelved) -> dict[str, Tensor]:
        if isinstance(shelved.states, dict):
            return {place: shelved.states.pop(place) for place in list(shelved.states)}
        states = self._transfers.uploaded(read_tensors(shelved.states))
        shelved.states.unlink()
        return states

    def taken_back(self) -> Iterator[Entering]:
        """The last block's first, each in the order of its batches."""
        self._transfers.flush()
        order = sorted(self._shelved, key=lambda shelved: -shelved.block.index)
        read = self._transfers.prefetched(self._read, order)
        return map(_entry, order, read)


def _entry(shelved: _Shelved, states: dict[str, Tensor]) -> Entering:
    leaves = copied(shelved.rest)
    shelved.rest.clear()
    for place, hidden in states.items():
        leaves[int(place)] = hidden.float()
    return Entering(shelved.block, *tree_unflatten(leaves, shelved.layout))
