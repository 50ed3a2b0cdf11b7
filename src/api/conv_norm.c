/* The public calls for a convolution and the norm that reads its result. The convolution's epilogue is given
 * the norm's sums, and its plan tells whether a kernel takes them. */
#include "base/error.h"
#include "base/integer.h"
#include "plan/group.h"
#include "plan/norm_call.h"
#include "tensor/edits.h"
#include "tensor/overlap.h"

typedef struct chain {
    cg_call_group group;
    cg_norm_call norm;
    size_t norm_at; /* in the workspace */
    size_t workspace;
} chain;

static cg_status check_link(const chain *self) {
    const bool backward = self->norm.problem.backward;
    const cg_conv *conv = self->group.count > 0 ? self->group.calls[0].conv : NULL;
    if (!conv || !cg_pass_reads_weight(conv->pass))
        return CG_FAIL(CG_INVALID_VALUE,
                       "a norm follows, so convs[0] must give an output or an input's gradient");
    const cg_tensor *read = backward ? &self->norm.norm->grad_output : &self->norm.norm->input;
    const cg_view own = cg_tensor_view(&conv->result, true), other = cg_tensor_view(read, true);
    if (!cg_tensors_have_one_shape(read, &conv->result) || !cg_same_bytes(&own, &other, sizeof own) ||
        !cg_same_bytes(&read->device, &conv->result.device, sizeof read->device))
        return CG_FAIL(CG_INVALID_VALUE,
                       "the norm's %s must be the very tensor that is the result of convs[0]",
                       backward ? "grad_output" : "input");
    if (!self->group.calls[0].geometry.batched)
        return CG_FAIL(CG_INVALID_VALUE,
                       "the convolution has no batch axis, but the norm after it needs one");
    return CG_OK;
}

/* The convolutions write first, so they would destroy what else the norm reads. */
static cg_status check_apart(const chain *self) {
    const cg_norm *norm = self->norm.norm;
    const cg_tensor input = cg_operand_memory(
        &norm->input, &(cg_edits){sizeof(cg_edits), .storage = (cg_storage)norm->input_storage});
    const struct {
        const char *name;
        const cg_tensor *tensor;
    } others[] = {{"input", self->norm.problem.backward ? &input : NULL},
                  {"residual", &norm->residual},
                  {"weight", &norm->weight},
                  {"bias", &norm->bias},
                  {"running_mean", &norm->running_mean},
                  {"running_var", &norm->running_var},
                  {"mean", &norm->mean},
                  {"invstd", &norm->invstd}};
    for (size_t i = 0; i < CG_COUNT_OF(others); i++)
        for (int j = 0; others[i].tensor && others[i].tensor->data && j < self->group.count; j++)
            if (cg_tensors_overlap(others[i].tensor, &self->group.calls[j].conv->result))
                return CG_FAIL(CG_INVALID_VALUE,
                               "out overlaps the norm's %s in memory, but must have memory of its own",
                               others[i].name);
    return CG_OK;
}

static bool offer_gradient_sums(const chain *self, cg_late_steps *late) {
    const cg_norm *norm = self->norm.norm;
    const cg_norm_problem *problem = &self->norm.problem;
    if (problem->from_output || norm->input_storage || problem->x.dtype == CG_ABSENT ||
        problem->residual.dtype != CG_ABSENT || problem->outer != problem->dtype || norm->grad_output_edits ||
        self->norm.staged)
        return false;
    static const cg_norm_vector own[CG_LATE_VECTORS] = {CG_MEANS, CG_INVSTDS, CG_WEIGHTS, CG_BIASES};
    const cg_tensor *const vectors[CG_LATE_VECTORS] = {&norm->mean, &norm->invstd, &norm->weight,
                                                       &norm->bias};
    for (int i = 0; i < (problem->activation ? CG_LATE_VECTORS : 1); i++) {
        if (!cg_norm_has(problem, own[i]))
            continue;
        if (vectors[i]->dtype == CG_FLOAT64)
            return false;
        late->vectors[i] = cg_tensor_view(vectors[i], false);
    }
    late->images[CG_LATE_NORM_INPUT] = cg_tensor_view(&norm->input, true);
    late->activation = problem->activation;
    late->slope = problem->activation == CG_ACT_LEAKY_RELU ? problem->slope : 0;
    return true;
}

static void offer_sums(chain *self) {
    const cg_norm_problem *problem = &self->norm.problem;
    const cg_norm_kernels *kernels = self->norm.engine->norm;
    if (self->norm.idle || !problem->sums || !kernels->takes_parts ||
        !kernels->takes_parts(problem, self->norm.limit))
        return;
    cg_late_steps *late = &self->group.calls[0].problem.epilogue.late, offered = *late;
    offered.sums = problem->backward ? CG_EPILOGUE_GRADIENT_SUMS : CG_EPILOGUE_STATISTICS;
    if (!problem->backward || offer_gradient_sums(self, &offered))
        *late = offered;
}

static cg_status plan_chain(int32_t count, const cg_conv *const *convs, const cg_norm *norm, bool runs_now,
                            void *stream, cg_plan **plans, chain *self) {
    CG_TRY(cg_group_begin(count, convs, runs_now, plans, &self->group));
    CG_TRY((runs_now ? cg_norm_call_check_run : cg_norm_call_check)(norm, stream, &self->norm));
    CG_TRY(check_link(self));
    CG_TRY(check_apart(self));
    offer_sums(self);
    for (int i = 0; !runs_now && i < count; i++)
        self->group.calls[i].site.unbound = "result"; /* so that nothing is timed */
    CG_TRY(cg_group_plan(&self->group, stream, plans));
    const int64_t parts = cg_route_parts(&plans[0]->ready);
    if (parts > 0)
        cg_norm_call_expect_parts(&self->norm, parts);
    self->norm_at = parts > 0 ? cg_plan_workspace(plans[0]) : 0;
    self->workspace = (size_t)cg_max((int64_t)cg_group_workspace(&self->group, plans),
                                     (int64_t)(self->norm_at + cg_norm_call_workspace(&self->norm)));
    return CG_OK;
}

cg_status cg_conv_norm_prepare(int32_t count, const cg_conv *const *convs, const cg_norm *norm, void *stream,
                               cg_plan **plans, cg_norm_plan *norm_plan) {
    chain self;
    CG_TRY(plan_chain(count, convs, norm, false, stream, plans, &self));
    if (!norm_plan)
        return CG_FAIL(CG_INVALID_VALUE, "norm_plan is NULL, but must point to where the plan goes");
    CG_TRY(cg_norm_call_prepare(&self.norm, norm_plan));
    norm_plan->workspace = self.workspace;
    return CG_OK;
}

cg_status cg_conv_norm_perform(int32_t count, const cg_conv *const *convs, const cg_norm *norm,
                               cg_allocator allocate, void *context, void *stream, cg_plan **plans) {
    chain self;
    void *workspace = NULL;
    CG_TRY(plan_chain(count, convs, norm, true, stream, plans, &self));
    CG_TRY(cg_ask_allocator(allocate, context, self.workspace, &workspace));
    CG_TRY(cg_group_run(&self.group, plans, workspace, self.workspace, stream));
    if (!self.norm.problem.parts)
        return cg_norm_call_run(&self.norm, workspace);
    self.norm.problem.partial_sums = cg_align_workspace(workspace) + plans[0]->request.reserved;
    return cg_norm_call_run(&self.norm, (char *)workspace + self.norm_at);
}
