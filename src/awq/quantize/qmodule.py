from awq.modules.linear._base import OldLinear
from saliq.layers.activations import ScaledActivation

__all__ = ["ScaledActivation", "WQLinear"]


class WQLinear(OldLinear):
    """llm-awq's v2 layout."""

    format = "llm-awq"
