/* The backward sums of norm.cu. A block sums a channel again, exactly, if its sums are not finite. */
#pragma once

#include "engines/cuda/norm/exact.cuh"
#include "engines/cuda/norm/sums.cuh"

/* The sums of dy and of dy * (x - pivot); or if `exact`, of dy and of dy * xhat. */
struct totals {
    double plain, products;
    bool exact;

    METHOD cg_gradients gradients(const cg_xhat &xhat) const {
        return exact ? cg_gradients{products, plain}
                     : cg_gradients_of_sums(xhat, (sum)xhat.centre, plain, products);
    }

    METHOD bool fits() const { return cg_is_finite((sum)plain) && cg_is_finite((sum)products); }
};

struct parameters {
    double weight, invstd;
    cg_xhat xhat;

    DEVICE parameters of(const cg_norm_args &args, int64_t channel) {
        double values[] = {1, 0, 0};
        read_values(args, {&args.weight, &args.invstd, args.from_output ? &args.bias : &args.mean}, channel,
                    values);
        cg_xhat xhat = {values[2], values[1]};
        if (args.from_output)
            xhat = cg_xhat_of_output(values[0], values[2], args.precision);
        return {values[0], values[1], SUMS_X ? xhat : cg_xhat{}};
    }
};

/* NaN for a channel that must be summed exactly. */
DEVICE sum pivot_of(const cg_norm_args &args, int64_t channel, const activation_input &input) {
    double values[] = {0, 1};
    read_values(args,
                {args.from_output ? &args.bias : &args.mean, args.from_output ? &args.weight : &args.invstd},
                channel, values);
    const double scale = fabs(values[1]);
    const bool serves = args.from_output ? scale >= 1 / CG_LARGEST_UNIT : scale <= CG_LARGEST_UNIT;
    return (sum)(serves && input.has_factors() ? values[0] : CG_NAN);
}

/* ---- The sweep ---- */

/* Of a channel's split. The whole block calls it. */
static __device__ __noinline__ cg_gradients exact_gradients(const cg_norm_args &args, int64_t channel,
                                                            int32_t split) {
    const cg_xhat xhat = parameters::of(args, channel).xhat;
    const activation_input input = activation_input::of(args, channel);
    pair<double> sums = {0, 0};
    for_each_value<SUMS_X>(args, channel, split, [&](const element &each) {
        const double dy = input.gradient(args, each.x, each.residual, each.dy);
        sums = {sums.first + dy * ((each.x - xhat.centre) * xhat.unit), sums.second + dy};
    });
    sums = add_block(sums);
    return {sums.first, sums.second};
}

/* The whole block calls it. */
static __device__ __noinline__ totals sum_exactly(const cg_norm_args &args, int32_t tile, int32_t split,
                                                  bool must, totals own) {
    redo_channels(args, tile, must, [&](int64_t channel, bool owner) {
        const cg_gradients exact = exact_gradients(args, channel, split);
        if (owner)
            own = {exact.bias, exact.weight, true};
    });
    return own;
}

DEVICE totals sweep_sums(const cg_norm_args &args, const thread_place &self, const channel_role &task) {
    const index_t batches = (index_t)args.batches;
    index_t number = self.split;
    batch<SUMS_X> packets;
    packets.fetch<false>(args, self, number);
    const activation_input input = task.owner ? activation_input::of(args, task.channel) : activation_input{};
    const sum pivot = SUMS_X && task.owner ? pivot_of(args, task.channel, input) : 0;
    sum pivots[OWN];
    activation_factors inputs[OWN];
    share(args, self, task, pivot, pivots);
    if (RECOMPUTES)
        share(args, self, task, activation_factors::of(input), inputs);

    __shared__ pair<double> added[TILE_CHANNELS];
    if (task.owner)
        added[task.slot] = {0, pivot == pivot ? 0 : pivot}; /* even if there are no values */
    do {
        sum sums[2 * OWN] = {};
#pragma unroll 1
        for (int round = 0; round < ROUND_BATCHES && number < batches; round++) {
            add_batch(args, packets, pivots, inputs, sums);
            packets.fetch<false>(args, self, number += args.splits);
        }
        const pair<sum> more = add_threads(args, self, task, sums);
        if (task.owner)
            added[task.slot] = {added[task.slot].first + more.first, added[task.slot].second + more.second};
    } while (number < batches);
    const totals own = task.owner ? totals{added[task.slot].first, added[task.slot].second} : totals{};
    return __syncthreads_or(!own.fits()) ? sum_exactly(args, self.tile, self.split, !own.fits(), own) : own;
}

