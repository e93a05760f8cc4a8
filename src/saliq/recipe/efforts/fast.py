"""One pass: channel scales, and error feedback across inputs and attention's outputs."""

from saliq.recipe.efforts.base import Effort

FAST = Effort(
    name="fast",
    advice="The default, --effort standard, usually comes closer at the same size.",
    samples=80,
    scales_groups=True,
    scales_experts=True,
    input_feedback=True,
    sweeps=1,
    fixed_grid_sweeps=1,
    output_feedback_turns=6,
    block_gradients=True,
)
