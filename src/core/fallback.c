#include "core/fallback.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "core/plan_cache.h"
#include "core/registry.h"

/* Forecasts are rough, so only a wide gap counts. */
static const double MUCH_SLOWER = 4;

/* A call that takes less is too small to matter. */
static const double LEAST_SECONDS[] = {[CG_DEVICE_CPU] = 1e-2, [CG_DEVICE_CUDA] = 5e-4};

enum { MIB = 1 << 20, LIMIT_STEP = 4 };

static const int64_t HIGHEST_ADVISED_LIMIT = (int64_t)16 << 30;

static bool is_much_slower(const cg_route *route, const cg_route *other) {
    return route->seconds >= MUCH_SLOWER * other->seconds;
}

static cg_route first_of(const cg_routes *routes) {
    return routes->count > 0 ? routes->list[0] : (cg_route){.seconds = INFINITY};
}

static cg_route fastest_within(cg_request request, int64_t limit) {
    cg_routes routes = {0};
    request.limit = limit - (CG_WORKSPACE_ALIGNMENT - 1); /* as planning leaves room to align */
    (void)cg_routes_find(&request, &routes);
    return first_of(&routes);
}

static void advise_limit(const cg_request *request, const cg_route *chosen, cg_advice *advice) {
    const cg_route best = fastest_within(*request, HIGHEST_ADVISED_LIMIT);
    if (!is_much_slower(chosen, &best))
        return;
    for (int64_t limit = MIB; limit <= HIGHEST_ADVISED_LIMIT; limit *= LIMIT_STEP) {
        const cg_route better = limit > request->limit ? fastest_within(*request, limit) : *chosen;
        if (is_much_slower(chosen, &better) && !is_much_slower(&better, &best)) {
            advice->cause = CG_FALLBACK_WORKSPACE;
            (void)snprintf(
                advice->text, sizeof advice->text,
                "workspace_limit leaves this call to the kernel \"%s\", forecast to take %.0f times "
                "as long as \"%s\" with more room: raise workspace_limit to %" PRId64 " (%" PRId64 " MiB)",
                chosen->family->name, chosen->seconds / better.seconds, better.family->name, limit,
                limit / MIB);
            return;
        }
    }
}

void cg_advise(const cg_request *request, const cg_route *chosen, cg_advice *advice) {
    const cg_overrides *forced = &request->overrides;
    advice->cause = CG_NO_FALLBACK;
    advice->text[0] = '\0';
    if (!chosen->family || chosen->seconds < LEAST_SECONDS[request->problem.device.kind] ||
        forced->kernel[0] != '\0' || forced->slice_bytes != 0)
        return;
    if (request->limit < (int64_t)CG_DEFAULT_WORKSPACE_LIMIT / 2)
        advise_limit(request, chosen, advice);
}

cg_fallback cg_plan_fallback(const cg_plan *plan, const char **advice) {
    if (advice)
        *advice = plan ? plan->advice.text : "";
    return plan ? plan->advice.cause : CG_NO_FALLBACK;
}
