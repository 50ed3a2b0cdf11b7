/* Adds up the partial tiles of dense_weight.cu in a fixed order, and overwrites or adds to the result.
 *
 * A thread takes RUN weights of one filter, spread evenly over it, and so finds the filter's place once.
 * `split_lanes` threads share those weights: each takes every split_lanes-th partial, and the first adds the
 * others' sums. A weight that is not chosen is zero, and products across the groups of a bundle are never
 * looked at. With BIAS, the last blocks overwrite the bias gradient, a warp for each channel. */
#include "chosen.cuh"
#include "dense_weight_split.cuh"

constexpr int TAPS = TAPS_D * TAPS_H * TAPS_W, RUN = DENSE_WEIGHT_SUM_RUN;
constexpr uint32_t NOWHERE = ~0U;

struct filter_index {
    uint32_t sample, k;
};

struct weight_index {
    uint32_t c, d, h, w;
};

DEVICE weight_index weight_at(const dense_weight_args &args, uint32_t within) {
    const uint32_t tap = args.taps_fastest ? within % TAPS : within / args.group_x_channels;
    return {args.taps_fastest ? within / TAPS : within - tap * args.group_x_channels, tap / (TAPS_H * TAPS_W),
            tap / TAPS_W % TAPS_H, tap % TAPS_W};
}

/* Floats from a filter's first place in its partials to one weight's. Its channel counts within the bundle.
 */
DEVICE uint32_t place_of(weight_index at) {
    const uint32_t tap_group =
        (at.d / BLOCK_D * TAP_GROUPS_H + at.h / BLOCK_H) * TAP_GROUPS_W + at.w / BLOCK_W;
    const uint32_t row =
        ((at.d % BLOCK_D * ROW_TAPS_H + at.h % ROW_TAPS_H) * BLOCK_W + at.w % BLOCK_W) * TILE_C +
        at.c % TILE_C;
    return (at.c / TILE_C * TAP_GROUPS + tap_group) * PARTIAL_FLOATS +
           (FUSED ? BLOCK_H - 1 - at.h : 0) * TILE_K * PARTIAL_PITCH + row;
}

/* One lane's share of the sums of some of a filter's weights. */
DEVICE void sum_partials(const dense_weight_args &args, filter_index filter,
                         const weight_index (&weights)[RUN], uint32_t lane, float (&sums)[RUN]) {
    const uint32_t group = filter.k / args.group_y_channels, bundle = group / args.bundle_groups;
    if (!find_chosen<Y_GATHERS>(args.y.chosen, filter.k) ||
        (args.per_sample && !find_chosen<true>(args.chosen_samples, filter.sample)))
        return;
    const weight_split split = split_weights(args);
    uint32_t places[RUN];
#pragma unroll
    for (int r = 0; r < RUN; r++) {
        weight_index at = weights[r];
        at.c += group * args.group_x_channels;
        const bool chosen = find_chosen<X_GATHERS>(args.x.chosen, at.c);
        at.c -= bundle * split.x_channels;
        places[r] = chosen ? place_of(at) : NOWHERE;
    }

    const uint32_t k = filter.k - bundle * split.y_channels;
    const uint32_t tile = (bundle * split.y_tiles + k / TILE_K) * split.x_tiles * TAP_GROUPS;
    const float *first = args.partials + (int64_t)(filter.sample * split.tiles + tile) * PARTIAL_FLOATS +
                         k % TILE_K * PARTIAL_PITCH;
    const int64_t stride = (int64_t)split.results * split.tiles * PARTIAL_FLOATS;
#pragma unroll 2
    for (uint32_t i = lane; i < split.splits; i += args.split_lanes)
#pragma unroll
        for (int r = 0; r < RUN; r++)
            sums[r] += places[r] == NOWHERE ? 0 : first[i * stride + places[r]];
}

/* Leaves the totals with lane 0. */
DEVICE void add_lanes(int lanes, uint32_t lane, uint32_t block_runs, float (&sums)[RUN]) {
    __shared__ float shared[RUN][DENSE_WEIGHT_SUM_THREADS];
#pragma unroll
    for (int r = 0; r < RUN; r++)
        shared[r][threadIdx.x] = sums[r];
    __syncthreads();
    for (int other = 1; lane == 0 && other < lanes; other++)
#pragma unroll
        for (int r = 0; r < RUN; r++)
            sums[r] += shared[r][threadIdx.x + other * block_runs];
}

DEVICE void sum_bias(const dense_weight_args &args) {
    const uint32_t channel = ((blockIdx.x - args.bias_block) * DENSE_WEIGHT_SUM_THREADS + threadIdx.x) / WARP;
    join_stream();
    if (channel >= (uint32_t)args.y.channels)
        return;
    const weight_split split = split_weights(args);
    const uint32_t bundle = channel / split.y_channels, k = channel % split.y_channels;
    const uint32_t tile = (bundle * split.y_tiles + k / TILE_K) * split.x_tiles * TAP_GROUPS;
    const float *first = args.partials + (int64_t)tile * PARTIAL_FLOATS +
                         (args.bias_column + k % TILE_K) * PARTIAL_PITCH + BIAS_ROW;
    float sum = 0;
    for (uint32_t i = threadIdx.x % WARP; i < split.splits; i += WARP)
        sum += first[(int64_t)i * split.tiles * PARTIAL_FLOATS];
    for (int distance = WARP / 2; distance; distance /= 2)
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (threadIdx.x % WARP == 0)
        store_any(args.bias, args.bias_type, channel * args.bias_stride, sum);
}

extern "C" __global__ void __launch_bounds__(DENSE_WEIGHT_SUM_THREADS)
    dense_weight_sum(const __grid_constant__ dense_weight_args args) {
    if (BIAS && blockIdx.x >= (uint32_t)args.bias_block)
        return sum_bias(args);
    const uint32_t block_runs = DENSE_WEIGHT_SUM_THREADS >> (__ffs(args.split_lanes) - 1);
    const uint32_t lane = threadIdx.x >> (__ffs(block_runs) - 1);
    const uint32_t count = args.group_x_channels * TAPS, spacing = (count + RUN - 1) / RUN;
    uint32_t rest = blockIdx.x * block_runs + (threadIdx.x & (block_runs - 1));
    const uint32_t first = next_digit(rest, spacing), k = next_digit(rest, args.y.channels);
    const filter_index filter = {rest, k};
    const bool exists = filter.sample < (args.per_sample ? args.samples : 1);
    weight_index weights[RUN];
#pragma unroll
    for (int r = 0; r < RUN; r++)
        weights[r] = weight_at(args, lesser(first + r * spacing, count - 1));

    join_stream();
    float sums[RUN] = {};
    if (exists)
        sum_partials(args, filter, weights, lane, sums);
    if (args.split_lanes > 1)
        add_lanes(args.split_lanes, lane, block_runs, sums);
    if (!exists || lane > 0)
        return;
    const int64_t *strides = args.result_strides, start = filter.sample * strides[0] + filter.k * strides[1];
#pragma unroll
    for (int r = 0; r < RUN; r++) {
        const weight_index at = weights[r];
        if (first + r * spacing < count)
            store_any(args.result, args.result_type,
                      start + at.c * strides[2] + at.d * strides[3] + at.h * strides[4] + at.w * strides[5],
                      sums[r], args.accumulate);
    }
}
