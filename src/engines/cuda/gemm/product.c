#include "engines/cuda/gemm/product.h"

#include "engines/cuda/device/edit.h"
#include "engines/cuda/device/epilogue.h"
#include "engines/cuda/device/exact.h"
#include "engines/cuda/device/index.h"
#include "norm/problem.h"

enum { MATRIX_RANK = 4, MOST_POSITIONS = 1 << 30, FIRST_ASYNC_ARCH = 80 };

/* The stride of the pixels, with the samples or without, as one axis; 0 if they have none. */
static int64_t merged_stride(const cg_view *view, bool samples) {
    static const int axes[] = {CG_W, CG_H, CG_D, CG_N};
    int64_t stride = 0, count = 1;
    for (int i = 0; i < CG_MAX_SPATIAL + samples; i++) {
        if (count == 1)
            stride = view->strides[axes[i]];
        else if (view->shape[axes[i]] > 1 && view->strides[axes[i]] != stride * count)
            return 0;
        count *= view->shape[axes[i]];
    }
    return stride;
}

/* Whether each pixel of y meets the first of a cell of x, and those cells make up x. */
static bool has_cells(const cg_problem *problem) {
    bool has = cg_view_pixels(&problem->w) == 1;
    for (int s = 0; s < CG_MAX_SPATIAL; s++)
        has = has && problem->pad[s] == 0 &&
              cg_ceil_div(problem->x.view.shape[CG_D + s], problem->stride[s]) ==
                  problem->y.view.shape[CG_D + s];
    return has;
}

static bool is_pointwise(const cg_problem *problem) {
    return has_cells(problem) && cg_view_pixels(&problem->x.view) == cg_view_pixels(&problem->y.view);
}

static cg_mapped_tensor image_of(const cg_view *view, int64_t groups, bool first) {
    const int64_t channels = view->shape[CG_C] / groups, pixels = cg_view_pixels(view),
                  *strides = view->strides;
    if (first)
        return (cg_mapped_tensor){
            view->data,
            view->dtype,
            view->alignment,
            MATRIX_RANK,
            {pixels, channels, groups, view->shape[CG_N]},
            {merged_stride(view, false), strides[CG_C], channels * strides[CG_C], strides[CG_N]}};
    return (cg_mapped_tensor){view->data,
                              view->dtype,
                              view->alignment,
                              MATRIX_RANK,
                              {channels, pixels * view->shape[CG_N], groups, 1},
                              {strides[CG_C], merged_stride(view, true), channels}};
}

/* The gradient of x is a convolution of y's with the taps reversed. */
static gemm_window window_of(const cg_problem *problem, int spatial) {
    const int64_t reach = cg_problem_reach(problem, spatial) - 1, pad = problem->pad[spatial];
    const int32_t dilation = reach ? (int32_t)problem->dilation[spatial] : 0;
    if (problem->op == CG_OP_DATA)
        return (gemm_window){.first = (int32_t)(pad - reach), 1, (int32_t)reach, -dilation};
    return (gemm_window){.first = (int32_t)-pad, (int32_t)problem->stride[spatial], 0, dilation};
}

static const cg_view *ungathered(const cg_problem *problem) {
    return problem->op == CG_OP_DATA ? &problem->x.view : &problem->y.view;
}

/* The image whose pixels are an axis of the product. */
static const cg_view *grid_of(const cg_gemm_product *product) {
    return product->spread ? &product->problem->y.view : ungathered(product->problem);
}

