"""Mixtures of experts as transformers runs them: one module, with every expert in 3-D tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"


def is_experts(module: nn.Module) -> bool:
    """Whether `module` follows transformers' common interface for experts."""
    flags = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
    if not all(hasattr(module, flag) for flag in flags):
        return False
    names = ("gate_up_proj" if module.has_gate else UP, DOWN)
    return all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in names)


@dataclass(frozen=True)
class Routing:
    """Every (token, chosen expert) pair, sorted by expert."""

    order: Tensor  # each pair's place in the flattened choices
    tokens: Tensor
    experts: Tensor
    counts: list[int]

    @classmethod
    def of(cls, choices: Tensor, count: int) -> "Routing":
        """`choices` is `[tokens, top k]`. An entry of `count` or more chooses nothing."""
        experts, order = choices.flatten().sort(stable=True)
        bounds = torch.searchsorted(experts, torch.arange(count + 1, device=choices.device))
        counts = bounds.diff().tolist()
        order = order[: sum(counts)]
        return cls(order, order // choices.shape[-1], experts[: len(order)], counts)


@dataclass(frozen=True)
class Experts:
    """An experts module seen as two stacks of linears: `first`, an activation, `down_proj`."""

    module: Any
    count: int
    hidden: int
    intermediate: int

    @classmethod
    def of(cls, module: Any) -> "Experts":
        count, *sizes = module.down_proj.shape
        return cls(module, count, *(reversed(sizes) if module.is_transposed else sizes))

    @property
    def first(self) -> str:
        """The first stack's parameter. If it has a bias, that is named with `_bias` added."""
        return "gate_up_proj" if self.module.has_gate else UP

    @property
    def parts(self) -> dict[str, slice]:
        """The projections that the first stack is stored as, with the outputs of each."""
        if not self.module.has_gate:
            return {UP: slice(None)}
        if self.module.is_concatenated:
            return {GATE: slice(self.intermediate), UP: slice(self.intermediate, None)}
        return {GATE: slice(0, None, 2), UP: slice(1, None, 2)}

    @property
    def stacks(self) -> dict[str, dict[str, slice]]:
        """The `parts` of both stacks."""
        return {self.first: self.parts, DOWN: {DOWN: slice(None)}}

    @property
    def norms_outputs(self) -> bool:
        return getattr(self.module, "has_post_expert_norm", False)

    def shape(self, stack: str) -> tuple[int, int]:
        """`(out, in)` of one expert's share of a stack."""
        if stack == DOWN:
            return self.hidden, self.intermediate
        return self.intermediate * len(self.parts), self.hidden

    def oriented(self, stack: Tensor) -> Tensor:
        """A view that turns a stack, as the module holds it, into `[experts, out, in]` or back."""
        return stack.mT if self.module.is_transposed else stack

    def activate(self, projected: Tensor) -> Tensor:
        module = self.module
        return module._apply_gate(projected) if module.has_gate else module.act_fn(projected)

    def rows_feeding_down(self) -> Tensor | None:
        """The first stack's outputs that `down_proj`'s inputs are proportional to, if any are."""
        if self.module.has_bias:
            return None
        outputs = self.shape(self.first)[0]
        rows = torch.arange(outputs)[self.parts[UP]]
        random = torch.Generator().manual_seed(0)
        # Large values too, since some activations are linear only up to a limit.
        values = torch.randn(3, outputs, generator=random) * torch.tensor([[0.1], [3], [100]])
        doubled = values.clone()
        doubled[:, rows] *= 2
        device = next((p.device for p in self.module.parameters() if not p.is_meta), None)
        before, after = (self.activate(given.to(device)) for given in (values, doubled))
        return rows if torch.allclose(2 * before, after, rtol=1e-4) else None

    def combine(self, outputs: Tensor, routing: Routing, shares: Tensor) -> Tensor:
        """Each token's sum of its experts' `outputs`, weighted by `shares` `[tokens, top k]`."""
        if self.norms_outputs:
            outputs = self.module._apply_post_expert_norm(outputs, routing.experts)
        # Put back in place and summed, since a GPU adds scattered values in no fixed order.
        slots = outputs.new_zeros(shares.numel(), outputs.shape[1])
        slots = slots.index_copy_(0, routing.order, outputs).view(*shares.shape, -1)
        return torch.bmm(shares[:, None].to(slots.dtype), slots)[:, 0]

    def forward(
        self,
        multiply: Callable[[str, Tensor, Routing], Tensor],
        inputs: Tensor,
        choices: Tensor,
        shares: Tensor,
    ) -> Tensor:
        """The module's output. `multiply` is given a stack's name, and inputs in routing order."""
        routing = Routing.of(choices, self.count)
        hidden = self.activate(multiply(self.first, inputs[routing.tokens], routing))
        return self.combine(multiply(DOWN, hidden, routing), routing, shares)
