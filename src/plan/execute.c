/* Preparing and running walk the same slices, so a run meets nothing that was not prepared. */
#include "plan/execute.h"

#include "base/error.h"
#include "base/integer.h"
#include "base/interrupt.h"
#include "plan/finish.h"
#include "plan/registry.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

struct cg_step {
    cg_step *next;
    cg_problem problem; /* stripped */
    cg_prepared prepared;
};

typedef struct walk {
    const cg_prepared_route *ready;
    cg_queue queue;
    char *workspace;
    /* While preparing: */
    cg_prepared_route *growing;
    int64_t limit;
    int variant;
} walk;

static const cg_step *find_step(const cg_prepared_route *ready, const cg_problem *inner) {
    cg_problem stripped = *inner;
    cg_problem_strip(&stripped);
    const cg_step *step = ready->steps;
    while (step && !cg_same_bytes(&step->problem, &stripped, sizeof stripped))
        step = step->next;
    return step;
}

static cg_status add_step(const walk *w, const cg_staged *staged, const cg_step **added) {
    const cg_family *family = w->growing->route.family;
    const size_t room = (size_t)(w->limit - staged->bytes);
    cg_step *step = calloc(1, sizeof *step);
    if (!step)
        return CG_FAIL(CG_OUT_OF_MEMORY, "no host memory for a plan");
    step->problem = staged->inner;
    cg_problem_strip(&step->problem);
    cg_estimate estimate = {0};
    const cg_status status = cg_family_estimate(family, &step->problem, room, &estimate)
                                 ? family->prepare(&step->problem, room, w->variant, &step->prepared)
                                 : CG_FAIL(CG_UNSUPPORTED, "it declines one of the slices");
    if (status != CG_OK) {
        free(step);
        return status;
    }
    step->next = w->growing->steps;
    *added = w->growing->steps = step;
    return CG_OK;
}

static cg_status reserve(const walk *w, int64_t bytes) {
    if (bytes > w->limit)
        return CG_FAIL(CG_UNSUPPORTED, "it needs %" PRId64 " bytes, more than workspace_limit", bytes);
    w->growing->workspace = cg_max(w->growing->workspace, bytes);
    return CG_OK;
}

static cg_status solve(const walk *w, const cg_staged *staged) {
    if (w->growing)
        CG_TRY(reserve(w, staged->bytes));
    if (cg_problem_has_no_terms(&staged->inner))
        return cg_finish_without_terms(&staged->inner, &w->queue);
    const cg_family *family = w->ready->route.family;
    const cg_step *step = find_step(w->ready, &staged->inner);
    if (w->growing) {
        if (!step)
            CG_TRY(add_step(w, staged, &step));
        CG_TRY(reserve(w, staged->bytes + (int64_t)step->prepared.workspace));
    } else {
        char *rest = w->workspace ? w->workspace + staged->bytes : NULL;
        CG_TRY(family->run(step->prepared.state, &staged->inner, rest, w->queue.stream));
    }
    return CG_OK;
}

/* For a family that `keeps_nan`, once the last slice of a result has been added. */
static cg_status recompute(const walk *w, const cg_problem *problem, int64_t index, const cg_piece *piece,
                           cg_problem sums) {
    const cg_route *route = &w->ready->route;
    if (!cg_route_recomputes(route, problem) || !piece->last ||
        (piece->first && cg_problem_has_no_terms(&sums)))
        return CG_OK;
    const cg_problem total = piece->first ? piece->problem : cg_slice_total(&route->slicing, problem, index);
    sums.unstaged = &total;
    return cg_backend_of(w->queue.device)->recompute(&w->queue, &sums);
}

static cg_status walk_slices(const walk *w, const cg_problem *problem) {
    const cg_route *route = &w->ready->route;
    const int64_t count = cg_slicing_count(&route->slicing, problem);
    for (int64_t index = 0; index < count; index++) {
        cg_piece piece;
        cg_staged staged;
        cg_slice_at(&route->slicing, problem, index, &piece);
        if (!cg_staging_lay_out(route->staging, &piece, w->workspace, &staged))
            return CG_FAIL(CG_UNSUPPORTED, "one of the slices cannot be staged");
        CG_TRY(cg_staging_copy_in(route->staging, &piece, &staged, &w->queue));
        CG_TRY(solve(w, &staged));
        CG_TRY(recompute(w, problem, index, &piece, staged.inner));
        CG_TRY(cg_staging_copy_out(route->staging, &piece, &staged, &w->queue));
        CG_TRY(cg_interrupt_status());
    }
    return CG_OK;
}

