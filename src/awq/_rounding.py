"""Plain rounding of a model in memory, with llm-awq's and AutoAWQ's arithmetic."""

import torch
from torch import Tensor

from saliq.core.errors import ModelError, SettingsError
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.weight import QuantizedWeight

_SMALLEST_RANGE = 1e-5


def round_to_nearest(weight: Tensor, scheme: IntegerScheme) -> QuantizedWeight:
    """Round `weight` `[out, in]` in its own dtype, which is what makes the codes match theirs."""
    inputs = weight.shape[1]
    if inputs % (width := scheme.group_width(inputs)):
        raise SettingsError(f"The group size {width} does not divide {inputs} inputs.")
    low, high = weight.detach().unflatten(1, (-1, width)).aminmax(dim=2)
    if scheme.symmetric:
        steps = torch.maximum(-low, high).clamp(min=_SMALLEST_RANGE) / (scheme.middle_code - 1)
        zeros = torch.full_like(steps, scheme.middle_code)
    else:
        steps = (high - low).clamp(min=_SMALLEST_RANGE) / scheme.max_code
        zeros = (-(low / steps).round()).clamp(0, scheme.max_code)
    if not (steps.isfinite() & (steps > 0)).all():
        raise ModelError(f"A weight holds NaN, or spans a range that {weight.dtype} cannot hold.")
    return scheme.on_grid(weight, steps, zeros)
