/* Group norm, and every norm with an activation or a residual, on the CPU engine or with "cuda" on that one,
 * against the reference in float64. All values are small multiples of a power of two, so that a backward pass
 * finds the activation's input exactly, and often on a kink. NORM_TRIALS=n adds n trials of random forms,
 * from NORM_SEED on. */
#include "support/array.h"
#include "support/check.h"
#include "support/device.h"
#include "support/number.h"

enum { GUARD = 256, CPU_TRIALS = TRIALS(250), SEEDS_PER_FORM = 6 };
enum { INPUT, GRAD_OUTPUT, RESIDUAL, RESULT, GRAD_RESIDUAL, IMAGES };
enum { WEIGHT = IMAGES, BIAS, MEAN, INVSTD, GRAD_WEIGHT, GRAD_BIAS, TENSORS };

typedef struct form {
    cg_dtype dtype;
    int rank;
    int64_t shape[CG_MAX_RANK];
    int64_t groups;
    cg_activation activation;
    int64_t layout;
    bool backward, residual, wide, lazy;
    bool any_call; /* else only those that share one compile */
    bool unmapped; /* a forward pass gives its statistics alone */
} form;

static const form forms[] = {
    {CG_BFLOAT16, 4, {3, 12, 8, 9}, 4, CG_SILU, .wide = true},
    {CG_BFLOAT16, 4, {2, 150, 4, 6}, 2, CG_SILU, .backward = true, .wide = true},
    {CG_FLOAT32, 3, {1, 4, 60000}, 2, CG_LEAKY_RELU},
    {CG_FLOAT32, 3, {1, 4, 30000}, 2, CG_RELU, .backward = true},
    {CG_FLOAT16, 3, {2, 16, 3000}, 16, CG_HARDSWISH, LAYOUT_LAST, .residual = true},
    {CG_FLOAT32, 3, {2, 48, 40}, 8, CG_GELU, LAYOUT_LAST, true, true},
    {CG_FLOAT32, 3, {1, 128, 2600}, 2, CG_NO_ACTIVATION, LAYOUT_LAST, true},
    {CG_FLOAT64, 4, {3, 6, 5, 7}, 3, CG_RELU6, LAYOUT_SLICED, true, .lazy = true},
    {CG_BFLOAT16, 4, {40, 8, 7, 7}, 0, CG_RELU, 0, true, true},
    {CG_FLOAT32, 3, {1, 4, 60000}, 2, CG_LEAKY_RELU, .unmapped = true},
    {CG_FLOAT16, 3, {2, 16, 30}, 4, CG_NO_ACTIVATION, LAYOUT_LAST, .unmapped = true},
};

typedef struct trial {
    rng r;
    form form;
    array arrays[TENSORS], samples;
    double *expected[TENSORS];
    cg_edits edits;
    cg_norm norm;
    int in_place; /* the operand that is also the result, or RESULT */
} trial;

static cg_tensor *tensor_of(cg_norm *norm, int which) {
    cg_tensor *const all[TENSORS] = {&norm->input,         &norm->grad_output, &norm->residual, &norm->result,
                                     &norm->grad_residual, &norm->weight,      &norm->bias,     &norm->mean,
                                     &norm->invstd,        &norm->grad_weight, &norm->grad_bias};
    return all[which];
}

static form draw_form(rng *r) {
    form f = {(cg_dtype)random_between(r, CG_FLOAT32, CG_FLOAT16),
              (int)random_between(r, 2, 5),
              .activation = (cg_activation)random_between(r, CG_NO_ACTIVATION, CG_HARDSWISH),
              .backward = percent(r, 60),
              .residual = percent(r, 30),
              .lazy = percent(r, 20),
              .any_call = true};
    const int64_t longest[] = {[2] = 1, [3] = 3000, [4] = 40, [5] = 10};
    for (int axis = 2; axis < f.rank; axis++)
        f.shape[axis] = (int64_t)random_log_uniform(r, 1, (double)longest[f.rank]) * (percent(r, 25) ? 4 : 1);
    f.groups = ONE_OF(r, 1, 2, 3, 8);
    f.shape[1] = f.groups * ONE_OF(r, 1, 1, 2, 5, 8, f.rank == 2 ? 700 : 12);
    f.groups = percent(r, 25) ? 0 : f.groups;
    f.shape[0] = percent(r, 3) ? 0 : random_between(r, f.groups ? 1 : 2, 4);
    f.wide = f.dtype >= CG_BFLOAT16 && percent(r, 30);
    f.layout = ONE_OF(r, 0, LAYOUT_LAST);
    f.unmapped = !f.backward && percent(r, 20);
    return f;
}

