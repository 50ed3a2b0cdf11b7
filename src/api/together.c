/* The public calls that plan and run several passes together. */
#include "base/error.h"
#include "plan/group.h"

cg_status cg_plans_create(int32_t count, const cg_conv *const *convs, void *stream, cg_plan **plans) {
    cg_call_group self;
    CG_TRY(cg_group_begin(count, convs, false, plans, &self));
    return cg_group_plan(&self, stream, plans);
}

cg_status cg_plans_run(int32_t count, cg_plan *const *plans, const cg_conv *const *convs, void *workspace,
                       size_t workspace_bytes, void *stream) {
    if (!plans)
        return CG_FAIL(CG_INVALID_VALUE, "plans is NULL");
    cg_call_group self;
    CG_TRY(cg_group_check(count, convs, &self));
    for (int i = 0; i < count; i++)
        if (!plans[i])
            return CG_FAIL(CG_INVALID_VALUE, "plans[%d] is NULL", i);
    CG_TRY(cg_group_check_apart(&self));
    return cg_group_run(&self, plans, workspace, workspace_bytes, stream);
}

cg_status cg_plans_perform(int32_t count, const cg_conv *const *convs, cg_allocator allocate, void *context,
                           void *stream, cg_plan **plans) {
    cg_call_group self;
    CG_TRY(cg_group_begin(count, convs, true, plans, &self));
    CG_TRY(cg_group_plan(&self, stream, plans));
    const size_t bytes = cg_group_workspace(&self, plans);
    void *workspace = NULL;
    CG_TRY(cg_ask_allocator(allocate, context, bytes, &workspace));
    return cg_group_run(&self, plans, workspace, bytes, stream);
}
