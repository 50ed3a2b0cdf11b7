/* Adds the partial tiles of a product in a fixed order, and overwrites the result or adds to it. A team of
 * one warp's threads shares the splits of a vector, which is four of one thread's sums: two columns of two
 * rows. The result has RESULT_TYPE. WEIGHT, DATA and EPILOGUE are as in product.cu, and ADJACENT as in
 * row_of_sum. */
#include "engines/cuda/device/batches.cuh"
#include "engines/cuda/device/epilogue.cuh"
#include "engines/cuda/gemm/source.cuh"

/* The blocks that a multiprocessor should hold. That bounds the registers of the exact path, which spills. */
constexpr int RESIDENT_BLOCKS = 4, VECTOR = 4;

/* Sum i of a vector. Channels come in whole packets, so an odd column exists where the one before it does. A
 * split's vectors fill whole blocks, so every vector of the grid has its partials. */
DEVICE bool locate(const gemm_args &args, int32_t vector, int i, element_index &index) {
    const int thread = vector % GEMM_SUBTILE_THREADS;
    vector /= GEMM_SUBTILE_THREADS;
    const int own = take_digit(vector, args.thread_vectors) * VECTOR + i;
    const int subtile = take_digit(vector, args.subtiles);
    const item tile = item::of(args, vector, (int)args.subtiles.value * GEMM_SUBTILE_ROWS,
                               (int)args.thread_vectors.value * 2 * VECTOR);
    const int row = tile.row + subtile * GEMM_SUBTILE_ROWS + row_of_sum<ADJACENT>(own, thread),
              column = tile.column + column_of_sum(own, thread);
    return WEIGHT ? locate_weight(args, tile.group, row, column, index)
                  : locate_pixel(args, args.rows, args.columns, tile.group, row, column, index);
}

/* The whole warp calls it, and replaces those stored sums that are not finite. */
static __device__ __noinline__ float4 made_exact(const gemm_args &args, int32_t vector, float4 given,
                                                 bool stores) {
    float sums[] = {given.x, given.y, given.z, given.w};
    element_index index;
#pragma unroll 1
    for (int i = 0; !WEIGHT && i < VECTOR; i++)
        if (stores && !is_finite(sums[i]) && locate(args, vector, i, index))
            sums[i] = (float)exact_image<DATA>(args.exact, index);
#pragma unroll 1
    for (int i = 0; WEIGHT && i < WARP * VECTOR; i++) {
        const int lane = i / VECTOR;
        if (!__shfl_sync(ALL_LANES, (int)(stores && !is_finite(sums[i % VECTOR])), lane) ||
            !locate(args, __shfl_sync(ALL_LANES, vector, lane), i % VECTOR, index))
            continue;
        const float exact = (float)exact_gradient(args.exact, 0, index, false, source_values{args.prologue});
        if (threadIdx.x % WARP == lane)
            sums[i % VECTOR] = exact;
    }
    return {sums[0], sums[1], sums[2], sums[3]};
}

extern "C" __global__ void __launch_bounds__(GEMM_SUM_THREADS, RESIDENT_BLOCKS)
    gemm_sum(const __grid_constant__ gemm_args args) {
    const int teams = WARP >> args.team_bits, member = threadIdx.x % WARP * (1 << args.team_bits) / WARP;
    const int warp = (int)(blockIdx.x * (GEMM_SUM_THREADS / WARP) + threadIdx.x / WARP);
    const int vector = warp * teams + (threadIdx.x & (teams - 1));
    element_index upper, lower;
    const bool exists = locate(args, vector, 0, upper), has_lower_row = locate(args, vector, 2, lower);
    const int64_t rows[] = {offset_of(upper, args.result_strides), offset_of(lower, args.result_strides)};
    if (!__any_sync(ALL_LANES, exists))
        return;
    join_stream();

    float starts[2] = {};
#pragma unroll
    for (int i = 0; EPILOGUE && i < 2; i++)
        starts[i] = exists ? epilogue<EPILOGUE>::start<float>(args.epilogue, upper.at[1] + i) : 0;
    float4 total = {};
    add_in_batches<GEMM_SUM_LOADS>(
        (const float4 *)args.partials + vector + member * args.split_vectors, args.split_vectors,
        exists ? args.splits - member : 0, 1 << args.team_bits, [&](float4 term) {
            total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
        });
#pragma unroll 1
    for (int distance = teams; distance < WARP; distance *= 2) {
        const auto joined = [&](float sum) { return sum + __shfl_xor_sync(ALL_LANES, sum, distance); };
        total = {joined(total.x), joined(total.y), joined(total.z), joined(total.w)};
    }

    const bool stores = exists && member == 0;
    if (!__all_sync(ALL_LANES, is_finite(total.x + total.y + total.z + total.w)))
        total = made_exact(args, vector, total, stores);
    const float sums[] = {total.x, total.y, total.z, total.w};
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
        if (stores && (i < 2 || has_lower_row))
            store<RESULT_TYPE>(args.result, rows[i / 2] + i % 2 * args.result_strides[!args.swapped],
                               EPILOGUE ? sums[i] + starts[i % 2] : sums[i], args.accumulate);
}
