"""Inputs as 8-bit levels for the tensor cores, in one pass with the operations before them."""

import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from saliq.kernels.cuda import building
from saliq.kernels.records import CHUNK
from saliq.kernels.spec import MatmulSpec

# A block holds a whole row in its registers.
WIDEST_ROW = 1 << 16
_PIECE, _USUAL_THREADS, _MOST_PIECES, _REDUCTIONS = 16, 256, 8, 3
# `Rounding` in rounding.cu.
_ARGUMENTS = struct.Struct("7Qif")


class Prelude(NamedTuple):
    """What happens to the inputs before they are rounded, in this order."""

    adds: bool = False
    activation: int | None = None  # its place in `ACTIVATIONS`
    normalizes: bool = False


class ByteRows(NamedTuple):
    """Stands in for a product's inputs."""

    levels: Tensor  # in whole chunks
    steps: Tensor  # one for each row
    values: Tensor  # the inputs with what was added to them, before any activation or norm


def macros(spec: MatmulSpec, prelude: Prelude) -> dict[str, int | str]:
    assert spec.inputs is not None
    count = spec.chunks * CHUNK // _PIECE
    pieces = min(-(-count // _USUAL_THREADS), _MOST_PIECES)
    return {
        "BFLOAT": int(spec.dtype == torch.bfloat16),
        "BYTE_INPUTS": 1,
        "FLOAT_BYTES": int(spec.inputs.elements is not None),
        "ROWS": 1,
        "PIECES": pieces,
        "WARPS": -(-count // (32 * pieces)),
        "ADDS": int(prelude.adds),
        "ACTIVATION": 0 if prelude.activation is None else 1 + prelude.activation,
        "NORMALIZES": int(prelude.normalizes),
    }


def rounder(spec: MatmulSpec, prelude: Prelude) -> Callable[..., ByteRows]:
    """It takes the inputs, and the `addend` and the `norm` if the prelude has them."""
    rows, width, settings = spec.rows, spec.in_features, macros(spec, prelude)
    warps, may_start_early = int(settings["WARPS"]), building.chip_of(spec.device).starts_early
    function = building.function("rounding", spec.device, *settings.items())
    launch = function.launcher(rows, 32 * warps, 4 * warps * _REDUCTIONS, 1, may_start_early)

    def round_rows(
        x: Tensor, addend: Tensor | None = None, norm: nn.LayerNorm | None = None
    ) -> ByteRows:
        given = (x, addend, *((norm.weight, norm.bias) if norm else (None, None)))
        read = [None if one is None else building.aligned(one.to(x.dtype)) for one in given]
        values = x if addend is None else x.new_empty(x.shape)
        levels = x.new_empty((rows, spec.chunks * CHUNK), dtype=torch.int8)
        steps = x.new_empty(rows, dtype=torch.float32)
        pointers = map(building.address, (*read, values, levels, steps))
        launch(_ARGUMENTS.pack(*pointers, width, norm.eps if norm else 0))
        return ByteRows(levels, steps, values)

    return round_rows
