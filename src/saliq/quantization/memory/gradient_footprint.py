"""What taking gradients adds to a run's memory and disk."""

from collections.abc import Sequence
from typing import Any

from saliq.quantization.blocks.batching import (
    BLOCK_BAND,
    BLOCK_GRADIENT_ROWS,
    GRADIENT_ROW_LENGTH,
    MODEL_BAND,
)
from saliq.quantization.memory.block_shapes import BlockShape, GroupShape
from saliq.quantization.plan.layers import Plan
from saliq.solver.output_feedback import band_width

USUAL_EXPERTS_PER_TOKEN = 8
# Float32 copies of one linear's bands while they are tried on held-out tokens, and while in use.
_TRYING_COPIES, _USING_COPIES = 8, 3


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
        self.block_gradient_tokens = 0
        if (effort.baseline or effort).block_gradients:
            self.block_gradient_tokens = min(BLOCK_GRADIENT_ROWS * self._row, tokens // 2)

    def _model_bands(self, groups: Sequence[GroupShape]) -> list[int]:
        return _bands(groups, MODEL_BAND) if self._effort.model_gradients else []

    def _backward_bytes(self, groups: Sequence[GroupShape], bands: Sequence[int]) -> int:
        """For one row through `groups`, and the moments of its gradients."""
        scores = 4 * count_in(self._config, "num_attention_heads", 1) * self._row
        chosen = count_in(self._config, "num_experts_per_tok", USUAL_EXPERTS_PER_TOKEN)
        widths = [3 * (group.inputs + sum(group.outputs)) for group in groups]
        widths += [chosen * 5 * (e.hidden + e.intermediate) for g in groups for e in g.experts]
        cast = max((g.inputs * outputs for g in groups for outputs in g.outputs), default=0)
        graph = self._row * (scores + sum(widths)) + cast
        return 4 * (2 * sum(bands) + max(graph, _TRYING_COPIES * max(bands, default=0)))

    def block_gradient_bytes(self, block: BlockShape) -> int:
        """As far as the linear after the attention."""
        bands = _bands(block.groups[:1], BLOCK_BAND)
        return self._backward_bytes(block.groups[:2], bands) if self.block_gradient_tokens else 0

    def bands_bytes(self, group: GroupShape) -> int:
        return 4 * _USING_COPIES * sum(self._model_bands([group]))

    def _going_back(self, block: BlockShape) -> int:
        bands = self._model_bands(block.groups)
        squares = [4 * group.inputs**2 for group in block.groups if self._measures_sensitivity]
        moments = sum(squares) + max(squares, default=0)
        return block.stored_bytes + moments + self._backward_bytes(block.groups, bands)

    @property
    def fisher_pass_bytes(self) -> int:
        if not self._fisher_tokens:
            return 0
        return 8 * self._fisher_tokens * self._hidden + max(map(self._going_back, self._blocks))

    @property
    def head_bytes(self) -> int:
        """Beside the head, when the Fisher pass turns back."""
        if not self._fisher_tokens:
            return 0
        return 12 * (self._row * self._config.vocab_size + self._fisher_tokens * self._hidden)

    @property
    def disk_bytes(self) -> int:
        """Each block's inputs give way to its bands. Two sets of gradients are kept."""
        states = 2 * self._fisher_tokens * self._hidden
        bands = max(2 * sum(self._model_bands(block.groups)) for block in self._blocks)
        return self._depth * max(states, bands) + 4 * states
