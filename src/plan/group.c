#include "plan/group.h"

#include "base/error.h"
#include "plan/shared_copy.h"
#include "tensor/edits.h"
#include "tensor/overlap.h"

static bool operand_overlaps(const cg_tensor *operand, const cg_edits *edits, const cg_tensor *other,
                             const cg_tensor *ignored) {
    if (!edits)
        return operand != ignored && cg_tensors_overlap(operand, other);
    const cg_tensor memory = cg_operand_memory(operand, edits);
    return (operand != ignored && cg_tensors_overlap(&memory, other)) || cg_edits_overlap(edits, other);
}

bool cg_conv_reads(const cg_conv *conv, const cg_tensor *memory, const cg_tensor *ignored) {
    const cg_pass pass = conv->pass;
    return (cg_pass_reads_input(pass) &&
            operand_overlaps(&conv->input, conv->input_edits, memory, ignored)) ||
           (cg_pass_reads_weight(pass) &&
            operand_overlaps(&conv->weight, conv->weight_edits, memory, ignored)) ||
           (cg_pass_reads_grad_output(pass) &&
            operand_overlaps(&conv->grad_output, conv->grad_output_edits, memory, ignored)) ||
           (pass == CG_FORWARD && cg_tensors_overlap(memory, &conv->bias)) ||
           cg_tensors_overlap(memory, &conv->residual) || cg_tensors_overlap(memory, &conv->relu_output);
}

static bool spoils(const cg_tensor *result, const cg_conv *other) {
    return cg_tensors_overlap(result, &other->result) || cg_conv_reads(other, result, NULL);
}

cg_status cg_group_check(int32_t count, const cg_conv *const *convs, cg_call_group *self) {
    if (count < 0 || count > CG_MAX_TOGETHER)
        return CG_FAIL(CG_INVALID_VALUE, "count is %d, but must be from 0 to %d", count, CG_MAX_TOGETHER);
    if (!convs)
        return CG_FAIL(CG_INVALID_VALUE, "convs is NULL");
    self->count = count;
    for (int i = 0; i < count; i++)
        CG_TRY(cg_call_check(convs[i], &self->calls[i]));
    cg_shared_copy_find(self);
    return CG_OK;
}

cg_status cg_group_check_apart(const cg_call_group *self) {
    for (int i = 0; i < self->count; i++)
        for (int other = 0; other < self->count; other++)
            if (other != i && spoils(&self->calls[i].conv->result, self->calls[other].conv))
                return CG_FAIL(
                    CG_INVALID_VALUE,
                    "the result of convs[%d] overlaps a tensor of convs[%d], but must have memory of "
                    "its own",
                    i, other);
    return CG_OK;
}

cg_status cg_group_begin(int32_t count, const cg_conv *const *convs, bool runs_now, cg_plan **plans,
                         cg_call_group *self) {
    if (!plans)
        return CG_FAIL(CG_INVALID_VALUE, "plans is NULL, but must point to where the plans go");
    for (int i = 0; i < count && count <= CG_MAX_TOGETHER; i++)
        plans[i] = NULL;
    CG_TRY(cg_group_check(count, convs, self));
    for (int i = 0; i < count; i++)
        self->calls[i].runs_now = runs_now;
    return runs_now ? cg_group_check_apart(self) : CG_OK;
}

cg_status cg_group_plan(cg_call_group *self, void *stream, cg_plan **plans) {
    cg_status status = cg_fused_plan(self, stream, plans);
    for (int i = 0; i < self->count && status == CG_OK; i++)
        status = plans[i] ? CG_OK : cg_plan_call(&self->calls[i], stream, &plans[i]);
    if (status == CG_OK && self->count > 0 && !self->calls[0].runs_now)
        status = cg_shared_copy_make(self, NULL, stream, true);
    for (int i = 0; i < self->count && status != CG_OK; i++) {
        cg_plan_destroy(plans[i]);
        plans[i] = NULL;
    }
    return status;
}

/* A plan that applies a prologue runs first, so the others leave its workspace alone. */
static size_t workspace_at(cg_plan *const *plans, int i) {
    return plans[i] != plans[0] && cg_plan_applies_prologue(plans[0]) ? cg_plan_workspace(plans[0]) : 0;
}

size_t cg_group_workspace(const cg_call_group *self, cg_plan *const *plans) {
    size_t bytes = 0;
    for (int i = 0; i < self->count; i++) {
        const size_t end = workspace_at(plans, i) + cg_plan_workspace(plans[i]);
        bytes = end > bytes ? end : bytes;
    }
    return bytes;
}

enum { WRITES_OPERAND, PLAIN, LEAVES_SUMS, ROUNDS };

static int round_of(const cg_plan *plan) {
    if (cg_plan_applies_prologue(plan))
        return WRITES_OPERAND;
    return plan->request.problem.epilogue.late.sums ? LEAVES_SUMS : PLAIN;
}

cg_status cg_group_run(cg_call_group *self, cg_plan *const *plans, void *workspace, size_t workspace_bytes,
                       void *stream) {
    unsigned followers = 0;
    CG_TRY(cg_fused_attach(self, plans, &followers));
    for (int i = 0; i < self->count; i++) {
        if (!cg_set_has(followers, i))
            CG_TRY(cg_plan_match(plans[i], &self->calls[i]));
        CG_TRY(cg_plan_check_workspace(plans[i], workspace, workspace_bytes));
    }
    CG_TRY(cg_shared_copy_make(self, workspace, stream, false));
    for (int round = 0; round < ROUNDS; round++)
        for (int i = 0; i < self->count; i++)
            if (!cg_set_has(followers, i) && round_of(plans[i]) == round)
                CG_TRY(cg_plan_run_matched(plans[i], &self->calls[i],
                                           workspace ? (char *)workspace + workspace_at(plans, i) : NULL,
                                           stream));
    return CG_OK;
}
