/* Batch norm on the CPU engine, or with "cuda" on that one, against the reference on the same values in
 * float64. The Python tests hold the reference against PyTorch.
 *
 * Each trial draws its pass and options from its seed, and runs twice: on plain values, and with special ones
 * planted in some even channels. NORM_TRIALS=n adds n trials of random tensors. */
#include "../../src/norm/formulas.h"
#include "support/array.h"
#include "support/check.h"
#include "support/device.h"
#include "support/number.h"

enum { GUARD = 256, CPU_TRIALS = TRIALS(200) };
enum {
    INPUT,
    GRAD_OUTPUT,
    RESULT,
    IMAGES,
    WEIGHT = IMAGES,
    BIAS,
    RUNNING_MEAN,
    RUNNING_VAR,
    MEAN,
    INVSTD,
    VARIANCE,
    GRAD_WEIGHT,
    GRAD_BIAS,
    TENSORS
};

typedef struct form {
    cg_dtype dtype;
    int rank;
    int64_t shape[CG_MAX_RANK];
    int64_t layouts[IMAGES];
    bool backward, lazy;
    bool plain_passes; /* only those that share one compile: training, with every result */
} form;

/* One for each path through the CUDA kernels, as each costs a compile. */
static const form forms[] = {
    {CG_FLOAT32, 3, {9, 2, 8000}, {0}, .plain_passes = true},
    {CG_BFLOAT16, 4, {3, 7, 16, 16}, {0}, .backward = true, .plain_passes = true},
    {CG_FLOAT32, 2, {8400, 63}, {0}, .plain_passes = true},
    {CG_BFLOAT16, 4, {330, 8, 7, 7}, {0}, .plain_passes = true},
    {CG_FLOAT32, 4, {20, 8, 7, 7}, {0}, .backward = true, .plain_passes = true},
    {CG_FLOAT16, 2, {4400, 63}, {0}, .backward = true, .plain_passes = true},
    {CG_BFLOAT16, 2, {5400, 248}, {0}, .backward = true, .plain_passes = true},
    {CG_FLOAT64, 5, {3, 5, 4, 6, 7}, {LAYOUT_LAST | LAYOUT_SLICED, 0, LAYOUT_FLIPPED}, .plain_passes = true},
    {CG_FLOAT32, 4, {4, 8, 5, 8}, {LAYOUT_LAST, LAYOUT_LAST, LAYOUT_LAST}, true, true, true},
};

typedef struct trial {
    rng r;
    bool planted;
    form form;
    array arrays[TENSORS], scale, samples;
    double *expected[TENSORS];
    double *sizes; /* for each channel: grad_output's largest, or in a forward pass input's mean magnitude */
    cg_edits edits;
    cg_norm norm;
    int in_place; /* the operand that is also the result, or RESULT */
} trial;

static cg_tensor *tensor_of(cg_norm *norm, int which) {
    cg_tensor *const all[TENSORS] = {&norm->input,       &norm->grad_output, &norm->result,
                                     &norm->weight,      &norm->bias,        &norm->running_mean,
                                     &norm->running_var, &norm->mean,        &norm->invstd,
                                     &norm->variance,    &norm->grad_weight, &norm->grad_bias};
    return all[which];
}

static form draw_form(rng *r) {
    form f = {(cg_dtype)random_between(r, CG_FLOAT32, CG_FLOAT16), (int)random_between(r, 2, 5),
              .backward = percent(r, 60), .lazy = percent(r, 25)};
    const int64_t longest[] = {[2] = 3000, [3] = 150, [4] = 22, [5] = 9};
    for (int axis = 0; axis < f.rank; axis++)
        f.shape[axis] = (int64_t)random_log_uniform(r, 1, (double)longest[f.rank]) * (percent(r, 25) ? 4 : 1);
    f.shape[0] = percent(r, 3) ? 0 : f.shape[0] + 1;
    f.shape[1] = ONE_OF(r, 1, 2, 3, 8, 16, 17, 40, 72);
    const int64_t common = ONE_OF(r, 0, LAYOUT_LAST);
    for (int i = 0; i < IMAGES; i++)
        f.layouts[i] = percent(r, 75)
                           ? common
                           : ONE_OF(r, 0, LAYOUT_LAST, LAYOUT_SHUFFLED) |
                                 ONE_OF(r, 0, LAYOUT_SLICED, LAYOUT_PITCHED, LAYOUT_STEPPED, LAYOUT_FLIPPED,
                                        LAYOUT_OFFSET, i == RESULT ? 0 : LAYOUT_EXPANDED);
    return f;
}

