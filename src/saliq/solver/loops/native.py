"""The inner loops in C, for CPUs."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from saliq.core.native import load_library, run_split
from saliq.schemes.base import Scheme
from saliq.solver import stacks
from saliq.solver.loops import reference

NAME = "c"
_SOURCE = Path(__file__).with_suffix(".c")
# Both as in the C source.
SWEEP_WIDTH = 64
_TILE = 64


def is_available() -> bool:
    return load_library(_SOURCE) is not None


def _defines(scheme: Scheme | None) -> list[str]:
    if scheme and scheme.table:
        return [f"TABLE={','.join(map(str, scheme.table))}"]
    if scheme is None or (kind := scheme.elements) is None:
        return ["FRACTIONS=1"] if scheme and scheme.zero_dtype.is_floating_point else []
    return [
        f"BITS={kind.bits}",
        f"MANTISSA={kind.mantissa}",
        f"LEAST_EXPONENT={kind.least_exponent}",
    ]


def _call(name: str, scheme: Scheme | None, outputs: int, *arguments: Tensor | int) -> None:
    function = getattr(load_library(_SOURCE, *_defines(scheme)), name)
    converted = [
        ctypes.c_void_p(value.data_ptr()) if isinstance(value, Tensor) else ctypes.c_int64(value)
        for value in (*arguments, outputs)
    ]
    run_split(
        lambda start, stop: function(*converted, ctypes.c_int64(start), ctypes.c_int64(stop)),
        outputs,
        _TILE,
    )


def extremes(weight: Tensor, scales: Tensor, width: int) -> tuple[Tensor, Tensor]:
    inputs, outputs = weight.shape
    lows, highs = torch.empty(2, len(scales), inputs // width, outputs, dtype=torch.float32)
    weight, scales = weight.contiguous(), scales.contiguous()
    _call(
        "extremes", None, outputs, weight, scales, lows, highs, len(scales), inputs // width, width
    )
    return lows, highs


def residual(weight: Tensor, steps: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    groups, outputs = steps.shape
    result = weight.new_empty(weight.shape)
    tensors = weight.contiguous(), steps.contiguous(), zeros.contiguous()
    _call(
        "residual",
        scheme,
        outputs,
        *tensors,
        result,
        int(scheme.largest_level),
        groups,
        len(weight) // groups,
    )
    return result


def weighted_errors(
    weight: Tensor, importance: Tensor, steps: Tensor, zeros: Tensor, scheme: Scheme
) -> Tensor:
    candidates, groups, outputs = steps.shape
    errors = steps.new_empty(steps.shape)
    tensors = [tensor.contiguous() for tensor in (weight, importance, steps, zeros)]
    width = len(weight) // groups
    _call(
        "weighted_errors",
        scheme,
        outputs,
        *tensors,
        errors,
        int(scheme.largest_level),
        candidates,
        groups,
        width,
    )
    return errors


can_refine = reference.can_refine
refit = reference.refit  # A few passes over one group: C would gain nothing.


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
    inputs, outputs = targets.shape[-2:]
    assert inputs <= SWEEP_WIDTH
    steps, zeros = steps.contiguous(), zeros.contiguous()
    tensors = targets, anchors, coupling.contiguous(), steps, zeros, groups.contiguous(), codes
    strides = map(stacks.layer_stride, (targets, anchors, steps, codes))
    _call(
        "sweep",
        scheme,
        outputs,
        *tensors,
        *strides,
        groups.numel() // inputs,
        int(scheme.largest_level),
        inputs,
    )
