// How records of any width become the tensor cores' first operand. records.py has their layout.

constexpr int CODE_BYTES = STRIP * CHUNK * BITS / 8;
constexpr int STEP_BYTES = STEP_TYPE == FLOAT32 ? 4 : STEP_TYPE == E4M3 ? 1 : 2;
constexpr int SPAN_BYTES = STRIP * (STEP_BYTES + HAS_ZEROS);
constexpr int RECORD_BYTES = CODE_BYTES + CHUNK / SPAN * SPAN_BYTES;
constexpr int PANEL_BYTES = PANEL / STRIP * RECORD_BYTES;
// A slice is 16 outputs by 16 inputs, of which a lane has four pairs of codes.
constexpr int SLICES = CHUNK / 16, SPAN_SLICES = SPAN / 16;
// Sums come out this many times too small, for the sake of cheaper conversions.
constexpr float SHORTFALL = STEP_TYPE == E4M3 ? 256 : BYTE_INPUTS && BITS == 4 ? 512 : 1;

// Where records are ------------------------------------------------------------------------------

// Under GATE, the weight's first half of outputs are gates for its second. Then a warp's strip has
// eight of each: the lower lanes read gates, and the upper ones the outputs that they multiply.

// The first chunk's records, from `strip` on. Under GATE, those of the gates.
INLINE const u8 *find_records(const Arguments &a, int expert, int strip) {
    if (GATE) strip /= 2;
    const u64 panel = expert * divide_up(a.out_features, PANEL) + strip / 4;
    return a.records + panel * divide_up(a.in_features, CHUNK) * PANEL_BYTES + strip % 4 * RECORD_BYTES;
}

// The offset of a byte among `size` bytes of fetched records, from where `find_records` points.
INLINE u64 source_offset(const Arguments &a, int byte, int size) {
    if (!GATE || byte < size / 2) return byte;
    return (u64)(a.out_features / (2 * PANEL)) * divide_up(a.in_features, CHUNK) * PANEL_BYTES + byte - size / 2;
}

#if __CUDA_ARCH__ >= 900
// Few experts have more than one tile of rows.
INLINE u64 records_policy(const Arguments &a) { return cache_policy(ROUTING != DENSE || a.row_tiles == 1); }

template <int SIZE> INLINE void copy_records(const Arguments &a, u32 target, const u8 *records, u32 barrier) {
    constexpr int PIECE = GATE ? SIZE / 2 : SIZE;
    UNROLLED for (int byte = 0; byte < SIZE; byte += PIECE)
        copy_in_bulk(target + byte, records + source_offset(a, byte, SIZE), PIECE, barrier, records_policy(a));
}

INLINE void prefetch_panel(const Arguments &a, const u8 *records) {
    constexpr int PIECE = GATE ? PANEL_BYTES / 2 : PANEL_BYTES;
    UNROLLED for (int byte = 0; byte < PANEL_BYTES; byte += PIECE)
        prefetch_in_bulk(records + source_offset(a, byte, PANEL_BYTES), PIECE, records_policy(a));
}
#endif

// Whose share of which record a lane reads, for one of `strips` strips that were fetched together.
struct Seat {
    const u8 *record;
    int lane;

    INLINE Seat(const u8 *records, int strip, int strips, int own_lane) {
        record = records + (GATE ? strip / 2 + own_lane / 16 * (strips / 2) : strip) * RECORD_BYTES;
        lane = GATE ? strip % 2 * 16 + own_lane % 16 : own_lane;
    }
};

// Codes ------------------------------------------------------------------------------------------

INLINE u32 multiply(u32 a, u32 b) { return multiply_add(a, b, SIGNS); }

INLINE u32 shifted_up(u32 word, int places) { return places >= 0 ? word << places : word >> -places; }

// A lane's share of half a record: 16 pairs, one after another in the two halves of its words.
struct Codes {
    u32 words[BITS];

