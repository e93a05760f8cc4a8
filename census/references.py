"""Float models that a result is compared with. The arithmetic here is independent of saliq's."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from saliq.core.stored_scales import LayerScales, read_scales
from saliq.hf.batched_experts import ExpertList, batched_experts
from saliq.hf.experts import Experts
from saliq.hf.linears import is_linear, oriented

_MAX_CODE = 15


@torch.no_grad()
def with_listed_experts(model: nn.Module) -> nn.Module:
    """With batched experts under the names that a report gives them."""
    if not (names := batched_experts(model)):
        return model
    twin = copy.deepcopy(model)
    for name in names:
        stacks = twin.get_submodule(name)
        twin.set_submodule(name, experts := ExpertList(stacks))
        for expert, first, down in zip(experts, stacks.gate_up_proj, stacks.down_proj, strict=True):
            for linear, weight in zip(expert.children(), (*first.chunk(2, 1), down), strict=False):
                linear.weight = nn.Parameter(weight.T.contiguous())
    return twin


def _packed(model: nn.Module, report: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Views `[..., out, in]` of the weights that the report lists as packed."""
    modules = dict(model.named_modules())
    for name in (layer["name"] for layer in report["layers"]):
        if name in modules and is_linear(modules[name]):
            yield name, oriented(modules[name], model.get_parameter(f"{name}.weight"))
        else:
            layout = Experts.of(modules[name.rpartition(".")[0]])
            yield name, layout.oriented(model.get_parameter(name))


@torch.no_grad()
def folded(model: nn.Module, reloaded: nn.Module, report: dict[str, Any], out: Path) -> nn.Module:
    """The result without rounding: its own float tensors, and scaled originals for the others."""
    twin, scales = copy.deepcopy(model), read_scales(out) or {}
    packed = dict(_packed(twin, report))
    stored = dict(reloaded.named_parameters(remove_duplicate=False))
    for name, parameter in twin.named_parameters():
        if name in stored and name.removesuffix(".bias") not in packed:
            parameter.copy_(stored[name])
    biases = dict(twin.named_parameters())
    for name, weight in packed.items():
        chosen = scales.get(name, LayerScales())
        if chosen.input_scale is not None:
            weight *= chosen.input_scale[..., None, :]
        if chosen.output_scale is not None:
            weight /= chosen.output_scale[..., None]
            if f"{name}.bias" in biases:  # The stored one is rounded to float16.
                biases[f"{name}.bias"] /= chosen.output_scale
    return twin


@torch.no_grad()
def plainly_rounded(model: nn.Module, report: dict[str, Any]) -> nn.Module:
    """The same layers, with each group rounded to the nearest of 16 levels across its range."""
    twin, size = copy.deepcopy(model), report["recipe"]["group_size"]
    for _, weight in _packed(twin, report):
        groups = weight.reshape(-1, size if size > 0 else weight.shape[-1])
        low, high = groups.aminmax(dim=1, keepdim=True)
        step = (high - low).clamp(min=1e-5) / _MAX_CODE
        zero = (-low / step).round().clamp(0, _MAX_CODE)
        codes = ((groups / step).round() + zero).clamp(0, _MAX_CODE)
        weight.copy_(((codes - zero) * step).view(weight.shape))
    return twin
