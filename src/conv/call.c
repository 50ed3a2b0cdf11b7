/* Which tensors each pass reads, and the checks of the call as a whole. */
#include "conv/call.h"

#include <math.h>

#include "base/abi.h"
#include "base/error.h"
#include "base/integer.h"
#include "base/override.h"
#include "conv/hint.h"
#include "conv/lower.h"
#include "conv/result.h"
#include "tensor/backend.h"
#include "tensor/edits.h"

static const cg_operand_names input_names = CG_OPERAND_NAMES("input");
static const cg_operand_names weight_names = CG_OPERAND_NAMES("weight");
static const cg_operand_names grad_output_names = CG_OPERAND_NAMES("grad_output");

static cg_status check_options(const cg_conv *conv) {
    if ((unsigned)conv->pass > CG_WEIGHT_NORMS)
        return CG_FAIL(CG_INVALID_VALUE, "pass is %d, which is no cg_pass", (int)conv->pass);
    if ((unsigned)conv->engine > CG_ENGINE_CUDNN)
        return CG_FAIL(CG_INVALID_VALUE, "engine is %d, which is no cg_engine", (int)conv->engine);
    if (conv->threads < 0)
        return CG_FAIL(CG_INVALID_VALUE, "threads is %d, but must be at least 0", conv->threads);
    if ((conv->per_sample || conv->compact) && conv->pass != CG_GRAD_WEIGHT && conv->pass != CG_GRAD_BIAS)
        return CG_FAIL(CG_INVALID_VALUE, "%s is set, but only weight and bias gradients have that form",
                       conv->compact ? "compact" : "per_sample");
    return CG_OK;
}

static cg_status check_operand(const cg_tensor *tensor, const cg_edits *edits, const char *name,
                               cg_call *call, const char **first) {
    CG_TRY(cg_operand_check(tensor, edits, name, &call->site));
    if (!*first) {
        *first = name;
        call->dtype = tensor->dtype;
    }
    if (tensor->dtype != call->dtype)
        return CG_FAIL(CG_INVALID_TYPE, "%s is %s, but %s is %s; the operands must have one type", name,
                       cg_dtype_name(tensor->dtype), *first, cg_dtype_name(call->dtype));
    return CG_OK;
}

static cg_status check_tensors(const cg_conv *conv, cg_call *call) {
    const char *first = NULL;
    if (cg_pass_reads_input(conv->pass))
        CG_TRY(check_operand(&conv->input, conv->input_edits, "input", call, &first));
    else if (conv->pass == CG_GRAD_INPUT)
        CG_TRY(cg_tensor_check_shape(&conv->input, "input_size"));
    if (cg_pass_reads_weight(conv->pass))
        CG_TRY(check_operand(&conv->weight, conv->weight_edits, "weight", call, &first));
    else
        CG_TRY(cg_tensor_check_shape(&conv->weight, "weight_size"));
    if (cg_pass_reads_grad_output(conv->pass))
        return check_operand(&conv->grad_output, conv->grad_output_edits, "grad_output", call, &first);
    return conv->bias.dtype == CG_ABSENT ? CG_OK : check_operand(&conv->bias, NULL, "bias", call, &first);
}

static cg_status check_geometry(const cg_conv *conv, cg_geometry *geometry) {
    if (conv->pass == CG_GRAD_BIAS)
        return cg_geometry_check_bias(conv, geometry);
    const cg_status status = cg_geometry_check(conv, geometry);
    if (status != CG_OK)
        cg_hint_at_slips(conv);
    return status;
}

/* One value for each filter, typed as a vector, would be spread over the taps wherever the counts agree. */
static cg_status check_weight_factor(const cg_factor *factor, const cg_tensor *weight, const char *name) {
    const cg_tensor *array = &factor->tensor;
    if (array->dtype == CG_ABSENT || array->rank != 1 || array->shape[0] == 1)
        return CG_OK;
    const int64_t column[CG_MAX_RANK] = {weight->shape[0], 1, 1, 1, 1};
    return CG_FAIL(
        CG_INVALID_VALUE,
        "%s has one axis, which is ambiguous; for one value along the weight's first axis, reshape "
        "it to %s",
        name, cg_shape_text(weight->rank, column).text);
}

static cg_status check_weight_edits(const cg_conv *conv, cg_call *call) {
    cg_view *w = &call->problem.w;
    const cg_edits *edits = conv->weight_edits;
    cg_edits widened;
    CG_TRY(cg_current_edits(&edits, &widened));
    CG_TRY(check_weight_factor(&edits->scale, &conv->weight, weight_names.scale));
    CG_TRY(check_weight_factor(&edits->shift, &conv->weight, weight_names.shift));
    CG_TRY(check_weight_factor(&edits->threshold, &conv->weight, weight_names.threshold));
    CG_TRY(check_weight_factor(&edits->step, &conv->weight, weight_names.step));
    CG_TRY(
        cg_operand_from(&conv->weight, conv->weight_edits, true, &weight_names, &call->site, &call->weight));
    if (cg_operand_has_selections(&call->weight))
        return CG_FAIL(CG_INVALID_VALUE, "weight has channels, samples or a window chosen, which only an "
                                         "image can have; give it a mask as its scale");
    if (cg_operand_is_plain(&call->weight) || cg_view_count(w) == 0)
        return CG_OK;
    const size_t room = conv->workspace_limit / CG_WORKSPACE_ALIGNMENT * CG_WORKSPACE_ALIGNMENT;
    if ((double)cg_view_count(w) * (double)cg_dtype_bytes(w->dtype) + CG_WORKSPACE_ALIGNMENT >
        fmin((double)room, (double)CG_MAX_ELEMENTS))
        return CG_FAIL(CG_INVALID_VALUE,
                       "workspace_limit is %zu, which cannot hold the edited weight; raise it, or build the "
                       "weight first",
                       conv->workspace_limit);
    *w = cg_view_dense(NULL, w->dtype, w->shape, cg_view_layout(w, CG_CHANNELS_FIRST));
    call->weight_bytes = cg_round_up(cg_view_bytes(w), CG_WORKSPACE_ALIGNMENT);
    return CG_OK;
}

