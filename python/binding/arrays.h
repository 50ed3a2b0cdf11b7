/* The caller's arrays: reading them as cg_tensor, and asking their library for new ones. What differs from
 * library to library is in Python, in the subclasses of convgrad._arrays.libraries.Library. */
#ifndef CG_PY_ARRAYS_H
#define CG_PY_ARRAYS_H

#include "dlpack.h"
#include "errors.h"

/* Three lazy operands of eight arrays each, a bias, a residual, a ReLU's output, three results and a
 * workspace. */
enum { CG_PY_MAX_ARRAYS = 32 };

typedef struct cg_py_held {
    const char *name;
    PyObject *owner; /* keeps the memory alive while the GIL is released */
    const cg_tensor *tensor;
    PyObject *made; /* by cg_py_hold */
} cg_py_held;

/* The arrays of one call. Start with all zeros. The first array sets the library. */
typedef struct cg_py_arrays {
    int count;
    cg_py_held held[CG_PY_MAX_ARRAYS];
    PyObject *library; /* borrowed */
    PyObject *first;
    const cg_dl_exchange *exchange;
    bool takes_codes; /* while an array is taken with CG_PY_CODES */
    cg_tensor scratch;
    void *heap;      /* scratch memory that is no array: on the host, */
    PyObject *block; /* or from PyTorch's allocator on a GPU */
} cg_py_arrays;

typedef enum cg_py_access {
    CG_PY_READ,  /* an operand */
    CG_PY_WRITE, /* the caller's `out` */
    CG_PY_FRESH, /* from cg_py_allocate */
    CG_PY_CODES  /* of any type of one byte, which counts as CG_BOOL */
} cg_py_access;

bool cg_py_arrays_init(void);

/* `name` and `tensor` must outlive `arrays`. */
bool cg_py_take(cg_py_arrays *arrays, const char *name, PyObject *array, cg_py_access access,
                cg_tensor *tensor);

/* False if Ctrl-C came meanwhile, which it can only for a type without the exchange table. */
bool cg_py_release(cg_py_arrays *arrays);

/* Takes over a new array, or the NULL of a failure to make one, and returns it borrowed. */
PyObject *cg_py_hold(cg_py_arrays *arrays, PyObject *array, cg_tensor *tensor);

/* A new array with the type, shape and strides of `tensor`, whose `data` is then set. */
PyObject *cg_py_allocate(cg_py_arrays *arrays, cg_tensor *tensor);

typedef struct cg_py_lender {
    cg_py_arrays *arrays;
    void *stream;
    PyThreadState *thread; /* which has released the GIL */
} cg_py_lender;

/* The cg_allocator for a cg_py_lender. Its memory lasts as long as the arrays are held, so it is freed while
 * a GPU may still be using it: the libraries' allocators hand such memory only to later work on that stream.
 */
bool cg_py_lend(size_t bytes, void **workspace, void *lender);

/* Tells the library that `array` has been written. An exception may be pending. */
bool cg_py_mark_written(const cg_py_arrays *arrays, PyObject *array);

bool cg_py_current_stream(const cg_py_arrays *arrays, void **stream);

/* Sets the options that follow the library's global settings. */
bool cg_py_read_defaults(const cg_py_arrays *arrays, cg_conv *conv);

/* Reads one of the library's float types. */
bool cg_py_read_dtype(const cg_py_arrays *arrays, PyObject *value, cg_dtype *dtype);

PyObject *cg_py_tuple_of(const int64_t *values, int count);

const char *cg_py_dtype_name(cg_dtype dtype);
int64_t cg_py_dtype_bytes(cg_dtype dtype);

#endif
