// Products with the `lanes` layout, written in the vector extensions of GCC and Clang.
//
// The exact product works in float32 on any processor. The rounded one, for x86 and Arm, rounds each
// block of 32 inputs to 8 bits and multiplies integers. Both treat every row alike, whatever its
// neighbours and however many threads there are.
//
// The file is compiled once for each width that a model has. `widths.py` describes those besides 4.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512BW__)
#define LANES 16
#define SUMS 16
#define X86(name) _mm512_##name
typedef __m512i Bits;
#elif defined(__AVX2__)
#define LANES 8
#define SUMS 8
#define X86(name) _mm256_##name
typedef __m256i Bits;
#elif defined(__aarch64__)
#define LANES 4
#define SUMS 8
typedef int32x4_t Bits;
#else
#define LANES 4
#define SUMS 8
#endif

#ifndef BITS
#define BITS 4
#endif
// The fewest inputs that fill whole words and whole octets.
#define RUN (8 % BITS ? 32 : BITS == 2 ? 16 : 8)
#define WORDS(inputs) ((inputs) / RUN * (RUN * BITS / 32))

#define PANEL 64
#define STRIP 16
#define VECTORS (PANEL / LANES)
#define BLOCK 32
// The sums of a tile's rows stay in registers, and those of a band's rows in the L1 cache.
#define TILE 4
#define BAND 32
// With 32 registers, rounded rows go two tiles at a time and share more of the unpacking.
#define TALL_TILE (LANES == 16 ? 2 * TILE : TILE)
// With AVX-512, fetching earlier and only into the L2 cache streams faster.
#define PREFETCH_WORDS ((LANES == 16 ? 32 : 16) * STRIP)
#define PREFETCH_LOCALITY (LANES == 16 ? 2 : 3)

#define VECTOR __attribute__((vector_size(LANES * 4), aligned(4), may_alias))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef float Floats VECTOR;
typedef int32_t Integers VECTOR;
typedef uint32_t Words VECTOR;

// GOMP_parallel, or anything else that calls `work(job)` on several threads and waits for them.
typedef void (*Team)(void (*work)(void *), void *job, unsigned threads, unsigned flags);

typedef struct {
    int64_t rows, out_features, in_features, group_width;
    int64_t bfloat_steps, bfloat_values, rounded;  // other steps are float16, other values float32
    Team team;
} Plan;

typedef struct {
    int32_t quads[BLOCK / 4];  // of every eight inputs, the even ones and then the odd ones
    float scale, sum;
} Block;

// Most of the rounding error comes from the few blocks that hold a row's outliers. For a block
// whose scale is over LOUD times its row's mean, what rounding left over is rounded and multiplied too.
#define LOUD 1.25f

typedef struct {
    Block block;
    int32_t first_input, row;  // a band's remainders are in this order, and end at INT32_MAX
} Remainder;

typedef struct {
    Plan plan;
    const uint32_t *words;
    const uint16_t *steps;
    const uint8_t *zeros;
    const void *x;
    const float *bias;
    void *result;
    int64_t result_stride;
    void *inputs;  // `x` in the order read: by band, then by block or octet, then by row
    Remainder *remainders;
    int64_t claimed;
} Job;

// One group of one panel.
typedef struct {
    const uint32_t *words;
    int64_t width, stride;  // words from one strip to the next
    Floats steps[VECTORS], zeros[VECTORS];
} Group;

// Any number of threads may work on one job; they share out its bands, and then its panels.
INLINE int64_t claim(Job *job) { return __atomic_fetch_add(&job->claimed, 1, __ATOMIC_RELAXED); }

INLINE void widen_bfloat(const uint16_t *restrict stored, void *restrict values, int count) {
    for (int i = 0; i < count; i++) {
        const uint32_t bits = (uint32_t)stored[i] << 16;
        memcpy((float *)values + i, &bits, sizeof bits);
    }
}

INLINE void widen_half_steps(const uint16_t *stored, Floats *steps) {
#if defined(__AVX512BW__)
    for (int v = 0; v < VECTORS; v++)
        steps[v] = _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)stored + v));
