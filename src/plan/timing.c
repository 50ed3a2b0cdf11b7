#include "plan/timing.h"

#include "base/error.h"
#include "base/integer.h"
#include "plan/registry.h"

#include <math.h>

enum { TIMED_RUNS = 3, MAX_RESULTS = 3 };

/* Under `benchmark`, a route forecast to be this much slower than the fastest so far is not worth timing. */
#define HOPELESS_RATIO 2.5

bool cg_can_time(const cg_request *request, const cg_call *call, void *stream) {
    if (call->site.unbound || request->reserved ||
        !(request->benchmark || (call->runs_now && !call->problem.accumulate)))
        return false;
    const cg_queue queue = cg_queue_for(&call->problem, stream, false);
    const cg_backend *backend = cg_backend_of(queue.device);
    return !backend->is_capturing || !backend->is_capturing(&queue);
}

typedef struct trial {
    cg_problem problem;
    cg_queue queue;
    const cg_prepared_route *ready;
    void *workspace;
} trial;

static cg_status run_trial(void *argument) {
    const trial *t = argument;
    return cg_route_run(t->ready, &t->problem, t->workspace, t->queue.stream);
}

/* Infinite if the prepared route cannot run. One far slower than `to_beat` is not repeated. */
static double measure(trial *t, const cg_prepared_route *ready, double to_beat) {
    const cg_backend *backend = cg_backend_of(t->queue.device);
    t->ready = ready;
    if (backend->allocate(&t->queue, (size_t)cg_max(ready->workspace, 1), &t->workspace) != CG_OK)
        return INFINITY;
    double best = INFINITY, seconds = 0;
    bool ran = run_trial(t) == CG_OK; /* warms up */
    for (int run = 0; ran && run < TIMED_RUNS && seconds <= 2 * to_beat; run++) {
        ran = backend->time(&t->queue, run_trial, t, &seconds) == CG_OK;
        best = fmin(best, seconds);
    }
    backend->deallocate(&t->queue, t->workspace);
    return ran ? best : INFINITY;
}

/* Moves a result into scratch memory, with the same strides. The last axis is that of the samples. */
static cg_status redirect(const trial *t, cg_view *result, const int64_t shape[CG_AXES + 1], void **scratch) {
    int64_t strides[CG_AXES + 1] = {[CG_AXES] = t->problem.sample_stride};
    memcpy(strides, result->strides, sizeof result->strides);
    const int64_t element = cg_dtype_bytes(result->dtype);
    int64_t below = 0, above = element;
    for (int axis = 0; axis <= CG_AXES; axis++)
        *(strides[axis] < 0 ? &below : &above) += (shape[axis] - 1) * cg_abs(strides[axis]) * element;
    below = cg_round_up(below, CG_MAX_ALIGNMENT);
    CG_TRY(cg_backend_of(t->queue.device)->allocate(&t->queue, (size_t)(below + above), scratch));
    result->data = (char *)*scratch + below;
    return CG_OK;
}

/* The problem's own, and its fused gradients'. What is compact has none. */
static cg_status redirect_results(trial *t, void *scratch[MAX_RESULTS]) {
    cg_problem *problem = &t->problem;
    cg_view *results[MAX_RESULTS] = {(cg_view *)cg_problem_result(problem), &problem->fused.x,
                                     &problem->fused.bias};
    for (int i = 0; i < MAX_RESULTS; i++) {
        int64_t shape[CG_AXES + 1] = {[CG_AXES] = problem->y.view.shape[CG_N]};
        memcpy(shape, results[i]->shape, sizeof results[i]->shape);
        if (problem->compact_rows)
            shape[0] = problem->y.selections[CG_C].count;
        if (problem->compact_columns)
            shape[1] = problem->x.selections[CG_C].count;
        if (results[i]->dtype != CG_ABSENT)
            CG_TRY(redirect(t, results[i], shape, &scratch[i]));
    }
    return CG_OK;
}

bool cg_time_candidates(const cg_request *request, const cg_candidates *candidates, const cg_problem *problem,
                        void *stream, cg_prepared_route *ready, cg_winner *winner) {
    trial t = {*problem, cg_queue_for(problem, stream, false)};
    void *scratch[MAX_RESULTS] = {0};
    const bool has_results = !request->benchmark || redirect_results(&t, scratch) == CG_OK;
    bool complete = has_results;
    *ready = (cg_prepared_route){0};
    *winner = (cg_winner){.seconds = INFINITY};
    for (int i = 0; has_results && i < candidates->routes.count; i++) {
        const cg_route *route = &candidates->routes.list[i];
        if (request->benchmark && route->seconds >= HOPELESS_RATIO * winner->seconds)
            break;
        cg_status status = CG_OK;
        for (int variant = 0; status == CG_OK && variant < candidates->variants[i]; variant++) {
            cg_prepared_route tried;
            status = cg_route_prepare(request, route, variant, &tried);
            const double seconds =
                status == CG_OK ? measure(&t, &tried, winner->seconds) + route->sums_seconds : INFINITY;
            complete = complete && (isfinite(seconds) || status == CG_UNSUPPORTED);
            cg_route_release(seconds < winner->seconds ? ready : &tried);
            if (seconds < winner->seconds) {
                *ready = tried;
                *winner = (cg_winner){i, variant, ready->timed_seconds = seconds};
            }
        }
    }
    for (int i = 0; i < MAX_RESULTS; i++)
        if (scratch[i])
            cg_backend_of(problem->device)->deallocate(&t.queue, scratch[i]);
    return complete;
}
