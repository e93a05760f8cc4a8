"""A kernel's source, and its function on a GPU."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from saliq.core.cuda import compiler, driver
from saliq.kernels.cuda.tilings import Chip

_SHARED = ("common.cuh", "instructions.cuh", "activations.cuh")
_OF_PRODUCTS = ("records.cuh", "tiles.cuh")


@functools.cache
def chip_of(device: torch.device) -> Chip:
    found: Any = torch.cuda.get_device_properties(device)
    # ROCm does not report this, and only the CUDA kernels need it.
    shared_bytes = 0 if torch.version.hip else found.shared_memory_per_block_optin
    return Chip((found.major, found.minor), found.multi_processor_count, shared_bytes)


def files_of(name: str) -> list[Path]:
    headers = _SHARED if name == "rounding" else _SHARED + _OF_PRODUCTS
    return [Path(__file__).parent / file for file in (*headers, f"{name}.cu")]


def source_of(name: str, macros: dict[str, int | str]) -> str:
    return compiler.with_macros(macros, *files_of(name))


@functools.cache
def function(name: str, device: torch.device, *macros: tuple[str, int | str]) -> driver.Function:
    chip = chip_of(device)
    code = compiler.machine_code(name, source_of(name, dict(macros)), chip.architecture)
    return driver.Function(code, f"saliq_{name}", device.index, chip.shared_bytes)


def aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
