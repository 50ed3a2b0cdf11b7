#include "norm.h"

#include "arguments.h"
#include "lazy.h"
#include "stand_ins.h"

#define OPTIONS (CG_PY_KEYWORD(OUT) | CG_PY_KEYWORD(WORKSPACE_LIMIT) | CG_PY_KEYWORD(ENGINE))
#define FUSED_OPTIONS (OPTIONS | CG_PY_KEYWORD(ACTIVATION) | CG_PY_KEYWORD(RESIDUAL))
#define BACKWARD_OPTIONS (FUSED_OPTIONS | CG_PY_KEYWORD(OUTPUT) | CG_PY_KEYWORD(BIAS))
#define BACKWARD_OPERANDS CG_ARG_GRAD_OUTPUT, CG_ARG_INPUT, CG_ARG_WEIGHT, CG_ARG_MEAN, CG_ARG_INVSTD
#define POSITIONAL(...)                                                                                      \
    .required = 1, .positionals = sizeof((int[]){__VA_ARGS__}) / sizeof(int), .positional = {__VA_ARGS__}
#define FIELD(name) offsetof(cg_norm, name)

typedef struct function {
    cg_py_signature signature;
    int results;
    size_t fields[CG_PY_MAX_RESULTS]; /* of the results */
    const char *outs; /* what the entries of `out` are; NULL if it is the first result alone */
} function;

static const function functions[] = {
    [CG_NORM_FORWARD] = {{"batch_norm",
                          POSITIONAL(CG_ARG_INPUT, CG_ARG_RUNNING_MEAN, CG_ARG_RUNNING_VAR, CG_ARG_WEIGHT,
                                     CG_ARG_BIAS, CG_ARG_TRAINING, CG_ARG_MOMENTUM, CG_ARG_EPS),
                          .keywords = FUSED_OPTIONS},
                         3,
                         {FIELD(result), FIELD(mean), FIELD(invstd)}},
    [CG_NORM_BACKWARD] = {{"batch_norm_backward", POSITIONAL(BACKWARD_OPERANDS),
                           .keywords = BACKWARD_OPTIONS | CG_PY_KEYWORD(TRAINING) | CG_PY_KEYWORD(MASK)},
                          3,
                          {FIELD(result), FIELD(grad_weight), FIELD(grad_bias)},
                          "grad_input, grad_weight and grad_bias"},
    [CG_NORM_STATISTICS] = {{"batch_norm_statistics", POSITIONAL(CG_ARG_INPUT), .keywords = OPTIONS},
                            2,
                            {FIELD(mean), FIELD(variance)},
                            "mean and var"},
    [CG_NORM_APPLY] = {{"batch_norm_apply",
                        POSITIONAL(CG_ARG_INPUT, CG_ARG_MEAN, CG_ARG_INVSTD, CG_ARG_WEIGHT, CG_ARG_BIAS),
                        .keywords = FUSED_OPTIONS | CG_PY_KEYWORD(SCRATCH)},
                       1,
                       {FIELD(result)}},
    [CG_NORM_BACKWARD_SUMS] = {{"batch_norm_backward_sums", POSITIONAL(BACKWARD_OPERANDS),
                                .keywords = BACKWARD_OPTIONS},
                               2,
                               {FIELD(grad_weight), FIELD(grad_bias)},
                               "grad_weight and grad_bias"},
    [CG_NORM_BACKWARD_APPLY] = {{"batch_norm_backward_apply",
                                 POSITIONAL(BACKWARD_OPERANDS, CG_ARG_GRAD_WEIGHT, CG_ARG_GRAD_BIAS,
                                            CG_ARG_VALUES),
                                 .keywords = BACKWARD_OPTIONS | CG_PY_KEYWORD(SCRATCH)},
                                1,
                                {FIELD(result)}},
    [CG_PY_GROUP_NORM] = {{"group_norm", .required = 2, .positionals = 5,
                           .positional = {CG_ARG_INPUT, CG_ARG_NUM_GROUPS, CG_ARG_WEIGHT, CG_ARG_BIAS,
                                          CG_ARG_EPS},
                           .keywords = FUSED_OPTIONS},
                          3,
                          {FIELD(result), FIELD(mean), FIELD(invstd)}},
    [CG_PY_GROUP_NORM_BACKWARD] = {{"group_norm_backward", POSITIONAL(BACKWARD_OPERANDS),
                                    .keywords = FUSED_OPTIONS | CG_PY_KEYWORD(BIAS) | CG_PY_KEYWORD(MASK) |
                                                CG_PY_KEYWORD(PER_SAMPLE)},
                                   3,
                                   {FIELD(result), FIELD(grad_weight), FIELD(grad_bias)},
                                   "grad_input, grad_weight and grad_bias"},
};

