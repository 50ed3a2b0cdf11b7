/* One call, described in a line such as "pass=weight type=bf16 c=64 k=64 size=9x16 taps=3 pad=1".
 * What the line leaves open (the data, which channels are chosen, the strides) follows from its seed. */
#ifndef TESTS_CASE_H
#define TESTS_CASE_H

#include "convgrad.h"
#include "settings.h"

enum { PASS_MATERIALIZE = CG_WEIGHT_NORMS + 1 }; /* cg_materialize of the input */

/* Along which axes a scale or shift varies. */
enum {
    FACTOR_NONE,
    FACTOR_NUMBER,
    FACTOR_CHANNEL,
    FACTOR_SAMPLE,
    FACTOR_PLANE, /* samples and channels */
    FACTOR_FULL,
    FACTOR_MASK, /* full, of booleans */
    FACTOR_ANY   /* some axes or none, in any type and layout */
};

enum {
    CHOICE_ALL,
    CHOICE_SLICE,
    CHOICE_MASK,
    CHOICE_INT32, /* indices with repeats, some negative */
    CHOICE_INT64,
    CHOICE_QUARTER, /* distinct indices, as from a top-k */
    CHOICE_NOTHING,
    CHOICE_STRAY /* indices, one of them out of range */
};

enum { WINDOW_ALL, WINDOW_BOX, WINDOW_STEPPED };

/* Flags: what is planted in the data. See plant.h. */
enum {
    PLANT_NAN = 1 << 0,
    PLANT_INF = 1 << 1,
    PLANT_HUGE = 1 << 2,
    PLANT_ZEROS = 1 << 3,
    PLANT_FLOOD = 1 << 4
};

typedef struct edit_kinds {
    int64_t scale, shift, channels, samples, window;
    int64_t activation; /* a cg_activation, up to CG_LEAKY_RELU */
} edit_kinds;

typedef struct test_case {
    int64_t pass, type, result_type;    /* a result_type of 0 is `type` */
    int64_t n, c, k, groups, unbatched; /* c and k are the channels of input and output */
    int64_t axes, size[CG_MAX_SPATIAL]; /* of the input */
    int64_t taps[CG_MAX_SPATIAL], stride[CG_MAX_SPATIAL], dilation[CG_MAX_SPATIAL];
    int64_t before[CG_MAX_SPATIAL], after[CG_MAX_SPATIAL], output_padding[CG_MAX_SPATIAL];
    int64_t transposed, same, bias, accumulate, per_sample, compact;
    int64_t x_layout, w_layout, y_layout; /* whether the pass reads that tensor or writes it */
    edit_kinds x, dy;
    int64_t limit, slice_bytes, threads, tf32, winograd, benchmark, deterministic;
    int64_t one_call;  /* through cg_conv_run */
    int64_t unguarded; /* buffers of the exact size, for sanitizers to see stray reads */
    int64_t real;      /* real numbers and a tolerance, in place of small integers and equality */
    int64_t plant;
    int64_t seed;
} test_case;

extern const test_case default_case;
extern const setting case_settings[];

/* Applies key=value words, separated by spaces. Besides the keys of case_settings, `pad` sets both paddings
 * and `layout` all layouts; `size` sets `axes` too. */
void case_read(test_case *t, const char *line);
void case_write(FILE *file, const test_case *t);

/* Makes the call a legal one: drops what has no meaning in its pass, and enlarges sizes that do not fit. */
void case_settle(test_case *t);

int64_t case_output_size(const test_case *t, int axis);
int64_t case_padding_before(const test_case *t, int axis);

/* One sample's share of a settled case: the elements of each tensor, and the arithmetic. */
typedef struct sample_cost {
    double input, output, weight, multiply_adds;
} sample_cost;

sample_cost case_sample_cost(const test_case *t);

static inline bool case_reads_input(const test_case *t) {
    return t->pass != CG_GRAD_INPUT && t->pass != CG_GRAD_BIAS;
}

static inline bool case_reads_weight(const test_case *t) {
    return t->pass == CG_FORWARD || t->pass == CG_GRAD_INPUT;
}

static inline bool case_reads_grad_output(const test_case *t) {
    return t->pass != CG_FORWARD && t->pass != PASS_MATERIALIZE;
}

#endif
