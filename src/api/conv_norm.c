/* The public calls for a convolution between two norms. */
#include "base/error.h"
#include "base/integer.h"
#include "plan/group.h"
#include "plan/links.h"

typedef struct chain {
    cg_call_group group;
    cg_norm_call before, after;
    bool has_after;
    bool maps_apart; /* `before` has yet to run, and no kernel of the group applies it */
    size_t after_at; /* in the workspace */
    size_t workspace;
} chain;

static cg_status check_chain(const cg_norm *before, int32_t count, const cg_conv *const *convs,
                             const cg_norm *after, bool runs_now, void *stream, cg_plan **plans,
                             chain *self) {
    cg_status (*const check)(const cg_norm *, void *, cg_norm_call *) =
        runs_now ? cg_norm_call_check_run : cg_norm_call_check;
    CG_TRY(cg_group_begin(count, convs, runs_now, plans, &self->group));
    self->has_after = after != NULL;
    self->maps_apart = before != NULL;
    if (after) {
        CG_TRY(check(after, stream, &self->after));
        CG_TRY(cg_link_check_after(&self->group, &self->after));
        cg_link_offer_sums(&self->group, &self->after);
    }
    if (before) {
        CG_TRY(check(before, stream, &self->before));
        CG_TRY(cg_link_check_before(&self->before, &self->group, after ? &self->after : NULL));
        cg_link_offer_map(&self->before, &self->group, after ? &self->after : NULL);
    }
    return CG_OK;
}

static cg_status plan_untimed(cg_call_group *group, void *stream, cg_plan **plans) {
    const char *unbound[CG_MAX_TOGETHER] = {0};
    for (int i = 0; i < group->count; i++) {
        unbound[i] = group->calls[i].site.unbound;
        group->calls[i].site.unbound = "result";
    }
    const cg_status status = cg_group_plan(group, stream, plans);
    for (int i = 0; i < group->count; i++)
        group->calls[i].site.unbound = unbound[i];
    return status;
}

static bool applies_map(const cg_call_group *group, cg_plan *const *plans) {
    return group->count > 0 && cg_plan_applies_prologue(plans[0]);
}

static void withdraw_map(cg_call_group *group, cg_plan **plans) {
    for (int i = 0; i < group->count; i++) {
        cg_plan_destroy(plans[i]);
        plans[i] = NULL;
    }
    group->calls[0].problem.prologue = (cg_prologue){0};
}

/* A plan that applies the map shares no workspace with the others, though each was fitted to the whole limit.
 */
static cg_status plan_within_limit(cg_call_group *group, void *stream, cg_plan **plans) {
    CG_TRY(plan_untimed(group, stream, plans));
    size_t limit = 0;
    for (const cg_call *call = group->calls; call < group->calls + group->count; call++)
        limit = call->conv->workspace_limit > limit ? call->conv->workspace_limit : limit;
    if (!applies_map(group, plans) || cg_group_workspace(group, plans) <= limit)
        return CG_OK;
    withdraw_map(group, plans);
    return plan_untimed(group, stream, plans);
}

static void lay_out_workspace(chain *self, cg_plan *const *plans) {
    self->maps_apart = self->maps_apart && !applies_map(&self->group, plans);
    const int64_t parts = self->has_after ? cg_route_parts(&plans[0]->ready) : 0;
    if (parts > 0)
        cg_norm_call_expect_parts(&self->after, parts);
    self->after_at = parts > 0 ? cg_plan_workspace(plans[0]) : 0;
    const size_t before = self->maps_apart ? cg_norm_call_workspace(&self->before) : 0,
                 after = self->has_after ? self->after_at + cg_norm_call_workspace(&self->after) : 0;
    self->workspace = (size_t)cg_max((int64_t)cg_group_workspace(&self->group, plans),
                                     cg_max((int64_t)before, (int64_t)after));
}

cg_status cg_conv_norm_prepare(const cg_norm *before, int32_t count, const cg_conv *const *convs,
                               const cg_norm *after, void *stream, cg_plan **plans, cg_norm_plan *norm_plan) {
    chain self;
    CG_TRY(check_chain(before, count, convs, after, false, stream, plans, &self));
    if (!norm_plan)
        return CG_FAIL(CG_INVALID_VALUE, "norm_plan is NULL, but must point to where the plan goes");
    CG_TRY(plan_within_limit(&self.group, stream, plans));
    lay_out_workspace(&self, plans);
    if (self.maps_apart)
        CG_TRY(cg_norm_call_prepare(&self.before, norm_plan));
    *norm_plan = (cg_norm_plan){.kernel = "nothing"};
    if (after)
        CG_TRY(cg_norm_call_prepare(&self.after, norm_plan));
    norm_plan->workspace = self.workspace;
    return CG_OK;
}

static bool awaits_timing(const cg_call_group *group, cg_plan *const *plans) {
    bool waits = false;
    for (int i = 0; i < group->count; i++)
        waits = waits || (plans[i]->request.provisional && !cg_plan_applies_prologue(plans[i]));
    return waits;
}

/* Timing needs values in the operand, so the norm runs at once. But the call may still be refused, and a norm
 * that works in place could not run again. There, the values that it will replace serve. */
static cg_status plan_timed(chain *self, void *stream, cg_plan **plans) {
    self->maps_apart = self->before.in_place;
    if (!self->maps_apart)
        CG_TRY(cg_norm_call_run_allocating(&self->before));
    return cg_group_plan(&self->group, stream, plans);
}

static cg_status plan_after_map(chain *self, void *stream, cg_plan **plans) {
    cg_call_group *group = &self->group;
    for (int i = 0; i < group->count; i++)
        CG_TRY(cg_site_check_bound(&group->calls[i].site));
    CG_TRY(plan_within_limit(group, stream, plans));
    if (!awaits_timing(group, plans))
        return CG_OK;
    withdraw_map(group, plans);
    CG_TRY(plan_untimed(group, stream, plans)); /* which finds what an earlier call has timed */
    if (!awaits_timing(group, plans))
        return CG_OK;
    withdraw_map(group, plans);
    return plan_timed(self, stream, plans);
}

cg_status cg_conv_norm_perform(const cg_norm *before, int32_t count, const cg_conv *const *convs,
                               const cg_norm *after, cg_allocator allocate, void *context, void *stream,
                               cg_plan **plans) {
    chain self;
    void *workspace = NULL;
    CG_TRY(check_chain(before, count, convs, after, true, stream, plans, &self));
    CG_TRY(before && allocate ? plan_after_map(&self, stream, plans)
                              : cg_group_plan(&self.group, stream, plans));
    lay_out_workspace(&self, plans);
    CG_TRY(cg_ask_allocator(allocate, context, self.workspace, &workspace));
    if (self.maps_apart)
        CG_TRY(cg_norm_call_run(&self.before, workspace));
    CG_TRY(cg_group_run(&self.group, plans, workspace, self.workspace, stream));
    if (!after)
        return CG_OK;
    if (!self.after.problem.parts)
        return cg_norm_call_run(&self.after, workspace);
    self.after.problem.partial_sums = cg_align_workspace(workspace) + plans[0]->request.reserved;
    return cg_norm_call_run(&self.after, (char *)workspace + self.after_at);
}