/* ---- Special values ---- */

static int64_t pixels_of(const array *a) {
    int64_t pixels = 1;
    for (int axis = 2; axis < a->tensor.rank; axis++)
        pixels *= a->tensor.shape[axis];
    return pixels;
}

static int64_t values_per_channel(const array *a) {
    return a->tensor.rank == 1 ? 1 : a->tensor.shape[0] * pixels_of(a);
}

/* Where value i of a channel is in `values`. */
static int64_t place_of(const array *a, int64_t channel, int64_t i) {
    const int64_t pixels = pixels_of(a);
    return a->tensor.rank == 1 ? channel : (i / pixels * a->tensor.shape[1] + channel) * pixels + i % pixels;
}

static double huge_of(cg_dtype dtype) {
    return dtype == CG_FLOAT64 ? 0x1.8p300 : dtype == CG_FLOAT16 ? 0x1.8p15 : 0x1.8p127;
}

static void plant_extremes(trial *t, int64_t channel, rng *r) {
    const int which = (int)(percent(r, 60) ? ONE_OF(r, INPUT, t->form.backward ? GRAD_OUTPUT : INPUT)
                                           : random_between(r, WEIGHT, GRAD_BIAS));
    array *a = &t->arrays[which];
    const double huge = huge_of(a->tensor.dtype);
    const double extremes[] = {NAN, INFINITY, -INFINITY, huge, -huge, huge / 0x1p50, 0};
    const bool recovers = t->form.backward && t->norm.from_output && (which == WEIGHT || which == BIAS);
    for (int64_t left = random_between(r, 1, 3); left > 0; left--)
        a->values[place_of(a, channel, random_between(r, 0, values_per_channel(a) - 1))] =
            extremes[recovers ? 0 : random_between(r, 0, COUNT_OF(extremes) - 1)];
}

static void transform(array *a, int64_t channel, double scale, double shift) {
    for (int64_t i = 0; i < values_per_channel(a); i++)
        a->values[place_of(a, channel, i)] = a->values[place_of(a, channel, i)] * scale + shift;
}

/* Outliers in narrow noise: at the start, or just where the pivot is taken from in either layout. */
static void plant_outliers(array *x, int64_t channel, rng *r) {
    static const double shares[] = CG_PIVOT_SHARES;
    const double outlier = 100.3;
    const int64_t pixels = pixels_of(x), samples = x->tensor.shape[0];
    const bool at_start = percent(r, 25);
    transform(x, channel, 0.01, 0);
    for (size_t k = 0; k < COUNT_OF(shares); k++) {
        const double share = at_start ? 0 : shares[k];
        const int64_t by_axis =
            (int64_t)(share * (double)samples) * pixels + (int64_t)(share * (double)pixels);
        x->values[place_of(x, channel, by_axis)] = outlier;
        x->values[place_of(x, channel, (int64_t)(share * (double)(samples * pixels)))] = outlier;
    }
}

static void plant(trial *t, rng r) {
    array *x = &t->arrays[INPUT];
    for (int64_t left = x->count ? 3 : 0, c = 0; left > 0 && c < t->form.shape[1]; left--) {
        const int64_t kind = random_between(&r, 0, 9), values = values_per_channel(x);
        if (kind == 0 && t->form.dtype != CG_FLOAT16) { /* all squares overflow */
            transform(x, c, 0x1p100, 0);
            transform(&t->arrays[MEAN], c, 0x1p100, 0);
            transform(&t->arrays[INVSTD], c, t->arrays[INVSTD].tensor.dtype == CG_FLOAT16 ? 1 : 0x1p-100, 0);
        } else if (kind == 1) { /* a step, so that most blocks lie far from the pivot */
            for (int64_t i = 0; i < values; i++)
                x->values[place_of(x, c, i)] = x->values[place_of(x, c, i)] / 64 + (i < values / 3 ? 50 : 0);
        } else if (kind <= 4 && !t->form.backward) {
            plant_outliers(x, c, &r);
        } else {
            plant_extremes(t, c, &r);
        }
        c += 2 * random_between(&r, 1, t->form.shape[1] / 6 + 1);
    }
}

/* ---- A trial ---- */

