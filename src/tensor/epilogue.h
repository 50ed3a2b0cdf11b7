/* What is done to an image's sums before they are stored, and what is learnt of the values that are. */
#ifndef CG_TENSOR_EPILOGUE_H
#define CG_TENSOR_EPILOGUE_H

#include "tensor/view.h"

/* Its steps, in order. A family lists those that it applies; plan/finish.c does the others'. */
enum {
    CG_EPILOGUE_BIAS = 1,
    CG_EPILOGUE_RESIDUAL = 2,
    CG_EPILOGUE_RELU_GRADIENT = 4,
    CG_EPILOGUE_STATISTICS = 8,     /* of each channel, for a norm that reads the result */
    CG_EPILOGUE_GRADIENT_SUMS = 16, /* likewise, where the result is that norm's grad_output */
    CG_EPILOGUE_BY_SAMPLE = 32,     /* those sums are a group norm's */

    /* No family lists these, or it would claim a step that is added later. */
    CG_EPILOGUE_ELEMENTWISE = CG_EPILOGUE_RESIDUAL | CG_EPILOGUE_RELU_GRADIENT,
    CG_EPILOGUE_SUMS = CG_EPILOGUE_STATISTICS | CG_EPILOGUE_GRADIENT_SUMS,
    CG_EPILOGUE_LATE = CG_EPILOGUE_ELEMENTWISE | CG_EPILOGUE_SUMS
};

enum { CG_LATE_RESIDUAL, CG_LATE_RELU_OUTPUT, CG_LATE_NORM_INPUT, CG_LATE_IMAGES };
enum { CG_LATE_MEAN, CG_LATE_INVSTD, CG_LATE_WEIGHT, CG_LATE_BIAS, CG_LATE_VECTORS };

/* The *late* steps work on the rounded result. A family that applies them gets its problem whole and
 * unstaged. It leaves the sums as norm/partials.h says; without such a family the norm takes them itself. */
typedef struct cg_late_steps {
    cg_view images[CG_LATE_IMAGES];   /* each is absent, or has the result's shape and type */
    cg_view vectors[CG_LATE_VECTORS]; /* for gradient sums: the norm's, along CG_N and CG_C */
    int32_t sums;                     /* 0, or one of CG_EPILOGUE_SUMS */
    int32_t activation;               /* for gradient sums, which are taken behind it */
    int64_t group;                    /* the channels of a group norm's; else 0 */
    double slope;
    int64_t negative_passes; /* whether the ReLU stops only what its output is zero for */
} cg_late_steps;

typedef struct cg_epilogue {
    cg_view bias; /* optional: [1, channels of the result, 1, 1, 1] */
    cg_late_steps late;
} cg_epilogue;

enum { CG_EPILOGUE_VIEWS = 1 + CG_LATE_IMAGES + CG_LATE_VECTORS };

static inline unsigned cg_epilogue_steps(const cg_epilogue *epilogue) {
    const cg_view *images = epilogue->late.images;
    return (epilogue->bias.dtype != CG_ABSENT ? CG_EPILOGUE_BIAS : 0U) |
           (images[CG_LATE_RESIDUAL].dtype != CG_ABSENT ? CG_EPILOGUE_RESIDUAL : 0U) |
           (images[CG_LATE_RELU_OUTPUT].dtype != CG_ABSENT ? CG_EPILOGUE_RELU_GRADIENT : 0U) |
           (unsigned)epilogue->late.sums | (epilogue->late.group ? CG_EPILOGUE_BY_SAMPLE : 0U);
}

/* How many tensors of the result's size the late steps read. */
static inline int cg_late_reads(const cg_late_steps *late) {
    int count = 0;
    for (int i = 0; i < CG_LATE_IMAGES; i++)
        count += late->images[i].dtype != CG_ABSENT;
    return count;
}

#endif
