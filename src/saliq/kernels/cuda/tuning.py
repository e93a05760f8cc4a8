"""Which CUDA kernel suits a matmul on a chip, and with which settings."""

from statistics import NormalDist

import torch

from saliq.kernels.cuda.tilings import Chip, Mma, Tiling, Wgmma
from saliq.kernels.spec import MatmulSpec

# Without wgmma, expanding the weight for cuBLAS wins past these rows.
MMA_ROWS = 128


# The settings of `Wgmma` worth trying, without the split.
_FAMILIES = (
    Wgmma(16, 1, 1, 8, 4),
    Wgmma(16, 2, 1, 8, 2),
    Wgmma(32, 1, 1, 4, 4),
    Wgmma(32, 2, 1, 4, 2),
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
    Wgmma(192, 2, 1, 4, 1),
    Wgmma(256, 2, 1, 4, 1),
)
_SPLITS = (1, 2, 3, 4, 6, 8)


def _mma(spec: MatmulSpec, chip: Chip) -> Mma:
    wanted = spec.typical_rows
    if spec.experts:  # Some get more than their share, and up to eight rows cost little more.
        wanted = max(wanted, min(4 * wanted, spec.rows, 8))
    rows = next((n for n in (1, 2, 4, 8, 16) if n >= wanted), 32)
    # The fewer panels each multiprocessor gets, the more warps must share one.
    load = spec.panels * spec.row_tiles(rows) / chip.processors
    if load <= (0.5 if spec.chunks > 32 or rows > 2 else 0.4):
        tiling = Mma(rows, 2, 16, 3)
    elif load <= 1:
        tiling = Mma(rows, 4, 16, 2)
    elif rows > 2:
        tiling = Mma(rows, 4, 8, 2)
    else:
        tiling = Mma(rows, 4, 8 if load <= 3 else 4, 3)
    while tiling.warps > 4 and tiling.warps >= 2 * spec.chunks:
        tiling = tiling._replace(warps=tiling.warps // 2)
    while tiling.launch(spec, chip).shared_bytes > chip.shared_bytes:
        tiling = tiling._replace(warps=tiling.warps // (1 if tiling.stages > 2 else 2), stages=2)
    return tiling


def _busy_row_tiles(spec: MatmulSpec, height: int) -> int:
    """Those that get any rows. Experts' shares differ by chance, and by a fifth in popularity."""
    if not spec.experts:
        return spec.row_tiles(height)
    mean = spec.rows / spec.experts
    shares = NormalDist(mean, (mean + (mean / 5) ** 2) ** 0.5)
    tops = range(0, round(mean + 4 * shares.stdev), height)
    return round(spec.experts * sum(1 - shares.cdf(top + 0.5) for top in tops))


def _microseconds(tiling: Wgmma, spec: MatmulSpec, chip: Chip) -> float:
    """An estimate for the busiest multiprocessor, fitted to timings on an H100."""
    rows, panels, is_split = tiling.rows, tiling.teams * tiling.panels, tiling.split > 1
    # A cluster lies within one group of multiprocessors, so large clusters leave some idle.
    processors = chip.processors * 7 // 8 if tiling.split > 2 else chip.processors
    tiles = _busy_row_tiles(spec, rows) * -(-spec.panels // panels)
    blocks = -(-tiles * tiling.split // processors)
    waves = -(-blocks // tiling.resident)
    throughput = blocks * (panels * (0.121 + 0.00143 * rows) + 0.0008 * rows)
    latency = waves * tiling.panels * (0.395 + 0.00092 * rows)
    ending = 1.98 + 0.0011 * panels * rows
    if is_split:
        ending += 0.44 + 0.00874 * panels * rows
    return max(throughput, latency) * -(-spec.chunks // tiling.split) + waves * ending


def _wgmma(spec: MatmulSpec, chip: Chip) -> Wgmma:
    rows = spec.typical_rows
    tilings = (
        family._replace(split=split)
        for family in _FAMILIES
        if min(rows // 4, 64) <= family.rows < (4 if spec.experts else 2) * max(rows, 16)
        for split in _SPLITS
        if split == 1 or 2 * split <= spec.chunks
    )
    return min(tilings, key=lambda t: _microseconds(t, spec, chip)).filled(spec, chip)


def best(spec: MatmulSpec, chip: Chip) -> Tiling | None:
    if spec.dtype == torch.float32 or spec.span < 16 or chip.capability < (7, 5):
        return None
    if chip.is_hopper and spec.typical_rows > 8:
        return _wgmma(spec, chip)
    return _mma(spec, chip) if spec.typical_rows <= MMA_ROWS else None
