/* A convolution's residual and relu_output, and the norm that reads its result, against plain loops.
 *
 *     test_conv_norm [cuda [random cases]] */
#include "support/array.h"
#include "support/check.h"
#include "support/device.h"
#include "support/number.h"

enum { DEFAULT_CASES = 4, GUARD = 4096 };
enum {
    SKIP = 1,
    RELU = 2,
    RELU_IS_INPUT = 4,
    WITH_WEIGHT = 8,
    ONLY_SUMS = 16,
    FIRST = 32,
    FAR = 64,
    BROKEN = 128,
    EDITED = 256
};

typedef struct chain_case {
    bool backward;
    cg_dtype dtype;
    int64_t samples, channels, others, size, taps, groups; /* `channels` are the norm's */
    unsigned flags;
    cg_activation activation;
    const char *variant;
    int64_t halved; /* 1 for a stride of 2 */
} chain_case;

/* The kinds of relu_output take turns. */
static bool is_rebuilt(const chain_case *t) { return t->channels % 3 == 1; }

enum { SOURCE, FILTERS, IMAGE, PLAIN, RESIDUAL, OUTPUT, NORM_INPUT, NORM_RESULT, GRAD_FILTERS, IMAGES };
enum { GAIN = IMAGES, SHIFT, MEAN, INVSTD, FIRST_SUM, SECOND_SUM, ARRAYS };

typedef struct chain {
    chain_case t;
    array of[ARRAYS];
    cg_conv convs[2];
    cg_norm norm;
    buffer workspace;
} chain;

static int64_t pixels_of(const chain_case *t) { return t->size * t->size; }

static int64_t source_size(const chain_case *t) {
    return t->backward ? (t->size + t->halved) >> t->halved : t->size << t->halved;
}

/* Small integers, so that every kernel's convolution is exact. */
static void fill(const chain_case *t, int which, array *a, rng *r) {
    for (int64_t i = 0; i < a->count; i++) {
        const bool sparse = which == FILTERS && a->count / t->channels > 64 && percent(r, 80);
        a->values[i] = sparse ? 0 : (double)random_between(r, -2, 2);
        if (which == INVSTD || which == GAIN)
            a->values[i] = (double)random_between(r, 1, 6) / 4;
        if (which == SHIFT)
            a->values[i] += 1.0 / 32; /* no activation's input lies on a kink */
        if (which == RESIDUAL && t->flags & FAR)
            a->values[i] += t->dtype == CG_FLOAT32 ? 1e5 : 200;
    }
    if (which == RESIDUAL && t->flags & FAR)
        a->values[0] = 0;
    if (which == RESIDUAL && t->flags & BROKEN) {
        a->values[1] = NAN;
        a->values[pixels_of(t) + 2] = t->dtype == CG_FLOAT16 ? INFINITY : 0x1p100;
    }
}

static void create_arrays(chain *c, rng *r) {
    const chain_case *t = &c->t;
    const int64_t outputs = t->backward ? t->others : t->channels,
                  inputs = t->backward ? t->channels : t->others;
    const int64_t filters[] = {outputs, inputs / t->groups, t->taps, t->taps};
    for (int i = 0; i < ARRAYS; i++) {
        const int64_t size = i == SOURCE ? source_size(t) : t->size;
        const int64_t image[] = {t->samples, i == SOURCE ? t->others : t->channels, size, size};
        c->of[i] = i >= IMAGES
                       ? array_create(CG_FLOAT32, 1, &t->channels)
                       : array_create(t->dtype, 4, i == FILTERS || i == GRAD_FILTERS ? filters : image);
        fill(t, i, &c->of[i], r);
        array_place(&c->of[i],
                    (placement){t->flags & FIRST || i >= IMAGES ? 0 : LAYOUT_LAST, 1, GUARD, FILL_NAN}, r);
    }
}

static cg_conv plain_conv(const chain *c) {
    const chain_case *t = &c->t;
    cg_conv conv = CG_CONV_INIT;
    conv.pass = t->backward ? CG_GRAD_INPUT : CG_FORWARD;
    conv.input = c->of[t->backward ? OUTPUT : SOURCE].tensor;
    conv.grad_output = c->of[SOURCE].tensor;
    conv.weight = c->of[FILTERS].tensor;
    conv.result = c->of[PLAIN].tensor;
    conv.groups = t->groups;
    conv.allow_tf32 = true;
    static cg_edits edits;
    edits = (cg_edits)CG_EDITS_INIT;
    edits.scale = edits.shift = (cg_factor){.number = -1};
    conv.input_edits = t->flags & EDITED ? &edits : NULL;
    for (int axis = 0; axis < 2; axis++) {
        conv.padding_before[axis] = conv.padding_after[axis] = t->taps / 2;
        conv.stride[axis] = 1 + t->halved;
    }
    return conv;
}

