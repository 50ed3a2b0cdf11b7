#include "conv/result.h"

#include "base/error.h"
#include "base/integer.h"

#include <string.h>

static cg_tensor with_leading_axis(const cg_tensor *tensor, int64_t extent, int64_t stride) {
    cg_tensor out = *tensor;
    out.rank++;
    out.shape[0] = extent;
    out.strides[0] = stride;
    memcpy(out.shape + 1, tensor->shape, (size_t)tensor->rank * sizeof(int64_t));
    memcpy(out.strides + 1, tensor->strides, (size_t)tensor->rank * sizeof(int64_t));
    return out;
}

static cg_tensor without_leading_axis(const cg_tensor *tensor) {
    cg_tensor out = *tensor;
    out.rank--;
    memcpy(out.shape, tensor->shape + 1, (size_t)out.rank * sizeof(int64_t));
    memcpy(out.strides, tensor->strides + 1, (size_t)out.rank * sizeof(int64_t));
    return out;
}

/* The result's shape, less the leading axis of per_sample. */
static cg_tensor result_outline(const cg_call *call) {
    const cg_problem *problem = &call->problem;
    cg_tensor outline = {.rank = 1, .shape = {problem->w.shape[0]}};
    switch (call->conv->pass) {
    case CG_FORWARD:
        return call->geometry.output;
    case CG_GRAD_INPUT:
        return call->conv->input;
    case CG_WEIGHT_NORMS:
        outline.shape[0] = problem->y.view.shape[CG_N];
        break;
    case CG_GRAD_WEIGHT:
        outline = call->conv->weight;
        break;
    default:
        break;
    }
    if (problem->compact_rows)
        outline.shape[0] = problem->y.selections[CG_C].count;
    if (problem->compact_columns)
        outline.shape[1] = problem->x.selections[CG_C].count;
    return outline;
}

static cg_tensor full_outline(const cg_call *call) {
    const cg_tensor outline = result_outline(call);
    return call->conv->per_sample ? with_leading_axis(&outline, call->problem.y.view.shape[CG_N], 0)
                                  : outline;
}

/* The input's layout; where that is ambiguous or not read, grad_output's; then the weight's. */
static cg_layout operand_layout(const cg_call *call) {
    const cg_problem *problem = &call->problem;
    const bool exchanged = call->conv->transposed;
    cg_layout layout = cg_view_layout(&problem->w, CG_CHANNELS_FIRST);
    layout = cg_view_layout(exchanged ? &problem->x.view : &problem->y.view, layout);
    return cg_view_layout(exchanged ? &problem->y.view : &problem->x.view, layout);
}

cg_status cg_result_describe(const cg_call *call, cg_tensor *result) {
    const cg_tensor outline = full_outline(call);
    CG_TRY(cg_tensor_check_shape(&outline, "the result"));
    *result = cg_dense_tensor(NULL, call->dtype, outline.rank, outline.shape);
    result->device = call->site.device;
    const cg_pass pass = call->conv->pass;
    if (pass != CG_GRAD_BIAS && pass != CG_WEIGHT_NORMS && operand_layout(call) == CG_CHANNELS_LAST) {
        const int channel_axis = outline.rank - call->geometry.spatial - 1;
        result->strides[channel_axis] = 1;
        for (int axis = channel_axis + 1; axis < outline.rank; axis++)
            result->strides[axis] *= cg_max(outline.shape[channel_axis], 1);
    }
    return CG_OK;
}

cg_status cg_result_attach(cg_call *call) {
    const cg_tensor *given = &call->conv->result;
    const cg_tensor needed = full_outline(call);
    if (!cg_tensors_have_one_shape(given, &needed))
        return CG_FAIL(CG_INVALID_VALUE, "out has shape %s, but the result has shape %s",
                       cg_shape_text(given->rank, given->shape).text,
                       cg_shape_text(needed.rank, needed.shape).text);

    cg_problem *problem = &call->problem;
    const cg_tensor one = call->conv->per_sample ? without_leading_axis(given) : *given;
    cg_view view = cg_tensor_view(&one, cg_problem_reduces(problem) || call->geometry.batched);
    if (problem->op == CG_OP_WEIGHT || problem->op == CG_OP_BIAS)
        memcpy(view.shape, problem->w.shape, sizeof view.shape); /* a compact result keeps the full shape */
    *(cg_view *)cg_problem_result(problem) = view;
    problem->sample_stride = problem->per_sample ? given->strides[0] : 0;
    return CG_OK;
}
