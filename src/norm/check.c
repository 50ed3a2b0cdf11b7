#include "norm/check.h"

#include <inttypes.h>
#include <math.h>

#include "base/abi.h"
#include "base/error.h"
#include "base/integer.h"
#include "tensor/edits.h"
#include "tensor/overlap.h"
#include "tensor/packing_job.h"

enum { LEADING_AXES = 2, EDIT_TENSORS = 4 };

/* What a pass does with a tensor. Without NEEDED it may be absent. */
enum { READ = 1, WRITTEN = 2, NEEDED = 4, NEEDS = READ | NEEDED };

static const cg_operand_names dy_names = CG_OPERAND_NAMES("grad_output");

typedef struct argument {
    const cg_tensor *tensor;
    const char *name;
    bool written;
} argument;

typedef struct checker {
    const cg_norm *norm;
    cg_site *site;
    cg_norm_problem *problem;
    argument used[CG_NORM_IMAGES + EDIT_TENSORS + CG_NORM_VECTORS + CG_SAVED +
                  1]; /* the first sets shape and type */
    int count;
    cg_edits edits;           /* for cg_current_edits */
    cg_tensor outline, codes; /* of a packed input */
} checker;

static bool is_present(const cg_tensor *tensor) { return tensor->dtype != CG_ABSENT; }

static bool is_training(const cg_norm *norm) { return norm->training || norm->groups; }

static bool is_backward(const cg_norm *norm) {
    return norm->pass == CG_NORM_BACKWARD || norm->pass >= CG_NORM_BACKWARD_SUMS;
}

_Static_assert((int)CG_HARDSWISH == CG_ACT_HARDSWISH, "the two lists of activations differ");

static cg_status check_kind(const cg_norm *norm) {
    CG_TRY(cg_activation_check(norm->activation, norm->negative_slope));
    if (norm->groups < 0)
        return CG_FAIL(CG_INVALID_VALUE, "groups is %" PRId64 ", but must be at least 0", norm->groups);
    if (norm->groups && norm->pass > CG_NORM_BACKWARD)
        return CG_FAIL(CG_INVALID_VALUE, "groups is set, but only batch norm has stages");
    if (norm->groups && (is_present(&norm->running_mean) || is_present(&norm->running_var)))
        return CG_FAIL(CG_INVALID_VALUE, "groups is set, but only batch norm has running statistics");
    if (norm->per_sample && !norm->groups)
        return CG_FAIL(CG_INVALID_VALUE,
                       "per_sample is set, but the samples of a batch norm are not independent");
    if (norm->from_output && is_backward(norm) &&
        (norm->groups || norm->activation || is_present(&norm->residual)))
        return CG_FAIL(CG_INVALID_VALUE,
                       "only a batch norm with no activation and no residual can work from its "
                       "output; pass input and mean in place of output");
    return CG_OK;
}

static cg_status check_options(const cg_norm *norm) {
    if ((unsigned)norm->pass > CG_NORM_BACKWARD_APPLY)
        return CG_FAIL(CG_INVALID_VALUE, "pass is %d, which is no cg_norm_pass", (int)norm->pass);
    if ((unsigned)norm->engine > CG_ENGINE_CUDNN)
        return CG_FAIL(CG_INVALID_VALUE, "engine is %d, which is no cg_engine", (int)norm->engine);
    if (norm->threads < 0)
        return CG_FAIL(CG_INVALID_VALUE, "threads is %d, but must be at least 0", norm->threads);
    if (norm->pass == CG_NORM_FORWARD && !(isfinite(norm->eps) && norm->eps >= 0))
        return CG_FAIL(CG_INVALID_VALUE, "eps is %g, but must be finite and at least 0", norm->eps);
    if (norm->pass == CG_NORM_FORWARD && is_training(norm) && norm->eps == 0)
        return CG_FAIL(CG_INVALID_VALUE, "eps is 0, but must be positive in training");
    if (norm->pass == CG_NORM_FORWARD && !isfinite(norm->momentum))
        return CG_FAIL(CG_INVALID_VALUE, "momentum is %g, but must be finite", norm->momentum);
    if (norm->pass == CG_NORM_BACKWARD_APPLY && !(isfinite(norm->count) && norm->count >= 0))
        return CG_FAIL(CG_INVALID_VALUE, "count is %g, but must be finite and at least 0", norm->count);
    return check_kind(norm);
}

