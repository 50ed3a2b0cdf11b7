/* The argument of image.cu and image_pack.cu. */
#ifndef CG_CUDA_DENSE_IMAGE_ARGS_H
#define CG_CUDA_DENSE_IMAGE_ARGS_H

#include "engines/cuda/device/epilogue_args.h"
#include "engines/cuda/device/exact_args.h"
#include "engines/cuda/device/late_args.h"
#include "engines/cuda/device/tile_args.h"

enum { DENSE_IMAGE_PACK_THREADS = 128, DENSE_IMAGE_LATE_IMAGES = 3 };
enum {
    DENSE_IMAGE_SLICE_GAP = 16
}; /* bytes after each channel of a channels-first slice, against conflicts in the banks */

/* "In" and "out" are x and y for the forward pass, and y and x for the input's gradient. */
typedef struct dense_image_args {
    tile_source in;
    const int32_t *selected_samples; /* as tile_source.chosen */
    tile_array out;
    int32_t samples, out_channels, out_planes, out_rows, out_columns;
    cg_epilogue_args epilogue;
    cg_late_args late;
    tile_array late_images[DENSE_IMAGE_LATE_IMAGES]; /* those that are present */

    /* Narrow groups go in bundles, each multiplied as if it were dense, with zeros between its groups. */
    int32_t bundles, bundle_groups, groups;
    int32_t group_in_channels, group_out_channels;
    int32_t channel_tiles, chunks; /* of a bundle's out channels, and of its in channels at most */

    /* A plane's tiles, and where the first one starts in `in`. */
    int32_t row_tiles, column_tiles;
    int32_t plane_pad, in_row, in_column;
    int32_t plane_runs, run_planes; /* see image_walk.cuh */
    int32_t splits;                 /* blocks that share the pixels of one channel tile */

    const void *weight;
    int64_t weight_strides[6]; /* group, out channel, in channel, then the taps */
    uint32_t *packed;
    uint32_t packed_vectors; /* of 16 bytes */

    cg_exact_args exact;
} dense_image_args;

#endif
