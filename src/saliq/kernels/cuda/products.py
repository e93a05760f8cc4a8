"""A tiling, built and bound to a matmul."""

import functools
import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from saliq.core.cuda import compiler, driver
from saliq.core.errors import VariantError
from saliq.kernels.cuda.tilings import Chip, Tiling, Wgmma
from saliq.kernels.spec import MatmulSpec, Multiply
from saliq.kernels.weight import KernelWeight

# `Arguments` and `BiasType` in common.cuh.
_ARGUMENTS = struct.Struct(f"{driver.TENSOR_MAP_BYTES}s5Q8i56x")
_BIAS_TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}


@functools.cache
def chip_of(device: torch.device) -> Chip:
    found: Any = torch.cuda.get_device_properties(device)
    # ROCm does not report this, and only the CUDA kernels need it.
    shared_bytes = 0 if torch.version.hip else found.shared_memory_per_block_optin
    return Chip((found.major, found.minor), found.multi_processor_count, shared_bytes)


def source_of(name: str, macros: dict[str, int | str]) -> str:
    folder = Path(__file__).parent
    return compiler.with_macros(macros, folder / "common.cuh", folder / f"{name}.cu")


@functools.cache
def _function(name: str, device: torch.device, *macros: tuple[str, int | str]) -> driver.Function:
    chip = chip_of(device)
    code = compiler.machine_code(name, source_of(name, dict(macros)), chip.architecture)
    return driver.Function(code, f"saliq_{name}", device.index, chip.shared_bytes)


def _aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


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
    has_map = isinstance(tiling, Wgmma)

    def multiply(x: Tensor, weight: KernelWeight, extra: Tensor | None) -> Tensor:
        x, records = _aligned(x), _aligned(weight.tensors[0])
        result = (x.new_zeros if spec.experts else x.new_empty)((*x.shape[:-1], outputs))
        bias = bounds = bias_type = 0
        if extra is not None and spec.experts:
            extra = extra.int().contiguous()
            bounds = extra.data_ptr()
        elif extra is not None:
            extra = (extra if extra.dtype in _BIAS_TYPES else extra.float()).contiguous()
            bias, bias_type = extra.data_ptr(), _BIAS_TYPES[extra.dtype]
        address, described = x.data_ptr(), b""
        if has_map:
            described = driver.tensor_map(function.device, address, rows, inputs, tiling.rows)
        pointers = (address, records.data_ptr(), bias, bounds, result.data_ptr())
        launch(_ARGUMENTS.pack(described, *pointers, bias_type, *sizes, inbox))
        return result

    return multiply