/* ---- What each pass uses ---- */

typedef struct uses {
    int input, result, vectors[CG_NORM_VECTORS];
    int residual, grad_residual;
} uses;

static uses forward_uses(const cg_norm *norm, cg_norm_problem *problem) {
    if (norm->pass == CG_NORM_STATISTICS) {
        problem->sums = true;
        return (uses){NEEDS, 0, {[CG_MEANS] = WRITTEN | NEEDED, [CG_VARIANCES] = WRITTEN | NEEDED}};
    }
    uses use = {NEEDS, WRITTEN | NEEDED, {[CG_WEIGHTS] = READ, [CG_BIASES] = READ}, .residual = READ};
    problem->activation = (int)norm->activation;
    use.vectors[CG_MEANS] = use.vectors[CG_INVSTDS] = norm->pass == CG_NORM_APPLY ? NEEDS : WRITTEN;
    if (norm->pass == CG_NORM_FORWARD) {
        problem->sums = is_training(norm);
        use.vectors[CG_RUNNING_MEANS] = use.vectors[CG_RUNNING_VARS] = problem->sums ? WRITTEN : NEEDS;
        if (problem->sums && !norm->saving && is_present(&norm->mean) && is_present(&norm->invstd))
            use.result = WRITTEN;
    }
    return use;
}

static uses backward_uses(const cg_norm *norm, cg_norm_problem *problem) {
    const bool given = norm->pass == CG_NORM_BACKWARD_APPLY;
    const bool maps = given || (norm->pass == CG_NORM_BACKWARD && is_present(&norm->result));
    problem->from_output = norm->from_output;
    problem->training = given || (maps && is_training(norm));
    problem->sums =
        !given && (problem->training || is_present(&norm->grad_weight) || is_present(&norm->grad_bias));
    problem->activation = (int)norm->activation;
    const bool xhat = problem->training || problem->activation || is_present(&norm->grad_weight);
    const bool from_input = xhat && !norm->from_output;
    return (uses){xhat ? NEEDS : READ,
                  maps ? WRITTEN | NEEDED : 0,
                  {[CG_WEIGHTS] = READ,
                   [CG_BIASES] = norm->from_output || problem->activation ? READ : 0,
                   [CG_MEANS] = from_input ? NEEDS : 0,
                   [CG_INVSTDS] = from_input || maps ? NEEDS : 0,
                   [CG_WEIGHT_SUMS] = given ? NEEDS : WRITTEN,
                   [CG_BIAS_SUMS] = given ? NEEDS : WRITTEN},
                  .residual = READ,
                  .grad_residual = norm->pass == CG_NORM_BACKWARD_SUMS ? 0 : WRITTEN};
}

/* ---- Tensors ---- */

static bool is_used(const cg_tensor *tensor, int use) { return use & NEEDED || (use && is_present(tensor)); }

static cg_status check_floats(checker *self, const cg_tensor *tensor, const char *name, int use) {
    CG_TRY((use & WRITTEN ? cg_tensor_check_result : cg_tensor_check_floats)(tensor, name, self->site));
    self->site->result = NULL; /* check_overlaps allows more */
    self->used[self->count++] = (argument){tensor, name, use & WRITTEN};
    return CG_OK;
}

static cg_status check_image(checker *self, const cg_tensor *tensor, const char *name, int use,
                             cg_view *view) {
    if (!is_used(tensor, use))
        return CG_OK;
    CG_TRY(check_floats(self, tensor, name, use));
    const argument *first = &self->used[0];
    if (!cg_tensors_have_one_shape(tensor, first->tensor))
        return CG_FAIL(CG_INVALID_VALUE, "%s has shape %s, but %s has shape %s; they must agree", name,
                       cg_shape_text(tensor->rank, tensor->shape).text, first->name,
                       cg_shape_text(first->tensor->rank, first->tensor->shape).text);
    if (tensor->rank < LEADING_AXES || tensor->rank > CG_AXES)
        return CG_FAIL(CG_INVALID_VALUE, "%s has shape %s, but needs batch, channels and 0 to 3 spatial axes",
                       name, cg_shape_text(tensor->rank, tensor->shape).text);
    *view = cg_tensor_view(tensor, true);
    return CG_OK;
}

