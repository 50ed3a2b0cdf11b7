/* Random cases: mostly the kinds of layer that networks have, at sizes around the kernels' tiles. */
#ifndef TESTS_DRAW_H
#define TESTS_DRAW_H

#include "case.h"
#include "random.h"

enum {
    LAYER_ANY,
    LAYER_DENSE,
    LAYER_THIN,
    LAYER_GROUPED,
    LAYER_DEPTHWISE,
    LAYER_ALIGNED,
    LAYER_PLANES,
    LAYER_HEAD
};

typedef struct draw_options {
    int64_t layer;
    int64_t plain;      /* no edits, options, limits or odd layouts, but for those pinned */
    int64_t scale;      /* percent of the usual amount of arithmetic */
    bool materialize;   /* whether PASS_MATERIALIZE may be drawn */
    const char *pinned; /* words of a case, which hold in every draw */
} draw_options;

test_case draw_case(const draw_options *options, rng *r);

/* The same layer, types and kinds of edits, on another batch and image, with other data and choices. On a GPU
 * it can often use the same compiled kernels. */
test_case draw_sibling(const draw_options *options, test_case t, rng *r);

#endif
