"""Who writes to the residual stream and who reads it, from the data flow of a fake model.

The flow is cut at every layer and norm. Whatever still reaches a block's output writes to the
stream; a layer that the stream reaches, through at most a norm, reads it. No name is consulted.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from saliq.core.torch_compat import TorchDispatchMode, tree_leaves
from saliq.hf.experts import is_experts
from saliq.hf.paused_forward import first_tensor
from saliq.hf.skeleton import Block, lent, replaced
from saliq.source.rotation.weights import Gain
from saliq.structure.fake_weights import FakeModel, noise
from saliq.structure.listed_experts import listed_experts


def _floats(structure: Any) -> list[Tensor]:
    return [t for t in tree_leaves(structure) if isinstance(t, Tensor) and t.is_floating_point()]


class Provenance(TorchDispatchMode):
    """Within this, a result carries the marks of the floats that it was computed from.

    Autograd would lose the trail in code that turns gradients off. A set of marks is an integer,
    with a bit for each, since a residual stream may gather thousands.
    """

    def __init__(self) -> None:
        super().__init__()
        self._bits: dict[str, int] = {}
        self._marks: Any = WeakIdKeyDictionary()  # by storage, so that views share them
        self._used = 0

    def mark(self, tensors: Any, name: str) -> None:
        """In place of any marks that they had."""
        bit = self._bits.setdefault(name, 1 << len(self._bits))
        for tensor in _floats(tensors):
            self._marks[tensor.untyped_storage()] = bit

    def marks_of(self, tensors: Any) -> int:
        found = 0
        for tensor in _floats(tensors):
            found |= self._marks.get(tensor.untyped_storage(), 0)
        return found

    def has(self, marks: int, name: str) -> bool:
        return bool(marks & self._bits.get(name, 0))

    def joined(self, names: Iterable[str]) -> int:
        return sum(self._bits[name] for name in set(names))

    def was_used(self, name: str) -> bool:
        return self.has(self._used, name)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        operation = func.overloadpacket.__name__
        takes_only_shape = operation.startswith("new_") or operation.endswith("_like")
        if not takes_only_shape and (marks := self.marks_of((args, kwargs))):
            self._used |= marks
            for tensor in _floats(result):
                self._marks[tensor.untyped_storage()] = marks
        return result


@dataclass
class Roles:
    """By full names in the running model."""

    readers: dict[str, Gain | None] = field(default_factory=dict)  # each with its norm's
    writers: set[str] = field(default_factory=set)
    norms: dict[str, Gain] = field(default_factory=dict)
    vectors: set[str] = field(default_factory=set)  # parameters that are put in the stream whole
    post_norms: list[str] = field(default_factory=list)  # whose output joins the stream
    unreached: list[str] = field(default_factory=list)  # parameters as wide as it, never used


def _weight_axes(module: nn.Module) -> int:
    """Of a module that has no further layers or norms inside, and else 0."""
    if is_experts(module):
        return 3
    if any(hasattr(inner, "weight") for child in module.children() for inner in child.modules()):
        return 0
    return getattr(module._parameters.get("weight"), "ndim", 0)


def _offset(norm: nn.Module, width: int) -> float:
    """1 for a norm that multiplies by `1 + weight`."""
    with lent(norm, {name: torch.zeros(p.shape) for name, p in norm.named_parameters()}):
        return float(first_tensor(norm(noise(1, 2, width, seed=0))).any())


class ResidualTrace:
    """Runs add up, as each may reach what the others do not. The fake model must be active."""

    def __init__(self, fake: FakeModel, blocks: Sequence[Block], width: int) -> None:
        self._fake = fake
        self._blocks = blocks
        self._width = width
        self._flow = Provenance()
        modules = dict(fake.model.named_modules())
        self._layers = {name: m for name, m in modules.items() if _weight_axes(m) > 1}
        self._norms = {
            name: module
            for name, module in modules.items()
            if _weight_axes(module) == 1 and module.weight.shape == (width,)
        }
        self._wide = [name for name, weight in fake.weights.items() if width in weight.shape]
        for name in self._wide:
            self._flow.mark(fake.weights[name], name)
        self._stream = 0
        self._given: dict[str, int] = defaultdict(int)  # has every module that was called
        self._wide_outputs: set[str] = set()
        self._lists: list[list[str]] = []

    def _cut(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = first_tensor((args, kwargs, torch.empty(0)))
        is_wide = given.shape[-1:] == (self._width,)
        self._given[name] |= self._flow.marks_of(given) if is_wide else 0
        self._flow.mark(output := forward(*args, **kwargs), name)
        if first_tensor(output).shape[-1:] == (self._width,):
            self._wide_outputs.add(name)
        return output

    def _through(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self._stream |= self._flow.marks_of(first_tensor(output))
        return output

    @contextmanager
    def watching(self, is_text: bool) -> Iterator[None]:
        """Around one run of the model."""
        cut = (self._layers | self._norms).items()
        wrapped = [(m, functools.partial(self._cut, name, m.forward)) for name, m in cut]
        wrapped += [
            (b.module, functools.partial(self._through, b.module.forward)) for b in self._blocks
        ]
        with replaced(wrapped), self._flow:
            yield
        for block in self._blocks if is_text else ():
            lists = listed_experts(block.module, self._fake.calls).values()
            self._lists += [[block.path(member) for member in members] for members in lists]

    def roles(self) -> Roles:
        flow, given, roles = self._flow, self._given, Roles()
        in_stream = functools.partial(flow.has, self._stream)
        roles.writers = set(filter(in_stream, self._wide_outputs.intersection(self._layers)))
        roles.post_norms = list(filter(in_stream, self._norms))
        roles.vectors = {
            name
            for name in filter(in_stream, self._wide)
            if self._fake.weights[name].shape[-1] == self._width
        }
        written = flow.joined(roles.writers)
        for name, module in self._norms.items():
            if given.get(name, 0) & written:
                roles.norms[name] = Gain(f"{name}.weight", _offset(module, self._width))
        for name in filter(given.get, self._layers):
            gain = next((g for norm, g in roles.norms.items() if flow.has(given[name], norm)), None)
            if gain or given[name] & written:
                roles.readers[name] = gain
        reached = set(given).union(*(self._share(roles, members) for members in self._lists))
        roles.unreached = [
            name
            for name in self._wide
            if not flow.was_used(name) and name.rpartition(".")[0] not in reached
        ]
        return roles

    def _share(self, roles: Roles, members: Sequence[str]) -> set[str]:
        """Listed experts that no token chose do as the others. Returns the layers accounted for."""
        alike = defaultdict(list)
        for member in members:
            for inner, _ in self._fake.model.get_submodule(member).named_modules():
                alike[inner].append(f"{member}.{inner}".rstrip("."))
        known = set()
        for names in alike.values():
            if not any(name in self._given and name in self._layers for name in names):
                continue
            known.update(names)
            if gains := [roles.readers[name] for name in names if name in roles.readers]:
                roles.readers |= dict.fromkeys(names, gains[0])
            if roles.writers.intersection(names):
                roles.writers.update(names)
        return known
