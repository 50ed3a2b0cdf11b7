/* How a product is divided among blocks, and what that costs. */
#ifndef CG_CUDA_GEMM_TILING_H
#define CG_CUDA_GEMM_TILING_H

#include "base/integer.h"
#include "engines/cuda/gemm/product.h"

typedef struct cg_gemm_tiling {
    bool swapped, partials;
    bool paired; /* two blocks are a cluster, and share B */
    int64_t consumers, subtiles,
        width;     /* a tile has `subtiles` for each of its consumers, and `width` columns */
    int64_t turns; /* 2 if each consumer has tiles of its own; else 1 */
    int64_t row_tiles, column_tiles, tiles, splits, blocks;
    int64_t sample_tiles;              /* the row tiles of a sample, if each has sums of its own */
    int64_t term_stages, split_stages; /* that the terms fill: all, and a split's */
    int64_t stages, stage_bytes;       /* of the ring */
    int64_t resident_stages, resident_bytes;
    int64_t edit_channels, edits_at; /* of the table in edit.cuh */
    int64_t out_columns, out_buffers;
    int64_t slots;                              /* of each ring of images; 0 without any */
    size_t repacked_at, partials_at, workspace; /* after the late steps' sums */
    double seconds;
} cg_gemm_tiling;

static inline int64_t cg_gemm_tile_rows(const cg_gemm_tiling *tiling) {
    return tiling->consumers / tiling->turns * tiling->subtiles * GEMM_SUBTILE_ROWS;
}

/* With the one that stores a fused gradient. */
static inline int64_t cg_gemm_all_consumers(const cg_gemm_tiling *tiling, const cg_problem *problem) {
    return tiling->consumers + cg_problem_fuses_x(problem);
}

static inline int64_t cg_gemm_storers(const cg_gemm_tiling *tiling, const cg_problem *problem) {
    return cg_problem_fuses_x(problem) ? 1 : (tiling->partials ? 0 : tiling->consumers);
}

/* The tiles that differ in their columns or group. */
static inline int64_t cg_gemm_kinds(const cg_gemm_tiling *tiling) {
    return tiling->tiles / tiling->row_tiles;
}

/* Of each channel's sums for a norm. */
static inline int64_t cg_gemm_parts(const cg_gemm_tiling *tiling, const cg_problem *problem) {
    const int64_t blocks = tiling->blocks / cg_gemm_kinds(tiling);
    if (problem->epilogue.late.group)
        return cg_min(blocks * tiling->turns, tiling->sample_tiles) * tiling->consumers / tiling->turns;
    return problem->epilogue.late.sums ? blocks * cg_gemm_storers(tiling, problem) : 0;
}

/* The one with the best forecast, or for `variant` 1, 2, ... the next ones. Those within `limit` come first.
 */
bool cg_gemm_tiling_search(const cg_problem *problem, size_t limit, int variant, cg_gemm_tiling *tiling);

/* cost.c */
double cg_gemm_seconds(const cg_gemm_product *product, const cg_gemm_tiling *tiling);

#endif
