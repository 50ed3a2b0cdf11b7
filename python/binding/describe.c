/* From a call's arguments to a cg_conv for each of its passes. */
#include "call.h"
#include "lazy.h"

enum { LEADING_AXES = 2 }; /* before the spatial ones: batch and channels, or a weight's two */

static bool take_operands(cg_py_call *call) {
    PyObject *const *of = call->arguments.of;
    cg_py_arrays *arrays = &call->arrays;
    cg_conv *conv = &call->conv;
    return (!of[CG_ARG_INPUT] || cg_py_take_operand(arrays, "input", of[CG_ARG_INPUT], &conv->input)) &&
           (!of[CG_ARG_WEIGHT] || cg_py_take_operand(arrays, "weight", of[CG_ARG_WEIGHT], &conv->weight)) &&
           (!of[CG_ARG_BIAS] || cg_py_take(arrays, "bias", of[CG_ARG_BIAS], CG_PY_READ, &conv->bias)) &&
           (!of[CG_ARG_GRAD_OUTPUT] ||
            cg_py_take_operand(arrays, "grad_output", of[CG_ARG_GRAD_OUTPUT], &conv->grad_output)) &&
           (!of[CG_ARG_RESIDUAL] ||
            cg_py_take(arrays, "residual", of[CG_ARG_RESIDUAL], CG_PY_READ, &conv->residual)) &&
           (!of[CG_ARG_RELU_OUTPUT] ||
            cg_py_take(arrays, "relu_output", of[CG_ARG_RELU_OUTPUT], CG_PY_READ, &conv->relu_output)) &&
           (!of[CG_ARG_INPUT_SIZE] || cg_py_read_size("input_size", of[CG_ARG_INPUT_SIZE], &conv->input)) &&
           (!of[CG_ARG_WEIGHT_SIZE] || cg_py_read_size("weight_size", of[CG_ARG_WEIGHT_SIZE], &conv->weight));
}

/* conv_bias has no weight to tell whether the first axis is the batch, so it gets a shape that does. */
static bool imply_weight(cg_py_call *call) {
    PyObject *grad_output = call->arguments.of[CG_ARG_GRAD_OUTPUT];
    const cg_tensor *tensor = &call->conv.grad_output;
    bool batched = tensor->rank > LEADING_AXES;
    if ((cg_py_is_lazy(grad_output) && !cg_py_lazy_is_batched(grad_output, &batched)) ||
        !cg_py_read_flag(call->arguments.of[CG_ARG_BATCHED], &batched))
        return false;
    int spatial = tensor->rank - 1 - batched;
    if (spatial < 1 || spatial > CG_MAX_SPATIAL)
        return cg_py_fail(PyExc_ValueError,
                          "grad_output has %d axes, but should have %schannels and 1 to 3 spatial axes",
                          tensor->rank, batched ? "a batch axis, " : "");
    call->conv.weight = cg_py_implied_weight(tensor, batched);
    return true;
}

/* A wrong rank is left for the library to explain. */
static bool take_edits(cg_py_call *call, cg_py_parameter parameter, const cg_tensor *tensor,
                       cg_edits *storage, const cg_edits **edits) {
    PyObject *operand = call->arguments.of[parameter];
    int missing_axes = call->conv.weight.rank - tensor->rank;
    if (!operand || !cg_py_is_lazy(operand) || missing_axes < 0 || missing_axes > 1)
        return true;
    *edits = storage;
    return cg_py_take_edits(&call->arrays, operand, missing_axes == 0, call->conv.compact, storage);
}

static bool read_mask(cg_py_call *call) {
    bool wanted[CG_PY_MAX_PASSES];
    const bool ok = cg_py_read_mask(call->arguments.of[CG_ARG_MASK], CG_PY_MAX_PASSES, wanted);
    for (int i = 0; i < call->signature->passes; i++)
        call->passes[i].wanted = wanted[i];
    return ok;
}

/* Leaves out what the pass has no use for, as conv_backward's arguments serve three. */
static cg_conv conv_of_pass(cg_conv conv, cg_pass pass) {
    conv.pass = pass;
    if (pass == CG_GRAD_INPUT || pass == CG_GRAD_BIAS)
        conv.input_edits = NULL;
    if (pass == CG_GRAD_INPUT)
        conv.per_sample = conv.compact = false;
    if (pass == CG_GRAD_WEIGHT || pass == CG_GRAD_BIAS)
        conv.residual = conv.relu_output = (cg_tensor){0};
    return conv;
}

bool cg_py_describe(cg_py_call *call) {
    cg_conv *conv = &call->conv;
    *conv = (cg_conv)CG_CONV_INIT;
    bool bias_alone = call->signature->pass[0] == CG_GRAD_BIAS; /* no geometry bears on it */
    if (!take_operands(call) || (bias_alone && !imply_weight(call)) ||
        !cg_py_read_defaults(&call->arrays, conv) || !cg_py_read_options(&call->arguments, conv) ||
        !read_mask(call))
        return false;
    int spatial = conv->weight.rank - LEADING_AXES;
    if (spatial >= 1 && spatial <= CG_MAX_SPATIAL &&
        !((bias_alone || cg_py_read_geometry(&call->arguments, spatial, conv)) &&
          take_edits(call, CG_ARG_INPUT, &conv->input, &call->input_edits, &conv->input_edits) &&
          take_edits(call, CG_ARG_WEIGHT, &conv->weight, &call->weight_edits, &conv->weight_edits) &&
          take_edits(call, CG_ARG_GRAD_OUTPUT, &conv->grad_output, &call->grad_output_edits,
                     &conv->grad_output_edits)))
        return false;
    for (int i = 0; i < call->signature->passes; i++)
        call->passes[i].conv = conv_of_pass(*conv, call->signature->pass[i]);
    return true;
}
