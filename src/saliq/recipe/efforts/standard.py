"""The default: channel scales, and error feedback across inputs and attention's outputs."""

from saliq.recipe.efforts.base import Effort

STANDARD = Effort(
    name="standard",
    advice="--effort best takes longer, and may come closer at the same size.",
    scales_groups=True,
    scales_experts=True,
    input_feedback=True,
    sweeps=2,
    output_feedback_turns=6,
    block_gradients=True,
)