static void draw_options(trial *t) {
    rng *r = &t->r;
    cg_norm *norm = &t->norm;
    const bool plain = t->form.plain_passes;
    *norm = (cg_norm)CG_NORM_INIT;
    norm->pass = (cg_norm_pass)(t->form.backward ? ONE_OF(r, CG_NORM_BACKWARD, CG_NORM_BACKWARD,
                                                          CG_NORM_BACKWARD_SUMS, CG_NORM_BACKWARD_APPLY)
                                                 : ONE_OF(r, CG_NORM_FORWARD, CG_NORM_FORWARD,
                                                          CG_NORM_STATISTICS, CG_NORM_APPLY));
    norm->training = percent(r, 70) || (plain && t->form.backward);
    norm->from_output = percent(r, 25);
    norm->count = (double)ONE_OF(r, 0, 1000);
    norm->threads = (int32_t)random_between(r, 1, 3);
    norm->workspace_limit = (size_t)ONE_OF(r, 0, 2000, 1 << 28, 1 << 28, 1 << 28);
    t->in_place = (int)ONE_OF(r, INPUT, t->form.backward ? GRAD_OUTPUT : RESULT, RESULT, RESULT);
    if (t->form.layouts[t->in_place] & LAYOUT_EXPANDED ||
        plain * t->form.layouts[RESULT] != plain * t->form.layouts[INPUT])
        t->in_place = RESULT;
}

static bool may_be_absent(const trial *t, int which) {
    if (which == WEIGHT || which == BIAS)
        return true;
    return t->norm.pass == CG_NORM_BACKWARD && !t->form.plain_passes &&
           (which == RESULT || which == GRAD_WEIGHT || which == GRAD_BIAS);
}

static void draw_tensors(trial *t) {
    const form *f = &t->form;
    for (int i = 0; i < TENSORS; i++) {
        array *a = &t->arrays[i];
        const cg_dtype own = f->dtype == CG_FLOAT64 || percent(&t->r, 20) ? f->dtype : CG_FLOAT32;
        *a = i < IMAGES ? array_create(f->dtype, f->rank, f->shape) : array_create(own, 1, &f->shape[1]);
        const double low = i == WEIGHT || i == RUNNING_VAR || i == INVSTD ? 0.5 : -1;
        for (int64_t k = 0; k < a->count; k++)
            a->values[k] = low + (2 - low) * random_unit(&t->r);
    }
    const rng for_planting = {random_bits(&t->r)};
    if (t->planted)
        plant(t, for_planting);
    for (int i = 0; i < TENSORS; i++) {
        array *a = &t->arrays[i];
        const int64_t layout = i < IMAGES ? f->layouts[i] : ONE_OF(&t->r, 0, LAYOUT_STEPPED);
        array_place(a, (placement){layout, i < IMAGES, GUARD, FILL_NAN}, &t->r);
        if (!may_be_absent(t, i) || percent(&t->r, 70))
            *tensor_of(&t->norm, i) = a->tensor;
    }
    if (t->norm.result.dtype != CG_ABSENT)
        t->norm.result = t->arrays[t->in_place].tensor;
}

/* Scales each channel, shifts, and keeps some samples and the last axis's odd positions. */
static void draw_edits(trial *t, double *dy) {
    const form *f = &t->form;
    const int64_t per_channel[CG_MAX_RANK] = {1, f->shape[1], 1, 1, 1};
    t->scale = array_create(CG_FLOAT32, f->rank, per_channel);
    t->samples = array_create(CG_BOOL, 1, f->shape);
    for (int64_t i = 0; i < t->scale.count; i++)
        t->scale.values[i] = (double)ONE_OF(&t->r, -2, 1, 4);
    for (int64_t i = 0; i < t->samples.count; i++)
        t->samples.values[i] = percent(&t->r, 70);
    array_place(&t->scale, (placement){0, 0, GUARD, FILL_NAN}, &t->r);
    array_place(&t->samples, (placement){0, 0, GUARD, FILL_NAN}, &t->r);
    t->edits = (cg_edits){
        sizeof t->edits, {.tensor = t->scale.tensor}, {0.5}, .samples = {.values = t->samples.tensor}};
    if (f->rank > 2)
        t->edits.window[f->rank - 3] = (cg_slice){1, f->shape[f->rank - 1], 2};
    t->norm.grad_output_edits = &t->edits;

    int64_t at[CG_MAX_RANK] = {0};
    for (int64_t i = 0; i < t->arrays[GRAD_OUTPUT].count; i++, next_index(&t->norm.grad_output, at)) {
        const double edited = dy[i] * t->scale.values[at[1]] + 0.5;
        const bool chosen = t->samples.values[at[0]] != 0 && (f->rank == 2 || at[f->rank - 1] % 2);
        dy[i] = chosen ? round_to(f->dtype, f->dtype == CG_FLOAT64 ? edited : (float)edited) : 0;
    }
}

