"""compressed-tensors: its entry, and which layers each of the entry's groups is for."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from saliq.core.errors import ModelError
from saliq.formats.cache_scales import has_fp8_cache
from saliq.formats.compressed_groups import LAYOUT_NAMES, UNSTATED, read_group, write_group
from saliq.formats.compressed_layouts import AnyScheme, layout_for
from saliq.formats.config_fields import read_names, unknown
from saliq.formats.format import (
    Declared,
    Entry,
    Format,
    Grid,
    InTransformers,
    InVllm,
    Names,
    Schemes,
)
from saliq.formats.name_patterns import (
    ANY_PREFIX,
    float_roots,
    matching,
    pattern_within,
)
from saliq.formats.vllm_names import (
    as_prefixed,
    as_run,
    experts_of,
    head_as_run,
    is_embeddings,
    leaf,
)
from saliq.schemes.affine import Affine
from saliq.schemes.base import Scheme

# Has transformers unpack the layers while loading, and not at the first call.
UNPACK_KEY = "dequantize"
_MIXED = "mixed-precision"
# vLLM gives the embeddings of some models no name, and so finds them only by their class.
_EMBEDDING = "Embedding"
_HEAD = "lm_head"
_ALL_EXPERTS = r"re:.*\.experts\.\d+\."
# All of a name before the module that owns the blocks. vLLM renames that part in multimodal models.
_BLOCK_OWNER = re.compile(r"^(?:.*?\.)??(?=\w+\.\w+\.\d+\.)")
# vLLM judges a module of experts by these.
_FIRST_EXPERT = ("0.gate_proj", "0.up_proj", "0.down_proj")


def config_groups(entry: Entry) -> list[dict[str, Any]]:
    """One for each kind of layer, and each with its `weights`. What is malformed is empty."""
    groups = entry.get("config_groups")
    found = []
    for group in groups.values() if isinstance(groups, dict) else ():
        has_weights = isinstance(group, dict) and isinstance(group.get("weights"), dict)
        found.append(group if has_weights else {"weights": {}})
    return found


def _grid_of(group: Mapping[str, Any]) -> Grid:
    return group["weights"].get("num_bits", 8), bool(group["weights"].get("symmetric", True))


def _targets_of(group: Mapping[str, Any]) -> list[str]:
    targets = group.get("targets")
    return [str(target) for target in targets] if isinstance(targets, list) else []


def _selected(patterns: Names, names: Names) -> set[str]:
    if "Linear" in patterns:
        return set(names)
    found = set(names).intersection(patterns)
    found.update(filter(is_embeddings, names) if _EMBEDDING in patterns else ())
    return found.union(*(matching(p[3:], names) for p in patterns if p.startswith("re:")))


def _expert_targets(schemes: Schemes) -> dict[str, Scheme]:
    """Loaders try every target on every layer, so experts that are alike share one."""
    if len(set(schemes.values())) == 1:
        return {_ALL_EXPERTS: next(iter(schemes.values()))}
    by_module = defaultdict(list)
    for name in schemes:
        by_module[as_run(name)].append(name)
    targets: dict[str, Scheme] = {}
    for module, names in by_module.items():
        if len({schemes[name] for name in names}) > 1:
            targets |= {name: schemes[name] for name in names}
        else:
            from_block_list = re.sub(r"^(?:.*?\.)??(?=\w+\.\d+\.)", "", module)
            targets[rf"re:{ANY_PREFIX}{re.escape(from_block_list)}\.\d+\."] = schemes[names[0]]
    return targets


def _fused_targets(names: Names) -> list[str]:
    """vLLM 0.26 takes a fused layer for any `Linear`, unless a target has its own name."""
    fused = {as_run(name): name for name in sorted(names) if as_run(name) != name}
    # transformers takes a pattern that mentions experts to be for the routed ones.
    listed = [name for name in fused if "experts" in name]
    if not (rest := [name for name in fused if name not in listed]):
        return listed
    # It also warns of each target that matches nothing, so one stored layer goes with the rest.
    ends = [*(_BLOCK_OWNER.sub("", as_prefixed(name), 1) for name in rest), fused[rest[0]]]
    return [*listed, f"re:{ANY_PREFIX}({'|'.join(map(re.escape, ends))})$"]


def _ignored(packed: Names, floats: Names) -> list[str]:
    experts = {module for name in floats if (module := experts_of(name))}
    return sorted(
        {
            *(name for name in floats if not experts_of(name)),
            *(f"{module}.{projection}" for module in experts for projection in _FIRST_EXPERT),
            *(f"re:{pattern_within(root)}" for root in float_roots(packed, floats)),
        }
    )


class CompressedTensors(Format):
    name, layout = "compressed-tensors", AnyScheme()
    sets_experts_apart = True
    has_group_sizes = has_cache_scales = packs_embeddings = True
    has_entry = True
    names_head = True
    states_symmetry = True
    transformers = InTransformers(
        packages=("compressed-tensors",),
        keeps_layers=True,
        loads_experts=True,
        lists_batched_experts=True,
        loads_head=True,
    )
    vllm = InVllm(loads=True, splits_expert_groups=False, stops_at_float_only=True)

    def holds(self, scheme: Scheme) -> bool:
        return not isinstance(scheme, Affine)

    def parse(self, entry: Entry, origin: str) -> Declared:
        if entry.get("transform_config"):
            raise unknown(origin, "a `transform_config`")
        if (layout := entry.get("format")) not in (*LAYOUT_NAMES, _MIXED):
            raise unknown(origin, f"the compressed-tensors format {layout!r}")
        if not isinstance(groups := entry.get("config_groups"), dict) or not groups:
            raise ModelError(f"{origin} has no `config_groups`.")
        usual = None if layout == _MIXED else layout
        schemes = [read_group(group, usual, origin) for group in groups.values()]
        sizes = {scheme.group_size for scheme in schemes}
        with_zeros = {scheme.bits for scheme in schemes if not scheme.symmetric}
        without = {scheme.bits for scheme in schemes if scheme.symmetric}
        is_plain = len(sizes) == 1 and all(scheme.is_plain for scheme in schemes)
        if UNSTATED in sizes and not is_plain:
            raise ModelError(f"A config group in {origin} has no group size.")
        targets = [tuple(_targets_of(group)) for group in groups.values()]
        is_plain &= UNSTATED in sizes or not any(_EMBEDDING in own for own in targets)
        return Declared(
            self,
            entry,
            sizes.pop() or None if len(sizes) == 1 else None,
            symmetric=not with_zeros,
            skipped=read_names(entry, "ignore", origin),
            widths={bits: bits not in with_zeros for bits in with_zeros | without},
            mixed_widths=frozenset(with_zeros & without),
            has_fp8_cache=has_fp8_cache(entry, origin),
            groups=() if is_plain else tuple(zip(schemes, targets, strict=True)),
        )

    def declared_schemes(self, declared: Declared, names: Names) -> dict[str, list[Scheme]]:
        """A name is more exact than a pattern. Any may be meant in another spelling."""
        named: dict[str, list[Scheme]] = {}
        for scheme, targets in reversed(declared.groups):
            patterns = [target for target in targets if target.startswith(("re:", _EMBEDDING))]
            named |= {name: [scheme] for name in _selected(patterns, names)}
        for scheme, targets in declared.groups:
            named |= {name: [scheme] for name in targets}
        general_first = sorted(declared.groups, key=lambda group: "Linear" not in group[1])
        return {name: named.get(name, [scheme for scheme, _ in general_first]) for name in names}

    def make_entry(
        self, scheme: Scheme, packed: Names, floats: Names, named: Schemes
    ) -> dict[str, Any]:
        experts = {name: named.get(name, scheme) for name in packed if experts_of(name)}
        targets = {"Linear": scheme} | {n: own for n, own in named.items() if n not in experts}
        for own in set(targets.values()) - {scheme}:
            names = [name for name in named if targets.get(name) == own]
            targets |= dict.fromkeys(_fused_targets(names), own)
        if _HEAD in named:
            targets[head_as_run(_HEAD, packed)] = named[_HEAD]
        if table := next(filter(is_embeddings, named), None):
            targets[_EMBEDDING] = named[table]
        if set(experts.values()) - {scheme}:
            targets |= _expert_targets(experts)
        by_scheme = defaultdict(list)
        for target, own in targets.items():
            by_scheme[own].append(target)
        layouts = {layout_for(own).name for own in by_scheme}
        is_plain = all(own.is_plain for own in by_scheme)
        groups = (write_group(own, names, not is_plain) for own, names in by_scheme.items())
        return {
            "quant_method": "compressed-tensors",
            "format": layouts.pop() if len(layouts) == 1 else _MIXED,
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": _ignored(packed, floats),
        }

    def is_reordered(self, entry: Entry) -> bool:
        orders = (group["weights"].get("actorder") for group in config_groups(entry))
        return any(order in ("group", "dynamic", True) for order in orders)

    def floats_in_transformers(self, declared: Declared, names: Names) -> set[str]:
        targets = [t for group in config_groups(declared.entry) for t in _targets_of(group)]
        return set(names) - (_selected(targets, names) - _selected(declared.skipped, names))

    def floats_in_vllm(self, declared: Declared, names: Names, packed: Names) -> set[str]:
        """As in transformers, but that the first expert stands for its module."""
        first = {as_run(name): f"{as_run(name)}.0.down_proj" for name in names if experts_of(name)}
        first |= {as_run(n): n for n in names if n.removesuffix(leaf(n)).endswith(".experts.0.")}
        stand_ins = {name: first.get(as_run(name), name) for name in names}
        ignored = self.floats_in_transformers(declared, set(stand_ins.values()))
        return {name for name in names if stand_ins[name] in ignored}

    def usual_grid(self, entry: Entry) -> Grid:
        for group in config_groups(entry):
            if "Linear" in _targets_of(group):
                return _grid_of(group)
        return super().usual_grid(entry)

    def named_grids(self, entry: Entry, names: Names) -> dict[str, Grid]:
        found: dict[str, Grid] = {}
        for group in config_groups(entry):
            targets = [target for target in _targets_of(group) if target != "Linear"]
            found = dict.fromkeys(_selected(targets, names), _grid_of(group)) | found
        return found

    def experts_grid(self, entry: Entry) -> Grid:
        """Of the first group with a pattern that mentions them, or else with a plain target."""
        groups = config_groups(entry)
        targets = [(target, group) for group in groups for target in _targets_of(group)]
        named = [group for t, group in targets if t.startswith("re:") and "experts" in t]
        general = [group for t, group in targets if not t.startswith("re:")]
        candidates = [*named, *general, *groups]
        return _grid_of(candidates[0]) if candidates else self.usual_grid(entry)
