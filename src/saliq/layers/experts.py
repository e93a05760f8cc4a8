"""A mixture of experts whose weights stay packed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from saliq import kernels
from saliq.hf.experts import DOWN, Experts, Routing
from saliq.kernels.cuda.host_memory import in_host_memory
from saliq.kernels.layouts import PANEL
from saliq.layers.linear import PackedLinear, QuantizedLinear

# Where one launch for all the experts beats a call for each.
GROUPED_DEVICES = ("cuda",)

Roles = tuple[str, ...]


class _Stacked(NamedTuple):
    weights: kernels.WeightStack
    views: list[kernels.KernelWeight]  # what the linears were given in place of their own


def _stacked(linears: Sequence[Any], together: int, is_in_host: bool) -> _Stacked | None:
    """Moves the weights of `linears` into one stack, unless some must be called on their own.

    So many `together` belong to one expert, and become one weight.
    """
    if not all(type(linear) is PackedLinear for linear in linears):
        return None
    if any(linear.offloaded or linear.bias is not None for linear in linears):
        return None
    if len({(linear.packed.kind, linear.out_features) for linear in linears}) > 1:
        return None
    outputs = linears[0].out_features
    if together > 1 and outputs % PANEL:
        return None
    with torch.inference_mode(False):
        weights = kernels.stack([linear.packed for linear in linears])
        if is_in_host and weights.joined.tensors[0].is_cuda:
            tensors = tuple(map(in_host_memory, weights.joined.tensors))
            weights = replace(weights, joined=replace(weights.joined, tensors=tensors))
        views = [weights[index] for index in range(len(linears))]
    for linear, view in zip(linears, views, strict=True):
        linear.adopt(view)
    joined = replace(weights.joined, out_features=together * outputs)
    return _Stacked(kernels.WeightStack(joined, len(linears) // together), views)


class PackedExperts(nn.Module):
    """Stands in for transformers' fused experts. Its state dict has keys for each expert.

    `layout` views the module that is replaced, which loses its stacks but still supplies the
    activation. `names` gives each projection's name in the checkpoint, by its role.
    """

    def __init__(
        self,
        layout: Experts,
        names: Mapping[str, str],
        experts: Sequence[Mapping[str, QuantizedLinear]],
    ) -> None:
        super().__init__()
        for stack in (layout.first, DOWN):
            # No longer a parameter, it stays on the meta device for initializers to write to.
            vars(layout.module)[stack] = layout.module._parameters.pop(stack).detach()
        # Sharing these tables keeps biases and norms under their own names, and lets a cast or
        # a move reach the code that reads them.
        for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            vars(self)[table] = vars(layout.module)[table]
        self.layout = layout
        self.names = dict(names)
        self._is_in_host = False
        self._stacks: dict[Roles, _Stacked | None] = {}
        for index, linears in enumerate(experts):
            stored = {names[role]: linear for role, linear in linears.items()}
            self.add_module(str(index), nn.ModuleDict(stored))

    def __getattr__(self, name: str) -> Any:
        """Model code may ask for a setting of the module that was replaced."""
        if "layout" in vars(self) and name in vars(self.layout.module):
            return vars(self.layout.module)[name]
        return super().__getattr__(name)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = hidden_states.reshape(-1, hidden_states.shape[-1])
        if inputs.device.type in GROUPED_DEVICES and (stacks := self.stacks()):
            outputs = self._grouped(stacks, inputs, top_k_index, top_k_weights)
        else:
            multiply = partial(self._multiply, self._one_by_one)
            outputs = self.layout.forward(multiply, inputs, top_k_index, top_k_weights)
        return outputs.to(hidden_states.dtype)

    def _linears(self, role: str) -> list[Any]:
        experts: Any = self._modules
        return [experts[str(i)]._modules[self.names[role]] for i in range(self.layout.count)]

    def stacks(self) -> dict[Roles, kernels.WeightStack] | None:
        """All the experts' weights for a grouped product. Gate and up are one, if they fit."""
        stacks = {}
        for parts in self.layout.stacks.values():
            if (both := self._stack(tuple(parts))) is not None:
                stacks[tuple(parts)] = both
                continue
            for role in parts:
                if (alone := self._stack((role,))) is None:
                    return None
                stacks[role,] = alone
        return stacks

    def keep_in_host(self) -> None:
        """Move the weights to the host's memory, where their GPU's kernels go on reading them."""
        self._is_in_host = True
        self._stacks.clear()
        self.stacks()

    def _stack(self, roles: Roles) -> kernels.WeightStack | None:
        if not self._is_current(roles):
            self._stacks[roles] = _stacked(self._by_expert(roles), len(roles), self._is_in_host)
        return stacked.weights if (stacked := self._stacks[roles]) else None

    def _by_expert(self, roles: Roles) -> list[Any]:
        return [one for some in zip(*map(self._linears, roles), strict=True) for one in some]

    def _is_current(self, roles: Roles) -> bool:
        """A linear may have been loaded again, moved, unpacked or wrapped since it was stacked."""
        stacked = self._stacks.get(roles)
        return stacked is not None and all(
            vars(linear).get("packed") is view
            for linear, view in zip(self._by_expert(roles), stacked.views, strict=True)
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Stacks must not stay behind on a device that the model leaves."""
        super()._apply(fn, recurse)
        for roles in [one for one in self._stacks if not self._is_current(one)]:
            del self._stacks[roles]
        return self

    def _grouped(
        self, stacks: dict[Roles, kernels.WeightStack], x: Tensor, choices: Tensor, shares: Tensor
    ) -> Tensor:
        """Reads nothing back from the device, so that a CUDA graph can hold it."""
        layout = self.layout
        experts, order = choices.flatten().sort(stable=True)
        each = torch.arange(layout.count + 1, device=x.device)
        bounds = torch.searchsorted(experts, each, out_int32=True)
        # Pairs that choose no expert stay among the rows, and get no share.
        routing = Routing(
            order, order // choices.shape[-1], experts.clamp(max=layout.count - 1), []
        )

        def project(roles: Roles, inputs: Tensor, _routing: Routing) -> Sequence[Tensor]:
            if roles in stacks:
                return kernels.grouped_linear(inputs, stacks[roles], bounds).chunk(len(roles), 1)
            return [kernels.grouped_linear(inputs, stacks[role,], bounds) for role in roles]

        hidden = layout.activate(self._multiply(project, layout.first, x[routing.tokens], routing))
        outputs = self._multiply(project, DOWN, hidden, routing)
        return layout.combine(outputs, routing, shares * (choices < layout.count))

    def _one_by_one(self, roles: Roles, inputs: Tensor, routing: Routing) -> list[Tensor]:
        parts = []
        for linears in map(self._linears, roles):
            pairs = zip(linears, inputs.split(routing.counts), strict=True)
            outputs = [linear(rows) for linear, rows in pairs if len(rows)]
            parts.append(torch.cat(outputs) if outputs else linears[0](inputs))
        return parts

    def _multiply(
        self,
        project: Callable[[Roles, Tensor, Routing], Sequence[Tensor]],
        stack: str,
        inputs: Tensor,
        routing: Routing,
    ) -> Tensor:
        parts = project(tuple(self.layout.stacks[stack]), inputs, routing)
        if len(parts) == 1:
            (outputs,) = parts
        else:
            outputs = torch.stack([*parts], 1 if self.layout.module.is_concatenated else 2).flatten(
                1
            )
        if self.layout.module.has_bias:
            outputs = outputs + getattr(self, f"{stack}_bias")[routing.experts].to(outputs.dtype)
        return outputs

    def fused(self) -> nn.Module:
        """The module that was replaced, with float stacks again. This one is spent."""
        layout, module = self.layout, self.layout.module
        experts = [self._modules.pop(str(index)) for index in range(layout.count)]
        for stack, parts in ((layout.first, layout.parts), (DOWN, {DOWN: slice(None)})):
            shape = vars(module).pop(stack).shape
            weights = [{role: e[self.names[role]].weight for role in parts} for e in experts]  # type: ignore[index]
            like = next(iter(weights[0].values()))
            values = torch.empty(shape, dtype=like.dtype, device=like.device)
            for matrix, by_role in zip(layout.oriented(values), weights, strict=True):
                for role, rows in parts.items():
                    matrix[rows] = by_role[role]
            module.register_parameter(stack, nn.Parameter(values))
        return module
