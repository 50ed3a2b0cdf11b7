#ifndef CG_CUDA_COPY_COPY_ARGS_H
#define CG_CUDA_COPY_COPY_ARGS_H

#include "engines/cuda/device/reader_args.h"

enum { CG_COPY_THREADS = 256, CG_COPY_PACKETS = 4, CG_COPY_TILE = 64 };
enum { CG_ROUND_AXES = 3, CG_GATHER_ROWS = 16 /* of a thread */ };

/* The last slot is the target's fastest axis. In a transposition the one before it is the source's. */
typedef struct cg_copy_args {
    cg_reader_args source;
    char *target;
    int64_t count; /* of packets, or of tiles */
    int32_t accumulate;
} cg_copy_args;

#endif
