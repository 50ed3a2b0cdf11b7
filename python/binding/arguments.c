#include "arguments.h"

enum { EXPECTATION_BYTES = 96 };

static const char *const names[CG_ARG_COUNT] = {
    [CG_ARG_INPUT] = "input",
    [CG_ARG_INPUT_SIZE] = "input_size",
    [CG_ARG_WEIGHT] = "weight",
    [CG_ARG_WEIGHT_SIZE] = "weight_size",
    [CG_ARG_BIAS] = "bias",
    [CG_ARG_GRAD_OUTPUT] = "grad_output",
    [CG_ARG_STRIDE] = "stride",
    [CG_ARG_PADDING] = "padding",
    [CG_ARG_DILATION] = "dilation",
    [CG_ARG_GROUPS] = "groups",
    [CG_ARG_TRANSPOSED] = "transposed",
    [CG_ARG_OUTPUT_PADDING] = "output_padding",
    [CG_ARG_PER_SAMPLE] = "per_sample",
    [CG_ARG_COMPACT] = "compact",
    [CG_ARG_MASK] = "mask",
    [CG_ARG_BATCHED] = "batched",
    [CG_ARG_OUT] = "out",
    [CG_ARG_ACCUMULATE] = "accumulate",
    [CG_ARG_DTYPE] = "dtype",
    [CG_ARG_WORKSPACE_LIMIT] = "workspace_limit",
    [CG_ARG_ALLOW_TF32] = "allow_tf32",
    [CG_ARG_ALLOW_WINOGRAD] = "allow_winograd",
    [CG_ARG_DETERMINISTIC] = "deterministic",
    [CG_ARG_BENCHMARK] = "benchmark",
    [CG_ARG_ENGINE] = "engine",
    [CG_ARG_RUNNING_MEAN] = "running_mean",
    [CG_ARG_RUNNING_VAR] = "running_var",
    [CG_ARG_TRAINING] = "training",
    [CG_ARG_MOMENTUM] = "momentum",
    [CG_ARG_EPS] = "eps",
    [CG_ARG_MEAN] = "mean",
    [CG_ARG_INVSTD] = "invstd",
    [CG_ARG_OUTPUT] = "output",
    [CG_ARG_GRAD_WEIGHT] = "grad_weight",
    [CG_ARG_GRAD_BIAS] = "grad_bias",
    [CG_ARG_VALUES] = "count",
    [CG_ARG_NUM_GROUPS] = "num_groups",
    [CG_ARG_ACTIVATION] = "activation",
    [CG_ARG_RESIDUAL] = "residual",
    [CG_ARG_RELU_OUTPUT] = "relu_output",
    [CG_ARG_NORM] = "norm",
    [CG_ARG_SCRATCH] = "scratch",
};

static PyObject *parameter_by_name; /* a dict */

bool cg_py_arguments_init(void) {
    parameter_by_name = PyDict_New();
    bool ok = parameter_by_name != NULL;
    for (int i = 0; ok && i < CG_ARG_COUNT; i++) {
        PyObject *number = PyLong_FromLong(i);
        ok = number && PyDict_SetItemString(parameter_by_name, names[i], number) == 0;
        Py_XDECREF(number);
    }
    return ok;
}

const char *cg_py_parameter_name(cg_py_parameter parameter) { return names[parameter]; }

static bool takes(const cg_py_signature *signature, cg_py_parameter parameter) {
    for (int i = 0; i < signature->positionals; i++)
        if (signature->positional[i] == parameter)
            return true;
    return signature->keywords >> parameter & 1;
}

/* Takes what equals True or False, such as 1 or a NumPy boolean. Truth alone would let 2 and "no" pass. */
static bool check_flag(const char *name, PyObject *value) {
    if (!value || PyBool_Check(value))
        return true;
    int fits = PyObject_RichCompareBool(value, Py_True, Py_EQ);
    fits = fits == 0 ? PyObject_RichCompareBool(value, Py_False, Py_EQ) : fits;
    if (fits == 0 && PyLong_Check(value))
        return cg_py_fail(PyExc_ValueError, "%s is %R, but should be True or False", name, value);
    return fits > 0 || cg_py_wrong_type(name, value, "True or False");
}

static bool check_flags(const cg_py_arguments *arguments) {
    static const cg_py_parameter flags[] = {
        CG_ARG_TRANSPOSED, CG_ARG_PER_SAMPLE,    CG_ARG_COMPACT,   CG_ARG_BATCHED,  CG_ARG_ACCUMULATE,
        CG_ARG_ALLOW_TF32, CG_ARG_DETERMINISTIC, CG_ARG_BENCHMARK, CG_ARG_TRAINING, CG_ARG_ALLOW_WINOGRAD};
    for (size_t i = 0; i < sizeof flags / sizeof *flags; i++)
        if (!check_flag(names[flags[i]], arguments->of[flags[i]]))
            return false;
    return true;
}

