/* What tells the calls of an operator apart, for convgrad._torch.shortcut. */
#include "layer.h"
#include "torch.h"

/* All of a tensor but its address. NULL without an exception declines. */
static PyObject *describe(PyObject *array, bool recording) {
    cg_py_arrays arrays = {0};
    cg_tensor tensor;
    const bool taken = !(recording && cg_py_torch_requires_grad(array)) &&
                       cg_py_take(&arrays, "tensor", array, CG_PY_READ, &tensor);
    cg_py_release(&arrays);
    cg_py_forget_error();
    int64_t words[CG_PY_TENSOR_WORDS];
    return taken ? cg_py_bytes_of(words, cg_py_add_words(words, &tensor, false)) : NULL;
}

static bool is_whole(PyObject *value) { return PyLong_CheckExact(value) || PyBool_Check(value); }

static bool is_setting(PyObject *value) {
    return value == Py_None || is_whole(value) || PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) ||
           Py_TYPE(value) == Py_TYPE(cg_py_torch_dtype(CG_FLOAT32));
}

static PyObject *entry_of(PyObject *value, bool recording) {
    if (cg_py_torch_is_plain(value))
        return describe(value, recording);
    if (!PyList_CheckExact(value) && !PyTuple_CheckExact(value))
        return is_setting(value) ? Py_NewRef(value) : NULL;
    PyObject *entries = PySequence_Tuple(value);
    for (Py_ssize_t i = 0; entries && i < PyTuple_Size(entries); i++)
        if (!is_whole(PyTuple_GetItem(entries, i)))
            Py_CLEAR(entries);
    return entries;
}

CG_PY_LAYER_FUNCTION(call_key) {
    (void)module;
    PyObject *key = cg_py_torch_is_eager() ? PyTuple_New(count) : NULL;
    const bool recording = cg_py_torch_grad_enabled();
    for (Py_ssize_t i = 0; key && i < count; i++) {
        PyObject *entry = entry_of(values[i], recording);
        if (entry)
            PyTuple_SetItem(key, i, entry);
        else
            Py_CLEAR(key);
    }
    return key ? key : cg_py_declined();
}
