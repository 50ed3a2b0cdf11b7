#include "arrays.h"

#include "stand_ins.h"
#include "torch.h"

#include <string.h>

static const struct {
    const char *name;
    uint8_t code, bytes;
    const char *formats; /* the buffer protocol's letters */
} dtypes[] = {
    [CG_FLOAT32] = {"float32", CG_DL_FLOAT, 4, "f"},   [CG_FLOAT64] = {"float64", CG_DL_FLOAT, 8, "d"},
    [CG_BFLOAT16] = {"bfloat16", CG_DL_BFLOAT, 2, ""}, [CG_FLOAT16] = {"float16", CG_DL_FLOAT, 2, "e"},
    [CG_INT32] = {"int32", CG_DL_INT, 4, "ilq"},       [CG_INT64] = {"int64", CG_DL_INT, 8, "ilq"},
    [CG_BOOL] = {"bool", CG_DL_BOOL, 1, "?"},
};

/* Methods of a Library. */
enum {
    READABLE,
    WRITABLE,
    WRITTEN,
    CAPSULE,
    EMPTY,
    SCRATCH,
    GPU,
    STREAM,
    QUEUED,
    DEFAULTS,
    DTYPE_NAME,
    METHODS
};
static PyObject *methods[METHODS];

static PyObject *library_of;  /* the Python function */
static PyObject *known_types; /* array type -> (its Library, its exchange table's capsule or None) */

bool cg_py_arrays_init(void) {
    static const char *const names[METHODS] = {"readable", "writable", "written",   "capsule",
                                               "empty",    "scratch",  "gpu",       "stream",
                                               "queued",   "defaults", "dtype_name"};
    for (int i = 0; i < METHODS; i++) {
        methods[i] = PyUnicode_InternFromString(names[i]);
        if (!methods[i])
            return false;
    }
    PyObject *module = PyImport_ImportModule("convgrad._arrays.libraries");
    library_of = module ? PyObject_GetAttrString(module, "library_of_type") : NULL;
    Py_XDECREF(module);
    known_types = library_of ? PyDict_New() : NULL;
    return known_types != NULL;
}

const char *cg_py_dtype_name(cg_dtype dtype) { return dtypes[dtype].name; }
int64_t cg_py_dtype_bytes(cg_dtype dtype) { return dtypes[dtype].bytes; }

#define ASK(arrays, method, ...)                                                                             \
    PyObject_CallMethodObjArgs((arrays)->library, methods[method], __VA_ARGS__, NULL)

/* ---- Finding an array's library ---- */

static PyObject *learn_type(PyObject *type) {
    PyObject *library = PyObject_CallFunctionObjArgs(library_of, type, NULL);
    if (!library)
        return NULL;
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    if (!capsule && cg_py_dismiss_error())
        capsule = Py_NewRef(Py_None);
    PyObject *entry = Py_BuildValue("NN", library, capsule);
    bool ok = entry && PyDict_SetItem(known_types, type, entry) == 0;
    Py_XDECREF(entry);
    return ok ? PyDict_GetItem(known_types, type) : NULL;
}

static const cg_dl_exchange *usable_exchange(PyObject *capsule) {
    static const char name[] = "dlpack_exchange_api";
    const cg_dl_exchange *table =
        PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
    while (table && table->major != CG_DL_MAJOR_VERSION)
        table = table->older;
    return table && table->describe ? table : NULL;
}

static bool join_library(cg_py_arrays *arrays, const char *name, PyObject *array,
                         const cg_dl_exchange **exchange) {
    PyObject *type = (PyObject *)Py_TYPE(array);
    PyObject *entry = PyDict_GetItem(known_types, type);
    entry = entry ? entry : learn_type(type);
    if (!entry)
        return false;
    PyObject *library = PyTuple_GetItem(entry, 0);
    if (library == Py_None)
        return cg_py_wrong_type(name, array, "a PyTorch, NumPy, CuPy or JAX array that holds its own data");
    *exchange = usable_exchange(PyTuple_GetItem(entry, 1));
    if (arrays->count == 0) {
        arrays->library = library;
        arrays->exchange = *exchange;
    }
    return library == arrays->library ||
           cg_py_fail(PyExc_TypeError, "%s is from %S, but %s is from %S; a call takes one library's arrays",
                      name, library, arrays->held[0].name, arrays->library);
}

/* ---- Describing an array ---- */