/* The first of each side of the norm sets that side's type. */
static cg_status check_types(checker *self) {
    const cg_norm *norm = self->norm;
    const argument *firsts[2] = {0};
    for (const argument *each = self->used; each < self->used + self->count; each++) {
        const bool inner = each->tensor == &norm->input || each->tensor == &self->outline ||
                           (each->tensor == &norm->result && self->problem->backward);
        const argument *first = firsts[inner] = firsts[inner] ? firsts[inner] : each;
        if (each->tensor->dtype != first->tensor->dtype)
            return CG_FAIL(CG_INVALID_TYPE, "%s is %s, but %s is %s; they must have one type", each->name,
                           cg_dtype_name(each->tensor->dtype), first->name,
                           cg_dtype_name(first->tensor->dtype));
    }
    const argument *inner = firsts[1] ? firsts[1] : self->used, *outer = firsts[0] ? firsts[0] : self->used;
    const cg_dtype dtype = self->problem->dtype = inner->tensor->dtype;
    self->problem->outer = outer->tensor->dtype;
    if (self->problem->outer != dtype &&
        (self->problem->outer != cg_dtype_of_sums(dtype) || self->problem->from_output))
        return CG_FAIL(CG_INVALID_TYPE, "%s is %s, but %s is %s; they must have one type%s", outer->name,
                       cg_dtype_name(self->problem->outer), inner->name, cg_dtype_name(dtype),
                       cg_dtype_bytes(dtype) == 2 && !self->problem->from_output ? ", or the first be float32"
                                                                                 : "");
    return CG_OK;
}

static cg_status check_edits(checker *self) {
    const cg_edits *edits = self->norm->grad_output_edits;
    CG_TRY(cg_current_edits(&edits, &self->edits));
    CG_TRY(cg_operand_from(&self->norm->grad_output, edits, true, &dy_names, self->site, &self->problem->dy));
    if (self->problem->dy.storage)
        return CG_FAIL(CG_UNSUPPORTED,
                       "grad_output is held in codes, which a norm does not read; build it first");
    const argument parts[EDIT_TENSORS] = {{&edits->scale.tensor, dy_names.scale},
                                          {&edits->shift.tensor, dy_names.shift},
                                          {&edits->channels.values, dy_names.channels},
                                          {&edits->samples.values, dy_names.samples}};
    for (int i = 0; i < EDIT_TENSORS; i++)
        if (is_present(parts[i].tensor))
            self->used[self->count++] = parts[i];
    return CG_OK;
}

/* Its outline stands for it where shapes and types are compared, and its codes where memory is. */
static cg_status check_packed_input(checker *self, int use) {
    const cg_norm *norm = self->norm;
    if (!self->problem->backward || norm->from_output || norm->input_storage < CG_PACKED_8 ||
        norm->input_storage > CG_PACKED_2)
        return CG_FAIL(CG_INVALID_VALUE,
                       "input_storage is %" PRId64
                       ", but only a backward pass's input may be held in codes, and those must be packed",
                       norm->input_storage);
    cg_site *site = self->site;
    self->outline = norm->input;
    self->outline.data = NULL;
    CG_TRY(check_image(self, &self->outline, "input", use | NEEDED, &self->problem->x));
    const cg_edits edits = {sizeof edits, .storage = (cg_storage)norm->input_storage};
    self->codes = cg_operand_memory(&norm->input, &edits);
    self->problem->packed = (cg_packing){CG_UNPACK};
    CG_TRY(cg_packing_of_codes(&self->outline, "input", edits.storage, &self->codes, site,
                               &self->problem->packed));
    site->unbound =
        norm->input.data ? NULL : site->unbound; /* it is the first, and the outline has no data */
    return CG_OK;
}