#elif defined(__AVX2__) && defined(__F16C__)
    for (int v = 0; v < VECTORS; v++)
        steps[v] = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)stored + v));
#elif defined(__aarch64__)
    for (int v = 0; v < VECTORS; v++)
        steps[v] = (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(stored + v * LANES)));
#else
    // The subnormal case avoids arithmetic that flush-to-zero would change.
    uint32_t bits[PANEL];
    for (int i = 0; i < PANEL; i++) {
        const int32_t magnitude = stored[i] & 0x7fff;
        const union { float value; uint32_t bits; } subnormal = {magnitude * 0x1p-24f};
        const uint32_t normal = (magnitude << 13) + ((magnitude < 0x7c00 ? 112 : 224) << 23);
        bits[i] = (uint32_t)(stored[i] & 0x8000) << 16 | (magnitude < 0x400 ? subnormal.bits : normal);
    }
    memcpy(steps, bits, sizeof bits);
#endif
}

INLINE void load_group(const Job *job, int64_t panel, int64_t index, int64_t groups,
                       Group *restrict group) {
    const uint16_t *steps = job->steps + (panel * groups + index) * PANEL;
    const uint8_t *zeros = job->zeros + (panel * groups + index) * PANEL;
    __builtin_prefetch(steps + 4 * PANEL);
    __builtin_prefetch(steps + 4 * PANEL + PANEL / 2);
    __builtin_prefetch(zeros + 4 * PANEL);
    group->width = job->plan.group_width;
    group->stride = WORDS(job->plan.in_features + (BITS == 4 ? 0 : -job->plan.in_features & (BLOCK - 1))) * STRIP;
    group->words = job->words + panel * (PANEL / STRIP) * group->stride + index * WORDS(group->width) * STRIP;
    if (job->plan.bfloat_steps) widen_bfloat(steps, group->steps, PANEL);
    else widen_half_steps(steps, group->steps);
    float widened[PANEL];
    for (int i = 0; i < PANEL; i++) widened[i] = zeros[i];
    memcpy(group->zeros, widened, sizeof widened);
}

INLINE void load_inputs(const Job *job, int64_t place, float *values, int count) {
    if (job->plan.bfloat_values) widen_bfloat((const uint16_t *)job->x + place, values, count);
    else memcpy(values, (const float *)job->x + place, count * sizeof(float));
}

