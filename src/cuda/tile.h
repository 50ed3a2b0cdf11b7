/* The host's side of kernels/tile_load.cuh: how a box of an operand is copied, and what that costs. */
#ifndef CG_CUDA_TILE_H
#define CG_CUDA_TILE_H

#include "core/problem.h"
#include "cuda/kernel.h"
#include "cuda/kernels/tile_args.h"

enum { CG_WARPGROUP = 128, CG_WIDEST_COPY = 16 };

/* Extents and geometry beyond this would overflow a kernel's 32-bit coordinates. */
#define CG_TILE_MOST_EXTENT ((int64_t)1 << 28)

typedef struct cg_box {
    int channels, planes, rows, columns;
    bool gathers;        /* its channels are the chosen ones */
    bool along_channels; /* neighbouring threads copy neighbouring channels, else columns */
    int vector;          /* elements a copy */
    int parts;
} cg_box;

/* Whether the loader can read the operands of this problem, and the tensor cores multiply them. */
bool cg_tile_serves(const cg_problem *problem);

/* Makes rows and planes part of the width wherever the filter looks at one pixel alone. */
void cg_tile_merge_pixels(cg_problem *problem);

/* The most elements that one aligned copy can take along CG_C or CG_W, from multiples of that number. */
int cg_tile_vector(const cg_view *view, int axis);

typedef struct cg_box_cost {
    double instructions; /* of each thread */
    double waits;        /* round trips to memory that a thread sits out */
    double bytes;        /* that leave the L2 cache */
} cg_box_cost;

/* Sets `parts` to suit this many threads, and tells what loading the box takes. */
cg_box_cost cg_box_share_out(cg_box *box, const cg_operand *operand, int threads);

/* Defines <prefix>_VECTOR, _PARTS, _ALONG_CHANNELS, _SCALE, _SCALE_TYPE, _SHIFT and _SHIFT_TYPE. */
void cg_box_define(cg_defines *defines, const char *prefix, const cg_box *box, const cg_operand *operand);

tile_source cg_tile_source(const cg_operand *operand);

#endif
