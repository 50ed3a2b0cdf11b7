/* The planner's search. A family that takes the problem as it is gets it so. For any other, each staging is
 * tried with ever smaller slices until it fits, and the cheapest is kept. */
#include "plan/route.h"

#include "base/error.h"
#include "base/integer.h"
#include "plan/registry.h"
#include "tensor/tensor.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { MAX_SLICES = 1 << 16, MAX_SLICES_IN_ALL = 1 << 20 };

/* Norms hold the gradients of at most half the batch, and of no more samples than fit in this. */
#define NORM_SUMS_BYTES ((int64_t)16 << 20)

/* A copy that the family could do without must make it this many times faster. */
#define LEAST_GAIN_OF_COPY 1.15

/* A family that is denied the workspace it asked for may still have a slower way. */
#define NO_WORKSPACE_SLOWDOWN 8.0

/* Under a lowered slice_bytes, an unsliced route is only a last resort. */
#define LAST_RESORT_SECONDS 1e9

typedef enum verdict { FITS, TOO_LARGE, DECLINED } verdict;

/* The widest span among the views that slicing shrinks. */
static int64_t operand_span(cg_problem *problem) {
    cg_view *views[CG_PROBLEM_VIEWS];
    cg_problem_views(problem, views);
    int64_t span = 0;
    for (int i = 0; i < CG_PROBLEM_VIEWS; i++)
        if (views[i] != &problem->w && views[i] != &problem->epilogue.bias)
            span = cg_max(span, cg_view_span(views[i]));
    return span;
}

static bool within_reach(const cg_family *family, cg_problem *problem) {
    if (family->wide)
        return true;
    const int64_t samples = (problem->y.view.shape[CG_N] - 1) * cg_abs(problem->sample_stride);
    const int64_t weight_span = cg_view_span(&problem->w) + samples * cg_dtype_bytes(problem->w.dtype);
    return cg_max(operand_span(problem), weight_span) <= INT32_MAX;
}

static bool within_override(const cg_request *request, cg_problem *problem) {
    return request->overrides.slice_bytes == 0 || operand_span(problem) <= request->overrides.slice_bytes;
}

static bool holds_too_many_samples(const cg_problem *problem, const cg_problem *inner) {
    const int64_t samples = inner->y.view.shape[CG_N];
    return problem->op == CG_OP_WEIGHT_NORMS && inner->per_sample &&
           (2 * samples > problem->y.view.shape[CG_N] + 1 ||
            samples * cg_view_bytes(&inner->w) > NORM_SUMS_BYTES);
}

static verdict judge_slice(const cg_request *request, cg_route *route, int64_t index, double *seconds) {
    cg_piece piece;
    cg_staged staged;
    cg_slice_at(&route->slicing, &request->problem, index, &piece);
    if (!cg_staging_lay_out(route->staging, &piece, NULL, &staged))
        return DECLINED;
    if (staged.bytes > route->limit)
        return TOO_LARGE;
    const cg_queue queue = cg_queue_for(&request->problem, NULL, true);
    *seconds += cg_staging_seconds(route->staging, &piece, &staged, &queue);
    if (cg_route_recomputes(route, &request->problem)) {
        if (piece.first && staged.inner.accumulate)
            return DECLINED;
        const double bytes = (double)cg_view_bytes(cg_problem_result(&staged.inner));
        *seconds += piece.last ? cg_backend_of(queue.device)->copy_seconds(&queue, bytes) : 0;
    }
    if (cg_problem_has_no_terms(&staged.inner))
        return cg_problem_late_steps(&staged.inner) ? DECLINED : FITS;
    if (!within_reach(route->family, &staged.inner) || !within_override(request, &staged.inner) ||
        holds_too_many_samples(&request->problem, &staged.inner))
        return TOO_LARGE;

    const size_t room = (size_t)(route->limit - staged.bytes);
    cg_estimate estimate = {0};
    if (!cg_family_estimate(route->family, &staged.inner,
                            route->offers_whole_limit ? (size_t)route->limit : room, &estimate))
        return DECLINED;
    *seconds += estimate.seconds;
    route->transposes_slowly = estimate.transposes_slowly;
    route->crowded |= staged.bytes > (int64_t)room && estimate.workspace > room / 2;
    return estimate.workspace <= room ? FITS : TOO_LARGE;
}

