"""Plain rounding of a model in memory, to float weights or to packed layers."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from awq._arguments import logger, scheme_of, scheme_of_config
from awq._rounding import round_to_nearest
from awq.quantize.pre_quant import get_blocks, get_named_linears
from awq.quantize.qmodule import ScaledActivation, WQLinear
from saliq.core.devices import resolve_device
from saliq.core.errors import ModelError, SettingsError
from saliq.formats import awq_gemm
from saliq.formats.activation_scales import expected_scales
from saliq.formats.registry import LAYOUTS
from saliq.hf.experts import DOWN, Experts, is_experts
from saliq.hf.linears import linear_shape, oriented
from saliq.schemes.integer import IntegerScheme

# llm-awq's loader wants an activation's divisor in these families, and refuses one in others.
_WITH_DIVISORS = ("bloom", "falcon", "gpt_bigcode", "gpt_neox", "mpt")


class AwqQuantizer:
    """The default of AutoAWQ's `quantizer_cls`. Scripts subclass it, but saliq's recipe runs."""


@torch.no_grad()
def pseudo_quantize_tensor(
    w: Tensor,
    n_bit: int = 8,
    zero_point: bool = True,
    q_group_size: int = -1,
    inplace: bool = False,
    get_scale_zp: bool = False,
) -> Any:
    """`w` on its grid, and if asked the grid's steps and zero points `[out, groups]`."""
    scheme = scheme_of(n_bit, zero_point, q_group_size)
    weight = round_to_nearest(w.reshape(-1, w.shape[-1]), scheme)
    rounded = weight.dequantize().to(w.dtype).view(w.shape)
    rounded = w.copy_(rounded) if inplace else rounded
    if not get_scale_zp:
        return rounded
    return rounded, weight.steps.view(len(w), -1), weight.zeros.to(w.dtype).view(len(w), -1)


def _block_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    inside = set(get_blocks(model).modules())
    return ((name, module) for name, module in model.named_modules() if module in inside)


def _block_linears(model: nn.Module) -> dict[str, nn.Module]:
    inside = set(get_blocks(model).modules())
    return {name: m for name, m in get_named_linears(model).items() if m in inside}


def _matrices(model: nn.Module) -> dict[str, Tensor]:
    """Views `[out, in]` of every weight in the blocks, each expert's among them."""
    found = {n: oriented(m, m.get_parameter("weight")) for n, m in _block_linears(model).items()}
    for name, module in _block_modules(model):
        if is_experts(module):
            experts = Experts.of(module)
            for stack in (experts.first, DOWN):
                matrices = experts.oriented(module.get_parameter(stack))
                found |= {f"{name}.{index}.{stack}": m for index, m in enumerate(matrices)}
    return found


def _check(weights: dict[str, Tensor], scheme: IntegerScheme, needs_values: bool = True) -> None:
    """Before anything is changed."""
    for name, weight in weights.items():
        if (inputs := weight.shape[1]) % scheme.group_width(inputs):
            raise SettingsError(
                f"The group size {scheme.group_size} does not divide the {inputs} inputs of {name}."
            )
        if needs_values and weight.is_meta:
            raise ModelError(f"{name} is offloaded and cannot be changed. Load with no device_map.")
        if needs_values and not weight.isfinite().all():
            raise ModelError(f"The weight of {name} holds NaN or infinite values.")


def _require_some(weights: Collection[str]) -> None:
    if not weights:
        raise ModelError("The model's blocks hold no float linear layer to quantize.")


@torch.no_grad()
def round_blocks(model: nn.Module, scheme: IntegerScheme) -> None:
    weights, device = _matrices(model), resolve_device(None)
    _check(weights, scheme)
    for weight in weights.values():
        weight.copy_(round_to_nearest(weight.to(device), scheme).dequantize())


def check_rounding(model: nn.Module, scheme: IntegerScheme) -> None:
    """As far as shapes tell."""
    _require_some(weights := _matrices(model))
    _check(weights, scheme, needs_values=False)


def pseudo_quantize_model_weight(model: nn.Module, w_bit: int, q_config: dict[str, Any]) -> None:
    check_rounding(model, scheme := scheme_of_config(w_bit, q_config))
    round_blocks(model, scheme)


def _add_unit_divisors(model: nn.Module, linears: dict[str, nn.Module]) -> None:
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in _WITH_DIVISORS or not linears:
        return
    like = next(iter(linears.values())).get_parameter("weight")
    outputs = {name: linear_shape(linear)[0] for name, linear in linears.items()}
    for key, count in expected_scales(model_type, outputs).items():
        name = key.removesuffix(".scales")
        if not isinstance(activation := model.get_submodule(name), ScaledActivation):
            model.set_submodule(name, ScaledActivation(activation, like.new_ones(count)))


@torch.no_grad()
def pack_blocks(model: nn.Module, scheme: IntegerScheme, init_only: bool = False) -> list[str]:
    """Returns the modules that stay float."""
    linears = _block_linears(model)
    weights = {name: oriented(m, m.get_parameter("weight")) for name, m in linears.items()}
    _check(weights, scheme, needs_values=not init_only)
    _add_unit_divisors(model, linears)
    floats = [name for name, module in _block_modules(model) if is_experts(module)]
    for name in list(linears):
        linear, weight = linears.pop(name), weights.pop(name)  # So that each is freed in turn.
        if LAYOUTS[WQLinear.format].obstacle(*linear_shape(linear), scheme.at(awq_gemm.BITS)):
            floats.append(name)
            continue
        layer = WQLinear.from_linear(linear, scheme.bits, scheme.group_size, init_only=True)
        if not init_only:
            rounded = round_to_nearest(weight.to(resolve_device(None)), scheme)
            layer.fill(rounded, getattr(linear, "bias", None))
        model.set_submodule(name, layer)
    return floats


def real_quantize_model_weight(
    model: nn.Module, w_bit: int, q_config: dict[str, Any], init_only: bool = False
) -> None:
    """Replace the blocks' linears with `WQLinear`s, which are left empty if `init_only`."""
    scheme = scheme_of_config(w_bit, q_config)
    if w_bit > awq_gemm.BITS:
        raise SettingsError(f"Real quantization packs at most 4 bits, not {w_bit}.")
    _require_some(_block_linears(model))
    if floats := pack_blocks(model, scheme, init_only):
        logger.warning(
            "llm-awq's layout cannot hold %d module(s), such as %s, so they stay float. "
            "`saliq quantize` packs experts and more shapes.",
            len(floats),
            floats[0],
        )
