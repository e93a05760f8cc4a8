// The product for Hopper.
//
// One producer thread has the copy engine fill a ring of stages, each with one chunk of records and
// of inputs. TEAMS warpgroups rebuild the weights of PANELS panels each in registers, BATCH slices at
// a time, while the tensor cores work on the batch before.
//
// A block either works through many tiles, or SPLIT blocks of a cluster share one. Then each
// takes a part of the inputs, and they add up their sums through each other's shared memory.
// ABREAST blocks have the same inputs and neighbouring panels. Each fetches some rows for all.
//
// Under BYTE_INPUTS, `x` holds 8-bit levels, and the weights' levels meet them on the 8-bit tensor cores.

constexpr int TILE_PANELS = TEAMS * PANELS, CONSUMER_WARPS = 4 * TEAMS;
constexpr int THREADS = 32 * CONSUMER_WARPS + (CONSUMER_REGISTERS ? 128 : 32);
// The 128-byte swizzle takes that much of each row at a time. An instruction takes DEPTH slices.
constexpr int BOXES = BYTE_INPUTS ? 1 : 2, DEPTH = 2 / BOXES;
constexpr int BOX_BYTES = ROWS * 128, INPUT_BYTES = BOXES * BOX_BYTES;
constexpr int CODES_BYTES = TILE_PANELS * PANEL_BYTES;
constexpr int BARRIER_BYTES = 1024, FRAGMENT_BYTES = 512;

typedef float Sums[PANELS][4 * FRAGMENTS];

// The ring ---------------------------------------------------------------------------------------

INLINE void arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

INLINE u32 in_block(int rank, u32 address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

INLINE void arrive_in(int rank, u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(in_block(rank, barrier)) : "memory");
}

// Every block of the cluster has then started its barriers. A whole warp calls this.
INLINE void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Shared memory holds the barriers, every stage's inputs, and every stage's records.
struct Ring {
    u32 base;
    int stages, stage;
    u32 parity;

    INLINE u32 filled() const { return base + 16 * stage; }
    INLINE u32 emptied() const { return filled() + 8; }
    // The tile that begins with this stage, if one does.
    INLINE Tile &tile(u8 *shared) const { return ((Tile *)(shared + BARRIER_BYTES / 2))[stage]; }
    INLINE u32 inputs_exist() const { return base + BARRIER_BYTES - 24; }
    INLINE u32 inboxes_free() const { return base + BARRIER_BYTES - 16; }
    INLINE u32 inbox_filled() const { return base + BARRIER_BYTES - 8; }
    INLINE u32 inputs() const { return base + BARRIER_BYTES + stage * INPUT_BYTES; }
    INLINE int records_offset() const { return BARRIER_BYTES + stages * INPUT_BYTES + stage * CODES_BYTES; }

    INLINE void advance() {
        if (++stage == stages) stage = 0, parity ^= 1;
    }
};

// Tiles ------------------------------------------------------------------------------------------

struct Share {
    int rank, side, first_chunk, end_chunk, first_tile, tile_stride, row_tiles, panel_tiles;

    INLINE Share(const Arguments &a) {
        side = blockIdx.x % ABREAST, rank = blockIdx.x / ABREAST % SPLIT;
        first_tile = blockIdx.x / (ABREAST * SPLIT), tile_stride = gridDim.x / (ABREAST * SPLIT);
        const int chunks = divide_up(a.in_features, CHUNK);
        first_chunk = chunks * rank / SPLIT, end_chunk = chunks * (rank + 1) / SPLIT;
        panel_tiles = divide_up(a.out_features, ABREAST * TILE_PANELS * PANEL);
        row_tiles = a.row_tiles;
    }

    // The host can only bound the experts' tiles. With the spare ones, blocks would get uneven work.
    INLINE void drop_spare_tiles(const Arguments &a, int lane) {
        if (ROUTING != DENSE) row_tiles = count_row_tiles(a, lane);
    }

    INLINE int tiles() const { return panel_tiles * row_tiles; }

    INLINE Tile tile(const Arguments &a, int index, int lane) const {
        Tile found(a, index, row_tiles, ABREAST * TILE_PANELS, lane);
        found.panel += side * TILE_PANELS;
        return found;
    }

    // Tells all that fill a stage that this warp is done with it.
    INLINE void release(u32 emptied, int lane) const {
        if (ABREAST == 1 && lane == 0) arrive(emptied);
        if (ABREAST > 1 && lane < ABREAST) arrive_in(rank * ABREAST + lane, emptied);
    }
};

