"""The two ways in which 4-bit codes are packed. Both cut the outputs into panels of 64.

`interleaved`, for CPUs, keeps neighbouring outputs in neighbouring vector lanes. A panel's four
strips of 16 outputs lie apart, because one core reads four streams faster than it reads one:

    words  int32 [panel, strip, in / 8, 16]    eight consecutive inputs, lowest nibble first
    steps        [panel, group, 64]
    zeros  uint8 [panel, group, 64]

`records`, for GPUs, is one uint8 tensor [panel, chunk, strip, record], where a chunk is 128 inputs
and a strip is 16 outputs. A record holds all that is needed to rebuild those weights, so that one
copy fetches it: 1024 bytes of codes, in the order in which tensor cores take their first operand,
then 16 steps and 16 zero points for each span of inputs that shares them.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from saliq.kernels.cpu import huge_pages
from saliq.schemes.weight import QuantizedWeight

PANEL = 64
STRIP = 16
CHUNK = 128
CODE_BYTES = STRIP * CHUNK // 2
SPAN_BYTES = STRIP * 3

INTERLEAVED = "interleaved"
# Records hide the dtype of their steps, so the layout's name carries it.
RECORD_STEPS = {"records-float16": torch.float16, "records-bfloat16": torch.bfloat16}

# A strip's output is 2 * quad + odd. A chunk's input is
# 64 * half + 16 * word + 8 * upper + 2 * member + second, and a warp's lane is 4 * quad + member.
_LOGICAL = ("panel", "strip", "quad", "odd", "chunk", "half", "word", "upper", "member", "second")
_STORED = ("panel", "chunk", "strip", "half", "quad", "member", "word", "second", "upper", "odd")
_EXTENTS = {"strip": 4, "quad": 8, "word": 4, "member": 4}


def span(group_width: int, in_features: int) -> int:
    """The inputs of a record that share one stored step. Wider groups repeat theirs."""
    return CHUNK if group_width == in_features else math.gcd(group_width, CHUNK)


def _in_panels(rows: Tensor) -> Tensor:
    return pad(rows, (0, 0, 0, -len(rows) % PANEL)).unflatten(0, (-1, PANEL))


def _join_nibbles(pairs: Tensor) -> Tensor:
    return pairs[..., 0] | (pairs[..., 1] << 4)


def _split_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), dim=-1)


def pack_interleaved(weight: QuantizedWeight) -> tuple[Tensor, ...]:
    codes = pad(weight.codes, (0, -weight.in_features % 8))
    words = _join_nibbles(codes.unflatten(1, (-1, 2))).contiguous().view(torch.int32)
    return interleave(words, weight)


def interleave(words: Tensor, weight: QuantizedWeight) -> tuple[Tensor, ...]:
    """`words` `[out, words]` are the codes of `weight`."""
    strips = _in_panels(words).unflatten(1, (-1, STRIP))
    parts = (strips, _in_panels(weight.steps), _in_panels(weight.zeros))
    return tuple(huge_pages.concatenate([part.mT]) for part in parts)


def unpack_interleaved(tensors: tuple[Tensor, ...], in_features: int) -> QuantizedWeight:
    words, steps, zeros = (tensor.mT.flatten(0, -2) for tensor in tensors)
    codes = _split_nibbles(words.flatten().view(torch.uint8)).view(len(words), -1)
    return QuantizedWeight(codes[:, :in_features], steps, zeros)


def _reorder(codes: Tensor, old: tuple[str, ...], new: tuple[str, ...], chunks: int) -> Tensor:
    extents = _EXTENTS | {"panel": -1, "chunk": chunks}
    shaped = codes.reshape([extents.get(axis, 2) for axis in old])
    return shaped.permute([old.index(axis) for axis in new])


def pack_records(weight: QuantizedWeight) -> Tensor:
    codes = _in_panels(pad(weight.codes, (0, -weight.in_features % CHUNK)))
    panels, chunks = len(codes), codes.shape[2] // CHUNK
    packed = _join_nibbles(_reorder(codes, _LOGICAL, _STORED, chunks)).flatten(3)

    width = span(weight.group_width, weight.in_features)
    starts = torch.arange(0, chunks * CHUNK, width, device=codes.device)
    groups = starts.clamp(max=weight.in_features - 1) // weight.group_width

    def by_span(values: Tensor) -> Tensor:
        shaped = _in_panels(values[:, groups]).reshape(panels, -1, STRIP, chunks, CHUNK // width)
        return shaped.permute(0, 3, 1, 4, 2).contiguous().view(torch.uint8)

    spans = torch.cat((by_span(weight.steps), by_span(weight.zeros)), dim=4)
    return torch.cat((packed, spans.flatten(3)), dim=3).contiguous()


def unpack_records(
    records: Tensor, step_dtype: torch.dtype, in_features: int, group_width: int
) -> QuantizedWeight:
    outputs, chunks = len(records) * PANEL, records.shape[1]
    codes = _reorder(_split_nibbles(records[..., :CODE_BYTES]), _STORED, _LOGICAL, chunks)

    spans = records[..., CODE_BYTES:].unflatten(3, (-1, SPAN_BYTES))
    starts = torch.arange(0, in_features, group_width, device=records.device)
    firsts = starts // span(group_width, in_features)

    def by_group(values: Tensor) -> Tensor:
        return values.permute(0, 2, 4, 1, 3).reshape(outputs, -1)[:, firsts]

    return QuantizedWeight(
        codes.reshape(outputs, -1)[:, :in_features],
        by_group(spans[..., : 2 * STRIP].contiguous().view(step_dtype)),
        by_group(spans[..., 2 * STRIP :]),
    )