/* Of a channel's finite values. */
static double largest(const array *a, const double *values, int64_t channel) {
    double size = 0;
    for (int64_t i = 0, count = values_per_channel(a); i < count; i++) {
        const double value = fabs(values[place_of(a, channel, i)]);
        size = isfinite(value) ? fmax(size, value) : size;
    }
    return size;
}

static double mean_size(const array *a, int64_t channel) {
    double size = 0;
    for (int64_t i = 0, count = values_per_channel(a); i < count; i++)
        size += fabs(a->values[place_of(a, channel, i)]) / (double)count;
    return size;
}

static void compute_expected(trial *t) {
    cg_norm wide = t->norm;
    wide.engine = CG_ENGINE_REFERENCE;
    for (int i = 0; i < TENSORS; i++) {
        const array *a = &t->arrays[i];
        t->expected[i] = allocate((size_t)a->count, sizeof(double));
        memcpy(t->expected[i], a->values, (size_t)a->count * sizeof(double));
        if (tensor_of(&wide, i)->dtype != CG_ABSENT)
            *tensor_of(&wide, i) = cg_dense_tensor(t->expected[i == RESULT ? t->in_place : i], CG_FLOAT64,
                                                   a->tensor.rank, a->tensor.shape);
    }
    const size_t bytes = (size_t)t->arrays[GRAD_OUTPUT].count * sizeof(double);
    double *dy = memcpy(allocate(bytes, 1), t->expected[GRAD_OUTPUT], bytes);
    if (t->form.lazy && t->form.backward)
        draw_edits(t, dy);
    wide.grad_output.data = dy;
    t->sizes = allocate((size_t)t->form.shape[1], sizeof(double));
    for (int64_t c = 0; c < t->form.shape[1]; c++)
        t->sizes[c] =
            t->form.backward ? largest(&t->arrays[GRAD_OUTPUT], dy, c) : mean_size(&t->arrays[INPUT], c);
    CHECK_OK(cg_norm_run(&wide, NULL));
    free(dy);
}

/* Of the terms that make up a channel's results, which may cancel. */
static double size_of_terms(const trial *t, int which, int64_t c) {
    const double values = (double)values_per_channel(&t->arrays[INPUT]);
    const double weight = t->norm.weight.dtype == CG_ABSENT ? 1 : t->expected[WEIGHT][c];
    double size = which == VARIANCE || which == INVSTD ? 0 : 1;
    if (t->form.backward && which >= GRAD_WEIGHT)
        size = sqrt(values) + t->sizes[c];
    else if (t->form.backward && which == t->in_place)
        size = t->sizes[c] * fabs(weight * t->expected[INVSTD][c]);
    else if (which == MEAN || which == RUNNING_MEAN)
        size += t->sizes[c];
    return fmax(isfinite(size) ? size : 0, largest(&t->arrays[which], t->expected[which], c));
}

/* Every tensor, so those that should stay as they are too. Adds the odd channels' bits to `digest`. */
static bool is_right(trial *t, int which, rng *digest) {
    array *a = &t->arrays[which];
    const cg_dtype dtype = a->tensor.dtype;
    bool right = array_fetch(a);
    for (int64_t c = 0; right && c < t->form.shape[1]; c++) {
        const double summing = (t->form.dtype == CG_FLOAT64 ? 0x1p-43 : 0x1p-18) * size_of_terms(t, which, c);
        for (int64_t i = 0, count = values_per_channel(a); right && i < count; i++) {
            const int64_t place = place_of(a, c, i);
            const double found = a->values[place], expected = t->expected[which][place];
            const double rounded = round_to(dtype, expected),
                         least = dtype == CG_FLOAT16 ? 0x1p-24 : 0x1p-126;
            right = isnan(expected)
                        ? isnan(found)
                        : found == rounded || (isfinite(rounded) &&
                                               fabs(found - expected) <=
                                                   unit_roundoff(dtype) * fabs(expected) + summing + least);
            if (!right)
                fprintf(stderr, "value %ld of channel %ld is %.9g, not %.9g\n", (long)i, (long)c, found,
                        expected);
            uint64_t bits = 0;
            memcpy(&bits, &found, c % 2 ? sizeof bits : 0);
            digest->state = random_bits(digest) ^ bits;
        }
    }
    return right;
}

