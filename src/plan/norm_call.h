/* One call of a norm: its checks, its engine, the staging of grad_output where that pays, and its run. */
#ifndef CG_PLAN_NORM_CALL_H
#define CG_PLAN_NORM_CALL_H

#include "norm/check.h"
#include "plan/family.h"

typedef struct cg_norm_call {
    const cg_norm *norm;
    cg_norm widened;
    cg_site site;
    cg_norm_problem problem;
    const cg_backend *backend;
    const cg_engine_info *engine;
    cg_selection selected[CG_C + 1]; /* of grad_output's samples and channels */
    bool idle, staged;
    bool in_place; /* as the caller sees it, whatever is staged */
    cg_copy staging;
    cg_packing saved[CG_SAVED];
    bool saves_apart;           /* in sweeps of their own */
    size_t limit, staged_bytes; /* the engine's share of the workspace, and what comes before it */
    size_t unpacked_bytes; /* of an input that the engine does not read packed, which comes first of all */
    size_t workspace;      /* once aligned */
} cg_norm_call;

cg_status cg_norm_call_check(const cg_norm *norm, void *stream, cg_norm_call *self);

/* The same, and that it has the data to run. */
cg_status cg_norm_call_check_run(const cg_norm *norm, void *stream, cg_norm_call *self);

/* Has it start from so many parts of each channel's sums, in place of its first sweep. */
void cg_norm_call_expect_parts(cg_norm_call *self, int64_t parts);

size_t cg_norm_call_workspace(const cg_norm_call *self);
cg_status cg_norm_call_prepare(cg_norm_call *self, cg_norm_plan *plan);
cg_status cg_norm_call_run(cg_norm_call *self, char *workspace);

/* In a workspace from the backend. */
cg_status cg_norm_call_run_allocating(cg_norm_call *self);

#endif
