/* Adds up the partial tiles of dense_weight.cu in a fixed order, and overwrites or adds to the result.
 *
 * `split_lanes` threads share one weight: each takes every split_lanes-th partial, and the first adds the
 * others' sums. A weight that is not chosen is zero, and products across the groups of a bundle are never
 * looked at. */
#include "chosen.cuh"
#include "dense_weight_split.cuh"

constexpr int TAPS = TAPS_D * TAPS_H * TAPS_W;

struct weight_index {
    uint32_t sample, k, c, d, h, w;
};

DEVICE weight_index weight_at(const dense_weight_args &args, uint32_t index) {
    const uint32_t channels = args.group_x_channels, filter = index / (channels * TAPS),
                   within = index % (channels * TAPS);
    const uint32_t tap = args.taps_fastest ? within % TAPS : within / channels;
    const uint32_t sample = filter / args.y.channels;
    return {sample,
            filter - sample * args.y.channels,
            args.taps_fastest ? within / TAPS : within - tap * channels,
            tap / (TAPS_H * TAPS_W),
            tap / TAPS_W % TAPS_H,
            tap % TAPS_W};
}

/* One lane's share of a weight's sum. */
DEVICE float sum_partials(const dense_weight_args &args, weight_index at, uint32_t lane) {
    const uint32_t group = at.k / args.group_y_channels, bundle = group / args.bundle_groups;
    at.c += group * args.group_x_channels;
    if (!find_chosen<Y_GATHERS>(args.y.chosen, at.k) || !find_chosen<X_GATHERS>(args.x.chosen, at.c) ||
        (args.per_sample && !find_chosen<true>(args.chosen_samples, at.sample)))
        return 0;
    const weight_split split = split_weights(args);
    const uint32_t k = at.k - bundle * split.y_channels, c = at.c - bundle * split.x_channels;
    const uint32_t tap_group =
        (at.d / BLOCK_D * TAP_GROUPS_H + at.h / BLOCK_H) * TAP_GROUPS_W + at.w / BLOCK_W;
    const uint32_t tile =
        ((bundle * split.y_tiles + k / TILE_K) * split.x_tiles + c / TILE_C) * TAP_GROUPS + tap_group;
    const uint32_t row =
        ((at.d % BLOCK_D * ROW_TAPS_H + at.h % ROW_TAPS_H) * BLOCK_W + at.w % BLOCK_W) * TILE_C + c % TILE_C;
    const uint32_t column = (FUSED ? BLOCK_H - 1 - at.h : 0) * TILE_K + k % TILE_K;

    const float *first = args.partials + (int64_t)(at.sample * split.tiles + tile) * PARTIAL_FLOATS +
                         column * PARTIAL_PITCH + row;
    const int64_t stride = (int64_t)split.results * split.tiles * PARTIAL_FLOATS;
    float sum = 0;
#pragma unroll 4
    for (uint32_t i = lane; i < split.splits; i += args.split_lanes)
        sum += first[i * stride];
    return sum;
}

extern "C" __global__ void __launch_bounds__(DENSE_WEIGHT_SUM_THREADS)
    dense_weight_sum(const dense_weight_args args) {
    __shared__ float sums[DENSE_WEIGHT_SUM_THREADS];
    const uint32_t block_weights = DENSE_WEIGHT_SUM_THREADS >> (__ffs(args.split_lanes) - 1);
    const uint32_t lane = threadIdx.x >> (__ffs(block_weights) - 1);
    const uint32_t index = blockIdx.x * block_weights + (threadIdx.x & (block_weights - 1));
    const weight_index at = weight_at(args, index);
    const bool exists = at.sample < (args.per_sample ? args.samples : 1);
    join_stream();
    float sum = exists ? sum_partials(args, at, lane) : 0;

    if (args.split_lanes > 1) {
        sums[threadIdx.x] = sum;
        __syncthreads();
        for (int other = 1; lane == 0 && other < args.split_lanes; other++)
            sum += sums[threadIdx.x + other * block_weights];
    }
    const int64_t *strides = args.result_strides;
    if (exists && lane == 0)
        store_any(args.result, args.result_type,
                  at.sample * strides[0] + at.k * strides[1] + at.c * strides[2] + at.d * strides[3] +
                      at.h * strides[4] + at.w * strides[5],
                  sum, args.accumulate);
}