INLINE void store_results(const Job *job, int64_t place, const Floats *values, int count) {
    if (!job->plan.bfloat_values) {
        memcpy((float *)job->result + place, values, count * sizeof(float));
        return;
    }
    uint32_t bits[PANEL];
    uint16_t narrowed[PANEL];
    memcpy(bits, values, sizeof bits);
    for (int i = 0; i < PANEL; i++) {
        const uint32_t to_even = (bits[i] + 0x7fff + (bits[i] >> 16 & 1)) >> 16;
        narrowed[i] = (bits[i] & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : to_even;
    }
    memcpy((uint16_t *)job->result + place, narrowed, count * sizeof(uint16_t));
}

// Each band has room for all its blocks. At least one is never loud, which leaves room for the end.
INLINE Remainder *band_remainders(const Job *job, int64_t top) {
    return job->remainders + top * (job->plan.in_features / BLOCK);
}

// Where the words lie that are `vectors` vectors of outputs further on.
INLINE const uint32_t *beside(const uint32_t *line, int64_t stride, int vectors) {
    return line + vectors * LANES / STRIP * stride + vectors * LANES % STRIP;
}

INLINE void prefetch_words(const uint32_t *line, int64_t stride, int vectors) {
    UNROLLED for (int v = 0; v < vectors; v += STRIP / LANES)
        __builtin_prefetch(beside(line, stride, v) + PREFETCH_WORDS, 0, PREFETCH_LOCALITY);
}

INLINE Words word_of(const uint32_t *run, int index) { return *(const Words *)(run + index * STRIP); }

// Four codes of a run, one in each byte: of octet `quad / 2`, the even inputs or the odd ones.
INLINE Words quad_codes(const uint32_t *run, int quad) {
    const int per_byte = 8 / BITS, split = quad - per_byte * BITS;
    if (split < 0) return word_of(run, quad / per_byte) >> quad % per_byte * BITS & ((1u << BITS) - 1) * 0x01010101;
    if (BITS == 3) return (word_of(run, split) >> 6 & 0x03030303) | (word_of(run, 2) >> (4 + split) & 0x04040404);
    if (BITS == 6)
        return (word_of(run, 3 * split) >> 6 & 0x03030303) | (word_of(run, 3 * split + 1) >> 4 & 0x0c0c0c0c) |
               (word_of(run, 3 * split + 2) >> 2 & 0x30303030);
    const Words low = word_of(run, split) >> 5 & 0x07070707;
    if (split < 2) return low | (word_of(run, 3 + split) >> 2 & 0x18181818);
    return low | (word_of(run, 3) >> 4 & 0x08080808) | (word_of(run, 4) >> 3 & 0x10101010);
}

// The exact product ------------------------------------------------------------------------------

// Eight inputs, each divided by the place of its code, and their sum.
typedef struct {
    float scaled[8], sum;
} Octet;

// Codes are masked where they lie, which saves a shift each. Only one that holds the sign bit moves.
INLINE int place_of(int input) {
    const int place = BITS == 4 ? 4 * (input % 8) : 8 * (input % 8 / 2);
    return place + BITS < 32 ? place : 0;
}

INLINE Floats code_in_place(const uint32_t *run, int input) {
    const Words word = BITS == 4 ? *(const Words *)run : quad_codes(run, input / 8 * 2 + input % 2);
    if (input % 8 > 1 && place_of(input) == 0) return __builtin_convertvector((Integers)(word >> (32 - BITS)), Floats);
    return __builtin_convertvector((Integers)(word & (((1u << BITS) - 1) << place_of(input))), Floats);
}

static void scale_band(const Job *job, int64_t top) {
    float scale[8];
    UNROLLED for (int i = 0; i < 8; i++) scale[i] = 1.0f / (1 << place_of(i));
    const int64_t octets = job->plan.in_features / 8, height = MIN(BAND, job->plan.rows - top);
    for (int64_t row = 0; row < height; row++) {
        for (int64_t index = 0; index < octets; index++) {
            Octet *octet = (Octet *)job->inputs + top * octets + index * height + row;
            float x[8];
            load_inputs(job, ((top + row) * octets + index) * 8, x, 8);
            for (int i = 0; i < 8; i++) octet->scaled[i] = x[i] * scale[i];
            octet->sum = ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
        }
    }
}

// Adds step * (sum(code * x) - zero * sum(x)) to `rows` rows, which lie in a band of `height`.
INLINE void add_exact(const Group *group, const void *inputs, int64_t height, const int rows,
                      Floats totals[][VECTORS]) {
    const int vectors = MIN(rows == 1 ? SUMS : rows == 2 ? SUMS / 2 : SUMS / 4, VECTORS);
    float x_sums[TILE] = {0};
    for (int64_t k = 0; k < group->width / 8; k++)
        UNROLLED for (int r = 0; r < rows; r++) x_sums[r] += ((const Octet *)inputs)[k * height + r].sum;

    for (int first = 0; first < VECTORS; first += vectors) {
        Floats sums[SUMS] = {{0}};
        const uint32_t *line = beside(group->words, group->stride, first);
        const Octet *x = inputs;
        for (int64_t k = 0; k < group->width; k += RUN, line += WORDS(RUN) * STRIP, x += RUN / 8 * height) {
            UNROLLED for (int w = 0; w < WORDS(RUN); w++) prefetch_words(line + w * STRIP, group->stride, vectors);
            UNROLLED for (int input = 0; input < RUN; input++) {
                // Otherwise the compiler keeps every word in a register, and spills the sums.
                __asm__("" : "+r"(line));
                UNROLLED for (int v = 0; v < vectors; v++) {
                    const Floats codes = code_in_place(beside(line, group->stride, v), input);
                    UNROLLED for (int r = 0; r < rows; r++)
                        sums[r * vectors + v] += codes * x[input / 8 * height + r].scaled[input % 8];
                }
            }
        }
        UNROLLED for (int i = 0; i < rows * vectors; i++) {
            const int r = i / vectors, v = first + i % vectors;
            totals[r][v] += (sums[i] - group->zeros[v] * x_sums[r]) * group->steps[v];
        }
    }
}

// The rounded product ----------------------------------------------------------------------------

// At 8 bits, rounding the inputs would add as much error as the weights have.
#if (defined(__AVX2__) || defined(__aarch64__)) && BITS < 8
const int can_round = 1;

#ifdef __aarch64__
INLINE void round_block(const float *x, Block *block) {
    float32x4_t magnitudes = vdupq_n_f32(0);  // NaN wins these maxima, so it reaches the scale.
    UNROLLED for (int i = 0; i < BLOCK; i += 4) magnitudes = vmaxq_f32(magnitudes, vabsq_f32(vld1q_f32(x + i)));
    const float largest = vmaxvq_f32(magnitudes), factor = largest > 0x1p-120f ? 127 / largest : 0;
    int32_t total = 0;
    UNROLLED for (int i = 0; i < BLOCK; i += 8) {
        const float32x4x2_t evens_and_odds = vld2q_f32(x + i);
        const int32x4_t evens = vcvtnq_s32_f32(vmulq_n_f32(evens_and_odds.val[0], factor));
        const int32x4_t odds = vcvtnq_s32_f32(vmulq_n_f32(evens_and_odds.val[1], factor));
        const int16x8_t levels = vcombine_s16(vmovn_s32(evens), vmovn_s32(odds));
        const int8x8_t bytes = vmovn_s16(levels);
        memcpy(block->quads + i / 4, &bytes, sizeof bytes);
        total += vaddvq_s16(levels);
    }
    block->scale = largest / 127;
    block->sum = block->scale * total;
}
#else
INLINE __m256i fold(__m256i values, const int is_maximum) {
    UNROLLED for (int distance = 4; distance; distance /= 2) {
        const __m256i order = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7) ^ _mm256_set1_epi32(distance);
        const __m256i other = _mm256_permutevar8x32_epi32(values, order);
        values = is_maximum ? _mm256_max_epi32(values, other) : _mm256_add_epi32(values, other);
    }
    return values;
}

