"""Taking the streams through one block, whose linears are quantized as they are reached."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from saliq.core.products import has_grouped_product, operand_dtype, product, tensor_float32
from saliq.hf.experts import Experts, Routing, is_experts
from saliq.hf.linears import oriented
from saliq.hf.paused_forward import stopping_at_linears
from saliq.hf.skeleton import Block, lent
from saliq.quantization.blocks.fp8_cache import CacheMeter
from saliq.quantization.blocks.streams import Batch
from saliq.quantization.memory.paging import Pager
from saliq.quantization.run import Run
from saliq.schemes.affine import Affine
from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight
from saliq.solver.rounded_inputs import rounded_under
from saliq.source.model import as_float32
from saliq.source.walk import Walk
from saliq.vision.features import tower_modules

Rounding = Callable[[Tensor, torch.dtype], Tensor]

_GROUPED_UNIT = 8  # of a grouped product's widths


def _pieces(experts: int) -> list[slice]:
    """A whole stack in float32 can outweigh all else in memory."""
    size = max(1, experts // 16)
    return [slice(start, min(start + size, experts)) for start in range(0, experts, size)]


def bias_to_store(bias: Tensor, scheme: Scheme) -> Tensor:
    """The format wants the scales' type, but a value past its range must survive."""
    half = bias.to(scheme.dtype if isinstance(scheme, Affine) else torch.float16)
    return half if half.isfinite().all() else bias


@dataclass(frozen=True)
class SolvedLinear:
    """`weight` multiplies inputs that have been divided by `scale`. It may be a stack."""

    weight: QuantizedWeight
    scale: Tensor

    def unscaled(self, dtype: torch.dtype) -> Tensor:
        """The same function of the inputs as they are, `[in, out]`."""
        if self.scale.ndim == 1:
            return self.weight.dequantize().T.div_(self.scale[:, None]).contiguous().to(dtype)
        result = self.scale.new_empty(self.weight.codes.mT.shape, dtype=dtype)
        for some in _pieces(len(result)):
            result[some] = self.weight.expert(some).dequantize().mT.div_(self.scale[some, :, None])
        return result

    def input_rounding(self, index: int | None = None) -> Rounding | None:
        """What the inputs as they are turn into: with an `index`, those of one of a stack."""
        if self.weight.inputs is None:
            return None
        scale = self.scale if index is None else self.scale[index]
        return functools.partial(rounded_under, self.weight.inputs, scale)

    def __getitem__(self, index: int | slice) -> Tensor:
        """Some of a stack as `unscaled` has them, in float32."""
        return SolvedLinear(self.weight.expert(index), self.scale[index]).unscaled(torch.float32)


@dataclass(frozen=True)
class Projection:
    weight: Tensor  # [in, out], in the type that products are taken in
    bias: Tensor | None
    rounding: Rounding | None = field(default=None, kw_only=True)  # of the inputs

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.rounding:
            inputs = self.rounding(inputs, self.weight.dtype)
        outputs = product(inputs.reshape(-1, inputs.shape[-1]).to(self.weight.dtype), self.weight)
        if self.bias is not None:
            outputs += self.bias
        return outputs.view(*inputs.shape[:-1], self.weight.shape[1])


