/* How sliding.cu divides a layer among its threads, and what that costs. */
#ifndef CG_CUDA_SLIDING_TILING_H
#define CG_CUDA_SLIDING_TILING_H

#include "engines/cuda/device/tap_axis.h"

/* It points into its problem. */
typedef struct cg_sliding_layer {
    const cg_problem *problem;
    const cg_view *source, *result, *filters; /* the last two are NULL unless it writes an image */
    cg_tap_axis rows, columns;
    bool data, sums;
    int64_t vector, words; /* channels of a word; words of a pixel */
    int64_t ages, period, all_rows;
} cg_sliding_layer;

/* False if the kernel does not serve the problem. */
bool cg_sliding_layer_of(const cg_problem *problem, cg_sliding_layer *layer);

typedef struct cg_sliding_tiling {
    int64_t strip, ahead, most_threads; /* these specialise the kernel */
    int64_t strips, tiles, lanes, members, threads, splits, run_rows;
    int64_t shared_bytes;
    size_t gradients_at, workspace; /* after the norm's sums */
    double seconds;
} cg_sliding_tiling;

/* The one with the best forecast within `limit`, or for `variant` 1, 2, ... the best for the next kernels. */
bool cg_sliding_tiling_search(const cg_problem *problem, size_t limit, int variant,
                              cg_sliding_tiling *tiling);

#endif
