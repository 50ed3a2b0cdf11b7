/* The keyword `norm` of a convolution's array calls. */
#ifndef CG_PY_FOLLOWING_H
#define CG_PY_FOLLOWING_H

#include "call.h"

/* Runs the call together with its norm, and returns the norm's results; or with `explains`, the plans of
 * both.
 */
PyObject *cg_py_with_following_norm(cg_py_call *call, bool explains);

#endif
