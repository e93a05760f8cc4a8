"""Rounding a product's inputs as its scheme says, in one pass."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from saliq.schemes.inputs import InputScheme, Int8Inputs, Mxfp4Inputs, Nvfp4Inputs

_INT8, _FP8, _NVFP4, _MXFP4 = map(tl.constexpr, range(4))
_KINDS = {Int8Inputs: _INT8, Nvfp4Inputs: _NVFP4, Mxfp4Inputs: _MXFP4}
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
# Adding this drops a number's fraction.
_WHOLE = tl.constexpr(1.5 * 2**23)
_GROUPED_INPUTS = 2048


@triton.jit
def _octave(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _with_mantissa(values: tl.tensor, BITS: tl.constexpr, LEAST: tl.constexpr) -> tl.tensor:
    large = tl.maximum(_octave(values), LEAST) * (3.0 * (1 << 22 - BITS))
    return (values + large) - large


@triton.jit
def _clamped(values: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.clamp(values, -LARGEST, LARGEST, tl.PropagateNan.ALL)


@triton.jit
def _steps(peaks: tl.tensor, global_scale: float, KIND: tl.constexpr) -> tl.tensor:
    if KIND == _INT8:
        steps = tl.div_rn(peaks, 127.5)
    elif KIND == _FP8:
        steps = tl.div_rn(peaks, 448.0)
    elif KIND == _MXFP4:
        steps = _octave(_with_mantissa(peaks, 1, 0.0)) * 0.25
    else:
        relative = _clamped(tl.div_rn(peaks, 6.0) * global_scale, 448.0)
        steps = tl.div_rn(_with_mantissa(relative, 3, 0.015625), global_scale)
    return tl.maximum(steps, _TINY)


@triton.jit
def _round(
    x: tl.tensor,
    out: tl.tensor,
    width: int,
    global_scale: float,
    KIND: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    row = tl.program_id(0).to(tl.int64)
    inputs = tl.program_id(1) * (GROUPS * GROUP) + tl.arange(0, GROUPS * GROUP)
    values = tl.load(x + row * width + inputs, inputs < width, 0.0)
    values = values.reshape(GROUPS, GROUP).to(tl.float32)
    # A maximum passes over NaN, and integer levels could not show it.
    sizes = tl.where(values == values, tl.abs(values), float("inf"))
    steps = _steps(tl.max(sizes, 1), global_scale, KIND)[:, None]
    levels = tl.div_rn(values, tl.broadcast_to(steps, (GROUPS, GROUP)))
    if KIND == _INT8:
        levels = tl.minimum((levels + _WHOLE) - _WHOLE, 127.0)
    elif KIND == _FP8:
        levels = _with_mantissa(_clamped(levels, 448.0), 3, 0.015625)
    else:
        levels = _with_mantissa(_clamped(levels, 6.0), 1, 1.0)
    tl.store(out + row * width + inputs, (levels * steps).reshape(GROUPS * GROUP), inputs < width)


@functools.cache
def _options(device: torch.device) -> dict[str, Any]:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    overlaps = is_nvidia and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"OVERLAPS": overlaps} | ({"launch_pdl": True} if overlaps else {})


def rounded(scheme: InputScheme, x: Tensor) -> Tensor:
    width, out = x.shape[-1], x.new_empty(x.shape)
    group = scheme.group_width(width)
    groups = 1 if group == width else max(_GROUPED_INPUTS // group, 1)
    group = triton.next_power_of_2(group)
    grid = (x.numel() // width, triton.cdiv(width, groups * group))
    with torch.cuda.device_of(x):
        _round[grid](
            x.contiguous(), out, width, scheme.global_scale or 1.0,
            _KINDS.get(type(scheme), _FP8), groups, group,
            num_warps=min(max(groups * group // 512, 1), 16), **_options(x.device),
        )  # fmt: skip
    return out
