// Stands in for instructions.cuh and for what CUDA has built in, as on Ampere.
//
// A block's threads are coroutines. An asynchronous copy is made only when it is waited for, and
// shared memory starts as NaN, so that a missing wait gives a wrong result.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <vector>

using std::max, std::min;

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct Copy { u8 *target; const void *source; };
struct Meeting { int arrived, held; };
struct Thread {
    ucontext_t context;
    std::vector<char> stack = std::vector<char>(1 << 17);
    std::deque<std::vector<Copy>> stages{1};
    u32 shown[6];
    bool has_ended = false;
};

extern "C" { alignas(1024) u8 shared[1 << 18]; }
static struct { u32 x; } threadIdx, blockIdx;
static std::vector<Thread> threads;
static Meeting of_block, of_warp[32];
static ucontext_t scheduler;

static Thread &self() { return threads[threadIdx.x]; }
static int own_lane() { return threadIdx.x % 32; }
static u32 *shown_by(int lane) { return threads[threadIdx.x / 32 * 32 + lane % 32].shown; }

static void meet(Meeting &meeting, int count) {
    const int held = meeting.held;
    if (++meeting.arrived == count) meeting = {0, held + 1};
    while (meeting.held == held) swapcontext(&self().context, &scheduler);
}

static void __syncthreads() { meet(of_block, threads.size()); }
static void __syncwarp() { meet(of_warp[threadIdx.x / 32], 32); }

template <class To, class From> static To cast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

template <class T> static T __shfl_sync(u32, T value, int lane) {
    self().shown[0] = cast<u32>(value);
    __syncwarp();
    value = cast<T>(shown_by(lane)[0]);
    __syncwarp();
    return value;
}

template <class T> static T __shfl_xor_sync(u32, T value, int mask) { return __shfl_sync(0, value, own_lane() ^ mask); }
static int __shfl_up_sync(u32, int value, int by) { return __shfl_sync(0, value, max(own_lane() - by, 0)); }

static u32 __ballot_sync(u32, bool vote) {
    u32 votes = (u32)vote << own_lane();
    for (int mask = 1; mask < 32; mask *= 2) votes |= __shfl_xor_sync(0, votes, mask);
    return votes;
}

static u32 __byte_perm(u32 low, u32 high, u32 picks) {
    u32 result = 0;
    for (int i = 0; i < 4; i++) result |= (((u64)high << 32 | low) >> (picks >> 4 * i & 7) * 8 & 255) << 8 * i;
    return result;
}

#define __ffs __builtin_ffs
#define __expf expf
#define __ldg(pointer) (*(pointer))
#define __fdividef(a, b) ((a) / (b))
#define __uint_as_float cast<float, u32>
#define __float_as_uint cast<u32, float>
#define rsqrtf(value) (1 / sqrtf(value))
static float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
static u32 shared_address(const void *) { return 0; }
static void let_next_kernel_start() {}
static void await_inputs() {}
static u32 twice(u32 pair, bool upper) { return (pair >> 16 * upper & 0xffff) * TWICE; }
static u32 mask_and_set(u32 word, u32 mask, u32 set) { return (word & mask) | set; }

template <bool IS_BFLOAT> static float widen(u16 bits) {
    return IS_BFLOAT ? cast<float>((u32)bits << 16) : (float)cast<_Float16>(bits);
}

static u32 narrowed(double value) {
    const u32 bits = cast<u32>((float)value);
    if (!BFLOAT) return cast<u16>((_Float16)value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static double part(u32 pair, int upper) { return widen<BFLOAT>(pair >> 16 * upper); }
static u32 narrow(float low, float high) { return narrowed(low) | narrowed(high) << 16; }

static u32 multiply_add(u32 a, u32 b, u32 c) {
    return narrowed(part(a, 0) * part(b, 0) + part(c, 0)) | narrowed(part(a, 1) * part(b, 1) + part(c, 1)) << 16;
}

static void copy(u8 *target, const void *source, bool exists = true) {
    static const uint4 zeros = {};
    if ((u64)target % 16 || (exists && (u64)source % 16)) abort();
    self().stages.back().push_back({target, exists ? source : &zeros});
}

static void close_stage() { self().stages.emplace_back(); }

template <int PENDING> static void await_stages() {
    for (auto &stages = self().stages; stages.size() > PENDING + 1; stages.pop_front())
        for (const Copy &one : stages.front()) std::memcpy(one.target, one.source, 16);
}

static void load_matrices(const u8 *place, u32 (&x)[4]) {
    std::memcpy(self().shown, place, 16);
    __syncwarp();
    for (int i = 0; i < 4; i++) x[i] = shown_by(8 * i + own_lane() / 4)[own_lane() % 4];
    __syncwarp();
}

static void accumulate(float4 &sums, const u32 (&w)[4], const u32 *x) {
    std::memcpy(self().shown, w, 16), std::memcpy(self().shown + 4, x, 8);
    __syncwarp();
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 16; k++) {
            const u32 first = shown_by(own_lane() / 4 * 4 + k % 8 / 2)[k / 8 * 2 + i / 2];
            const u32 second = shown_by((own_lane() % 4 * 2 + i % 2) * 4 + k % 8 / 2)[4 + k / 8];
            (&sums.x)[i] += part(first, k % 2) * part(second, k % 2);
        }
    __syncwarp();
}

static double from_e4m3(u8 byte) {
    const int exponent = byte >> 3 & 15, size = (byte & 7) + (exponent ? 8 : 0);
    return (byte & 127) == 127 ? NAN : std::ldexp(byte & 128 ? -size : size, max(exponent, 1) - 10);
}

static u32 in_e4m3(float low, float high) {
    const auto nearest = [](float value) {
        const double size = min(std::abs(value), 448.f);
        u32 byte = 0;
        for (double middle; byte < 126 && size >= (middle = (from_e4m3(byte) + from_e4m3(byte + 1)) / 2); byte++)
            if (size == middle && byte % 2 == 0) break;
        return std::isnan(value) ? 127 : byte | std::signbit(value) << 7;
    };
    return nearest(low) | nearest(high) << 8;
}

typedef std::conditional_t<FLOAT_BYTES, float4, int4> ByteSums;

static void accumulate_bytes(ByteSums &sums, const u32 (&w)[4], const u32 *x) {
    const auto level = [](u32 four, int k) { return FLOAT_BYTES ? from_e4m3(four >> k % 4 * 8) : (signed char)(four >> k % 4 * 8); };
    std::memcpy(self().shown, w, 16), std::memcpy(self().shown + 4, x, 8);
    __syncwarp();
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 32; k++) {
            const u32 first = shown_by(own_lane() / 4 * 4 + k % 16 / 4)[k / 16 * 2 + i / 2];
            const u32 second = shown_by((own_lane() % 4 * 2 + i % 2) * 4 + k % 16 / 4)[4 + k / 16];
            (&sums.x)[i] += level(first, k) * level(second, k);
        }
    __syncwarp();
}
