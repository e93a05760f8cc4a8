// The product for few rows, on Turing and later. Its time is that of reading the weights.
//
// A block has STRIPS strips of one panel, and its warps take the chunks of inputs in turn. Each
// warp fills a ring of STAGES stages of its own, so warps meet only once, to add up their sums.
// From Hopper on the copy engine fetches the records, and each stage has a barrier for them.

constexpr int CODES_BYTES = STRIPS * RECORD_BYTES;
// Sixteen bytes of padding put eight rows in different banks.
constexpr int ROW_BYTES = 2 * CHUNK + 16;
constexpr int STAGE_BYTES = CODES_BYTES + ROWS * ROW_BYTES;

// Copies 16 bytes, or writes zeros.
INLINE void copy(u8 *target, const void *source, bool exists = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(target)), "l"(source), "r"(exists ? 16 : 0) : "memory");
#else
    *(uint4 *)target = exists ? __ldg((const uint4 *)source) : make_uint4(0, 0, 0, 0);
#endif
}

INLINE void close_stage() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

INLINE void await_oldest_stage(u32 barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
    await_barrier(barrier, parity);
#endif
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 1) : "memory");
#endif
    __syncwarp();
}

INLINE void fetch_records(u8 *stage, const u8 *records, u32 barrier, int lane) {
#if __CUDA_ARCH__ >= 900
    if (lane == 0) {
        expect_bytes(barrier, CODES_BYTES);
        copy_in_bulk(shared_address(stage), records, CODES_BYTES, barrier);
    }
#else
    UNROLLED for (int start = 0; start < CODES_BYTES; start += 512)
        if (start + lane * 16 < CODES_BYTES) copy(stage + start + lane * 16, records + start + lane * 16);
#endif
}

INLINE void fetch_inputs(u8 *stage, const Arguments &a, const Rows &own, int chunk, int lane) {
    const int input = chunk * CHUNK + lane % 16 * 8;
    UNROLLED for (int pair = 0; pair < ROWS; pair += 2) {
        const int row = pair + lane / 16;
        const bool exists = own.first + row < own.end && input < a.in_features;
        const u16 *source = a.x + (exists ? (u64)(own.first + row) * a.in_features + input : 0);
        if (row < ROWS) copy(stage + CODES_BYTES + row * ROW_BYTES + lane % 16 * 16, source, exists);
    }
}

// The second operands for two words.
INLINE void load_inputs(const u8 *stage, int fragment, int word, int lane, u32 (&x)[4]) {
    const int row = min(8 * fragment + lane % 8, ROWS - 1);
    const u8 *place = stage + CODES_BYTES + row * ROW_BYTES + word * 32 + lane / 8 * 16;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(shared_address(place)) : "memory");
}

INLINE void accumulate(float4 &sums, const u32 (&w)[4], const u32 *x) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x[0]), "r"(x[1]));
#else
    UNROLLED for (int i = 0; i < 2; i++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
            : "r"(w[2 * i]), "r"(w[2 * i + 1]), "r"(x[i]));
#endif
}

// Steps multiply each span's sums and not its weights, which is both cheaper and exact.
INLINE void multiply_stage(const u8 *stage, int lane, float4 (&totals)[STRIPS][FRAGMENTS]) {
    uint4 words[STRIPS];
    Span spans[STRIPS];
    u32 x[FRAGMENTS][4];
    float4 sums[STRIPS][FRAGMENTS];
    UNROLLED for (int word = 0; word < WORDS; word++) {
        if (word % 2 == 0)
            UNROLLED for (int f = 0; f < FRAGMENTS; f++) load_inputs(stage, f, word, lane, x[f]);
        UNROLLED for (int s = 0; s < STRIPS; s++) {
            const u8 *record = stage + s * RECORD_BYTES;
            if (word % 4 == 0) words[s] = load_words(record, word / 4, lane);
            if (word % SPAN_WORDS == 0) spans[s].load(record, word / SPAN_WORDS, lane);
            u32 levels[4];
            spans[s].levels(pick(words[s], word % 4), levels);
            UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
                float4 &sum = sums[s][f], &total = totals[s][f];
                if (word % SPAN_WORDS == 0) sum = make_float4(0, 0, 0, 0);
                accumulate(sum, levels, x[f] + word % 2 * 2);
                if ((word + 1) % SPAN_WORDS) continue;
                const float even = spans[s].step(0), odd = spans[s].step(1);
                total.x += sum.x * even, total.z += sum.z * odd;
                if (ROWS > 1) total.y += sum.y * even, total.w += sum.w * odd;
            }
        }
    }
}

#if __CUDA_ARCH__ >= 1000 && WARPS == 16
// Left to itself, Blackwell's compiler spills registers to fit a second block, for which shared
// memory has no room.
#define BOUNDS __launch_bounds__(32 * WARPS, 1)
#else
#define BOUNDS __launch_bounds__(32 * WARPS)
#endif

extern "C" __global__ void BOUNDS saliq_mma(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(16) u8 shared[];
    const int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    let_next_kernel_start();
    if (GROUPED) await_inputs();
    const Rows own = find_rows(a, blockIdx.x % a.row_tiles, lane);
    if (own.first >= own.end) return;

    const int strip = blockIdx.x / a.row_tiles * STRIPS, chunks = divide_up(a.in_features, CHUNK);
    const int panel = own.expert * divide_up(a.out_features, PANEL) + strip / 4;
    const u8 *records = a.records + (u64)panel * chunks * PANEL_BYTES + strip % 4 * RECORD_BYTES;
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
        const int chunk = warp + i * WARPS;
        if (chunk < chunks) fetch_records(ring + i * STAGE_BYTES, records + chunk * PANEL_BYTES, barriers + 8 * i, lane);
    }
    await_inputs();
    UNROLLED for (int i = 0; i < STAGES; i++) {
        const int chunk = warp + i * WARPS;
        if (chunk < chunks) fetch_inputs(ring + i * STAGE_BYTES, a, own, chunk, lane);
        close_stage();
    }

    float4 totals[STRIPS][FRAGMENTS] = {};
    u32 parity = 0;
    _Pragma("unroll 1") for (int chunk = warp, i = 0; chunk < chunks; chunk += WARPS) {
        u8 *stage = ring + i * STAGE_BYTES;
        await_oldest_stage(barriers + 8 * i, parity);
        multiply_stage(stage, lane, totals);
        __syncwarp();
        if (const int next = chunk + STAGES * WARPS; next < chunks) {
            fetch_records(stage, records + next * PANEL_BYTES, barriers + 8 * i, lane);
            fetch_inputs(stage, a, own, next, lane);
        }
        close_stage();
        if (++i == STAGES) i = 0, parity ^= 1;
    }

    static_assert(STRIPS * FRAGMENTS * 512 <= STAGES * STAGE_BYTES, "a warp's sums reuse its ring");
    UNROLLED for (int i = 0; i < STRIPS * FRAGMENTS; i++)
        ((float4 *)ring)[i * 32 + lane] = totals[i / FRAGMENTS][i % FRAGMENTS];
    __syncthreads();
    for (int i = warp; i < STRIPS * FRAGMENTS; i += WARPS) {
        const float4 *parts = (const float4 *)shared + i * 32 + lane;
        Writer(a, own, strip + i / FRAGMENTS, lane)
            .write_total(i % FRAGMENTS, parts, WARPS, STAGES * STAGE_BYTES / 16);
    }
}
