/* Overwrites a tensor with a lazy operand, or adds it. See cg_copy.
 *
 * Constants: TYPE, EDIT, SELECTS and NARROW of the source; TARGET_TYPE; TRANSPOSE; and the elements
 * in a packet that is read, READ, and in one that is written, WRITTEN. */
#include "engines/cuda/copy/copy_args.h"
#include "engines/cuda/device/reader.cuh"

typedef reader<TYPE, EDIT, SELECTS> source;

#if !TRANSPOSE && READ < WRITTEN

/* Only the target has aligned packets. A thread fills one from single elements, which the cache serves. */
extern "C" __global__ void __launch_bounds__(CG_COPY_THREADS)
    copy(const __grid_constant__ cg_copy_args args) {
    const cg_axis_args &inner = args.source.axes[CG_LAST_SLOT];
    join_stream();
    source::begin(args.source);
    for (index_t number = (index_t)blockIdx.x * CG_COPY_THREADS + threadIdx.x; number < args.count;
         number += (index_t)gridDim.x * CG_COPY_THREADS) {
        index_t index = number;
        const index_t start = take_digit(index, inner.steps) * WRITTEN;
        const cursor row = source::walk<1, CG_LAST_SLOT - 1>(args.source, index);
        source::sum values[WRITTEN];
        source::collect(args.source, row, inner, start, values);
        store_packet<TARGET_TYPE>(args.target, row.target + start, values, args.accumulate);
    }
}

#elif !TRANSPOSE

/* Both sides run along the same axis. A thread takes a few packets, a block's width apart. */
extern "C" __global__ void __launch_bounds__(CG_COPY_THREADS)
    copy(const __grid_constant__ cg_copy_args args) {
    constexpr int PER_BLOCK = CG_COPY_THREADS * CG_COPY_PACKETS;
    const cg_axis_args &inner = args.source.axes[CG_LAST_SLOT];
    join_stream();
    source::begin(args.source);
    nonlinear_edit rest(args.source.nonlinear);
    for (index_t first = (index_t)blockIdx.x * PER_BLOCK + threadIdx.x; first < args.count;
         first += (index_t)gridDim.x * PER_BLOCK) {
        cursor at[CG_COPY_PACKETS];
        index_t index[CG_COPY_PACKETS], start[CG_COPY_PACKETS];
#pragma unroll
        for (int p = 0; p < CG_COPY_PACKETS; p++) {
            index[p] = lesser<index_t>(first + p * CG_COPY_THREADS, args.count - 1);
            start[p] = take_digit(index[p], inner.steps) * READ;
            at[p] = source::step_unfiltered({}, inner, start[p]);
        }
        source::walk<1, CG_LAST_SLOT - 1>(args.source, at, index);
        fetched<TYPE, READ> plain[CG_COPY_PACKETS];
#pragma unroll
        for (int p = 0; p < CG_COPY_PACKETS; p++)
            plain[p] = source::fetch<READ>(args.source, at[p]);
#pragma unroll
        for (int p = 0; p < CG_COPY_PACKETS; p++) {
            source::sum values[READ];
            source::expand_unfiltered(args.source, at[p], inner, plain[p], rest, values);
            source::filter(at[p], inner, start[p], values);
            if (first + p * CG_COPY_THREADS < args.count)
                store_packet<TARGET_TYPE>(args.target, at[p].target, values, args.accumulate);
        }
    }
}

#else

constexpr int TILE = CG_COPY_TILE;

/* tile[position along the target's axis][position along the source's], padded to spread the banks. */
typedef source::sum tile_t[TILE][TILE + 1];

DEVICE void read_tile(const cg_reader_args &args, cursor corner, index_t first_across, index_t first_along,
                      tile_t &tile) {
    constexpr int LANES = TILE / READ, ROWS = CG_COPY_THREADS / LANES, PASSES = TILE / ROWS;
    constexpr int BATCH = PASSES < CG_COPY_PACKETS ? PASSES : CG_COPY_PACKETS;
    const cg_axis_args &along = args.axes[CG_LAST_SLOT - 1], &across = args.axes[CG_LAST_SLOT];
    const int column = threadIdx.x % LANES * READ;
    const index_t start = lesser<index_t>(first_along + column, along.length - READ);
    corner = source::step_unfiltered(corner, along, start);
#pragma unroll 1
    for (int row = threadIdx.x / LANES; row < TILE; row += BATCH * ROWS) {
        cursor at[BATCH];
        fetched<TYPE, READ> plain[BATCH];
#pragma unroll
        for (int p = 0; p < BATCH; p++) {
            at[p] = source::step(corner, across,
                                 lesser<index_t>(first_across + row + p * ROWS, across.length - 1));
            plain[p] = source::fetch<READ>(args, at[p]);
        }
#pragma unroll
        for (int p = 0; p < BATCH; p++) {
            source::sum values[READ];
            source::expand(args, at[p], along, start, plain[p], values);
#pragma unroll
            for (int k = 0; k < READ; k++)
                tile[row + p * ROWS][column + k] = values[k];
        }
    }
}

DEVICE void write_tile(const cg_copy_args &args, index_t corner, index_t first_across, index_t first_along,
                       const tile_t &tile) {
    constexpr int LANES = TILE / WRITTEN;
    const cg_axis_args &along = args.source.axes[CG_LAST_SLOT - 1], &across = args.source.axes[CG_LAST_SLOT];
    const int row = threadIdx.x % LANES * WRITTEN,
              columns = (int)lesser<index_t>(TILE, along.length - first_along);
    if (first_across + row >= across.length)
        return;
    corner += (first_across + row) * across.target_stride + first_along * along.target_stride;
    for (int column = threadIdx.x / LANES; column < columns; column += CG_COPY_THREADS / LANES) {
        source::sum values[WRITTEN];
#pragma unroll
        for (int k = 0; k < WRITTEN; k++)
            values[k] = tile[row + k][column];
        store_packet<TARGET_TYPE>(args.target, corner + column * along.target_stride, values,
                                  args.accumulate);
    }
}

/* The sides run along different axes. A block turns a square tile in shared memory, so both are coalesced. */
extern "C" __global__ void __launch_bounds__(CG_COPY_THREADS)
    copy(const __grid_constant__ cg_copy_args args) {
    __shared__ tile_t tile;
    join_stream();
    source::begin(args.source);
    for (index_t number = blockIdx.x; number < args.count; number += gridDim.x) {
        index_t index = number;
        const index_t first_across = take_digit(index, args.source.axes[CG_LAST_SLOT].steps) * TILE;
        const index_t first_along = take_digit(index, args.source.axes[CG_LAST_SLOT - 1].steps) * TILE;
        const cursor corner = source::walk<1, CG_LAST_SLOT - 2>(args.source, index);
        read_tile(args.source, corner, first_across, first_along, tile);
        __syncthreads();
        write_tile(args, corner.target, first_across, first_along, tile);
        __syncthreads();
    }
}

#endif
