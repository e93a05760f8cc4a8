"""The inner loops in Triton. A program owns a tile of outputs."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from saliq.core.devices import has_fast_bfloat16
from saliq.schemes.base import Scheme
from saliq.schemes.ggml import NONLINEAR_LEVELS
from saliq.solver import stacks
from saliq.solver.loops import reference

NAME = "triton"
SWEEP_WIDTH = 128
can_refine = reference.can_refine
_TILE = _PART = 128
_REFIT_TILE = 32
_SWEEP_ROWS = _SWEEP_TILE = 16
_TABLE = tl.constexpr(NONLINEAR_LEVELS)


def kind_of(scheme: Scheme) -> tuple[int, int, int]:
    """The largest code, or a minifloat's largest level; then its mantissa and least exponent.

    Integers have the mantissa 0, or -1 if their zero points are fractions. The nonlinear levels
    have -2.
    """
    if scheme.table:
        assert scheme.table == NONLINEAR_LEVELS
        return scheme.max_code, -2, 0
    if (kind := scheme.elements) is None:
        return scheme.max_code, -1 if scheme.zero_dtype.is_floating_point else 0, 0
    return int(kind.largest), kind.mantissa, kind.least_exponent


@triton.jit
def _octave(values: tl.tensor, LEAST_EXPONENT: tl.constexpr) -> tl.tensor:
    """The bits of the power of two at which each octave begins. Subnormals share the lowest."""
    own = values.to(tl.int32, bitcast=True) & 0x7F800000
    return tl.maximum(own, (127 + LEAST_EXPONENT) << 23)


@triton.jit
def nearest_levels(
    in_steps: tl.tensor,
    zero: tl.tensor,
    LARGEST: tl.constexpr,
    MANTISSA: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
) -> tl.tensor:
    # Adding 1.5 * 2**23 drops the fraction, rounding half to even on every backend.
    if MANTISSA == 0:
        clamped = tl.minimum(tl.maximum(in_steps, -zero), LARGEST - zero)
        levels = (clamped + 12582912.0) - 12582912.0
    elif MANTISSA == -2:
        levels = tl.zeros_like(in_steps) + _TABLE[0]
        for j in tl.static_range(1, 16):
            levels = tl.where(in_steps > (_TABLE[j - 1] + _TABLE[j]) / 2, 1.0 * _TABLE[j], levels)
    elif MANTISSA < 0:
        clamped = tl.minimum(tl.maximum(in_steps + zero, 0.0), 1.0 * LARGEST)
        levels = ((clamped + 12582912.0) - 12582912.0) - zero
    else:
        clamped = tl.minimum(tl.maximum(in_steps, -1.0 * LARGEST), 1.0 * LARGEST)
        start = _octave(clamped, LEAST_EXPONENT).to(tl.float32, bitcast=True)
        large = start * (12582912.0 / (1 << MANTISSA))
        levels = (clamped + large) - large
    return levels


@triton.jit
def _codes(
    levels: tl.tensor,
    zero: tl.tensor,
    SIGN: tl.constexpr,
    MANTISSA: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
) -> tl.tensor:
    if MANTISSA == 0:
        codes = (levels + zero).to(tl.uint8)
    elif MANTISSA == -2:
        codes = tl.zeros_like(levels).to(tl.uint8)
        for j in tl.static_range(1, 16):
            codes += (levels >= _TABLE[j]).to(tl.uint8)
    elif MANTISSA < 0:
        codes = (levels + zero + 0.5).to(tl.uint8)
    else:
        start = _octave(levels, LEAST_EXPONENT)
        exponent = (start >> 23) - (127 + LEAST_EXPONENT)
        within = tl.div_rn(tl.abs(levels), start.to(tl.float32, bitcast=True)) * (1 << MANTISSA)
        whole = tl.where(levels < 0, SIGN, 0) + (exponent << MANTISSA) + within.to(tl.int32)
        codes = whole.to(tl.uint8)
    return codes


@triton.jit(do_not_specialize=["candidates", "width"])
def _extremes(
    weight: tl.tensor,
    scales: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    candidates: int,
    width: int,
    n: int,
    CANDIDATES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    outputs = tl.program_id(0) * TILE + tl.arange(0, TILE)
    group = tl.program_id(1).to(tl.int64)
    cells = tl.arange(0, CANDIDATES) * tl.num_programs(1) + group
    tried = tl.arange(0, CANDIDATES) < candidates
    low = tl.zeros((CANDIDATES, TILE), tl.float32)
    high = tl.zeros((CANDIDATES, TILE), tl.float32)
    for k in range(width):
        row = tl.load(weight + (group * width + k) * n + outputs, outputs < n, 0.0)
        scaled = tl.load(scales + cells * width + k, tried, 0.0)[:, None] * row[None, :]
        low = tl.minimum(low, scaled)
        high = tl.maximum(high, scaled)
    places = cells[:, None] * n + outputs[None, :]
    inside = tried[:, None] & (outputs < n)[None, :]
    tl.store(lows + places, low, inside)
    tl.store(highs + places, high, inside)


@triton.jit(do_not_specialize=["width"])
def _residual(
    weight: tl.tensor,
    steps: tl.tensor,
    zeros: tl.tensor,
    result: tl.tensor,
    width: int,
    n: int,
    LARGEST: tl.constexpr,
    MANTISSA: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    k = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = outputs < n
    step = tl.load(steps + k // width * n + outputs, inside, 1.0)
    zero = tl.load(zeros + k // width * n + outputs, inside, 0.0)
    value = tl.load(weight + k * n + outputs, inside, 0.0)
    miss = value - step * nearest_levels(
        tl.div_rn(value, step), zero, LARGEST, MANTISSA, LEAST_EXPONENT
    )
    tl.store(result + k * n + outputs, miss, inside)


@triton.jit(do_not_specialize=["candidates", "width"])
def _weighted_errors(
    weight: tl.tensor,
    importance: tl.tensor,
    steps: tl.tensor,
    zeros: tl.tensor,
    errors: tl.tensor,
    candidates: int,
    width: int,
    n: int,
    LARGEST: tl.constexpr,
    MANTISSA: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    CANDIDATES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    outputs = tl.program_id(0) * TILE + tl.arange(0, TILE)
    group = tl.program_id(1).to(tl.int64)
    tried = tl.program_id(2) * CANDIDATES + tl.arange(0, CANDIDATES)
    places = (tried * tl.num_programs(1) + group)[:, None] * n + outputs[None, :]
    inside = (tried < candidates)[:, None] & (outputs < n)[None, :]
    step = tl.load(steps + places, inside, 1.0)
    zero = tl.load(zeros + places, inside, 0.0)
    inverse = 1.0 / step
    total = tl.zeros((CANDIDATES, TILE), tl.float32)
    for k in range(width):
        row = tl.load(weight + (group * width + k) * n + outputs, outputs < n, 0.0)
        in_steps = row[None, :] * inverse
        miss = in_steps - nearest_levels(in_steps, zero, LARGEST, MANTISSA, LEAST_EXPONENT)
        total += tl.load(importance + group * width + k) * miss * miss
    tl.store(errors + places, total * step * step, inside)


@triton.jit(do_not_specialize=["width", "diagonal_stride"])
def _refit(
    pulls: tl.tensor,
    levels: tl.tensor,
    responses: tl.tensor,
    diagonal: tl.tensor,
    steps: tl.tensor,
    errors: tl.tensor,
    layer_stride: int,
    diagonal_stride: int,
    step_stride: int,
    width: int,
    n: int,
    least: float,
    most: float,
    DROPPED: tl.constexpr,
    IS_HALF: tl.constexpr,
    REFITS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    layer = tl.program_id(1).to(tl.int64)
    pulls += layer * width * n
    levels += layer * layer_stride
    responses += layer * layer_stride
    errors += layer * layer_stride
    diagonal += layer * diagonal_stride
    steps += layer * step_stride
    outputs = tl.program_id(0) * TILE + tl.arange(0, TILE)
    gain = tl.zeros((TILE,), tl.float32)
    cost = tl.zeros((TILE,), tl.float32)
    for start in range(0, width, ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        places = rows[:, None] * n + outputs[None, :]
        inside = (rows < width)[:, None] & (outputs < n)[None, :]
        level = tl.load(levels + places, inside, 0.0)
        gain += tl.sum(level * tl.load(pulls + places, inside, 0.0), 0)
        cost += tl.sum(level * tl.load(responses + places, inside, 0.0), 0)
    step = tl.load(steps + outputs, outputs < n, 1.0)
    refitted = tl.minimum(tl.maximum(step + gain / tl.maximum(cost, 1e-30), least), most)
    if DROPPED > 0:  # Of the mantissa's bits. Older GPUs lack the types that have so few.
        pattern = refitted.to(tl.int32, bitcast=True)
        pattern += (1 << (DROPPED - 1)) - 1 + ((pattern >> DROPPED) & 1)
        refitted = (pattern >> DROPPED << DROPPED).to(tl.float32, bitcast=True)
    if IS_HALF:
        refitted = refitted.to(tl.float16).to(tl.float32)
    if not REFITS:
        refitted = step
    change = (refitted - step)[None, :]
    tl.debug_barrier()  # Every warp has read the old steps.
    tl.store(steps + outputs, refitted, outputs < n)
    for start in range(0, width, ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        places = rows[:, None] * n + outputs[None, :]
        inside = (rows < width)[:, None] & (outputs < n)[None, :]
        level = tl.load(levels + places, inside, 0.0)
        error = tl.load(errors + places, inside, 0.0) - level * change
        pull = (
            tl.load(pulls + places, inside, 0.0) - tl.load(responses + places, inside, 0.0) * change
        )
        rounded = level * refitted[None, :]
        target = rounded + pull / tl.load(diagonal + rows, rows < width, 1.0)[:, None]
        tl.store(errors + places, error, inside)
        tl.store(pulls + places, target, inside)
        tl.store(levels + places, rounded, inside)


@triton.jit(
    do_not_specialize=[
        "inputs",
        "group_stride",
        "coupling_stride",
        "coupling_row",
        "coupling_column",
    ]
)
def _sweep(
    targets: tl.tensor,
    anchors: tl.tensor,
    coupling: tl.tensor,
    steps: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    codes: tl.tensor,
    target_stride: int,
    anchor_stride: int,
    grid_stride: int,
    code_stride: int,
    inputs: int,
    group_stride: int,
    coupling_stride: int,
    coupling_row: int,
    coupling_column: int,
    n: int,
    LARGEST: tl.constexpr,
    MANTISSA: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    SIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    layer = tl.program_id(1).to(tl.int64)
    targets += layer * target_stride
    anchors += layer * anchor_stride
    coupling += layer * coupling_stride
    steps += layer * grid_stride
    zeros += layer * grid_stride
    groups += layer * group_stride
    codes += layer * code_stride
    outputs = (tl.program_id(0) * TILE + tl.arange(0, TILE))[None, :]
    local = tl.arange(0, ROWS)
    for start in range(0, inputs, ROWS):
        rows = (start + local)[:, None]
        places, inside = rows * n + outputs, (rows < inputs) & (outputs < n)
        cells = tl.load(groups + rows, rows < inputs, 0) * n + outputs
        step = tl.load(steps + cells, inside, 1.0)
        zero = tl.load(zeros + cells, inside, 0.0)
        anchor = tl.load(anchors + places, inside, 0.0)
        moved = tl.load(targets + places, inside, 0.0)
        pulls = coupling + rows * coupling_row
        for first in range(0, start, ROWS):
            earlier = first + local
            pull = tl.load(pulls + earlier[None, :] * coupling_column, rows < inputs, 0.0)
            missed = tl.load(targets + earlier[:, None] * n + outputs, outputs < n, 0.0)
            moved = tl.dot(pull, missed, moved, input_precision=PRECISION)
        # Inputs are strictly sequential, so this chain stores nothing, and all its loads go first.
        inverse = 1.0 / step
        for k in tl.static_range(ROWS - 1):
            misses = (
                anchor
                - nearest_levels(moved * inverse, zero, LARGEST, MANTISSA, LEAST_EXPONENT) * step
            )
            miss = tl.sum(tl.where(local[:, None] == k, misses, 0.0), 0)
            is_later = (local[:, None] > k) & (rows < inputs)
            moved += tl.load(pulls + (start + k) * coupling_column, is_later, 0.0) * miss[None, :]
        chosen = nearest_levels(moved * inverse, zero, LARGEST, MANTISSA, LEAST_EXPONENT)
        tl.debug_barrier()  # Every thread has read its targets.
        tl.store(codes + places, _codes(chosen, zero, SIGN, MANTISSA, LEAST_EXPONENT), inside)
        tl.store(targets + places, anchor - chosen * step, inside)
        tl.debug_barrier()  # Other threads read these misses.


def _parts(width: int) -> int:
    """A program goes through a group's inputs one by one, so a wide group is shared out."""
    return width // _PART if width % _PART == 0 else 1


