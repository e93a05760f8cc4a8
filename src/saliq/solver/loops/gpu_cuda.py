"""The sequential loops in CUDA C++, where a thread keeps its inputs in registers.

The other loops are Triton's.
"""

import functools
import struct
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from saliq.core.cuda import compiler, driver
from saliq.core.products import add_product, product
from saliq.schemes.base import Grid, Scheme
from saliq.solver import stacks
from saliq.solver.loops.gpu import extremes, kind_of, refit, residual, weighted_errors

__all__ = ["extremes", "refine", "refit", "residual", "sweep", "weighted_errors"]

NAME = "cuda"
SWEEP_WIDTH = 128
_STRETCH = 8 * SWEEP_WIDTH

# As gpu_cuda.cu has them.
LANES, THREADS, SHARED_BYTES, _WARP_ROWS = 32, 256, 57920, 16
_ARGUMENTS = struct.Struct("7Q8q2i2f")

Macros = tuple[tuple[str, int | str], ...]
Launch = Callable[[bytes], None]


@functools.cache
def macros_of(scheme: Scheme, refined_width: int | None = None) -> Macros:
    names = ("LARGEST", "MANTISSA", "LEAST_EXPONENT")
    macros: dict[str, int | str] = dict(zip(names, kind_of(scheme), strict=True))
    macros["SIGN"] = scheme.middle_code
    macros["TABLE"] = ", ".join(map(str, scheme.table or [0]))
    if refined_width:
        is_within_panel = SWEEP_WIDTH % refined_width == 0
        macros["WIDTH"] = refined_width if is_within_panel else SWEEP_WIDTH
        macros["REFITS"] = int(is_within_panel and scheme.refits_steps)
        macros["DROPPED"] = scheme.step_type.dropped_bits
        macros["IS_HALF"] = int(scheme.step_type.is_half)
    return tuple(macros.items())


def source_of(macros: Macros) -> str:
    return compiler.with_macros(dict(macros), Path(__file__).with_suffix(".cu"))


@functools.cache
def _function(name: str, macros: Macros, device: torch.device) -> driver.Function:
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    code = compiler.machine_code(name, source_of(macros), architecture)
    return driver.Function(code, f"saliq_{name}", device.index, SHARED_BYTES)


@functools.lru_cache(maxsize=256)
def launcher(name: str, macros: Macros, device: torch.device, blocks: int) -> Launch:
    return _function(name, macros, device).launcher(blocks, THREADS, SHARED_BYTES, 1, False)


def _blocks(matrices: Tensor) -> int:
    return -(-matrices.shape[-1] // LANES) * (len(matrices) if matrices.ndim == 3 else 1)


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
    of_targets, of_anchors, of_grid, of_codes = map(
        stacks.layer_stride, (targets, anchors, steps, codes)
    )
    of_coupling, of_groups = (coupling.stride(0), groups.stride(0)) if stack else (0, 0)
    strides = of_targets, of_anchors, of_coupling, of_grid, of_groups, of_codes
    arguments = *map(Tensor.data_ptr, tensors), *strides, *coupling.stride()[-2:], inputs, outputs
    if blocks := _blocks(targets):
        launch = launcher("sweep", macros_of(scheme), targets.device, blocks)
        launch(_ARGUMENTS.pack(*arguments, 0, 0))


def can_refine(width: int, inputs: int) -> bool:
    """Groups must lie within panels, or be whole rows."""
    return width % _WARP_ROWS == 0 and (SWEEP_WIDTH % width == 0 or width == inputs)


def _refit_rows(moments: Tensor, errors: Tensor, codes: Tensor, grid: Grid, scheme: Scheme) -> None:
    levels = scheme.levels(codes, grid.zeros)
    responses = product(moments, levels)
    gains, costs = ((responses * other).sum(-2, keepdim=True) for other in (errors, levels))
    steps = scheme.storable(grid.steps + gains / costs.clamp_(min=1e-30))
    errors.addcmul_(levels, steps - grid.steps, value=-1)
    grid.steps.copy_(steps)


def refine(moments: Tensor, errors: Tensor, codes: Tensor, grid: Grid, scheme: Scheme) -> None:
    """`refit` and `sweep` each group in turn."""
    inputs, outputs = errors.shape[-2:]
    width = scheme.group_width(inputs)
    steps, zeros = grid.steps, grid.zeros.contiguous()
    strides = [stacks.layer_stride(tensor) for tensor in (errors, moments, steps, codes)]
    of_errors, of_moments, of_grid, of_codes = strides
    if not (blocks := _blocks(errors)):
        return
    if SWEEP_WIDTH % width and scheme.refits_steps:
        _refit_rows(moments, errors, codes, grid, scheme)
    launch = launcher("refine", macros_of(scheme, width), errors.device, blocks)
    least, most, *_ = scheme.step_type
    for first in range(0, inputs, _STRETCH):
        # One reading of all the errors serves a stretch. Its panels then hand on their changes.
        pulls = product(moments[..., first : first + _STRETCH, :], errors)
        end, of_pulls = first + pulls.shape[-2], stacks.layer_stride(pulls)
        for start in range(first, end, SWEEP_WIDTH):
            stop, at = min(start + SWEEP_WIDTH, end), start * outputs
            cell = 4 * (start // width * outputs)
            # Slicing each tensor would take longer than the kernel does.
            places = (
                *(pulls.data_ptr() + 4 * (at - first * outputs), errors.data_ptr() + 4 * at),
                moments.data_ptr() + 4 * start * (inputs + 1),
                *(steps.data_ptr() + cell, zeros.data_ptr() + cell, 0, codes.data_ptr() + at),
            )
            between = of_pulls, of_errors, of_moments, of_grid, 0, of_codes
            sizes = stop - start, outputs
            # The moments are symmetric, and the kernel reads a column faster than a row.
            launch(_ARGUMENTS.pack(*places, *between, 1, inputs, *sizes, least, most))
            if stop < end:
                changes = pulls[..., start - first : stop - first, :]
                later = pulls[..., stop - first :, :]
                add_product(later, moments[..., stop:end, start:stop], changes)
