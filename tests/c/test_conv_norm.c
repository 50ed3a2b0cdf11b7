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
    EDITED = 256,

    /* The source is the result of a norm before. */
    MAPPED = 512,
    MAP_SECOND = 1024, /* a residual; a backward one always has its grad_output */
    MAP_RELU = 2048,
    MAP_IN_PLACE = 4096,
    MAP_SCRATCH = 8192,
    MAP_HUGE = 16384,
    NO_NORM_AFTER = 32768,

    UNMAPPED = 65536 /* a forward norm after has no result */
};

typedef struct chain_case {
    bool backward;
    cg_dtype dtype;
    int64_t samples, channels, others, size, taps, groups; /* `channels` are the norm's */
    unsigned flags;
    cg_activation activation;
    const char *variant;
    int64_t halved; /* 1 for a stride of 2 */
    int64_t group;  /* the channels of a group norm's */
} chain_case;

/* The kinds of relu_output take turns. */
static bool is_rebuilt(const chain_case *t) { return t->channels % 3 == 1; }

enum { SOURCE, FILTERS, IMAGE, PLAIN, RESIDUAL, OUTPUT, NORM_INPUT, NORM_RESULT, GRAD_FILTERS, IMAGES };
enum { GAIN = IMAGES, SHIFT, MEAN, INVSTD, FIRST_SUM, SECOND_SUM, ARRAYS };
enum {
    MAP_INPUT,
    MAP_OTHER,
    MAP_RESULT,
    MAP_MEAN,
    MAP_INVSTD,
    MAP_GAIN,
    MAP_SHIFT,
    MAP_WEIGHT_SUMS,
    MAP_BIAS_SUMS,
    MAP_ARRAYS
};

