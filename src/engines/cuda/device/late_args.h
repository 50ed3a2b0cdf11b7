/* An epilogue's late steps, as kernels take them. See epilogue.h and late.cuh. */
#ifndef CG_CUDA_DEVICE_LATE_ARGS_H
#define CG_CUDA_DEVICE_LATE_ARGS_H

#include "engines/cuda/device/index_args.h"
#include "norm/partials.h"

typedef struct cg_late_vector {
    const char *data;
    int64_t stride, sample_stride;
    int32_t type; /* 0 if absent */
} cg_late_vector;

typedef struct cg_late_args {
    const char *norm_input;
    cg_late_vector mean, invstd, weight, bias;
    cg_partial_sums *partials;
    cg_divisor group;
    int64_t channels;
    int32_t parts;
    float slope;
} cg_late_args;

#endif
