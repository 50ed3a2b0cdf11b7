/* Adds the partial tiles of a weight gradient in a fixed order, and overwrites the result or adds to it. A
 * team of one warp's threads shares the splits of four neighbouring sums, which are channels of one tap. */
#include "engines/cuda/gemm/place.cuh"

/* The blocks that a multiprocessor should hold. That bounds the registers of the exact path, which spills. */
constexpr int RESIDENT_BLOCKS = 5, VECTOR = 4;

DEVICE bool locate(const gemm_args &args, int32_t element, element_index &weight) {
    const int column = take_digit(element, args.tile_columns), row = take_digit(element, args.tile_rows);
    const item tile = item::of(args, element, (int)args.tile_rows.value, (int)args.tile_columns.value);
    return locate_weight(args, tile.group, tile.row + row, tile.column + column, weight);
}

/* The whole warp calls it, and recomputes the sums of those threads in which they are not finite. */
static __device__ __noinline__ float made_exact(const gemm_args &args, int32_t element, float sum,
                                                bool stored) {
#pragma unroll 1
    for (int lane = 0; lane < WARP; lane++) {
        element_index weight;
        if (!__shfl_sync(ALL_LANES, (int)(stored && !is_finite(sum)), lane))
            continue;
        locate(args, __shfl_sync(ALL_LANES, element, lane), weight);
        const float exact = (float)exact_gradient(args.exact, 0, weight, false);
        sum = threadIdx.x % WARP == lane ? exact : sum;
    }
    return sum;
}

extern "C" __global__ void __launch_bounds__(GEMM_SUM_THREADS, RESIDENT_BLOCKS)
    gemm_sum(const __grid_constant__ gemm_args args) {
    const int teams = WARP >> args.team_bits, member = threadIdx.x % WARP / teams;
    const int warp = (int)(blockIdx.x * (GEMM_SUM_THREADS / WARP) + threadIdx.x / WARP);
    const int own = (warp * teams + (threadIdx.x & (teams - 1))) * VECTOR;
    const int64_t split_vectors = args.tiles * args.tile_rows.value * args.tile_columns.value / VECTOR;
    element_index weight;
    const bool exists = locate(args, own, weight), stored = exists && member == 0;
    int64_t offset = 0;
#pragma unroll
    for (int axis = 0; axis < CG_EXACT_AXES; axis++)
        offset += weight.at[axis] * args.result_strides[axis];
    join_stream();

    float sums[VECTOR] = {};
#pragma unroll 4
    for (int split = member; exists && split < args.splits; split += 1 << args.team_bits) {
        const float4 term = ((const float4 *)(args.partials + own))[split * split_vectors];
        sums[0] += term.x, sums[1] += term.y, sums[2] += term.z, sums[3] += term.w;
    }
#pragma unroll 1
    for (int distance = teams; distance < WARP; distance *= 2)
#pragma unroll
        for (float &sum : sums)
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);

    const bool finite = __all_sync(ALL_LANES, is_finite(sums[0] + sums[1] + sums[2] + sums[3]));
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
        const float sum = finite ? sums[i] : made_exact(args, own + i, sums[i], stored);
        if (stored)
            store_any(args.result, args.result_type, offset + i * args.result_strides[!args.swapped], sum,
                      args.accumulate);
    }
}
