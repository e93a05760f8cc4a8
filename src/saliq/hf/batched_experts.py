"""Experts that a model multiplies all at once, as Llama 4 does, seen as a list of MLPs.

Such a module is given every token once for each expert, and zeros where the router chose another.
vLLM and transformers both load its packed experts one by one, under the names of that list.
"""

import copy
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from saliq.hf.experts import DOWN, GATE, UP, is_experts

GATE_UP = "gate_up_proj"
# The projections in each stack `[experts, in, out]`, which lie side by side along the outputs.
STACKS = {GATE_UP: (GATE, UP), DOWN: (DOWN,)}
_TRIAL_EXPERTS, _TRIAL_WIDTH, _TRIAL_TOKENS = 2, 3, 5
_APART = re.compile(rf"\.0\.{DOWN}(\.|$)")


class _Expert(nn.Module):
    def __init__(self, stacked: Any) -> None:
        super().__init__()
        _, intermediate, hidden = stacked.down_proj.shape
        options = {"bias": False, "device": "meta", "dtype": stacked.down_proj.dtype}
        self.gate_proj = nn.Linear(hidden, intermediate, **options)
        self.up_proj = nn.Linear(hidden, intermediate, **options)
        self.down_proj = nn.Linear(intermediate, hidden, **options)
        self.act_fn = copy.deepcopy(stacked.act_fn)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(inputs)) * self.up_proj(inputs))


class ExpertList(nn.ModuleList):
    """Stands in for `stacked`, with its weights yet to be given."""

    def __init__(self, stacked: Any) -> None:
        super().__init__(_Expert(stacked) for _ in range(len(stacked.down_proj)))
        self.train(stacked.training).requires_grad_(stacked.down_proj.requires_grad)
        self._stacked = (stacked,)  # In a tuple, so that it is no part of the model.

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.reshape(len(self), -1, inputs.shape[-1])
        outputs = torch.zeros_like(inputs)
        # Zeros give zeros. Leaving them out saves their work, and keeps them from the statistics.
        experts, tokens = inputs.any(-1).nonzero(as_tuple=True)
        counts = experts.bincount(minlength=len(self)).tolist()
        for index, own in enumerate(tokens.split(counts)):
            if len(own):
                outputs[index, own] = self[index](inputs[index, own]).to(outputs.dtype)
        return outputs.flatten(0, 1)

    def stacked(self) -> nn.Module:
        """The model's own module, with this list's float weights."""
        (module,) = self._stacked
        for stack, roles in STACKS.items():
            joined = [torch.cat([getattr(e, role).weight for role in roles]).T for e in self]
            setattr(module, stack, nn.Parameter(torch.stack(joined)))
        return module


@torch.no_grad()
def _computes_as_a_list(module: Any) -> bool:
    """Tried on a copy with a few narrow experts."""
    hidden, random = module.down_proj.shape[2], torch.Generator().manual_seed(0)

    def noise(*shape: int) -> nn.Parameter:
        values = torch.randn(shape, generator=random, device="cpu", dtype=torch.float32)
        return nn.Parameter(values / shape[-2] ** 0.5)

    trial = copy.copy(module)
    trial._parameters = {
        GATE_UP: noise(_TRIAL_EXPERTS, hidden, 2 * _TRIAL_WIDTH),
        DOWN: noise(_TRIAL_EXPERTS, _TRIAL_WIDTH, hidden),
    }
    listed = ExpertList(trial)
    for stack, roles in STACKS.items():
        for expert, joined in zip(listed, getattr(trial, stack), strict=True):
            for role, part in zip(roles, joined.T.chunk(len(roles)), strict=True):
                getattr(expert, role).weight = nn.Parameter(part)
    inputs = 10 * noise(_TRIAL_EXPERTS * _TRIAL_TOKENS, hidden)
    try:
        expected = trial(inputs)
        return torch.allclose(listed(inputs), expected, 1e-3, 1e-4 * float(expected.abs().max()))
    except Exception:  # From the model's own code.
        return False


def _is_batched(module: nn.Module) -> bool:
    shapes = {name: tuple(tensor.shape) for name, tensor in module.named_parameters()}
    if shapes.keys() != STACKS.keys() or is_experts(module) or not hasattr(module, "act_fn"):
        return False
    match shapes[DOWN]:
        case (count, intermediate, hidden) if shapes[GATE_UP] == (count, hidden, 2 * intermediate):
            return _computes_as_a_list(module)
    return False


def batched_experts(model: nn.Module) -> list[str]:
    modules = model.named_modules()
    return [name for name, m in modules if GATE_UP in m._parameters and _is_batched(m)]


def expert_lists(model: nn.Module) -> dict[str, ExpertList]:
    return {name: m for name, m in model.named_modules() if isinstance(m, ExpertList)}


def list_experts(model: nn.Module) -> None:
    """Put an `ExpertList` in the place of each module of batched experts."""
    for name in batched_experts(model):
        model.set_submodule(name, ExpertList(model.get_submodule(name)))


def list_experts_as_stored(model: nn.Module, stored_names: Iterable[str]) -> None:
    """The same, if a checkpoint with these keys or layers has its experts apart."""
    if any(map(_APART.search, stored_names)):
        list_experts(model)
