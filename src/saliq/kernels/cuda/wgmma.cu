// The product for Hopper.
//
// One producer thread has the copy engine fill a ring of stages, each with one chunk of records and
// of inputs. TEAMS warpgroups rebuild the weights of PANELS panels each in registers, BATCH slices at
// a time, while the tensor cores work on the batch before.
//
// A block either works through many tiles, or shares one with the rest of its cluster. Then each
// takes a part of the inputs, and they add up their sums through each other's shared memory.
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
typedef WGMMA_SUM Parts[PANELS][4 * FRAGMENTS];

// The ring ---------------------------------------------------------------------------------------

INLINE void arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// Shared memory holds the barriers, every stage's inputs, and every stage's records.
struct Ring {
    u32 base;
    int stages, stage;
    u32 parity;

    INLINE u32 filled() const { return base + 16 * stage; }
    INLINE u32 emptied() const { return filled() + 8; }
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
    int rank, split, first_chunk, end_chunk, first_tile, tile_stride, row_tiles, panel_tiles;

    INLINE Share(const Arguments &a) {
        asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
        asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(split));
        asm("mov.u32 %0, %%clusterid.x;" : "=r"(first_tile));
        asm("mov.u32 %0, %%nclusterid.x;" : "=r"(tile_stride));
        const int chunks = divide_up(a.in_features, CHUNK);
        first_chunk = chunks * rank / split, end_chunk = chunks * (rank + 1) / split;
        panel_tiles = divide_up(a.out_features, TILE_PANELS * PANEL);
        row_tiles = a.row_tiles;
    }

    // The host can only bound the experts' tiles. With the spare ones, blocks would get uneven work.
    INLINE void drop_spare_tiles(const Arguments &a, int lane) {
        if (ROUTING != DENSE) row_tiles = count_row_tiles(a, lane);
    }

    INLINE int tiles() const { return panel_tiles * row_tiles; }

    INLINE Tile tile(const Arguments &a, int index, int lane) const { return {a, index, row_tiles, TILE_PANELS, lane}; }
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
INLINE void fetch_inputs(const Arguments &a, const Ring &ring, const Tile &tile, int chunk) {
    UNROLLED for (int box = 0; box < BOXES; box++)
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%2, %3}], [%4];"
                     :: "r"(ring.inputs() + box * BOX_BYTES), "l"(a.tensor_map),
                        "r"((chunk * BOXES + box) * 64), "r"(tile.own.first), "r"(ring.filled()) : "memory");
}

INLINE void produce(const Arguments &a, Share share, Ring ring, int lane) {
    share.drop_spare_tiles(a, lane);
    if (share.first_tile >= share.tiles()) return;
    // So many stages have their records fetched before the inputs exist.
    int early = min(ring.stages, share.end_chunk - share.first_chunk);
    if (const Tile tile = share.tile(a, share.first_tile, lane); lane == 0) {
        asm volatile("prefetch.tensormap [%0];" :: "l"(a.tensor_map) : "memory");
        for (Ring ahead = ring; ahead.stage < early; ahead.stage++)
            fetch_records(a, ahead, tile, share.first_chunk + ahead.stage);
        await_inputs();
        for (int i = 0; i < early; i++, ring.advance()) fetch_inputs(a, ring, tile, share.first_chunk + i);
    }
    for (int index = share.first_tile; index < share.tiles(); index += share.tile_stride, early = 0) {
        __syncwarp();
        const Tile tile = share.tile(a, index, lane);
        if (lane) continue;
        for (int chunk = share.first_chunk + early; chunk < share.end_chunk; chunk++, ring.advance()) {
            await_barrier(ring.emptied(), ring.parity ^ 1);
            fetch_records(a, ring, tile, chunk);
            fetch_inputs(a, ring, tile, chunk);
        }
    }
}

// The consumers ----------------------------------------------------------------------------------

