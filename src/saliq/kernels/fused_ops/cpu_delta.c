// `FusedOps.recur`, a token at a time. A task is one value head of one span.

#include "cpu_vectors.h"

enum { QUERY, KEY, VALUE, GATE, STRENGTH, STEP, PARTS };
enum { ACROSS = 4 };

typedef struct {
    int64_t key_heads, value_heads, key_dim, value_dim, taps;
    int64_t slots, slot_width, cell_bytes, cells_per_page, first_cell;
    int64_t starts[PARTS], strides[PARTS];
    const void *convolution, *log_rates, *step_biases, *gains;
    float epsilon;
} Layer;

typedef struct {
    Layer layer;
    int dtype;
    const void *wide, *narrow;
    void *out;
    const int64_t *columns, *spans, *pages;
    int64_t span_count, counter;
} Job;

// One value head of one span, whose first token is in `row` and has `column`.
typedef struct {
    int64_t head, row, column, places[PARTS];
    char *history;
} Task;

INLINE int64_t channels(const Layer *l) { return 2 * l->key_dim + l->value_dim; }

INLINE float scalar(int dtype, const void *values, int64_t index) { return load_part(dtype, at(dtype, values, index), 1)[0]; }

INLINE const char *given(int dtype, const Job *job, const Task *task, int part, int64_t column) {
    const Layer *l = &job->layer;
    int64_t wide = 2 * (l->key_heads * l->key_dim + l->value_heads * l->value_dim), row = task->row + column - task->column;
    return part < STRENGTH ? at(dtype, job->wide, row * wide + task->places[part])
                           : at(dtype, job->narrow, row * 2 * l->value_heads + task->places[part]);
}

// A slot has the query, the key, the value, the strength and the step.
INLINE char *remembered(int dtype, const Layer *l, const Task *task, int part, int64_t column) {
    int64_t start = part < GATE ? part * l->key_dim : channels(l) + part - STRENGTH;
    return at(dtype, task->history, column % l->slots * l->slot_width + start);
}

INLINE const char *input(int dtype, const Job *job, const Task *task, int part, int64_t column) {
    return column < task->column ? remembered(dtype, &job->layer, task, part, column) : given(dtype, job, task, part, column);
}

INLINE int64_t width_of(const Layer *l, int part) { return part < VALUE ? l->key_dim : part < STRENGTH ? l->value_dim : 1; }

// The head's share of the convolution, as `[taps][channels]`.
INLINE void gather_taps(int dtype, const Layer *l, int64_t head, float *taps) {
    int64_t key_head = head / (l->value_heads / l->key_heads), keys = l->key_heads * l->key_dim;
    int64_t firsts[] = {key_head * l->key_dim, keys + key_head * l->key_dim, 2 * keys + head * l->value_dim};
    for (int part = QUERY; part <= VALUE; part++) {
        int64_t width = width_of(l, part), count = width * l->taps;
        float stored[count];
        const void *source = at(dtype, l->convolution, firsts[part] * l->taps);
        for (int64_t i = 0; i < count; i += LANES) store(FLOAT, stored, i, count, load(dtype, source, i, count));
        for (int64_t tap = 0; tap < l->taps; tap++)
            for (int64_t i = 0; i < width; i++) taps[tap * channels(l) + part * l->key_dim + i] = stored[i * l->taps + tap];
    }
}

// Returns the sum of the squares.
INLINE float convolve(int dtype, const Job *job, const Task *task, int part, int64_t column, const float *taps, float *out) {
    const Layer *l = &job->layer;
    int64_t width = width_of(l, part), first = MAX(0, l->taps - 1 - column);
    const char *inputs[l->taps];
    for (int64_t tap = first; tap < l->taps; tap++) inputs[tap] = input(dtype, job, task, part, column + 1 - l->taps + tap);
    Floats squares = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        Floats sum = {0};
        for (int64_t tap = first; tap < l->taps; tap++)
            sum += load(dtype, inputs[tap], i, width) * load(FLOAT, taps + tap * channels(l) + part * l->key_dim, i, width);
        sum *= sigmoid(sum);
        squares += sum * sum;
        store(FLOAT, out, i, width, sum);
    }
    return total(squares);
}

typedef struct {
    const float *query, *key, *value;
    float decay, strength;
} Token;

// For `across` vectors of the values' channels, from `start` on. They stay in the nearest cache.
INLINE void update(const Layer *l, Token token, float *state, int64_t start, int across, int64_t end, float *out) {
    Floats recalled[ACROSS] = {0}, change[ACROSS], read[ACROSS] = {0};
    for (int64_t k = 0; k < l->key_dim; k++)
        UNROLLED for (int a = 0; a < across; a++)
            recalled[a] += token.key[k] * load(FLOAT, state + k * l->value_dim + start, a * LANES, end);
    UNROLLED for (int a = 0; a < across; a++)
        change[a] = token.strength * (load(FLOAT, token.value + start, a * LANES, end) - token.decay * recalled[a]);
    for (int64_t k = 0; k < l->key_dim; k++) {
        float key = token.key[k], query = token.query[k], *line = state + k * l->value_dim + start;
        UNROLLED for (int a = 0; a < across; a++) {
            Floats held = token.decay * load(FLOAT, line, a * LANES, end) + key * change[a];
            store(FLOAT, line, a * LANES, end, held);
            read[a] += query * held;
        }
    }
    UNROLLED for (int a = 0; a < across; a++) store(FLOAT, out + start, a * LANES, end, read[a]);
}

