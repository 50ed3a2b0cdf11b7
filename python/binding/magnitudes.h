#ifndef CG_PY_MAGNITUDES_H
#define CG_PY_MAGNITUDES_H

#include "arrays.h"

PyObject *cg_py_magnitudes(PyObject *module, PyObject *arguments);

#endif
