// The fused ops of settings.py, but for the delta rule.

#include "cpu_vectors.h"

typedef struct {
    const void *weight;
    float epsilon, offset;
} Norm;

INLINE void normalize_row(int dtype, int out_dtype, Norm norm, const void *x, void *out, int64_t width) {
    Floats squares = {0};
    for (int64_t i = 0; i < width; i += LANES) squares += load(dtype, x, i, width) * load(dtype, x, i, width);
    float size = 1 / sqrtf(total(squares) / width + norm.epsilon);
    for (int64_t i = 0; i < width; i += LANES) {
        Floats factors = load(dtype, norm.weight, i, width) + norm.offset;
        store(out_dtype, out, i, width, load(dtype, x, i, width) * size * factors);
    }
}

INLINE void normalize_as(int dtype, Norm norm, const void *x, const void *addend, void *sums, void *out,
                         int64_t count, int64_t width) {
    for (int64_t i = 0; addend && i < count; i += LANES)
        store(dtype, sums, i, count, load(dtype, x, i, count) + load(dtype, addend, i, count));
    for (int64_t i = 0; i < count; i += width)
        normalize_row(dtype, dtype, norm, at(dtype, sums, i), at(dtype, out, i), width);
}

// Without an addend, `sums` must be `x`.
void normalize(int dtype, const void *weight, float epsilon, float offset, const void *x, const void *addend,
               void *sums, void *out, int64_t count, int64_t width) {
    BY_DTYPE(dtype, normalize_as, (Norm){weight, epsilon, offset}, x, addend, sums, out, count, width);
}

INLINE void gate_as(int dtype, int activation, const void *both, void *out, int64_t count, int64_t width) {
    for (int64_t start = 0; start < count; start += width)
        for (int64_t i = 0; i < width; i += LANES) {
            Floats x = load(dtype, at(dtype, both, 2 * start), i, width);
            Floats up = load(dtype, at(dtype, both, 2 * start + width), i, width);
            Floats inner = activation ? 1.5957691216f * (x + 0.044715f * x * x * x) : x;
            store(dtype, at(dtype, out, start), i, width, x * sigmoid(inner) * up);
        }
}

void gate(int dtype, int activation, const void *both, void *out, int64_t count, int64_t width) {
    BY_DTYPE(dtype, gate_as, activation, both, out, count, width);
}

typedef struct {
    int64_t queries, keys, width, window, place, kv_group, kv_groups, is_fp8, is_latent;
    float scale, softcap;
    Norm query_norm, key_norm;
    const void *sinks;
} Heads;

typedef struct {
    Heads heads;
    int dtype;
    const void *qkv, *cosines, *sines;
    int64_t turned;
    const int64_t *starts, *columns, *pages;
    void *out;
    int64_t rows, counter;
} Attention;

// Neighbouring rows of one sequence share each block of keys and values that is fetched. A tile of
// `QUERIES` has a lane for each query, and meets `KEYS` columns at a time, `DOWN` in registers.
enum { PAGE = 128, ACROSS = LANES == 16 ? 4 : 2, QUERIES = ACROSS * LANES, KEYS = 32, DOWN = 4 };

INLINE char *head_of(int dtype, const Attention *job, int64_t row, int64_t head) {
    const Heads *h = &job->heads;
    return at(dtype, job->qkv, (row * (h->queries + 2 * h->keys) + head) * h->width);
}

INLINE int64_t held_size(int dtype, const Attention *job) { return job->heads.is_fp8 ? 1 : dtype == FLOAT ? 4 : 2; }

// Values are the heads from `keys` on. A latent is both.
INLINE char *held(int dtype, const Attention *job, int64_t row, int64_t head, uint64_t column) {
    const Heads *h = &job->heads;
    char *page = (char *)job->pages[job->starts[row] + column / PAGE * h->kv_groups + h->kv_group];
    return page + (PAGE * (h->place + (h->is_latent ? 0 : head * h->width)) + column % PAGE * h->width) * held_size(dtype, job);
}

