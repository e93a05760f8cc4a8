"""Channel scales (AWQ: Lin et al., 2024). A loud input's weights grow, and so round finer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from saliq.core.products import product
from saliq.core.world import World
from saliq.schemes.base import Scheme
from saliq.schemes.minifloat import octave
from saliq.schemes.weight import QuantizedWeight
from saliq.solver import grid, rounded_inputs, stacks
from saliq.solver.statistics import Statistics

_WIDEST = 64.0
# Enough outputs to rank the paper's candidates; each costs a product with the moments.
_RANKING_OUTPUTS = 256
_NARROW_OUTPUTS = 2048


@dataclass(frozen=True)
class ScaleRules:
    """What the producer of a group's inputs can take. All tensors are `[in]`."""

    ties: Tensor | None  # inputs with equal entries must have equal scales
    least: Tensor
    most: Tensor
    realize: Callable[[Tensor], Tensor]  # the nearby scale that can be stored exactly
    in_octaves: bool = False  # whether scales must be powers of two

    def tied_mean(self, values: Tensor) -> Tensor:
        if self.ties is None:
            return values
        # On the CPU, since a GPU adds scattered values in no fixed order.
        ties = self.ties.cpu()
        sums = torch.bincount(ties, values.cpu().double())
        return (sums / torch.bincount(ties))[ties].to(values)

    def admit(self, candidates: Tensor) -> Tensor:
        """Centre each row of `candidates` on 1, and keep it within bounds."""
        centred = candidates / candidates.log().mean(-1, keepdim=True).exp()
        most = self.most
        if self.ties is not None:
            tightest = most.new_zeros(int(self.ties.max()) + 1)
            most = tightest.scatter_reduce_(0, self.ties, most, "amin", include_self=False)
            most = most[self.ties]
        centred.clamp_(1 / _WIDEST, _WIDEST)
        if not self.in_octaves:
            return centred.clamp_(self.least, most)
        bounds = octave(self.least * (2 - 2.0**-22)), octave(most)
        return octave(centred.mul_(math.sqrt(2))).clamp_(*bounds)

    def of_quantized(self, scheme: Scheme, weight: QuantizedWeight, rows: Tensor) -> "ScaleRules":
        """With what the steps of a quantized producer can take. Its `rows` give the inputs."""
        if (bounds := scheme.fold_bounds(weight)) is None:
            return self
        least, most = (bound[..., rows] for bound in bounds)
        least, most = self.least.maximum(least), self.most.minimum(most)
        return replace(self, least=least, most=most, in_octaves=scheme.folds_octaves)


def _profile(values: Tensor, rules: ScaleRules, floor: float) -> Tensor:
    return rules.tied_mean((values / stacks.mean_or_one(values)).clamp_(min=floor))


def chosen_for(schemes: Sequence[Scheme]) -> Scheme:
    """Of those that share a scale, the one that decides it."""
    return next((scheme for scheme in schemes if scheme.gains_from_scales), schemes[0])


def spread(count: int, at_most: int) -> slice:
    """Evenly spaced outputs. An odd stride meets every position within a head."""
    return slice(None, None, -(-count // at_most) | 1)


def energies(moments: Tensor, misses: Sequence[Tensor]) -> Tensor:
    """The mean squared output of each of `misses` `[in, out]`, along a new first axis."""
    joined = torch.cat(tuple(misses), -1)
    by_output = product(moments, joined).mul_(joined).sum(-2)
    return by_output.unflatten(-1, (len(misses), -1)).sum(-1).movedim(-1, 0)


def _weight_costs(weight: Tensor, pivots: Tensor, scheme: Scheme, candidates: Tensor) -> Tensor:
    """Squared extents times what their misses cost."""
    # With narrow groups, the extremes of all the candidates would be several times the weight.
    is_narrow = not scheme.is_plain and scheme.group_width(weight.shape[-2]) < 64
    outputs = weight.shape[-1]
    if is_narrow:  # Each output then has so many groups that a sample of outputs ranks alike.
        weight = weight[..., spread(outputs, _NARROW_OUTPUTS)].contiguous()
    costs = []
    for some in candidates.split(2 if is_narrow else 18):
        ranges = scheme.extent(*grid.group_extremes(weight, scheme, some))
        prices = (pivots / some.square()).unflatten(-1, (ranges.shape[-2], -1)).sum(-1)
        costs.append((ranges.square_().sum(-1) * prices).sum(-1))
    return torch.cat(costs) * (outputs / weight.shape[-1])


def _squared_norms(weight: Tensor, world: World) -> Tensor:
    return world.sum(torch.linalg.vector_norm(weight, dim=-1).square())


def scale_for_feedback(
    weight: Tensor,
    pivots: Tensor,
    sample: Tensor | None,
    scheme: Scheme,
    rules: ScaleRules,
    world: World,
) -> Tensor:
    """The candidate with the least expected error: the weights', and that of a `sample` of inputs.

    Rounded inputs want their loud channels scaled down too (SmoothQuant: Xiao et al., 2023).
    """
    norms = _squared_norms(weight, world)
    strengths = [_profile(pivots, rules, 1e-12).sqrt()]
    if sample is not None:  # An input's step follows its neighbours' peaks, and not their means.
        strengths.append(_profile(world.sum(sample.pow(4).mean(-2)).sqrt(), rules, 1e-6).sqrt())
    size = _profile(norms, rules, 1e-4).sqrt()
    powers = torch.stack([strength ** (a / 10) for strength in strengths for a in range(9)])
    candidates = rules.admit(torch.cat((powers, powers / size.sqrt())))
    costs = _weight_costs(weight, pivots, scheme, candidates)
    if sample is not None:
        costs *= scheme.noise
        costs += rounded_inputs.costs(sample, norms, candidates, scheme) / world.size
    return stacks.least(candidates, world.sum(costs))


def scale_for_nearest(
    weight: Tensor, statistics: Statistics, scheme: Scheme, rules: ScaleRules, world: World
) -> Tensor:
    """The paper's search over powers of mean |x| in steps of 0.05, coarse to fine."""
    strength = _profile(statistics.magnitudes, rules, 1e-4)
    sample = weight[..., spread(weight.shape[-1], -(-_RANKING_OUTPUTS // world.size))].contiguous()

    def errors(powers: Tensor) -> Tensor:
        misses, candidates = [], rules.admit(strength**powers)
        for scale in candidates[..., None]:
            scaled = sample * scale
            misses.append(grid.residual(scaled, grid.full_range(scaled, scheme), scheme) / scale)
        costs = energies(statistics.moments, misses).contiguous()
        if statistics.sample is not None:
            norms = _squared_norms(sample, world)
            costs += rounded_inputs.costs(statistics.sample, norms, candidates, scheme) / world.size
        return world.sum(costs)

    powers = torch.stack([torch.full_like(strength[..., :1], n / 5) for n in range(5)])
    costs = errors(powers)
    for reach in (0.1, 0.05):
        best = stacks.least(powers, costs)
        nearby = torch.stack((best - reach, best + reach)).clamp_(min=0)
        powers, costs = torch.cat((powers, nearby)), torch.cat((costs, errors(nearby)))
    return rules.admit(strength ** stacks.least(powers, costs))