static void take_in(Layer l, Token token, float *state, float *out) {
    int64_t start = 0;
    for (; start + ACROSS * LANES <= l.value_dim; start += ACROSS * LANES) update(&l, token, state, start, ACROSS, ACROSS * LANES, out);
    for (; start < l.value_dim; start += LANES) update(&l, token, state, start, 1, l.value_dim - start, out);
}

INLINE void write_output(int dtype, const Job *job, const Task *task, int64_t column, const float *read) {
    const Layer *l = &job->layer;
    int64_t width = l->value_dim, row = task->row + column - task->column;
    Floats squares = {0};
    for (int64_t i = 0; i < width; i += LANES) squares += load(FLOAT, read, i, width) * load(FLOAT, read, i, width);
    float size = 1 / sqrtf(total(squares) / width + l->epsilon);
    const char *gates = given(dtype, job, task, GATE, column);
    for (int64_t i = 0; i < width; i += LANES) {
        Floats gate = load(dtype, gates, i, width), normalized = load(FLOAT, read, i, width) * size;
        normalized *= load(dtype, l->gains, i, width) * gate * sigmoid(gate);
        store(dtype, at(dtype, job->out, (row * l->value_heads + task->head) * width), i, width, normalized);
    }
}

INLINE void recur_as(int dtype, const Job *job, int64_t span, int64_t head) {
    const Layer *l = &job->layer;
    const int64_t *fields = job->spans + span, apart = job->span_count;
    int64_t row = fields[0], count = fields[apart], settled = fields[3 * apart], kept = fields[4 * apart];
    if (!count) return;
    int64_t cell = l->first_cell + head, group = l->value_heads / l->key_heads, elements = l->key_dim * l->value_dim;
    char *page = (char *)job->pages[fields[2 * apart] + cell / l->cells_per_page];
    float *stored = (float *)(page + cell % l->cells_per_page * l->cell_bytes), *state = stored;
    Task task = {head, row, job->columns[row], .history = (char *)(stored + elements)};
    for (int part = 0; part < PARTS; part++)
        task.places[part] = l->starts[part] + head / group * l->strides[part] + (part < VALUE ? 0 : head % group * width_of(l, part));

    float passing[elements] __attribute__((aligned(64)));
    float taps[l->taps * channels(l)], query[l->key_dim], key[l->key_dim], value[l->value_dim], read[l->value_dim];
    gather_taps(dtype, l, head, taps);
    float rate = expf(scalar(dtype, l->log_rates, head)), bias = scalar(dtype, l->step_biases, head);
    if (kept < 0) state = settled ? memcpy(passing, stored, sizeof passing) : passing;
    if (!settled) memset(state, 0, sizeof passing);
    int64_t stop = task.column + count;
    for (int64_t column = settled; column < stop; column++) {
        if (column == kept) state = memcpy(passing, stored, sizeof passing);
        float query_size = 1 / sqrtf((convolve(dtype, job, &task, QUERY, column, taps, query) + 1e-6f) * l->key_dim);
        float key_size = 1 / sqrtf(convolve(dtype, job, &task, KEY, column, taps, key) + 1e-6f);
        convolve(dtype, job, &task, VALUE, column, taps, value);
        for (int64_t i = 0; i < l->key_dim; i++) query[i] *= query_size, key[i] *= key_size;
        float step = scalar(dtype, input(dtype, job, &task, STEP, column), 0) + bias;
        float strength = 1 / (1 + expf(-scalar(dtype, input(dtype, job, &task, STRENGTH, column), 0)));
        float decay = expf(-rate * (step > 20 ? step : log1pf(expf(step))));
        take_in(*l, (Token){query, key, value, decay, strength}, state, read);
        if (column >= task.column) write_output(dtype, job, &task, column, read);
    }
    for (int64_t column = MAX(task.column, stop - l->slots); kept >= 0 && column < stop; column++)
        for (int part = 0; part < PARTS; part++)
            if (part != GATE)
                memcpy(remembered(dtype, l, &task, part, column), given(dtype, job, &task, part, column),
                       width_of(l, part) * (dtype == FLOAT ? 4 : 2));
}

static void recur_share(void *shared) {
    Job *job = shared;
    int64_t heads = job->layer.value_heads;
    for (int64_t task; (task = next(&job->counter)) < job->span_count * heads;)
        BY_DTYPE(job->dtype, recur_as, job, task / heads, task % heads);
}

void recur(int dtype, const Layer *layer, const void *wide, const void *narrow, void *out, const int64_t *columns,
           const int64_t *spans, const int64_t *pages, int64_t span_count, Team *team, int threads) {
    share(team, threads, recur_share, &(Job){*layer, dtype, wide, narrow, out, columns, spans, pages, span_count, 0});
}
