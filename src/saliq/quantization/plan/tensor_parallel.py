"""A plan whose result splits over several GPUs, with the source padded for it if need be.

The rules are vLLM's. Each GPU takes whole attention heads, and an equal share, in whole groups, of
the inputs of every linear that writes to the residual stream.
"""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from saliq.core.errors import SettingsError
from saliq.formats import awq_gemm
from saliq.hf.config import AttentionHeads, kinds_of_heads
from saliq.hf.experts import DOWN
from saliq.hf.linears import is_linear, linear_shape
from saliq.quantization.plan.layers import GROUP_SIZE_UNIT, Plan, make_plan
from saliq.quantization.plan.named_schemes import input_multiple
from saliq.recipe.settings import Recipe
from saliq.schemes import PER_CHANNEL, STANDARD_GROUP_SIZES
from saliq.schemes.integer import IntegerScheme
from saliq.source.model import Source
from saliq.source.widening import Widening, rounded_up, widen

_MOST_GPUS = 256
_USUAL_GPUS = 8
_VOCABULARY_UNIT = 64  # vLLM pads the vocabulary to this, and then splits it


@dataclass(frozen=True)
class _Split:
    """A layer whose inputs are shared out among the GPUs."""

    outputs: int
    inputs: int
    is_packed: bool
    multiple: int | None = None  # that each share must have, under a `--scheme`

    def fits(self, size: int, degree: int) -> bool:
        if self.multiple:
            return self.inputs % (degree * self.multiple) == 0
        if self.is_packed:
            return (
                self.inputs % (degree * IntegerScheme(group_size=size).group_width(self.inputs))
                == 0
            )
        # The layers that feed it may be packed, and each share of their outputs fills whole words.
        return degree == 1 or self.inputs % (degree * awq_gemm.CODES_PER_WORD) == 0


Splits = Mapping[str, _Split]


def _heads_obstacle(kinds: Iterable[AttentionHeads], degree: int) -> str | None:
    for heads in kinds:
        if heads.queries % degree:
            return f"{degree} GPUs cannot share the model's {heads.queries} attention heads equally"
        if heads.keys % degree and degree % heads.keys:
            return f"{degree} GPUs can neither share nor copy the {heads.keys} key-value heads"
        if degree > 1 and max(heads.keys // degree, 1) * heads.width % awq_gemm.CODES_PER_WORD:
            return f"each GPU's keys would not be a multiple of {awq_gemm.CODES_PER_WORD} wide"
    return None


def _head_degrees(source: Source) -> list[int]:
    kinds = kinds_of_heads(source.config)
    return [n for n in range(1, _MOST_GPUS + 1) if _heads_obstacle(kinds, n) is None]


def _splits(plan: Plan) -> Splits:
    """The layers that read a tensor of their own and give the stream's width."""
    shapes = {f"{name}.{DOWN}": plan.packed[f"{name}.{DOWN}"] for name in plan.experts}
    for entry, groups in zip(plan.structure.entries, plan.structure.groups, strict=True):
        sharing = {name for group in groups if len(group.consumers) > 1 for name in group.consumers}
        for name, module in entry.block.module.named_modules():
            is_alone = is_linear(module) and name not in sharing
            if is_alone and linear_shape(module)[0] == entry.hidden.shape[-1]:
                shapes[entry.block.path(name)] = linear_shape(module)
    splits = {name: _Split(*shape, name in plan.packed) for name, shape in shapes.items()}
    for name, split in splits.items():
        if split.is_packed and not (scheme := plan.scheme_of(name)).is_plain:
            splits[name] = replace(split, multiple=input_multiple(scheme))
    return splits


def _misfits(splits: Splits, size: int, degree: int) -> list[str]:
    return [name for name, split in splits.items() if not split.fits(size, degree)]


def valid_degrees(source: Source, plan: Plan) -> list[int]:
    """The numbers of GPUs over which the result of `plan` can be split."""
    splits, size = _splits(plan), plan.scheme.group_size
    return [degree for degree in _head_degrees(source) if not _misfits(splits, size, degree)]


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))


def degrees_note(source: Source, plan: Plan) -> str:
    valid = valid_degrees(source, plan)
    note = f"Valid tensor-parallel degrees: {_listed(valid)}."
    if others := [n for n in _head_degrees(source) if n not in valid and n <= _USUAL_GPUS]:
        note += (
            f" For {_listed(others)}: --tensor-parallel N looks for a group size that works, "
            "or pads the MLP."
        )
    return note


