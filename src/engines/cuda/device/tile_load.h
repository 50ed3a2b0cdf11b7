/* The host's side of tile_load.cuh: how a box of an operand is copied, and what that costs. */
#ifndef CG_CUDA_DEVICE_TILE_LOAD_H
#define CG_CUDA_DEVICE_TILE_LOAD_H

#include "conv/problem.h"
#include "engines/cuda/device/tile_args.h"
#include "engines/cuda/jit/kernel.h"

enum { CG_WARPGROUP = 128, CG_WIDEST_COPY = 16 };

/* Extents and geometry beyond this would overflow a kernel's 32-bit coordinates. */
#define CG_TILE_MOST_EXTENT ((int64_t)1 << 28)

typedef struct cg_box {
    int channels, planes, rows, columns;
    bool gathers;        /* its channels are the chosen ones */
    bool along_channels; /* neighbouring threads copy neighbouring channels, else columns */
    bool pads_channels;  /* with zeros, beyond the last one */
    bool realigns;       /* see tile_realign.cuh */
    int vector;          /* elements a copy */
    int parts, lanes;
} cg_box;

/* Whether the loader can read the operands of this problem, and the tensor cores multiply them. */
bool cg_tile_serves(const cg_problem *problem);

/* What strict float32 multiplies (tf32x3.cuh); all ones for the other types. */
typedef struct cg_tf32x3 {
    int parts;    /* of each factor; also the sets of sums */
    int products; /* for each one */
} cg_tf32x3;

static inline cg_tf32x3 cg_tf32x3_of(const cg_problem *problem) {
    return cg_problem_dtype(problem) == CG_FLOAT32 && !problem->allow_tf32 ? (cg_tf32x3){2, 3}
                                                                           : (cg_tf32x3){1, 1};
}

/* Where factors are split, a stage should add no more products to one sum, as each is rounded towards zero.
 */
enum { CG_MOST_TF32X3_PRODUCTS = 75 };

/* Makes rows and planes part of the width wherever the filter looks at one pixel alone. */
void cg_tile_merge_pixels(cg_problem *problem);

/* The most elements that one aligned copy can take along CG_C or CG_W, from multiples of that number. */
int cg_tile_vector(const cg_view *view, int axis);

/* Whether its pixels lie apart and fill the cache's lines only in part, as in a slice of a channels-last
 * concatenation. */
bool cg_tile_has_gaps(const cg_view *view);

/* The box's `vector`, where shared memory keeps it channels-last or not. `start` divides every box's first
 * position along that axis. */
int cg_box_vector(const cg_box *box, const cg_view *view, bool kept_last, int64_t start);

/* Lets a box of single 16-bit elements realign whole vectors instead, if it can. */
void cg_box_try_realigning(cg_box *box, const cg_operand *operand);

/* What a box that realigns needs after its own bytes. */
int64_t cg_box_spare_bytes(const cg_box *box);

/* The box of gathered_box.cuh. */
typedef struct cg_gathered_box {
    cg_box box;
    bool channels_last;
    int row_step;
    int phase, pitch, line_bytes, bytes;
} cg_gathered_box;

/* Completes a box that has its channels, planes, vector and the fields before `phase`. It holds `reach`
 * columns from one that is `origin` more than a multiple of the vector. Its pitch is an odd number of `unit`
 * bytes, so that a warp's reads meet every bank once. Returns its bytes, or more than any card has. */
int64_t cg_gathered_box_lay_out(cg_gathered_box *x, cg_dtype dtype, int64_t rows, int64_t origin,
                                int64_t reach, int unit);

/* All but X_GATHERS. */
void cg_gathered_box_define(cg_defines *defines, const cg_gathered_box *x, const cg_operand *operand);

typedef struct cg_box_cost {
    double instructions; /* of each thread */
    double waits;        /* round trips to memory that a thread sits out */
    double bytes;        /* that leave the L2 cache */
} cg_box_cost;

/* Sets `parts` and `lanes` to suit this many threads, and tells what loading the box takes. */
cg_box_cost cg_box_share_out(cg_box *box, const cg_operand *operand, int threads);

/* Whether a plain, aligned copy of the operand would load much faster. A copy would lose what a selection
 * saves.
 */
bool cg_box_wants_copy(const cg_box *box, const cg_operand *operand);

/* Defines <prefix>_EDIT, _VECTOR, _PARTS, _LANES, _REALIGNS, _GAPS and _ALONG_CHANNELS. */
void cg_box_define(cg_defines *defines, const char *prefix, const cg_box *box, const cg_operand *operand);

/* TAPS_D, _H and _W; TYPE, TF32X3, and STRIDE_ and DILATION_ likewise. */
void cg_tile_define_filter(cg_defines *defines, const cg_problem *problem);
void cg_tile_define_geometry(cg_defines *defines, const cg_problem *problem);

tile_array cg_tile_array(const cg_view *view);
tile_source cg_tile_source(const cg_operand *operand);

#endif