static bool refuse_dtype(const char *name, PyObject *array) {
    PyObject *dtype = cg_py_dismiss_error() ? PyObject_GetAttrString(array, "dtype") : NULL;
    if (dtype)
        PyErr_Format(cg_py_type_error,
                     "%s has dtype %S, but data should be float64, float32, bfloat16 or float16, indices "
                     "int32 or int64, and masks bool",
                     name, dtype);
    Py_XDECREF(dtype);
    return false;
}

static bool set_rank(const char *name, int rank, cg_tensor *tensor) {
    tensor->rank = rank;
    return rank <= CG_MAX_RANK ||
           cg_py_fail(cg_py_value_error, "%s has %d axes, more than any array of a 3D convolution", name,
                      rank);
}

/* Some CuPy releases divide a negative stride in bytes as if it were unsigned. This leaves all others alone.
 */
static int64_t signed_stride(int64_t stride, cg_dtype dtype) {
    return (int64_t)((uint64_t)stride * dtypes[dtype].bytes) / dtypes[dtype].bytes;
}

/* DLPack gives all managed memory the index 0. */
static bool ask_for_gpu(const cg_py_arrays *arrays, PyObject *array, int32_t *index) {
    PyObject *answer = ASK(arrays, GPU, array);
    *index = answer ? (int32_t)PyLong_AsLong(answer) : 0;
    Py_XDECREF(answer);
    return !PyErr_Occurred();
}

static bool from_dlpack(const cg_py_arrays *arrays, const char *name, PyObject *array,
                        const cg_dl_tensor *source, cg_tensor *tensor) {
    for (cg_dtype dtype = CG_FLOAT32; dtype <= CG_BOOL; dtype++)
        if (source->code == dtypes[dtype].code && source->bits == dtypes[dtype].bytes * CHAR_BIT)
            tensor->dtype = dtype;
    if (arrays->takes_codes && source->bits == CHAR_BIT)
        tensor->dtype = CG_BOOL;
    if (tensor->dtype == CG_ABSENT || source->lanes != 1)
        return refuse_dtype(name, array);
    if (source->device_kind == CG_DL_CUDA || source->device_kind == CG_DL_CUDA_MANAGED)
        tensor->device = (cg_device){CG_DEVICE_CUDA, source->device_index};
    else if (source->device_kind != CG_DL_CPU && source->device_kind != CG_DL_CUDA_HOST)
        return cg_py_fail(cg_py_value_error, "%s is neither on the CPU nor on a CUDA device", name);
    if (source->device_kind == CG_DL_CUDA_MANAGED && !ask_for_gpu(arrays, array, &tensor->device.index))
        return false;
    if (!set_rank(name, source->rank, tensor))
        return false;
    uint64_t elements = 1;
    for (int axis = source->rank - 1; axis >= 0; axis--) {
        tensor->shape[axis] = source->shape[axis];
        tensor->strides[axis] =
            source->strides ? signed_stride(source->strides[axis], tensor->dtype) : (int64_t)elements;
        elements *= (uint64_t)source->shape[axis];
    }
    if (!source->data)
        return elements == 0 || cg_py_fail(cg_py_type_error, "%s has a shape but no memory", name);
    tensor->data = (char *)source->data + source->byte_offset;
    return true;
}

/* The libraries' own messages for sparse, nested, meta and traced tensors do not say which one is meant. */
static bool refuse_export(const char *name) {
    return cg_py_dismiss_error() &&
           cg_py_fail(cg_py_type_error,
                      "%s cannot be read in place: it should be a plain strided array of floats, indices or "
                      "booleans with memory on the CPU or a CUDA device",
                      name);
}

/* The libraries' `readable` and `writable` have seen to byte order and alignment. The memory stays in place
 * after the buffer is released, as long as the array is held. */
static bool from_buffer(const cg_py_arrays *arrays, const char *name, PyObject *array, cg_tensor *tensor) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array, &buffer, PyBUF_RECORDS_RO) != 0)
        return refuse_dtype(name, array);
    const char *format = buffer.format + strspn(buffer.format, "@=<>");
    for (cg_dtype dtype = CG_FLOAT32; dtype <= CG_BOOL; dtype++)
        if (strlen(format) == 1 && strchr(dtypes[dtype].formats, *format) &&
            buffer.itemsize == dtypes[dtype].bytes)
            tensor->dtype = dtype;
    if (arrays->takes_codes && buffer.itemsize == 1)
        tensor->dtype = CG_BOOL;
    bool ok = tensor->dtype == CG_ABSENT ? refuse_dtype(name, array) : set_rank(name, buffer.ndim, tensor);
    for (int axis = 0; ok && axis < buffer.ndim; axis++) {
        tensor->shape[axis] = buffer.shape[axis];
        tensor->strides[axis] = buffer.strides[axis] / buffer.itemsize;
    }
    tensor->data = buffer.buf;
    PyBuffer_Release(&buffer);
    return ok;
}