// The producer -----------------------------------------------------------------------------------

INLINE void fetch_records(const Arguments &a, const Ring &ring, const Tile &tile, int chunk) {
    expect_bytes(ring.filled(), INPUT_BYTES + CODES_BYTES);
    UNROLLED for (int p = 0; p < TILE_PANELS; p++) {
        const u32 target = ring.base + ring.records_offset() + p * PANEL_BYTES;
        copy_records<PANEL_BYTES>(a, target, tile.records(a, p) + chunk * PANEL_BYTES, ring.filled());
    }
}

// The copy engine supplies zeros beyond the last row and input.
INLINE void fetch_inputs(const Arguments &a, const Share &share, const Ring &ring, const Tile &tile, int chunk) {
    const int skipped = share.side * (ROWS / ABREAST);
    const u16 takers = ((1 << ABREAST) - 1) << share.rank * ABREAST;
    UNROLLED for (int box = 0; box < BOXES; box++)
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
#if ABREAST > 1
                     ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
#else
                     " [%0], [%1, {%2, %3}], [%4];"
#endif
                     :: "r"(ring.inputs() + box * BOX_BYTES + skipped * 128), "l"(a.tensor_map),
                        "r"((chunk * BOXES + box) * 64), "r"(tile.own.first + skipped), "r"(ring.filled()), "h"(takers)
                     : "memory");
}

// Fetches records for as long as the inputs do not exist. Any more would only keep those waiting.
INLINE int fetch_early(const Arguments &a, const Share &share, Ring &ring, const Tile &tile) {
    const int most = min(ring.stages, share.end_chunk - share.first_chunk);
    Ring ahead = ring;
    do fetch_records(a, ahead, tile, share.first_chunk + ahead.stage);
    while (++ahead.stage < most && !has_passed(ring.inputs_exist()));
    await_inputs();
    for (int i = 0; i < ahead.stage; i++, ring.advance()) fetch_inputs(a, share, ring, tile, share.first_chunk + i);
    return ahead.stage;
}

INLINE void produce(const Arguments &a, u8 *shared, Share share, Ring ring, int lane) {
    share.drop_spare_tiles(a, lane);
    if (ABREAST > 1) await_cluster();
    for (int index = share.first_tile; index < share.tiles(); index += share.tile_stride) {
        __syncwarp();
        const Tile tile = share.tile(a, index, lane);
        if (lane) continue;
        await_barrier(ring.emptied(), ring.parity ^ 1);
        ring.tile(shared) = tile;
        int chunk = share.first_chunk + (index == share.first_tile ? fetch_early(a, share, ring, tile) : 0);
        for (; chunk < share.end_chunk; chunk++, ring.advance()) {
            await_barrier(ring.emptied(), ring.parity ^ 1);
            fetch_records(a, ring, tile, chunk);
            fetch_inputs(a, share, ring, tile, chunk);
        }
    }
    // A block must outlive what others write to it.
    if (ABREAST > 1 && lane == 0)
        for (int i = 0; i < ring.stages; i++, ring.advance()) await_barrier(ring.emptied(), ring.parity ^ 1);
}

// The consumers ----------------------------------------------------------------------------------

