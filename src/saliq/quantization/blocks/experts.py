"""Solving a mixture of experts, many experts at a time.

An expert is calibrated on the tokens routed to it, each weighted by its squared share, and on a
sample of all tokens that counts for a fixed few more. The sample hardly matters to a busy expert,
and is all that an idle one has.
"""

import functools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, cast

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from saliq.core.scale_groups import Producer
from saliq.hf.experts import DOWN, Routing
from saliq.quantization.blocks.forward import ExpertsProjection, SolvedLinear
from saliq.quantization.run import Run
from saliq.recipe.efforts import Effort
from saliq.schemes import folding
from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight
from saliq.solver.rounded_inputs import InputRounder
from saliq.solver.scales import ScaleRules
from saliq.solver.solve import choose_scale, error_energies, exchange, measured_outputs, solve
from saliq.solver.statistics import Accumulator, Statistics

_SHARED_SAMPLE = 512
# The sample counts for one token for every so many of the experts' inputs.
_INPUTS_PER_SHARED_TOKEN = 16
# Experts that hardly count could make up for a drift only with enormous weights.
_LEAST_SQUARED_SHARES = 1e-3

# Turns an expert's inputs, the original model's or not, into those of the stack being solved.
_Arrival = Callable[[int, Tensor, bool], Tensor]


@dataclass(frozen=True)
class RoutedInputs:
    """All but the first two may be in a file on the host."""

    choices: Tensor
    shares: Tensor
    inputs: Tensor
    original: Tensor | None = None  # the inputs that the original model has
    drift: Tensor | None = None  # what the module's outputs would have to add to the stream
    weights: Tensor | None = None  # [tokens, 1]: small where the stream is massive after the module


