"""The bytes of llama.cpp's block types, as `ggml-common.h` lays them out."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from saliq.schemes.affine import zeros_of
from saliq.schemes.ggml import TYPES, GgmlScheme
from saliq.schemes.weight import QuantizedWeight

_ROWS_AT_ONCE = 1024


class _Plane(NamedTuple):
    """Some bits of each value. A `run` of values fills the same bits of consecutive bytes."""

    start: int
    bits: int
    run: int

    def _shifts(self, like: Tensor) -> Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8, device=like.device)[:, None]

    def _bytes(self, blocks: Tensor, count: int) -> Tensor:
        return blocks[..., self.start : self.start + count * self.bits // 8]

    def read(self, blocks: Tensor, count: int) -> Tensor:
        runs = self._bytes(blocks, count).unflatten(-1, (-1, 1, self.run))
        return ((runs >> self._shifts(blocks)) & ((1 << self.bits) - 1)).flatten(-3)

    def write(self, blocks: Tensor, values: Tensor) -> None:
        runs = (values & ((1 << self.bits) - 1)).unflatten(-1, (-1, 8 // self.bits, self.run))
        joined = (runs << self._shifts(blocks)).sum(-2, dtype=torch.uint8)
        self._bytes(blocks, values.shape[-1]).copy_(joined.flatten(-2))


class _Values:
    """Unsigned, with the lowest bits in the first of `planes`. Whole bytes are two's complement."""

    def __init__(self, *planes: tuple[int, int, int]) -> None:
        self._planes = [_Plane(*plane) for plane in planes]
        self.bits = sum(plane.bits for plane in self._planes)
        self._sign = 128 if self._planes[0].bits == 8 else 0

    def read(self, blocks: Tensor, count: int) -> Tensor:
        low, *high = (plane.read(blocks, count) for plane in self._planes)
        return low | (high[0] << self._planes[0].bits) if high else low ^ self._sign

    def write(self, blocks: Tensor, values: Tensor) -> None:
        for plane in self._planes:
            plane.write(blocks, values ^ self._sign)
            values = values >> plane.bits % 8


class _SixBitPairs(_Values):
    """Eight steps and eight minima in 12 bytes. The last four of each are cut in two."""

    def __init__(self) -> None:
        super().__init__((12, 4, 4))

    def read(self, blocks: Tensor, count: int) -> Tensor:
        first = blocks[..., 4:12]
        last = super().read(blocks, 8) | ((first >> 6) << 4)
        halves = [part.unflatten(-1, (2, 4)) for part in (first & 63, last)]
        return torch.stack(halves, -2).flatten(-3)

    def write(self, blocks: Tensor, values: Tensor) -> None:
        first, last = (part.flatten(-2) for part in values.unflatten(-1, (2, 2, 4)).unbind(-2))
        blocks[..., 4:12] = first | ((last >> 4) << 6)
        super().write(blocks, last)


@dataclass(frozen=True)
class _Block:
    codes: _Values
    unit_at: int = 0  # That of the minima follows, if there are any.
    multiples: _Values | None = None  # the steps', then the minima's


_BLOCKS = {
    "Q2_K": _Block(_Values((16, 2, 32)), 80, _Values((0, 4, 16))),
    "Q3_K": _Block(_Values((32, 2, 32), (0, 1, 32)), 108, _Values((96, 4, 8), (104, 2, 4))),
    "Q4_K": _Block(_Values((16, 4, 32)), 0, _SixBitPairs()),
    "Q5_K": _Block(_Values((48, 4, 32), (16, 1, 32)), 0, _SixBitPairs()),
    "Q6_K": _Block(_Values((0, 4, 64), (128, 2, 32)), 208, _Values((192, 8, 1))),
    "IQ4_XS": _Block(_Values((8, 4, 16)), 0, _Values((4, 4, 1), (2, 2, 1))),
    "IQ4_NL": _Block(_Values((2, 4, 16))),
    "Q4_0": _Block(_Values((2, 4, 16))),
    "Q4_1": _Block(_Values((4, 4, 16))),
    "Q5_0": _Block(_Values((6, 4, 16), (2, 1, 1))),
    "Q5_1": _Block(_Values((8, 4, 16), (4, 1, 1))),
    "Q8_0": _Block(_Values((2, 8, 1))),
}