// E4M3 is float16's upper bits, for a number 256 times smaller.
INLINE Floats load_held(int dtype, const Heads *h, const char *head, int64_t index) {
    if (!h->is_fp8) return load(dtype, head, index, h->width);
    Bytes bytes = {0};
    if (index + LANES > h->width) memcpy(&bytes, head + index, h->width - index);
    else bytes = *(const Bytes *)(head + index);
    Shorts shorts = __builtin_convertvector(bytes, Shorts);
    return from_half((shorts & 0x7f) << 7 | (shorts & 0x80) << 8) * 256;
}

INLINE void store_held(int dtype, const Heads *h, char *head, int64_t index, Floats values) {
    if (!h->is_fp8) return store(dtype, head, index, h->width, values);
    Words bits = to_half(where(values > 448, splat(448), where(values < -448, splat(-448), values)) / 256);
    Words nearest = ((bits & 0x7fff) + 0x3f + (bits >> 7 & 1)) >> 7;
    Bytes bytes = __builtin_convertvector((nearest & 0x7f) | (bits >> 8 & 0x80), Bytes);
    memcpy(head + index, &bytes, MIN(LANES, h->width - index));
}

// Normalizes and turns a head.
static __attribute__((noinline)) void prepare(int dtype, const Attention *job, int64_t row, int64_t head, Norm norm, float *out) {
    int64_t width = job->heads.width, half = job->turned / 2;
    const void *x = head_of(dtype, job, row, head);
    if (norm.weight)
        normalize_row(dtype, FLOAT, norm, x, out, width);
    else
        for (int64_t i = 0; i < width; i += LANES) store(FLOAT, out, i, width, load(dtype, x, i, width));
    const void *cosines = at(dtype, job->cosines, 2 * half * row), *sines = at(dtype, job->sines, 2 * half * row);
    for (int64_t i = 0; i < half; i += LANES) {
        Floats low = load(FLOAT, out, i, half), high = load(FLOAT, out + half, i, half);
        store(FLOAT, out, i, half, low * load(dtype, cosines, i, half) - high * load(dtype, sines, i, half));
        high *= load(dtype, at(dtype, cosines, half), i, half);
        store(FLOAT, out + half, i, half, high + low * load(dtype, at(dtype, sines, half), i, half));
    }
}

INLINE void remember(int dtype, const Attention *job) {
    const Heads *h = &job->heads;
    float key[h->width];
    for (int64_t row = 0; row < job->rows; row++)
        for (int64_t head = 0, column = job->columns[row]; column >= 0 && head < h->keys; head++) {
            prepare(dtype, job, row, h->queries + head, h->key_norm, key);
            const char *value = head_of(dtype, job, row, h->queries + h->keys + head);
            for (int64_t i = 0; i < h->width; i += LANES) {
                store_held(dtype, h, held(dtype, job, row, head, column), i, load(FLOAT, key, i, h->width));
                store_held(dtype, h, held(dtype, job, row, h->keys + head, column), i, load(dtype, value, i, h->width));
            }
        }
}

INLINE int64_t first_seen(const Attention *job, int64_t row) {
    int64_t window = job->heads.window;
    return window ? MAX(0, job->columns[row] - window + 1) : 0;
}

INLINE Floats capped(const Heads *h, Floats products) {
    Floats scores = products * h->scale;
    return h->softcap ? h->softcap * (2 * sigmoid(2 / h->softcap * scores) - 1) : scores;
}

// Where a running softmax starts from, with a mass of 1 if it is a sink's score.
INLINE float first_top(int dtype, const Heads *h, int64_t query_head) {
    return h->sinks ? load_part(dtype, at(dtype, h->sinks, query_head), 1)[0] : -1e30f;
}

