#include "plan/plan.h"

#include "base/error.h"
#include "base/integer.h"
#include "plan/choose.h"
#include "plan/gathering.h"
#include "plan/registry.h"

#include <stdlib.h>

static cg_status build_plan(const cg_request *request, const cg_call *call, void *stream, cg_plan **plan) {
    cg_plan *built = malloc(sizeof *built);
    if (!built)
        return CG_FAIL(CG_OUT_OF_MEMORY, "no host memory for a plan");
    built->request = *request;
    const cg_status status = cg_choose(request, call, stream, &built->ready);
    if (status != CG_OK) {
        free(built);
        return status;
    }
    cg_advise(request, &built->ready.route, &built->advice);
    *plan = cg_plan_cache_add(built);
    return CG_OK;
}

void cg_request_of(const cg_call *call, cg_request *request) {
    const cg_conv *conv = call->conv;
    const int64_t limit =
        conv->workspace_limit > CG_MAX_ELEMENTS ? CG_MAX_ELEMENTS : (int64_t)conv->workspace_limit;
    const int64_t reserved = call->shared_bytes + call->weight_bytes;
    /* Timing could pick another order of summation in another process. */
    *request = (cg_request){call->problem,
                            cg_current_overrides(),
                            cg_max(limit - CG_WORKSPACE_SLACK - reserved, 0),
                            reserved,
                            conv->engine,
                            (int16_t)(conv->benchmark && !conv->deterministic && !reserved)};
    cg_problem_strip(&request->problem);
}

cg_plan *cg_plan_without_timing(const cg_call *call, void *stream, cg_request *request) {
    request->provisional = cg_is_provisional(request, call, stream);
    return request->provisional ? cg_plan_cache_find(request) : NULL;
}

cg_status cg_plan_call(cg_call *call, void *stream, cg_plan **plan) {
    const cg_backend *backend = cg_backend_of(call->problem.device);
    call->problem.threads = backend->threads(call->conv->threads);
    cg_request request;
    cg_request_of(call, &request);
    *plan = cg_plan_cache_find(&request);
    if (*plan)
        return CG_OK;

    CG_TRY(backend->enter(call->problem.device.index));
    *plan = cg_plan_without_timing(call, stream, &request);
    const cg_status status = *plan ? CG_OK : build_plan(&request, call, stream, plan);
    backend->leave();
    return status;
}

static size_t aligned_workspace(const cg_plan *plan) {
    return (size_t)(plan->request.reserved + plan->ready.workspace);
}

size_t cg_plan_workspace(const cg_plan *plan) {
    return plan && aligned_workspace(plan) > 0 ? aligned_workspace(plan) + CG_WORKSPACE_SLACK : 0;
}

/* Neutral numbers leave no coefficients, but a plan made for other numbers runs those too. */
static void restore_numbers(const cg_operand *planned, cg_operand *operand) {
    for (int i = 0; i < CG_COEFFICIENTS; i++)
        if (planned->coefficients[i].kind == CG_COEFFICIENT_NUMBER &&
            operand->coefficients[i].kind == CG_COEFFICIENT_NONE)
            operand->coefficients[i] =
                (cg_coefficient){.kind = CG_COEFFICIENT_NUMBER, .number = CG_NEUTRAL(i)};
}

