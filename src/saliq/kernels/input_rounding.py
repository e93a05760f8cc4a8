"""Rounding a product's inputs as its scheme says: in one kernel where Triton works."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from saliq.core.context import setting
from saliq.core.errors import first_line
from saliq.core.torch_compat import is_observed
from saliq.schemes.inputs import InputScheme, Int8Inputs

logger = logging.getLogger(__name__)

# One program holds a whole group in its registers.
WIDEST_FUSED_GROUP = 1 << 16

_is_on = ContextVar("rounds_inputs", default=True)


@contextmanager
def switched_off() -> Iterator[None]:
    """In this thread. Rounding magnifies the slightest difference between two ways to one sum."""
    with setting(_is_on, False):
        yield


def is_on() -> bool:
    return _is_on.get()


@functools.cache
def is_fused(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    try:
        from saliq.kernels.triton import rounding

        rounding.rounded(Int8Inputs(), torch.zeros(1, 16, device=device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Compilers, drivers and Triton each have errors of their own.
        logger.warning("Could not build the kernel that rounds inputs (%s).", first_line(error))
        return False
    return True


def _suits_kernel(scheme: InputScheme, in_features: int) -> bool:
    width = scheme.group_width(in_features)
    if scheme.has_global_scale and scheme.global_scale is None:
        return False
    return width <= WIDEST_FUSED_GROUP and (width == in_features or width.bit_count() == 1)


def rounded(scheme: InputScheme, x: Tensor) -> Tensor:
    if not (x.numel() and is_fused(x.device) and _suits_kernel(scheme, x.shape[-1])):
        return scheme.rounded(x).to(x.dtype)
    from saliq.kernels.triton import rounding

    return rounding.rounded(scheme, x)


def straight_through(scheme: InputScheme, x: Tensor) -> Tensor:
    """A gradient, such as an adapter's, goes through the rounding as if it were not there."""
    if not is_on():
        return x
    plain = x.detach()
    is_seen = is_observed(plain)  # A compiler or a mode must see the operations.
    values = scheme.rounded(plain).to(x.dtype) if is_seen else rounded(scheme, plain)
    return values + (x - x.detach()) if x.requires_grad else values
