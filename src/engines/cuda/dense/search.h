/* What the searches for a tiling share. */
#ifndef CG_CUDA_DENSE_SEARCH_H
#define CG_CUDA_DENSE_SEARCH_H

#include "conv/problem.h"

enum { CG_RANKS = 8, CG_MOST_TILE_SIZES = 8 };

/* Orders the best few candidates, which the caller keeps in an array of CG_RANKS slots. Starts as {0}. */
typedef struct cg_ranking {
    int count;
    int slots[CG_RANKS]; /* fastest first */
    double seconds[CG_RANKS];
} cg_ranking;

/* The slot in which to keep a candidate, or -1 if it is not among the best. */
int cg_ranking_enter(cg_ranking *ranking, double seconds);

/* Sizes that cut `channels` into equal tiles, each a multiple of `unit`. Returns how many. */
int cg_tile_sizes(int64_t channels, int unit, int sizes[CG_MOST_TILE_SIZES]);

/* What a tiling is chosen for, in the place of a problem whose pixels are merged, so that calls which are
 * alike share a kernel. A quarter of the channels stands for any selection of them, and large images and
 * batches are rounded. Sequences come in every length, so one length and batch stand for all. */
cg_problem cg_nominal_problem(const cg_problem *merged, bool sequence);

/* The channels that a selection is expected to hold, of `channels`. */
int64_t cg_expected_channels(const cg_selection *selection, int64_t channels);

/* For the same reason, a sequence's copies have the widest size or the narrowest asynchronous one. */
int cg_sequence_vector(int vector, cg_dtype dtype);

/* A few channels that come last make too short a run to copy. But a row of such pixels is a longer row of one
 * channel, over which a longer filter moves in longer strides. This gives x and w that form where it can, and
 * returns how many channels it has so folded; else 1. */
int cg_fold_channels(cg_problem *problem);

#endif
