/* The caller's arrays: reading them as cg_tensor, and asking their library for new ones. What differs from
 * library to library is in Python, in the subclasses of convgrad._libraries.Library. */
#ifndef CG_PY_ARRAYS_H
#define CG_PY_ARRAYS_H

#include "dlpack.h"
#include "errors.h"

/* Two lazy operands of five arrays each, a weight, a bias, three results and a workspace. */
enum { CG_PY_MAX_ARRAYS = 16 };

typedef struct cg_py_held {
    const char *name;
    PyObject *owner; /* keeps the memory alive while the GIL is released */
    const cg_tensor *tensor;
} cg_py_held;

/* The arrays of one call. Start with all zeros. The first array sets the library. */
typedef struct cg_py_arrays {
    int count;
    cg_py_held held[CG_PY_MAX_ARRAYS];
    PyObject *library; /* borrowed */
    PyObject *first;
    const cg_dl_exchange *exchange;
    void *heap; /* scratch memory that is no array */
} cg_py_arrays;

typedef enum cg_py_access {
    CG_PY_READ,  /* an operand */
    CG_PY_WRITE, /* the caller's `out` */
    CG_PY_FRESH  /* from cg_py_allocate */
} cg_py_access;

bool cg_py_arrays_init(void);

/* `name` and `tensor` must outlive `arrays`. */
bool cg_py_take(cg_py_arrays *arrays, const char *name, PyObject *array, cg_py_access access,
                cg_tensor *tensor);
void cg_py_release(cg_py_arrays *arrays);

/* A new array with the type, shape and strides of `tensor`, whose `data` is then set. */
PyObject *cg_py_allocate(cg_py_arrays *arrays, cg_tensor *tensor);

/* Sets `scratch->data` to memory on the arrays' device that lasts as long as they are held. Once a call. */
bool cg_py_allocate_scratch(cg_py_arrays *arrays, size_t bytes, cg_tensor *scratch);

/* Tells the library that `array` has been written. */
bool cg_py_mark_written(const cg_py_arrays *arrays, PyObject *array);

bool cg_py_current_stream(const cg_py_arrays *arrays, void **stream);

/* Sets the options that follow the library's global settings. */
bool cg_py_read_defaults(const cg_py_arrays *arrays, cg_conv *conv);

/* Reads one of the library's float types. */
bool cg_py_read_dtype(const cg_py_arrays *arrays, PyObject *value, cg_dtype *dtype);

const char *cg_py_dtype_name(cg_dtype dtype);
int64_t cg_py_dtype_bytes(cg_dtype dtype);

#endif