/* ---- Between blocks ---- */

/* A pair of NaN refers to the exact sums. */
DEVICE void leave(const totals &own, char *pairs, char *wide, int64_t slot) {
    ((pair<sum> *)pairs)[slot] = {(sum)(own.exact ? CG_NAN : own.plain), (sum)own.products};
    if (own.exact)
        ((cg_gradients *)wide)[slot] = {own.products, own.plain};
}

/* It also leaves the channel's share in the parameters' gradients. */
DEVICE totals share_of_set(const cg_norm_args &args, int64_t channel, int32_t split, totals own) {
    if (SAMPLES) {
        const parameters given = parameters::of(args, channel);
        const cg_gradients plain = own.gradients(given.xhat),
                           weighted = cg_add_weighted({}, plain, given.weight);
        if (args.parameters.shares)
            args.parameters.shares[channel * args.splits + split] = plain;
        own = {own.plain * given.weight, own.products * given.weight, own.exact};
        if (!own.fits())
            own = {weighted.bias, weighted.weight, true};
    }
    return own;
}

DEVICE void leave_partial(const cg_norm_args &args, int64_t channel, int32_t split, const totals &own) {
    leave(share_of_set(args, channel, split, own), args.partials, args.wide_partials,
          channel * args.splits + split);
}

/* Whole warps call it. */
static __device__ __noinline__ cg_gradients add_partials_exactly(const cg_norm_args &args, int64_t channel,
                                                                 bool real) {
    const int helpers = 1 << args.team_bits;
    const cg_xhat xhat = real ? parameters::of(args, channel).xhat : cg_xhat{};
    cg_gradients total = {0, 0};
#pragma unroll 1
    for (int i = threadIdx.x & (helpers - 1); real && i < args.partial_count; i += helpers) {
        const int64_t slot = set_of(args, channel) * args.partial_count + i;
        const pair<sum> sums = ((const pair<sum> *)args.partials)[slot];
        const cg_gradients term = sums.first == sums.first ? totals{sums.first, sums.second}.gradients(xhat)
                                                           : ((const cg_gradients *)args.wide_partials)[slot];
        total = {total.weight + term.weight, total.bias + term.bias};
    }
    for (int distance = helpers / 2; distance > 0; distance /= 2)
        total = {total.weight + __shfl_xor_sync(ALL_LANES, total.weight, distance),
                 total.bias + __shfl_xor_sync(ALL_LANES, total.bias, distance)};
    return total;
}

/* For the owners. Whole warps call it. */
DEVICE totals add_partials(const cg_norm_args &args, const channel_role &task) {
    const pair<sum> sums = task.add_partials(args);
    const totals own = {sums.first, sums.second};
    if (__any_sync(ALL_LANES, !own.fits())) {
        const cg_gradients exact = add_partials_exactly(args, task.channel, task.real);
        if (!own.fits())
            return {exact.bias, exact.weight, true};
    }
    return own;
}

/* Of the blocks that share a channel, one `publishes` its gradients. */
DEVICE cg_map conclude(const cg_norm_args &args, int64_t channel, const totals &own, bool publishes) {
    const parameters given = parameters::of(args, channel);
    cg_gradients gradients = own.gradients(given.xhat);
    if (SAMPLES)
        return MAP_X ? cg_group_backward_map(given.xhat, gradients, args.count, given.weight)
                     : cg_eval_backward_map(1);
    if (!args.sums) {
        double values[] = {0, 0};
        read_values(args, {&args.grad_weight, &args.grad_bias}, channel, values);
        gradients = {values[0], values[1]};
    } else if (publishes) {
        publish(args, args.grad_weight, channel,
                args.from_output && given.weight == 0 ? CG_NAN : gradients.weight);
        publish(args, args.grad_bias, channel, gradients.bias);
    }
    const double gain = given.weight * given.invstd;
    return MAP_X ? cg_training_backward_map(given.xhat, gradients, args.count, gain)
                 : cg_eval_backward_map(gain);
}
