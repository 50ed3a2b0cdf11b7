#include "plan/finish.h"

#include "base/error.h"
#include "plan/registry.h"

/* A result as `count` views, `stride` elements apart. Per-sample weights have six axes: they make one view
 * [N, K, C, depth * height, width] where those two axes merge, and else one view a sample. */
typedef struct parts {
    cg_view view;
    int64_t count, stride;
    int row_axis; /* where K is */
} parts;

static bool depth_and_height_merge(const cg_view *w) {
    return w->shape[CG_D] == 1 || w->shape[CG_H] == 1 ||
           w->strides[CG_D] == w->shape[CG_H] * w->strides[CG_H];
}

static parts parts_of(const cg_problem *problem, bool merge) {
    cg_view view = *cg_problem_result(problem);
    if (problem->compact_rows)
        view.shape[0] = problem->y.selections[CG_C].count;
    if (problem->compact_columns)
        view.shape[1] = problem->x.selections[CG_C].count;
    const int64_t samples = problem->per_sample ? problem->y.view.shape[CG_N] : 1;
    if (samples == 1 || !merge)
        return (parts){view, samples, problem->sample_stride, 0};

    if (view.shape[CG_H] == 1)
        view.strides[CG_H] = view.strides[CG_D];
    view.shape[CG_H] *= view.shape[CG_D];
    for (int axis = CG_D; axis > 0; axis--) {
        view.shape[axis] = view.shape[axis - 1];
        view.strides[axis] = view.strides[axis - 1];
    }
    view.shape[0] = samples;
    view.strides[0] = problem->sample_stride;
    return (parts){view, 1, 0, 1};
}

static parts result_parts(const cg_problem *problem) {
    return parts_of(problem, depth_and_height_merge(&problem->w));
}

static cg_view part(const parts *all, int64_t i) {
    cg_view view = all->view;
    cg_view_advance(&view, i * all->stride);
    return view;
}

static cg_status write_bias(const cg_problem *problem, bool accumulate, const cg_queue *queue) {
    cg_copy copy = {.target = *cg_problem_result(problem),
                    .source.view = problem->epilogue.bias,
                    .accumulate = accumulate};
    for (int axis = 0; axis < CG_AXES; axis++)
        copy.source.view.shape[axis] = copy.target.shape[axis];
    return cg_backend_of(queue->device)->copy(queue, &copy);
}

cg_status cg_finish_epilogue(const cg_problem *problem, const cg_queue *queue) {
    return write_bias(problem, true, queue);
}

cg_status cg_finish_late_steps(const cg_problem *problem, const cg_queue *queue) {
    if (!(cg_problem_late_steps(problem) & CG_EPILOGUE_ELEMENTWISE))
        return CG_OK;
    return cg_backend_of(queue->device)
        ->apply_epilogue(queue, cg_problem_image(problem), &problem->epilogue.late);
}

cg_status cg_finish_without_terms(const cg_problem *problem, const cg_queue *queue) {
    if (problem->epilogue.bias.dtype != CG_ABSENT)
        return write_bias(problem, problem->accumulate, queue);
    if (problem->accumulate)
        return CG_OK;
    const parts result = result_parts(problem);
    for (int64_t i = 0; i < result.count; i++)
        CG_TRY(cg_backend_of(queue->device)->copy(queue, &(cg_copy){.target = part(&result, i)}));
    return CG_OK;
}

static cg_status finish_norms(const cg_problem *problem, const cg_view *sums, const cg_queue *queue) {
    const int64_t shape[CG_AXES] = {problem->norms.shape[CG_N], 1, 1, 1, cg_view_count(sums)};
    const cg_view rows = cg_view_dense(sums->data, sums->dtype, shape, CG_CHANNELS_FIRST);
    return cg_backend_of(queue->device)->row_norms(queue, &rows, &problem->norms, problem->accumulate);
}

cg_status cg_finish_staged(const cg_problem *problem, const cg_problem *inner, const cg_queue *queue) {
    if (problem->op == CG_OP_WEIGHT_NORMS)
        return finish_norms(problem, &inner->w, queue);

    const bool merge = depth_and_height_merge(&problem->w);
    const parts target = parts_of(problem, merge), source = parts_of(inner, merge);
    cg_copy copy = {.accumulate = problem->accumulate};
    if (problem->op == CG_OP_DATA)
        for (int spatial = 0; spatial < CG_MAX_SPATIAL; spatial++)
            copy.offset[CG_D + spatial] = inner->pad[spatial] - problem->pad[spatial];
    if (problem->compact_rows)
        copy.gather[target.row_axis] = problem->y.selections[CG_C];
    if (problem->compact_columns)
        copy.gather[target.row_axis + 1] = problem->x.selections[CG_C];
    for (int64_t i = 0; i < target.count; i++) {
        copy.target = part(&target, i);
        copy.source.view = part(&source, i);
        CG_TRY(cg_backend_of(queue->device)->copy(queue, &copy));
    }
    return CG_OK;
}

cg_status cg_finish_indices(const cg_problem *problem, const cg_queue *queue) {
    const cg_backend *backend = cg_backend_of(queue->device);
    const cg_selection *selections[] = {&problem->x.selections[CG_N], &problem->x.selections[CG_C],
                                        &problem->y.selections[CG_N], &problem->y.selections[CG_C]};
    for (int p = 0; backend->poison && p < 4; p++) {
        if (selections[p]->kind != CG_SELECTION_INDICES || selections[p]->count == 0)
            continue;
        const parts result = result_parts(problem);
        for (int64_t i = 0; i < result.count; i++) {
            const cg_view target = part(&result, i);
            CG_TRY(backend->poison(queue, selections[p], &target));
        }
    }
    return CG_OK;
}
