#include "plan/winners.h"

#include <math.h>
#include <stdlib.h>

#include "base/disk_cache.h"
#include "plan/registry.h"

static const char LABEL[] = "winner", EXTENSION[] = "timed";

/* Forecasts that are this close count as the same size of layer. */
enum { SIZES_PER_DOUBLING = 3 };

/* The layer, whatever its batch and image size. Sequences of a thousand lengths then share a few timings. */
static cg_hash hash_layer(cg_hash key, const cg_problem *problem) {
    const int64_t facts[] = {problem->op,
                             cg_problem_dtype(problem),
                             cg_problem_result(problem)->dtype,
                             problem->allow_tf32,
                             problem->groups,
                             problem->per_sample,
                             cg_problem_edits(problem),
                             cg_problem_late_steps(problem),
                             cg_view_layout(&problem->x.view, CG_CHANNELS_FIRST),
                             cg_view_layout(&problem->y.view, CG_CHANNELS_FIRST)};
    key = cg_hash_bytes(key, facts, sizeof facts);
    key = cg_hash_bytes(key, problem->w.shape, sizeof problem->w.shape);
    key = cg_hash_bytes(key, problem->stride, sizeof problem->stride);
    return cg_hash_bytes(key, problem->dilation, sizeof problem->dilation);
}

/* The candidates are part of it, so that a kept winner is always one of them. */
static cg_hash key_of(const cg_request *request, const cg_candidates *candidates) {
    const cg_device device = request->problem.device;
    cg_hash key = cg_hash_text(cg_backend_of(device)->identify(device.index), cg_version());
    cg_request anywhere = *request;
    anywhere.problem.device.index = anywhere.provisional = 0;
    key = request->benchmark ? cg_hash_bytes(key, &anywhere, sizeof anywhere)
                             : hash_layer(key, &request->problem);
    for (int i = 0; i < candidates->routes.count; i++) {
        const cg_route *route = &candidates->routes.list[i];
        const int64_t facts[] = {i, candidates->variants[i], route->staging, route->late_apart,
                                 llround(SIZES_PER_DOUBLING * log2(route->seconds))};
        if (candidates->variants[i] > 0)
            key = cg_hash_bytes(cg_hash_text(key, route->family->name), facts, sizeof facts);
    }
    return key;
}

bool cg_winner_read(const cg_request *request, const cg_candidates *candidates, cg_winner *winner) {
    cg_blob kept = {0};
    if (!cg_backend_of(request->problem.device)->identify ||
        !cg_disk_cache_read(LABEL, EXTENSION, key_of(request, candidates), &kept))
        return false;
    const bool whole = kept.size == sizeof *winner;
    if (whole)
        memcpy(winner, kept.bytes, sizeof *winner);
    free(kept.bytes);
    return whole && winner->route >= 0 && winner->route < candidates->routes.count;
}

void cg_winner_write(const cg_request *request, const cg_candidates *candidates, cg_winner winner) {
    winner.seconds = request->benchmark ? winner.seconds : 0;
    if (cg_backend_of(request->problem.device)->identify)
        cg_disk_cache_write(LABEL, EXTENSION, key_of(request, candidates),
                            (cg_blob){(char *)&winner, sizeof winner});
}
