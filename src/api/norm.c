/* The public calls of the norms. */
#include "base/error.h"
#include "plan/norm_call.h"
#include "plan/plan.h"

cg_status cg_norm_prepare(const cg_norm *norm, cg_norm_plan *plan) {
    if (!plan)
        return CG_FAIL(CG_INVALID_VALUE, "plan is NULL, but must point to where the plan goes");
    cg_norm_call self;
    CG_TRY(cg_norm_call_check(norm, NULL, &self));
    return cg_norm_call_prepare(&self, plan);
}

cg_status cg_norm_run_in(const cg_norm *norm, void *workspace, size_t workspace_bytes, void *stream) {
    cg_norm_call self;
    CG_TRY(cg_norm_call_check_run(norm, stream, &self));
    const size_t given = workspace ? workspace_bytes : 0, needed = cg_norm_call_workspace(&self);
    if (given < needed)
        return CG_FAIL(CG_INVALID_VALUE, "workspace has %zu bytes, but the call needs %zu", given, needed);
    return cg_norm_call_run(&self, workspace);
}

cg_status cg_norm_perform(const cg_norm *norm, cg_allocator allocate, void *context, void *stream) {
    cg_norm_call self;
    void *workspace = NULL;
    CG_TRY(cg_norm_call_check_run(norm, stream, &self));
    CG_TRY(cg_ask_allocator(allocate, context, cg_norm_call_workspace(&self), &workspace));
    return cg_norm_call_run(&self, workspace);
}

cg_status cg_norm_run(const cg_norm *norm, void *stream) {
    cg_norm_call self;
    CG_TRY(cg_norm_call_check_run(norm, stream, &self));
    return cg_norm_call_run_allocating(&self);
}