typedef struct chain {
    chain_case t;
    array of[ARRAYS];
    cg_conv convs[2];
    cg_norm norm;
    array of_map[MAP_ARRAYS];
    cg_norm before;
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

static void create_map(chain *c, rng *r);

static void create_arrays(chain *c, rng *r) {
    const chain_case *t = &c->t;
    const int64_t outputs = t->backward ? t->others : t->channels,
                  inputs = t->backward ? t->channels : t->others;
    const int64_t filters[] = {outputs, inputs / t->groups, t->taps, t->taps};
    for (int i = 0; i < ARRAYS; i++) {
        const int64_t size = i == SOURCE ? source_size(t) : t->size;
        const int64_t image[] = {t->samples, i == SOURCE ? t->others : t->channels, size, size};
        c->of[i] = t->group && (i == MEAN || i == INVSTD)
                       ? array_create(CG_FLOAT32, 2, (int64_t[]){t->samples, t->channels / t->group})
                   : i >= IMAGES
                       ? array_create(CG_FLOAT32, 1, &t->channels)
                       : array_create(t->dtype, 4, i == FILTERS || i == GRAD_FILTERS ? filters : image);
        fill(t, i, &c->of[i], r);
    }
    if (t->flags & MAPPED)
        create_map(c, r);
    for (int i = 0; i < ARRAYS; i++) {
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
    norm->result = t->flags & UNMAPPED ? (cg_tensor){0} : c->of[NORM_RESULT].tensor;
    norm->weight = c->of[GAIN].tensor;
    norm->bias = c->of[SHIFT].tensor;
    norm->mean = c->of[MEAN].tensor;
    norm->variance = norm->invstd = c->of[INVSTD].tensor;
    norm->groups = t->group ? t->channels / t->group : 0;
    norm->grad_bias = c->of[FIRST_SUM].tensor;
    norm->grad_weight = c->of[SECOND_SUM].tensor;
}

/* ---- The norm before ---- */

/* With a count of 1 and these values, it is exact in every type, and no activation's input lies on a kink. */
static double value_for_map(const chain_case *t, int which, rng *r) {
    if (which == MAP_INVSTD || which == MAP_GAIN)
        return which == MAP_GAIN && percent(r, 30) ? -1 : 1;
    const int64_t most = which >= MAP_WEIGHT_SUMS ? 1 : 2;
    return (double)random_between(r, -most, most) + (which == MAP_SHIFT && t->backward ? 0.5 : 0);
}

static double mapped_value(const chain *c, int64_t at) {
    const array *of = c->of_map;
    const int64_t channel = at / (source_size(&c->t) * source_size(&c->t)) % c->t.others;
    const double invstd = of[MAP_INVSTD].values[channel], gain = of[MAP_GAIN].values[channel];
    const double xhat = (of[MAP_INPUT].values[at] - of[MAP_MEAN].values[channel]) * invstd;
    const double z = xhat * gain + of[MAP_SHIFT].values[channel], other = of[MAP_OTHER].values[at];
    if (c->t.backward)
        return ((c->t.flags & MAP_RELU && z <= 0 ? 0 : other) -
                (of[MAP_BIAS_SUMS].values[channel] + xhat * of[MAP_WEIGHT_SUMS].values[channel])) *
               gain * invstd;
    const double total = z + (c->t.flags & MAP_SECOND ? other : 0);
    return c->t.flags & MAP_RELU && total < 0 ? 0 : total;
}

static array *result_of_map(chain *c) {
    return &c->of_map[c->t.flags & MAP_IN_PLACE ? (c->t.backward ? MAP_OTHER : MAP_INPUT) : MAP_RESULT];
}

/* Gives the source the values that the norm will make. With MAP_HUGE, the first two channels of a pixel
 * cancel in the first result, but their products overflow. */
static void create_map(chain *c, rng *r) {
    const chain_case *t = &c->t;
    array *of = c->of_map, *source = &c->of[SOURCE], *filters = &c->of[FILTERS];
    for (int i = 0; i < MAP_ARRAYS; i++) {
        of[i] = i >= MAP_MEAN ? array_create(CG_FLOAT32, 1, &t->others)
                              : array_create(t->dtype, 4, source->tensor.shape);
        for (int64_t k = 0; k < of[i].count; k++)
            of[i].values[k] = value_for_map(t, i, r);
    }
    for (int64_t k = 0; t->flags & MAP_HUGE && k < 2; k++) {
        of[MAP_GAIN].values[k] = 1;
        of[MAP_INPUT].values[k * pixels_of(t)] = t->backward ? 8 : 0x1p127;
        of[MAP_OTHER].values[k * pixels_of(t)] = t->backward ? 0x1p127 : 0;
        for (int64_t channel = 0; channel < t->channels; channel++)
            filters->values[t->backward ? k * t->channels + channel : channel * t->others + k] = k ? -4 : 4;
    }
    if (t->flags & MAP_HUGE) { /* in the third channel, x - mean overflows in float32 */
        const int64_t third = 2;
        of[MAP_MEAN].values[third] = -0x1p127;
        of[MAP_INVSTD].values[third] = 0x1p-126;
        if (t->backward) { /* which keeps its result near 1 */
            of[MAP_GAIN].values[third] *= 0x1p126;
            of[MAP_SHIFT].values[third] *= 0x1p126;
        }
        for (int64_t k = 0; k < source->count; k++)
            if (k / pixels_of(t) % t->others == third)
                of[MAP_INPUT].values[k] *= 0x1p126;
    }
    for (int64_t k = 0; k < source->count; k++)
        source->values[k] = round_to(t->dtype, mapped_value(c, k));
    for (int i = 0; i < MAP_ARRAYS; i++)
        array_place(&of[i],
                    (placement){t->flags & FIRST || i >= MAP_MEAN ? 0 : LAYOUT_LAST, 1, GUARD, FILL_NAN}, r);
}

static void describe_map(chain *c) {
    const array *of = c->of_map;
    cg_norm *norm = &c->before;
    *norm = (cg_norm)CG_NORM_INIT;
    norm->pass = c->t.backward ? CG_NORM_BACKWARD_APPLY : CG_NORM_APPLY;
    norm->activation = c->t.flags & MAP_RELU ? CG_RELU : CG_NO_ACTIVATION;
    norm->count = 1;
    norm->input = of[MAP_INPUT].tensor;
    norm->grad_output = of[MAP_OTHER].tensor;
    if (!c->t.backward && c->t.flags & MAP_SECOND)
        norm->residual = of[MAP_OTHER].tensor;
    norm->mean = of[MAP_MEAN].tensor;
    norm->invstd = of[MAP_INVSTD].tensor;
    norm->weight = of[MAP_GAIN].tensor;
    norm->bias = of[MAP_SHIFT].tensor;
    norm->grad_weight = of[MAP_WEIGHT_SUMS].tensor;
    norm->grad_bias = of[MAP_BIAS_SUMS].tensor;
    norm->result_is_scratch = c->t.flags & MAP_SCRATCH;
    norm->result = c->convs[0].grad_output = c->convs[1].grad_output = result_of_map(c)->tensor;
    if (!c->t.backward)
        c->convs[0].input = norm->result;
}

/* ---- Running ---- */

static bool lend(size_t bytes, void **workspace, void *context) {
    buffer *own = context;
    *own = buffer_create((int64_t)bytes, GUARD, 8, FILL_LARGE);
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

static int64_t set_values(const chain_case *t) { return (t->group ? t->group : t->samples) * pixels_of(t); }

/* Of value `i` of those that share statistics, in an image's values. */
static int64_t index_of(const chain_case *t, int64_t set, int64_t i) {
    return t->group ? set * set_values(t) + i
                    : (i / pixels_of(t) * t->channels + set) * pixels_of(t) + i % pixels_of(t);
}

static int64_t channel_at(const chain_case *t, int64_t at) { return at / pixels_of(t) % t->channels; }

static int64_t set_at(const chain_case *t, int64_t at) {
    return t->group ? at / set_values(t) : channel_at(t, at);
}

static void check_forward(const chain *c, int64_t set) {
    const chain_case *t = &c->t;
    const int64_t count = set_values(t);
    const double *y = c->of[IMAGE].values;
    double mean = 0, variance = 0;
    for (int64_t i = 0; i < count; i++)
        mean += y[index_of(t, set, i)] / (double)count;
    for (int64_t i = 0; i < count; i++)
        variance += pow(y[index_of(t, set, i)] - mean, 2) / (double)count;
    const double invstd = 1 / sqrt(variance + c->norm.eps),
                 second = round_to(CG_FLOAT32, t->flags & ONLY_SUMS ? variance : invstd);
    expect_near(c->of[MEAN].values[set], mean, 2e-7 * fabs(mean) + 2e-6 * sqrt(variance), "mean", set);
    expect_near(c->of[INVSTD].values[set], second, 2e-5 * second, "invstd or variance", set);
    for (int64_t i = 0; !(t->flags & (ONLY_SUMS | UNMAPPED)) && i < count; i++) {
        const int64_t at = index_of(t, set, i), channel = channel_at(t, at);
        const double z = (y[at] - mean) * invstd * c->of[GAIN].values[channel] + c->of[SHIFT].values[channel];
        expect_near(c->of[NORM_RESULT].values[at], t->activation && z < 0 ? 0 : z,
                    (2 * unit_roundoff(t->dtype) + 2e-5) * (fabs(z) + 4), "output", at);
    }
}

static double term_at(const chain *c, int64_t at, double *xhat) {
    const int64_t set = set_at(&c->t, at), channel = channel_at(&c->t, at);
    *xhat = (c->of[NORM_INPUT].values[at] - c->of[MEAN].values[set]) * c->of[INVSTD].values[set];
    const double z = *xhat * c->of[GAIN].values[channel] + c->of[SHIFT].values[channel],
                 s = 1 / (1 + exp(-z));
    if (c->t.activation == CG_SILU)
        return c->of[IMAGE].values[at] * s * (1 + z * (1 - s));
    return c->t.activation && z <= 0 ? 0 : c->of[IMAGE].values[at];
}

typedef struct gradient_sums {
    double plain, products, size;
} gradient_sums;

/* Over a set of a norm that is grouped as `sets` is. */
static gradient_sums sums_of(const chain *c, const chain_case *sets, int64_t set, bool weighted) {
    gradient_sums sums = {0};
    for (int64_t i = 0; i < set_values(sets); i++) {
        const int64_t at = index_of(sets, set, i);
        double xhat = 0;
        const double term = term_at(c, at, &xhat) * (weighted ? c->of[GAIN].values[channel_at(sets, at)] : 1);
        sums = (gradient_sums){sums.plain + term, sums.products + term * xhat,
                               sums.size + fabs(term) * (1 + fabs(xhat))};
    }
    return sums;
}

static void check_parameters(const chain *c, int64_t channel) {
    chain_case by_channel = c->t;
    by_channel.group = 0;
    const gradient_sums sums = sums_of(c, &by_channel, channel, false);
    expect_near(c->of[FIRST_SUM].values[channel], sums.plain, 2e-6 * sums.size, "grad_bias", channel);
    expect_near(c->of[SECOND_SUM].values[channel], sums.products, 2e-6 * sums.size, "grad_weight", channel);
}

static void check_backward(const chain *c, int64_t set) {
    const chain_case *t = &c->t;
    const gradient_sums sums = sums_of(c, t, set, true);
    const double count = (double)set_values(t), invstd = c->of[INVSTD].values[set];
    for (int64_t i = 0; !(t->flags & ONLY_SUMS) && isfinite(sums.size) && i < set_values(t); i++) {
        const int64_t at = index_of(t, set, i);
        double xhat = 0;
        const double term = term_at(c, at, &xhat) * c->of[GAIN].values[channel_at(t, at)];
        expect_near(c->of[NORM_RESULT].values[at],
                    (term - (sums.plain + xhat * sums.products) / count) * invstd,
                    (2 * unit_roundoff(t->dtype) + 2e-5) * invstd * (fabs(term) + 8 * sums.size / count),
                    "grad_input", at);
    }
}

static void check_weight_gradient(chain *c) {
    const array *own = &c->of[GRAD_FILTERS];
    double *together = allocate(own->count, sizeof *together);
    memcpy(together, own->values, own->count * sizeof *together);
    c->convs[1].grad_output = c->of[SOURCE].tensor;
    CHECK_OK(cg_conv_run(&c->convs[1], NULL));
    CHECK(device_wait() && array_fetch(&c->of[GRAD_FILTERS]));
    for (int64_t i = 0; i < own->count; i++)
        expect_near(together[i], own->values[i], 0, "the weight's gradient", i);
    free(together);
}

static void check_map(chain *c) {
    for (int i = 0; i < MAP_ARRAYS; i++)
        CHECK(array_fetch(&c->of_map[i]));
    for (int64_t i = 0; !(c->t.flags & MAP_SCRATCH) && i < c->of[SOURCE].count; i++)
        expect_near(result_of_map(c)->values[i], c->of[SOURCE].values[i], 0, "the map's result", i);
}

static void destroy(chain *c) {
    for (int i = 0; c->t.flags & MAPPED && i < MAP_ARRAYS; i++)
        array_destroy(&c->of_map[i]);
    for (int i = 0; i < ARRAYS; i++)
        array_destroy(&c->of[i]);
}

static int paired_runs, mapping_runs, fused_mapping_runs;

/* Returns whether the convolution's kernel took the sums. */
static bool run_case(chain_case t, rng *r) {
    chain c = {t};
    create_arrays(&c, r);
    describe(&c);
    if (t.flags & MAPPED)
        describe_map(&c);
    const cg_conv plain = plain_conv(&c);
    CHECK_OK(cg_conv_run(&plain, NULL));
    cg_plan *plans[2] = {0};
    const int count = t.flags & WITH_WEIGHT ? 2 : 1;
    CHECK_OK(cg_override("variant", t.variant));
    cg_status status = CG_UNSUPPORTED;
    for (int tried = 0; tried < 2 && status == CG_UNSUPPORTED; tried++) {
        status = cg_conv_norm_perform(
            t.flags & MAPPED ? &c.before : NULL, count, (const cg_conv *[]){&c.convs[0], &c.convs[1]},
            t.flags & NO_NORM_AFTER ? NULL : &c.norm, lend, &c.workspace, NULL, plans);
        CHECK_OK(cg_override("variant", NULL));
    }
    CHECK_OK(status);
    printf("%s, type %d, %d x %d from %d, size %d, flags %u: %s\n", t.backward ? "backward" : "forward",
           t.dtype, (int)t.samples, (int)t.channels, (int)t.others, (int)t.size, t.flags,
           cg_plan_kernel(plans[0]));
    const bool took_sums = strstr(cg_plan_kernel(plans[0]), "the norm's sums");
    paired_runs += strstr(cg_plan_kernel(plans[0]), "in pairs") != NULL;
    const bool mapped = strstr(cg_plan_kernel(plans[0]), "the norm's map");
    mapping_runs += mapped;
    fused_mapping_runs += mapped && plans[0] == plans[1];
    CHECK(device_wait());
    if (t.flags & MAPPED)
        check_map(&c);
    for (int i = 0; i < ARRAYS; i++)
        CHECK(array_fetch(&c.of[i]));
    CHECK(buffer_is_intact(&c.workspace, 0, GUARD) &&
          buffer_is_intact(&c.workspace, c.workspace.bytes - GUARD, c.workspace.bytes));
    check_image(&c);
    for (int64_t set = 0; !(t.flags & NO_NORM_AFTER) && set < c.of[MEAN].count; set++)
        (t.backward ? check_backward : check_forward)(&c, set);
    for (int64_t channel = 0; !(t.flags & NO_NORM_AFTER) && t.backward && channel < t.channels; channel++)
        check_parameters(&c, channel);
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
    {false, CG_BFLOAT16, 3, 40, 16, 32, 1, 1, 0, CG_RELU, .group = 5},
    {false, CG_BFLOAT16, 3, 40, 16, 32, 1, 1, UNMAPPED, CG_RELU, .group = 5},
    {true, CG_FLOAT16, 3, 48, 8, 16, 3, 1, SKIP, CG_SILU, .group = 1},
};

/* A fused gradient takes the other late steps, but not a group norm's sums. */
static const chain_case ragged_samples = {
    true, CG_BFLOAT16, 3, 32, 16, 7, 1, 1, SKIP | RELU | RELU_IS_INPUT | WITH_WEIGHT, .group = 8};

static const chain_case dense[] = {
    {false, CG_BFLOAT16, 3, 20, 5, 38, 3, 1, FIRST, CG_RELU, .group = 1},
    {false, CG_BFLOAT16, 3, 20, 5, 38, 3, 1, FIRST | UNMAPPED, CG_RELU, .group = 1},
    {false, CG_FLOAT32, 2, 44, 9, 13, 3, 1, SKIP | FAR},
    {true, CG_FLOAT16, 3, 24, 16, 22, 3, 1, SKIP | RELU | FIRST | BROKEN, CG_RELU, .halved = 1, .group = 4},
    {true, CG_BFLOAT16, 2, 64, 8, 18, 3, 2, 0, CG_SILU},
};

static const chain_case heads[] = {
    {true, CG_BFLOAT16, 3, 24, 3, 44, 1, 1, FIRST, CG_RELU, .group = 1},
    {true, CG_FLOAT16, 2, 32, 4, 37, 1, 1, 0, CG_SILU, .group = 8},
    {true, CG_FLOAT32, 5, 72, 1, 11, 1, 1, ONLY_SUMS},
};

static const chain_case mapped[] = {
    {false, CG_BFLOAT16, 5, 40, 152, 13, 1, 1, MAPPED | MAP_SECOND | MAP_RELU | MAP_HUGE, CG_RELU},
    {true, CG_FLOAT32, 3, 24, 72, 11, 1, 1, MAPPED | MAP_RELU | MAP_IN_PLACE | MAP_HUGE | NO_NORM_AFTER},
    {true, CG_BFLOAT16, 6, 24, 144, 15, 1, 1,
     MAPPED | MAP_RELU | MAP_IN_PLACE | MAP_SCRATCH | MAP_HUGE | WITH_WEIGHT},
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
    t.group = t.group > 0;
    t.taps = ONE_OF(r, 3, 3, 5);
    t.halved = percent(r, 30);
    t.flags &= ONLY_SUMS | WITH_WEIGHT;
    return t;
}

static chain_case as_dense(chain_case t, rng *r) {
    t.channels = t.groups * ONE_OF(r, 2, 7, 16, 20, 32, 50, 64, 96);
    t.others = t.groups * random_between(r, 1, 40);
    t.group = t.group ? ONE_OF(r, 1, t.channels / t.groups) : 0;
    t.size = random_between(r, 2, 40);
    t.taps = ONE_OF(r, 1, 3, 3, 5);
    t.halved = percent(r, 30);
    t.flags = (t.flags & ~(unsigned)(WITH_WEIGHT | FIRST)) | (percent(r, 50) ? FIRST : 0);
    return t;
}

static chain_case as_mapped(chain_case t, rng *r) {
    t.taps = t.groups = 1;
    t.others = 8 * (int64_t)random_log_uniform(r, 1, 40);
    t.flags = (t.flags & ~(unsigned)FIRST) | MAPPED;
    for (unsigned flag = MAP_SECOND; flag <= NO_NORM_AFTER; flag *= 2)
        t.flags |= percent(r, 40) ? flag : 0;
    t.flags &= t.dtype == CG_FLOAT16 ? ~(unsigned)MAP_HUGE : ~0U;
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
    if (!t.backward && percent(r, 25))
        t.flags |= UNMAPPED;
    t.activation = (cg_activation)ONE_OF(r, CG_NO_ACTIVATION, CG_RELU, t.backward ? CG_SILU : CG_RELU);
    if (t.activation == CG_SILU)
        t.flags &= ~(unsigned)BROKEN;
    if (!(t.flags & ONLY_SUMS) && percent(r, 35)) {
        t.group = ONE_OF(r, 1, 2, 8);
        t.size = ONE_OF(r, t.size, 16, 16, 32);
    }
    return t;
}

static void expect_refusal(chain *c, cg_status expected, const char *words) {
    cg_plan *plan = NULL;
    const cg_status status =
        cg_conv_norm_perform(c->t.flags & MAPPED ? &c->before : NULL, 1, (const cg_conv *[]){c->convs},
                             &c->norm, lend, &c->workspace, NULL, &plan);
    if (status != expected || !strstr(cg_last_error(), words))
        DIE("status %d and '%s', instead of '%s'", status, cg_last_error(), words);
    const buffer *result = &c->of[IMAGE].storage;
    CHECK(!plan && device_wait() && buffer_is_intact(result, 0, result->bytes));
    describe(c);
    if (c->t.flags & MAPPED) {
        const buffer *map = &c->of_map[MAP_RESULT].storage;
        CHECK(buffer_is_intact(map, 0, map->bytes));
        describe_map(c);
    }
}

static void test_refusals_of_the_norm_before(rng *r) {
    chain c = {{true, CG_FLOAT32, 2, 8, 8, 3, 1, 1, MAPPED}};
    create_arrays(&c, r);
    describe(&c);
    describe_map(&c);
    c.before.pass = CG_NORM_BACKWARD;
    expect_refusal(&c, CG_INVALID_VALUE, "must be a CG_NORM_APPLY");
    c.convs[0].grad_output = c.of[SOURCE].tensor;
    expect_refusal(&c, CG_INVALID_VALUE, "the very tensor that convs[0] reads");
    c.before.grad_output = c.convs[0].result;
    expect_refusal(&c, CG_INVALID_VALUE, "overlaps the norm's grad_output");
    c.convs[0].weight.data = NULL;
    expect_refusal(&c, CG_INVALID_VALUE, "its data is NULL");
    c.before.result_is_scratch = true;
    c.convs[0].residual = c.before.result;
    expect_refusal(&c, CG_INVALID_VALUE, "scratch overlaps");
    destroy(&c);
}

static bool lend_nothing(size_t bytes, void **workspace, void *context) {
    (void)bytes, (void)workspace, (void)context;
    return false;
}

/* Or a second try would apply the map twice. */
static void test_a_refused_workspace_leaves_the_operand(bool staged, rng *r) {
    chain c = {{true, CG_FLOAT32, 2, 8, 8, 3, 3, 1, MAPPED | MAP_IN_PLACE}};
    create_arrays(&c, r);
    describe(&c);
    describe_map(&c);
    c.convs[0].benchmark = true;
    cg_tensor *input = &c.before.input;
    if (staged) /* as its layout is no longer grad_output's */
        memcpy(input->strides, cg_dense_tensor(NULL, input->dtype, 4, input->shape).strides,
               sizeof input->strides);
    cg_plan *plan = NULL;
    CHECK(cg_conv_norm_perform(&c.before, 1, (const cg_conv *[]){c.convs}, NULL, lend_nothing, NULL, NULL,
                               &plan) == CG_OUT_OF_MEMORY);
    const buffer *operand = &result_of_map(&c)->storage;
    CHECK(device_wait() && buffer_is_intact(operand, 0, operand->bytes));
    cg_plan_destroy(plan);
    destroy(&c);
}

static void test_passes_after_a_map_share_the_limit(void) {
    cg_conv input = CG_CONV_INIT;
    cg_tensor image = cg_dense_tensor(NULL, CG_FLOAT32, 3, (int64_t[]){6, 256, 1024});
    image.strides[1] = 1;
    image.strides[2] = 256;
    input.weight = cg_dense_tensor(NULL, CG_FLOAT32, 3, (int64_t[]){256, 256, 1});
    cg_norm norm = CG_NORM_INIT;
    norm.pass = CG_NORM_BACKWARD_APPLY;
    norm.mean = cg_dense_tensor(NULL, CG_FLOAT32, 1, (int64_t[]){256});
    image.device = input.weight.device = norm.mean.device = device_in_use();
    norm.invstd = norm.grad_weight = norm.grad_bias = norm.mean;
    norm.input = norm.grad_output = norm.result = input.input = input.grad_output = input.result = image;
    input.pass = CG_GRAD_INPUT;
    input.allow_tf32 = true;
    cg_conv weight = input;
    weight.pass = CG_GRAD_WEIGHT;
    weight.result = input.weight;
    for (int tighter = 0; tighter < 2; tighter++) {
        cg_plan *plans[2] = {0};
        cg_norm_plan whole;
        CHECK_OK(
            cg_conv_norm_prepare(&norm, 2, (const cg_conv *[]){&input, &weight}, NULL, NULL, plans, &whole));
        CHECK(whole.workspace <= input.workspace_limit &&
              (tighter || strstr(cg_plan_kernel(plans[0]), "the norm's map")));
        input.workspace_limit = weight.workspace_limit = whole.workspace - 1;
        cg_plan_destroy(plans[0]);
        cg_plan_destroy(plans[1]);
    }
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
    test_refusals_of_the_norm_before(&r);
    test_a_refused_workspace_leaves_the_operand(false, &r);
    test_a_refused_workspace_leaves_the_operand(true, &r);
    CHECK_OK(cg_override("kernel", "gemm"));
    const bool has_gemm = has_gemm_family();
    CHECK_OK(cg_override("kernel", has_gemm ? "gemm" : NULL));
    for (size_t i = 0; i < COUNT_OF(known); i++)
        CHECK(run_case(known[i], &r) == has_gemm);
    CHECK(!run_case(ragged_samples, &r));
    if (has_gemm)
        test_passes_after_a_map_share_the_limit();
    for (size_t i = 0; has_gemm && on_real_card() && i < COUNT_OF(paired); i++)
        run_in_pairs(paired[i], &r);
    for (int i = 0; i < count; i++)
        run_case(draw(&r), &r);
    for (size_t i = 0; i < COUNT_OF(mapped); i++)
        run_case(mapped[i], &r);
    CHECK(mapping_runs == has_gemm * (int)COUNT_OF(mapped) && fused_mapping_runs == has_gemm);
    for (int i = 0; i < count; i++)
        run_case(as_mapped(draw(&r), &r), &r);
    const bool on_gpu = device_in_use().kind == CG_DEVICE_CUDA;
    CHECK_OK(cg_override("kernel", on_gpu ? "depthwise-sliding" : NULL));
    for (size_t i = 0; i < COUNT_OF(depthwise); i++)
        CHECK(run_case(depthwise[i], &r) == on_gpu);
    for (int i = 0; i < count / 2; i++)
        run_case(as_depthwise(draw(&r), &r), &r);
    CHECK_OK(cg_override("kernel", on_gpu ? "head" : NULL));
    for (size_t i = 0; i < COUNT_OF(heads); i++)
        CHECK(run_case(heads[i], &r) == on_gpu);
    CHECK_OK(cg_override("kernel", on_gpu ? "dense-image" : NULL));
    for (size_t i = 0; i < COUNT_OF(dense); i++)
        CHECK(run_case(dense[i], &r) == on_gpu);
    for (int i = 0; i < count; i++)
        run_case(as_dense(draw(&r), &r), &r);
    if (on_gpu) {
        CHECK_OK(cg_override("kernel", "direct"));
        CHECK(!run_case(known[3], &r));
    }
    return EXIT_SUCCESS;
}
