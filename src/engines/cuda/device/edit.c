#include "engines/cuda/device/edit.h"

cg_values_args cg_values_of(const cg_view *view) {
    cg_values_args values = {.data = view->data, .type = (int32_t)view->dtype};
    memcpy(values.strides, view->strides, sizeof values.strides);
    return values;
}

static cg_values_args number_of(double number) {
    return (cg_values_args){.number = number, .single = (float)number};
}

static cg_values_args coefficient_of(const cg_operand *operand, int which) {
    return operand->coefficients[which].kind == CG_COEFFICIENT_ARRAY
               ? cg_values_of(&operand->coefficients[which].array)
               : number_of(cg_coefficient_number(operand, which));
}

cg_edit_args cg_edit_args_of(const cg_operand *operand) {
    return (cg_edit_args){{coefficient_of(operand, CG_SCALE), coefficient_of(operand, CG_SHIFT)},
                          (float)operand->nonlinear.slope};
}

cg_nonlinear_args cg_nonlinear_args_of(const cg_operand *operand) {
    if (!cg_operand_is_nonlinear(operand))
        return (cg_nonlinear_args){0};
    const cg_nonlinear *own = &operand->nonlinear;
    const cg_coefficient *index = &operand->coefficients[CG_INDEX];
    cg_nonlinear_args args = {coefficient_of(operand, CG_THRESHOLD),
                              coefficient_of(operand, CG_STEP),
                              number_of(own->slope),
                              (int64_t)index->number,
                              .seed = own->seed,
                              own->added_seed};
    memcpy(args.index_strides, index->array.strides, sizeof args.index_strides);
    args.steps = (operand->coefficients[CG_THRESHOLD].kind ? CG_HAS_THRESHOLD : 0) +
                 (index->kind ? CG_IS_STOCHASTIC : 0) + own->activation * CG_ACTIVATION_UNIT +
                 own->grid * CG_GRID_UNIT + (int32_t)operand->storage * CG_STORAGE_UNIT;
    args.codes = (const unsigned char *)operand->codes;
    args.blocking = operand->blocking;
    args.first_code = cg_operand_code_offset(operand, operand->view.data);
    return args;
}

/* A missing coefficient counts as its neutral number, which saves compiles. */
int64_t cg_edit_code(const cg_operand *operand, bool tells_planes) {
    if (!cg_operand_changes_values(operand))
        return 0;
    int64_t code = operand->nonlinear.activation;
    for (int i = CG_LINEAR_COEFFICIENTS - 1; i >= 0; i--) {
        const cg_coefficient *each = &operand->coefficients[i];
        const int64_t kind = tells_planes ? cg_coefficient_kind_of(each) : each->kind;
        code = (code * CG_EDIT_FIELD + each->array.dtype) * CG_EDIT_FIELD +
               (kind == CG_COEFFICIENT_NONE ? CG_COEFFICIENT_NUMBER : kind);
    }
    return code;
}
