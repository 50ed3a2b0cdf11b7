/* The argument of sliding.cu. */
#ifndef CG_CUDA_SLIDING_ARGS_H
#define CG_CUDA_SLIDING_ARGS_H

#include "engines/cuda/device/epilogue_args.h"
#include "engines/cuda/device/late_args.h"
#include "engines/cuda/reduce/split_k_args.h"

/* A thread's floats of a table in shared memory start this far apart, so in different banks. */
#define SLIDING_PITCH(floats) ((floats) | 1)

typedef struct sliding_image {
    char *data;
    int32_t sample_stride, row_stride, column_stride; /* in bytes */
    int32_t rows, columns;
} sliding_image;

typedef struct sliding_args {
    sliding_image source, result, x;
    int32_t row_origin, column_origin;

    /* A block has `members` teams of `lanes` threads, and one of the `tiles` into which a pixel's `words` are
     * cut. The teams of all a tile's blocks are numbered by strip, then by run. */
    cg_divisor lanes, tiles, strips;
    int32_t members, words;

    /* A sample takes `period` steps. The rows of all samples are numbered by the step that begins them. */
    cg_divisor period;
    int32_t run_rows, all_rows;

    const char *filters;
    int64_t filter_strides[3]; /* channel, row and column */
    cg_epilogue_args epilogue;
    cg_late_args late; /* its norm_input has the result's strides */
    cg_gradient_args weight_gradient, bias_gradient;
    cg_exact_args exact;
} sliding_args;

#endif
