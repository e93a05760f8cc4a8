"""The standard effort, then again with more rows and more of the whole model's gradients."""

from saliq.recipe.efforts.base import Effort
from saliq.recipe.efforts.standard import STANDARD

BEST = Effort(
    name="best",
    samples=256,
    scales_groups=True,
    scales_experts=True,
    input_feedback=True,
    sweeps=4,
    fixed_grid_sweeps=4,
    output_feedback_turns=16,
    model_gradients=True,
    fisher_rows=128,  # A band's moments need more tokens than a layer's sensitivity does.
    is_fisher_thorough=True,
    baseline=STANDARD,
)
