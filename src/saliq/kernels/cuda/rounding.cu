// Makes each row into 8-bit levels and one step, after what a model does just before a product.
//
// A block has one row, and a thread has PIECES times 16 of its inputs. In their levels the two
// octets are interleaved, which is how a lane's codes lie in a record.

struct Rounding {
    const uint4 *x, *addend, *gains, *offsets;
    uint4 *sums, *levels;
    float *steps;
    int width;
    float epsilon;
};

constexpr int OCTETS = 2 * PIECES;

// Eight inputs, which have the model's precision after every operation, as they would unfused.
struct Octet {
    u32 pairs[4];

    INLINE void load(const uint4 *place, bool exists) {
        const uint4 four = exists ? *place : uint4{0, 0, 0, 0};
        pairs[0] = four.x, pairs[1] = four.y, pairs[2] = four.z, pairs[3] = four.w;
    }

    INLINE float operator[](int i) const { return widen<BFLOAT>(pairs[i / 2] >> i % 2 * 16); }

    template <class Value> INLINE void fill(Value value) {
        UNROLLED for (int i = 0; i < 4; i++) pairs[i] = narrow(value(2 * i), value(2 * i + 1));
    }
};

// Over the block. Each use has its own `turn`, so that one barrier is enough.
template <class Combine> INLINE float reduced(float value, int turn, Combine combine) {
    extern __shared__ __align__(16) u8 shared[];
    float *of_warps = (float *)shared + turn * WARPS;
    UNROLLED for (int distance = 1; distance < 32; distance *= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[0];
    UNROLLED for (int warp = 1; warp < WARPS; warp++) value = combine(value, of_warps[warp]);
    return value;
}

INLINE int place_of(int octet) { return (octet / 2 * 32 * WARPS + threadIdx.x) * 2 + octet % 2; }

INLINE void normalize(const Rounding &a, Octet (&own)[OCTETS]) {
    const auto add = [](float left, float right) { return left + right; };
    float sum = 0, squares = 0;
    UNROLLED for (int i = 0; i < 8 * OCTETS; i++) sum += own[i / 8][i % 8];
    const float mean = reduced(sum, 0, add) / a.width;
    UNROLLED for (int o = 0; o < OCTETS; o++)
        if (place_of(o) < a.width / 8)
            UNROLLED for (int i = 0; i < 8; i++) squares += (own[o][i] - mean) * (own[o][i] - mean);
    const float factor = rsqrtf(reduced(squares, 1, add) / a.width + a.epsilon);
    UNROLLED for (int o = 0; o < OCTETS; o++) {
        Octet gains, offsets;
        const bool exists = place_of(o) < a.width / 8;
        gains.load(a.gains + place_of(o), exists), offsets.load(a.offsets + place_of(o), exists);
        own[o].fill([&](int i) { return (own[o][i] - mean) * factor * gains[i] + offsets[i]; });
    }
}

// Infinite if any input is not finite, since integer levels could not show that.
INLINE float step_of(const Octet (&own)[OCTETS]) {
    u32 bits = 0;
    UNROLLED for (int i = 0; i < 4 * OCTETS; i++) {
        const u32 sizes = own[i / 4].pairs[i % 4] & ~SIGNS;
        bits = max(bits, max(sizes, sizes << 16));
    }
    const float own_peak = widen<BFLOAT>(min(bits >> 16, BFLOAT ? 0x7f80u : 0x7c00u));
    const float peak = reduced(own_peak, 2, [](float left, float right) { return fmaxf(left, right); });
    return fmaxf(peak / (FLOAT_BYTES ? 448.f : 127.5f), 0x1p-126f);
}

// Two bytes. One correction makes a product with the reciprocal round as the quotient does.
INLINE u32 levels_of(float low, float high, float step, float reciprocal) {
    const auto in_steps = [&](float value) {
        const float rough = value * reciprocal;
        return fmaf(fmaf(-rough, step, value), reciprocal, rough);
    };
    if constexpr (FLOAT_BYTES) return in_e4m3(in_steps(low), in_steps(high));
    // The addition leaves the nearest integer in the lowest bits.
    const auto whole = [&](float value) { return __float_as_uint(fminf(in_steps(value), 127) + 0x1.8p23f); };
    return __byte_perm(whole(low), whole(high), 0x40);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) saliq_rounding(const __grid_constant__ Rounding a) {
    let_next_kernel_start();
    await_inputs();
    const u64 start = (u64)blockIdx.x * (a.width / 8);
    Octet own[OCTETS], added[OCTETS];
    UNROLLED for (int o = 0; o < OCTETS; o++) {
        own[o].load(a.x + start + place_of(o), place_of(o) < a.width / 8);
        if (ADDS) added[o].load(a.addend + start + place_of(o), place_of(o) < a.width / 8);
    }
    UNROLLED for (int o = 0; o < OCTETS; o++) {
        if (ADDS) own[o].fill([&](int i) { return own[o][i] + added[o][i]; });
        const u32 *pairs = own[o].pairs;
        if (ADDS && place_of(o) < a.width / 8) a.sums[start + place_of(o)] = {pairs[0], pairs[1], pairs[2], pairs[3]};
        if (ACTIVATION) own[o].fill([&](int i) { return activated<ACTIVATION>(own[o][i]); });
    }
    if (NORMALIZES) normalize(a, own);

    const float step = step_of(own), reciprocal = 1 / step;
    if (threadIdx.x == 0) a.steps[blockIdx.x] = step;
    const int pieces = divide_up(a.width, CHUNK) * (CHUNK / 16);
    UNROLLED for (int o = 0; o < OCTETS; o += 2) {
        const auto word = [&](int i) {
            return __byte_perm(levels_of(own[o][i], own[o + 1][i], step, reciprocal),
                               levels_of(own[o][i + 1], own[o + 1][i + 1], step, reciprocal), 0x5410);
        };
        const uint4 levels = {word(0), word(2), word(4), word(6)};
        if (place_of(o) / 2 < pieces) a.levels[(u64)blockIdx.x * pieces + place_of(o) / 2] = levels;
    }
}