static cg_status check_images(checker *self, const uses *use) {
    const cg_norm *norm = self->norm;
    cg_norm_problem *problem = self->problem;
    const char *name = problem->from_output ? "output" : "input";
    CG_TRY(norm->input_storage ? check_packed_input(self, use->input)
                               : check_image(self, &norm->input, name, use->input, &problem->x));
    CG_TRY(check_image(self, &norm->grad_output, dy_names.tensor, problem->backward ? NEEDS : 0,
                       &problem->dy.view));
    CG_TRY(check_image(self, &norm->result, norm->result_is_scratch ? "scratch" : "out", use->result,
                       &problem->result));
    CG_TRY(check_image(self, &norm->residual, "residual", use->residual, &problem->residual));
    CG_TRY(check_image(self, &norm->grad_residual, "grad_residual", use->grad_residual,
                       &problem->grad_residual));
    CG_TRY(check_types(self));
    if (norm->input_storage)
        self->used[self->count++] = (argument){&self->codes, "input"};
    if (problem->backward && !problem->activation)
        problem->residual = (cg_view){0};
    memcpy(problem->shape, (problem->backward ? &problem->dy.view : &problem->x)->shape,
           sizeof problem->shape);
    if (!(use->input & NEEDED))
        problem->x = (cg_view){0};
    if (!(use->input & NEEDED) || problem->packed.count == 0)
        problem->packed.storage = CG_STORED_PLAIN;
    return problem->backward && norm->grad_output_edits ? check_edits(self) : CG_OK;
}

static cg_status check_groups(const checker *self) {
    const int64_t groups = self->norm->groups, channels = self->problem->shape[CG_C];
    if (groups && channels % groups != 0)
        return CG_FAIL(CG_INVALID_VALUE,
                       "%s has %" PRId64 " channels, which cannot be divided into %" PRId64 " groups",
                       self->used[0].name, channels, groups);
    self->problem->group = groups ? cg_max(channels / groups, 1) : 0;
    return CG_OK;
}

/* One that has values for each sample. */
static cg_status check_table(checker *self, const argument *table, bool by_group, cg_vector *vector) {
    const cg_tensor *tensor = table->tensor;
    const int64_t *shape = self->problem->shape, columns = by_group ? self->norm->groups : shape[CG_C];
    if (tensor->rank != 2 || tensor->shape[0] != shape[CG_N] || tensor->shape[1] != columns)
        return CG_FAIL(CG_INVALID_VALUE,
                       "%s has shape %s, but must have shape [%" PRId64 ", %" PRId64
                       "]: one value for each sample and %s of %s",
                       table->name, cg_shape_text(tensor->rank, tensor->shape).text, shape[CG_N], columns,
                       by_group ? "group" : "channel", self->used[0].name);
    *vector = (cg_vector){tensor->data, columns > 1 ? tensor->strides[1] : 0,
                          shape[CG_N] > 1 ? tensor->strides[0] : 0, tensor->dtype};
    return CG_OK;
}

