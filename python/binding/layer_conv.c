/* The passes of a convolution layer. */
#include "call.h"
#include "layer.h"
#include "lazy.h"
#include "neighbours.h"
#include "stand_ins.h"
#include "torch.h"

/* The fields of convgrad._torch.eager_conv.ConvRoutine. */
enum { GEOMETRY = CG_PY_OWN_FIELDS, INPUT_DTYPE, WEIGHT, BIAS, OUTPUT, FIELDS };

static bool read_settings(cg_py_call *call, PyObject *geometry) {
    return cg_py_read_defaults(&call->arrays, &call->conv) && cg_py_read_layer(geometry, &call->conv) &&
           cg_py_current_stream(&call->arrays, &call->stream);
}

/* Returns the pass's result, borrowed: None if the recipe is. */
static PyObject *add_pass(cg_py_call *call, int index, cg_pass kind, PyObject *recipe) {
    if (!recipe || recipe == Py_None)
        return recipe;
    cg_py_pass *pass = &call->passes[index];
    pass->conv = call->conv;
    pass->wanted = true;
    PyObject *result = cg_py_make(&call->arrays, recipe, &pass->conv.result);
    cg_py_set_pass(&pass->conv, kind);
    return result;
}

static PyObject *forward(cg_py_call *call, PyObject *recipe) {
    PyObject *output = add_pass(call, 0, CG_FORWARD, recipe);
    return output && cg_py_perform(call) ? output : NULL;
}

static bool copy_tensor(const cg_tensor *source, const cg_tensor *target, void *stream) {
    PyThreadState *thread = PyEval_SaveThread();
    const cg_status status = cg_materialize(source, NULL, true, target, stream);
    PyEval_RestoreThread(thread);
    return cg_py_check(status);
}

enum { OPERANDS = 3 };
#define FORWARD_OPERANDS(conv, sources)                                                                      \
    {                                                                                                        \
        {"input", (sources)[0], &(conv).input}, {"weight", (sources)[1], &(conv).weight}, {                  \
            "bias", (sources)[2], &(conv).bias                                                               \
        }                                                                                                    \
    }

enum { ARGUMENTS = 2 + OPERANDS }; /* of run_conv and run_conv_backward */

/* Returns the output, borrowed and not yet computed. */
static PyObject *describe_forward(cg_py_call *call, PyObject *const *values) {
    PyObject *sources[OPERANDS] = {values[2], values[3], values[4]};
    if (!cg_py_take_preceding_norm(call, &sources[0]))
        return NULL;
    const cg_py_operand operands[OPERANDS] = FORWARD_OPERANDS(call->conv, sources);
    const bool ok = cg_py_take_all(&call->arrays, operands, OPERANDS) && read_settings(call, values[0]);
    return ok ? add_pass(call, 0, CG_FORWARD, values[1]) : NULL;
}

CG_PY_LAYER_FUNCTION(run_conv) {
    (void)module;
    if (!cg_py_check_count(count, ARGUMENTS))
        return NULL;
    cg_py_call call = {.conv = CG_CONV_INIT};
    PyObject *output = describe_forward(&call, values);
    output = output && cg_py_perform(&call) ? Py_NewRef(output) : NULL;
    cg_py_end(&call);
    return output;
}

static cg_tensor channels_of(cg_tensor whole, int64_t first, int64_t count) {
    whole.shape[1] = count;
    if (whole.data)
        whole.data = (char *)whole.data + first * whole.strides[1] * cg_py_dtype_bytes(whole.dtype);
    return whole;
}

