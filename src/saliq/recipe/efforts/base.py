"""What an effort may choose. The command line reads this before torch is imported."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, nn

    from saliq.core.scale_groups import ScaleGroup
    from saliq.schemes.base import Scheme


@dataclass(frozen=True, kw_only=True)
class Effort:
    name: str
    advice: str | None = None  # a report's, on what to try instead
    # Without calibration rows, errors are measured on the held-out ones.
    is_calibrated: bool = True
    samples: int = 128  # calibration rows, unless the user says

    # AWQ's channel scales: for the groups of a block, and between each expert's two projections.
    scales_groups: bool = False
    scales_experts: bool = False
    # Whether rounding to nearest may give up a group's extremes for a finer step.
    clips: bool = False
    # GPTQ's rounding, aimed at the original's outputs. Rows then run through both models.
    input_feedback: bool = False
    sweeps: int = 0  # how often the codes are gone over again after that

    # Feedback across outputs, in so many turns. It needs `input_feedback`, and gradients.
    output_feedback_turns: int = 0
    block_gradients: bool = False  # from each block's own attention
    model_gradients: bool = False  # from the Fisher pass
    fisher_rows: int = 48  # of that pass, which --target-bits makes too

    # Its result is made first, and is kept unless this effort's has a lower held-out KL.
    baseline: Effort | None = None
    # If not, no engine's rules shape the result.
    is_for_engines: bool = True

    def can_fold(self, block: nn.Module, group: ScaleGroup) -> bool:
        """Whether a group that has a producer gets a channel scale."""
        return self.scales_groups

    def scheme_for_scales(self, scheme: Scheme) -> Scheme:
        """For which channel scales are chosen, where codes are stored in `scheme`."""
        return scheme

    def clipping_bounds(
        self, weight: Tensor, moments: Tensor, scale: Tensor, scheme: Scheme
    ) -> Tensor | None:
        """`[groups, out]`, to be stored beside the channel scales for others to clamp to."""
        return None
