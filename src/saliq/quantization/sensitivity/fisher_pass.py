"""One pass through the original model and back, to learn which errors its predictions feel.

The gradient that goes back is that of a random change of the logits, drawn so that its moments
are the curvature of the KL (the Fisher information). It goes one block at a time. The way
forward is redone after an interruption; the way back goes on from the last stored gradients.
"""

import contextlib
import functools
import math
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from saliq.checkpoint.weight_files import list_tensors
from saliq.conversion.staging import save_tensors
from saliq.core.errors import first_line
from saliq.core.files import file_digest, read_json
from saliq.formats.layout import Tensors
from saliq.hf.paused_forward import Entering, Finished, first_tensor, standing_in
from saliq.hf.skeleton import Block
from saliq.quantization.blocks.batching import (
    MODEL_BAND,
    gradient_batches,
    gradient_parts,
    gradient_rows,
)
from saliq.quantization.blocks.forward import BlockForward, walking
from saliq.quantization.blocks.streams import Batch
from saliq.quantization.memory.paging import Pager
from saliq.quantization.memory.transfers import Transfers
from saliq.quantization.resume.journal import intact_record, read_tensors, write_record
from saliq.quantization.resume.snapshots import CatchUp, Snapshots
from saliq.quantization.run import Run
from saliq.quantization.sensitivity.gradients import (
    GradientMoments,
    GradientTape,
    NoGradientError,
    Tap,
    objections_of_autograd,
    pulled_back,
    with_stand_in,
)
from saliq.quantization.sensitivity.meter import SensitivityMeter
from saliq.quantization.sensitivity.output_moments import attended_linears
from saliq.quantization.sensitivity.shelf import Shelf
from saliq.quantization.sensitivity.tables import (
    AT_EMBEDDINGS,
    AT_HEAD,
    TableMoments,
    table_sensitivity,
)
from saliq.source.walk import release_heap

_TOKENS_AT_ONCE = 32


def _random_change(logits: Tensor, random: torch.Generator, is_thorough: bool = False) -> Tensor:
    """With the covariance `diag(p) - ppᵀ`. Random signs give it with less noise than labels do."""
    change = torch.empty_like(flat := logits.detach().flatten(0, -2))
    tokens, words = flat.shape
    # Drawing one for every logit takes longer than the head does. These are as uncorrelated.
    signs = flat.new_empty(words + 2 * tokens).bernoulli_(0.5, generator=random).mul_(2).sub_(1)
    of_tokens, windows = signs[:tokens, None], signs[tokens:].unfold(0, words, 1)[:tokens]
    pieces = (tensor.split(_TOKENS_AT_ONCE) for tensor in (change, flat, of_tokens, windows))
    for part, own, sign, window in zip(*pieces, strict=True):
        chances = own.softmax(-1)
        if is_thorough:
            window = torch.empty_like(part).bernoulli_(0.5, generator=random).mul_(2).sub_(1)
        torch.sqrt(chances, out=part).mul_(window).mul_(sign)
        part.addcmul_(chances, part.sum(-1, keepdim=True), value=-1)
    return change.view(logits.shape)


