/* Takes the place of norm.cu's norm_sums where a convolution has taken the sums, and where a set is one
 * channel that of norm_gather too. A warp merges the parts of a channel, in double. Its constants are
 * norm.cu's, and all the values count as one split. The flat map is compiled with it. */
#include "engines/cuda/device/batches.cuh"
#include "engines/cuda/device/partials.cuh"
#if BACKWARD
#include "engines/cuda/norm/backward.cuh"
#else
#include "engines/cuda/norm/forward.cuh"
#endif
#include "engines/cuda/norm/flat.cuh"

/* Where a block has one channel, all its warps share the parts. */
DEVICE bool are_all_helping(const cg_norm_args &args) { return args.tile_channels == 1; }

DEVICE const cg_partial_sums *parts_of(const cg_norm_args &args, const channel_role &task) {
    return args.given_sums + (are_all_helping(args) ? blockIdx.x : task.channel) * (int64_t)args.given_parts;
}

/* The channel's sums, about `centre`. */
DEVICE pair<double> add_parts(const cg_norm_args &args, const channel_role &task, float centre) {
    const bool all = are_all_helping(args);
    const int helper = all ? (int)threadIdx.x : task.helper;
    merged_sums total = {centre};
    add_in_batches<CG_MERGED_AT_ONCE>((const float4 *)parts_of(args, task) + helper, 1,
                                      all || task.real ? args.given_parts - helper : 0,
                                      all ? (int)blockDim.x : WARP, [&](float4 part) { total.add(part); });
    return all ? add_block({total.first, total.second}) : add_lanes({total.first, total.second}, WARP);
}

#if BACKWARD
DEVICE totals merge_parts(const cg_norm_args &args, const channel_role &task) {
    const sum pivot = task.owner ? pivot_of(args, task.channel, activation_input::of(args, task.channel)) : 0;
    const pair<double> sums = add_parts(args, task, 0);
    const totals own = {sums.first, pivot == pivot ? sums.second : pivot};
    const bool must = task.owner && !own.fits();
    return __syncthreads_or(must) ? sum_exactly(args, blockIdx.x, 0, must, own) : own;
}
#else
DEVICE totals merge_parts(const cg_norm_args &args, const channel_role &task) {
    const sum centre = task.real || are_all_helping(args) ? parts_of(args, task)->centre : 0;
    const pair<double> sums = add_parts(args, task, centre);
    const double count = (double)args.values;
    const sum mean = (sum)(centre + sums.first / count), pivot = fabs(mean) <= 0x1p120F ? mean : 0;
    cg_moments moments = cg_moments_of_sums(count, (double)centre - pivot, sums.first, sums.second);
    if (!cg_is_finite(sums.second))
        moments.m2 = CG_NAN;
    if (__syncthreads_or(task.owner && !cg_is_finite(moments.m2))) {
        cg_moments exact = moments;
        measure_exactly(args, blockIdx.x, 0, pivot, task.owner ? &exact : nullptr);
        moments = exact;
    }
    return {pivot, moments};
}
#endif

extern "C" __global__ void __launch_bounds__(CG_NORM_THREADS)
    norm_merge(const __grid_constant__ cg_norm_args args) {
    const channel_role task = channel_role::of(args, blockIdx.x);
    if (task.owner)
        prefetch_vectors(args, task.channel);
    join_stream();
    const totals sums = merge_parts(args, task);
    if (!task.owner)
        return;
    if (SAMPLES ? args.group.value > 1 || !args.flat.maps : args.maps && !args.flat.maps)
        return leave_partial(args, task.channel, 0, sums);
    const cg_map map = conclude(args, task.channel, share_of_set(args, task.channel, 0, sums), true);
    if (args.maps)
        leave_map(args, task.channel, map);
}
