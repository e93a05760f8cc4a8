"""Quantizing one block: each group is solved while every batch waits at its first linear."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from saliq.core import folding
from saliq.core.groups import Producer, ScaleGroup
from saliq.core.products import tensor_float32
from saliq.core.recipe import FEEDBACK, Method
from saliq.core.scheme import Scheme
from saliq.core.team import ALONE, Team
from saliq.core.weight import QuantizedWeight
from saliq.models.probe import Probe, proved
from saliq.pipeline import assembly
from saliq.pipeline.block import BlockRun
from saliq.pipeline.budget import release_heap
from saliq.pipeline.experts import ExpertsSolver
from saliq.pipeline.guidance import Guidance
from saliq.pipeline.plan import Plan
from saliq.pipeline.projections import SolvedLinear
from saliq.pipeline.routed import gather_routed
from saliq.pipeline.scarce import with_imagined_tokens
from saliq.pipeline.streams import Batch
from saliq.solver.scales import ScaleRules, spread
from saliq.solver.solve import (
    Solution,
    choose_scale,
    error_energies,
    measured_outputs,
    solve,
    written_scheme,
)
from saliq.solver.statistics import Accumulator, Statistics
from saliq.solver.turns import Bands, covering

# Of each expert, enough outputs to choose the scale that all of them share.
_OUTPUTS_PER_EXPERT = 32
_LEAST_OUTPUTS_PER_RANK = 8
# All later tokens attend to a row's first, so there it counts for this share of the row.
_FIRST_TOKEN_SHARE = 0.1


@dataclass
class BlockResult:
    """Names are relative to the block. A *layer* is a linear, or a stack of experts."""

    groups: list[ScaleGroup]
    layers: dict[str, SolvedLinear] = field(default_factory=dict)
    packed: dict[str, QuantizedWeight] = field(default_factory=dict)  # with scales folded in
    folded: dict[str, Tensor] = field(default_factory=dict)  # float tensors that changed
    scales: dict[str, Tensor] = field(default_factory=dict)  # as `core.stored_scales` has them
    scaled_through: dict[str, str] = field(default_factory=dict)
    energies: dict[str, Tensor] = field(default_factory=dict)
    expert_tokens: dict[str, list[int]] = field(default_factory=dict)
    loudness: dict[str, Tensor] = field(default_factory=dict)  # each input's RMS, before scaling
    solving_seconds: float = 0.0


def quantize_block(
    run: BlockRun,
    plan: Plan,
    method: Method,
    guidance: Guidance,
    on_experts: Callable[[int, int], None],
) -> BlockResult:
    """`on_experts` is told how many of a module's experts are solved, and how many it has."""
    solver = _BlockSolver(run, plan, method, guidance, on_experts)
    run.run(solver.solve, track_drift=method in FEEDBACK)
    return solver.result


