/* A norm's call as the engines see it, and what plan/norm_call.c asks of them.
 *
 * A *set* is the values that share statistics: a channel of all samples in batch norm, and a group of one
 * sample's channels otherwise. Every pass is one or both of two sweeps over each channel of a set. With d = x
 * - centre:
 *
 *     sums   forward: of d and d * d, about a pivot near the mean;  backward: of dy and dy * d
 *     map    result = d * slope + dy * gain + offset, where the forward has no dy
 *
 * The forward's map then adds the residual and applies the activation. Both backward sweeps first take dy
 * through the activation, whose input they work out again.
 *
 * Between the sweeps, formulas.h turns the sums into statistics, gradients and the map's factors. It also
 * tells when a sweep in the type of sums would cancel or overflow. Such a channel alone takes an exact path,
 * in double. */
#ifndef CG_NORM_PROBLEM_H
#define CG_NORM_PROBLEM_H

#include "norm/formulas.h"
#include "tensor/activation.h"
#include "tensor/backend.h"
#include "tensor/scalar.h"

/* One value for each channel, or for each group. With a sample_stride, each sample has its own. */
typedef struct cg_vector {
    char *data;
    int64_t stride, sample_stride;
    cg_dtype dtype; /* CG_ABSENT if the call neither reads nor writes it */
} cg_vector;

typedef enum cg_norm_vector {
    CG_WEIGHTS,
    CG_BIASES,
    CG_RUNNING_MEANS,
    CG_RUNNING_VARS,
    CG_MEANS,
    CG_INVSTDS,
    CG_VARIANCES,
    CG_WEIGHT_SUMS, /* grad_weight */
    CG_BIAS_SUMS,   /* grad_bias */
    CG_NORM_VECTORS
} cg_norm_vector;

enum { CG_SAVED_INPUT, CG_SAVED_RESULT, CG_SAVED_MASK, CG_SAVED };

typedef struct cg_norm_problem {
    cg_queue queue;
    cg_dtype dtype; /* of x and its gradient */
    cg_dtype outer; /* of the output, the residual and their gradients */

    /* Axes other than CG_C are joined where memory allows and ordered by stride, so that most problems have
     * only CG_W, or CG_H and CG_W. There is at least one channel, but it may have no values. With `group`,
     * CG_N stays as it is. */
    int64_t shape[CG_AXES];
    cg_view x;                       /* absent if it is not read */
    cg_operand dy;                   /* absent in forward passes */
    cg_view result;                  /* absent if there is no map; may be x or dy's view */
    cg_view residual, grad_residual; /* absent unless read, and written */
    cg_vector vectors[CG_NORM_VECTORS];
    int64_t *batches; /* NULL, or a counter that a GPU's kernels add 1 to */

    /* Unless `parts` is 0, a convolution has taken the sums; see norm/partials.h. */
    const char *partial_sums;
    int64_t parts;

    /* NULL, or a job for each CG_SAVED_, without elements if that is not kept. An engine gets only those of
     * a problem that it `saves`. */
    const cg_packing *saved;

    cg_packing packed; /* with a storage, x has no memory, and this unpacks it */

    int64_t group; /* its channels; 0 in batch norm */
    bool per_sample;
    int activation;
    double slope;

    bool backward, from_output;
    bool sums;     /* else the statistics are given, or the backward's sums are given or not needed */
    bool training; /* backward: whether the map depends on the sums, and so on x */
    double momentum, eps;
    cg_precision precision; /* of x */
    double count;           /* the values in a set */
} cg_norm_problem;

/* Whether the result replaces the input or grad_output. The checks allow it no other overlap. */
static inline bool cg_norm_is_in_place(const cg_norm_problem *problem) {
    const char *result = problem->result.data;
    return result && (result == problem->x.data || result == problem->dy.view.data);
}

static inline bool cg_norm_has(const cg_norm_problem *problem, cg_norm_vector vector) {
    return problem->vectors[vector].dtype != CG_ABSENT;
}

/* On the CPU only. A store to an absent vector does nothing. */
static inline double cg_norm_load(const cg_norm_problem *problem, cg_norm_vector vector, int64_t channel,
                                  double absent) {
    const cg_vector *values = &problem->vectors[vector];
    if (values->dtype == CG_FLOAT32)
        return ((const float *)values->data)[channel * values->stride];
    return values->dtype ? cg_scalar_load(values->data, values->dtype, channel * values->stride) : absent;
}