/* The arrays that the library takes plain. */
static const struct {
    cg_py_parameter parameter;
    size_t field;
} operands[] = {
    {CG_ARG_INPUT, FIELD(input)},
    {CG_ARG_OUTPUT, FIELD(input)},
    {CG_ARG_RESIDUAL, FIELD(residual)},
    {CG_ARG_WEIGHT, FIELD(weight)},
    {CG_ARG_BIAS, FIELD(bias)},
    {CG_ARG_RUNNING_MEAN, FIELD(running_mean)},
    {CG_ARG_RUNNING_VAR, FIELD(running_var)},
    {CG_ARG_MEAN, FIELD(mean)},
    {CG_ARG_INVSTD, FIELD(invstd)},
    {CG_ARG_GRAD_WEIGHT, FIELD(grad_weight)},
    {CG_ARG_GRAD_BIAS, FIELD(grad_bias)},
};

static const char *const out_names[CG_PY_MAX_RESULTS] = {"out[0]", "out[1]", "out[2]", "out[3]"};

typedef struct call {
    function function; /* with the residual's gradient, if the call gives that */
    bool by_group;
    cg_py_arguments arguments;
    cg_py_arrays arrays;
    cg_norm norm;
    cg_edits edits;
    bool wanted[CG_PY_MAX_RESULTS];
    PyObject *outs[CG_PY_MAX_RESULTS], *fresh[CG_PY_MAX_RESULTS];
    cg_norm_plan plan;
} call;

const char *cg_py_norm_name(int number) { return functions[number].signature.name; }

static cg_tensor *tensor_at(call *self, size_t field) { return (cg_tensor *)((char *)&self->norm + field); }

/* Elsewhere None asks for the default, but as a module's momentum it means a cumulative average. */
static bool check_momentum(const cg_py_signature *signature, PyObject *const *values, Py_ssize_t positionals,
                           PyObject *keywords) {
    const Py_ssize_t count = positionals + (keywords ? PyTuple_Size(keywords) : 0);
    for (Py_ssize_t i = 0; i < count; i++)
        if (values[i] == Py_None &&
            (i < positionals
                 ? signature->positional[i] == CG_ARG_MOMENTUM
                 : !PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, i - positionals), "momentum")))
            return cg_py_fail(PyExc_TypeError, "momentum is None, but should be a number; for a cumulative "
                                               "average, pass 1 / the number of batches so far");
    return true;
}

static bool read_settings(call *self) {
    PyObject *const *of = self->arguments.of;
    cg_norm *norm = &self->norm;
    norm->from_output = of[CG_ARG_OUTPUT] != NULL;
    if (norm->pass == CG_NORM_BACKWARD && !self->by_group && !of[CG_ARG_TRAINING])
        return cg_py_fail(PyExc_TypeError,
                          "batch_norm_backward() needs the keyword argument 'training': whether "
                          "mean and invstd are the batch's own");
    if (of[CG_ARG_INPUT] && of[CG_ARG_OUTPUT])
        return cg_py_fail(PyExc_ValueError, "output stands in for input, so one of them should be None");
    if (of[CG_ARG_RESIDUAL] && (norm->pass == CG_NORM_BACKWARD || norm->pass == CG_NORM_BACKWARD_APPLY)) {
        function *own = &self->function;
        own->outs = own->outs ? "grad_input, grad_weight, grad_bias and grad_residual"
                              : "grad_input and grad_residual";
        own->fields[own->results++] = FIELD(grad_residual);
    }
    return cg_py_read_count("num_groups", of[CG_ARG_NUM_GROUPS], &norm->groups) &&
           cg_py_read_activation(of[CG_ARG_ACTIVATION], &norm->activation, &norm->negative_slope) &&
           cg_py_read_flag(of[CG_ARG_PER_SAMPLE], &norm->per_sample) &&
           cg_py_read_flag(of[CG_ARG_TRAINING], &norm->training) &&
           cg_py_read_number("momentum", of[CG_ARG_MOMENTUM], &norm->momentum) &&
           cg_py_read_number("eps", of[CG_ARG_EPS], &norm->eps) &&
           cg_py_read_number("count", of[CG_ARG_VALUES], &norm->count);
}