// Without KEEP, the sums start from zero.
template <int KEEP> INLINE void accumulate(WGMMA_SUM (&sums)[4 * FRAGMENTS], const u32 (&w)[4], u32 inputs) {
    // 128-byte swizzle, and 1024 bytes from eight rows to the next eight.
    const u64 descriptor = 1ull << 62 | 64ull << 32 | inputs;
    asm volatile("wgmma.mma_async.sync.aligned." WGMMA_INSTRUCTION
                 : WGMMA_SUMS(sums) : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(descriptor), "n"(KEEP));
}

// Keeps the compiler from moving other uses of the sums among the asynchronous ones.
INLINE void pin(Parts &sums) {
    UNROLLED for (int p = 0; p < PANELS; p++) asm volatile("" : WGMMA_SUMS(sums[p]) :: "memory");
}

template <int PENDING> INLINE void await_batches() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

#if !RESCALES
// With few rows there are fewer sums than weights, so under SCALES_SUMS a chunk's steps multiply
// its sums. Otherwise the tensor cores never pause, and steps multiply the weights, or the final sums
// if inputs are bytes and an output has one step.
INLINE void multiply_tile(const u8 *shared, const Share &share, Ring &ring, int warp, int lane, Sums &sums) {
    static_assert(SCALES_SUMS ? SPAN == CHUNK : BATCH < SLICES, "one span a chunk, or two batches");
    constexpr int EACH_BATCH = BATCH / DEPTH * PANELS;
    const u8 *own_records = shared + warp / 4 * PANELS * PANEL_BYTES;
    u32 previous = 0;  // the barrier of the stage that the tensor cores may still be reading
    Parts parts;
    Span spans[PANELS];
    if (!SCALES_SUMS) {
        UNROLLED for (int i = 0; i < PANELS * 4 * FRAGMENTS; i++) parts[i % PANELS][i / PANELS] = 0;
        pin(parts);
    }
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
                if (taken || !SCALES_SUMS) accumulate<1>(parts[p], weights[i], x);
                else accumulate<0>(parts[p], weights[i], x);
            }
            asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
            if (SCALES_SUMS) continue;
            await_batches<1>();
            if (first == 0 && previous && lane == 0) arrive(previous);
        }
        if (SCALES_SUMS) {
            await_batches<0>();
            pin(parts);
            if (lane == 0) arrive(ring.emptied());
            UNROLLED for (int p = 0; p < PANELS; p++)
                UNROLLED for (int i = 0; i < 4 * FRAGMENTS; i++) sums[p][i] += parts[p][i] * spans[p].step(i / 2 % 2);
        }
        previous = ring.emptied();
        ring.advance();
    }
    if (SCALES_SUMS) return;
    await_batches<0>();
    pin(parts);
    if (lane == 0) arrive(previous);
    UNROLLED for (int p = 0; p < PANELS; p++)
        UNROLLED for (int i = 0; i < 4 * FRAGMENTS; i++)
            sums[p][i] = BYTE_INPUTS ? parts[p][i] * spans[p].step(i / 2 % 2) : parts[p][i];
}
#else
// For bytes in groups: 8-bit levels have no room for steps, and registers have none for a second set
// of sums. So the sums are counted in the present step, and converted whenever that changes. The
// tensor cores meanwhile work for another team.
INLINE void multiply_tile(const u8 *shared, const Share &share, Ring &ring, int warp, int lane, Sums &sums) {
    static_assert(PANELS == 1, "the compiler would make one panel's products wait for the other's");
    constexpr float LEAST_STEP = 0x1p-30f;  // of an output's largest
    float units[2] = {};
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
        pin(sums);
        if (previous && lane == 0) arrive(previous);
        UNROLLED for (int i = 0; i < 4 * FRAGMENTS; i++) sums[0][i] *= ratios[i / 2 % 2];
        pin(sums);
        UNROLLED for (int i = 0; i < 4; i++) {
            u32 weights[4];
            codes[i / 2].bytes(i % 2 * 2, weights);
            UNROLLED for (int j = 0; j < 4; j++) asm volatile("" : "+r"(weights[j]));
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
            accumulate<1>(sums[0], weights, ((ring.inputs() & 0x3ffff) >> 4) + 2 * i);
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        previous = ring.emptied();
        ring.advance();
    }
    await_batches<0>();
    pin(sums);
    if (lane == 0) arrive(previous);
    UNROLLED for (int i = 0; i < 4 * FRAGMENTS; i++) sums[0][i] *= units[i / 2 % 2];
}
#endif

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
        UNROLLED for (int f = 0; f < FRAGMENTS; f++) writer.write<ALIGNED>(f, fragment_of(sums, p, f));
    }
}

