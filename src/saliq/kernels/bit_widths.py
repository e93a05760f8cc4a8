"""The `interleaved` layout for codes of 2, 3 and 8 bits. CPUs and GPUs both read it.

    words  int32 [panel, strip, blocks * bits, 16]    a block is 32 inputs, in `bits` words

Steps and zero points lie as at 4 bits. A block is eight *quads*: of each eight inputs, the even
ones and the odd ones. A quad has a code in each byte of a word, so one shift and one mask
unpack it. Quads fill the bytes from their lowest bit, word by word. At 3 bits only six fit so. The
last two have their low bits atop the first two words, and their high bits atop the third.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from saliq.kernels import layouts
from saliq.schemes.weight import QuantizedWeight

BLOCK = 32
LAYOUTS = {bits: f"{layouts.INTERLEAVED}-{bits}" for bits in (2, 3, 8)}
BITS = {name: bits for bits, name in LAYOUTS.items()}


def _pieces(bits: int) -> list[tuple[int, int, int, int, int]]:
    """Each run of a quad's bits: the quad, its first bit, their count, their word and place."""
    per_byte = 8 // bits
    whole = [(q, 0, bits, q // per_byte, q % per_byte * bits) for q in range(per_byte * bits)]
    split = [(6, 0, 2, 0, 6), (7, 0, 2, 1, 6), (6, 2, 1, 2, 6), (7, 2, 1, 2, 7)]
    return whole + (split if bits == 3 else [])


def pack(weight: QuantizedWeight) -> tuple[Tensor, ...]:
    codes = pad(weight.codes, (0, -weight.in_features % BLOCK))
    quads = codes.unflatten(1, (-1, 4, 4, 2)).mT.flatten(2, 3)  # [out, block, quad, byte]
    packed = quads.new_zeros(*quads.shape[:2], weight.bits, 4)
    for quad, first, count, word, place in _pieces(weight.bits):
        packed[:, :, word] |= (quads[:, :, quad] >> first & ((1 << count) - 1)) << place
    return layouts.interleave(packed.flatten(1).view(torch.int32), weight)


def unpack(tensors: tuple[Tensor, ...], in_features: int, bits: int) -> QuantizedWeight:
    words, steps, zeros = (tensor.mT.flatten(0, -2) for tensor in tensors)
    packed = words.flatten().view(torch.uint8).view(len(words), -1, bits, 4)
    quads = packed.new_zeros(*packed.shape[:2], 8, 4)
    for quad, first, count, word, place in _pieces(bits):
        quads[:, :, quad] |= (packed[:, :, word] >> place & ((1 << count) - 1)) << first
    codes = quads.unflatten(2, (4, 2)).mT.flatten(1)
    return QuantizedWeight(codes[:, :in_features], steps, zeros, bits)
