"""Which kernel runs for a given matmul, and what takes over if it cannot be built."""

import functools
import logging
from collections.abc import Iterator
from functools import partial

import torch

from saliq.core.devices import warn_of_slow_bfloat16
from saliq.core.errors import VariantError, first_line
from saliq.kernels import bit_widths, dequant_matmul
from saliq.kernels.cpu import amx
from saliq.kernels.cpu import matmul as cpu_matmul
from saliq.kernels.cuda import products, tuning
from saliq.kernels.cuda.tilings import Tiling
from saliq.kernels.layouts import CHUNK, INTERLEAVED, PANEL, RECORD_STEPS
from saliq.kernels.spec import Candidate, Expand, Kernel, MatmulSpec
from saliq.kernels.weight import prepare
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
# Up to these, widths without a CUDA kernel are multiplied a row at a time.
SINGLE_ROWS = 2


def _candidates(spec: MatmulSpec) -> Iterator[Candidate]:
    yield from amx.candidates(spec)
    if spec.layout not in RECORD_STEPS and spec.device.type == "cpu":
        yield from cpu_matmul.candidates(spec)
    elif spec.layout != INTERLEAVED and spec.device.type == "cuda":
        yield from _gpu_candidates(spec)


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
            yield kernel


@functools.lru_cache(maxsize=4096)
def choose(spec: MatmulSpec) -> Kernel:
    kernel = next(built(spec), PORTABLE)
    logger.debug("%s runs %s", spec, kernel.name)
    return kernel


@functools.lru_cache(maxsize=256)
def choose_expand(spec: MatmulSpec) -> Expand:
    """What turns this matmul's weight into a dense one."""
    return next((k.expand for k in built(spec) if k.expand), dequant_matmul.expand_portably)


def _cuda(spec: MatmulSpec, tiling: Tiling) -> Kernel:
    return Kernel(f"cuda-{tiling.name}", products.product(spec, tiling), takes_experts=True)


@functools.cache
def _try_triton(device: torch.device, bits: int = 4) -> None:
    """Triton builds at the first launch, which is too late to choose another kernel."""
    from saliq.kernels.triton import matmul

    codes = torch.zeros(PANEL, CHUNK, dtype=torch.uint8, device=device)
    weight = prepare(QuantizedWeight(codes, codes[:, :1].half(), codes[:, :1], bits), device)
    matmul.expand(weight, torch.float16)


def _triton(spec: MatmulSpec) -> Kernel:
    _try_triton(spec.device, spec.bits)
    from saliq.kernels.triton import few_rows, matmul

    chip, expand = products.chip_of(spec.device), matmul.expand
    if spec.bits != 4 and spec.typical_rows <= SINGLE_ROWS:
        multiply = few_rows.product(spec, *few_rows.tiling(spec))
        return Kernel("triton-rows", multiply, expand, takes_experts=True)
    # Triton uses no tensor cores before Ampere.
    is_slow = chip.capability < (8, 0) or spec.rows > TRITON_ROWS
    if is_slow and not spec.experts:
        return Kernel("triton-dequant", partial(dequant_matmul.multiply, expand), expand)
    multiply = matmul.product(spec, *matmul.tiling(spec, chip.processors))
    return Kernel("triton", multiply, expand, takes_experts=True)


def _gpu_candidates(spec: MatmulSpec) -> Iterator[Candidate]:
    chip = products.chip_of(spec.device)
    if spec.dtype == torch.bfloat16 and chip.capability < (8, 0):
        warn_of_slow_bfloat16(spec.device)
        return
    if spec.bits != 4 and spec.group_width % bit_widths.BLOCK:
        return
    if spec.bits == 4 and not torch.version.hip and (tiling := tuning.best(spec, chip)):
        yield Candidate("CUDA", partial(_cuda, spec, tiling))
    yield Candidate("Triton", partial(_triton, spec))