static cg_status check_vectors(checker *self, const uses *use) {
    const cg_norm *norm = self->norm;
    const argument vectors[CG_NORM_VECTORS] = {[CG_WEIGHTS] = {&norm->weight, "weight"},
                                               [CG_BIASES] = {&norm->bias, "bias"},
                                               [CG_RUNNING_MEANS] = {&norm->running_mean, "running_mean"},
                                               [CG_RUNNING_VARS] = {&norm->running_var, "running_var"},
                                               [CG_MEANS] = {&norm->mean, "mean"},
                                               [CG_INVSTDS] = {&norm->invstd, "invstd"},
                                               [CG_VARIANCES] = {&norm->variance, "variance"},
                                               [CG_WEIGHT_SUMS] = {&norm->grad_weight, "grad_weight"},
                                               [CG_BIAS_SUMS] = {&norm->grad_bias, "grad_bias"}};
    const int64_t channels = self->problem->shape[CG_C];
    for (int i = 0; i < CG_NORM_VECTORS; i++) {
        const cg_tensor *tensor = vectors[i].tensor;
        if (!is_used(tensor, use->vectors[i]))
            continue;
        CG_TRY(check_floats(self, tensor, vectors[i].name, use->vectors[i]));
        const bool by_group = norm->groups && (i == CG_MEANS || i == CG_INVSTDS);
        if (by_group || (norm->per_sample && i >= CG_WEIGHT_SUMS)) {
            CG_TRY(check_table(self, &vectors[i], by_group, &self->problem->vectors[i]));
            continue;
        }
        if (tensor->rank != 1 || tensor->shape[0] != channels)
            return CG_FAIL(CG_INVALID_VALUE,
                           "%s has shape %s, but must have shape [%" PRId64
                           "]: one value for each channel of %s",
                           vectors[i].name, cg_shape_text(tensor->rank, tensor->shape).text, channels,
                           self->used[0].name);
        self->problem->vectors[i] =
            (cg_vector){tensor->data, channels > 1 ? tensor->strides[0] : 0, 0, tensor->dtype};
    }
    return CG_OK;
}

static cg_status check_saving(checker *self, cg_packing jobs[CG_SAVED]) {
    const cg_norm *norm = self->norm;
    const cg_saving *saving = norm->saving;
    if (norm->pass != CG_NORM_FORWARD || !saving)
        return CG_OK;
    const argument codes[CG_SAVED] = {{&saving->input, "the saved input", true},
                                      {&saving->result, "the saved result", true},
                                      {&saving->mask, "the saved mask", true}};
    for (int i = 0; i < CG_SAVED; i++) {
        const cg_tensor *values = i == CG_SAVED_INPUT ? &norm->input : &norm->result;
        const char *name = i == CG_SAVED_INPUT ? "input" : "out";
        jobs[i] = (cg_packing){i == CG_SAVED_MASK ? CG_SAVE_MASK : CG_PACK,
                               .number = norm->activation == CG_RELU6 ? 6 : NAN};
        if (!is_present(codes[i].tensor))
            continue;
        CG_TRY(i == CG_SAVED_MASK ? cg_packing_of_mask(values, name, codes[i].tensor, self->site, &jobs[i])
                                  : cg_packing_of_codes(values, name, saving->storage, codes[i].tensor,
                                                        self->site, &jobs[i]));
        CG_TRY(cg_packing_take_seed(i == CG_SAVED_INPUT ? saving->seed : saving->seed ^ INT64_MIN,
                                    &saving->seed_tensor, self->site, &jobs[i]));
        self->used[self->count++] = codes[i];
    }
    self->problem->saved = jobs;
    return CG_OK;
}

/* ---- The call as a whole ---- */

static cg_status check_running(const cg_norm *norm) {
    const bool mean = is_present(&norm->running_mean), var = is_present(&norm->running_var);
    if (!is_training(norm) && !(mean && var))
        return CG_FAIL(CG_INVALID_VALUE, "%s is absent, but without training it is what normalises input",
                       mean ? "running_var" : "running_mean");
    if (mean != var)
        return CG_FAIL(CG_INVALID_VALUE,
                       "only one of running_mean and running_var is given; give both or neither");
    return CG_OK;
}

static bool is_in_place(const checker *self, const cg_tensor *written, const cg_tensor *other) {
    const cg_norm *norm = self->norm;
    bool same = written == &norm->result && (other == &norm->input || other == &norm->grad_output) &&
                written->data == other->data;
    for (int axis = 0; same && axis < written->rank; axis++)
        same = written->shape[axis] == 1 || written->strides[axis] == other->strides[axis];
    return same;
}

/* No byte of the tensor is further than this from `data`. */
static int64_t reach_of(const cg_tensor *tensor) {
    int64_t elements = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        elements += tensor->shape[axis] > 1 ? (tensor->shape[axis] - 1) * cg_abs(tensor->strides[axis]) : 0;
    return elements * cg_dtype_bytes(tensor->dtype);
}