/* Leaves it without a rank if the copy engine cannot gather it. */
static cg_mapped_tensor gathered_image_of(const cg_problem *problem, const cg_view *view) {
    const cg_view *other = ungathered(problem);
    const bool flat = view->shape[CG_D] == 1 && other->shape[CG_D] == 1 && problem->w.shape[CG_D] == 1 &&
                      problem->pad[0] == 0;
    cg_mapped_tensor self = {view->data,          view->dtype,           view->alignment, CG_AXES - flat,
                             {view->shape[CG_C]}, {view->strides[CG_C]}, .im2col = true};
    self.shape[self.rank - 1] = view->shape[CG_N];
    self.strides[self.rank - 1] = view->strides[CG_N];
    for (int i = 0; i < self.rank - 2; i++) {
        const int spatial = CG_MAX_SPATIAL - 1 - i;
        if (cg_max(cg_problem_reach(problem, spatial) - 1,
                   cg_max(cg_abs(problem->pad[spatial]), problem->stride[spatial])) >
                cg_tensor_map_reach(&self) ||
            (problem->op == CG_OP_DATA && problem->stride[spatial] > 1))
            return (cg_mapped_tensor){0};
        const gemm_window window = window_of(problem, spatial);
        self.shape[1 + i] = view->shape[CG_D + spatial];
        self.strides[1 + i] = view->strides[CG_D + spatial];
        self.first[i] = window.first;
        self.step[i] = window.step;
        self.last[i] = window.first + (other->shape[CG_D + spatial] - 1) * window.step;
    }
    return self;
}

/* Its lines run along x's channels, or along y's. */
static cg_mapped_tensor weights_of(const cg_view *w, int64_t groups, bool along_y) {
    const int64_t shape[] = {w->shape[CG_C], w->shape[CG_N] / groups},
                  strides[] = {w->strides[CG_C], w->strides[CG_N]};
    return (cg_mapped_tensor){
        w->data,
        w->dtype,
        w->alignment,
        MATRIX_RANK,
        {shape[along_y], shape[!along_y], groups, cg_view_pixels(w)},
        {strides[along_y], strides[!along_y], shape[1] * strides[1], merged_stride(w, false)}};
}

static void find_weights(cg_gemm_product *self, void *workspace) {
    const cg_problem *problem = self->problem;
    const cg_view *w = &problem->w;
    const bool data = problem->op == CG_OP_DATA, along_y = data && w->dtype == CG_FLOAT32;
    self->b = (cg_gemm_matrix){weights_of(w, problem->groups, along_y), data && !along_y};
    if (cg_tensor_map_serves(&self->b.tensor))
        return;
    const int64_t shape[CG_AXES] = {w->shape[along_y], w->shape[!along_y], w->shape[CG_D], w->shape[CG_H],
                                    w->shape[CG_W]};
    const cg_view dense = cg_view_dense(workspace, w->dtype, shape, CG_CHANNELS_LAST);
    self->repacked = dense;
    memcpy(self->repacked.shape, w->shape, sizeof w->shape);
    self->repacked.strides[CG_N] = dense.strides[along_y];
    self->repacked.strides[CG_C] = dense.strides[!along_y];
    self->b.tensor = weights_of(&self->repacked, problem->groups, along_y);
}

static bool has_suitable_types(const cg_problem *problem) {
    const cg_dtype dtype = cg_problem_dtype(problem), result = cg_problem_result(problem)->dtype;
    return (cg_dtype_bytes(dtype) == 2 || problem->allow_tf32) && (result == dtype || result == CG_FLOAT32);
}

/* Gradient sums count on zeros beyond the result's edge, where a bias would leave none. */
static bool has_suitable_late_steps(const cg_problem *problem) {
    const cg_epilogue *epilogue = &problem->epilogue;
    const cg_view *image = cg_problem_image(problem);
    return !cg_problem_late_steps(problem) ||
           (image->dtype == cg_problem_dtype(problem) && cg_late_images_follow(&epilogue->late, image) &&
            (epilogue->late.sums != CG_EPILOGUE_GRADIENT_SUMS || epilogue->bias.dtype == CG_ABSENT) &&
            !(epilogue->late.group && cg_problem_fuses_x(problem)));
}