INLINE void round_block(const float *x, Block *block) {
    // As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale.
    __m256i magnitudes = _mm256_setzero_si256(), levels[4], total = magnitudes;
    UNROLLED for (int i = 0; i < 4; i++) {
        const __m256i bits = _mm256_loadu_si256((const __m256i *)x + i);
        magnitudes = _mm256_max_epi32(magnitudes, bits & _mm256_set1_epi32(0x7fffffff));
    }
    const float largest = _mm256_castsi256_ps(fold(magnitudes, 1))[0];
    const float factor = largest > 0x1p-120f ? 127 / largest : 0;
    UNROLLED for (int i = 0; i < 4; i++) {
        levels[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(x + 8 * i) * factor);
        total = _mm256_add_epi32(total, levels[i]);
    }
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(levels[0], levels[1]),
                                       _mm256_packs_epi32(levels[2], levels[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    const __m128i evens_first = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    bytes = _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(evens_first));
    _mm256_storeu_si256((__m256i *)block->quads, bytes);
    block->scale = largest / 127;
    block->sum = block->scale * _mm256_extract_epi32(fold(total, 0), 0);
}
#endif

static void round_band(const Job *job, int64_t top) {
    const int64_t blocks = job->plan.in_features / BLOCK, height = MIN(BAND, job->plan.rows - top);
    Block *band = (Block *)job->inputs + top * blocks;
    float x[BLOCK], loud[BAND] = {0};
    for (int64_t row = 0; row < height; row++) {
        for (int64_t index = 0; index < blocks; index++) {
            load_inputs(job, ((top + row) * blocks + index) * BLOCK, x, BLOCK);
            round_block(x, band + index * height + row);
            loud[row] += band[index * height + row].scale;
        }
        loud[row] = loud[row] * LOUD / blocks;
    }
    Remainder *remainder = band_remainders(job, top);
    for (int64_t index = 0; index < blocks; index++) {
        for (int64_t row = 0; row < height; row++) {
            const Block *block = band + index * height + row;
            if (!(block->scale > loud[row])) continue;
            load_inputs(job, ((top + row) * blocks + index) * BLOCK, x, BLOCK);
            const int8_t *levels = (const int8_t *)block->quads;
            for (int i = 0; i < BLOCK; i++) x[i] -= block->scale * levels[(i & ~7) + i % 2 * 4 + i % 8 / 2];
            round_block(x, &remainder->block);
            remainder->first_input = index * BLOCK, remainder->row = row;
            remainder++;
        }
    }
    remainder->first_input = INT32_MAX;
}

// Each lane gains four codes times four inputs. Without an instruction for that it holds two 16-bit
// sums, which one block cannot overflow: 16 * 15 * 127 < 2**15. Those of wider codes are widened at once.
#ifdef __aarch64__
#define IN_A_VECTOR "+w"
INLINE Bits repeated(int32_t quad) { return vdupq_n_s32(quad); }
#else
#define IN_A_VECTOR "+v"
INLINE Bits repeated(int32_t quad) { return X86(set1_epi32)(quad); }
#endif

#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
INLINE Bits add_quads(Bits sums, Bits codes, Bits x) { return vdotq_s32(sums, (int8x16_t)codes, (int8x16_t)x); }
INLINE Floats block_sums(Bits sums) { return (Floats)vcvtq_f32_s32(sums); }
#elif defined(__aarch64__)
INLINE Bits add_quads(Bits sums, Bits codes, Bits x) {
    const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)codes), vget_low_s8((int8x16_t)x));
    const int16x8_t high = vmull_high_s8((int8x16_t)codes, (int8x16_t)x);
    const int16x8_t pairs = vpaddq_s16(low, high);
    return BITS > 4 ? vpadalq_s16(sums, pairs) : (Bits)vaddq_s16((int16x8_t)sums, pairs);
}
INLINE Floats block_sums(Bits sums) { return (Floats)vcvtq_f32_s32(BITS > 4 ? sums : vpaddlq_s16((int16x8_t)sums)); }
#elif LANES == 16 ? defined(__AVX512VNNI__) : defined(__AVXVNNI__)
INLINE Bits add_quads(Bits sums, Bits codes, Bits x) { return X86(dpbusd_epi32)(sums, codes, x); }
INLINE Floats block_sums(Bits sums) { return X86(cvtepi32_ps)(sums); }
#else
INLINE Bits added_pairs(Bits pairs) { return X86(madd_epi16)(pairs, X86(set1_epi16)(1)); }
INLINE Bits add_quads(Bits sums, Bits codes, Bits x) {
    const Bits pairs = X86(maddubs_epi16)(codes, x);
    return BITS > 4 ? X86(add_epi32)(sums, added_pairs(pairs)) : X86(add_epi16)(sums, pairs);
}
INLINE Floats block_sums(Bits sums) { return X86(cvtepi32_ps)(BITS > 4 ? sums : added_pairs(sums)); }
#endif

