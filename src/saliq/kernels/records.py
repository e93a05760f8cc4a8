"""The layout for GPUs, at any width: one uint8 tensor `[panel, chunk, strip, record]`.

A chunk is 128 inputs. A record holds all that is needed to rebuild a strip's weights in a chunk, so
that one copy fetches it: the codes, in the order in which tensor cores take their first operand,
and then 16 steps for each span of inputs that shares them.

`uint` levels have 16 zero points after each span's steps. `int` levels are centered, and `fp`
levels are small floats. The steps of those two are relative to a second tensor, of float32
divisors `[panel, 64]`, so that 16-bit arithmetic has the range for them.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from saliq.kernels.layouts import PANEL, STRIP, in_panels
from saliq.schemes.minifloat import E2M1, E4M3, Minifloat, octave
from saliq.schemes.weight import FloatLevels, QuantizedWeight, integer_levels

CHUNK = 128
_FLOATS = {4: E2M1, 8: E4M3}
_NARROW = (torch.float16, torch.bfloat16)
_NVFP4_GROUP = 16
# Where each bit of a byte of two FP4 codes is stored. See `unlifted` in records.cuh.
_FP4_PLACES = (1, 2, 3, 7, 4, 5, 6, 0)


class Records(NamedTuple):
    levels: str
    bits: int
    step_dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"records-{self.levels}{self.bits}-{str(self.step_dtype).removeprefix('torch.')}"

    @property
    def has_zeros(self) -> bool:
        return self.levels == "uint"

    @property
    def elements(self) -> Minifloat | None:
        return _FLOATS[self.bits] if self.levels == "fp" else None

    @property
    def code_bytes(self) -> int:
        return STRIP * CHUNK * self.bits // 8

    @property
    def span_bytes(self) -> int:
        return STRIP * (self.step_dtype.itemsize + self.has_zeros)

    def record_bytes(self, span: int) -> int:
        return self.code_bytes + CHUNK // span * self.span_bytes


LAYOUTS = {
    records.name: records
    for records in itertools.starmap(
        Records,
        (
            *itertools.product(["uint"], range(2, 9), _NARROW),
            *itertools.product(["int"], range(2, 9), [torch.float32]),
            *itertools.product(["fp"], [4], [torch.float8_e4m3fn, torch.bfloat16, torch.float32]),
            ("fp", 8, torch.float32),
        ),
    )
}

# A strip's output is 2 * quad + odd. A chunk's input is
# 64 * half + 16 * slice + 8 * upper + 2 * member + second, and a warp's lane is 4 * quad + member.
# In each half, a lane has two streams of 16 codes: one in the low bits of its words, and one in the
# high. They differ in `second`.
_LOGICAL = ("panel", "strip", "quad", "odd", "chunk", "half", "slice", "upper", "member", "second")
_STREAMS = ("panel", "chunk", "strip", "half", "quad", "member", "second", "slice", "upper", "odd")
# A lane reads up to four words in one load.
_BY_STREAM = ("record", "half", "lane", "second", "load", "word", "byte")
_STORED = ("record", "half", "load", "lane", "word", "second", "byte")
_EXTENTS = {"panel": -1, "strip": 4, "quad": 8, "slice": 4, "member": 4, "record": -1, "lane": 32}

Axes = tuple[str, ...]


def span(group_width: int, in_features: int) -> int:
    """The inputs of a record that share one stored step. Wider groups repeat theirs."""
    return CHUNK if group_width == in_features else math.gcd(group_width, CHUNK)


def _levels(weight: QuantizedWeight) -> str | None:
    if isinstance(weight.levels, FloatLevels):
        return "fp" if weight.levels.elements == _FLOATS.get(weight.bits) else None
    if weight.levels is not integer_levels or weight.zeros.dtype != torch.uint8:
        return None
    if weight.inputs is not None and (weight.zeros == 1 << weight.bits - 1).all():
        return "int"
    return "uint" if weight.steps.dtype in _NARROW else None


def can_hold(weight: QuantizedWeight) -> bool:
    is_regular = weight.order is None and weight.bits > 1 and weight.group_width % 8 == 0
    return is_regular and _levels(weight) is not None


def _reorder(values: Tensor, old: Axes, new: Axes, **extents: int) -> Tensor:
    shaped = values.reshape([(_EXTENTS | extents).get(axis, 2) for axis in old])
    return shaped.permute([old.index(axis) for axis in new])


def _loads(bits: int) -> dict[str, int]:
    return {"word": math.gcd(bits, 4), "load": bits // math.gcd(bits, 4)}


def _as_stream(codes: Tensor, bits: int) -> Tensor:
    count = 8 // math.gcd(bits, 8)
    codes = codes.reshape(-1, count)
    stream = codes.new_zeros(len(codes), count * bits // 8)
    for index, code in enumerate(codes.unbind(1)):
        byte, place = divmod(index * bits, 8)
        stream[:, byte] |= code << place
        if place + bits > 8:
            stream[:, byte + 1] |= code >> 8 - place
    return stream


def _from_stream(stream: Tensor, bits: int) -> Tensor:
    count = 8 // math.gcd(bits, 8)
    stream, codes = stream.reshape(-1, count * bits // 8), []
    for byte, place in (divmod(index * bits, 8) for index in range(count)):
        rest = stream[:, byte + 1] << 8 - place if place + bits > 8 else 0
        codes.append((stream[:, byte] >> place | rest) & (1 << bits) - 1)
    return torch.stack(codes, 1)


def _moved_bits(stream: Tensor, old: Iterable[int], new: Iterable[int]) -> Tensor:
    moved = torch.zeros_like(stream)
    for source, target in zip(old, new, strict=True):
        moved |= (stream >> source & 1) << target
    return moved


def _relative_steps(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """And each output's divisor, which gives its steps back exactly."""
    steps = weight.steps.float()
    is_fp4 = weight.bits == 4 and isinstance(weight.levels, FloatLevels)
    if is_fp4 and weight.group_width == _NVFP4_GROUP:
        divisors = steps.new_full((len(steps), 1), weight.global_scale)
        narrow = (steps * divisors).abs_().to(torch.float8_e4m3fn)
        if torch.equal(narrow.float() / weight.global_scale, steps):
            return narrow, divisors
    divisors = 1 / octave(steps.abs().amax(1, keepdim=True)).clamp_(2.0**-100, 2.0**100)
    relative = steps * divisors
    is_narrow = is_fp4 and torch.equal(relative.bfloat16().float(), relative)
    return relative.bfloat16() if is_narrow else relative, divisors


