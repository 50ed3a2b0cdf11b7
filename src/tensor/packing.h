/* The codes of every cg_storage, and a ReLU's mask, for the host and the GPU. */
#ifndef CG_TENSOR_PACKING_H
#define CG_TENSOR_PACKING_H

#include "tensor/float_bits.h"
#include "tensor/rounding.h"

#ifndef __CUDACC__
#include <stdbool.h>
#endif

/* As cg_storage, which kernels cannot include. */
enum {
    CG_CODES_INT8 = 1,
    CG_CODES_UINT8,
    CG_CODES_E4M3,
    CG_CODES_E5M2,
    CG_CODES_PACKED_8,
    CG_CODES_PACKED_2 = 7
};

enum { CG_BLOCK_ELEMENTS = 64, CG_BYTE_BITS = 8 };

/* In a packed block, code k stands for least + k * |step|.
 *
 * The step's sign bit tells that the block has elements which are not finite. The highest code is then NaN,
 * and the next an infinity, whose sign is the step's lowest bit. An infinity of the other sign becomes NaN.
 */
typedef struct cg_block_levels {
    float least, step;
} cg_block_levels;

CG_PLAIN int cg_code_bits(int storage) {
    return storage > CG_CODES_PACKED_8 ? CG_BYTE_BITS >> (storage - CG_CODES_PACKED_8) : CG_BYTE_BITS;
}

CG_PLAIN int cg_block_code_bytes(int storage) {
    return CG_BLOCK_ELEMENTS / CG_BYTE_BITS * cg_code_bits(storage);
}

/* Which elements share their levels. Memory is taken as rows of `columns` elements, and a block is a column
 * of a block row of 64 rows. The last block row has all rows that remain.
 *
 * The columns are the channels where those are innermost, as channels differ far more than neighbouring
 * pixels. Else there is one. The codes come first, in the order of the elements, and then the table of
 * levels. Both have room for `slots` blocks of 64, which is filled up with zeros. */
typedef struct cg_blocking {
    long long slots, columns, block_rows;
} cg_blocking;

CG_PLAIN const cg_block_levels *cg_level_table(const unsigned char *codes, cg_blocking blocking,
                                               int storage) {
    return (const cg_block_levels *)(codes + blocking.slots * cg_block_code_bytes(storage));
}

/* A block's place in that table. Threads that take eight columns each then read neighbouring entries. */
CG_PLAIN long long cg_block_at(cg_blocking blocking, unsigned long long row, unsigned long long column) {
    const unsigned long long columns = blocking.columns, last = blocking.block_rows - 1,
                             block_row = row / CG_BLOCK_ELEMENTS;
    return (long long)((block_row < last ? block_row : last) * columns +
                       (columns % 8 ? column : column % 8 * (columns / 8) + column / 8));
}

CG_PLAIN long long cg_block_of(cg_blocking blocking, long long offset) {
    return blocking.columns == 1
               ? offset / CG_BLOCK_ELEMENTS
               : cg_block_at(blocking, offset / blocking.columns, offset % blocking.columns);
}

/* What a block holds so far. It starts as cg_no_extremes(). */
typedef struct cg_extremes {
    float least, most; /* of the finite elements */
    unsigned others;   /* 1 for any that is not finite, and 2 for a positive infinity too */
} cg_extremes;

CG_PLAIN cg_extremes cg_no_extremes(void) {
    const cg_extremes none = {cg_float_of(CG_INFINITY_BITS), -cg_float_of(CG_INFINITY_BITS), 0};
    return none;
}

CG_PLAIN cg_extremes cg_extremes_merge(cg_extremes one, cg_extremes other) {
    const cg_extremes both = {other.least < one.least ? other.least : one.least,
                              other.most > one.most ? other.most : one.most, one.others | other.others};
    return both;
}

CG_PLAIN cg_extremes cg_extremes_of(float value) {
    cg_extremes own = cg_no_extremes();
    if ((cg_bits_of(value) & CG_INFINITY_BITS) == CG_INFINITY_BITS)
        own.others = value > 0 ? 3 : 1;
    else
        own.least = own.most = value;
    return own;
}