class _BlockSolver:
    def __init__(
        self,
        run: BlockRun,
        plan: Plan,
        method: Method,
        guidance: Guidance,
        on_experts: Callable[[int, int], None],
    ) -> None:
        self._run = run
        self._plan = plan
        self._method = method
        self._guidance = guidance
        self._on_experts = on_experts
        # Plain rounding has no calibration rows; its errors are measured on the held-out ones.
        self._batches = [b for b in run.batches if b.is_calibrated_on or method == "rtn"]
        self._team = run.workspace.team
        self._lane = int(method in FEEDBACK)  # whose inputs are calibrated on
        self._scales: dict[ScaleGroup, Tensor | None] = {}
        self.result = BlockResult(self._proved_groups())

    def solve(self, consumer: str) -> Mapping[str, SolvedLinear]:
        started = self._clock()
        if not self._run.workspace.chunking.is_parked:
            release_heap()
        group = next(group for group in self.result.groups if consumer in group.consumers)
        if group not in self._scales:
            self._scales[group] = self._solve_group(group)
        if consumer in self._run.experts:
            self._solve_experts(consumer, group)
        self.result.solving_seconds += self._clock() - started
        return self.result.layers

    def _scheme(self, group: ScaleGroup) -> Scheme:
        return self._plan.scheme_of(self._run.entry.block.path(group.consumers[0]))

    def _clock(self) -> float:
        if self._run.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    def _proved_groups(self) -> list[ScaleGroup]:
        """The rehearsal proved each fold on made-up weights; this does so on the real ones."""
        run = self._run
        if all(group.producer is None for group in run.groups):
            return list(run.groups)

        def multiply(name: str, *arguments: Tensor) -> Tensor:
            return run.projection(name, run.weights.__getitem__, torch.float32)(*arguments)

        held: list[ScaleGroup] = []
        # The leader is still packing the block before.
        if self._team.rank == self._team.size - 1:
            probe = Probe(run.entry, run.consumers, multiply, run.floats).on(run.device)
            with tensor_float32(False), run.pager.reading():
                held = proved(probe, run.groups)
        kept = self._team.gather([group.producer is not None for group in held])[-1]
        return [
            g if keep else replace(g, producer=None)
            for g, keep in zip(run.groups, kept, strict=True)
        ]

    def _statistics(
        self, weight: Tensor, share: slice, group: ScaleGroup, has_linears: bool
    ) -> Statistics:
        is_alone = has_linears and len(group.consumers) == 1
        gain = group.stream_gains[0] if is_alone else 0.0
        # Where the streams route differently, their tokens cannot be paired to measure drift.
        is_scarce = group.is_routed
        with_drift = self._method in FEEDBACK and has_linears and not is_scarce
        accumulator = Accumulator(
            weight, self._run.dtype, with_drift=with_drift, joins_stream=bool(gain)
        )
        for batch in self._run.visit(self._batches):
            is_scarce |= not all(batch.waiting_at(group.consumers))
            self._count(batch, group, accumulator, None if is_scarce else gain)
        statistics = accumulator.finish(self._team, share)
        if not any(self._team.gather(is_scarce)):
            return statistics
        self.result.expert_tokens |= {name: [int(statistics.tokens)] for name in group.consumers}
        return with_imagined_tokens(statistics)

    def _count(
        self, batch: Batch, group: ScaleGroup, accumulator: Accumulator, gain: float | None
    ) -> None:
        """Without a `gain`, no drift is counted."""
        stops = batch.waiting_at(group.consumers)
        inputs = [batch.tokens(stop.inputs) if stop else None for stop in stops]
        if (own := inputs[self._lane]) is not None:
            drift = batch.tokens(batch.drift) / gain if gain and batch.drift is not None else None
            accumulator.add(own, None if gain is None else inputs[0], drift)
        if gain is not None and not set(group.consumers).isdisjoint(self._guidance.attended):
            original, own = (batch.first_tokens(stop.inputs) for stop in stops if stop)
            accumulator.emphasize(own, original, _FIRST_TOKEN_SHARE * batch.row_length)

    def _fold(self, group: ScaleGroup, producer: Producer, scale: Tensor) -> Tensor:
        """Divide the producer's output by `scale`, or by a nearby one, which is returned."""
        result, name = self.result, producer.name
        stored = {**self._run.tensors, **result.folded}
        if producer.kind == "linear":
            result.packed[name] = folding.fold_steps(producer, result.packed[name], scale)
            # The bias is stored as float16 in the end; rounding it twice would lose more.
            exact = {**self._run.floats, **result.folded}
            result.folded |= folding.fold_bias(producer, exact, scale)
            outputs = result.packed[name].out_features
        else:
            folded, scale = folding.fold_gain(producer, stored, scale)
            result.folded |= folded
            outputs = len(stored[f"{name}.weight"])
        result.folded |= folding.fold_readers(group.readers, stored, scale)
        result.scales |= {f"{reader.module}.input_scale": scale for reader in group.readers}
        earlier = result.scales.get(f"{name}.output_scale", 1.0)
        by_row = folding.row_scales(producer.rows, scale, outputs)
        result.scales[f"{name}.output_scale"] = by_row * earlier
        return scale

    def _scale_rules(self, group: ScaleGroup, producer: Producer) -> ScaleRules:
        run = self._run
        matrices = [run.weights[run.layers_of(name)[0]] for name in group.consumers]
        matrices += [run.floats[r.parameter].movedim(r.input_axis, 0) for r in group.readers]
        bounds = [folding.largest_scale(m).view(-1, len(producer.rows)) for m in matrices]
        stored = {**run.tensors, **self.result.folded}
        is_tied = len(producer.rows.unique()) < len(producer.rows)
        return ScaleRules(
            ties=producer.rows.to(run.device) if is_tied else None,
            least=folding.smallest_scale(producer, stored, self.result.packed.get(producer.name)),
            most=torch.cat(bounds).amin(0),
            realize=lambda scale: self._fold(group, producer, scale),
        )

    def _solve_group(self, group: ScaleGroup) -> Tensor | None:
        """Settle the group's scale, and solve those of its consumers that are plain linears."""
        run, scheme, method = self._run, self._scheme(group), self._method
        linears = [name for name in group.consumers if name not in run.experts]
        stacks = [run.weights[run.layers_of(n)[0]] for n in group.consumers if n in run.experts]
        if not linears and group.producer is None:
            return None
        parts = [run.weights[name] for name in linears]
        samples = [s[..., spread(s.shape[-1], _OUTPUTS_PER_EXPERT)] for s in stacks]
        weight = _joined(parts or [samples[0][0]])
        team = self._sharing(weight)
        share = team.share(weight.shape[1])
        # Ranks that share a band each round all of it, so that their number changes nothing.
        reach, guides = covering(self._guides(linears), share)
        statistics = self._statistics(weight, reach, group, has_linears=bool(linears))
        self.result.loudness[run.layers_of(group.consumers[0])[0]] = statistics.loudness
        rules = self._scale_rules(group, group.producer) if group.producer else None
        scaling: ScaleRules | Tensor | None = rules
        if rules and stacks:
            everyone = _joined([*parts, *(s.transpose(0, 1).flatten(1) for s in samples)])
            everyone = everyone[:, team.share(everyone.shape[1])]
            scaling = choose_scale(everyone, statistics, scheme, method, rules, team)
            if not linears:
                return scaling

        own, kept = weight[:, share], slice(share.start - reach.start, share.stop - reach.start)
        at_once = run.workspace.chunking.outputs_at_once(*own.shape)
        solution = solve(
            weight[:, reach], statistics, scheme, method, scaling, team, at_once, guides, kept
        )
        quantized, bounds = self._whole(solution, weight.shape, scheme, team)
        stop = 0
        for name, part in zip(linears, parts, strict=True):
            outputs = slice(start := stop, stop := stop + part.shape[1])
            sample = measured_outputs(range(start, stop), share)
            energies = error_energies(own, solution, sample, statistics, scheme)
            solved = SolvedLinear(quantized.rows(outputs), solution.scale)
            self._keep(name, solved, energies, group.producer_name)
            if bounds is not None:
                self.result.scales[f"{name}.bounds"] = bounds[:, outputs]
        team.sum_each(self.result.energies[name] for name in linears)
        return solution.scale if rules else None

    def _guides(self, linears: list[str]) -> Iterator[Bands]:
        start = 0
        for name in linears:
            if (moments := self._guidance.moments.get(name)) is not None:
                yield Bands(start, moments.to(self._run.device).float())
            start += self._run.weights[name].shape[1]

    def _sharing(self, weight: Tensor) -> Team:
        """Each rank solves a narrow weight by itself."""
        is_wide = weight.shape[1] >= _LEAST_OUTPUTS_PER_RANK * self._team.size
        return self._team if is_wide else ALONE

    def _whole(
        self, solution: Solution, shape: torch.Size, scheme: Scheme, team: Team
    ) -> tuple[QuantizedWeight, Tensor | None]:
        """The weight and the bounds of all ranks' outputs."""
        if team.size == 1:
            return solution.quantized, solution.bounds
        share, bounds = team.share(shape[1]), solution.bounds
        whole = assembly.blank(shape, written_scheme(scheme, self._method), self._run.device)
        assembly.fill(whole.rows(share), solution.quantized)
        if bounds is not None:
            bounds = team.sum(pad(bounds, (share.start, shape[1] - share.stop)))
        return assembly.exchanged(whole, team), bounds

    def _arrivals(self, name: str) -> Iterator[list[Tensor]]:
        """For each batch, its choices, shares and inputs; then the original's inputs."""
        for batch in self._run.visit(self._batches):
            stops = [stop for stop in batch.waiting_at([name])[: self._lane + 1] if stop][::-1]
            if len(stops) > self._lane:
                yield [batch.tokens(t) for t in (*stops[0].routing, *(s.inputs for s in stops))]
            del stops

    def _solve_experts(self, name: str, group: ScaleGroup) -> None:
        run, result = self._run, self.result
        routed = gather_routed(self._arrivals(name), self._lane + 1, run.workspace)
        experts = run.experts_projection(name, run.weights.__getitem__, run.dtype)
        solver = ExpertsSolver(experts, routed, self._scheme(group), self._method, run.workspace)
        producer = group.producer_name
        for stack, part in solver.solve(self._scales[group], self._on_experts).items():
            layer = f"{name}.{stack}"
            self._keep(layer, part.solved, part.energies, producer)
            result.packed[layer] = part.packed
            result.expert_tokens[layer] = solver.tokens
            producer = None
            if part.output_scale is not None:
                result.scales[f"{layer}.output_scale"] = part.output_scale
                producer = layer

    def _keep(self, layer: str, solved: SolvedLinear, energies: Tensor, by: str | None) -> None:
        result = self.result
        result.layers[layer], result.packed[layer] = solved, solved.weight
        result.energies[layer] = energies
        if by is not None:
            result.scaled_through[layer] = by
            result.scales[f"{layer}.input_scale"] = solved.scale


def _joined(weights: list[Tensor]) -> Tensor:
    return weights[0] if len(weights) == 1 else torch.cat(weights, dim=1)
