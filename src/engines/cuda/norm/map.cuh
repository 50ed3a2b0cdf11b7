/* The sweep that writes a norm's result. */
#pragma once

#include "engines/cuda/norm/exact.cuh"

constexpr bool MAP_READS_X = MAP_X || RECOMPUTES;

/* All that an element's results follow from. */
struct channel_map {
    cg_map map;
    activation_input input;

    METHOD bool has_factors() const { return cg_factors_serve(map, BACKWARD) && input.has_factors(); }

    /* Returns the result, and leaves the residual's gradient in `dy`. */
    METHOD double value(const cg_norm_args &args, double x, double residual, double &dy) const {
        dy = input.gradient(args, x, residual, dy);
        const double mapped = cg_map_value(map, MAP_X ? x : 0, dy);
        return BACKWARD ? mapped : cg_activate(ACTIVATION, args.slope, mapped + residual);
    }
};

/* The same in the type of sums. */
struct factors {
    sum centre, slope, gain, offset;
    activation_factors input;

    DEVICE factors of(const channel_map &own) {
        const sum centre = (sum)(MAP_X ? own.map : own.input.map).xhat.centre;
        const cg_map_factors wide = cg_factors_of_map(own.map, centre);
        return {centre, (sum)wide.slope, (sum)wide.gain, (sum)wide.offset, activation_factors::of(own.input)};
    }

    METHOD sum value(const cg_norm_args &args, sum x, sum residual, sum &dy) const {
        if (!BACKWARD)
            return cg_activate(ACTIVATION, (sum)args.slope, fma(x - centre, slope, offset) + residual);
        dy = input.gradient(args, x - centre, residual, dy);
        return MAP_X ? fma(x - centre, slope, fma(dy, gain, offset)) : dy * gain;
    }
};

/* The last two are its offsets in the result and in the residual's gradient. */
DEVICE void map_packet(const cg_norm_args &args, const factors (&own)[OWN], const fetched<TYPE, READ> &x,
                       sum (&dy)[READ], const fetched<OUTER, READ> &residual, int64_t target, int64_t other) {
    sum values[READ];
#pragma unroll
    for (int k = 0; k < READ; k++)
        values[k] =
            own[k % OWN].value(args, MAP_READS_X ? x[k] : 0, RESIDUAL ? residual[k] : (sum)-0.0, dy[k]);
    if (GRAD_RESIDUAL)
        store_packet<OUTER>(args.images[CG_GRAD_RESIDUAL], other, dy);
    if (!GRAD_RESIDUAL || args.result)
        store_packet<RESULT_TYPE>(args.result, target, values);
}

/* A channel that has factors gets the bits that map_packet would give it. */
DEVICE void map_element(const cg_norm_args &args, const channel_map &own, sum x, sum dy, sum residual,
                        int64_t target, int64_t other) {
    const bool serve = own.has_factors();
    double wide_dy = dy;
    const double value =
        serve ? factors::of(own).value(args, x, residual, dy) : own.value(args, x, residual, wide_dy);
    if (GRAD_RESIDUAL)
        store<OUTER>(args.images[CG_GRAD_RESIDUAL], other, serve ? dy : wide_dy);
    if (args.result)
        store<RESULT_TYPE>(args.result, target, value);
}

DEVICE void map_batch(const cg_norm_args &args, const batch<MAP_READS_X> &packets,
                      const factors (&own)[OWN]) {
#pragma unroll
    for (int p = 0; p < PACKETS; p++) {
        if (!packets.inside[p])
            continue;
        sum dy[READ] = {};
        packets.expand_dy(args, p, dy);
        map_packet(args, own, packets.x[p], dy, packets.residual[p], packets.at[p].dy.target,
                   packets.at[p].in[CG_GRAD_RESIDUAL]);
    }
}

DEVICE void map_channel(const cg_norm_args &args, int64_t channel, int64_t first, const channel_map &own) {
    for_each_value<MAP_READS_X>(args, channel, first, [&](element each) {
        map_element(args, own, each.x, each.dy, each.residual, each.at.dy.target,
                    each.at.in[CG_GRAD_RESIDUAL]);
    });
}

/* For a tile in which some owner's factors do not serve. The whole block calls it. */
static __device__ __noinline__ void map_exactly(const cg_norm_args &args, int32_t tile, int32_t split,
                                                cg_map own) {
    __shared__ cg_map shared;
    const channel_role task = channel_role::of(args, tile);
    int64_t first;
#pragma unroll 1
    for (int slot = 0, count = channel_role::count_in(args, tile, first); slot < count; slot++) {
        if (task.owner && task.slot == slot)
            shared = own;
        __syncthreads();
        map_channel(args, first + slot, (int64_t)(args.batches - 1 - split) % args.splits,
                    {shared, activation_input::of(args, first + slot)});
        __syncthreads();
    }
}

/* Whether the factors, which an owner has left in `table`, serve its channel. */
DEVICE bool leave_factors(const cg_norm_args &args, const channel_role &task, const cg_map &map,
                          factors (&table)[TILE_CHANNELS]) {
    if (!task.owner)
        return true;
    const channel_map own = {map, activation_input::of(args, task.channel)};
    table[task.slot] = factors::of(own);
    return own.has_factors();
}

#ifndef STORAGE
/* `concluded` gives an owner its channel's map. */
template <class Concluded>
DEVICE void sweep_map(const cg_norm_args &args, const thread_place &self, const channel_role &task,
                      Concluded concluded) {
    __shared__ factors table[TILE_CHANNELS];
    index_t number = args.maps ? (index_t)args.batches - 1 - self.split : -1;
    batch<MAP_READS_X> packets;
    const cg_map map = concluded();
    const bool serve = leave_factors(args, task, map, table);
    packets.fetch<true>(args, self, number);
    if (__syncthreads_or(!serve) && number >= 0)
        return map_exactly(args, self.tile, self.split, map);
    factors own[OWN];
    take_own(args, self, table, own);
#pragma unroll 1
    while (number >= 0) {
        map_batch(args, packets, own);
        packets.fetch<true>(args, self, number -= args.splits);
    }
}
#endif