static cg_status walk_channel_slices(const walk *w, const cg_problem *problem) {
    const cg_channel_slicing *channel_slicing = &w->ready->route.channel_slicing;
    if (channel_slicing->count == 0)
        return walk_slices(w, problem);
    walk rest = *w;
    rest.workspace = w->workspace ? w->workspace + channel_slicing->bytes : NULL;
    for (int64_t index = 0; index < channel_slicing->count; index++) {
        const cg_problem part = cg_channel_slice_at(channel_slicing, problem, index, w->workspace);
        CG_TRY(walk_slices(&rest, &part));
    }
    if (w->growing)
        w->growing->workspace += channel_slicing->bytes;
    return cg_channel_slices_join(channel_slicing, problem, w->workspace, &w->queue);
}

static cg_status walk_sums(const walk *w, const cg_problem *problem) {
    return w->ready->route.family ? walk_channel_slices(w, problem)
                                  : cg_finish_without_terms(problem, &w->queue);
}

static cg_status walk_late_apart(const walk *w, const cg_problem *problem) {
    cg_problem plain = *problem;
    const unsigned steps = w->ready->route.late_apart;
    cg_problem_drop_steps(&plain, steps);
    CG_TRY(walk_sums(w, &plain));
    return steps & CG_EPILOGUE_ELEMENTWISE ? cg_finish_late_steps(problem, &w->queue) : CG_OK;
}

static cg_status walk_problem(const walk *w, const cg_problem *problem) {
    if (cg_problem_is_empty(problem))
        return CG_OK;
    cg_problem mapped;
    if (problem->prologue.images && w->ready->route.prologue_apart) {
        mapped = *problem;
        mapped.prologue = (cg_prologue){0};
        problem = &mapped;
    }
    CG_TRY((w->ready->route.late_apart ? walk_late_apart : walk_sums)(w, problem));
    CG_TRY(cg_interrupt_status());
    return cg_finish_indices(problem, &w->queue);
}

static void describe(cg_prepared_route *ready, const cg_problem *problem) {
    const cg_route *route = &ready->route;
    const char *detail = ready->steps ? ready->steps->prepared.detail : "";
    const int64_t count =
        route->family ? cg_slicing_count(&route->slicing, problem) * cg_max(route->channel_slicing.count, 1)
                      : 1;
    char slices[48] = "";
    if (count > 1)
        (void)snprintf(slices, sizeof slices, ", in %" PRId64 " slices", count);
    static const char *const fused[2][2] = {{"", ", with grad_bias"},
                                            {", with grad_input", ", with grad_input and grad_bias"}};
    const unsigned late = cg_problem_late_steps(problem) & ~route->late_apart;
    (void)snprintf(ready->description, sizeof ready->description, "%s%s%s%s%s%s%s%s%s%s",
                   route->family ? route->family->name : "fill", detail[0] ? " " : "", detail,
                   route->staging ? ", staged" : "", slices,
                   fused[cg_problem_fuses_x(problem)][cg_problem_fuses_bias(problem)],
                   problem->prologue.images && !route->prologue_apart ? " + the norm's map" : "",
                   late & CG_EPILOGUE_RESIDUAL ? " + residual" : "",
                   late & CG_EPILOGUE_RELU_GRADIENT ? " + relu" : "",
                   late & CG_EPILOGUE_SUMS ? " + the norm's sums" : "");
}

cg_status cg_route_prepare(const cg_request *request, const cg_route *route, int variant,
                           cg_prepared_route *ready) {
    const cg_problem *problem = &request->problem;
    const cg_route fill = {.engine = problem->device.kind == CG_DEVICE_CPU ? CG_ENGINE_CPU : CG_ENGINE_CUDA,
                           .prologue_apart = true,
                           .late_apart = CG_EPILOGUE_LATE};
    *ready = (cg_prepared_route){.route = route ? *route : fill};
    const walk w = {ready, cg_queue_for(problem, NULL, true), NULL, ready, ready->route.limit, variant};
    const cg_status status = walk_problem(&w, problem);
    if (status == CG_OK)
        describe(ready, problem);
    else
        cg_route_release(ready);
    return status;
}

int64_t cg_route_parts(const cg_prepared_route *ready) {
    return ready->steps ? ready->steps->prepared.parts : 0;
}

void cg_route_release(cg_prepared_route *ready) {
    while (ready->steps) {
        cg_step *step = ready->steps;
        ready->steps = step->next;
        if (ready->route.family->release)
            ready->route.family->release(step->prepared.state);
        free(step);
    }
}

cg_status cg_route_run(const cg_prepared_route *ready, const cg_problem *problem, char *workspace,
                       void *stream) {
    const walk w = {ready, cg_queue_for(problem, stream, false), workspace};
    return walk_problem(&w, problem);
}
