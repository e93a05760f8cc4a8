"""One pass through the original model and back, to learn which errors its predictions feel.

The gradient that goes back is that of a random change of the logits, drawn so that its moments
are the curvature of the KL (the Fisher information). One block is in memory at a time. The way
forward is redone after an interruption; the way back goes on from the last stored gradients.
"""

import contextlib
import math
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from saliq.calibration import Calibration
from saliq.conversion.shards import write_tensors
from saliq.core.errors import first_line
from saliq.core.files import file_digest, read_json, write_json
from saliq.core.recipe import Method
from saliq.models.lanes import Entering, Finished, first_tensor, standing_in
from saliq.models.probe import copied
from saliq.models.skeleton import Block
from saliq.models.source import Source
from saliq.pipeline.batching import SURVEYED_BAND, guide_batches, surveyed_rows
from saliq.pipeline.block import BlockRun
from saliq.pipeline.budget import release_heap
from saliq.pipeline.damage import DamageMeter
from saliq.pipeline.ends import outer_weights, running
from saliq.pipeline.gradients import GradientMoments, NoGradientError, Tap, Tape, pulled_back
from saliq.pipeline.journal import intact_record, read_tensors
from saliq.pipeline.paging import Pager
from saliq.pipeline.plan import Plan
from saliq.pipeline.progress import Progress
from saliq.pipeline.snapshots import CatchUp, Snapshots
from saliq.pipeline.streams import Batch
from saliq.pipeline.workspace import Workspace
from saliq.solver.allocation import MEASURED_WIDTH

_FOLDER = "survey"
_TOKENS_AT_ONCE = 32


class _Shelved:
    """What a block was given. The hidden states wait in a file; masks and the like are shared."""

    def __init__(self, entry: Entering, path: Path) -> None:
        self._block, self._path = entry.block, path
        leaves, self._layout = tree_flatten((entry.args, entry.kwargs))
        # Casting is left to the device, here and below: a move that casts does so on the host.
        states = {
            str(place): leaf.bfloat16().contiguous().cpu()
            for place, leaf in enumerate(leaves)
            if isinstance(leaf, Tensor)
            and (leaf.shape, leaf.dtype) == (entry.hidden.shape, torch.float32)
        }
        self._rest = [None if str(place) in states else leaf for place, leaf in enumerate(leaves)]
        save_file(states, path)

    def take(self, device: torch.device) -> Entering:
        leaves = copied(self._rest)
        for place, states in load_file(self._path).items():
            leaves[int(place)] = states.to(device).float()
        self._path.unlink()
        return Entering(self._block, *tree_unflatten(leaves, self._layout))


def _with_stand_in(structure: Any, tensor: Tensor) -> tuple[Any, Tensor]:
    """`structure` with a copy of `tensor` in its place, and the leaf that the copy comes from."""
    leaf = tensor.detach().requires_grad_()
    return tree_map_only(Tensor, lambda t: leaf.clone() if t is tensor else t, structure), leaf


def _random_change(logits: Tensor, random: torch.Generator) -> Tensor:
    """With the covariance `diag(p) - ppᵀ`. Random signs give it with less noise than labels do."""
    change = torch.empty_like(flat := logits.detach().flatten(0, -2))
    for part, own in zip(change.split(_TOKENS_AT_ONCE), flat.split(_TOKENS_AT_ONCE), strict=True):
        chances = own.softmax(-1)
        part.bernoulli_(0.5, generator=random).mul_(2).sub_(1).mul_(chances.sqrt())
        part.addcmul_(chances, part.sum(-1, keepdim=True), value=-1)
    return change.view(logits.shape)


