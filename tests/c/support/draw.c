#include "draw.h"

#include "array.h"
#include "number.h"

/* The cost of a case, in multiply-adds, is drawn between these. Filling an element costs several. */
static const double LEAST_BUDGET = 3e4, MOST_BUDGET = 8e6, ELEMENT_COST = 20;

enum { SHRINK_TRIES = 200, LEAST_SLICE_BYTES = 256, MOST_SEED = 999999 };
enum { ROW_ALIGNMENT = 8 }; /* elements; kernels are compiled for their rows' alignment */

/* At, just below or just above a likely tile size, or anything small. */
static int64_t draw_extent(rng *r) {
    if (percent(r, 25))
        return random_between(r, 1, 40);
    const int64_t tile = ONE_OF(r, 8, 8, 16, 16, 24, 32, 32, 48, 64, 64, 96, 128, 160, 256);
    return tile + ONE_OF(r, 0, 0, 0, 0, 0, -1, 1, -4, 4, 8);
}

/* Leaves in c and k the channels of one group. */
static void draw_channels(test_case *t, int64_t layer, rng *r) {
    t->c = draw_extent(r);
    t->k = percent(r, 30) ? t->c : draw_extent(r);
    if (layer == LAYER_THIN) {
        *(percent(r, 60) ? &t->c : &t->k) = random_between(r, 1, 4);
    } else if (layer == LAYER_GROUPED) {
        t->groups = ONE_OF(r, 2, 2, 3, 4, 5, 8, 32);
        t->c = ONE_OF(r, 2, 3, 4, 4, 8, 8, 16, 17, 32, 64);
        t->k = percent(r, 60) ? t->c : ONE_OF(r, 1, 2, 4, 5, 8, 16, 32);
    } else if (layer == LAYER_DEPTHWISE) {
        t->groups = t->c;
        t->c = 1;
        t->k = ONE_OF(r, 1, 1, 1, 1, 2, 3);
    }
}

/* The same filter on every axis, padded to keep the size or not at all. */
static void draw_usual_filter(test_case *t, int64_t layer, rng *r) {
    int64_t taps = ONE_OF(r, 1, 1, 2, 3, 3, 3, 3, 3, 3, 4, 5, 7);
    if ((layer == LAYER_DEPTHWISE || t->axes == 1) && t->axes < 3 && percent(r, 25))
        taps = ONE_OF(r, 7, 9, 11, 13, 16, 31);
    const int64_t stride = ONE_OF(r, 1, 1, 1, 1, 1, 1, 1, 2, 2, taps < 5 ? taps : 2);
    const int64_t dilation = stride == 1 && percent(r, 12) ? ONE_OF(r, 2, 2, 3, 4) : 1;
    const int64_t padding = percent(r, 80) ? (taps - 1) * dilation / 2 : 0;
    for (int axis = 0; axis < CG_MAX_SPATIAL; axis++) {
        t->taps[axis] = taps;
        t->stride[axis] = stride;
        t->dilation[axis] = dilation;
        t->before[axis] = t->after[axis] = padding;
    }
}

static void draw_odd_filter(test_case *t, rng *r) {
    for (int axis = 0; axis < CG_MAX_SPATIAL; axis++) {
        t->taps[axis] = ONE_OF(r, 1, 2, 3, 3, 4, 5);
        t->stride[axis] = ONE_OF(r, 1, 1, 1, 2, 2, 3, 4);
        t->dilation[axis] = ONE_OF(r, 1, 1, 1, 2, 3);
        t->before[axis] = ONE_OF(r, 0, 0, 1, 1, 2, 3, 5);
        t->after[axis] = ONE_OF(r, 0, 0, 1, 1, 2, 3, 5);
    }
}

static void draw_geometry(test_case *t, int64_t layer, rng *r) {
    t->n = percent(r, 1) ? 0 : ONE_OF(r, 1, 1, 2, 2, 2, 3, 3, 4, 5, 9);
    t->unbatched = percent(r, 5);
    t->axes = ONE_OF(r, 1, 2, 2, 2, 3, 3);
    t->transposed = percent(r, 15);
    t->same = percent(r, 8);
    if (percent(r, 60))
        draw_usual_filter(t, layer, r);
    else
        draw_odd_filter(t, r);
    for (int axis = 0; axis < CG_MAX_SPATIAL; axis++) {
        t->size[axis] = axis == t->axes - 1 ? draw_extent(r) : random_between(r, 1, 20);
        t->output_padding[axis] = ONE_OF(r, 0, 0, 1, 2);
    }
    if (t->axes == 1)
        t->size[0] *= ONE_OF(r, 1, 1, 2, 5, 8);
}

