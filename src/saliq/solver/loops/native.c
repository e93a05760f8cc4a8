/* The loops of reference.py for CPUs. Matrices are row-major with `n` outputs a row, and each
 * call works on outputs [start, stop), so that threads can share a matrix.
 *
 * Outputs are taken a tile at a time: a group's tile stays in the first-level cache while every
 * candidate is tried on it, and a tile's running sums stay in vector registers.
 *
 * With BITS, MANTISSA and LEAST_EXPONENT defined, the levels are those of that minifloat, and
 * `max_code` is the largest of them. With FRACTIONS, zero points need not be whole. TABLE lists 16
 * levels in rising order. */
#include <math.h>
#include <stdint.h>

#define TILE 64
#define INLINE static inline __attribute__((always_inline))
#define EACH(i) for (int i = 0; i < count; i++)

/* Whole tiles get a constant `count`, which lets the compiler unroll them. */
#define FOR_TILES(call)                                     \
    for (int64_t at = start; at < stop; at += TILE) {       \
        if (stop - at >= TILE) {                            \
            const int count = TILE;                         \
            call;                                           \
        } else {                                            \
            const int count = (int)(stop - at);             \
            call;                                           \
        }                                                   \
    }

INLINE float lesser(float a, float b) { return a < b ? a : b; }
INLINE float greater(float a, float b) { return a > b ? a : b; }

#ifdef MANTISSA
typedef union { float value; int32_t bits; } Word;

/* The bits of the power of two at which a value's octave begins. Subnormals share the lowest. */
INLINE int32_t octave(float value) {
    int32_t own = (Word){value}.bits & 0x7F800000, least = (127 + LEAST_EXPONENT) << 23;
    return own > least ? own : least;
}

INLINE float level(float in_steps, float zero, float max_code) {
    float clamped = lesser(greater(in_steps, -max_code), max_code);
    /* Adding a number this much larger drops the unwanted bits. */
    float large = (Word){.bits = octave(clamped)}.value * (float)(3 << (22 - MANTISSA));
    return (clamped + large) - large;
}

INLINE int32_t code_of(float chosen, float zero) {
    int32_t start = octave(chosen), exponent = (start >> 23) - (127 + LEAST_EXPONENT);
    float within = fabsf(chosen) / (Word){.bits = start}.value * (1 << MANTISSA);
    return (chosen < 0 ? 1 << (BITS - 1) : 0) + (exponent << MANTISSA) + (int32_t)within;
}
#elif defined TABLE
static const float LEVELS[16] = {TABLE};

INLINE float level(float in_steps, float zero, float max_code) {
    float chosen = LEVELS[0];
#pragma GCC unroll 16
    for (int j = 1; j < 16; j++)
        chosen += in_steps > (LEVELS[j - 1] + LEVELS[j]) / 2 ? LEVELS[j] - LEVELS[j - 1] : 0;
    return chosen;
}

INLINE int32_t code_of(float chosen, float zero) {
    int32_t code = 0;
#pragma GCC unroll 16
    for (int j = 1; j < 16; j++) code += chosen >= LEVELS[j];
    return code;
}
#elif defined FRACTIONS
INLINE float level(float in_steps, float zero, float max_code) {
    return lesser(greater(rintf(in_steps + zero), 0), max_code) - zero;
}

INLINE int32_t code_of(float chosen, float zero) { return (int32_t)rintf(chosen + zero); }
#else
INLINE float level(float in_steps, float zero, float max_code) {
    return lesser(greater(rintf(in_steps), -zero), max_code - zero);
}

INLINE int32_t code_of(float chosen, float zero) { return (int32_t)(chosen + zero); }
#endif

INLINE void extremes_tile(const float *restrict weight, const float *restrict scale,
                          float *restrict low, float *restrict high, int64_t width, int64_t n,
                          int count) {
    float least[TILE] = {0}, most[TILE] = {0};
    for (int64_t k = 0; k < width; k++) EACH(i) {
        float value = weight[k * n + i] * scale[k];
        least[i] = lesser(least[i], value);
        most[i] = greater(most[i], value);
    }
    EACH(i) low[i] = least[i], high[i] = most[i];
}

