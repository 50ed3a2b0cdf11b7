/* One call from Python: describe it, find its results, plan every pass, and only then run them. */
#ifndef CG_PY_CALL_H
#define CG_PY_CALL_H

#include "arguments.h"
#include "arrays.h"

typedef struct cg_py_pass {
    bool wanted;
    cg_conv conv;
    cg_plan *plan;
    PyObject *out;    /* the caller's array, or NULL */
    PyObject *result; /* that, or the new one */
} cg_py_pass;

typedef struct cg_py_call {
    const cg_py_signature *signature; /* NULL in a PyTorch layer's call */
    cg_py_arguments arguments;
    cg_py_arrays arrays;
    cg_conv conv; /* what the passes share */
    cg_edits input_edits, weight_edits, grad_output_edits;
    cg_py_pass passes[CG_PY_MAX_PASSES];
    void *stream;
    const cg_norm *norm; /* NULL, or one that reads the first pass's result, and is planned and run with it */
    cg_norm_plan norm_plan;
    struct cg_py_pending_norm *pending; /* NULL, or the norm whose result the passes read */
} cg_py_call;

/* Fills `conv`, and each pass's but for its result. */
bool cg_py_describe(cg_py_call *call);

/* Takes each pass's `out`, or describes a new result. */
bool cg_py_describe_results(cg_py_call *call);

/* Has the pending exception for `status` tell which entry of `out` it is about, if any. It is false. */
bool cg_py_name_refused_out(const cg_py_call *call, cg_status status);

/* Plans and runs the wanted passes, whose results have memory. */
bool cg_py_perform(cg_py_call *call);

/* The same with the library's status. An exception is set if that is a failure, and may be otherwise. */
cg_status cg_py_perform_with_status(cg_py_call *call);

/* Plans the wanted passes, and returns a list with (engine, kernel, workspace) for each, and for the norm. */
PyObject *cg_py_explain_passes(cg_py_call *call);

/* Releases what the call holds, however far it got. False as cg_py_release is. */
bool cg_py_end(cg_py_call *call);

/* Takes a vectorcall's arguments and returns the result. */
PyObject *cg_py_run(const cg_py_signature *signature, PyObject *const *values, Py_ssize_t positionals,
                    PyObject *keywords);

/* Likewise, but ends in cg_py_explain_passes. */
PyObject *cg_py_explain(const cg_py_signature *signature, PyObject *const *values, Py_ssize_t positionals,
                        PyObject *keywords);

#endif