INLINE void multiply_block(const uint32_t *line, int64_t stride, const Block *x, const int rows,
                           const int vectors, Bits *sums) {
    UNROLLED for (int quad = 0; quad < BLOCK / 4; quad++) {
        const uint32_t *words = line + WORDS(quad * 4) * STRIP;
        const int within = quad % (RUN / 4), per_byte = 8 / BITS;
        if (within % per_byte == 0 && within / per_byte < WORDS(RUN))
            prefetch_words(words + within / per_byte * STRIP, stride, vectors);
        // Vectors go in twos, and the empty statements keep the compiler from holding anything
        // longer than written: AVX2 has no register to spare.
        __asm__ volatile("" : "+r"(words));
        UNROLLED for (int first = 0; first < vectors; first += 2) {
            Bits codes[2];
            UNROLLED for (int i = 0; i < 2; i++)
                codes[i] = (Bits)quad_codes(beside(words, stride, first + i), within);
            UNROLLED for (int i = 0; i < 2 * rows; i++) {
                const int r = i / 2, place = r * vectors + first + i % 2;
                Bits sum = add_quads(sums[place], codes[i % 2], repeated(x[r].quads[quad]));
                __asm__ volatile("" : IN_A_VECTOR(sum));
                sums[place] = sum;
            }
        }
    }
}

