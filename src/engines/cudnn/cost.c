/* A forecast is a start-up time, the copies that cuDNN makes, and mostly the larger of the operations at the
 * card's rate and the least bytes at its bandwidth, each times a factor. The factors are fitted to cuDNN 9.19
 * on Hopper. */
#include "engines/cudnn/cost.h"

#include "base/integer.h"
#include "nvidia/fitted.h"

#include <math.h>

typedef struct factors {
    double operations, bytes;
} factors;

CG_FITTED(START_SECONDS, 6.75e-06);
CG_FITTED(WEIGHT_START_SECONDS, 15e-6);
CG_FITTED(WEIGHT_PRODUCT_START_SECONDS, 7.62e-06);
CG_FITTED(COPY_SECONDS, 6.5e-6);
/* Of the lesser of the two times. Its plain matrix products overlap them best. */
CG_FITTED(UNHIDDEN_SHARE, 0.57);
CG_FITTED(PRODUCT_UNHIDDEN_SHARE, 0.0883);

CG_FITTED(TENSOR_OPERATIONS, 1.1);
CG_FITTED(PLAIN_OPERATIONS, 1.6);
CG_FITTED(TUNED_DEPTHWISE_OPERATIONS, 5.3);
CG_FITTED(TUNED_DEPTHWISE_BYTES, 1.85);
CG_FITTED(GENERIC_DEPTHWISE_OPERATIONS, 35);
CG_FITTED(GENERIC_DEPTHWISE_BYTES, 12);

/* One depthwise weight gradient is slow to start, but then runs at the speed of memory. */
CG_FITTED(STREAMED_START_SECONDS, 31e-6);
CG_FITTED(STREAMED_BYTES, 1.03);

/* What a byte weighs that is transposed through the workspace: one of float32, one of a 16-bit type, and on
 * top of that one of a 16-bit filter that is read. */
CG_FITTED(COPY_BYTES, 2.65);
CG_FITTED(HALF_COPY_BYTES, 2.5);
CG_FITTED(FILTER_COPY_BYTES, 9);

/* A near-tie goes to a kernel that needs no copies, as it spares memory and launches. */
static const double COPYING_RELUCTANCE = 1.12;

/* On Hopper, TF32's time is weighed apart from that of 16 bits, and wgmma cannot transpose its operands. */
CG_FITTED(TF32_SHARE, 1.13);
CG_FITTED(TF32_WEIGHT_PENALTY, 1.85);
CG_FITTED(TF32_BY_SAMPLE_PENALTY, 2.23);

CG_FITTED(NARROW_PENALTY, 1.25); /* a lone or ragged tile of channels starves the tensor cores */
CG_FITTED(DILATED_PENALTY, 1.6);
CG_FITTED(DILATED_WEIGHT_PENALTY, 2.0);
CG_FITTED(STRIDED_DATA_PENALTY, 1.28);
CG_FITTED(NARROW_PRODUCT_PENALTY, 1.07);
CG_FITTED(GROUPED_PRODUCT_PENALTY, 4); /* its first suggestion for such a layer is poor */
CG_FITTED(THIN_PRODUCT_PENALTY, 5);    /* of one whose pixels are shorter than a vector */
CG_FITTED(PRODUCT_WRITE_WEIGHT, 1.37); /* of the bytes of an image that a matrix product writes */
CG_FITTED(WEIGHT_PRODUCT_BYTES, 1.12); /* of a pointwise weight gradient in channels-last */
CG_FITTED(RAGGED_WEIGHT_BYTES, 1.56);  /* the same, where channels do not fill its tiles */
CG_FITTED(WIDE_PRODUCT_SHARE, 0.959);  /* of a 16-bit weight gradient whose tiles fill the card */
CG_FITTED(LONG_FILTER_PENALTY, 2.4);
CG_FITTED(LARGEST_IDLE_PENALTY, 2.2);
static const double NO_WORKSPACE_PENALTY = 8.0;