/* Puts the capsule in place of the held array. Left unclaimed, it frees its tensor when it is released. */
static bool from_capsule_or_buffer(cg_py_arrays *arrays, cg_py_held *held, cg_tensor *tensor) {
    PyObject *array = held->owner;
    PyObject *capsule = ASK(arrays, CAPSULE, array);
    if (capsule == Py_None) {
        Py_DECREF(capsule);
        return from_buffer(arrays, held->name, array, tensor);
    }
    const cg_dl_tensor *source = capsule ? PyCapsule_GetPointer(capsule, "dltensor") : NULL;
    bool ok = source ? from_dlpack(arrays, held->name, array, source, tensor) : refuse_export(held->name);
    held->owner = capsule;
    Py_DECREF(array);
    return ok;
}

bool cg_py_take(cg_py_arrays *arrays, const char *name, PyObject *array, cg_py_access access,
                cg_tensor *tensor) {
    const cg_dl_exchange *exchange = NULL;
    if (!join_library(arrays, name, array, &exchange))
        return false;
    const bool direct = access == CG_PY_FRESH ||
                        (cg_py_torch_is_plain(array) && cg_py_torch_is_direct(array, access == CG_PY_WRITE));
    if (!direct && PyErr_Occurred())
        return false;
    PyObject *owner =
        direct ? Py_NewRef(array) : ASK(arrays, access == CG_PY_WRITE ? WRITABLE : READABLE, array);
    if (!owner)
        return access == CG_PY_WRITE && strncmp(name, "out[", strlen("out[")) == 0 && cg_py_rename_out(name);
    if (arrays->count == 0)
        arrays->first = Py_NewRef(array);
    cg_py_held *held = &arrays->held[arrays->count++];
    *held = (cg_py_held){name, owner, tensor};
    *tensor = (cg_tensor){0};
    arrays->takes_codes = access == CG_PY_CODES;
    if (!exchange)
        return from_capsule_or_buffer(arrays, held, tensor);
    cg_dl_tensor source;
    if (exchange->describe(owner, &source) != 0)
        return refuse_export(name);
    return from_dlpack(arrays, name, owner, &source, tensor) &&
           (!cg_py_stand_in_maker() || cg_py_read_stand_in(array, tensor));
}

/* Tells the library of work that is done, whatever exception is pending. If Ctrl-C cuts that short, it tells
 * it again. False if it leaves an exception of its own in the pending one's place. */
static bool tell(const cg_py_arrays *arrays, int method, PyObject *array) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *answer = ASK(arrays, method, array);
    /* A GPU call's own outcome is settled by the time that its work is queued. */
    const bool raises = !answer && (method != QUEUED || !PyErr_ExceptionMatches(PyExc_Exception));
    if (raises) {
        Py_XDECREF(type);
        Py_XDECREF(value);
        Py_XDECREF(traceback);
        PyErr_Fetch(&type, &value, &traceback);
        answer = ASK(arrays, method, array);
    } else if (!answer) {
        PyErr_WriteUnraisable(arrays->library);
    }
    Py_XDECREF(answer);
    PyErr_Restore(type, value, traceback);
    return !raises;
}

bool cg_py_release(cg_py_arrays *arrays) {
    /* Also after a failure, which may have left some passes queued. */
    const bool ok = arrays->count == 0 || arrays->exchange ||
                    arrays->held[0].tensor->device.kind != CG_DEVICE_CUDA ||
                    tell(arrays, QUEUED, arrays->first);
    PyMem_Free(arrays->heap);
    if (arrays->block)
        cg_py_torch_return_block(arrays->block);
    if (arrays->count > 0)
        Py_DECREF(arrays->first);
    while (arrays->count > 0) {
        const cg_py_held *held = &arrays->held[--arrays->count];
        Py_XDECREF(held->owner);
        Py_XDECREF(held->made);
    }
    return ok;
}

/* ---- Asking the library ---- */

