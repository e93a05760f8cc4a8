"""How much quantizing each layer of a block would add to the KL, to second order."""

from typing import NamedTuple

import torch
from torch import Tensor

from saliq.core.scale_groups import ScaleGroup
from saliq.quantization.blocks.forward import BlockForward
from saliq.recipe.efforts import Effort
from saliq.schemes.base import Scheme
from saliq.solver import grid, replay, stacks
from saliq.solver.scales import ScaleRules, spread
from saliq.solver.solve import solving
from saliq.solver.statistics import Accumulator, Statistics, column_energies

_SAMPLED_OUTPUTS = 64
_SAMPLED_EXPERTS = 4
# Roughly what the solver leaves of plain rounding's error in a feed-forward layer.
_LEFT_BY_SOLVING = 0.5


class _Weighted(NamedTuple):
    accumulator: Accumulator
    inputs: Tensor
    by_token: Tensor


class SensitivityMeter:
    """A sample of each linear's outputs is really solved, on tokens weighted by their gradients.

    Experts are too many for that. Their errors are taken to be white noise.
    """

    def __init__(self, forward: BlockForward, scheme: Scheme, effort: Effort) -> None:
        self._forward, self._scheme, self._effort = forward, scheme, effort.for_measuring()
        self._members = {
            group: linears
            for group in forward.groups
            if not group.is_routed
            and (linears := [name for name in group.consumers if name not in forward.experts])
        }
        self._inputs: dict[str, Accumulator] = {}
        self._last: _Weighted | None = None
        for linears in self._members.values():
            shared = Accumulator(forward.weights[linears[0]], forward.dtype)
            self._inputs |= dict.fromkeys(linears, shared)
        # By output where a linear is solved; else the sum of |input|² |gradient|².
        self._energies = {
            name: torch.zeros(
                weight.shape[-1] if name in self._inputs else 1, device=forward.device
            )
            for name, weight in forward.weights.items()
        }

    def add(self, layer: str, inputs: Tensor, gradient: Tensor) -> None:
        by_token = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        if layer not in self._inputs:
            self._energies[layer] += (inputs * by_token).square().sum()
            return
        self._energies[layer] += column_energies(gradient)
        # Linears that read one tensor follow each other, and one product serves them all.
        accumulator, last = self._inputs[layer], self._last
        if last and last.accumulator is accumulator and last.inputs.is_set_to(inputs):
            last.by_token.hypot_(by_token)
        else:
            self._count_last()
            self._last = _Weighted(accumulator, inputs, by_token)

    def _count_last(self) -> None:
        if self._last is not None:
            (accumulator, inputs, by_token), self._last = self._last, None
            weighted = torch.empty_like(inputs, dtype=self._forward.dtype)
            accumulator.add(torch.mul(inputs, by_token, out=weighted), None, None)

    def finish(self) -> dict[str, float]:
        """Summed over all ranks' tokens, by linear or module of experts. For a mix, by stack."""
        forward, world = self._forward, self._forward.run.world
        self._count_last()
        world.sum_each(self._energies.values())
        sensitivity: dict[str, float] = {}
        for name in forward.consumers:
            if name not in self._inputs:
                stacks = {layer: self._of_noise(layer) for layer in forward.layers_of(name)}
                sensitivity |= stacks if forward.run.plan.mix else {name: sum(stacks.values())}
        jobs = []
        for group, linears in self._members.items():
            accumulator, *_ = [self._inputs.pop(name) for name in linears]
            jobs.append(self._of_solving(group, accumulator.finish(world)))
        if forward.run.chunking.overlaps_io:
            solved = replay.side_by_side(jobs, forward.device)
        else:
            solved = [*map(replay.finished, jobs)]
        return sensitivity | {name: value for some in solved for name, value in some.items()}

    def _of_noise(self, layer: str) -> float:
        weight = self._forward.weights[layer]
        if weight.ndim == 3:
            weight = weight[spread(len(weight), _SAMPLED_EXPERTS)]
        sample = stacks.dense_floats(weight[..., spread(weight.shape[-1], _SAMPLED_OUTPUTS)])
        miss = grid.residual(sample, grid.full_range(sample, self._scheme), self._scheme)
        return _LEFT_BY_SOLVING * float(miss.square().mean() * self._energies[layer]) / 2

    def _of_solving(
        self, group: ScaleGroup, statistics: Statistics
    ) -> replay.Job[dict[str, float]]:
        weights = {name: self._forward.weights[name] for name in self._members[group]}
        samples = [w[:, spread(w.shape[1], _SAMPLED_OUTPUTS)].float() for w in weights.values()]
        sample = torch.cat(samples, 1)
        unbounded = sample.new_zeros(len(sample)), sample.new_full((len(sample),), torch.inf)
        rules = ScaleRules(None, *unbounded, lambda scale: scale) if group.producer else None
        solution = yield from solving(sample, statistics, self._scheme, self._effort, rules)
        miss = sample - solution.quantized.dequantize().T / solution.scale[:, None]
        errors = (statistics.moments @ miss).mul_(miss).sum(0) * statistics.tokens
        shares = (errors / sample.square().sum(0).clamp_(min=1e-30)).split(
            [part.shape[1] for part in samples]
        )
        yield
        total = max(sum(float(self._energies[name].sum()) for name in weights), 1e-30)
        # An output's error goes with the size of its weights.
        return {
            name: float(
                share.mean()
                * (torch.linalg.vector_norm(weight, dim=0).float().square() @ self._energies[name])
                / (2 * total)
            )
            for (name, weight), share in zip(weights.items(), shares, strict=True)
        }
