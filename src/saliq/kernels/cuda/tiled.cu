// The product for many rows with `mma.sync`, on Ampere and later.
//
// A block has PANELS panels and ROWS rows, and its warps share one ring of STAGES chunks. A warp has
// a quarter of the strips, all the rows and half of each chunk, so that each rebuilt weight and each
// loaded input serves many products. The two warps of a strip add up their sums at the end.
// Where tiles are few, several blocks take a part of the inputs each, and sums.cu finishes.
//
// Under BYTE_INPUTS, `x` holds 8-bit levels in whole chunks, as in wgmma.cu.

constexpr int WARPS = 8, THREADS = 32 * WARPS, STRIPS = PANELS;
constexpr int CODES_BYTES = PANELS * PANEL_BYTES, STAGE_BYTES = CODES_BYTES + ROWS * ROW_BYTES;

// With 8-bit levels on both sides an output has one step, which can wait until the end.
constexpr bool SCALES_AT_END = BYTE_INPUTS && BITS == 8;
#if BYTE_INPUTS
typedef ByteSums Sums[STRIPS][FRAGMENTS];
#else
typedef float4 Sums[STRIPS][FRAGMENTS];
#endif

// A thread's share of the copies that fill a stage, one chunk after another.
struct Fetcher {
    static constexpr int ROUND = THREADS * 16, ROUNDS = (CODES_BYTES + ROUND - 1) / ROUND;
    static constexpr int ALONG = 8 * INPUT_SIZE, DOWN = THREADS / ALONG, ROW_ROUNDS = (ROWS + DOWN - 1) / DOWN;

    const u8 *records, *x;
    u32 of_records[ROUNDS], of_rows[ROW_ROUNDS];
    int bytes_left;

    INLINE Fetcher(const Arguments &a, const Tile &tile, int chunk) {
        UNROLLED for (int i = 0; i < ROUNDS; i++) {
            const int byte = i * ROUND + threadIdx.x * 16;
            of_records[i] = tile.records(a, byte / PANEL_BYTES) - tile.records(a, 0)
                          + source_offset(a, byte % PANEL_BYTES, PANEL_BYTES);
        }
        // Past the last row it is read again, and those results are dropped.
        const int stride = BYTE_INPUTS ? divide_up(a.in_features, CHUNK) * CHUNK : 2 * a.in_features;
        UNROLLED for (int i = 0; i < ROW_ROUNDS; i++) {
            const int row = min(DOWN * i + (int)threadIdx.x / ALONG, tile.own.end - tile.own.first - 1);
            of_rows[i] = row * stride + threadIdx.x % ALONG * 16;
        }
        records = tile.records(a, 0) + chunk * PANEL_BYTES;
        x = (const u8 *)a.x + (u64)tile.own.first * stride + chunk * CHUNK * INPUT_SIZE;
        bytes_left = stride - chunk * CHUNK * INPUT_SIZE - threadIdx.x % ALONG * 16;
    }

    INLINE void fetch_next(u8 *stage) {
        UNROLLED for (int i = 0; i < ROUNDS; i++)
            if ((i + 1) * ROUND <= CODES_BYTES || threadIdx.x * 16 < CODES_BYTES % ROUND)
                copy(stage + i * ROUND + threadIdx.x * 16, records + of_records[i]);
        u8 *target = stage + CODES_BYTES + threadIdx.x / ALONG * ROW_BYTES + threadIdx.x % ALONG * 16;
        UNROLLED for (int i = 0; i < ROW_ROUNDS; i++)
            if ((i + 1) * DOWN <= ROWS || (int)threadIdx.x / ALONG < ROWS % DOWN)
                copy(target + DOWN * i * ROW_BYTES, x + of_rows[i], bytes_left > 0);
        records += PANEL_BYTES, x += CHUNK * INPUT_SIZE, bytes_left -= CHUNK * INPUT_SIZE;
    }
};

