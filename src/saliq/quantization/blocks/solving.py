"""Quantizing one block: each group is solved while every batch waits at its first linear."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from saliq.core.errors import ModelError
from saliq.core.products import product, tensor_float32
from saliq.core.scale_groups import Producer, ScaleGroup
from saliq.core.world import SINGLE_PROCESS, World
from saliq.hf.auto_classes import is_encoder_decoder
from saliq.hf.skeleton import Block
from saliq.quantization.blocks.experts import ExpertsSolver, gather_routed
from saliq.quantization.blocks.forward import BlockForward, ExpertsProjection, SolvedLinear
from saliq.quantization.blocks.streams import Batch
from saliq.quantization.memory.chunking import ROUNDING_COPIES
from saliq.quantization.plan.layers import Plan
from saliq.quantization.sensitivity.output_moments import OutputMoments
from saliq.schemes import folding
from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight
from saliq.solver import loud_tokens
from saliq.solver.drift import without_outliers
from saliq.solver.output_feedback import Bands, covering
from saliq.solver.replay import finished
from saliq.solver.rounded_inputs import InputRounder
from saliq.solver.scales import ScaleRules, chosen_for, spread
from saliq.solver.solve import (
    Part,
    Solution,
    choose_scale,
    error_energies,
    exchange,
    measured_outputs,
    solving_parts,
)
from saliq.solver.stacks import joined
from saliq.solver.statistics import Accumulator, Statistics
from saliq.source.walk import release_heap
from saliq.structure.probe import Probe, proved

# Of each expert, enough outputs to choose the scale that all of them share.
_OUTPUTS_PER_EXPERT = 32
_LEAST_OUTPUTS_PER_RANK = 8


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
    input_rms: dict[str, Tensor] = field(default_factory=dict)  # before scaling
    cache_scales: dict[str, Tensor] = field(default_factory=dict)  # by their keys in the files
    solving_seconds: float = 0.0


def quantize_block(
    forward: BlockForward,
    plan: Plan,
    output_moments: OutputMoments,
    on_experts: Callable[[int, int], None],
) -> BlockResult:
    """`on_experts` is told how many of a module's experts are solved, and how many it has."""
    solver = _BlockSolver(forward, plan, output_moments, on_experts)
    for consumer in forward.consumers_reached(track_drift=plan.effort.input_feedback):
        solver.solve(consumer)
        forward.admit(solver.result.layers)
    return solver.result


