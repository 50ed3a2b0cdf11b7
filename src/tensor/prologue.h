/* A norm's map whose result is the image that a convolution reads. A family may apply it as it loads. */
#ifndef CG_TENSOR_PROLOGUE_H
#define CG_TENSOR_PROLOGUE_H

#include <stdbool.h>
#include <stdint.h>

/* The norm is a batch norm with given statistics, and its images have the type and strides of the operand,
 * which is plain. A family that applies it gets its problem whole and unstaged. All zeros is none. */
typedef struct cg_prologue {
    const struct cg_norm_problem *norm; /* NULL while planning */
    int32_t activation;
    uint8_t images;  /* that it reads: the norm's input, and then perhaps its residual or grad_output */
    uint8_t readers; /* of the operand, beside this pass: the group's other passes, and the caller */
    bool backward;
    bool in_place; /* the operand is one of those images */
} cg_prologue;

#endif
