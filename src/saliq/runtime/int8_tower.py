"""Handing an int8 tower's layers to a GPU's kernels."""

import torch
from torch import nn

from saliq.core.replaying import Replayed
from saliq.layers.linear import PackedLinear
from saliq.schemes.inputs import Int8Inputs
from saliq.schemes.weight import QuantizedWeight
from saliq.vision.int8 import Int8Linear
from saliq.vision.vila.tower import Tower

_ZERO_POINT = 128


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
            vars(tower)["through_layers"] = Replayed(tower.through_layers, tower)