    INLINE void load(const Seat &seat, int half) {
        constexpr int TOGETHER = BITS % 2 ? 1 : BITS % 4 ? 2 : 4;
        const u8 *first = seat.record + half * (CODE_BYTES / 2) + seat.lane * 4 * TOGETHER;
        UNROLLED for (int i = 0; i < BITS; i += TOGETHER) {
            if constexpr (TOGETHER == 4) {
                const uint4 four = *(const uint4 *)(first + i * 128);
                words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
            } else if constexpr (TOGETHER == 2) {
                const uint2 two = *(const uint2 *)(first + i * 128);
                words[i] = two.x, words[i + 1] = two.y;
            } else {
                words[i] = *(const u32 *)(first + i * 128);
            }
        }
    }

    // So many bits at the bottom of both halves, with others above them.
    INLINE u32 field(int first, int count) const {
        const int word = first / 16, place = first % 16;
        const u32 lower = words[word] >> place, its_bits = (0xffff >> place) * TWICE;
        if (place + count <= 16) return lower;
        return (lower & its_bits) | (words[min(word + 1, BITS - 1)] << (16 - place) & ~its_bits);
    }

    // A small float's bits, in the places that they have in a 16-bit one. Its exponent lacks LIFT.
    INLINE u32 unlifted(int pair) const {
        constexpr u32 MAGNITUDES = (((1 << (BITS - 1)) - 1) << (FRACTION_BITS - MANTISSA)) * TWICE;
        const u32 word = words[pair * BITS / 16];
        const int place = pair * BITS % 16 / 8 * 8, odd = pair % 2;
        if (BITS == 8) {
            const u32 signs = word << (8 - place) & SIGNS;
            return mask_and_set(shifted_up(word, FRACTION_BITS - MANTISSA - place), MAGNITUDES, signs);
        }
        // A byte's bits are the even output's sign, the odd one's magnitude, the even one's, and the odd
        // one's sign. One multiplication shifts a sign and its magnitude by different amounts.
        const u32 own = word >> place & (odd ? 0x71 : 0x8e) * TWICE;
        if (BFLOAT) return own * (odd ? 1 << 15 | 1 << 2 : 1 << 8 | 1 << 5) & (SIGNS | MAGNITUDES);
        const u32 as_even = odd ? (word << 7 & 0x80808080) | (word >> 3 & ~0x80808080) : word;
        return as_even << (8 - place) & (SIGNS | MAGNITUDES);
    }

    // The levels of two slices as 8-bit operands. They suit inputs whose octets are interleaved.
    INLINE void bytes(int first_slice, u32 (&quads)[4]) const {
        UNROLLED for (int i = 0; i < 4; i++) {
            const int slice = first_slice + i / 2, odd = i % 2;
            if constexpr (BITS == 8) {
                const u32 codes = __byte_perm(words[2 * slice], words[2 * slice + 1], odd ? 0x7351 : 0x6240);
                quads[i] = MANTISSA ? codes : codes ^ 0x80808080;
            } else if constexpr (BITS == 4) {
                // E4M3's first sixteen magnitudes are evenly spaced, so this is a sign and `|code - 8|`.
                const u32 codes = words[slice] >> 4 * odd, is_negative = ~(words[slice] >> (4 * odd + 3)) & 0x01010101;
                quads[i] = ((codes & 0x0f0f0f0f) ^ (is_negative * 0x7f + 0x08080808)) + is_negative;
            }
        }
    }
};

// The steps and zero points of a lane's two outputs.
//
// A code set into the mantissa of 1024 (128 in bfloat16) is that number plus the code, so one more
// addition gives `code - zero` exactly. Where there is room, odd outputs' codes are left above the
// even ones', which saves a shift.
struct Span {
    static constexpr bool STEPS_ARE_BFLOAT = STEP_TYPE == E4M3 ? BFLOAT : STEP_TYPE == BFLOAT16;
    static constexpr int RAISE = 2 * BITS <= FRACTION_BITS ? BITS : 0;
    static constexpr int LIFT = MANTISSA ? EXPONENT_BIAS - (MANTISSA == 1 ? 1 : 7) : 0;