// Without KEEP, the sums start from zero.
template <int HEIGHT, int KEEP> INLINE void accumulate(WGMMA_SUM (&sums)[HEIGHT / 2], const u32 (&w)[4], u32 inputs) {
    // 128-byte swizzle, and 1024 bytes from eight rows to the next eight.
    const u64 descriptor = 1ull << 62 | 64ull << 32 | inputs;
    WGMMA(HEIGHT, sums, "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(descriptor), "n"(KEEP))
}

// Keeps the compiler from moving other uses of the sums among the asynchronous ones.
template <int COUNT> INLINE void pin(WGMMA_SUM (&sums)[PANELS][COUNT]) {
    UNROLLED for (int i = 0; i < PANELS * COUNT; i++)
        asm volatile("" : WGMMA_OPERAND(sums[i / COUNT][i % COUNT]) :: "memory");
}

template <int PENDING> INLINE void await_batches() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

#if !RESCALES
// With few rows there are fewer sums than weights, so under SCALES_SUMS a chunk's steps multiply
// its sums. Otherwise the tensor cores never pause, and steps multiply the weights, or the final sums
// if inputs are bytes and an output has one step.
//
// The compiler sets aside registers for what is under way between two chunks, for each of the HEIGHTS
// anew. So with several, each chunk DRAINS its work, while the tensor cores have another team's.
template <int HEIGHT>
INLINE void multiply_tile(const u8 *shared, const Share &share, Ring &ring, int warp, int lane, Sums &sums) {
    static_assert(SCALES_SUMS ? SPAN == CHUNK : BATCH < SLICES, "one span a chunk, or two batches");
    constexpr int EACH_BATCH = BATCH / DEPTH * PANELS;
    const u8 *own_records = shared + warp / 4 * PANELS * PANEL_BYTES;
    u32 previous = 0;  // the barrier of the stage that the tensor cores may still be reading
    WGMMA_SUM parts[PANELS][HEIGHT / 2] = {};
    Span spans[PANELS];
    if (!SCALES_SUMS) pin(parts);
    _Pragma("unroll 1") for (int chunk = share.first_chunk; chunk < share.end_chunk; chunk++) {
        await_barrier(ring.filled(), ring.parity);
        const u8 *records = own_records + ring.records_offset();
        const auto seat = [&](int p) { return Seat(records + p * PANEL_BYTES, warp % 4, 4, lane); };
        const u32 inputs = (ring.inputs() & 0x3ffff) >> 4;
        Codes codes[PANELS][2];
        UNROLLED for (int i = 0; i < 2 * PANELS; i++) codes[i % PANELS][i / PANELS].load(seat(i % PANELS), i / PANELS);

        UNROLLED for (int first = 0; first < SLICES; first += BATCH) {
            u32 weights[EACH_BATCH][4];
            UNROLLED for (int i = 0; i < EACH_BATCH; i++) {
                const int slice = first + i / PANELS * DEPTH, p = i % PANELS;
                const Codes &own = codes[p][slice / 4];
                if (slice % SPAN_SLICES == 0) spans[p].load(seat(p), slice / SPAN_SLICES);
                if (BYTE_INPUTS) own.bytes(slice % 4, weights[i]);
                else if (SCALES_SUMS) spans[p].levels(own, slice % 4, weights[i]);
                else spans[p].weights(own, slice % 4, weights[i]);
                UNROLLED for (int j = 0; j < 4; j++) asm volatile("" : "+r"(weights[i][j]));
            }
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
            UNROLLED for (int i = 0; i < EACH_BATCH; i++) {
                const int taken = first / DEPTH + i / PANELS, p = i % PANELS;
                const u32 x = inputs + (taken / 4 * BOX_BYTES + taken % 4 * 32) / 16;
                if (taken || !SCALES_SUMS) accumulate<HEIGHT, 1>(parts[p], weights[i], x);
                else accumulate<HEIGHT, 0>(parts[p], weights[i], x);
            }
            asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
            if (SCALES_SUMS) continue;
            if (!DRAINS || first + BATCH < SLICES) await_batches<1>();
            if (first == 0 && previous) share.release(previous, lane);
        }
        if (SCALES_SUMS) {
            await_batches<0>();
            pin(parts);
            share.release(ring.emptied(), lane);
            UNROLLED for (int p = 0; p < PANELS; p++)
                UNROLLED for (int i = 0; i < HEIGHT / 2; i++) sums[p][i] += parts[p][i] * spans[p].step(i / 2 % 2);
        }
        if (!SCALES_SUMS && DRAINS) await_batches<0>(), share.release(ring.emptied(), lane);
        else previous = ring.emptied();
        ring.advance();
    }
    if (SCALES_SUMS) return;
    await_batches<0>();
    pin(parts);
    if (previous) share.release(previous, lane);
    UNROLLED for (int p = 0; p < PANELS; p++)
        UNROLLED for (int i = 0; i < HEIGHT / 2; i++)
            sums[p][i] = BYTE_INPUTS ? parts[p][i] * spans[p].step(i / 2 % 2) : parts[p][i];
}
#else
// For bytes in groups: 8-bit levels have no room for steps, and registers have none for a second set
// of sums. So the sums are counted in the present step, and converted whenever that changes. The
// tensor cores meanwhile work for another team.
template <int HEIGHT>
INLINE void multiply_tile(const u8 *shared, const Share &share, Ring &ring, int warp, int lane, Sums &sums) {
    static_assert(PANELS == 1, "the compiler would make one panel's products wait for the other's");
    constexpr float LEAST_STEP = 0x1p-30f;  // of an output's largest
    float units[2] = {}, parts[1][HEIGHT / 2] = {};
    u32 previous = 0;
    _Pragma("unroll 1") for (int chunk = share.first_chunk; chunk < share.end_chunk; chunk++) {
        await_barrier(ring.filled(), ring.parity);
        const Seat seat(shared + warp / 4 * PANEL_BYTES + ring.records_offset(), warp % 4, 4, lane);
        Codes codes[2];
        Span span;
        codes[0].load(seat, 0), codes[1].load(seat, 1), span.load(seat, 0);
        float ratios[2];
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            const float step = fabsf(span.step(odd)) < LEAST_STEP ? LEAST_STEP : span.step(odd);
            ratios[odd] = __fdividef(units[odd], step), units[odd] = step;
        }
        await_batches<0>();
        pin(parts);
        if (previous) share.release(previous, lane);
        UNROLLED for (int i = 0; i < HEIGHT / 2; i++) parts[0][i] *= ratios[i / 2 % 2];
        pin(parts);
        UNROLLED for (int i = 0; i < 4; i++) {
            u32 weights[4];
            codes[i / 2].bytes(i % 2 * 2, weights);
            UNROLLED for (int j = 0; j < 4; j++) asm volatile("" : "+r"(weights[j]));
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
            accumulate<HEIGHT, 1>(parts[0], weights, ((ring.inputs() & 0x3ffff) >> 4) + 2 * i);
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        previous = ring.emptied();
        ring.advance();
    }
    await_batches<0>();
    pin(parts);
    share.release(previous, lane);
    UNROLLED for (int i = 0; i < HEIGHT / 2; i++) sums[0][i] = parts[0][i] * units[i / 2 % 2];
}
#endif

// An expert seldom fills its tile, so it gets the least of the HEIGHTS that holds its `rows`.
template <int HEIGHT, int... TALLER>
INLINE void multiply_rows(int rows, const u8 *shared, const Share &share, Ring &ring, int warp, int lane, Sums &sums) {
    if constexpr (sizeof...(TALLER) > 0)
        if (rows > HEIGHT) return multiply_rows<TALLER...>(rows, shared, share, ring, warp, lane, sums);
    multiply_tile<HEIGHT>(shared, share, ring, warp, lane, sums);
}

INLINE int strip_of(const Tile &tile, int warp, int p) {
    return (tile.panel + warp / 4 * PANELS + p) * 4 + warp % 4;
}

INLINE float4 fragment_of(const Sums &sums, int p, int f) {
    return make_float4(sums[p][4 * f], sums[p][4 * f + 1], sums[p][4 * f + 2], sums[p][4 * f + 3]);
}

template <bool ALIGNED>
INLINE void write_tile(const Arguments &a, const Tile &tile, int warp, int lane, const Sums &sums) {
    UNROLLED for (int p = 0; p < PANELS; p++) {
        const Writer writer(a, tile.own, strip_of(tile, warp, p), lane);
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) {
            if (ROUTING != DENSE && f % 4 == 0 && 8 * f >= tile.own.end - tile.own.first) break;
            writer.write<ALIGNED>(f, fragment_of(sums, p, f));
        }
    }
}

