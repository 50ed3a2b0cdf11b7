/* A CUtensorMap: how the copy engine of sm_90 (TMA) sees a tensor. See tensor_map.h and ptx_tensor.cuh. */
#ifndef CG_CUDA_DEVICE_TENSOR_MAP_ARGS_H
#define CG_CUDA_DEVICE_TENSOR_MAP_ARGS_H

#include "engines/cuda/device/integers.h"

/* The same tensor, for threads that copy it themselves (thread_copy.cuh). */
typedef struct cg_plain_map {
    char *data;
    int64_t strides[5]; /* in bytes */
    int32_t shape[5];
} cg_plain_map;

typedef union __attribute__((aligned(64))) cg_tensor_map {
    uint64_t opaque[16];
    cg_plain_map plain;
} cg_tensor_map;

#endif
