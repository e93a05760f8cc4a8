"""The operations that autograd, the compiler and CUDA graphs see.

`saliq::linear` is one product. `saliq::grouped_linear` has each expert's rows times its own weight.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from saliq.core.torch_compat import is_observed
from saliq.kernels import dequant_matmul
from saliq.kernels.choice import PORTABLE, choose, choose_expand
from saliq.kernels.input_rounding import straight_through
from saliq.kernels.layouts import PANEL
from saliq.kernels.spec import Fusion, MatmulSpec
from saliq.kernels.weight import KernelWeight, WeightStack

ACTIVATION_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

# The low-level registration costs less per call than `torch.library.custom_op`.
_library = torch.library.Library("saliq", "FRAGMENT")
# `transposed` multiplies by the weight instead of by its transpose: each form is the other's
# gradient.
_library.define(
    "linear(Tensor x, Tensor? bias, Tensor[] tensors, str layout, int out_features, "
    "int in_features, int group_width, bool transposed) -> Tensor"
)

_library.define(
    "grouped_linear(Tensor x, Tensor bounds, Tensor[] tensors, str layout, int out_features, "
    "int in_features, int group_width) -> Tensor"
)


def check_input(x: Tensor, weight: KernelWeight) -> None:
    if x.dtype not in ACTIVATION_DTYPES:
        raise TypeError(f"Activations must be float16, bfloat16 or float32, not {x.dtype}.")
    if x.ndim == 0 or x.shape[-1] != weight.in_features:
        raise ValueError(f"The weight takes {weight.in_features} inputs, not {list(x.shape)}.")
    if x.device != weight.tensors[0].device:
        raise ValueError(f"The weight is on {weight.tensors[0].device}, so the input must be too.")


def linear(x: Tensor, weight: KernelWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for `x` of shape `[..., in]`, in the dtype of `x`."""
    check_input(x, weight)
    if bias is not None and bias.shape != (weight.out_features,):
        raise ValueError(f"The bias needs shape [{weight.out_features}], not {list(bias.shape)}.")
    if bias is not None and bias.device != x.device:
        raise ValueError(f"The weight is on {x.device}, so the bias must be too.")
    if is_observed(x) or (bias is not None and is_observed(bias)):
        x = x if weight.inputs is None else straight_through(weight.inputs, x)
        return torch.ops.saliq.linear.default(x, bias, weight.tensors, *weight.description, False)
    return _multiply(x, weight, bias)


def kernel_name(weight: KernelWeight, rows: int, dtype: torch.dtype) -> str:
    """The kernel that `linear` runs for `rows` rows of `dtype`. Builds it if need be."""
    return choose(MatmulSpec.of(weight, max(rows, 1), dtype)).name


def fused_product(
    weight: KernelWeight, rows: int, dtype: torch.dtype, fusion: Fusion, experts: int = 0
) -> Callable[..., Tensor] | None:
    """`None` where no kernel does it. Neither autograd nor the compiler sees what it returns."""
    if not rows or (fusion.activation is not None and weight.out_features % (2 * PANEL)):
        return None
    kernel = choose(MatmulSpec.of(weight, rows, dtype, experts)._replace(fusion=fusion))
    return None if kernel.name == PORTABLE.name else kernel.multiply


def _multiply(x: Tensor, weight: KernelWeight, bias: Tensor | None) -> Tensor:
    rows = x.numel() // weight.in_features
    if rows == 0:
        return x.new_empty(*x.shape[:-1], weight.out_features)
    return choose(MatmulSpec.of(weight, rows, x.dtype)).multiply(x, weight, bias)


def _run(x: Tensor, bias: Tensor | None, tensors: list[Tensor], *settings: Any) -> Tensor:
    *description, transposed = settings
    weight = KernelWeight(tuple(tensor.contiguous() for tensor in tensors), *description)
    if transposed:
        return dequant_matmul.multiply_transposed(
            choose_expand(MatmulSpec.of(weight, 1, x.dtype)), x, weight
        )
    return _multiply(x, weight, bias)


def _allocate(x: Tensor, bias: Tensor | None, tensors: list[Tensor], *settings: Any) -> Tensor:
    _, out_features, in_features, _, transposed = settings
    return x.new_empty(*x.shape[:-1], in_features if transposed else out_features)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, ctx.tensors, *ctx.description, ctx.transposed = inputs


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = torch.ops.saliq.linear.default(
            gradient, None, ctx.tensors, *ctx.description, not ctx.transposed
        )
    if ctx.needs_input_grad[1]:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32)
    return of_x, of_bias, [None] * len(ctx.tensors), None, None, None, None, None


_library.impl("linear", _run, "CompositeExplicitAutograd")
torch.library.register_fake("saliq::linear", _allocate, lib=_library)
torch.library.register_autograd("saliq::linear", _backward, setup_context=_remember, lib=_library)


def grouped_linear(x: Tensor, weights: WeightStack, bounds: Tensor) -> Tensor:
    """`x[bounds[e] : bounds[e + 1]] @ weights[e].T` for every expert `e`, and zeros in other rows.

    `x` is `[rows, in]`, and `bounds` never falls. A GPU's kernels read `bounds` themselves, so
    nothing waits for the device unless a gradient is needed.
    """
    joined = weights.joined
    check_input(x, joined)
    if x.ndim != 2:
        raise ValueError(f"The input needs shape [rows, in], not {list(x.shape)}.")
    if bounds.shape != (len(weights) + 1,) or bounds.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{len(weights)} experts need {len(weights) + 1} integer bounds.")
    if bounds.device != x.device:
        raise ValueError(f"The weights are on {x.device}, so the bounds must be too.")
    if x.requires_grad and torch.is_grad_enabled():
        return _one_by_one(x, weights, bounds)
    if not is_observed(x):
        return _multiply_grouped(x, weights, bounds)
    x = x if joined.inputs is None else straight_through(joined.inputs, x)
    return torch.ops.saliq.grouped_linear.default(x, bounds, joined.tensors, *joined.description)


def _one_by_one(x: Tensor, weights: WeightStack, bounds: Tensor) -> Tensor:
    result = x.new_zeros(len(x), weights.joined.out_features)
    for expert, (start, stop) in enumerate(pairwise(bounds.clamp(0, len(x)).tolist())):
        if start < stop:
            result[start:stop] = linear(x[start:stop], weights[expert])
    return result


def _multiply_grouped(x: Tensor, weights: WeightStack, bounds: Tensor) -> Tensor:
    if len(x):
        kernel = choose(MatmulSpec.of(weights.joined, len(x), x.dtype, len(weights)))
        if kernel.takes_experts:
            return kernel.multiply(x, weights.joined, bounds)
    return _one_by_one(x, weights, bounds)


def _run_grouped(x: Tensor, bounds: Tensor, tensors: list[Tensor], *description: Any) -> Tensor:
    joined = KernelWeight(tuple(tensor.contiguous() for tensor in tensors), *description)
    return _multiply_grouped(x.detach(), WeightStack(joined, len(bounds) - 1), bounds)


def _allocate_grouped(
    x: Tensor, bounds: Tensor, tensors: list[Tensor], *description: Any
) -> Tensor:
    return x.new_empty(x.shape[0], description[1])


_library.impl("grouped_linear", _run_grouped, "CompositeExplicitAutograd")
torch.library.register_fake("saliq::grouped_linear", _allocate_grouped, lib=_library)
