"""How the Triton kernels unpack widths other than 4, whose layout `bit_widths.py` describes."""

import triton
import triton.language as tl

from saliq.kernels.bit_widths import BLOCK
from saliq.kernels.layouts import CHUNK, PANEL, STRIP

_PANEL, _STRIP, _CHUNK = tl.constexpr(PANEL), tl.constexpr(STRIP), tl.constexpr(CHUNK)
_BLOCK = tl.constexpr(BLOCK)


@triton.jit
def _piece(
    blocks: tl.tensor, word: tl.constexpr, SHIFT: tl.constexpr, MASK: tl.constexpr
) -> tl.tensor:
    return tl.load(blocks + word * _STRIP) >> SHIFT & MASK * 0x01010101


@triton.jit
def quad_codes(blocks: tl.tensor, quad: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """With other bits above each code. The compiler merges the loads of one word."""
    PER_BYTE: tl.constexpr = 8 // BITS
    SPLIT: tl.constexpr = quad - PER_BYTE * BITS
    if SPLIT < 0:
        codes = tl.load(blocks + quad // PER_BYTE * _STRIP) >> quad % PER_BYTE * BITS
    elif BITS == 3:
        codes = _piece(blocks, SPLIT, 6, 3) | _piece(blocks, 2, 4 + SPLIT, 4)
    elif BITS == 6:
        codes = _piece(blocks, 3 * SPLIT, 6, 3) | _piece(blocks, 3 * SPLIT + 1, 4, 12)
        codes |= _piece(blocks, 3 * SPLIT + 2, 2, 48)
    elif SPLIT < 2:
        codes = _piece(blocks, SPLIT, 5, 7) | _piece(blocks, 3 + SPLIT, 2, 24)
    else:
        codes = _piece(blocks, 2, 5, 7) | _piece(blocks, 3, 4, 8) | _piece(blocks, 4, 3, 16)
    return codes


@triton.jit
def _code(quads: tl.tensor, byte: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    # As the mantissa of 2**23, a code becomes a float without the slow conversion.
    return ((quads >> 8 * byte) & ((1 << BITS) - 1) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _four_quads(blocks: tl.tensor, odd: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    even_octets = tl.join(quad_codes(blocks, odd, BITS), quad_codes(blocks, odd + 4, BITS))
    return tl.join(
        even_octets, tl.join(quad_codes(blocks, odd + 2, BITS), quad_codes(blocks, odd + 6, BITS))
    )


@triton.jit
def interleaved_weights(
    words: tl.tensor,
    steps: tl.tensor,
    zeros: tl.tensor,
    panel: tl.tensor,
    chunk: tl.tensor,
    in_features: int,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Exactly, as float32 `[64 outputs, 128 inputs]`. Past the end, the last block repeats."""
    count, first = in_features // _BLOCK, panel.to(tl.int64) * _PANEL
    outputs = tl.arange(0, _PANEL)[:, None]
    own = tl.minimum(chunk * (_CHUNK // _BLOCK) + tl.arange(0, _CHUNK // _BLOCK), count - 1)[
        None, :
    ]
    within = (outputs // _STRIP * count + own) * (BITS * _STRIP) + outputs % _STRIP
    blocks = words + first * count * BITS + within
    quads = tl.join(_four_quads(blocks, 0, BITS), _four_quads(blocks, 1, BITS))
    even_bytes = tl.join(_code(quads, 0, BITS), _code(quads, 2, BITS))
    codes = tl.join(even_bytes, tl.join(_code(quads, 1, BITS), _code(quads, 3, BITS)))
    # From (output, block, octet, odd, byte) to the order of the inputs.
    codes = codes.reshape(_PANEL, _CHUNK // _BLOCK, 4, 2, 4).permute(0, 1, 2, 4, 3)

    groups = first * (in_features // GROUP) + (own * _BLOCK // GROUP * _PANEL + outputs)
    levels = codes.reshape(_PANEL, _CHUNK // _BLOCK, _BLOCK)
    levels -= (tl.load(zeros + groups).to(tl.float32) + 8388608.0)[:, :, None]
    return (levels * tl.load(steps + groups).to(tl.float32)[:, :, None]).reshape(_PANEL, _CHUNK)