def pack(weight: QuantizedWeight) -> tuple[Records, tuple[Tensor, ...]]:
    levels, bits = _levels(weight), weight.bits
    assert levels is not None
    codes = in_panels(pad(weight.codes, (0, -weight.in_features % CHUNK)))
    panels, chunks = len(codes), codes.shape[2] // CHUNK
    streams = _as_stream(_reorder(codes, _LOGICAL, _STREAMS, chunk=chunks), bits)
    if (levels, bits) == ("fp", 4):
        streams = _moved_bits(streams, range(8), _FP4_PLACES)
    packed = _reorder(streams, _BY_STREAM, _STORED, **_loads(bits))

    width = span(weight.group_width, weight.in_features)
    starts = torch.arange(0, chunks * CHUNK, width, device=codes.device)
    groups = starts.clamp(max=weight.in_features - 1) // weight.group_width

    def by_span(values: Tensor) -> Tensor:
        in_bytes = values.reshape(-1).contiguous().view(torch.uint8).view(*values.shape, -1)
        shaped = in_panels(in_bytes[:, groups].flatten(1))
        shaped = shaped.reshape(panels, PANEL // STRIP, STRIP, chunks, CHUNK // width, -1)
        return shaped.permute(0, 3, 1, 4, 2, 5).flatten(4)

    steps, divisors = (weight.steps, None) if levels == "uint" else _relative_steps(weight)
    spans = [by_span(steps), by_span(weight.zeros)] if divisors is None else [by_span(steps)]
    parts = packed.reshape(panels, chunks, PANEL // STRIP, -1), torch.cat(spans, 4).flatten(3)
    more = () if divisors is None else (in_panels(divisors, 1.0)[..., 0].contiguous(),)
    return Records(levels, bits, steps.dtype), (torch.cat(parts, 3).contiguous(), *more)


def unpack(
    layout: Records, tensors: tuple[Tensor, ...], in_features: int, group_width: int
) -> QuantizedWeight:
    """With the outputs that fill the last panel."""
    records, bits = tensors[0], layout.bits
    outputs, chunks = len(records) * PANEL, records.shape[1]
    streams = _reorder(records[..., : layout.code_bytes], _STORED, _BY_STREAM, **_loads(bits))
    if layout.elements is E2M1:
        streams = _moved_bits(streams, _FP4_PLACES, range(8))
    codes = _reorder(_from_stream(streams, bits), _STREAMS, _LOGICAL, chunk=chunks)
    codes = codes.reshape(outputs, -1)[:, :in_features]

    spans = records[..., layout.code_bytes :].unflatten(3, (-1, layout.span_bytes))
    starts = torch.arange(0, in_features, group_width, device=records.device)
    firsts = starts // span(group_width, in_features)

    def by_group(values: Tensor) -> Tensor:
        return values.permute(0, 2, 4, 1, 3).reshape(outputs, -1)[:, firsts]

    step_bytes = STRIP * layout.step_dtype.itemsize
    steps = spans[..., :step_bytes].contiguous().view(layout.step_dtype)
    if layout.has_zeros:
        return QuantizedWeight(codes, by_group(steps), by_group(spans[..., step_bytes:]), bits)
    steps = by_group(steps.float()) / tensors[1].reshape(-1, 1)
    zeros = codes.new_full(steps.shape, 0 if layout.elements else 1 << bits - 1)
    levels = FloatLevels(layout.elements) if layout.elements else integer_levels
    return QuantizedWeight(codes, steps, zeros, bits, levels)
