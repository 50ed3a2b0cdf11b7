/* convgrad: each gradient of a convolution or a norm as a call of its own.
 *
 * Describe a call in a cg_conv, then either hand it to cg_conv_run, or make a plan once and run that with
 * your own workspace and stream. Every function may be called from any thread. None prints or aborts: a
 * failure is a status, explained by cg_last_error, and a wrong call is refused before anything is written.
 *
 * A struct that starts with `size` may gain fields at its end in later releases. Start it from its
 * CG_*_INIT value, so that a program keeps working with a newer library. The other structs never change. */
#ifndef CONVGRAD_H
#define CONVGRAD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef CG_API
#define CG_API __attribute__((visibility("default")))
#endif

#define CG_VERSION "0.1.0"

/* The version of the library in use, which may be newer than CG_VERSION. */
CG_API const char *cg_version(void);

/* ---- Errors ---- */

typedef enum cg_status {
    CG_OK = 0,
    CG_INVALID_VALUE = 1, /* a size, stride, index or option is wrong */
    CG_INVALID_TYPE = 2,  /* an element type is wrong */
    CG_UNSUPPORTED = 3,   /* the call is right, but no engine that is allowed and present serves it */
    CG_OUT_OF_MEMORY = 4,
    CG_DEVICE_FAILURE = 5, /* the driver, NVRTC or cuDNN failed */
    CG_INTERRUPTED = 6     /* see cg_set_interrupt_check */
} cg_status;

/* Why the calling thread's latest failed call failed. Valid until that thread's next call. */
CG_API const char *cg_last_error(void);

/* A call that keeps the CPU busy runs `check` on the calling thread, ten times a second. Once that returns
 * true, the call fails with CG_INTERRUPTED and leaves its results partly written. One check serves the whole
 * process; NULL, the default, is none. */
typedef bool (*cg_interrupt_check)(void);
CG_API void cg_set_interrupt_check(cg_interrupt_check check);

/* ---- Tensors ---- */

#define CG_MAX_SPATIAL 3
#define CG_MAX_RANK 6 /* a per-sample gradient of a 3D weight */

typedef enum cg_dtype {
    CG_ABSENT = 0, /* no tensor */
    CG_FLOAT32 = 1,
    CG_FLOAT64 = 2,
    CG_BFLOAT16 = 3,
    CG_FLOAT16 = 4,
    CG_INT32 = 5, /* indices */
    CG_INT64 = 6, /* indices */
    CG_BOOL = 7   /* masks: one byte, zero or not */
} cg_dtype;

typedef enum cg_device_kind { CG_DEVICE_CPU = 0, CG_DEVICE_CUDA = 1 } cg_device_kind;

typedef struct cg_device {
    cg_device_kind kind;
    int32_t index; /* which GPU; its primary context is used */
} cg_device;

/* Axes are in the order batch (optional), channels, then one to three spatial axes. Strides count elements
 * and may be zero or negative. `data` is a multiple of the element size. All zeros is an absent tensor. */
typedef struct cg_tensor {
    void *data;
    cg_dtype dtype;
    int32_t rank;
    cg_device device;
    int64_t shape[CG_MAX_RANK];
    int64_t strides[CG_MAX_RANK];
} cg_tensor;

/* A row-major tensor on the CPU. Set its `device` afterwards for GPU memory. */
CG_API cg_tensor cg_dense_tensor(void *data, cg_dtype dtype, int32_t rank, const int64_t *shape);

/* ---- Lazy operands ---- */

/* The positions start, start + step, ... short of stop, all within the axis. A step of 0 means all of it. */
typedef struct cg_slice {
    int64_t start, stop, step;
} cg_slice;

/* Part of an axis: `values` if present, else `slice`. All zeros chooses everything.
 * `values` is a vector on the operand's device: a CG_BOOL mask as long as the axis, or CG_INT32 or CG_INT64
 * indices in any order, where a repeat counts once and -1 is the last position. It is read by each run. An
 * index out of range is refused on the CPU; on a GPU it touches no memory and makes the result NaN. */
