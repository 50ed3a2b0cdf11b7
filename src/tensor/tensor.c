#include "tensor/tensor.h"

#include "base/error.h"
#include "base/integer.h"
#include "tensor/overlap.h"

#include <inttypes.h>
#include <stdio.h>

cg_tensor cg_dense_tensor(void *data, cg_dtype dtype, int32_t rank, const int64_t *shape) {
    cg_tensor tensor = {.data = data, .dtype = dtype, .rank = rank};
    if (rank > CG_MAX_RANK || !shape)
        return tensor;
    uint64_t stride = 1; /* may wrap: the checks refuse such a shape */
    for (int axis = rank - 1; axis >= 0; axis--) {
        tensor.shape[axis] = shape[axis];
        tensor.strides[axis] = (int64_t)stride;
        stride *= (uint64_t)cg_max(shape[axis], 1);
    }
    return tensor;
}

cg_text cg_shape_text(int rank, const int64_t *shape) {
    cg_text out = {"["};
    size_t length = 1;
    for (int axis = 0; axis < rank; axis++)
        length += (size_t)snprintf(out.text + length, sizeof out.text - length, "%s%" PRId64,
                                   axis ? ", " : "", shape[axis]);
    out.text[length] = ']';
    return out;
}

cg_text cg_device_text(cg_device device) {
    cg_text out = {"the CPU"};
    if (device.kind != CG_DEVICE_CPU)
        (void)snprintf(out.text, sizeof out.text, "cuda:%d", device.index);
    return out;
}

int64_t cg_tensor_count(const cg_tensor *tensor) {
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count;
}

cg_status cg_tensor_check_shape(const cg_tensor *tensor, const char *name) {
    if (tensor->rank < 0 || tensor->rank > CG_MAX_RANK)
        return CG_FAIL(CG_INVALID_VALUE, "%s has %d axes, but a tensor has 0 to %d", name, tensor->rank,
                       CG_MAX_RANK);
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] < 0)
            return CG_FAIL(CG_INVALID_VALUE, "%s has shape %s, but no size can be negative", name,
                           cg_shape_text(tensor->rank, tensor->shape).text);
        if (__builtin_mul_overflow(count, cg_max(tensor->shape[axis], 1), &count) || count > CG_MAX_ELEMENTS)
            return CG_FAIL(CG_INVALID_VALUE, "%s has shape %s, but a tensor has at most 2^48 elements", name,
                           cg_shape_text(tensor->rank, tensor->shape).text);
    }
    return CG_OK;
}

static cg_status check_strides(const cg_tensor *tensor, const char *name) {
    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t reach = 0;
        if (tensor->shape[axis] > 1 &&
            (__builtin_mul_overflow(tensor->shape[axis] - 1, tensor->strides[axis], &reach) ||
             reach > CG_MAX_ELEMENTS || reach < -CG_MAX_ELEMENTS))
            return CG_FAIL(CG_INVALID_VALUE, "%s has strides %s, which reach beyond 2^48 elements", name,
                           cg_shape_text(tensor->rank, tensor->strides).text);
    }
    return CG_OK;
}

static cg_status check_device(cg_device device, const char *name, cg_site *site) {
    if (device.kind == CG_DEVICE_CPU)
        device.index = 0;
    else if (device.kind != CG_DEVICE_CUDA || device.index < 0)
        return CG_FAIL(CG_INVALID_VALUE,
                       "%s is on device %d of kind %d, but must be on the CPU or a CUDA GPU", name,
                       device.index, (int)device.kind);
    if (!site->owner) {
        site->owner = name;
        site->device = device;
    }
    if (device.kind != site->device.kind || device.index != site->device.index)
        return CG_FAIL(CG_INVALID_VALUE, "%s is on %s, but %s is on %s; a call uses one device", name,
                       cg_device_text(device).text, site->owner, cg_device_text(site->device).text);
    return CG_OK;
}

cg_status cg_tensor_check(const cg_tensor *tensor, const char *name, cg_site *site) {
    if (tensor->dtype == CG_ABSENT)
        return CG_FAIL(CG_INVALID_VALUE, "%s is absent, but this call needs it", name);
    if ((unsigned)tensor->dtype > CG_BOOL)
        return CG_FAIL(CG_INVALID_TYPE, "%s has type %d, which is no cg_dtype", name, (int)tensor->dtype);
    CG_TRY(cg_tensor_check_shape(tensor, name));
    CG_TRY(check_strides(tensor, name));
    CG_TRY(check_device(tensor->device, name, site));
    if (cg_tensor_count(tensor) == 0)
        return CG_OK;
    if ((uintptr_t)tensor->data & (uintptr_t)(cg_dtype_bytes(tensor->dtype) - 1))
        return CG_FAIL(CG_INVALID_VALUE, "%s starts at an address that is no multiple of its element size",
                       name);
    if (!tensor->data && !site->unbound)
        site->unbound = name;
    if (site->result && cg_tensors_overlap(tensor, site->result))
        return CG_FAIL(CG_INVALID_VALUE, "out overlaps %s in memory, but %s is read while out is written",
                       name, name);
    return CG_OK;
}

cg_status cg_site_check_bound(const cg_site *site) {
    if (site->unbound)
        return CG_FAIL(CG_INVALID_VALUE, "%s has elements, but its data is NULL", site->unbound);
    return CG_OK;
}

cg_status cg_tensor_check_floats(const cg_tensor *tensor, const char *name, cg_site *site) {
    CG_TRY(cg_tensor_check(tensor, name, site));
    if (!cg_dtype_is_float(tensor->dtype))
        return CG_FAIL(CG_INVALID_TYPE, "%s is %s, but must be float64, float32, bfloat16 or float16", name,
                       cg_dtype_name(tensor->dtype));
    return CG_OK;
}

cg_status cg_tensor_check_result(const cg_tensor *tensor, const char *name, cg_site *site) {
    CG_TRY(cg_tensor_check_floats(tensor, name, site));
    if (cg_tensor_overlaps_itself(tensor))
        return CG_FAIL(
            CG_INVALID_VALUE,
            "%s has shape %s with strides %s, so its elements overlap (is it expanded?); each needs "
            "memory of its own",
            name, cg_shape_text(tensor->rank, tensor->shape).text,
            cg_shape_text(tensor->rank, tensor->strides).text);
    site->result = tensor;
    return CG_OK;
}

cg_view cg_tensor_outline(const cg_tensor *tensor, bool batched) {
    cg_view view = {.shape = {1, 1, 1, 1, 1}};
    for (int axis = 0; axis < tensor->rank; axis++)
        view.shape[cg_view_axis(axis, tensor->rank, batched)] = tensor->shape[axis];
    return view;
}

cg_view cg_tensor_view(const cg_tensor *tensor, bool batched) {
    cg_view view = cg_tensor_outline(tensor, batched);
    const uintptr_t address = (uintptr_t)tensor->data | CG_MAX_ALIGNMENT;
    view.data = tensor->data;
    view.dtype = tensor->dtype;
    view.alignment = (int32_t)(address & -address);
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] > 1)
            view.strides[cg_view_axis(axis, tensor->rank, batched)] = tensor->strides[axis];
    return view;
}
