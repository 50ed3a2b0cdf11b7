/* From the caller's cg_conv to the canonical problem. */
#ifndef CG_CONV_CALL_H
#define CG_CONV_CALL_H

#include "conv/geometry.h"
#include "conv/problem.h"
#include "tensor/tensor.h"

/* Where the problem has only the chosen channels of grad_output, side by side; see plan/gathering.h. */
typedef struct cg_gathering {
    cg_selection chosen; /* CG_SELECTION_ALL if it has all */
    cg_view whole;       /* the call's own w */
    int64_t lists_at;    /* in the workspace */
} cg_gathering;

typedef struct cg_call {
    const cg_conv *conv;
    cg_geometry geometry;
    cg_site site;
    cg_dtype dtype; /* of the operands */
    cg_problem problem;
    bool runs_now; /* it is not only planned, so planning may run it too */

    /* The workspace starts with edited copies, to which the problem's views refer without a pointer: one of
     * grad_output that several calls share, and then one of the weight. */
    int64_t shared_bytes, weight_bytes;
    cg_gathering gathering;
    cg_operand weight; /* with weight_bytes: what that copy is made from */

    cg_conv widened; /* what `conv` points to, if the caller's struct is of an earlier release */
} cg_call;

static inline bool cg_pass_reads_input(cg_pass pass) { return pass != CG_GRAD_INPUT && pass != CG_GRAD_BIAS; }
static inline bool cg_pass_reads_weight(cg_pass pass) { return pass == CG_FORWARD || pass == CG_GRAD_INPUT; }
static inline bool cg_pass_reads_grad_output(cg_pass pass) { return pass != CG_FORWARD; }

static inline cg_operand *cg_grad_output_of(const cg_conv *conv, cg_problem *problem) {
    return conv->transposed && conv->pass != CG_GRAD_BIAS ? &problem->x : &problem->y;
}

/* Checks all of `conv`, and fills in everything. */
cg_status cg_call_check(const cg_conv *conv, cg_call *call);

/* Checks all but the result, and describes one that would fit. */
cg_status cg_call_describe_result(const cg_conv *conv, cg_tensor *result);

#endif