// One query's running softmax takes in a block of columns, of which it sees those that are `seen`.
INLINE void take_in(const Heads *h, int64_t vectors, const Floats *query, const Floats *keys,
                    const Floats *values, Ints seen, float *top, Floats *mass, Floats *sums) {
    Floats parts[LANES] = {0};
    for (int64_t v = 0; v < vectors; v++)
        UNROLLED for (int c = 0; c < LANES; c++) parts[c] += query[v] * keys[v * LANES + c];
    Floats scores = where(seen, capped(h, totals(parts)), splat(-INFINITY));
    Floats highest = where(scores > *top, scores, splat(*top));
    UNROLLED for (int n = LANES; n > 1; n /= 2) {
        Floats a = PICK(highest, highest, EVERY_OTHER(0)), b = PICK(highest, highest, EVERY_OTHER(1));
        highest = where(a > b, a, b);
    }
    Floats weights = exponential(scores - highest), fading = exponential(*top - highest);
    *top = highest[0], *mass = *mass * fading + weights;
    for (int64_t v = 0; v < vectors; v++) {
        Floats lines[4] = {sums[v] * fading};
        UNROLLED for (int c = 0; c < LANES; c++) lines[c % 4] += weights[c] * values[v * LANES + c];
        sums[v] = (lines[0] + lines[1]) + (lines[2] + lines[3]);
    }
}

// The queries of one key head, for `count` rows of one sequence.
INLINE void attend_rows(int dtype, const Attention *job, int64_t row, int64_t count, int64_t head) {
    const Heads *h = &job->heads;
    int64_t width = h->width, vectors = (width + LANES - 1) / LANES, group = h->queries / h->keys;
    Floats queries[count * group][vectors], sums[count * group][vectors],
        masses[count * group], keys[vectors * LANES], values[vectors * LANES];
    float tops[count * group];
    memset(queries, 0, sizeof queries), memset(sums, 0, sizeof sums), memset(masses, 0, sizeof masses);
    for (int64_t q = 0; q < count * group; q++) {
        prepare(dtype, job, row + q / group, head * group + q % group, h->query_norm, (float *)queries[q]);
        tops[q] = first_top(dtype, h, head * group + q % group);
        masses[q][0] = h->sinks != NULL;
    }
    Ints lanes;
    for (int c = 0; c < LANES; c++) lanes[c] = c;
    int64_t first = first_seen(job, row), last = job->columns[row + count - 1], size = held_size(dtype, job);
    for (int64_t start = first / LANES * LANES; start <= last; start += LANES) {
        const char *some_keys = held(dtype, job, row, head, start);
        const char *some_values = held(dtype, job, row, h->keys + head, start);
        for (int c = 0; c < LANES; c++) {
            // The page's other columns may hold anything.
            int64_t offset = MIN(MAX(c, first - start), last - start) * width * size;
            for (int64_t v = 0; v < vectors; v++) {
                __builtin_prefetch(some_keys + offset + (width * 2 + v) * LANES * size);
                __builtin_prefetch(some_values + offset + (width * 2 + v) * LANES * size);
                keys[v * LANES + c] = load_held(dtype, h, some_keys + offset, v * LANES);
                values[v * LANES + c] = load_held(dtype, h, some_values + offset, v * LANES);
            }
        }
        for (int64_t r = 0; r < count; r++) {
            int32_t low = first_seen(job, row + r) - start, high = job->columns[row + r] - start;
            for (int64_t q = r * group; high >= 0 && q < (r + 1) * group; q++)
                take_in(h, vectors, queries[q], keys, values, (lanes >= low) & (lanes <= high), tops + q,
                        masses + q, sums[q]);
        }
    }
    for (int64_t q = 0; q < count * group; q++) {
        void *out = at(dtype, job->out, ((row + q / group) * h->queries + head * group + q % group) * width);
        float inverse = last < 0 ? 0 : 1 / total(masses[q]);
        for (int64_t v = 0; v < vectors; v++) store(dtype, out, v * LANES, width, sums[q][v] * inverse);
    }
}

