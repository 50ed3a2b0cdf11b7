#include "plan/links.h"

#include "base/error.h"
#include "base/integer.h"
#include "tensor/edits.h"
#include "tensor/overlap.h"

static bool are_one_tensor(const cg_tensor *one, const cg_tensor *other) {
    if (!cg_tensors_have_one_shape(one, other) ||
        !cg_same_bytes(&one->device, &other->device, sizeof one->device))
        return false;
    const cg_view views[] = {cg_tensor_view(one, true), cg_tensor_view(other, true)};
    return cg_same_bytes(&views[0], &views[1], sizeof views[0]);
}

static cg_status check_batched(const cg_call_group *group) {
    if (!group->calls[0].geometry.batched)
        return CG_FAIL(CG_INVALID_VALUE,
                       "the convolution has no batch axis, but the norm beside it needs one");
    return CG_OK;
}

/* The name of what the norm reads in `memory`, or NULL. `linked` is the one of its tensors that a convolution
 * gives it. */
static const char *read_by(const cg_norm *norm, const cg_tensor *linked, const cg_tensor *memory) {
    const bool applies_sums = norm->pass == CG_NORM_BACKWARD_APPLY;
    const cg_tensor input = cg_operand_memory(
        &norm->input, &(cg_edits){sizeof(cg_edits), .storage = (cg_storage)norm->input_storage});
    const struct {
        const char *name;
        const cg_tensor *tensor;
    } parts[] = {{"input", linked == &norm->input ? NULL : &input},
                 {"grad_output", applies_sums && !linked ? &norm->grad_output : NULL},
                 {"residual", &norm->residual},
                 {"weight", &norm->weight},
                 {"bias", &norm->bias},
                 {"running_mean", &norm->running_mean},
                 {"running_var", &norm->running_var},
                 {"mean", &norm->mean},
                 {"invstd", &norm->invstd},
                 {"grad_weight", applies_sums ? &norm->grad_weight : NULL},
                 {"grad_bias", applies_sums ? &norm->grad_bias : NULL}};
    for (size_t i = 0; i < CG_COUNT_OF(parts); i++)
        if (parts[i].tensor && cg_tensors_overlap(parts[i].tensor, memory))
            return parts[i].name;
    const bool backward = applies_sums || linked == &norm->grad_output;
    return backward && cg_edits_overlap(norm->grad_output_edits, memory) ? "edits" : NULL;
}

static cg_status check_apart(const cg_call_group *group, const cg_norm *norm, const cg_tensor *linked) {
    for (int i = 0; i < group->count; i++) {
        const char *name = read_by(norm, linked, &group->calls[i].conv->result);
        if (name)
            return CG_FAIL(CG_INVALID_VALUE,
                           "out overlaps the norm's %s in memory, but must have memory of its own", name);
    }
    return CG_OK;
}

static const cg_tensor *source_of(const cg_conv *conv) {
    return conv->pass == CG_FORWARD ? &conv->input : &conv->grad_output;
}

static const cg_tensor *source_of_norm(const cg_norm_call *call) {
    return call->problem.backward ? &call->norm->grad_output : &call->norm->input;
}

/* Whether anything reads the map's result but as the image that the passes multiply. */
static bool is_read_otherwise(const cg_tensor *result, const cg_call_group *group,
                              const cg_norm_call *after) {
    bool read = after && read_by(after->norm, source_of_norm(after), result);
    for (const cg_call *call = group->calls; call < group->calls + group->count; call++)
        read = read || cg_conv_reads(call->conv, result, source_of(call->conv));
    return read;
}

cg_status cg_link_check_before(const cg_norm_call *before, const cg_call_group *group,
                               const cg_norm_call *after) {
    const cg_norm *norm = before->norm;
    if (norm->pass != CG_NORM_APPLY && norm->pass != CG_NORM_BACKWARD_APPLY)
        return CG_FAIL(CG_INVALID_VALUE,
                       "the norm before must be a CG_NORM_APPLY or a CG_NORM_BACKWARD_APPLY");
    if (group->count == 0)
        return CG_OK;
    if (!are_one_tensor(&norm->result, source_of(group->calls[0].conv)))
        return CG_FAIL(CG_INVALID_VALUE,
                       "the result of the norm before must be the very tensor that convs[0] reads");
    if (norm->result_is_scratch && is_read_otherwise(&norm->result, group, after))
        return CG_FAIL(CG_INVALID_VALUE,
                       "scratch overlaps a tensor that is read after the norm's map, but must not");
    CG_TRY(check_batched(group));
    return check_apart(group, norm, NULL);
}