/* Slices differ at the borders and in alignment; these few stand for all. */
static verdict judge(const cg_request *request, cg_route *route) {
    const int64_t count = cg_slicing_count(&route->slicing, &request->problem);
    const int64_t samples[] = {0, 1, count / 2, count - 1};
    double seconds = 0;
    int judged = 0;
    route->crowded = false;
    for (size_t i = 0; i < CG_COUNT_OF(samples); i++) {
        if (i > 0 && (samples[i] <= samples[i - 1] || samples[i] >= count))
            continue;
        const verdict result = judge_slice(request, route, samples[i], &seconds);
        if (result != FITS)
            return result;
        judged++;
    }
    route->seconds = seconds * (double)count / judged;
    return FITS;
}

/* Copies that only just fit leave the family little room, so smaller slices may be faster. */
static void make_room(const cg_request *request, cg_route *route) {
    cg_route finer = *route;
    while (route->crowded && cg_slicing_shrink(&finer.slicing, &request->problem) &&
           judge(request, &finer) == FITS && finer.seconds < route->seconds)
        *route = finer;
}

/* Shrinks the route's slices until it fits. */
static bool fit(const cg_request *request, cg_route *route) {
    const cg_problem *problem = &request->problem;
    const bool by_sample = problem->per_sample || problem->op == CG_OP_WEIGHT_NORMS;
    while (cg_slicing_count(&route->slicing, problem) <= MAX_SLICES) {
        const verdict result = judge(request, route);
        if (result == FITS) {
            make_room(request, route);
            return true;
        }
        if (result == DECLINED && by_sample && route->slicing.extent[CG_N] > 1)
            route->slicing.extent[CG_N] = 1; /* one sample's gradient is an ordinary one */
        else if (result == DECLINED || !cg_slicing_shrink(&route->slicing, problem))
            return false;
    }
    return false;
}

static void insert(cg_routes *routes, const cg_route *route) {
    if (routes->count == CG_MAX_ROUTES && routes->list[CG_MAX_ROUTES - 1].seconds <= route->seconds)
        return;
    routes->count += routes->count < CG_MAX_ROUTES;
    int at = routes->count - 1;
    for (; at > 0 && routes->list[at - 1].seconds > route->seconds; at--)
        routes->list[at] = routes->list[at - 1];
    routes->list[at] = *route;
}

/* One more copy pays only if it spares the family from scattering its result into the other layout. */
static bool only_adds_copies(const cg_problem *problem, unsigned staging, unsigned fewer) {
    const bool may_pay =
        (fewer & CG_STAGING_CHANNELS_LAST) && staging == (fewer | cg_staging_of_result(problem));
    return (staging & fewer) == fewer && !may_pay;
}

/* The cheapest slicing of `whole`, with any of the `optional` stagings added to its own; without a family if
 * none fits. */
static cg_route best_staged(const cg_request *request, const cg_route *whole, unsigned optional) {
    cg_route best = {.seconds = INFINITY};
    for (unsigned added = 0; added <= optional; added++) {
        if (added & ~optional)
            continue;
        cg_route route = *whole;
        route.staging |= added;
        if (best.family && only_adds_copies(&request->problem, route.staging, best.staging))
            continue;
        if (cg_staging_applies(route.staging, &request->problem) && fit(request, &route) &&
            route.seconds < best.seconds)
            best = route;
    }
    return best;
}

/* For norms where not even one sample's gradient fits. A channel slice takes half of the limit, which leaves
 * the rest to the family. The first and the last channel slice stand for all. */
