"""Solving one group of linears: correct the drift, choose a channel scale, round.

Once the scale is chosen, outputs are independent but for output feedback. So each rank of a job is
given its share of them, and rounds as many at once as memory allows.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from saliq.core.products import product
from saliq.core.world import SINGLE_PROCESS, World
from saliq.recipe.efforts import Effort
from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight
from saliq.solver import drift, grid, output_feedback, replay, rounding, scales, stacks
from saliq.solver.hessian import Hessian, damped_diagonal
from saliq.solver.output_feedback import Bands
from saliq.solver.scales import ScaleRules
from saliq.solver.statistics import Statistics

_MEASURED_OUTPUTS = 128


@dataclass(frozen=True)
class Solution:
    """`quantized` stands for `aim`, once the inputs are divided by `scale`."""

    quantized: QuantizedWeight
    scale: Tensor
    aim: Tensor
    bounds: Tensor | None = None  # the effort's `clipping_bounds`


@dataclass(frozen=True)
class Part:
    """Some `outputs` of a weight, with one scheme. The rest is counted from their start."""

    scheme: Scheme
    outputs: slice
    bands: Sequence[Bands]  # in the order of their outputs
    own: slice  # The solution is for these. Any others only complete their bands.


def _factoring(statistics: Statistics, effort: Effort) -> replay.Job[Hessian | None]:
    is_factored = effort.input_feedback and not statistics.is_diagonal
    return (yield from Hessian.factoring(statistics)) if is_factored else None


def _aim_and_hessian(
    weight: Tensor, statistics: Statistics, effort: Effort, at_once: bool
) -> replay.Job[tuple[Tensor, Hessian | None]]:
    """Each takes a factorization, and those leave most of a GPU idle."""
    factoring = _factoring(statistics, effort)
    if not effort.input_feedback or statistics.drift is None:
        return stacks.dense_floats(weight), (yield from factoring)
    correcting = drift.correcting(weight, statistics)
    if not at_once:
        return (yield from correcting), (yield from factoring)
    both: list[replay.Job[Any]] = [correcting, factoring]
    aim, hessian = replay.side_by_side(both, weight.device)
    return aim, hessian


def _best_scale(
    weight: Tensor,
    statistics: Statistics,
    hessian: Hessian | None,
    scheme: Scheme,
    effort: Effort,
    rules: ScaleRules,
    world: World,
) -> Tensor:
    scheme = effort.scheme_for_scales(scheme)
    if effort.input_feedback:
        pivots = hessian.pivots if hessian else damped_diagonal(statistics)
        best = scales.scale_for_feedback(weight, pivots, statistics.sample, scheme, rules, world)
    else:
        best = scales.scale_for_nearest(weight, statistics, scheme, rules, world)
    return rules.realize(world.broadcast_tensor(best))


def choose_scale(
    weight: Tensor,
    statistics: Statistics,
    scheme: Scheme,
    effort: Effort,
    rules: ScaleRules,
    world: World = SINGLE_PROCESS,
) -> Tensor:
    with replay.finished(_factoring(statistics, effort)) or contextlib.nullcontext() as hessian:
        return _best_scale(
            stacks.dense_floats(weight), statistics, hessian, scheme, effort, rules, world
        )


def _round(
    scaled: Tensor,
    scale: Tensor,
    statistics: Statistics,
    hessian: Hessian | None,
    scheme: Scheme,
    effort: Effort,
) -> tuple[QuantizedWeight, Tensor | None]:
    """The weight, and any clipping bounds."""
    scaled = scaled.contiguous()
    if hessian is not None:
        sweeps = effort.sweeps if scheme.refits_steps else effort.fixed_grid_sweeps
        return rounding.round_with_feedback(scaled, hessian, scheme, sweeps), None
    if effort.clips:
        return rounding.round_clipped(scaled, statistics.moments, scale, scheme), None
    bounds = effort.clipping_bounds(scaled, statistics.moments, scale, scheme)
    return grid.round_to_nearest(scaled, grid.full_range(scaled, scheme), scheme), bounds


def _rounding(
    aim: Tensor,
    scale: Tensor,
    statistics: Statistics,
    hessian: Hessian | None,
    part: Part,
    effort: Effort,
    at_once: int,
) -> replay.Job[Solution]:
    def rounded(scaled: Tensor) -> tuple[QuantizedWeight, Tensor | None]:
        return _round(scaled, scale, statistics, hessian, part.scheme, effort)

    if part.bands:
        turns = effort.output_feedback_turns
        quantized = yield from output_feedback.round_in_turns(
            aim, scale, part.bands, turns, at_once, part.scheme, lambda t: rounded(t)[0]
        )
        return Solution(quantized.rows(part.own), scale, aim[..., part.own])
    pieces = [rounded(piece * scale[..., None]) for piece in aim.split(at_once, -1)]
    bounds = [found for _, found in pieces if found is not None]
    quantized = QuantizedWeight.joined([piece for piece, _ in pieces])
    return Solution(quantized, scale, aim, torch.cat(bounds, -1) if bounds else None)


def solving_parts(
    weight: Tensor,
    statistics: Statistics,
    parts: Sequence[Part],
    effort: Effort,
    scaling: ScaleRules | Tensor | None,
    world: World = SINGLE_PROCESS,
    outputs_at_once: int | None = None,
    has_room_for_all: bool = False,
) -> replay.Job[list[Solution]]:
    """`scaling` is the rules to choose a scale by, or a scale that is settled, or none at all.

    `weight` may be of any float type. The statistics' drift is used up. The parts share one scale
    and one factorization, and on a GPU that `has_room_for_all` they are rounded side by side.
    """
    aim, hessian = yield from _aim_and_hessian(weight, statistics, effort, has_room_for_all)
    aims = [aim[..., part.outputs] for part in parts]
    with hessian or contextlib.nullcontext():
        if isinstance(scaling, ScaleRules):
            own = stacks.joined([a[..., part.own] for a, part in zip(aims, parts, strict=True)])
            scheme = scales.chosen_for([part.scheme for part in parts])
            scale = _best_scale(
                own.contiguous(), statistics, hessian, scheme, effort, scaling, world
            )
            del own
        else:
            scale = (aim.new_ones(()) if scaling is None else scaling).expand(aim.shape[:-1])
        if hessian is not None:
            hessian.rescale(scale)
        at_once = outputs_at_once or aim.shape[-1]
        jobs = [
            _rounding(own_aim, scale, statistics, hessian, part, effort, at_once)
            for own_aim, part in zip(aims, parts, strict=True)
        ]
        if has_room_for_all:
            return replay.side_by_side(jobs, aim.device)
        return [*map(replay.finished, jobs)]


def solving(
    weight: Tensor,
    statistics: Statistics,
    scheme: Scheme,
    effort: Effort,
    scaling: ScaleRules | Tensor | None,
    outputs_at_once: int | None = None,
) -> replay.Job[Solution]:
    """`solving_parts` for one part, on one rank and without output feedback."""
    whole = [Part(scheme, slice(None), (), slice(None))]
    given = weight, statistics, whole, effort, scaling, SINGLE_PROCESS, outputs_at_once
    return (yield from solving_parts(*given))[0]


def solve(
    weight: Tensor,
    statistics: Statistics,
    scheme: Scheme,
    effort: Effort,
    scaling: ScaleRules | Tensor | None,
    outputs_at_once: int | None = None,
) -> Solution:
    return replay.finished(solving(weight, statistics, scheme, effort, scaling, outputs_at_once))


def exchange(weight: QuantizedWeight, world: World) -> None:
    """Complete a `Scheme.blank` weight, of which each rank has filled its own part."""
    # All but one of the terms are zero, so bytes can be summed whatever they stand for.
    world.sum_each(tensor.mT.view(-1).view(torch.uint8) for tensor in weight.tensors)


def measured_outputs(outputs: range, share: slice) -> slice:
    """Evenly spaced ones of a linear's `outputs`, counted from the start of a rank's `share`."""
    sample = outputs[scales.spread(len(outputs), _MEASURED_OUTPUTS)]
    own = [output - share.start for output in sample if share.start <= output < share.stop]
    return slice(own[0], own[-1] + 1, sample.step) if own else slice(0)


def error_energies(
    weight: Tensor, solution: Solution, sample: slice, statistics: Statistics, scheme: Scheme
) -> Tensor:
    """The energy of some outputs, what `solution` loses of it, and what plain rounding would."""
    original = stacks.dense_floats(weight[..., sample])
    if not original.numel():
        return original.new_zeros(3, dtype=torch.float64)
    rounded = solution.quantized.rows(sample).dequantize().mT
    miss = solution.aim[..., sample] - rounded / solution.scale[..., None]
    plain_miss = grid.residual(original, grid.full_range(original, scheme), scheme)
    if statistics.inputs:
        joined = torch.cat((original, miss, plain_miss), 1).to(statistics.inputs[0].dtype)
        energies = torch.stack([product(x, joined).square_().sum(0) for x in statistics.inputs], 1)
    else:
        energies = scales.energies(statistics.moments, (original, miss, plain_miss))
        energies = (energies * statistics.tokens).clamp_(min=0)
    return energies.reshape(3, -1).sum(1, dtype=torch.float64)
