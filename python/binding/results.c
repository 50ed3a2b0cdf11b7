/* Where each pass of a call writes: the options out, accumulate and dtype. */
#include "call.h"

static const char *const out_names[CG_PY_MAX_PASSES] = {"out[0]", "out[1]", "out[2]"};

/* An option's value for each pass, as new references. */
static bool spread(const cg_py_call *call, cg_py_parameter parameter, PyObject *entries[CG_PY_MAX_PASSES]) {
    PyObject *value = call->arguments.of[parameter];
    if (value && call->signature->passes > 1 &&
        (parameter == CG_ARG_OUT || PyTuple_Check(value) || PyList_Check(value)))
        return cg_py_read_triple(cg_py_parameter_name(parameter), value, entries);
    for (int i = 0; i < call->signature->passes; i++)
        entries[i] = Py_XNewRef(value);
    return true;
}

static bool describe_result(cg_py_call *call, cg_py_pass *pass, const char *name, PyObject *dtype_option) {
    cg_tensor *result = &pass->conv.result;
    cg_dtype dtype = CG_ABSENT;
    if (dtype_option && !cg_py_read_dtype(&call->arrays, dtype_option, &dtype))
        return false;
    if (pass->out)
        return cg_py_take(&call->arrays, name, pass->out, CG_PY_WRITE, result) &&
               (!dtype_option || result->dtype == dtype ||
                cg_py_fail(PyExc_TypeError, "%s has dtype %s, but dtype asks for %s; they should agree", name,
                           cg_py_dtype_name(result->dtype), cg_py_dtype_name(dtype)));
    pass->conv.accumulate = false;
    cg_tensor fitting;
    if (!cg_py_check(cg_conv_result(&pass->conv, &fitting)))
        return false;
    *result = fitting;
    if (dtype_option)
        result->dtype = dtype;
    return true;
}

typedef struct span {
    intptr_t begin, end;
} span;

static span span_of(const cg_tensor *tensor) {
    int64_t bytes = cg_py_dtype_bytes(tensor->dtype);
    span all = {(intptr_t)tensor->data, (intptr_t)tensor->data + bytes};
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] == 0)
            return (span){0, 0};
        int64_t reach = (tensor->shape[axis] - 1) * tensor->strides[axis] * bytes;
        *(reach < 0 ? &all.begin : &all.end) += reach;
    }
    return all;
}

/* One pass must not spoil another's operand or result. The library's own check knows no names or edits. */
static bool check_apart(const cg_py_arrays *arrays, const char *name, const cg_tensor *out) {
    span written = span_of(out);
    for (int i = 0; i < arrays->count; i++) {
        const cg_py_held *other = &arrays->held[i];
        span used = span_of(other->tensor);
        if (other->tensor != out && other->tensor->device.kind == out->device.kind &&
            written.begin < used.end && used.begin < written.end)
            return cg_py_fail(PyExc_ValueError, "%s overlaps %s, but should have memory of its own", name,
                              other->name);
    }
    return true;
}

static bool describe_results(cg_py_call *call, PyObject *const *dtypes) {
    bool several = call->signature->passes > 1, any_out = false;
    for (int i = 0; i < call->signature->passes; i++) {
        cg_py_pass *pass = &call->passes[i];
        const char *name = several ? out_names[i] : "out";
        any_out |= pass->out != NULL;
        if (!pass->wanted && pass->out)
            return cg_py_fail(PyExc_ValueError, "%s is given, but mask[%d] is false; it should be None", name,
                              i);
        if (pass->wanted && !describe_result(call, pass, name, dtypes[i]))
            return false;
        if (several && pass->out && !check_apart(&call->arrays, name, &pass->conv.result))
            return false;
    }
    return any_out || !call->conv.accumulate ||
           cg_py_fail(PyExc_ValueError, "accumulate is true, but there is no out to add to");
}

bool cg_py_describe_results(cg_py_call *call) {
    PyObject *outs[CG_PY_MAX_PASSES] = {0}, *dtypes[CG_PY_MAX_PASSES] = {0};
    bool ok = spread(call, CG_ARG_OUT, outs) && spread(call, CG_ARG_DTYPE, dtypes);
    for (int i = 0; i < CG_PY_MAX_PASSES; i++)
        call->passes[i].out = outs[i];
    ok = ok && describe_results(call, dtypes);
    for (int i = 0; i < CG_PY_MAX_PASSES; i++)
        Py_XDECREF(dtypes[i]);
    return ok;
}

/* The library checks the passes in order, and does not tell which one it refused. Planning for the reference
 * engine repeats a pass's checks, and compiles nothing. */
bool cg_py_name_refused_out(const cg_py_call *call, cg_status status) {
    const bool several = call->signature && call->signature->passes > 1;
    if (!several || (status != CG_INVALID_VALUE && status != CG_INVALID_TYPE))
        return false;
    for (int i = 0; i < CG_PY_MAX_PASSES; i++) {
        if (!call->passes[i].wanted || !call->passes[i].out)
            continue;
        cg_conv conv = call->passes[i].conv;
        conv.engine = CG_ENGINE_REFERENCE;
        conv.benchmark = false;
        cg_plan *plan = NULL;
        if (cg_plan_create(&conv, NULL, &plan) == status)
            return cg_py_rename_out(out_names[i]);
        cg_plan_destroy(plan);
    }
    return false;
}
