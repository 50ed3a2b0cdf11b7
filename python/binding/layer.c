#include "layer.h"

#include "stand_ins.h"
#include "torch.h"

enum { ROUTINES, BUILD, SETTINGS }; /* a forward call's first arguments */
enum { MOST_ROUTINES = 2048 };      /* of one kind; a large network has about 100 */
enum { MODE_WORDS = 2 };            /* of a key */

bool cg_py_check_count(Py_ssize_t count, Py_ssize_t expected) {
    return count == expected ||
           cg_py_fail(PyExc_TypeError, "the call takes %zd arguments, but %zd were given", expected, count);
}

void cg_py_forget_error(void) {
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
}

bool cg_py_take_all(cg_py_arrays *arrays, const cg_py_operand *operands, int count) {
    for (const cg_py_operand *each = operands; each < operands + count; each++)
        if (each->array != Py_None &&
            !cg_py_take(arrays, each->name, each->array, each->access, each->tensor))
            return false;
    return true;
}

bool cg_py_take_plain(cg_py_arrays *arrays, const cg_py_operand *operands, int count) {
    for (int i = 0; i < count; i++)
        if (!cg_py_torch_is_plain(operands[i].array) && (i == 0 || operands[i].array != Py_None))
            return false;
    const bool ok = cg_py_torch_is_eager() && cg_py_take_all(arrays, operands, count);
    cg_py_forget_error(); /* such as for a meta tensor. If the call is wrong, the general way will say so */
    return ok;
}

static CG_PY_LAYER_FUNCTION(are_plain) {
    (void)module;
    cg_tensor tensors[CG_PY_MAX_ARRAYS];
    cg_py_operand operands[CG_PY_MAX_ARRAYS];
    int given = 0;
    for (Py_ssize_t i = 0; i < count && given < CG_PY_MAX_ARRAYS; i++) {
        operands[given] = (cg_py_operand){"tensor", values[i], &tensors[given]};
        given += values[i] != Py_None;
    }
    cg_py_arrays arrays = {0};
    const bool plain = cg_py_take_plain(&arrays, operands, given);
    cg_py_release(&arrays);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(plain);
}

PyObject *cg_py_declined(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }

int64_t *cg_py_add_words(int64_t *end, const cg_tensor *tensor, bool needs_gradient) {
    *end++ = ((tensor->rank * (INT64_C(1) << CHAR_BIT) + (int)tensor->dtype) * 2) + needs_gradient;
    *end++ = tensor->device.kind == CG_DEVICE_CPU ? -1 : tensor->device.index;
    for (int axis = 0; axis < tensor->rank; axis++) {
        *end++ = tensor->shape[axis];
        *end++ = tensor->strides[axis];
    }
    return end;
}

PyObject *cg_py_bytes_of(const int64_t *words, const int64_t *end) {
    return PyBytes_FromStringAndSize((const char *)words, (end - words) * (Py_ssize_t)sizeof *end);
}

static PyObject *key_of(PyObject *settings, const cg_py_operand *operands, int count, const void *mode) {
    const bool recording = cg_py_torch_grad_enabled();
    int64_t words[MODE_WORDS + CG_PY_MOST_OPERANDS * CG_PY_TENSOR_WORDS], *end = words;
    *end++ = (intptr_t)mode;
    *end++ = recording;
    for (const cg_py_operand *each = operands; each < operands + count; each++) {
        const bool needs = recording && each->array != Py_None && cg_py_torch_requires_grad(each->array);
        if (needs && PyErr_Occurred())
            return NULL;
        end = cg_py_add_words(end, each->tensor, needs);
    }
    PyObject *bytes = cg_py_bytes_of(words, end);
    PyObject *key = bytes ? PyTuple_Pack(2, bytes, settings) : NULL;
    Py_XDECREF(bytes);
    return key;
}

static PyObject *add_routine(PyObject *const *call, Py_ssize_t arguments, PyObject *key) {
    PyObject *rest = PyTuple_New(arguments - SETTINGS);
    for (Py_ssize_t i = SETTINGS; rest && i < arguments; i++)
        PyTuple_SetItem(rest, i - SETTINGS, Py_NewRef(call[i]));
    PyObject *routine = rest ? PyObject_Call(call[BUILD], rest, NULL) : NULL;
    Py_XDECREF(rest);
    if (routine && PyDict_Size(call[ROUTINES]) >= MOST_ROUTINES)
        PyDict_Clear(call[ROUTINES]);
    if (routine && PyDict_SetItem(call[ROUTINES], key, routine) != 0)
        Py_CLEAR(routine);
    return routine;
}

PyObject *cg_py_find_routine(PyObject *const *call, Py_ssize_t arguments, const cg_py_operand *operands,
                             int count, const void *mode, Py_ssize_t fields) {
    PyObject *key = PyErr_Occurred() ? NULL : key_of(call[SETTINGS], operands, count, mode);
    if (!key)
        return NULL;
    PyObject *routine = Py_XNewRef(PyDict_GetItemWithError(call[ROUTINES], key));
    if (!routine && PyErr_Occurred())
        cg_py_forget_error(); /* settings without a hash */
    else if (!routine)
        routine = add_routine(call, arguments, key);
    Py_DECREF(key);
    if (routine && !(PyTuple_Check(routine) && PyTuple_Size(routine) >= fields))
        Py_CLEAR(routine);
    return routine;
}

