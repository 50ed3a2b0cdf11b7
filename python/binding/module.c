/* convgrad._core: its functions, their signatures and their documentation. */
#include "call.h"
#include "layer.h"
#include "lazy.h"
#include "magnitudes.h"
#include "norm.h"
#include "pack.h"

#define BIT CG_PY_KEYWORD
#define OPTIONS                                                                                              \
    (BIT(TRANSPOSED) | BIT(OUTPUT_PADDING) | BIT(OUT) | BIT(ACCUMULATE) | BIT(DTYPE) |                       \
     BIT(WORKSPACE_LIMIT) | BIT(ALLOW_TF32) | BIT(ALLOW_WINOGRAD) | BIT(DETERMINISTIC) | BIT(BENCHMARK) |    \
     BIT(ENGINE))
#define LATE_STEPS (BIT(RESIDUAL) | BIT(RELU_OUTPUT) | BIT(NORM))
#define IMAGE_OPTIONS (OPTIONS | LATE_STEPS)
#define PARAMETER_OPTIONS (OPTIONS | BIT(PER_SAMPLE) | BIT(COMPACT))

/* Three tensors or sizes, then the geometry. */
#define POSITIONAL(first, second, third)                                                                     \
    .positionals = 7, .positional = {CG_ARG_##first, CG_ARG_##second, CG_ARG_##third, CG_ARG_STRIDE,         \
                                     CG_ARG_PADDING, CG_ARG_DILATION, CG_ARG_GROUPS}

enum { CONV, CONV_INPUT, CONV_WEIGHT, CONV_WEIGHT_NORMS, CONV_BIAS, CONV_BACKWARD, SIGNATURES };

static const cg_py_signature signatures[SIGNATURES] = {
    [CONV] =
        {"conv", 1, {CG_FORWARD}, .required = 2, POSITIONAL(INPUT, WEIGHT, BIAS), .keywords = IMAGE_OPTIONS},
    [CONV_INPUT] = {"conv_input",
                    1,
                    {CG_GRAD_INPUT},
                    .required = 3,
                    POSITIONAL(INPUT_SIZE, WEIGHT, GRAD_OUTPUT),
                    .keywords = IMAGE_OPTIONS},
    [CONV_WEIGHT] = {"conv_weight",
                     1,
                     {CG_GRAD_WEIGHT},
                     .required = 3,
                     POSITIONAL(INPUT, WEIGHT_SIZE, GRAD_OUTPUT),
                     .keywords = PARAMETER_OPTIONS},
    [CONV_WEIGHT_NORMS] = {"conv_weight_norms",
                           1,
                           {CG_WEIGHT_NORMS},
                           .required = 3,
                           POSITIONAL(INPUT, WEIGHT_SIZE, GRAD_OUTPUT),
                           .keywords = OPTIONS},
    [CONV_BIAS] = {"conv_bias",
                   1,
                   {CG_GRAD_BIAS},
                   .required = 1,
                   .positionals = 1,
                   .positional = {CG_ARG_GRAD_OUTPUT},
                   .keywords = PARAMETER_OPTIONS | BIT(BATCHED)},
    [CONV_BACKWARD] = {"conv_backward",
                       3,
                       {CG_GRAD_INPUT, CG_GRAD_WEIGHT, CG_GRAD_BIAS},
                       .required = 3,
                       POSITIONAL(INPUT, WEIGHT, GRAD_OUTPUT),
                       .keywords = PARAMETER_OPTIONS | LATE_STEPS | BIT(MASK)},
};

#define DEFINE_CALL(function, signature)                                                                     \
    static PyObject *function(PyObject *module, PyObject *const *values, Py_ssize_t positionals,             \
                              PyObject *keywords) {                                                          \
        (void)module;                                                                                        \
        return cg_py_run(&signatures[signature], values, positionals, keywords);                             \
    }