// The tile's fragments are dealt out among the cluster. Each block receives its own from all.
INLINE void add_up_tile(const Arguments &a, u8 *shared, const Share &share, const Ring &ring,
                        const Tile &tile, int warp, int lane, const Sums &sums) {
    constexpr int EACH = PANELS * FRAGMENTS;
    float4 *inbox = (float4 *)(shared + a.inbox) + lane;
    await_cluster();
    if (a.inbox == BARRIER_BYTES) {  // The inboxes reuse the rings, so all must have finished.
        if (lane < SPLIT) arrive_in(lane * ABREAST + share.side, ring.inboxes_free());
        await_barrier(ring.inboxes_free(), 0);
    }
    UNROLLED for (int i = 0; i < EACH; i++) {
        const int fragment = warp * EACH + i, owner = (u32)fragment % SPLIT, block = owner * ABREAST + share.side;
        float4 *place = inbox + (fragment - owner + share.rank) * 32;
        const float4 sum = fragment_of(sums, i / FRAGMENTS, i % FRAGMENTS);
        if (owner == share.rank) *place = sum;  // This thread will read it back.
        else
            asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                         "[%0], {%2, %3, %4, %5}, [%1];"
                         :: "r"(in_block(block, shared_address(place))), "r"(in_block(block, ring.inbox_filled())),
                            "f"(sum.x), "f"(sum.y), "f"(sum.z), "f"(sum.w) : "memory");
    }
    UNROLLED for (int p = 0; p < PANELS; p++) {
        const Writer writer(a, tile.own, strip_of(tile, warp, p), lane);
        if (p == 0) await_barrier(ring.inbox_filled(), 0);
        const int first = warp * EACH + p * FRAGMENTS, skipped = (u32)(share.rank + (SPLIT - 1) * first) % SPLIT;
        float4 totals[(FRAGMENTS + SPLIT - 1) / SPLIT];
        UNROLLED for (int f = 0; f < FRAGMENTS; f += SPLIT)
            if (f + SPLIT <= FRAGMENTS || skipped + f < FRAGMENTS)
                totals[f / SPLIT] = total_of(inbox + (first + skipped + f - share.rank) * 32, SPLIT, 32);
        UNROLLED for (int f = 0; f < FRAGMENTS; f += SPLIT)
            if (f + SPLIT <= FRAGMENTS || skipped + f < FRAGMENTS)
                writer.write_anywhere(skipped + f, totals[f / SPLIT]);
    }
}