static array create(const trial *t, int which) {
    const form *f = &t->form;
    const bool inner = which == INPUT || (which == RESULT && f->backward);
    if (which < IMAGES)
        return array_create(f->wide && !inner ? CG_FLOAT32 : f->dtype, f->rank, f->shape);
    const cg_dtype dtype = f->dtype == CG_FLOAT64 ? CG_FLOAT64 : CG_FLOAT32;
    if (f->groups && (which == MEAN || which == INVSTD))
        return array_create(dtype, 2, (int64_t[]){f->shape[0], f->groups});
    return t->norm.per_sample && which >= GRAD_WEIGHT ? array_create(dtype, 2, f->shape)
                                                      : array_create(dtype, 1, &f->shape[1]);
}

/* Special values in the first set, and an offset that makes sums about zero cancel. */
static void plant(trial *t) {
    array *a = &t->arrays[ONE_OF(&t->r, INPUT, INPUT, t->form.backward ? GRAD_OUTPUT : INPUT, WEIGHT)];
    const double huge = a->tensor.dtype == CG_FLOAT16 ? 0x1p15 : 0x1p100,
                 specials[] = {NAN, INFINITY, -huge, huge};
    array *x = &t->arrays[INPUT];
    if (percent(&t->r, 30) && !t->form.backward)
        for (int64_t i = 0; i < x->count; i++)
            x->values[i] += 12;
    else if (a->count > 0)
        a->values[0] = specials[random_between(&t->r, 0, COUNT_OF(specials) - 1)];
}

static bool is_given(trial *t, int which) {
    const form *f = &t->form;
    if (which == RESIDUAL || which == GRAD_RESIDUAL)
        return f->residual && (which == RESIDUAL || (f->backward && (!f->any_call || percent(&t->r, 80))));
    if (which == RESULT && f->unmapped)
        return false;
    if (which == GRAD_OUTPUT || which >= GRAD_WEIGHT)
        return f->backward && (which == GRAD_OUTPUT || percent(&t->r, 80));
    return which == WEIGHT || which == BIAS || (which == RESULT && f->backward && f->any_call)
               ? percent(&t->r, 80)
               : true;
}

static void draw_call(trial *t) {
    const form *f = &t->form;
    rng *r = &t->r;
    cg_norm *norm = &t->norm;
    *norm = (cg_norm)CG_NORM_INIT;
    norm->pass = f->backward ? CG_NORM_BACKWARD : CG_NORM_FORWARD;
    norm->training = !f->backward || !f->any_call || percent(r, 70);
    norm->groups = f->groups;
    norm->per_sample = f->groups && f->backward && percent(r, 30);
    norm->activation = f->activation;
    norm->negative_slope = 0.25;
    norm->threads = (int32_t)random_between(r, 1, 3);
    norm->workspace_limit = (size_t)ONE_OF(r, 0, 2000, 1 << 28, 1 << 28, 1 << 28);
    for (int i = 0; i < TENSORS; i++) {
        array *a = &t->arrays[i];
        *a = create(t, i);
        for (int64_t k = 0; k < a->count; k++)
            a->values[k] =
                i == INVSTD ? (double)ONE_OF(r, 1, 2, 4) / 2 : (double)random_between(r, -16, 16) / 8;
    }
    if (percent(r, 50))
        plant(t);
    for (int i = 0; i < TENSORS; i++) {
        int64_t layout = i < IMAGES ? f->layout : ONE_OF(r, 0, LAYOUT_STEPPED);
        if (f->any_call && i < IMAGES && percent(r, 10))
            layout = ONE_OF(r, 0, LAYOUT_LAST, LAYOUT_SHUFFLED) |
                     ONE_OF(r, LAYOUT_SLICED, LAYOUT_STEPPED, LAYOUT_FLIPPED, LAYOUT_OFFSET);
        array_place(&t->arrays[i], (placement){layout, i < IMAGES, GUARD, FILL_NAN}, r);
        if (is_given(t, i))
            *tensor_of(norm, i) = t->arrays[i].tensor;
    }
    t->in_place = f->wide || norm->result.dtype == CG_ABSENT
                      ? RESULT
                      : (int)ONE_OF(r, INPUT, f->backward ? GRAD_OUTPUT : RESULT, RESULT);
    if (norm->result.dtype != CG_ABSENT)
        norm->result = t->arrays[t->in_place].tensor;
}