/* The recipe is the concatenation's. */
CG_PY_LAYER_FUNCTION(run_conv_cat) {
    enum { OTHER = ARGUMENTS, LEADS };
    (void)module;
    if (!cg_py_check_count(count, LEADS + 1))
        return NULL;
    cg_py_call call = {.conv = CG_CONV_INIT};
    cg_tensor other = {0}, *result = &call.passes[0].conv.result;
    PyObject *whole = describe_forward(&call, values);
    bool ok = whole && cg_py_take(&call.arrays, "other", values[OTHER], CG_PY_READ, &other);
    if (ok) {
        const bool leads = values[LEADS] == Py_True;
        const int64_t own = result->shape[1] - other.shape[1];
        const cg_tensor copy = channels_of(*result, leads ? own : 0, other.shape[1]);
        *result = channels_of(*result, leads ? 0 : other.shape[1], own);
        ok = cg_py_perform(&call) && (cg_py_stand_in_maker() || copy_tensor(&other, &copy, call.stream));
    }
    whole = ok ? Py_NewRef(whole) : NULL;
    cg_py_end(&call);
    return whole;
}

/* Runs the call and the norm, whose arguments start at `first`, and returns the norm's results. */
static PyObject *with_norm(cg_py_call *call, PyObject *operand, cg_py_norm_after *norm,
                           PyObject *const *values, Py_ssize_t first, Py_ssize_t count) {
    enum { MOST_ARGUMENTS = 12 };
    PyObject *own[MOST_ARGUMENTS] = {0};
    for (Py_ssize_t i = 0; i < count - first && i < MOST_ARGUMENTS; i++)
        own[i] = i == CG_PY_NORM_OPERAND ? operand : values[first + i];
    return norm(call, own, count - first);
}

CG_PY_LAYER_FUNCTION(run_conv_norm) {
    (void)module;
    if (count < ARGUMENTS && !cg_py_check_count(count, ARGUMENTS))
        return NULL;
    cg_py_call call = {.conv = CG_CONV_INIT};
    PyObject *output = describe_forward(&call, values);
    PyObject *of_norm =
        output ? with_norm(&call, output, cg_py_run_norm_after, values, ARGUMENTS, count) : NULL;
    PyObject *results = of_norm ? Py_BuildValue("ON", output, of_norm) : NULL;
    cg_py_end(&call);
    return results;
}

static bool take_grad_output(cg_py_call *call, PyObject *operand) {
    if (!cg_py_take_preceding_norm(call, &operand) ||
        !cg_py_take_operand(&call->arrays, "grad_output", operand, &call->conv.grad_output))
        return false;
    if (!cg_py_is_lazy(operand))
        return true;
    call->conv.grad_output_edits = &call->grad_output_edits;
    return cg_py_take_edits(&call->arrays, operand, true, false, &call->grad_output_edits);
}

/* Sets `gradients`, borrowed and not yet computed. */
static bool describe_backward(cg_py_call *call, PyObject *const *values,
                              PyObject *gradients[CG_PY_MAX_PASSES]) {
    static const cg_pass kinds[CG_PY_MAX_PASSES] = {CG_GRAD_INPUT, CG_GRAD_WEIGHT, CG_GRAD_BIAS};
    const cg_py_operand operands[] = {{"input", values[3], &call->conv.input},
                                      {"weight", values[4], &call->conv.weight}};
    bool ok = take_grad_output(call, values[2]) && cg_py_take_all(&call->arrays, operands, 2) &&
              read_settings(call, values[0]);
    for (int i = 0; ok && i < CG_PY_MAX_PASSES; i++) {
        gradients[i] = add_pass(call, i, kinds[i], PyTuple_GetItem(values[1], i));
        ok = gradients[i] != NULL;
    }
    return ok;
}

CG_PY_LAYER_FUNCTION(run_conv_backward) {
    (void)module;
    if (!cg_py_check_count(count, ARGUMENTS))
        return NULL;
    cg_py_call call = {.conv = CG_CONV_INIT};
    PyObject *each[CG_PY_MAX_PASSES] = {0};
    const bool ok = describe_backward(&call, values, each);
    const bool any = each[0] != Py_None || each[1] != Py_None || each[2] != Py_None;
    PyObject *gradients =
        ok && (!any || cg_py_perform(&call)) ? PyTuple_Pack(3, each[0], each[1], each[2]) : NULL;
    cg_py_end(&call);
    return gradients;
}

