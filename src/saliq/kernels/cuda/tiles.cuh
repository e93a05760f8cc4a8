// Which rows and outputs a tile has, and how its results are written.

// Experts' kernels let the next one start only when the routes are known, so it may read them at once.
INLINE void await_routes(const Arguments &a) {
    if (ROUTING != DENSE && !a.routes_are_settled) await_inputs();
    let_next_kernel_start();
}

struct Rows {
    int expert, first, end;
};

INLINE Rows rows_of(const Arguments &a, int expert) {
    const int *bounds = (const int *)a.routes;
    const int first = min(max(bounds[min(expert, a.experts)], 0), a.rows);
    return {expert, first, min(max(bounds[min(expert + 1, a.experts)], first), a.rows)};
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
    if (ROUTING == DENSE) return {0, tile * ROWS, a.rows};
    if (ROUTING == BY_CHOICES || ROUTING == SUMMED) {
        const u64 expert = ((const u64 *)a.routes)[tile];
        return {(int)expert, tile, tile + (expert < a.experts)};
    }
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
}

// Tiles that run together come from a band of row tiles, so that the L2 cache holds their inputs.
struct alignas(16) Tile {
    Rows own;
    int panel;

    INLINE Tile(const Arguments &a, int index, int row_tiles, int tile_panels, int lane) {
        constexpr int BAND = 16;
        const int panel_tiles = divide_up(a.out_features, tile_panels * PANEL);
        const int top = index / (BAND * panel_tiles) * BAND, height = min(BAND, row_tiles - top);
        const int within = index - top * panel_tiles;
        own = find_rows(a, top + within % height, lane);
        panel = within / height * tile_panels;
    }

    // A tile that overhangs the weight repeats the last panel, and drops those results.
    INLINE const u8 *records(const Arguments &a, int p) const {
        return find_records(a, own.expert, min(panel + p, divide_up(a.out_features, PANEL) - 1) * 4);
    }
};

// A block's, by strip, fragment and lane.
INLINE float4 *partial_sums(const Arguments &a, int block, int tile_panels) {
    return a.partial_sums + (u64)block * tile_panels * 4 * FRAGMENTS * 32;
}

INLINE float load_float(const Arguments &a, const void *values, int index) {
    if (a.float_type == FLOAT32) return ((const float *)values)[index];
    const u16 bits = ((const u16 *)values)[index];
    return a.float_type == BFLOAT16 ? widen<true>(bits) : widen<false>(bits);
}

// What an output's sums are counted in.
INLINE float unit_of(const Arguments &a, int expert, int output) {
    if (HAS_ZEROS) return 1;
    return __fdividef(SHORTFALL, __ldg(a.divisors + expert * divide_up(a.out_features, PANEL) * PANEL + output));
}

// Of `count` partial sums, `distance` apart. Their order is fixed, so results repeat.
INLINE float4 total_of(const float4 *parts, int count, int distance) {
    float4 total = parts[0];
    _Pragma("unroll 4") for (int i = 1; i < count; i++) {
        const float4 part = parts[i * distance];
        total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
    }
    return total;
}

// Writes the fragments of one strip. In each, a lane has two outputs of two rows.
struct Writer {
    u16 *corner;
    const float *row_steps;
    int stride, rows, outputs;
    float bias[2], units[2];
    bool is_gate;

    INLINE Writer(const Arguments &a, const Rows &own, int strip, int lane) {
        const int output = GATE ? strip * 8 + lane / 4 % 4 * 2 : strip * STRIP + lane / 4 * 2;
        const int row = own.first + lane % 4 * 2;
        stride = GATE ? a.out_features / 2 : a.out_features, rows = own.end - row, outputs = stride - output;
        if (ROWS % 8) rows = min(rows, ROWS - lane % 4 * 2);
        corner = a.result + (u64)row * stride + output;
        row_steps = a.row_steps + row, is_gate = lane < 16;
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            const int stored = min(output + odd + (GATE && !is_gate ? stride : 0), a.out_features - 1);
            bias[odd] = a.bias ? load_float(a, a.bias, stored) : 0;
            units[odd] = ROUTING == SUMMED ? 1 : unit_of(a, own.expert, stored);
        }
    }

    template <bool ALIGNED> INLINE void store(int row, float even, float odd) const {
        const u32 pair = narrow(even, odd);
        u16 *place = corner + (u64)row * stride;
        if (row >= rows || outputs <= 0) return;
        if (ALIGNED) *(u32 *)place = pair;
        if (!ALIGNED) place[0] = pair;
        if (!ALIGNED && outputs > 1) place[1] = pair >> 16;
    }

    // A whole warp calls this.
    template <bool ALIGNED> INLINE void write(int fragment, const float4 &sums) const {
        float values[2][2] = {{sums.x, sums.z}, {sums.y, sums.w}};
        UNROLLED for (int i = 0; i < 2; i++) {
            const int row = 8 * fragment + i;
            const float step = BYTE_INPUTS && row < rows ? __ldg(row_steps + row) : 1;
            UNROLLED for (int odd = 0; odd < 2; odd++) values[i][odd] = values[i][odd] * step * units[odd] + bias[odd];
            if (!GATE) store<ALIGNED>(row, values[i][0], values[i][1]);
        }
        if (!GATE) return;
        // The lanes with the gates finish the first row, and the others the second.
        float gated[2];
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            const float other = __shfl_xor_sync(ALL_LANES, is_gate ? values[1][odd] : values[0][odd], 16);
            gated[odd] = activated<GATE>(is_gate ? values[0][odd] : other) * (is_gate ? other : values[1][odd]);
        }
        store<true>(8 * fragment + !is_gate, gated[0], gated[1]);
    }

    INLINE void write_anywhere(int fragment, const float4 &sums) const {
        if (!GATE && stride % 2) write<false>(fragment, sums);
        else write<true>(fragment, sums);
    }

    INLINE void write_total(int fragment, const float4 *parts, int count, int distance) const {
        write_anywhere(fragment, total_of(parts, count, distance));
    }
};