DEFINE_CALL(conv, CONV)
DEFINE_CALL(conv_input, CONV_INPUT)
DEFINE_CALL(conv_weight, CONV_WEIGHT)
DEFINE_CALL(conv_weight_norms, CONV_WEIGHT_NORMS)
DEFINE_CALL(conv_bias, CONV_BIAS)
DEFINE_CALL(conv_backward, CONV_BACKWARD)

#define DEFINE_NORM(function, pass)                                                                          \
    static PyObject *function(PyObject *module, PyObject *const *values, Py_ssize_t positionals,             \
                              PyObject *keywords) {                                                          \
        (void)module;                                                                                        \
        return cg_py_norm(pass, false, values, positionals, keywords, NULL);                                 \
    }

DEFINE_NORM(batch_norm, CG_NORM_FORWARD)
DEFINE_NORM(batch_norm_backward, CG_NORM_BACKWARD)
DEFINE_NORM(batch_norm_statistics, CG_NORM_STATISTICS)
DEFINE_NORM(batch_norm_apply, CG_NORM_APPLY)
DEFINE_NORM(batch_norm_backward_sums, CG_NORM_BACKWARD_SUMS)
DEFINE_NORM(batch_norm_backward_apply, CG_NORM_BACKWARD_APPLY)
DEFINE_NORM(group_norm, CG_PY_GROUP_NORM)
DEFINE_NORM(group_norm_backward, CG_PY_GROUP_NORM_BACKWARD)

static PyObject *plan(PyObject *module, PyObject *const *values, Py_ssize_t positionals, PyObject *keywords) {
    for (int i = 0; positionals > 0 && i < SIGNATURES; i++)
        if (values[0] == PyDict_GetItemString(PyModule_GetDict(module), signatures[i].name))
            return cg_py_explain(&signatures[i], values + 1, positionals - 1, keywords);
    for (int i = 0; positionals > 0 && i < CG_PY_NORM_FUNCTIONS; i++)
        if (values[0] == PyDict_GetItemString(PyModule_GetDict(module), cg_py_norm_name(i)))
            return cg_py_norm(i, true, values + 1, positionals - 1, keywords, NULL);
    return PyErr_Format(PyExc_TypeError,
                        "function should be one of convgrad's conv, conv_input, conv_weight, "
                        "conv_weight_norms, conv_bias and conv_backward, or of its norm functions");
}

