"""The linear layer whose weight stays packed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from saliq import kernels
from saliq.core import torch_compat
from saliq.core.torch_compat import tree_map_only
from saliq.formats.layout import Layout
from saliq.formats.registry import AWQ
from saliq.hf.internals import rebind_dispatched_forward
from saliq.schemes.base import Scheme
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.weight import QuantizedWeight

Store = Callable[[Sequence[Tensor]], list[Tensor]]
_BUFFER = "packed_"
# An empty module's one buffer. transformers counts it at the module's size, and puts it on the
# device where the module is to run.
MARKER = f"{_BUFFER}reserved"


def in_narrowest_steps(weight: QuantizedWeight) -> QuantizedWeight:
    """In 16 bits, if that loses nothing."""
    if weight.steps.dtype != torch.float32:
        return weight
    narrow = (weight.steps.to(dtype) for dtype in (torch.float16, torch.bfloat16))
    exact = (steps for steps in narrow if torch.equal(steps.float(), weight.steps))
    return replace(weight, steps=next(exact, weight.steps))


class PackedModule(nn.Module):
    """Holds its weight once, and packed. Its state dict is in `saved_as`.

    It is empty until `hold` is called.
    """

    saved_as: tuple[Layout, Scheme] = (AWQ.layout, IntegerScheme())
    rounds_inputs = False
    float_class: ClassVar[type[nn.Module]]  # what `unpack` makes of it

    def start_empty(self, in_features: int, out_features: int, dtype: torch.dtype) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.offloaded = False
        self.on_unpack: Callable[[], None] | None = None
        self._dtype = dtype
        self._device = torch.device("meta")

    def hold(
        self, weight: QuantizedWeight, device: torch.device, store: Store | None = None
    ) -> None:
        """Pack `weight` to run on `device`. With a `store`, it waits there between calls."""
        raise NotImplementedError

    def restore(self, fetched: bool = True) -> QuantizedWeight:
        """The weight that it was given: on its device if `fetched`, or else where it waits."""
        raise NotImplementedError

    def _list_as_buffers(self, tensors: Sequence[Tensor]) -> None:
        """So that they count in `get_memory_footprint`."""
        self._take_packed_buffers()
        for index, tensor in enumerate(tensors):
            self.register_buffer(f"{_BUFFER}{index}", tensor, persistent=False)

    def _take_packed_buffers(self) -> dict[str, Any]:
        names = [name for name in self._buffers if name.startswith(_BUFFER)]
        return {name: self._buffers.pop(name) for name in names}

    @property
    def weight(self) -> Tensor:
        shape = (self.out_features, self.in_features)
        if self._device.type == "meta":  # For initializers to write to.
            return torch.empty(shape, dtype=self._dtype, device="meta")
        read, write = partial(_values, self), partial(unpack, self)
        return WeightView(read, write, shape, self._dtype, self._device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            unpack(self)
        nn.Module.__setattr__(self, name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `half` and the like. A cast must not round the steps; a move repacks."""
        target = fn(torch.empty(0, dtype=self._dtype, device=self._device))
        if target.device != self._device:
            self.hold(self.restore(fetched=False), target.device)
        self._dtype = target.dtype
        buffers = self._take_packed_buffers()
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers.update(buffers)

    def _encoded(self) -> dict[str, Tensor]:
        weight, (layout, scheme) = self.restore(), self.saved_as
        tensors = layout.encode(weight, scheme)
        if layout is AWQ.layout:  # Steps that came as bfloat16 may not fit its usual float16.
            tensors[layout.steps_part] = weight.steps.T.contiguous()
        return tensors

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._device.type != "meta":
            # These are copies, and a GPU may have no room for the model twice.
            destination.update({prefix + name: t.cpu() for name, t in self._encoded().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        layout, scheme = self.saved_as
        names = layout.slots(self.out_features, self.in_features, scheme)
        given = {
            name: state_dict.pop(prefix + name) for name in names if prefix + name in state_dict
        }
        missing_keys += [prefix + name for name in names if name not in given]
        if given:
            held = self._encoded()
            if wrong := [name for name in given if given[name].shape != held[name].shape]:
                error_msgs.append(f"size mismatch for {prefix}{wrong[0]}")
            else:
                held |= {name: t.to(held[name], copy=True) for name, t in given.items()}
                self.hold(layout.decode(held, scheme), self._device)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


class QuantizedLinear(PackedModule, nn.Linear):  # type: ignore[override]
    """It is an `nn.Linear` because adapter libraries look for one."""

    float_class = nn.Linear

    def __init__(
        self, in_features: int, out_features: int, bias: nn.Parameter | None, dtype: torch.dtype
    ) -> None:
        nn.Module.__init__(self)
        self.register_parameter("bias", bias)
        self.start_empty(in_features, out_features, dtype)


class KernelLinear(QuantizedLinear):
    """Its weight is as its device's kernels read it."""

    packed: kernels.KernelWeight

    def hold(
        self, weight: QuantizedWeight, device: torch.device, store: Store | None = None
    ) -> None:
        self._keep(kernels.prepare(weight, device), weight.global_scale, store)

    def _keep(self, packed: kernels.KernelWeight, global_scale: float, store: Store | None) -> None:
        self._global_scale, self.rounds_inputs = global_scale, packed.inputs is not None
        self._device, self.offloaded = packed.tensors[0].device, store is not None
        self.adopt(replace(packed, tensors=tuple(store(packed.tensors))) if store else packed)

    def adopt(self, packed: kernels.KernelWeight) -> None:
        """Keep `packed`, which is this layer's weight in another place, such as a joined one."""
        self.packed = packed
        self._list_as_buffers(packed.tensors)

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self._fetched() if self.offloaded else self.packed, self.bias)

    def restore(self, fetched: bool = True) -> QuantizedWeight:
        weight = (self._fetched() if fetched else self.packed).restore()
        return replace(in_narrowest_steps(weight), global_scale=self._global_scale)

    def extra_repr(self) -> str:
        if self._device.type == "meta":
            return super().extra_repr()
        details = f"group_size={self.packed.group_width}, layout={self.packed.layout}"
        if self.offloaded:
            details += ", offloaded"
        return f"{super().extra_repr()}, {details}"

    def _fetched(self) -> kernels.KernelWeight:
        tensors = tuple(tensor.to(self._device) for tensor in self.packed.tensors)
        return replace(self.packed, tensors=tensors)


class PackedLinear(KernelLinear):
    """It is only the product, so `packed` may be multiplied by, or joined, in its place."""

    @staticmethod
    def hold_together(
        layers: Sequence[Any], weights: Sequence[QuantizedWeight], device: torch.device
    ) -> None:
        """Packs once for all. The weights are of one scheme and shape, and fill their panels."""
        packed, outputs = kernels.prepare(QuantizedWeight.joined(weights), device), 0
        for layer, weight in zip(layers, weights, strict=True):
            start, outputs = outputs, outputs + weight.out_features
            layer._keep(packed.outputs(start, outputs), weight.global_scale, None)


class ReorderedLinear(KernelLinear):
    """Its codes are sorted by their groups (act-order), and it gathers its inputs alike."""

    def hold(
        self, weight: QuantizedWeight, device: torch.device, store: Store | None = None
    ) -> None:
        super().hold(replace(weight, order=None), device, store)
        self._order = None if weight.order is None else weight.order.to(device)

    def restore(self, fetched: bool = True) -> QuantizedWeight:
        return replace(super().restore(fetched), order=self._order)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x if self._order is None else x.index_select(-1, self._order))