enum {
    TF32_ARCH = 80,
    HOPPER_ARCH = 90,
    WIDE_TILE = 64,   /* channels that a tile computes, used or not */
    NARROW_TILE = 32, /* the same for groups, for thin inputs and without tensor cores */
    THIN_CHANNELS = 4,
    MANY_CHANNELS = 512,
    WIDE_PRODUCT_WEIGHTS = 1 << 19,
    TUNED_DEPTHWISE_TAPS = 7,
    STREAMED_DEPTHWISE_TAPS = 3,
    SHORT_FILTER_TAPS = 32, /* along an axis */
    LONG_FILTER_TAPS = 1024,
    DEPTHWISE_PADDING = 4, /* other depthwise weight gradients pad each group to this many channels */
    VECTOR_BYTES = 16,     /* tensor-core kernels need each pixel's channels padded to this */
    PARTIAL_SUMS = 32,     /* copies of a weight gradient, for a sum that is split among blocks */
    PARTIAL_SUMS_BYTES = 16 * 1024 * 1024,
    BOOKKEEPING_BYTES = 128 * 1024, /* even kernels that read in place keep counters there */
    SMALLEST_SLICE_BYTES = 1024 * 1024,
};

static bool is_depthwise(const cg_problem *problem) {
    return problem->groups > 1 && problem->w.shape[CG_C] == 1;
}

static bool uses_tensor_cores(const cg_problem *problem, const cg_cudnn_layer *layer, const cg_gpu *gpu) {
    return !is_depthwise(problem) &&
           (cg_dtype_bytes(layer->dtype) == 2 || (problem->allow_tf32 && gpu->arch >= TF32_ARCH));
}

static bool is_dilated(const cg_cudnn_layer *layer) {
    return layer->dilation[0] > 1 || layer->dilation[1] > 1 || layer->dilation[2] > 1;
}

static bool is_strided(const cg_cudnn_layer *layer) {
    return layer->stride[0] > 1 || layer->stride[1] > 1 || layer->stride[2] > 1;
}

/* Short and long filters were timed. The line between them is a guess. */
static double length_penalty(const cg_problem *problem) {
    const int64_t *shape = problem->w.shape;
    const int64_t longest = cg_max(shape[CG_D], cg_max(shape[CG_H], shape[CG_W]));
    const int64_t beyond = cg_clamp(longest, SHORT_FILTER_TAPS, LONG_FILTER_TAPS) - SHORT_FILTER_TAPS;
    return 1 + (LONG_FILTER_PENALTY - 1) * (double)beyond / (LONG_FILTER_TAPS - SHORT_FILTER_TAPS);
}

/* Only its newest TF32 kernels round as they load, and they serve ordinary layers only. */
static bool rounds_beforehand(const cg_problem *problem, const cg_cudnn_layer *layer, const cg_gpu *gpu) {
    return layer->dtype == CG_FLOAT32 && (gpu->arch < HOPPER_ARCH || is_dilated(layer) ||
                                          problem->groups > 1 || problem->w.shape[CG_C] <= THIN_CHANNELS);
}

/* A pointwise layer is a matrix product in either layout, if its rows are aligned. Channels first, it is one
 * for each sample, but never in 3D. */
static bool is_matrix_product(const cg_problem *problem, const cg_cudnn_layer *layer) {
    const int64_t pixels = cg_view_pixels(&problem->x.view);
    return cg_view_pixels(&problem->w) == 1 && problem->groups == 1 &&
           pixels == cg_view_pixels(&problem->y.view) &&
           (layer->layout == CG_CHANNELS_LAST ||
            (layer->first_spatial > 0 && pixels * cg_dtype_bytes(layer->dtype) % VECTOR_BYTES == 0));
}

static bool multiplies_by_sample(const cg_problem *problem, const cg_cudnn_layer *layer) {
    return layer->layout == CG_CHANNELS_FIRST && is_matrix_product(problem, layer);
}

