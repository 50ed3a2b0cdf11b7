/* The forward statistics of norm.cu, which no placement of outliers can spoil.
 *
 * A thread sums about its own mean so far. The block moves the threads' sums to the channel's pivot and adds
 * them, and does so again about its own mean if that cancelled. So each block has accurate moments. It leaves
 * them as they are, and as sums about the pivot. Those are a third as large and need only be added; where
 * their total cancels or overflows, the moments are merged instead. */
#pragma once

#include "engines/cuda/norm/exact.cuh"
#include "engines/cuda/norm/sums.cuh"

struct totals {
    sum pivot;
    cg_moments moments; /* of x - pivot */
};

DEVICE sum pivot_of(const cg_norm_args &args, int64_t channel) {
    if (args.positions == 0)
        return 0;
    const int64_t own = SAMPLES ? take_digit(channel, args.sample_channels) : channel;
    const int64_t first =
        own * args.channel_stride + (SAMPLES ? channel * args.strides[CG_X][CG_SAMPLE_SLOT] : 0);
    sum samples[CG_PIVOT_SAMPLES];
#pragma unroll
    for (int i = 0; i < CG_PIVOT_SAMPLES; i++)
        samples[i] = load<TYPE>(args.images[CG_X], first + args.pivot_offsets[i]);
    return cg_pivot_of(samples);
}

/* ---- The sweep ---- */

/* A thread's sums of x - centre and of its square, for each of its columns. */
struct run {
    sum centres[OWN];
    sum sums[2 * OWN];
    int packets;

    METHOD sum count() const { return (sum)(packets * (ACROSS ? 1 : READ)); }

    /* About the mean of its first packet. */
    DEVICE run before(const batch<true> &first) {
        run self = {};
#pragma unroll
        for (int k = 0; k < READ; k++)
            self.centres[k % OWN] =
                ACROSS ? first.x[0][k] : fma(first.x[0][k], (sum)1 / READ, self.centres[0]);
        return self;
    }

    METHOD void add(const cg_norm_args &args, const batch<true> &next) {
        add_batch(args, next, centres, {}, sums);
#pragma unroll
        for (const bool inside : next.inside)
            packets += inside;
    }

    /* Column k's sums about another centre. */
    METHOD pair<sum> about(int k, sum centre) const {
        return recentred(sums[k], sums[OWN + k], count(), centre - centres[k]);
    }

    METHOD void recentre() {
        const sum share = 1 / greater(count(), (sum)1);
#pragma unroll
        for (int k = 0; k < OWN; k++) {
            const sum mean = fma(sums[k], share, centres[k]);
            const pair<sum> moved = about(k, mean);
            centres[k] = mean;
            sums[k] = moved.first;
            sums[OWN + k] = moved.second;
        }
    }
};

/* Gives each owner the moments of the threads' runs, which hold `count` values of its channel. Returns
 * whether any channel took a second try, as all do that are not finite. The whole block calls it. */
DEVICE bool merge_threads(const cg_norm_args &args, const thread_place &self, const channel_role &task,
                          const run &own, double count, sum pivot, cg_moments &moments) {
    sum centre = pivot;
#pragma unroll 1
    for (bool again = false;; again = true) {
        sum centres[OWN], sums[2 * OWN];
        share(args, self, task, centre, centres);
#pragma unroll
        for (int k = 0; k < OWN; k++) {
            const pair<sum> moved = own.about(k, centres[k]);
            sums[k] = moved.first;
            sums[OWN + k] = moved.second;
        }
        const pair<sum> added = add_threads(args, self, task, sums);
        const bool cancels = task.owner && !cg_sums_give_moments(count, added.first, added.second);
        if (!__syncthreads_or(cancels) || again) {
            if (task.owner)
                moments = cg_moments_of_sums(count, (double)centre - pivot, added.first, added.second);
            return again;
        }
        if (cancels)
            centre += added.first / (sum)count;
    }
}

/* Of a split of some channels, in two passes. The whole block calls it. */
DEVICE cg_moments exact_moments(const cg_norm_args &args, int64_t first, int64_t channels, int32_t split) {
    const double count = (double)(values_from(args, split) * channels);
    double mean = 0, m2 = 0;
#pragma unroll 1
    for (int pass = 0; pass < 2; pass++) {
        double total = 0;
#pragma unroll 1
        for (int64_t channel = first; channel < first + channels; channel++)
            for_each_value<true>(args, channel, split, [&](const element &each) {
                total += pass ? (each.x - mean) * (each.x - mean) : each.x;
            });
        m2 = add_block({total, 0}).first;
        mean = pass ? mean : m2 / count;
    }
    return {count, mean, m2};
}

/* For the channels whose M2 is not finite. The whole block calls it. */
static __device__ __noinline__ void measure_exactly(const cg_norm_args &args, int32_t tile, int32_t split,
                                                    sum pivot, cg_moments *own) {
    redo_channels(args, tile, own && !cg_is_finite(own->m2), [&](int64_t channel, bool owner) {
        const cg_moments exact = exact_moments(args, channel, 1, split);
        if (owner)
            *own = {exact.count, exact.mean - pivot, exact.m2};
    });
}

