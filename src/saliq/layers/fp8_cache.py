"""Attention that rounds its keys and values as an FP8 cache would. They take no less room."""

from torch import Tensor, nn

from saliq.formats.cache_scales import PARTS
from saliq.hf.cache_hooks import change_what_is_cached
from saliq.schemes.minifloat import E4M3

_HOOK = "_saliq_fp8_cache"


def _rounded(states: Tensor, scale: Tensor) -> Tensor:
    exact, scale = states.detach(), scale.to(states.device).float()
    rounded = E4M3.rounded(exact.float() / scale).mul_(scale).to(states.dtype)
    # An adapter's gradient goes through the rounding as if it were not there.
    return rounded + (states - exact) if states.requires_grad else rounded


def _round_both(attention: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    key_scale, value_scale = map(attention.get_buffer, PARTS)
    return _rounded(keys, key_scale), _rounded(values, value_scale)


def round_cache(attention: nn.Module, scales: list[Tensor]) -> None:
    for part, scale in zip(PARTS, scales, strict=True):
        attention.register_buffer(part, scale)
    vars(attention)[_HOOK] = change_what_is_cached(attention, _round_both)


def stop_rounding(model: nn.Module) -> None:
    for module in model.modules():
        if (hook := vars(module).pop(_HOOK, None)) is not None:
            hook.remove()
            for part in PARTS:
                delattr(module, part)
