/* The ways to solve a problem: a family, and the slicing and staging that bring the problem within its reach.
 */
#ifndef CG_PLAN_ROUTE_H
#define CG_PLAN_ROUTE_H

#include "base/override.h"
#include "plan/channel_slice.h"
#include "plan/family.h"
#include "plan/staging.h"

/* Everything that a plan depends on. Free of padding, like the problem. */
typedef struct cg_request {
    cg_problem problem; /* stripped */
    cg_overrides overrides;
    int64_t limit;    /* workspace bytes, once aligned */
    int64_t reserved; /* those that come before them, for the call's edited copies */
    cg_engine engine;
    int16_t benchmark;
    int16_t provisional; /* it calls for timing, which cannot be done now */
} cg_request;

typedef struct cg_route {
    cg_engine engine;
    const cg_family *family;
    cg_channel_slicing channel_slicing;
    cg_slicing slicing; /* of the problem, or of each channel slice */
    unsigned staging;
    int64_t limit; /* at most the request's; the channel slices' norms come on top */
    double seconds;
    bool offers_whole_limit; /* its copies must leave the family all the workspace that it would like */
    bool crowded;            /* its copies take most of the limit, and its family most of the rest */
    bool transposes_slowly;  /* as in cg_estimate */
    bool prologue_apart;     /* its family never sees the prologue, whose norm must have run */
    unsigned late_apart;     /* nor these of the late steps: none, CG_EPILOGUE_SUMS or CG_EPILOGUE_LATE */
    double sums_seconds;     /* the part of `seconds` that the norm then spends on its own sums */
} cg_route;

/* Whether sums that are not finite must be recomputed after the family. */
static inline bool cg_route_recomputes(const cg_route *route, const cg_problem *problem) {
    return route->family->keeps_nan && cg_problem_has_selections(problem);
}

enum { CG_MAX_ROUTES = 32 };

typedef struct cg_routes {
    int count;
    cg_route list[CG_MAX_ROUTES]; /* fastest forecast first */
} cg_routes;

/* Finds at least one route, or fails. Compiles nothing, so a route may yet fail to be prepared. */
cg_status cg_routes_find(const cg_request *request, cg_routes *routes);

/* Adds one engine's routes, even if its library is missing. */
void cg_routes_add_engine(const cg_request *request, const cg_engine_info *engine, cg_routes *routes);

static inline cg_queue cg_queue_for(const cg_problem *problem, void *stream, bool dry_run) {
    return (cg_queue){problem->device, problem->threads, dry_run, stream};
}

#endif