/* Scales grad_output, and keeps some samples. */
static void draw_edits(trial *t, double *dy) {
    t->samples = array_create(CG_BOOL, 1, t->form.shape);
    for (int64_t i = 0; i < t->samples.count; i++)
        t->samples.values[i] = percent(&t->r, 70);
    array_place(&t->samples, (placement){0, 0, GUARD, FILL_NAN}, &t->r);
    t->edits = (cg_edits){sizeof t->edits, {-0.5}, .samples = {.values = t->samples.tensor}};
    t->norm.grad_output_edits = &t->edits;
    const int64_t count = t->arrays[GRAD_OUTPUT].count;
    for (int64_t i = 0; i < count; i++)
        dy[i] = t->samples.values[i / (count / t->samples.count)] != 0 ? dy[i] * -0.5 : 0;
}

static double *copy_of(const array *a) {
    return memcpy(allocate((size_t)a->count, sizeof(double)), a->values, (size_t)a->count * sizeof(double));
}

static void compute_expected(trial *t) {
    cg_norm wide = t->norm;
    wide.engine = CG_ENGINE_REFERENCE;
    for (int i = 0; i < TENSORS; i++) {
        const cg_tensor *own = &t->arrays[i].tensor;
        t->expected[i] = copy_of(&t->arrays[i]);
        if (tensor_of(&wide, i)->dtype != CG_ABSENT)
            *tensor_of(&wide, i) = cg_dense_tensor(t->expected[i == RESULT ? t->in_place : i], CG_FLOAT64,
                                                   own->rank, own->shape);
    }
    double *dy = wide.grad_output.data = copy_of(&t->arrays[GRAD_OUTPUT]);
    if (t->form.lazy && t->form.backward)
        draw_edits(t, dy);
    CHECK_OK(cg_norm_run(&wide, NULL));
    free(dy);
}

static double largest_finite(const double *values, int64_t count) {
    double size = 1;
    for (int64_t i = 0; i < count; i++)
        size = isfinite(values[i]) ? fmax(size, fabs(values[i])) : size;
    return size;
}

/* Of the terms of an element, which may cancel. A huge value in the first channel reaches only the first set.
 */
static double size_of_terms(const trial *t, int which, bool in_first_set) {
    const double values = (double)t->arrays[INPUT].count / (double)t->form.shape[1];
    double size = which >= GRAD_WEIGHT ? 8 * sqrt(values) : 16;
    for (int i = 0; in_first_set && i <= WEIGHT; i++)
        size *= i == RESULT || i == GRAD_RESIDUAL || t->arrays[i].count == 0
                    ? 1
                    : largest_finite(t->arrays[i].values, 1);
    return size;
}

