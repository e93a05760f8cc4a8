"""The settings of each CUDA kernel, and the launch that follows from them."""

from typing import NamedTuple

import torch

from saliq.kernels.layouts import PANEL, STRIP
from saliq.kernels.records import CHUNK, LAYOUTS
from saliq.kernels.spec import MatmulSpec

# Sizes in shared memory, as the kernels lay it out.
_BARRIER_BYTES, _MBARRIER_BYTES, _FRAGMENT_BYTES = 1024, 8, 512
_ROW_PADDING = 16
# The driver keeps this much shared memory for each block.
_RESERVED_BYTES = 1024
# Up to this size, a cluster's partial sums get room of their own, which saves a barrier.
_SEPARATE_INBOX_BYTES = 20 * 1024
# By teams: the registers of a thread at the start, and then of a consumer and of the producer.
_REGISTER_TRADES = {2: (168, 232, 40), 3: (128, 160, 32)}
# `FloatType` in common.cuh.
FLOAT_TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float8_e4m3fn: 3}


class Chip(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # the most that one block may have

    @property
    def architecture(self) -> str:
        major, minor = self.capability
        return "sm_90a" if self.is_hopper else f"sm_{major}{minor}"

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def starts_early(self) -> bool:
        """Whether a kernel may start while the one before it runs."""
        return self.capability >= (9, 0)

    def bytes_for_each(self, blocks: int) -> int:
        """Of shared memory, when so many blocks are on a multiprocessor."""
        return (self.shared_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES


class Launch(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int
    cluster: int = 1
    inbox: int = 0  # where in shared memory a cluster's partial sums go


def _record_bytes(spec: MatmulSpec) -> int:
    return LAYOUTS[spec.layout].record_bytes(spec.span)


def _input_bytes(takes_bytes: bool) -> int:
    """Of one row in one chunk."""
    return CHUNK if takes_bytes else 2 * CHUNK


def _routing(spec: MatmulSpec) -> str:
    if spec.is_by_choices:
        return "SUMMED" if spec.summands else "BY_CHOICES"
    return "BY_BOUNDS" if spec.experts else "DENSE"


def _common_macros(spec: MatmulSpec, rows: int, takes_bytes: bool = False) -> dict[str, int | str]:
    layout, activation = LAYOUTS[spec.layout], spec.fusion and spec.fusion.activation
    return {
        "BFLOAT": int(spec.dtype == torch.bfloat16),
        "BYTE_INPUTS": int(takes_bytes),
        "FLOAT_BYTES": int(takes_bytes and bool(spec.inputs and spec.inputs.elements)),
        "BITS": layout.bits,
        "MANTISSA": layout.elements.mantissa if layout.elements else 0,
        "HAS_ZEROS": int(layout.has_zeros),
        "STEP_TYPE": FLOAT_TYPES[layout.step_dtype],
        "SPAN": spec.span,
        "ROUTING": _routing(spec),
        "GATE": 0 if activation is None else 1 + activation,
        "ROWS": rows,
    }


class Mma(NamedTuple):
    """See `mma.cu`."""

    rows: int
    strips: int
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return "mma"

    @property
    def takes_bytes(self) -> bool:
        return False

    @property
    def least_registers(self) -> int:
        return 0

    def macros(self, spec: MatmulSpec) -> dict[str, int | str]:
        own = {"STRIPS": self.strips, "WARPS": self.warps, "STAGES": self.stages}
        return _common_macros(spec, self.rows) | own | {"SUMMANDS": spec.summands or 1}

    def launch(self, spec: MatmulSpec, chip: Chip) -> Launch:
        blocks = spec.row_tiles(self.rows) * -(-spec.out_features // (STRIP * self.strips))
        stage = self.strips * _record_bytes(spec) + self.rows * (_input_bytes(False) + _ROW_PADDING)
        return Launch(blocks, 32 * self.warps, self.warps * self.stages * (stage + _MBARRIER_BYTES))


class Tiled(NamedTuple):
    """See `tiled.cu`."""

    rows: int
    panels: int
    resident: int = 1  # blocks that must fit on a multiprocessor together
    split: int = 1  # blocks that share a tile's inputs
    stages: int = 0  # none until `filled`
    takes_bytes: bool = False  # 8-bit inputs, on the 8-bit tensor cores

    @property
    def name(self) -> str:
        return "tiled"

    @property
    def least_registers(self) -> int:
        return 0

    def macros(self, spec: MatmulSpec) -> dict[str, int | str]:
        own = {"PANELS": self.panels, "RESIDENT": self.resident, "STAGES": self.stages}
        return _common_macros(spec, self.rows, self.takes_bytes) | own

    def tiles(self, spec: MatmulSpec) -> int:
        return spec.row_tiles(self.rows) * -(-spec.panels // self.panels)

    def _stage_bytes(self, spec: MatmulSpec) -> int:
        inputs = self.rows * (_input_bytes(self.takes_bytes) + _ROW_PADDING)
        return self.panels * PANEL // STRIP * _record_bytes(spec) + inputs

    def filled(self, spec: MatmulSpec, chip: Chip) -> "Tiled":
        """With as many stages as fit and are of use. The kernel needs two."""
        fit = chip.bytes_for_each(self.resident) // self._stage_bytes(spec)
        return self._replace(stages=max(2, min(fit, 6)))

    def launch(self, spec: MatmulSpec, chip: Chip) -> Launch:
        blocks = self.tiles(spec) * self.split
        ring, sums = self.stages * self._stage_bytes(spec), self.rows * _FRAGMENT_BYTES
        return Launch(blocks, 256, max(ring, sums))


class Wgmma(NamedTuple):
    """See `wgmma.cu`."""

    rows: int
    teams: int
    panels: int  # of each team
    batch: int  # slices rebuilt at a time
    resident: int  # blocks that must fit on a multiprocessor together
    split: int = 1  # blocks that share a tile's inputs
    stages: int = 0  # none until `filled`
    takes_bytes: bool = False  # 8-bit inputs, on the 8-bit tensor cores
    abreast: int = 1  # blocks that fetch the same inputs once

    @property
    def name(self) -> str:
        return "wgmma"

    @property
    def _registers(self) -> tuple[int, int, int]:
        is_short = self.resident == 1 and self.teams * self.panels * self.rows >= 384
        return _REGISTER_TRADES[self.teams] if is_short else (0, 0, 0)

    @property
    def least_registers(self) -> int:
        """With fewer at the start, consumers would wait forever for the producer's."""
        return self._registers[0]

    def has_byte_groups(self, spec: MatmulSpec) -> bool:
        """Whether 8-bit levels meet several steps for each output."""
        return self.takes_bytes and spec.group_width < spec.in_features

    def _heights(self, spec: MatmulSpec) -> list[int]:
        """The rows that a tile may compute. Each lengthens the build."""
        if not spec.experts or self.has_byte_groups(spec):
            return [self.rows]
        step = 8 if self.rows <= 32 else 16
        lower = (self.rows - step * count for count in range(4))
        return sorted({max(height, 16) for height in (*lower, self.rows // 64 * 16)})

    def _instruction(self, spec: MatmulSpec) -> dict[str, int | str]:
        """C++ cannot write out a list of operands whose length varies."""
        kind = "bf16" if spec.dtype == torch.bfloat16 else "f16"
        types, ending, sum_type, constraint = f"k16.f32.{kind}.{kind}", ", 1, 1, 0", "float", "f"
        if self.takes_bytes and spec.inputs and spec.inputs.elements:
            types, ending = "k32.f32.e4m3.e4m3", ", 1, 1"
        elif self.takes_bytes:
            types, ending, sum_type, constraint = "k32.s32.s8.s8", "", "int", "r"

        def statement(height: int) -> str:
            names = [f"%{index}" for index in range(height // 2 + 6)]
            groups = (", ".join(part) for part in (names[:-6], names[-6:-2], names[-2:]))
            operands = "{{{}}}, {{{}}}, {}".format(*groups)
            text = f"wgmma.mma_async.sync.aligned.m64n{height}{types} {operands}{ending};"
            sums = ", ".join(f"WGMMA_OPERAND(sums[{i}])" for i in range(height // 2))
            return f'if constexpr (height == {height}) asm volatile("{text}": {sums}: __VA_ARGS__);'

        heights = self._heights(spec)
        return {
            "DRAINS": int(len(heights) > 1),
            "HEIGHTS": ", ".join(map(str, heights)),
            "WGMMA(height, sums, ...)": " ".join(map(statement, heights)),
            "WGMMA_SUM": sum_type,
            "WGMMA_OPERAND": f'"+{constraint}"',
        }

    def macros(self, spec: MatmulSpec) -> dict[str, int | str]:
        scales_sums = self.rows <= 32 and spec.span == CHUNK
        _, consumer, producer = self._registers
        own = {
            "TEAMS": self.teams,
            "PANELS": self.panels,
            "BATCH": self.batch if scales_sums else min(self.batch, 4),
            "SCALES_SUMS": int(scales_sums),
            "RESCALES": int(self.has_byte_groups(spec) and not scales_sums),
            "RESIDENT": self.resident,
            "SPLIT": self.split,
            "ABREAST": self.abreast,
            "CONSUMER_REGISTERS": consumer,
            "PRODUCER_REGISTERS": producer,
        }
        return _common_macros(spec, self.rows, self.takes_bytes) | own | self._instruction(spec)

    def tiles(self, spec: MatmulSpec) -> int:
        across = -(-spec.panels // (self.teams * self.panels * self.abreast)) * self.abreast
        return spec.row_tiles(self.rows) * across

    def _stage_bytes(self, spec: MatmulSpec) -> int:
        strips = self.teams * self.panels * PANEL // STRIP
        return _input_bytes(self.takes_bytes) * self.rows + strips * _record_bytes(spec)

    @property
    def _inbox_bytes(self) -> int:
        if self.split == 1:
            return 0
        fragments = self.teams * self.panels * PANEL // STRIP * self.rows // 8
        return -(-fragments // self.split) * self.split * _FRAGMENT_BYTES

    @property
    def _separate_bytes(self) -> int:
        return self._inbox_bytes if self._inbox_bytes <= _SEPARATE_INBOX_BYTES else 0

    def filled(self, spec: MatmulSpec, chip: Chip) -> "Wgmma":
        """With as many stages as fit and can be used. The kernel needs two."""
        usable = chip.bytes_for_each(self.resident)
        fit = (usable - _BARRIER_BYTES - self._separate_bytes) // self._stage_bytes(spec)
        return self._replace(stages=max(2, min(fit, -(-spec.chunks // self.split), 16)))

    def launch(self, spec: MatmulSpec, chip: Chip) -> Launch:
        tiles, ring = self.tiles(spec), self.stages * self._stage_bytes(spec)
        blocks = tiles * self.split
        if self.split == 1:
            blocks = min(tiles, chip.processors * self.resident // self.abreast * self.abreast)
        threads = 128 * self.teams + (128 if self.least_registers else 32)
        inbox = _BARRIER_BYTES + (ring if self._separate_bytes else 0)
        shared_bytes = max(_BARRIER_BYTES + ring, inbox + self._inbox_bytes)
        return Launch(blocks, threads, shared_bytes, self.split * self.abreast, inbox)


Tiling = Mma | Tiled | Wgmma
