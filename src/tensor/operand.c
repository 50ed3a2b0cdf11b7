#include "tensor/operand.h"

#include "base/integer.h"

int64_t cg_selection_entry(const cg_selection *selection, int64_t j) {
    int64_t position = j;
    if (selection->kind == CG_SELECTION_RANGE) {
        position = selection->start + j * selection->step;
    } else if (selection->kind == CG_SELECTION_MASK) {
        position = selection->data[j * selection->step] ? j : -1;
    } else if (selection->kind == CG_SELECTION_INDICES) {
        position = selection->dtype == CG_INT64 ? ((const int64_t *)selection->data)[j * selection->step]
                                                : ((const int32_t *)selection->data)[j * selection->step];
        position += position < 0 ? selection->extent : 0;
    }
    return position - selection->origin;
}

bool cg_selection_holds(const cg_selection *selection, int64_t position) {
    switch (selection->kind) {
    case CG_SELECTION_RANGE: {
        const int64_t distance = position + selection->origin - selection->start;
        return distance % selection->step == 0 && distance / selection->step >= 0 &&
               distance / selection->step < selection->count;
    }
    case CG_SELECTION_MASK:
        return selection->data[(position + selection->origin) * selection->step] != 0;
    case CG_SELECTION_INDICES:
        for (int64_t j = 0; j < selection->count; j++)
            if (cg_selection_entry(selection, j) == position)
                return true;
        return false;
    default:
        return true;
    }
}

int64_t cg_selection_bound(const cg_selection *selection, int64_t length) {
    return selection->kind == CG_SELECTION_ALL ? length : cg_min(selection->count, length);
}

cg_coefficient_kind cg_coefficient_kind_of(const cg_coefficient *coefficient) {
    const int64_t *strides = coefficient->array.strides;
    const bool per_plane =
        coefficient->kind == CG_COEFFICIENT_ARRAY && (strides[CG_D] | strides[CG_H] | strides[CG_W]) == 0;
    return per_plane ? CG_COEFFICIENT_PER_PLANE : (cg_coefficient_kind)coefficient->kind;
}

unsigned cg_operand_edits(const cg_operand *operand) {
    unsigned edits = cg_operand_is_costly(operand) ? CG_EDIT_COSTLY
                                                   : (operand->nonlinear.activation ? CG_EDIT_RECTIFIER : 0);
    for (const cg_coefficient *each = operand->coefficients;
         each < operand->coefficients + CG_LINEAR_COEFFICIENTS; each++)
        if (each->kind != CG_COEFFICIENT_NONE)
            edits |=
                cg_coefficient_kind_of(each) == CG_COEFFICIENT_ARRAY ? CG_EDIT_PER_PIXEL : CG_EDIT_PER_PLANE;
    for (int axis = 0; axis < CG_AXES; axis++)
        if (operand->selections[axis].kind != CG_SELECTION_ALL)
            edits |= axis < CG_D ? CG_EDIT_PLANE_SELECTION : CG_EDIT_WINDOW;
    return edits;
}

cg_operand cg_operand_over(const cg_operand *operand, cg_view values) {
    cg_operand chosen = {values};
    memcpy(chosen.selections, operand->selections, sizeof chosen.selections);
    return chosen;
}

void cg_operand_views(cg_operand *operand, cg_view *views[CG_OPERAND_VIEWS]) {
    views[0] = &operand->view;
    for (int i = 0; i < CG_COEFFICIENTS; i++)
        views[1 + i] = &operand->coefficients[i].array;
}

void cg_operand_narrow(cg_operand *operand, int axis, int64_t start, int64_t count, int64_t step) {
    cg_view_narrow(&operand->view, axis, start, count, step);
    for (cg_coefficient *each = operand->coefficients; each < operand->coefficients + CG_COEFFICIENTS;
         each++) {
        if (each->kind == CG_COEFFICIENT_OFFSET && count > 0)
            each->number += (double)(start * each->array.strides[axis]);
        if (each->kind == CG_COEFFICIENT_ARRAY || each->kind == CG_COEFFICIENT_OFFSET)
            cg_view_narrow(&each->array, axis, start, count, step);
    }
    if (operand->selections[axis].kind != CG_SELECTION_ALL)
        operand->selections[axis].origin += start;
}
