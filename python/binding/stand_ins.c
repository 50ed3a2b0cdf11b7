#include "stand_ins.h"

#include "arguments.h"
#include "layer.h"

#include <string.h>

static _Thread_local PyObject *maker;

PyObject *cg_py_stand_in_maker(void) { return maker; }

bool cg_py_read_stand_in(PyObject *array, cg_tensor *tensor) {
    PyObject *strides = PyObject_GetAttrString(array, "planned_strides");
    cg_tensor steps = {0};
    const bool ok = strides && cg_py_read_size("planned_strides", strides, &steps);
    Py_XDECREF(strides);
    memcpy(tensor->strides, steps.shape, sizeof steps.shape);
    tensor->data = NULL;
    return ok;
}

CG_PY_LAYER_FUNCTION(plan_with) {
    (void)module;
    if (!cg_py_check_count(count, 2))
        return NULL;
    PyObject *const earlier = maker;
    maker = values[0];
    PyObject *result = PyObject_CallNoArgs(values[1]);
    maker = earlier;
    return result;
}
