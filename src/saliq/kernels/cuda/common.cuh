// What both kernels share. No toolkit header is included, since users have none.
//
// Both compute the transposed product: weights are the tensor cores' first operand, which comes
// from registers, and the rows of `x` are the second, whose height can be as small as eight.
//
// Defined by the compiler's caller: BFLOAT (activations), BFLOAT_STEPS, SPAN, GROUPED and ROWS.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#if BFLOAT
#define TYPE "bf16"
#else
#define TYPE "f16"
#endif

constexpr int PANEL = 64, STRIP = 16, CHUNK = 128, CODE_BYTES = 1024, SPAN_BYTES = 48;
constexpr int RECORD_BYTES = CODE_BYTES + CHUNK / SPAN * SPAN_BYTES;
constexpr int PANEL_BYTES = PANEL / STRIP * RECORD_BYTES;
// A word holds one lane's share of 16 outputs by 16 inputs.
constexpr int WORDS = CHUNK / 16, SPAN_WORDS = SPAN / 16;
// A fragment is a warp's sums for 16 outputs by 8 rows.
constexpr int FRAGMENTS = (ROWS + 7) / 8;
constexpr u32 ALL_LANES = 0xffffffff;

enum BiasType { HALF_BIAS, BFLOAT_BIAS, FLOAT_BIAS };

struct alignas(64) Arguments {
    u8 tensor_map[128];
    const u16 *x;
    const u8 *records;
    const void *bias;
    const int *bounds;
    u16 *result;
    int bias_type, rows, in_features, out_features, experts, row_tiles, stages, inbox;
};

INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }

