#include "plan/gathering.h"

#include "base/error.h"
#include "base/integer.h"
#include "plan/registry.h"

enum { CHANNEL_UNIT = 8, MOST_CHANNELS = 1 << 20 };

int64_t cg_gathered_channels(const cg_call *call) {
    const cg_problem *problem = &call->problem;
    const cg_view *view = &problem->y.view;
    const cg_selection *chosen = &problem->y.selections[CG_C];
    const bool is_listed = chosen->kind == CG_SELECTION_INDICES || chosen->kind == CG_SELECTION_RANGE;
    const bool is_plain = !call->conv->transposed && problem->groups == 1 &&
                          problem->op != CG_OP_WEIGHT_NORMS && !problem->accumulate && !problem->per_sample &&
                          !cg_problem_is_compact(problem);
    if (!is_listed || !is_plain || cg_problem_is_empty(problem) || cg_problem_has_no_terms(problem) ||
        view->dtype == CG_FLOAT64 || view->shape[CG_C] > MOST_CHANNELS ||
        cg_view_layout(view, CG_CHANNELS_FIRST) != CG_CHANNELS_LAST)
        return 0;
    const int64_t channels = cg_round_up(chosen->count, CHANNEL_UNIT);
    return 2 * channels <= view->shape[CG_C] ? channels : 0;
}

static cg_view narrowed(const cg_view *w, int64_t rows) {
    cg_view view = *w;
    view.shape[0] = rows;
    return cg_view_dense(NULL, w->dtype, view.shape, cg_view_layout(w, CG_CHANNELS_FIRST));
}

/* A count, the list and the places. */
static int64_t list_bytes(const cg_view *w) {
    return cg_round_up((1 + 2 * w->shape[0]) * (int64_t)sizeof(int32_t), CG_WORKSPACE_ALIGNMENT);
}

int64_t cg_gathering_bytes(const cg_call *call) {
    const cg_view w = narrowed(&call->problem.w, cg_gathered_channels(call));
    return list_bytes(&call->problem.w) + cg_round_up(cg_view_bytes(&w), CG_WORKSPACE_ALIGNMENT);
}

void cg_gathering_begin(cg_call *call, const cg_selection *chosen) {
    cg_problem *problem = &call->problem;
    call->gathering = (cg_gathering){*chosen, problem->w, call->shared_bytes};
    call->shared_bytes += list_bytes(&problem->w);
    if (!call->weight_bytes)
        call->weight = (cg_operand){problem->w};
    problem->y.selections[CG_C] = (cg_selection){0};
    problem->w = narrowed(&problem->w, problem->y.view.shape[CG_C]);
    call->weight_bytes = cg_round_up(cg_view_bytes(&problem->w), CG_WORKSPACE_ALIGNMENT);
}

cg_status cg_gathering_resolve(const cg_call *call, const cg_queue *queue, char *workspace) {
    const cg_gathering *self = &call->gathering;
    int32_t *list = (int32_t *)(workspace + self->lists_at);
    const int64_t length = self->whole.shape[0];
    return cg_backend_of(queue->device)->resolve(queue, &self->chosen, length, list, list + 1 + length);
}

/* With this extent, an entry of -1 lies just outside either view, and so gives zeros. */
static cg_selection entries(const cg_call *call, const char *workspace, int64_t first, int64_t count) {
    const int64_t offset = call->gathering.lists_at + first * (int64_t)sizeof(int32_t);
    return (cg_selection){CG_SELECTION_INDICES,
                          CG_INT32,
                          workspace ? workspace + offset : NULL,
                          .step = 1,
                          .count = count,
                          .extent = call->gathering.whole.shape[0] + 1};
}

cg_selection cg_gathering_list(const cg_call *call, const char *workspace) {
    return cg_call_gathers(call) ? entries(call, workspace, 1, call->problem.w.shape[0]) : (cg_selection){0};
}

cg_status cg_gathering_finish(const cg_call *call, const cg_problem *problem, const cg_queue *queue,
                              const char *workspace) {
    const cg_gathering *self = &call->gathering;
    const cg_backend *backend = cg_backend_of(queue->device);
    const int64_t rows = self->whole.shape[0];
    const bool spreads = cg_problem_reduces(problem);
    if (spreads)
        CG_TRY(backend->copy(
            queue,
            &(cg_copy){self->whole, {problem->w}, .gather = {entries(call, workspace, 1 + rows, rows)}}));
    const cg_selection *const choices[] = {&self->chosen, &problem->y.selections[CG_N],
                                           &problem->x.selections[CG_N], &problem->x.selections[CG_C]};
    for (size_t i = 0; i < CG_COUNT_OF(choices); i++)
        if (choices[i]->kind == CG_SELECTION_INDICES)
            CG_TRY(backend->poison(queue, choices[i], spreads ? &self->whole : cg_problem_result(problem)));
    return CG_OK;
}
