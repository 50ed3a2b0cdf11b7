#include "conv/problem.h"

_Static_assert(sizeof(cg_problem) == 4 * sizeof(int32_t) + 2 * sizeof(cg_operand) +
                                         (CG_EPILOGUE_VIEWS + 5) * sizeof(cg_view) + 2 * sizeof(void *) +
                                         16 * sizeof(int64_t) + 8 * sizeof(bool),
               "cg_problem is compared by its bytes, so it must have no padding");

const cg_view *cg_problem_result(const cg_problem *problem) {
    switch (problem->op) {
    case CG_OP_FORWARD:
        return &problem->y.view;
    case CG_OP_DATA:
        return &problem->x.view;
    case CG_OP_WEIGHT_NORMS:
        return &problem->norms;
    default:
        return &problem->w;
    }
}

cg_problem cg_problem_unstaged(const cg_problem *problem) {
    cg_problem sources = *problem;
    const cg_problem *given = problem->unstaged;
    if (!given)
        return sources;
    sources.unstaged = NULL;
    if (problem->op != CG_OP_DATA) {
        sources.x = given->x;
        memcpy(sources.pad, given->pad, sizeof sources.pad);
    }
    if (problem->op != CG_OP_FORWARD)
        sources.y = given->y;
    if (!cg_problem_reduces(problem))
        sources.w = given->w;
    return sources;
}

bool cg_problem_is_empty(const cg_problem *problem) {
    return cg_view_count(cg_problem_result(problem)) == 0 ||
           (problem->per_sample && problem->y.view.shape[CG_N] == 0) ||
           (problem->compact_rows && problem->y.selections[CG_C].count == 0) ||
           (problem->compact_columns && problem->x.selections[CG_C].count == 0);
}

static bool holds_nothing(const cg_operand *operand) {
    for (int axis = 0; axis < CG_AXES; axis++)
        if (cg_selection_bound(&operand->selections[axis], operand->view.shape[axis]) == 0)
            return true;
    return false;
}

bool cg_problem_has_no_terms(const cg_problem *problem) {
    return holds_nothing(&problem->y) || (problem->op != CG_OP_BIAS && holds_nothing(&problem->x));
}

void cg_problem_views(cg_problem *problem, cg_view *views[CG_PROBLEM_VIEWS]) {
    cg_operand_views(&problem->x, views);
    cg_operand_views(&problem->y, views + CG_OPERAND_VIEWS);
    views += 2 * CG_OPERAND_VIEWS;
    *views++ = &problem->w;
    *views++ = &problem->epilogue.bias;
    for (int i = 0; i < CG_LATE_IMAGES; i++)
        *views++ = &problem->epilogue.late.images[i];
    for (int i = 0; i < CG_LATE_VECTORS; i++)
        *views++ = &problem->epilogue.late.vectors[i];
    *views++ = &problem->norms;
    *views++ = &problem->fused.x;
    *views++ = &problem->fused.filters;
    *views = &problem->fused.bias;
}

void cg_problem_drop_steps(cg_problem *problem, unsigned steps) {
    cg_late_steps *late = &problem->epilogue.late;
    if (steps & CG_EPILOGUE_ELEMENTWISE) {
        *late = (cg_late_steps){0};
        problem->relu_output_is_x = false;
    } else {
        *late = (cg_late_steps){{late->images[CG_LATE_RESIDUAL], late->images[CG_LATE_RELU_OUTPUT]},
                                .negative_passes = late->negative_passes};
    }
}

static void strip_edits(cg_operand *operand) {
    for (int i = 0; i < CG_COEFFICIENTS; i++)
        operand->coefficients[i].number = 0;
    operand->codes = NULL;
    operand->blocking = (cg_blocking){0};
    operand->nonlinear = (cg_nonlinear){operand->nonlinear.activation, operand->nonlinear.grid};
    for (int axis = 0; axis < CG_AXES; axis++) {
        operand->selections[axis].data = NULL;
        operand->selections[axis].origin = 0;
    }
}

void cg_problem_strip(cg_problem *problem) {
    cg_view *views[CG_PROBLEM_VIEWS];
    cg_problem_views(problem, views);
    for (int i = 0; i < CG_PROBLEM_VIEWS; i++)
        views[i]->data = NULL;
    problem->unstaged = NULL;
    problem->prologue.norm = NULL;
    strip_edits(&problem->x);
    strip_edits(&problem->y);
}

double cg_problem_flops(const cg_problem *problem) {
    const cg_view *w = &problem->w;
    return 2.0 * (double)cg_view_count(&problem->y.view) * (double)(w->shape[CG_C] * cg_view_pixels(w));
}

double cg_problem_bytes(const cg_problem *problem) {
    const double weights = problem->per_sample ? (double)problem->y.view.shape[CG_N] : 1;
    return (double)cg_view_bytes(&problem->x.view) + (double)cg_view_bytes(&problem->y.view) +
           weights * (double)cg_view_bytes(&problem->w);
}