def extremes(weight: Tensor, scales: Tensor, width: int) -> tuple[Tensor, Tensor]:
    if (parts := _parts(width)) > 1:
        lows, highs = (ends.unflatten(1, (-1, parts)) for ends in extremes(weight, scales, _PART))
        return lows.amin(2), highs.amax(2)
    inputs, outputs = weight.shape
    count, groups = len(scales), inputs // width
    lows, highs = (weight.new_empty(count, groups, outputs) for _ in range(2))
    tensors = weight.contiguous(), scales.contiguous()
    _extremes[triton.cdiv(outputs, _TILE), groups](
        *tensors, lows, highs, count, width, outputs, triton.next_power_of_2(count), _TILE
    )
    return lows, highs


def residual(weight: Tensor, steps: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    inputs, outputs = weight.shape
    result = weight.new_empty(weight.shape)
    tensors = weight.contiguous(), steps.contiguous(), zeros.contiguous()
    tile = 8 * _TILE
    _residual[inputs, triton.cdiv(outputs, tile)](
        *tensors, result, inputs // len(steps), outputs, *kind_of(scheme), tile
    )
    return result


def weighted_errors(
    weight: Tensor, importance: Tensor, steps: Tensor, zeros: Tensor, scheme: Scheme
) -> Tensor:
    count, groups, outputs = steps.shape
    if (parts := _parts(len(weight) // groups)) > 1:
        steps, zeros = (
            t[:, :, None].expand(-1, -1, parts, -1).flatten(1, 2) for t in (steps, zeros)
        )
        errors = weighted_errors(weight, importance, steps, zeros, scheme)
        return errors.unflatten(1, (groups, parts)).sum(2)
    errors = steps.new_empty(steps.shape)
    tensors = [tensor.contiguous() for tensor in (weight, importance, steps, zeros)]
    at_once = 8
    _weighted_errors[triton.cdiv(outputs, _TILE), groups, triton.cdiv(count, at_once)](
        *tensors, errors, count, len(weight) // groups, outputs, *kind_of(scheme), at_once, _TILE
    )
    return errors


def refit(
    pulls: Tensor,
    levels: Tensor,
    responses: Tensor,
    diagonal: Tensor,
    step: Tensor,
    errors: Tensor,
    scheme: Scheme,
) -> None:
    *stack, width, outputs = pulls.shape
    tensors = pulls, levels, responses, diagonal, step, errors
    (layer_stride,) = set(map(stacks.layer_stride, (levels, responses, errors)))
    assert pulls.is_contiguous() and diagonal.stride(-1) == step.stride(-1) == 1
    strides = layer_stride, *((diagonal.stride(0), step.stride(0)) if stack else (0, 0))
    kind = scheme.step_type
    storable = kind.least, kind.most, kind.dropped_bits, kind.is_half, scheme.refits_steps
    _refit[triton.cdiv(outputs, _REFIT_TILE), math.prod(stack)](
        *tensors, *strides, width, outputs, *storable, 64, _REFIT_TILE
    )


@functools.cache
def _exact_products(device: torch.device) -> str:
    """Three TF32 products are nearly as exact as one in float32, and faster."""
    has_tf32 = device.type == "cuda" and not torch.version.hip and has_fast_bfloat16(device)
    return "tf32x3" if has_tf32 else "ieee"


def sweep(
    targets: Tensor,
    anchors: Tensor,
    coupling: Tensor,
    steps: Tensor,
    zeros: Tensor,
    groups: Tensor,
    codes: Tensor,
    scheme: Scheme,
) -> None:
    *stack, inputs, outputs = targets.shape
    assert inputs <= SWEEP_WIDTH and groups.dtype == torch.int64 and groups.stride(-1) == 1
    steps, zeros = steps.contiguous(), zeros.contiguous()
    tensors = targets, anchors, coupling, steps, zeros, groups, codes
    strides = map(stacks.layer_stride, (targets, anchors, steps, codes))
    walk = (groups.stride(0), *coupling.stride()) if stack else (0, 0, *coupling.stride())
    sizes = _exact_products(targets.device), _SWEEP_ROWS, _SWEEP_TILE
    # One warp to a program: its threads never wait for each other.
    _sweep[triton.cdiv(outputs, _SWEEP_TILE), math.prod(stack)](
        *tensors,
        *strides,
        inputs,
        *walk,
        outputs,
        *kind_of(scheme),
        scheme.middle_code,
        *sizes,
        num_warps=1,
        num_stages=1,
    )
