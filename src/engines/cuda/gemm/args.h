/* The argument of the kernels in this folder. See product.h. */
#ifndef CG_CUDA_GEMM_ARGS_H
#define CG_CUDA_GEMM_ARGS_H

#include "engines/cuda/device/edit_args.h"
#include "engines/cuda/device/epilogue_args.h"
#include "engines/cuda/device/exact_args.h"
#include "engines/cuda/device/late_args.h"
#include "engines/cuda/device/tensor_map_args.h"

enum {
    GEMM_LINE_BYTES = 128,  /* of a box that is loaded, and so of a stage along the summed axis */
    GEMM_SUBTILE_ROWS = 64, /* of one wgmma */
    GEMM_SUBTILE_BYTES = GEMM_SUBTILE_ROWS * GEMM_LINE_BYTES,
    GEMM_SUBTILE_THREADS = 128,
    GEMM_SUM_THREADS = 256,
    GEMM_SUM_LOADS = 10, /* that each of them has under way */
    GEMM_MOST_IMAGES = 3,
    GEMM_FORWARD_FACTORS = 3, /* of a channel, in a prologue */
    GEMM_BACKWARD_FACTORS = 5
};

/* Batches of `length` positions, which start `padded` apart so that no box has parts of two. */
typedef struct gemm_axis {
    cg_divisor padded;
    int32_t batches, length;
} gemm_axis;

/* Along a spatial axis, pixel p meets position `first + p * step + first_shift + t * shift` through tap t. */
typedef struct gemm_window {
    cg_divisor pixels, taps;
    int32_t first, step, first_shift, shift;
} gemm_window;

/* See source.cuh and prologue.cuh. */
typedef struct gemm_prologue {
    const char *input, *second;
    char *result;
    int64_t pixel_stride;
    int32_t pixels, channels;
    cg_late_vector mean, invstd, weight, bias, grad_weight, grad_bias;
    double share; /* -1 / count */
    float slope;
    int32_t overwrites; /* the kernel writes the result, and that is `input` or `second` */
} gemm_prologue;

typedef struct gemm_args {
    cg_tensor_map a, b, d;
    cg_tensor_map filters;                  /* of backward.cu, whose d is the input's gradient */
    cg_tensor_map images[GEMM_MOST_IMAGES]; /* those that the late steps read */
    cg_tensor_map second;                   /* the prologue's second image; its first is `a` */
    gemm_axis rows, columns, terms;
    gemm_window windows[CG_EXACT_SPATIAL]; /* the fastest axis first */
    int32_t group_channels;                /* of the operand that they slide over */

    /* An item of work is a tile of D and a split of the terms, numbered with these digits, the lowest first.
     */
    cg_divisor column_tiles, groups, row_tiles;
    int32_t tiles, splits, stages, split_stages;

    cg_edit_args edit; /* of A */
    gemm_prologue prologue;
    cg_epilogue_args epilogue;

    /* With sums for a norm, or in a pair, a block meets one of the `kinds` of columns in all its items. */
    cg_late_args late;
    cg_divisor kinds, sample_tiles;
    int32_t samples;

    /* For sum.cu. */
    float *partials;                     /* [items][subtiles][thread_vectors][GEMM_SUBTILE_THREADS][4] */
    cg_divisor subtiles, thread_vectors; /* of a tile; of a subtile */
    int64_t split_vectors;
    int32_t team_bits; /* this power of two of threads share a sum */
    int32_t swapped, accumulate;
    char *result;
    int64_t result_strides[CG_EXACT_AXES];
    cg_divisor taps[CG_EXACT_SPATIAL];

    cg_exact_args exact;
} gemm_args;

#endif
