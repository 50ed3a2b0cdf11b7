/* What convgrad._torch calls. A network of small layers is bound by the host, so each direction of a layer is
 * one call, which also makes the results. Python describes each result by a *recipe*: (shape, strides,
 * dtype).
 *
 * An eager forward call does more: it rounds for autocast, and records the graph. Python works out once, as a
 * *routine*, all that follows from the operands' types, shapes and strides; see convgrad/_torch/eager.py. A
 * call that has no place there is declined with None, before it has done anything, and Python takes its
 * general way.
 */
#ifndef CG_PY_LAYER_H
#define CG_PY_LAYER_H

#include "call.h"

enum { CG_PY_MOST_OPERANDS = 7 };

typedef struct cg_py_operand {
    const char *name;
    PyObject *array; /* may be None, but for the first */
    cg_tensor *tensor;
    cg_py_access access;
} cg_py_operand;

bool cg_py_check_count(Py_ssize_t count, Py_ssize_t expected);

bool cg_py_take_all(cg_py_arrays *arrays, const cg_py_operand *operands, int count);

/* False declines the call. An exception is set only if one came that is no Exception. */
bool cg_py_take_plain(cg_py_arrays *arrays, const cg_py_operand *operands, int count);

/* Clears an Exception, but not such as KeyboardInterrupt. */
void cg_py_forget_error(void);

/* A key has at most so many words for a tensor. Adding them returns the new end. */
enum { CG_PY_TENSOR_WORDS = 2 + 2 * CG_MAX_RANK };
int64_t *cg_py_add_words(int64_t *end, const cg_tensor *tensor, bool needs_gradient);
PyObject *cg_py_bytes_of(const int64_t *words, const int64_t *end);

/* What a call returns when it has not got to its end: None, or NULL with an exception set. */
PyObject *cg_py_declined(void);

/* A new reference to the routine for these operands, a tuple of at least `fields` entries, or NULL to
 * decline. `call` has the arguments, the first three being a dict of routines, a function that makes a
 * routine or None from all the rest, and the settings that a routine also depends on. */
PyObject *cg_py_find_routine(PyObject *const *call, Py_ssize_t arguments, const cg_py_operand *operands,
                             int count, const void *mode, Py_ssize_t fields);

/* The fields that every routine starts with. */
enum { CG_PY_APPLY, CG_PY_SAVES, CG_PY_OWN_FIELDS };

enum { CG_PY_SOURCES = 4 };

/* Gives `output` a graph that leads to the `sources`, if the routine says so. It saves those of the
 * `operands` that the routine names, and then `extra`. Any of these may be None. Returns a new reference. */
PyObject *cg_py_record(PyObject *routine, PyObject *output, PyObject *const sources[CG_PY_SOURCES],
                       PyObject *const operands[CG_PY_SOURCES], PyObject *extra, PyObject *state);

/* Makes a tensor on the arrays' device, and describes it. Borrowed from `arrays`; None if the recipe is. */
PyObject *cg_py_make(cg_py_arrays *arrays, PyObject *recipe, cg_tensor *tensor);

/* Sets the geometry, and the flags that are not None, from a convgrad._torch.geometry.Geometry. */
bool cg_py_read_layer(PyObject *geometry, cg_conv *conv);

/* Sets a pass's kind, once its result is described. */
void cg_py_set_pass(cg_conv *conv, cg_pass pass);

/* run_norm and run_norm_backward. `before` is NULL, or the convolution that makes their argument number
 * CG_PY_NORM_OPERAND, and is run with them. */
enum { CG_PY_NORM_OPERAND = 2 };
typedef PyObject *cg_py_norm_after(cg_py_call *before, PyObject *const *values, Py_ssize_t count);
cg_py_norm_after cg_py_run_norm_after, cg_py_run_norm_backward_after;

/* The functions of _core, with these names. */
#define CG_PY_LAYER_FUNCTION(name)                                                                           \
    PyObject *cg_py_##name(PyObject *module, PyObject *const *values, Py_ssize_t count)
CG_PY_LAYER_FUNCTION(call_key);
CG_PY_LAYER_FUNCTION(parse_geometry);
CG_PY_LAYER_FUNCTION(output_size);
CG_PY_LAYER_FUNCTION(plan_conv);
CG_PY_LAYER_FUNCTION(run_conv);
CG_PY_LAYER_FUNCTION(run_conv_backward);
CG_PY_LAYER_FUNCTION(run_conv_cat);
CG_PY_LAYER_FUNCTION(run_conv_norm);
CG_PY_LAYER_FUNCTION(run_conv_norm_backward);
CG_PY_LAYER_FUNCTION(eager_conv);
CG_PY_LAYER_FUNCTION(run_norm);
CG_PY_LAYER_FUNCTION(run_norm_backward);
CG_PY_LAYER_FUNCTION(eager_norm);

/* Adds those, are_plain and use_torch. */
bool cg_py_layer_init(PyObject *module);

#endif
