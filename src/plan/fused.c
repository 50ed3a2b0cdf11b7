#include "plan/fused.h"

#include "base/error.h"
#include "base/integer.h"
#include "plan/candidates.h"
#include "plan/choose.h"
#include "plan/registry.h"

#include <math.h>
#include <stdlib.h>

/* A near-tie is not worth a kernel of its own. */
#define LEAST_GAIN 1.05

/* A shared kernel with a worse forecast than this is not worth timing. */
#define LEAST_GAIN_TO_TIME 0.8

static bool is_whole_gradient(const cg_problem *problem) {
    return !problem->per_sample && !cg_problem_is_compact(problem) &&
           !cg_operand_has_selections(&problem->x) && !cg_operand_has_selections(&problem->y) &&
           !cg_problem_is_empty(problem) && !cg_problem_has_no_terms(problem);
}

/* The weight gradient that others could be fused with; -1 for none. A CPU's kernels are not bound by memory.
 */
static int find_leader(const cg_call_group *self) {
    for (int i = 0; self->count > 1 && i < self->count; i++) {
        const cg_problem *problem = &self->calls[i].problem;
        if (problem->op == CG_OP_WEIGHT && problem->device.kind == CG_DEVICE_CUDA &&
            is_whole_gradient(problem))
            return i;
    }
    return -1;
}

static bool is_same_layer(const cg_problem *a, const cg_problem *b) {
    return a->groups == b->groups && cg_same_bytes(a->stride, b->stride, sizeof a->stride) &&
           cg_same_bytes(a->dilation, b->dilation, sizeof a->dilation) &&
           cg_same_bytes(a->pad, b->pad, sizeof a->pad) &&
           cg_same_bytes(a->w.shape, b->w.shape, sizeof a->w.shape) &&
           cg_same_bytes(a->x.view.shape, b->x.view.shape, sizeof a->x.view.shape);
}

static bool is_timed(const cg_call *call) { return call->conv->benchmark && !call->conv->deterministic; }

/* Only with one channel a group, or one tap, is the input's gradient as much bound by memory as the weight's.
 */
static bool can_fuse(const cg_call *leader, const cg_call *call) {
    const cg_problem *weight = &leader->problem, *problem = &call->problem;
    if (problem->op != CG_OP_BIAS &&
        (problem->op != CG_OP_DATA || (weight->w.shape[CG_C] != 1 && cg_view_pixels(&weight->w) != 1) ||
         problem->epilogue.bias.dtype != CG_ABSENT || !is_same_layer(weight, problem)))
        return false;
    if (problem->op == CG_OP_BIAS && leader->conv->transposed)
        return false; /* the leader's y is the layer's input, which without data can look like grad_output */
    return is_whole_gradient(problem) && !problem->accumulate && !call->weight_bytes &&
           call->shared_bytes == leader->shared_bytes && !call->site.unbound == !leader->site.unbound &&
           call->conv->engine == leader->conv->engine && is_timed(call) == is_timed(leader) &&
           call->conv->workspace_limit >= leader->conv->workspace_limit &&
           cg_same_bytes(&problem->device, &weight->device, sizeof problem->device) &&
           cg_same_bytes(&problem->y, &weight->y, sizeof problem->y);
}

/* Gives the leader these followers and no others. False if two of them are the same gradient. */
static bool attach(cg_call_group *self, int leader, unsigned followers) {
    cg_problem *weight = &self->calls[leader].problem;
    cg_problem_unfuse(weight);
    for (int i = 0; i < self->count; i++) {
        const cg_problem *follower = &self->calls[i].problem;
        if (!cg_set_has(followers, i))
            continue;
        if (follower->op == CG_OP_BIAS ? cg_problem_fuses_bias(weight) : cg_problem_fuses_x(weight))
            return false;
        if (follower->op == CG_OP_BIAS) {
            weight->fused.bias = follower->w;
        } else {
            weight->fused.x = follower->x.view;
            weight->fused.filters = follower->w;
            weight->prologue = follower->prologue;
            weight->epilogue = follower->epilogue;
            const cg_view *output = &follower->epilogue.late.images[CG_LATE_RELU_OUTPUT];
            weight->relu_output_is_x = output->data && cg_same_bytes(output, &weight->x.view, sizeof *output);
        }
    }
    return true;
}

static double forecast_alone(const cg_call *call) {
    cg_request request;
    cg_routes routes;
    cg_request_of(call, &request);
    cg_problem_unfuse(&request.problem);
    return cg_routes_find(&request, &routes) == CG_OK ? routes.list[0].seconds : INFINITY;
}

/* What the members' own plans tell. */
typedef struct apart {
    double seconds; /* as timed; 0 if one of them was not, as for want of memory */
    bool uses_cudnn;
} apart;

static cg_status plan_apart(const cg_call_group *self, unsigned members, void *stream, apart *found) {
    bool all_timed = true;
    *found = (apart){0};
    for (int i = 0; i < self->count; i++) {
        if (!cg_set_has(members, i))
            continue;
        cg_call alone = self->calls[i];
        cg_plan *own = NULL;
        cg_problem_unfuse(&alone.problem);
        CG_TRY(cg_plan_call(&alone, stream, &own));
        found->seconds += own->ready.timed_seconds;
        found->uses_cudnn |= own->ready.route.engine == CG_ENGINE_CUDNN;
        all_timed = all_timed && own->ready.timed_seconds > 0;
        cg_plan_destroy(own);
    }
    found->seconds *= all_timed;
    return CG_OK;
}