class _BlockSolver:
    def __init__(
        self,
        forward: BlockForward,
        plan: Plan,
        output_moments: OutputMoments,
        on_experts: Callable[[int, int], None],
    ) -> None:
        self._forward = forward
        self._plan = plan
        self._effort = plan.effort
        self._output_moments = output_moments
        self._on_experts = on_experts
        self._batches = forward.batches
        if plan.effort.is_calibrated:
            self._batches = [batch for batch in forward.batches if batch.is_calibrated_on]
        self._world = forward.run.world
        self._paused_forward = (
            1 if plan.effort.input_feedback else 0
        )  # whose inputs are calibrated on
        self._scales: dict[ScaleGroup, Tensor | None] = {}
        self._fitted: dict[str, Scheme] = {}  # by consumer, with their global scales
        self.result = BlockResult(self._proved_groups())

    def solve(self, consumer: str) -> None:
        started = self._clock()
        if not self._forward.run.chunking.waits_in_block:
            release_heap()
        group = next(group for group in self.result.groups if consumer in group.consumers)
        if group not in self._scales:
            self._scales[group] = self._solve_group(group)
        if consumer in self._forward.experts:
            self._solve_experts(consumer, group)
        self.result.solving_seconds += self._clock() - started

    def _scheme(self, layer: str) -> Scheme:
        return self._plan.scheme_of(self._forward.entry.block.path(layer))

    def _clock(self) -> float:
        if self._forward.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    def _proved_groups(self) -> list[ScaleGroup]:
        """Tracing proved each fold on made-up weights; this does so on the real ones."""
        forward = self._forward
        if all(group.producer is None for group in forward.groups):
            return list(forward.groups)

        def multiply(name: str, *arguments: Tensor) -> Tensor:
            return forward.projection(name, forward.weights.__getitem__, torch.float32)(*arguments)

        held: list[ScaleGroup] = []
        # The leader is still packing the block before.
        if self._world.rank == self._world.size - 1:
            probe = Probe(forward.entry, forward.consumers, multiply, forward.floats).on(
                forward.device
            )
            with tensor_float32(False), forward.pager.reading():
                held = proved(probe, forward.groups)
        kept = self._world.gather([group.producer is not None for group in held])[-1]
        return [
            g if keep else replace(g, producer=None)
            for g, keep in zip(forward.groups, kept, strict=True)
        ]

    def _statistics(
        self,
        weight: Tensor,
        share: slice,
        group: ScaleGroup,
        has_linears: bool,
        rounder: InputRounder | None = None,
        with_sample: bool = False,
    ) -> Statistics:
        is_alone = has_linears and len(group.consumers) == 1
        gain = group.stream_gains[0] if is_alone else 0.0
        # Where the streams route differently, their tokens cannot be paired to measure drift.
        lacks_tokens = group.is_routed
        with_drift = self._effort.input_feedback and has_linears and not lacks_tokens
        only_measures = not (self._effort.is_calibrated or lacks_tokens)
        accumulator = Accumulator(
            weight,
            self._forward.dtype,
            with_drift=with_drift,
            joins_stream=bool(gain),
            with_sample=with_sample,
            is_diagonal=with_sample and self._effort.input_feedback and not has_linears,
            keeps_inputs=only_measures and self._world.size == 1,
        )
        joining = gain * loud_tokens.sketch(weight) if gain and with_drift else None
        for batch in self._forward.visit(self._batches):
            lacks_tokens |= not all(batch.waiting_at(group.consumers))
            self._count(batch, group, accumulator, None if lacks_tokens else gain, joining, rounder)
        statistics = accumulator.finish(self._world, share)
        if not any(self._world.gather(lacks_tokens)):
            return statistics
        self.result.expert_tokens |= {name: [int(statistics.tokens)] for name in group.consumers}
        return statistics.with_shrinkage()

    def _count(
        self,
        batch: Batch,
        group: ScaleGroup,
        accumulator: Accumulator,
        gain: float | None,
        joining: Tensor | None,
        rounder: InputRounder | None,
    ) -> None:
        """Without a `gain`, no drift is counted. `joining` gives the sketch of what is added."""
        stops = batch.waiting_at(group.consumers)
        inputs = [batch.tokens(stop.inputs) if stop else None for stop in stops]
        if (own := inputs[self._paused_forward]) is not None:
            drift = batch.tokens(batch.drift) / gain if gain and batch.drift is not None else None
            own = rounder(own) if rounder else own
            original, weights = None if gain is None else inputs[0], None
            if original is not None and is_encoder_decoder(self._forward.run.source.config):
                original = own + without_outliers(original - own)
                drift = None if drift is None else without_outliers(drift)
            elif original is not None and joining is not None:
                weights = batch.token_weights(product(original.float(), joining))
            accumulator.add(own, original, drift, weights)
        if gain is not None and not set(group.consumers).isdisjoint(self._output_moments.attended):
            original, own = (batch.first_tokens(stop.inputs) for stop in stops if stop)
            own = rounder(own) if rounder else own
            accumulator.emphasize(own, original, self._effort.first_token_share * batch.row_length)

    def _fold(self, group: ScaleGroup, producer: Producer, scale: Tensor) -> Tensor:
        """Divide the producer's output by `scale`, or by a nearby one, which is returned."""
        result, name = self.result, producer.name
        stored = {**self._forward.tensors, **result.folded}
        if producer.kind == "linear":
            scheme = self._fitted[name]
            scale = folding.exact_scale(producer, result.packed[name], scale, scheme)
            result.packed[name] = folding.fold_steps(producer, result.packed[name], scale, scheme)
            # The bias is stored as float16 in the end; rounding it twice would lose more.
            exact = {**self._forward.floats, **result.folded}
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
        forward = self._forward
        floats = [forward.floats[r.parameter].movedim(r.input_axis, 0) for r in group.readers]
        bounds = [*map(folding.largest_scale, floats)] + [
            folding.largest_scale(forward.weights[forward.layers_of(name)[0]], self._fitted[name])
            for name in group.consumers
        ]
        stored = {**forward.tensors, **self.result.folded}
        is_tied = len(producer.rows.unique()) < len(producer.rows)
        peaks = None
        if (packed := self.result.packed.get(producer.name)) is not None:
            peaks = self._fitted[producer.name].peaks(packed)
        rules = ScaleRules(
            ties=producer.rows.to(forward.device) if is_tied else None,
            least=folding.smallest_scale(producer, stored, peaks),
            most=torch.cat([bound.view(-1, len(producer.rows)) for bound in bounds]).amin(0),
            realize=lambda scale: self._fold(group, producer, scale),
        )
        if packed is None:
            return rules
        return rules.of_quantized(self._fitted[producer.name], packed, producer.rows)

    def _fit_schemes(self, group: ScaleGroup, weight: Tensor) -> tuple[Scheme, Scheme]:
        """That of the group's first linear, and the one that its scale is chosen for.

        `weight` is the linears' together: engines fuse them, and give them one global scale.
        """
        forward, fitted = self._forward, {name: self._scheme(name) for name in group.consumers}
        if all(scheme.is_plain for scheme in fitted.values()):
            self._fitted |= fitted
            return (fitted[group.consumers[0]],) * 2
        experts = [name for name in fitted if name in forward.experts]
        linears = [name for name in fitted if name not in experts]
        for name in experts:
            fitted[name] = fitted[name].fitted_to(forward.weights[forward.layers_of(name)[0]])
        fused = {scheme: scheme.fitted_to(weight) for scheme in {fitted[n] for n in linears}}
        fitted |= {name: fused[fitted[name]] for name in linears}
        self._fitted |= (fitted := self._world.broadcast(fitted))
        return fitted[(linears or experts)[0]], chosen_for([fitted[n] for n in experts + linears])

    def _solve_group(self, group: ScaleGroup) -> Tensor | None:
        """Settle the group's scale, and solve those of its consumers that are plain linears."""
        forward, effort = self._forward, self._effort
        linears = [name for name in group.consumers if name not in forward.experts]
        stacks = [
            forward.weights[forward.layers_of(n)[0]]
            for n in group.consumers
            if n in forward.experts
        ]
        if not linears and group.producer is None:
            return None
        parts = [forward.weights[name] for name in linears]
        samples = [s[..., spread(s.shape[-1], _OUTPUTS_PER_EXPERT)] for s in stacks]
        weight = joined(parts or [samples[0][0]])
        scheme, for_scales = self._fit_schemes(group, weight)
        runs = [list(names) for _, names in itertools.groupby(linears, self._fitted.get)]
        world = self._sharing(min(map(self._outputs, runs), default=weight.shape[1]))
        # Ranks that share a band each round all of it, so that their number changes nothing.
        reach, _ = covering(self._bands(linears), world.share(weight.shape[1]))
        if len(runs) > 1:  # The ranks share each of them.
            reach = slice(0, weight.shape[1])
        rules = self._scale_rules(group, group.producer) if group.producer else None
        scaling: ScaleRules | Tensor | None = rules
        # What inputs are rounded to depends on the scale, so they are gone through twice.
        rounds = bool(linears) and scheme.inputs is not None
        if rules or not rounds:
            is_final, with_sample = bool(linears) and not rounds, for_scales.inputs is not None
            statistics = self._statistics(weight, reach, group, is_final, with_sample=with_sample)
        if rules and (stacks or rounds):
            everyone = joined([*parts, *(s.transpose(0, 1).flatten(1) for s in samples)])
            everyone = everyone[:, world.share(everyone.shape[1])]
            scaling = choose_scale(everyone, statistics, for_scales, effort, rules, world)
        if scheme.inputs is not None and linears:
            assert not isinstance(scaling, ScaleRules)
            statistics = None  # type: ignore[assignment]  # Two sets may not fit in memory.
            rounder = InputRounder(scheme.inputs, scaling)
            statistics = self._statistics(weight, reach, group, True, rounder)
            calibrated = replace(scheme, inputs=rounder.calibrated(self._world))
            self._fitted |= {name: calibrated for name in linears if self._fitted[name] == scheme}
        self.result.input_rms[forward.layers_of(group.consumers[0])[0]] = statistics.input_rms
        if not linears:
            assert not isinstance(scaling, ScaleRules)
            return scaling
        scale = self._solve_linears(group, runs, weight, reach, statistics, scaling, world)
        return scale if rules else None

    def _outputs(self, linears: list[str]) -> int:
        return sum(self._forward.weights[name].shape[1] for name in linears)

    def _part(self, linears: list[str], start: int, world: World) -> Part:
        """This rank's, of some that have one scheme and whose outputs have this `start`."""
        share = world.share(self._outputs(linears))
        reach, bands = covering(self._bands(linears), share)
        outputs = slice(start + reach.start, start + reach.stop)
        own = slice(share.start - reach.start, share.stop - reach.start)
        return Part(self._fitted[linears[0]], outputs, bands, own)

    def _solve_linears(
        self,
        group: ScaleGroup,
        runs: list[list[str]],
        weight: Tensor,
        reach: slice,
        statistics: Statistics,
        scaling: ScaleRules | Tensor | None,
        world: World,
    ) -> Tensor:
        """`weight` is theirs together, and the drift is of its `reach`. Returns the scale."""
        chunking, reached = self._forward.run.chunking, weight[:, reach]
        starts = itertools.accumulate(map(self._outputs, runs), initial=-reach.start)
        parts = [self._part(*run, world) for run in zip(runs, starts, strict=False)]
        owned = [reached[:, part.outputs][:, part.own] for part in parts]
        outputs = sum(own.shape[1] for own in owned)
        at_once = chunking.outputs_at_once(len(weight), outputs)
        # A second factorization takes the room that the rounding needs later.
        has_room = chunking.overlaps_io and len(weight) / ROUNDING_COPIES <= at_once == outputs
        given = reached, statistics, parts, self._effort, scaling, world, at_once, has_room
        solutions = finished(solving_parts(*given))
        for linears, own, solution in zip(runs, owned, solutions, strict=True):
            self._keep_linears(group, linears, own, solution, statistics, world)
        return solutions[0].scale

    def _keep_linears(
        self,
        group: ScaleGroup,
        linears: list[str],
        own: Tensor,
        solution: Solution,
        statistics: Statistics,
        world: World,
    ) -> None:
        """`own` is this rank's share of their weight, and what the `solution` is for."""
        scheme, shape = self._fitted[linears[0]], torch.Size((len(own), self._outputs(linears)))
        quantized, bounds = self._whole(solution, shape, scheme, world)
        stop = 0
        for name in linears:
            start, stop = stop, stop + self._outputs([name])
            outputs = slice(start, stop)
            sample = measured_outputs(range(start, stop), world.share(shape[1]))
            energies = error_energies(own, solution, sample, statistics, scheme)
            solved = SolvedLinear(quantized.rows(outputs), solution.scale)
            self._keep(name, solved, energies, group.producer_name)
            if bounds is not None:
                self.result.scales[f"{name}.bounds"] = bounds[:, outputs]
        world.sum_each(self.result.energies[name] for name in linears)

    def _bands(self, linears: list[str]) -> Iterator[Bands]:
        start = 0
        for name in linears:
            if (moments := self._output_moments.moments.get(name)) is not None:
                yield Bands(start, moments.to(self._forward.device).float())
            start += self._forward.weights[name].shape[1]

    def _sharing(self, outputs: int) -> World:
        """Each rank solves a narrow weight by itself."""
        is_wide = outputs >= _LEAST_OUTPUTS_PER_RANK * self._world.size
        return self._world if is_wide else SINGLE_PROCESS

    def _whole(
        self, solution: Solution, shape: torch.Size, scheme: Scheme, world: World
    ) -> tuple[QuantizedWeight, Tensor | None]:
        """The weight and the bounds of all ranks' outputs."""
        if world.size == 1:
            return solution.quantized, solution.bounds
        share, bounds = world.share(shape[1]), solution.bounds
        whole = scheme.blank(shape, self._forward.device)
        whole.rows(share).copy_(solution.quantized)
        if bounds is not None:
            bounds = world.sum(pad(bounds, (share.start, shape[1] - share.stop)))
        exchange(whole, world)
        return whole, bounds

    def _arrivals(
        self, name: str, experts: ExpertsProjection, gain: float
    ) -> Iterator[list[Tensor]]:
        """For each batch, the fields of `RoutedInputs`. It has the last two only with a `gain`."""
        for batch in self._forward.visit(self._batches):
            stops = [stop for stop in batch.waiting_at([name])[: self._paused_forward + 1] if stop]
            stops.reverse()  # The forward that is calibrated on comes first.
            if len(stops) > self._paused_forward:
                fields = [*stops[0].routing, *(stop.inputs for stop in stops)]
                fields = [*map(batch.tokens, fields)]
                if gain:
                    added = loud_tokens.sketch(experts(stops[-1].inputs, *stops[-1].routing))
                    weights = batch.token_weights(gain * batch.tokens(added))
                    drift = batch.tokens(cast(Tensor, batch.drift)) / gain
                    fields += [drift, torch.ones_like(drift[:, :1]) if weights is None else weights]
                    del drift
                yield fields
                del fields
            del stops

    def _solve_experts(self, name: str, group: ScaleGroup) -> None:
        forward, result = self._forward, self.result
        gain = group.stream_gains[group.consumers.index(name)]
        if not self._effort.input_feedback or forward.experts[name].norms_outputs:
            gain = 0.0
        further = self._paused_forward + 1 + 2 * bool(gain)
        experts = forward.experts_projection(name, forward.weights.__getitem__, forward.dtype)
        routed = gather_routed(self._arrivals(name, experts, gain), further, forward.run)
        schemes = {stack: self._scheme(f"{name}.{stack}") for stack in experts.layout.stacks}
        solver = ExpertsSolver(experts, routed, schemes, self._effort, forward.run)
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


def check_finite(block: Block, result: BlockResult, peak: float) -> None:
    """Nothing is written unless the largest activation and the new weights are finite."""
    written = [*result.folded.values(), *(weight.steps for weight in result.packed.values())]
    checks = [tensor.isfinite().all() for tensor in written]
    if not math.isfinite(peak) or (checks and not torch.stack(checks).all()):
        raise ModelError(
            f"{block.name} overflows float32 on the calibration text, so the model is damaged."
        )