def encode(weight: QuantizedWeight, scheme: GgmlScheme) -> Tensor:
    """Bytes `[out, bytes in a row]`, of a weight on the scheme's settled grid."""
    block, codes = _BLOCKS[scheme.name], weight.codes.unflatten(-1, (-1, scheme.block))
    blocks = codes.new_zeros(*codes.shape[:-1], scheme.block_bytes)
    block.codes.write(blocks, codes)
    fields = [steps := weight.steps.float()]
    if not scheme.symmetric:
        fields.append(steps * weight.zeros)
    if block.multiples is None:
        units = torch.stack([steps, *(-minima for minima in fields[1:])], -1)
    else:
        parts = [scheme.in_units(field.mT, least=int(field is steps)) for field in fields]
        units, multiples = (torch.cat(own, -2).movedim(-1, -3) for own in zip(*parts, strict=True))
        middle = 1 << (block.multiples.bits - 1) if scheme.symmetric else 0
        block.multiples.write(blocks, (multiples + middle).to(torch.uint8))
    stored = units.half().contiguous().flatten().view(torch.uint8).view(*blocks.shape[:-1], -1)
    blocks[..., block.unit_at : block.unit_at + stored.shape[-1]] = stored
    return blocks.flatten(-2)


def _units(blocks: Tensor, scheme: GgmlScheme) -> Tensor:
    """`[..., 1, 1]`, or `[..., 2, 1]` with the minima's."""
    start = _BLOCKS[scheme.name].unit_at
    stored = blocks[..., start : start + (2 if scheme.symmetric else 4)].flatten().clone()
    return stored.view(torch.float16).view(*blocks.shape[:-1], -1, 1).float()


def decode_grid(rows: Tensor, scheme: GgmlScheme) -> tuple[Tensor, Tensor | None]:
    """Steps, and what is taken off each group, as `[out, groups]`."""
    block, blocks = _BLOCKS[scheme.name], rows.unflatten(-1, (-1, scheme.block_bytes))
    fields = (units := _units(blocks, scheme)).shape[-2]
    if block.multiples is None:
        units[..., 1:, :].neg_()
    else:
        count = fields * scheme.block // scheme.group_size
        middle = 1 << (block.multiples.bits - 1) if scheme.symmetric else 0
        multiples = block.multiples.read(blocks, count).float().sub_(middle)
        units = units * multiples.unflatten(-1, (fields, -1))
    steps, *minima = (field.flatten(-2) for field in units.unbind(-2))
    return steps, next(iter(minima), None)


def is_finite(rows: Tensor, scheme: GgmlScheme) -> bool:
    if scheme.name not in TYPES:
        return all(values(part, scheme).isfinite().all() for part in rows.split(_ROWS_AT_ONCE))
    return bool(_units(rows.unflatten(-1, (-1, scheme.block_bytes)), scheme).isfinite().all())


def _codes(rows: Tensor, scheme: GgmlScheme) -> Tensor:
    blocks = rows.unflatten(-1, (-1, scheme.block_bytes))
    return _BLOCKS[scheme.name].codes.read(blocks, scheme.block).flatten(-2)


def decode(rows: Tensor, scheme: GgmlScheme) -> QuantizedWeight:
    """What `encode` was given. Others' files may have steps of 0, which only `values` takes."""
    steps, minima = decode_grid(rows, scheme)
    if minima is None:
        zeros = torch.full_like(steps, scheme.middle_code, dtype=torch.uint8)
    else:
        zeros = zeros_of(-minima, steps)
    return scheme.holding(_codes(rows, scheme), steps, zeros)


def values(rows: Tensor, scheme: GgmlScheme) -> Tensor:
    """The float32 weight `[out, in]`, in any type that the gguf library knows."""
    if scheme.name not in TYPES:
        import gguf

        kind = gguf.GGMLQuantizationType[scheme.name]
        return torch.from_numpy(gguf.dequantize(rows.cpu().numpy(), kind)).to(rows.device)
    steps, minima = decode_grid(rows, scheme)
    codes = _codes(rows, scheme).unflatten(-1, (-1, scheme.group_size))
    zero = steps.new_full((), scheme.middle_code if minima is None else 0)
    result = scheme.levels(codes, zero).mul_(steps[..., None])
    return (result if minima is None else result.sub_(minima[..., None])).flatten(-2)


@dataclass(frozen=True, kw_only=True)
class BlockWeight(QuantizedWeight):
    """A weight whose `codes` are still whole blocks. Its steps and zero points are empty."""

    scheme: GgmlScheme

    @classmethod
    def of(cls, rows: Tensor, scheme: GgmlScheme) -> "BlockWeight":
        return cls(rows, rows[..., :0], rows[..., :0], scheme.bits, scheme=scheme)

    @property
    def in_features(self) -> int:
        return self.codes.shape[-1] // self.scheme.block_bytes * self.scheme.block

    def dequantize(self) -> Tensor:
        return values(self.codes, self.scheme)
