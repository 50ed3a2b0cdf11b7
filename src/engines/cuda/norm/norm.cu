/* The sums and the map of norm/problem.h, in one launch or several.
 *
 * The tensors are matrices of positions by columns. A block takes a tile of columns, and every `splits`-th
 * batch of positions. Without ACROSS a tile is one channel, and neighbouring threads read its neighbouring
 * packets. With it, a thread keeps one packet of columns and walks the positions. A column is then a channel,
 * or, for short channels-first rows, one of the `fold` pixels of a channel: a few such rows together are
 * aligned where one alone is not.
 *
 * norm_whole does both sweeps for a tile. Where several blocks share one, norm_sums leaves partial sums that
 * each block of norm_map adds in the same order; norm_gather adds them first if they are many. The map runs
 * backwards, so that it starts with what the sums left in the caches. Large dense tensors take flat.cuh's
 * map.
 *
 * forward.cuh and backward.cuh give the same names to what differs between the directions.
 *
 * With SAMPLES each sample has tiles of its own, and the partial sums of a set's channels lie side by side.
 *
 * Other constants: TYPE of x and OUTER of the output; EDIT, SELECTS and NARROW of the reader; BACKWARD;
 * ACTIVATION; whether there is a RESIDUAL to read and a GRAD_RESIDUAL to write; whether the sums and the map
 * depend on x, SUMS_X and MAP_X; elements in a packet, READ; packets in a batch, PACKETS; axes of positions,
 * AXES; X_STORAGE and X_COLUMNS of packed.cuh; and blocks on a multiprocessor, BLOCKS. With a STORAGE the map
 * is that of saving.cuh. */
#if BACKWARD
#include "engines/cuda/norm/backward.cuh"
#else
#include "engines/cuda/norm/forward.cuh"
#endif
#include "engines/cuda/norm/factors.cuh"
#include "engines/cuda/norm/parameters.cuh"
#ifdef STORAGE
#include "engines/cuda/norm/saving.cuh"
constexpr int MAP_BLOCKS = 1;
#else
constexpr int MAP_BLOCKS = BLOCKS;
#endif

DEVICE channel_role begin(const cg_norm_args &args, int32_t block, bool concludes) {
    const channel_role task = channel_role::of(args, take_digit(block, args.tiles));
    if (concludes && task.owner)
        prefetch_vectors(args, task.channel);
    join_stream();
    source::begin(args.dy);
    return task;
}

extern "C" __global__ void __launch_bounds__(CG_NORM_THREADS, MAP_BLOCKS)
    norm_whole(const __grid_constant__ cg_norm_args args) {
    const channel_role first = begin(args, blockIdx.x, true);
    const totals sums = sweep_sums(args, thread_place::of(args, blockIdx.x), first);
    const int32_t block = (int32_t)after_barrier(blockIdx.x); /* so that the sweeps share no registers */
    const channel_role task = channel_role::of(args, block);
    if (SAMPLES) { /* the tile holds whole sets */
        if (task.owner)
            leave_partial(args, task.channel, 0, sums);
        __syncthreads();
    }
    sweep_map(args, thread_place::of(args, block), task, [&] {
        const totals own = SAMPLES ? add_partials(args, task) : sums;
        return task.owner ? conclude(args, task.channel, own, true) : cg_map{};
    });
}

extern "C" __global__ void __launch_bounds__(CG_NORM_THREADS, BLOCKS)
    norm_sums(const __grid_constant__ cg_norm_args args) {
    const channel_role task = begin(args, blockIdx.x, false);
    const thread_place self = thread_place::of(args, blockIdx.x);
    const totals sums = sweep_sums(args, self, task);
    if (task.owner)
        leave_partial(args, task.channel, self.split, sums);
}

/* The owner's warp shares out the set's channels. */
DEVICE void conclude_set(const cg_norm_args &args, const channel_role &task, const totals &owners) {
    __shared__ totals sets[CG_NORM_THREADS / WARP];
    if (task.owner)
        sets[task.slot] = owners;
    __syncthreads();
#pragma unroll 1
    for (int i = task.helper; task.real && i < (SAMPLES ? args.group.value : 1); i += WARP)
        leave_map(args, task.channel + i, conclude(args, task.channel + i, sets[task.slot], true));
}

/* Its tiles are a set for each warp, all as if of one sample. It concludes, unless norm_map follows. */
extern "C" __global__ void __launch_bounds__(CG_NORM_THREADS, BLOCKS)
    norm_gather(const __grid_constant__ cg_norm_args args) {
    join_stream();
    channel_role task = channel_role::of(args, blockIdx.x);
    const int64_t set = task.channel;
    task.channel *= SAMPLES ? args.group.value : 1;
    const totals sums = add_partials(args, task);
    if (args.flat.maps)
        conclude_set(args, task, sums);
    else if (task.owner && args.maps)
        leave(sums, args.totals, args.wide_totals, set);
    else if (task.owner)
        conclude(args, task.channel, sums, true);
}

extern "C" __global__ void __launch_bounds__(CG_NORM_THREADS, MAP_BLOCKS)
    norm_map(const __grid_constant__ cg_norm_args args) {
    if (SAMPLES && BACKWARD && (int32_t)blockIdx.x < args.parameter_blocks) {
        join_stream();
        return add_shares(args.parameters);
    }
    const int32_t block = gridDim.x - 1 - blockIdx.x;
    const channel_role task = begin(args, block, true);
    const thread_place self = thread_place::of(args, block);
    sweep_map(args, self, task, [&] {
        const totals sums = add_partials(args, task);
        return task.owner ? conclude(args, task.channel, sums, self.split == 0) : cg_map{};
    });
}
