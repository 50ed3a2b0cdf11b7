/* The passes of a norm layer. */
#include "arguments.h"
#include "layer.h"
#include "lazy.h"
#include "norm.h"
#include "pack.h"
#include "torch.h"

#include <string.h>

/* The fields of convgrad._torch.eager_norm.NormRoutine. */
enum { RECIPES = CG_PY_OWN_FIELDS, FIELDS };

/* The fields of convgrad._torch.norm_formulas.Kind. */
enum { TRAINING, GROUPS, ACTIVATION, SLOPE };

/* A forward call's last arguments. */
enum { KIND, INPUT, WEIGHT, BIAS, RESIDUAL, RUNNING_MEAN, RUNNING_VAR, BATCHES, MOMENTUM, EPS, ARGUMENTS };
enum { OPERANDS = BATCHES + 1 - INPUT };

typedef struct call {
    cg_py_arrays arrays;
    cg_norm norm;
    cg_py_call *before; /* NULL, or the convolution that makes its first operand */
    cg_tensor statistics, batches;
    cg_py_operand operands[OPERANDS];
    PyObject *output, *saved_statistics; /* borrowed from `arrays` */
} call;

/* mean and invstd are the two parts of one tensor, which saves making and saving another. */
static bool split_statistics(call *self) {
    const cg_tensor *both = &self->statistics;
    cg_norm *norm = &self->norm;
    if (both->rank < 2 || both->shape[0] != 2)
        return cg_py_fail(PyExc_ValueError,
                          "the saved statistics should have a part for mean and one for invstd");
    norm->mean = (cg_tensor){both->data,
                             both->dtype,
                             both->rank - 1,
                             both->device,
                             {both->shape[1], both->shape[2]},
                             {both->strides[1], both->strides[2]}};
    norm->invstd = norm->mean;
    if (both->data)
        norm->invstd.data = (char *)both->data + both->strides[0] * cg_py_dtype_bytes(both->dtype);
    return true;
}

static bool run(call *self) {
    return cg_py_norm_read_threads(&self->arrays, &self->norm) &&
           cg_py_norm_run(&self->arrays, &self->norm, self->before);
}

static bool read_kind(PyObject *kind, cg_norm *norm) {
    PyObject *slope = PyTuple_GetItem(kind, SLOPE);
    if (!slope)
        return false;
    norm->training = PyTuple_GetItem(kind, TRAINING) == Py_True;
    norm->groups = PyLong_AsLongLong(PyTuple_GetItem(kind, GROUPS));
    return !PyErr_Occurred() &&
           cg_py_read_activation(PyTuple_GetItem(kind, ACTIVATION), &norm->activation,
                                 &norm->negative_slope) &&
           cg_py_read_number("slope", slope, &norm->negative_slope);
}

static bool list_operands(call *self, PyObject *const *values) {
    cg_norm *norm = &self->norm;
    if (!read_kind(values[KIND], norm))
        return false;
    const cg_py_access state = norm->training ? CG_PY_WRITE : CG_PY_READ;
    const cg_py_operand operands[OPERANDS] = {
        {"input", values[INPUT], &norm->input},
        {"weight", values[WEIGHT], &norm->weight},
        {"bias", values[BIAS], &norm->bias},
        {"residual", values[RESIDUAL], &norm->residual},
        {"running_mean", values[RUNNING_MEAN], &norm->running_mean, state},
        {"running_var", values[RUNNING_VAR], &norm->running_var, state},
        {"num_batches_tracked", values[BATCHES], &self->batches, state}};
    memcpy(self->operands, operands, sizeof operands);
    return true;
}

static bool kernel_can_count(const cg_tensor *batches, const cg_tensor *input) {
    bool can = batches->dtype == CG_INT64 && batches->rank == 0 &&
               batches->device.kind == input->device.kind && batches->device.index == input->device.index;
    for (int axis = 0; axis < input->rank; axis++)
        can = can && input->shape[axis] > 0;
    return can;
}

static bool count_batch(PyObject *batches, bool kernel_has_counted) {
    if (kernel_has_counted)
        return cg_py_torch_increment_version(batches);
    PyObject *answer = PyObject_CallMethod(batches, "add_", "i", 1);
    Py_XDECREF(answer);
    return answer != NULL;
}

static bool forward(call *self, PyObject *recipes, PyObject *const *values) {
    cg_norm *norm = &self->norm;
    norm->batches = kernel_can_count(&self->batches, &norm->input) ? self->batches.data : NULL;
    if (!cg_py_read_number("momentum", values[MOMENTUM], &norm->momentum) ||
        !cg_py_read_number("eps", values[EPS], &norm->eps))
        return false;
    self->output = cg_py_make(&self->arrays, PyTuple_GetItem(recipes, 0), &norm->result);
    if (self->output)
        self->saved_statistics = cg_py_make(&self->arrays, PyTuple_GetItem(recipes, 1), &self->statistics);
    return self->saved_statistics && split_statistics(self) && run(self) &&
           (values[BATCHES] == Py_None || count_batch(values[BATCHES], norm->batches != NULL));
}