#if BYTE_INPUTS
template <class Work>
INLINE void multiply_stage(const u8 *stage, int first_strip, int half, int lane, Sums &sums, Span (&spans)[STRIPS],
                           Work meanwhile) {
    u32 weights[STRIPS][2][4];
    UNROLLED for (int s = 0; s < STRIPS; s++) {
        const Seat seat(stage + first_strip / 4 * PANEL_BYTES, first_strip % 4 + s, 4, lane);
        Codes codes;
        codes.load(seat, half), spans[s].load(seat, 0);
        codes.bytes(0, weights[s][0]), codes.bytes(2, weights[s][1]);
    }
    const u8 *inputs = stage + CODES_BYTES + lane % 8 * ROW_BYTES + lane / 8 * 16 + half * CHUNK / 2;
    UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
        u32 x[4];
        load_matrices(inputs + 8 * f * ROW_BYTES, x);
        ByteSums parts[STRIPS] = {};
        UNROLLED for (int i = 0; i < 2 * STRIPS; i++) {
            const int s = i % STRIPS;
            accumulate_bytes(SCALES_AT_END ? sums[s][f] : parts[s], weights[s][i / STRIPS], x + i / STRIPS * 2);
        }
        if (!SCALES_AT_END)
            UNROLLED for (int s = 0; s < STRIPS; s++) {
                const float even = spans[s].step(0), odd = spans[s].step(1);
                ByteSums &sum = sums[s][f], &part = parts[s];
                sum.x += part.x * even, sum.y += part.y * even, sum.z += part.z * odd, sum.w += part.w * odd;
            }
        if (f == 0) meanwhile();
    }
}
#else
// `meanwhile` comes once the tensor cores have work, since all warps start a stage together.
template <class Work>
INLINE void multiply_stage(const u8 *stage, int first_strip, int half, int lane, Sums &sums, Span (&spans)[STRIPS],
                           Work meanwhile) {
    const u8 *records = stage + first_strip / 4 * PANEL_BYTES;
    // Each load gives the second operands of two fragments, for one slice.
    const u8 *inputs = stage + CODES_BYTES + (lane / 16 * 8 + lane % 8) * ROW_BYTES + lane / 8 % 2 * 16 + half * CHUNK;
    Codes codes[STRIPS];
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
            UNROLLED for (int i = 0; i < 2 * STRIPS; i++)
                accumulate(sums[i / 2][f + i % 2], weights[i / 2], x + i % 2 * 2);
        }
        if (slice == 0) meanwhile();
    }
}
#endif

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
    Span spans[STRIPS];
    _Pragma("unroll 1") for (int chunk = 0, stage = 0, spent = STAGES - 1; chunk < chunks; chunk++) {
        await_stages<STAGES - 2>();
        __syncthreads();  // This stage is whole, and no warp still reads the one before it.
        multiply_stage(shared + stage * STAGE_BYTES, first_strip, half, lane, sums, spans, [&] {
            if (chunk + STAGES - 1 < chunks) fetcher.fetch_next(shared + spent * STAGE_BYTES);
            close_stage();
        });
        spent = stage;
        if (++stage == STAGES) stage = 0;
    }

    // A strip at a time, as all the sums would not fit the smaller chips' shared memory.
    float4 *parts = (float4 *)shared + (warp - half) * FRAGMENTS * 32 + lane;
    UNROLLED for (int s = 0; s < STRIPS; s++) {
        __syncthreads();
        const float even = SCALES_AT_END ? spans[s].step(0) : 1, odd = SCALES_AT_END ? spans[s].step(1) : 1;
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
            const auto &sum = sums[s][f];
            parts[(half * FRAGMENTS + f) * 32] = make_float4(sum.x * even, sum.y * even, sum.z * odd, sum.w * odd);
        }
        __syncthreads();
        const Writer writer(a, tile.own, tile.panel * 4 + first_strip + s, lane);
        float4 *handed_on = partial_sums(a, blockIdx.x, PANELS) + (first_strip + s) * FRAGMENTS * 32 + lane;
        for (int f = half; f < FRAGMENTS; f += 2) {
            if (a.split > 1) handed_on[f * 32] = total_of(parts + f * 32, 2, FRAGMENTS * 32);
            else writer.write_total(f, parts + f * 32, 2, FRAGMENTS * 32);
        }
    }
}