PyObject *cg_py_tuple_of(const int64_t *values, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *value = PyLong_FromLongLong(values[i]);
        if (!value || PyTuple_SetItem(tuple, i, value) != 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

PyObject *cg_py_hold(cg_py_arrays *arrays, PyObject *array, cg_tensor *tensor) {
    const bool ok = array && cg_py_take(arrays, "a new array", array, CG_PY_FRESH, tensor);
    if (ok)
        arrays->held[arrays->count - 1].made = array;
    else
        Py_XDECREF(array);
    return ok ? array : NULL;
}

static PyObject *new_array(cg_py_arrays *arrays, const cg_tensor *tensor) {
    const bool plain = cg_py_torch_is_plain(arrays->first);
    PyObject *shape = cg_py_tuple_of(tensor->shape, tensor->rank);
    PyObject *strides = shape ? cg_py_tuple_of(tensor->strides, tensor->rank) : NULL;
    PyObject *last = NULL, *array = NULL;
    if (strides && plain) {
        last = PyTuple_Pack(3, shape, strides, cg_py_torch_dtype(tensor->dtype));
        array = last ? cg_py_torch_empty(last, arrays->held[0].tensor->device) : NULL;
    } else if (strides) {
        last = PyUnicode_FromString(dtypes[tensor->dtype].name);
        array = last ? ASK(arrays, EMPTY, arrays->first, shape, strides, last) : NULL;
    }
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    Py_XDECREF(last);
    return array;
}

PyObject *cg_py_allocate(cg_py_arrays *arrays, cg_tensor *tensor) {
    return Py_XNewRef(cg_py_hold(arrays, new_array(arrays, tensor), tensor));
}

static bool allocate_scratch(cg_py_arrays *arrays, size_t bytes, void *stream) {
    cg_tensor *scratch = &arrays->scratch;
    if (cg_py_torch_is_plain(arrays->first) && cg_py_torch_has_blocks(arrays->held[0].tensor->device)) {
        arrays->block = cg_py_torch_take_block(bytes, stream);
        scratch->data = arrays->block ? PyLong_AsVoidPtr(arrays->block) : NULL;
        return !PyErr_Occurred();
    }
    PyObject *size = PyLong_FromSize_t(bytes);
    PyObject *array = size ? ASK(arrays, SCRATCH, arrays->first, size) : NULL;
    Py_XDECREF(size);
    if (array != Py_None)
        return cg_py_hold(arrays, array, scratch) != NULL;
    Py_DECREF(array);
    scratch->data = arrays->heap = PyMem_Malloc(bytes);
    return arrays->heap || PyErr_NoMemory();
}

bool cg_py_lend(size_t bytes, void **workspace, void *lender) {
    cg_py_lender *self = lender;
    if (bytes == 0)
        return true;
    PyEval_RestoreThread(self->thread);
    const bool ok = allocate_scratch(self->arrays, bytes, self->stream);
    self->thread = PyEval_SaveThread();
    *workspace = self->arrays->scratch.data;
    return ok;
}

bool cg_py_mark_written(const cg_py_arrays *arrays, PyObject *array) { return tell(arrays, WRITTEN, array); }

bool cg_py_current_stream(const cg_py_arrays *arrays, void **stream) {
    cg_device device = arrays->held[0].tensor->device;
    *stream = NULL;
    if (device.kind == CG_DEVICE_CPU)
        return true;
    if (arrays->exchange)
        return arrays->exchange->current_stream(CG_DL_CUDA, device.index, stream) == 0;
    PyObject *handle = ASK(arrays, STREAM, arrays->first);
    *stream = handle ? PyLong_AsVoidPtr(handle) : NULL;
    Py_XDECREF(handle);
    return !PyErr_Occurred();
}

bool cg_py_read_defaults(const cg_py_arrays *arrays, cg_conv *conv) {
    PyObject *defaults = ASK(arrays, DEFAULTS, arrays->first);
    int allow_tf32 = 0, deterministic = 0, benchmark = 0, avoids_cudnn = 0;
    bool ok = defaults && PyArg_ParseTuple(defaults, "ppppi", &allow_tf32, &deterministic, &benchmark,
                                           &avoids_cudnn, &conv->threads);
    Py_XDECREF(defaults);
    conv->allow_tf32 = allow_tf32;
    conv->deterministic = deterministic;
    conv->benchmark = benchmark;
    conv->engine = avoids_cudnn ? CG_ENGINE_CUDA : CG_ENGINE_ANY;
    return ok;
}

bool cg_py_read_dtype(const cg_py_arrays *arrays, PyObject *value, cg_dtype *dtype) {
    PyObject *name = ASK(arrays, DTYPE_NAME, value);
    if (!name)
        return false;
    *dtype = CG_FLOAT32;
    while (*dtype <= CG_FLOAT16 && PyUnicode_CompareWithASCIIString(name, dtypes[*dtype].name) != 0)
        ++*dtype;
    bool ok =
        *dtype <= CG_FLOAT16 ||
        cg_py_fail(PyExc_TypeError, "dtype is %U, but should be float64, float32, bfloat16 or float16", name);
    Py_DECREF(name);
    return ok;
}
