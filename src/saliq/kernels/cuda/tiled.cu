// The product for many rows with `mma.sync`, on Ampere and later.
//
// A block has PANELS panels and ROWS rows, and its warps share one ring of STAGES chunks. A warp
// has a whole panel and all the rows, so that each rebuilt weight and each loaded input serves
// many products. The warps of a panel divide each chunk's inputs, and add up their sums at the end.

constexpr int WARPS = 8, THREADS = 32 * WARPS, STRIPS = PANEL / STRIP;
constexpr int TEAM = WARPS / PANELS, OWN_WORDS = WORDS / TEAM;
constexpr int CODES_BYTES = PANELS * PANEL_BYTES, STAGE_BYTES = CODES_BYTES + ROWS * ROW_BYTES;

typedef float4 Sums[STRIPS][FRAGMENTS];

struct alignas(4 * OWN_WORDS) OwnWords {
    u32 at[OWN_WORDS];
};

// A thread's share of the copies that fill a stage.
struct Fetcher {
    const u8 *records[PANELS];
    const u16 *x;
    int rows, inputs;  // that exist, from its own first on
    u64 stride;

    INLINE Fetcher(const Arguments &a, const Rows &own, int first_panel) {
        const int panels = divide_up(a.out_features, PANEL), chunks = divide_up(a.in_features, CHUNK);
        UNROLLED for (int p = 0; p < PANELS; p++) {
            // A tile that overhangs the weight repeats the last panel, and drops those results.
            const int panel = own.expert * panels + min(first_panel + p, panels - 1);
            records[p] = a.records + (u64)panel * chunks * PANEL_BYTES + threadIdx.x * 16;
        }
        const int row = own.first + threadIdx.x / 16, input = threadIdx.x % 16 * 8;
        x = a.x + (u64)row * a.in_features + input;
        rows = own.end - row, inputs = a.in_features - input, stride = a.in_features;
    }

    INLINE void fetch(const Arguments &a, u8 *stage, int chunk) const {
        UNROLLED for (int p = 0; p < PANELS; p++)
            UNROLLED for (int start = 0; start < PANEL_BYTES; start += THREADS * 16)
                if (start + threadIdx.x * 16 < PANEL_BYTES)
                    copy(stage + p * PANEL_BYTES + start + threadIdx.x * 16, records[p] + chunk * PANEL_BYTES + start);
        u8 *target = stage + CODES_BYTES + threadIdx.x / 16 * ROW_BYTES + threadIdx.x % 16 * 16;
        UNROLLED for (int row = 0; row < ROWS; row += THREADS / 16) {
            const bool exists = row < rows && chunk * CHUNK < inputs;
            copy(target + row * ROW_BYTES, exists ? x + row * stride + chunk * CHUNK : a.x, exists);
        }
    }
};

INLINE void multiply_stage(const u8 *stage, int panel, int first_word, int lane, Sums &sums) {
    const u8 *records = stage + panel * PANEL_BYTES;
    const u8 *codes = records + first_word / 4 * (CODE_BYTES / 2) + first_word % 4 * 4 + lane * 16;
    // Each load gives the second operands of two fragments, for one word.
    const u8 *inputs = stage + CODES_BYTES + (lane / 16 * 8 + lane % 8) * ROW_BYTES + lane / 8 % 2 * 16 + first_word * 32;
    OwnWords words[STRIPS];
    Span spans[STRIPS];
    UNROLLED for (int s = 0; s < STRIPS; s++) words[s] = *(const OwnWords *)(codes + s * RECORD_BYTES);
    UNROLLED for (int word = 0; word < OWN_WORDS; word++) {
        if (word % SPAN_WORDS == 0)
            UNROLLED for (int s = 0; s < STRIPS; s++)
                spans[s].load(records + s * RECORD_BYTES, (first_word + word) / SPAN_WORDS, lane);
        u32 x[FRAGMENTS / 2][4];
        UNROLLED for (int i = 0; i < FRAGMENTS / 2; i++) load_matrices(inputs + 16 * i * ROW_BYTES + word * 32, x[i]);
        UNROLLED for (int s = 0; s < STRIPS; s++) {
            u32 weights[4];
            spans[s].levels(words[s].at[word], weights);
            spans[s].scale(weights);
            UNROLLED for (int f = 0; f < FRAGMENTS; f++) accumulate(sums[s][f], weights, x[f / 2] + f % 2 * 2);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) saliq_tiled(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(16) u8 shared[];
    static_assert(ROWS % 16 == 0 && OWN_WORDS <= 4 && STAGES >= 2, "pairs of fragments, and a half's words");
    const int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const int panel = warp / TEAM, member = warp % TEAM;
    let_next_kernel_start();
    await_inputs();
    const Rows own = find_rows(a, blockIdx.x % a.row_tiles, lane);
    if (own.first >= own.end) return;

    const int first_panel = blockIdx.x / a.row_tiles * PANELS, chunks = divide_up(a.in_features, CHUNK);
    const Fetcher fetcher(a, own, first_panel);
    UNROLLED for (int i = 0; i < STAGES - 1; i++) {
        if (i < chunks) fetcher.fetch(a, shared + i * STAGE_BYTES, i);
        close_stage();
    }
    Sums sums = {};
    _Pragma("unroll 1") for (int chunk = 0, stage = 0, spent = STAGES - 1; chunk < chunks; chunk++) {
        asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
        __syncthreads();  // This stage is whole, and no warp still reads the one before it.
        if (const int next = chunk + STAGES - 1; next < chunks) fetcher.fetch(a, shared + spent * STAGE_BYTES, next);
        close_stage();
        multiply_stage(shared + stage * STAGE_BYTES, panel, member * OWN_WORDS, lane, sums);
        spent = stage;
        if (++stage == STAGES) stage = 0;
    }

    // A strip at a time, as all the sums would not fit the smaller chips' shared memory.
    static_assert(WARPS * FRAGMENTS * 512 <= STAGES * STAGE_BYTES, "the sums reuse the ring");
    float4 *parts = (float4 *)shared + panel * TEAM * FRAGMENTS * 32 + lane;
    UNROLLED for (int s = 0; s < STRIPS; s++) {
        __syncthreads();
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) parts[(member * FRAGMENTS + f) * 32] = sums[s][f];
        __syncthreads();
        const Writer writer(a, own, (first_panel + panel) * STRIPS + s, lane);
        for (int f = member; f < FRAGMENTS; f += TEAM) writer.write_total(f, parts + f * 32, TEAM, FRAGMENTS * 32);
    }
}