@dataclass(frozen=True)
class ExpertsProjection:
    layout: Experts
    # [experts, in, out], each unpacked and cast to `dtype` when it is needed
    stacks: Mapping[str, Tensor | SolvedLinear]
    dtype: torch.dtype
    solved: Mapping[str, SolvedLinear] = field(default_factory=dict, kw_only=True)

    def bias(self, stack: str, index: int | Tensor) -> Tensor | None:
        module = self.layout.module
        return getattr(module, f"{stack}_bias")[index] if module.has_bias else None

    def expert(self, stack: str, index: int) -> Projection:
        weight, bias = self.stacks[stack][index].to(self.dtype), self.bias(stack, index)
        solved = self.solved.get(stack)
        return Projection(weight, bias, rounding=solved.input_rounding(index) if solved else None)

    def _can_group(self, stack: str, inputs: Tensor) -> bool:
        is_aligned = not any(width % _GROUPED_UNIT for width in self.layout.shape(stack))
        rounds = stack in self.solved and self.solved[stack].weight.inputs is not None
        suits = is_aligned and not rounds and len(inputs) > 0 and self.dtype == torch.bfloat16
        return suits and has_grouped_product(inputs.device)

    def _grouped(self, stack: str, inputs: Tensor, routing: Routing) -> Tensor:
        """Launching each expert's product would take longer than all the rest of a block."""
        weights, count = self.stacks[stack], self.layout.count
        is_ready = isinstance(weights, Tensor) and weights.dtype == self.dtype
        edges, outputs = [0, *itertools.accumulate(routing.counts)], []
        for some in [slice(0, count)] if is_ready else _pieces(count):
            if (rows := slice(edges[some.start], edges[some.stop])).start == rows.stop:
                continue
            following = torch.arange(some.start + 1, some.stop + 1, device=inputs.device)
            ends = torch.searchsorted(routing.experts[rows], following, out_int32=True)
            outputs.append(
                functional.grouped_mm(inputs[rows], weights[some].to(self.dtype), offs=ends)
            )
        result = (torch.cat(outputs) if outputs[1:] else outputs[0]).float()
        bias = self.bias(stack, routing.experts)
        return result if bias is None else result.add_(bias)

    def _multiply(self, stack: str, inputs: Tensor, routing: Routing) -> Tensor:
        if self._can_group(stack, inputs := inputs.to(self.dtype)):
            return self._grouped(stack, inputs, routing)
        parts = enumerate(inputs.split(routing.counts))
        return torch.cat([self.expert(stack, i)(part) for i, part in parts if len(part) or not i])

    def __call__(self, inputs: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
        flat = inputs.reshape(-1, inputs.shape[-1]).to(self.dtype)
        return self.layout.forward(self._multiply, flat, choices, shares)


WeightOf = Callable[[str], Tensor | SolvedLinear]


class BlockForward:
    """Takes batches that stand before a block to its end.

    Batches go in at once and wait at each linear until it is solved. Where that takes too
    much memory, only the smallest does. The others stay outside, send a clone in for each
    group, and go through themselves when all is solved. Both ways give the same bits.

    The streams never see a fold: a quantized linear is divided by its scale instead, which is the
    same function and leaves what the producer has already computed valid.
    """

    def __init__(
        self,
        run: Run,
        block: Block,
        tensors: Mapping[str, Tensor],
        batches: Sequence[Batch],
        pager: Pager,
    ) -> None:
        self.entry = run.plan.structure.entries[block.index]
        self.groups = groups = run.plan.structure.groups[block.index]
        self.tensors = tensors
        self.batches = batches
        self.run = run
        self.pager = pager
        self.device = run.device
        self.dtype = operand_dtype(self.device)
        self.consumers = [name for group in groups for name in group.consumers]
        modules = {name: block.module.get_submodule(name) for name in self.consumers}
        self.experts = {name: Experts.of(m) for name, m in modules.items() if is_experts(m)}
        # Each layer's weight `[in, out]`, as stored.
        self.weights = {
            name: oriented(module, tensors[f"{name}.weight"]).T
            for name, module in modules.items()
            if name not in self.experts
        }
        parameters = {f"{name}.weight" for name in self.weights}
        for name, layout in self.experts.items():
            stacks = self.layers_of(name)
            self.weights |= {stack: layout.oriented(tensors[stack]).mT for stack in stacks}
            parameters.update(stacks)
        self.floats = {name: as_float32(t) for name, t in tensors.items() if name not in parameters}

        self._in_block = waiting_in_block(batches, run)
        self._original: dict[str, Callable[..., Tensor]] = {}
        self._quantized: dict[str, Callable[..., Tensor]] = {}
        self._gains = {
            n: g for s in groups for n, g in zip(s.consumers, s.stream_gains, strict=True)
        }
        self._tracks_drift = False
        self.cache_meter = CacheMeter(block) if run.recipe.kv_cache else None

    def layers_of(self, consumer: str) -> list[str]:
        layout = self.experts.get(consumer)
        return [consumer] if layout is None else [f"{consumer}.{stack}" for stack in layout.stacks]

    def experts_projection(
        self, name: str, weight_of: WeightOf, dtype: torch.dtype
    ) -> ExpertsProjection:
        layout = self.experts[name]
        return ExpertsProjection(
            layout, {s: weight_of(f"{name}.{s}") for s in layout.stacks}, dtype
        )

    def projection(
        self, name: str, weight_of: WeightOf, dtype: torch.dtype
    ) -> Projection | ExpertsProjection:
        if name in self.experts:
            return self.experts_projection(name, weight_of, dtype)
        weight = weight_of(name)
        assert isinstance(weight, Tensor)
        return Projection(weight.to(dtype), self.floats.get(f"{name}.bias"))

    @contextlib.contextmanager
    def staged(self) -> Iterator[None]:
        """All else is done within this."""
        block = self.entry.block
        cache = self.cache_meter.watching() if self.cache_meter else contextlib.nullcontext()
        with lent(block.module, self.floats), stopping_at_linears(block, self.consumers), cache:
            yield

    def _advance(self, batch: Batch) -> None:
        batch.advance(self._original, self._quantized, self._gains)

    def consumers_reached(self, track_drift: bool) -> Iterator[str]:
        """Each that the batches come to. The caller solves it and calls `admit`, then goes on."""
        self._tracks_drift = track_drift
        with self.pager.reading():
            for batch in self._in_block:
                batch.enter(track_drift and batch.kind is None)
        while waiting := self._next_consumer():
            yield waiting
            with self.pager.reading():
                for batch in self._in_block:
                    self._advance(batch)

    def replay(self, layers: Mapping[str, SolvedLinear]) -> None:
        """Have `finish` repeat, bit for bit, what solving these `layers` did to the streams."""
        self._in_block = []
        self.admit(layers)

    def admit(self, solved: Mapping[str, SolvedLinear]) -> None:
        """Let batches go through those of the `solved` layers that are new."""

        def weight_of(layer: str) -> Tensor | SolvedLinear:
            stays_packed = solved[layer].scale.ndim > 1 and not self.run.chunking.overlaps_io
            return solved[layer] if stays_packed else solved[layer].unscaled(self.dtype)

        def quantized(name: str) -> Projection | ExpertsProjection:
            found = self.projection(name, weight_of, self.dtype)
            if isinstance(found, Projection):
                bias, scheme = found.bias, self.run.plan.scheme_of(self.entry.block.path(name))
                stored = None if bias is None else bias_to_store(bias, scheme).float()
                return replace(found, bias=stored, rounding=solved[name].input_rounding())
            return replace(
                found, solved={stack: solved[f"{name}.{stack}"] for stack in found.stacks}
            )

        for name in self.consumers:
            if name not in self._quantized and self.layers_of(name)[0] in solved:
                self._quantized[name] = quantized(name)
                self._original[name] = self.projection(name, self.weights.__getitem__, self.dtype)

    def _next_consumer(self) -> str | None:
        """The first at which a forward waits; once none does, those that no token has reached."""
        left = dict.fromkeys(name for name in self.consumers if name not in self._quantized)
        own = {stop.linear for batch in self._in_block for stop in batch.waiting_at(left) if stop}
        waiting = set().union(*self.run.world.gather(own))
        return next((name for name in left if name in waiting or not waiting), None)

    def visit(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """Each of `batches` as far into the block as what is solved lets it go."""
        for turn, batch in enumerate(batches):
            self.pager.fetch_ahead(later.arguments() for later in batches[turn + 1 : turn + 2])
            if batch in self._in_block:
                yield batch
                continue
            with self.pager.reading():
                clone = batch.clone()
            self.pager.settle(batch, batch.arguments())
            with contextlib.closing(clone):
                with self.pager.reading():
                    clone.enter(self._tracks_drift and batch.kind is None)
                    self._advance(clone)
                yield clone

    def finish(self, batch: Batch) -> None:
        """Take `batch` to the end of the block, all of which is solved."""
        batch.drift = batch.sketch = None
        if batch not in self._in_block:
            batch.enter(track_drift=False)
            self._advance(batch)


def waiting_in_block(batches: Sequence[Batch], run: Run) -> list[Batch]:
    if run.chunking.waits_in_block:
        return list(batches)
    return sorted(batches, key=lambda batch: batch.positions)[:1]


@contextlib.contextmanager
def walking(run: Run, batches: Sequence[Batch]) -> Iterator[Walk]:
    """A walk for `batches`, without gradients, and with a GPU's fast float32 products."""
    source, device = run.source, run.device
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(tensor_float32(True))
        stack.enter_context(torch.no_grad())
        towers = tower_modules(source.model, source.blocks[0].module)
        yield stack.enter_context(Walk(source, device, batches, towers, run.chunking.keeps_heap))
