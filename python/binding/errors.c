#include "errors.h"

static PyObject *unsupported_error;

bool cg_py_errors_init(PyObject *module) {
    unsupported_error = PyErr_NewExceptionWithDoc(
        "convgrad.UnsupportedError",
        "The call is right, but no engine that is allowed and present serves it.", PyExc_ValueError, NULL);
    return unsupported_error && PyModule_AddObjectRef(module, "UnsupportedError", unsupported_error) == 0;
}

void cg_py_raise_wrong_type(const char *name, PyObject *value, const char *expected) {
    PyErr_Clear();
    PyObject *type_name = PyType_GetName(Py_TYPE(value));
    if (!type_name)
        return;
    PyErr_Format(PyExc_TypeError, "%s has type %U, but should be %s", name, type_name, expected);
    Py_DECREF(type_name);
}

static PyObject *exception_of(cg_status status) {
    switch (status) {
    case CG_INVALID_VALUE:
        return PyExc_ValueError;
    case CG_INVALID_TYPE:
        return PyExc_TypeError;
    case CG_UNSUPPORTED:
        return unsupported_error;
    case CG_OUT_OF_MEMORY:
        return PyExc_MemoryError;
    default:
        return PyExc_RuntimeError;
    }
}

bool cg_py_check(cg_status status) {
    return status == CG_OK || cg_py_fail(exception_of(status), "%s", cg_last_error());
}
