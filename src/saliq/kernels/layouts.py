"""Every layout cuts the outputs into panels of 64, and those into strips of 16.

`interleaved`, for 4 bits on CPUs, keeps neighbouring outputs in neighbouring vector lanes. A
panel's strips lie apart, because one core reads four streams faster than it reads one:

    words  int32 [panel, strip, in / 8, 16]    eight consecutive inputs, lowest nibble first
    steps        [panel, group, 64]
    zeros  uint8 [panel, group, 64]
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from saliq.kernels.cpu import huge_pages
from saliq.schemes.weight import QuantizedWeight

PANEL = 64
STRIP = 16

INTERLEAVED = "interleaved"


def in_panels(rows: Tensor, filler: float = 0) -> Tensor:
    return pad(rows, (0, 0, 0, -len(rows) % PANEL), value=filler).unflatten(0, (-1, PANEL))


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
    strips = in_panels(words).unflatten(1, (-1, STRIP))
    parts = (strips, in_panels(weight.steps), in_panels(weight.zeros))
    return tuple(huge_pages.concatenate([part.mT]) for part in parts)


def unpack_interleaved(tensors: tuple[Tensor, ...], in_features: int) -> QuantizedWeight:
    words, steps, zeros = (tensor.mT.flatten(0, -2) for tensor in tensors)
    codes = _split_nibbles(words.flatten().view(torch.uint8)).view(len(words), -1)
    return QuantizedWeight(codes[:, :in_features], steps, zeros)
