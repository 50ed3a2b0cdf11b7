/* The norms on either side of a convolution's call: an operand that is a norm's partial, and the keyword
 * `norm`. */
#ifndef CG_PY_NEIGHBOURS_H
#define CG_PY_NEIGHBOURS_H

#include "call.h"

/* Runs the call together with its norm, and returns the norm's results; or with `explains`, the plans of
 * both.
 */
PyObject *cg_py_with_following_norm(cg_py_call *call, bool explains);

/* If the operand is callable, sets the call's `pending` from it, and puts that norm's result in its place. */
bool cg_py_take_preceding_norm(cg_py_call *call, PyObject **operand);

#endif
