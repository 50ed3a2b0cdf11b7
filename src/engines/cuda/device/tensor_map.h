/* Describes tensors to the copy engine of sm_90 (TMA). */
#ifndef CG_CUDA_DEVICE_TENSOR_MAP_H
#define CG_CUDA_DEVICE_TENSOR_MAP_H

#include "engines/cuda/device/tensor_map_args.h"
#include "tensor/view.h"

/* Axis 0 is contiguous. A box is a matrix along axes 0 and 1; with `im2col`, its lines are instead pixels
 * that follow each other through all further axes, of which the last is the samples. */
typedef struct cg_mapped_tensor {
    char *data;
    cg_dtype dtype;
    int32_t alignment, rank;
    int64_t shape[CG_AXES], strides[CG_AXES];
    bool im2col;
    int64_t first[CG_MAX_SPATIAL], last[CG_MAX_SPATIAL], step[CG_MAX_SPATIAL]; /* of those pixels */
} cg_mapped_tensor;

bool cg_tensor_map_serves(const cg_mapped_tensor *tensor);

/* The most that a copy may add to the pixels' positions along an axis. */
int64_t cg_tensor_map_reach(const cg_mapped_tensor *tensor);

/* A box has `lines` of 64 or 128 bytes, swizzled at that width. What is outside the tensor reads as zero, and
 * is not written. With `rounds`, float32 becomes TF32 as it is read. */
cg_status cg_tensor_map_encode(const cg_mapped_tensor *tensor, int line_bytes, int lines, bool rounds,
                               cg_tensor_map *map);

cg_plain_map cg_plain_map_of(const cg_mapped_tensor *tensor);

#endif
