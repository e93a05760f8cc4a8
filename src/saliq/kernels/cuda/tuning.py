"""Which CUDA kernel suits a matmul on a chip, and with which settings."""

import math
from statistics import NormalDist

import torch

from saliq.kernels.cuda.rounding import WIDEST_ROW
from saliq.kernels.cuda.tilings import Chip, Mma, Tiled, Tiling, Wgmma
from saliq.kernels.records import CHUNK, LAYOUTS
from saliq.kernels.spec import MatmulSpec
from saliq.schemes.inputs import PER_TOKEN, Fp8Inputs, Int8Inputs

# Turing has only the kernel for few rows. Past these, expanding the weight for cuBLAS wins there.
TURING_ROWS = 128
# The levels and inputs that meet on the 8-bit tensor cores.
_BYTE_PRODUCTS = {("fp", 8, Fp8Inputs), ("int", 4, Fp8Inputs), ("int", 8, Int8Inputs)}

# Short of registers, it waits for each product while other blocks fill in. That pays only if blocks
# are spread evenly, as they are when all start at once.
_CROWDED = Wgmma(16, 1, 1, 2, 6)
# The settings of `Wgmma` worth trying, without the split.
_FAMILIES = (
    _CROWDED,
    Wgmma(16, 1, 1, 8, 4),
    Wgmma(32, 1, 1, 4, 4),
    Wgmma(48, 1, 1, 4, 3),
    Wgmma(48, 1, 2, 2, 2),
    Wgmma(64, 1, 2, 2, 2),
    Wgmma(64, 2, 1, 4, 1),
    Wgmma(64, 3, 1, 4, 1),
    Wgmma(96, 1, 1, 4, 2),
    Wgmma(96, 2, 1, 4, 1),
    Wgmma(96, 3, 1, 4, 1),
    Wgmma(96, 2, 2, 2, 1),
    Wgmma(128, 1, 1, 4, 2),
    Wgmma(128, 2, 1, 4, 1),
    Wgmma(128, 3, 1, 4, 1),
    Wgmma(128, 2, 2, 2, 1),
    Wgmma(160, 2, 1, 4, 1),
    Wgmma(160, 3, 1, 4, 1),
    Wgmma(192, 2, 1, 4, 1),
    Wgmma(256, 2, 1, 4, 1),
)
_SPLITS = (1, 2, 3, 4, 6, 8)
_TILED = (
    *(Tiled(rows, 4) for rows in (16, 32, 48, 64)),
    *(Tiled(rows, 2, 2) for rows in (16, 32, 48, 64)),
    Tiled(16, 4, 2),
    *(Tiled(rows, 2) for rows in (64, 96, 128)),
)
# The partial sums of `Tiled` go through memory. Past so many blocks for each multiprocessor, they
# cost more than an even load spares.
_MOST_SPLIT_BLOCKS = 8


