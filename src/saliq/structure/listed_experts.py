"""Experts as remote code often has them: a list of small modules, each given only its tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from saliq.core.scale_groups import ScaleGroup
from saliq.hf.linears import is_linear
from saliq.hf.paused_forward import Entering
from saliq.hf.skeleton import Block, signature
from saliq.structure.fake_weights import TOKENS, noise
from saliq.structure.observe import observe
from saliq.structure.probe import Probe

Calls = Mapping[nn.Module, Sequence[Tensor]]


def _first_call(member: nn.Module, calls: Calls) -> Tensor | None:
    inner = set(member.modules())
    return next((made[0] for module, made in calls.items() if module in inner), None)


def _is_routed(members: Sequence[nn.Module], calls: Calls) -> bool:
    given = [call for member in members if (call := _first_call(member, calls)) is not None]
    if any(not len(call) or len(call) % TOKENS for call in given):
        return True
    if 0 < len(given) < len(members):
        return len(members) > 2  # Of two, the other is more likely there for images.
    # Where every expert gets every token, each still gets them in an order of its own.
    return any(
        torch.equal(one.sort().values, other.sort().values) and not torch.equal(one, other)
        for one, other in pairwise(given)
    )


def listed_experts(block: nn.Module, calls: Calls) -> dict[str, list[str]]:
    """The lists in `block` among whose members tokens were shared out, with the members' names."""
    inner = set(block.modules())
    calls = {module: made for module, made in calls.items() if module in inner}
    found: dict[str, list[str]] = {}
    for name, module in block.named_modules():
        if not isinstance(module, nn.ModuleList | nn.ModuleDict):
            continue
        members = {
            f"{name}.{key}": member
            for key, member in module.named_children()
            if any(map(is_linear, member.modules()))
        }
        is_nested = name.startswith(tuple(f"{outer}." for outer in found))
        if len(members) > 1 and not is_nested and _is_routed(list(members.values()), calls):
            found[name] = list(members)
    return found


def list_routers(block: nn.Module, lists: Mapping[str, Sequence[str]]) -> list[str]:
    """The modules beside each list whose matrix has an output for every expert."""
    routers = []
    for name, members in lists.items():
        parent = name.rpartition(".")[0]
        for path, module in block.get_submodule(parent).named_modules(prefix=parent):
            shape: Sequence[int] = getattr(module._parameters.get("weight"), "shape", ())
            if len(shape) == 2 and shape[0] == len(members) and not path.startswith(f"{name}."):
                routers.append(path)
    return routers


def _observed_alone(probe: Probe, member: str, linears: Sequence[str]) -> list[ScaleGroup]:
    """With names relative to the expert. Empty if it takes more than its tokens."""
    block, prefix = probe.entry.block, f"{member}."
    expert = Block(block.index, block.path(member), block.module.get_submodule(member))
    tensors = {n.removeprefix(prefix): t for n, t in probe.tensors.items() if n.startswith(prefix)}
    tokens = noise(TOKENS, probe.entry.hidden.shape[-1], seed=0)
    alone = Probe(
        Entering(expert, (tokens,), {}),
        linears,
        lambda name, *args: probe.multiply(prefix + name, *args),
        tensors,
    )
    try:
        return observe(alone)
    except Exception:  # From the model's own code.
        return []


def expert_groups(probe: Probe, members: Sequence[str]) -> list[ScaleGroup]:
    """The groups of those `probe.linears` that are in `members`. Scales stay within an expert."""
    known: dict[tuple[object, ...], list[ScaleGroup]] = {}
    groups: list[ScaleGroup] = []
    for member in members:
        own = [name for name in probe.linears if f"{name}.".startswith(f"{member}.")]
        inner = [name.removeprefix(f"{member}.") for name in own if name != member]
        kind = (signature(probe.entry.block.module.get_submodule(member)), *inner)
        if kind not in known:
            known[kind] = _observed_alone(probe, member, inner) if inner else []
        found = [_moved_into(member, group) for group in known[kind]]
        missed = [name for name in own if not any(name in group.consumers for group in found)]
        groups += [*found, *(ScaleGroup((name,), None, (0.0,), is_routed=True) for name in missed)]
    return groups


def _moved_into(member: str, group: ScaleGroup) -> ScaleGroup:
    producer = group.producer and replace(group.producer, name=f"{member}.{group.producer.name}")
    consumers = tuple(f"{member}.{name}" for name in group.consumers)
    readers = tuple(replace(r, parameter=f"{member}.{r.parameter}") for r in group.readers)
    return ScaleGroup(consumers, producer, (0.0,) * len(consumers), readers, is_routed=True)
