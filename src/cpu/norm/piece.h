/* A batch norm is swept in pieces: a block of channels by a stretch of the axis CG_W. Where every tensor is
 * plain and contiguous along the lines, a piece is used in place; else it passes through tiles on the stack.
 */
#ifndef CG_CPU_NORM_PIECE_H
#define CG_CPU_NORM_PIECE_H

#include "core/norm/problem.h"
#include "cpu/simd.h"

typedef struct cg_pieces {
    const cg_norm_problem *problem;
    const cg_simd *simd;
    bool across, in_place;
    int64_t channels, stretch; /* of a piece */
    int64_t blocks, stretches;
    int64_t count; /* in one block */
} cg_pieces;

cg_pieces cg_pieces_of(const cg_norm_problem *problem);

/* Sweeps a range of a block's pieces: adds their sums to `totals`, or if that is NULL writes their map.
 * `factors` are as in a cg_sheet. */
void cg_pieces_sweep(const cg_pieces *pieces, int64_t block, cg_range range, const void *factors,
                     double (*totals)[2]);

#endif
