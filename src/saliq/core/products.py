"""Matrix products with float32 results, from operands that may be bfloat16."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from saliq.core.devices import has_fast_bfloat16
from saliq.core.native import is_amd
from saliq.core.torch_compat import onednn_product

_LEAST_FOR_ONEDNN = 1 << 26  # multiplications, which repay its compiling a kernel for each shape


@functools.cache
def has_slow_blas() -> bool:
    """On AMD's processors, MKL multiplies float32 half as fast as oneDNN does."""
    return torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available() and is_amd()


def _is_for_onednn(left: Tensor, right: Tensor) -> bool:
    is_plain = left.is_cpu and left.dtype == torch.float32 and left.ndim == right.ndim == 2
    is_large = left.numel() * right.shape[-1] >= _LEAST_FOR_ONEDNN
    return is_plain and is_large and has_slow_blas() and not left.requires_grad


def _widens(operand: Tensor) -> bool:
    """PyTorch's builds for ROCm refuse `out_dtype`, some always and some with one BLAS."""
    return operand.is_cuda and operand.dtype != torch.float32 and not torch.version.hip


def operand_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32


def product(left: Tensor, right: Tensor) -> Tensor:
    """Operands may be stacks of matrices, unless `_widens` holds for them."""
    if _is_for_onednn(left, right):
        return onednn_product(left, right)
    if _widens(left):
        return torch.mm(left, right, out_dtype=torch.float32)
    return (left @ right).float()


def add_product(total: Tensor, left: Tensor, right: Tensor, sign: int = 1) -> None:
    if _widens(left) and left.numel():
        add = torch.addmm if total.ndim == 2 else torch.baddbmm
        add(total, left, right, out_dtype=torch.float32, alpha=sign, out=total)
    elif left.dtype != total.dtype or _is_for_onednn(left, right):
        total.add_(product(left, right), alpha=sign)
    elif total.ndim == 3:
        total.baddbmm_(left, right, alpha=sign)
    else:
        total.addmm_(left, right, alpha=sign)


@functools.cache
def has_grouped_product(device: torch.device) -> bool:
    """Elsewhere PyTorch's `grouped_mm` is missing, or only a loop."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    is_hopper = is_nvidia and torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and hasattr(nn.functional, "grouped_mm")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return product(inputs.detach(), weight.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return product(gradients[0], ctx.weight), None


def linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """What a frozen float32 `layer` gives, by `product`."""
    outputs = _Linear.apply(inputs.flatten(0, -2), layer.weight).unflatten(0, inputs.shape[:-1])
    return outputs if layer.bias is None else outputs + layer.bias


@contextmanager
def tensor_float32(enabled: bool) -> Iterator[None]:
    """Let a GPU take float32 products on its matrix units, with 10-bit mantissas."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    settings.fp32_precision = "tf32" if enabled else "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before
