"""Deciding, from shapes alone, which linears are packed and in what groups."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from saliq.conversion import llama_cpp
from saliq.core.errors import ModelError, SettingsError
from saliq.core.files import format_bytes
from saliq.core.scale_groups import ScaleGroup
from saliq.formats import awq_gemm, mlx
from saliq.formats.layout import Layout
from saliq.formats.names import default_format
from saliq.formats.registry import AWQ, COMPRESSED_TENSORS, FORMATS, GGUF, GPTQ, LAYOUTS, MLX
from saliq.formats.vllm_names import marlin_misreads, must_be_float
from saliq.hf.auto_classes import is_encoder_decoder
from saliq.hf.experts import DOWN, Experts, is_experts
from saliq.hf.linears import is_linear, linear_shape
from saliq.hf.skeleton import Block, vocabulary_tables
from saliq.quantization.plan import named_schemes
from saliq.recipe.efforts import Effort
from saliq.recipe.settings import Recipe
from saliq.schemes import PER_CHANNEL, STANDARD_GROUP_SIZES, WIDTHS
from saliq.schemes.affine import Affine
from saliq.schemes.base import Scheme
from saliq.schemes.ggml import SMALL_BLOCK, TYPES
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.named import SCHEMES
from saliq.source.model import Source
from saliq.source.tracing import Structure, trace_structure

GROUP_SIZE_UNIT = 16
MEASURED_WIDTH = 4
_SENSITIVITY_ROWS = 48
OUTSIDE = "it is outside the blocks"
FOR_VLLM = "vLLM cannot load it packed"
_OVERSIZED = "its weights are past float16's range"
_ANY_TYPE = TYPES["Q4_0"]

Shapes = Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class Head:
    """A layer outside the blocks that is to be packed: the head, the embeddings or a tower's."""

    name: str
    shape: tuple[int, int]
    bits: int  # In a mix, the most that it may get.
    is_tied: bool  # whether its stored weight serves as the other table too


@dataclass(frozen=True)
class Plan:
    """Linears go by their full names in the running model."""

    scheme: Scheme
    effort: Effort
    packed: Shapes  # a stack of experts is one entry, with the outputs of them all
    experts: Mapping[str, Experts]  # the modules whose stacks are packed
    floats: Mapping[str, str]  # the linears that stay as they are, with the reason
    structure: Structure
    notes: list[str]
    # Bits, where they are not the scheme's, by linear or module of experts.
    widths: Mapping[str, int] = field(default_factory=dict)
    is_plain_awq: bool = True  # as the recipe has it
    head: Head | None = None  # It is in neither `packed` nor `floats`.
    target_bits: float | None = None  # `widths` are then chosen once the run has begun
    format: str = "awq"  # of the result
    has_symmetric_experts: bool = False  # though `scheme` has zero points
    # Those of `--scheme`, by linear or module of experts. A mix has them by stack and table too.
    named: Mapping[str, Scheme] = field(default_factory=dict)
    mix: str | None = None
    embeddings: Head | None = None  # If they are tied, they are the packed head as well.
    tower: tuple[Head, ...] = ()  # in neither `packed` nor `floats` either
    # Packed layers for speculative decoding, each with the one whose scheme it has. All are keys.
    drafts: Mapping[str, str] = field(default_factory=dict)
    measures_sensitivity: bool = False

    @property
    def tables(self) -> list[Head]:
        return [table for table in (self.embeddings, self.head) if table]

    @property
    def outer(self) -> list[Head]:
        """All that is packed outside the blocks."""
        return [*self.tables, *self.tower]

    @property
    def fisher_rows(self) -> int:
        """Of the Fisher pass. Zero, if the run has no such pass."""
        return max(self.effort.fisher_rows, _SENSITIVITY_ROWS if self.measures_sensitivity else 0)

    def in_one_pass(self) -> "Plan":
        """Without any Fisher pass that it can do without."""
        return (
            self if self.measures_sensitivity else replace(self, effort=self.effort.in_one_pass())
        )

    @property
    def measured_scheme(self) -> Scheme:
        """That in which a layer's sensitivity is stated."""
        if self.mix:
            return IntegerScheme(MEASURED_WIDTH, SMALL_BLOCK)
        return self.scheme.at(MEASURED_WIDTH)

    @property
    def layout(self) -> Layout:
        """In which blocks are written. Any other format is made from that at the end."""
        if self.mix:
            return GGUF.layout
        if MLX.holds(self.scheme):
            return MLX.layout
        has_one_scheme = not self.widths and not self.has_symmetric_experts
        if self.is_plain_awq and has_one_scheme and FORMATS[self.format] is not COMPRESSED_TENSORS:
            return AWQ.layout
        return COMPRESSED_TENSORS.layout

    def module_of(self, layer: str) -> str:
        """That of a stack of experts. Any other layer is its own."""
        return parent if (parent := layer.rpartition(".")[0]) in self.experts else layer

    def scheme_of(self, layer: str) -> Scheme:
        """Of a linear, a module of experts, one of its stacks, or the head."""
        module = self.module_of(layer)
        if named := self.named.get(layer) or self.named.get(module):
            return named
        if self.layout is AWQ.layout:
            return self.scheme
        for linear in filter(None, (self.head, *self.tower)):
            if linear.name == layer:
                return self.scheme.at(linear.bits)
        if self.embeddings and layer == self.embeddings.name:
            scheme = self.scheme.at(self.embeddings.bits)
            # vLLM looks up no zero points.
            return scheme if MLX.holds(scheme) else replace(scheme, symmetric=True)
        scheme = self.scheme.at(self.widths.get(module, self.scheme.bits))
        if self.has_symmetric_experts and module in self.experts:
            return replace(scheme, symmetric=True)
        return scheme

    @property
    def has_listed_experts(self) -> bool:
        return any(group.is_routed for groups in self.structure.groups for group in groups)

    def parameter(self, layer: str) -> str:
        """The name of a packed layer's weight in the source."""
        return layer if layer.rpartition(".")[0] in self.experts else f"{layer}.weight"


