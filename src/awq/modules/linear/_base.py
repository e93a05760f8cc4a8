"""What the old quantized linears share: their buffers, their product and `from_linear`."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from awq._rounding import round_to_nearest
from saliq import kernels
from saliq.core.errors import SettingsError
from saliq.core.torch_compat import version_of
from saliq.formats import awq_gemm
from saliq.formats.registry import LAYOUTS
from saliq.hf.linears import linear_shape, oriented
from saliq.runtime.stored import with_narrow_steps
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.weight import QuantizedWeight


class OldLinear(nn.Module):
    """Its buffers are one format's tensors, where codes of fewer than 4 bits take the room of 4.

    The kernels get a second copy at the first call, and again whenever a buffer has changed.
    """

    format: ClassVar[str]
    symmetric: ClassVar[bool] = False
    groups_first: ClassVar[bool] = False  # whether `from_linear` takes grids as `[groups, out]`
    bias: Tensor | None

    def __init__(
        self,
        w_bit: int,
        group_size: int,
        in_features: int,
        out_features: int,
        bias: bool,
        dev: Any,
        dtype: torch.dtype = torch.float16,
    ) -> None:
        super().__init__()
        if not 2 <= w_bit <= awq_gemm.BITS:
            raise SettingsError(f"Packed layers hold 2 to 4 bits, not {w_bit}.")
        layout, scheme = (
            LAYOUTS[self.format],
            IntegerScheme(awq_gemm.BITS, group_size, self.symmetric),
        )
        if obstacle := layout.obstacle(out_features, in_features, scheme):
            raise SettingsError(f"This layer cannot be stored as {layout.format}: {obstacle}.")
        self.out_features, self.in_features = out_features, in_features
        self.w_bit, self.group_size = w_bit, scheme.group_width(in_features)
        self._layout, self._scheme = layout, scheme
        for name, (shape, stored) in layout.slots(out_features, in_features, scheme).items():
            kind = dtype if stored.is_floating_point else stored
            self.register_buffer(name, torch.zeros(shape, dtype=kind, device=dev))
        zeros = torch.zeros(out_features, dtype=dtype, device=dev)
        self.register_buffer("bias", zeros if bias else None)
        self._prepared: tuple[list[tuple[int, int]], kernels.KernelWeight] | None = None

    def fill(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        tensors = self._layout.encode(weight, self._scheme)
        for name, tensor in (tensors | ({} if bias is None else {"bias": bias})).items():
            self._buffers[name] = tensor.detach().to(self._buffers[name], copy=True)

    def forward(self, x: Tensor) -> Tensor:
        stored = {name: t for name, t in self.named_buffers(recurse=False) if name != "bias"}
        stamp = [(t.data_ptr(), version_of(t)) for t in stored.values()]
        if self._prepared is None or self._prepared[0] != stamp:
            weight = with_narrow_steps(self._layout.decode(stored, self._scheme), "this layer")
            self._prepared = stamp, kernels.prepare(weight, weight.codes.device)
        return kernels.linear(x, self._prepared[1], None if self.bias is None else self.bias.to(x))

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, group_size={self._scheme.group_size}"
        )

    @classmethod
    def from_linear(
        cls,
        linear: nn.Module,
        w_bit: int,
        group_size: int,
        init_only: bool = False,
        scales: Tensor | None = None,
        zeros: Tensor | None = None,
    ) -> Self:
        """Without `scales`, the weight is rounded to a grid of its own."""
        weight = oriented(linear, linear.get_parameter("weight"))
        bias = getattr(linear, "bias", None)
        outputs, inputs = linear_shape(linear)
        layer = cls(w_bit, group_size, inputs, outputs, bias is not None, weight.device)
        if weight.dtype in LAYOUTS[cls.format].step_dtypes:
            layer.to(weight.dtype)
        if init_only:
            return layer
        scheme = IntegerScheme(w_bit, group_size, cls.symmetric)
        if scales is None:
            layer.fill(round_to_nearest(weight, scheme), bias)
            return layer
        zeros = torch.full_like(scales, scheme.middle_code) if zeros is None else zeros
        grids = [
            (grid.T if cls.groups_first else grid).to(weight.device) for grid in (scales, zeros)
        ]
        if any(grid.shape != (outputs, inputs // layer.group_size) for grid in grids):
            order = "[groups, out]" if cls.groups_first else "[out, groups]"
            raise SettingsError(f"{cls.__name__} takes scales and zeros of the shape {order}.")
        layer.fill(scheme.on_grid(weight.float(), grids[0], grids[1]), bias)
        return layer