    float2 wide_steps;
    u32 steps, offsets[2];

    INLINE void load(const Seat &seat, int index) {
        const u8 *span = seat.record + CODE_BYTES + index * SPAN_BYTES;
        const int quad = seat.lane / 4;
        if (STEP_TYPE == FLOAT32) wide_steps = ((const float2 *)span)[quad];
        if (STEP_BYTES == 2) steps = ((const u32 *)span)[quad];
        if (STEP_TYPE == E4M3) steps = __byte_perm(((const u16 *)span)[quad], 0, 0x4140) << (FRACTION_BITS - 3);
        if (STEP_TYPE == E4M3 && BFLOAT) steps = multiply(steps, power_of_two(127 - 15));
        if (MANTISSA) return;
        const u32 zeros = HAS_ZEROS ? ((const u16 *)(span + STEP_BYTES * STRIP))[quad] : 0x101 << (BITS - 1);
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            const u32 zero = __byte_perm(zeros, 0, odd ? 0x4141 : 0x4040);
            offsets[odd] = (zero << odd * RAISE) + (SIGNS | power_of_two(FRACTION_BITS - odd * RAISE));
            if (BITS > FRACTION_BITS) offsets[odd] = narrow(128.f - (zero & 255), 128.f - (zero & 255));
        }
    }

    INLINE float step(int odd) const {
        if (STEP_TYPE == FLOAT32) return odd ? wide_steps.y : wide_steps.x;
        return widen<STEPS_ARE_BFLOAT>(steps >> 16 * odd);
    }

    // Small floats' steps are under 2, so they have room for what the levels lack.
    INLINE u32 lifted_step_twice(int odd) const {
        if (STEP_TYPE != FLOAT32 && BFLOAT == STEPS_ARE_BFLOAT)
            return twice(LIFT ? multiply(steps, power_of_two(LIFT)) : steps, odd);
        const float lifted = step(odd) * __uint_as_float((127 + LIFT) << 23);
        return narrow(lifted, lifted);
    }

    INLINE u32 integer_level(const Codes &codes, int pair) const {
        const int odd = pair % 2, raised = odd * RAISE;
        const u32 bits = codes.field(pair * BITS - raised, BITS + RAISE), base = power_of_two(FRACTION_BITS);
        if (BITS <= FRACTION_BITS) {
            const u32 biased = mask_and_set(bits, (((1 << BITS) - 1) << raised) * TWICE, base);
            return multiply_add(biased, power_of_two(-raised), offsets[odd]);
        }
        // The eighth bit goes into an exponent, to choose between -128 and -256.
        const u32 lower = mask_and_set(bits, 0x7f * TWICE, base), upper = (~bits & 0x80 * TWICE) | SIGNS | base;
        const u32 centered = multiply_add(lower, power_of_two(0), upper);
        return HAS_ZEROS ? multiply_add(centered, power_of_two(0), offsets[odd]) : centered;
    }

    // Of one of the four slices of `codes`.
    INLINE void levels(const Codes &codes, int slice, u32 (&pairs)[4]) const {
        UNROLLED for (int i = 0; i < 4; i++)
            pairs[i] = MANTISSA ? multiply(codes.unlifted(4 * slice + i), power_of_two(LIFT))
                                : integer_level(codes, 4 * slice + i);
    }

    INLINE void weights(const Codes &codes, int slice, u32 (&pairs)[4]) const {
        UNROLLED for (int i = 0; i < 4; i++) {
            const u32 level = MANTISSA ? codes.unlifted(4 * slice + i) : integer_level(codes, 4 * slice + i);
            pairs[i] = multiply(level, lifted_step_twice(i % 2));
        }
    }
};
