/* The argument of epilogue.cu. */
#ifndef CG_CUDA_COPY_EPILOGUE_ARGS_H
#define CG_CUDA_COPY_EPILOGUE_ARGS_H

#include "engines/cuda/device/index_args.h"

enum { CG_ELEMENTWISE_THREADS = 256, CG_CHANGE_AXES = 5 };

typedef struct cg_elementwise_image {
    char *data;
    int64_t strides[CG_CHANGE_AXES];
} cg_elementwise_image;

/* The fastest axis comes first, and its length is in packets. */
typedef struct cg_elementwise_args {
    cg_elementwise_image result, residual, relu_output;
    cg_divisor lengths[CG_CHANGE_AXES];
    int64_t packets;
} cg_elementwise_args;

#endif
