/* PyTorch's layers on plain tensors in eager mode, where a network of small layers is bound by the host.
 *
 * Each direction of a layer is one call. Python works out once, as a *routine*, all that follows from the
 * operands' types, shapes and strides; see convgrad/_ops/eager.py. A call that has no place here is declined
 * with None, before it has done anything, and Python takes its general way. */
#ifndef CG_PY_EAGER_H
#define CG_PY_EAGER_H

#include "arrays.h"

enum { CG_PY_MOST_OPERANDS = 6 };

typedef struct cg_py_operand {
    const char *name;
    PyObject *array; /* may be None, but for the first */
    cg_tensor *tensor;
    cg_py_access access;
} cg_py_operand;

bool cg_py_check_count(Py_ssize_t count, Py_ssize_t expected);

/* False declines the call. An exception is set only if one came that is no Exception. */
bool cg_py_take_plain(cg_py_arrays *arrays, const cg_py_operand *operands, int count);

/* What a call returns when it has not got to its end: None, or NULL with an exception set. */
PyObject *cg_py_declined(void);

/* A new reference to the routine for these operands, a tuple of at least `fields` entries, or NULL to
 * decline. `call` has the arguments, the first three being a dict of routines, a function that makes a
 * routine or None from all the rest, and the settings that a routine also depends on. */
PyObject *cg_py_find_routine(PyObject *const *call, Py_ssize_t arguments, const cg_py_operand *operands,
                             int count, const void *mode, Py_ssize_t fields);

/* Makes a tensor on the arrays' device, and describes it. Borrowed from `arrays`; None if the recipe is. */
PyObject *cg_py_make(cg_py_arrays *arrays, PyObject *recipe, cg_tensor *tensor);

/* The functions of _core, with these names. */
PyObject *cg_py_eager_conv(PyObject *module, PyObject *const *values, Py_ssize_t count);
PyObject *cg_py_eager_conv_backward(PyObject *module, PyObject *const *values, Py_ssize_t count);
PyObject *cg_py_eager_batch_norm(PyObject *module, PyObject *const *values, Py_ssize_t count);
PyObject *cg_py_eager_batch_norm_backward(PyObject *module, PyObject *const *values, Py_ssize_t count);

/* Adds those, and use_torch. */
bool cg_py_eager_init(PyObject *module);

#endif
