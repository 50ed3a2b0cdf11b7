/* The shapes that specialise weight.cu, whose headers explain them. */
#ifndef CG_CUDA_DENSE_WEIGHT_TILING_H
#define CG_CUDA_DENSE_WEIGHT_TILING_H

#include "engines/cuda/dense/ring_cost.h"

typedef struct cg_weight_tiling {
    /* The search's choices: first the tile of weights, then the tile of pixels. */
    int tile_k, tile_c, block_taps[CG_MAX_SPATIAL];
    int bundle_groups;
    bool fused, gathers;
    bool packs;   /* a first kernel copies y's chosen channels side by side, and edits them */
    cg_ring ring; /* its producers */
    int tile_h, tile_w;

    /* Set by cg_weight_tiling_hold. */
    int matrix_rows, matrix_columns;
    int row_tiles;

    /* Set by cg_weight_tiling_lay_out. */
    cg_gathered_box x;
    cg_box y;
    cg_box_cost load; /* of both */
    bool y_channels_last;
    int row_step, y_run_bytes, y_bytes;

    /* Set by cg_weight_tiling_share. */
    int64_t first_row, row_tiles_of_plane, column_tiles;
    int64_t bundles, blocks, splits;
    bool delivers;             /* see weight_deliver.cuh */
    bool rereads_x, rereads_y; /* whether several blocks load each element */
    size_t packed_bytes, partial_bytes;
    double seconds;
} cg_weight_tiling;

/* Each is false if the choices do not fit: in the registers, in shared memory, or in `limit` bytes. */
bool cg_weight_tiling_hold(cg_weight_tiling *tiling, const cg_problem *problem, const cg_gpu *gpu);
bool cg_weight_tiling_lay_out(cg_weight_tiling *tiling, const cg_problem *problem, const cg_gpu *gpu);
bool cg_weight_tiling_share(cg_weight_tiling *tiling, const cg_problem *problem, const cg_gpu *gpu,
                            size_t limit);

static inline size_t cg_weight_tiling_bytes(const cg_weight_tiling *tiling) {
    return tiling->packed_bytes + tiling->partial_bytes;
}

/* Whether it copies a lazy operand in more than CG_LAZY_COPY_BYTES. */
bool cg_weight_tiling_is_wasteful(const cg_weight_tiling *tiling);

/* The forecast, made worse where a tiling takes too much workspace. */
double cg_weight_tiling_merit(const cg_weight_tiling *tiling, size_t limit);

/* Whether a tiling may pack. In channels-last, chosen channels are otherwise gathered two bytes at a time. */
bool cg_weight_can_pack(const cg_problem *problem);

/* What the tiling loads as y: that operand, or its packed copy at `packed`. */
cg_operand cg_weight_tiling_y(const cg_weight_tiling *tiling, const cg_problem *problem, void *packed);

/* The rows that tiles of pixels have to cover, `*step` apart within a tile, from `*first` on. */
int64_t cg_weight_tiling_rows(const cg_weight_tiling *tiling, const cg_problem *problem, int64_t *first,
                              int *step);

/* The first of tile_k columns of the matrix whose tap meets every row of y; negative if there is none. */
int cg_weight_tiling_bias_column(const cg_weight_tiling *tiling, const cg_problem *problem);

/* The tiling with the best forecast (rank 0), or a later one. False if there is none. One that `gathers`
 * takes only the chosen channels; the others multiply all, and what is not chosen is dropped from the sums.
 */
bool cg_weight_tiling_search(const cg_problem *problem, size_t limit, bool gathers, int rank,
                             cg_weight_tiling *found);

static inline bool cg_weight_has_taps_fastest(const cg_problem *problem) {
    return cg_view_layout(&problem->w, CG_CHANNELS_FIRST) == CG_CHANNELS_FIRST;
}

/* Whether a per-sample gradient is only measured: each block then leaves the norm of its tile, in double. */
static inline bool cg_weight_is_squared(const cg_problem *problem) {
    return problem->norms.dtype != CG_ABSENT;
}

#endif