/* Leaves the problem's result with a shape alone. */
static cg_status check_operands(const cg_conv *conv, cg_call *call) {
    CG_TRY(check_tensors(conv, call));
    cg_problem *problem = &call->problem;
    cg_geometry *geometry = &call->geometry;
    const bool bias_pass = conv->pass == CG_GRAD_BIAS;
    CG_TRY(check_geometry(conv, geometry));

    const bool exchanged = conv->transposed && !bias_pass;
    cg_operand *input = exchanged ? &problem->y : &problem->x,
               *output = exchanged ? &problem->x : &problem->y;
    if (cg_pass_reads_input(conv->pass))
        CG_TRY(cg_operand_from(&conv->input, conv->input_edits, geometry->batched, &input_names, &call->site,
                               input));
    else if (!bias_pass)
        input->view = cg_tensor_outline(&conv->input, geometry->batched);
    if (cg_pass_reads_grad_output(conv->pass))
        CG_TRY(cg_operand_from(&conv->grad_output, conv->grad_output_edits, geometry->batched,
                               &grad_output_names, &call->site, output));
    else
        output->view = cg_tensor_outline(&geometry->output, geometry->batched);

    if (bias_pass)
        problem->w = (cg_view){.shape = {output->view.shape[CG_C], 1, 1, 1, 1}};
    else
        problem->w = cg_pass_reads_weight(conv->pass) ? cg_tensor_view(&conv->weight, true)
                                                      : cg_tensor_outline(&conv->weight, true);
    if (conv->weight_edits && cg_pass_reads_weight(conv->pass))
        CG_TRY(check_weight_edits(conv, call));
    if (conv->pass == CG_FORWARD && conv->bias.dtype != CG_ABSENT)
        problem->epilogue.bias = cg_tensor_view(&conv->bias, false);
    return cg_lower_operation(conv, geometry, problem);
}

/* It is checked after the result, whose shape and type it must have. */
static cg_status check_like_result(const cg_tensor *tensor, const char *name, cg_call *call, int image) {
    const cg_conv *conv = call->conv;
    const cg_tensor *result = &conv->result;
    if (tensor->dtype == CG_ABSENT)
        return CG_OK;
    if (!cg_pass_reads_weight(conv->pass) || conv->accumulate)
        return CG_FAIL(
            CG_INVALID_VALUE,
            "%s is given, but only an output or an input's gradient that does not accumulate takes it", name);
    CG_TRY(cg_tensor_check_floats(tensor, name, &call->site));
    if (!cg_tensors_have_one_shape(tensor, result))
        return CG_FAIL(CG_INVALID_VALUE, "%s has shape %s, but the result has shape %s; they must agree",
                       name, cg_shape_text(tensor->rank, tensor->shape).text,
                       cg_shape_text(result->rank, result->shape).text);
    if (tensor->dtype != result->dtype)
        return CG_FAIL(CG_INVALID_TYPE, "%s is %s, but the result is %s; they must have one type", name,
                       cg_dtype_name(tensor->dtype), cg_dtype_name(result->dtype));
    call->problem.epilogue.late.images[image] = cg_tensor_view(tensor, call->geometry.batched);
    return CG_OK;
}

cg_status cg_call_describe_result(const cg_conv *conv, cg_tensor *result) {
    cg_conv widened;
    CG_TRY(cg_current_conv(&conv, &widened));
    CG_TRY(check_options(conv));
    if (!result)
        return CG_FAIL(CG_INVALID_VALUE, "result is NULL");
    cg_call call = {.conv = conv};
    CG_TRY(check_operands(conv, &call));
    return cg_result_describe(&call, result);
}

cg_status cg_call_check(const cg_conv *conv, cg_call *call) {
    memset(call, 0, offsetof(cg_call, weight));
    CG_TRY(cg_current_conv(&conv, &call->widened));
    call->conv = conv;
    CG_TRY(check_options(conv));

    /* The result comes first, so that each operand is checked against it, but its faults are told last. */
    cg_site result_site = {0};
    if (cg_tensor_check_result(&conv->result, "out", &result_site) == CG_OK)
        call->site.result = &conv->result;
    CG_TRY(check_operands(conv, call));
    call->site.result = NULL;
    CG_TRY(cg_tensor_check_result(&conv->result, "out", &call->site));
    CG_TRY(cg_result_attach(call));
    CG_TRY(check_like_result(&conv->residual, "residual", call, CG_LATE_RESIDUAL));
    CG_TRY(check_like_result(&conv->relu_output, "relu_output", call, CG_LATE_RELU_OUTPUT));

    cg_problem *problem = &call->problem;
    problem->device = call->site.device;
    problem->epilogue.late.negative_passes =
        conv->relu_output_is_rebuilt && conv->relu_output.dtype != CG_ABSENT;
    problem->allow_tf32 = conv->allow_tf32 && call->dtype == CG_FLOAT32 &&
                          problem->device.kind == CG_DEVICE_CUDA && !cg_tf32_is_forbidden();
    problem->allow_winograd = conv->allow_winograd && problem->device.kind == CG_DEVICE_CPU;
    cg_lower_windows(problem);
    return CG_OK;
}
