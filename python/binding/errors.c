#include "errors.h"

#include <sys/syscall.h>
#include <unistd.h>

static PyObject *unsupported_error, *performance_warning;

/* Runs the handlers of pending signals, as the interpreter does between bytecodes, and leaves set what one
 * raises. Only the main thread handles signals. Others must not ask for the GIL: during shutdown that would
 * end them, in the middle of a parallel loop. */
static bool signal_handler_raises(void) {
    if (syscall(SYS_gettid) != getpid())
        return false;
    const PyGILState_STATE state = PyGILState_Ensure();
    const bool raised = PyErr_CheckSignals() != 0;
    PyGILState_Release(state);
    return raised;
}

bool cg_py_errors_init(PyObject *module) {
    cg_set_interrupt_check(signal_handler_raises);
    unsupported_error = PyErr_NewExceptionWithDoc(
        "convgrad.UnsupportedError",
        "The call is right, but no engine that is allowed and present serves it.", PyExc_ValueError, NULL);
    if (!unsupported_error || PyModule_AddObjectRef(module, "UnsupportedError", unsupported_error) != 0)
        return false;
    performance_warning = PyErr_NewExceptionWithDoc(
        "convgrad.PerformanceWarning",
        "A call falls back to a much slower kernel. Given once for each cause.", PyExc_RuntimeWarning, NULL);
    return performance_warning &&
           PyModule_AddObjectRef(module, "PerformanceWarning", performance_warning) == 0;
}

bool cg_py_warn_of_fallback(const cg_plan *plan) {
    static unsigned warned; /* a bit for each cause, under the GIL */
    const char *advice = NULL;
    const cg_fallback cause = cg_plan_fallback(plan, &advice);
    if (cause == CG_NO_FALLBACK || warned & 1U << cause)
        return true;
    if (PyErr_WarnEx(performance_warning, advice, 1) != 0)
        return false; /* a filter made it an error, as it should for the next such call too */
    warned |= 1U << cause;
    return true;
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
    if (status == CG_INTERRUPTED && PyErr_Occurred())
        return false;
    return status == CG_OK || cg_py_fail(exception_of(status), "%s", cg_last_error());
}