void extremes(const float *weight, const float *scales, float *lows, float *highs,
              int64_t candidates, int64_t groups, int64_t width, int64_t n, int64_t start,
              int64_t stop) {
    for (int64_t g = 0; g < groups; g++)
        FOR_TILES(for (int64_t c = 0; c < candidates; c++) {
            int64_t cell = c * groups + g;
            extremes_tile(weight + g * width * n + at, scales + cell * width, lows + cell * n + at,
                          highs + cell * n + at, width, n, count);
        })
}

void residual(const float *restrict weight, const float *restrict steps,
              const float *restrict zeros, float *restrict result, int64_t max_code,
              int64_t groups, int64_t width, int64_t n, int64_t start, int64_t stop) {
    for (int64_t k = 0; k < groups * width; k++) {
        const float *step = steps + k / width * n, *zero = zeros + k / width * n;
        for (int64_t i = start; i < stop; i++) {
            float value = weight[k * n + i];
            result[k * n + i] = value - step[i] * level(value / step[i], zero[i], max_code);
        }
    }
}

INLINE void errors_tile(const float *restrict weight, const float *restrict importance,
                        const float *restrict step, const float *restrict zero,
                        float *restrict errors, float max_code, int64_t width, int64_t n,
                        int count) {
    float sum[TILE] = {0}, inverse[TILE];
    EACH(i) inverse[i] = 1 / step[i];
    for (int64_t k = 0; k < width; k++) EACH(i) {
        float in_steps = weight[k * n + i] * inverse[i];
        float miss = in_steps - level(in_steps, zero[i], max_code);
        sum[i] += importance[k] * miss * miss;
    }
    EACH(i) errors[i] = sum[i] * step[i] * step[i];
}

void weighted_errors(const float *weight, const float *importance, const float *steps,
                     const float *zeros, float *errors, int64_t max_code, int64_t candidates,
                     int64_t groups, int64_t width, int64_t n, int64_t start, int64_t stop) {
    for (int64_t g = 0; g < groups; g++)
        FOR_TILES(for (int64_t c = 0; c < candidates; c++) {
            int64_t cell = (c * groups + g) * n + at;
            errors_tile(weight + g * width * n + at, importance + g * width, steps + cell,
                        zeros + cell, errors + cell, max_code, width, n, count);
        })
}

#define SWEEP_WIDTH 64

INLINE void sweep_tile(float *restrict targets, const float *restrict anchors,
                       const float *restrict coupling, const float *restrict steps,
                       const float *restrict zeros, const int64_t *restrict groups,
                       uint8_t *restrict codes, float max_code, int64_t inputs, int64_t n,
                       int count) {
    float misses[SWEEP_WIDTH][TILE];
    for (int64_t k = 0; k < inputs; k++) {
        const float *step = steps + groups[k] * n, *zero = zeros + groups[k] * n;
        float value[TILE];
        EACH(i) value[i] = targets[k * n + i];
        for (int64_t j = 0; j < k; j++)
            EACH(i) value[i] += coupling[k * inputs + j] * misses[j][i];
        EACH(i) {
            float chosen = level(value[i] / step[i], zero[i], max_code);
            targets[k * n + i] = misses[k][i] = anchors[k * n + i] - chosen * step[i];
            codes[k * n + i] = (uint8_t)code_of(chosen, zero[i]);
        }
    }
}

void sweep(float *targets, const float *anchors, const float *coupling, const float *steps,
           const float *zeros, const int64_t *groups, uint8_t *codes, int64_t target_stride,
           int64_t anchor_stride, int64_t grid_stride, int64_t code_stride, int64_t layers,
           int64_t max_code, int64_t inputs, int64_t n, int64_t start, int64_t stop) {
    for (int64_t l = 0; l < layers; l++)
        FOR_TILES(sweep_tile(targets + l * target_stride + at, anchors + l * anchor_stride + at,
                             coupling + l * inputs * inputs, steps + l * grid_stride + at,
                             zeros + l * grid_stride + at, groups + l * inputs,
                             codes + l * code_stride + at, max_code, inputs, n, count))
}
