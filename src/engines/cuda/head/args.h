/* The argument of head.cu. */
#ifndef CG_CUDA_HEAD_ARGS_H
#define CG_CUDA_HEAD_ARGS_H

#include "engines/cuda/device/epilogue_args.h"
#include "engines/cuda/device/late_args.h"
#include "engines/cuda/device/tile_args.h"
#include "engines/cuda/reduce/split_k_args.h"

/* A multiprocessor holds HEAD_BLOCKS blocks, and each thread HEAD_PACKETS packets of x. */
enum { HEAD_WARPS = 4, HEAD_BLOCKS = 3, HEAD_PACKETS = 8, HEAD_PACKET_BYTES = 16 };

typedef struct head_args {
    tile_array x, y, weight; /* a sample's pixels are one row */
    cg_edit_args edit;       /* of x */
    int32_t samples, channels, pixels;
    cg_divisor parts; /* the warps that share a sample */

    cg_epilogue_args epilogue;
    cg_late_args late; /* its norm_input has x's strides */
    cg_gradient_args weight_gradient, bias_gradient;
    cg_exact_args exact;
} head_args;

#endif
