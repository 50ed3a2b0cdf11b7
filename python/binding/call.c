#include "call.h"

#include "neighbours.h"
#include "norm.h"
#include "stand_ins.h"

/* Names each one `pass`. */
#define FOR_EACH_WANTED_PASS(call)                                                                           \
    for (cg_py_pass *pass = (call)->passes; pass < (call)->passes + CG_PY_MAX_PASSES; pass++)                \
        if (pass->wanted)

static bool begin(cg_py_call *call, PyObject *const *values, Py_ssize_t positionals, PyObject *keywords) {
    const cg_py_parameter source = call->signature->pass[0] == CG_FORWARD ? CG_ARG_INPUT : CG_ARG_GRAD_OUTPUT;
    return cg_py_bind(call->signature, values, positionals, keywords, &call->arguments) &&
           cg_py_take_preceding_norm(call, &call->arguments.of[source]) && cg_py_describe(call) &&
           cg_py_describe_results(call) && cg_py_current_stream(&call->arrays, &call->stream);
}

bool cg_py_end(cg_py_call *call) {
    for (int i = 0; i < CG_PY_MAX_PASSES; i++) {
        if (call->passes[i].plan)
            cg_plan_destroy(call->passes[i].plan);
        Py_XDECREF(call->passes[i].out);
        Py_XDECREF(call->passes[i].result);
    }
    const bool released = cg_py_release(&call->arrays);
    return cg_py_pending_end(call->pending) && released;
}

static bool allocate_results(cg_py_call *call) {
    FOR_EACH_WANTED_PASS(call) {
        pass->result = pass->out ? Py_NewRef(pass->out) : cg_py_allocate(&call->arrays, &pass->conv.result);
        if (!pass->result)
            return false;
    }
    return true;
}

/* The wanted passes, side by side as the library takes them. */
typedef struct call_group {
    int32_t count;
    const cg_conv *convs[CG_PY_MAX_PASSES];
    cg_plan *plans[CG_PY_MAX_PASSES];
    cg_py_lender lender;
} call_group;

static call_group group_of(cg_py_call *call) {
    call_group wanted = {.lender = {&call->arrays}};
    FOR_EACH_WANTED_PASS(call) { wanted.convs[wanted.count++] = &pass->conv; }
    return wanted;
}

static void keep_plans(cg_py_call *call, call_group *wanted) {
    cg_plan **next = wanted->plans;
    FOR_EACH_WANTED_PASS(call) { pass->plan = *next++; }
}

static bool plan(cg_py_call *call) {
    call_group wanted = group_of(call);
    const cg_norm *before = cg_py_pending_description(call->pending);
    PyThreadState *thread = PyEval_SaveThread();
    const cg_status status = before || call->norm
                                 ? cg_conv_norm_prepare(before, wanted.count, wanted.convs, call->norm,
                                                        call->stream, wanted.plans, &call->norm_plan)
                                 : cg_plans_create(wanted.count, wanted.convs, call->stream, wanted.plans);
    PyEval_RestoreThread(thread);
    keep_plans(call, &wanted);
    return cg_py_check(status) || cg_py_name_refused_out(call, status);
}

/* Between planning and running, without the GIL. */
static bool warn_and_lend(size_t bytes, void **workspace, void *context) {
    call_group *wanted = context;
    bool ok = true;
    for (int i = 0; ok && i < wanted->count; i++) {
        if (cg_plan_fallback(wanted->plans[i], NULL) != CG_NO_FALLBACK) {
            PyEval_RestoreThread(wanted->lender.thread);
            ok = cg_py_warn_of_fallback(wanted->plans[i]);
            wanted->lender.thread = PyEval_SaveThread();
        }
    }
    return ok && cg_py_lend(bytes, workspace, &wanted->lender);
}