def _mma(spec: MatmulSpec, chip: Chip) -> Mma:
    wanted, tallest = spec.typical_rows, 16 if chip.capability >= (8, 0) else 32
    if spec.experts and not spec.repeats:
        # Some get more than their share, and up to eight rows cost little more.
        wanted = max(wanted, min(4 * wanted, spec.rows, 8))
    rows = next((n for n in (1, 2, 4, 8, 16) if n >= wanted), tallest)
    # Narrow blocks even out the load, but each reads all the inputs.
    load = spec.panels * _busy_row_tiles(spec, rows) / chip.processors
    is_chained = spec.is_chained and chip.starts_early
    # Blocks that cannot start early all start together, and small ones shorten the last wave.
    has_waves = load > 1 and rows <= 4 and not (is_chained or spec.experts)
    strips = 2 if has_waves or load <= (1 if is_chained and rows <= 2 else 0.5) else 4
    if rows == 32 and spec.fusion and spec.fusion.activation is not None:
        strips = 2  # Four would run out of registers.
    # A warp gets two chunks to four, or fewer if the chip would otherwise have too few warps.
    warps = 2
    while warps < 16 and 4 * warps <= spec.chunks:
        if 4 * warps >= spec.chunks and warps * load >= strips and not has_waves:
            break
        warps *= 2
    # More stages pay where they are filled while the kernel before still runs.
    tiling = Mma(rows, strips, warps, 3 if is_chained and load <= 1 else 2)
    deeper, together = tiling._replace(stages=4), math.ceil(4 * load / strips)
    # Half of the shared memory is for the kernels before and after.
    if tiling.stages == 3 and spec.chunks >= 4 * warps and _fits(deeper, spec, chip, 2 * together):
        return deeper
    while not _fits(tiling, spec, chip, 2 if has_waves else 1):
        tiling = tiling._replace(warps=tiling.warps // (1 if tiling.stages > 2 else 2), stages=2)
    return tiling


def _summing(spec: MatmulSpec, chip: Chip) -> Mma | None:
    warps_each = max(min(16 // spec.summands, -(-spec.chunks // 2)), 1)
    strips = 1 if spec.panels * spec.rows <= chip.processors // 4 else 2
    tiling = Mma(1, strips, warps_each * spec.summands, 2)
    return tiling if tiling.warps <= 16 and _fits(tiling, spec, chip) else None


def _busy_row_tiles(spec: MatmulSpec, height: int) -> int:
    """Those that get any rows. Experts' shares differ by chance, and by a fifth in popularity."""
    if spec.is_by_choices or not spec.experts:
        return spec.row_tiles(height)
    mean = spec.rows / spec.experts
    shares = NormalDist(mean, (mean + (mean / 5) ** 2) ** 0.5)
    tops = range(0, round(mean + 4 * shares.stdev), height)
    return max(round(spec.experts * sum(1 - shares.cdf(top + 0.5) for top in tops)), 1)


def _wgmma_microseconds(tiling: Wgmma, spec: MatmulSpec, chip: Chip) -> float:
    """An estimate for the busiest multiprocessor, fitted to timings on an H100."""
    rows, panels, is_split = tiling.rows, tiling.teams * tiling.panels, tiling.split > 1
    # A cluster lies within one group of multiprocessors, so large clusters leave some idle.
    processors = chip.processors * 7 // 8 if tiling.split > 2 else chip.processors
    tiles = _busy_row_tiles(spec, rows) * -(-spec.panels // panels)
    blocks = -(-tiles * tiling.split // processors)
    waves = -(-blocks // tiling.resident)
    if spec.is_chained and blocks > 1 and not spec.experts:
        # Blocks that start early fill the multiprocessors that have room first.
        blocks = waves * tiling.resident
    work, chunks = rows / 2 if tiling.takes_bytes else rows, -(-spec.chunks // tiling.split)
    throughput = blocks * (panels * (0.121 + 0.00143 * work) + 0.0008 * work)
    latency = waves * tiling.panels * (0.395 + 0.00092 * work)
    # With two stages, one is being filled for only part of the time.
    starving = 1.3 if tiling.stages == 2 < chunks else 1
    ending = 1.98 + 0.0011 * panels * rows
    if is_split:
        ending += 0.44 + 0.00874 * panels * rows
    return max(throughput, latency) * starving * chunks + waves * ending


def wgmma_choices(spec: MatmulSpec, chip: Chip) -> list[Wgmma]:
    rows, takes_bytes = spec.typical_rows, suits_bytes(spec, chip)
    tilings = (
        family._replace(split=split, takes_bytes=takes_bytes).filled(spec, chip)
        for family in _FAMILIES
        if family != _CROWDED or not (spec.is_chained or spec.experts or spec.span < CHUNK)
        if min(rows // 4, 64) <= family.rows < (4 if spec.experts else 2) * max(rows, 16)
        for split in _SPLITS
        if split == 1 or 2 * split <= spec.chunks
    )
    buildable = (t for t in tilings if t.panels == 1 or not t.has_byte_groups(spec))
    return [t for t in buildable if _fits(t, spec, chip)]


def _fits(tiling: Tiling, spec: MatmulSpec, chip: Chip, together: int = 1) -> bool:
    return tiling.launch(spec, chip).shared_bytes <= chip.bytes_for_each(together)


def _tiled_microseconds(tiling: Tiled, spec: MatmulSpec, chip: Chip) -> float:
    """An estimate for the busiest multiprocessor, fitted to an H100 with Ampere's instructions."""
    rows, panels = tiling.rows, tiling.panels
    tiles = _busy_row_tiles(spec, rows) * -(-spec.panels // panels)
    load = tiles * tiling.split / chip.processors
    blocks = math.ceil(load)
    waves = -(-blocks // tiling.resident)
    work = rows / 2 if tiling.takes_bytes else rows
    chunk = blocks * (0.0025 * work + panels * (0.049 + 0.0053 * work)) + 0.14 * waves
    if tiling.takes_bytes and tiling.resident > 1:
        chunk *= 0.85  # One block multiplies while the other waits at its barrier.
    adding_up = 0.91 + 0.017 * load * panels * rows if tiling.split > 1 else 0
    return chunk * -(-spec.chunks // tiling.split) + 0.81 * waves + adding_up


def tiled_choices(spec: MatmulSpec, chip: Chip) -> list[Tiled]:
    takes_bytes = suits_bytes(spec, chip)
    tilings = (
        family._replace(split=split, takes_bytes=takes_bytes).filled(spec, chip)
        for family in _TILED
        if min(spec.typical_rows // 2, 48) <= family.rows < 4 * max(spec.typical_rows, 8)
        for split in _SPLITS
        if split == 1 or 2 * split <= spec.chunks
        if split == 1 or split * family.tiles(spec) <= _MOST_SPLIT_BLOCKS * chip.processors
    )
    return [t for t in tilings if _fits(t, spec, chip, t.resident)]


def suits_bytes(spec: MatmulSpec, chip: Chip) -> bool:
    """Whether the inputs can stay 8-bit levels, with a step for each row."""
    layout, inputs = LAYOUTS[spec.layout], spec.inputs
    is_float = inputs is not None and inputs.elements is not None
    return (
        chip.capability >= ((8, 9) if is_float else (8, 0))
        and (layout.bits == 4 or spec.group_width == spec.in_features)
        and (layout.levels, layout.bits, type(inputs)) in _BYTE_PRODUCTS
        and getattr(inputs, "group_size", None) == PER_TOKEN
        and spec.span == CHUNK
        and spec.in_features <= WIDEST_ROW
    )


def best(spec: MatmulSpec, chip: Chip) -> Tiling | None:
    if spec.dtype == torch.float32 or spec.span < 16 or chip.capability < (7, 5):
        return None
    if spec.summands:
        return _summing(spec, chip)
    # A small weight is done before the other kernels have added up their blocks' sums.
    is_small = spec.panels <= chip.processors and spec.chunks <= 32 and not spec.experts
    if spec.typical_rows <= (32 if is_small and not chip.is_hopper else 8):
        return _mma(spec, chip)
    if chip.is_hopper:
        choices = wgmma_choices(spec, chip)
        tiling = min(choices, key=lambda tiling: _wgmma_microseconds(tiling, spec, chip))
        # Long products are bound by the chip's power, of which a shared fetch spares a little.
        is_long = tiling.split == 1 and tiling.rows >= 192 and spec.row_tiles(tiling.rows) > 2
        return tiling._replace(abreast=2) if is_long and not spec.experts else tiling
    if chip.capability >= (8, 0):
        return min(tiled_choices(spec, chip), key=lambda t: _tiled_microseconds(t, spec, chip))
    return _mma(spec, chip) if spec.typical_rows <= TURING_ROWS else None
