// The compiler's vector types, which any processor runs. Values are stored as float32, bfloat16 or
// float16, and computed in float32.

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#define EVERY_OTHER(o) \
    o, o + 2, o + 4, o + 6, o + 8, o + 10, o + 12, o + 14, \
    o + 16, o + 18, o + 20, o + 22, o + 24, o + 26, o + 28, o + 30
#elif defined(__AVX2__)
#define LANES 8
#define EVERY_OTHER(o) o, o + 2, o + 4, o + 6, o + 8, o + 10, o + 12, o + 14
#else
#define LANES 4
#define EVERY_OTHER(o) o, o + 2, o + 4, o + 6
#endif
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
// As they lie in a tensor.
typedef Floats LooseFloats __attribute__((aligned(4), may_alias));
typedef Shorts LooseShorts __attribute__((aligned(2), may_alias));
typedef uint8_t Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef void Team(void (*work)(void *), void *job, unsigned threads, unsigned flags);

#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (Ints){__VA_ARGS__})
#endif

enum { FLOAT, BFLOAT, HALF };
// Calls `function` with the dtype as a constant, so that each gets its own loops.
#define BY_DTYPE(dtype, function, ...) \
    ((dtype) == FLOAT    ? function(FLOAT, __VA_ARGS__) \
     : (dtype) == BFLOAT ? function(BFLOAT, __VA_ARGS__) \
                         : function(HALF, __VA_ARGS__))

INLINE char *at(int dtype, const void *values, int64_t index) {
    return (char *)values + index * (dtype == FLOAT ? 4 : 2);
}

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Floats where(Ints condition, Floats a, Floats b) {
    return (Floats)((condition & (Ints)a) | (~condition & (Ints)b));
}

INLINE Words widened(Shorts shorts) {
#if LANES == 16
    return (Words)_mm512_cvtepu16_epi32((__m256i)shorts);
#elif LANES == 8
    return (Words)_mm256_cvtepu16_epi32((__m128i)shorts);
#else
    return __builtin_convertvector(shorts, Words);
#endif
}

INLINE Floats from_half(Shorts shorts) {
#if LANES == 16
    return (Floats)_mm512_cvtph_ps((__m256i)shorts);
#else
    Words bits = widened(shorts), magnitude = (bits & 0x7fff) << 13;
    Words infinite = (Words)(magnitude >= 0x0f800000) & 0x7f800000;
    return (Floats)((Words)((Floats)magnitude * 0x1p112f) | infinite | (bits & 0x8000) << 16);
#endif
}

INLINE Words to_half(Floats values) {
    Words sign = (Words)values >> 16 & 0x8000, bits = (Words)values & 0x7fffffff;
    Words normal = (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
    // Adding a half leaves a subnormal's rounded digits at the bottom of the float.
    Words tiny = (Words)((Floats)bits + 0.5f) - 0x3f000000;
    Words huge = 0x7c00 | ((Words)(bits > 0x7f800000) & 0x200);
    Floats finite = where(bits < 0x38800000, (Floats)tiny, (Floats)normal);
    return sign | (Words)where(bits < 0x47800000, finite, (Floats)huge);
}

INLINE Floats load_whole(int dtype, const void *values) {
    if (dtype == FLOAT) return *(const LooseFloats *)values;
    Shorts shorts = *(const LooseShorts *)values;
    return dtype == HALF ? from_half(shorts) : (Floats)(widened(shorts) << 16);
}

INLINE void store_whole(int dtype, void *values, Floats floats) {
    Words bits = (Words)floats, nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    Words bfloats = nearest | ((Words)(floats != floats) & 0x7fc0);
    if (dtype == FLOAT)
        *(LooseFloats *)values = floats;
    else
        *(LooseShorts *)values = __builtin_convertvector(dtype == HALF ? to_half(floats) : bfloats, Shorts);
}

static __attribute__((noinline)) Floats load_part(int dtype, const void *values, int64_t count) {
    Floats spare = {0};
    memcpy(&spare, values, count * (dtype == FLOAT ? 4 : 2));
    return load_whole(dtype, &spare);
}

static __attribute__((noinline)) void store_part(int dtype, void *values, int64_t count, Floats floats) {
    Floats spare;
    store_whole(dtype, &spare, floats);
    memcpy(values, &spare, count * (dtype == FLOAT ? 4 : 2));
}

// The values from `index` on, of `count` in all. Lanes past the end are zero.
INLINE Floats load(int dtype, const void *values, int64_t index, int64_t count) {
    if (__builtin_expect(index + LANES > count, 0)) return load_part(dtype, at(dtype, values, index), count - index);
    return load_whole(dtype, at(dtype, values, index));
}

INLINE void store(int dtype, void *values, int64_t index, int64_t count, Floats floats) {
    if (__builtin_expect(index + LANES > count, 0))
        store_part(dtype, at(dtype, values, index), count - index, floats);
    else
        store_whole(dtype, at(dtype, values, index), floats);
}

INLINE float total(Floats values) {
    UNROLLED for (int n = LANES; n > 1; n /= 2)
        values = PICK(values, values, EVERY_OTHER(0)) + PICK(values, values, EVERY_OTHER(1));
    return values[0];
}

// Lane i is the total of `parts[i]`. They are overwritten.
INLINE Floats totals(Floats parts[LANES]) {
    UNROLLED for (int n = LANES / 2; n; n /= 2) UNROLLED for (int i = 0; i < n; i++) {
        Floats a = parts[2 * i], b = parts[2 * i + 1];
        parts[i] = PICK(a, b, EVERY_OTHER(0)) + PICK(a, b, EVERY_OTHER(1));
    }
    return parts[0];
}

// Within 3e-7 of e ** x, and zero far below 1. NaN stays NaN.
INLINE Floats exponential(Floats x) {
    Ints vanishes = x < -87;
    x = where(x > 88, splat(88), where(vanishes, splat(0), x));
    Floats shifted = x * 1.44269504f + 0x1.8p23f, whole = shifted - 0x1.8p23f;
    Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    Floats series = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f));
    series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * series)));
    return where(vanishes, splat(0), series * (Floats)(((Words)shifted + 127) << 23));
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

static void share(Team *team, int threads, void (*work)(void *), void *job) {
    threads > 1 ? team(work, job, threads, 0) : work(job);
}

INLINE int64_t next(int64_t *counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }
