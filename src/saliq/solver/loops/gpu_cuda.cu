// The solver's two sequential loops, for a panel of up to 128 inputs.
//
// A lane owns an output, and a warp holds 16 inputs of it in registers. The warps round theirs in
// turn, and after each turn the later ones take up its misses.
//
// Macros: LARGEST, MANTISSA, LEAST_EXPONENT, SIGN and TABLE, as `kind_of` has them. With WIDTH, the
// kernel is `refine`, for groups of so many inputs, and takes DROPPED, IS_HALF and REFITS too.

constexpr int LANES = 32, ROWS = 16, WARPS = 8;
constexpr int INTEGERS = 0, FRACTIONAL_ZEROS = -1, LISTED = -2;
// Listed levels are whole numbers under 128 in size, so the nearest changes only from half to half.
constexpr int HALVES = 512;

struct Arguments {
    float* targets;  // for `refine`, the pulls; it leaves there how the errors changed
    float* anchors;  // for `refine`, the errors
    const float* coupling;
    float* steps;
    const float* zeros;
    const long long* groups;
    unsigned char* codes;
    // Between the matrices of a stack, and then within `coupling`.
    long long target_stride, anchor_stride, coupling_stride, grid_stride, group_stride, code_stride;
    long long row_stride, column_stride;
    int inputs, outputs;
    float least_step, most_step;
};

// What each of 16 earlier inputs adds to each of 16 later ones: `[earlier][later]`.
struct alignas(16) Tile {
    float of[ROWS][ROWS];
};

struct Shared {
    Tile tiles[WARPS * (WARPS + 1) / 2];
    float values[WARPS][ROWS][LANES];
    float gains[WARPS][LANES], costs[WARPS][LANES];
    float nearest_levels[HALVES], listed_levels[ROWS];
    unsigned char nearest_codes[HALVES];

    __device__ Tile& tile(int later, int earlier) {
        return tiles[later * (later + 1) / 2 + earlier];
    }
};

extern __shared__ Shared shared_memory[];

__device__ inline float octave(float value) {
    return __int_as_float(max(__float_as_int(value) & 0x7F800000, (127 + LEAST_EXPONENT) << 23));
}

__device__ inline int half_of(float in_steps) {
    return __float2int_ru(2 * fminf(fmaxf(in_steps, -127.0f), 127.0f)) + HALVES / 2;
}

// A table, since comparing with each level would lengthen every one of the 128 steps.
__device__ inline void list_levels(Shared& shared) {
    if constexpr (MANTISSA == LISTED) {
        constexpr float table[] = {TABLE};
        for (int half = threadIdx.x; half < HALVES; half += LANES * WARPS) {
            float level = table[0];
            int code = 0;
#pragma unroll
            for (int j = 1; j <= LARGEST; ++j) {
                if (half - HALVES / 2 > int(table[j - 1] + table[j])) level = table[j], code = j;
            }
            shared.nearest_levels[half] = level, shared.nearest_codes[half] = code;
            if (half_of(level) == half) shared.listed_levels[code] = level;
        }
    }
}

__device__ inline float nearest_level(float in_steps, float zero) {
    if constexpr (MANTISSA == INTEGERS) {
        return rintf(fminf(fmaxf(in_steps, -zero), LARGEST - zero));
    } else if constexpr (MANTISSA == FRACTIONAL_ZEROS) {
        return rintf(fminf(fmaxf(in_steps + zero, 0.0f), LARGEST)) - zero;
    } else if constexpr (MANTISSA == LISTED) {
        return shared_memory[0].nearest_levels[half_of(in_steps)];
    } else {
        float clamped = fminf(fmaxf(in_steps, -LARGEST), LARGEST);
        // Adding a number this much larger drops the unwanted bits.
        float large = octave(clamped) * (12582912.0f / (1 << max(MANTISSA, 0)));
        return (clamped + large) - large;
    }
}

__device__ inline int code_of(float level, float zero) {
    if constexpr (MANTISSA == LISTED) {
        return shared_memory[0].nearest_codes[half_of(level)];
    } else if constexpr (MANTISSA <= INTEGERS) {
        return int(level + zero + 0.5f);
    } else {
        float start = octave(level);
        int exponent = (__float_as_int(start) >> 23) - (127 + LEAST_EXPONENT);
        int within = int(fabsf(level) / start * (1 << max(MANTISSA, 0)));
        return (level < 0 ? SIGN : 0) + (exponent << max(MANTISSA, 0)) + within;
    }
}

// Where a thread stands. Lanes past the last output repeat it, and store nothing.
struct Place {
    int lane, warp, output, layer;
    bool stores;

    __device__ explicit Place(const Arguments& given) {
        int tiles = (given.outputs + LANES - 1) / LANES;
        lane = threadIdx.x % LANES, warp = threadIdx.x / LANES, layer = blockIdx.x / tiles;
        int own = blockIdx.x % tiles * LANES + lane;
        output = min(own, given.outputs - 1), stores = own == output;
    }
};

__device__ inline void load_tiles(Shared& shared, const Arguments& given, int layer) {
    int r = threadIdx.x % ROWS, k = threadIdx.x / ROWS;
    // Within a panel, 32 bits hold any offset, and take half the instructions.
    const unsigned down = given.row_stride, across = given.column_stride;
    const float* coupling = given.coupling + layer * given.coupling_stride + (r * down + k * across);
#pragma unroll
    for (int later = 0; later < WARPS; ++later) {
#pragma unroll
        for (int earlier = 0; earlier <= later; ++earlier) {
            bool exists = later * ROWS + (later == earlier ? max(r, k) : r) < given.inputs;
            shared.tile(later, earlier).of[k][r] = exists ? coupling[ROWS * (later * down + earlier * across)] : 0;
        }
    }
}

// For the inputs from `first` on.
__device__ inline void take_up(float (&sums)[ROWS], const Tile& tile, int k, float miss, int first) {
#pragma unroll
    for (int r = first; r < ROWS; ++r) sums[r] += tile.of[k][r] * miss;
}

__device__ inline void take_up_turn(float (&sums)[ROWS], Shared& shared, const Place& at, int turn) {
    const Tile& tile = shared.tile(at.warp, turn);
#pragma unroll
    for (int k = 0; k < ROWS; ++k) take_up(sums, tile, k, shared.values[turn][k][at.lane], 0);
}

// With no branch after it, this work fills the waits of the warp's own turn. The first has none to take up.
__device__ inline void take_up_last_turn(float (&sums)[ROWS], Shared& shared, const Place& at) {
    const int turn = max(at.warp - 1, 0);
    float misses[ROWS];
#pragma unroll
    for (int k = 0; k < ROWS; ++k) misses[k] = at.warp ? shared.values[turn][k][at.lane] : 0;
#pragma unroll
    for (int k = 0; k < ROWS; ++k) take_up(sums, shared.tile(at.warp, turn), k, misses[k], 0);
}

#ifndef WIDTH

