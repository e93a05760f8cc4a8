"""After the last block: packing the output head, and scoring the held-out rows.

It is solved like any linear, on its real inputs and without a channel scale, but a few outputs at a
time. The journal keeps no record of it, so a run that is interrupted here solves it again.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from saliq.conversion.staging import write_tensors
from saliq.core.divergence import Comparison
from saliq.core.errors import ModelError
from saliq.core.products import operand_dtype, product, tensor_float32
from saliq.core.world import World
from saliq.hf.linears import oriented
from saliq.hf.paused_forward import Finished, stopping_at_linears
from saliq.hf.skeleton import Block, vocabulary_tables
from saliq.quantization.blocks.streams import Batch
from saliq.quantization.memory.chunking import ROUNDING_COPIES, Chunking
from saliq.quantization.memory.paging import Pager
from saliq.quantization.plan.layers import Head
from saliq.quantization.report import outer_record
from saliq.quantization.resume.journal import Journal
from saliq.quantization.run import Run
from saliq.schemes.weight import QuantizedWeight
from saliq.solver.solve import error_energies, exchange, measured_outputs, solve
from saliq.solver.statistics import Accumulator, Statistics


def _outputs_solved_at_once(head: Head, chunking: Chunking) -> int:
    """Each part factors the moments again, which a part narrower than they are would not repay."""
    outputs, inputs = head.shape
    return min(outputs, max(inputs, chunking.outputs_at_once(inputs, outputs)))


def peak_bytes(head: Head, chunking: Chunking) -> int:
    """Beyond the float head and the batches."""
    outputs, inputs = head.shape
    part = _outputs_solved_at_once(head, chunking)
    solving = 4 * inputs + 2 * part + ROUNDING_COPIES * chunking.outputs_at_once(inputs, part)
    packing = outputs * inputs * (8 + 2 * head.bits) // 8
    return outputs * inputs + max(4 * inputs * solving, packing)


def solve_table(
    run: Run, table: Head, weight: Tensor, statistics: Statistics, world: World
) -> tuple[QuantizedWeight, Tensor]:
    """`weight` is `[in, out]`. Returns the energies of `error_energies` too."""
    chunking, scheme = run.chunking, run.plan.scheme_of(table.name)
    inputs, outputs = weight.shape
    whole = scheme.blank(weight.shape, run.device)
    energies = weight.new_zeros(3, dtype=torch.float64)
    share, step = world.share(outputs), _outputs_solved_at_once(table, chunking)
    for start in range(share.start, share.stop, step):
        part = slice(start, min(start + step, share.stop))
        some = weight[:, part]
        drift = None if statistics.drift is None else product(statistics.drift, some)
        own, at_once = replace(statistics, drift=drift), chunking.outputs_at_once(inputs, step)
        solution = solve(some, own, scheme, run.plan.effort, None, outputs_at_once=at_once)
        whole.rows(part).copy_(solution.quantized)
        sample = measured_outputs(range(outputs), part)
        energies += error_energies(some, solution, sample, own, scheme)
    exchange(whole, world)
    if not whole.steps.isfinite().all():
        raise ModelError(
            f"{table.name} overflows on the calibration text, so the model is damaged."
        )
    return whole, world.sum(energies)


def _statistics(run: Run, head: Head, batches: Sequence[Batch], pager: Pager) -> Statistics:
    """Takes the batches to the head, and closes those that are not held out.

    The drift is that of the inputs, as if the weight were the identity.
    """
    effort, identity = run.plan.effort, torch.eye(head.shape[1], device=run.device)
    accumulator = Accumulator(identity, operand_dtype(run.device), with_drift=effort.input_feedback)
    for batch in batches:
        with pager.reading():
            batch.resume()
            inputs = [batch.tokens(stop.inputs) for stop in batch.waiting_at([head.name]) if stop]
            if batch.kind is None or not effort.is_calibrated:
                accumulator.add(inputs[-1], inputs[0], None)
        if batch.kind is None:
            batch.close()
    return accumulator.finish(run.world)


def _write(run: Run, head: Head, weight: QuantizedWeight) -> dict[str, Tensor]:
    """As one more block's shard."""
    source, plan = run.source, run.plan
    tensors = plan.layout.encode(weight, plan.scheme_of(head.name))
    shard = {f"{source.module_key(head.name)}.{part}": t.cpu() for part, t in tensors.items()}
    own = plan.parameter(head.name)
    if head.is_tied and source.stored_keys([own]) == {source.own_key(own)}:
        # The one stored copy has the head's key, which the embeddings can no longer borrow.
        twin = next(twin for twin in source.ties[own] if twin != own)
        shard[source.own_key(twin)] = source.read([twin])[twin]
    write_tensors(Journal(run.work).shard_path(len(source.blocks)), shard)
    return shard