// As `add_exact`.
INLINE void add_rounded(const Group *group, const void *inputs, int64_t height, const int rows,
                        Floats totals[][VECTORS]) {
    const int vectors = MIN(SUMS / (rows == 3 ? 4 : rows), VECTORS);
    float x_sums[TALL_TILE] = {0};
    for (int64_t k = 0; k < group->width / BLOCK; k++)
        UNROLLED for (int r = 0; r < rows; r++) x_sums[r] += ((const Block *)inputs)[k * height + r].sum;

    for (int first = 0; first < VECTORS; first += vectors) {
        Floats sums[SUMS];
        UNROLLED for (int i = 0; i < rows * vectors; i++)
            sums[i] = group->zeros[first + i % vectors] * -x_sums[i / vectors];
        const uint32_t *line = beside(group->words, group->stride, first);
        const Block *x = inputs;
        for (int64_t k = 0; k < group->width; k += BLOCK, line += WORDS(BLOCK) * STRIP, x += height) {
            Bits integers[SUMS] = {{0}};
            multiply_block(line, group->stride, x, rows, vectors, integers);
            UNROLLED for (int i = 0; i < rows * vectors; i++)
                sums[i] += block_sums(integers[i]) * x[i / vectors].scale;
        }
        UNROLLED for (int i = 0; i < rows * vectors; i++)
            totals[i / vectors][first + i % vectors] += sums[i] * group->steps[first + i % vectors];
    }
}

// Adds the remainders of the group that starts at `first_input`, and returns the next one.
INLINE const Remainder *add_remainders(const Group *group, int64_t first_input,
                                       const Remainder *remainder, Floats totals[][VECTORS]) {
    for (; remainder->first_input < first_input + group->width; remainder++) {
        const Block *x = &remainder->block;
        const uint32_t *line = group->words + WORDS(remainder->first_input - first_input) * STRIP;
        UNROLLED for (int first = 0; first < VECTORS; first += 4) {
            Bits integers[4] = {{0}};
            multiply_block(beside(line, group->stride, first), group->stride, x, 1, 4, integers);
            UNROLLED for (int v = first; v < first + 4; v++) {
                const Floats sum = block_sums(integers[v - first]) * x->scale - group->zeros[v] * x->sum;
                totals[remainder->row][v] += sum * group->steps[v];
            }
        }
    }
    return remainder;
}
#else
const int can_round = 0;
#define round_band scale_band
#define add_rounded add_exact
#define add_remainders(group, first_input, remainder, totals) remainder
#endif

// Either product ---------------------------------------------------------------------------------

INLINE void add_tile(const int rounded, const Group *group, const void *inputs, int64_t height,
                     const int rows, Floats totals[][VECTORS]) {
    if (rounded) add_rounded(group, inputs, height, rows, totals);
    else add_exact(group, inputs, height, rows, totals);
}

INLINE void multiply_band(const int rounded, const Job *job, int64_t panel, int64_t top) {
    const Plan *plan = &job->plan;
    const int64_t height = MIN(BAND, plan->rows - top), groups = plan->in_features / plan->group_width;
    const int64_t piece_bytes = rounded ? sizeof(Block) : sizeof(Octet);
    const int64_t group_bytes = plan->group_width / (rounded ? BLOCK : 8) * piece_bytes;
    const int outputs = MIN(PANEL, plan->out_features - panel * PANEL);
    __attribute__((aligned(64))) Floats totals[BAND][VECTORS], bias[VECTORS] = {{0}};
    __attribute__((aligned(64))) Group group;

    const Remainder *remainder = rounded ? band_remainders(job, top) : NULL;
    if (job->bias) memcpy(bias, job->bias + panel * PANEL, outputs * sizeof(float));
    for (int64_t row = 0; row < height; row++) memcpy(totals[row], bias, sizeof bias);
    for (int64_t index = 0; index < groups; index++) {
        load_group(job, panel, index, groups, &group);
        const char *band = (const char *)job->inputs + (top * groups + index * height) * group_bytes;
        int64_t row = 0;
        for (; can_round && rounded && TALL_TILE > TILE && row + TALL_TILE <= height; row += TALL_TILE)
            add_rounded(&group, band + row * piece_bytes, height, TALL_TILE, totals + row);
        for (; row < height; row += TILE) {
            const char *x = band + row * piece_bytes;
            switch (height - row) {
                case 1: add_tile(rounded, &group, x, height, 1, totals + row); break;
                case 2: add_tile(rounded, &group, x, height, 2, totals + row); break;
                case 3: add_tile(rounded, &group, x, height, 3, totals + row); break;
                default: add_tile(rounded, &group, x, height, TILE, totals + row);
            }
        }
        if (rounded) remainder = add_remainders(&group, index * group.width, remainder, totals);
    }
    for (int64_t row = 0; row < height; row++)
        store_results(job, (top + row) * job->result_stride + panel * PANEL, totals[row], outputs);
}

