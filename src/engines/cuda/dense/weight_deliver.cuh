/* A block of weight.cu that has summed all of its result's pixels DELIVERS its tile itself, with
 * no partial. With SQUARES it leaves only the tile's L2 norm.
 *
 * The sums go through shared memory, where the stages were, as [y channel][weight]. A filter's weights lie
 * there as they do in the result: TAPS_FASTEST, or else channels fastest. */
#pragma once

#include "engines/cuda/dense/weight_multiply.cuh"
#include "engines/cuda/device/ring.cuh"

constexpr int BLOCK_TAPS = BLOCK_D * BLOCK_H * BLOCK_W, FILTER_WEIGHTS = BLOCK_TAPS * TILE_C;
constexpr int FILTER_PITCH = DENSE_WEIGHT_FILTER_PITCH(FILTER_WEIGHTS);
constexpr int TAP_STEP = TAPS_FASTEST ? 1 : TILE_C, CHANNEL_STEP = TAPS_FASTEST ? BLOCK_TAPS : 1;

/* Where a block's tile starts in the weight. */
struct weight_corner {
    int sample, y_channel, y_channel_end, x_channel, d, h, w;
};

DEVICE void lay_out_sums(const consumer &self, float *filters) {
#pragma unroll
    for (int own = 0; own < 2 * ROW_TILES; own++) {
        const uint32_t row = self.first_row + self.lane / 4 + own / 2 * 64 + own % 2 * 8,
                       row_tap = row / TILE_C;
        if (row >= MATRIX_ROWS)
            continue;
        const int tap =
            FUSED ? (row_tap / BLOCK_W * BLOCK_H + BLOCK_H - 1) * BLOCK_W + row_tap % BLOCK_W : row_tap;
        float *first =
            filters + self.lane % 4 * 2 * FILTER_PITCH + tap * TAP_STEP + row % TILE_C * CHANNEL_STEP;
#pragma unroll
        for (int i = 0; i < WIDTH / 4; i++) {
            const int column = i / 2 * 8 + i % 2;
            first[column % TILE_K * FILTER_PITCH - column / TILE_K * BLOCK_W * TAP_STEP] =
                self.sums[own / 2][i / 2 * 4 + own % 2 * 2 + i % 2];
        }
    }
}

/* One weight of a filter's tile, and the filters from `first` to `end` that have it: those of its x channel's
 * group. */
struct weight_place {
    int column, d, h, w;
    int first, end;
};

DEVICE weight_place place_of_weight(const dense_weight_args &args, const weight_corner &corner, int weight) {
    const int tap = weight / TAP_STEP % BLOCK_TAPS,
              channel = corner.x_channel + weight / CHANNEL_STEP % TILE_C;
    const int d = corner.d + tap / (BLOCK_H * BLOCK_W), h = corner.h + tap / BLOCK_W % BLOCK_H,
              w = corner.w + tap % BLOCK_W;
    const int group = channel / args.group_x_channels;
    const int end =
        lesser(lesser(corner.y_channel + TILE_K, corner.y_channel_end), (group + 1) * args.group_y_channels);
    return {channel - group * args.group_x_channels,
            d,
            h,
            w,
            greater(corner.y_channel, group * args.group_y_channels),
            d < TAPS_D && h < TAPS_H && w < TAPS_W ? end : 0};
}

/* Of those weights that the thread would store. The sums beyond the last channel come from whatever shared
 * memory held, so they are often suspect. */
DEVICE bool are_filters_finite(const dense_weight_args &args, const weight_corner &corner,
                               const float *filters) {
    bool finite = true;
#pragma unroll 1
    for (int weight = threadIdx.x; weight < FILTER_WEIGHTS; weight += CONSUMER_THREADS) {
        const weight_place at = place_of_weight(args, corner, weight);
#pragma unroll 8
        for (int k = at.first; k < at.end; k++)
            finite &= is_finite(filters[(k - corner.y_channel) * FILTER_PITCH + weight]);
    }
    return finite;
}

/* A warp takes one weight of every filter that has it. */
DEVICE void recompute_filters(const dense_weight_args &args, const weight_corner &corner, float *filters) {
#pragma unroll 1
    for (int weight = threadIdx.x / WARP; weight < FILTER_WEIGHTS; weight += CONSUMER_THREADS / WARP) {
        const weight_place at = place_of_weight(args, corner, weight);
#pragma unroll 1
        for (int k = at.first; k < at.end; k++) {
            float &sum = filters[(k - corner.y_channel) * FILTER_PITCH + weight];
            if (__all_sync(ALL_LANES, is_finite(sum)))
                continue;
            const double exact = exact_weight(args, corner.sample, k, at.column, at.d, at.h, at.w, false);
            __syncwarp();
            if (threadIdx.x % WARP == 0)
                sum = (float)exact;
        }
    }
}

/* A thread does likewise. */
DEVICE void store_filters(const dense_weight_args &args, const weight_corner &corner, const float *filters) {
    const int64_t *strides = args.result_strides;
#pragma unroll 1
    for (int weight = threadIdx.x; weight < FILTER_WEIGHTS; weight += CONSUMER_THREADS) {
        const weight_place at = place_of_weight(args, corner, weight);
        const int64_t offset = corner.sample * strides[0] + at.column * strides[2] + at.d * strides[3] +
                               at.h * strides[4] + at.w * strides[5];
#pragma unroll 8
        for (int k = at.first; k < at.end; k++)
            store<RESULT_TYPE>(args.result, offset + k * strides[1],
                               filters[(k - corner.y_channel) * FILTER_PITCH + weight], args.accumulate);
    }
}

DEVICE void store_norm(const dense_weight_args &args, const weight_corner &corner, float *filters) {
    double squares = 0;
#pragma unroll 1
    for (int weight = threadIdx.x % WARP; weight < FILTER_WEIGHTS; weight += WARP) {
        const weight_place at = place_of_weight(args, corner, weight);
#pragma unroll 4
        for (int k = at.first + threadIdx.x / WARP; k < at.end; k += CONSUMER_THREADS / WARP) {
            const double sum = filters[(k - corner.y_channel) * FILTER_PITCH + weight];
            squares = fma(sum, sum, squares);
        }
    }
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        squares += __shfl_xor_sync(ALL_LANES, squares, distance);
    double *of_warps = (double *)filters;
    barrier_sync(1, CONSUMER_THREADS);
    if (threadIdx.x % WARP == 0)
        of_warps[threadIdx.x / WARP] = squares;
    barrier_sync(1, CONSUMER_THREADS);
    if (threadIdx.x > 0)
        return;
    for (int warp = 1; warp < CONSUMER_THREADS / WARP; warp++)
        squares += of_warps[warp];
    ((double *)args.partials)[blockIdx.x] = sqrt(squares);
}

DEVICE void deliver(const dense_weight_args &args, const weight_corner &corner, consumer &self) {
    float *filters = (float *)dynamic_shared();
    const bool suspect = are_suspect(self.sums);
    barrier_sync(1, CONSUMER_THREADS); /* nobody reads the last stage any more */
    lay_out_sums(self, filters);
    if (barrier_any(1, CONSUMER_THREADS, suspect) &&
        barrier_any(1, CONSUMER_THREADS, !are_filters_finite(args, corner, filters))) {
        recompute_filters(args, corner, filters);
        barrier_sync(1, CONSUMER_THREADS);
    }
    if (SQUARES)
        store_norm(args, corner, filters);
    else
        store_filters(args, corner, filters);
}