/* There are dozens of pairs, so those that lie far apart are spared the exact test. */
static cg_status check_overlaps(const checker *self) {
    int64_t reaches[CG_COUNT_OF(self->used)];
    for (int i = 0; i < self->count; i++)
        reaches[i] = reach_of(self->used[i].tensor);
    for (int i = 0; i < self->count; i++) {
        const argument *a = &self->used[i];
        for (int j = 0; a->written && j < self->count; j++) {
            const argument *b = &self->used[j];
            const int64_t distance = (int64_t)((uintptr_t)a->tensor->data - (uintptr_t)b->tensor->data);
            const bool near = distance < reaches[i] + reaches[j] && distance > -reaches[i] - reaches[j];
            if (near && (!b->written || j < i) && !is_in_place(self, a->tensor, b->tensor) &&
                cg_tensors_overlap(a->tensor, b->tensor))
                return CG_FAIL(
                    CG_INVALID_VALUE, "%s overlaps %s in memory, but must have memory of its own%s", a->name,
                    b->name,
                    a->tensor == &self->norm->result && j < i ? ", or be the very same elements" : "");
        }
    }
    return CG_OK;
}

static cg_precision precision_of(cg_dtype dtype) {
    static const cg_precision precisions[] = {[CG_FLOAT32] = {0x1p-126, 0x1p12},
                                              [CG_FLOAT64] = {0x1p-1022, 0x1p26},
                                              [CG_BFLOAT16] = {0x1p-126, 0x1p4},
                                              [CG_FLOAT16] = {0x1p-14, 0x1p6}};
    return precisions[dtype];
}

cg_status cg_norm_check(const cg_norm *norm, cg_site *site, cg_packing saved[CG_SAVED],
                        cg_norm_problem *problem) {
    CG_TRY(check_options(norm));
    const cg_norm_pass pass = norm->pass;
    *site = (cg_site){0};
    *problem = (cg_norm_problem){.per_sample = norm->per_sample,
                                 .slope = norm->negative_slope,
                                 .backward = is_backward(norm),
                                 .momentum = norm->momentum,
                                 .eps = norm->eps};
    checker self = {norm, site, problem};
    const uses use = problem->backward ? backward_uses(norm, problem) : forward_uses(norm, problem);
    CG_TRY(check_images(&self, &use));
    CG_TRY(check_groups(&self));
    if (pass == CG_NORM_FORWARD)
        CG_TRY(check_running(norm));
    CG_TRY(check_vectors(&self, &use));
    CG_TRY(check_saving(&self, saved));
    CG_TRY(check_overlaps(&self));

    const int64_t values = cg_norm_values(problem);
    if (pass == CG_NORM_FORWARD && norm->training && !norm->groups && values == 1)
        return CG_FAIL(CG_INVALID_VALUE,
                       "input has shape %s, but training needs more than 1 value per channel for a variance",
                       cg_shape_text(norm->input.rank, norm->input.shape).text);
    problem->count = pass == CG_NORM_BACKWARD_APPLY && norm->count > 0
                         ? norm->count
                         : (double)cg_max(values * cg_max(problem->group, 1), 1);
    problem->precision = precision_of(problem->dtype);
    problem->queue.device = site->device;
    return CG_OK;
}

cg_status cg_norm_check_output(const cg_norm_problem *problem) {
    if (!problem->from_output || problem->x.dtype == CG_ABSENT)
        return CG_OK;
    const bool sums_xhat = problem->sums && cg_norm_has(problem, CG_WEIGHT_SUMS);
    for (int64_t c = 0; c < problem->shape[CG_C]; c++) {
        const double weight = cg_norm_load(problem, CG_WEIGHTS, c, 1),
                     bias = cg_norm_load(problem, CG_BIASES, c, 0);
        if (cg_output_loses_xhat(weight, bias, problem->precision) && (sums_xhat || weight != 0))
            return CG_FAIL(CG_INVALID_VALUE,
                           "channel %" PRId64
                           " has weight %g and bias %g, so a %s output keeps too little of "
                           "the input to give its gradients; pass input and mean in place of output",
                           c, weight, bias, cg_dtype_name(problem->dtype));
    }
    return CG_OK;
}
