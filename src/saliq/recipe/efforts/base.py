"""What an effort may choose. The command line reads this before torch is imported."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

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
    fixed_grid_sweeps: int = 0  # the same, where steps cannot be refitted in between
    # All later tokens attend to a row's first, so there it counts for this share of the row.
    first_token_share: float = 0.1

    # Feedback across outputs, in so many turns. It needs `input_feedback`, and gradients.
    output_feedback_turns: int = 0
    block_gradients: bool = False  # from each block's own attention
    model_gradients: bool = False  # from the Fisher pass
    fisher_rows: int = 0  # of that pass
    # Whether that draws a sign for every logit, counts rows' first tokens, and tunes more finely.
    is_fisher_thorough: bool = False
    # Whether each block's own gradients will do, where the Fisher pass cannot run or does not pay.
    may_take_one_pass: bool = False

    # Whether steps are then tuned by gradient: on the rows, and on more that the model writes.
    tunes_steps: bool = False
    own_rows_per_sample: int = 0

    # Its result is made first, and is kept unless this effort's has a lower held-out KL.
    baseline: Effort | None = None
    # If not, no engine's rules shape the result.
    is_for_engines: bool = True

    def in_one_pass(self) -> Self:
        """As it is, unless it `may_take_one_pass`. Its baseline may even so."""
        if not self.may_take_one_pass:
            return replace(self, baseline=self.baseline.in_one_pass()) if self.baseline else self
        return replace(self, model_gradients=False, block_gradients=True, fisher_rows=0)

    def for_measuring(self) -> Self:
        """Refining takes two thirds of the rounding's time, and spares every layer as much."""
        return replace(self, sweeps=0, fixed_grid_sweeps=0)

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
