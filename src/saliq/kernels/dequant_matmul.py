"""Products that expand a block of the weight at a time and hand it to the BLAS."""

from collections.abc import Iterator

import torch
from torch import Tensor

from saliq.kernels.layouts import PANEL
from saliq.kernels.spec import Expand
from saliq.kernels.weight import KernelWeight

# A CPU's block should stay in its cache; a GPU's must fill the chip.
CPU_BLOCK_ELEMENTS = 1 << 20
GPU_BLOCK_ELEMENTS = 1 << 25


def expand_portably(weight: KernelWeight, dtype: torch.dtype) -> Tensor:
    """The dense `[out, in]`, from any layout on any device."""
    return weight.restore().dequantize().to(dtype)


def _blocks(weight: KernelWeight) -> Iterator[tuple[slice, KernelWeight]]:
    elements = CPU_BLOCK_ELEMENTS if weight.tensors[0].is_cpu else GPU_BLOCK_ELEMENTS
    height = max(2, elements // (weight.in_features * PANEL)) * PANEL
    for start in range(0, weight.out_features, height):
        yield slice(start, start + height), weight.outputs(start, start + height)


def _working_dtype(x: Tensor) -> torch.dtype:
    # Most CPUs only emulate 16-bit products.
    return torch.float32 if x.is_cpu else x.dtype


def multiply(
    expand: Expand,
    x: Tensor,
    weight: KernelWeight,
    bias: Tensor | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    dtype = dtype or _working_dtype(x)
    inputs = x.to(dtype).reshape(-1, weight.in_features)
    result = inputs.new_empty(*x.shape[:-1], weight.out_features)
    rows = result.view(-1, weight.out_features)
    # The `out=` forms write in place, and autocast leaves them alone.
    for outputs, block in _blocks(weight):
        dense = expand(block, dtype).T
        if bias is None:
            torch.mm(inputs, dense, out=rows[:, outputs])
        else:
            torch.addmm(bias[outputs].to(dtype), inputs, dense, out=rows[:, outputs])
    return result.to(x.dtype)


def multiply_transposed(expand: Expand, gradient: Tensor, weight: KernelWeight) -> Tensor:
    """`gradient @ weight`, summed over blocks in float32."""
    dtype = _working_dtype(gradient)
    rows = gradient.reshape(-1, weight.out_features)
    total = gradient.new_zeros(*gradient.shape[:-1], weight.in_features, dtype=torch.float32)
    part = rows.new_empty(len(rows), weight.in_features, dtype=dtype)
    for outputs, block in _blocks(weight):
        total += torch.mm(rows[:, outputs].to(dtype), expand(block, dtype), out=part).view_as(total)
    return total.to(gradient.dtype)