cg_status cg_plan_match(const cg_plan *plan, cg_call *call) {
    CG_TRY(cg_site_check_bound(&call->site));
    cg_problem planned = plan->request.problem, *problem = &call->problem;
    cg_view *planned_views[CG_PROBLEM_VIEWS], *views[CG_PROBLEM_VIEWS];
    cg_problem_views(&planned, planned_views);
    cg_problem_views(problem, views);
    bool aligned = true;
    for (int i = 0; i < CG_PROBLEM_VIEWS; i++) {
        aligned = aligned && views[i]->alignment >= planned_views[i]->alignment;
        views[i]->alignment = planned_views[i]->alignment;
    }
    problem->threads = planned.threads;
    problem->relu_output_is_x &= planned.relu_output_is_x;
    restore_numbers(&planned.x, &problem->x);
    restore_numbers(&planned.y, &problem->y);
    cg_problem stripped = *problem;
    cg_problem_strip(&stripped);
    if (!cg_same_bytes(&stripped, &planned, sizeof planned) ||
        plan->request.reserved != call->shared_bytes + call->weight_bytes)
        return CG_FAIL(CG_INVALID_VALUE,
                       "conv differs from the call that plan was made for in its pass, types, "
                       "shapes, strides, geometry, edits or options; make a plan for it");
    if (!aligned)
        return CG_FAIL(CG_INVALID_VALUE,
                       "a tensor of conv is less aligned than in the call that plan was made "
                       "for (NULL counted as 16 bytes); make a plan with these pointers");
    return CG_OK;
}

static cg_status run_entered(const cg_plan *plan, const cg_call *call, char *workspace, void *stream) {
    workspace = cg_align_workspace(workspace);
    if (!plan->request.reserved)
        return cg_route_run(&plan->ready, &call->problem, workspace, stream);
    cg_problem problem = call->problem;
    if (call->shared_bytes)
        cg_grad_output_of(call->conv, &problem)->view.data = workspace;
    const cg_queue queue = cg_queue_for(&problem, stream, false);
    if (call->weight_bytes)
        problem.w.data = workspace + call->shared_bytes;
    if (call->weight_bytes && cg_pass_reads_weight(call->conv->pass))
        CG_TRY(cg_backend_of(queue.device)
                   ->copy(&queue, &(cg_copy){problem.w, call->weight,
                                             .gather = {cg_gathering_list(call, workspace)}}));
    CG_TRY(cg_route_run(&plan->ready, &problem, workspace + plan->request.reserved, stream));
    return cg_call_gathers(call) ? cg_gathering_finish(call, &problem, &queue, workspace) : CG_OK;
}

cg_status cg_plan_check_workspace(const cg_plan *plan, const void *workspace, size_t workspace_bytes) {
    const size_t given = workspace ? workspace_bytes : 0, needed = cg_plan_workspace(plan);
    if (given < needed)
        return CG_FAIL(CG_INVALID_VALUE, "workspace has %zu bytes, but the plan needs %zu", given, needed);
    return CG_OK;
}

cg_status cg_plan_run_matched(const cg_plan *plan, const cg_call *call, void *workspace, void *stream) {
    const cg_backend *backend = cg_backend_of(call->problem.device);
    CG_TRY(backend->enter(call->problem.device.index));
    const cg_status status = run_entered(plan, call, aligned_workspace(plan) ? workspace : NULL, stream);
    backend->leave();
    return status;
}

cg_status cg_ask_allocator(cg_allocator allocate, void *context, size_t bytes, void **workspace) {
    if (!allocate)
        return CG_FAIL(CG_INVALID_VALUE, "allocate is NULL, but must be a function");
    if (!allocate(bytes, workspace, context) || (bytes > 0 && !*workspace))
        return CG_FAIL(CG_OUT_OF_MEMORY, "allocate gave no workspace of %zu bytes", bytes);
    return CG_OK;
}

cg_status cg_plan_run_allocating(const cg_plan *plan, cg_call *call, void *stream) {
    CG_TRY(cg_plan_match(plan, call));
    const cg_backend *backend = cg_backend_of(call->problem.device);
    const cg_queue queue = cg_queue_for(&call->problem, stream, false);
    const size_t bytes = aligned_workspace(plan);
    void *workspace = NULL;
    CG_TRY(backend->enter(queue.device.index));
    cg_status status = bytes > 0 ? backend->allocate(&queue, bytes, &workspace) : CG_OK;
    if (status == CG_OK)
        status = run_entered(plan, call, workspace, stream);
    if (workspace)
        backend->deallocate(&queue, workspace);
    backend->leave();
    return status;
}
