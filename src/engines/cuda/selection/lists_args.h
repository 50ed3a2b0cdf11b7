#ifndef CG_CUDA_SELECTION_LISTS_ARGS_H
#define CG_CUDA_SELECTION_LISTS_ARGS_H

#include "engines/cuda/device/index_args.h"

enum { CG_MOST_LISTS = 4, CG_LIST_THREADS = 256, CG_POISON_AXES = 5 };

typedef struct cg_resolve_args {
    cg_selection_args selections[CG_MOST_LISTS];
    int32_t *lists[CG_MOST_LISTS], *places[CG_MOST_LISTS];
    int32_t lengths[CG_MOST_LISTS];
} cg_resolve_args;

typedef struct cg_poison_args {
    cg_selection_args selection;
    char *data;
    int32_t type;
    int64_t count, strides[CG_POISON_AXES];
    cg_divisor shape[CG_POISON_AXES];
} cg_poison_args;

#endif
