"""The block loop. It alone decides which weights are in memory, and when."""

import contextlib
import functools
import math
import time
from typing import Any

import torch
from torch import Tensor

from saliq.core.divergence import Comparison
from saliq.core.products import tensor_float32
from saliq.formats.layout import Tensors
from saliq.hf.skeleton import Block
from saliq.quantization import scan
from saliq.quantization.blocks.batching import make_batches
from saliq.quantization.blocks.embeddings import PackedEmbeddings
from saliq.quantization.blocks.forward import BlockForward, waiting_in_block, walking
from saliq.quantization.blocks.head import held_out_scores, quantized_head
from saliq.quantization.blocks.solving import BlockResult, check_finite, quantize_block
from saliq.quantization.blocks.streams import Batch
from saliq.quantization.blocks.tower import PackedTower
from saliq.quantization.drafts import measuring_hidden_rms
from saliq.quantization.memory.paging import Pager
from saliq.quantization.memory.transfers import Transfers, copied
from saliq.quantization.report import block_record
from saliq.quantization.resume import shards
from saliq.quantization.resume.journal import Journal
from saliq.quantization.resume.snapshots import CatchUp, Snapshots, can_snapshot
from saliq.quantization.run import Run, StoppedByCaller
from saliq.quantization.sensitivity import output_moments
from saliq.quantization.sensitivity.fisher_pass import FisherPass
from saliq.source.walk import Walk


