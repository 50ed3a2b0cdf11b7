/* The shapes that specialise image.cu, whose headers explain them. */
#ifndef CG_CUDA_DENSE_IMAGE_TILING_H
#define CG_CUDA_DENSE_IMAGE_TILING_H

#include "engines/cuda/dense/ring_cost.h"
#include "engines/cuda/device/tap_axis.h"

enum { CG_SEGMENT = 16 };

/* A forward pass or an input's gradient, from `in` to `out`. It points into its problem. */
typedef struct cg_image_layer {
    const cg_problem *problem;
    const cg_gpu *gpu;
    const cg_operand *in;
    const cg_view *out;
    cg_tap_axis rows, columns;
    int64_t group_in, group_out; /* channels */
    bool backward, gathers, out_channels_last;
} cg_image_layer;

cg_image_layer cg_image_layer_of(const cg_problem *problem);

typedef struct cg_image_tiling {
    /* The search's choices; also ring.consumers and ring.producers. */
    int tile_k, chunk_channels, bundle_groups, tap_parts;
    int planes; /* whose sums a warp holds; above 1, the depth taps are stacked */
    bool folded, thin, resident;
    int warps_w, warp_rows, warp_segments;
    cg_ring ring;

    /* Set by cg_image_tiling_hold. */
    int width, steps, row_products, column_products, weight_bytes;

    /* Set by cg_image_tiling_lay_out. */
    cg_gathered_box x;
    bool packs;    /* each block its own weights, with no kernel before it */
    bool in_turns; /* see image.cu */
    int tile_h, tile_w, row_step, run_blocks, out_vector, pixel_channels;
    int slice_channels, slice_vector; /* see image_slices.cuh */
    int64_t row_tiles, column_tiles, bundles, channel_tiles, chunks, run_planes, splits;
    int64_t parts; /* of each channel's sums for a norm */
    size_t packed_bytes;
    double seconds;
} cg_image_tiling;

/* Products in a batch, and stages for one tile of pixels. */
static inline int cg_image_tiling_batch(const cg_image_tiling *t) {
    if (t->thin)
        return 2;
    return t->column_products <= 4 ? t->column_products : 3;
}

static inline int64_t cg_image_tiling_stages(const cg_image_tiling *t, const cg_image_layer *layer) {
    return (t->thin || t->planes > 1 ? 1 : layer->problem->w.shape[CG_D]) * t->chunks * t->tap_parts;
}

/* Each is false if the choices do not fit: in the registers, or in shared memory. */
bool cg_image_tiling_hold(cg_image_tiling *tiling, const cg_image_layer *layer);
bool cg_image_tiling_lay_out(cg_image_tiling *tiling, const cg_image_layer *layer);

/* The last step of that: divides the tiles among blocks, and makes the forecast. False if there are too many.
 */
bool cg_image_tiling_share(cg_image_tiling *tiling, const cg_image_layer *layer);

/* The tiling with the best forecast (rank 0), or a later one. False if there is none. */
bool cg_image_tiling_search(const cg_problem *problem, int rank, cg_image_tiling *found);

#endif