cg_status cg_link_check_after(const cg_call_group *group, const cg_norm_call *after) {
    const bool backward = after->problem.backward;
    const cg_conv *conv = group->count > 0 ? group->calls[0].conv : NULL;
    if (!conv || !cg_pass_reads_weight(conv->pass))
        return CG_FAIL(CG_INVALID_VALUE,
                       "a norm follows, so convs[0] must give an output or an input's gradient");
    const cg_tensor *read = source_of_norm(after);
    if (!are_one_tensor(read, &conv->result))
        return CG_FAIL(CG_INVALID_VALUE,
                       "the norm's %s must be the very tensor that is the result of convs[0]",
                       backward ? "grad_output" : "input");
    CG_TRY(check_batched(group));
    return check_apart(group, after->norm, read);
}

/* ---- The map ---- */

static bool is_plain_map(const cg_norm_problem *problem) {
    const cg_view *views[] = CG_NORM_IMAGES_OF(problem);
    bool plain = problem->queue.device.kind == CG_DEVICE_CUDA && !problem->from_output &&
                 !problem->packed.storage && cg_operand_is_plain(&problem->dy) &&
                 problem->grad_residual.dtype == CG_ABSENT &&
                 !(problem->backward && problem->residual.dtype != CG_ABSENT);
    for (size_t i = 0; i < CG_COUNT_OF(views); i++)
        plain = plain && (views[i]->dtype == CG_ABSENT ||
                          (views[i]->dtype == problem->dtype && views[i]->alignment == CG_MAX_ALIGNMENT &&
                           cg_views_have_same_strides(views[i], &problem->result)));
    for (int i = 0; i < CG_NORM_VECTORS; i++)
        plain = plain && problem->vectors[i].dtype != CG_FLOAT64;
    return plain;
}

static bool has_edits(const cg_call_group *group) {
    bool edited = false;
    for (const cg_call *call = group->calls; call < group->calls + group->count; call++)
        edited =
            edited || call->conv->input_edits || call->conv->grad_output_edits || call->conv->weight_edits;
    return edited;
}

void cg_link_offer_map(const cg_norm_call *before, cg_call_group *group, const cg_norm_call *after) {
    const cg_norm_problem *problem = &before->problem;
    const cg_norm *norm = before->norm;
    if (before->idle || before->staged || group->count == 0 ||
        !cg_pass_reads_weight(group->calls[0].conv->pass) || !is_plain_map(problem) || has_edits(group) ||
        is_read_otherwise(&norm->result, group, after))
        return;
    group->calls[0].problem.prologue =
        (cg_prologue){problem,
                      problem->activation,
                      (uint8_t)(1 + (problem->backward || problem->residual.dtype != CG_ABSENT)),
                      (uint8_t)(group->count - (norm->result_is_scratch != 0)),
                      problem->backward,
                      cg_norm_is_in_place(problem)};
}

/* ---- The sums ---- */

static bool offer_gradient_sums(const cg_norm_call *after, cg_late_steps *late) {
    const cg_norm *norm = after->norm;
    const cg_norm_problem *problem = &after->problem;
    if (problem->from_output || norm->input_storage || problem->x.dtype == CG_ABSENT ||
        problem->residual.dtype != CG_ABSENT || problem->outer != problem->dtype || norm->grad_output_edits ||
        after->staged)
        return false;
    static const cg_norm_vector own[CG_LATE_VECTORS] = {CG_MEANS, CG_INVSTDS, CG_WEIGHTS, CG_BIASES};
    const cg_tensor *const vectors[CG_LATE_VECTORS] = {&norm->mean, &norm->invstd, &norm->weight,
                                                       &norm->bias};
    for (int i = 0; i < (problem->activation ? CG_LATE_VECTORS : 1); i++) {
        if (!cg_norm_has(problem, own[i]))
            continue;
        if (vectors[i]->dtype == CG_FLOAT64)
            return false;
        late->vectors[i] = cg_tensor_view(vectors[i], vectors[i]->rank > 1);
    }
    late->images[CG_LATE_NORM_INPUT] = cg_tensor_view(&norm->input, true);
    late->activation = problem->activation;
    late->slope = problem->activation == CG_ACT_LEAKY_RELU ? problem->slope : 0;
    return true;
}

void cg_link_offer_sums(cg_call_group *group, const cg_norm_call *after) {
    const cg_norm_problem *problem = &after->problem;
    const cg_norm_kernels *kernels = after->engine->norm;
    if (after->idle || !problem->sums || !kernels->takes_parts ||
        !kernels->takes_parts(problem, after->limit))
        return;
    cg_late_steps *late = &group->calls[0].problem.epilogue.late, offered = *late;
    offered.sums = problem->backward ? CG_EPILOGUE_GRADIENT_SUMS : CG_EPILOGUE_STATISTICS;
    offered.group = problem->group;
    if (!problem->backward || offer_gradient_sums(after, &offered))
        *late = offered;
}
