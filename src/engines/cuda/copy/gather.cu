/* Copies listed columns of a plain matrix, such as a channels-last tensor's chosen channels. A thread looks
 * up the columns of one word of the target, and takes them from several rows.
 *
 * Constants: the TYPE, and the elements in a word, WRITTEN. */
#include "engines/cuda/copy/copy_args.h"
#include "engines/cuda/device/index.cuh"

typedef stored_t<TYPE> stored;

extern "C" __global__ void __launch_bounds__(CG_COPY_THREADS)
    gather_columns(const __grid_constant__ cg_copy_args args) {
    const cg_axis_args &columns = args.source.axes[CG_LAST_SLOT], &rows = args.source.axes[CG_LAST_SLOT - 1];
    const int32_t spacing = (int32_t)rows.steps.value, end = (int32_t)rows.length;
    int32_t first = blockIdx.x * CG_COPY_THREADS + threadIdx.x;
    const int32_t word = take_digit(first, columns.steps);
    join_stream();
    if (first >= spacing)
        return;

    packet<stored, WRITTEN> words[CG_GATHER_ROWS];
#pragma unroll
    for (int k = 0; k < WRITTEN; k++) {
        const int64_t column = entry(columns.gather, word * WRITTEN + k);
        const bool inside = within(column, columns.extent);
        const stored *source = (const stored *)args.source.data + (inside ? column * columns.stride : 0);
#pragma unroll
        for (int i = 0; i < CG_GATHER_ROWS; i++) {
            const int32_t row = first + i * spacing;
            words[i].at[k] = inside && row < end ? source[row * (int32_t)rows.stride] : 0;
        }
    }
#pragma unroll
    for (int i = 0; i < CG_GATHER_ROWS; i++) {
        const int32_t row = first + i * spacing;
        if (row < end)
            ((packet<stored, WRITTEN> *)((stored *)args.target + row * (int32_t)rows.target_stride))[word] =
                words[i];
    }
}
