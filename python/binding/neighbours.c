#include "neighbours.h"

#include "norm.h"

static const char EXPECTED[] =
    "one of convgrad's norm functions, or a functools.partial of one with keywords alone";

/* -1 for any other object. */
static int number_of(PyObject *function) {
    PyObject *name = PyCFunction_Check(function) ? PyObject_GetAttrString(function, "__qualname__") : NULL;
    int found = -1;
    for (int i = 0; name && i < CG_PY_NORM_FUNCTIONS; i++)
        found = PyUnicode_CompareWithASCIIString(name, cg_py_norm_name(i)) == 0 ? i : found;
    Py_XDECREF(name);
    return found;
}

/* Sets the last two to new references to a partial's. */
static int number_in_partial(PyObject *partial, PyObject **positionals, PyObject **keywords) {
    PyObject *function = PyObject_GetAttrString(partial, "func");
    *positionals = function ? PyObject_GetAttrString(partial, "args") : NULL;
    *keywords = *positionals ? PyObject_GetAttrString(partial, "keywords") : NULL;
    const bool fits = *keywords && PyDict_Check(*keywords) && PyDict_Size(*keywords) < CG_ARG_COUNT &&
                      PyTuple_Check(*positionals);
    const int number = fits ? number_of(function) : -1;
    Py_XDECREF(function);
    return number;
}

static PyObject *call_norm(cg_py_call *call, bool explains, int number, PyObject *keywords) {
    cg_py_pass *first = &call->passes[0];
    if (!first->wanted)
        return PyErr_Format(PyExc_ValueError,
                            "norm is given, but mask[0] is false, so it has nothing to read");
    if (!first->result) { /* to explain, as the norm describes its operand from an array */
        first->result =
            first->out ? Py_NewRef(first->out) : cg_py_allocate(&call->arrays, &first->conv.result);
        if (!first->result)
            return NULL;
    }
    PyObject *values[1 + CG_ARG_COUNT] = {first->result};
    PyObject *own = keywords ? PyDict_Copy(keywords) : PyDict_New(); /* which nobody else can change */
    PyObject *names = own ? PySequence_Tuple(own) : NULL;
    for (Py_ssize_t i = 0; names && i < PyTuple_Size(names); i++)
        values[1 + i] = PyDict_GetItem(own, PyTuple_GetItem(names, i));
    PyObject *answer = names ? cg_py_norm(number, explains, values, 1, names, call) : NULL;
    Py_XDECREF(names);
    Py_XDECREF(own);
    return answer;
}

PyObject *cg_py_with_following_norm(cg_py_call *call, bool explains) {
    PyObject *given = call->arguments.of[CG_ARG_NORM], *positionals = NULL, *keywords = NULL, *answer = NULL;
    const int number =
        PyCFunction_Check(given) ? number_of(given) : number_in_partial(given, &positionals, &keywords);
    if (number >= 0 && (!positionals || PyTuple_Size(positionals) == 0))
        answer = call_norm(call, explains, number, keywords);
    else
        cg_py_raise_wrong_type("norm", given, EXPECTED);
    Py_XDECREF(positionals);
    Py_XDECREF(keywords);
    return answer;
}

static bool begin_pending(cg_py_call *call, int number, PyObject *positionals, PyObject *keywords) {
    PyObject *names = PySequence_Tuple(keywords), *list = names ? PyDict_Values(keywords) : NULL;
    PyObject *named = list ? PyList_AsTuple(list) : NULL,
             *values = named ? PySequence_Concat(positionals, named) : NULL;
    const bool ok = values && cg_py_pending_begin(number, values, names, &call->pending);
    Py_XDECREF(named);
    Py_XDECREF(list);
    Py_XDECREF(names);
    return ok;
}

bool cg_py_take_preceding_norm(cg_py_call *call, PyObject **operand) {
    if (!*operand || !PyCallable_Check(*operand))
        return true;
    PyObject *positionals = NULL, *keywords = NULL;
    const int number = number_in_partial(*operand, &positionals, &keywords);
    bool ok = number == CG_NORM_APPLY || number == CG_NORM_BACKWARD_APPLY;
    if (!ok)
        cg_py_raise_wrong_type("an operand that is callable", *operand,
                               "a functools.partial of batch_norm_apply or batch_norm_backward_apply");
    ok = ok && begin_pending(call, number, positionals, keywords);
    if (ok)
        *operand = cg_py_pending_result(call->pending);
    Py_XDECREF(positionals);
    Py_XDECREF(keywords);
    return ok;
}