/* Only the copy engine brings what late steps and a fused gradient read. */
static bool suits_card(const cg_problem *problem) {
    const cg_gpu *gpu = cg_gpu_get(problem->device.index);
    return gpu->has_wgmma ||
           (gpu->arch >= FIRST_ASYNC_ARCH && !cg_problem_late_steps(problem) && !cg_problem_fuses_x(problem));
}

static bool is_of_the_kind(const cg_problem *problem) {
    const int64_t packet = CG_MAX_ALIGNMENT / cg_dtype_bytes(cg_problem_dtype(problem));
    return suits_card(problem) && problem->op <= CG_OP_WEIGHT && !problem->per_sample &&
           !cg_problem_is_compact(problem) && !cg_problem_fuses_bias(problem) &&
           has_suitable_types(problem) && has_suitable_late_steps(problem) &&
           (problem->op == CG_OP_WEIGHT || !problem->accumulate) && problem->w.shape[CG_C] % packet == 0 &&
           problem->w.shape[CG_N] / problem->groups % packet == 0;
}

/* The gradient of x takes the place of D. */
static bool add_fused_gradient(cg_gemm_product *self) {
    const cg_problem *problem = self->problem;
    self->d = (cg_gemm_matrix){image_of(&problem->fused.x, problem->groups, false)};
    self->filters = weights_of(&problem->fused.filters, problem->groups, false);
    self->needs_partials = true;
    return !self->swapped && self->a.transposed && !self->b.tensor.im2col &&
           problem->fused.x.dtype == self->a.tensor.dtype && cg_tensor_map_serves(&self->d.tensor) &&
           cg_tensor_map_serves(&self->filters);
}

/* Positions are numbered in 32 bits, padding included. */
static bool is_short(cg_gemm_extent extent) {
    return extent.batches * (extent.length + GEMM_LINE_BYTES) < MOST_POSITIONS;
}

/* x's gradient, for rows that are spread over it. It has no rank if they cannot be. */
static cg_mapped_tensor cells_of(const cg_problem *problem) {
    static const int axes[] = {CG_C, CG_W, CG_H, CG_D, CG_N};
    const cg_view *x = &problem->x.view;
    cg_mapped_tensor self = {x->data, x->dtype, x->alignment, CG_AXES};
    bool serves = problem->epilogue.bias.dtype == CG_ABSENT && !cg_problem_late_steps(problem);
    for (int i = 0; i < CG_AXES; i++) {
        self.shape[i] = x->shape[axes[i]];
        self.strides[i] = x->strides[axes[i]];
        serves = serves && self.shape[i] < MOST_POSITIONS;
    }
    return serves ? self : (cg_mapped_tensor){0};
}

static bool find_product(const cg_problem *problem, bool swapped, void *workspace, cg_gemm_product *product) {
    const bool data = problem->op == CG_OP_DATA, pointwise = is_pointwise(problem),
               spread = data && !pointwise && has_cells(problem);
    const cg_view *source = data ? &problem->y.view : &problem->x.view, *other = ungathered(problem);
    const bool first = pointwise && source->strides[CG_C] != 1;
    const int64_t groups = problem->groups, samples = other->shape[CG_N];
    const cg_gemm_extent pixels = {first ? samples : 1,
                                   cg_view_pixels(spread ? source : other) * (first ? 1 : samples)};
    const cg_gemm_extent taps = {cg_view_pixels(&problem->w), source->shape[CG_C] / groups},
                         channels = {1, other->shape[CG_C] / groups};
    cg_mapped_tensor read = image_of(source, groups, first);
    const cg_mapped_tensor plain = spread ? cells_of(problem) : image_of(other, groups, first);
    if (!spread && (!pointwise || (!first && !cg_tensor_map_serves(&read))))
        read = gathered_image_of(problem, source);
    const bool is_mapped = cg_tensor_map_serves(&plain),
               may_be_summed = problem->op != CG_OP_WEIGHT && !spread;
    if (read.rank == 0 || plain.rank == 0 || !cg_tensor_map_serves(&read) || !(is_mapped || may_be_summed) ||
        !is_short(pixels) || !is_short(taps) || !is_short(channels))
        return false;

    if (problem->op != CG_OP_WEIGHT) {
        *product = (cg_gemm_product){
            problem, pixels, channels, taps, {read, first}, .d = {plain, first}, .spread = spread};
        product->needs_partials = !is_mapped;
        find_weights(product, workspace);
        return !swapped && cg_tensor_map_serves(&product->b.tensor);
    }
    *product = (cg_gemm_product){problem,
                                 swapped ? taps : channels,
                                 swapped ? channels : taps,
                                 pixels,
                                 {swapped ? read : plain, !first},
                                 {swapped ? plain : read, !first},
                                 {weights_of(&problem->w, groups, false), swapped},
                                 .swapped = swapped};
    product->needs_partials = problem->accumulate || !cg_tensor_map_serves(&product->d.tensor);
    return (first || source->dtype != CG_FLOAT32) &&
           (!cg_problem_fuses_x(problem) || add_fused_gradient(product));
}

