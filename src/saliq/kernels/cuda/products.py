"""A tiling, built and bound to a matmul."""

import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from saliq.core.cuda import compiler, driver
from saliq.core.errors import VariantError
from saliq.kernels.cuda.tilings import FLOAT_TYPES, Chip, Tiled, Tiling, Wgmma
from saliq.kernels.layouts import PANEL
from saliq.kernels.spec import Fusion, MatmulSpec, Multiply
from saliq.kernels.weight import KernelWeight

# `Arguments` in common.cuh.
_ARGUMENTS = struct.Struct(f"{driver.TENSOR_MAP_BYTES}s8Q11i20x")
_BIAS_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_HEADERS = ("common.cuh", "instructions.cuh", "records.cuh", "tiles.cuh")


@functools.cache
def chip_of(device: torch.device) -> Chip:
    found: Any = torch.cuda.get_device_properties(device)
    # ROCm does not report this, and only the CUDA kernels need it.
    shared_bytes = 0 if torch.version.hip else found.shared_memory_per_block_optin
    return Chip((found.major, found.minor), found.multi_processor_count, shared_bytes)


def source_of(name: str, macros: dict[str, int | str]) -> str:
    folder = Path(__file__).parent
    return compiler.with_macros(macros, *(folder / file for file in (*_HEADERS, f"{name}.cu")))


@functools.cache
def _function(name: str, device: torch.device, *macros: tuple[str, int | str]) -> driver.Function:
    chip = chip_of(device)
    code = compiler.machine_code(name, source_of(name, dict(macros)), chip.architecture)
    return driver.Function(code, f"saliq_{name}", device.index, chip.shared_bytes)


def _aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _in_bytes(x: Tensor, weight: KernelWeight) -> tuple[Tensor, Tensor]:
    from saliq.kernels.triton import rounding

    assert weight.inputs is not None
    levels, row_steps = rounding.in_bytes(weight.inputs, x)
    return levels.view(torch.int16), row_steps


def _finisher(spec: MatmulSpec, tiling: Tiled, may_start_early: bool) -> Callable[[bytes], None]:
    function = _function("sums", spec.device, *tiling.macros(spec).items())
    blocks = tiling.tiles(spec) * tiling.panels * tiling.rows // 8
    return function.launcher(blocks, 128, 0, 1, may_start_early)


def product(spec: MatmulSpec, tiling: Tiling) -> Multiply:
    chip = chip_of(spec.device)
    function = _function(tiling.name, spec.device, *tiling.macros(spec).items())
    if function.registers < tiling.least_registers:
        raise VariantError(f"The compiler gave {tiling} only {function.registers} registers.")
    blocks, threads, shared_bytes, cluster, inbox = tiling.launch(spec, chip)
    may_start_early = chip.capability >= (9, 0)
    launch = function.launcher(blocks, threads, shared_bytes, cluster, may_start_early)
    rows, inputs, outputs = spec.rows, spec.in_features, spec.out_features
    sizes = (rows, inputs, outputs, spec.experts, spec.row_tiles(tiling.rows), tiling.stages)
    has_map, takes_bytes = isinstance(tiling, Wgmma), tiling.takes_bytes
    activation, repeats, routes_are_settled = spec.fusion or Fusion()
    split, finish, partial_sums = 1, None, 0
    if isinstance(tiling, Tiled) and tiling.split > 1:
        split, finish = tiling.split, _finisher(spec, tiling, may_start_early)
        partial_sums = blocks * tiling.panels * PANEL * tiling.rows
    sizes_and_flags = (*sizes, inbox, split, repeats, routes_are_settled)
    width = outputs if activation is None else outputs // 2
    starts_as_zeros = spec.experts and spec.fusion is None

    def multiply(x: Tensor, weight: KernelWeight, extra: Tensor | None) -> Tensor:
        shape = (rows, width) if spec.experts else (*x.shape[:-1], width)
        result = x.new_zeros(shape) if starts_as_zeros else x.new_empty(shape)
        bias = routes = None
        if extra is not None and spec.experts:
            routes = (extra.long() if repeats else extra.int()).contiguous()
        elif extra is not None:
            bias = (extra if extra.dtype in _BIAS_DTYPES else extra.float()).contiguous()
        x, row_steps = _in_bytes(x, weight) if takes_bytes else (_aligned(x), None)
        records, divisors = (*map(_aligned, weight.tensors), None)[:2]
        described = b""
        if has_map:
            matrix = x.data_ptr(), rows, x.shape[-1]
            described = driver.tensor_map(function.device, *matrix, tiling.rows)
        parts = x.new_empty(partial_sums, dtype=torch.float32) if finish else None
        pointers = map(_address, (x, row_steps, records, divisors, bias, routes, result, parts))
        bias_type = 0 if bias is None else FLOAT_TYPES[bias.dtype]
        launch(arguments := _ARGUMENTS.pack(described, *pointers, bias_type, *sizes_and_flags))
        if finish:
            finish(arguments)
        return result

    return multiply
