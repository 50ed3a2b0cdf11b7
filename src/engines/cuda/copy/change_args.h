/* The argument of change.cu. */
#ifndef CG_CUDA_COPY_CHANGE_ARGS_H
#define CG_CUDA_COPY_CHANGE_ARGS_H

#include "engines/cuda/device/index_args.h"

enum { CG_CHANGE_THREADS = 256, CG_CHANGE_AXES = 5 };

typedef struct cg_change_image {
    char *data;
    int64_t strides[CG_CHANGE_AXES];
} cg_change_image;

/* The fastest axis comes first, and its length is in packets. */
typedef struct cg_change_args {
    cg_change_image result, residual, relu_output;
    cg_divisor lengths[CG_CHANGE_AXES];
    int64_t packets;
} cg_change_args;

#endif
