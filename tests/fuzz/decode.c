#include "decode.h"

#include "../c/support/check.h"

static const double MOST_MULTIPLY_ADDS = 6e4, MOST_ELEMENTS = 6e3;

static edit_kinds decode_edits(bytes *b) {
    edit_kinds kinds;
    kinds.scale = take(b, FACTOR_NONE, FACTOR_ANY);
    kinds.shift = take(b, FACTOR_NONE, FACTOR_ANY);
    kinds.channels = take(b, CHOICE_ALL, CHOICE_STRAY);
    kinds.samples = take(b, CHOICE_ALL, CHOICE_STRAY);
    kinds.window = take(b, WINDOW_ALL, WINDOW_STEPPED);
    return kinds;
}

/* Mostly small, so that most inputs stay within the budget. */
static int64_t decode_extent(bytes *b) {
    return TAKE_ONE_OF(b, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 65);
}

static void decode_geometry(bytes *b, test_case *t) {
    t->n = TAKE_ONE_OF(b, 1, 2, 3, 5, 0);
    t->groups = decode_extent(b);
    t->c = t->groups * decode_extent(b);
    t->k = t->groups * decode_extent(b);
    t->axes = take(b, 1, CG_MAX_SPATIAL);
    for (int axis = 0; axis < CG_MAX_SPATIAL; axis++) {
        t->size[axis] = decode_extent(b);
        t->taps[axis] = TAKE_ONE_OF(b, 1, 3, 3, 3, 2, 4, 5, 7, 17);
        t->stride[axis] = TAKE_ONE_OF(b, 1, 1, 1, 2, 2, 3, 4, 9, 40);
        t->dilation[axis] = TAKE_ONE_OF(b, 1, 1, 1, 1, 2, 3, 6, 19);
        t->before[axis] = TAKE_ONE_OF(b, 0, 0, 1, 1, 2, 3, 8, 37);
        t->after[axis] = TAKE_ONE_OF(b, 0, 0, 1, 1, 2, 3, 8, 37);
        t->output_padding[axis] = take(b, 0, 3);
    }
}

static void decode_options(bytes *b, test_case *t) {
    int64_t *const flags[] = {&t->unbatched,  &t->transposed, &t->same,     &t->bias,      &t->accumulate,
                              &t->per_sample, &t->compact,    &t->one_call, &t->unguarded, &t->real};
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        *flags[i] = take(b, 0, 1);
    t->result_type = take(b, 0, CG_FLOAT16);
    t->limit = TAKE_ONE_OF(b, t->limit, t->limit, 0, 255, 256, 600, 2000, 7000, 30000, 200000);
    t->slice_bytes = TAKE_ONE_OF(b, 0, 0, 0, 0, 256, 1000, 5000);
    t->threads = take(b, 1, 4);
    t->seed = take(b, 0, UINT8_MAX);
}

static bool is_small(const test_case *t) {
    const sample_cost one = case_sample_cost(t);
    const double n = t->n ? (double)t->n : 1;
    return n * one.multiply_adds <= MOST_MULTIPLY_ADDS &&
           n * (one.input + one.output) + one.weight <= MOST_ELEMENTS;
}

bool decode_case(bytes *b, test_case *t) {
    *t = default_case;
    t->pass = take(b, CG_FORWARD, PASS_MATERIALIZE);
    t->type = take(b, CG_FLOAT32, CG_FLOAT16);
    decode_geometry(b, t);
    decode_options(b, t);
    t->x_layout = take(b, 0, UINT8_MAX);
    t->w_layout = take(b, 0, UINT8_MAX);
    t->y_layout = take(b, 0, UINT8_MAX);
    t->x = decode_edits(b);
    t->dy = decode_edits(b);
    case_settle(t);
    return is_small(t);
}
