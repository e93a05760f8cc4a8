"""A tiling, built and bound to a matmul."""

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from saliq.core.cuda import driver
from saliq.core.errors import VariantError
from saliq.kernels.cuda import building
from saliq.kernels.cuda.building import address, aligned
from saliq.kernels.cuda.rounding import ByteRows, Prelude, rounder
from saliq.kernels.cuda.tilings import FLOAT_TYPES, Tiled, Tiling, Wgmma
from saliq.kernels.layouts import PANEL
from saliq.kernels.spec import Fusion, MatmulSpec
from saliq.kernels.weight import KernelWeight

# `Arguments` in common.cuh.
_ARGUMENTS = struct.Struct(f"{driver.TENSOR_MAP_BYTES}s9Q11i12x")
_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def _readable(values: Tensor) -> Tensor:
    return (values if values.dtype in _FLOAT_DTYPES else values.float()).contiguous()


def _finisher(spec: MatmulSpec, tiling: Tiled, may_start_early: bool) -> Callable[[bytes], None]:
    function = building.function("sums", spec.device, *tiling.macros(spec).items())
    blocks = tiling.tiles(spec) * tiling.panels * tiling.rows // 8
    return function.launcher(blocks, 128, 0, 1, may_start_early)


def product(spec: MatmulSpec, tiling: Tiling) -> Callable[..., Tensor]:
    """A `Multiply`. Where experts are summed, it takes their `shares` too."""
    chip = building.chip_of(spec.device)
    function = building.function(tiling.name, spec.device, *tiling.macros(spec).items())
    if function.registers < tiling.least_registers:
        raise VariantError(f"The compiler gave {tiling} only {function.registers} registers.")
    blocks, threads, shared_bytes, cluster, inbox = tiling.launch(spec, chip)
    launch = function.launcher(blocks, threads, shared_bytes, cluster, chip.starts_early)
    rows, inputs, outputs = spec.rows, spec.in_features, spec.out_features
    sizes = (rows, inputs, outputs, spec.experts, spec.row_tiles(tiling.rows), tiling.stages)
    box_rows = tiling.rows // tiling.abreast if isinstance(tiling, Wgmma) else 0
    round_rows = rounder(spec, Prelude()) if tiling.takes_bytes else None
    activation, repeats, routes_are_settled, _ = spec.fusion or Fusion()
    split, finish, partial_sums = 1, None, 0
    if isinstance(tiling, Tiled) and tiling.split > 1:
        split, finish = tiling.split, _finisher(spec, tiling, chip.starts_early)
        partial_sums = blocks * tiling.panels * PANEL * tiling.rows
    sizes_and_flags = (*sizes, inbox, split, repeats, routes_are_settled)
    width = outputs if activation is None else outputs // 2
    starts_as_zeros = spec.experts and spec.fusion is None

    def multiply(
        x: Tensor | ByteRows,
        weight: KernelWeight,
        extra: Tensor | None,
        shares: Tensor | None = None,
    ) -> Tensor:
        like = x.values if isinstance(x, ByteRows) else x
        shape = (rows, width) if spec.experts else (*like.shape[:-1], width)
        result = like.new_zeros(shape) if starts_as_zeros else like.new_empty(shape)
        bias = routes = None
        if extra is not None and spec.experts:
            routes = (extra.long() if spec.is_by_choices else extra.int()).contiguous()
        elif extra is not None:
            bias = _readable(extra)
        shares = None if shares is None else _readable(shares)
        x = round_rows(x) if round_rows and isinstance(x, Tensor) else x
        x, row_steps = x[:2] if isinstance(x, ByteRows) else (aligned(x), None)
        records, divisors = (*map(aligned, weight.tensors), None)[:2]
        described = b""
        if box_rows:
            matrix = x.data_ptr(), rows, x.shape[-1] * x.itemsize // 2
            described = driver.tensor_map(function.device, *matrix, box_rows)
        parts = x.new_empty(partial_sums, dtype=torch.float32) if finish else None
        tensors = x, row_steps, records, divisors, bias, routes, shares, result, parts
        floats = shares if bias is None else bias
        float_type = 0 if floats is None else FLOAT_TYPES[floats.dtype]
        arguments = _ARGUMENTS.pack(described, *map(address, tensors), float_type, *sizes_and_flags)
        launch(arguments)
        if finish:
            finish(arguments)
        return result

    return multiply
