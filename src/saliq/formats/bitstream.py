"""Values of any width side by side in int32 words, lowest bit first. A value may straddle two."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

WORD_BITS = 32
NIBBLES_PER_WORD = 8


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // WORD_BITS)


def whole_words(bits: int) -> int:
    """The fewest values that leave no word half full."""
    return WORD_BITS // math.gcd(WORD_BITS, bits)


def pack_nibbles(values: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    """Along the last axis of uint8 `values`, which is padded with zeros to fill its last word."""
    if missing := -values.shape[-1] % (2 * dtype.itemsize):
        values = pad(values, (0, missing))
    pairs = values[..., 0::2] | (values[..., 1::2] << 4)
    return pairs.contiguous().view(-1).view(dtype).view(*values.shape[:-1], -1)


def unpack_nibbles(words: Tensor) -> Tensor:
    pairs = words.reshape(-1).view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), dim=1).view(*words.shape[:-1], -1)


def pack(values: Tensor, bits: int) -> Tensor:
    """Along the last axis of uint8 `values`. The last word is filled with zeros."""
    if bits == 4:
        return pack_nibbles(values)
    count = values.shape[-1]
    # Eight values fill `bits` bytes.
    octets = pad(values, (0, -count % WORD_BITS)).unflatten(-1, (-1, 8))
    packed = octets.new_zeros(*octets.shape[:-1], bits)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        packed[..., byte] |= octets[..., index] << shift
        if shift + bits > 8:
            packed[..., byte + 1] |= octets[..., index] >> (8 - shift)
    return packed.flatten(-2).view(torch.int32)[..., : words_for(count, bits)].contiguous()


def unpack(words: Tensor, bits: int) -> Tensor:
    """Every value that the words have room for, as uint8."""
    if bits == 4:
        return unpack_nibbles(words)
    stream = words.reshape(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    packed = pad(stream, (0, -stream.shape[-1] % bits)).unflatten(-1, (-1, bits))
    octets = packed.new_empty(*packed.shape[:-1], 8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        value = packed[..., byte] >> shift
        if shift + bits > 8:
            value |= packed[..., byte + 1] << (8 - shift)
        octets[..., index] = value & ((1 << bits) - 1)
    return octets.flatten(-2)[..., : words.shape[-1] * WORD_BITS // bits]
