/* A convolution layer in eager mode. */
#include "call.h"
#include "eager.h"
#include "torch.h"

/* The fields of convgrad._ops.eager_conv.ConvRoutine, and of convgrad._ops.layer.Layer. */
enum { LAYER, APPLY, INPUT_DTYPE, WEIGHT, BIAS, OUTPUT, GRAD_INPUT, GRAD_WEIGHT, GRAD_BIAS, FIELDS };
enum { STRIDE, BEFORE, AFTER, DILATION, GROUPS, TRANSPOSED, OUTPUT_PADDING, BENCHMARK, DETERMINISTIC, TF32 };

static bool read_axes(PyObject *layer, int field, int64_t *values) {
    PyObject *tuple = PyTuple_GetItem(layer, field);
    const Py_ssize_t count = tuple ? PyTuple_Size(tuple) : -1;
    for (Py_ssize_t axis = 0; axis < count && axis < CG_MAX_SPATIAL; axis++)
        values[axis] = PyLong_AsLongLong(PyTuple_GetItem(tuple, axis));
    return !PyErr_Occurred();
}

static bool read_flag(PyObject *layer, int field, bool *flag) {
    PyObject *value = PyTuple_GetItem(layer, field);
    *flag = value == Py_None ? *flag : value == Py_True;
    return value != NULL;
}

static bool read_layer(cg_py_call *call, PyObject *routine) {
    cg_conv *conv = &call->conv;
    PyObject *layer = PyTuple_GetItem(routine, LAYER);
    if (!(layer && cg_py_read_defaults(&call->arrays, conv) && read_flag(layer, TF32, &conv->allow_tf32) &&
          read_flag(layer, DETERMINISTIC, &conv->deterministic) &&
          read_flag(layer, BENCHMARK, &conv->benchmark) && read_flag(layer, TRANSPOSED, &conv->transposed)))
        return false;
    conv->groups = PyLong_AsLongLong(PyTuple_GetItem(layer, GROUPS));
    return read_axes(layer, STRIDE, conv->stride) && read_axes(layer, BEFORE, conv->padding_before) &&
           read_axes(layer, AFTER, conv->padding_after) && read_axes(layer, DILATION, conv->dilation) &&
           read_axes(layer, OUTPUT_PADDING, conv->output_padding) &&
           cg_py_current_stream(&call->arrays, &call->stream);
}

/* Returns the pass's result, borrowed: None if the routine has no recipe for it. */
static PyObject *add_pass(cg_py_call *call, int index, cg_pass kind, PyObject *recipe) {
    if (!recipe || recipe == Py_None)
        return recipe;
    cg_py_pass *pass = &call->passes[index];
    cg_conv *conv = &pass->conv;
    *conv = call->conv;
    conv->pass = kind;
    pass->wanted = true;
    PyObject *result = cg_py_make(&call->arrays, recipe, &conv->result);
    if (kind == CG_GRAD_INPUT) /* a gradient has the shape of its tensor */
        conv->input = conv->result;
    if (kind == CG_GRAD_WEIGHT)
        conv->weight = conv->result;
    if (kind == CG_GRAD_BIAS) /* without a weight, the first axis is the batch */
        conv->weight = (cg_tensor){0};
    return result;
}

/* The library copies only what has a batch and channels. */
static cg_tensor as_matrix(cg_tensor tensor) {
    if (tensor.rank == 1) {
        tensor.rank = 2;
        tensor.shape[1] = tensor.strides[1] = 1;
    }
    return tensor;
}

/* Puts autocast's copy of a parameter in the place of `tensor`. Returns that, borrowed, or else `array`. */
static PyObject *round_parameter(cg_py_call *call, PyObject *recipe, PyObject *array, cg_tensor *tensor) {
    if (recipe == Py_None)
        return array;
    const cg_tensor source = as_matrix(*tensor);
    PyObject *rounded = cg_py_make(&call->arrays, recipe, tensor);
    if (!rounded)
        return NULL;
    const cg_tensor target = as_matrix(*tensor);
    PyThreadState *thread = PyEval_SaveThread();
    const cg_status status = cg_materialize(&source, NULL, true, &target, call->stream);
    PyEval_RestoreThread(thread);
    return cg_py_check(status) ? rounded : NULL;
}

/* PyTorch rounds the input, as a second derivative needs a graph that leads back to it. */
static PyObject *round_input(cg_py_call *call, PyObject *dtype, PyObject *input) {
    if (dtype == Py_None)
        return input;
    return cg_py_hold(&call->arrays, PyObject_CallMethod(input, "to", "O", dtype), &call->conv.input);
}