def _matches(pattern: str, name: str) -> bool:
    """A pattern is a run of whole parts of the name, and may hold shell wildcards."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def _matched(source: Source, flag: str, pattern: str, linears: Collection[str]) -> set[str]:
    found = {
        name
        for name in linears
        if _matches(pattern, name) or _matches(pattern, source.own_key(f"{name}.weight"))
    }
    if not found:
        kinds = ", ".join(sorted({name.rpartition(".")[2] for name in linears}))
        raise SettingsError(f"{flag} {pattern!r} matches no linear layer. There are: {kinds}.")
    return found


def _skipped(source: Source, patterns: Collection[str], linears: Collection[str]) -> set[str]:
    return set().union(*(_matched(source, "--skip", pattern, linears) for pattern in patterns))


def _named(source: Source, recipe: Recipe, linears: Collection[str]) -> dict[str, Scheme]:
    choice = recipe.scheme_choice
    if choice.mix:  # Until the types are chosen, one that fits wherever any does.
        return dict.fromkeys(linears, _ANY_TYPE)
    names = dict.fromkeys(linears, choice.usual) if choice.usual else {}
    for pattern, name in choice.by_pattern:
        names |= dict.fromkeys(_matched(source, "--scheme", pattern, linears), name)
    in_bfloat16 = _runs_in_bfloat16(source)
    own = {n: replace(SCHEMES[n], steps_fit_bfloat16=in_bfloat16) for n in set(names.values())}
    return {layer: own[name] for layer, name in names.items()}


def _misfits(shapes: Shapes, size: int) -> list[str]:
    return [name for name, (_, inputs) in shapes.items() if size != PER_CHANNEL and inputs % size]


def _default_group_size(shapes: Shapes) -> int:
    downs = [shape for name, shape in shapes.items() if name.endswith(f".experts.{DOWN}")]

    def cost(size: int) -> tuple[int, bool]:
        return len(_misfits(shapes, size)), any(marlin_misreads(*down, size) for down in downs)

    size = min(STANDARD_GROUP_SIZES, key=cost)
    return PER_CHANNEL if len(_misfits(shapes, size)) == len(shapes) else size


def _check_group_size(size: int, shapes: Shapes) -> None:
    fitting = [s for s in STANDARD_GROUP_SIZES if not _misfits(shapes, s)]
    nearest = min(fitting, key=lambda s: abs(s - size), default=PER_CHANNEL)
    if size != PER_CHANNEL and (size <= 0 or size % GROUP_SIZE_UNIT):
        problem = f"is not a positive multiple of {GROUP_SIZE_UNIT}, nor -1 (per channel)"
    elif misfits := _misfits(shapes, size):
        problem = f"does not divide the {shapes[misfits[0]][1]} inputs of {misfits[0]}"
    else:
        return
    raise SettingsError(f"Group size {size} {problem}. --group-size {nearest} fits this model.")


def _group_size(asked: int | None, shapes: Shapes, notes: list[str]) -> int:
    if asked is None:
        size = _default_group_size(shapes)
        notes.append(
            "Group size -1 (per channel): none of 128, 64 and 32 fits this model."
            if size == PER_CHANNEL
            else f"Group size {size}: the largest of 128, 64 and 32 that fits this model."
        )
        return size
    _check_group_size(asked, shapes)
    if asked not in (*STANDARD_GROUP_SIZES, PER_CHANNEL):
        notes.append(f"Group size {asked} works in saliq, but most engines need 32, 64, 128 or -1.")
    return asked


def _obstacle(source: Source, weight: str, outputs: int, oversized: Collection[str]) -> str | None:
    if not weight.startswith(tuple(block.path("") for block in source.blocks)):
        return OUTSIDE
    if outputs % awq_gemm.CODES_PER_WORD:
        return f"its {outputs} outputs are not a multiple of {awq_gemm.CODES_PER_WORD}"
    if len(source.ties[weight]) > 1:
        return "its weight is shared with another layer"
    if source.stored_keys([weight]).intersection(oversized):
        return _OVERSIZED
    return None


def _width_obstacle(inputs: int, recipe: Recipe) -> str | None:
    """No layer fails this at a standard group size."""
    layout = LAYOUTS[default_format(recipe.is_plain_awq)]
    widths = (
        [] if recipe.is_plain_awq or recipe.scheme_choice.usual else sorted(recipe.block_widths)
    )
    found = (
        (bits, layout.obstacle(1, inputs, IntegerScheme(bits, PER_CHANNEL))) for bits in widths
    )
    return next((f"{why}, which {bits} bits need" for bits, why in found if why), None)


def _describe_floats(floats: Mapping[str, str]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in floats.items():
        if reason != OUTSIDE:
            by_reason.setdefault(reason, []).append(name)
    notes = []
    for reason, names in by_reason.items():
        kinds = sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names})
        listed = names[0] if len(names) == 1 else f"{len(names)} layers ({', '.join(kinds)})"
        notes.append(f"Left in float: {listed}, as {reason}.")
    return notes


def _layers(source: Source) -> dict[str, dict[str, tuple[int, int]]]:
    """For each linear or module of experts, `(out, in)` of its weights by their names."""
    layers = {}
    for name, module in source.model.named_modules():
        if is_linear(module):
            layers[name] = {f"{name}.weight": linear_shape(module)}
        elif is_experts(module):
            layout = Experts.of(module)
            layers[name] = {
                f"{name}.{stack}": (layout.shape(stack)[0] // len(parts), layout.shape(stack)[1])
                for stack, parts in layout.stacks.items()
            }
    return layers


def _can_fold(source: Source, block: Block, group: ScaleGroup, effort: Effort) -> bool:
    if (producer := group.producer) is None or not effort.can_fold(block.module, group):
        return False
    changed = [reader.parameter for reader in group.readers] + [f"{producer.name}.bias"]
    changed += [] if producer.kind == "linear" else [f"{producer.name}.weight"]
    paths = [path for name in changed if (path := block.path(name)) in source.origins]
    return all(source.can_rewrite(p) and len(source.ties.get(p, ())) < 2 for p in paths)


def _storable_folds(
    source: Source, structure: Structure, effort: Effort, named: Mapping[str, Scheme]
) -> Structure:
    def is_kept(block: Block, group: ScaleGroup) -> bool:
        schemes = (named.get(block.path(name)) for name in group.consumers)
        gains = any(scheme is None or scheme.gains_from_scales for scheme in schemes)
        return gains and _can_fold(source, block, group, effort)

    groups = [
        [g if is_kept(block, g) else replace(g, producer=None) for g in found]
        for block, found in zip(source.blocks, structure.groups, strict=True)
    ]
    return replace(structure, groups=groups)


def _head(source: Source, bits: int, linears: Collection[str]) -> Head:
    table = vocabulary_tables(source.model)[1]
    name = next((n for n in linears if source.model.get_submodule(n) is table), None)
    if table is None or name is None:
        raise SettingsError(
            f"--head-bits has no use: {type(source.model).__name__} has no linear output head."
        )
    weight = f"{name}.weight"
    origins = [source.origins[tied] for tied in source.ties[weight]]
    return Head(name, linear_shape(table), bits, origins.count(source.origins[weight]) > 1)


def _with_head(source: Source, plan: Plan, head: Head, oversized: Collection[str]) -> Plan:
    plan = replace(plan, head=head, floats={n: r for n, r in plan.floats.items() if n != head.name})
    scheme, keys = plan.scheme_of(head.name), source.stored_keys([plan.parameter(head.name)])
    reason = plan.structure.unused.get(head.name) or plan.layout.obstacle(*head.shape, scheme)
    if reason := reason or (_OVERSIZED if keys.intersection(oversized) else None):
        raise SettingsError(f"--head-bits cannot pack {head.name}, as {reason}.")
    packed = format_bytes(plan.layout.stored_bytes(*head.shape, scheme))
    stored = format_bytes(sum(source.checkpoint.tensors[key].bytes for key in keys))
    note = f"The head takes {packed} at {head.bits} bits, in place of {stored}."
    if len(source.ties[plan.parameter(head.name)]) > 1:
        note = (
            f"The head is untied from the embeddings, which stay float. At {head.bits} bits it "
            f"adds {packed} to the result, and each token reads that in place of {stored}."
        )
    return replace(plan, notes=[*plan.notes, note])


def _tables(
    source: Source, skipped: Collection[str], oversized: Collection[str]
) -> tuple[Head | None, Head | None]:
    """The embeddings and the head, where a mix can pack them. A tied head goes with the first."""
    names = {module: name for name, module in source.model.named_modules()}
    first, last = (f"{names[table]}.weight" for table in vocabulary_tables(source.model))
    is_tied = last in source.ties[first]

    def table(*weights: str) -> Head | None:
        rows, width = source.model.get_parameter(weights[0]).shape
        modules = [weight.removesuffix(".weight") for weight in weights]
        is_barred = source.stored_keys(weights).intersection(oversized) or width % SMALL_BLOCK
        if is_barred or not set(modules).isdisjoint(skipped):
            return None
        return Head(modules[0], (rows, width), max(WIDTHS), is_tied)

    return (table(first, last), None) if is_tied else (table(first), table(last))


def _is_for_vllm(recipe: Recipe) -> bool:
    """AWQ that was asked for by name is what its users expect, with every linear packed."""
    if recipe.target is not None or recipe.mix:
        return recipe.target == "vllm"
    return recipe.format is None or FORMATS[recipe.format] in (COMPRESSED_TENSORS, GPTQ)


def _runs_in_bfloat16(source: Source) -> bool:
    """Engines go by the configuration."""
    dtype = source.config.dtype or source.config.get_text_config().dtype
    return str(dtype).endswith("bfloat16")


def _suits_fisher_pass(source: Source, plan: Plan, recipe: Recipe) -> bool:
    # Experts are most of a mixture, and get nothing from it.
    is_mixture = bool(plan.experts) or plan.has_listed_experts
    cannot_go_back = source.checkpoint.remote is not None or is_encoder_decoder(source.config)
    return not (is_mixture or cannot_go_back or recipe.fixed_mix)


def make_plan(
    source: Source, recipe: Recipe, oversized: Collection[str] = (), chosen_size: int | None = None
) -> Plan:
    """`oversized` are the keys of tensors that float16 steps cannot span.

    A `chosen_size` stands in for the default group size: layers that it does not fit stay float.
    """
    effort, layers = recipe.chosen_effort, _layers(source)
    floats = dict.fromkeys(sorted(_skipped(source, recipe.skip, layers)), "--skip asks for it")
    head = _head(source, recipe.head_bits, layers) if recipe.head_bits else None
    if head and head.name in floats:
        raise SettingsError(f"--skip leaves {head.name} in float, but --head-bits packs it.")
    embeddings = None
    if recipe.mix:
        llama_cpp.require_known(source.config)
        embeddings, head = _tables(source, floats, oversized)
    for name, weights in layers.items():
        for weight, (outputs, inputs) in weights.items():
            reason = _obstacle(source, weight, outputs, oversized)
            if reason := reason or _width_obstacle(inputs, recipe):
                # A tower's layer that was skipped must not be taken up again.
                floats[name] = floats.get(name, reason) if recipe.tower_bits else reason

    if effort.is_for_engines and _is_for_vllm(recipe):
        model_type = source.config.model_type
        floats |= {name: FOR_VLLM for name in layers if must_be_float(model_type, name)}

    def wanted() -> Shapes:
        kept = (weights for name, weights in layers.items() if name not in floats)
        return {w.removesuffix(".weight"): s for weights in kept for w, s in weights.items()}

    notes: list[str] = []
    named = _named(source, recipe, layers)
    floats |= named_schemes.misfits({n: layers[n] for n in named if n not in floats}, named)
    shapes = {
        n: s for n, s in wanted().items() if named.keys().isdisjoint((n, n.rpartition(".")[0]))
    }
    if usual := recipe.scheme_choice.usual:
        named_schemes.check_options(usual, recipe)
        size = _ANY_TYPE.group_size if recipe.mix else SCHEMES[usual].group_size
    else:
        size = chosen_size or _group_size(recipe.group_size, shapes, notes)
    for layer in _misfits(shapes, size):
        name = layer if layer in layers else layer.rpartition(".")[0]
        floats[name] = f"its {shapes[layer][1]} inputs are not a multiple of {size}"
    outside = [head.name] if head else []
    structure = trace_structure(source, [name for name in layers if name not in floats] + outside)
    floats |= structure.unused
    if not (packed := dict(wanted())):
        raise ModelError(" ".join(["Nothing would be quantized.", *_describe_floats(floats)]))
    modules = {name: source.model.get_submodule(name) for name in layers if name not in floats}
    experts = {name: Experts.of(module) for name, module in modules.items() if is_experts(module)}
    for name, layout in experts.items():
        for stack in layout.stacks:
            outputs, inputs = layout.shape(stack)
            packed[f"{name}.{stack}"] = layout.count * outputs, inputs
    in_bfloat16 = effort.is_for_engines and _runs_in_bfloat16(source)
    integers = IntegerScheme(recipe.stored_bits, size, bool(recipe.symmetric))
    if recipe.format == MLX.name:
        if recipe.symmetric:
            raise SettingsError(
                "The format mlx has a minimum for each group. Leave --symmetric out."
            )
        integers = Affine(recipe.stored_bits, size, dtype=mlx.dtype_for(source.stored_config))
    scheme: Scheme = _ANY_TYPE
    if not recipe.mix:
        scheme = replace(SCHEMES[usual] if usual else integers, steps_fit_bfloat16=in_bfloat16)
    named = {name: own for name, own in named.items() if name not in floats}
    named_schemes.check_groups(source.blocks, structure, named, experts)
    structure = _storable_folds(source, structure, effort, named)
    notes += _describe_floats(floats)
    plan = Plan(scheme, effort, packed, experts, floats, structure, notes, named=named)
    plan = replace(plan, is_plain_awq=recipe.is_plain_awq, target_bits=recipe.target_bits)
    plan = replace(plan, measures_sensitivity=recipe.measures_sensitivity)
    plan = plan if _suits_fisher_pass(source, plan, recipe) else plan.in_one_pass()
    if recipe.mix:
        if head or (embeddings and embeddings.is_tied):
            del floats[_head(source, 0, layers).name]
        return replace(plan, mix=recipe.mix, embeddings=embeddings, head=head)
    return _with_head(source, plan, head, oversized) if head else plan
