"""Handing an int8 tower's layers to a GPU's kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from saliq.core.replaying import Replayed
from saliq.kernels.choice import choose
from saliq.kernels.cuda.rounding import ByteRows, Prelude, rounder
from saliq.kernels.spec import MatmulSpec
from saliq.layers.linear import PackedLinear
from saliq.schemes.inputs import Int8Inputs
from saliq.schemes.weight import QuantizedWeight
from saliq.vision.int8 import Int8Linear
from saliq.vision.vila.tower import Tower, through_modules

_ZERO_POINT = 128
# By transformers' names, their places in `ACTIVATIONS`.
_FUSED_ACTIVATIONS = {"silu": 0, "gelu_pytorch_tanh": 1, "gelu_new": 1}


def use_kernels(model: nn.Module, dtype: torch.dtype) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Int8Linear) and layer.in_features % 8 == 0:
            codes = layer.weight_int8.view(torch.uint8) ^ _ZERO_POINT
            steps = layer.weight_scale[:, None]
            zeros = codes.new_full(steps.shape, _ZERO_POINT)
            bias = None if layer.bias is None else nn.Parameter(layer.bias, requires_grad=False)
            packed = PackedLinear(layer.in_features, layer.out_features, bias, dtype)
            packed.hold(QuantizedWeight(codes, steps, zeros, 8, inputs=Int8Inputs()), codes.device)
            model.set_submodule(name, packed)
    for tower in model.modules():
        if isinstance(tower, Tower) and tower.is_int8:
            fused = partial(through_fused_layers, tower.vision_model.encoder)
            vars(tower)["through_layers"] = Replayed(tower.through_layers, tower, fused)


def through_fused_layers(encoder: Any, hidden: Tensor, depth: int) -> Tensor:
    """The kernel that rounds a product's inputs also does the sum, norm or activation before it."""
    layers, addend = encoder.layers[:depth], None
    if not all(_is_fusable(layer, hidden) for layer in layers):
        return through_modules(encoder, hidden, depth)
    activation = _FUSED_ACTIVATIONS.get(encoder.config.hidden_act)
    for layer in layers:
        attention, mlp = layer.self_attn, layer.mlp
        first = _rounded(attention.q_proj, hidden, addend, layer.layer_norm1)
        queries, keys, values = (
            _product(linear, first).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, scale=attention.scale
        )
        attended = attention.out_proj(mixed.transpose(1, 2).flatten(2))
        second = _rounded(mlp.fc1, first.values, attended, layer.layer_norm2)
        hidden, wide = second.values, _product(mlp.fc1, second)
        wide = mlp.activation_fn(wide) if activation is None else wide
        addend = _product(mlp.fc2, _rounded(mlp.fc2, wide, activation=activation))
    return hidden if addend is None else hidden + addend


def _spec(linear: Any, x: Tensor) -> MatmulSpec:
    return MatmulSpec.of(linear.packed, x.shape[:-1].numel(), x.dtype)


def _is_fusable(layer: Any, hidden: Tensor) -> bool:
    attention, mlp = layer.self_attn, layer.mlp
    linears = attention.q_proj, attention.k_proj, attention.v_proj, mlp.fc1, mlp.fc2
    return all(
        type(one) is PackedLinear and choose(_spec(one, hidden)).takes_bytes for one in linears
    )


def _rounded(
    linear: PackedLinear,
    x: Tensor,
    addend: Tensor | None = None,
    norm: nn.LayerNorm | None = None,
    activation: int | None = None,
) -> ByteRows:
    prelude = Prelude(addend is not None, activation, norm is not None)
    return rounder(_spec(linear, x), prelude)(x, addend, norm)


def _product(linear: PackedLinear, rows: ByteRows) -> Tensor:
    return choose(_spec(linear, rows.values)).multiply(rows, linear.packed, linear.bias)