/* As a layer of a real network is: whole packets of channels, and mostly pointwise. */
static void align(test_case *t, rng *r) {
    t->c = (t->c + ROW_ALIGNMENT - 1) / ROW_ALIGNMENT * ROW_ALIGNMENT;
    t->k = (t->k + ROW_ALIGNMENT - 1) / ROW_ALIGNMENT * ROW_ALIGNMENT;
    t->groups = ONE_OF(r, 1, 1, 1, 1, 2, 3);
    if (percent(r, 40))
        return;
    const int64_t stride = ONE_OF(r, 1, 1, 1, 1, 2);
    for (int axis = 0; axis < CG_MAX_SPATIAL; axis++) {
        t->taps[axis] = 1;
        t->stride[axis] = stride;
        t->before[axis] = t->after[axis] = t->output_padding[axis] = 0;
    }
    t->size[t->axes - 1] *= ROW_ALIGNMENT;
}

/* A depthwise layer that keeps the size of its small planes. */
static void make_planes(test_case *t, rng *r) {
    t->axes = 2;
    t->transposed = t->same = false;
    t->groups = t->c + 1;
    t->c = t->k = 1;
    for (int axis = 0; axis < t->axes; axis++) {
        t->size[axis] = ONE_OF(r, 2, 3, 7, 7, 8, 10, 14, 14, 19, 28, 32);
        t->taps[axis] = ONE_OF(r, 2, 3, 3, 3, 4, 5, 5, 7);
        t->stride[axis] = t->dilation[axis] = 1;
        t->before[axis] = percent(r, 70) ? t->taps[axis] / 2 : random_between(r, 0, t->taps[axis] - 1);
        t->after[axis] = t->taps[axis] - 1 - t->before[axis];
    }
}

/* A pointwise layer with a few outputs. */
static void make_head(test_case *t, rng *r) {
    t->transposed = false;
    t->groups = 1;
    t->c = ROW_ALIGNMENT * ONE_OF(r, 1, 2, 3, 4, 4, 6, 8, 12, 16, 31);
    t->k = random_between(r, 1, 4);
    for (int axis = 0; axis < CG_MAX_SPATIAL; axis++) {
        t->taps[axis] = t->stride[axis] = 1;
        t->before[axis] = t->after[axis] = t->output_padding[axis] = 0;
    }
    t->size[0] *= percent(r, 70) ? ROW_ALIGNMENT : 1;
}

static int64_t draw_type(rng *r) {
    return ONE_OF(r, CG_FLOAT32, CG_FLOAT32, CG_FLOAT32, CG_BFLOAT16, CG_BFLOAT16, CG_FLOAT16, CG_FLOAT64);
}

static int64_t draw_odd_layout(rng *r) {
    int64_t layout = percent(r, 50) ? LAYOUT_LAST : 0;
    for (int64_t flag = LAYOUT_SHUFFLED; flag <= LAYOUT_OFFSET; flag <<= 1)
        layout |= percent(r, 12) ? flag : 0;
    return layout;
}

static int64_t draw_choice(rng *r) {
    if (percent(r, 4))
        return ONE_OF(r, CHOICE_NOTHING, CHOICE_STRAY);
    return random_between(r, CHOICE_SLICE, CHOICE_QUARTER);
}

static edit_kinds draw_edits(rng *r) {
    const int64_t activation = percent(r, 25) ? random_between(r, CG_RELU, CG_LEAKY_RELU) : CG_NO_ACTIVATION;
    if (percent(r, 15))
        return (edit_kinds){.scale = FACTOR_CHANNEL, .shift = FACTOR_CHANNEL, .activation = activation};
    if (percent(r, 12))
        return (edit_kinds){.channels = CHOICE_QUARTER};
    edit_kinds kinds = {.activation = activation};
    kinds.scale = percent(r, 50) ? random_between(r, FACTOR_NUMBER, FACTOR_ANY) : FACTOR_NONE;
    kinds.shift = percent(r, 40) ? random_between(r, FACTOR_NUMBER, FACTOR_ANY) : FACTOR_NONE;
    kinds.channels = percent(r, 40) ? draw_choice(r) : CHOICE_ALL;
    kinds.samples = percent(r, 25) ? draw_choice(r) : CHOICE_ALL;
    kinds.window = percent(r, 25) ? ONE_OF(r, WINDOW_BOX, WINDOW_BOX, WINDOW_STEPPED) : WINDOW_ALL;
    return kinds;
}

static void draw_extras(test_case *t, rng *r) {
    if (percent(r, 40)) {
        t->x_layout = draw_odd_layout(r);
        t->w_layout = draw_odd_layout(r);
        t->y_layout = draw_odd_layout(r);
    }
    if (percent(r, 35) || t->pass == PASS_MATERIALIZE)
        t->x = draw_edits(r);
    if (percent(r, 50))
        t->dy = draw_edits(r);
    t->result_type = percent(r, 25) ? draw_type(r) : 0;
    t->accumulate = percent(r, 25);
    t->per_sample = percent(r, 20);
    t->compact = percent(r, 15);
    t->benchmark = percent(r, 2);
    t->deterministic = percent(r, 10);
    t->one_call = percent(r, 10);
    if (percent(r, 35))
        t->limit = percent(r, 25) ? 0 : (int64_t)random_log_uniform(r, 100, 1e6);
}

