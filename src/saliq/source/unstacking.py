"""Stacks of batched experts, read as the linears of an `ExpertList`."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor, nn

from saliq.checkpoint.weights import View, Weights
from saliq.core.errors import ModelError
from saliq.core.names import CONFIG_FILE
from saliq.formats.vllm_names import leaf
from saliq.hf.batched_experts import STACKS, expert_lists


class UnstackedExperts(View):
    def __init__(self, base: Weights, counts: dict[str, int]) -> None:
        """`counts` has the number of experts in each stack, by its key."""
        super().__init__(base)
        self._places: dict[str, tuple[str, int, slice]] = {}
        for key, count in counts.items():
            module, _, stack = key.rpartition(".")
            info, roles = self.tensors.pop(key), STACKS[stack]
            if len(info.shape) != 3 or info.shape[0] != count or info.shape[2] % len(roles):
                raise ModelError(
                    f"The tensor {key} has the shape {list(info.shape)}, but {CONFIG_FILE} "
                    f"calls for a stack of {count} experts."
                )
            inputs, outputs = info.shape[1], info.shape[2] // len(roles)
            for index in range(count):
                for place, role in enumerate(roles):
                    name = f"{module}.{index}.{role}.weight"
                    self.tensors[name] = replace(info, shape=(outputs, inputs))
                    self._places[name] = key, index, slice(place * outputs, (place + 1) * outputs)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        keys = {name: self._places[name][0] if name in self._places else name for name in names}
        stored = self.base.read(set(keys.values()))
        tensors = {name: stored[key] for name, key in keys.items()}
        for name in tensors.keys() & self._places.keys():
            _, index, outputs = self._places[name]
            tensors[name] = tensors[name][index, :, outputs].T.contiguous()
        return tensors


def unstacked(weights: Weights, model: nn.Module) -> Weights:
    """`weights` under the keys of `model`'s lists of experts, if it has any."""
    sizes = {leaf(name): len(experts) for name, experts in expert_lists(model).items()}
    counts = {
        key: sizes[owner]
        for key in weights.tensors
        if leaf(key) in STACKS and (owner := leaf(key.rpartition(".")[0])) in sizes
    }
    return UnstackedExperts(weights, counts) if counts else weights