def _solved(run: Run, head: Head, batches: Sequence[Batch], pager: Pager) -> QuantizedWeight:
    started, module = time.perf_counter(), run.source.model.get_submodule(head.name)
    with tensor_float32(run.device.type == "cuda"):
        statistics = _statistics(run, head, batches, pager)
        floats = oriented(module, cast(Tensor, module.weight)).T
        weight, energies = solve_table(run, head, floats, statistics, run.world)
    if run.world.is_leader:
        shard = _write(run, head, weight)
        seconds = time.perf_counter() - started
        run.records.append(outer_record(run.plan, {head: energies}, shard, seconds))
    return weight


def _multiply(weight: QuantizedWeight, bias: Tensor | None, step: int, inputs: Tensor) -> Tensor:
    rows = inputs.flatten(0, -2)
    outputs = rows.new_empty(len(rows), weight.out_features)
    for part in (slice(start, start + step) for start in range(0, weight.out_features, step)):
        outputs[..., part] = product(rows, weight.rows(part).dequantize().T)
    return (outputs if bias is None else outputs.add_(bias)).unflatten(0, inputs.shape[:-1])


@contextlib.contextmanager
def quantized_head(
    run: Run, batches: Sequence[Batch], pager: Pager, tied: QuantizedWeight | None = None
) -> Iterator[Callable[[Batch], None]]:
    """Gives what takes a held-out batch to the model's end. A packed head is given a record.

    The float head must be lent to the model. `tied` are packed embeddings that serve as the head.
    """
    if (table := run.plan.head if tied is None else run.plan.embeddings) is None:
        yield Batch.resume
        return
    model = run.source.model
    module: Any = vocabulary_tables(model)[1]
    name = next(name for name, found in model.named_modules() if found is module)
    original = module.forward
    with stopping_at_linears(Block(len(run.source.blocks), "", model), [name]):
        weight = _solved(run, table, batches, pager) if tied is None else tied
        step = _outputs_solved_at_once(table, run.chunking)
        packed = functools.partial(_multiply, weight, module.bias, step)

        def finish(batch: Batch) -> None:
            if tied is not None:
                batch.resume()
            batch.advance({name: original}, {name: packed}, {})

        yield finish


def _compared(batch: Batch, pager: Pager, finish: Callable[[Batch], None]) -> Comparison | None:
    """Of the logits, or else of the last hidden states. `None` for a model with neither."""
    with contextlib.closing(batch):
        with pager.reading():
            finish(batch)
        outputs = [cast(Finished, paused.stop).output for paused in batch.forwards]
        comparison = Comparison()
        if getattr(outputs[0], "logits", None) is not None:
            comparison.add(*(batch.tokens(output.logits) for output in outputs))
        elif getattr(outputs[0], "last_hidden_state", None) is not None:
            comparison.add_hidden(*(batch.tokens(output.last_hidden_state) for output in outputs))
        return comparison if comparison.tokens or comparison.energy else None


def held_out_scores(
    batches: Iterable[Batch],
    pager: Pager,
    world: World,
    finish: Callable[[Batch], None] = Batch.resume,
) -> dict[str, Comparison]:
    """By kind of text, of batches that are past the last block, and that `finish` takes on."""
    own = [(b.index, b.kind, _compared(b, pager, finish)) for b in batches if b.kind is not None]
    scores: dict[str, Comparison] = {}
    for _, kind, comparison in sorted(entry for each in world.gather(own) for entry in each):
        if comparison is not None:
            scores[kind] = scores.get(kind, Comparison()) + comparison
    return scores
