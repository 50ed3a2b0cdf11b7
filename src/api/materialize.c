/* Builds a lazy operand. */
#include "base/error.h"
#include "base/interrupt.h"
#include "plan/registry.h"
#include "tensor/edits.h"

#include <string.h>

static const cg_operand_names names = {"tensor", "scale",     "shift", "channels", "samples",
                                       "window", "threshold", "step",  "seed"};

static cg_status check(const cg_tensor *tensor, const cg_edits *edits, bool batched, const cg_tensor *result,
                       cg_site *site, cg_copy *copy) {
    if (!tensor || !result)
        return CG_FAIL(CG_INVALID_VALUE, "%s is NULL", tensor ? "result" : "tensor");
    CG_TRY(cg_tensor_check_result(result, "out", site));
    CG_TRY(cg_operand_check(tensor, edits, names.tensor, site));
    const int spatial = tensor->rank - (batched ? 2 : 1);
    if (tensor->rank < 2 || spatial > CG_MAX_SPATIAL)
        return CG_FAIL(CG_INVALID_VALUE, "tensor has shape %s, but needs %schannels and 1 to 3 spatial axes",
                       cg_shape_text(tensor->rank, tensor->shape).text, batched ? "batch, " : "");
    if (result->rank != tensor->rank ||
        memcmp(result->shape, tensor->shape, (size_t)tensor->rank * sizeof(int64_t)) != 0)
        return CG_FAIL(CG_INVALID_VALUE, "out has shape %s, but tensor has shape %s",
                       cg_shape_text(result->rank, result->shape).text,
                       cg_shape_text(tensor->rank, tensor->shape).text);
    CG_TRY(cg_operand_from(tensor, edits, batched, &names, site, &copy->source));
    CG_TRY(cg_site_check_bound(site));
    copy->target = cg_tensor_view(result, batched);
    return CG_OK;
}

cg_status cg_materialize(const cg_tensor *tensor, const cg_edits *edits, bool batched,
                         const cg_tensor *result, void *stream) {
    cg_site site = {0};
    cg_copy copy = {0};
    CG_TRY(check(tensor, edits, batched, result, &site, &copy));
    if (cg_view_count(&copy.target) == 0)
        return CG_OK;

    const cg_backend *backend = cg_backend_of(site.device);
    CG_TRY(backend->enter(site.device.index));
    const cg_queue queue = {.device = site.device, .threads = backend->threads(0), .stream = stream};
    cg_status status = backend->copy(&queue, &copy);
    if (status == CG_OK)
        status = cg_interrupt_status();
    for (int axis = CG_N; axis <= CG_C && status == CG_OK; axis++)
        if (backend->poison && copy.source.selections[axis].kind == CG_SELECTION_INDICES)
            status = backend->poison(&queue, &copy.source.selections[axis], &copy.target);
    backend->leave();
    return status;
}
