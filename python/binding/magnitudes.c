#include "magnitudes.h"

#include "arguments.h"

PyObject *cg_py_magnitudes(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *array = NULL, *named = NULL, *found = NULL;
    int kind = 0, scope = 0;
    cg_engine engine = CG_ENGINE_ANY;
    cg_py_arrays arrays = {0};
    cg_py_lender lender = {&arrays};
    cg_tensor tensor = {0}, result;
    if (PyArg_ParseTuple(arguments, "OiiO", &array, &kind, &scope, &named) &&
        (named == Py_None || cg_py_read_engine(named, &engine)) &&
        cg_py_take(&arrays, "tensor", array, CG_PY_READ, &tensor) &&
        cg_py_current_stream(&arrays, &lender.stream)) {
        const int64_t entries = scope == CG_PER_TENSOR ? 1 : tensor.shape[scope == CG_PER_CHANNEL];
        result = cg_dense_tensor(NULL, tensor.dtype == CG_FLOAT64 ? CG_FLOAT64 : CG_FLOAT32, 1, &entries);
        result.device = tensor.device;
        found = cg_py_allocate(&arrays, &result);
    }
    if (found) {
        lender.thread = PyEval_SaveThread();
        const cg_status status = cg_magnitudes(&tensor, (cg_magnitude)kind, (cg_scope)scope, &result, engine,
                                               cg_py_lend, &lender, lender.stream);
        PyEval_RestoreThread(lender.thread);
        if (PyErr_Occurred() || !cg_py_check(status))
            Py_CLEAR(found);
    }
    if (!cg_py_release(&arrays))
        Py_CLEAR(found);
    return found;
}
