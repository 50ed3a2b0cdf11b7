/* What the planner asks of an engine.
 *
 * An engine is a list of kernel families. A family lists the edits and the steps of an epilogue that it
 * applies, and never sees a problem with others. It declines whatever else it does not do well: a result
 * type, accumulation, compact or per-sample results, strides, irregular geometry. The planner then offers it
 * slices of the problem whose operands are staged, plain and dense, in the workspace (see staging.h). Each
 * device has one family that serves every problem without a workspace. */
#ifndef CG_PLAN_FAMILY_H
#define CG_PLAN_FAMILY_H

#include "conv/problem.h"
#include "tensor/backend.h"

enum { CG_DETAIL_BYTES = 96 };

typedef struct cg_estimate {
    double seconds;   /* a rough forecast, comparable among the families of one device */
    size_t workspace; /* what that speed needs; above the limit, it makes the planner slice */

    /* Whether it would load that operand slowly and several times over, so that a plain copy may pay. */
    bool wants_copy_of_x, wants_copy_of_y;

    /* Whether it would copy the tensors to channels-last and back, more slowly than staging does. */
    bool transposes_slowly;
} cg_estimate;

/* Lazy operands promise not to be copied, so where they are after all, it is done in this little memory,
 * unless that is more than so many times slower. */
#define CG_LAZY_COPY_BYTES ((int64_t)31 << 20)
#define CG_LAZY_COPY_SLOWDOWN 1.3

typedef struct cg_prepared {
    void *state; /* read-only from here on: runs may be concurrent */
    size_t workspace;
    int64_t parts;                /* of each channel's sums, if the epilogue takes any */
    char detail[CG_DETAIL_BYTES]; /* for cg_plan_kernel: the tile or configuration chosen; may stay empty */
} cg_prepared;

/* Gives it a copy of `state`, which `free` releases. */
cg_status cg_prepared_keep(cg_prepared *prepared, const void *state, size_t bytes);

typedef struct cg_family {
    const char *name;

    /* Whether it takes views that span 2^31 bytes or more. */
    bool wide;

    /* Whether it serves the problem, and at what cost within `limit` bytes if it can keep to that. Called
     * many times for one plan, so it compiles and allocates nothing, and also when the engine's library is
     * missing. */
    bool (*estimate)(const cg_problem *problem, size_t limit, cg_estimate *estimate);

    /* Gets ready for a problem that `estimate` accepted, within `limit` bytes. Variant 0 is the family's own
     * choice; benchmarking asks for 1, 2, ... until CG_UNSUPPORTED. `prepared` arrives zeroed. */
    cg_status (*prepare)(const cg_problem *problem, size_t limit, int variant, cg_prepared *prepared);

    /* Runs the prepared problem, now with its pointers and numbers, without allocating or waiting. The
     * workspace holds garbage and is aligned to CG_WORKSPACE_ALIGNMENT. */
    cg_status (*run)(const void *state, const cg_problem *problem, void *workspace, void *stream);

    void (*release)(void *state); /* NULL if there is no state */

    unsigned edits;    /* a set of CG_EDIT_ */
    unsigned epilogue; /* a set of CG_EPILOGUE_ */

    bool applies_prologue;

    /* Whether it is offered problems with fused gradients, which come whole and unstaged. */
    bool fuses_gradients;

    bool last_resort; /* it serves every problem, slowly */

    /* It does not recompute sums that are not finite (conv/problem.h). Where staging puts zeros in the place
     * of what is not chosen, that is done after it, and so it is not asked to add to the caller's result. */
    bool keeps_nan;
} cg_family;

/* The planner's one way to ask a family. */
static inline bool cg_family_estimate(const cg_family *family, const cg_problem *problem, size_t limit,
                                      cg_estimate *estimate) {
    return !(cg_problem_edits(problem) & ~family->edits) &&
           !(cg_epilogue_steps(&problem->epilogue) & ~family->epilogue) &&
           (!problem->prologue.images || family->applies_prologue) &&
           family->estimate(problem, limit, estimate);
}

typedef struct cg_engine_info {
    cg_engine id;
    cg_device_kind device_kind;

    /* Loads what the engine needs, once; fails with the reason and the remedy. NULL if it needs nothing. */
    cg_status (*probe)(int device_index);

    const cg_family *const *families; /* ends with NULL */

    const struct cg_norm_kernels *norm;             /* see norm/problem.h; NULL if it has no norms */
    const struct cg_magnitudes_kernels *magnitudes; /* see tensor/magnitudes.h; present beside the norms */
} cg_engine_info;

extern const cg_engine_info cg_reference_engine, cg_cpu_engine, cg_cuda_engine, cg_cudnn_engine;

#endif
