/* The host's side of reduce.cu, which serves bias gradients, the L2 norms of rows, and magnitudes. */
#ifndef CG_CUDA_REDUCE_REDUCE_H
#define CG_CUDA_REDUCE_REDUCE_H

#include "engines/cuda/reduce/reduce_args.h"
#include "engines/cuda/reduce/split_k_plan.h"

typedef struct cg_reduction {
    cg_reduce_args args;
    cg_launch launch;
    int magnitude; /* a cg_magnitude, or 0 for a plain sum */
    bool across;
    int64_t read; /* elements in a packet */
} cg_reduction;

cg_reduction cg_reduction_of(const cg_problem *problem);
int64_t cg_reduction_blocks(const cg_reduction *self); /* of one split */
cg_defines cg_reduction_defines(const cg_problem *problem, const cg_reduction *self, int splits);

/* Compiles and launches one that takes magnitudes. Several splits leave theirs in `partials`. */
cg_status cg_reduction_measure(const cg_queue *queue, const cg_problem *problem, cg_reduction self,
                               int splits, void *partials);

/* A family's `run`, whose state is a cg_split_k_plan. */
cg_status cg_reduction_run(const void *state, const cg_problem *problem, void *workspace, void *stream);

/* As cg_backend's `row_norms`. */
cg_status cg_cuda_row_norms(const cg_queue *queue, const cg_view *rows, const cg_view *norms,
                            bool accumulate);

#endif