DEVICE totals sweep_sums(const cg_norm_args &args, const thread_place &self, const channel_role &task) {
    __shared__ cg_moments merged[TILE_CHANNELS];
    const index_t batches = (index_t)args.batches;
    index_t number = self.split;
    sum pivot = 0;
    bool retried = false;
    do {
        const bool first = number == self.split;
        batch<true> packets;
        packets.fetch<false>(args, self, number);
        if (first && task.owner)
            pivot = pivot_of(args, task.channel);
        run own = run::before(packets);
        int done = 0;
#pragma unroll 1
        for (;;) {
            own.add(args, packets);
            number += args.splits;
            if (++done == ROUND_BATCHES || number >= batches)
                break;
            packets.fetch<false>(args, self, number);
            if (done == 2 || done == 8 ||
                done == 32) /* so the centre is the mean of a fixed share of the run */
                own.recentre();
        }
        const int64_t last = args.values - (int64_t)(number - args.splits) * args.batch_values;
        const double count = (double)((done - 1) * args.batch_values + lesser(last, args.batch_values));
        cg_moments moments = {};
        retried |= merge_threads(args, self, task, own, count, pivot, moments);
        if (task.owner)
            merged[task.slot] = first ? moments : cg_moments_merge(merged[task.slot], moments);
    } while (number < batches);
    if (retried)
        measure_exactly(args, self.tile, self.split, pivot, task.owner ? &merged[task.slot] : nullptr);
    return {pivot, task.owner ? merged[task.slot] : cg_moments{}};
}

/* ---- Between blocks ---- */

DEVICE void leave(const totals &own, char *pairs, char *wide, int64_t slot) {
    const cg_moments &moments = own.moments;
    const double first = moments.count * moments.mean;
    ((pair<sum> *)pairs)[slot] = {(sum)first, (sum)(moments.m2 + first * moments.mean)};
    ((cg_moments *)wide)[slot] = moments;
}

DEVICE totals share_of_set(const cg_norm_args &args, int64_t channel, int32_t, totals own) {
    if (SAMPLES && args.group.value > 1) { /* a set's sums are about its first channel's pivot */
        const sum pivot = pivot_of(args, first_of_set(args, channel));
        own.moments.mean += (double)own.pivot - pivot;
        own.pivot = pivot;
    }
    return own;
}

DEVICE void leave_partial(const cg_norm_args &args, int64_t channel, int32_t split, const totals &sums) {
    const totals own = share_of_set(args, channel, split, sums);
    leave(own, args.partials, args.wide_partials, channel * args.splits + split);
    if (split == 0)
        ((sum *)args.pivots)[channel] = own.pivot;
}

/* Whole warps call it. */
static __device__ __noinline__ cg_moments merge_partials(const cg_norm_args &args, int64_t channel,
                                                         bool real) {
    const int helpers = 1 << args.team_bits;
    cg_moments merged = {};
#pragma unroll 1
    for (int i = threadIdx.x & (helpers - 1); real && i < args.partial_count; i += helpers)
        merged = cg_moments_merge(
            merged, ((const cg_moments *)args.wide_partials)[set_of(args, channel) * args.partial_count + i]);
#pragma unroll 1
    for (int distance = helpers / 2; distance > 0; distance /= 2)
        merged = cg_moments_merge(merged, {__shfl_xor_sync(ALL_LANES, merged.count, distance),
                                           __shfl_xor_sync(ALL_LANES, merged.mean, distance),
                                           __shfl_xor_sync(ALL_LANES, merged.m2, distance)});
    return merged;
}

/* For the owners. Whole warps call it. */
DEVICE totals add_partials(const cg_norm_args &args, const channel_role &task) {
    const sum pivot = task.owner && args.sums ? ((const sum *)args.pivots)[task.channel] : 0;
    const pair<sum> sums = task.add_partials(args);
    const bool cancels = task.owner && !cg_sums_give_moments(args.count, sums.first, sums.second);
    if (__any_sync(ALL_LANES, cancels)) {
        const cg_moments merged = merge_partials(args, task.channel, task.real);
        if (cancels)
            return {pivot, merged};
    }
    return {pivot, task.owner ? cg_moments_of_sums(args.count, 0, sums.first, sums.second) : cg_moments{}};
}

/* Of the blocks that share a channel, one `publishes` its statistics. */
DEVICE cg_map conclude(const cg_norm_args &args, int64_t channel, const totals &own, bool publishes) {
    const bool given = !args.sums && !args.running_mean.type;
    double values[] = {1, 0, 0, 0};
    read_values(args,
                {&args.weight, &args.bias, given ? &args.mean : &args.running_mean,
                 given ? &args.invstd : &args.running_var},
                channel, values);
    const double weight = values[0], bias = values[1];
    if (given)
        return cg_forward_map(values[2], values[3], weight, bias);

    const double mean = args.sums ? own.pivot + own.moments.mean : values[2];
    const double variance = args.sums ? own.moments.m2 / args.count : values[3];
    const double invstd = cg_invstd_of(variance, args.eps);
    if (publishes && args.sums && args.count > 1) {
        publish(args, args.running_mean, channel, cg_running_moved(values[2], mean, args.momentum));
        publish(args, args.running_var, channel,
                cg_running_moved(values[3], own.moments.m2 / (args.count - 1), args.momentum));
    }
    if (publishes && channel == first_of_set(args, channel)) {
        publish(args, args.mean, channel, mean);
        publish(args, args.variance, channel, variance);
        publish(args, args.invstd, channel, invstd);
        if (channel == 0 && args.counter)
            ++*args.counter;
    }
    return cg_forward_map(mean, invstd, weight, bias);
}
