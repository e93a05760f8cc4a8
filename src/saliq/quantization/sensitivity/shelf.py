"""What each block is given on the way forward, kept on disk until the way back."""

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
    """The hidden states wait in a file. Masks and the like are shared."""

    block: Block
    path: Path
    rest: list[Any]
    layout: Any


class Shelf:
    def __init__(self, folder: Path, transfers: Transfers) -> None:
        self._folder, self._transfers = folder, transfers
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
        path = self._folder / f"given-{entry.block.index:05d}-{batch:05d}"
        self._transfers.write(functools.partial(save_file, filename=path), states)
        self._shelved.append(_Shelved(entry.block, path, rest, layout))

    def _read(self, shelved: _Shelved) -> dict[str, Tensor]:
        states = self._transfers.uploaded(read_tensors(shelved.path))
        shelved.path.unlink()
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
