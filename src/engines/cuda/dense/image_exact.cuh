/* How a warp of image.cu replaces the sums of a tile that are not finite by those of device/exact.cuh. */
#pragma once

#include "engines/cuda/dense/image_store.cuh"
#include "engines/cuda/device/exact.cuh"

constexpr int THREAD_SUMS = ROW_TILES * SEGMENT_SUMS;

/* Where a thread's sum belongs, which may be outside the result. */
DEVICE element_index index_of_sum(const out_corner &corner, int number) {
    const warp_place place;
    const int lane = threadIdx.x % WARP, tile = number / SEGMENT_SUMS;
    const int i = number % PHASE_SUMS;
    const auto [phase, channel] =
        content_of_column(number / PHASE_SUMS % PHASES, i / 4 * 8 + i % 2, lane % 4);
    const int row = corner.row + (place.row + tile / WARP_SEGMENTS) * TILE_ROW_STEP;
    const int column =
        corner.column + place.column + tile % WARP_SEGMENTS * SEGMENT + pixel_of_row(lane / 4, i / 2 % 2);
    return {{corner.sample, corner.channel + channel, corner.plane, row * rows_axis::UP + phase / UP,
             column * UP + phase % UP}};
}

DEVICE bool has_suspect_sums(const consumer &self) {
    float stored[THREAD_SUMS];
#pragma unroll
    for (int i = 0; i < THREAD_SUMS; i++)
        stored[i] = self.sums[i / SEGMENT_SUMS][i % SEGMENT_SUMS];
    return __any_sync(ALL_LANES, are_suspect(stored));
}

DEVICE void make_sums_exact(consumer &self, const dense_image_args &args, const out_corner &corner) {
    const auto own = [&](int i) -> float & {
        return self.sums[i % THREAD_SUMS / SEGMENT_SUMS][i / THREAD_SUMS * SEGMENT_SUMS + i % SEGMENT_SUMS];
    };
    float sums[PLANES * THREAD_SUMS]; /* in local memory, which frees the registers */
#pragma unroll
    for (int i = 0; i < PLANES * THREAD_SUMS; i++)
        sums[i] = own(i);
#pragma unroll 1
    for (int i = 0; i < THREAD_SUMS; i++) {
        const element_index index = index_of_sum(corner, i);
        const int64_t *at = index.at;
        if (is_finite(sums[i]) || at[1] >= corner.channel_end || at[3] >= args.out_rows ||
            at[4] >= args.out_columns)
            continue;
        const element_index place = unmerged(BACKWARD ? args.exact.x : args.exact.y, index);
        sums[i] =
            (float)epilogue<EPILOGUE>::apply(args.epilogue, at[1], exact_image<BACKWARD>(args.exact, place));
    }
#pragma unroll
    for (int i = 0; i < PLANES * THREAD_SUMS; i++)
        own(i) = sums[i];
}