/* An edit would change the zeros that stand for padding, and those on which gradient sums count. */
static bool has_suitable_edits(const cg_gemm_product *product) {
    const cg_problem *problem = product->problem;
    const cg_operand *left = cg_gemm_left(product);
    if (problem->op == CG_OP_WEIGHT && !cg_operand_is_plain(product->swapped ? &problem->y : &problem->x))
        return false;
    for (int i = 0; i < CG_LINEAR_COEFFICIENTS; i++)
        if (left->coefficients[i].kind == CG_COEFFICIENT_ARRAY && left->view.shape[CG_N] > 1 &&
            left->coefficients[i].array.strides[CG_N] != 0)
            return false;
    return cg_operand_is_plain(left) || (!product->a.tensor.im2col && !cg_problem_fuses_x(problem) &&
                                         problem->epilogue.late.sums != CG_EPILOGUE_GRADIENT_SUMS);
}

/* A subtile must be pixels by channels, of the image as it lies in memory. */
static bool has_suitable_prologue(const cg_gemm_product *product) {
    const cg_problem *problem = product->problem;
    return !problem->prologue.images ||
           (cg_gemm_engine_stores(product) && problem->groups == 1 && !product->a.tensor.im2col &&
            product->a.transposed == (problem->op == CG_OP_WEIGHT) &&
            product->needs_partials == cg_problem_fuses_x(problem));
}

bool cg_gemm_product_of(const cg_problem *problem, bool swapped, void *workspace, cg_gemm_product *product) {
    return is_of_the_kind(problem) && find_product(problem, swapped, workspace, product) &&
           has_suitable_edits(product) && has_suitable_prologue(product);
}

bool cg_gemm_make_nominal(cg_gemm_product *product, cg_problem *problem) {
    enum {
        NOMINAL_LENGTH = 2048,
        NOMINAL_BATCH = 16,
        SHORT_LENGTH = 256,
        MOST_SHORT = 1024,
        MOST_EXACT = 64
    };
    const cg_view *real = grid_of(product);
    const int64_t pixels = cg_view_pixels(real), width = real->shape[CG_W];
    const bool sequence = pixels > 1 && cg_problem_is_sequence(product->problem),
               large = cg_max(real->shape[CG_H], width) > MOST_EXACT;
    int64_t samples = cg_power_of_two_above(real->shape[CG_N]),
            length = large ? cg_power_of_two_above(pixels) : pixels;
    if (sequence) {
        const bool few = real->shape[CG_N] * pixels <= MOST_SHORT;
        samples = few ? 1 : NOMINAL_BATCH;
        length = few ? SHORT_LENGTH : NOMINAL_LENGTH;
    }

    *problem = *product->problem;
    product->problem = problem;
    cg_view *const images[] = {&problem->x.view, &problem->y.view};
    for (size_t i = 0; i < CG_COUNT_OF(images); i++) {
        int64_t *shape = images[i]->shape;
        shape[CG_W] = cg_ceil_div(cg_view_pixels(images[i]) * length, pixels);
        shape[CG_D] = shape[CG_H] = 1;
        shape[CG_N] = samples;
    }
    const bool weight = problem->op == CG_OP_WEIGHT, first = product->a.transposed != weight;
    *(weight ? &product->terms : &product->rows) =
        first ? (cg_gemm_extent){samples, length} : (cg_gemm_extent){1, samples * length};
    if (sequence && first) /* most lengths start their lines off the cache's */
        product->a.tensor.strides[1] = (weight ? &product->b : &product->d)->tensor.strides[1] = length + 1;
    return samples != real->shape[CG_N] || length != pixels;
}

