"""Stand-ins for a mixture's routers and packed experts, where a device has kernels for them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from saliq import kernels
from saliq.engine.runners.fused.checks import is_close
from saliq.engine.runners.fused.fused_model import Call
from saliq.engine.runners.fused.routing import is_watched, with_forward
from saliq.hf.experts import DOWN, GATE, UP
from saliq.kernels.fused_ops import ACTIVATIONS, FusedOps, MixtureOps
from saliq.kernels.operation import fused_product
from saliq.kernels.spec import Fusion
from saliq.layers.experts import PackedExperts

_CASTS = ("reshape", "view", "float", "to")
_ROUTING, _NORMALIZING = ["linear", "softmax", "topk"], ["sum", "div"]
_TRIAL_TOKENS = 5
# With up to so many pairs for each expert, sorting them costs more than it spares.
UNSORTED_SHARE = 0.5
# Enough pairs for the sort to take several rounds.
_PROMPT_CHOICES = (130, 16)


@dataclass
class FusedRouter:
    """A softmax over the experts, and its top k. A trial that watches scores gets the `usual`."""

    ops: MixtureOps
    weight: Tensor
    top_k: int
    normalizes: bool
    dtype: torch.dtype
    usual: Callable[[Tensor], Any]

    def __call__(self, hidden_states: Tensor) -> Any:
        if is_watched():
            return self.usual(hidden_states)
        logits = self.ops.score(hidden_states.flatten(0, -2), self.weight)
        return logits, *self.ops.route(logits, self.top_k, self.normalizes, self.dtype)


@dataclass
class FusedExperts:
    ops: FusedOps
    mixture: MixtureOps
    gate_and_up: kernels.WeightStack
    activation: int
    down: kernels.WeightStack

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, choices = hidden_states.flatten(0, -2), top_k_index.flatten(0, -2)
        shares, experts = top_k_weights.flatten(0, -2), len(self.down)
        is_sparse = choices.numel() <= UNSORTED_SHARE * experts
        if is_sparse and (sums := self._unsorted(x, choices, shares)) is not None:
            return sums
        x, bounds, places = self.mixture.spread(x, choices, experts)
        return self.mixture.collect(self._sorted(x, bounds), places, choices, shares, experts)

    def _unsorted(self, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor | None:
        first, second, top_k = self.gate_and_up.joined, self.down.joined, choices.shape[1]
        fused = partial(fused_product, dtype=x.dtype, experts=len(self.down))
        gated = fused(first, choices.numel(), fusion=Fusion(self.activation, top_k))
        down = fused(second, len(x), fusion=Fusion(routes_are_settled=True, summands=top_k))
        if gated is None or down is None:
            return None
        # Here, since the second product reads them without waiting for a kernel just before it.
        routes = choices.long().contiguous()
        return down(gated(x, first, routes), second, routes, shares)

    def _sorted(self, x: Tensor, bounds: Tensor) -> Tensor:
        first, second = self.gate_and_up.joined, self.down.joined
        fused = partial(fused_product, rows=len(x), dtype=x.dtype, experts=len(self.down))
        gated = fused(first, fusion=Fusion(self.activation))
        down = fused(second, fusion=Fusion(routes_are_settled=True))
        if gated is not None and down is not None:
            return down(gated(x, first, bounds), second, bounds)
        x = self.ops.gate(kernels.grouped_linear(x, self.gate_and_up, bounds), self.activation)
        return kernels.grouped_linear(x, self.down, bounds)


def fuse_mixtures(
    ops: FusedOps, dtype: torch.dtype, device: torch.device, calls: Mapping[nn.Module, Call]
) -> Counter[str]:
    """Rewires the modules of a recorded pass, and counts the stand-ins."""
    counts: Counter[str] = Counter()
    if ops.mixture is None:
        return counts
    sorts = cache(partial(_sorts_a_prompt, ops.mixture, device))
    for module, call in calls.items():
        if (router := _router(ops.mixture, module, call)) is not None:
            vars(module)["forward"] = router
            counts["FusedRouter"] += 1
        for name, child in module.named_children():
            if not (isinstance(child, PackedExperts) and sorts(child.layout.count)):
                continue
            if fused := _experts(ops, child, dtype):
                module._modules[name] = with_forward(child, fused)
                counts["FusedExperts"] += 1
    return counts


def _router(ops: MixtureOps, module: nn.Module, call: Call) -> FusedRouter | None:
    names = [name.replace("itruediv", "div") for name, _ in call.operations if name not in _CASTS]
    weights, output = list(module.parameters()), call.output
    if not (
        names in (_ROUTING, _ROUTING + _NORMALIZING)
        and (len(weights), len(call.args), len(call.kwargs), len(call.children)) == (1, 1, 0, 0)
        and isinstance(output, tuple)
        and list(map(torch.is_tensor, output)) == [True] * 3
        and weights[0].dtype == call.args[0].dtype
        and output[2].dtype == torch.long
    ):
        return None
    logits, shares, choices = output
    fused = FusedRouter(
        ops, weights[0], choices.shape[-1], names != _ROUTING, shares.dtype, module.forward
    )
    own_logits, own_shares, own_choices = fused(*call.args)
    # Experts whose scores are tied may be chosen either way.
    is_same = is_close(own_logits, logits) and is_close(own_shares, shares)
    return (
        fused
        if is_same and logits.gather(1, own_choices).equal(logits.gather(1, choices))
        else None
    )


def _sorts_a_prompt(ops: MixtureOps, device: torch.device, experts: int) -> bool:
    """Many tokens are sorted by another kernel than a trial's few."""
    tokens, top_k = _PROMPT_CHOICES
    choices = torch.arange(tokens * top_k, device=device).view(tokens, top_k) ** 2 // 7 % experts
    x = torch.arange(2.0 * tokens, device=device).view(tokens, 2)
    rows, bounds, places = ops.spread(x, choices, experts)
    ordered, order = choices.flatten().sort(stable=True)
    return (
        places.flatten().long().equal(order.argsort())
        and rows.equal(x[order // top_k])
        and bounds.long().equal(
            torch.searchsorted(ordered, torch.arange(experts + 1, device=device))
        )
    )


def _experts(ops: FusedOps, experts: PackedExperts, dtype: torch.dtype) -> FusedExperts | None:
    layout, stacks = experts.layout, experts.stacks() or {}
    module = layout.module
    is_plain = not (module.has_bias or getattr(module, "has_post_expert_norm", False))
    if ops.mixture is None or (GATE, UP) not in stacks or not (is_plain and module.is_concatenated):
        return None
    device = stacks[GATE, UP].joined.tensors[0].device
    # Far enough out to meet any clamp.
    gate = torch.linspace(-5.5, 5.5, layout.intermediate, device=device).sinh()
    up = gate.roll(layout.intermediate // 3)
    found = layout.activate(torch.cat([gate, up])[None])[0]
    alike = [torch.allclose(found, known(gate) * up, 1e-4, 1e-3) for known in ACTIVATIONS]
    if not any(alike):
        return None
    fused = FusedExperts(ops, ops.mixture, stacks[GATE, UP], alike.index(True), stacks[DOWN,])
    numbers = torch.arange(_TRIAL_TOKENS * layout.hidden, device=device).view(_TRIAL_TOKENS, -1)
    choices = (numbers[:, :2] + numbers[:, :1] // layout.hidden * 3) % layout.count
    given = numbers.sin().to(dtype), choices, (0.6 + numbers[:, :2].cos() / 2).to(dtype)
    return fused if is_close(fused(*given), experts(*given)) else None
