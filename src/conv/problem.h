/* The canonical problem: every call as one 3D, untransposed convolution.
 *
 * It relates x [N, C, ...], w [K, C / groups, taps...] and y [N, K, ...]. Along each spatial axis, position o
 * of y and tap t of w meet position
 *
 *     o * stride + t * dilation - pad
 *
 * of x. The extents of x and y are independent and `pad` may be negative or exceed the filter. That lets
 * windows and slices be mere views. A transposed convolution is the same problem with x and y exchanged.
 *
 * A sum has no term for a position that is outside its view or not chosen. A kernel may multiply a zero in
 * its place, but must then recompute each sum that is not finite, as that zero may have met a NaN or
 * infinity.
 *
 * Engines never see an extent of 0. The structs have no padding bytes, as plans are found by their bytes. */
#ifndef CG_CONV_PROBLEM_H
#define CG_CONV_PROBLEM_H

#include "tensor/epilogue.h"
#include "tensor/operand.h"
#include "tensor/prologue.h"

typedef enum cg_op {
    CG_OP_FORWARD,     /* writes y from x, w and the epilogue */
    CG_OP_DATA,        /* writes x from y, w and the epilogue */
    CG_OP_WEIGHT,      /* writes w from x and y */
    CG_OP_BIAS,        /* writes w, shaped [K, 1, 1, 1, 1], with the sums of y's channels; x is absent */
    CG_OP_WEIGHT_NORMS /* writes norms from x and y; w has a shape only */
} cg_op;

/* Other gradients that a CG_OP_WEIGHT overwrites, from the same reading of y; mostly absent. With any of them
 * there are no selections, and the result is neither compact nor per sample. See plan/fused.h. */
typedef struct cg_fused_gradients {
    cg_view x, filters; /* the gradient of x, which has x's shape, and the weight that it comes from */
    cg_view bias;       /* as the w of a CG_OP_BIAS */
} cg_fused_gradients;

typedef struct cg_problem {
    cg_op op;
    cg_device device;
    int32_t threads; /* at least 1 on the CPU, 0 on a GPU */

    /* What is read shares one type; the result may have any float type, and has no edits. */
    cg_operand x, y;
    cg_view w;
    cg_epilogue epilogue; /* of a forward or data pass, or of a fused gradient of x */
    cg_prologue prologue; /* likewise, of the image that it reads */
    cg_view norms;        /* [N, 1, 1, 1, 1] */
    cg_fused_gradients fused;

    /* While a staged problem runs, the one that it was copied from; else NULL. See cg_problem_unstaged. */
    const struct cg_problem *unstaged;

    int64_t groups;
    int64_t stride[CG_MAX_SPATIAL], dilation[CG_MAX_SPATIAL], pad[CG_MAX_SPATIAL];
    int64_t sample_stride; /* per_sample: elements from one sample's w to the next */

    bool accumulate;
    bool per_sample;   /* N is then at least 2 */
    bool compact_rows; /* w keeps its full shape, but row j in memory is entry j of y's channel selection */
    bool compact_columns; /* likewise for w's second axis and x's channel selection; groups is 1 */
    bool allow_tf32;      /* set only for float32 on a GPU */
    bool deterministic;
    bool allow_winograd;   /* set only on the CPU */
    bool relu_output_is_x; /* of a fused gradient of x: the two are one tensor, so it is read once */
} cg_problem;

/* The view that the problem writes. */
const cg_view *cg_problem_result(const cg_problem *problem);

/* The same sums into the same result, from the operands as they were before staging. A copy holds zeros for
 * padding and for what is not chosen, so only these tell which terms a sum has. They may be of another type.
 */
cg_problem cg_problem_unstaged(const cg_problem *problem);

/* Those of both operands. */
static inline unsigned cg_problem_edits(const cg_problem *problem) {
    return cg_operand_edits(&problem->x) | cg_operand_edits(&problem->y);
}

static inline bool cg_problem_has_selections(const cg_problem *problem) {
    return cg_problem_edits(problem) & CG_EDIT_SELECTIONS;
}

/* Whether it writes no element; whether every sum it writes has no terms. */
bool cg_problem_is_empty(const cg_problem *problem);
bool cg_problem_has_no_terms(const cg_problem *problem);

/* Whether its result is a sum over pixels. */
static inline bool cg_problem_reduces(const cg_problem *problem) {
    return problem->op != CG_OP_FORWARD && problem->op != CG_OP_DATA;
}

static inline bool cg_problem_fuses_x(const cg_problem *problem) {
    return problem->fused.x.dtype != CG_ABSENT;
}
static inline bool cg_problem_fuses_bias(const cg_problem *problem) {
    return problem->fused.bias.dtype != CG_ABSENT;
}

/* The view that the epilogue is for. */
static inline const cg_view *cg_problem_image(const cg_problem *problem) {
    return problem->op == CG_OP_WEIGHT ? &problem->fused.x : cg_problem_result(problem);
}

static inline unsigned cg_problem_late_steps(const cg_problem *problem) {
    return cg_epilogue_steps(&problem->epilogue) & CG_EPILOGUE_LATE;
}

/* Takes the sums away, and with CG_EPILOGUE_LATE the other late steps too. */
void cg_problem_drop_steps(cg_problem *problem, unsigned steps);

/* The view that the prologue is for. */
static inline const cg_view *cg_problem_source(const cg_problem *problem) {
    return &(problem->op == CG_OP_FORWARD ? &problem->x : &problem->y)->view;
}

/* Whether a kernel that applies the prologue must also write what it gives. */
static inline bool cg_problem_writes_source(const cg_problem *problem) {
    return problem->prologue.readers > cg_problem_fuses_x(problem);
}

/* Takes the fused gradients away, and their prologue and epilogue with them. */
static inline void cg_problem_unfuse(cg_problem *problem) {
    if (cg_problem_fuses_x(problem)) {
        problem->prologue = (cg_prologue){0};
        problem->epilogue = (cg_epilogue){0};
    }
    problem->fused = (cg_fused_gradients){0};
    problem->relu_output_is_x = false;
}

enum { CG_PROBLEM_VIEWS = 2 * CG_OPERAND_VIEWS + CG_EPILOGUE_VIEWS + 5 };

/* Lists every view in the problem, absent ones too. */
void cg_problem_views(cg_problem *problem, cg_view *views[CG_PROBLEM_VIEWS]);

/* Clears what may change between runs of a plan: pointers, numbers and the origins of selections. */
void cg_problem_strip(cg_problem *problem);

/* The type in which it multiplies. */
static inline cg_dtype cg_problem_dtype(const cg_problem *problem) {
    return cg_problem_source(problem)->dtype;
}

static inline bool cg_problem_is_compact(const cg_problem *problem) {
    return problem->compact_rows || problem->compact_columns;
}

static inline bool cg_problem_is_sequence(const cg_problem *problem) {
    return cg_view_pixels(&problem->x.view) == problem->x.view.shape[CG_W] &&
           cg_view_pixels(&problem->y.view) == problem->y.view.shape[CG_W];
}

/* Positions of x that one position of y reaches across, along spatial axis 0, 1 or 2. */
static inline int64_t cg_problem_reach(const cg_problem *problem, int spatial) {
    return (problem->w.shape[CG_D + spatial] - 1) * problem->dilation[spatial] + 1;
}

/* Floating-point operations and least bytes moved, with everything chosen. */
double cg_problem_flops(const cg_problem *problem);
double cg_problem_bytes(const cg_problem *problem);

#endif
