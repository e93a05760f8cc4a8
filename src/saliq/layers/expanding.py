"""The linear layer for where a scheme has no kernels: it expands its weight at each call."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from saliq.core import torch_compat
from saliq.formats import bitstream
from saliq.hf.internals import rebind_dispatched_forward
from saliq.kernels import records
from saliq.kernels.input_rounding import straight_through
from saliq.layers.linear import (
    PackedLinear,
    PackedModule,
    QuantizedLinear,
    Store,
    in_narrowest_steps,
)
from saliq.schemes.weight import QuantizedWeight

_STEP_DTYPES = (torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float16, torch.bfloat16)
_WEIGHTS_AT_ONCE = 1 << 24
KERNEL_DEVICES = ("cuda",)


def _widened(steps: Tensor, global_scale: float) -> Tensor:
    return steps.float() if global_scale == 1 else steps.float() / global_scale


def _narrowed(weight: QuantizedWeight) -> tuple[Tensor, float]:
    """The steps in the smallest type that gives them back exactly, and what then divides them."""
    steps, scale = weight.steps.float(), weight.global_scale
    for dtype in _STEP_DTYPES:
        if torch.equal(_widened(narrow := (steps * scale).to(dtype), scale), steps):
            return narrow.contiguous(), scale
    return steps.clone(memory_format=torch.contiguous_format), 1.0


class ExpandingModule(PackedModule):
    """Holds a weight of any scheme by rows, so that some can be expanded alone."""

    packed: tuple[Tensor, ...]  # codes, steps and zero points

    def hold(
        self, weight: QuantizedWeight, device: torch.device, store: Store | None = None
    ) -> None:
        weight = weight.mapped(lambda tensor: tensor.to(device))
        codes, zeros = weight.codes, weight.zeros
        codes = bitstream.pack_nibbles(codes, torch.uint8) if weight.bits <= 4 else codes
        steps, self._divisor = _narrowed(weight)
        if (zeros == zeros[0, 0]).all():
            zeros = zeros[:1, :1]
        tensors = [codes.contiguous(), steps.view(torch.uint8), zeros.clone()]
        self._step_dtype, self.rounds_inputs = steps.dtype, weight.inputs is not None
        self._form = weight.mapped(lambda tensor: torch.empty(0))  # all but the tensors
        self._device, self.offloaded = codes.device, store is not None
        self.packed = tuple(store(tensors) if store else tensors)
        self._list_as_buffers(self.packed)

    def _outputs(self, rows: slice | Tensor, fetched: bool = True) -> QuantizedWeight:
        parts = (tensor[rows] if len(tensor) > 1 else tensor for tensor in self.packed)
        codes, steps, zeros = (tensor.to(self._device) if fetched else tensor for tensor in parts)
        if self._form.bits <= 4:
            codes = bitstream.unpack_nibbles(codes)[:, : self.in_features]
        steps = _widened(steps.view(self._step_dtype), self._divisor)
        return replace(self._form, codes=codes, steps=steps, zeros=zeros.expand(steps.shape))

    def restore(self, fetched: bool = True) -> QuantizedWeight:
        return in_narrowest_steps(self._outputs(slice(None), fetched))


class ExpandingLinear(ExpandingModule, QuantizedLinear):  # type: ignore[override]
    """Rounds its inputs as its scheme says. It saves memory, and no time."""

    def hold(
        self, weight: QuantizedWeight, device: torch.device, store: Store | None = None
    ) -> None:
        """Where there are kernels for `weight`, this becomes a `PackedLinear`."""
        has_kernels = torch.device(device).type in KERNEL_DEVICES and records.can_hold(weight)
        if not (has_kernels and type(self) is ExpandingLinear):
            return super().hold(weight, device, store)
        torch_compat.become(self, PackedLinear, ())
        rebind_dispatched_forward(self)
        return self.hold(weight, device, store)

    def forward(self, x: Tensor) -> Tensor:
        if (scheme := self._form.inputs) is not None:
            x = straight_through(scheme, x)
        at_once, parts = max(1, _WEIGHTS_AT_ONCE // self.in_features), []
        for start in range(0, self.out_features, at_once):
            rows = slice(start, start + at_once)
            weight = self._outputs(rows).dequantize().to(x.dtype)
            bias = None if self.bias is None else self.bias[rows].to(x.dtype)
            parts.append(functional.linear(x, weight, bias))
        return torch.cat(parts, -1)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", offloaded" if self.offloaded else "")