typedef struct cg_choice {
    cg_slice slice;
    cg_tensor values;
} cg_choice;

/* `tensor` if present (floats or CG_BOOL, broadcast to the operand by NumPy's rules), else `number`. */
typedef struct cg_factor {
    double number;
    cg_tensor tensor;
} cg_factor;

/* As PyTorch defines them. GELU is the exact one. */
typedef enum cg_activation {
    CG_NO_ACTIVATION = 0,
    CG_RELU = 1,
    CG_RELU6 = 2,
    CG_LEAKY_RELU = 3,
    CG_SILU = 4,
    CG_GELU = 5,
    CG_HARDSWISH = 6
} cg_activation;

/* The values that an element may be rounded to, in units of a step. Each has its negative too. */
typedef enum cg_grid {
    CG_NO_GRID = 0,
    CG_GRID_INT8 = 1, /* the integers up to 127 */
    CG_GRID_INT4 = 2, /* up to 7 */
    CG_GRID_E4M3 = 3, /* the 8-bit floats up to 448 */
    CG_GRID_E5M2 = 4, /* up to 57344 */
    CG_GRID_LOG4 = 5  /* zero, and the powers of two from 1 to 64 */
} cg_grid;

/* How an operand's elements are held. Its cg_tensor has the float type, shape and strides that it stands for
 * in every case, and `data` points to the codes. */
typedef enum cg_storage {
    CG_STORED_PLAIN = 0,
    CG_STORED_INT8 = 1, /* these four have one byte an element */
    CG_STORED_UINT8 = 2,
    CG_STORED_E4M3 = 3,
    CG_STORED_E5M2 = 4,
    CG_PACKED_8 = 5, /* these three are what cg_pack has written */
    CG_PACKED_4 = 6,
    CG_PACKED_2 = 7
} cg_storage;

/* Makes an operand stand for tensor * scale + shift, through the activation, the threshold and the grid in
 * that order, and then rounded to the tensor's type. It is zero outside the chosen channels, samples and
 * window. What is not chosen never reaches the result, NaN included. */
typedef struct cg_edits {
    size_t size;
    cg_factor scale, shift;
    cg_choice channels, samples;
    cg_slice window[CG_MAX_SPATIAL]; /* one per spatial axis */

    cg_storage storage; /* a norm's grad_output takes only CG_STORED_PLAIN */

    cg_activation activation;
    double negative_slope; /* of CG_LEAKY_RELU */
    cg_factor threshold;   /* smaller magnitudes become zero */
    cg_grid grid;          /* rounds to the nearest value, and saturates */
    cg_factor step;

    /* Both then round up or down at random, so that the mean is the value itself: a magnitude below the
     * threshold becomes zero or the threshold. The noise depends only on the seed and on the element's
     * row-major index. The seed is `seed` plus, if present, the one CG_INT64 of `seed_tensor`. */
    bool stochastic;
    int64_t seed;
    cg_tensor seed_tensor;
} cg_edits;

#define CG_EDITS_INIT {.size = sizeof(cg_edits), .scale = {.number = 1}, .step = {.number = 1}}

/* Writes what `tensor` with `edits` stands for into `result`, which has the same shape. `batched` tells
 * whether the first axis is the batch. */
CG_API cg_status cg_materialize(const cg_tensor *tensor, const cg_edits *edits, bool batched,
                                const cg_tensor *result, void *stream);

/* ---- Small saved activations ----
 *
 * The tensors here are dense, with their axes in any order, and are taken in the order of their memory. Codes
 * are a dense CG_BOOL vector whose bytes hold anything. */

/* For each block of 64 elements: 8 bytes for its least value and its step, and a code of 8, 4 or 2 bits for
 * each element. 0 for a storage that is not packed. Where the second axis, the channels, is innermost, a
 * block holds one channel's elements. */
CG_API int64_t cg_packed_bytes(cg_storage storage, int64_t elements);

