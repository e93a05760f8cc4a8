"""The paper's method (Lin et al., 2024): channel scales, then clipping."""

from saliq.recipe.efforts.base import Effort

AWQ = Effort(
    name="awq",
    advice="The default, --effort standard, usually comes closer at the same size.",
    scales_groups=True,
    scales_experts=True,
    clips=True,
)
