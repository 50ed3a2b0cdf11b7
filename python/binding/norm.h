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

/* A norm's call that is described, and is run with the convolution that reads its one result. */
typedef struct cg_py_pending_norm cg_py_pending_norm;

/* Takes the tuple `values` over, which is a vectorcall's arguments. The struct is set after a failure too. */
bool cg_py_pending_begin(int number, PyObject *values, PyObject *keywords, cg_py_pending_norm **self);
const cg_norm *cg_py_pending_description(const cg_py_pending_norm *self); /* NULL for NULL */
PyObject *cg_py_pending_result(const cg_py_pending_norm *self);           /* borrowed */
bool cg_py_pending_mark_written(const cg_py_pending_norm *self);
bool cg_py_pending_end(cg_py_pending_norm *self);

/* Of the array library's settings, only a CPU's thread count matters. */
bool cg_py_norm_read_threads(const cg_py_arrays *arrays, cg_norm *norm);

/* Runs on the arrays' stream, with a workspace from their library. */
bool cg_py_norm_run(cg_py_arrays *arrays, const cg_norm *norm, cg_py_call *before);

#endif