/* Rounds each element, as a float32, up or down at random to its block's levels, so that the mean is the
 * value itself. An element that is not finite stays so. `codes` is aligned to 8 bytes. The seed is as in
 * cg_edits, and `seed_tensor` may be NULL. */
CG_API cg_status cg_pack(const cg_tensor *tensor, cg_storage storage, int64_t seed,
                         const cg_tensor *seed_tensor, const cg_tensor *codes, void *stream);

/* Writes the rounded values to a tensor with the strides of the one that was packed. */
CG_API cg_status cg_unpack(const cg_tensor *codes, cg_storage storage, const cg_tensor *result, void *stream);

/* Writes a bit for each element of a ReLU's output, which tells whether the gradient passes: it does unless
 * the output is at most 0 or at least `ceiling`, which is NaN for none. */
CG_API cg_status cg_mask_save(const cg_tensor *output, double ceiling, const cg_tensor *codes, void *stream);

/* result = grad_output where it passes, and else `slope` times that; exactly zero for a slope of 0. Both have
 * the strides of the output whose mask was saved. */
CG_API cg_status cg_mask_apply(const cg_tensor *codes, double slope, const cg_tensor *grad_output,
                               const cg_tensor *result, void *stream);

/* Rebuilds a ReLU's output from its mask, and from the codes of that output or of the input of the norm
 * before it. Where the gradient passes, result is the unpacked value times `scale` plus `shift`, and never
 * zero. Elsewhere it is zero. So its mean is the output, and it can be a cg_conv's relu_output. `scale`
 * and `shift` are both NULL, or dense CG_FLOAT32 vectors with an entry for each channel. */
CG_API cg_status cg_unpack_relu(const cg_tensor *codes, cg_storage storage, const cg_tensor *mask,
                                const cg_tensor *scale, const cg_tensor *shift, const cg_tensor *result,
                                void *stream);

/* What a norm's forward pass keeps. Each of the three tensors is absent, or holds the codes that cg_pack
 * writes for the norm's input and for its result, and that cg_mask_save writes for the result. The result's
 * seed is 2^63 more than the input's. */
typedef struct cg_saving {
    cg_storage storage;
    int64_t seed;
    cg_tensor seed_tensor;
    cg_tensor input, result, mask;
} cg_saving;

/* ---- Convolutions ---- */

/* What a call computes. "Shape of" marks a tensor of which only rank and shape are read. */
typedef enum cg_pass {
    CG_FORWARD = 0,     /* from input, weight and the optional bias */
    CG_GRAD_INPUT = 1,  /* from weight, grad_output and the shape of input */
    CG_GRAD_WEIGHT = 2, /* from input, grad_output and the shape of weight */
    CG_GRAD_BIAS = 3,   /* from grad_output; without a batch axis if the shape of weight says so */
    CG_WEIGHT_NORMS = 4 /* the L2 norm of each sample's CG_GRAD_WEIGHT */
} cg_pass;

typedef enum cg_engine {
    CG_ENGINE_ANY = 0,
    CG_ENGINE_REFERENCE = 1,
    CG_ENGINE_CPU = 2,
    CG_ENGINE_CUDA = 3,
    CG_ENGINE_CUDNN = 4
} cg_engine;

#define CG_DEFAULT_WORKSPACE_LIMIT ((size_t)256 << 20)

