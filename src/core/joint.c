/* Several passes planned and run together. Where a family can, and the forecasts say that it pays, the
 * gradients of the input and the bias ride with the weight's (cg_riders), and all of them get that one plan.
 */
#include "core/error.h"
#include "core/integer.h"
#include "core/overlap.h"
#include "core/plan.h"
#include "core/registry.h"

#include <math.h>
#include <stdlib.h>

/* A near-tie is not worth a kernel of its own. */
#define LEAST_GAIN 1.05

typedef struct party {
    int count;
    cg_call calls[CG_MAX_TOGETHER];
} party;

/* A set of a party's calls has a bit for each. */
static bool has(unsigned set, int i) { return set >> (unsigned)i & 1U; }

static bool spoils(const cg_tensor *result, const cg_conv *other) {
    const cg_pass pass = other->pass;
    return cg_tensors_overlap(result, &other->result) ||
           (cg_pass_reads_input(pass) && cg_tensors_overlap(result, &other->input)) ||
           (cg_pass_reads_weight(pass) && cg_tensors_overlap(result, &other->weight)) ||
           (cg_pass_reads_grad_output(pass) && cg_tensors_overlap(result, &other->grad_output));
}

static cg_status check_party(int32_t count, const cg_conv *const *convs, party *self) {
    if (count < 0 || count > CG_MAX_TOGETHER)
        return CG_FAIL(CG_INVALID_VALUE, "count is %d, but must be from 0 to %d", count, CG_MAX_TOGETHER);
    if (!convs)
        return CG_FAIL(CG_INVALID_VALUE, "convs is NULL");
    self->count = count;
    for (int i = 0; i < count; i++)
        CG_TRY(cg_call_check(convs[i], &self->calls[i]));
    return CG_OK;
}

static cg_status check_apart(const party *self) {
    for (int i = 0; i < self->count; i++)
        for (int other = 0; other < self->count; other++)
            if (other != i && spoils(&self->calls[i].conv->result, self->calls[other].conv))
                return CG_FAIL(
                    CG_INVALID_VALUE,
                    "the result of convs[%d] overlaps a tensor of convs[%d], but must have memory of "
                    "its own",
                    i, other);
    return CG_OK;
}

static bool is_whole_gradient(const cg_problem *problem) {
    return !problem->per_sample && !cg_problem_is_compact(problem) && !cg_operand_has_picks(&problem->x) &&
           !cg_operand_has_picks(&problem->y) && !cg_problem_is_empty(problem) &&
           !cg_problem_is_void(problem);
}