static bool bind_keyword(const cg_py_signature *signature, PyObject *keyword, PyObject *value,
                         cg_py_arguments *arguments) {
    PyObject *number = PyDict_GetItem(parameter_by_name, keyword);
    cg_py_parameter parameter = number ? (cg_py_parameter)PyLong_AsLong(number) : CG_ARG_COUNT;
    if (!number || !takes(signature, parameter))
        return cg_py_fail(PyExc_TypeError, "%s() got an unexpected keyword argument '%U'", signature->name,
                          keyword);
    if (arguments->of[parameter])
        return cg_py_fail(PyExc_TypeError, "%s() got multiple values for argument '%U'", signature->name,
                          keyword);
    arguments->of[parameter] = value;
    return true;
}

bool cg_py_bind(const cg_py_signature *signature, PyObject *const *values, Py_ssize_t positionals,
                PyObject *keywords, cg_py_arguments *arguments) {
    *arguments = (cg_py_arguments){0};
    if (positionals > signature->positionals)
        return cg_py_fail(PyExc_TypeError, "%s() takes at most %d positional arguments, but %zd were given",
                          signature->name, signature->positionals, positionals);
    for (Py_ssize_t i = 0; i < positionals; i++)
        arguments->of[signature->positional[i]] = values[i];
    for (Py_ssize_t i = 0; keywords && i < PyTuple_Size(keywords); i++)
        if (!bind_keyword(signature, PyTuple_GetItem(keywords, i), values[positionals + i], arguments))
            return false;
    for (int i = 0; i < CG_ARG_COUNT; i++)
        if (arguments->of[i] == Py_None)
            arguments->of[i] = NULL;
    for (int i = 0; i < signature->required; i++)
        if (!arguments->of[signature->positional[i]])
            return cg_py_fail(PyExc_TypeError, "%s() needs the argument '%s', which is missing or None",
                              signature->name, names[signature->positional[i]]);
    return check_flags(arguments);
}

/* ---- Values ---- */

bool cg_py_read_flag(PyObject *value, bool *flag) {
    int truth = value ? PyObject_IsTrue(value) : *flag;
    *flag = truth > 0;
    return truth >= 0;
}

bool cg_py_read_number(const char *name, PyObject *value, double *number) {
    *number = value ? PyFloat_AsDouble(value) : *number;
    return *number != -1 || !PyErr_Occurred() || cg_py_wrong_type(name, value, "a number");
}

bool cg_py_read_engine(PyObject *value, cg_engine *engine) {
    if (!value)
        return true;
    if (!PyUnicode_Check(value))
        return cg_py_wrong_type("engine", value, "a string");
    for (int i = CG_ENGINE_REFERENCE; cg_engine_name((cg_engine)i); i++) {
        if (PyUnicode_CompareWithASCIIString(value, cg_engine_name((cg_engine)i)) == 0) {
            *engine = (cg_engine)i;
            return true;
        }
    }
    return cg_py_fail(PyExc_ValueError, "engine is %R, but should be 'reference', 'cpu', 'cuda' or 'cudnn'",
                      value);
}

static bool read_integer(const char *name, PyObject *value, const char *expected, int64_t *integer) {
    if (!value)
        return true;
    int overflow = 0;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (number == -1 && PyErr_Occurred())
        return cg_py_wrong_type(name, value, expected);
    if (overflow)
        return cg_py_fail(cg_py_value_error, "%s holds an integer that does not fit in 64 bits", name);
    *integer = number;
    return true;
}

bool cg_py_read_count(const char *name, PyObject *value, int64_t *count) {
    return !value || (read_integer(name, value, "an int", count) &&
                      (*count >= 1 ||
                       cg_py_fail(cg_py_value_error, "%s is %R, but should be at least 1", name, value)));
}

