/* Where an item of work lies in the product, and an element of the product in its tensor. */
#pragma once

#include "engines/cuda/device/exact.cuh"
#include "engines/cuda/gemm/args.h"

struct position {
    int batch, offset;

    DEVICE position on(const gemm_axis &axis, int32_t number) {
        const int offset = take_digit(number, axis.padded);
        return {number, offset};
    }

    METHOD bool is_on(const gemm_axis &axis) const { return batch < axis.batches && offset < axis.length; }
};

struct item {
    int row, column, group; /* its corner */
    int first_stage, end_stage;

    DEVICE item of(const gemm_args &args, int32_t number, int tile_rows, int tile_columns) {
        item self;
        self.column = take_digit(number, args.column_tiles) * tile_columns;
        self.group = take_digit(number, args.groups);
        self.row = take_digit(number, args.row_tiles) * tile_rows;
        self.first_stage = number * args.split_stages;
        self.end_stage = lesser(self.first_stage + args.split_stages, args.stages);
        return self;
    }
};

/* The row in its subtile of a thread's sum. If Adjacent, a thread's two rows are neighbours, and so dealt out
 * that neither loading A nor storing a transposed D makes conflicts in the banks. */
template <bool Adjacent> DEVICE int row_of_sum(int i, uint32_t thread = threadIdx.x) {
    const int warp = thread / WARP % 4, g = thread % WARP / 4, half = i / 2 % 2;
    if (!Adjacent)
        return 16 * warp + 8 * half + g;
    const int piece = (g / 2 % 2 * 5) ^ (g / 4) ^ (warp % 2 * 2);
    return warp / 2 * 32 + piece * 4 + g % 2 * 2 + half;
}

DEVICE int column_of_sum(int i, uint32_t thread = threadIdx.x) {
    return i / 4 * 8 + (int)(thread % 4) * 2 + i % 2;
}

/* False if that row and column of a weight gradient's product are padding. */
DEVICE bool locate_weight(const gemm_args &args, int group, int row, int column, element_index &weight) {
    const position down = position::on(args.rows, row), across = position::on(args.columns, column);
    position x = args.swapped ? down : across;
    weight.at[0] = group * args.exact.group_y_channels + (args.swapped ? across : down).offset;
    weight.at[1] = x.offset;
#pragma unroll
    for (int s = CG_EXACT_SPATIAL - 1; s >= 0; s--)
        weight.at[2 + s] = take_digit(x.batch, args.taps[s]);
    return down.is_on(args.rows) && across.is_on(args.columns);
}

/* The same for the image whose pixels are an axis of the product. */
DEVICE bool locate_pixel(const gemm_args &args, const gemm_axis &pixels, const gemm_axis &channels, int group,
                         int row, int column, element_index &pixel) {
    const position down = position::on(pixels, row);
    int32_t rest = down.batch * pixels.length + down.offset;
#pragma unroll
    for (int s = 0; s < CG_EXACT_SPATIAL; s++)
        pixel.at[CG_EXACT_AXES - 1 - s] = take_digit(rest, args.windows[s].pixels);
    pixel.at[0] = rest;
    pixel.at[1] = group * channels.length + column;
    return down.is_on(pixels) && column < channels.length;
}
