"""Weighting tokens whose residual stream is far larger than the others'.

A row's first token has activations of a thousand times the usual size (Sun et al., 2024). Its
errors would be nearly all that a linear is solved for, though every norm divides them by as much.
So they count relative to the stream, as it is after the linear: a last layer takes those
activations out again, and must do so exactly.
"""

import functools

import torch
from torch import Tensor

from saliq.core.products import product

SKETCH_WIDTH = 64
# In medians of its row. A sketch tells a size to within about a tenth, which this leaves room for.
_LOUD = 2.0


@functools.cache
def _directions(width: int, device: torch.device) -> Tensor:
    random = torch.Generator().manual_seed(0)
    return torch.randn(width, SKETCH_WIDTH, generator=random, device="cpu").to(device)


def sketch(values: Tensor) -> Tensor:
    """Of the last axis. It keeps sums, and lengths but for a factor, in a few numbers."""
    flat = values.reshape(-1, values.shape[-1]).float()
    return product(flat, _directions(flat.shape[1], flat.device))


def weights(sizes: Tensor) -> Tensor:
    """The factors on tokens whose streams have these `sizes` `[rows, length]`. Padding is NaN."""
    largest = _LOUD * sizes.nanmedian(-1, keepdim=True).values
    return (largest / sizes).where((sizes > largest) & (largest > 0), 1.0)
