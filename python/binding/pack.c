#include "pack.h"

#include "lazy.h"

typedef struct call {
    cg_py_arrays arrays;
    cg_tensor values, codes;
    void *stream;
} call;

static bool begin(call *self, PyObject *values, PyObject *codes) {
    return cg_py_take(&self->arrays, "tensor", values, CG_PY_READ, &self->values) &&
           cg_py_take(&self->arrays, "codes", codes, CG_PY_CODES, &self->codes) &&
           cg_py_current_stream(&self->arrays, &self->stream);
}

/* Takes the GIL back, if the library was called. */
static PyObject *end(call *self, PyThreadState *thread, cg_status status) {
    if (thread)
        PyEval_RestoreThread(thread);
    const bool ok = thread && cg_py_check(status);
    return cg_py_release(&self->arrays) && ok ? Py_NewRef(Py_None) : NULL;
}

PyObject *cg_py_pack(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *values = NULL, *codes = NULL, *seed = NULL, *added = NULL;
    int storage = 0;
    int64_t number = 0;
    cg_tensor on_device = {0};
    call self = {0};
    if (!(PyArg_ParseTuple(arguments, "OOiOO", &values, &codes, &storage, &seed, &added) &&
          begin(&self, values, codes) && cg_py_take_seed(&self.arrays, seed, &number, &on_device) &&
          cg_py_take_seed(&self.arrays, added, &number, &on_device)))
        return end(&self, NULL, CG_OK);
    PyThreadState *thread = PyEval_SaveThread();
    return end(&self, thread,
               cg_pack(&self.values, (cg_storage)storage, number, &on_device, &self.codes, self.stream));
}

PyObject *cg_py_save_mask(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *values = NULL, *codes = NULL;
    double ceiling = 0;
    call self = {0};
    if (!(PyArg_ParseTuple(arguments, "OOd", &values, &codes, &ceiling) && begin(&self, values, codes)))
        return end(&self, NULL, CG_OK);
    PyThreadState *thread = PyEval_SaveThread();
    return end(&self, thread, cg_mask_save(&self.values, ceiling, &self.codes, self.stream));
}

PyObject *cg_py_apply_mask(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *values = NULL, *codes = NULL, *out = NULL;
    double slope = 0;
    cg_tensor result;
    call self = {0};
    if (!(PyArg_ParseTuple(arguments, "OOdO", &values, &codes, &slope, &out) && begin(&self, values, codes) &&
          cg_py_take(&self.arrays, "out", out, CG_PY_FRESH, &result)))
        return end(&self, NULL, CG_OK);
    PyThreadState *thread = PyEval_SaveThread();
    return end(&self, thread, cg_mask_apply(&self.codes, slope, &self.values, &result, self.stream));
}

PyObject *cg_py_unpack(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *codes = NULL, *out = NULL;
    int storage = 0;
    call self = {0};
    if (!(PyArg_ParseTuple(arguments, "OiO", &codes, &storage, &out) && begin(&self, out, codes)))
        return end(&self, NULL, CG_OK);
    PyThreadState *thread = PyEval_SaveThread();
    return end(&self, thread, cg_unpack(&self.codes, (cg_storage)storage, &self.values, self.stream));
}

PyObject *cg_py_unpack_relu(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *codes = NULL, *bits = NULL, *scales = NULL, *shifts = NULL, *out = NULL;
    int storage = 0;
    cg_tensor mask, scale, shift;
    call self = {0};
    if (!(PyArg_ParseTuple(arguments, "OiOOOO", &codes, &storage, &bits, &scales, &shifts, &out) &&
          begin(&self, out, codes) && cg_py_take(&self.arrays, "mask", bits, CG_PY_CODES, &mask) &&
          (scales == Py_None || (cg_py_take(&self.arrays, "scale", scales, CG_PY_READ, &scale) &&
                                 cg_py_take(&self.arrays, "shift", shifts, CG_PY_READ, &shift)))))
        return end(&self, NULL, CG_OK);
    const bool maps = scales != Py_None;
    PyThreadState *thread = PyEval_SaveThread();
    return end(&self, thread,
               cg_unpack_relu(&self.codes, (cg_storage)storage, &mask, maps ? &scale : NULL,
                              maps ? &shift : NULL, &self.values, self.stream));
}

bool cg_py_take_saving(cg_py_arrays *arrays, PyObject *tuple, cg_saving *saving) {
    PyObject *seed = NULL, *added = NULL, *codes[3] = {0};
    cg_tensor *const tensors[] = {&saving->input, &saving->result, &saving->mask};
    int storage = 0;
    bool ok = PyArg_ParseTuple(tuple, "iOOOOO", &storage, &seed, &added, &codes[0], &codes[1], &codes[2]) &&
              cg_py_take_seed(arrays, seed, &saving->seed, &saving->seed_tensor) &&
              cg_py_take_seed(arrays, added, &saving->seed, &saving->seed_tensor);
    saving->storage = (cg_storage)storage;
    for (int i = 0; ok && i < 3; i++)
        ok = codes[i] == Py_None || cg_py_take(arrays, "codes", codes[i], CG_PY_CODES, tensors[i]);
    return ok;
}

PyObject *cg_py_packed_bytes(PyObject *module, PyObject *arguments) {
    (void)module;
    int storage = 0;
    long long count = 0;
    return PyArg_ParseTuple(arguments, "iL", &storage, &count)
               ? PyLong_FromLongLong(cg_packed_bytes((cg_storage)storage, count))
               : NULL;
}

PyObject *cg_py_strides(PyObject *module, PyObject *array) {
    (void)module;
    cg_py_arrays arrays = {0};
    cg_tensor tensor;
    PyObject *strides = NULL;
    if (cg_py_take(&arrays, "tensor", array, CG_PY_READ, &tensor))
        strides = cg_py_tuple_of(tensor.strides, tensor.rank);
    if (!cg_py_release(&arrays))
        Py_CLEAR(strides);
    return strides;
}