def _best_sizes(survey: Plan, splits: Splits, degree: int) -> list[int]:
    """Those that pack the most layers; of them, those that need no padding; then by bytes."""
    whole = [inputs for name, (_, inputs) in survey.packed.items() if name not in splits]

    def cost(size: int) -> tuple[int, bool, int]:
        scheme = replace(survey.scheme, group_size=size)
        padded = [(s.outputs, rounded_up(s.inputs, size * degree)) for s in splits.values()]
        return (
            sum(inputs % size != 0 for inputs in whole),
            bool(_misfits(splits, size, degree)),
            sum(awq_gemm.encoded_bytes(*shape, scheme) for shape in padded),
        )

    return sorted(STANDARD_GROUP_SIZES, key=cost)


def _fit(source: Source, survey: Plan, degree: int, asked: int | None) -> tuple[int, Widening]:
    """A group size that works, and the source padded for it if need be."""
    splits = _splits(survey)

    @functools.cache
    def attempt(size: int) -> Widening:
        widths = {survey.parameter(n): splits[n].inputs for n in _misfits(splits, size, degree)}
        return widen(source, widths, size * degree, survey.structure.entries)

    if asked and not attempt(asked).stuck:
        return asked, attempt(asked)
    best = next((s for s in _best_sizes(survey, splits, degree) if not attempt(s).stuck), None)
    if best and not asked:
        return best, attempt(best)
    size = asked or min(STANDARD_GROUP_SIZES)
    layer = attempt(size).stuck[0].removesuffix(".weight")
    advice = f"--group-size {best} works." if best else "No standard group size works."
    raise SettingsError(
        f"--tensor-parallel {degree} cannot work at group size {size}: the {splits[layer].inputs} "
        f"inputs of {layer} are not a multiple of {size * degree}, and cannot be padded without "
        f"changing the model. {advice}"
    )


def _fit_notes(source: Source, widening: Widening, degree: int) -> list[str]:
    notes = [
        f"Padded {'.'.join(old.path)} from {_listed(sorted(set(old.sizes)))} to "
        f"{_listed(sorted(set(new.sizes)))} with zeros, which leaves the model's output as it was."
        for old, new in widening.settings
    ]
    vocabulary = source.config.get_text_config().vocab_size
    if rounded_up(vocabulary, _VOCABULARY_UNIT) % degree:
        notes.append(f"vLLM cannot split this vocabulary of {vocabulary} over {degree} GPUs.")
    return notes


def _plan_with_schemes(
    source: Source, recipe: Recipe, degree: int, oversized: Collection[str]
) -> tuple[Source, Plan]:
    """Their group sizes are fixed, so only padding can help."""
    survey = make_plan(source, recipe, oversized)
    splits, size = _splits(survey), survey.scheme.group_size
    if not (misfits := _misfits(splits, size, degree)):
        return source, survey
    multiple = degree * max(splits[n].multiple or max(size, GROUP_SIZE_UNIT) for n in misfits)
    widths = {survey.parameter(name): splits[name].inputs for name in misfits}
    widening = widen(source, widths, multiple, survey.structure.entries)
    if widening.stuck:
        layer = widening.stuck[0].removesuffix(".weight")
        raise SettingsError(
            f"--tensor-parallel {degree} cannot work with this --scheme: the "
            f"{splits[layer].inputs} inputs of {layer} are not a multiple of {multiple}, and "
            "cannot be padded without changing the model."
        )
    plan = make_plan(widening.source, recipe, oversized)
    return widening.source, replace(
        plan, notes=[*_fit_notes(source, widening, degree), *plan.notes]
    )


def plan_for_degree(
    source: Source, recipe: Recipe, degree: int, oversized: Collection[str]
) -> tuple[Source, Plan]:
    asked = recipe.group_size
    if obstacle := _heads_obstacle(kinds_of_heads(source.config), degree):
        raise SettingsError(
            f"--tensor-parallel {degree} cannot work: {obstacle}. "
            f"The heads allow {_listed(_head_degrees(source))}."
        )
    if recipe.scheme:
        return _plan_with_schemes(source, recipe, degree, oversized)
    if asked == PER_CHANNEL and degree > 1:
        raise SettingsError(
            f"--tensor-parallel {degree} cannot work with --group-size -1: vLLM cannot share one "
            "group among GPUs. Leave --group-size out."
        )
    if asked is not None and (asked <= 0 or asked % GROUP_SIZE_UNIT):
        return source, make_plan(source, recipe, oversized)  # Per channel, or refused there.
    survey = make_plan(source, replace(recipe, group_size=PER_CHANNEL), oversized)
    size, widening = _fit(source, survey, degree, asked)
    plan = make_plan(widening.source, recipe, oversized, chosen_size=None if asked else size)
    chosen = [] if asked else [f"Group size {size}: the best for --tensor-parallel {degree}."]
    notes = [*chosen, *_fit_notes(source, widening, degree), *plan.notes]
    return widening.source, replace(plan, notes=notes)