static PyObject * override(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *name = NULL, *value = NULL;
    bool ok = PyArg_ParseTuple(arguments, "sz", &name, &value) && cg_py_check(cg_override(name, value));
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *engine_probe(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *name = NULL;
    cg_engine engine = CG_ENGINE_ANY;
    int gpu = -1;
    if (!PyArg_ParseTuple(arguments, "O|i", &name, &gpu) || !cg_py_read_engine(name, &engine))
        return NULL;
    cg_device device = gpu < 0 ? (cg_device){CG_DEVICE_CPU, 0} : (cg_device){CG_DEVICE_CUDA, gpu};
    PyThreadState *thread = PyEval_SaveThread();
    cg_status status = cg_engine_probe(engine, device);
    PyEval_RestoreThread(thread);
    return status == CG_OK ? Py_NewRef(Py_None) : PyUnicode_FromString(cg_last_error());
}

static PyObject *query(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *name = NULL;
    int gpu = 0;
    char text[CG_QUERY_BYTES];
    if (!PyArg_ParseTuple(arguments, "s|i", &name, &gpu))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    cg_status status = cg_query(name, gpu, text, sizeof text);
    PyEval_RestoreThread(thread);
    return cg_py_check(status) ? PyUnicode_DecodeFSDefault(text) : NULL;
}

#define GEOMETRY_TEXT "stride=1, padding=0, dilation=1, groups=1, *, "
#define IMAGE_TEXT "residual=None, relu_output=None, norm=None, "
#define PARAMETER_TEXT "per_sample=False, compact=False, "
#define OPTIONS_TEXT                                                                                         \
    "transposed=False, output_padding=0, out=None, accumulate=False, dtype=None, workspace_limit=None, "     \
    "allow_tf32=None, allow_winograd=False, deterministic=None, benchmark=None, engine=None"

#define NORM_TEXT "out=None, workspace_limit=None, engine=None"
#define FUSED_TEXT "activation=None, residual=None, " NORM_TEXT
#define FROM_OUTPUT_TEXT "output=None, bias=None, " FUSED_TEXT

#define VECTORCALL(function, parameters, text)                                                               \
    {#function, (PyCFunction)(void (*)(void))(function), METH_FASTCALL | METH_KEYWORDS,                      \
     #function "(" parameters ")\n--\n\n" text}

static PyMethodDef functions[] = {
    VECTORCALL(conv, "input, weight, bias=None, " GEOMETRY_TEXT IMAGE_TEXT OPTIONS_TEXT,
               "The 1D, 2D or 3D convolution of input with weight. input may be lazy, or a functools.partial "
               "of batch_norm_apply.\n\n"
               "residual is added to the result, which then becomes zero where relu_output is at most 0. "
               "norm is a norm "
               "function, or a functools.partial of one, that takes the result; the call then gives (result, "
               "the norm's results)."),
    VECTORCALL(conv_input, "input_size, weight, grad_output, " GEOMETRY_TEXT IMAGE_TEXT OPTIONS_TEXT,
               "The gradient of a convolution's input. grad_output may be lazy. residual, relu_output and "
               "norm are as for conv."),
    VECTORCALL(conv_weight, "input, weight_size, grad_output, " GEOMETRY_TEXT PARAMETER_TEXT OPTIONS_TEXT,
               "The gradient of a convolution's weight. input and grad_output may be lazy.\n\n"
               "per_sample adds a leading batch axis. compact keeps only the chosen channels."),
    VECTORCALL(conv_weight_norms, "input, weight_size, grad_output, " GEOMETRY_TEXT OPTIONS_TEXT,
               "The L2 norm of each sample's weight gradient, without storing those gradients."),
    VECTORCALL(conv_bias, "grad_output, *, batched=None, " PARAMETER_TEXT OPTIONS_TEXT,
               "The gradient of a convolution's bias. grad_output may be lazy.\n\n"
               "Pass batched=False if it has 3 or 4 axes and the first is not the batch."),
    VECTORCALL(conv_backward,
               "input, weight, grad_output, " GEOMETRY_TEXT
               "mask=(True, True, True), " IMAGE_TEXT PARAMETER_TEXT OPTIONS_TEXT,
               "(grad_input, grad_weight, grad_bias), with None where mask is false.\n\n"
               "out is a triple, and dtype may be one. Nothing is written unless all of them can be. "
               "residual, relu_output and norm are as for conv, and apply to grad_input."),
    VECTORCALL(batch_norm,
               "input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, "
               "eps=1e-05, *, " FUSED_TEXT,
               "(output, mean, invstd): torch.nn.functional.batch_norm, and the statistics that it used.\n\n"
               "out takes the output, and may be input."),
    VECTORCALL(
        batch_norm_backward,
        "grad_output, input, weight, mean, invstd, *, training, mask=(True, True, True), " FROM_OUTPUT_TEXT,
        "(grad_input, grad_weight, grad_bias), with None where mask is false.\n\n"
        "grad_output may be lazy. The forward's output and bias may stand in for input and mean. out is a "
        "triple, whose first entry may be grad_output, input or output."),
    VECTORCALL(batch_norm_statistics, "input, *, " NORM_TEXT,
               "(mean, var): each channel's mean and biased variance."),
    VECTORCALL(batch_norm_apply, "input, mean, invstd, weight=None, bias=None, *, scratch=None, " FUSED_TEXT,
               "(input - mean) * invstd * weight + bias, channel by channel. out may be input."),
    VECTORCALL(batch_norm_backward_sums, "grad_output, input, weight, mean, invstd, *, " FROM_OUTPUT_TEXT,
               "(grad_weight, grad_bias) in the type of sums, to be added up over devices."),
    VECTORCALL(
        batch_norm_backward_apply,
        "grad_output, input, weight, mean, invstd, grad_weight, grad_bias, count=None, *, "
        "scratch=None, " FROM_OUTPUT_TEXT,
        "grad_input in training, from sums over count values of each channel (by default, this call's)."),
    VECTORCALL(
        group_norm, "input, num_groups, weight=None, bias=None, eps=1e-05, *, " FUSED_TEXT,
        "(output, mean, invstd): torch.nn.functional.group_norm, and its statistics as [batch, groups].\n\n"
        "With a group for each channel it is instance norm. out takes the output, and may be input."),
    VECTORCALL(group_norm_backward,
               "grad_output, input, weight, mean, invstd, *, mask=(True, True, True), per_sample=False, "
               "bias=None, " FUSED_TEXT,
               "(grad_input, grad_weight, grad_bias), with None where mask is false. With a residual, its "
               "gradient follows.\n\n"
               "grad_output may be lazy. An activation needs the forward's bias and residual."),
    VECTORCALL(plan, "function, /, *args, **kwargs", "(engine, kernel, workspace) for each pass of a call."),
    {"check_factors", cg_py_check_factors, METH_VARARGS,
     "check_factors(lazy, batched, value_edits, /)\n--\n\nRaises unless these fit its tensor, called "
     "grad_output."},
    {"materialize", cg_py_materialize, METH_VARARGS,
     "materialize(lazy, batched, /)\n--\n\nBuilds what a lazy operand stands for."},
    {"pack", cg_py_pack, METH_VARARGS,
     "pack(tensor, codes, storage, seed, added_seed, /)\n--\n\ncg_pack. Of the two seeds, one may be an "
     "array."},
    {"unpack", cg_py_unpack, METH_VARARGS,
     "unpack(codes, storage, out, /)\n--\n\nWrites what pack has rounded."},
    {"unpack_relu", cg_py_unpack_relu, METH_VARARGS,
     "unpack_relu(codes, storage, mask, scale, shift, out, /)\n--\n\ncg_unpack_relu."},
    {"magnitudes", cg_py_magnitudes, METH_VARARGS,
     "magnitudes(tensor, kind, scope, engine, /)\n--\n\ncg_magnitudes."},
    {"packed_bytes", cg_py_packed_bytes, METH_VARARGS,
     "packed_bytes(storage, elements, /)\n--\n\ncg_packed_bytes."},
    {"strides", cg_py_strides, METH_O, "strides(array, /)\n--\n\nIn elements."},
    {"save_mask", cg_py_save_mask, METH_VARARGS, "save_mask(output, codes, ceiling, /)\n--\n\ncg_mask_save."},
    {"apply_mask", cg_py_apply_mask, METH_VARARGS,
     "apply_mask(grad_output, codes, slope, out, /)\n--\n\ncg_mask_apply."},
    {"override", override, METH_VARARGS,
     "override(name, value, /)\n--\n\nSets a switch of cg_override; None restores its default."},
    {"engine_probe", engine_probe, METH_VARARGS,
     "engine_probe(engine, gpu=-1, /)\n--\n\n"
     "None if the engine can run on that GPU, or on the CPU for -1; else what is missing."},
    {"query", query, METH_VARARGS, "query(name, gpu=0, /)\n--\n\nThe answer of cg_query."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "convgrad._core", "The C library, as Python calls.",
                                 -1, functions};

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && !(cg_py_errors_init(module) && cg_py_arguments_init() && cg_py_arrays_init() &&
                    cg_py_lazy_init(module) && cg_py_layer_init(module) &&
                    PyModule_AddStringConstant(module, "version", cg_version()) == 0))
        Py_CLEAR(module);
    return module;
}
