// The product for many rows with `mma.sync`, on Ampere and later.
//
// A block has PANELS panels and ROWS rows, and its warps share one ring of STAGES chunks. A warp has
// a quarter of the strips, all the rows and half of each chunk, so that each rebuilt weight and each
// loaded input serves many products. The two warps of a strip add up their sums at the end.
// Where tiles are few, several blocks take a part of the inputs each, and sums.cu finishes.

constexpr int WARPS = 8, THREADS = 32 * WARPS, STRIPS = PANELS;
constexpr int CODES_BYTES = PANELS * PANEL_BYTES, STAGE_BYTES = CODES_BYTES + ROWS * ROW_BYTES;

typedef float4 Sums[STRIPS][FRAGMENTS];

// A thread's share of the copies that fill a stage, one chunk after another.
struct Fetcher {
    static constexpr int ROUND = THREADS * 16, ROUNDS = (CODES_BYTES + ROUND - 1) / ROUND;

    const u8 *records, *x;
    u32 of_records[ROUNDS], of_rows[ROWS / 16];
    int inputs_left;

    INLINE Fetcher(const Arguments &a, const Tile &tile, int chunk) {
        UNROLLED for (int i = 0; i < ROUNDS; i++) {
            const int byte = i * ROUND + threadIdx.x * 16;
            of_records[i] = tile.records(a, byte / PANEL_BYTES) - tile.records(a, 0)
                          + source_offset(a, byte % PANEL_BYTES, PANEL_BYTES);
        }
        // Past the last row it is read again, and those results are dropped.
        UNROLLED for (int i = 0; i < ROWS / 16; i++) {
            const int row = min(16 * i + (int)threadIdx.x / 16, tile.own.end - tile.own.first - 1);
            of_rows[i] = 2 * row * a.in_features + threadIdx.x % 16 * 16;
        }
        records = tile.records(a, 0) + chunk * PANEL_BYTES;
        x = (const u8 *)(a.x + (u64)tile.own.first * a.in_features + chunk * CHUNK);
        inputs_left = a.in_features - chunk * CHUNK - threadIdx.x % 16 * 8;
    }

    INLINE void fetch_next(u8 *stage) {
        UNROLLED for (int i = 0; i < ROUNDS; i++)
            if ((i + 1) * ROUND <= CODES_BYTES || threadIdx.x * 16 < CODES_BYTES % ROUND)
                copy(stage + i * ROUND + threadIdx.x * 16, records + of_records[i]);
        u8 *target = stage + CODES_BYTES + threadIdx.x / 16 * ROW_BYTES + threadIdx.x % 16 * 16;
        UNROLLED for (int i = 0; i < ROWS / 16; i++) copy(target + 16 * i * ROW_BYTES, x + of_rows[i], inputs_left > 0);
        records += PANEL_BYTES, x += 2 * CHUNK, inputs_left -= CHUNK;
    }
};

// `meanwhile` comes once the tensor cores have work, since all warps start a stage together.
template <class Work>
INLINE void multiply_stage(const u8 *stage, int first_strip, int half, int lane, Sums &sums, Work meanwhile) {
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
        if (slice == 0) meanwhile();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) saliq_tiled(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(16) u8 shared[];
    static_assert(ROWS % 16 == 0 && STAGES >= 2, "pairs of fragments, and a stage to fill");
    const int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const int first_strip = warp / 2 * STRIPS, half = warp % 2;
    const int all_chunks = divide_up(a.in_features, CHUNK), rank = blockIdx.x % a.split;
    const int first_chunk = all_chunks * rank / a.split, chunks = all_chunks * (rank + 1) / a.split - first_chunk;
    await_routes(a);
    await_inputs();
    const Tile tile(a, blockIdx.x / a.split, a.row_tiles, PANELS, lane);
    if (tile.own.first >= tile.own.end) return;

    Fetcher fetcher(a, tile, first_chunk);
    UNROLLED for (int i = 0; i < STAGES - 1; i++) {
        if (i < chunks) fetcher.fetch_next(shared + i * STAGE_BYTES);
        close_stage();
    }
    Sums sums = {};
    _Pragma("unroll 1") for (int chunk = 0, stage = 0, spent = STAGES - 1; chunk < chunks; chunk++) {
        await_stages<STAGES - 2>();
        __syncthreads();  // This stage is whole, and no warp still reads the one before it.
        multiply_stage(shared + stage * STAGE_BYTES, first_strip, half, lane, sums, [&] {
            if (chunk + STAGES - 1 < chunks) fetcher.fetch_next(shared + spent * STAGE_BYTES);
            close_stage();
        });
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
        float4 *handed_on = partial_sums(a, blockIdx.x, PANELS) + (first_strip + s) * FRAGMENTS * 32 + lane;
        for (int f = half; f < FRAGMENTS; f += 2) {
            if (a.split > 1) handed_on[f * 32] = total_of(parts + f * 32, 2, FRAGMENTS * 32);
            else writer.write_total(f, parts + f * 32, 2, FRAGMENTS * 32);
        }
    }
}
