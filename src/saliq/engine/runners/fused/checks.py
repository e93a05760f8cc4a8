"""How the fast path is held to the ordinary one."""

import torch
from torch import Tensor

# Shares of one module's output: a few roundings, and far below a wrong formula.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class UnsuitedError(Exception):
    """The model does something that the fast path does not. The message says what."""


def is_close(found: Tensor, expected: object) -> bool:
    if not isinstance(expected, Tensor):
        return False
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    error = (found.float() - expected.float()).norm()
    return bool(error < _TOLERANCES[found.dtype] * expected.float().norm())