typedef struct cg_conv {
    size_t size;
    cg_pass pass;

    /* weight is [out, in / groups, taps...], or [in, out / groups, taps...] when transposed. The operands
     * share one float type; result may have another, and overlaps neither them nor itself. */
    cg_tensor input, weight, bias, grad_output, result;
    const cg_edits *input_edits, *grad_output_edits; /* NULL for none */

    /* One entry per spatial axis. */
    int64_t stride[CG_MAX_SPATIAL], dilation[CG_MAX_SPATIAL];
    int64_t padding_before[CG_MAX_SPATIAL], padding_after[CG_MAX_SPATIAL];
    int64_t output_padding[CG_MAX_SPATIAL]; /* transposed only */
    int64_t groups;
    bool transposed;
    bool same_padding; /* in place of the paddings: output = ceil(input / stride), or input * stride when
                          transposed; an odd total has its extra element after */

    bool accumulate; /* add to result instead of overwriting it */
    bool per_sample; /* weight and bias gradients: one per sample, along a new first axis */
    bool compact;    /* weight and bias gradients: only the chosen channels, in the order given, repeats
                        included. Needs a slice or indices; on the weight's second axis, groups = 1 too */

    bool allow_tf32;    /* float32 operands may be rounded to 10 mantissa bits on a GPU */
    bool deterministic; /* the same call must give the same bits; only cuDNN ever does otherwise. It
                           turns benchmark off, as timing could pick another order of summation */
    bool benchmark;     /* planning times the candidates on these operands, and remembers the winner */
    cg_engine engine;
    int32_t threads;        /* most CPU threads; 0 follows OpenMP's setting */
    size_t workspace_limit; /* most scratch bytes; any value is met, unless it must hold an edited weight */

    /* On the CPU, 3x3 filters may use Winograd's method for weight gradients, and for weights that hold zeros
     * or differ widely in size. That is faster, but leaves rounding noise where a masked tap or a region of
     * zeros would give exact results. */
    bool allow_winograd;

    /* relu_output is from cg_unpack_relu, whose noise may leave it negative. The gradient then stops only at
     * zero. */
    bool relu_output_is_rebuilt;

    /* NULL for none. They choose nothing, and the edited weight is built in the workspace, so workspace_limit
     * must hold it. */
    const cg_edits *weight_edits;

    /* Optional, for CG_FORWARD and CG_GRAD_INPUT without `accumulate`, with the result's shape and type. The
     * rounded result gets `residual` added, such as a skip path's gradient. Then it goes backward through a
     * ReLU: it becomes zero where `relu_output` is at most 0. */
    cg_tensor residual, relu_output;
} cg_conv;

#define CG_CONV_INIT                                                                                         \
    {.size = sizeof(cg_conv),                                                                                \
     .stride = {1, 1, 1},                                                                                    \
     .dilation = {1, 1, 1},                                                                                  \
     .groups = 1,                                                                                            \
     .workspace_limit = CG_DEFAULT_WORKSPACE_LIMIT}

/* Checks all of `conv` but its result, and describes a fitting one: dense, in the operands' type, device
 * and layout, with `data` NULL. */
CG_API cg_status cg_conv_result(const cg_conv *conv, cg_tensor *result);

/* Plans, allocates the workspace and runs. On a GPU the work and the allocation are queued on `stream`, a
 * cudaStream_t; NULL is the default stream. On a GPU other than an H100 or H200, the first call of a layer
 * may time two kernels and wait for them, unless it is deterministic, accumulates or is being captured. */
CG_API cg_status cg_conv_run(const cg_conv *conv, void *stream);

/* ---- Plans ---- */

/* How to run one kind of call. Immutable, free of data pointers, and usable by many threads at once. */
typedef struct cg_plan cg_plan;

/* Chooses a kernel and compiles it if need be. Recent plans are cached, so planning a call again is cheap.
 * Pointers only tell their alignment (NULL counts as 16 bytes), unless `benchmark` is set and all are given:
 * then candidates run on `stream`, into scratch memory, and the call waits for them. */
CG_API cg_status cg_plan_create(const cg_conv *conv, void *stream, cg_plan **plan);
CG_API void cg_plan_destroy(cg_plan *plan);

CG_API size_t cg_plan_workspace(const cg_plan *plan); /* bytes, at any alignment */
CG_API cg_engine cg_plan_engine(const cg_plan *plan);
CG_API const char *cg_plan_kernel(const cg_plan *plan); /* the family's name first; lives as the plan does */

