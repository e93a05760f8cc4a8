"""How the Triton kernels rebuild weights from records, whose layout `records.py` describes."""

import triton
import triton.language as tl

from saliq.kernels.layouts import PANEL, STRIP
from saliq.kernels.records import CHUNK

_PANEL, _STRIP, _CHUNK = tl.constexpr(PANEL), tl.constexpr(STRIP), tl.constexpr(CHUNK)


@triton.jit
def _words(lanes: tl.tensor, word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    TOGETHER: tl.constexpr = 1 if BITS % 2 else 2 if BITS % 4 else 4
    quad, half, member = tl.arange(0, 32), tl.arange(0, 2), tl.arange(0, 4)
    lane = quad[:, None, None] % 8 * 4 + member[None, None, :]
    first = lanes[:, None, None] + half[None, :, None] * (32 * BITS) + lane * TOGETHER
    places = word // TOGETHER * (32 * TOGETHER) + word % TOGETHER
    return tl.load(first[:, :, :, None] + places[None, None, None, :])


@triton.jit
def _codes(
    start: tl.tensor, RECORD: tl.constexpr, BITS: tl.constexpr, IS_FLOAT: tl.constexpr
) -> tl.tensor:
    lanes = start.to(tl.pointer_type(tl.int32)) + tl.arange(0, 32) // 8 * (RECORD // 4)
    if 16 % BITS == 0:
        words = _words(lanes, tl.arange(0, BITS), BITS)[:, :, :, :, None]
        if IS_FLOAT and BITS == 4:
            even = (words >> 1 & 0x07070707) | (words >> 4 & 0x08080808)
            words = even | (words & 0x70707070) | (words & 0x01010101) << 7
        pairs = words >> (tl.arange(0, 16 // BITS) * BITS)[None, None, None, None, :]
        pairs = pairs.reshape(32, 2, 4, 16)
    else:
        first = tl.arange(0, 16) * BITS
        place = (first % 16)[None, None, None, :]
        own_bits = (0xFFFF >> place) * 0x10001
        rest = _words(lanes, (first + BITS - 1) // 16, BITS) << (16 - place)
        pairs = (_words(lanes, first // 16, BITS) >> place & own_bits) | (rest & ~own_bits)
    codes = tl.join(pairs, pairs >> 16) & ((1 << BITS) - 1)
    # From (quad, half, member, slice, upper, odd, second) to the order of outputs and inputs.
    return codes.reshape(32, 2, 4, 4, 2, 2, 2).permute(0, 5, 1, 3, 4, 2, 6)


@triton.jit
def _small_floats(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """E2M1 or E4M3. Through float16, whose subnormal numbers no chip flushes."""
    magnitudes = (codes & ((1 << BITS - 1) - 1)) << (9 if BITS == 4 else 7)
    bits = (magnitudes | codes >> BITS - 1 << 15).to(tl.int16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * (16384.0 if BITS == 4 else 256.0)


@triton.jit
def record_weights(
    records: tl.tensor,
    divisors: tl.tensor,
    panel: tl.tensor,
    chunk: tl.tensor,
    in_features: int,
    BITS: tl.constexpr,
    IS_FLOAT: tl.constexpr,
    SPAN: tl.constexpr,
    STEP_BYTES: tl.constexpr,
    BFLOAT_STEPS: tl.constexpr,
) -> tl.tensor:
    """As float32 `[64 outputs, 128 inputs]`. Records without `divisors` have zero points."""
    SPANS: tl.constexpr = _CHUNK // SPAN
    CODE_BYTES: tl.constexpr = _STRIP * _CHUNK * BITS // 8
    SPAN_BYTES: tl.constexpr = _STRIP * (STEP_BYTES + 1 if divisors is None else STEP_BYTES)
    RECORD: tl.constexpr = CODE_BYTES + SPANS * SPAN_BYTES
    start = records + (panel.to(tl.int64) * tl.cdiv(in_features, _CHUNK) + chunk) * (4 * RECORD)
    codes = _codes(start, RECORD, BITS, IS_FLOAT).reshape(_PANEL, SPANS, SPAN)

    outputs = tl.arange(0, _PANEL)[:, None]
    spans = outputs // _STRIP * RECORD + CODE_BYTES + tl.arange(0, SPANS)[None, :] * SPAN_BYTES
    places = spans // STEP_BYTES + outputs % _STRIP
    if STEP_BYTES == 4:
        steps = tl.load(start.to(tl.pointer_type(tl.float32)) + places)
    elif STEP_BYTES == 1:
        steps = _small_floats(tl.load(start + places).to(tl.int32), 8)
    elif BFLOAT_STEPS:
        bits = tl.load(start.to(tl.pointer_type(tl.int16)) + places)
        steps = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        steps = tl.load(start.to(tl.pointer_type(tl.float16)) + places).to(tl.float32)

    if IS_FLOAT:
        levels = _small_floats(codes, BITS)
    else:
        # As the mantissa of 2**23, a code becomes a float without the slow conversion.
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    if divisors is None:
        zeros = tl.load(start + spans + STEP_BYTES * _STRIP + outputs % _STRIP)
        levels -= zeros.to(tl.float32)[:, :, None]
    else:
        steps /= tl.load(divisors + panel * _PANEL + outputs)
        if not IS_FLOAT:
            levels -= 1 << BITS - 1
    return (levels * steps[:, :, None]).reshape(_PANEL, _CHUNK)