INLINE u32 in_block(int rank, u32 address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

// The tile's fragments are dealt out among the cluster. Each block receives its own from all.
INLINE void add_up_tile(const Arguments &a, const u8 *shared, const Share &share, const Ring &ring,
                        const Tile &tile, int warp, int lane, const Sums &sums) {
    constexpr int EACH = PANELS * FRAGMENTS;
    const float4 *inbox = (const float4 *)(shared + a.inbox) + lane;
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (a.inbox == BARRIER_BYTES) {  // The inboxes reuse the rings, so all must have finished.
        if (lane < share.split)
            asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
                         :: "r"(in_block(lane, ring.inboxes_free())) : "memory");
        await_barrier(ring.inboxes_free(), 0);
    }
    int owner = warp * EACH % share.split;
    u32 place = shared_address(inbox + (warp * EACH - owner + share.rank) * 32);
    UNROLLED for (int i = 0; i < EACH; i++) {
        const float4 sum = fragment_of(sums, i / FRAGMENTS, i % FRAGMENTS);
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
                     :: "r"(in_block(owner, place)), "r"(in_block(owner, ring.inbox_filled())),
                        "f"(sum.x), "f"(sum.y), "f"(sum.z), "f"(sum.w) : "memory");
        if (++owner == share.split) owner = 0, place += share.split * FRAGMENT_BYTES;
    }
    await_barrier(ring.inbox_filled(), 0);
    UNROLLED for (int p = 0; p < PANELS; p++) {
        const Writer writer(a, tile.own, strip_of(tile, warp, p), lane);
        const int first = warp * EACH + p * FRAGMENTS;
        const int skipped = (share.rank + share.split - first % share.split) % share.split;
        _Pragma("unroll 2") for (int f = skipped; f < FRAGMENTS; f += share.split)
            writer.write_total(f, inbox + (first + f - share.rank) * 32, share.split, 32);
    }
}

INLINE void consume(const Arguments &a, const u8 *shared, Share share, Ring ring, int warp, int lane) {
    await_inputs();
    share.drop_spare_tiles(a, lane);
    for (int index = share.first_tile; index < share.tiles(); index += share.tile_stride) {
        const Tile tile = share.tile(a, index, lane);
        Sums sums = {};
        multiply_tile(shared, share, ring, warp, lane, sums);
        if (share.split > 1) add_up_tile(a, shared, share, ring, tile, warp, lane, sums);
        else if (!GATE && a.out_features % 2) write_tile<false>(a, tile, warp, lane, sums);
        else write_tile<true>(a, tile, warp, lane, sums);
    }
}

// Blocks only need to know of each other's barriers at the end, so the wait for that comes there.
INLINE void start_barriers(const Share &share, Ring ring) {
    if (ring.stage = threadIdx.x; ring.stage < ring.stages) {
        start_barrier(ring.filled(), 1), start_barrier(ring.emptied(), CONSUMER_WARPS);
        if (share.split > 1 && threadIdx.x == 0) {
            const int owned = divide_up(CONSUMER_WARPS * PANELS * FRAGMENTS - share.rank, share.split);
            start_barrier(ring.inboxes_free(), share.split * CONSUMER_WARPS);
            start_barrier(ring.inbox_filled(), 1);
            expect_bytes(ring.inbox_filled(), owned * share.split * FRAGMENT_BYTES);
        }
        publish_barriers();
    }
    __syncthreads();
    if (share.split > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) saliq_wgmma(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(1024) u8 shared[];
    // The shuffle tells the compiler that a warp's lanes agree.
    const int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const Ring ring = {shared_address(shared), a.stages, 0, 0};
    const Share share(a);
    if (ROUTING == DENSE) let_next_kernel_start();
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
        if (warp == CONSUMER_WARPS) produce(a, share, ring, lane);
    }
}