class _Column:
    """Rows that arrive piece by piece, on every rank."""

    def __init__(self, run: Run, on_device: bool) -> None:
        self._run = run
        self._pieces: list[Tensor] = []
        self._rows = 0
        self._file = None if on_device else tempfile.TemporaryFile(dir=run.work)  # noqa: SIM115

    def add(self, rows: Tensor) -> None:
        self._rows += len(rows)
        if self._file is None:
            self._pieces.append(rows)
        else:
            self._pieces = [rows[:0].clone()]
            self._file.write(rows.contiguous().cpu().numpy().data)

    def _blank(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        if self._file is None:
            return torch.zeros(shape, dtype=dtype, device=self._run.device)
        with tempfile.TemporaryFile(dir=self._run.work) as file:
            return _mapped(file, shape, dtype)

    def _own(self) -> Tensor | None:
        pieces, self._pieces = self._pieces, []
        if self._file is None:
            return torch.cat(pieces) if pieces else None
        with self._file as file:
            file.flush()
            shape = (self._rows, *(piece.shape[1] for piece in pieces))
            return _mapped(file, shape, pieces[0].dtype) if self._rows else None

    def joined(self) -> Tensor:
        world, own = self._run.world, self._own()
        if world.size == 1 and own is not None:
            return own
        found = world.gather(None if own is None else (len(own), own.shape[1], own.dtype))
        counts = [entry[0] if entry else 0 for entry in found]
        _, width, dtype = next(filter(None, found))
        everyone = self._blank((sum(counts), width), dtype)
        if own is not None:
            everyone.split(counts)[world.rank].copy_(own)
        return world.sum(everyone)


def _mapped(file: IO[bytes], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The mapping outlives the file. An empty file grows, with zeros."""
    values = numpy.memmap(file, numpy.uint8, "r+", shape=math.prod(shape) * dtype.itemsize)
    return torch.from_numpy(values).view(dtype).view(shape)


def gather_routed(batches: Iterable[Sequence[Tensor]], further: int, run: Run) -> RoutedInputs:
    """Each of `batches` is the fields of `RoutedInputs`: the routing, and so many `further`."""
    chunking = run.chunking
    on_device = [True, True] + [chunking.waits_in_block or chunking.keeps_routed] * further
    columns = [_Column(run, place) for place in on_device]
    for fields in batches:
        for column, rows in zip(columns, fields, strict=True):
            column.add(rows)
    return RoutedInputs(*(column.joined() for column in columns))


@dataclass(frozen=True)
class SolvedStack:
    solved: SolvedLinear
    packed: QuantizedWeight  # with the next stack's scale folded in
    energies: Tensor
    output_scale: Tensor | None = None


@dataclass(frozen=True)
class _Sample:
    """What one expert is calibrated on."""

    rows: Tensor
    emphasis: Tensor  # [rows, 1], with a mean square of 1
    worth: Tensor  # in tokens of equal weight
    duty: Tensor  # [rows, 1]: the multiple of a token's drift that it is to add, with the emphasis


def _samples(routed: RoutedInputs, routing: Routing) -> Iterator[_Sample]:
    tokens, width = routed.inputs.shape
    size = min(tokens, _SHARED_SAMPLE)
    # From half a stride on, or it would meet the first token of every row.
    shared = torch.arange(1, 2 * size, 2, device=routing.order.device) * tokens // (2 * size)
    prior = width / _INPUTS_PER_SHARED_TOKEN
    shared_weights = torch.full((size,), prior / size, device=shared.device)
    shares = routed.shares.float()
    # The least changes to a token's experts whose weighted sum is its drift.
    duties = shares / shares.square().sum(-1, keepdim=True).clamp_(min=_LEAST_SQUARED_SHARES)
    by_expert = (t.flatten()[routing.order].split(routing.counts) for t in (shares**2, duties))
    for rows, own, duty in zip(routing.tokens.split(routing.counts), *by_expert, strict=True):
        # Scaled to sum to the effective sample size.
        weights = torch.cat((own * own.sum() / own.square().sum().clamp(min=1e-30), shared_weights))
        emphasis = (weights / weights.mean()).sqrt_()[:, None]
        duty = pad(duty, (0, size))[:, None] * emphasis
        yield _Sample(torch.cat((rows, shared)), emphasis, weights.sum(), duty)


def _rounding(
    arrive: _Arrival, rounder: InputRounder, scale: Tensor | None, chunk: slice
) -> _Arrival:
    """`scale` is for all experts, or has a row for each of the `chunk`."""

    def rounded(index: int, given: Tensor, is_original: bool) -> Tensor:
        inputs = arrive(index, given, is_original)
        if is_original:
            return inputs
        is_shared = scale is None or scale.ndim == 1
        return rounder.under(
            scale if is_shared else cast(Tensor, scale)[index - chunk.start], inputs
        )

    return rounded


class ExpertsSolver:
    """Each rank of a job solves its share of the experts, on the tokens of them all."""

    def __init__(
        self,
        experts: ExpertsProjection,
        routed: RoutedInputs,
        schemes: Mapping[str, Scheme],
        effort: Effort,
        run: Run,
    ) -> None:
        self._experts = experts
        self._layout = experts.layout
        self._routed = routed
        fitted = {s: own.fitted_to(self._weights(s, slice(None))) for s, own in schemes.items()}
        # A stack has one global scale for its weights, and one for its inputs.
        self._schemes = fitted if fitted[DOWN].is_plain else run.world.broadcast(fitted)
        self._rounders = {s: InputRounder(own.inputs) for s, own in fitted.items() if own.inputs}
        self._effort = effort
        self._run = run
        routing = Routing.of(routed.choices, self._layout.count)
        self._samples = list(_samples(routed, routing))
        self.tokens = routing.counts

    def solve(
        self, scale: Tensor | None, on_progress: Callable[[int, int], None]
    ) -> Mapping[str, SolvedStack]:
        """`scale` is the one that all readers of the experts' input share."""
        layout, world = self._layout, self._run.world
        size = self._run.chunking.experts_at_once(layout)
        is_scaled = self._effort.scales_experts and self._schemes[DOWN].gains_from_scales
        rows = layout.rows_feeding_down() if is_scaled else None
        producer = None if rows is None else Producer(layout.first, "linear", rows)
        first, down = map(self._blank, layout.stacks)
        own = range(layout.count)[world.share(layout.count)]
        for start in own[::size]:
            chunk = slice(start, min(start + size, own.stop))
            self._solve_chunk(chunk, scale, producer, first, down)
            on_progress(layout.count * (chunk.stop - own.start) // len(own), layout.count)
        for stack in (first, down):
            exchange(stack.packed, world)
            world.sum(stack.solved.scale)
            world.sum(stack.energies)
        first, down = self._calibrated(layout.first, first), self._calibrated(DOWN, down)
        if producer is not None:
            chosen, outputs = down.solved.scale, first.packed.out_features
            first = replace(
                first,
                packed=folding.fold_steps(
                    producer, first.packed, chosen, self._schemes[layout.first]
                ),
                output_scale=folding.row_scales(producer.rows, chosen, outputs),
            )
        return {layout.first: first, DOWN: down}

    def _calibrated(self, stack: str, whole: SolvedStack) -> SolvedStack:
        if stack not in self._rounders:
            return whole
        weight = replace(whole.packed, inputs=self._rounders[stack].calibrated(self._run.world))
        return replace(whole, solved=replace(whole.solved, weight=weight), packed=weight)

    def _blank(self, stack: str) -> SolvedStack:
        device, (outputs, inputs) = self._run.device, self._layout.shape(stack)
        shape = torch.Size((self._layout.count, inputs, outputs))
        weight = self._schemes[stack].blank(shape, device)
        solved = SolvedLinear(weight, torch.zeros(shape[:-1], device=device))
        return SolvedStack(solved, weight, torch.zeros(3, dtype=torch.float64, device=device))

    def _weights(self, stack: str, chunk: slice | int) -> Tensor:
        return cast(Tensor, self._experts.stacks[stack])[chunk]

    def _statistics(
        self, stack: str, chunk: slice, arrive: _Arrival, for_scales: bool = False
    ) -> Statistics:
        """Those `for_scales` alone have a sample of the inputs, and no drift."""
        experts = range(chunk.start, chunk.stop)
        return Statistics.stacked(
            [self._statistics_of(stack, index, arrive, for_scales) for index in experts]
        )

    def _statistics_of(
        self, stack: str, index: int, arrive: _Arrival, for_scales: bool
    ) -> Statistics:
        sample, routed, weight = self._samples[index], self._routed, self._weights(stack, index)
        originals = None if for_scales else routed.original
        drifts = routed.drift if stack == DOWN and originals is not None else None
        accumulator = Accumulator(
            weight,
            self._experts.dtype,
            with_drift=originals is not None,
            joins_stream=drifts is not None,
            with_sample=for_scales,
            is_diagonal=for_scales and self._effort.input_feedback,
            panels=1 if weight.is_cuda else 3,
        )
        size = self._run.chunking.batch_tokens
        columns = sample.rows.to(routed.inputs.device), sample.emphasis, sample.duty
        for rows, emphasis, duty in zip(*(t.split(size) for t in columns), strict=True):
            inputs = arrive(index, routed.inputs[rows].to(weight.device), False)
            original = drift = weights = None
            if originals is not None:
                original = arrive(index, originals[rows].to(weight.device), True) * emphasis
            if drifts is not None:
                drift = drifts[rows].to(weight.device).mul_(duty)
                weights = cast(Tensor, routed.weights)[rows].to(weight.device)
            accumulator.add(inputs * emphasis, original, drift, weights)
        return replace(accumulator.finish(), tokens=sample.worth)

    def _solve_stack(
        self,
        stack: str,
        chunk: slice,
        arrive: _Arrival,
        scaling: ScaleRules | Tensor | None,
        whole: SolvedStack,
    ) -> SolvedLinear:
        weights, scheme = self._weights(stack, chunk), self._schemes[stack]
        if stack in self._rounders:
            if isinstance(scaling, ScaleRules):
                unrounded = self._statistics(stack, chunk, arrive, for_scales=True)
                scaling = choose_scale(weights, unrounded, scheme, self._effort, scaling)
                del unrounded
            arrive = _rounding(arrive, self._rounders[stack], scaling, chunk)
        statistics = self._statistics(stack, chunk, arrive)
        solution = solve(weights, statistics, scheme, self._effort, scaling)
        sample = measured_outputs(range(weights.shape[-1]), slice(0, weights.shape[-1]))
        whole.energies.add_(error_energies(weights, solution, sample, statistics, scheme))
        whole.packed.expert(chunk).copy_(solution.quantized)
        whole.solved.scale[chunk] = solution.scale
        return SolvedLinear(whole.packed.expert(chunk), solution.scale)

    def _solve_chunk(
        self,
        chunk: slice,
        scale: Tensor | None,
        producer: Producer | None,
        first: SolvedStack,
        down: SolvedStack,
    ) -> None:
        layout = self._layout
        solved = self._solve_stack(
            layout.first, chunk, lambda _index, given, _: given, scale, first
        )
        rounded = solved.unscaled(self._experts.dtype)

        def activations(index: int, inputs: Tensor, is_original: bool) -> Tensor:
            projection = self._experts.expert(layout.first, index)
            if not is_original and self._routed.original is not None:
                place = index - chunk.start
                rounding = solved.input_rounding(place)
                projection = replace(projection, weight=rounded[place], rounding=rounding)
            return layout.activate(projection(inputs))

        rules = None
        if producer is not None:
            scheme = self._schemes[layout.first]
            least = folding.smallest_scale(producer, {}, scheme.peaks(solved.weight))
            most = folding.largest_scale(self._weights(DOWN, chunk), self._schemes[DOWN])
            exact = functools.partial(folding.exact_scale, producer, solved.weight, scheme=scheme)
            rules = ScaleRules(None, least, most, exact)
            rules = rules.of_quantized(scheme, solved.weight, producer.rows)
        self._solve_stack(DOWN, chunk, activations, rules, down)
