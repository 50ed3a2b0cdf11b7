/* The fallback that every engine shares: a slice's tensors are built, plain and dense, in the workspace. */
#ifndef CG_PLAN_STAGING_H
#define CG_PLAN_STAGING_H

#include "plan/slice.h"
#include "tensor/backend.h"

/* A staging is a set of these. */
enum {
    CG_STAGING_X = 1,
    CG_STAGING_Y = 2,
    CG_STAGING_W = 4,        /* for a gradient: summed over the slices in float32 or wider, then delivered */
    CG_STAGING_EPILOGUE = 8, /* applied afterwards */
    CG_STAGING_CHANNELS_LAST = 16,
    CG_STAGING_PADDED = 32,  /* x gets its zeros written out, which makes any geometry regular */
    CG_STAGING_WIDENED = 64, /* 16-bit operands become float32, for a family that cannot widen its result */
    CG_STAGING_ANY = 127,
    CG_STAGING_WHOLE_ROWS = 128 /* zeros lengthen the rows of what is read, so that each starts aligned */
};

/* The one among the first three that stages the result. */
unsigned cg_staging_of_result(const cg_problem *problem);

/* Whether the staging means anything for the problem. */
bool cg_staging_applies(unsigned staging, const cg_problem *problem);

typedef struct cg_staged {
    cg_problem inner; /* what the family gets; it points to the piece */
    int64_t bytes;    /* of workspace, before the family's own */
} cg_staged;

/* Lays a piece out in `workspace`, which is NULL while planning. False if slices would have to add up in a
 * result that cannot hold their sums. */
bool cg_staging_lay_out(unsigned staging, const cg_piece *piece, char *workspace, cg_staged *staged);

/* The copies before and after the family's run, and a forecast for both. */
cg_status cg_staging_copy_in(unsigned staging, const cg_piece *piece, const cg_staged *staged,
                             const cg_queue *queue);
cg_status cg_staging_copy_out(unsigned staging, const cg_piece *piece, const cg_staged *staged,
                              const cg_queue *queue);
double cg_staging_seconds(unsigned staging, const cg_piece *piece, const cg_staged *staged,
                          const cg_queue *queue);

#endif