/* The libraries call whatever they refuse to write "out". */
static bool rename_refusal(const char *name) {
    if (!PyErr_ExceptionMatches(PyExc_ValueError))
        return false;
    PyObject *type = NULL, *reason = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &reason, &traceback);
    PyErr_Format(type, "%s is written in training, as an out is: %S", name, reason);
    Py_XDECREF(type);
    Py_XDECREF(reason);
    Py_XDECREF(traceback);
    return false;
}

/* A norm's kernels edit grad_output alone, and on a GPU read the codes of a backward pass's input. */
static bool take_plain(call *self, const char *name, PyObject *operand, cg_py_access access,
                       cg_tensor *tensor) {
    cg_norm *norm = &self->norm;
    if (tensor == &norm->input && norm->grad_output.device.kind == CG_DEVICE_CUDA &&
        !self->arguments.of[CG_ARG_OUTPUT])
        norm->input_storage = cg_py_packed_storage(operand);
    if (tensor == &norm->input && norm->input_storage)
        return cg_py_take_operand(&self->arrays, name, operand, tensor);
    if (access != CG_PY_READ || !cg_py_is_lazy(operand))
        return cg_py_take(&self->arrays, name, operand, access, tensor);
    PyObject *built = PyObject_CallMethod(operand, "_with_batch", NULL);
    const bool ok = built && cg_py_take(&self->arrays, name, built, access, tensor);
    Py_XDECREF(built);
    return ok;
}

static bool take_operands(call *self) {
    PyObject *const *of = self->arguments.of;
    cg_norm *norm = &self->norm;
    PyObject *grad_output = of[CG_ARG_GRAD_OUTPUT];
    const bool edited = grad_output && cg_py_is_lazy(grad_output) && !cg_py_is_coded(grad_output);
    if (grad_output &&
        !(edited ? cg_py_take_operand(&self->arrays, "grad_output", grad_output, &norm->grad_output)
                 : take_plain(self, "grad_output", grad_output, CG_PY_READ, &norm->grad_output)))
        return false;
    for (size_t i = 0; i < sizeof operands / sizeof operands[0]; i++) {
        const cg_py_parameter parameter = operands[i].parameter;
        const char *name = cg_py_parameter_name(parameter);
        const bool written =
            norm->training && (parameter == CG_ARG_RUNNING_MEAN || parameter == CG_ARG_RUNNING_VAR);
        if (of[parameter] && !take_plain(self, name, of[parameter], written ? CG_PY_WRITE : CG_PY_READ,
                                         tensor_at(self, operands[i].field)))
            return written && rename_refusal(name);
    }
    if (self->by_group && grad_output) {
        norm->groups = norm->mean.rank == 2 ? norm->mean.shape[1] : 0;
        if (norm->groups == 0)
            return cg_py_fail(cg_py_value_error,
                              "mean should have the shape [batch, groups], as group_norm gives it");
    }
    if (!edited)
        return true;
    norm->grad_output_edits = &self->edits;
    return cg_py_take_edits(&self->arrays, grad_output, true, false, &self->edits);
}

bool cg_py_norm_read_threads(const cg_py_arrays *arrays, cg_norm *norm) {
    if (arrays->held[0].tensor->device.kind != CG_DEVICE_CPU)
        return true;
    cg_conv conv = CG_CONV_INIT;
    const bool ok = cg_py_read_defaults(arrays, &conv);
    norm->threads = conv.threads;
    return ok;
}

/* They are a convolution's too. */
static bool read_options(call *self) {
    cg_conv conv = CG_CONV_INIT;
    if (!cg_py_norm_read_threads(&self->arrays, &self->norm) || !cg_py_read_options(&self->arguments, &conv))
        return false;
    self->norm.engine = conv.engine;
    self->norm.workspace_limit = conv.workspace_limit;
    return true;
}

static bool read_outs(call *self) {
    PyObject *out = self->arguments.of[CG_ARG_OUT], *scratch = self->arguments.of[CG_ARG_SCRATCH];
    const function *form = &self->function;
    if (out && scratch)
        return cg_py_fail(PyExc_ValueError, "scratch stands in for out, so one of them should be None");
    if (out && form->outs)
        return cg_py_read_entries("out", out, form->results, form->outs, self->outs);
    self->outs[0] = Py_XNewRef(out ? out : scratch);
    return true;
}

