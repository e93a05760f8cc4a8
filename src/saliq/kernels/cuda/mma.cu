// The product for few rows, on Turing and later. Its time is that of reading the weights.
//
// A block has STRIPS strips of one panel, and its warps take the chunks of inputs in turn. Each
// warp fills a ring of STAGES stages of its own, so warps meet only once, to add up their sums.
// From Hopper on the copy engine fetches the records, and each stage has a barrier for them.
//
// Where experts are SUMMED, a block has one token, whose SUMMANDS choices share the warps.

constexpr int TURN = WARPS / SUMMANDS;
constexpr int CODES_BYTES = STRIPS * RECORD_BYTES;
constexpr int STAGE_BYTES = CODES_BYTES + ROWS * ROW_BYTES;

INLINE void await_oldest_stage(u32 barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
    await_barrier(barrier, parity);
#endif
    await_stages<STAGES - 1>();
    __syncwarp();
}

INLINE void fetch_records(const Arguments &a, u8 *stage, const u8 *records, u32 barrier, int lane) {
#if __CUDA_ARCH__ >= 900
    if (lane == 0) {
        expect_bytes(barrier, CODES_BYTES);
        copy_records<CODES_BYTES>(a, shared_address(stage), records, barrier);
    }
#else
    UNROLLED for (int start = 0; start < CODES_BYTES; start += 512)
        if (const int byte = start + lane * 16; byte < CODES_BYTES)
            copy(stage + byte, records + source_offset(a, byte, CODES_BYTES));
#endif
}

INLINE void fetch_inputs(u8 *stage, const Arguments &a, const Rows &own, int chunk, int lane) {
    const int input = chunk * CHUNK + lane % 16 * 8, first = ROUTING == BY_CHOICES ? own.first / a.repeats : own.first;
    UNROLLED for (int pair = 0; pair < ROWS; pair += 2) {
        const int row = pair + lane / 16;
        const bool exists = own.first + row < own.end && input < a.in_features;
        const u16 *source = a.x + (exists ? (u64)(first + row) * a.in_features + input : 0);
        if (row < ROWS) copy(stage + CODES_BYTES + row * ROW_BYTES + lane % 16 * 16, source, exists);
    }
}

// The second operands for two slices.
INLINE void load_inputs(const u8 *stage, int fragment, int slice, int lane, u32 (&x)[4]) {
    const int row = min(8 * fragment + lane % 8, ROWS - 1);
    load_matrices(stage + CODES_BYTES + row * ROW_BYTES + slice * 32 + lane / 8 * 16, x);
}

// Steps multiply each span's sums, which is both cheap and exact. FP4's spans are too short for that,
// but their steps and levels have so few bits that the weights are exact too.
INLINE void multiply_stage(const u8 *stage, int lane, float4 (&totals)[STRIPS][FRAGMENTS]) {
    constexpr bool SCALES_WEIGHTS = MANTISSA == 1;
    Codes codes[STRIPS];
    Span spans[STRIPS];
    u32 x[FRAGMENTS][4];
    float4 sums[STRIPS][FRAGMENTS];
    UNROLLED for (int slice = 0; slice < SLICES; slice++) {
        if (slice % 2 == 0)
            UNROLLED for (int f = 0; f < FRAGMENTS; f++) load_inputs(stage, f, slice, lane, x[f]);
        UNROLLED for (int s = 0; s < STRIPS; s++) {
            const Seat seat(stage, s, STRIPS, lane);
            if (slice % 4 == 0) codes[s].load(seat, slice / 4);
            if (slice % SPAN_SLICES == 0) spans[s].load(seat, slice / SPAN_SLICES);
            u32 levels[4];
            if (SCALES_WEIGHTS) spans[s].weights(codes[s], slice % 4, levels);
            else spans[s].levels(codes[s], slice % 4, levels);
            UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
                float4 &sum = sums[s][f], &total = totals[s][f];
                if (slice % SPAN_SLICES == 0) sum = make_float4(0, 0, 0, 0);
                accumulate(SCALES_WEIGHTS ? total : sum, levels, x[f] + slice % 2 * 2);
                if (SCALES_WEIGHTS || (slice + 1) % SPAN_SLICES) continue;
                const float even = spans[s].step(0), odd = spans[s].step(1);
                total.x += sum.x * even, total.z += sum.z * odd;
                if (ROWS > 1) total.y += sum.y * even, total.w += sum.w * odd;
            }
        }
    }
}