/* Its grouped tensor-core kernels want a power of two of channels. Other groups are copied apart. */
static bool has_ragged_groups(const cg_problem *problem) {
    const uint64_t inputs = problem->w.shape[CG_C], outputs = problem->w.shape[CG_N] / problem->groups;
    return problem->groups > 1 && ((inputs & (inputs - 1)) || (outputs & (outputs - 1)));
}

/* Whether its fast kernels work on copies of the tensors. Tensor cores read channels-last, as does the
 * float32 weight gradient; the other float32 kernels read channels-first. */
static bool copies(const cg_problem *problem, const cg_cudnn_layer *layer, const cg_gpu *gpu) {
    if (is_matrix_product(problem, layer) || is_depthwise(problem) || layer->dtype == CG_FLOAT64)
        return false;
    if (uses_tensor_cores(problem, layer, gpu))
        return layer->layout == CG_CHANNELS_FIRST || rounds_beforehand(problem, layer, gpu) ||
               has_ragged_groups(problem);
    return layer->layout != (problem->op == CG_OP_WEIGHT ? CG_CHANNELS_LAST : CG_CHANNELS_FIRST);
}

static bool is_tuned_depthwise(const cg_problem *problem, const cg_cudnn_layer *layer) {
    const int64_t *filter = problem->w.shape;
    return layer->layout == CG_CHANNELS_LAST && layer->first_spatial == 1 &&
           filter[CG_N] == problem->groups && filter[CG_H] == filter[CG_W] &&
           filter[CG_W] <= TUNED_DEPTHWISE_TAPS && layer->dilation[1] == 1 && layer->dilation[2] == 1;
}

static bool is_streamed_depthwise(const cg_problem *problem, const cg_cudnn_layer *layer) {
    return is_depthwise(problem) && is_tuned_depthwise(problem, layer) && layer->dtype == CG_FLOAT16 &&
           problem->op == CG_OP_WEIGHT && problem->w.shape[CG_W] == STREAMED_DEPTHWISE_TAPS &&
           !is_strided(layer) && problem->groups * cg_dtype_bytes(layer->dtype) % VECTOR_BYTES == 0;
}

static double tile_waste(int64_t channels, int64_t tile) {
    return (double)cg_round_up(channels, tile) / (double)channels;
}

/* Only the result's channels are the sides of a tile; those that are summed over come one after another. */
static int64_t narrowest_side(cg_op op, int64_t inputs, int64_t outputs) {
    if (op == CG_OP_WEIGHT)
        return cg_min(inputs, outputs);
    return op == CG_OP_FORWARD ? outputs : inputs;
}

/* With taps, its first suggestion has large tiles, whose last wave may leave most of the card idle. Where
 * they are very few it splits their sums. */
static double idle_penalty(const cg_problem *problem, const cg_gpu *gpu) {
    enum { TILE_SIDE = 128 };
    const cg_view *result = cg_problem_result(problem);
    const int64_t tiles = cg_ceil_div(result->shape[CG_N] * cg_view_pixels(result), TILE_SIDE) *
                          cg_ceil_div(result->shape[CG_C], TILE_SIDE);
    return fmin(tile_waste(tiles, gpu->multiprocessors), LARGEST_IDLE_PENALTY);
}

/* It splits them among a few blocks only, so a long sum takes its time however small the result is. */
static double longest_sum_seconds(const cg_problem *problem, const cg_cudnn_layer *layer) {
    CG_FITTED(TERM_BYTE_SECONDS, 7.5e-10);
    const cg_view *w = &problem->w;
    if (problem->op == CG_OP_WEIGHT || problem->groups > 1 || cg_view_pixels(w) == 1 || is_strided(layer))
        return 0;
    const int64_t terms = cg_view_pixels(w) * w->shape[problem->op == CG_OP_DATA ? CG_N : CG_C];
    return TERM_BYTE_SECONDS * (double)(terms * cg_dtype_bytes(layer->dtype));
}

