// The product for many rows on processors with AMX, whose tiles multiply bfloat16.
//
// A thread takes a slab of outputs and a band of rows, whose sums stay in its L2 cache. It rebuilds
// a patch of weights in the L1 cache, and passes all the band's rows over it. The weights have the
// `lanes` layout.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AMX_BF16__) && defined(__AVX512BF16__)
#include <immintrin.h>

const int has_tiles = 1;

#define PANEL 64
#define STRIP 16
// Four tiles hold the sums of SIDE rows by SIDE outputs, and a step adds SIDE inputs to them.
#define SIDE 32
#define PATCH_INPUTS 512
#define BAND 256
#define SLAB 512
#define LINE_BYTES 64

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define DIVIDE_UP(a, b) (((a) + (b) - 1) / (b))
// GCC does not know that a tile's load reads memory, or that its store writes it.
#define FENCE() __asm__ volatile("" ::: "memory")

typedef float Floats __attribute__((vector_size(LINE_BYTES), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(LINE_BYTES), aligned(4), may_alias));
// A row of a tile: SIDE inputs, or two inputs' weights for each output of a strip.
typedef uint16_t Line __attribute__((vector_size(LINE_BYTES), aligned(2), may_alias));

typedef void (*Team)(void (*work)(void *), void *job, unsigned threads, unsigned flags);

typedef struct {
    int64_t rows, out_features, in_features, group_width;
    int64_t bfloat_steps, bfloat_values;  // other steps are float16, other values float32
    Team team;
} Plan;

typedef struct {
    Floats rows[SIDE][2];
    Floats padding[2];  // keeps one row of many sums from falling in one cache set
} Sums;

typedef struct {
    Line strips[2][PATCH_INPUTS / 2];
} Patch;

typedef struct {
    Patch patch;
    Sums sums[BAND / SIDE][SLAB / SIDE];
} Desk;

typedef struct {
    Plan plan;
    const Integers *words;
    const uint16_t *steps;
    const uint8_t *zeros;
    const void *x;
    const float *bias;
    void *result;
    Line *inputs;  // by SIDE rows, then by step, then by row; rows past the last are zeros
    Desk *desks;
    int64_t slab, band, claimed, desks_taken;
} Job;

static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TILES = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

INLINE int64_t claim(int64_t *counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }

INLINE Line narrowed(Floats first, Floats second) { return (Line)_mm512_cvtne2ps_pbh(second, first); }

INLINE Line interleaved(Floats first, Floats second) {
    const Line order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                        8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (Line)_mm512_permutexvar_epi16((__m512i)order, (__m512i)narrowed(first, second));
}

static void arrange_inputs(void *shared) {
    Job *job = shared;
    const int64_t steps = job->plan.in_features / SIDE, rows = job->plan.rows;
    for (int64_t top; (top = claim(&job->claimed) * SIDE) < rows;) {
        for (int64_t row = top; row < top + SIDE; row++) {
            Line *line = job->inputs + top * steps + (row - top);
            for (int64_t place = row * steps; place < (row + 1) * steps; place++, line += SIDE) {
                const Floats *wide = job->x;
                if (row >= rows) *line = (Line){0};
                else if (job->plan.bfloat_values) *line = ((const Line *)job->x)[place];
                else *line = narrowed(wide[2 * place], wide[2 * place + 1]);
            }
        }
    }
}

// Weights ----------------------------------------------------------------------------------------

INLINE const Integers *words_of(const Job *job, int64_t output, int64_t input) {
    return job->words + output / STRIP * (job->plan.in_features / 8) + input / 8;
}

INLINE int64_t group_of(const Job *job, int64_t output, int64_t input) {
    const int64_t groups = job->plan.in_features / job->plan.group_width;
    return (output / PANEL * groups + input / job->plan.group_width) * PANEL + output % PANEL;
}

INLINE Floats load_steps(const Job *job, int64_t group) {
    const __m256i bits = _mm256_loadu_si256((const __m256i *)(job->steps + group));
    if (job->plan.bfloat_steps) return (Floats)((Integers)_mm512_cvtepu16_epi32(bits) << 16);
    return _mm512_cvtph_ps(bits);
}

