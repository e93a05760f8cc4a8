// The product for many rows with `mma.sync`, on Ampere and later.
//
// A block has PANELS panels and ROWS rows, and its warps share one ring of STAGES chunks. A warp has
// a quarter of the strips, all the rows and half of each chunk, so that each rebuilt weight and each
// loaded input serves many products. The two warps of a strip add up their sums at the end.

constexpr int WARPS = 8, THREADS = 32 * WARPS, STRIPS = PANELS;
constexpr int CODES_BYTES = PANELS * PANEL_BYTES, STAGE_BYTES = CODES_BYTES + ROWS * ROW_BYTES;

typedef float4 Sums[STRIPS][FRAGMENTS];

// A thread's share of the copies that fill a stage.
struct Fetcher {
    const u8 *records[PANELS];
    const u16 *x;
    int rows, inputs;  // that exist, from its own first on

    INLINE Fetcher(const Arguments &a, const Tile &tile) {
        UNROLLED for (int p = 0; p < PANELS; p++) records[p] = tile.records(a, p);
        const int row = tile.own.first + threadIdx.x / 16, input = threadIdx.x % 16 * 8;
        x = a.x + (u64)row * a.in_features + input;
        rows = tile.own.end - row, inputs = a.in_features - input;
    }

    INLINE void fetch(const Arguments &a, u8 *stage, int chunk) const {
        UNROLLED for (int start = 0; start < PANEL_BYTES; start += THREADS * 16) {
            const int byte = start + threadIdx.x * 16;
            const u64 offset = chunk * PANEL_BYTES + source_offset(a, byte, PANEL_BYTES);
            if (byte < PANEL_BYTES)
                UNROLLED for (int p = 0; p < PANELS; p++) copy(stage + p * PANEL_BYTES + byte, records[p] + offset);
        }
        u8 *target = stage + CODES_BYTES + threadIdx.x / 16 * ROW_BYTES + threadIdx.x % 16 * 16;
        UNROLLED for (int row = 0; row < ROWS; row += THREADS / 16) {
            const bool exists = row < rows && chunk * CHUNK < inputs;
            copy(target + row * ROW_BYTES, exists ? x + (u64)row * a.in_features + chunk * CHUNK : a.x, exists);
        }
    }
};

INLINE void multiply_stage(const u8 *stage, int first_strip, int half, int lane, Sums &sums) {
    const u8 *records = stage + first_strip / 4 * PANEL_BYTES;
    // Each load gives the second operands of two fragments, for one slice.
    const u8 *inputs = stage + CODES_BYTES + (lane / 16 * 8 + lane % 8) * ROW_BYTES + lane / 8 % 2 * 16 + half * CHUNK;
    Codes codes[STRIPS];
    Span spans[STRIPS];
    UNROLLED for (int slice = 0; slice < 4; slice++) {
        u32 weights[STRIPS][4];
        UNROLLED for (int s = 0; s < STRIPS; s++) {
            const Seat seat(records, first_strip % 4 + s, 4, lane);
            if (slice == 0) codes[s].load(seat, half);
            if (slice % SPAN_SLICES == 0) spans[s].load(seat, (4 * half + slice) / SPAN_SLICES);
            spans[s].weights(codes[s], slice, weights[s]);
        }
        UNROLLED for (int f = 0; f < FRAGMENTS; f += 2) {
            u32 x[4];
            load_matrices(inputs + 8 * f * ROW_BYTES + slice * 32, x);
            UNROLLED for (int i = 0; i < 2 * STRIPS; i++) accumulate(sums[i / 2][f + i % 2], weights[i / 2], x + i % 2 * 2);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) saliq_tiled(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(16) u8 shared[];
    static_assert(ROWS % 16 == 0 && STAGES >= 2, "pairs of fragments, and a stage to fill");
    const int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const int first_strip = warp / 2 * STRIPS, half = warp % 2, chunks = divide_up(a.in_features, CHUNK);
    await_routes(a);
    await_inputs();
    const Tile tile(a, blockIdx.x, a.row_tiles, PANELS, lane);
    if (tile.own.first >= tile.own.end) return;

    const Fetcher fetcher(a, tile);
    UNROLLED for (int i = 0; i < STAGES - 1; i++) {
        if (i < chunks) fetcher.fetch(a, shared + i * STAGE_BYTES, i);
        close_stage();
    }
    Sums sums = {};
    _Pragma("unroll 1") for (int chunk = 0, stage = 0, spent = STAGES - 1; chunk < chunks; chunk++) {
        await_stages<STAGES - 2>();
        __syncthreads();  // This stage is whole, and no warp still reads the one before it.
        if (const int next = chunk + STAGES - 1; next < chunks) fetcher.fetch(a, shared + spent * STAGE_BYTES, next);
        close_stage();
        multiply_stage(shared + stage * STAGE_BYTES, first_strip, half, lane, sums);
        spent = stage;
        if (++stage == STAGES) stage = 0;
    }

    // A strip at a time, as all the sums would not fit the smaller chips' shared memory.
    static_assert(WARPS * FRAGMENTS * 512 <= STAGES * STAGE_BYTES, "the sums reuse the ring");
    float4 *parts = (float4 *)shared + (warp - half) * FRAGMENTS * 32 + lane;
    UNROLLED for (int s = 0; s < STRIPS; s++) {
        __syncthreads();
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) parts[(half * FRAGMENTS + f) * 32] = sums[s][f];
        __syncthreads();
        const Writer writer(a, tile.own, tile.panel * 4 + first_strip + s, lane);
        for (int f = half; f < FRAGMENTS; f += 2) writer.write_total(f, parts + f * 32, 2, FRAGMENTS * 32);
    }
}