static void describe(chain *c) {
    const chain_case *t = &c->t;
    c->convs[0] = c->convs[1] = plain_conv(c);
    c->convs[0].result = c->of[IMAGE].tensor;
    if (t->flags & SKIP)
        c->convs[0].residual = c->of[RESIDUAL].tensor;
    if (t->flags & RELU)
        c->convs[0].relu_output = c->of[OUTPUT].tensor;
    c->convs[1].pass = CG_GRAD_WEIGHT;
    c->convs[0].relu_output_is_rebuilt = is_rebuilt(t);
    c->convs[1].input = c->of[t->flags & RELU_IS_INPUT ? OUTPUT : RESIDUAL].tensor;
    c->convs[1].result = c->of[GRAD_FILTERS].tensor;

    cg_norm *norm = &c->norm;
    *norm = (cg_norm)CG_NORM_INIT;
    norm->pass = t->flags & ONLY_SUMS ? (t->backward ? CG_NORM_BACKWARD_SUMS : CG_NORM_STATISTICS)
                                      : (t->backward ? CG_NORM_BACKWARD : CG_NORM_FORWARD);
    norm->training = true;
    norm->activation = t->activation;
    norm->input = c->of[t->backward ? NORM_INPUT : IMAGE].tensor;
    norm->grad_output = c->of[IMAGE].tensor;
    norm->result = c->of[NORM_RESULT].tensor;
    norm->weight = c->of[GAIN].tensor;
    norm->bias = c->of[SHIFT].tensor;
    norm->mean = c->of[t->backward ? MEAN : FIRST_SUM].tensor;
    norm->invstd = c->of[t->backward ? INVSTD : SECOND_SUM].tensor;
    norm->grad_bias = c->of[FIRST_SUM].tensor;
    norm->variance = norm->grad_weight = c->of[SECOND_SUM].tensor;
}

static bool lend(size_t bytes, void **workspace, void *context) {
    buffer *own = context;
    *own = buffer_create((int64_t)bytes, GUARD, 8, FILL_NAN);
    buffer_upload(own);
    *workspace = own->memory + own->start;
    return true;
}

static void expect_near(double found, double expected, double tolerance, const char *what, int64_t at) {
    if (!(fabs(found - expected) <= tolerance || found == expected || (isnan(found) && isnan(expected))))
        DIE("%s[%lld] is %.9g, but should be %.9g", what, (long long)at, found, expected);
}

static void check_image(const chain *c) {
    for (int64_t i = 0; i < c->of[IMAGE].count; i++) {
        const double sum = c->of[PLAIN].values[i] + (c->t.flags & SKIP ? c->of[RESIDUAL].values[i] : 0);
        const bool closed = c->t.flags & RELU &&
                            (is_rebuilt(&c->t) ? c->of[OUTPUT].values[i] == 0 : c->of[OUTPUT].values[i] <= 0);
        expect_near(c->of[IMAGE].values[i], closed ? 0 : round_to(c->t.dtype, sum), 0, "result", i);
    }
}

/* Of value `i` of a channel, in an image's values. */
static int64_t index_of(const chain_case *t, int64_t channel, int64_t i) {
    return (i / pixels_of(t) * t->channels + channel) * pixels_of(t) + i % pixels_of(t);
}

static void check_forward(const chain *c, int64_t channel) {
    const chain_case *t = &c->t;
    const int64_t count = t->samples * pixels_of(t);
    const double *y = c->of[IMAGE].values;
    double mean = 0, variance = 0;
    for (int64_t i = 0; i < count; i++)
        mean += y[index_of(t, channel, i)] / (double)count;
    for (int64_t i = 0; i < count; i++)
        variance += pow(y[index_of(t, channel, i)] - mean, 2) / (double)count;
    const double invstd = 1 / sqrt(variance + c->norm.eps),
                 second = round_to(CG_FLOAT32, t->flags & ONLY_SUMS ? variance : invstd);
    expect_near(c->of[FIRST_SUM].values[channel], mean, 2e-7 * fabs(mean) + 2e-6 * sqrt(variance), "mean",
                channel);
    expect_near(c->of[SECOND_SUM].values[channel], second, 2e-5 * second, "invstd or variance", channel);
    for (int64_t i = 0; !(t->flags & ONLY_SUMS) && i < count; i++) {
        const int64_t at = index_of(t, channel, i);
        const double z = (y[at] - mean) * invstd * c->of[GAIN].values[channel] + c->of[SHIFT].values[channel];
        expect_near(c->of[NORM_RESULT].values[at], t->activation && z < 0 ? 0 : z,
                    (2 * unit_roundoff(t->dtype) + 2e-5) * (fabs(z) + 4), "output", at);
    }
}

