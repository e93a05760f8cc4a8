"""Finding the modules that a fused op can stand in for.

Names only suggest a stand-in. It is taken if the module did nothing in a recorded pass that the
stand-in leaves out, such as a clamp that the sample never reaches, and if the two outputs agree.
Every other module keeps its own code.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from saliq.engine.cache.layout import KVLayout
from saliq.engine.runners.fused.checks import is_close
from saliq.engine.runners.fused.fused_model import Call
from saliq.engine.runners.fused.modules import (
    FloatLinear,
    FusedAttention,
    FusedBlock,
    FusedDeltaRule,
    FusedMlp,
    FusedNorm,
    MergedLinear,
    for_text,
)
from saliq.kernels.fused_ops import ACTIVATIONS, AttentionSpec, DeltaWeights, FusedOps, Norm
from saliq.layers.linear import PackedLinear

_GATES = (("gate_proj", "up_proj"), ("gate_up_proj",))
_PROJECTIONS = (("q_proj", "k_proj", "v_proj"), ("qkv_proj",))
_DELTA_INPUTS = (
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("in_proj_qkvz", "in_proj_ba"),
)
_HEAD_NORMS = ("q_norm", "k_norm")
_RESHAPING = {"view", "reshape", "transpose", "contiguous", "unsqueeze", "getitem", "size", "dim"}
_SPLITTING = {"chunk", "split", "cat"}
_ROTATING = {"mul", "add", "neg"}


class Fuser:
    """Rewires a fused model. The recorded pass must be running again.

    `last_key` gives a view of the key that it stored for its last token.
    """

    def __init__(
        self,
        ops: FusedOps,
        layout: KVLayout,
        last_key: Callable[[AttentionSpec], Tensor],
        calls: Mapping[nn.Module, Call],
        heads: Mapping[nn.Module, AttentionSpec],
        originals: Mapping[nn.Module, nn.Module],
    ) -> None:
        self._ops, self._last_key, self._calls = ops, last_key, calls
        self._dtype, self._recurrent = layout.dtype, layout.recurrent
        self._heads, self._originals = heads, originals
        self._kinds_proved: list[Any] = []
        self.fused: dict[nn.Module, Any] = {}

    def fuse(self) -> None:
        for module, call in self._calls.items():
            for propose in (
                self._float_linear,
                self._norm,
                self._mlp,
                self._attention,
                self._delta_rule,
                self._block,
            ):
                if (stand_in := propose(module, call)) is not None:
                    self.fused[module] = vars(module)["forward"] = stand_in
                    break
        for call in self._calls.values():
            children = [self.fused.get(child) for child in call.children]
            for block, after in pairwise(children):
                if isinstance(block, FusedBlock) and isinstance(after, FusedBlock | FusedNorm):
                    block.following = after.first if isinstance(after, FusedBlock) else after

    def _proved(self, module: nn.Module, variant: Any, trial: Callable[[], bool]) -> bool:
        """One trial stands for the later modules of its class that did just the same."""
        call = self._calls[module]
        kind = type(module), variant, call.operations, list(map(type, call.children))
        if kind not in self._kinds_proved:
            if not trial():
                return False
            self._kinds_proved.append(kind)
        return True

    def _float_linear(self, module: nn.Module, _: Call) -> FloatLinear | None:
        is_float = type(module) is nn.Linear
        return FloatLinear(self._ops, module.weight, module.bias) if is_float else None  # type: ignore[arg-type]

    def _norm(self, module: nn.Module, call: Call) -> FusedNorm | None:
        tensors = [*module.parameters(), *module.buffers()]
        numbers = [one for name, one in vars(module).items() if "eps" in name]
        if len(tensors) != 1 or len(numbers) != 1 or not isinstance(numbers[0], float):
            return None
        weight, x = tensors[0], _only_input(call)
        if x is None or weight.shape != x.shape[-1:] or not weight.is_contiguous():
            return None
        if not weight.dtype == x.dtype == self._dtype:
            return None
        for offset in (0.0, 1.0):
            fused = FusedNorm(self._ops, Norm(weight, numbers[0], offset))
            if self._proved(module, offset, lambda f=fused: _is_that_norm(module, f)):  # type: ignore[misc]
                return fused
        return None

    def _mlp(self, module: nn.Module, call: Call) -> FusedMlp | None:
        names, x = _first_present(module, _GATES, "down_proj"), _only_input(call)
        if names is None or x is None or not _does_only(module, call, {"mul", "chunk"}):
            return None
        linears: list[Any] = [module.get_submodule(name) for name in (*names, "down_proj")]
        others = [child for child in call.children if child not in linears]
        activation = _activation(others[0], x.device) if len(others) == 1 else None
        if activation is None or _outputs(linears[:-1]) != 2 * linears[-1].in_features:
            return None
        fused = FusedMlp(self._ops, self._merged(linears[:-1]), activation, linears[-1].forward)
        is_same = self._proved(module, activation, lambda: is_close(fused(x), call.output))
        return fused if is_same else None

    def _attention(self, module: nn.Module, call: Call) -> FusedAttention | None:
        names, heads = _first_present(module, _PROJECTIONS, "o_proj"), self._heads.get(module)
        if names is None or heads is None or len(call.args) > 1:
            return None
        linears = [module.get_submodule(name) for name in (*names, "o_proj")]
        called = ((name, one) for name, one in module.named_children() if one in call.children)
        norms = {name: one for name, one in called if name in _HEAD_NORMS}
        kept = {name: _head_norm(self.fused.get(one), heads) for name, one in norms.items()}
        rotates = any(name == "neg" for name, _ in call.operations)
        is_gated = any(name == "sigmoid" for name, _ in call.operations)
        if not (
            _does_only(module, call, _RESHAPING | _SPLITTING | _ROTATING | {"sigmoid"})
            and len(call.children) == len(linears) + len(norms)
            and all(kept.values())
            and _outputs(linears[:-1])
            == ((1 + is_gated) * heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
            and (not rotates or self._can_rotate(call, heads))
        ):
            return None
        heads = replace(heads, query_norm=kept.get("q_norm"), key_norm=kept.get("k_norm"))
        qkv = self._merged(linears[:-1])
        fused = FusedAttention(qkv, heads, rotates, linears[-1].forward, is_gated)
        return fused if self._proved(module, None, lambda: self._attends(fused, call)) else None

    def _delta_rule(self, module: Any, call: Call) -> FusedDeltaRule | None:
        names = _first_present(module, _DELTA_INPUTS, "out_proj")
        if names is None or not self._recurrent:
            return None
        tensors = module.conv1d.weight, module.A_log, module.dt_bias, module.norm.weight
        linears = [module.get_submodule(name) for name in (*names, "out_proj")]
        own = {id(one) for linear in linears for one in linear.parameters()}
        spec = self._recurrent[module.layer_idx]
        if not (
            {*map(id, module.parameters())} == own | {*map(id, tensors)}
            and all(one.dtype == self._dtype and one.is_contiguous() for one in tensors)
            and module.conv1d.weight.shape[2] == spec.taps
        ):
            return None
        half = len(names) // 2
        weights = DeltaWeights(*tensors, module.norm.variance_epsilon, is_interleaved=half == 1)
        wide, narrow = self._merged(linears[:half]), self._merged(linears[half:-1])
        fused = FusedDeltaRule(wide, narrow, spec, weights, linears[-1].forward)

        def trial() -> bool:
            return is_close(fused(*call.args, **call.kwargs), call.output)

        return fused if self._proved(module, None, trial) else None

    def _can_rotate(self, call: Call, heads: AttentionSpec) -> bool:
        rotation, x = call.kwargs.get("position_embeddings"), self._calls[call.children[0]].args[0]
        if not (isinstance(rotation, tuple) and list(map(type, rotation)) == [Tensor, Tensor]):
            return False
        return all(
            part.dtype == self._dtype
            and part.shape == (*x.shape[:2], rotation[0].shape[-1])
            and part.shape[-1] in range(2, heads.head_dim + 1, 2)
            for part in for_text(rotation)
        )

    def _attends(self, fused: FusedAttention, call: Call) -> bool:
        """Keys are compared too, since a wrong rotation can be slight in the output."""
        keys = self._last_key(fused.heads)
        expected = keys.clone()
        output, _none = fused(*call.args, **call.kwargs)
        is_pair = isinstance(call.output, tuple) and len(call.output) == 2
        return is_pair and is_close(output, call.output[0]) and is_close(keys, expected)

    def _block(self, module: nn.Module, call: Call) -> FusedBlock | None:
        parts = [self.fused.get(child) for child in call.children[:3]]
        kinds = [[FusedNorm, mixer, FusedNorm] for mixer in (FusedAttention, FusedDeltaRule)]
        if len(call.children) != 4 or list(map(type, parts)) not in kinds:
            return None
        mlp, attention = call.children[3], self._calls[call.children[1]]
        x = _only_input(self._calls[mlp]) if mlp in self._calls else None
        if not (
            x is not None
            and _is_like(self._calls[mlp].output, x)
            and [name for name, _ in call.operations] == ["add", "add"]
            and (
                isinstance(parts[1], FusedDeltaRule)
                or ("position_embeddings" in call.kwargs)
                == ("position_embeddings" in attention.kwargs)
            )
        ):
            return None
        first, mixer, second = parts
        fused = FusedBlock(first, mixer, second, mlp.forward)  # type: ignore[arg-type]

        def trial() -> bool:
            return is_close(fused(*call.args, **call.kwargs), call.output)

        return fused if self._proved(module, None, trial) else None

    def _merged(self, linears: list[Any]) -> MergedLinear:
        return MergedLinear(linears, [self._originals[linear] for linear in linears])


def has_delta_rule(model: nn.Module) -> bool:
    return any(_first_present(module, _DELTA_INPUTS, "out_proj") for module in model.modules())


def _only_input(call: Call) -> Tensor | None:
    is_alone = len(call.args) == 1 and not call.kwargs and isinstance(call.args[0], Tensor)
    return call.args[0] if is_alone else None


def _is_like(value: Any, x: Tensor) -> bool:
    return isinstance(value, Tensor) and (value.shape, value.dtype) == (x.shape, x.dtype)


def _outputs(linears: Iterable[Any]) -> int:
    return sum(linear.out_features for linear in linears)


def _first_present(
    module: nn.Module, choices: Iterable[tuple[str, ...]], last: str
) -> tuple[str, ...] | None:
    def is_linear(name: str) -> bool:
        return type(module._modules.get(name)) in (nn.Linear, PackedLinear)

    return next((names for names in choices if all(map(is_linear, (*names, last)))), None)


def _does_only(module: nn.Module, call: Call, allowed: set[str]) -> bool:
    """A factor or a parameter of its own might be too near 1 for the sample to show."""
    return not list(module.parameters(recurse=False)) and all(
        name in allowed and float not in map(type, given) for name, given in call.operations
    )


def _head_norm(fused: Any, heads: AttentionSpec) -> Norm | None:
    fits = isinstance(fused, FusedNorm) and len(fused.norm.weight) == heads.head_dim
    return fused.norm if fits else None


def _activation(module: nn.Module, device: torch.device) -> int | None:
    if module.state_dict():
        return None
    x = torch.linspace(-5.5, 5.5, 101, device=device).sinh()
    found = module(x)
    alike = (torch.allclose(found, known(x), 1e-5, 1e-5) for known in ACTIVATIONS)
    return next((index for index, is_alike in enumerate(alike) if is_alike), None)


def _is_that_norm(module: nn.Module, fused: FusedNorm) -> bool:
    """The rows have a mean, unequal halves, and a size at which epsilon counts.

    The weight is a made-up one, since a large one would hide whether 1 is added to it.
    """
    weight, epsilon = fused.norm.weight, fused.norm.epsilon
    ramp = torch.linspace(-0.5, 2, len(weight), device=weight.device)
    x = torch.stack([ramp, ramp.flip(0) * epsilon**0.5])[None].to(weight.dtype)
    made_up = ramp.cos().to(weight.dtype)
    own: tuple[Any, Any] = module._parameters, module._buffers
    for name, table in zip(("_parameters", "_buffers"), own, strict=True):
        vars(module)[name] = {key: None if one is None else made_up for key, one in table.items()}
    try:
        expected = module(x)
    finally:
        vars(module)["_parameters"], vars(module)["_buffers"] = own
    return is_close(FusedNorm(fused.ops, replace(fused.norm, weight=made_up))(x), expected)
