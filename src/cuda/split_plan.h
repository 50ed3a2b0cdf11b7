/* The state of a family that launches one kernel, and perhaps cuda/gradient.h's after it. */
#ifndef CG_CUDA_SPLIT_PLAN_H
#define CG_CUDA_SPLIT_PLAN_H

#include "core/engine.h"
#include "cuda/gradient.h"

typedef struct cg_split_plan {
    const cg_kernel *kernel, *adder;
    int splits;
} cg_split_plan;

/* Compiles the kernel and fills `prepared`, whose state `free` releases. There is no variant but 0. */
cg_status cg_split_plan_create(const cg_problem *problem, int variant, const char *file, const char *entry,
                               const cg_defines *defines, int splits, cg_prepared *prepared);

#endif