static void prepare_bands(void *shared) {
    const Job *job = shared;
    for (int64_t top; (top = claim(shared) * BAND) < job->plan.rows;)
        (job->plan.rounded ? round_band : scale_band)(job, top);
}

static void multiply_panels(void *shared) {
    Job job;  // A copy, since the other threads keep writing to `claimed`.
    memcpy(&job, shared, __builtin_offsetof(Job, claimed));
    for (int64_t panel; (panel = claim(shared)) * PANEL < job.plan.out_features;) {
        for (int64_t top = 0; top < job.plan.rows; top += BAND) {
            if (job.plan.rounded) multiply_band(1, &job, panel, top);
            else multiply_band(0, &job, panel, top);
        }
    }
}

static void expand_panels(void *shared) {
    Job job;
    memcpy(&job, shared, __builtin_offsetof(Job, claimed));
    const int64_t groups = job.plan.in_features / job.plan.group_width;
    for (int64_t panel; (panel = claim(shared)) * PANEL < job.plan.out_features;) {
        for (int64_t index = 0; index < groups; index++) {
            Group group;
            load_group(&job, panel, index, groups, &group);
            for (int64_t k = 0; k < group.width; k++) {
                const uint32_t *line = group.words + WORDS(k) * STRIP, input = (uint32_t)k % RUN;
                Floats weights[VECTORS];
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    const Words quad = quad_codes(beside(line, group.stride, v), input / 8 * 2 + input % 2);
                    const Integers code = (Integers)(quad >> input % 8 / 2 * 8 & 255);
                    const Floats codes = __builtin_convertvector(code, Floats);
                    weights[v] = (codes - group.zeros[v]) * group.steps[v];
                }
                const int64_t row = index * group.width + k;
                store_results(&job, row * job.result_stride + panel * PANEL, weights, PANEL);
            }
        }
    }
}

static void run(void (*work)(void *), Job *job, int threads) {
    job->claimed = 0;
    if (threads > 1) job->plan.team(work, job, threads, 0);
    else work(job);
}

// Writes `result[rows, out]`. Returns 0 if memory ran out.
int multiply(const Plan *plan, const void *words, const void *steps, const void *zeros,
             void *result, int threads, const void *x, const float *bias) {
    const int64_t count = plan->rows * plan->in_features;
    const int64_t bytes = plan->rounded ? count / BLOCK * sizeof(Block) : count / 8 * sizeof(Octet);
    char *inputs = malloc(bytes + (plan->rounded ? count / BLOCK * sizeof(Remainder) : 0));
    if (!inputs) return 0;
    Remainder *remainders = (Remainder *)(inputs + bytes);
    Job job = {*plan, words, steps, zeros, x, bias, result, plan->out_features, inputs, remainders, 0};
    run(prepare_bands, &job, plan->rows > BAND ? threads : 1);
    run(multiply_panels, &job, threads);
    free(inputs);
    return 1;
}

// Writes the weight's transpose, `[in, whole panels]`.
void expand(const Plan *plan, const void *words, const void *steps, const void *zeros,
            void *result, int threads, int64_t result_stride) {
    Job job = {*plan, words, steps, zeros, NULL, NULL, result, result_stride, NULL, NULL, 0};
    run(expand_panels, &job, threads);
}