PyObject *cg_py_run_norm_after(cg_py_call *before, PyObject *const *values, Py_ssize_t count) {
    const bool saves = count == 2 + ARGUMENTS;
    if (!cg_py_check_count(count - saves, 1 + ARGUMENTS))
        return NULL;
    call self = {.norm = CG_NORM_INIT, before};
    cg_saving saving = {0};
    self.norm.saving = saves ? &saving : NULL;
    const bool ok = list_operands(&self, values + 1) &&
                    cg_py_take_all(&self.arrays, self.operands, OPERANDS) &&
                    (!saves || cg_py_take_saving(&self.arrays, values[count - 1], &saving)) &&
                    forward(&self, values[0], values + 1);
    PyObject *results = ok ? PyTuple_Pack(2, self.output, self.saved_statistics) : NULL;
    cg_py_release(&self.arrays);
    return results;
}

CG_PY_LAYER_FUNCTION(run_norm) {
    (void)module;
    return cg_py_run_norm_after(NULL, values, count);
}

static PyObject *follow(call *self, PyObject *routine, PyObject *const *values) {
    if (!forward(self, PyTuple_GetItem(routine, RECIPES), values))
        return NULL;
    PyObject *recorded =
        cg_py_record(routine, self->output, values + INPUT, values + INPUT, self->saved_statistics, Py_None);
    return recorded ? Py_BuildValue("NO", recorded, self->saved_statistics) : NULL;
}

CG_PY_LAYER_FUNCTION(eager_norm) {
    (void)module;
    if (!cg_py_check_count(count, 2 + ARGUMENTS))
        return NULL;
    call self = {.norm = CG_NORM_INIT};
    PyObject *routine =
        list_operands(&self, values + 2) && cg_py_take_plain(&self.arrays, self.operands, OPERANDS)
            ? cg_py_find_routine(values, count, self.operands, OPERANDS, NULL, FIELDS)
            : NULL;
    PyObject *results = routine ? follow(&self, routine, values + 2) : cg_py_declined();
    Py_XDECREF(routine);
    cg_py_release(&self.arrays);
    return results;
}

static bool take_statistics(call *self, PyObject *statistics) {
    PyObject *mean = NULL, *invstd = NULL;
    if (!PyTuple_Check(statistics))
        return cg_py_take(&self->arrays, "statistics", statistics, CG_PY_READ, &self->statistics) &&
               split_statistics(self);
    if (!PyArg_ParseTuple(statistics, "OO", &mean, &invstd))
        return false;
    const cg_py_operand pair[] = {{"mean", mean, &self->norm.mean}, {"invstd", invstd, &self->norm.invstd}};
    return cg_py_take_all(&self->arrays, pair, 2);
}

/* A recipe that is Ellipsis has grad_input overwrite grad_output. */
PyObject *cg_py_run_norm_backward_after(cg_py_call *before, PyObject *const *values, Py_ssize_t count) {
    enum { GRAD_OUTPUT = CG_PY_NORM_OPERAND, STATISTICS = GRAD_OUTPUT + 5 };
    if (!cg_py_check_count(count, STATISTICS + 1))
        return NULL;
    call self = {.norm = CG_NORM_INIT, before};
    cg_norm *norm = &self.norm;
    norm->pass = CG_NORM_BACKWARD;
    PyObject *const *given = values + GRAD_OUTPUT;
    norm->input_storage = cg_py_packed_storage(given[1]);
    const cg_py_operand operands[] = {{"grad_output", given[0], &norm->grad_output},
                                      {"input", norm->input_storage ? Py_None : given[1], &norm->input},
                                      {"weight", given[2], &norm->weight},
                                      {"bias", given[3], &norm->bias},
                                      {"residual", given[4], &norm->residual}};
    cg_tensor *const results[CG_PY_SOURCES] = {&norm->result, &norm->grad_weight, &norm->grad_bias,
                                               &norm->grad_residual};
    PyObject *each[CG_PY_SOURCES] = {0};
    bool ok = read_kind(values[1], norm) &&
              cg_py_take_all(&self.arrays, operands, STATISTICS - GRAD_OUTPUT) &&
              (!norm->input_storage || cg_py_take_operand(&self.arrays, "input", given[1], &norm->input)) &&
              take_statistics(&self, values[STATISTICS]);
    for (int i = 0; ok && i < CG_PY_SOURCES; i++) {
        PyObject *recipe = PyTuple_GetItem(values[0], i);
        if (recipe == Py_Ellipsis)
            *results[i] = norm->grad_output;
        each[i] = recipe == Py_Ellipsis ? given[0] : cg_py_make(&self.arrays, recipe, results[i]);
        ok = each[i] != NULL;
    }
    PyObject *gradients =
        ok && run(&self) ? PyTuple_Pack(CG_PY_SOURCES, each[0], each[1], each[2], each[3]) : NULL;
    cg_py_release(&self.arrays);
    return gradients;
}

CG_PY_LAYER_FUNCTION(run_norm_backward) {
    (void)module;
    return cg_py_run_norm_backward_after(NULL, values, count);
}
