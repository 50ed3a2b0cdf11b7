/* Lets a thread plan a layer's calls, and so compile their kernels, before there are tensors.
 *
 * While it does, each array is a *stand-in*: one element, expanded to the shape, with the strides in its
 * attribute `planned_strides`. The library is shown no memory, and calls are planned in place of being run.
 */
#ifndef CG_PY_STAND_INS_H
#define CG_PY_STAND_INS_H

#include "errors.h"

/* What makes a stand-in from a recipe's three entries. NULL unless this thread is planning. */
PyObject *cg_py_stand_in_maker(void);

/* Turns the description of a stand-in's own memory into that of what it stands for. */
bool cg_py_read_stand_in(PyObject *array, cg_tensor *tensor);

/* _core.plan_with(maker, function) calls the function while planning. */
PyObject *cg_py_plan_with(PyObject *module, PyObject *const *values, Py_ssize_t count);

#endif