CG_PY_LAYER_FUNCTION(run_conv_norm_backward) {
    enum { RESIDUAL = ARGUMENTS, RELU_OUTPUT, OF_NORM };
    (void)module;
    if (count < OF_NORM && !cg_py_check_count(count, OF_NORM))
        return NULL;
    cg_py_call call = {.conv = CG_CONV_INIT};
    cg_conv *first = &call.passes[0].conv;
    const cg_py_operand late[] = {{"residual", values[RESIDUAL], &first->residual},
                                  {"relu_output", values[RELU_OUTPUT], &first->relu_output}};
    PyObject *each[CG_PY_MAX_PASSES] = {0}, *of_norm = NULL;
    const bool ok = describe_backward(&call, values, each) && cg_py_take_all(&call.arrays, late, 2);
    first->relu_output_is_rebuilt = true; /* the backend matches only tests for zero */
    if (ok && count > OF_NORM)
        of_norm = with_norm(&call, each[0], cg_py_run_norm_backward_after, values, OF_NORM, count);
    else if (ok && cg_py_perform(&call))
        of_norm = Py_NewRef(Py_None);
    PyObject *results = of_norm ? Py_BuildValue("(OOO)N", each[0], each[1], each[2], of_norm) : NULL;
    cg_py_end(&call);
    return results;
}

/* ---- In eager mode ---- */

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
    return copy_tensor(&source, &target, call->stream) ? rounded : NULL;
}

/* PyTorch rounds the input, as a second derivative needs a graph that leads back to it. */
static PyObject *round_input(cg_py_call *call, PyObject *dtype, PyObject *input) {
    if (dtype == Py_None)
        return input;
    return cg_py_hold(&call->arrays, PyObject_CallMethod(input, "to", "O", dtype), &call->conv.input);
}

static PyObject *follow(cg_py_call *call, PyObject *routine, PyObject *rules, PyObject *const *sources) {
    PyObject *of[FIELDS];
    for (int i = 0; i < FIELDS; i++)
        of[i] = PyTuple_GetItem(routine, i);
    cg_conv *conv = &call->conv;
    PyObject *input =
        read_settings(call, of[GEOMETRY]) ? round_input(call, of[INPUT_DTYPE], sources[0]) : NULL;
    PyObject *weight = input ? round_parameter(call, of[WEIGHT], sources[1], &conv->weight) : NULL;
    PyObject *bias = weight ? round_parameter(call, of[BIAS], sources[2], &conv->bias) : NULL;
    PyObject *output = bias ? forward(call, of[OUTPUT]) : NULL;
    PyObject *state = output ? PyTuple_Pack(2, rules, weight == sources[1] ? Py_None : sources[1]) : NULL;
    PyObject *recorded =
        state ? cg_py_record(routine, output, (PyObject *[]){sources[0], sources[1], Py_None, sources[2]},
                             (PyObject *[]){input, weight, Py_None, bias}, Py_None, state)
              : NULL;
    Py_XDECREF(state);
    return recorded;
}

CG_PY_LAYER_FUNCTION(eager_conv) {
    enum { RULES = 3, SOURCES };
    (void)module;
    if (!cg_py_check_count(count, SOURCES + OPERANDS))
        return NULL;
    cg_py_call call = {.conv = CG_CONV_INIT};
    const cg_py_operand operands[OPERANDS] = FORWARD_OPERANDS(call.conv, values + SOURCES);
    PyObject *routine = NULL;
    if (cg_py_take_plain(&call.arrays, operands, OPERANDS))
        routine = cg_py_find_routine(values, count, operands, OPERANDS,
                                     cg_py_torch_autocast_dtype(call.conv.input.device), FIELDS);
    PyObject *output = routine ? follow(&call, routine, values[RULES], values + SOURCES) : cg_py_declined();
    Py_XDECREF(routine);
    cg_py_end(&call);
    return output;
}