/* The library explains a wrong rank or type later. */
static cg_tensor fitting_result(const call *self, size_t field) {
    const cg_norm *norm = &self->norm;
    const cg_tensor *data = norm->input.dtype != CG_ABSENT ? &norm->input : &norm->grad_output;
    cg_dtype dtype = data->dtype == CG_FLOAT64 ? CG_FLOAT64 : CG_FLOAT32;
    if (norm->pass == CG_NORM_BACKWARD && norm->weight.dtype != CG_ABSENT)
        dtype = norm->weight.dtype;
    const bool by_group = norm->groups && (field == FIELD(mean) || field == FIELD(invstd));
    cg_tensor result = cg_dense_tensor(NULL, dtype, 1, &data->shape[1]);
    if (field == FIELD(result) || field == FIELD(grad_residual))
        result = cg_py_dense_like(data, true);
    else if (by_group || norm->per_sample)
        result = cg_dense_tensor(NULL, dtype, 2,
                                 (int64_t[]){data->shape[0], by_group ? norm->groups : data->shape[1]});
    const bool is_outer =
        field == (norm->grad_output.dtype != CG_ABSENT ? FIELD(grad_residual) : FIELD(result));
    if (is_outer && norm->residual.dtype == CG_FLOAT32 && cg_py_dtype_bytes(data->dtype) == 2)
        result.dtype = CG_FLOAT32;
    result.device = data->device;
    return result;
}

static bool find_results(call *self, bool allocates) {
    for (int i = 0; i < self->function.results; i++) {
        const size_t field = self->function.fields[i];
        const char *name = self->function.outs ? out_names[i] : "out";
        cg_tensor *result = tensor_at(self, field);
        if (self->outs[i] && !self->wanted[i])
            return cg_py_fail(PyExc_ValueError, "%s is given, but mask[%d] is false; it should be None", name,
                              i);
        if (self->outs[i] && !cg_py_take(&self->arrays, name, self->outs[i], CG_PY_WRITE, result))
            return false;
        if (self->outs[i] || !self->wanted[i])
            continue;
        *result = fitting_result(self, field);
        self->fresh[i] = allocates ? cg_py_allocate(&self->arrays, result) : Py_NewRef(Py_None);
        if (!self->fresh[i])
            return false;
    }
    return true;
}

static bool prepare(call *self) {
    PyThreadState *thread = PyEval_SaveThread();
    const cg_status status = cg_norm_prepare(&self->norm, &self->plan);
    PyEval_RestoreThread(thread);
    return cg_py_check(status);
}

static cg_status perform_alone(cg_py_arrays *arrays, const cg_norm *norm) {
    cg_py_lender lender = {arrays};
    if (!cg_py_warn_of_cache(arrays->held[0].tensor->device) || !cg_py_current_stream(arrays, &lender.stream))
        return CG_INVALID_VALUE;
    lender.thread = PyEval_SaveThread();
    cg_norm_plan plan;
    const cg_status status = cg_py_stand_in_maker()
                                 ? cg_norm_prepare(norm, &plan)
                                 : cg_norm_perform(norm, cg_py_lend, &lender, lender.stream);
    PyEval_RestoreThread(lender.thread);
    if (status != CG_OK && !PyErr_Occurred())
        cg_py_check(status);
    return status;
}

/* `outs` is NULL, or has the caller's arrays. As in PyTorch, the running statistics' version counters stay as
 * they are. */
static bool perform(cg_py_arrays *arrays, const cg_norm *norm, PyObject *const *outs, cg_py_call *before) {
    const cg_status status = before ? cg_py_perform_with_status(before) : perform_alone(arrays, norm);
    bool ok = status == CG_OK && !PyErr_Occurred();
    for (int i = 0; outs && i < CG_PY_MAX_RESULTS; i++)
        if (outs[i] && cg_py_may_have_written(status))
            ok = cg_py_mark_written(arrays, outs[i]) && ok;
    return ok;
}

bool cg_py_norm_run(cg_py_arrays *arrays, const cg_norm *norm, cg_py_call *before) {
    if (before)
        before->norm = norm;
    return perform(arrays, norm, NULL, before);
}

