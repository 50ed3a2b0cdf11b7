/* A route made ready to run. */
#ifndef CG_PLAN_EXECUTE_H
#define CG_PLAN_EXECUTE_H

#include "plan/route.h"

/* The family's state for one kind of slice. */
typedef struct cg_step cg_step;

typedef struct cg_prepared_route {
    cg_route route; /* without a family if the problem is empty or has no terms */
    cg_step *steps;
    int64_t workspace;    /* once aligned */
    double timed_seconds; /* 0 unless it was chosen by timing */
    char description[CG_FAMILY_NAME_BYTES + CG_DETAIL_BYTES + 96];
} cg_prepared_route;

/* `route` is NULL for a problem that is empty or has no terms. Holds nothing after a failure. */
cg_status cg_route_prepare(const cg_request *request, const cg_route *route, int variant,
                           cg_prepared_route *ready);
void cg_route_release(cg_prepared_route *ready);

/* Of each channel's sums that a run leaves for a norm; 0 if it takes none. */
int64_t cg_route_parts(const cg_prepared_route *ready);

cg_status cg_route_run(const cg_prepared_route *ready, const cg_problem *problem, char *workspace,
                       void *stream);

#endif