static bool lend(size_t bytes, void **workspace, void *context) {
    const buffer *held = context;
    *workspace = held->memory + held->start;
    return (int64_t)bytes <= held->bytes - held->start;
}

/* Returns the plan that ran. */
static cg_norm_plan run_once(const form *given, uint64_t seed, cg_engine engine, bool planted, rng *digest) {
    trial t = {{seed}, planted};
    t.form = given ? *given : draw_form(&t.r);
    draw_options(&t);
    draw_tensors(&t);
    compute_expected(&t);

    cg_norm_plan plan;
    t.norm.engine = engine;
    CHECK_OK(cg_norm_prepare(&t.norm, &plan));
    CHECK(plan.engine == engine && plan.workspace <= t.norm.workspace_limit);
    const int64_t bytes = (int64_t)plan.workspace;
    buffer workspace = buffer_create(bytes, GUARD, 1, FILL_LARGE);
    buffer_upload(&workspace);
    int64_t batches = 0;
    t.norm.batches = device_allocate(sizeof batches);
    device_write(t.norm.batches, &batches, sizeof batches);
    CHECK_OK(seed % 2 ? cg_norm_perform(&t.norm, lend, &workspace, NULL)
                      : cg_norm_run_in(&t.norm, workspace.memory + workspace.start, plan.workspace, NULL));
    CHECK(device_wait() && buffer_is_intact(&workspace, 0, workspace.start) &&
          buffer_is_intact(&workspace, workspace.start + bytes, workspace.bytes));
    for (int i = 0; i < TENSORS; i++)
        if (!is_right(&t, i, digest))
            DIE("seed %lu, pass %d, %s: tensor %d is wrong", (unsigned long)seed, t.norm.pass, plan.kernel,
                i);
    device_read(&batches, t.norm.batches, sizeof batches);
    CHECK(batches == (t.norm.pass == CG_NORM_FORWARD && t.norm.training && t.norm.input.shape[1] > 0));

    device_free(t.norm.batches);
    buffer_destroy(&workspace);
    free(t.sizes);
    for (int i = 0; i < TENSORS; i++) {
        array_destroy(&t.arrays[i]);
        free(t.expected[i]);
    }
    if (t.norm.grad_output_edits) {
        array_destroy(&t.scale);
        array_destroy(&t.samples);
    }
    return plan;
}

static bool shares_channels(const form *given, uint64_t seed) {
    const form f = given ? *given : draw_form(&(rng){seed});
    return (f.layouts[INPUT] | f.layouts[GRAD_OUTPUT]) & LAYOUT_EXPANDED;
}

static cg_norm_plan run_trial(const form *given, uint64_t seed, cg_engine engine) {
    rng plain = {0}, planted = {0};
    run_once(given, seed, engine, false, &plain);
    const cg_norm_plan plan = run_once(given, seed, engine, true, &planted);
    if (plain.state != planted.state && !shares_channels(given, seed))
        DIE("seed %lu, %s: a special value changed another channel", (unsigned long)seed, plan.kernel);
    return plan;
}

/* ---- Single calls ---- */

static void expect_refusal(cg_status status, const char *message) {
    if (status != CG_INVALID_VALUE || !strstr(cg_last_error(), message))
        DIE("status %d with \"%s\", not \"%s\"", status, cg_last_error(), message);
}

/* Those that Python cannot make. */
static void check_wrong_calls(void) {
    enum { VALUES = 1 << 16 };
    static float x[VALUES];
    float mean = 0, variance = 0;
    cg_norm norm = CG_NORM_INIT;
    norm.pass = CG_NORM_STATISTICS;
    norm.input = cg_dense_tensor(NULL, CG_FLOAT32, 2, (int64_t[]){VALUES, 1});
    norm.mean = cg_dense_tensor(&mean, CG_FLOAT32, 1, (int64_t[]){1});
    expect_refusal(cg_norm_run(NULL, NULL), "norm is NULL");
    expect_refusal(cg_norm_run(&(cg_norm){0}, NULL), "CG_NORM_INIT");
    expect_refusal(cg_norm_prepare(&norm, NULL), "plan is NULL");
    expect_refusal(cg_norm_run(&norm, NULL), "variance is absent");
    norm.variance = cg_dense_tensor(&variance, CG_FLOAT32, 1, (int64_t[]){1});
    expect_refusal(cg_norm_run(&norm, NULL), "input has elements, but its data is NULL");
    norm.input.data = x;
    x[0] = VALUES;
    CHECK_OK(cg_norm_run(&norm, NULL));
    CHECK(mean == 1 && variance == x[0] - 1);
    expect_refusal(cg_norm_perform(&norm, NULL, NULL, NULL), "allocate is NULL");
    cg_norm older = norm;
    older.size = offsetof(cg_norm, batches);
    mean = 0;
    CHECK(cg_norm_run(&older, NULL) == CG_OK && mean == 1);
    norm.pass =
        (cg_norm_pass)(CG_NORM_BACKWARD_APPLY + 1); // NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange)
    expect_refusal(cg_norm_run(&norm, NULL), "no cg_norm_pass");
}

