/* How the weight gradient is shared among blocks, and where each leaves its partial sums.
 *
 * A block's tile of weights is TILE_K channels of y, TILE_C channels of x and BLOCK_D x BLOCK_H x BLOCK_W
 * taps. The blocks that hold the same tile split the pixels among them. How many channels and samples are
 * chosen is known only on the device, so the shares are worked out here, alike by both kernels.
 *
 * A tile is a matrix whose rows are (taps, x channel) and whose columns are y's channels. If FUSED, the taps
 * along the height belong to the columns instead, last tap first. With BIAS, one more row stands for an x of
 * ones, and so sums y. A partial holds the matrix column by column. */
#pragma once

#include "engines/cuda/dense/weight_args.h"
#include "engines/cuda/device/exact.cuh"
#include "engines/cuda/device/types.cuh"

constexpr int TAP_GROUPS_D = (TAPS_D + BLOCK_D - 1) / BLOCK_D;
constexpr int TAP_GROUPS_H = (TAPS_H + BLOCK_H - 1) / BLOCK_H;
constexpr int TAP_GROUPS_W = (TAPS_W + BLOCK_W - 1) / BLOCK_W;
constexpr int TAP_GROUPS = TAP_GROUPS_D * TAP_GROUPS_H * TAP_GROUPS_W;

constexpr int ROW_TAPS_H = FUSED ? 1 : BLOCK_H;
constexpr int MATRIX_ROWS = BLOCK_D * ROW_TAPS_H * BLOCK_W * TILE_C;
constexpr int MATRIX_COLUMNS = (FUSED ? BLOCK_H : 1) * TILE_K;
constexpr int BIAS_ROW = MATRIX_ROWS, PARTIAL_ROWS = MATRIX_ROWS + BIAS;
constexpr int PARTIAL_PITCH = (PARTIAL_ROWS + 7) / 8 * 8; /* whole sectors */
constexpr int PARTIAL_FLOATS = PARTIAL_PITCH * MATRIX_COLUMNS;

/* Block = (split * results + result) * tiles + tile, so that blocks which read the same pixels run together.
 */
struct weight_split {
    uint32_t y_channels, x_channels; /* of a bundle, or as many as are gathered */
    uint32_t y_tiles, x_tiles;
    uint32_t
        tiles; /* of weights: ((bundle * y_tiles + y tile) * x_tiles + x tile) * TAP_GROUPS + tap group */
    uint32_t results; /* 1, or one a chosen sample */
    uint32_t samples; /* summed in each result */
    uint32_t splits;
};

DEVICE weight_split tf32x3_weights(const dense_weight_args &args) {
    weight_split split;
    split.y_channels = Y_GATHERS ? args.y.selected[0] : args.bundle_groups * args.group_y_channels;
    split.x_channels = X_GATHERS ? args.x.selected[0] : args.bundle_groups * args.group_x_channels;
    split.y_tiles = (split.y_channels + TILE_K - 1) / TILE_K;
    split.x_tiles = (split.x_channels + TILE_C - 1) / TILE_C;
    split.tiles = args.bundles * split.y_tiles * split.x_tiles * TAP_GROUPS;
    const uint32_t samples = args.selected_samples ? args.selected_samples[0] : args.samples;
    split.results = args.per_sample ? samples : 1;
    split.samples = args.per_sample ? 1 : samples;
    split.splits = split.tiles * split.results ? args.blocks / (split.tiles * split.results) : 0;
    return split;
}

/* As exact_gradient, for a weight as the kernels number it. */
DEVICE double exact_weight(const dense_weight_args &args, int sample, int k, int column, int d, int h, int w,
                           bool bias) {
    const int folded = args.folded_channels;
    return exact_gradient(args.exact, sample, {{k, column + w % folded, d, h, w / folded}}, bias);
}
