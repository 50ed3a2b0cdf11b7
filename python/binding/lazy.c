#include "lazy.h"

#include "arguments.h"

#include <string.h>

static PyObject *lazy_base; /* the type _core.LazyBase, which marks lazy operands */

bool cg_py_lazy_init(PyObject *module) {
    static PyType_Slot slots[] = {{0, NULL}};
    static PyType_Spec spec = {"convgrad._core.LazyBase", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                               slots};
    lazy_base = PyType_FromSpec(&spec);
    return lazy_base && PyModule_AddObjectRef(module, "LazyBase", lazy_base) == 0;
}

bool cg_py_is_lazy(PyObject *operand) { return PyObject_TypeCheck(operand, (PyTypeObject *)lazy_base); }

bool cg_py_is_coded(PyObject *lazy) {
    PyObject *coded = PyObject_GetAttrString(lazy, "_coded");
    const bool is_coded = coded != Py_None; /* an error is met again by the caller's next step */
    PyErr_Clear();
    Py_XDECREF(coded);
    return is_coded;
}

cg_storage cg_py_packed_storage(PyObject *operand) {
    PyObject *storage = cg_py_is_lazy(operand) ? PyObject_GetAttrString(operand, "_packed_storage") : NULL;
    const long number = storage ? PyLong_AsLong(storage) : CG_STORED_PLAIN;
    Py_XDECREF(storage);
    return (cg_storage)number;
}

/* Makes the tensor of its codes the one that they stand for, as Lazy._coded tells. */
static bool describe_coded(const cg_py_arrays *arrays, PyObject *coded, cg_tensor *tensor) {
    PyObject *dtype, *shape, *strides;
    cg_tensor steps;
    int storage = 0;
    if (!PyArg_ParseTuple(coded, "iOOO", &storage, &dtype, &shape, &strides) ||
        !cg_py_read_dtype(arrays, dtype, &tensor->dtype))
        return false;
    if (shape == Py_None)
        return true;
    if (!cg_py_read_size("shape", shape, tensor) || !cg_py_read_size("strides", strides, &steps))
        return false;
    memcpy(tensor->strides, steps.shape, sizeof steps.shape);
    return true;
}

bool cg_py_take_operand(cg_py_arrays *arrays, const char *name, PyObject *operand, cg_tensor *tensor) {
    if (!cg_py_is_lazy(operand))
        return cg_py_take(arrays, name, operand, CG_PY_READ, tensor);
    PyObject *array = PyObject_GetAttrString(operand, "_tensor");
    PyObject *coded = array ? PyObject_GetAttrString(operand, "_coded") : NULL;
    const bool ok = coded &&
                    cg_py_take(arrays, name, array, coded == Py_None ? CG_PY_READ : CG_PY_CODES, tensor) &&
                    (coded == Py_None || describe_coded(arrays, coded, tensor));
    Py_XDECREF(array);
    Py_XDECREF(coded);
    return ok;
}

bool cg_py_lazy_is_batched(PyObject *lazy, bool *batched) {
    PyObject *value = PyObject_GetAttrString(lazy, "_batched");
    bool ok = value && cg_py_read_flag(value, batched);
    Py_XDECREF(value);
    return ok;
}

static bool take_factor(cg_py_arrays *arrays, const char *name, PyObject *value, cg_factor *factor) {
    if (!PyFloat_Check(value))
        return cg_py_take(arrays, name, value, CG_PY_READ, &factor->tensor);
    factor->number = PyFloat_AsDouble(value);
    return true;
}

static bool read_slice(PyObject *triple, cg_slice *slice) {
    long long start = 0, stop = 0, step = 0;
    bool ok = PyArg_ParseTuple(triple, "LLL", &start, &stop, &step);
    *slice = (cg_slice){start, stop, step};
    return ok;
}

static bool take_choice(cg_py_arrays *arrays, const char *name, PyObject *value, cg_choice *choice) {
    return PyTuple_Check(value) ? read_slice(value, &choice->slice)
                                : cg_py_take(arrays, name, value, CG_PY_READ, &choice->values);
}

bool cg_py_take_seed(cg_py_arrays *arrays, PyObject *seed, int64_t *number, cg_tensor *tensor) {
    if (!PyLong_Check(seed))
        return seed == Py_None || cg_py_take(arrays, "seed", seed, CG_PY_READ, tensor);
    *number = (int64_t)PyLong_AsUnsignedLongLongMask(seed);
    return true;
}

