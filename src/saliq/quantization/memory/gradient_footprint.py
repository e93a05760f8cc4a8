"""What taking gradients adds to a run's memory and disk."""

from collections.abc import Sequence
from typing import Any

from saliq.quantization.blocks.batching import (
    BLOCK_BAND,
    BLOCK_GRADIENT_ROWS,
    GRADIENT_ROW_LENGTH,
    MODEL_BAND,
    TUNING_ROWS,
)
from saliq.quantization.memory.block_shapes import BlockShape, GroupShape, expert_weights
from saliq.quantization.memory.chunking import TRYING_COPIES, Chunking
from saliq.quantization.plan.layers import Plan
from saliq.solver.output_feedback import band_width

USUAL_EXPERTS_PER_TOKEN = 8
_USING_COPIES = 3  # of a group's bands, in float32


def count_in(config: Any, name: str, usual: int) -> int:
    value = getattr(config, name, None)
    return value if isinstance(value, int) else usual


def _bands(groups: Sequence[GroupShape], widest: int) -> list[int]:
    """The values in each linear's."""
    return [outputs * band_width(outputs, widest) for group in groups for outputs in group.outputs]


class GradientFootprint:
    def __init__(
        self,
        plan: Plan,
        blocks: Sequence[BlockShape],
        config: Any,
        hidden: int,
        tokens: int,
        longest_row: int,
    ) -> None:
        self._blocks, self._config, self._hidden = blocks, config, hidden
        self._depth = len(plan.structure.entries)
        self._row = min(longest_row, GRADIENT_ROW_LENGTH)
        self._measures_sensitivity = plan.measures_sensitivity
        self._effort = effort = plan.effort
        self._fisher_tokens = min(plan.fisher_rows * self._row, tokens)
        groups = (o * i // plan.scheme_of(n).group_width(i) for n, (o, i) in plan.packed.items())
        # On the host: a factor for each step, and two moments of its gradient.
        self.factor_bytes = 12 * sum(groups) if effort.tunes_steps else 0
        self.block_gradient_tokens = 0
        if (effort.baseline or effort).block_gradients:
            self.block_gradient_tokens = min(BLOCK_GRADIENT_ROWS * self._row, tokens // 2)

    def _model_bands(self, groups: Sequence[GroupShape]) -> list[int]:
        return _bands(groups, MODEL_BAND) if self._effort.model_gradients else []

    def _batch(self, chunking: Chunking) -> int:
        """The tokens that the Fisher pass takes at once. Its rows are in two halves."""
        return max(self._row, min(chunking.gradient_tokens, self._fisher_tokens // 2 + self._row))

    def _backward_bytes(
        self, groups: Sequence[GroupShape], bands: Sequence[int], tokens: int, chunking: Chunking
    ) -> int:
        """For so many `tokens` through `groups`, and the moments of its gradients."""
        scores = 4 * count_in(self._config, "num_attention_heads", 1) * self._row
        chosen = count_in(self._config, "num_experts_per_tok", USUAL_EXPERTS_PER_TOKEN)
        widths = [3 * (group.inputs + sum(group.outputs)) for group in groups]
        widths += [chosen * 5 * (e.hidden + e.intermediate) for g in groups for e in g.experts]
        cast = max((g.inputs * outputs for g in groups for outputs in g.outputs), default=0)
        graph = tokens * (scores + sum(widths)) + cast
        together = min(TRYING_COPIES * sum(bands), chunking.solver_bytes // 4)
        return 4 * (2 * sum(bands) + max(graph, together, TRYING_COPIES * max(bands, default=0)))

    def block_gradient_bytes(self, block: BlockShape, chunking: Chunking) -> int:
        """As far as the linear after the attention."""
        if not self.block_gradient_tokens:
            return 0
        bands = _bands(block.groups[:1], BLOCK_BAND)
        return self._backward_bytes(block.groups[:2], bands, self._row, chunking)

    def bands_bytes(self, group: GroupShape) -> int:
        return 4 * _USING_COPIES * sum(self._model_bands([group]))

    def stored_bands_bytes(self, block: BlockShape) -> int:
        return 2 * sum(self._model_bands(block.groups))

    def _going_back(self, block: BlockShape, chunking: Chunking) -> int:
        bands, batch = self._model_bands(block.groups), self._batch(chunking)
        squares = [4 * group.inputs**2 for group in block.groups if self._measures_sensitivity]
        held = block.stored_bytes + sum(squares) + max(squares, default=0)
        if chunking.overlaps_io:  # The next block and batch, and the last block's findings.
            held += block.stored_bytes + 2 * batch * self._hidden + self.stored_bands_bytes(block)
        return held + self._backward_bytes(block.groups, bands, batch, chunking)

    def fisher_pass_bytes(self, chunking: Chunking) -> int:
        if not self._fisher_tokens:
            return 0
        going_back = max(self._going_back(block, chunking) for block in self._blocks)
        return 8 * self._fisher_tokens * self._hidden + going_back

    def _tuning(self, block: BlockShape, chunking: Chunking) -> int:
        """Both models' weights may be in float32, beside the codes and one weight's gradient."""
        weights = [g.weights + sum(map(expert_weights, g.experts)) for g in block.groups]
        held = (1 + chunking.overlaps_io) * (block.stored_bytes + sum(weights)) + 9 * sum(weights)
        batch = max(self._row, min(chunking.gradient_tokens, TUNING_ROWS * self._row))
        return held + 4 * max(weights) + self._backward_bytes(block.groups, [], batch, chunking)

    def tuning_bytes(self, chunking: Chunking) -> int:
        if not self._effort.tunes_steps:
            return 0
        streams = 16 * TUNING_ROWS * self._row * self._hidden
        return streams + max(self._tuning(block, chunking) for block in self._blocks)

    def head_bytes(self, chunking: Chunking) -> int:
        """Beside the head, when the Fisher pass turns back."""
        if not self._fisher_tokens:
            return 0
        logits = self._batch(chunking) * self._config.vocab_size
        return 12 * (logits + self._fisher_tokens * self._hidden)

    @property
    def disk_bytes(self) -> int:
        """Each block's inputs give way to its bands. Two sets of gradients are kept."""
        states = 2 * self._fisher_tokens * self._hidden
        bands = max(map(self.stored_bands_bytes, self._blocks))
        baseline = self._effort.baseline  # It keeps the bands of a pass of its own.
        kept = bands if baseline and baseline.fisher_rows and not self._measures_sensitivity else 0
        return self._depth * (max(states, bands) + kept) + 4 * states + 2 * self.factor_bytes
