"""Linear layers with 8-bit weights and 8-bit activations (W8A8)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from saliq.core.torch_compat import int_mm

_LARGEST = 127
# What cuBLAS asks of the operands.
_CUDA_LEAST_ROWS = 17
_CUDA_MULTIPLE = 8


def quantize_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """Codes in -127..127, and for each row the float32 scale that restores it."""
    values = values.float()
    scale = (values.abs().amax(-1) / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    return (values / scale[..., None]).round_().to(torch.int8), scale


def int8_product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs` `[rows, in]` times `weight` `[out, in]` transposed, exactly, as int32."""
    if not inputs.is_cuda:
        return int_mm(inputs, weight.T)
    rows, (columns, depth) = len(inputs), weight.shape
    deeper, wider = -depth % _CUDA_MULTIPLE, -columns % _CUDA_MULTIPLE
    if deeper or rows < _CUDA_LEAST_ROWS:
        inputs = pad(inputs, (0, deeper, 0, max(0, _CUDA_LEAST_ROWS - rows)))
    if deeper or wider:
        weight = pad(weight, (0, deeper, 0, wider))
    return int_mm(inputs.contiguous(), weight.T)[:rows, :columns]


class Int8Linear(nn.Module):
    """Weights have a scale for each output; activations get one for each token as they come."""

    weight_int8: Tensor
    weight_scale: Tensor
    bias: Tensor | None

    def __init__(self, codes: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = codes.shape
        self.register_buffer("weight_int8", codes)
        self.register_buffer("weight_scale", scale)
        self.register_buffer("bias", bias)

    @classmethod
    def from_linear(cls, linear: nn.Linear) -> "Int8Linear":
        bias = None if linear.bias is None else linear.bias.detach()
        return cls(*quantize_rows(linear.weight.detach()), bias)

    def forward(self, inputs: Tensor) -> Tensor:
        codes, scale = quantize_rows(inputs.reshape(-1, self.in_features))
        outputs = int8_product(codes, self.weight_int8).float()
        outputs.mul_(scale[:, None]).mul_(self.weight_scale)
        if self.bias is not None:
            outputs += self.bias
        return outputs.to(inputs.dtype).view(*inputs.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


def to_int8(module: nn.Module) -> None:
    """Replace every linear inside `module`."""
    for name, child in list(module.named_modules()):
        if name and type(child) is nn.Linear:
            module.set_submodule(name, Int8Linear.from_linear(child))
