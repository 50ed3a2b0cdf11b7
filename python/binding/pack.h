/* Packing and masks, into arrays that convgrad has made. */
#ifndef CG_PY_PACK_H
#define CG_PY_PACK_H

#include "arrays.h"

PyObject *cg_py_pack(PyObject *module, PyObject *arguments);
PyObject *cg_py_unpack(PyObject *module, PyObject *arguments);
PyObject *cg_py_unpack_relu(PyObject *module, PyObject *arguments);
PyObject *cg_py_packed_bytes(PyObject *module, PyObject *arguments);
PyObject *cg_py_strides(PyObject *module, PyObject *array);
PyObject *cg_py_save_mask(PyObject *module, PyObject *arguments);
PyObject *cg_py_apply_mask(PyObject *module, PyObject *arguments);

/* From (storage, seed, added_seed, input, result, mask), whose last four may be None. */
bool cg_py_take_saving(cg_py_arrays *arrays, PyObject *tuple, cg_saving *saving);

#endif