extern "C" __global__ void __launch_bounds__(LANES* WARPS) saliq_sweep(const Arguments given) {
    Shared& shared = shared_memory[0];
    const Place at(given);
    const unsigned outputs = given.outputs;
    float* targets = given.targets + at.layer * given.target_stride + at.output;
    const float* anchors = given.anchors + at.layer * given.anchor_stride + at.output;
    const long long* groups = given.groups + at.layer * given.group_stride;
    const long long first_cell = at.layer * given.grid_stride + at.output;

    float moved[ROWS], anchor[ROWS], step[ROWS], zero[ROWS], inverse[ROWS];
#pragma unroll
    for (int k = 0; k < ROWS; ++k) {
        int row = min(at.warp * ROWS + k, given.inputs - 1);
        long long cell = first_cell + (long long)unsigned(groups[row]) * outputs;
        moved[k] = targets[row * outputs], anchor[k] = anchors[row * outputs];
        step[k] = given.steps[cell], zero[k] = given.zeros[cell];
    }
    load_tiles(shared, given, at.layer);
    list_levels(shared);
#pragma unroll
    for (int k = 0; k < ROWS; ++k) inverse[k] = __fdividef(1, step[k]);
    __syncthreads();

#pragma unroll 1
    for (int turn = 0; turn * ROWS < given.inputs; ++turn) {
        if (at.warp > turn && turn) take_up_turn(moved, shared, at, turn - 1);
        if (at.warp == turn) {
            take_up_last_turn(moved, shared, at);
            const Tile& tile = shared.tile(turn, turn);
#pragma unroll
            for (int k = 0; k < ROWS; ++k) {
                moved[k] = nearest_level(moved[k] * inverse[k], zero[k]);
                anchor[k] -= moved[k] * step[k];
                take_up(moved, tile, k, anchor[k], k + 1);
            }
#pragma unroll
            for (int k = 0; k < ROWS; ++k) shared.values[turn][k][at.lane] = anchor[k];
        }
        __syncthreads();
    }

    // `moved` now has the levels, and `anchor` their misses.
    unsigned char* codes = given.codes + at.layer * given.code_stride + at.output;
#pragma unroll
    for (int k = 0; k < ROWS; ++k) {
        if (int row = at.warp * ROWS + k; at.stores && row < given.inputs) {
            targets[row * outputs] = anchor[k];
            codes[row * outputs] = code_of(moved[k], zero[k]);
        }
    }
}

#else

constexpr int GROUP_WARPS = WIDTH / ROWS;

__device__ inline float level_of(int code, float zero) {
    if constexpr (MANTISSA == LISTED) {
        return shared_memory[0].listed_levels[code];
    } else if constexpr (MANTISSA <= INTEGERS) {
        return code - zero;
    } else {
        constexpr int bits = MANTISSA > 0 ? MANTISSA : 0;
        int exponent = code % SIGN >> bits;
        int whole = code % (1 << bits) + (exponent ? 1 << bits : 0);
        float unit = __int_as_float((127 + max(exponent - 1, 0) + LEAST_EXPONENT - bits) << 23);
        return (code < SIGN ? whole : -whole) * unit;
    }
}

// Half to even.
__device__ inline float without_bits(float value, int dropped) {
    int pattern = __float_as_int(value);
    pattern += (1 << dropped >> 1) - 1 + (pattern >> dropped & 1);
    return __int_as_float(pattern >> dropped << dropped);
}

__device__ inline float storable(float step, const Arguments& given) {
    step = fminf(fmaxf(step, given.least_step), given.most_step);
    if (DROPPED) step = without_bits(step, DROPPED);
    if (!IS_HALF) return step;
    // Below its normal numbers, float16 has the spacing that float32 has from 0.5 on.
    return step < 0x1p-14f ? (step + 0.5f) - 0.5f : without_bits(step, 13);
}

// Adds what this warp's inputs feel of its own and its group's later levels. Returns its share of
// the group's `levels^T H levels`, in which pairs of different warps count twice.
__device__ inline float respond(
    float (&response)[ROWS], const float (&level)[ROWS], Shared& shared, const Place& at
) {
    float cost = 0;
#pragma unroll
    for (int k = 0; k < ROWS; ++k) take_up(response, shared.tile(at.warp, at.warp), k, level[k], 0);
#pragma unroll
    for (int k = 0; k < ROWS; ++k) cost -= level[k] * response[k];
#pragma unroll 1
    for (int later = at.warp + 1; later % GROUP_WARPS; ++later) {
        const Tile& tile = shared.tile(later, at.warp);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            float other = shared.values[later][r][at.lane];
#pragma unroll
            for (int k = 0; k < ROWS; ++k) response[k] += tile.of[k][r] * other;
        }
    }
#pragma unroll
    for (int k = 0; k < ROWS; ++k) cost += 2 * level[k] * response[k];
    return cost;
}