static PyObject *results(const call *self) {
    PyObject *each[CG_PY_MAX_RESULTS];
    for (int i = 0; i < CG_PY_MAX_RESULTS; i++) {
        each[i] = self->outs[i] ? self->outs[i] : self->fresh[i];
        each[i] = each[i] ? each[i] : Py_None;
    }
    const int count = self->function.results;
    return count == 1 ? Py_NewRef(each[0]) : PyTuple_Pack(count, each[0], each[1], each[2], each[3]);
}

static bool describe(call *self, int number, bool allocates, PyObject *const *values, Py_ssize_t positionals,
                     PyObject *keywords) {
    self->function = functions[number];
    self->by_group = number >= CG_PY_GROUP_NORM;
    self->norm = (cg_norm)CG_NORM_INIT;
    self->norm.pass = (cg_norm_pass)(self->by_group ? number - CG_PY_GROUP_NORM : number);
    return cg_py_bind(&self->function.signature, values, positionals, keywords, &self->arguments) &&
           check_momentum(&self->function.signature, values, positionals, keywords) && read_settings(self) &&
           take_operands(self) && read_options(self) &&
           cg_py_read_mask(self->arguments.of[CG_ARG_MASK],
                           self->function.results > CG_PY_MAX_PASSES ? CG_PY_MAX_RESULTS : CG_PY_MAX_PASSES,
                           self->wanted) &&
           read_outs(self) && find_results(self, allocates);
}

static bool end(call *self) {
    for (int i = 0; i < CG_PY_MAX_RESULTS; i++) {
        Py_XDECREF(self->outs[i]);
        Py_XDECREF(self->fresh[i]);
    }
    return cg_py_release(&self->arrays);
}

PyObject *cg_py_norm(int number, bool explains, PyObject *const *values, Py_ssize_t positionals,
                     PyObject *keywords, cg_py_call *before) {
    call self = {0};
    const bool described = describe(&self, number, !explains, values, positionals, keywords);
    PyObject *answer = NULL;
    if (before)
        before->norm = &self.norm;
    if (described && explains && before)
        answer = cg_py_explain_passes(before);
    else if (described && explains && prepare(&self))
        answer = Py_BuildValue("[(ssn)]", cg_engine_name(self.plan.engine), self.plan.kernel,
                               (Py_ssize_t)self.plan.workspace);
    else if (described && !explains && perform(&self.arrays, &self.norm, self.outs, before))
        answer = results(&self);
    if (!end(&self))
        Py_CLEAR(answer);
    return answer;
}

struct cg_py_pending_norm {
    call call;
    PyObject *values; /* from which the call borrows */
};

bool cg_py_pending_begin(int number, PyObject *values, PyObject *keywords, cg_py_pending_norm **self) {
    *self = PyMem_Calloc(1, sizeof **self);
    if (!*self) {
        Py_DECREF(values);
        return PyErr_NoMemory() != NULL;
    }
    (*self)->values = values;
    call *own = &(*self)->call;
    PyObject *each[CG_ARG_COUNT];
    const Py_ssize_t count = PyTuple_Size(values);
    if (count > CG_ARG_COUNT)
        return cg_py_fail(PyExc_TypeError, "%s() is given too many arguments", cg_py_norm_name(number));
    for (Py_ssize_t i = 0; i < count; i++)
        each[i] = PyTuple_GetItem(values, i);
    if (!describe(own, number, true, each, count - PyTuple_Size(keywords), keywords))
        return false;
    own->norm.result_is_scratch = !own->arguments.of[CG_ARG_OUT];
    return own->function.results == 1 ||
           cg_py_fail(PyExc_ValueError, "residual is given, but its gradient could not be returned; call "
                                        "batch_norm_backward_apply itself");
}

const cg_norm *cg_py_pending_description(const cg_py_pending_norm *self) {
    return self ? &self->call.norm : NULL;
}

PyObject *cg_py_pending_result(const cg_py_pending_norm *self) {
    return self->call.outs[0] ? self->call.outs[0] : self->call.fresh[0];
}

bool cg_py_pending_mark_written(const cg_py_pending_norm *self) {
    return !self || !self->call.outs[0] || cg_py_mark_written(&self->call.arrays, self->call.outs[0]);
}

bool cg_py_pending_end(cg_py_pending_norm *self) {
    if (!self)
        return true;
    const bool ok = end(&self->call);
    Py_DECREF(self->values);
    PyMem_Free(self);
    return ok;
}
