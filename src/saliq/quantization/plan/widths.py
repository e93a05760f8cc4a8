"""`--target-bits`: a width for each layer, by the sensitivity that was measured."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from saliq.core.errors import SettingsError
from saliq.formats.registry import GPTQ
from saliq.quantization.plan.layers import MEASURED_WIDTH, Plan
from saliq.recipe.settings import Recipe
from saliq.source.model import Source


@dataclass(frozen=True)
class Claim:
    """Layers that must be stored alike, with each way to do that, from the smallest."""

    sizes: Sequence[int]  # bytes
    damages: Sequence[float]  # the KL that they add


def allocate(claims: Sequence[Claim], budget: int) -> list[int]:
    """From the smallest ways, always the change that spares most KL for each byte.

    Returns each claim's way. They take at most `budget` bytes, if the smallest do.
    """
    chosen = [0] * len(claims)
    left = budget - sum(claim.sizes[0] for claim in claims)
    offers: list[tuple[float, int, int, int]] = []

    def offer(index: int) -> None:
        claim, now = claims[index], chosen[index]
        prices = {way: size - claim.sizes[now] for way, size in enumerate(claim.sizes)}
        own = [
            ((claim.damages[way] - claim.damages[now]) / max(price, 1), index, way, price)
            for way, price in prices.items()
            if way > now and price <= left
        ]
        if own:
            heapq.heappush(offers, min(own))

    for index in range(len(claims)):
        offer(index)
    while offers:
        _, index, way, price = heapq.heappop(offers)
        if price <= left:
            left -= price
            chosen[index] = way
        offer(index)
    return chosen


def _relative_error(bits: int) -> float:
    """It goes with the square of the step."""
    return (((1 << MEASURED_WIDTH) - 1) / ((1 << bits) - 1)) ** 2


def _count(plan: Plan) -> int:
    return sum(map(math.prod, plan.packed.values()))


def _bytes(plan: Plan, shapes: list[tuple[int, int]], bits: int) -> int:
    # GPTQ also has an index of groups, and zero points even where they are all alike.
    layout = GPTQ.layout if plan.format == GPTQ.name else plan.layout
    return sum(layout.stored_bytes(*shape, plan.scheme.at(bits)) for shape in shapes)


def target_bytes(plan: Plan) -> int:
    """Of the packed layers, with their steps and zero points."""
    assert plan.target_bits is not None
    return int(plan.target_bits * _count(plan) / 8)


def _allowed(plan: Plan, recipe: Recipe) -> list[int]:
    """In the format that the plan has settled on."""
    return sorted(replace(recipe, format=plan.format).block_widths)


def check_target(plan: Plan, recipe: Recipe) -> None:
    if plan.target_bits is None:
        return
    least = _bytes(plan, list(plan.packed.values()), _allowed(plan, recipe)[0])
    if least > target_bytes(plan):
        raise SettingsError(
            f"--target-bits {plan.target_bits:g} cannot be met. With its steps and zero points, "
            f"this model takes at least {math.ceil(800 * least / _count(plan)) / 100:.2f}."
        )


def _alike(source: Source, plan: Plan) -> Iterator[list[str]]:
    """Some engines fuse the layers that share an input, and all do the experts of a block."""
    for block, groups in zip(source.blocks, plan.structure.groups, strict=True):
        yield from ([*map(block.path, g.consumers)] for g in groups if not g.is_routed)
        if listed := [block.path(name) for g in groups if g.is_routed for name in g.consumers]:
            yield listed


def _shapes(plan: Plan, names: list[str]) -> list[tuple[int, int]]:
    layers = [name for name in names if name not in plan.experts]
    layers += [
        f"{n}.{stack}" for n in names if n in plan.experts for stack in plan.experts[n].stacks
    ]
    return [plan.packed[layer] for layer in layers]


def with_widths(
    source: Source,
    plan: Plan,
    recipe: Recipe,
    sensitivity: Mapping[str, float],
    finished: Mapping[str, int],
) -> Plan:
    """Layers whose `sensitivity` is not known are taken to have the average weight's.

    `finished` layers keep their widths, which another release may have chosen otherwise.
    """
    allowed = _allowed(plan, recipe)
    sets = list(_alike(source, plan))
    known = sum(map(math.prod, _shapes(plan, list(sensitivity))))
    typical = sum(sensitivity.values()) / known if known else 1.0
    kept = {plan.module_of(layer): bits for layer, bits in finished.items()}

    def claim(names: list[str], options: list[int]) -> Claim:
        own = (sensitivity.get(n, typical * sum(map(math.prod, _shapes(plan, [n])))) for n in names)
        damage, shapes = sum(own), _shapes(plan, names)
        sizes = [_bytes(plan, shapes, bits) for bits in options]
        return Claim(sizes, [damage * _relative_error(bits) for bits in options])

    def chosen(fixed: Mapping[str, int]) -> dict[str, int]:
        options = [[fixed[s[0]]] if s[0] in fixed else allowed for s in sets]
        ways = allocate([*map(claim, sets, options)], target_bytes(plan))
        return {n: own[way] for s, own, way in zip(sets, options, ways, strict=True) for n in s}

    widths = chosen({})
    return replace(plan, widths=widths if kept.items() <= widths.items() else chosen(kept))