/* The weight gradient that others could ride with; -1 for none. A CPU's kernels are not bound by memory. */
static int find_carrier(const party *self) {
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

/* Only with one channel a group is the input's gradient as much bound by memory as the weight's. */
static bool can_ride(const cg_call *carrier, const cg_call *call) {
    const cg_problem *weight = &carrier->problem, *problem = &call->problem;
    if (problem->op != CG_OP_BIAS && (problem->op != CG_OP_DATA || weight->w.shape[CG_C] != 1 ||
                                      problem->bias.dtype != CG_ABSENT || !is_same_layer(weight, problem)))
        return false;
    return is_whole_gradient(problem) && !problem->accumulate &&
           !call->site.unbound == !carrier->site.unbound && call->conv->engine == carrier->conv->engine &&
           call->conv->workspace_limit >= carrier->conv->workspace_limit &&
           cg_same_bytes(&problem->device, &weight->device, sizeof problem->device) &&
           cg_same_bytes(&problem->y, &weight->y, sizeof problem->y);
}

/* Gives the carrier these riders and no others. False if two of them are the same gradient. */
static bool board(party *self, int carrier, unsigned riders) {
    cg_problem *weight = &self->calls[carrier].problem;
    weight->also = (cg_riders){0};
    for (int i = 0; i < self->count; i++) {
        const cg_problem *rider = &self->calls[i].problem;
        if (!has(riders, i))
            continue;
        if (rider->op == CG_OP_BIAS ? cg_problem_also_bias(weight) : cg_problem_also_x(weight))
            return false;
        if (rider->op == CG_OP_BIAS) {
            weight->also.bias = rider->w;
        } else {
            weight->also.x = rider->x.view;
            weight->also.filters = rider->w;
        }
    }
    return true;
}

static double forecast_alone(const cg_call *call) {
    cg_request request;
    cg_routes routes;
    cg_request_of(call, &request);
    request.problem.also = (cg_riders){0};
    return cg_routes_find(&request, &routes) == CG_OK ? routes.list[0].seconds : INFINITY;
}

/* Leaves the plan without a family where the passes are better apart. */
static cg_status decide(const party *self, unsigned members, cg_plan *plan) {
    cg_routes routes;
    const cg_status found = cg_routes_find(&plan->request, &routes);
    if (found != CG_OK)
        return found == CG_UNSUPPORTED ? CG_OK : found;
    double apart = 0;
    for (int i = 0; i < self->count; i++)
        apart += has(members, i) ? forecast_alone(&self->calls[i]) : 0;
    if (routes.list[0].seconds * LEAST_GAIN > apart)
        return CG_OK;
    const cg_status status = cg_schedule_prepare(&plan->request, &routes.list[0],
                                                 (int)plan->request.overrides.variant, &plan->schedule);
    if (status != CG_OK)
        plan->schedule = (cg_schedule){0};
    return status == CG_UNSUPPORTED ? CG_OK : status;
}

/* The verdict is cached either way. Forecasts alone give it, even with `benchmark`. */
static cg_status find_verdict(const party *self, int carrier, unsigned members, cg_plan **plan) {
    cg_request request;
    cg_request_of(&self->calls[carrier], &request);
    request.benchmark = false;
    *plan = cg_plan_cache_find(&request);
    if (*plan)
        return CG_OK;
    const cg_backend *backend = cg_backend_of(request.problem.device);
    CG_TRY(backend->enter(request.problem.device.index));
    cg_plan *built = calloc(1, sizeof *built);
    if (built)
        built->request = request;
    const cg_status status =
        built ? decide(self, members, built) : CG_FAIL(CG_OUT_OF_MEMORY, "no host memory for a plan");
    backend->leave();
    if (status == CG_OK)
        *plan = cg_plan_cache_add(built);
    else
        free(built);
    return status;
}

/* Tries all the riders that there could be, then fewer. */
static cg_status plan_riders(party *self, int carrier, cg_plan **plans) {
    unsigned eligible = 0;
    for (int i = 0; i < self->count; i++)
        eligible |= (unsigned)can_ride(&self->calls[carrier], &self->calls[i]) << (unsigned)i;
    _Static_assert(CG_MAX_TOGETHER == 3, "these are all the sets of two riders");
    const unsigned first = eligible & -eligible;
    const unsigned choices[] = {eligible, first == eligible ? 0 : first, eligible & ~first};
    for (size_t choice = 0; choice < CG_COUNT_OF(choices) && !plans[carrier]; choice++) {
        const unsigned members = choices[choice] | 1U << (unsigned)carrier;
        cg_plan *verdict = NULL;
        if (choices[choice] == 0 || !board(self, carrier, choices[choice]))
            continue;
        CG_TRY(find_verdict(self, carrier, members, &verdict));
        for (int i = 0; verdict->schedule.route.family && i < self->count; i++)
            plans[i] = has(members, i) ? cg_plan_share(verdict) : NULL;
        cg_plan_destroy(verdict);
    }
    board(self, carrier, 0);
    return CG_OK;
}

static cg_status plan_party(int32_t count, const cg_conv *const *convs, void *stream, cg_plan **plans,
                            party *self) {
    if (!plans)
        return CG_FAIL(CG_INVALID_VALUE, "plans is NULL, but must point to where the plans go");
    for (int i = 0; i < count && count <= CG_MAX_TOGETHER; i++)
        plans[i] = NULL;
    CG_TRY(check_party(count, convs, self));
    const int carrier = find_carrier(self);
    cg_status status = carrier < 0 ? CG_OK : plan_riders(self, carrier, plans);
    for (int i = 0; i < count && status == CG_OK; i++)
        status = plans[i] ? CG_OK : cg_plan_call(&self->calls[i], stream, &plans[i]);
    for (int i = 0; i < count && status != CG_OK; i++) {
        cg_plan_destroy(plans[i]);
        plans[i] = NULL;
    }
    return status;
}

cg_status cg_plans_create(int32_t count, const cg_conv *const *convs, void *stream, cg_plan **plans) {
    party self;
    return plan_party(count, convs, stream, plans, &self);
}

/* Boards the calls that share a carrier's plan, and tells which those are. */
static cg_status board_planned(party *self, cg_plan *const *plans, unsigned *riders) {
    const int carrier = find_carrier(self);
    *riders = 0;
    for (int i = 0; carrier >= 0 && i < self->count; i++) {
        if (plans[i] != plans[carrier] || self->calls[i].problem.op == CG_OP_WEIGHT)
            continue;
        *riders |= 1U << (unsigned)i;
        if (!can_ride(&self->calls[carrier], &self->calls[i]) || !board(self, carrier, *riders))
            return CG_FAIL(
                CG_INVALID_VALUE,
                "convs[%d] was planned to share a kernel with convs[%d], but now differs from it in "
                "grad_output, geometry or options, or lacks data; make plans for these calls",
                i, carrier);
    }
    return CG_OK;
}

static cg_status run_party(party *self, cg_plan *const *plans, void *workspace, size_t workspace_bytes,
                           void *stream) {
    unsigned riders = 0;
    CG_TRY(board_planned(self, plans, &riders));
    for (int i = 0; i < self->count; i++) {
        if (!has(riders, i))
            CG_TRY(cg_plan_match(plans[i], &self->calls[i]));
        CG_TRY(cg_plan_check_workspace(plans[i], workspace, workspace_bytes));
    }
    CG_TRY(check_apart(self));
    for (int i = 0; i < self->count; i++)
        if (!has(riders, i))
            CG_TRY(cg_plan_run_matched(plans[i], &self->calls[i], workspace, stream));
    return CG_OK;
}

cg_status cg_plans_run(int32_t count, cg_plan *const *plans, const cg_conv *const *convs, void *workspace,
                       size_t workspace_bytes, void *stream) {
    if (!plans)
        return CG_FAIL(CG_INVALID_VALUE, "plans is NULL");
    party self;
    CG_TRY(check_party(count, convs, &self));
    for (int i = 0; i < count; i++)
        if (!plans[i])
            return CG_FAIL(CG_INVALID_VALUE, "plans[%d] is NULL", i);
    return run_party(&self, plans, workspace, workspace_bytes, stream);
}

cg_status cg_plans_perform(int32_t count, const cg_conv *const *convs, cg_allocator allocate, void *context,
                           void *stream, cg_plan **plans) {
    party self;
    CG_TRY(plan_party(count, convs, stream, plans, &self));
    size_t bytes = 0;
    for (int i = 0; i < count; i++)
        bytes = cg_plan_workspace(plans[i]) > bytes ? cg_plan_workspace(plans[i]) : bytes;
    void *workspace = NULL;
    CG_TRY(cg_ask_allocator(allocate, context, bytes, &workspace));
    return run_party(&self, plans, workspace, bytes, stream);
}