def _values(layer: nn.Module) -> Tensor:
    if not isinstance(layer, PackedModule):
        return layer.get_parameter("weight").data
    return layer.restore().dequantize().to(layer._dtype).contiguous()


def unpack(layer: nn.Module) -> nn.Parameter:
    """Make `layer` an ordinary float module if it is not one yet, and return its weight.

    It stays the same object, since whoever writes to its weight holds it and not its parent.
    """
    if isinstance(layer, PackedModule):
        weight = nn.Parameter(_values(layer), requires_grad=False)
        attributes, on_unpack = vars(layer), layer.on_unpack
        for name in ("packed", "offloaded", "on_unpack", "_dtype", "_device"):
            del attributes[name]
        for name in ("saved_as", "rounds_inputs"):
            attributes.pop(name, None)
        torch_compat.become(layer, layer.float_class, layer._take_packed_buffers())
        layer.register_parameter("weight", weight)
        rebind_dispatched_forward(layer)
        if on_unpack is not None:
            on_unpack()
    return layer.get_parameter("weight")


class WeightView(Tensor):
    """What a packed layer answers when asked for its `weight`: a tensor with no storage.

    Most model code only wants the dtype, device or shape, which are free. Code that computes with
    a weight gets its true values from `read`, for that one operation. Code that changes it, as
    merging an adapter does, changes the float parameter that `write` puts in its place.
    """

    _read: Callable[[], Tensor]
    _write: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: Any,
        read: Callable[[], Tensor],
        write: Callable[[], Tensor],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "WeightView":
        view = torch_compat.wrapper_tensor(cls, shape, dtype, device)
        view._read, view._write = read, write
        return view

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:  # `data += ...` has done its work by the time it assigns.
            self._write().data = values

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        view = args[0]
        if operation is torch.ops.aten.detach.default:
            return cls(view._read, view._write, view.shape, view.dtype, view.device)
        changes_it = torch_compat.is_in_place(operation) and isinstance(view, cls)
        if changes_it:
            view._write()
        args, kwargs = tree_map_only(cls, lambda weight: weight._read(), (args, kwargs or {}))
        result = operation(*args, **kwargs)
        return view if changes_it else result