static double term_at(const chain *c, int64_t channel, int64_t at, double *xhat) {
    *xhat = (c->of[NORM_INPUT].values[at] - c->of[MEAN].values[channel]) * c->of[INVSTD].values[channel];
    const double z = *xhat * c->of[GAIN].values[channel] + c->of[SHIFT].values[channel],
                 s = 1 / (1 + exp(-z));
    if (c->t.activation == CG_SILU)
        return c->of[IMAGE].values[at] * s * (1 + z * (1 - s));
    return c->t.activation && z <= 0 ? 0 : c->of[IMAGE].values[at];
}

static void check_backward(const chain *c, int64_t channel) {
    const chain_case *t = &c->t;
    const int64_t count = t->samples * pixels_of(t);
    double plain = 0, products = 0, size = 0, xhat = 0;
    for (int64_t i = 0; i < count; i++) {
        const double term = term_at(c, channel, index_of(t, channel, i), &xhat);
        plain += term;
        products += term * xhat;
        size += fabs(term) * (1 + fabs(xhat));
    }
    expect_near(c->of[FIRST_SUM].values[channel], plain, 2e-6 * size, "grad_bias", channel);
    expect_near(c->of[SECOND_SUM].values[channel], products, 2e-6 * size, "grad_weight", channel);
    const double gain = c->of[GAIN].values[channel] * c->of[INVSTD].values[channel];
    for (int64_t i = 0; !(t->flags & ONLY_SUMS) && isfinite(size) && i < count; i++) {
        const int64_t at = index_of(t, channel, i);
        const double term = term_at(c, channel, at, &xhat);
        expect_near(c->of[NORM_RESULT].values[at], (term - (plain + xhat * products) / (double)count) * gain,
                    (2 * unit_roundoff(t->dtype) + 2e-5) * gain * (fabs(term) + 8 * size / (double)count),
                    "grad_input", at);
    }
}

static void check_weight_gradient(chain *c) {
    const array *own = &c->of[GRAD_FILTERS];
    double *together = allocate(own->count, sizeof *together);
    memcpy(together, own->values, own->count * sizeof *together);
    CHECK_OK(cg_conv_run(&c->convs[1], NULL));
    CHECK(device_wait() && array_fetch(&c->of[GRAD_FILTERS]));
    for (int64_t i = 0; i < own->count; i++)
        expect_near(together[i], own->values[i], 0, "the weight's gradient", i);
    free(together);
}

static void destroy(chain *c) {
    for (int i = 0; i < ARRAYS; i++)
        array_destroy(&c->of[i]);
}

static int paired_runs;

/* Returns whether the convolution's kernel took the sums. */
static bool run_case(chain_case t, rng *r) {
    chain c = {t};
    create_arrays(&c, r);
    describe(&c);
    const cg_conv plain = plain_conv(&c);
    CHECK_OK(cg_conv_run(&plain, NULL));
    cg_plan *plans[2] = {0};
    const int count = t.flags & WITH_WEIGHT ? 2 : 1;
    CHECK_OK(cg_override("variant", t.variant));
    cg_status status = CG_UNSUPPORTED;
    for (int tried = 0; tried < 2 && status == CG_UNSUPPORTED; tried++) {
        status = cg_conv_norm_perform(count, (const cg_conv *[]){&c.convs[0], &c.convs[1]}, &c.norm, lend,
                                      &c.workspace, NULL, plans);
        CHECK_OK(cg_override("variant", NULL));
    }
    CHECK_OK(status);
    printf("%s, type %d, %d x %d from %d, size %d, flags %u: %s\n", t.backward ? "backward" : "forward",
           t.dtype, (int)t.samples, (int)t.channels, (int)t.others, (int)t.size, t.flags,
           cg_plan_kernel(plans[0]));
    const bool took_sums = strstr(cg_plan_kernel(plans[0]), "the norm's sums");
    paired_runs += strstr(cg_plan_kernel(plans[0]), "in pairs") != NULL;
    CHECK(device_wait());
    for (int i = 0; i < ARRAYS; i++)
        CHECK(array_fetch(&c.of[i]));
    CHECK(buffer_is_intact(&c.workspace, 0, GUARD) &&
          buffer_is_intact(&c.workspace, c.workspace.bytes - GUARD, c.workspace.bytes));
    check_image(&c);
    for (int64_t channel = 0; channel < t.channels; channel++)
        (t.backward ? check_backward : check_forward)(&c, channel);
    if (t.flags & WITH_WEIGHT)
        check_weight_gradient(&c);
    cg_plan_destroy(plans[0]);
    cg_plan_destroy(plans[1]);
    buffer_destroy(&c.workspace);
    destroy(&c);
    return took_sums;
}