bool cg_py_read_activation(PyObject *value, cg_activation *activation, double *slope) {
    static const char *const kinds[] = {
        [CG_RELU] = "relu", [CG_RELU6] = "relu6", [CG_LEAKY_RELU] = "leaky_relu",
        [CG_SILU] = "silu", [CG_GELU] = "gelu",   [CG_HARDSWISH] = "hardswish"};
    static const double DEFAULT_SLOPE = 0.01; /* PyTorch's */
    if (!value || value == Py_None)
        return true;
    PyObject *parts[2] = {0};
    const bool is_pair = (PyTuple_Check(value) || PyList_Check(value)) && PySequence_Size(value) == 2;
    bool ok = !is_pair || cg_py_read_entries("activation", value, 2, "a name and a slope", parts);
    PyObject *name = is_pair ? parts[0] : value;
    for (cg_activation kind = CG_RELU; ok && name && PyUnicode_Check(name) && kind <= CG_HARDSWISH; kind++)
        if (PyUnicode_CompareWithASCIIString(name, kinds[kind]) == 0 && (!is_pair || kind == CG_LEAKY_RELU))
            *activation = kind;
    *slope = DEFAULT_SLOPE;
    ok = ok && cg_py_read_number("activation's slope", parts[1], slope) &&
         (*activation || cg_py_fail(PyExc_ValueError,
                                    "activation is %R, but should be 'relu', 'relu6', 'silu', 'gelu', "
                                    "'hardswish' or ('leaky_relu', slope)",
                                    value));
    Py_XDECREF(parts[0]);
    Py_XDECREF(parts[1]);
    return ok;
}

/* The length of a sequence; -1 for anything else, such as an array without axes. */
static bool read_length(PyObject *value, Py_ssize_t *length) {
    *length = -1;
    if (!PySequence_Check(value) || PyUnicode_Check(value) || PyBytes_Check(value))
        return true;
    *length = PySequence_Size(value);
    return *length >= 0 || cg_py_dismiss_error();
}

/* Reads an int into `before`. With `after`, reads an int into both, or a pair. */
static bool read_entry(const char *name, PyObject *value, int64_t *before, int64_t *after);

static bool read_item(const char *name, PyObject *sequence, Py_ssize_t index, int64_t *before,
                      int64_t *after) {
    PyObject *item = PySequence_GetItem(sequence, index);
    bool ok = item && read_entry(name, item, before, after);
    Py_XDECREF(item);
    return ok;
}

static bool read_entry(const char *name, PyObject *value, int64_t *before, int64_t *after) {
    Py_ssize_t length = -1;
    if (after && !read_length(value, &length))
        return false;
    if (length == 2)
        return read_item(name, value, 0, before, NULL) && read_item(name, value, 1, after, NULL);
    if (length >= 0)
        return cg_py_fail(
            cg_py_value_error,
            "%s has an entry of length %zd, but each should be an int or a (before, after) pair", name,
            length);
    if (!read_integer(name, value, "an int, or a sequence of ints", before))
        return false;
    if (after)
        *after = *before;
    return true;
}

/* Reads one entry for all axes, or one for each. */
static bool read_axes(const char *name, PyObject *value, int spatial, int64_t *before, int64_t *after) {
    if (!value)
        return true;
    Py_ssize_t length = -1;
    if (!read_length(value, &length))
        return false;
    if (length >= 0 && length != 1 && length != spatial)
        return cg_py_fail(cg_py_value_error,
                          "%s has %zd entries, but should have 1, or one for each spatial axis of this %dD "
                          "convolution%s",
                          name, length, spatial,
                          after ? "; uneven padding is written [(before, after), ...]" : "");
    for (int axis = 0; axis < spatial; axis++) {
        int64_t *second = after ? &after[axis] : NULL;
        if (!(length < 0 ? read_entry(name, value, &before[axis], second)
                         : read_item(name, value, length == 1 ? 0 : axis, &before[axis], second)))
            return false;
    }
    return true;
}

static bool read_padding(PyObject *value, int spatial, cg_conv *conv) {
    if (!value || !PyUnicode_Check(value))
        return read_axes("padding", value, spatial, conv->padding_before, conv->padding_after);
    conv->same_padding = PyUnicode_CompareWithASCIIString(value, "same") == 0;
    return conv->same_padding || PyUnicode_CompareWithASCIIString(value, "valid") == 0 ||
           cg_py_fail(cg_py_value_error, "padding is %R, but as a string it should be 'same' or 'valid'",
                      value);
}

bool cg_py_read_geometry(const cg_py_arguments *arguments, int spatial, cg_conv *conv) {
    PyObject *const *of = arguments->of;
    return read_axes("stride", of[CG_ARG_STRIDE], spatial, conv->stride, NULL) &&
           read_padding(of[CG_ARG_PADDING], spatial, conv) &&
           read_axes("dilation", of[CG_ARG_DILATION], spatial, conv->dilation, NULL) &&
           read_axes("output_padding", of[CG_ARG_OUTPUT_PADDING], spatial, conv->output_padding, NULL) &&
           read_integer("groups", of[CG_ARG_GROUPS], "an int", &conv->groups) &&
           cg_py_read_flag(of[CG_ARG_TRANSPOSED], &conv->transposed);
}

