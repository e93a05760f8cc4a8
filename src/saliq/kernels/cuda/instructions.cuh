// The PTX that the kernels share. The tests put plain C++ in this file's place, to run them on a CPU.

#if BFLOAT
#define TYPE "bf16"
#else
#define TYPE "f16"
#endif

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

INLINE bool has_passed(u32 barrier) {
    u32 passed;
    asm volatile("{.reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], 0; selp.u32 %0, 1, 0, done;}"
                 : "=r"(passed) : "r"(barrier) : "memory");
    return passed;
}

INLINE void expect_bytes(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

// What `is_read_once` leaves the L2 cache first, and so displaces nothing that is needed again.
INLINE u64 cache_policy(bool is_read_once) {
    u64 policy;
    if (is_read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

INLINE void copy_in_bulk(u32 target, const u8 *source, int bytes, u32 barrier, u64 policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;"
                 :: "r"(target), "l"(source), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

INLINE void prefetch_in_bulk(const u8 *source, int bytes, u64 policy) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
                 :: "l"(source), "r"(bytes), "l"(policy) : "memory");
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

// Written so, it costs nothing: a multiplication can read either half of a register twice.
INLINE u32 twice(u32 pair, bool upper) {
    if (upper) asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b};}" : "+r"(pair));
    else asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a};}" : "+r"(pair));
    return pair;
}

INLINE u32 mask_and_set(u32 word, u32 mask, u32 set) {
    u32 bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(word), "r"(mask), "r"(set));
    return bits;
}

// Two E4M3 bytes, in the lower half. From Ada on.
INLINE u32 in_e4m3(float low, float high) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    return pair;
}

// Loads and products of a warp -------------------------------------------------------------------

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

template <int PENDING> INLINE void await_stages() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

INLINE void load_matrices(const u8 *place, u32 (&x)[4]) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(shared_address(place)) : "memory");
}

#if BYTE_INPUTS && FLOAT_BYTES
typedef float4 ByteSums;
#define BYTE_PRODUCT "f32.e4m3.e4m3.f32"
#define BYTE_SUM "+f"
#else
typedef int4 ByteSums;
#define BYTE_PRODUCT "s32.s8.s8.s32"
#define BYTE_SUM "+r"
#endif

INLINE void accumulate_bytes(ByteSums &sums, const u32 (&w)[4], const u32 *x) {
    asm("mma.sync.aligned.m16n8k32.row.col." BYTE_PRODUCT
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : BYTE_SUM(sums.x), BYTE_SUM(sums.y), BYTE_SUM(sums.z), BYTE_SUM(sums.w)
        : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x[0]), "r"(x[1]));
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
