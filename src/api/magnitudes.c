/* The public call for the size of a gradient. */
#include "tensor/magnitudes.h"

#include "base/error.h"
#include "base/interrupt.h"
#include "plan/plan.h"
#include "plan/registry.h"
#include "tensor/overlap.h"

static cg_status check(const cg_tensor *tensor, cg_scope scope, const cg_tensor *result, cg_site *site) {
    if (!tensor || !result)
        return CG_FAIL(CG_INVALID_VALUE, "%s is NULL", tensor ? "result" : "tensor");
    if ((unsigned)scope > CG_PER_CHANNEL)
        return CG_FAIL(CG_INVALID_VALUE, "scope is %d, which is no cg_scope", (int)scope);
    CG_TRY(cg_tensor_check_result(result, "out", site));
    CG_TRY(cg_tensor_check_floats(tensor, "tensor", site));
    if (tensor->rank < 2 || tensor->rank > CG_AXES)
        return CG_FAIL(CG_INVALID_VALUE,
                       "tensor has shape %s, but needs batch, channels and 0 to 3 spatial axes",
                       cg_shape_text(tensor->rank, tensor->shape).text);
    const int64_t entries = scope == CG_PER_TENSOR ? 1 : tensor->shape[scope == CG_PER_CHANNEL];
    if (result->rank != 1 || result->shape[0] != entries)
        return CG_FAIL(CG_INVALID_VALUE, "out has shape %s, but must have shape [%lld]",
                       cg_shape_text(result->rank, result->shape).text, (long long)entries);
    return cg_site_check_bound(site);
}

/* With the axis that has results as the channels. All of a dense tensor is one row. */
static cg_view arranged(const cg_tensor *tensor, cg_scope scope) {
    cg_tensor own = *tensor;
    if (scope == CG_PER_TENSOR && cg_tensor_is_dense(tensor)) {
        own.rank = 3;
        own.shape[0] = own.shape[1] = own.strides[2] = 1;
        own.shape[2] = cg_tensor_count(tensor);
    } else if (scope == CG_PER_SAMPLE) {
        for (int axis = 0; axis < 2; axis++) {
            own.shape[axis] = tensor->shape[1 - axis];
            own.strides[axis] = tensor->strides[1 - axis];
        }
    }
    return cg_tensor_view(&own, true);
}

cg_status cg_magnitudes(const cg_tensor *tensor, cg_magnitude kind, cg_scope scope, const cg_tensor *result,
                        cg_engine engine, cg_allocator allocate, void *context, void *stream) {
    cg_site site = {0};
    const cg_engine_info *info = NULL;
    if (kind < CG_ABSOLUTE_SUM || kind > CG_LARGEST_MAGNITUDE)
        return CG_FAIL(CG_INVALID_VALUE, "kind is %d, which is no cg_magnitude", (int)kind);
    CG_TRY(check(tensor, scope, result, &site));
    CG_TRY(cg_engine_without_plans(engine, site.device, &info));
    if (result->shape[0] == 0)
        return CG_OK;
    const cg_backend *backend = cg_backend_of(site.device);
    cg_tensor column = *result;
    column.rank = 2;
    column.shape[1] = 1;
    const cg_magnitudes_job job = {{site.device, backend->threads(0), .stream = stream},
                                   kind,
                                   arranged(tensor, scope),
                                   cg_tensor_view(&column, true)};
    const cg_magnitudes_kernels *kernels = info->magnitudes;
    const bool is_empty = cg_tensor_count(tensor) == 0;
    const size_t bytes = is_empty || !kernels->workspace ? 0 : kernels->workspace(&job) + CG_WORKSPACE_SLACK;
    void *workspace = NULL;
    CG_TRY(cg_ask_allocator(allocate, context, bytes, &workspace));
    CG_TRY(backend->enter(site.device.index));
    cg_status status = is_empty ? backend->copy(&job.queue, &(cg_copy){.target = job.result})
                                : kernels->run(&job, cg_align_workspace(workspace));
    status = status == CG_OK ? cg_interrupt_status() : status;
    backend->leave();
    return status;
}