CG_PLAIN unsigned cg_highest_level(int storage, bool has_others) {
    return (1U << cg_code_bits(storage)) - (has_others ? 3 : 1);
}

CG_PLAIN cg_block_levels cg_levels_of(cg_extremes block, int storage) {
    const float largest = cg_float_of(CG_INFINITY_BITS - 2), half_range = block.most / 2 - block.least / 2;
    const float step = half_range / (float)cg_highest_level(storage, block.others != 0) * 2;
    cg_block_levels levels = {half_range >= 0 ? block.least : 0, step > largest ? largest
                                                                 : step > 0     ? step
                                                                                : 0};
    if (block.others)
        levels.step = cg_float_of(CG_SIGN_BIT | ((cg_bits_of(levels.step) + 1) & ~1U) | (block.others == 1));
    return levels;
}

/* Rounding is to levels in fixed point: in a float from 256 on, these low bits are the fraction. */
enum { CG_FRACTION_BITS = 15, CG_LEVEL_ORIGIN = 256 };

/* The elements of each octet in memory share a draw of cg_noise, from which each derives its own fraction.
 * An odd multiple of a uniform word is uniform too. */
enum { CG_OCTET = 8 };

CG_PLAIN unsigned cg_fraction_noise(unsigned draw, int place) {
    return draw * (cg_scramble((unsigned)place + 1) | 1U) >> (32 - CG_FRACTION_BITS);
}

/* Takes a value to its level. It works on halves, so that no distance overflows. */
typedef struct cg_level_map {
    float half_least, levels_per_half;
} cg_level_map;

/* A step too small to invert counts as none. */
CG_PLAIN cg_level_map cg_level_map_of(cg_block_levels levels) {
    const float step = cg_float_of(cg_bits_of(levels.step) & ~CG_SIGN_BIT);
    const cg_level_map map = {levels.least / 2, step >= 0x1p-126F ? 2 / step : 0};
    return map;
}

CG_PLAIN unsigned cg_encode_finite(float value, cg_level_map map, unsigned highest, unsigned noise) {
    const float level = fmaf(value / 2 - map.half_least, map.levels_per_half, CG_LEVEL_ORIGIN);
    const unsigned origin = cg_bits_of(CG_LEVEL_ORIGIN) >> CG_FRACTION_BITS,
                   code = (cg_bits_of(level) + noise) >> CG_FRACTION_BITS;
    return (code < origin + highest ? code : origin + highest) - origin;
}

CG_PLAIN bool cg_has_others(cg_block_levels levels) { return (cg_bits_of(levels.step) & CG_SIGN_BIT) != 0; }

CG_PLAIN unsigned cg_encode(float value, cg_block_levels levels, int storage, unsigned noise) {
    const unsigned highest = cg_highest_level(storage, cg_has_others(levels));
    if ((cg_bits_of(value) & CG_INFINITY_BITS) == CG_INFINITY_BITS)
        return highest + (cg_bits_of(value) == (CG_INFINITY_BITS | cg_bits_of(levels.step) << 31) ? 1 : 2);
    return cg_encode_finite(value, cg_level_map_of(levels), highest, noise);
}

CG_PLAIN float cg_decode_finite(unsigned code, cg_block_levels levels) {
    return fmaf((float)(int)code, fabsf(levels.step), levels.least);
}

CG_PLAIN float cg_decode_level(unsigned code, cg_block_levels levels, int storage) {
    const unsigned step = cg_bits_of(levels.step), highest = cg_highest_level(storage, true);
    if (cg_has_others(levels) && code > highest)
        return cg_float_of(code == highest + 1 ? CG_INFINITY_BITS | step << 31 : CG_NAN_BITS);
    return cg_decode_finite(code, levels);
}