/* Without padding, an input's gradient has more pixels than the output, and each takes all its taps. */
static double border_penalty(const cg_problem *problem) {
    const double cells = (double)cg_view_pixels(&problem->y.view) * (double)problem->stride[0] *
                         (double)problem->stride[1] * (double)problem->stride[2];
    return problem->op == CG_OP_DATA ? fmax((double)cg_view_pixels(&problem->x.view) / cells, 1) : 1;
}

static factors dense_factors(const cg_problem *problem, const cg_cudnn_layer *layer, const cg_gpu *gpu) {
    const bool tensor_cores = uses_tensor_cores(problem, layer, gpu);
    const int64_t inputs = problem->w.shape[CG_C], outputs = problem->w.shape[CG_N] / problem->groups;
    const int64_t tile = tensor_cores && problem->groups == 1 ? WIDE_TILE : NARROW_TILE;
    factors result = {tensor_cores ? TENSOR_OPERATIONS : PLAIN_OPERATIONS, 1};
    if (!tensor_cores) { /* these kernels fold the taps into the channels */
        result.operations *= tile_waste(problem->op == CG_OP_DATA ? inputs : outputs, tile);
        return result;
    }
    const bool thin = inputs <= THIN_CHANNELS && problem->op != CG_OP_DATA;
    /* A few channels that are summed over come in a narrow tile. */
    const bool narrow_inputs = thin || (problem->op == CG_OP_FORWARD && inputs <= NARROW_TILE);
    const bool narrow_outputs = problem->op == CG_OP_DATA && outputs <= NARROW_TILE;
    result.operations *= tile_waste(inputs, narrow_inputs ? NARROW_TILE : tile) *
                         tile_waste(outputs, narrow_outputs ? NARROW_TILE : tile);
    const bool ragged = (inputs | outputs) % WIDE_TILE != 0,
               hides_edges = problem->op != CG_OP_WEIGHT && is_matrix_product(problem, layer) &&
                             cg_min(inputs, outputs) >= MANY_CHANNELS;
    if (narrowest_side(problem->op, inputs, outputs) <= WIDE_TILE || (ragged && !hides_edges))
        result.operations *= NARROW_PENALTY;
    if (is_dilated(layer))
        result.operations *= problem->op == CG_OP_WEIGHT ? DILATED_WEIGHT_PENALTY : DILATED_PENALTY;
    if (problem->op == CG_OP_DATA && is_strided(layer))
        result.operations *= STRIDED_DATA_PENALTY;
    if (problem->op != CG_OP_WEIGHT)
        result.operations *= length_penalty(problem);
    if (problem->op != CG_OP_WEIGHT && problem->groups == 1 && cg_view_pixels(&problem->w) > 1)
        result.operations *= idle_penalty(problem, gpu) * border_penalty(problem);
    const bool by_sample = multiplies_by_sample(problem, layer);
    if (layer->dtype == CG_FLOAT32 && gpu->arch == HOPPER_ARCH)
        result.operations *= problem->op == CG_OP_WEIGHT ? TF32_WEIGHT_PENALTY
                                                         : (by_sample ? TF32_BY_SAMPLE_PENALTY : TF32_SHARE);
    if (by_sample && narrowest_side(problem->op, inputs, outputs) <= NARROW_TILE)
        result.bytes *= NARROW_PRODUCT_PENALTY;
    if (problem->op == CG_OP_WEIGHT && !by_sample && is_matrix_product(problem, layer))
        result.bytes *= ragged ? RAGGED_WEIGHT_BYTES : WEIGHT_PRODUCT_BYTES;
    if (problem->op != CG_OP_WEIGHT && is_matrix_product(problem, layer))
        result.bytes *= 1 + (PRODUCT_WRITE_WEIGHT - 1) * (double)cg_view_bytes(cg_problem_result(problem)) /
                                cg_problem_bytes(problem);
    if (!by_sample && is_matrix_product(problem, layer) &&
        cg_min(inputs, outputs) * cg_dtype_bytes(layer->dtype) < VECTOR_BYTES)
        result.bytes *= THIN_PRODUCT_PENALTY;
    if (problem->groups > 1 && cg_view_pixels(&problem->w) == 1)
        result.bytes *= GROUPED_PRODUCT_PENALTY;
    return result;
}