static gemm_axis axis_of(const cg_gemm_product *product, cg_gemm_extent extent) {
    const int64_t padded = extent.batches > 1 ? cg_round_up(extent.length, cg_gemm_line(product)) : INT32_MAX;
    return (gemm_axis){cg_divisor_of(padded), (int32_t)extent.batches, (int32_t)extent.length};
}

static cg_late_vector vector_of(const cg_norm_problem *norm, cg_norm_vector which) {
    const cg_vector *vector = &norm->vectors[which];
    return (cg_late_vector){vector->data, vector->stride, .type = (int32_t)vector->dtype};
}

static gemm_prologue prologue_of(const cg_gemm_product *product) {
    const cg_problem *problem = product->problem;
    const cg_norm_problem *norm = problem->prologue.norm;
    const cg_mapped_tensor *a = &product->a.tensor;
    return (gemm_prologue){norm->x.data,
                           norm->backward ? norm->dy.view.data : norm->residual.data,
                           a->data,
                           a->strides[1],
                           (int32_t)a->shape[1],
                           (int32_t)a->shape[0],
                           vector_of(norm, CG_MEANS),
                           vector_of(norm, CG_INVSTDS),
                           vector_of(norm, CG_WEIGHTS),
                           vector_of(norm, CG_BIASES),
                           vector_of(norm, CG_WEIGHT_SUMS),
                           vector_of(norm, CG_BIAS_SUMS),
                           -1 / norm->count,
                           (float)norm->slope,
                           cg_gemm_overwrites(problem)};
}

void cg_gemm_describe(const cg_gemm_product *product, gemm_args *args) {
    const cg_problem *problem = product->problem;
    args->rows = axis_of(product, product->rows);
    args->columns = axis_of(product, product->columns);
    args->terms = axis_of(product, product->terms);
    args->groups = cg_divisor_of(problem->groups);
    args->group_channels =
        (int32_t)(problem->op == CG_OP_WEIGHT ? problem->w.shape[CG_C] : product->terms.length);
    for (int s = 0; s < CG_MAX_SPATIAL; s++) {
        gemm_window *window = &args->windows[CG_MAX_SPATIAL - 1 - s];
        *window = window_of(problem, s);
        if (product->spread)
            window->step = (int32_t)cg_min(problem->stride[s], problem->x.view.shape[CG_D + s]);
        window->pixels = cg_divisor_of(grid_of(product)->shape[CG_D + s]);
        window->taps = args->taps[s] = cg_divisor_of(problem->w.shape[CG_D + s]);
    }
    args->edit = cg_edit_args_of(cg_gemm_left(product));
    if (problem->prologue.images)
        args->prologue = prologue_of(product);
    args->epilogue = cg_epilogue_args_of(&problem->epilogue);
    args->swapped = product->swapped;
    args->accumulate = problem->accumulate;
    args->result = cg_problem_result(problem)->data;
    memcpy(args->result_strides, cg_problem_result(problem)->strides, sizeof args->result_strides);
    cg_exact_of(problem, &args->exact);
}
