"""Which kernel runs for a given matmul, and what takes over if it cannot be built."""

import functools
import logging
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from saliq.core.devices import warn_of_slow_bfloat16
from saliq.core.errors import VariantError, first_line
from saliq.kernels import dequant_matmul, input_rounding, records
from saliq.kernels.cpu import amx
from saliq.kernels.cpu import matmul as cpu_matmul
from saliq.kernels.cuda import building, products, tuning
from saliq.kernels.cuda.tilings import Tiling
from saliq.kernels.layouts import PANEL
from saliq.kernels.spec import Candidate, Expand, Kernel, MatmulSpec
from saliq.kernels.weight import KernelWeight, prepare
from saliq.schemes.weight import QuantizedWeight

logger = logging.getLogger(__name__)

PORTABLE = Kernel(
    "portable",
    partial(dequant_matmul.multiply, dequant_matmul.expand_portably),
    dequant_matmul.expand_portably,
)

# The toolchains that have failed in this process.
_broken: set[str] = set()

# Past these rows, expanding the weight for cuBLAS beats Triton's fused product.
TRITON_ROWS = 64


def _candidates(spec: MatmulSpec) -> Iterator[Candidate]:
    if spec.layout in records.LAYOUTS:
        yield from _gpu_candidates(spec) if spec.device.type == "cuda" else ()
    elif spec.device.type == "cpu" and spec.fusion is None:
        yield from amx.candidates(spec)
        yield from cpu_matmul.candidates(spec)


@functools.cache
def _warn_of_variant(toolchain: str, reason: str) -> None:
    logger.warning("Could not build a %s kernel (%s), so a slower one is used.", toolchain, reason)


def built(spec: MatmulSpec) -> Iterator[Kernel]:
    """Every kernel that can run this product, the fastest first."""
    for toolchain, build in _candidates(spec):
        if toolchain in _broken:
            continue
        try:
            kernel = build()
        except torch.OutOfMemoryError:
            raise
        except VariantError as error:
            _warn_of_variant(toolchain, first_line(error))
        except Exception as error:  # Compilers, drivers and Triton each have errors of their own.
            _broken.add(toolchain)
            logger.warning(
                "Could not build the %s kernels (%s), so slower ones are used.",
                toolchain,
                first_line(error),
            )
        else:
            yield _after_rounding(kernel, spec)


def _after_rounding(kernel: Kernel, spec: MatmulSpec) -> Kernel:
    if spec.inputs is None or kernel.rounds_inputs:
        return kernel

    def multiply(x: Tensor, weight: KernelWeight, *extras: Tensor | None) -> Tensor:
        assert weight.inputs is not None
        return kernel.multiply(input_rounding.rounded(weight.inputs, x), weight, *extras)

    return kernel._replace(multiply=multiply, rounds_inputs=True)


@functools.lru_cache(maxsize=4096)
def choose(spec: MatmulSpec) -> Kernel:
    kernel = next(built(spec), None) or _after_rounding(PORTABLE, spec)
    logger.debug("%s runs %s", spec, kernel.name)
    return kernel


@functools.lru_cache(maxsize=256)
def choose_expand(spec: MatmulSpec) -> Expand:
    """What turns this matmul's weight into a dense one."""
    return next((k.expand for k in built(spec) if k.expand), dequant_matmul.expand_portably)


def _cuda(spec: MatmulSpec, tiling: Tiling) -> Kernel:
    name = f"cuda-{tiling.name}" + ("-8bit" if tiling.takes_bytes else "")
    multiply = products.product(spec, tiling)
    kernel = Kernel(name, multiply, takes_experts=True)
    return kernel._replace(rounds_inputs=tiling.takes_bytes, takes_bytes=tiling.takes_bytes)


@functools.cache
def _try_triton(device: torch.device) -> None:
    """Triton builds at the first launch, which is too late to choose another kernel."""
    from saliq.kernels.triton import matmul

    codes = torch.zeros(PANEL, records.CHUNK, dtype=torch.uint8, device=device)
    weight = prepare(QuantizedWeight(codes, codes[:, :1].half(), codes[:, :1]), device)
    matmul.expand(weight, torch.float16)


def _triton(spec: MatmulSpec) -> Kernel:
    _try_triton(spec.device)
    from saliq.kernels.triton import matmul

    chip, expand = building.chip_of(spec.device), matmul.expand
    # Triton uses no tensor cores before Ampere.
    is_slow = chip.capability < (8, 0) or spec.rows > TRITON_ROWS
    if is_slow and not spec.experts:
        return Kernel("triton-dequant", partial(dequant_matmul.multiply, expand), expand)
    multiply = matmul.product(spec, *matmul.tiling(spec, chip.processors))
    return Kernel("triton", multiply, expand, takes_experts=True)


def _gpu_candidates(spec: MatmulSpec) -> Iterator[Candidate]:
    chip = building.chip_of(spec.device)
    if spec.dtype == torch.bfloat16 and chip.capability < (8, 0):
        warn_of_slow_bfloat16(spec.device)
        return
    if not torch.version.hip and (tiling := tuning.best(spec, chip)):
        yield Candidate("CUDA", partial(_cuda, spec, tiling))
    if spec.fusion is None:
        yield Candidate("Triton", partial(_triton, spec))