CG_PLAIN float cg_decode_byte(unsigned code, int storage) {
    if (storage <= CG_CODES_UINT8)
        return (float)((int)code - (storage == CG_CODES_INT8 && code >= 128 ? 256 : 0));
    const bool wide = storage == CG_CODES_E5M2;
    const unsigned size = code & 127, fraction_bits = wide ? 2 : 3, one = 1U << fraction_bits,
                   exponent = size >> fraction_bits;
    const float unit = wide ? 0x1p-17F : 0x1p-10F;
    float value =
        exponent ? (float)(one + size % one) * (float)(1U << exponent) * unit : (float)size * 2 * unit;
    if (size >= (wide ? 124U : 127U))
        value = cg_float_of(size == 124 ? CG_INFINITY_BITS : CG_NAN_BITS);
    return code >= 128 ? -value : value;
}

/* The element at this offset from the first one's codes. */
CG_PLAIN float cg_decode(const unsigned char *codes, cg_blocking blocking, long long offset, int storage) {
    if (storage < CG_CODES_PACKED_8)
        return cg_decode_byte(codes[offset], storage);
    const unsigned long long bits = cg_code_bits(storage), bit = offset * bits;
    return cg_decode_level(codes[bit / CG_BYTE_BITS] >> bit % CG_BYTE_BITS & ((1U << bits) - 1),
                           cg_level_table(codes, blocking, storage)[cg_block_of(blocking, offset)], storage);
}

enum { CG_PACK, CG_UNPACK, CG_SAVE_MASK, CG_APPLY_MASK };

/* One of those operations on `count` elements that follow each other in memory. */
typedef struct cg_packing {
    int operation, type, storage;
    int aligned; /* the values and the result start at multiples of 16 bytes */
    long long count;
    cg_blocking blocking;
    const void *values;
    unsigned char *codes;
    void *result;
    double number; /* a mask's ceiling or slope */
    long long seed;
    const long long *added_seed;

    /* For unpacking a ReLU's output, as cg_unpack_relu tells; else all zero. */
    const unsigned char *mask;
    const float *scale, *shift;
    long long channels, channel_stride;
} cg_packing;

CG_PLAIN cg_block_levels *cg_packing_table(const cg_packing *job) {
    return (cg_block_levels *)cg_level_table(job->codes, job->blocking, job->storage);
}

CG_PLAIN int cg_block_row_height(const cg_packing *job, long long block_row) {
    return (int)(block_row < job->blocking.block_rows - 1
                     ? CG_BLOCK_ELEMENTS
                     : job->count / job->blocking.columns - block_row * CG_BLOCK_ELEMENTS);
}

CG_PLAIN cg_noise_key cg_packing_key(const cg_packing *job) {
    return cg_noise_key_of((unsigned long long)job->seed +
                           (job->added_seed ? (unsigned long long)*job->added_seed : 0));
}

/* An element of that output. `least` is the smallest positive number that its type surely keeps. */
CG_PLAIN float cg_relu_output(bool passes, float decoded, float scale, float shift, float least) {
    const float value = fmaf(decoded, scale, shift);
    return !passes ? 0 : fabsf(value) < least ? least : value;
}

CG_PLAIN float cg_least_kept(bool is_float16) { return is_float16 ? 0x1p-24F : 0x1p-126F; }

CG_PLAIN float cg_relu_output_at(const cg_packing *job, long long offset, float decoded, float least) {
    const long long channel = job->scale ? offset / job->channel_stride % job->channels : 0;
    return cg_relu_output(job->mask[offset / CG_BYTE_BITS] >> offset % CG_BYTE_BITS & 1U, decoded,
                          job->scale ? job->scale[channel] : 1, job->scale ? job->shift[channel] : 0, least);
}

CG_GENERIC bool cg_passes(cg_real output, cg_real ceiling) { return !(output <= 0 || output >= ceiling); }

CG_GENERIC cg_real cg_masked(bool passes, cg_real slope, cg_real gradient) {
    return passes ? gradient : slope == 0 ? 0 : gradient * slope;
}

#endif
