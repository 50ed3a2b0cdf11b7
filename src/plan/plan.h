/* The steps of planning and running one checked call. */
#ifndef CG_PLAN_PLAN_H
#define CG_PLAN_PLAN_H

#include "conv/call.h"
#include "plan/cache.h"

void cg_request_of(const cg_call *call, cg_request *request);

/* If the request's timing cannot be done now, makes it provisional, and gives the cached plan for that, if
 * any. The device has been entered. */
cg_plan *cg_plan_without_timing(const cg_call *call, void *stream, cg_request *request);

/* A reference to the call's plan, from the cache or new. */
cg_status cg_plan_call(cg_call *call, void *stream, cg_plan **plan);

static inline bool cg_plan_applies_prologue(const cg_plan *plan) {
    return plan->request.problem.prologue.images && !plan->ready.route.prologue_apart;
}

/* Makes the call's problem the planned one with pointers, if that is all that differs. */
cg_status cg_plan_match(const cg_plan *plan, cg_call *call);

cg_status cg_plan_check_workspace(const cg_plan *plan, const void *workspace, size_t workspace_bytes);

/* Once the last two have succeeded. */
cg_status cg_plan_run_matched(const cg_plan *plan, const cg_call *call, void *workspace, void *stream);

/* Matches the call, and runs it in a workspace from the backend. */
cg_status cg_plan_run_allocating(const cg_plan *plan, cg_call *call, void *stream);

/* A workspace from the caller. */
cg_status cg_ask_allocator(cg_allocator allocate, void *context, size_t bytes, void **workspace);

#endif