// Each weight is exact in float32, and so is rounded only once.
static void rebuild_strip(const Job *job, int64_t output, int64_t input, int64_t end, Line *line) {
    const Integers *words = words_of(job, output, input);
    int64_t group = group_of(job, output, input), left = job->plan.group_width - input % job->plan.group_width;
    for (; input < end; input += left, left = job->plan.group_width, group += PANEL) {
        const Integers zeros = (Integers)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)(job->zeros + group)));
        const Floats step = load_steps(job, group), offset = -step * __builtin_convertvector(zeros, Floats);
        // Nibbles are masked where they lie, which saves a shift each.
        const Floats steps[4] = {step, step * 0x1p-4f, step * 0x1p-8f, step * 0x1p-12f};
        for (int64_t count = MIN(left, end - input) / 8; count; count--, words++) {
            Floats weights[8];
            UNROLLED for (int i = 0; i < 8; i++) {
                const Integers codes = *words >> i / 4 * 16 & 15 << i % 4 * 4;
                weights[i] = __builtin_convertvector(codes, Floats) * steps[i % 4] + offset;
            }
            UNROLLED for (int i = 0; i < 8; i += 2) *line++ = interleaved(weights[i], weights[i + 1]);
        }
    }
}

// The next patch's codes, which are fetched a few lines a step, while the tiles are at work.
typedef struct {
    const Integers *words, *end;
    int64_t strip_stride, lines_a_step;
} Ahead;

INLINE Ahead look_ahead(const Job *job, int64_t output, int64_t input, int64_t steps) {
    const int64_t end = MIN(input + PATCH_INPUTS, job->plan.in_features);
    if (input >= end) return (Ahead){0};
    for (int64_t group = group_of(job, output, input); group <= group_of(job, output, end - 1); group += PANEL)
        __builtin_prefetch(job->steps + group, 0, 2), __builtin_prefetch(job->zeros + group, 0, 2);
    return (Ahead){words_of(job, output, input), words_of(job, output, end), job->plan.in_features / 8,
                   DIVIDE_UP((end - input) / 8, steps)};
}

INLINE void fetch_some(Ahead *ahead) {
    for (int64_t i = 0; i < ahead->lines_a_step && ahead->words != ahead->end; i++, ahead->words++)
        __builtin_prefetch(ahead->words, 0, 2), __builtin_prefetch(ahead->words + ahead->strip_stride, 0, 2);
}

// Sums -------------------------------------------------------------------------------------------

INLINE void accumulate(Sums *sums, int is_first, const Line *x, const Patch *patch, int64_t steps, Ahead *ahead) {
    const int64_t stride = sizeof sums->rows[0];
    FENCE();
    if (is_first) {
        _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    } else {
        _tile_stream_loadd(0, &sums->rows[0][0], stride); _tile_stream_loadd(1, &sums->rows[0][1], stride);
        _tile_stream_loadd(2, &sums->rows[STRIP][0], stride); _tile_stream_loadd(3, &sums->rows[STRIP][1], stride);
    }
    // Inputs are streamed, so that they leave the patch in the L1 cache.
    for (int64_t step = 0; step < steps; step++, x += SIDE) {
        _tile_stream_loadd(4, x, LINE_BYTES);
        _tile_loadd(6, patch->strips[0] + step * STRIP, LINE_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, patch->strips[1] + step * STRIP, LINE_BYTES);
        _tile_dpbf16ps(1, 4, 7);
        _tile_stream_loadd(5, x + STRIP, LINE_BYTES);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
        fetch_some(ahead);
    }
    _tile_stored(0, &sums->rows[0][0], stride); _tile_stored(1, &sums->rows[0][1], stride);
    _tile_stored(2, &sums->rows[STRIP][0], stride); _tile_stored(3, &sums->rows[STRIP][1], stride);
    FENCE();
}

INLINE void write_piece(const Job *job, const Floats *sums, int64_t row, int64_t output, const int64_t outputs) {
    Floats totals[2] = {{0}};
    if (job->bias) memcpy(totals, job->bias + output, outputs * sizeof(float));
    totals[0] += sums[0], totals[1] += sums[1];
    const Line narrow = narrowed(totals[0], totals[1]);
    const int64_t place = row * job->plan.out_features + output;
    if (job->plan.bfloat_values) memcpy((uint16_t *)job->result + place, &narrow, outputs * sizeof(uint16_t));
    else memcpy((float *)job->result + place, totals, outputs * sizeof(float));
}