/* A stride beyond the filter leaves some of x unread. */
static double read_share(const cg_problem *problem) {
    double read = 1;
    for (int spatial = 0; spatial < CG_MAX_SPATIAL && problem->op != CG_OP_DATA; spatial++)
        read *= fmin(1, (double)problem->w.shape[CG_D + spatial] / (double)problem->stride[spatial]);
    return 1 - (1 - read) * (double)cg_view_bytes(&problem->x.view) / cg_problem_bytes(problem);
}

/* A weight gradient by sample writes and adds a partial for each, unless transposing is faster. */
static double copying_seconds(const cg_problem *problem, const cg_cudnn_layer *layer, const cg_gpu *gpu) {
    const bool half = cg_dtype_bytes(layer->dtype) == 2;
    const bool transposes_filter = half && problem->op != CG_OP_WEIGHT && cg_view_pixels(&problem->w) > 1;
    const double bytes = (half ? HALF_COPY_BYTES : COPY_BYTES) * cg_problem_bytes(problem) +
                         (transposes_filter ? FILTER_COPY_BYTES * (double)cg_view_bytes(&problem->w) : 0);
    const double transposing = COPY_SECONDS + bytes / gpu->bytes_per_second;
    if (problem->op != CG_OP_WEIGHT || !multiplies_by_sample(problem, layer))
        return copies(problem, layer, gpu) ? transposing : 0;
    const double partials = (double)problem->y.view.shape[CG_N] * (double)cg_view_count(&problem->w);
    return fmin(transposing, 2 * partials * sizeof(float) / gpu->bytes_per_second);
}

static double seconds(const cg_problem *problem, const cg_cudnn_layer *layer, const cg_gpu *gpu) {
    const double traffic = cg_problem_bytes(problem) / gpu->bytes_per_second;
    if (is_streamed_depthwise(problem, layer))
        return STREAMED_START_SECONDS + STREAMED_BYTES * traffic;
    const bool tensor_cores = uses_tensor_cores(problem, layer, gpu);
    const factors factor = !is_depthwise(problem) ? dense_factors(problem, layer, gpu)
                           : is_tuned_depthwise(problem, layer)
                               ? (factors){TUNED_DEPTHWISE_OPERATIONS, TUNED_DEPTHWISE_BYTES}
                               : (factors){GENERIC_DEPTHWISE_OPERATIONS, GENERIC_DEPTHWISE_BYTES};
    const bool half_rate = layer->dtype == (tensor_cores ? CG_FLOAT32 : CG_FLOAT64);
    const double rate =
        (tensor_cores ? gpu->tensor_share * gpu->tensor_peak : gpu->float32_flops) / (half_rate ? 2 : 1);
    const double math = fmax(factor.operations * cg_problem_flops(problem) / rate,
                             longest_sum_seconds(problem, layer)),
                 memory = factor.bytes * read_share(problem) * traffic;
    const double unhidden = is_matrix_product(problem, layer) ? PRODUCT_UNHIDDEN_SHARE : UNHIDDEN_SHARE;
    const double copying = copying_seconds(problem, layer, gpu);
    const bool plain_product = is_matrix_product(problem, layer) && layer->layout == CG_CHANNELS_LAST;
    const double total =
        (problem->op == CG_OP_WEIGHT ? (plain_product ? WEIGHT_PRODUCT_START_SECONDS : WEIGHT_START_SECONDS)
                                     : START_SECONDS) +
        copying + fmax(math, memory) + unhidden * fmin(math, memory);
    const bool wide_product = problem->op == CG_OP_WEIGHT && cg_dtype_bytes(layer->dtype) == 2 &&
                              layer->layout == CG_CHANNELS_LAST && cg_view_pixels(&problem->w) == 1 &&
                              problem->groups == 1 && cg_view_count(&problem->w) >= WIDE_PRODUCT_WEIGHTS;
    return total * (copies(problem, layer, gpu) ? COPYING_RELUCTANCE : 1) *
           (wide_product ? WIDE_PRODUCT_SHARE : 1);
}

