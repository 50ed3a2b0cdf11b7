/* The steps of planning and running several calls together. */
#ifndef CG_PLAN_GROUP_H
#define CG_PLAN_GROUP_H

#include "plan/fused.h"

cg_status cg_group_check(int32_t count, const cg_conv *const *convs, cg_call_group *self);

/* That no result overlaps a tensor of another call. */
cg_status cg_group_check_apart(const cg_call_group *self);

/* The checks before planning. It clears `plans`. */
cg_status cg_group_begin(int32_t count, const cg_conv *const *convs, bool runs_now, cg_plan **plans,
                         cg_call_group *self);

/* After a failure all of `plans` are NULL. */
cg_status cg_group_plan(cg_call_group *self, void *stream, cg_plan **plans);

size_t cg_group_workspace(const cg_call_group *self, cg_plan *const *plans);

/* The sums of an epilogue stay at the start of the workspace. */
cg_status cg_group_run(cg_call_group *self, cg_plan *const *plans, void *workspace, size_t workspace_bytes,
                       void *stream);

/* Whether a checked call reads any of `memory`, other than as its operand `ignored`, which may be NULL. */
bool cg_conv_reads(const cg_conv *conv, const cg_tensor *memory, const cg_tensor *ignored);

#endif
