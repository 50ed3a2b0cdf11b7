/* How a norm is divided among threads, blocks and launches. */
#ifndef CG_CUDA_NORM_TILING_H
#define CG_CUDA_NORM_TILING_H

#include "norm/problem.h"

typedef struct cg_norm_tiling {
    bool by_set;     /* set.cu serves, and not norm.cu */
    int64_t threads; /* of a block */
    bool across;
    int64_t read;                 /* elements in a packet */
    int64_t fold;                 /* columns of one channel; above 1, they are the axis CG_W */
    int64_t lanes;                /* packets across a tile */
    int64_t tile_channels, tiles; /* of all samples */
    int64_t members, packets;     /* threads of a lane, and the packets of each in a batch */
    int64_t blocks;               /* on a multiprocessor */
    int64_t positions, batches, splits;
    bool whole;    /* one launch does both sweeps */
    bool gathers;  /* a launch of its own adds the partial sums */
    bool flat;     /* the map is flat.cuh's */
    int64_t parts; /* of a channel's share in the parameters' gradients; 0 if no shares are kept */
    size_t shares_at, totals_at, wide_partials_at, wide_totals_at, pivots_at, maps_at, workspace;
} cg_norm_tiling;

/* How many partial sums of a channel the first sweep leaves, or merge.cu in its place. */
static inline int64_t cg_norm_partials(const cg_norm_problem *problem, const cg_norm_tiling *tiling) {
    return problem->parts ? problem->group > 0 : problem->sums * tiling->splits;
}

cg_norm_tiling cg_norm_tiling_of(const cg_norm_problem *problem, size_t limit);

#endif