static bool is_right(trial *t, int which, const double sizes[2]) {
    array *a = &t->arrays[which];
    const cg_dtype dtype = a->tensor.dtype;
    const form *f = &t->form;
    const int64_t group = which == MEAN || which == INVSTD || !f->groups ? 1 : f->shape[1] / f->groups;
    const int64_t pixels = which < IMAGES && a->count ? a->count / f->shape[0] / f->shape[1] : 1;
    bool right = array_fetch(a);
    for (int64_t i = 0; right && i < a->count; i++) {
        const double found = a->values[i], expected = t->expected[which][i],
                     rounded = round_to(dtype, expected);
        const double size = sizes[i / pixels % f->shape[1] < group] + fabs(expected);
        const double slack =
            unit_roundoff(dtype) * fabs(expected) + (f->dtype == CG_FLOAT64 ? 0x1p-42 : 0x1p-19) * size;
        right = isnan(expected) ? isnan(found)
                                : found == rounded || (isfinite(rounded) && fabs(found - expected) <= slack);
        if (!right)
            fprintf(stderr, "value %ld is %.9g, not %.9g\n", (long)i, found, expected);
    }
    return right;
}

/* Returns the plan that ran. */
static cg_norm_plan run_trial(const form *given, uint64_t seed, cg_engine engine) {
    trial t = {{seed}};
    t.form = given ? *given : draw_form(&t.r);
    draw_call(&t);
    compute_expected(&t);
    double sizes[TENSORS][2];
    for (int i = 0; i < TENSORS; i++)
        for (int first = 0; first < 2; first++)
            sizes[i][first] = size_of_terms(&t, i, first);

    cg_norm_plan plan;
    t.norm.engine = engine;
    CHECK_OK(cg_norm_prepare(&t.norm, &plan));
    CHECK(plan.engine == engine && plan.workspace <= t.norm.workspace_limit);
    const int64_t bytes = (int64_t)plan.workspace;
    buffer workspace = buffer_create(bytes, GUARD, 1, FILL_LARGE);
    buffer_upload(&workspace);
    CHECK_OK(cg_norm_run_in(&t.norm, workspace.memory + workspace.start, plan.workspace, NULL));
    CHECK(device_wait() && buffer_is_intact(&workspace, 0, workspace.start) &&
          buffer_is_intact(&workspace, workspace.start + bytes, workspace.bytes));
    for (int i = 0; i < TENSORS; i++) {
        if (!is_right(&t, i, sizes[i]))
            DIE("seed %lu, pass %d, activation %d, %ld groups, %s: tensor %d is wrong", (unsigned long)seed,
                t.norm.pass, t.form.activation, (long)t.form.groups, plan.kernel, i);
        array_destroy(&t.arrays[i]);
        free(t.expected[i]);
    }
    buffer_destroy(&workspace);
    if (t.norm.grad_output_edits)
        array_destroy(&t.samples);
    return plan;
}

int main(int argc, char **argv) {
    device_choose(argc, argv);
    const bool on_gpu = device_in_use().kind == CG_DEVICE_CUDA;
    const cg_engine engine = on_gpu ? CG_ENGINE_CUDA : CG_ENGINE_CPU;
    static const char *const paths[] = {"sets",     "rows",       "columns",   "folded",
                                        "1 launch", "2 launches", "3 launches"};
    bool taken[COUNT_OF(paths)] = {0};
    for (uint64_t seed = 0; seed < COUNT_OF(forms) * SEEDS_PER_FORM; seed++) {
        const cg_norm_plan plan = run_trial(&forms[seed / SEEDS_PER_FORM], seed, engine);
        for (size_t i = 0; i < COUNT_OF(paths); i++)
            taken[i] = taken[i] || strstr(plan.kernel, paths[i]);
    }
    for (size_t i = 0; on_gpu && getenv("CONVGRAD_EMULATED_MULTIPROCESSORS") && i < COUNT_OF(paths); i++)
        if (!taken[i])
            DIE("no form reaches \"%s\"", paths[i]);

    static const char *const isas[] = {"portable", "avx2", "avx512"};
    const char *more = getenv("NORM_TRIALS"), *start = getenv("NORM_SEED");
    const uint64_t first = start ? strtoull(start, NULL, 10) : 0;
    const uint64_t trials = (more ? strtoull(more, NULL, 10) : 0) + (on_gpu ? 0 : CPU_TRIALS);
    for (uint64_t seed = first; seed < first + trials; seed++) {
        CHECK_OK(cg_override("isa", isas[seed % COUNT_OF(isas)]));
        run_trial(NULL, seed, engine);
    }
    return EXIT_SUCCESS;
}
