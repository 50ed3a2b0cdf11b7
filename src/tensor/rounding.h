/* The grids and the noise of an edit, for the host and the GPU. */
#ifndef CG_TENSOR_ROUNDING_H
#define CG_TENSOR_ROUNDING_H

#include "tensor/activation.h"

/* Each grid is a float format. Its values between 2^e and 2^(e + 1) are `spacing` * 2^e apart, and those
 * below `least_normal` as far apart as those just above it. */
typedef struct cg_grid_format {
    float least_normal, spacing, largest;
} cg_grid_format;

/* By cg_grid, which kernels cannot include. */
CG_PLAIN cg_grid_format cg_grid_format_of(int grid) {
    const cg_grid_format int8 = {128, 0x1p-7F, 127}, int4 = {8, 0x1p-3F, 7}, e4m3 = {0x1p-6F, 0x1p-3F, 448},
                         e5m2 = {0x1p-14F, 0x1p-2F, 57344}, log4 = {1, 1, 64};
    return grid == 1 ? int8 : grid == 2 ? int4 : grid == 3 ? e4m3 : grid == 4 ? e5m2 : log4;
}

/* A bijection in which each bit of `bits` flips about half of the result's. The multipliers are those of
 * Chris Wellons's lowbias32. */
CG_PLAIN unsigned cg_scramble(unsigned bits) {
    bits = (bits ^ bits >> 16) * 0x7feb352dU;
    bits = (bits ^ bits >> 15) * 0x846ca68bU;
    return bits ^ bits >> 16;
}

#define CG_GOLDEN_BITS 0x9e3779b9U

typedef struct cg_noise_key {
    unsigned before, between;
} cg_noise_key;

CG_PLAIN cg_noise_key cg_noise_key_of(unsigned long long seed) {
    const unsigned before = cg_scramble((unsigned)seed + CG_GOLDEN_BITS);
    const cg_noise_key key = {before, cg_scramble(before + (unsigned)(seed >> 32) + CG_GOLDEN_BITS)};
    return key;
}

/* An element's draw for the grid. Its draw for the threshold is cg_next_noise of that. */
CG_PLAIN unsigned cg_noise(cg_noise_key key, unsigned long long index) {
    return cg_scramble(((unsigned)index * CG_GOLDEN_BITS + key.before) ^
                       (key.between + (unsigned)(index >> 32)));
}

CG_PLAIN unsigned cg_next_noise(unsigned noise) { return cg_scramble(noise + CG_GOLDEN_BITS); }

/* From 0 to just below 1. */
CG_PLAIN float cg_uniform(unsigned noise) { return (float)(int)(noise >> 8) * 0x1p-24F; }

#endif