/* Leaves the plan without a family where the passes are better apart, or none serves them together. On a card
 * that was not fitted, a narrow gain counts only against own kernels, whose forecasts err alike. */
static cg_status decide(const cg_call_group *self, int leader, unsigned members, void *stream,
                        cg_plan *plan) {
    const cg_request *request = &plan->request;
    cg_routes routes;
    CG_TRY(cg_routes_find(request, &routes));
    double gain = 0;
    for (int i = 0; i < self->count; i++)
        gain += cg_set_has(members, i) ? forecast_alone(&self->calls[i]) / routes.list[0].seconds : 0;
    if (gain < (request->benchmark ? LEAST_GAIN_TO_TIME : LEAST_GAIN))
        return CG_OK;

    apart alone = {0};
    const bool in_doubt = cg_compares_engines(request) && gain < CG_WIDE_MARGIN;
    if (request->benchmark || in_doubt)
        CG_TRY(plan_apart(self, members, stream, &alone));
    const bool favoured = gain >= LEAST_GAIN && !(in_doubt && alone.uses_cudnn);
    if (!favoured && !request->benchmark)
        return CG_OK;
    cg_prepared_route together;
    CG_TRY(cg_choose(request, &self->calls[leader], stream, &together));
    if (alone.seconds > 0 && together.timed_seconds > 0 ? together.timed_seconds < alone.seconds : favoured)
        plan->ready = together;
    else
        cg_route_release(&together);
    return CG_OK;
}

static cg_status build_verdict(const cg_call_group *self, int leader, unsigned members, void *stream,
                               const cg_request *request, cg_plan **plan) {
    cg_plan *built = calloc(1, sizeof *built);
    if (!built)
        return CG_FAIL(CG_OUT_OF_MEMORY, "no host memory for a plan");
    built->request = *request;
    const cg_status status = decide(self, leader, members, stream, built);
    if (status != CG_OK && status != CG_UNSUPPORTED) {
        free(built);
        return status;
    }
    *plan = cg_plan_cache_add(built);
    return CG_OK;
}

/* The verdict is cached either way. */
static cg_status find_verdict(const cg_call_group *self, int leader, unsigned members, void *stream,
                              cg_plan **plan) {
    const cg_call *call = &self->calls[leader];
    cg_request request;
    cg_request_of(call, &request);
    *plan = cg_plan_cache_find(&request);
    if (*plan)
        return CG_OK;
    const cg_backend *backend = cg_backend_of(request.problem.device);
    CG_TRY(backend->enter(request.problem.device.index));
    *plan = cg_plan_without_timing(call, stream, &request);
    const cg_status status = *plan ? CG_OK : build_verdict(self, leader, members, stream, &request, plan);
    backend->leave();
    return status;
}

/* Tries all the followers that there could be, then fewer. */
cg_status cg_fused_plan(cg_call_group *self, void *stream, cg_plan **plans) {
    const int leader = find_leader(self);
    if (leader < 0)
        return CG_OK;
    unsigned eligible = 0;
    for (int i = 0; i < self->count; i++)
        eligible |= (unsigned)can_fuse(&self->calls[leader], &self->calls[i]) << (unsigned)i;
    _Static_assert(CG_MAX_TOGETHER == 3, "these are all the sets of two fused gradients");
    const unsigned first = eligible & -eligible;
    const unsigned sets[] = {eligible, first == eligible ? 0 : first, eligible & ~first};
    for (size_t tried = 0; tried < CG_COUNT_OF(sets) && !plans[leader]; tried++) {
        const unsigned members = sets[tried] | 1U << (unsigned)leader;
        cg_plan *verdict = NULL;
        if (sets[tried] == 0 || !attach(self, leader, sets[tried]))
            continue;
        CG_TRY(find_verdict(self, leader, members, stream, &verdict));
        for (int i = 0; verdict->ready.route.family && i < self->count; i++)
            plans[i] = cg_set_has(members, i) ? cg_plan_share(verdict) : NULL;
        cg_plan_destroy(verdict);
    }
    attach(self, leader, 0);
    return CG_OK;
}

cg_status cg_fused_attach(cg_call_group *self, cg_plan *const *plans, unsigned *followers) {
    const int leader = find_leader(self);
    *followers = 0;
    for (int i = 0; leader >= 0 && i < self->count; i++) {
        if (plans[i] != plans[leader] || self->calls[i].problem.op == CG_OP_WEIGHT)
            continue;
        *followers |= 1U << (unsigned)i;
        if (!can_fuse(&self->calls[leader], &self->calls[i]) || !attach(self, leader, *followers))
            return CG_FAIL(
                CG_INVALID_VALUE,
                "convs[%d] was planned to share a kernel with convs[%d], but now differs from it in "
                "grad_output, geometry or options, or lacks data; make plans for these calls",
                i, leader);
    }
    return CG_OK;
}
