/* The argument of the norms' kernels. */
#ifndef CG_CUDA_NORM_ARGS_H
#define CG_CUDA_NORM_ARGS_H

#include "engines/cuda/device/reader_args.h"
#include "norm/partials.h"

/* A host file includes norm/formulas.h first. */
#ifdef __CUDACC__
#include "engines/cuda/device/types.cuh"
#include "norm/formulas.h"
#include "tensor/activation.h"
#include "tensor/packing.h"
#endif

/* The reader's slots: the columns, then up to four axes of positions, the fastest last, and the samples if
 * each has its own statistics. */
enum { CG_COLUMN_SLOT = 0, CG_FASTEST_SLOT = 4, CG_SAMPLE_SLOT = 5 };

/* The images beside the reader's source and target. */
enum { CG_X, CG_RESIDUAL, CG_GRAD_RESIDUAL, CG_OTHER_IMAGES };

enum { CG_NORM_THREADS = 512, CG_NORM_LEAST_THREADS = 64 /* of set.cu */ };
enum { CG_NORM_MOST_LANES = 64, CG_NORM_MOST_CHANNELS = 256 }; /* of a tile */

enum { CG_FLAT_THREADS = 128, CG_FLAT_PACKETS = 4, CG_FLAT_FACTORS = 6 };
enum {
    CG_MERGED_AT_ONCE = 9
}; /* by a thread: two parts for each multiprocessor take a warp one round of loads */

/* See flat.cuh and factors.cuh. */
typedef struct cg_flat_args {
    cg_map *maps;     /* NULL if the map is not flat */
    int64_t channels; /* of all samples */
    cg_divisor span, chunks, row;
    cg_divisor kinds; /* so many units have factors of their own */
    int32_t units, unit_packets;
} cg_flat_args;

/* A cg_vector. */
typedef struct cg_vector_args {
    char *data;
    int64_t stride, sample_stride;
    int32_t type; /* 0 if absent */
    int32_t by_set;
} cg_vector_args;

/* For parameters.cu: the shares of grad_weight and grad_bias, [samples][channels][parts]. */
typedef struct cg_parameter_args {
    cg_gradients *shares; /* NULL if they are not kept */
    int64_t samples, channels, parts;
    int32_t per_sample;
    cg_vector_args grad_weight, grad_bias;
} cg_parameter_args;

typedef struct cg_norm_args {
    cg_reader_args dy; /* has the axes' lengths and the result's strides in a forward pass too */
    char *result;      /* NULL if it is not written */
    char *images[CG_OTHER_IMAGES];
    int64_t strides[CG_OTHER_IMAGES][CG_SLOTS];

    int64_t channels, positions, batches;
    int64_t values, batch_values; /* of a channel: all, and those in a full batch */
    int64_t channel_stride, pivot_offsets[CG_PIVOT_SAMPLES]; /* in x */
    cg_divisor tiles, lanes;
    cg_divisor sample_tiles, sample_channels,
        group;       /* with SAMPLES, where `tiles` are those of all samples */
    cg_divisor fold; /* columns of one channel */
    int32_t tile_channels, members, splits;
    int32_t team_bits; /* a channel's sums are finished by this power of two of a warp's threads */

    /* Pairs of sums [sets][partial_count] with the pivots [channels] that they are about, the same in
     * double for when those do not serve, and where norm_gather leaves the totals of both. */
    char *partials, *pivots, *wide_partials, *totals, *wide_totals;
    int32_t partial_count;

    const cg_partial_sums *given_sums; /* for merge.cu */
    int32_t given_parts;

    cg_flat_args flat;
    cg_parameter_args parameters;
    int32_t parameter_blocks; /* the first of the map, which add the shares up instead */

    int32_t sums, maps, from_output;
    double momentum, eps, count, slope;
    cg_precision precision;
    int64_t *counter; /* NULL, or the batches so far */
    cg_vector_args weight, bias, running_mean, running_var, mean, invstd, variance, grad_weight, grad_bias;

    const unsigned char *codes; /* of x, with an X_STORAGE */
    cg_blocking blocking;
    cg_divisor columns;                               /* the blocking's */
    cg_packing saved_input, saved_result, saved_mask; /* for saving.cuh */
} cg_norm_args;

#endif
