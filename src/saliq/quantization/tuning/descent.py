"""One update: some rows go through both models, and the KL's gradient goes back.

Both ways are a block at a time, and a block's factors move as soon as it has been passed.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from saliq.core.products import product
from saliq.formats.layout import Tensors
from saliq.hf.paused_forward import Entering, Finished, first_tensor
from saliq.hf.skeleton import Block
from saliq.quantization.blocks.batching import Rows, paired_batches
from saliq.quantization.blocks.embeddings import PackedEmbeddings
from saliq.quantization.blocks.forward import BlockForward, walking
from saliq.quantization.blocks.streams import Batch
from saliq.quantization.memory.paging import Pager
from saliq.quantization.memory.transfers import Transfers
from saliq.quantization.resume import shards
from saliq.quantization.resume.journal import Journal
from saliq.quantization.run import Run
from saliq.quantization.sensitivity.gradients import (
    GradientTape,
    NoGradientError,
    Tap,
    objections_of_autograd,
    pulled_back,
    with_stand_in,
)
from saliq.quantization.sensitivity.shelf import Shelf
from saliq.quantization.tuning.factors import Layers, StepFactors, blank, by_layer

_TOKENS_AT_ONCE = 256


class _StepTape(GradientTape):
    """Through the quantized `layers`. Sums the gradient at the logarithms of their steps."""

    def __init__(self, forward: BlockForward, layers: Layers) -> None:
        weights = {name: solved.unscaled(forward.dtype) for name, solved in layers.items()}
        super().__init__(forward, lambda *_: None, weights)
        self.gradient = blank(layers, forward.device)
        self._sums = by_layer(self.gradient, layers)

    def tap_at(self, weight: Tensor, expert: int | None) -> Tap:
        def tap(name: str, inputs: Tensor, at_outputs: Tensor) -> None:
            sums = self._sums[name] if expert is None else self._sums[name][expert]
            at_weight = product(inputs.to(weight.dtype).T, at_outputs.to(weight.dtype))
            sums += at_weight.mul_(weight).unflatten(0, (sums.shape[1], -1)).sum(1).T

        return tap


def _last_gradient(batch: Batch) -> Tensor:
    """Of the KL, at the output of the last block, which `batch` is leaving."""
    output, (original, quantized) = batch.outputs()[1], batch.forwards
    with contextlib.closing(batch), objections_of_autograd():
        misses = cast(Finished, original.resume()).output.logits.flatten(0, -2)
        with torch.enable_grad():
            given, leaf = with_stand_in(output, first_tensor(output))
            logits = cast(Finished, quantized.resume(given)).output.logits
        pieces = (t.split(_TOKENS_AT_ONCE) for t in (misses, logits.detach().flatten(0, -2)))
        for wanted, own in zip(*pieces, strict=True):
            torch.sub(own.softmax(-1), wanted.softmax(-1), out=wanted)
        return pulled_back(logits, misses.view(logits.shape), leaf)[0]


class Descent:
    def __init__(self, run: Run, factors: StepFactors, folder: Path) -> None:
        """`run` has solved every block. `folder` is for hidden states."""
        self._run, self._factors, self._folder = run, factors, folder
        self._journal = Journal(run.work)
        self._embeddings = PackedEmbeddings(run, dict) if run.plan.embeddings else None
        # Blocks that stay on a GPU from update to update, in the half that the shelf leaves.
        self._held: dict[int, tuple[Tensors, Layers]] = {}
        self._room = run.chunking.shelf_room // 2

    def update(self, rows: Rows) -> None:
        """Raises `NoGradientError` if the head cannot run backwards."""
        run, blocks = self._run, self._run.source.blocks
        batches = paired_batches(run, rows)
        of_blocks, of_states = (Transfers(run.device, run.chunking.overlaps_io) for _ in range(2))
        shelf = Shelf(self._folder, of_states, run.chunking.shelf_room // 2)

        def read(block: Block) -> dict[str, Tensors]:
            if block.index in self._held:
                return {}
            shard, replay = of_blocks.uploaded(self._journal.read_block(block.index))
            return {"tensors": of_blocks.block(run.source, block), "shard": shard, "replay": replay}

        with walking(run, batches) as walk, of_blocks, of_states:
            embeddings = self._embeddings
            with embeddings.in_quantized_stream() if embeddings else contextlib.nullcontext():
                for batch in batches:
                    batch.resume()
            contents = of_blocks.prefetched(read, [*blocks, *blocks[::-1]])
            for block, content in walk.through(blocks, contents):
                self._go_forward(block, content, batches, shelf)
            walk.lend_outer(head=True)
            gradients = [_last_gradient(batch) for batch in batches]
            entries = shelf.taken_back()
            for block, content in walk.through(blocks[::-1], contents):
                self._go_back(block, content, entries, gradients)
        self._factors.done += 1

    @contextlib.contextmanager
    def _staged(
        self, block: Block, content: dict[str, Tensors]
    ) -> Iterator[tuple[BlockForward, Layers]]:
        run, held = self._run, self._held.get(block.index)
        tensors = held[0] if held else content["tensors"]
        forward = BlockForward(run, block, tensors, [], Pager(run.chunking, run.device, run.work))
        if held:
            solved = held[1]
        else:
            stored = content["shard"], content["replay"]
            solved = shards.from_stored(run, block, forward.weights, *stored)
            packed = (tensor for own in solved.values() for tensor in own.weight.tensors)
            if (size := sum(t.nbytes for t in (*tensors.values(), *packed))) <= self._room:
                self._held[block.index], self._room = (tensors, solved), self._room - size
        with forward.staged():
            yield forward, self._factors.applied(block, solved, run.device)

    def _go_forward(
        self, block: Block, content: dict[str, Tensors], batches: list[Batch], shelf: Shelf
    ) -> None:
        with self._staged(block, content) as (forward, layers):
            forward.replay(layers)
            for batch in batches:
                shelf.put(cast(Entering, batch.forwards[1].stop), batch.index)
                forward.finish(batch)
                if block is not self._run.source.blocks[-1]:
                    batch.resume()

    def _go_back(
        self,
        block: Block,
        content: dict[str, Tensors],
        entries: Iterator[Entering],
        gradients: list[Tensor],
    ) -> None:
        with self._staged(block, content) as (forward, layers):
            tape = _StepTape(forward, layers)
            for place, entry in zip(range(len(gradients)), entries, strict=False):
                # The residual stream carries it past a block that cannot run backwards.
                with contextlib.suppress(NoGradientError):
                    gradients[place] = tape.through(entry, gradients[place]).nan_to_num(0, 0, 0)
        summed = self._run.world.sum(tape.gradient.nan_to_num_(0, 0, 0))
        self._factors.descend(block, layers, summed)