static const chain_case known[] = {
    {false, CG_BFLOAT16, 5, 136, 24, 13, 1, 1, 0, CG_RELU},
    {false, CG_FLOAT32, 3, 40, 16, 10, 1, 2, SKIP | FIRST | FAR | ONLY_SUMS},
    {false, CG_FLOAT16, 4, 96, 8, 9, 3, 1, SKIP | BROKEN},
    {true, CG_BFLOAT16, 5, 160, 32, 11, 1, 1, SKIP | RELU | RELU_IS_INPUT | WITH_WEIGHT},
    {true, CG_BFLOAT16, 3, 72, 16, 12, 1, 1, SKIP | RELU | FIRST | BROKEN | ONLY_SUMS},
    {true, CG_FLOAT16, 6, 32, 16, 9, 3, 1, 0, CG_SILU},
    {false, CG_BFLOAT16, 3, 40, 24, 9, 1, 1, SKIP | EDITED, CG_RELU},
};

/* For a real card. */
static const chain_case paired[] = {
    {false, CG_FLOAT32, 30, 728, 728, 14, 1, 1, FIRST, CG_RELU},
    {true, CG_FLOAT32, 30, 728, 728, 14, 1, 1, SKIP | FIRST, CG_RELU},
};

static const chain_case depthwise[] = {
    {false, CG_BFLOAT16, 9, 50, 50, 11, 3, 50, 0, CG_RELU},
    {true, CG_FLOAT16, 9, 34, 34, 13, 3, 34, WITH_WEIGHT, CG_RELU, .halved = 1},
};

static chain_case as_depthwise(chain_case t, rng *r) {
    t.groups = t.others = t.channels = t.channels - 2 * random_between(r, 0, 3);
    t.taps = ONE_OF(r, 3, 3, 5);
    t.halved = percent(r, 30);
    t.flags &= ONLY_SUMS | WITH_WEIGHT;
    return t;
}

static bool on_real_card(void) {
    return device_in_use().kind == CG_DEVICE_CUDA && !getenv("CONVGRAD_CUDA_DRIVER");
}

/* All are within the reach of the family "gemm". */
static chain_case draw(rng *r) {
    static const char *const variants[] = {NULL, NULL, "1", "2", "3", "5"};
    chain_case t = {percent(r, 60), (cg_dtype)ONE_OF(r, CG_BFLOAT16, CG_BFLOAT16, CG_FLOAT16, CG_FLOAT32)};
    const bool first = percent(r, 25), large = on_real_card();
    t.groups = ONE_OF(r, 1, 1, 1, 2);
    t.channels = 8 * t.groups * (int64_t)random_log_uniform(r, 1, 48);
    t.others = 8 * t.groups * (int64_t)random_log_uniform(r, 1, large ? 40 : 6);
    t.size = first ? 4 * random_between(r, 1, 5) : random_between(r, 2, 20);
    t.samples = (int64_t)random_log_uniform(r, 1, large ? 200 : 5);
    t.taps = first || percent(r, 70) ? 1 : 3;
    t.variant = variants[random_bits(r) % COUNT_OF(variants)];
    t.flags = (first ? FIRST : 0) | (percent(r, 50) ? SKIP : 0) | (percent(r, 20) ? ONLY_SUMS : 0);
    t.flags |= (unsigned)ONE_OF(r, 0, 0, 0, FAR, BROKEN);
    if (t.backward)
        t.flags |= (unsigned)ONE_OF(r, 0, RELU, RELU | RELU_IS_INPUT);
    if (t.backward && t.dtype != CG_FLOAT32 && !(t.flags & (FAR | BROKEN)) && percent(r, 70))
        t.flags |= WITH_WEIGHT;
    t.activation = (cg_activation)ONE_OF(r, CG_NO_ACTIVATION, CG_RELU, t.backward ? CG_SILU : CG_RELU);
    if (t.activation == CG_SILU)
        t.flags &= ~(unsigned)BROKEN;
    return t;
}

