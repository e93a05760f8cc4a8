"""Learning a model's structure from its fake model: what can be packed, and in which groups."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from saliq.core.scale_groups import ScaleGroup
from saliq.hf.experts import is_experts
from saliq.hf.linears import is_linear
from saliq.hf.paused_forward import Entering, stopping_at_blocks
from saliq.hf.skeleton import Block, signature
from saliq.source.model import Source
from saliq.structure.blocks import bare_matrices
from saliq.structure.fake_weights import FakeModel
from saliq.structure.listed_experts import Calls, expert_groups, list_routers, listed_experts
from saliq.structure.observe import observe, routers
from saliq.structure.probe import Probe
from saliq.structure.side_channels import is_chain, proved_on_model, record

_ROUTER = "it routes tokens to experts"
_BARE = "it is not a linear layer"

Lists = Mapping[str, Sequence[str]]  # of experts, each with its members


@dataclass(frozen=True)
class Structure:
    entries: list[Entering]  # what each block was given, to probe it with again
    groups: list[list[ScaleGroup]]
    unused: dict[str, str]  # what cannot be packed, with the reason
    is_chain: bool  # whether a block's output is all that later blocks need of the past


def _is_listed(name: str, lists: Lists) -> bool:
    return name.startswith(tuple(f"{path}." for path in lists))


def _obstacle(fake: FakeModel, path: str, is_reached: bool) -> str | None:
    if fake.model.get_submodule(path) not in fake.plain:
        return "it computes more than a product"
    if fake.is_read_directly(path):
        return "the model's code reads its weight directly"
    return None if is_reached else "text does not pass through it"


def _probe(fake: FakeModel, entry: Entering, linears: Sequence[str]) -> Probe:
    block = entry.block
    stand_ins = {name: block.module.get_submodule(name).forward for name in linears}
    tensors = {
        name: fake.weights[block.path(name)]
        for name, _ in block.module.named_parameters()
        if not is_linear(block.module.get_submodule(name.rpartition(".")[0]))
    }
    return Probe(entry, linears, lambda name, *args: stand_ins[name](*args), tensors)


def _has_matrix(module: nn.Module) -> bool:
    return getattr(module._parameters.get("weight"), "ndim", 0) == 2


def _routers(fake: FakeModel, entry: Entering, linears: Sequence[str], lists: Lists) -> list[str]:
    modules = dict(entry.block.module.named_modules())
    found = list_routers(entry.block.module, lists)
    if mixtures := [name for name, module in modules.items() if is_experts(module)]:
        found += routers(_probe(fake, entry, list(dict.fromkeys([*linears, *mixtures]))))
        # Most routers are no linears, but loaders that take them for one must be told.
        parents = tuple(name.rpartition(".")[0] for name in mixtures)
        found += [
            name
            for name, module in modules.items()
            if name.startswith(parents) and module not in fake.plain and _has_matrix(module)
        ]
    return found


def _groups(fake: FakeModel, entry: Entering, linears: list[str], lists: Lists) -> list[ScaleGroup]:
    """Listed experts come first: a batch that has passed them must wait for those that have not."""
    listed = _probe(fake, entry, [name for name in linears if _is_listed(name, lists)])
    groups = expert_groups(listed, [member for members in lists.values() for member in members])
    for group in observe(_probe(fake, entry, [n for n in linears if not _is_listed(n, lists)])):
        # An expert that happened to get every token passes for a float reader.
        is_mistaken = any(reader.module in listed.linears for reader in group.readers)
        groups.append(replace(group, producer=None, readers=()) if is_mistaken else group)
    return groups


def _bare(block: Block, declared: Collection[str]) -> dict[str, str]:
    names = [block.path(name).removesuffix(".weight") for name in bare_matrices(block.module)]
    return {name: _BARE for name in names if name not in declared}


class _Tracer:
    def __init__(self, fake: FakeModel, wanted: Collection[str], calls: Calls) -> None:
        self._fake = fake
        self._wanted = wanted
        self._calls = calls
        self._known: dict[tuple[object, ...], tuple[list[ScaleGroup], list[str]]] = {}
        self.unused: dict[str, str] = {}

    def _packable(self, block: Block, lists: Lists) -> list[str]:
        linears = []
        for name, module in block.module.named_modules():
            if (path := block.path(name)) not in self._wanted:
                continue
            is_reached = module in self._calls or _is_listed(name, lists)
            if reason := _obstacle(self._fake, path, is_reached):
                self.unused[path] = reason
            else:
                linears.append(name)
        return linears

    def check_outside(self, blocks: Sequence[Block]) -> None:
        inside, fake = tuple(block.path("") for block in blocks), self._fake
        for path in (path for path in self._wanted if not path.startswith(inside)):
            if reason := _obstacle(fake, path, fake.model.get_submodule(path) in self._calls):
                self.unused[path] = reason

    def groups_of(self, entry: Entering) -> list[ScaleGroup]:
        fake, block = self._fake, entry.block
        lists = listed_experts(block.module, self._calls)
        linears = self._packable(block, lists)
        if (kind := (signature(block.module), *linears, *lists)) not in self._known:
            routing = _routers(fake, entry, linears, lists)
            others = [name for name in linears if name not in routing]
            self._known[kind] = _groups(fake, entry, others, lists), routing
        groups, routing = self._known[kind]
        self.unused |= dict.fromkeys(map(block.path, routing), _ROUTER)
        self.unused |= _bare(block, self.unused)
        return groups


def trace_structure(source: Source, wanted: Collection[str]) -> Structure:
    """`wanted` are the full names of the linears, and modules of experts, to be packed."""
    known = source.structures
    if (key := frozenset(wanted)) not in known:
        known[key] = _traced(source, wanted)
    return known[key]


def _traced(source: Source, wanted: Collection[str]) -> Structure:
    fake = FakeModel(source.model)
    with fake.active(), stopping_at_blocks(source.blocks):
        recording = record(fake)
        calls = {module: list(made) for module, made in fake.calls.items()}
        tracer = _Tracer(fake, set(wanted), calls)
        groups = [tracer.groups_of(entry) for entry in recording.entries]
        tracer.check_outside(source.blocks)
        if not (chained := is_chain(fake, recording)):
            probes = [
                _probe(fake, entry, [name for group in found for name in group.consumers])
                for entry, found in zip(recording.entries, groups, strict=True)
            ]
            groups = proved_on_model(fake, recording, probes, groups)
    return Structure(recording.entries, groups, tracer.unused, chained)