static void add_channel_sliced(const cg_request *request, cg_route whole, cg_routes *routes) {
    const cg_problem *problem = &request->problem;
    if (!cg_channel_slicing_init(&whole.channel_slicing, problem, request->limit / 2) ||
        whole.channel_slicing.bytes > request->limit)
        return;
    whole.limit -= whole.channel_slicing.bytes;
    cg_request part = *request;
    part.problem = cg_channel_slice_at(&whole.channel_slicing, problem, 0, NULL);
    cg_route route = best_staged(&part, &whole, CG_STAGING_ANY), last = route;
    part.problem =
        cg_channel_slice_at(&whole.channel_slicing, problem, whole.channel_slicing.count - 1, NULL);
    if (!route.family || judge(&part, &last) != FITS ||
        cg_slicing_count(&route.slicing, problem) > MAX_SLICES_IN_ALL / whole.channel_slicing.count)
        return;
    route.seconds = route.seconds * (double)(whole.channel_slicing.count - 1) + last.seconds;
    insert(routes, &route);
}

/* best_staged, but in little memory for lazy operands, if that is not much slower. */
static cg_route best_in_little_memory(const cg_request *request, cg_route whole, unsigned optional) {
    const cg_route best = best_staged(request, &whole, optional);
    if (!best.family || !cg_problem_edits(&request->problem) || whole.limit <= CG_LAZY_COPY_BYTES)
        return best;
    whole.limit = CG_LAZY_COPY_BYTES;
    whole.offers_whole_limit = false;
    const cg_route small = best_staged(request, &whole, optional);
    return small.seconds <= CG_LAZY_COPY_SLOWDOWN * best.seconds ? small : best;
}

/* For a family that takes the problem as it is, in `estimate`'s time, but labours on an operand. */
static void add_optional_copy(const cg_request *request, cg_route whole, const cg_estimate *estimate,
                              cg_routes *routes) {
    const cg_problem *problem = &request->problem;
    const bool x = estimate->wants_copy_of_x, y = estimate->wants_copy_of_y;
    const bool last =
        cg_view_layout(y ? &problem->y.view : &problem->x.view, CG_CHANNELS_FIRST) == CG_CHANNELS_LAST;
    whole.staging = (x ? CG_STAGING_X : 0) | (y ? CG_STAGING_Y : 0) |
                    (last ? CG_STAGING_CHANNELS_LAST : CG_STAGING_WHOLE_ROWS);
    cg_route unlimited = whole; /* one forecast rules most layers out, and saves the search for slices */
    unlimited.limit = CG_MAX_ELEMENTS;
    if (judge(request, &unlimited) != FITS) { /* a family may need both images to have the same rows */
        unlimited.staging = whole.staging &= ~(unsigned)CG_STAGING_WHOLE_ROWS;
        if (last || judge(request, &unlimited) != FITS)
            return;
    }
    if (unlimited.seconds * LEAST_GAIN_OF_COPY >= estimate->seconds)
        return;
    whole.offers_whole_limit =
        whole.limit > CG_LAZY_COPY_BYTES; /* each tiling for a lower limit would be another compile */
    const cg_route copied =
        best_in_little_memory(request, whole, cg_problem_reduces(problem) ? CG_STAGING_W : 0);
    const bool wasteful = cg_problem_edits(problem) && copied.limit > CG_LAZY_COPY_BYTES;
    if (copied.seconds * (wasteful ? CG_LAZY_COPY_SLOWDOWN : LEAST_GAIN_OF_COPY) < estimate->seconds)
        insert(routes, &copied);
}

/* For a family that turns the layout slowly on a route with this staging: the same, in channels-last. */
static void add_transposed(const cg_request *request, cg_route whole, unsigned staging, cg_routes *routes) {
    whole.staging = staging | CG_STAGING_X | CG_STAGING_Y | CG_STAGING_CHANNELS_LAST;
    const cg_route transposed = best_in_little_memory(request, whole, CG_STAGING_W);
    if (transposed.family)
        insert(routes, &transposed);
}

static bool is_channels_first_sequence(const cg_request *request) {
    const cg_problem *problem = &request->problem;
    return cg_problem_is_sequence(problem) &&
           cg_view_layout(&problem->x.view, CG_CHANNELS_LAST) == CG_CHANNELS_FIRST &&
           cg_view_layout(&problem->y.view, CG_CHANNELS_LAST) == CG_CHANNELS_FIRST;
}

