/* Batch norm: the sums and the map of core/norm/problem.h, in one launch or several.
 *
 * The tensors are matrices of positions by columns. A block takes a tile of columns, and every `splits`-th
 * batch of positions. Without ACROSS a tile is one channel, and neighbouring threads read its neighbouring
 * packets. With it, a thread keeps one packet of columns and walks the positions. A column is then a channel,
 * or, for short channels-first rows, one of the `fold` pixels of a channel: a few such rows together are
 * aligned where one alone is not.
 *
 * norm_whole does both sweeps for a tile. Where several blocks share one, norm_sums leaves partial sums that
 * each block of norm_map adds in the same order; norm_gather adds them first if they are many. The map runs
 * backwards, so that it starts with what the sums left in the caches.
 *
 * Other constants: TYPE, SCALE, SHIFT, PICKS and NARROW of the reader; BACKWARD; whether the sweeps read x,
 * SUMS_X and MAP_X; elements in a packet, READ; packets in a batch, PACKETS; and axes of positions, AXES. */
#include "norm_batch.cuh"
#include "norm_channel.cuh"

/* After so many batches the threads' sums move into a double, so any length is as accurate. */
constexpr int ROUND_BATCHES = 128;

constexpr int TILE_CHANNELS = ACROSS ? CG_NORM_MOST_CHANNELS : 1;

/* The channel whose sums a thread helps to finish. The first of its team owns it. */
struct duty {
    int slot, helper, helpers;
    int64_t channel;
    bool real, owner;

    DEVICE duty of(const cg_norm_args &args, int32_t tile) {
        const int helpers = 1 << args.team_bits, slot = threadIdx.x >> args.team_bits;
        const int helper = threadIdx.x & (helpers - 1);
        const int64_t channel = (int64_t)tile * args.tile_channels + slot;
        const bool real = slot < args.tile_channels && channel < args.channels;
        return {slot, helper, helpers, channel, real, real && helper == 0};
    }

    /* Whole warps call it. */
    METHOD pair<sum> add(const pair<sum> *terms, int count) const {
        constexpr int AT_ONCE = 32 / sizeof(sum); /* an unrolled loop would wait for each of its last few */
        pair<sum> total = {0, 0};
#pragma unroll 1
        for (int i = helper; i < (real ? count : 0); i += AT_ONCE * helpers) {
            pair<sum> loaded[AT_ONCE];
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++)
                loaded[k] = i + k * helpers < count ? terms[i + k * helpers] : pair<sum>{};
#pragma unroll
            for (const pair<sum> &term : loaded)
                total = {total.first + term.first, total.second + term.second};
        }
        for (int distance = helpers / 2; distance > 0; distance /= 2)
            total = {total.first + __shfl_xor_sync(ALL_LANES, total.first, distance),
                     total.second + __shfl_xor_sync(ALL_LANES, total.second, distance)};
        return total;
    }

    METHOD pair<sum> add_partials(const cg_norm_args &args) const {
        return add((const pair<sum> *)args.partials + (real ? channel * args.partial_count : 0),
                   args.partial_count);
    }

    METHOD sum saved_pivot(const cg_norm_args &args) const {
        return !BACKWARD && owner && args.sums ? ((const sum *)args.pivots)[channel] : 0;
    }
};

/* Hands each owner's value to the threads that have columns of its channel. The whole block calls it. */
template <class T>
DEVICE void share(const cg_norm_args &args, const seat &self, const duty &task, const T &value,
                  T (&own)[OWN]) {
    __shared__ T shared[TILE_CHANNELS];
    if (task.owner)
        shared[task.slot] = value;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < OWN; k++) {
        int32_t slot = ACROSS && self.busy ? self.lane.number * OWN + k : 0;
        if (ACROSS)
            take_digit(slot, args.fold);
        own[k] = shared[slot];
    }
}

/* ---- The sums ---- */

/* `sums` holds each column's first sum, then each one's second. */
DEVICE void add_batch(const cg_norm_args &args, const batch<SUMS_X> &packets, const sum (&pivots)[OWN],
                      sum (&sums)[2 * OWN]) {
#pragma unroll
    for (int p = 0; p < PACKETS; p++) {
        if (!packets.inside[p])
            continue;
        sum dy[READ], first = 0, second = 0;
        packets.expand_dy(args, p, dy);
#pragma unroll
        for (int k = 0; k < READ; k++) {
            const sum d = SUMS_X ? packets.x[p][k] - pivots[k % OWN] : 0, term = BACKWARD ? dy[k] : d;
            sum &plain = ACROSS ? sums[k % OWN] : first, &products = ACROSS ? sums[OWN + k % OWN] : second;
            plain += term;
            if (SUMS_X)
                products = fma(term, d, products);
        }
        if (!ACROSS) {
            sums[0] += first;
            sums[1] += second;
        }
    }
}

/* From the threads' sums to those of each channel, at its owner. The whole block calls it. */
DEVICE pair<sum> add_threads(const cg_norm_args &args, const seat &self, const duty &task,
                             sum (&sums)[2 * OWN]) {
    add_across<CG_NORM_THREADS>(self.lane, sums);
    if (!ACROSS)
        return {sums[0], sums[1]};
    __shared__ pair<sum> columns[ACROSS ? CG_NORM_MOST_LANES * OWN : 1];
    if (self.lane.member == 0) {
#pragma unroll
        for (int k = 0; k < OWN; k++)
            columns[self.lane.number * OWN + k] = {sums[k], sums[OWN + k]};
    }
    __syncthreads();
    const int fold = (int)args.fold.value;
    return task.add(columns + (task.real ? task.slot * fold : 0), fold);
}