typedef enum cg_fallback {
    CG_NO_FALLBACK = 0,
    CG_FALLBACK_WORKSPACE = 1, /* workspace_limit is too low for the fast kernels */
    CG_FALLBACK_NO_NVRTC = 2,
    CG_FALLBACK_NO_CUDNN = 3
} cg_fallback;

/* Why a sizeable call is forecast to be several times slower than it could be. `advice`, unless NULL, gets a
 * sentence with the remedy, which lives as the plan does. */
CG_API cg_fallback cg_plan_fallback(const cg_plan *plan, const char **advice);

/* Runs `conv`, which may differ from the planned call in its pointers (aligned as well, up to 16 bytes) and
 * in the numbers of its edits, unless those were CG_EDITS_INIT's when planned. It allocates nothing and
 * never waits for a GPU, so it can be captured in a CUDA graph. */
CG_API cg_status cg_plan_run(const cg_plan *plan, const cg_conv *conv, void *workspace,
                             size_t workspace_bytes, void *stream);

#define CG_MAX_TOGETHER 3

/* As cg_plan_create and cg_plan_run, for several gradients of one layer. Where it is bound by memory, one
 * kernel then computes two or three of them, and reads grad_output once; those calls get the same plan, which
 * runs only in their company. So do the plans of calls that share one edited copy of grad_output. Destroy
 * each entry of `plans`; after a failure all are NULL. One workspace, as large as the largest plan's, serves
 * all. No result may overlap a tensor of another call. */
CG_API cg_status cg_plans_create(int32_t count, const cg_conv *const *convs, void *stream, cg_plan **plans);
CG_API cg_status cg_plans_run(int32_t count, cg_plan *const *plans, const cg_conv *const *convs,
                              void *workspace, size_t workspace_bytes, void *stream);

/* Sets `*workspace` to this much memory on the call's device, at any alignment, which stays the caller's to
 * free. `bytes` may be 0. Returning false stops the call with CG_OUT_OF_MEMORY. */
typedef bool (*cg_allocator)(size_t bytes, void **workspace, void *context);

/* cg_plans_create and cg_plans_run in one step, which costs the host less. Between the two, once `plans` is
 * set, it calls `allocate`. Destroy each entry of `plans`, after a failure too. */
CG_API cg_status cg_plans_perform(int32_t count, const cg_conv *const *convs, cg_allocator allocate,
                                  void *context, void *stream, cg_plan **plans);

/* ---- The size of a gradient ---- */

typedef enum cg_magnitude { CG_ABSOLUTE_SUM = 1, CG_L2_NORM = 2, CG_LARGEST_MAGNITUDE = 3 } cg_magnitude;
typedef enum cg_scope { CG_PER_TENSOR = 0, CG_PER_SAMPLE = 1, CG_PER_CHANNEL = 2 } cg_scope;

/* Reads `tensor`, [batch, channels] and up to three spatial axes, once. `result` is a vector of any float
 * type, with one entry, or one for each sample or channel. An entry is NaN if one of its elements is, and 0
 * if it has none. It calls `allocate` as cg_plans_perform does, and never waits for a GPU. */
CG_API cg_status cg_magnitudes(const cg_tensor *tensor, cg_magnitude kind, cg_scope scope,
                               const cg_tensor *result, cg_engine engine, cg_allocator allocate,
                               void *context, void *stream);

/* ---- Batch, group and instance norm ---- */

/* With xhat = (input - mean) * invstd, and sums over every axis but the channels. The last four passes are
 * the stages of the first two in training, for a caller that adds up several devices' sums between them. */
typedef enum cg_norm_pass {
    /* result = xhat * weight + bias. Writes the mean and invstd that it used, where those are present. In
     * training they are the batch's, and the running statistics move towards it; else they come from those.
     * A norm in training that writes mean and invstd may leave result absent, for a later CG_NORM_APPLY or
     * the caller's own map. */
    CG_NORM_FORWARD = 0,
    /* Writes those that are present of result (the gradient of input), grad_weight and grad_bias. */
    CG_NORM_BACKWARD = 1,
    /* Writes the batch's mean and biased variance. */
    CG_NORM_STATISTICS = 2,
    /* result = xhat * weight + bias, from the given mean and invstd. */
    CG_NORM_APPLY = 3,
    /* Writes grad_weight = sum(grad_output * xhat) and grad_bias = sum(grad_output), where present. */
    CG_NORM_BACKWARD_SUMS = 4,
    /* result = (grad_output - (grad_bias + xhat * grad_weight) / count) * invstd * weight. */
    CG_NORM_BACKWARD_APPLY = 5
} cg_norm_pass;