INLINE void consume(const Arguments &a, u8 *shared, Share share, Ring ring, int warp, int lane) {
    await_inputs();
    if (threadIdx.x == 0) arrive(ring.inputs_exist());
    share.drop_spare_tiles(a, lane);
    for (int index = share.first_tile; index < share.tiles(); index += share.tile_stride) {
        await_barrier(ring.filled(), ring.parity);
        const Tile tile = ring.tile(shared);
        Sums sums = {};
        const int rows = __shfl_sync(ALL_LANES, tile.own.end - tile.own.first, 0);
        multiply_rows<HEIGHTS>(rows, shared, share, ring, warp, lane, sums);
        if constexpr (SPLIT > 1) return add_up_tile(a, shared, share, ring, tile, warp, lane, sums);
        if (!GATE && a.out_features % 2) write_tile<false>(a, tile, warp, lane, sums);
        else write_tile<true>(a, tile, warp, lane, sums);
    }
}

// Blocks need to know of each other's barriers only later, so the wait for that comes there.
INLINE void start_barriers(const Share &share, Ring ring) {
    if (ring.stage = threadIdx.x; ring.stage < ring.stages) {
        start_barrier(ring.filled(), 1), start_barrier(ring.emptied(), ABREAST * CONSUMER_WARPS);
        if (threadIdx.x == 0) start_barrier(ring.inputs_exist(), 1);
        if (SPLIT > 1 && threadIdx.x == 0) {
            const int owned = divide_up(CONSUMER_WARPS * PANELS * FRAGMENTS - share.rank, SPLIT);
            start_barrier(ring.inboxes_free(), SPLIT * CONSUMER_WARPS);
            start_barrier(ring.inbox_filled(), 1);
            expect_bytes(ring.inbox_filled(), owned * (SPLIT - 1) * FRAGMENT_BYTES);
        }
        publish_barriers();
    }
    __syncthreads();
    if (SPLIT * ABREAST > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) saliq_wgmma(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(1024) u8 shared[];
    // The shuffle tells the compiler that a warp's lanes agree.
    const int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const Ring ring = {shared_address(shared), a.stages, 0, 0};
    const Share share(a);
    if (threadIdx.x == 32) asm volatile("prefetch.tensormap [%0];" :: "l"(a.tensor_map) : "memory");
    if (ROUTING == DENSE) let_next_kernel_start();
    // The first records are on their way while the barriers start. More would delay the inputs.
    if (ROUTING == DENSE && warp == CONSUMER_WARPS && lane < TILE_PANELS)
        prefetch_panel(a, share.tile(a, share.first_tile, lane).records(a, lane) + share.first_chunk * PANEL_BYTES);
    start_barriers(share, ring);
    if (ROUTING != DENSE) await_routes(a);
    if (warp < CONSUMER_WARPS) {
#if CONSUMER_REGISTERS
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(CONSUMER_REGISTERS));
#endif
        consume(a, shared, share, ring, warp, lane);
    } else {
#if CONSUMER_REGISTERS
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(PRODUCER_REGISTERS));
#endif
        if (warp == CONSUMER_WARPS) produce(a, shared, share, ring, lane);
    }
}