// `sums[d][a]` gains `numbers[d * down + s * along] * vectors[s][a]`, for each of the `steps` s.
INLINE void add_products(Floats (*sums)[ACROSS], const float *numbers, int64_t down, int64_t along,
                         Floats (*vectors)[ACROSS], int64_t steps) {
    Floats parts[DOWN][ACROSS];
    UNROLLED for (int d = 0; d < DOWN; d++) UNROLLED for (int a = 0; a < ACROSS; a++) parts[d][a] = sums[d][a];
    for (int64_t s = 0; s < steps; s++)
        UNROLLED for (int d = 0; d < DOWN; d++) UNROLLED for (int a = 0; a < ACROSS; a++)
            parts[d][a] += numbers[d * down + s * along] * vectors[s][a];
    UNROLLED for (int d = 0; d < DOWN; d++) UNROLLED for (int a = 0; a < ACROSS; a++) sums[d][a] = parts[d][a];
}

// As `attend_rows`, for at most `QUERIES` queries, and with no sums across lanes.
static void attend_tile(int dtype, const Attention *job, int64_t row, int64_t count, int64_t head) {
    const Heads *h = &job->heads;
    int64_t width = h->width, padded = (width + LANES - 1) / LANES * LANES, group = h->queries / h->keys;
    Floats queries[width][ACROSS], sums[padded][ACROSS], scores[KEYS][ACROSS], tops[ACROSS], masses[ACROSS];
    Ints lows[ACROSS], highs[ACROSS];
    float keys[KEYS][padded], values[KEYS][padded], one[padded];
    memset(sums, 0, sizeof sums);
    for (int64_t lane = 0; lane < QUERIES; lane++) {
        int64_t q = MIN(lane, count * group - 1), a = lane / LANES, l = lane % LANES;
        prepare(dtype, job, row + q / group, head * group + q % group, h->query_norm, one);
        for (int64_t i = 0; i < width; i++) queries[i][a][l] = one[i];
        tops[a][l] = first_top(dtype, h, head * group + q % group), masses[a][l] = h->sinks != NULL;
        lows[a][l] = first_seen(job, row + q / group), highs[a][l] = job->columns[row + q / group];
    }
    int64_t last = job->columns[row + count - 1];
    for (int64_t start = first_seen(job, row); start <= last; start += KEYS) {
        for (int c = 0; c < KEYS; c++) {
            const char *key = held(dtype, job, row, head, MIN(start + c, last));
            const char *value = held(dtype, job, row, h->keys + head, MIN(start + c, last));
            for (int64_t i = 0; i < width; i += LANES) {
                store_whole(FLOAT, keys[c] + i, load_held(dtype, h, key, i));
                store_whole(FLOAT, values[c] + i, load_held(dtype, h, value, i));
            }
        }
        memset(scores, 0, sizeof scores);
        for (int c = 0; c < KEYS; c += DOWN) add_products(scores + c, keys[c], padded, 1, queries, width);
        for (int a = 0; a < ACROSS; a++) {
            Floats top = tops[a];
            for (int32_t c = 0, column = start; c < KEYS; c++, column++) {
                Ints seen = (lows[a] <= column) & (highs[a] >= column);
                scores[c][a] = where(seen, capped(h, scores[c][a]), splat(-INFINITY));
                top = where(scores[c][a] > top, scores[c][a], top);
            }
            Floats fading = exponential(tops[a] - top), mass = masses[a] * fading;
            for (int c = 0; c < KEYS; c++) mass += scores[c][a] = exponential(scores[c][a] - top);
            for (int64_t i = 0; i < padded; i++) sums[i][a] *= fading;
            tops[a] = top, masses[a] = mass;
        }
        for (int64_t i = 0; i < padded; i += DOWN) add_products(sums + i, values[0] + i, 1, padded, scores, KEYS);
    }
    for (int64_t q = 0; q < count * group; q++) {
        void *out = at(dtype, job->out, ((row + q / group) * h->queries + head * group + q % group) * width);
        float inverse = 1 / masses[q / LANES][q % LANES];
        for (int64_t i = 0; i < padded; i++) one[i] = sums[i][q / LANES][q % LANES];
        for (int64_t i = 0; i < width; i += LANES) store(dtype, out, i, width, load_whole(FLOAT, one + i) * inverse);
    }
}