PyObject *cg_py_record(PyObject *routine, PyObject *output, PyObject *const sources[CG_PY_SOURCES],
                       PyObject *const operands[CG_PY_SOURCES], PyObject *extra, PyObject *state) {
    PyObject *apply = PyTuple_GetItem(routine, CG_PY_APPLY), *saves = PyTuple_GetItem(routine, CG_PY_SAVES);
    if (apply == Py_None)
        return Py_NewRef(output);
    PyObject *kept[CG_PY_SOURCES];
    for (int i = 0; i < CG_PY_SOURCES; i++)
        kept[i] = PyTuple_GetItem(saves, i) == Py_True ? operands[i] : Py_None;
    PyObject *saved =
        PyErr_Occurred() ? NULL : PyTuple_Pack(CG_PY_SOURCES + 1, kept[0], kept[1], kept[2], kept[3], extra);
    PyObject *made = saved ? PyTuple_Pack(4, output, saved, routine, state) : NULL;
    PyObject *recorded =
        made ? PyObject_CallFunctionObjArgs(apply, made, sources[0], sources[1], sources[2], sources[3], NULL)
             : NULL;
    Py_XDECREF(saved);
    Py_XDECREF(made);
    return recorded;
}

PyObject *cg_py_make(cg_py_arrays *arrays, PyObject *recipe, cg_tensor *tensor) {
    if (!recipe || recipe == Py_None)
        return recipe;
    PyObject *maker = cg_py_stand_in_maker();
    const cg_device device = arrays->held[0].tensor->device;
    return cg_py_hold(arrays, maker ? PyObject_CallObject(maker, recipe) : cg_py_torch_empty(recipe, device),
                      tensor);
}

#define FUNCTION(name, parameters, text)                                                                     \
    {#name, (PyCFunction)(void (*)(void))(cg_py_##name), METH_FASTCALL, #name "(" parameters ")\n--\n\n" text}

#define NORM_PARAMETERS                                                                                      \
    "kind, input, weight, bias, residual, running_mean, running_var, batches, momentum, eps, /"

static PyMethodDef functions[] = {
    {"use_torch", cg_py_use_torch, METH_O,
     "use_torch(functions, /)\n--\n\nTakes what the extension calls of PyTorch, by name."},
    FUNCTION(are_plain, "*tensors", "Whether C may work on their memory, unseen by PyTorch's dispatcher."),
    FUNCTION(call_key, "*arguments",
             "All of them but the tensors' addresses; None unless all are plain, and no graph is recorded."),
    FUNCTION(parse_geometry, "spatial, stride, padding, dilation, groups, output_padding, /",
             "(stride, before, after, dilation, groups, output_padding), with an entry for each axis."),
    FUNCTION(output_size, "geometry, input_size, weight_size, bias_size, grad_output_size, /",
             "Checks a convolution by its shapes, of which the last two may be None."),
    FUNCTION(plan_conv, "geometry, gpu, allows_cudnn, operands, results, /",
             "Plans from recipes: input, weight, grad_output and bias, and the result in place of each."),
    FUNCTION(plan_with, "maker, function, /",
             "Calls the function, whose layers' calls get stand-ins and are only planned; see stand_ins.h."),
    FUNCTION(run_conv, "geometry, recipe, input, weight, bias, /", "The output."),
    FUNCTION(run_conv_backward, "geometry, recipes, grad_output, input, weight, /",
             "The three gradients, with None for a recipe that is."),
    FUNCTION(run_conv_cat, "geometry, recipe, input, weight, bias, other, leads, /",
             "The output and `other`, side by side along the channels. The output comes first if it leads."),
    FUNCTION(run_conv_norm, "*arguments",
             "Takes run_conv's arguments and then run_norm's, with None for its input, and gives the results "
             "of both. A last one may be (storage, seed, added_seed, input, result, mask) of a cg_saving."),
    FUNCTION(run_conv_norm_backward, "*arguments",
             "Takes run_conv_backward's arguments, residual and relu_output, and then perhaps "
             "run_norm_backward's, "
             "with None for its grad_output. Gives the results of both."),
    FUNCTION(eager_conv, "routines, build, geometry, rules, input, weight, bias, /",
             "The output, with its graph; or None."),
    FUNCTION(run_norm, "recipes, " NORM_PARAMETERS,
             "The output, and mean and invstd as the two parts of one tensor."),
    FUNCTION(run_norm_backward, "recipes, kind, grad_output, input, weight, bias, residual, statistics, /",
             "The four gradients, with None for a recipe that is. statistics may also be a pair."),
    FUNCTION(eager_norm, "routines, build, " NORM_PARAMETERS,
             "As run_norm, with the output's graph; or None."),
    {NULL},
};

bool cg_py_layer_init(PyObject *module) { return PyModule_AddFunctions(module, functions) == 0; }
