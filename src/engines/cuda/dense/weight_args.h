/* The arguments of weight.cu, weight_sum.cu and weight_pack.cu. */
#ifndef CG_CUDA_DENSE_WEIGHT_ARGS_H
#define CG_CUDA_DENSE_WEIGHT_ARGS_H

#include "engines/cuda/device/exact_args.h"
#include "engines/cuda/device/tile_args.h"

enum { DENSE_WEIGHT_SUM_THREADS = 256, DENSE_WEIGHT_PACK_THREADS = 256, DENSE_WEIGHT_PACK_VECTOR = 8 };

/* The tensor cores round each addition towards zero, by 2^-24 of the sum or so. Moving the sums to memory
 * after this many products keeps that bias near 1e-4 however many pixels there are. */
enum { DENSE_WEIGHT_ROUND_STEPS = 4096 };

/* For weight_deliver.cuh: floats from one filter to the next, so that a warp's writes spread over the
 * banks. */
#define DENSE_WEIGHT_FILTER_PITCH(weights) (((weights) + 7) / 8 * 8 + 4)

typedef struct dense_weight_args {
    tile_source x, y;
    const int32_t *selected_samples; /* as tile_source.chosen */
    int32_t samples, per_sample;

    /* Narrow groups go in bundles, each multiplied as if it were dense. */
    int32_t bundles, bundle_groups;
    int32_t group_x_channels, group_y_channels;

    /* A sample's tiles, and where the first one starts in each operand. */
    int32_t plane_tiles, row_tiles, column_tiles;
    int32_t plane_stride, x_plane, x_row, x_column, y_row;

    float *partials; /* one tile of weights a block */
    int32_t blocks;

    /* For the sum of the partials. */
    int32_t result_type, accumulate;
    int32_t split_lanes;  /* threads that share one sum: a power of two */
    int32_t taps_fastest; /* in the result; else channels are */
    void *result;
    int64_t result_strides[6]; /* sample, y channel, x channel, then the taps */

    /* For the bias gradient, which the blocks of the sum from `bias_block` on write. */
    void *bias;
    int64_t bias_stride;
    int32_t bias_type, bias_block;
    int32_t bias_column; /* where the columns start that have met all of y */

    cg_exact_args exact;
    int32_t folded_channels; /* see dense/search.h; `exact` has them unfolded */
} dense_weight_args;

typedef struct dense_weight_pack_args {
    tile_source y;
    void *packed;
    uint32_t vectors, pixel_vectors;
} dense_weight_pack_args;

#endif