static array vector_of(cg_dtype dtype, int rank, const double *values, int64_t count) {
    array a = array_create(dtype, rank, (int64_t[]){count, 1});
    memcpy(a.values, values, (size_t)count * sizeof *values);
    array_place(&a, (placement){0, 0, GUARD, FILL_NAN}, &(rng){0});
    return a;
}

/* Gradients that an output cannot give are refused on the CPU, and are NaN on a GPU. */
static void check_lost_input(double weight, bool on_gpu) {
    const double untouched[] = {7, 7, 7};
    array all[] = {vector_of(CG_FLOAT32, 2, (double[]){1, 1, 1}, 3),
                   vector_of(CG_FLOAT32, 2, (double[]){0, 0, 1}, 3),
                   vector_of(CG_FLOAT32, 1, &weight, 1),
                   vector_of(CG_FLOAT32, 1, (double[]){1}, 1),
                   vector_of(CG_FLOAT32, 2, untouched, 3),
                   vector_of(CG_FLOAT32, 1, untouched, 1)};
    array *grad_input = &all[4], *grad_weight = &all[5];
    cg_norm norm = CG_NORM_INIT;
    norm.pass = CG_NORM_BACKWARD;
    norm.training = norm.from_output = true;
    norm.input = all[0].tensor;
    norm.grad_output = all[1].tensor;
    norm.weight = all[2].tensor;
    norm.bias = norm.invstd = all[3].tensor;
    norm.result = grad_input->tensor;
    norm.grad_weight = grad_weight->tensor;
    const cg_status status = cg_norm_run(&norm, NULL);
    CHECK(device_wait() && array_fetch(grad_input) && array_fetch(grad_weight));
    if (on_gpu) {
        CHECK(status == CG_OK && isnan(grad_weight->values[0]));
        CHECK(weight == 0 ? grad_input->values[0] == 0 : isnan(grad_input->values[0]));
    } else {
        expect_refusal(status, "pass input and mean in place of output");
        CHECK(grad_weight->values[0] == untouched[0] && grad_input->values[0] == untouched[0]);
    }
    for (size_t i = 0; i < COUNT_OF(all); i++)
        array_destroy(&all[i]);
}

int main(int argc, char **argv) {
    device_choose(argc, argv);
    const bool on_gpu = device_in_use().kind == CG_DEVICE_CUDA;
    const cg_engine engine = on_gpu ? CG_ENGINE_CUDA : CG_ENGINE_CPU;
    const uint64_t seeds = on_gpu ? 8 : 2; /* for each form */
    check_wrong_calls();
    check_lost_input(0, on_gpu);
    check_lost_input(1e-8, on_gpu);
    static const char *const paths[] = {"rows",       "columns",    "folded", "1 launch",
                                        "2 launches", "3 launches", "flat"};
    bool taken[COUNT_OF(paths)] = {0};
    for (uint64_t seed = 0; seed < COUNT_OF(forms) * seeds; seed++) {
        const cg_norm_plan plan = run_trial(&forms[seed / seeds], seed, engine);
        for (size_t i = 0; i < COUNT_OF(paths); i++)
            taken[i] = taken[i] || strstr(plan.kernel, paths[i]);
    }
    const bool known_card = on_gpu && getenv("CONVGRAD_EMULATED_MULTIPROCESSORS");
    for (size_t i = 0; known_card && i < COUNT_OF(paths); i++)
        if (!taken[i])
            DIE("no form reaches \"%s\"", paths[i]);

    static const char *const isas[] = {"portable", "avx2", "avx512"};
    const char *more = getenv("NORM_TRIALS");
    const uint64_t trials = (more ? strtoull(more, NULL, 10) : 0) + (on_gpu ? 0 : CPU_TRIALS);
    for (uint64_t seed = 0; seed < trials; seed++) {
        CHECK_OK(cg_override("isa", isas[seed % COUNT_OF(isas)]));
        run_trial(NULL, seed, engine);
    }
    return EXIT_SUCCESS;
}