static void add_family(const cg_request *request, cg_engine engine, const cg_family *family,
                       cg_routes *routes) {
    cg_problem problem = request->problem;
    cg_route whole = {
        .engine = engine, .family = family, .limit = request->limit, .slicing = cg_slicing_whole(&problem)};
    const bool fuses = cg_problem_fuses_x(&problem) || cg_problem_fuses_bias(&problem);
    if (fuses || cg_problem_late_steps(&problem) || problem.prologue.images) {
        if ((family->fuses_gradients || !fuses) && judge(request, &whole) == FITS)
            insert(routes, &whole);
        return;
    }
    cg_estimate estimate = {0};
    if (within_reach(family, &problem) &&
        cg_family_estimate(family, &problem, (size_t)request->limit, &estimate)) {
        const bool lacks_workspace = estimate.workspace > (size_t)request->limit;
        const bool wanted = within_override(request, &problem);
        cg_route route = whole;
        route.seconds = estimate.seconds * (lacks_workspace ? NO_WORKSPACE_SLOWDOWN : 1) +
                        (wanted ? 0 : LAST_RESORT_SECONDS);
        insert(routes, &route);
        if (wanted && !lacks_workspace) {
            if (estimate.transposes_slowly)
                add_transposed(request, whole, 0, routes);
            if (estimate.wants_copy_of_x || estimate.wants_copy_of_y)
                add_optional_copy(request, whole, &estimate, routes);
            return;
        }
    }

    /* Sequences come in every length, and turning or widening them would compile more for each alignment. */
    const bool is_free = request->overrides.kernel[0] != '\0' || !is_channels_first_sequence(request);
    const unsigned costly = CG_STAGING_CHANNELS_LAST | (engine == CG_ENGINE_CUDA ? CG_STAGING_WIDENED : 0);
    const cg_route staged = best_in_little_memory(request, whole, CG_STAGING_ANY & ~(is_free ? 0 : costly));
    if (staged.family)
        insert(routes, &staged);
    else if (problem.op == CG_OP_WEIGHT_NORMS)
        add_channel_sliced(request, whole, routes);
    if (staged.transposes_slowly)
        add_transposed(request, whole, staged.staging, routes);
}

static cg_status explain_no_route(const cg_request *request) {
    if (request->overrides.kernel[0] != '\0')
        return CG_FAIL(CG_UNSUPPORTED, "kernel \"%s\" is forced, but no such family can serve this call",
                       request->overrides.kernel);
    if (request->engine != CG_ENGINE_ANY)
        return CG_FAIL(CG_UNSUPPORTED,
                       "engine is \"%s\", which cannot serve this kind of call, or not within its "
                       "workspace_limit; leave the "
                       "engine to the planner",
                       cg_engine_name(request->engine));
    return CG_FAIL(CG_UNSUPPORTED, "no engine that is present can serve this call: %s", cg_last_error());
}

static void add_families(const cg_request *request, const cg_engine_info *engine, cg_routes *routes) {
    const char *forced = request->overrides.kernel;
    for (const cg_family *const *family = engine->families; *family; family++)
        if (forced[0] == '\0' || strcmp(forced, (*family)->name) == 0)
            add_family(request, engine->id, *family, routes);
}

/* The routes on which these late steps are sweeps of their own. The sums take a second launch, to add their
 * parts. */
static void add_late_apart(const cg_request *request, const cg_engine_info *engine, unsigned steps,
                           cg_routes *routes) {
    const cg_problem *problem = &request->problem;
    const cg_late_steps *late = &problem->epilogue.late;
    const cg_queue queue = cg_queue_for(problem, NULL, true);
    const cg_backend *backend = cg_backend_of(queue.device);
    const double bytes = (double)cg_view_bytes(cg_problem_image(problem));
    const int norm_reads = late->sums == CG_EPILOGUE_GRADIENT_SUMS, reads = cg_late_reads(late) - norm_reads;
    const double changing = reads && steps & CG_EPILOGUE_ELEMENTWISE
                                ? backend->copy_seconds(&queue, (2 + reads) * bytes)
                                : 0,
                 summing = late->sums ? 2 * backend->copy_seconds(&queue, (1 + norm_reads) * bytes / 2) : 0;
    cg_request plain = *request;
    cg_problem_drop_steps(&plain.problem, steps);
    cg_routes found;
    found.count = 0;
    add_families(&plain, engine, &found);
    for (cg_route *route = found.list; route < found.list + found.count; route++) {
        route->late_apart = steps;
        route->sums_seconds = summing;
        route->seconds += changing + summing;
        insert(routes, route);
    }
}

