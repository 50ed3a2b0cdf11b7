#include "engines/cuda/device/index.cuh"
#include "engines/cuda/selection/lists_args.h"

constexpr int WARPS = CG_LIST_THREADS / WARP;

/* Overwrites each list with the number of chosen positions, those positions in rising order, and -1 up to
 * the axis's length. A block takes one selection, a thread for each position, and places them by counting
 * votes.
 */
extern "C" __global__ void __launch_bounds__(CG_LIST_THREADS)
    resolve_selections(const __grid_constant__ cg_resolve_args args) {
    __shared__ int selected_by_warp[WARPS];
    const cg_selection_args &selection = args.selections[blockIdx.x];
    const int length = args.lengths[blockIdx.x], warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int32_t *positions = args.lists[blockIdx.x] + 1, *places = args.places[blockIdx.x];
    join_stream();
    mark_indices(selection);

    int count = 0;
    for (int64_t first = 0; first < length; first += CG_LIST_THREADS) {
        const int64_t position = first + threadIdx.x;
        const bool selected = position < length && holds(selection, position);
        const uint32_t votes = __ballot_sync(ALL_LANES, selected);
        if (lane == 0)
            selected_by_warp[warp] = __popc(votes);
        __syncthreads();
        for (int other = 0; other < WARPS; other++) {
            const int place = count + __popc(votes & ((1u << lane) - 1));
            if (other == warp && selected)
                positions[place] = (int32_t)position;
            if (other == warp && places && position < length)
                places[position] = selected ? place : -1;
            count += selected_by_warp[other];
        }
        __syncthreads();
    }
    for (int64_t unused = count + threadIdx.x; unused < length; unused += CG_LIST_THREADS)
        positions[unused] = -1;
    if (threadIdx.x == 0)
        positions[-1] = count;
}

/* Overwrites a tensor with NaN if an index lies outside its axis. Every warp checks all the indices. */
extern "C" __global__ void __launch_bounds__(CG_LIST_THREADS)
    poison(const __grid_constant__ cg_poison_args args) {
    join_stream();
    bool bad = false;
    for (int64_t j = threadIdx.x % WARP; j < args.selection.count; j += WARP)
        bad |= !within(whole_entry(args.selection, j), args.selection.extent);
    if (!__any_sync(ALL_LANES, bad))
        return;
    for (int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; i < args.count;
         i += gridDim.x * blockDim.x) {
        int64_t rest = i, offset = 0;
        for (int axis = CG_POISON_AXES - 1; axis >= 0; axis--)
            offset += take_digit(rest, args.shape[axis]) * args.strides[axis];
        store_any(args.data, args.type, offset, __uint_as_float(0x7fffffff));
    }
}
