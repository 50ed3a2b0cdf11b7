/* Operands that may be lazy. convgrad._arrays.lazy.Lazy puts the edits into plain form; this only copies
 * them. */
#ifndef CG_PY_LAZY_H
#define CG_PY_LAZY_H

#include "arrays.h"

bool cg_py_is_lazy(PyObject *operand);

/* Takes an array, or the tensor of a lazy operand. */
bool cg_py_take_operand(cg_py_arrays *arrays, const char *name, PyObject *operand, cg_tensor *tensor);

/* Takes a lazy operand's edits, as they are meant if it has or lacks a batch axis. */
bool cg_py_take_edits(cg_py_arrays *arrays, PyObject *lazy, bool batched, bool compact, cg_edits *edits);

/* Whether a lazy operand is packed, or has one byte an element. */
bool cg_py_is_coded(PyObject *lazy);

/* The cg_storage of what cg.pack has returned; CG_STORED_PLAIN for anything else. */
cg_storage cg_py_packed_storage(PyObject *operand);

/* None, an integer or an array. */
bool cg_py_take_seed(cg_py_arrays *arrays, PyObject *seed, int64_t *number, cg_tensor *tensor);

/* Whether a lazy operand's first axis is the batch where no weight tells. */
bool cg_py_lazy_is_batched(PyObject *lazy, bool *batched);

/* The shape of a weight that tells CG_GRAD_BIAS whether the first axis of `grad_output` is the batch. */
cg_tensor cg_py_implied_weight(const cg_tensor *grad_output, bool batched);

/* Without data, and with the channels last if the tensor has them there. */
cg_tensor cg_py_dense_like(const cg_tensor *tensor, bool batched);

/* _core.check_factors(lazy, batched, value_edits) */
PyObject *cg_py_check_factors(PyObject *module, PyObject *arguments);

/* _core.materialize(lazy, batched) */
PyObject *cg_py_materialize(PyObject *module, PyObject *arguments);

bool cg_py_lazy_init(PyObject *module);

#endif
