/* The vector kernels, as the drivers see them. kernels/ is built once for each instruction set and each type
 * of sums ("real": float or double); the drivers are built once. Offsets and steps count elements. */
#ifndef CG_CPU_SIMD_H
#define CG_CPU_SIMD_H

#include "core/operand.h"

/* What the lanes of a vector of sums stand for. */
typedef enum cg_lanes {
    CG_LANES_CHANNELS, /* channels of one group: a is a scalar, b a vector */
    CG_LANES_GROUPS,   /* the same channel of neighbouring groups: both are vectors */
    CG_LANES_PIXELS,   /* neighbouring pixels: a is a vector, b a scalar */
    CG_LANES_KINDS
} cg_lanes;

enum { CG_MAX_COLUMNS = 4, CG_MAX_LANES = 16, CG_CACHE_LINE = 64 };

/* An offset into a, and one into c (for a row) or b (for a run). */
typedef struct cg_offsets {
    int64_t a, other;
} cg_offsets;

/* For each row and column, the vector c[row.other + column * c_step] becomes the sum over the runs and over
 * i < length of a[row.a + run.a + i * a_step] times that column of b[run.other + i * b_step], plus either
 * what it held (`add`) or that column of `bias`, which is laid out as b is and may be NULL. */
typedef struct cg_product {
    const char *a, *b, *bias;
    char *c;
    const cg_offsets *rows, *runs;
    int64_t row_count, run_count, length;
    int64_t a_step, b_step, c_step;
    bool add;
} cg_product;

enum { CG_STRIP_CHANNEL, CG_STRIP_ROW, CG_STRIP_PIXEL, CG_STRIP_AXES };

/* Part of a tensor. */
typedef struct cg_strip_memory {
    char *data;
    cg_dtype dtype; /* CG_ABSENT for `number` everywhere */
    int64_t steps[CG_STRIP_AXES];
    double number;
} cg_strip_memory;

/* A block of channels, rows and pixels, both in a tensor and in a tile of reals. */
typedef struct cg_strip {
    cg_strip_memory memory, scale, shift;
    const int32_t *channels; /* if not NULL, the tile's channel i is the tensor's channels[i] */
    char *tile;
    int64_t counts[CG_STRIP_AXES], tile_steps[CG_STRIP_AXES];
    bool padded;     /* reading fills the tile's channels with zeros up to a whole vector */
    bool accumulate; /* writing adds */
} cg_strip;

typedef struct cg_simd {
    const char *name;
    cg_dtype dtype;
    int64_t bytes, lanes; /* of a real, and reals in a vector */

    /* By the number of columns less one: the kernel, and how many rows it sums at a time. */
    int64_t most_columns;
    int64_t rows[CG_MAX_COLUMNS];
    void (*multiply[CG_LANES_KINDS][CG_MAX_COLUMNS])(const cg_product *product);

    void (*read)(const cg_strip *strip);
    void (*write)(const cg_strip *strip);
    void (*clear)(const cg_strip *strip); /* zeros the tile */
    void (*edit)(const cg_strip *strip);  /* scales and shifts the tile, and rounds it to the memory's type */

    /* Reorders `count` bundles of `width` vectors, `pitch` apart, from [group][channel] to [channel][group],
     * or back with `undo`. `width` is at most CG_MAX_LANES. */
    void (*regroup)(char *bundles, int64_t count, int64_t pitch, int64_t width, bool undo);

    /* sums[i] += terms[i]; `count` is a whole number of vectors. */
    void (*add)(char *sums, const char *terms, int64_t count);

    /* totals[c] += the sum of the tile's channel c. */
    void (*total)(const cg_strip *strip, double *totals);
} cg_simd;

extern const cg_simd cg_portable_float32, cg_portable_float64, cg_avx2_float32, cg_avx2_float64,
    cg_avx512_float32, cg_avx512_float64;

/* The widest kernels that this machine and the "isa" override allow, for operands of this type. */
const cg_simd *cg_simd_for(cg_dtype dtype);

#endif