INLINE u32 shared_address(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// In a CUDA graph a kernel may start while the one before it runs. Until `await_inputs` it touches
// nothing but weights.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Hopper's copy engine ---------------------------------------------------------------------------

#if __CUDA_ARCH__ >= 900
INLINE void start_barrier(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

INLINE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

INLINE void await_barrier(u32 barrier, u32 parity) {
    asm volatile("{.reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;}" :: "r"(barrier), "r"(parity) : "memory");
}

INLINE void expect_bytes(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

INLINE void copy_in_bulk(u32 target, const u8 *source, int bytes, u32 barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(target), "l"(source), "r"(bytes), "r"(barrier) : "memory");
}
#endif

// Pairs of 16-bit floats -------------------------------------------------------------------------

template <bool IS_BFLOAT> INLINE float widen(u16 bits) {
    if (IS_BFLOAT) return __uint_as_float((u32)bits << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u32 narrow(float low, float high) {
    u32 pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn." TYPE "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair) : "f"(low), "f"(high));
#endif
    return pair;
}

INLINE u32 multiply_add(u32 a, u32 b, u32 c) {
    u32 pair;
    asm("fma.rn." TYPE "x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

// Records ----------------------------------------------------------------------------------------

INLINE u32 mask_and_set(u32 word, u32 mask, u32 set) {
    u32 bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(word), "r"(mask), "r"(set));
    return bits;
}

INLINE uint4 load_words(const u8 *record, int half, int lane) {
    return *(const uint4 *)(record + half * (CODE_BYTES / 2) + lane * 16);
}

INLINE u32 pick(const uint4 &words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// The steps and zero points of a lane's two outputs.
//
// A code set into the mantissa of 1024 (128 in bfloat16) is that number plus the code, so one more
// addition gives `code - zero` exactly. Float16 has room to leave odd outputs' codes four bits up.
struct Span {
    u32 steps, offsets[2];

    INLINE void load(const u8 *record, int index, int lane) {
        const u8 *span = record + CODE_BYTES + index * SPAN_BYTES;
        steps = ((const u32 *)span)[lane / 4];
        const u32 zeros = ((const u16 *)(span + 2 * STRIP))[lane / 4];
        offsets[0] = __byte_perm(zeros, BFLOAT ? 0xc3 : 0xe4, 0x4040);
        offsets[1] = BFLOAT ? __byte_perm(zeros, 0xc3, 0x4141)
                            : __byte_perm(zeros << 4, 0xd4, 0x4141);
    }

    INLINE float step(int odd) const { return widen<BFLOAT_STEPS>(steps >> 16 * odd); }

    INLINE u32 step_twice(int odd) const {
        if (BFLOAT == BFLOAT_STEPS) return __byte_perm(steps, 0, odd ? 0x3232 : 0x1010);
        return narrow(step(odd), step(odd));
    }

    INLINE void levels(u32 word, u32 (&pairs)[4]) const {
        constexpr u32 ONE = BFLOAT ? 0x3f803f80 : 0x3c003c00, SIXTEENTH = 0x2c002c00;
        UNROLLED for (int i = 0; i < 4; i++) {
            const int odd = i % 2;
            const u32 biased = BFLOAT ? mask_and_set(word >> 4 * i, 0x000f000f, 0x43004300)
                                      : mask_and_set(word >> i / 2 * 8, 0x000f000f << 4 * odd, 0x64006400);
            pairs[i] = multiply_add(biased, odd && !BFLOAT ? SIXTEENTH : ONE, offsets[odd]);
        }
    }

    INLINE void scale(u32 (&pairs)[4]) const {
        constexpr u32 MINUS_ZERO = 0x80008000;
        UNROLLED for (int i = 0; i < 4; i++) pairs[i] = multiply_add(pairs[i], step_twice(i % 2), MINUS_ZERO);
    }
};

// Rows and results -------------------------------------------------------------------------------

struct Rows {
    int expert, first, end;
};

INLINE Rows rows_of(const Arguments &a, int expert) {
    const int first = min(max(a.bounds[min(expert, a.experts)], 0), a.rows);
    return {expert, first, min(max(a.bounds[min(expert + 1, a.experts)], first), a.rows)};
}

// The tiles that get any rows. A whole warp calls this.
INLINE int count_row_tiles(const Arguments &a, int lane) {
    int count = 0;
    for (int start = 0; start < a.experts; start += 32) {
        const Rows own = rows_of(a, start + lane);
        count += divide_up(own.end - own.first, ROWS);
    }
    UNROLLED for (int distance = 1; distance < 32; distance *= 2) count += __shfl_xor_sync(ALL_LANES, count, distance);
    return __shfl_sync(ALL_LANES, min(count, a.row_tiles), 0);
}

// Each expert's rows have tiles of their own. A tile that is left over gets no rows.
// A whole warp calls this.
INLINE Rows find_rows(const Arguments &a, int tile, int lane) {
#if !GROUPED
    return {0, tile * ROWS, a.rows};
#else
    for (int start = 0; start < a.experts; start += 32) {
        const auto [expert, first, end] = rows_of(a, start + lane);
        const int own = divide_up(end - first, ROWS);
        int through = own;
        UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
            const int earlier = __shfl_up_sync(ALL_LANES, through, distance);
            if (lane >= distance) through += earlier;
        }
        if (const u32 past = __ballot_sync(ALL_LANES, tile < through)) {
            const int owner = __ffs(past) - 1, top = first + (tile - through + own) * ROWS;
            return {start + owner, __shfl_sync(ALL_LANES, top, owner), __shfl_sync(ALL_LANES, end, owner)};
        }
        tile -= __shfl_sync(ALL_LANES, through, 31);
    }
    return {0, 0, 0};
#endif
}

INLINE float load_bias(const Arguments &a, int output) {
    if (!a.bias || output >= a.out_features) return 0;
    if (a.bias_type == FLOAT_BIAS) return ((const float *)a.bias)[output];
    const u16 bits = ((const u16 *)a.bias)[output];
    return a.bias_type == BFLOAT_BIAS ? widen<true>(bits) : widen<false>(bits);
}

// Writes the fragments of one strip. In each, a lane has two outputs of two rows.
struct Writer {
    u16 *corner;
    int stride, rows, outputs;
    float bias[2];

    INLINE Writer(const Arguments &a, const Rows &own, int strip, int lane) {
        const int output = strip * STRIP + lane / 4 * 2, row = own.first + lane % 4 * 2;
        stride = a.out_features, rows = own.end - row, outputs = a.out_features - output;
        if (ROWS % 8) rows = min(rows, ROWS - lane % 4 * 2);
        corner = a.result + (u64)row * stride + output;
        bias[0] = load_bias(a, output), bias[1] = load_bias(a, output + 1);
    }

    template <bool ALIGNED> INLINE void write(int fragment, const float4 &sums) const {
        UNROLLED for (int i = 0; i < 2; i++) {
            const u32 pair = narrow((i ? sums.y : sums.x) + bias[0], (i ? sums.w : sums.z) + bias[1]);
            const int row = 8 * fragment + i;
            u16 *place = corner + (u64)row * stride;
            if (row >= rows || outputs <= 0) continue;
            if (ALIGNED) *(u32 *)place = pair;
            if (!ALIGNED) place[0] = pair;
            if (!ALIGNED && outputs > 1) place[1] = pair >> 16;
        }
    }

    // Adds up `count` partial sums, `distance` apart. Their order is fixed, so results repeat.
    INLINE void write_total(int fragment, const float4 *parts, int count, int distance) const {
        float4 total = parts[0];
        _Pragma("unroll 4") for (int i = 1; i < count; i++) {
            const float4 part = parts[i * distance];
            total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
        }
        if (stride % 2) write<false>(fragment, total);
        else write<true>(fragment, total);
    }
};