class BlockLoop:
    """Every rank of a job runs one, on its own batches. Only the leader's writes the result."""

    def __init__(self, run: Run, fisher_pass: FisherPass) -> None:
        """The `fisher_pass` has run, if the recipe needs it."""
        self._run, self._source, self._plan = run, run.source, run.plan
        self._device, self._world, self._progress = run.device, run.world, run.progress
        self._fisher_pass = fisher_pass
        self._journal = Journal(run.work)
        self._snapshots = Snapshots(run.work, run.chunking.batch_tokens)
        self._pager = Pager(run.chunking, run.device, run.work)
        self._transfers = Transfers(run.device, overlap=run.chunking.overlaps_io)
        self._batches = make_batches(run)
        self._in_block = waiting_in_block(self._batches, run)
        self._hidden = run.plan.structure.entries[0].hidden.shape[-1]
        self._batch_count = sum(run.world.gather(len(self._batches)))

    def run(self) -> dict[str, Comparison]:
        """Go on after the run's `records`, adding to them. Returns held-out scores by kind."""
        run, pager = self._run, self._pager
        with contextlib.closing(pager), walking(run, self._batches) as walk, self._transfers:
            embeddings, tower = None, PackedTower(run) if run.plan.tower else None
            if run.plan.embeddings:
                embeddings = PackedEmbeddings(run, self._fisher_pass.table_moments)
            early = [part for part in (embeddings, tower) if part]
            with contextlib.ExitStack() as stack:
                for part in early:
                    stack.enter_context(part.in_quantized_stream())
                for batch in self._batches:
                    with self._moving(batch):
                        batch.resume()
                    pager.settle(batch, batch.arguments())
            walk.lend_outer()
            if run.records:
                self._catch_up(walk)
            self._quantize_rest(walk)
            walk.lend_outer(head=True)
            batches = [batch for batch in self._batches if batch.gradient_row is None]
            is_tied = run.plan.embeddings and run.plan.embeddings.is_tied
            tied = embeddings.read() if embeddings and is_tied else None
            with (
                tensor_float32(False),
                measuring_hidden_rms(run),
                quantized_head(run, batches, pager, tied) as finish,
            ):
                run.records += [part.record for part in early]
                return held_out_scores(batches, pager, run.world, finish)

    def _moving(self, batch: Batch) -> contextlib.AbstractContextManager[Any]:
        """Around all that moves `batch` on. A quarter of its hidden states is worth paging."""
        if batch in self._in_block:
            return self._pager.reading()
        return self._pager.writing(batch, batch.positions * self._hidden)

    def _read(self, block: Block) -> dict[str, Tensor]:
        source = self._source
        if source.checkpoint.remote:
            scan.check_block(source, block, [*map(self._plan.parameter, self._plan.packed)])
        tensors = self._transfers.block(source, block)
        self._run.watch.check()
        return tensors

    def _read_moments(self, block: Block) -> Tensors:
        """The Fisher pass's. Where memory is tight, they stay on the host until they are used."""
        if not self._plan.effort.model_gradients:
            return {}
        moments = self._fisher_pass.moments(block)
        return self._transfers.uploaded(moments) if self._run.chunking.overlaps_io else moments

    def _leave(self, block: Block, batch: Batch) -> None:
        if block is not self._source.blocks[-1]:
            with self._moving(batch):
                batch.resume()
        elif batch.gradient_row is not None or (batch.kind is None and self._plan.head is None):
            batch.close()

    def _let_go(self, block: Block) -> None:
        """Drop the fetched files that no later block needs, once every rank is done with them."""
        source, stored = self._source, self._source.checkpoint.tensors
        if (remote := source.checkpoint.remote) is None:
            return
        self._world.gather(None)
        if self._world.is_leader:
            earlier = source.blocks[: block.index + 1]
            done = source.stored_keys(p for b in earlier for p in source.block_names(b).values())
            remote.keep_only(stored[key].file for key in stored.keys() - done)

    def _skip_to_snapshot(self) -> int:
        is_leader = self._world.is_leader
        record = self._world.broadcast(
            self._snapshots.latest(self._batch_count) if is_leader else None
        )
        if record is None:
            return 0
        for batch in self._batches:
            stored = self._snapshots.read(record, batch.index, len(batch.forwards))
            with self._moving(batch):
                outputs = copied(stored, self._device)
            for block in self._source.blocks[: record["blocks"]]:
                with self._moving(batch):
                    # Earlier blocks' outputs are discarded, but the model may write into them.
                    for paused, output in zip(batch.forwards, copied(outputs), strict=True):
                        paused.resume(output)
                self._leave(block, batch)
            del stored, outputs
            self._pager.settle(batch, batch.arguments())
        return record["blocks"]

    def _catch_up(self, walk: Walk) -> None:
        started = time.perf_counter()
        blocks = self._source.blocks[self._skip_to_snapshot() : len(self._run.records)]

        def read(block: Block) -> dict[str, dict[str, Tensor]]:
            shard, replay = self._transfers.uploaded(self._journal.read_block(block.index))
            return {"tensors": self._read(block), "shard": shard, "replay": replay}

        for block, content in walk.through(blocks, self._transfers.prefetched(read, blocks)):
            self._replay(block, **content)
            self._let_go(block)
        self._progress.note(f"Caught up in {time.perf_counter() - started:.1f} s.")

    def _replay(self, block: Block, tensors: Tensors, shard: Tensors, replay: Tensors) -> None:
        forward = BlockForward(self._run, block, tensors, self._batches, self._pager)
        with forward.staged():
            forward.replay(shards.from_stored(self._run, block, forward.weights, shard, replay))
            self._finish(forward, with_snapshot=False)

    def _finish(self, forward: BlockForward, with_snapshot: bool) -> float:
        """Take every batch on to the next block. Returns the largest activation between the two."""
        block, peaks = forward.entry.block, [torch.zeros((), device=self._device)]
        for turn, batch in enumerate(self._batches):
            self._pager.fetch_ahead(b.arguments() for b in self._batches[turn + 1 : turn + 2])
            with self._moving(batch):
                forward.finish(batch)
                peaks.append(batch.peak())
            if with_snapshot and can_snapshot(batch.outputs()[0]):
                add = functools.partial(self._snapshots.add, block.index + 1, batch.index)
                with self._pager.reading():
                    self._transfers.write(add, batch.outputs())
            self._leave(block, batch)
            self._pager.settle(batch, batch.arguments())
        if with_snapshot and self._world.size > 1:
            self._transfers.flush()
            self._snapshots.collect(self._world)
        return max(
            self._world.gather(float(torch.stack(peaks).max().nan_to_num(math.inf, math.inf)))
        )

    def _quantize_rest(self, walk: Walk) -> None:
        records = self._run.records
        blocks = self._source.blocks[len(records) :]
        worked = sum(record["seconds"] for record in records)
        # After resuming, the age of the last snapshot is taken at its worst.
        catch_up = CatchUp(worked, replay=worked / 4)
        self._progress.start(len(records), len(self._source.blocks))
        started = time.perf_counter()

        def read(block: Block) -> dict[str, Tensors]:
            return {"tensors": self._read(block), "moments": self._read_moments(block)}

        for block, content in walk.through(blocks, self._transfers.prefetched(read, blocks)):
            records.append(self._quantize(block, catch_up, started, **content))
            started += records[-1]["seconds"]
            self._let_go(block)
            started += self._tell_caller(block)

    def _tell_caller(self, block: Block) -> float:
        """Returns the seconds that this took, which are no block's."""
        if self._run.on_block is None:
            return 0.0
        started = time.perf_counter()
        self._transfers.flush()
        try:
            self._run.on_block(block.index, len(self._source.blocks))
        except Exception as error:
            raise StoppedByCaller(error) from None
        return time.perf_counter() - started

    def _snapshot_is_due(self, catch_up: CatchUp) -> bool:
        tokens = sum(batch.positions * len(batch.forwards) for batch in self._batches)
        is_due = catch_up.snapshot_is_due(4 * tokens * self._hidden * self._world.size)
        return self._world.broadcast(is_due and self._plan.structure.is_chain)

    def _output_moments(
        self, forward: BlockForward, found: Tensors
    ) -> output_moments.OutputMoments:
        if self._plan.effort.model_gradients:
            return output_moments.OutputMoments(output_moments.attended_linears(forward), found)
        if self._plan.effort.block_gradients:
            return output_moments.measure(forward, self._plan.effort)
        return output_moments.OutputMoments()

    def _quantize(
        self, block: Block, catch_up: CatchUp, started: float, tensors: Tensors, moments: Tensors
    ) -> dict[str, Any]:
        forward = BlockForward(self._run, block, tensors, self._batches, self._pager)
        with forward.staged():
            on_experts = functools.partial(self._progress.experts_done, block.index + 1)
            guidance = self._output_moments(forward, moments)
            result = quantize_block(forward, self._plan, guidance, on_experts)
            solved = time.perf_counter()
            catch_up.replay += solved - started - result.solving_seconds
            with_snapshot = self._snapshot_is_due(catch_up)
            peak = self._finish(forward, with_snapshot)
        if meter := forward.cache_meter:
            result.cache_scales = meter.scales(self._source, result.scales, self._world)
        del forward, guidance
        finished = time.perf_counter()
        catch_up.replay = 0.0 if with_snapshot else catch_up.replay + finished - solved
        catch_up.worked += finished - started
        check_finite(block, result, peak)
        if not self._world.is_leader:
            return {"seconds": finished - started}
        record = self._commit(block, tensors, result, peak, started)
        if with_snapshot:
            self._transfers.write(lambda _: self._snapshots.commit(block.index + 1))
        return record

    def _commit(
        self,
        block: Block,
        tensors: Tensors,
        result: BlockResult,
        peak: float,
        started: float,
    ) -> dict[str, Any]:
        shard = shards.to_shard(self._run, block, tensors, result)
        record = block_record(self._plan, block, result, shard, peak)
        record["seconds"] = time.perf_counter() - started

        def store(stored: Any) -> None:
            self._journal.commit_block(block.index, record, *stored)
            self._progress.block_done(block.index + 1)

        self._transfers.write(store, (shard, shards.to_replay(result)), self._run.watch.check)
        return record