static int64_t draw_plant(rng *r) {
    if (percent(r, 60))
        return 0;
    return ONE_OF(r, PLANT_NAN, PLANT_NAN, PLANT_INF, PLANT_INF, PLANT_NAN | PLANT_INF, PLANT_HUGE,
                  PLANT_ZEROS, PLANT_ZEROS, PLANT_INF | PLANT_ZEROS, PLANT_INF | PLANT_FLOOD,
                  PLANT_NAN | PLANT_FLOOD);
}

typedef struct footprint {
    double multiply_adds, largest; /* `largest` counts a tensor's elements */
} footprint;

/* Of a case whose c and k are still those of one group. */
static footprint measure(test_case t) {
    t.c *= t.groups;
    t.k *= t.groups;
    case_settle(&t);
    const sample_cost one = case_sample_cost(&t);
    const double n = (double)t.n, images = n * fmax(one.input, one.output);
    return (footprint){n * one.multiply_adds, fmax(images, one.weight * (t.per_sample ? n : 1))};
}

/* Halving keeps an extent at or just above a tile size. The batch and outer axes give way first. */
static void shrink(test_case *t, double budget, rng *r) {
    for (int i = 0; i < SHRINK_TRIES; i++) {
        const footprint now = measure(*t);
        if (now.multiply_adds + ELEMENT_COST * now.largest <= budget)
            return;
        const int64_t axis = percent(r, 70) && t->axes > 1 ? random_between(r, 0, t->axes - 2) : t->axes - 1;
        int64_t *const extents[] = {&t->size[axis], &t->n, &t->c, &t->k, &t->groups, &t->taps[axis]};
        const int64_t which = ONE_OF(r, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, i < SHRINK_TRIES / 4 ? 0 : 5);
        const bool keeps_its_kind = *extents[which] > 2 || which == 0;
        if (keeps_its_kind)
            *extents[which] = (*extents[which] + 1) / 2;
    }
}

test_case draw_case(const draw_options *options, rng *r) {
    test_case t = default_case;
    t.pass = ONE_OF(r, CG_FORWARD, CG_FORWARD, CG_GRAD_INPUT, CG_GRAD_INPUT, CG_GRAD_WEIGHT, CG_GRAD_WEIGHT,
                    CG_GRAD_WEIGHT);
    if (percent(r, 15))
        t.pass = random_between(r, CG_GRAD_BIAS, options->materialize ? PASS_MATERIALIZE : CG_WEIGHT_NORMS);
    t.type = draw_type(r);
    t.bias = percent(r, 40);
    t.tf32 = t.type == CG_FLOAT32 && percent(r, 60);
    t.threads = ONE_OF(r, 0, 1, 1, 2, 3, 4, 7);
    t.unguarded = percent(r, 30);
    t.real = percent(r, 20);
    t.seed = random_between(r, 0, MOST_SEED);
    t.plant = draw_plant(r);
    t.real |= t.plant == PLANT_ZEROS; /* small integers cancel without a trace */
    t.x_layout = t.w_layout = t.y_layout = percent(r, 50) ? LAYOUT_LAST : 0;

    const int64_t any_layer = percent(r, 45) ? LAYER_DENSE : random_between(r, LAYER_THIN, LAYER_DEPTHWISE);
    const int64_t layer = options->layer == LAYER_ANY ? any_layer : options->layer;
    const bool plain = options->plain || percent(r, 30);
    draw_geometry(&t, layer, r);
    if (!plain)
        draw_extras(&t, r);
    case_read(&t, options->pinned);
    t.groups = 1;
    draw_channels(&t, layer, r);
    shrink(&t, random_log_uniform(r, LEAST_BUDGET, MOST_BUDGET) * (double)options->scale / 100, r);
    if (layer == LAYER_ALIGNED)
        align(&t, r);
    if (layer == LAYER_PLANES)
        make_planes(&t, r);
    if (layer == LAYER_HEAD)
        make_head(&t, r);
    if (!plain && percent(r, 20)) {
        const double bytes = measure(t).largest * (double)element_bytes((cg_dtype)t.type);
        t.slice_bytes = (int64_t)fmax(bytes / random_log_uniform(r, 1.1, 20), LEAST_SLICE_BYTES);
    }
    t.c *= t.groups;
    t.k *= t.groups;
    case_read(&t, options->pinned);
    case_settle(&t);
    return t;
}

test_case draw_sibling(const draw_options *options, test_case t, rng *r) {
    t.seed = random_between(r, 0, MOST_SEED);
    t.n += t.n > 1 ? random_between(r, 0, 2) : 0;
    for (int axis = 0; axis < t.axes; axis++) {
        const int64_t step = axis == t.axes - 1 ? ROW_ALIGNMENT * t.stride[axis] : 1;
        t.size[axis] += step * random_between(r, 0, t.size[axis] / step / 2);
    }
    case_read(&t, options->pinned);
    case_settle(&t);
    return t;
}