/* A family that is forced applies the prologue and the late steps wherever it can. */
static bool tries_apart(const cg_request *request, int routes_with) {
    return routes_with == 0 || request->overrides.kernel[0] == '\0';
}

static void add_late_either_way(const cg_request *request, const cg_engine_info *engine, cg_routes *routes) {
    const int before = routes->count;
    add_families(request, engine, routes);
    const unsigned steps = cg_problem_late_steps(&request->problem);
    if (steps & CG_EPILOGUE_SUMS && steps & CG_EPILOGUE_ELEMENTWISE &&
        tries_apart(request, routes->count - before))
        add_late_apart(request, engine, CG_EPILOGUE_SUMS, routes);
    if (steps && tries_apart(request, routes->count - before))
        add_late_apart(request, engine, CG_EPILOGUE_LATE, routes);
}

/* The routes on which the norm's map is a sweep of its own. */
static void add_prologue_apart(const cg_request *request, const cg_engine_info *engine, cg_routes *routes) {
    const cg_problem *problem = &request->problem;
    const cg_queue queue = cg_queue_for(problem, NULL, true);
    const double bytes = (1 + problem->prologue.images) * (double)cg_view_bytes(cg_problem_source(problem));
    cg_request plain = *request;
    plain.problem.prologue = (cg_prologue){0};
    cg_routes found;
    found.count = 0;
    add_late_either_way(&plain, engine, &found);
    for (cg_route *route = found.list; route < found.list + found.count; route++) {
        route->prologue_apart = true;
        route->seconds += cg_backend_of(queue.device)->copy_seconds(&queue, bytes);
        insert(routes, route);
    }
}

void cg_routes_add_engine(const cg_request *request, const cg_engine_info *engine, cg_routes *routes) {
    const int before = routes->count;
    add_late_either_way(request, engine, routes);
    if (request->problem.prologue.images && tries_apart(request, routes->count - before))
        add_prologue_apart(request, engine, routes);
}

/* The reference is forecast by the operations that the problem needs, but it takes many more steps where
 * strides or padding leave few terms. It never beats a kernel that takes the problem in one piece. */
static void demote_reference(const cg_request *request, cg_routes *routes) {
    if (routes->count == 0 || routes->list[0].engine != CG_ENGINE_REFERENCE)
        return;
    for (int i = 1; i < routes->count; i++) {
        const cg_route kernel = routes->list[i];
        if (kernel.seconds < LAST_RESORT_SECONDS &&
            cg_slicing_count(&kernel.slicing, &request->problem) == 1) {
            memmove(routes->list + 1, routes->list, (size_t)i * sizeof kernel);
            routes->list[0] = kernel;
            return;
        }
    }
}

cg_status cg_routes_find(const cg_request *request, cg_routes *routes) {
    const cg_device device = request->problem.device;
    routes->count = 0;
    if (request->engine != CG_ENGINE_ANY)
        CG_TRY(cg_engine_probe(request->engine, device));
    for (const cg_engine_info *const *engine = cg_engines; *engine; engine++) {
        const cg_engine_info *info = *engine;
        if (info->device_kind == device.kind &&
            (request->engine == CG_ENGINE_ANY || request->engine == info->id) &&
            cg_engine_probe(info->id, device) == CG_OK)
            cg_routes_add_engine(request, info, routes);
    }
    demote_reference(request, routes);
    return routes->count > 0 ? CG_OK : explain_no_route(request);
}
