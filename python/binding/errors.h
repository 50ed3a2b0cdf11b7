/* Python exceptions, signals and warnings. Throughout the binding, a function that returns false or NULL has
 * set one. */
#ifndef CG_PY_ERRORS_H
#define CG_PY_ERRORS_H

#include <Python.h>

#include "convgrad.h"

bool cg_py_errors_init(PyObject *module);

/* Takes PyErr_Format's arguments, and is false. */
#define cg_py_fail(...) (PyErr_Format(__VA_ARGS__), false)

/* Raises TypeError. It names the value's type and never its contents. */
void cg_py_raise_wrong_type(const char *name, PyObject *value, const char *expected);
#define cg_py_wrong_type(...) (cg_py_raise_wrong_type(__VA_ARGS__), false)

/* Turns a failure of the library into an exception. */
bool cg_py_check(cg_status status);

/* Warns if the plan is the first to fall back for its cause. */
bool cg_py_warn_of_fallback(const cg_plan *plan);

#endif