class FisherPass:
    def __init__(self, run: Run) -> None:
        self._run, self._source, self._plan = run, run.source, run.plan
        self._effort = run.plan.effort
        self._device, self._world, self._progress = run.device, run.world, run.progress
        self._rows = min(run.plan.fisher_rows, len(run.calibration.rows))
        self._folder = run.survey
        share = sum(map(len, gradient_rows(run, self._rows))) // run.world.size
        self._batch_by(min(run.chunking.gradient_tokens, share))
        self._catch_up = CatchUp(worked=0.0)
        self._has_run = False
        self._noted: set[str] = set()
        self._at_head: TableMoments | None = None

    def _batch_by(self, tokens: int) -> None:
        self._parts = gradient_parts(self._run, self._rows, tokens)
        self._snapshots = Snapshots(self._folder, max(map(len, self._parts), default=1))

    def _path(self, block: Block, part: str) -> Path:
        return self._folder / f"found-{block.index:05d}.{part}"

    def moments(self, block: Block) -> dict[str, Tensor]:
        """Of the gradient at the outputs of the block's linears, as `Bands` has them."""
        return read_tensors(self._path(block, "moments"))

    def table_moments(self) -> dict[str, Tensor]:
        """Empty if the recipe has no such pass, or no mix."""
        if not (self._plan.fisher_rows and self._plan.mix):
            return {}
        first, last = self._source.blocks[0], self._source.blocks[-1]
        return {
            AT_EMBEDDINGS: self.moments(first)[AT_EMBEDDINGS],
            AT_HEAD: self.moments(last)[AT_HEAD],
        }

    def has_found_moments(self) -> bool:
        """For any linear. The first release found none where it only measured sensitivity."""
        stored = (list_tensors(self._path(block, "moments")) for block in self._source.blocks)
        return any(set(names) - {AT_EMBEDDINGS, AT_HEAD} for names in stored)

    def run(self) -> None:
        """Unless it has, in this process or an earlier one."""
        if self._has_run:
            return
        is_leader, blocks = self._world.is_leader, self._source.blocks
        left, snapshot = self._world.broadcast(self._recover() if is_leader else (0, None))
        if snapshot is not None and snapshot["batch_tokens"] == 1:
            self._batch_by(1)
        if left:
            self._progress.note("Measuring which errors the model's predictions feel.")
            self._go_through(blocks[:left], snapshot)
            self._world.gather(None)  # All wait for the leader's last file.
        self._has_run = True

    def sensitivity(self) -> dict[str, float]:
        """By linear or module of experts, once `run` has made or checked every record."""
        sensitivity: dict[str, float] = {}
        for block in self._source.blocks if self._world.is_leader else ():
            found = read_json(self._path(block, "json"))["damage"]
            sensitivity |= {block.path(name): value for name, value in found.items()}
        if self._plan.mix and self._world.is_leader:
            moments, rows = self.table_moments(), gradient_rows(self._run, self._rows)
            for table in self._plan.tables:
                for_each_token = table_sensitivity(self._run, table, moments)
                sensitivity[table.name] = for_each_token * sum(map(len, rows))
        return self._world.broadcast(sensitivity)

    def _recover(self) -> tuple[int, dict[str, Any] | None]:
        """How many blocks are left, and the record of the gradients at the end of those."""
        blocks = self._source.blocks
        lacking = [block.index for block in blocks if not intact_record(self._path(block, "json"))]
        if not lacking:
            return 0, None
        of_single_rows = Snapshots(self._folder, 1).latest(self._rows)
        snapshot = of_single_rows or self._snapshots.latest(len(self._parts))
        if snapshot is not None and (left := len(blocks) - snapshot["blocks"]) > lacking[-1]:
            return left, snapshot
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        return len(blocks), None

    def _go_through(self, blocks: list[Block], snapshot: dict[str, Any] | None) -> None:
        run, count = self._run, len(self._source.blocks)
        batches = gradient_batches(run, self._parts)
        # Apart, so that a batch's states do not queue behind a block's weights or findings.
        of_blocks, of_states = (Transfers(run.device, run.chunking.overlaps_io) for _ in range(2))
        shelf = Shelf(self._folder, of_states, run.chunking.shelf_room)
        read = functools.partial(of_blocks.block, run.source)
        with walking(run, batches) as walk, of_blocks, of_states:
            for batch in batches:
                batch.resume()
            weights = of_blocks.prefetched(read, [*blocks, *blocks[::-1]])
            for block, tensors in walk.through(blocks, weights):
                self._go_forward(block, tensors, batches, shelf, is_last=block is blocks[-1])
            walk.lend_outer(head=snapshot is None)
            gradients = {}
            self._at_head = TableMoments(run) if self._plan.mix and not snapshot else None
            for batch in batches:
                if snapshot is None:
                    gradients[batch] = self._last_gradient(batch)
                else:
                    stored = self._snapshots.read(snapshot, batch.index, forwards=1)
                    gradients[batch] = stored[0].to(self._device)
                batch.close()
            self._progress.start(count - len(blocks), count, "measured")
            entries = shelf.taken_back()
            for block, tensors in walk.through(blocks[::-1], weights):
                self._go_back(block, tensors, entries, gradients, of_blocks)

    @contextlib.contextmanager
    def _staged(self, block: Block, tensors: Tensors) -> Iterator[BlockForward]:
        run = self._run
        if not run.chunking.keeps_heap:
            release_heap()
        run.watch.check()
        forward = BlockForward(run, block, tensors, [], Pager(run.chunking, run.device, run.work))
        with forward.staged():
            yield forward

    def _go_forward(
        self, block: Block, tensors: Tensors, batches: list[Batch], shelf: Shelf, is_last: bool
    ) -> None:
        with self._staged(block, tensors) as forward:
            multiply = GradientTape(forward, lambda *_: None).multiply
            for batch in batches:
                paused = batch.forwards[0]
                shelf.put(cast(Entering, paused.stop), batch.index)
                with standing_in(block, forward.consumers, multiply):
                    paused.resume()
                if not is_last:
                    paused.resume()

    def _last_gradient(self, batch: Batch) -> Tensor:
        """At the output of the last block, which `batch` is leaving."""
        output = batch.outputs()[0]
        rows = next(part for part in self._parts if part[0] == batch.index)
        # Each row has its own, so that it hardly matters how they are batched.
        randoms = [torch.Generator(self._device).manual_seed(row) for row in rows]
        watching = self._at_head.watching_head() if self._at_head else contextlib.nullcontext()
        try:
            with objections_of_autograd():
                with torch.enable_grad(), watching:
                    given, leaf = with_stand_in(output, first_tensor(output))
                    finished = cast(Finished, batch.forwards[0].resume(given))
                logits = getattr(finished.output, "logits", None)
                if logits is not None and logits.requires_grad:
                    is_thorough = self._effort.is_fisher_thorough
                    by_row = zip(logits.chunk(len(rows)), randoms, strict=False)
                    change = torch.cat([_random_change(*row, is_thorough) for row in by_row])
                    return pulled_back(logits, change, leaf)[0]
        except NoGradientError as error:
            self._note_once("the head", error, "Every direction of its inputs counts the same.")
        # Without predictions to go back from, every direction counts the same.
        return torch.randn(first_tensor(output).shape, generator=randoms[0], device=self._device)

    def _through_block(
        self, forward: BlockForward, entry: Entering, gradient: Tensor, tap: Tap
    ) -> Tensor:
        try:
            return GradientTape(forward, tap).through(entry, gradient)
        except NoGradientError as error:
            self._note_once(entry.block.name, error, "Such blocks get no output feedback.")
            return gradient  # The residual stream carries it past the block.

    def _note_once(self, part: str, error: NoGradientError, consequence: str) -> None:
        if consequence not in self._noted:
            self._noted.add(consequence)
            self._progress.note(
                f"No gradient goes back through {part} ({first_line(error)}). {consequence}"
            )

    def _snapshot_is_due(
        self, block: Block, gradients: dict[Batch, Tensor], seconds: float
    ) -> bool:
        catch_up = self._catch_up
        catch_up.worked += seconds
        catch_up.replay += seconds
        size = sum(self._world.gather(sum(gradient.nbytes for gradient in gradients.values())))
        if is_due := self._world.broadcast(block.index > 0 and catch_up.snapshot_is_due(size)):
            catch_up.replay = 0.0
        return is_due

    def _tables_beside(self, block: Block) -> dict[str, TableMoments]:
        """Their moments are stored with that block's."""
        tables = {}
        if self._plan.mix and block is self._source.blocks[0]:
            tables[AT_EMBEDDINGS] = TableMoments(self._run)
        if self._at_head is not None:
            tables[AT_HEAD], self._at_head = self._at_head, None
        return tables

    def _go_back(
        self,
        block: Block,
        tensors: Tensors,
        entries: Iterator[Entering],
        gradients: dict[Batch, Tensor],
        transfers: Transfers,
    ) -> None:
        started, done = time.perf_counter(), len(self._source.blocks) - block.index
        with self._staged(block, tensors) as forward:
            guided, attended = [], []
            if self._effort.model_gradients:
                plain = [n for g in forward.groups if not g.is_routed for n in g.consumers]
                guided = [name for name in plain if name not in forward.experts]
                attended = [] if self._effort.is_fisher_thorough else attended_linears(forward)
            moments, meter = GradientMoments(forward, guided, MODEL_BAND), None
            if self._plan.measures_sensitivity:
                meter = SensitivityMeter(forward, self._plan.measured_scheme, self._effort)
            tables = self._tables_beside(block)

            def tap(batch: Batch, name: str, inputs: Tensor, at_outputs: Tensor) -> None:
                # Most of a value's gradient is the first token's, which H already guards.
                moments.add(name, at_outputs, batch, first_token=int(name in attended))
                if meter is not None:
                    meter.add(name, inputs, at_outputs)

            for batch, entry in zip(gradients, entries, strict=False):
                own_tap = functools.partial(tap, batch)
                gradient = self._through_block(forward, entry, gradients[batch], own_tap)
                gradients[batch] = gradient.nan_to_num(0, 0, 0)
                if AT_EMBEDDINGS in tables:
                    tables[AT_EMBEDDINGS].add_gradient(gradients[batch], entry.hidden)
            confirmed = moments.finish(self._effort)
            found = {name: confirmed.pop(name).bfloat16() for name in list(confirmed)}
            found |= {name: own.finish() for name, own in tables.items()}
            sensitivity = meter.finish() if meter else {}
        if self._snapshot_is_due(block, gradients, time.perf_counter() - started):
            for batch, gradient in gradients.items():
                add = functools.partial(self._snapshots.add, done, batch.index)
                transfers.write(add, [gradient])
            if self._world.size > 1:
                transfers.flush()
                self._snapshots.collect(self._world)
        if self._world.is_leader:
            transfers.write(functools.partial(self._store, block, sensitivity), found)

    def _store(self, block: Block, sensitivity: dict[str, float], moments: Tensors) -> None:
        done = len(self._source.blocks) - block.index
        # Flushing them would take longer than finding them did. The digest tells if they are lost.
        save_tensors(path := self._path(block, "moments"), moments)
        measured = {name: value for name, value in sensitivity.items() if 0 < value < math.inf}
        record = {"damage": measured, "digests": {path.name: file_digest(path)}}
        write_record(self._path(block, "json"), record)
        self._snapshots.commit(done)
        self._progress.block_done(done)
