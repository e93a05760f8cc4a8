"""The default: the fast effort, guided by a short pass through the whole model and back."""

from saliq.recipe.efforts.base import Effort

STANDARD = Effort(
    name="standard",
    advice="--effort best takes longer, and may come closer at the same size.",
    scales_groups=True,
    scales_experts=True,
    input_feedback=True,
    first_token_share=0.5,
    sweeps=2,
    fixed_grid_sweeps=1,
    output_feedback_turns=12,
    model_gradients=True,
    fisher_rows=32,
    may_take_one_pass=True,
)