DEVICE pair<double> sweep_sums(const cg_norm_args &args, const seat &self, const duty &task, sum &pivot) {
    const index_t batches = (index_t)args.batches;
    index_t number = self.split;
    batch<SUMS_X> packets;
    packets.fetch<false>(args, self, number);
    pivot = SUMS_X && task.owner ? pivot_of(args, task.channel) : 0;
    sum pivots[OWN];
    share(args, self, task, pivot, pivots);

    __shared__ pair<double> totals[TILE_CHANNELS];
    if (task.owner)
        totals[task.slot] = {0, 0};
    do {
        sum sums[2 * OWN] = {};
#pragma unroll 1
        for (int round = 0; round < ROUND_BATCHES && number < batches; round++) {
            add_batch(args, packets, pivots, sums);
            packets.fetch<false>(args, self, number += args.splits);
        }
        const pair<sum> added = add_threads(args, self, task, sums);
        if (task.owner)
            totals[task.slot] = {totals[task.slot].first + added.first,
                                 totals[task.slot].second + added.second};
    } while (number < batches);
    return task.owner ? totals[task.slot] : pair<double>{};
}

/* ---- The map ---- */

DEVICE void map_batch(const cg_norm_args &args, const batch<MAP_X> &packets, const factors (&own)[OWN]) {
#pragma unroll
    for (int p = 0; p < PACKETS; p++) {
        if (!packets.inside[p])
            continue;
        sum values[READ];
        packets.expand_dy(args, p, values);
#pragma unroll
        for (int k = 0; k < READ; k++) {
            const factors &f = own[k % OWN];
            if (!MAP_X)
                values[k] *= f.gain;
            else
                values[k] = fma(packets.x[p][k] - f.centre, f.slope,
                                BACKWARD ? fma(values[k], f.gain, f.offset) : f.offset);
        }
        store_packet<TYPE>(args.result, packets.at[p].target, values);
    }
}

/* `concluded` gives an owner its channel's factors, while the first loads are under way. */
template <class Concluded>
DEVICE void sweep_map(const cg_norm_args &args, const seat &self, const duty &task, Concluded concluded) {
    index_t number = args.result ? (index_t)args.batches - 1 - self.split : -1;
    batch<MAP_X> packets;
    packets.fetch<true>(args, self, number);
    factors own[OWN];
    share(args, self, task, concluded(), own);
#pragma unroll 1
    while (number >= 0) {
        map_batch(args, packets, own);
        packets.fetch<true>(args, self, number -= args.splits);
    }
}

/* ---- Kernels ---- */

DEVICE duty begin(const cg_norm_args &args, int32_t block, bool concludes) {
    const duty task = duty::of(args, take_digit(block, args.tiles));
    if (concludes && task.owner)
        foresee(args, task.channel);
    join_stream();
    source::begin(args.dy);
    return task;
}

extern "C" __global__ void __launch_bounds__(CG_NORM_THREADS, CG_NORM_RESIDENT)
    norm_whole(const __grid_constant__ cg_norm_args args) {
    const duty task = begin(args, blockIdx.x, true);
    const seat self = seat::of(args, blockIdx.x);
    sum pivot;
    const pair<double> sums = sweep_sums(args, self, task, pivot);
    sweep_map(args, self, task,
              [&] { return task.owner ? conclude(args, task.channel, pivot, sums, true) : factors{}; });
}

extern "C" __global__ void __launch_bounds__(CG_NORM_THREADS, CG_NORM_RESIDENT)
    norm_sums(const __grid_constant__ cg_norm_args args) {
    const duty task = begin(args, blockIdx.x, false);
    const seat self = seat::of(args, blockIdx.x);
    sum pivot;
    const pair<double> sums = sweep_sums(args, self, task, pivot);
    if (task.owner)
        ((pair<sum> *)args.partials)[task.channel * args.splits + self.split] = {(sum)sums.first,
                                                                                 (sum)sums.second};
    if (!BACKWARD && task.owner && self.split == 0)
        ((sum *)args.pivots)[task.channel] = pivot;
}

/* Its tiles are a channel for each warp. Without a map to follow, it concludes. */
extern "C" __global__ void __launch_bounds__(CG_NORM_THREADS, CG_NORM_RESIDENT)
    norm_gather(const __grid_constant__ cg_norm_args args) {
    join_stream();
    const duty task = duty::of(args, blockIdx.x);
    const pair<sum> sums = task.add_partials(args);
    if (task.owner && args.result)
        ((pair<sum> *)args.totals)[task.channel] = sums;
    else if (task.owner)
        conclude(args, task.channel, task.saved_pivot(args), {sums.first, sums.second}, true);
}

extern "C" __global__ void __launch_bounds__(CG_NORM_THREADS, CG_NORM_RESIDENT)
    norm_map(const __grid_constant__ cg_norm_args args) {
    const int32_t block = gridDim.x - 1 - blockIdx.x;
    const duty task = begin(args, block, true);
    const seat self = seat::of(args, block);
    sweep_map(args, self, task, [&] {
        const sum pivot = task.saved_pivot(args);
        const pair<sum> sums = task.add_partials(args);
        return task.owner ? conclude(args, task.channel, pivot, {sums.first, sums.second}, self.split == 0)
                          : factors{};
    });
}
