/* The norms' array calls. */
#ifndef CG_PY_NORM_H
#define CG_PY_NORM_H

#include "call.h"

/* Batch norm's come first, and are numbered by their cg_norm_pass. */
enum { CG_PY_GROUP_NORM = CG_NORM_BACKWARD_APPLY + 1, CG_PY_GROUP_NORM_BACKWARD, CG_PY_NORM_FUNCTIONS };

const char *cg_py_norm_name(int number);

/* Takes a vectorcall's arguments and returns the results, or with `explains` [(engine, kernel, workspace)].
 * `before` is NULL, or the convolution that makes the first argument, and is planned and run with it. */
PyObject *cg_py_norm(int number, bool explains, PyObject *const *values, Py_ssize_t positionals,
                     PyObject *keywords, cg_py_call *before);

/* Of the array library's settings, only a CPU's thread count matters. */
bool cg_py_norm_read_threads(const cg_py_arrays *arrays, cg_norm *norm);

/* Runs on the arrays' stream, with a workspace from their library. */
bool cg_py_norm_run(cg_py_arrays *arrays, const cg_norm *norm, cg_py_call *before);

#endif
