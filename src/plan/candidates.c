#include "plan/candidates.h"

#include <pthread.h>

#include "base/error.h"
#include "plan/execute.h"
#include "plan/registry.h"

enum { MOST_VARIANTS = 16 };

/* Of cuDNN's, which need no compile. Its first can be a fifth slower than its best. */
enum { COMPARED_SUGGESTIONS = 6 };

/* NVRTC parses one source at a time, however many threads call it, so a network's first step takes as long as
 * its kernels are many. Fitted forecasts seldom rank a much faster one lower. */
enum { FITTED_COMPILED = 2, MOST_COMPILED = 3 };

/* Under `benchmark`, a kernel is compiled if it is forecast within this ratio of the best route. */
static const double FITTED_DOUBT = 1.1, UNFITTED_DOUBT = 3;

/* Unasked, the engines are not compared if their forecasts are this far apart, nor on calls so short that
 * launching is most of them. */
static const double BEYOND_DOUBT = 8, LEAST_COMPARED_SECONDS = 10e-6;

bool cg_compares_engines(const cg_request *request) {
    const cg_device device = request->problem.device;
    return request->engine == CG_ENGINE_ANY && request->overrides.kernel[0] == '\0' &&
           request->overrides.variant == 0 && !cg_backend_of(device)->is_fitted(device.index);
}

int cg_best_route_of(const cg_routes *routes, cg_engine engine) {
    for (int i = 0; i < routes->count; i++)
        if (routes->list[i].engine == engine)
            return i;
    return -1;
}

/* Every route gets its first variant before any gets its second. */
static void list_for_benchmark(const cg_request *request, cg_candidates *self) {
    const cg_device device = request->problem.device;
    const cg_routes *routes = &self->routes;
    const bool fitted = cg_backend_of(device)->is_fitted(device.index);
    const double longest = routes->list[0].seconds * (fitted ? FITTED_DOUBT : UNFITTED_DOUBT);
    const int most = fitted ? FITTED_COMPILED : MOST_COMPILED;
    int compiled = 0;
    for (int round = 0; round < most; round++) {
        for (int i = 0; i < routes->count; i++) {
            const cg_route *route = &routes->list[i];
            if (route->engine != CG_ENGINE_CUDA) {
                self->variants[i] = MOST_VARIANTS;
            } else if (compiled < most && route->seconds <= longest) {
                self->variants[i]++;
                compiled++;
            }
        }
    }
    self->any = true;
}

static void list_engines(cg_candidates *self) {
    const cg_route *list = self->routes.list;
    const int own = cg_best_route_of(&self->routes, CG_ENGINE_CUDA),
              cudnn = cg_best_route_of(&self->routes, CG_ENGINE_CUDNN);
    if (own < 0 || cudnn < 0)
        return;
    const double slower = list[own > cudnn ? own : cudnn].seconds;
    self->any = slower >= LEAST_COMPARED_SECONDS && slower < BEYOND_DOUBT * list[0].seconds;
    self->variants[own] = self->any;
    self->variants[cudnn] = self->any ? COMPARED_SUGGESTIONS : 0;
}

cg_status cg_candidates_find(const cg_request *request, cg_candidates *candidates) {
    memset(candidates->variants, 0, sizeof candidates->variants);
    candidates->any = false;
    CG_TRY(cg_routes_find(request, &candidates->routes));
    if (request->problem.prologue.images) /* its operand has no values yet; see api/conv_norm.c */
        return CG_OK;
    if (request->benchmark)
        list_for_benchmark(request, candidates);
    else if (!request->problem.deterministic && cg_compares_engines(request))
        list_engines(candidates);
    return CG_OK;
}

typedef struct job {
    const cg_request *request;
    const cg_route *route;
    int variant;
    pthread_t thread;
} job;

static void *compile(void *argument) {
    const job *work = argument;
    const cg_device device = work->request->problem.device;
    cg_prepared_route ready;
    if (cg_backend_of(device)->enter(device.index) != CG_OK)
        return NULL;
    if (cg_route_prepare(work->request, work->route, work->variant, &ready) == CG_OK)
        cg_route_release(&ready);
    cg_backend_of(device)->leave();
    return NULL;
}

void cg_candidates_compile(const cg_request *request, const cg_candidates *candidates) {
    job jobs[MOST_COMPILED];
    int started = 0;
    for (int i = 0; i < candidates->routes.count; i++) {
        const cg_route *route = &candidates->routes.list[i];
        for (int variant = 0; route->engine == CG_ENGINE_CUDA && variant < candidates->variants[i];
             variant++) {
            jobs[started] = (job){request, route, variant};
            started += pthread_create(&jobs[started].thread, NULL, compile, &jobs[started]) == 0;
        }
    }
    while (started > 0)
        pthread_join(jobs[--started].thread, NULL);
}