cg_status cg_py_perform_with_status(cg_py_call *call) {
    if (cg_py_stand_in_maker())
        return plan(call) ? CG_OK : CG_INVALID_VALUE;
    if (!cg_py_warn_of_cache(call->arrays.held[0].tensor->device))
        return CG_INVALID_VALUE;
    call_group wanted = group_of(call);
    wanted.lender.stream = call->stream;
    wanted.lender.thread = PyEval_SaveThread();
    const cg_norm *before = cg_py_pending_description(call->pending);
    const cg_status status = before || call->norm
                                 ? cg_conv_norm_perform(before, wanted.count, wanted.convs, call->norm,
                                                        warn_and_lend, &wanted, call->stream, wanted.plans)
                                 : cg_plans_perform(wanted.count, wanted.convs, warn_and_lend, &wanted,
                                                    call->stream, wanted.plans);
    PyEval_RestoreThread(wanted.lender.thread);
    keep_plans(call, &wanted);
    if (status != CG_OK && !PyErr_Occurred() && !cg_py_check(status))
        cg_py_name_refused_out(call, status);
    FOR_EACH_WANTED_PASS(call) {
        if (pass->out && cg_py_may_have_written(status))
            cg_py_mark_written(&call->arrays, pass->out);
    }
    if (cg_py_may_have_written(status) || status == CG_OUT_OF_MEMORY)
        cg_py_pending_mark_written(call->pending);
    return status;
}

bool cg_py_perform(cg_py_call *call) { return cg_py_perform_with_status(call) == CG_OK && !PyErr_Occurred(); }

static PyObject *results(const cg_py_call *call) {
    PyObject *each[CG_PY_MAX_PASSES];
    for (int i = 0; i < CG_PY_MAX_PASSES; i++)
        each[i] = call->passes[i].wanted ? call->passes[i].result : Py_None;
    return call->signature->passes == 1 ? Py_NewRef(each[0])
                                        : PyTuple_Pack(CG_PY_MAX_PASSES, each[0], each[1], each[2]);
}

PyObject *cg_py_run(const cg_py_signature *signature, PyObject *const *values, Py_ssize_t positionals,
                    PyObject *keywords) {
    cg_py_call call = {.signature = signature};
    PyObject *result = NULL;
    if (begin(&call, values, positionals, keywords) && allocate_results(&call)) {
        if (call.arguments.of[CG_ARG_NORM]) {
            PyObject *of_norm = cg_py_with_following_norm(&call, false);
            result = of_norm ? Py_BuildValue("NN", results(&call), of_norm) : NULL;
        } else if (cg_py_perform(&call)) {
            result = results(&call);
        }
    }
    if (!cg_py_end(&call))
        Py_CLEAR(result);
    return result;
}

/* Takes the list over, and returns it or NULL. */
static PyObject *with_plan(PyObject *list, cg_engine engine, const char *kernel, size_t workspace) {
    PyObject *entry =
        list ? Py_BuildValue("ssn", cg_engine_name(engine), kernel, (Py_ssize_t)workspace) : NULL;
    if (!entry || PyList_Append(list, entry) != 0)
        Py_CLEAR(list);
    Py_XDECREF(entry);
    return list;
}

PyObject *cg_py_explain_passes(cg_py_call *call) {
    PyObject *list = plan(call) ? PyList_New(0) : NULL;
    FOR_EACH_WANTED_PASS(call) {
        list = with_plan(list, cg_plan_engine(pass->plan), cg_plan_kernel(pass->plan),
                         call->pending ? call->norm_plan.workspace : cg_plan_workspace(pass->plan));
    }
    const cg_norm_plan *norm = &call->norm_plan;
    return call->norm ? with_plan(list, norm->engine, norm->kernel, norm->workspace) : list;
}

PyObject *cg_py_explain(const cg_py_signature *signature, PyObject *const *values, Py_ssize_t positionals,
                        PyObject *keywords) {
    cg_py_call call = {.signature = signature};
    bool ok = begin(&call, values, positionals, keywords);
    FOR_EACH_WANTED_PASS(&call) {
        if (pass->conv.benchmark && !call.pending &&
            !call.arguments.of[CG_ARG_NORM]) /* with every pointer given, planning would run the candidates */
            pass->conv.result.data = NULL;
    }
    PyObject *list = NULL;
    if (ok)
        list = call.arguments.of[CG_ARG_NORM] ? cg_py_with_following_norm(&call, true)
                                              : cg_py_explain_passes(&call);
    if (!cg_py_end(&call))
        Py_CLEAR(list);
    return list;
}
