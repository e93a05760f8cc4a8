"""What mlx-lm stores otherwise than a layer at a time: stacked experts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from saliq.checkpoint.weights import View, Weights
from saliq.conversion.staging import Unit
from saliq.formats.mlx import STACKED, expert_name, stacked_name
from saliq.formats.vllm_names import experts_of


def stacked(units: Iterable[Unit]) -> Iterator[Unit]:
    """`units` have a block's experts one after another, in their order."""
    module, waiting = None, defaultdict(list)

    def finished() -> Iterator[Unit]:
        if module is not None:
            yield module, {key: _stack(waiting.pop(key)) for key in list(waiting)}

    for name, tensors in units:
        if (own := experts_of(name.removesuffix(".weight"))) != module:
            yield from finished()
            module = own
        if own is None:
            yield name, tensors
            continue
        for key, tensor in tensors.items():
            layer, _, part = key.rpartition(".")
            waiting[f"{stacked_name(layer)}.{part}"].append(tensor)
    yield from finished()


def _stack(tensors: list[Tensor]) -> Tensor:
    """As bytes, since PyTorch has few operations for uint32."""
    return torch.stack([tensor.view(torch.uint8) for tensor in tensors]).view(tensors[0].dtype)


class MlxWeights(View):
    """With a layer for each expert's projection."""

    def __init__(self, base: Weights) -> None:
        super().__init__(base)
        self._places: dict[str, tuple[str, int]] = {}
        for key, info in base.tensors.items():
            stack, _, part = key.rpartition(".")
            if f".{STACKED}." in stack and len(info.shape) == 3:
                del self.tensors[key]
                for index in range(info.shape[0] if info.count else 0):
                    self._places[name := f"{expert_name(stack, index)}.{part}"] = key, index
                    self.tensors[name] = replace(info, shape=info.shape[1:])

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        wanted = set(names)
        places = {name: self._places[name] for name in wanted & self._places.keys()}
        stacks = self.base.read({key for key, _ in places.values()})
        experts = {name: stacks[key][index] for name, (key, index) in places.items()}
        return self.base.read(wanted - places.keys()) | experts
