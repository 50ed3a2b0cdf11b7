#include "engines/cuda/device/tensor_map.h"

#include "base/integer.h"
#include "nvidia/driver.h"

enum { WIDE_LINE_BYTES = 128, MOST_STEP = 8, STRIDE_BITS = 40, CORNER_BITS = 16 };

/* The spatial axes share the bits of one field. */
static int64_t corner_values(const cg_mapped_tensor *tensor) {
    return INT64_C(1) << (CORNER_BITS / (tensor->rank - 2));
}

int64_t cg_tensor_map_reach(const cg_mapped_tensor *tensor) { return corner_values(tensor) - 1; }

static int64_t upper_corner(const cg_mapped_tensor *tensor, int spatial) {
    return tensor->last[spatial] - (tensor->shape[1 + spatial] - 1);
}

static int64_t stride_bytes(const cg_mapped_tensor *tensor, int axis) {
    return tensor->shape[axis] == 1 ? CG_MAX_ALIGNMENT
                                    : tensor->strides[axis] * cg_dtype_bytes(tensor->dtype);
}

bool cg_tensor_map_serves(const cg_mapped_tensor *tensor) {
    bool serves = tensor->alignment == CG_MAX_ALIGNMENT && tensor->strides[0] == 1 &&
                  tensor->shape[0] * cg_dtype_bytes(tensor->dtype) % CG_MAX_ALIGNMENT == 0;
    for (int axis = 1; axis < tensor->rank; axis++) {
        const int64_t bytes = stride_bytes(tensor, axis);
        serves = serves && bytes > 0 && bytes % CG_MAX_ALIGNMENT == 0 && bytes < INT64_C(1) << STRIDE_BITS;
    }
    for (int s = 0; tensor->im2col && s < tensor->rank - 2; s++)
        serves =
            serves && tensor->step[s] <= MOST_STEP &&
            cg_max(cg_abs(tensor->first[s]), cg_abs(upper_corner(tensor, s))) < corner_values(tensor) / 2;
    return serves;
}

cg_status cg_tensor_map_encode(const cg_mapped_tensor *tensor, int line_bytes, int lines, bool rounds,
                               cg_tensor_map *map) {
    uint64_t shape[CG_AXES], strides[CG_AXES];
    uint32_t steps[CG_AXES] = {1, 1, 1, 1, 1};
    const uint32_t box[CG_AXES] = {(uint32_t)(line_bytes / cg_dtype_bytes(tensor->dtype)), (uint32_t)lines, 1,
                                   1, 1};
    int lower[CG_MAX_SPATIAL] = {0}, upper[CG_MAX_SPATIAL] = {0};
    for (int axis = 0; axis < tensor->rank; axis++) {
        shape[axis] = (uint64_t)tensor->shape[axis];
        strides[axis] = (uint64_t)stride_bytes(tensor, axis);
    }
    for (int s = 0; tensor->im2col && s < tensor->rank - 2; s++) {
        lower[s] = (int)tensor->first[s];
        upper[s] = (int)upper_corner(tensor, s);
        steps[1 + s] = (uint32_t)tensor->step[s];
    }
    const int wide = rounds ? CG_CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CG_CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    const int type = tensor->dtype == CG_FLOAT32 ? wide : CG_CU_TENSOR_MAP_DATA_TYPE_UINT16;
    const int swizzle =
        line_bytes == WIDE_LINE_BYTES ? CG_CU_TENSOR_MAP_SWIZZLE_128B : CG_CU_TENSOR_MAP_SWIZZLE_64B;
    const int interleave = CG_CU_TENSOR_MAP_INTERLEAVE_NONE,
              promotion = CG_CU_TENSOR_MAP_L2_PROMOTION_L2_128B, fill = CG_CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
    const uint32_t rank = (uint32_t)tensor->rank;
    const int result =
        tensor->im2col
            ? cg_driver.encode_im2col(map, type, rank, tensor->data, shape, strides + 1, lower, upper, box[0],
                                      box[1], steps, interleave, swizzle, promotion, fill)
            : cg_driver.encode_tiled(map, type, rank, tensor->data, shape, strides + 1, box, steps,
                                     interleave, swizzle, promotion, fill);
    return cg_driver_check(result, "describing a tensor to the copy engine");
}

cg_plain_map cg_plain_map_of(const cg_mapped_tensor *tensor) {
    cg_plain_map map = {tensor->data};
    for (int axis = 0; axis < tensor->rank; axis++) {
        map.strides[axis] = tensor->strides[axis] * cg_dtype_bytes(tensor->dtype);
        map.shape[axis] = (int32_t)tensor->shape[axis];
    }
    return map;
}
