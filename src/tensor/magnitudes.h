/* The absolute sum, the L2 norm or the largest magnitude of each channel of a view, or of all of it. */
#ifndef CG_TENSOR_MAGNITUDES_H
#define CG_TENSOR_MAGNITUDES_H

#include "tensor/backend.h"

#include <math.h>

typedef struct cg_magnitudes_job {
    cg_queue queue;
    cg_magnitude kind;
    cg_view values; /* it has elements */
    cg_view result; /* [channels, 1, 1, 1, 1], or one element for all of them */
} cg_magnitudes_job;

static inline bool cg_magnitudes_join_channels(const cg_magnitudes_job *job) {
    return job->result.shape[0] < job->values.shape[CG_C];
}

/* A result is the conclusion of the join of its elements' terms, which starts at 0. */
static inline double cg_magnitude_term(cg_magnitude kind, double value) {
    return kind == CG_L2_NORM ? value * value : fabs(value);
}

static inline double cg_magnitude_join(cg_magnitude kind, double total, double term) {
    if (kind != CG_LARGEST_MAGNITUDE)
        return total + term;
    return term > total || isnan(term) ? term : total;
}

static inline double cg_magnitude_conclusion(cg_magnitude kind, double total) {
    return kind == CG_L2_NORM ? sqrt(total) : total;
}

typedef struct cg_magnitudes_kernels {
    size_t (*workspace)(const cg_magnitudes_job *job); /* NULL for none */
    cg_status (*run)(const cg_magnitudes_job *job, void *workspace);
} cg_magnitudes_kernels;

#endif