static inline void cg_norm_store(const cg_norm_problem *problem, cg_norm_vector vector, int64_t channel,
                                 double value) {
    const cg_vector *values = &problem->vectors[vector];
    if (values->dtype == CG_FLOAT32)
        ((float *)values->data)[channel * values->stride] = (float)value;
    else if (values->dtype)
        cg_scalar_store(values->data, values->dtype, channel * values->stride, value);
}

static inline bool cg_norm_maps(const cg_norm_problem *problem) {
    return problem->result.dtype != CG_ABSENT || problem->grad_residual.dtype != CG_ABSENT;
}

static inline bool cg_norm_sweeps_sums(const cg_norm_problem *problem) {
    return problem->sums && !problem->parts;
}

/* Whether the sweeps do more than the sums and the map. */
static inline bool cg_norm_is_fused(const cg_norm_problem *problem) {
    return problem->activation || problem->residual.dtype != CG_ABSENT ||
           problem->grad_residual.dtype != CG_ABSENT;
}

static inline bool cg_norm_sums_parameters(const cg_norm_problem *problem) {
    return cg_norm_has(problem, CG_WEIGHT_SUMS) || cg_norm_has(problem, CG_BIAS_SUMS);
}

/* Where a channel's statistics are in their vectors. */
static inline int64_t cg_norm_set_of(const cg_norm_problem *problem, int64_t channel) {
    return problem->group > 1 ? channel / problem->group : channel;
}

/* On the CPU only: the forward's map, from the statistics that the call is given. */
static inline cg_map cg_norm_given_map(const cg_norm_problem *problem, int64_t channel) {
    const int64_t set = cg_norm_set_of(problem, channel);
    return cg_forward_map(cg_norm_load(problem, CG_MEANS, set, 0), cg_norm_load(problem, CG_INVSTDS, set, 0),
                          cg_norm_load(problem, CG_WEIGHTS, channel, 1),
                          cg_norm_load(problem, CG_BIASES, channel, 0));
}

enum { CG_NORM_IMAGES = 5 };
#define CG_NORM_IMAGES_OF(problem)                                                                           \
    {&(problem)->x, &(problem)->dy.view, &(problem)->result, &(problem)->residual, &(problem)->grad_residual}

static inline bool cg_norm_maps_x(const cg_norm_problem *problem) {
    return !problem->backward || problem->training;
}

/* Those that have statistics of their own. */
static inline int64_t cg_norm_samples(const cg_norm_problem *problem) {
    return problem->group ? problem->shape[CG_N] : 1;
}

/* In one channel of a set. */
static inline int64_t cg_norm_values(const cg_norm_problem *problem) {
    const int64_t *shape = problem->shape;
    return (problem->group ? 1 : shape[CG_N]) * shape[CG_D] * shape[CG_H] * shape[CG_W];
}

/* The view whose layout the sweeps follow. */
static inline const cg_view *cg_norm_lead(const cg_norm_problem *problem) {
    if (problem->x.dtype != CG_ABSENT)
        return &problem->x;
    return problem->result.dtype != CG_ABSENT ? &problem->result : &problem->dy.view;
}

/* Whether its memory runs along the channels. */
bool cg_norm_runs_across(const cg_norm_problem *problem);

/* Joins and orders the axes of a checked problem. */
void cg_norm_arrange(cg_norm_problem *problem);

/* Of a problem with `group`, the part that is one sample's. */
void cg_norm_sample(const cg_norm_problem *problem, int64_t sample, cg_norm_problem *part);

/* Offsets in x of the pivot's samples in channel 0, which has some values. */
void cg_norm_pivot_offsets(const cg_norm_problem *problem, int64_t offsets[CG_PIVOT_SAMPLES]);

/* An engine's norms. It serves every problem within any limit, and keeps no state: both calls make the
 * same choices from the same arguments. */
typedef struct cg_norm_kernels {
    /* Compiles what `run` needs, and names it in the plan. */
    cg_status (*prepare)(const cg_norm_problem *problem, size_t limit, cg_norm_plan *plan);

    size_t (*workspace)(const cg_norm_problem *problem, size_t limit);

    /* The workspace holds garbage and is aligned to CG_WORKSPACE_ALIGNMENT. */
    cg_status (*run)(const cg_norm_problem *problem, size_t limit, void *workspace);

    bool stages; /* whether it is slow on a dy that runs along another axis than the lead */

    /* Whether it could start from partial sums within the limit. NULL if it never can. */
    bool (*takes_parts)(const cg_norm_problem *problem, size_t limit);

    /* Whether its map can also do all of the problem's packing. NULL if it never can. */
    bool (*saves)(const cg_norm_problem *problem, size_t limit);

    bool reads_codes; /* whether it takes an x that is packed */
} cg_norm_kernels;

#endif