/* A pass ignores the fields that it has no use for. Nothing that is written may overlap another tensor,
 * except that result may be the very same tensor as input or grad_output. */
typedef struct cg_norm {
    size_t size;
    cg_norm_pass pass;

    /* [batch, channels] and up to three spatial axes, of one shape and float type, with any strides. */
    cg_tensor input, grad_output, result;
    const cg_edits *grad_output_edits; /* NULL for none */

    /* [channels], each of any float type. An absent weight is 1, and an absent bias 0. */
    cg_tensor weight, bias, running_mean, running_var, mean, invstd, variance, grad_weight, grad_bias;

    bool training;    /* forward and backward: whether mean and invstd are the batch's own */
    bool from_output; /* backward passes: input holds the forward's result, and xhat is (input - bias) /
                         weight. mean is not read. Where xhat is needed, a weight that is 0 or far smaller
                         than its bias is refused on the CPU, and gives NaN on a GPU */
    double momentum, eps;
    double count; /* CG_NORM_BACKWARD_APPLY: the values in a channel that the sums cover; 0 for this call's */

    cg_engine engine;
    int32_t threads;        /* most CPU threads; 0 follows OpenMP's setting */
    size_t workspace_limit; /* most scratch bytes; any value can be met, 0 included */

    /* NULL, or a counter on the tensors' device. CG_NORM_FORWARD in training adds 1, given a channel. */
    int64_t *batches;

    /* 0 for a batch norm. Else each sample has statistics of its own for each of so many groups of channels,
     * and mean and invstd are [batch, groups]. With a group for each channel that is instance norm. It has
     * the first two passes, always in training, and neither running statistics nor from_output. */
    int64_t groups;
    bool per_sample; /* with groups: grad_weight and grad_bias are [batch, channels] */

    /* The forward's result is activation(xhat * weight + bias + residual). A backward pass takes the same
     * three, and bias, and works the activation's input out again. With a result, or alone, it may write
     * grad_residual.
     *
     * Beside a 16-bit input, the forward's result, grad_output, residual and grad_residual may all be
     * float32. */
    cg_activation activation;
    double negative_slope; /* of CG_LEAKY_RELU */
    cg_tensor residual, grad_residual;

    /* NULL, or for CG_NORM_FORWARD. On a GPU, a 16-bit batch norm in channels-last packs as it writes its
     * result. */
    const cg_saving *saving;

    /* Of a backward pass's input: plain, or packed as in cg_edits. A GPU reads the codes. The CPU unpacks
     * them in the workspace, so workspace_limit must hold that. */
    int64_t input_storage; /* a cg_storage */

    /* Of cg_conv_norm_perform's `before`: result is read only as the convolutions' operand, so it may be left
     * unwritten. */
    int64_t result_is_scratch;
} cg_norm;

#define CG_NORM_INIT                                                                                         \
    {.size = sizeof(cg_norm), .momentum = 0.1, .eps = 1e-5, .workspace_limit = CG_DEFAULT_WORKSPACE_LIMIT}

/* Allocates the workspace and runs, as cg_conv_run does. */
CG_API cg_status cg_norm_run(const cg_norm *norm, void *stream);

typedef struct cg_norm_plan {
    cg_engine engine;
    size_t workspace; /* bytes, at any alignment */
    char kernel[96];
} cg_norm_plan;

/* Checks `norm`, compiles its kernels if need be, and tells how it would run. Pointers only tell their
 * alignment (NULL counts as 16 bytes) and whether result is written in place. There is nothing to destroy. */
