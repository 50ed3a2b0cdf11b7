/* The batch-norm functions, one for each cg_norm_pass. */
#ifndef CG_PY_NORM_H
#define CG_PY_NORM_H

#include "arrays.h"

const char *cg_py_norm_name(cg_norm_pass pass);

/* Takes a vectorcall's arguments and returns the results, or with `explains` [(engine, kernel, workspace)].
 */
PyObject *cg_py_norm(cg_norm_pass pass, bool explains, PyObject *const *values, Py_ssize_t positionals,
                     PyObject *keywords);

/* Of the array library's settings, only a CPU's thread count matters. */
bool cg_py_norm_read_threads(const cg_py_arrays *arrays, cg_norm *norm);

/* Runs on the arrays' stream, with a workspace from their library. */
bool cg_py_norm_run(cg_py_arrays *arrays, const cg_norm *norm);

#endif
