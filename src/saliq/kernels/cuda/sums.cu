// Finishes the tiles whose inputs several blocks of tiled.cu have shared. A warp has one fragment.

extern "C" __global__ void __launch_bounds__(128) saliq_sums(const __grid_constant__ Arguments a) {
    constexpr int EACH_TILE = PANELS * FRAGMENTS;
    const int lane = threadIdx.x % 32, index = blockIdx.x / EACH_TILE;
    const int place = blockIdx.x % EACH_TILE * 4 + threadIdx.x / 32;
    await_inputs();
    let_next_kernel_start();
    const Tile tile(a, index, a.row_tiles, PANELS, lane);
    if (tile.own.first >= tile.own.end) return;
    const float4 *parts = partial_sums(a, index * a.split, PANELS) + place * 32 + lane;
    Writer(a, tile.own, tile.panel * 4 + place / FRAGMENTS, lane)
        .write_total(place % FRAGMENTS, parts, a.split, 4 * EACH_TILE * 32);
}