CG_API cg_status cg_norm_prepare(const cg_norm *norm, cg_norm_plan *plan);

/* Runs in the caller's workspace. Once such a call has been prepared, it allocates nothing and never waits
 * for a GPU, so it can be captured in a CUDA graph. */
CG_API cg_status cg_norm_run_in(const cg_norm *norm, void *workspace, size_t workspace_bytes, void *stream);

/* Prepares and runs in one step, as cg_plans_perform does. */
CG_API cg_status cg_norm_perform(const cg_norm *norm, cg_allocator allocate, void *context, void *stream);

/* ---- A convolution between two norms ----
 *
 * It runs the norm `before`, the passes of one layer as cg_plans_perform would, and the norm `after`, with
 * the results of separate calls up to rounding. Either norm may be NULL.
 *
 * `before` is a CG_NORM_APPLY or CG_NORM_BACKWARD_APPLY. Its result must be the very tensor that convs[0]
 * reads, as the input of a CG_FORWARD or else as grad_output. The result of convs[0], a CG_FORWARD or
 * CG_GRAD_INPUT, must be the very tensor that is the input of a forward `after`, or the grad_output of a
 * backward one. No result of `convs` may overlap what else the norms read. If `allocate` refuses, `before`
 * may have run, unless it works in place.
 *
 * Where it pays, the convolution's kernel applies the map of `before` as it loads, and takes the sums of
 * `after` as it stores; cg_plan_kernel then says so. The workspace is at most the sum of the limits. `plans`
 * serve only to tell how it runs: destroy each entry, after a failure too. */
CG_API cg_status cg_conv_norm_perform(const cg_norm *before, int32_t count, const cg_conv *const *convs,
                                      const cg_norm *after, cg_allocator allocate, void *context,
                                      void *stream, cg_plan **plans);

/* Only plans and compiles, so no tensor needs data. `norm_plan` is that of `after`, with the workspace of the
 * whole. */
CG_API cg_status cg_conv_norm_prepare(const cg_norm *before, int32_t count, const cg_conv *const *convs,
                                      const cg_norm *after, void *stream, cg_plan **plans,
                                      cg_norm_plan *norm_plan);

/* ---- The machine ---- */

/* "reference", "cpu", "cuda" or "cudnn"; NULL for any other value. */
CG_API const char *cg_engine_name(cg_engine engine);

/* CG_OK if the engine can run on the device; else cg_last_error tells what is missing. */
CG_API cg_status cg_engine_probe(cg_engine engine, cg_device device);

#define CG_QUERY_BYTES 4352 /* enough for any answer */

/* Writes one line about what the library found into `text`, or fails with what is missing. `gpu` is an index.
 *   "isa", "threads"            the CPU engine's instruction set, and its default number of threads
 *   "openmp"                    the file of the OpenMP runtime
 *   "gpus"                      how many GPUs the driver sees
 *   "gpu"                       that GPU's name, architecture and size
 *   "driver", "nvrtc", "cudnn"  the version and the file; NVRTC must also know that GPU
 *   "kernel_cache"              the folder of compiled kernels, which is made if need be
 *   "switches"                  fails if an environment variable of cg_override has a wrong value */
CG_API cg_status cg_query(const char *name, int32_t gpu, char *text, size_t bytes);

/* Process-wide switches for tests and experiments; a NULL value restores the default. Each starts from the
 * environment variable CONVGRAD_<NAME>, unless that has a wrong value, which cg_query then reports.
 *   "kernel"       plan with this kernel family only
 *   "variant"      plan with a family's second ("1"), third ("2"), ... choice of tile or configuration
 *   "isa"          "portable", "avx2" or "avx512": the widest SIMD that the CPU engine may use
 *   "slice_bytes"  slice as if no kernel could address more than this many bytes of a tensor */
CG_API cg_status cg_override(const char *name, const char *value);

#ifdef __cplusplus
}
#endif

#endif