extern "C" __global__ void __launch_bounds__(LANES* WARPS) saliq_refine(const Arguments given) {
    Shared& shared = shared_memory[0];
    const Place at(given);
    const unsigned outputs = given.outputs;
    const bool is_inside = at.warp * ROWS < given.inputs;
    const int first_row = is_inside ? at.warp * ROWS : 0;
    const int first_warp = at.warp / GROUP_WARPS * GROUP_WARPS;
    const long long start = (long long)first_row * outputs + at.output;
    const long long cell = at.layer * given.grid_stride + first_row / WIDTH * outputs + at.output;
    float* pulls = given.targets + at.layer * given.target_stride + start;
    float* errors = given.anchors + at.layer * given.anchor_stride + start;
    unsigned char* codes = given.codes + at.layer * given.code_stride + start;

    const float zero = given.zeros[cell], old_step = given.steps[cell];
    float step = old_step, pull[ROWS], level[ROWS], error[ROWS], response[ROWS] = {};
    int old_codes[ROWS];
#pragma unroll
    for (int k = 0; k < ROWS; ++k) {
        pull[k] = pulls[k * outputs], error[k] = errors[k * outputs];
        old_codes[k] = codes[k * outputs];
    }
    load_tiles(shared, given, at.layer);
    list_levels(shared);
    if (MANTISSA == LISTED) __syncthreads();
#pragma unroll
    for (int k = 0; k < ROWS; ++k) shared.values[at.warp][k][at.lane] = level[k] = level_of(old_codes[k], zero);
    __syncthreads();

    const Tile& own = shared.tile(at.warp, at.warp);
    float inverse[ROWS];
#pragma unroll
    for (int k = 0; k < ROWS; ++k) inverse[k] = __fdividef(1, is_inside ? own.of[k][k] : 1);
    if (REFITS) shared.costs[at.warp][at.lane] = respond(response, level, shared, at);

#pragma unroll 1
    for (int turn = 0; turn * ROWS < given.inputs; ++turn) {
        // A refit needs all the pulls at once.
        if (at.warp >= turn + !REFITS && turn) take_up_turn(pull, shared, at, turn - 1);
        if (REFITS && turn % GROUP_WARPS == 0) {
            float gain = 0, cost = 0;
            if (first_warp == turn) {
#pragma unroll
                for (int k = 0; k < ROWS; ++k) gain += level[k] * pull[k];
                shared.gains[at.warp][at.lane] = gain;
            }
            __syncthreads();
            if (first_warp == turn) {
                gain = 0;
#pragma unroll
                for (int warp = turn; warp < turn + GROUP_WARPS; ++warp) {
                    gain += shared.gains[warp][at.lane], cost += shared.costs[warp][at.lane];
                }
                step = storable(old_step + gain / fmaxf(cost, 1e-30f), given);
                // Earlier warps of the group hand on their part of this with their misses.
#pragma unroll
                for (int k = 0; k < ROWS; ++k) pull[k] -= response[k] * (step - old_step);
            }
        }
        if (at.warp == turn) {
            if (!REFITS) take_up_last_turn(pull, shared, at);
            float in_steps = __fdividef(1, step), change[ROWS];
#pragma unroll
            for (int k = 0; k < ROWS; ++k) {
                float chosen = nearest_level(level[k] + pull[k] * (inverse[k] * in_steps), zero);
                take_up(pull, own, k, (level[k] - chosen) * step, k + 1);
                change[k] = level[k] * old_step - chosen * step;
                level[k] = chosen;
            }
#pragma unroll
            for (int k = 0; k < ROWS; ++k) {
                shared.values[turn][k][at.lane] = change[k];
                error[k] += change[k];
            }
        }
        __syncthreads();
    }

    if (!(at.stores && is_inside)) return;
    if (REFITS && at.warp == first_warp) given.steps[cell] = step;
#pragma unroll 1  // Unrolled, it would hold on to 16 addresses from the start, and spill.
    for (int k = 0; k < ROWS; ++k) pulls[k * outputs] = shared.values[at.warp][k][at.lane];
#pragma unroll
    for (int k = 0; k < ROWS; ++k) {
        errors[k * outputs] = error[k];
        codes[k * outputs] = code_of(level[k], zero);
    }
}

#endif