class Survey:
    def __init__(
        self,
        source: Source,
        plan: Plan,
        effort: Method,
        calibration: Calibration,
        workspace: Workspace,
        progress: Progress,
    ) -> None:
        self._source, self._plan, self._effort = source, plan, effort
        self._calibration = calibration
        self._rows = min(surveyed_rows(effort), len(calibration.rows))
        self._workspace, self._progress = workspace, progress
        self._device, self._team = workspace.device, workspace.team
        self._folder = workspace.folder / _FOLDER
        self._snapshots = Snapshots(self._folder, batch_tokens=1)
        self._shelved: dict[tuple[int, int], _Shelved] = {}
        self._catch_up = CatchUp(worked=0.0)
        self._has_warned = False

    def _path(self, block: Block, part: str) -> Path:
        return self._folder / f"found-{block.index:05d}.{part}"

    def moments(self, block: Block) -> dict[str, Tensor]:
        """Of the gradient at the outputs of the block's linears, as `Bands` has them."""
        return read_tensors(self._path(block, "moments"))

    def run(self) -> None:
        is_leader, blocks = self._team.is_leader, self._source.blocks
        left, snapshot = self._team.lead(self._recover() if is_leader else (0, None))
        if left:
            self._progress.note("Measuring which errors the model's predictions feel.")
            self._survey(blocks[:left], snapshot)

    def damage(self) -> dict[str, float]:
        """By linear or module of experts, once `run` has made or checked every record."""
        damage: dict[str, float] = {}
        for block in self._source.blocks if self._team.is_leader else ():
            found = read_json(self._path(block, "json"))["damage"]
            damage |= {block.path(name): value for name, value in found.items()}
        return self._team.lead(damage)

    def _recover(self) -> tuple[int, dict[str, Any] | None]:
        """How many blocks are left, and the record of the gradients at the end of those."""
        blocks = self._source.blocks
        lacking = [block.index for block in blocks if not intact_record(self._path(block, "json"))]
        if not lacking:
            return 0, None
        snapshot = self._snapshots.latest(self._rows)
        if snapshot is not None and (left := len(blocks) - snapshot["blocks"]) > lacking[-1]:
            return left, snapshot
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        return len(blocks), None

    def _survey(self, blocks: list[Block], snapshot: dict[str, Any] | None) -> None:
        source, device = self._source, self._device
        batches = guide_batches(source.model, self._calibration, self._workspace, self._rows)
        with running(source, device), contextlib.ExitStack() as stack:
            for batch in batches:
                stack.callback(batch.close)
            with outer_weights(source, device, embeddings=True):
                for batch in batches:
                    batch.resume()
            with outer_weights(source, device):
                for block in blocks:
                    self._go_forward(block, batches, is_last=block is blocks[-1])
            gradients = {}
            with outer_weights(source, device, head=snapshot is None):
                for batch in batches:
                    if snapshot is None:
                        gradients[batch.index] = self._last_gradient(batch)
                    else:
                        stored = self._snapshots.read(snapshot, batch.index, lanes=1)
                        gradients[batch.index] = stored[0].to(device)
                    batch.close()
            self._progress.start(len(source.blocks) - len(blocks), len(source.blocks))
            with outer_weights(source, device):
                for block in reversed(blocks):
                    self._go_back(block, gradients)

    @contextlib.contextmanager
    def _staged(self, block: Block) -> Iterator[BlockRun]:
        release_heap()
        structure, workspace = self._plan.structure, self._workspace
        tensors = {
            name: self._source.read([path])[path].to(self._device, copy=True)
            for name, path in self._source.block_names(block).items()
        }
        entry, groups = structure.entries[block.index], structure.groups[block.index]
        pager = Pager(workspace.chunking, self._device, workspace.folder)
        run = BlockRun(entry, groups, tensors, [], workspace, pager)
        with run.staged():
            yield run

    def _go_forward(self, block: Block, batches: list[Batch], is_last: bool) -> None:
        with self._staged(block) as run:
            multiply = Tape(run, lambda *_: None).multiply
            for batch in batches:
                lane = batch.lanes[0]
                path = self._folder / f"given-{block.index:05d}-{batch.index:05d}"
                self._shelved[block.index, batch.index] = _Shelved(cast(Entering, lane.stop), path)
                with standing_in(block, run.consumers, multiply):
                    lane.resume()
                if not is_last:
                    lane.resume()

    def _last_gradient(self, batch: Batch) -> Tensor:
        """At the output of the last block, which `batch` is leaving."""
        output = batch.outputs()[0]
        random = torch.Generator(self._device).manual_seed(batch.index)
        with torch.enable_grad():
            given, leaf = _with_stand_in(output, first_tensor(output))
            logits = getattr(cast(Finished, batch.lanes[0].resume(given)).output, "logits", None)
        if logits is None or not logits.requires_grad:
            return torch.randn(leaf.shape, generator=random, device=self._device)
        return pulled_back(logits, _random_change(logits, random), leaf)[0]

    def _through_block(self, run: BlockRun, entry: Entering, gradient: Tensor, tap: Tap) -> Tensor:
        tape = Tape(run, tap)
        try:
            with tape.recording():
                (args, kwargs), leaf = _with_stand_in((entry.args, entry.kwargs), entry.hidden)
                output = first_tensor(entry.block.call(*args, **kwargs))
                return tape.rewind(output, gradient, leaf)[0]
        except NoGradientError as error:
            if not self._has_warned:
                self._progress.note(
                    f"No gradient goes back through {entry.block.name} ({first_line(error)}). "
                    "Such blocks are treated as at the standard effort."
                )
            self._has_warned = True
            return gradient  # The residual stream carries it past the block.

    def _snapshot_is_due(self, block: Block, gradients: dict[int, Tensor], seconds: float) -> bool:
        catch_up = self._catch_up
        catch_up.worked += seconds
        catch_up.replay += seconds
        size = sum(self._team.gather(sum(gradient.nbytes for gradient in gradients.values())))
        if is_due := self._team.lead(block.index > 0 and catch_up.snapshot_is_due(size)):
            catch_up.replay = 0.0
        return is_due

    def _go_back(self, block: Block, gradients: dict[int, Tensor]) -> None:
        started, done = time.perf_counter(), len(self._source.blocks) - block.index
        with self._staged(block) as run:
            plain = [n for g in run.groups if not g.is_routed for n in g.consumers]
            guided = [n for n in plain if n not in run.experts and self._effort == "best"]
            moments, meter = GradientMoments(run, guided, SURVEYED_BAND), None
            if self._plan.target_bits is not None:
                meter = DamageMeter(run, self._plan.scheme.at(MEASURED_WIDTH), self._effort)
            for row, gradient in gradients.items():

                def tap(name: str, inputs: Tensor, at_outputs: Tensor, row: int = row) -> None:
                    moments.add(name, at_outputs, row)
                    if meter is not None:
                        meter.add(name, inputs, at_outputs)

                entry = self._shelved.pop((block.index, row)).take(self._device)
                gradients[row] = self._through_block(run, entry, gradient, tap).nan_to_num(0, 0, 0)
            found, damage = moments.finish("best"), meter.finish() if meter else {}
        if self._snapshot_is_due(block, gradients, time.perf_counter() - started):
            for row, gradient in gradients.items():
                self._snapshots.add(done, row, [gradient.cpu()])
            self._snapshots.collect(self._team)
        if self._team.is_leader:
            path = self._path(block, "moments")
            write_tensors(path, {n: m.bfloat16().cpu() for n, m in found.items()})
            measured = {name: value for name, value in damage.items() if 0 < value < math.inf}
            record = {"damage": measured, "digests": {path.name: file_digest(path)}}
            write_json(self._path(block, "json"), record)
            self._snapshots.commit(done)
            self._progress.block_done(done)