static void attend_share(void *shared) {
    Attention *job = shared;
    int64_t task = 0, mine = next(&job->counter), group = job->heads.queries / job->heads.keys;
    for (int64_t row = 0, count; row < job->rows; row += count) {
        for (count = 1; count < QUERIES / group && row + count < job->rows; count++)
            if (job->columns[row] < 0 || job->starts[row + count] != job->starts[row] ||
                job->columns[row + count] != job->columns[row] + count)
                break;
        for (int64_t head = 0; head < job->heads.keys; head++)
            if (task++ == mine) {
                if (count > 1 && 3 * count * group > QUERIES)
                    attend_tile(job->dtype, job, row, count, head);
                else
                    BY_DTYPE(job->dtype, attend_rows, job, row, count, head);
                mine = next(&job->counter);
            }
    }
}

// It finds its own tiles.
void attend(int dtype, const Heads *heads, const void *qkv, const void *cosines, const void *sines, int64_t turned,
            int64_t rows, const int64_t *table, const int64_t *pages, void *out, Team *team, int threads) {
    Attention job = {*heads, dtype, qkv, cosines, sines, turned, table, table + rows, pages, out, rows, 0};
    BY_DTYPE(dtype, remember, &job);
    share(team, threads, attend_share, &job);
}

typedef struct {
    int dtype;
    const void *weight;
    const float *x;
    float *out;
    int64_t rows, outputs, inputs, counter;
} Product;

// A core reads memory fastest from a few places at once, so a task is that many runs of outputs.
// An odd length keeps them out of each other's cache sets.
enum { RUNS = 4, RUN = 61, ROWS_AT_ONCE = 3 };

INLINE void multiply_rows(int dtype, const Product *job, int64_t first_output, int64_t row, int rows) {
    int64_t inputs = job->inputs, outputs[RUNS];
    const char *weights[RUNS];
    const float *x = job->x + row * inputs;
    Floats parts[ROWS_AT_ONCE][RUNS] = {0};
    UNROLLED for (int o = 0; o < RUNS; o++) {
        outputs[o] = MIN(first_output + o * RUN, job->outputs - 1);
        weights[o] = at(dtype, job->weight, outputs[o] * inputs);
    }
    for (int64_t i = 0; i < inputs; i += LANES) {
        Floats values[ROWS_AT_ONCE];
        UNROLLED for (int r = 0; r < rows; r++) values[r] = load_whole(FLOAT, x + r * inputs + i);
        UNROLLED for (int o = 0; o < RUNS; o++) {
            if (rows == 1) __builtin_prefetch(at(dtype, weights[o], i) + 1024);
            Floats some = load_whole(dtype, at(dtype, weights[o], i));
            UNROLLED for (int r = 0; r < rows; r++) parts[r][o] += values[r] * some;
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int o = 0; o < RUNS; o++)
        job->out[(row + r) * job->outputs + outputs[o]] = total(parts[r][o]);
}

INLINE void multiply_as(int dtype, Product *job) {
    for (int64_t start; (start = next(&job->counter) * RUNS * RUN) < job->outputs;)
        for (int64_t output = start; output < MIN(start + RUN, job->outputs); output++) {
            int64_t row = 0;
            for (; row + ROWS_AT_ONCE <= job->rows; row += ROWS_AT_ONCE)
                multiply_rows(dtype, job, output, row, ROWS_AT_ONCE);
            for (; row < job->rows; row++) multiply_rows(dtype, job, output, row, 1);
        }
}

static void multiply_share(void *job) { BY_DTYPE(((Product *)job)->dtype, multiply_as, job); }

// `dtype` is the weight's. `inputs` is a multiple of 16.
void multiply(int dtype, const void *weight, const float *x, float *out, int64_t rows, int64_t outputs,
              int64_t inputs, Team *team, int threads) {
    share(team, threads, multiply_share, &(Product){dtype, weight, x, out, rows, outputs, inputs, 0});
}
