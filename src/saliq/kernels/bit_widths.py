"""The `interleaved` layout for codes of any width but 4.

    words  int32 [panel, strip, blocks * bits, 16]    a block is 32 inputs, in `bits` words

Steps and zero points lie as at 4 bits. A block is eight *quads*: of each eight inputs, the even
ones and the odd ones. A quad has a code in each byte of a word, so one shift and one mask
unpack it. Quads fill the bytes from their lowest bit, word by word. At 3, 5 and 6 bits the last two
or three do not fit so, and are split over the bits that the others leave.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from saliq.kernels import layouts
from saliq.schemes import WIDTHS
from saliq.schemes.weight import QuantizedWeight

BLOCK = 32
LAYOUTS = {bits: f"{layouts.INTERLEAVED}-{bits}" for bits in WIDTHS if bits != 4}
BITS = {name: bits for bits, name in LAYOUTS.items()}

# A run of a quad's bits: the quad, its first bit, their count, their word and place.
_Piece = tuple[int, int, int, int, int]
_SPLIT: dict[int, list[_Piece]] = {
    3: [(6, 0, 2, 0, 6), (7, 0, 2, 1, 6), (6, 2, 1, 2, 6), (7, 2, 1, 2, 7)],
    5: [
        *((5 + word, 0, 3, word, 5) for word in range(3)),
        *((5, 3, 2, 3, 5), (6, 3, 2, 4, 5), (7, 3, 1, 3, 7), (7, 4, 1, 4, 7)),
    ],
    6: [(6 + word // 3, word % 3 * 2, 2, word, 6) for word in range(6)],
}


def fewest_inputs(bits: int) -> int:
    """That fill whole words and whole octets."""
    return BLOCK if bits in _SPLIT else max(8, 32 // bits)


def _pieces(bits: int) -> list[_Piece]:
    per_byte = 8 // bits
    whole = [(q, 0, bits, q // per_byte, q % per_byte * bits) for q in range(per_byte * bits)]
    return whole + _SPLIT.get(bits, [])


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
