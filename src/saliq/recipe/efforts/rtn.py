"""Plain rounding to the nearest code."""

from saliq.recipe.efforts.base import Effort

RTN = Effort(
    name="rtn",
    advice="This is plain rounding. The default, --effort standard, calibrates on text and usually "
    "comes much closer at the same size.",
    is_calibrated=False,
)