static void expect_refusal(chain *c, cg_status expected, const char *words) {
    cg_plan *plan = NULL;
    const cg_status status =
        cg_conv_norm_perform(1, (const cg_conv *[]){c->convs}, &c->norm, lend, &c->workspace, NULL, &plan);
    if (status != expected || !strstr(cg_last_error(), words))
        DIE("status %d and '%s', instead of '%s'", status, cg_last_error(), words);
    const buffer *result = &c->of[IMAGE].storage;
    CHECK(!plan && device_wait() && buffer_is_intact(result, 0, result->bytes));
    describe(c);
}

static void test_refusals(rng *r) {
    chain c = {{true, CG_FLOAT32, 2, 8, 4, 3, 1, 1, SKIP | RELU}};
    create_arrays(&c, r);
    describe(&c);
    c.norm.grad_output = c.of[PLAIN].tensor;
    expect_refusal(&c, CG_INVALID_VALUE, "grad_output must be the very tensor");
    c.norm.mean.shape[0] = 7;
    expect_refusal(&c, CG_INVALID_VALUE, "mean has shape");
    c.convs[0].residual = c.of[SOURCE].tensor;
    expect_refusal(&c, CG_INVALID_VALUE, "residual has shape");
    c.convs[0].relu_output.dtype = CG_FLOAT16;
    expect_refusal(&c, CG_INVALID_TYPE, "relu_output is float16");
    c.convs[0].residual = c.convs[0].result;
    expect_refusal(&c, CG_INVALID_VALUE, "overlaps");
    c.convs[0].accumulate = true;
    expect_refusal(&c, CG_INVALID_VALUE, "does not accumulate");
    c.convs[0] = c.convs[1];
    expect_refusal(&c, CG_INVALID_VALUE, "convs[0] must give");
    destroy(&c);
}

/* Which variant has pairs of blocks depends on the card. */
static void run_in_pairs(chain_case t, rng *r) {
    static const char *const variants[] = {"0", "1", "2",  "3",  "4",  "5",  "6",  "7",
                                           "8", "9", "10", "11", "12", "13", "14", "15"};
    const int before = paired_runs;
    for (size_t i = 0; paired_runs == before && i < COUNT_OF(variants); i++) {
        t.variant = variants[i];
        CHECK(run_case(t, r));
    }
    CHECK(paired_runs > before);
}

/* Its form for other cards takes no sums. */
static bool has_gemm_family(void) {
    cg_conv conv = CG_CONV_INIT;
    conv.input = cg_dense_tensor(NULL, CG_BFLOAT16, 3, (int64_t[]){8, 8, 8});
    conv.weight = cg_dense_tensor(NULL, CG_BFLOAT16, 3, (int64_t[]){8, 8, 1});
    conv.input.device = conv.weight.device = device_in_use();
    conv.result = conv.input;
    cg_plan *plan = NULL;
    const bool has = cg_plan_create(&conv, NULL, &plan) == CG_OK && !strstr(cg_plan_kernel(plan), "mma.sync");
    cg_plan_destroy(plan);
    return has;
}

int main(int argc, char **argv) {
    device_choose(argc > 2 ? 2 : argc, argv);
    const int count = argc > 2 ? (int)strtol(argv[2], NULL, 10) : DEFAULT_CASES;
    rng r = {(uint64_t)count};
    setvbuf(stdout, NULL, _IOLBF, 0);
    test_refusals(&r);
    CHECK_OK(cg_override("kernel", "gemm"));
    const bool has_gemm = has_gemm_family();
    CHECK_OK(cg_override("kernel", has_gemm ? "gemm" : NULL));
    for (size_t i = 0; i < COUNT_OF(known); i++)
        CHECK(run_case(known[i], &r) == has_gemm);
    for (size_t i = 0; has_gemm && on_real_card() && i < COUNT_OF(paired); i++)
        run_in_pairs(paired[i], &r);
    for (int i = 0; i < count; i++)
        run_case(draw(&r), &r);
    const bool on_gpu = device_in_use().kind == CG_DEVICE_CUDA;
    CHECK_OK(cg_override("kernel", on_gpu ? "depthwise-sliding" : NULL));
    for (size_t i = 0; i < COUNT_OF(depthwise); i++)
        CHECK(run_case(depthwise[i], &r) == on_gpu);
    for (int i = 0; i < count / 2; i++)
        run_case(as_depthwise(draw(&r), &r), &r);
    if (on_gpu) {
        CHECK_OK(cg_override("kernel", "direct"));
        CHECK(!run_case(known[3], &r));
    }
    return EXIT_SUCCESS;
}
