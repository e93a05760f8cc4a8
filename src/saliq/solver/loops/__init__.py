"""The solver's inner loops: in C, Triton and CUDA, with `reference` as definition and fallback."""

import functools
import logging
from types import ModuleType

import torch

from saliq.core.errors import first_line
from saliq.schemes.integer import IntegerScheme
from saliq.solver.loops import native, reference

logger = logging.getLogger(__name__)


def _gpu_loops(device: torch.device) -> ModuleType:
    try:
        from saliq.solver.loops import gpu

        ones = torch.ones(32, 32, device=device)
        gpu.residual(ones, ones[:1], ones[:1], IntegerScheme())
    except Exception as error:  # Triton may be absent, or lack a C compiler for its launcher.
        logger.warning(
            "Triton does not work here (%s), so slower PyTorch code is used.", first_line(error)
        )
        return reference
    return gpu if torch.version.hip else _cuda_loops(ones) or gpu


def _cuda_loops(ones: torch.Tensor) -> ModuleType | None:
    from saliq.solver.loops import gpu_cuda

    groups, codes = ones[0].long() - 1, ones.to(torch.uint8)
    try:
        gpu_cuda.sweep(ones.clone(), ones, ones, ones[:1], ones[:1], groups, codes, IntegerScheme())
    except torch.OutOfMemoryError:
        raise
    except (OSError, RuntimeError) as error:  # NVRTC may be absent, or older than the GPU.
        logger.warning("CUDA C++ does not work here (%s), so solving is slower.", first_line(error))
        return None
    return gpu_cuda


@functools.cache
def loops_for(device: torch.device, fused: bool = True) -> ModuleType:
    """A module with the names of `reference`. The `fused` ones take integers and minifloats."""
    if not fused:
        return reference
    if device.type == "cuda":
        return _gpu_loops(device)
    return native if native.is_available() else reference