static bool read_workspace_limit(PyObject *value, size_t *limit) {
    int64_t bytes = (int64_t)*limit;
    if (!read_integer("workspace_limit", value, "an int that counts bytes", &bytes))
        return false;
    if (bytes < 0)
        return cg_py_fail(PyExc_ValueError, "workspace_limit is %lld, but should be 0 or more bytes",
                          (long long)bytes);
    *limit = (size_t)bytes;
    return true;
}

bool cg_py_read_options(const cg_py_arguments *arguments, cg_conv *conv) {
    PyObject *const *of = arguments->of;
    return cg_py_read_flag(of[CG_ARG_ACCUMULATE], &conv->accumulate) &&
           cg_py_read_flag(of[CG_ARG_PER_SAMPLE], &conv->per_sample) &&
           cg_py_read_flag(of[CG_ARG_COMPACT], &conv->compact) &&
           cg_py_read_flag(of[CG_ARG_ALLOW_TF32], &conv->allow_tf32) &&
           cg_py_read_flag(of[CG_ARG_ALLOW_WINOGRAD], &conv->allow_winograd) &&
           cg_py_read_flag(of[CG_ARG_DETERMINISTIC], &conv->deterministic) &&
           cg_py_read_flag(of[CG_ARG_BENCHMARK], &conv->benchmark) &&
           cg_py_read_engine(of[CG_ARG_ENGINE], &conv->engine) &&
           read_workspace_limit(of[CG_ARG_WORKSPACE_LIMIT], &conv->workspace_limit);
}

bool cg_py_read_size(const char *name, PyObject *value, cg_tensor *tensor) {
    if (!PyTuple_Check(value) && !PyList_Check(value))
        return cg_py_wrong_type(name, value, "a tuple or list of ints, such as an array's .shape");
    const Py_ssize_t rank = PySequence_Size(value);
    if (rank < 0)
        return false;
    if (rank > CG_MAX_RANK)
        return cg_py_fail(PyExc_ValueError, "%s has %zd entries, but a 3D convolution's has only 5", name,
                          rank);
    tensor->rank = (int32_t)rank;
    for (Py_ssize_t axis = 0; axis < rank; axis++)
        if (!read_item(name, value, axis, &tensor->shape[axis], NULL))
            return false;
    return true;
}

bool cg_py_read_entries(const char *name, PyObject *value, int count, const char *meaning,
                        PyObject **entries) {
    if (!PyTuple_Check(value) && !PyList_Check(value)) {
        char expected[EXPECTATION_BYTES];
        PyOS_snprintf(expected, sizeof expected, "a %s for %s",
                      count == 2   ? "pair"
                      : count == 3 ? "triple"
                                   : "tuple",
                      meaning);
        return cg_py_wrong_type(name, value, expected);
    }
    const Py_ssize_t length = PySequence_Size(value);
    if (length != count)
        return length >= 0 && cg_py_fail(PyExc_ValueError, "%s has %zd entries, but should have %d: for %s",
                                         name, length, count, meaning);
    for (int i = 0; i < count; i++) {
        entries[i] = PySequence_GetItem(value, i);
        if (!entries[i])
            return false;
        if (entries[i] == Py_None)
            Py_CLEAR(entries[i]);
    }
    return true;
}

bool cg_py_read_triple(const char *name, PyObject *value, PyObject *entries[CG_PY_MAX_PASSES]) {
    return cg_py_read_entries(name, value, CG_PY_MAX_PASSES, "grad_input, grad_weight and grad_bias",
                              entries);
}

bool cg_py_read_mask(PyObject *mask, int count, bool *wanted) {
    PyObject *entries[CG_PY_MAX_RESULTS] = {0};
    const bool is_long = count > CG_PY_MAX_PASSES && mask && (PyTuple_Check(mask) || PyList_Check(mask)) &&
                         PySequence_Size(mask) == count;
    bool ok = !mask || (is_long ? cg_py_read_entries("mask", mask, count, "the gradients", entries)
                                : cg_py_read_triple("mask", mask, entries));
    for (int i = 0; i < count; i++) {
        wanted[i] = !mask || (i == CG_PY_MAX_PASSES && !is_long);
        ok = ok && check_flag("an entry of mask", entries[i]) && cg_py_read_flag(entries[i], &wanted[i]);
        Py_XDECREF(entries[i]);
    }
    return ok;
}