/* The edits that change values, from the tuple that Lazy._value_edits gives. */
static bool take_value_edits(cg_py_arrays *arrays, PyObject *values, cg_edits *edits) {
    PyObject *scale, *shift, *activation, *threshold, *step, *seed;
    int grid = 0, storage = 0;
    if (!PyArg_ParseTuple(values, "OOOOiOOi", &scale, &shift, &activation, &threshold, &grid, &step, &seed,
                          &storage))
        return false;
    edits->grid = (cg_grid)grid;
    edits->storage = (cg_storage)storage;
    edits->stochastic = seed != Py_None;
    return cg_py_take_seed(arrays, seed, &edits->seed, &edits->seed_tensor) &&
           take_factor(arrays, "scale", scale, &edits->scale) &&
           take_factor(arrays, "shift", shift, &edits->shift) &&
           cg_py_read_activation(activation, &edits->activation, &edits->negative_slope) &&
           take_factor(arrays, "threshold", threshold, &edits->threshold) &&
           take_factor(arrays, "step", step, &edits->step);
}

bool cg_py_take_edits(cg_py_arrays *arrays, PyObject *lazy, bool batched, bool compact, cg_edits *edits) {
    *edits = (cg_edits)CG_EDITS_INIT;
    PyObject *plain = PyObject_CallMethod(lazy, "_edits", "ii", batched, compact);
    PyObject *values, *channels, *samples, *window[CG_MAX_SPATIAL] = {0};
    bool ok = plain &&
              PyArg_ParseTuple(plain, "OOO|OOO", &values, &channels, &samples, &window[0], &window[1],
                               &window[2]) &&
              take_value_edits(arrays, values, edits) &&
              take_choice(arrays, "channels", channels, &edits->channels) &&
              take_choice(arrays, "samples", samples, &edits->samples);
    for (int axis = 0; ok && axis < CG_MAX_SPATIAL && window[axis]; axis++)
        ok = read_slice(window[axis], &edits->window[axis]);
    Py_XDECREF(plain);
    return ok;
}

cg_tensor cg_py_implied_weight(const cg_tensor *grad_output, bool batched) {
    return (cg_tensor){.rank = grad_output->rank + !batched,
                       .shape = {grad_output->shape[batched], 1, 1, 1, 1}};
}

/* The library checks edits only as part of a call, so this describes the one that needs nothing else. */
PyObject *cg_py_check_factors(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *lazy = NULL, *values = NULL;
    int batched = 0;
    cg_py_arrays arrays = {0};
    cg_edits edits = CG_EDITS_INIT;
    cg_conv conv = CG_CONV_INIT;
    bool ok = PyArg_ParseTuple(arguments, "O!pO", lazy_base, &lazy, &batched, &values) &&
              cg_py_take_operand(&arrays, "tensor", lazy, &conv.grad_output) &&
              take_value_edits(&arrays, values, &edits);
    conv.pass = CG_GRAD_BIAS;
    conv.weight = cg_py_implied_weight(&conv.grad_output, batched);
    conv.grad_output_edits = &edits;
    cg_tensor result;
    ok = ok && cg_py_check(cg_conv_result(&conv, &result));
    return cg_py_release(&arrays) && ok ? Py_NewRef(Py_None) : NULL;
}

cg_tensor cg_py_dense_like(const cg_tensor *tensor, bool batched) {
    cg_tensor result = cg_dense_tensor(NULL, tensor->dtype, tensor->rank, tensor->shape);
    int channel_axis = batched, last = tensor->rank - 1;
    int64_t channels = tensor->shape[channel_axis];
    if (channels > 1 && tensor->strides[channel_axis] == 1 && tensor->strides[last] > 1) {
        result.strides[channel_axis] = 1;
        for (int axis = channel_axis + 1; axis <= last; axis++)
            result.strides[axis] *= channels;
    }
    return result;
}

PyObject *cg_py_materialize(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *lazy = NULL, *array = NULL;
    int batched = 0;
    cg_py_arrays arrays = {0};
    cg_tensor tensor, result;
    cg_edits edits;
    void *stream = NULL;
    if (PyArg_ParseTuple(arguments, "O!p", lazy_base, &lazy, &batched) &&
        cg_py_take_operand(&arrays, "tensor", lazy, &tensor) &&
        cg_py_take_edits(&arrays, lazy, batched, false, &edits) && cg_py_current_stream(&arrays, &stream)) {
        result = cg_py_dense_like(&tensor, batched);
        array = cg_py_allocate(&arrays, &result);
    }
    if (array) {
        PyThreadState *thread = PyEval_SaveThread();
        cg_status status = cg_materialize(&tensor, &edits, batched, &result, stream);
        PyEval_RestoreThread(thread);
        if (!cg_py_check(status))
            Py_CLEAR(array);
    }
    if (!cg_py_release(&arrays))
        Py_CLEAR(array);
    return array;
}
