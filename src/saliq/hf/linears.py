"""The two kinds of linear layer: `nn.Linear`, and GPT-2's transposed `Conv1D`."""

from typing import cast

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def oriented(module: nn.Module, weight: Tensor) -> Tensor:
    """A view that turns `weight`, laid out as `module` stores it, into `[out, in]` or back."""
    return weight.T if isinstance(module, Conv1D) else weight


def linear_shape(module: nn.Module) -> tuple[int, int]:
    """`(out, in)`."""
    rows, columns = cast(Tensor, module.weight).shape
    return (columns, rows) if isinstance(module, Conv1D) else (rows, columns)
