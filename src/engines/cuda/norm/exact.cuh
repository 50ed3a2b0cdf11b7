/* The exact path of norm.cu: the whole block takes one channel at a time, element by element, in double. */
#pragma once

#include "engines/cuda/norm/channel.cuh"

/* The values of a channel in every `splits`-th batch from `first` on. */
DEVICE int64_t values_from(const cg_norm_args &args, int64_t first) {
    const int64_t round = args.batch_values * args.splits, rest = args.values - first * args.batch_values;
    return rest / round * args.batch_values + lesser(rest % round, args.batch_values);
}

struct element {
    sum x, dy, residual;
    place at;
};

/* Divides those values among the block's threads, and gives each to `visit` as an element. */
template <bool ReadsX, class Visit>
DEVICE void for_each_value(const cg_norm_args &args, int64_t channel, int64_t first, Visit visit) {
    const index_t count = (index_t)values_from(args, first), batch_values = (index_t)args.batch_values;
    place start;
    const index_t own = (index_t)(SAMPLES ? take_digit(channel, args.sample_channels) : channel);
    if (SAMPLES)
        start.step(args, CG_SAMPLE_SLOT, (index_t)channel);
#pragma unroll 1
    for (index_t j = threadIdx.x; j < count; j += blockDim.x) {
        const index_t value =
            (j / batch_values * args.splits + (index_t)first) * batch_values + j % batch_values;
        index_t position = ACROSS ? value : value / READ;
        place at = start;
        at.step(args, CG_COLUMN_SLOT,
                ACROSS ? own * (index_t)args.fold.value + take_digit(position, args.fold) : own);
#pragma unroll
        for (int k = 0; k < AXES; k++) {
            const int slot = CG_FASTEST_SLOT - k;
            const index_t i = k == AXES - 1 ? position : take_digit(position, args.dy.axes[slot].steps);
            at.step(args, slot, k == 0 && !ACROSS ? i * READ + value % READ : i);
        }
        visit(element{ReadsX ? x_value(args, at.in[CG_X]) : 0, BACKWARD ? source::value(args.dy, at.dy) : 0,
                      RESIDUAL ? load<OUTER>(args.images[CG_RESIDUAL], at.in[CG_RESIDUAL]) : (sum)-0.0, at});
    }
}

/* Over each aligned run of `width` lanes, for all of them. Whole warps call it. */
DEVICE pair<double> add_lanes(pair<double> terms, int width) {
#pragma unroll 1
    for (int distance = width / 2; distance > 0; distance /= 2)
        terms = {terms.first + __shfl_xor_sync(ALL_LANES, terms.first, distance),
                 terms.second + __shfl_xor_sync(ALL_LANES, terms.second, distance)};
    return terms;
}

/* The sums over all threads, for all threads. The block is a power of two of warps. */
static __device__ __noinline__ pair<double> add_block(pair<double> terms) {
    __shared__ pair<double> warps[WARP];
    const int count = blockDim.x / WARP;
    terms = add_lanes(terms, WARP);
    if (threadIdx.x % WARP == 0)
        warps[threadIdx.x / WARP] = terms;
    __syncthreads();
    terms = add_lanes(warps[threadIdx.x & (count - 1)], count);
    __syncthreads();
    return terms;
}

/* Has the whole block call `redo(channel, whether this thread owns it)` where the owner says that it `must`.
 */
template <class Redo>
DEVICE void redo_channels(const cg_norm_args &args, int32_t tile, bool must, Redo redo) {
    const channel_role task = channel_role::of(args, tile);
#pragma unroll 1
    for (int slot = 0; slot < args.tile_channels; slot++) {
        const bool own = task.owner && task.slot == slot;
        if (__syncthreads_or(own && must))
            redo(task.channel - task.slot + slot, own);
    }
}