// Row by row: the rows of one tile lie far apart, and each would wait for memory.
static void write_slab(const Job *job, const Desk *desk, int64_t first_output, int64_t end_output, int64_t first_row) {
    for (int64_t row = 0; row < MIN(job->band, job->plan.rows - first_row); row++) {
        for (int64_t output = first_output; output < end_output; output += SIDE) {
            const Floats *sums = desk->sums[row / SIDE][(output - first_output) / SIDE].rows[row % SIDE];
            if (output + SIDE <= end_output) write_piece(job, sums, first_row + row, output, SIDE);
            else write_piece(job, sums, first_row + row, output, end_output - output);
        }
    }
}

static void multiply_slab(const Job *job, Desk *desk, int64_t first_output, int64_t first_row) {
    const int64_t inputs = job->plan.in_features, outputs = job->plan.out_features;
    const int64_t end_output = MIN(first_output + job->slab, outputs);
    const int64_t blocks = DIVIDE_UP(MIN(job->band, job->plan.rows - first_row), SIDE);
    for (int64_t input = 0; input < inputs; input += PATCH_INPUTS) {
        const int64_t end = MIN(input + PATCH_INPUTS, inputs), steps = (end - input) / SIDE;
        for (int64_t output = first_output; output < end_output; output += SIDE) {
            for (int strip = 0; strip < 2; strip++)
                rebuild_strip(job, output + strip * STRIP, input, end, desk->patch.strips[strip]);
            Ahead ahead = output + SIDE < end_output ? look_ahead(job, output + SIDE, input, blocks * steps)
                                                     : look_ahead(job, first_output, end, blocks * steps);
            for (int64_t block = 0; block < blocks; block++) {
                const int64_t top = first_row + block * SIDE;
                Sums *sums = &desk->sums[block][(output - first_output) / SIDE];
                accumulate(sums, input == 0, job->inputs + top * (inputs / SIDE) + input, &desk->patch, steps, &ahead);
            }
        }
    }
    write_slab(job, desk, first_output, end_output, first_row);
}

static void multiply_slabs(void *shared) {
    Job *common = shared, job;  // A copy, since the other threads keep writing to `claimed`.
    memcpy(&job, shared, __builtin_offsetof(Job, claimed));
    Desk *desk = job.desks + claim(&common->desks_taken);
    const int64_t slabs = DIVIDE_UP(job.plan.out_features, job.slab);
    _tile_loadconfig(&TILES);
    for (int64_t index; (index = claim(&common->claimed)) / slabs * job.band < job.plan.rows;)
        multiply_slab(&job, desk, index % slabs * job.slab, index / slabs * job.band);
    _tile_release();
}

static void run(void (*work)(void *), Job *job, int threads) {
    job->claimed = 0;
    if (threads > 1) job->plan.team(work, job, threads, 0);
    else work(job);
}

// The size of equal parts, of at most `most`, whose number is a multiple of `threads`.
INLINE int64_t even_part(int64_t total, int64_t most, int64_t threads) {
    return DIVIDE_UP(total, DIVIDE_UP(total, most * threads) * threads * SIDE) * SIDE;
}

// Writes `result[rows, out]`. Returns 0 if memory ran out.
int multiply(const Plan *plan, const void *words, const void *steps, const void *zeros,
             void *result, int threads, const void *x, const float *bias) {
    const int64_t lines = DIVIDE_UP(plan->rows, SIDE) * plan->in_features;
    char *memory = malloc((lines + 1) * LINE_BYTES + threads * sizeof(Desk));
    if (!memory) return 0;
    Line *inputs = (Line *)(memory + -(uintptr_t)memory % LINE_BYTES);
    Job job = {*plan, words, steps, zeros, x, bias, result, inputs, (Desk *)(inputs + lines),
               even_part(plan->out_features, SLAB, threads), even_part(plan->rows, BAND, 1), 0, 0};
    run(arrange_inputs, &job, plan->rows > SIDE ? threads : 1);
    run(multiply_slabs, &job, threads);
    free(memory);
    return 1;
}
#else
const int has_tiles = 0;
#endif