/* The copy that its fast kernels make of a tensor that they cannot read in place. */
static int64_t copy_bytes(const cg_view *view, bool copied) {
    const int64_t pixel_bytes = view->shape[CG_C] * cg_dtype_bytes(view->dtype);
    if (!copied && pixel_bytes % VECTOR_BYTES == 0)
        return 0;
    return view->shape[CG_N] * cg_view_pixels(view) * cg_round_up(pixel_bytes, VECTOR_BYTES);
}

static bool has_small_planes(const cg_problem *problem) {
    return cg_view_has_small_planes(&problem->x.view) && cg_view_has_small_planes(&problem->y.view);
}

cg_estimate cg_cudnn_cost(const cg_problem *problem, const cg_cudnn_layer *layer, const cg_gpu *gpu,
                          size_t limit) {
    int64_t for_filter = BOOKKEEPING_BYTES, for_images = 0;
    if (problem->op == CG_OP_WEIGHT)
        for_filter +=
            cg_min(PARTIAL_SUMS * cg_view_count(&problem->w) * (int64_t)sizeof(float), PARTIAL_SUMS_BYTES);
    const bool copied = copies(problem, layer, gpu);
    if (copied || uses_tensor_cores(problem, layer, gpu)) {
        for_filter += copy_bytes(&problem->w, copied);
        for_images = copy_bytes(&problem->x.view, copied) + copy_bytes(&problem->y.view, copied);
    } else if (is_depthwise(problem) && problem->op == CG_OP_WEIGHT && cg_dtype_bytes(layer->dtype) == 2 &&
               !is_tuned_depthwise(problem, layer)) {
        for_images = DEPTHWISE_PADDING * (cg_view_bytes(&problem->x.view) + cg_view_bytes(&problem->y.view));
    }
    cg_estimate estimate = {seconds(problem, layer, gpu), (size_t)(for_filter + for_images)};
    estimate.transposes_slowly = copied && layer->layout == CG_CHANNELS_FIRST &&
                                 uses_tensor_cores(problem, layer, gpu) && has_small_planes(problem);

    /* Slicing shrinks only the images' share. Where that cannot help, a slow kernel needs no workspace. */
    if (estimate.workspace > limit && (size_t)(for_filter + SMALLEST_SLICE_BYTES) > limit)
        estimate = (cg_estimate){estimate.seconds * NO_WORKSPACE_PENALTY, 0};
    return estimate;
}

size_t cg_cudnn_split_workspace(const cg_problem *problem, const cg_cudnn_layer *layer, const cg_gpu *gpu) {
    enum { TILE_WEIGHTS = 128 * 128, LEAST_SPLIT_BYTES = 1024 * 1024 };
    static const double LEAST_FILL = 0.8;
    const double waves = (double)cg_view_count(&problem->w) / TILE_WEIGHTS / gpu->multiprocessors;
    if (problem->op != CG_OP_WEIGHT || cg_dtype_bytes(layer->dtype) != 2 || problem->groups > 1 ||
        waves <= 1 || waves >= LEAST_FILL * ceil(waves))
        return 0;
    const bool copied = copies(problem, layer, gpu);
    return (size_t)(copy_bytes(&problem->w, copied) + copy_bytes(&problem->x.view, copied) +
                    copy_bytes(&problem->y.view, copied) + LEAST_SPLIT_BYTES);
}