#if (__CUDA_ARCH__ >= 1000 && WARPS == 16) || ROWS == 32
// Left to itself, the compiler spills registers to fit more blocks than shared memory has room for.
#define BOUNDS __launch_bounds__(32 * WARPS, 1)
#elif __CUDA_ARCH__ >= 1000 && ROWS <= 8
#define BOUNDS __launch_bounds__(32 * WARPS, 24 / WARPS)
#else
#define BOUNDS __launch_bounds__(32 * WARPS)
#endif

extern "C" __global__ void BOUNDS saliq_mma(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(16) u8 shared[];
    const int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    await_routes(a);
    const int row_tile = blockIdx.x % a.row_tiles, first_chunk = warp / SUMMANDS;
    const Rows own = find_rows(a, row_tile * SUMMANDS + warp % SUMMANDS, lane);
    const bool is_empty = own.first >= own.end;
    if (is_empty && ROUTING != SUMMED) {
        if (blockIdx.x == 0) await_inputs();  // The next kernel waits only for this one.
        return;
    }

    const int strip = blockIdx.x / a.row_tiles * STRIPS, chunks = is_empty ? 0 : divide_up(a.in_features, CHUNK);
    const u8 *records = find_records(a, own.expert, strip);
    u8 *ring = shared + warp * STAGES * STAGE_BYTES;
    const u32 barriers = shared_address(shared + WARPS * STAGES * STAGE_BYTES + warp * STAGES * 8);
#if __CUDA_ARCH__ >= 900
    if (lane == 0) {
        UNROLLED for (int i = 0; i < STAGES; i++) start_barrier(barriers + 8 * i, 1);
        publish_barriers();
    }
    __syncwarp();
#endif

    UNROLLED for (int i = 0; i < STAGES; i++) {
        const int chunk = first_chunk + i * TURN;
        if (chunk < chunks)
            fetch_records(a, ring + i * STAGE_BYTES, records + chunk * PANEL_BYTES, barriers + 8 * i, lane);
    }
    await_inputs();
    UNROLLED for (int i = 0; i < STAGES; i++) {
        const int chunk = first_chunk + i * TURN;
        if (chunk < chunks) fetch_inputs(ring + i * STAGE_BYTES, a, own, chunk, lane);
        close_stage();
    }

    float worths[STRIPS][2] = {};
    if (ROUTING == SUMMED && !is_empty)
        UNROLLED for (int i = 0; i < 2 * STRIPS; i++)
            worths[i / 2][i % 2] = load_float(a, a.shares, own.first)
                                 * unit_of(a, own.expert, (strip + i / 2) * STRIP + lane / 4 * 2 + i % 2);

    float4 totals[STRIPS][FRAGMENTS] = {};
    u32 parity = 0;
    _Pragma("unroll 1") for (int chunk = first_chunk, i = 0; chunk < chunks; chunk += TURN) {
        u8 *stage = ring + i * STAGE_BYTES;
        await_oldest_stage(barriers + 8 * i, parity);
        multiply_stage(stage, lane, totals);
        __syncwarp();
        if (const int next = chunk + STAGES * TURN; next < chunks) {
            fetch_records(a, stage, records + next * PANEL_BYTES, barriers + 8 * i, lane);
            fetch_inputs(stage, a, own, next, lane);
        }
        close_stage();
        if (++i == STAGES) i = 0, parity ^= 1;
    }

    if (ROUTING == SUMMED)
        UNROLLED for (int s = 0; s < STRIPS; s++) totals[s][0].x *= worths[s][0], totals[s][0].z *= worths[s][1];
    static_assert(STRIPS * FRAGMENTS * 512 <= STAGES * STAGE_BYTES, "a warp's sums reuse its ring");
    UNROLLED for (int i = 0; i < STRIPS * FRAGMENTS; i++)
        ((float4 *)ring)[i * 32 + lane] = totals[i / FRAGMENTS][i % FRAGMENTS];
    __syncthreads();
    for (int i = warp; i < STRIPS * FRAGMENTS; i += WARPS) {
        const float4 *parts = (const float4 *)shared + i * 32 + lane;
        Writer(a, ROUTING == SUMMED ? Rows{0, row_tile, row_tile + 1} : own, strip + i / FRAGMENTS, lane)
            .write_total(i % FRAGMENTS, parts, WARPS, STAGES * STAGE_BYTES / 16);
    }
}
