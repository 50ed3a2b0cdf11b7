/* The functions' signatures, and the reading of arguments that are not arrays. */
#ifndef CG_PY_ARGUMENTS_H
#define CG_PY_ARGUMENTS_H

#include "errors.h"

typedef enum cg_py_parameter {
    CG_ARG_INPUT,
    CG_ARG_INPUT_SIZE,
    CG_ARG_WEIGHT,
    CG_ARG_WEIGHT_SIZE,
    CG_ARG_BIAS,
    CG_ARG_GRAD_OUTPUT,
    CG_ARG_STRIDE,
    CG_ARG_PADDING,
    CG_ARG_DILATION,
    CG_ARG_GROUPS,
    CG_ARG_TRANSPOSED,
    CG_ARG_OUTPUT_PADDING,
    CG_ARG_PER_SAMPLE,
    CG_ARG_COMPACT,
    CG_ARG_MASK,
    CG_ARG_BATCHED,
    CG_ARG_OUT,
    CG_ARG_ACCUMULATE,
    CG_ARG_DTYPE,
    CG_ARG_WORKSPACE_LIMIT,
    CG_ARG_ALLOW_TF32,
    CG_ARG_ALLOW_WINOGRAD,
    CG_ARG_DETERMINISTIC,
    CG_ARG_BENCHMARK,
    CG_ARG_ENGINE,
    CG_ARG_RUNNING_MEAN,
    CG_ARG_RUNNING_VAR,
    CG_ARG_TRAINING,
    CG_ARG_MOMENTUM,
    CG_ARG_EPS,
    CG_ARG_MEAN,
    CG_ARG_INVSTD,
    CG_ARG_OUTPUT,
    CG_ARG_GRAD_WEIGHT,
    CG_ARG_GRAD_BIAS,
    CG_ARG_VALUES,
    CG_ARG_NUM_GROUPS,
    CG_ARG_ACTIVATION,
    CG_ARG_RESIDUAL,
    CG_ARG_RELU_OUTPUT,
    CG_ARG_NORM,
    CG_ARG_SCRATCH,
    CG_ARG_COUNT
} cg_py_parameter;

enum { CG_PY_MAX_POSITIONAL = 8, CG_PY_MAX_PASSES = 3, CG_PY_MAX_RESULTS = 4 };

typedef struct cg_py_signature {
    const char *name;
    int passes; /* more than one: the function takes `mask`, and its `out` and its result are tuples */
    cg_pass pass[CG_PY_MAX_PASSES];
    int required, positionals;
    cg_py_parameter positional[CG_PY_MAX_POSITIONAL];
    uint64_t keywords; /* a bit for each keyword-only parameter */
} cg_py_signature;

#define CG_PY_KEYWORD(name) (UINT64_C(1) << CG_ARG_##name)

/* Borrowed, by parameter. NULL where the caller gave nothing, or None for what is optional. */
typedef struct cg_py_arguments {
    PyObject *of[CG_ARG_COUNT];
} cg_py_arguments;

bool cg_py_arguments_init(void);
const char *cg_py_parameter_name(cg_py_parameter parameter);

/* Sorts the arguments of a vectorcall, and checks those that are booleans. */
bool cg_py_bind(const cg_py_signature *signature, PyObject *const *values, Py_ssize_t positionals,
                PyObject *keywords, cg_py_arguments *arguments);

/* These leave their result alone where an argument is NULL. */
bool cg_py_read_flag(PyObject *value, bool *flag);
bool cg_py_read_number(const char *name, PyObject *value, double *number);
bool cg_py_read_count(const char *name, PyObject *value, int64_t *count); /* at least 1 */
bool cg_py_read_activation(PyObject *value, cg_activation *activation, double *slope);
bool cg_py_read_engine(PyObject *value, cg_engine *engine);
__attribute__((nonnull)) bool cg_py_read_geometry(const cg_py_arguments *arguments, int spatial,
                                                  cg_conv *conv);
bool cg_py_read_options(const cg_py_arguments *arguments, cg_conv *conv);

/* Sets rank and shape. */
bool cg_py_read_size(const char *name, PyObject *value, cg_tensor *tensor);

/* New references to the `count` entries of a sequence, whose `meaning` is as "mean and var". None gives NULL.
 */
bool cg_py_read_entries(const char *name, PyObject *value, int count, const char *meaning,
                        PyObject **entries);

/* The same for one that has an entry for each gradient. */
bool cg_py_read_triple(const char *name, PyObject *value, PyObject *entries[CG_PY_MAX_PASSES]);

/* Without a mask, every gradient is wanted. Of four, the last may be left out, and is then wanted. */
bool cg_py_read_mask(PyObject *mask, int count, bool *wanted);

#endif