static PyObject *forward(cg_py_call *call, PyObject *routine, PyObject *rules, PyObject *const *sources) {
    PyObject *of[FIELDS];
    for (int i = 0; i < FIELDS; i++)
        of[i] = PyTuple_GetItem(routine, i);
    cg_conv *conv = &call->conv;
    PyObject *input = read_layer(call, routine) ? round_input(call, of[INPUT_DTYPE], sources[0]) : NULL;
    PyObject *weight = input ? round_parameter(call, of[WEIGHT], sources[1], &conv->weight) : NULL;
    PyObject *bias = weight ? round_parameter(call, of[BIAS], sources[2], &conv->bias) : NULL;
    PyObject *output = bias ? add_pass(call, 0, CG_FORWARD, of[OUTPUT]) : NULL;
    if (!output || !cg_py_perform(call))
        return NULL;
    if (of[APPLY] == Py_None)
        return Py_NewRef(output);

    /* An operand is saved only if the other one's gradient is needed. */
    const bool needs_input = of[GRAD_INPUT] != Py_None, needs_weight = of[GRAD_WEIGHT] != Py_None;
    PyObject *source = needs_weight && weight != sources[1] ? sources[1] : Py_None;
    PyObject *saved = PyTuple_Pack(2, needs_weight ? input : Py_None, needs_input ? weight : Py_None);
    PyObject *state = saved ? PyTuple_Pack(3, routine, rules, source) : NULL;
    PyObject *made = state ? PyTuple_Pack(3, output, saved, state) : NULL;
    Py_XDECREF(saved);
    Py_XDECREF(state);
    PyObject *recorded =
        made ? PyObject_CallFunctionObjArgs(of[APPLY], made, sources[0], sources[1], sources[2], NULL) : NULL;
    Py_XDECREF(made);
    return recorded;
}

PyObject *cg_py_eager_conv(PyObject *module, PyObject *const *values, Py_ssize_t count) {
    enum { RULES = 3, SOURCES, OPERANDS = 3 };
    (void)module;
    if (!cg_py_check_count(count, SOURCES + OPERANDS))
        return NULL;
    cg_py_call call = {.conv = CG_CONV_INIT};
    PyObject *const *sources = values + SOURCES;
    const cg_py_operand operands[OPERANDS] = {{"input", sources[0], &call.conv.input},
                                              {"weight", sources[1], &call.conv.weight},
                                              {"bias", sources[2], &call.conv.bias}};
    PyObject *routine = NULL;
    if (cg_py_take_plain(&call.arrays, operands, OPERANDS))
        routine = cg_py_find_routine(values, count, operands, OPERANDS,
                                     cg_py_torch_autocast_dtype(call.conv.input.device), FIELDS);
    PyObject *output = routine ? forward(&call, routine, values[RULES], sources) : cg_py_declined();
    Py_XDECREF(routine);
    cg_py_end(&call);
    return output;
}

static PyObject *backward(cg_py_call *call, PyObject *routine) {
    static const cg_pass kinds[CG_PY_MAX_PASSES] = {CG_GRAD_INPUT, CG_GRAD_WEIGHT, CG_GRAD_BIAS};
    PyObject *gradients[CG_PY_MAX_PASSES] = {0};
    bool ok = read_layer(call, routine);
    for (int i = 0; ok && i < CG_PY_MAX_PASSES; i++) {
        gradients[i] = add_pass(call, i, kinds[i], PyTuple_GetItem(routine, GRAD_INPUT + i));
        ok = gradients[i] != NULL;
    }
    return ok && cg_py_perform(call) ? PyTuple_Pack(4, Py_None, gradients[0], gradients[1], gradients[2])
                                     : NULL;
}

PyObject *cg_py_eager_conv_backward(PyObject *module, PyObject *const *values, Py_ssize_t count) {
    enum { OPERANDS = 3 };
    (void)module;
    if (!cg_py_check_count(count, 1 + OPERANDS))
        return NULL;
    cg_py_call call = {.conv = CG_CONV_INIT};
    const cg_py_operand operands[OPERANDS] = {{"grad_output", values[1], &call.conv.grad_output},
                                              {"input", values[2], &call.conv.input},
                                              {"weight", values[3], &call.conv.weight}};
    const bool served = cg_py_take_plain(&call.arrays, operands, OPERANDS) && !cg_py_torch_grad_enabled();
    PyObject *gradients = served ? backward(&call, values[0]) : cg_py_declined();
    cg_py_end(&call);
    return gradients;
}
