/* The map of tensors that are dense and alike, from the table of factors.cuh. Its blocks are short and take
 * memory in its order, which is a tenth or more faster than norm_map's tiles. It runs backwards too.
 *
 * A *unit* is a run of packets whose factors repeat with each row: with ACROSS the tensor, or a sample that
 * has statistics of its own, and otherwise a plane, whose rows are one packet. A thread takes CG_FLAT_PACKETS
 * packets of a unit, which lie a `span` of whole rows apart. */
#pragma once

#include "engines/cuda/norm/factors.cuh"
#include "engines/cuda/norm/parameters.cuh"

constexpr int FLAT_BLOCKS = 5; /* on a multiprocessor */

struct flat_place {
    int64_t first, channel; /* an element's offset */
    int32_t left;           /* of the unit's packets, from the first on */

    DEVICE flat_place of(const cg_flat_args &flat, int32_t thread) {
        int32_t along = take_digit(thread, flat.span);
        const int32_t start =
            take_digit(thread, flat.chunks) * (int32_t)flat.span.value * CG_FLAT_PACKETS + along;
        const int32_t unit = thread, column = take_digit(along, flat.row);
        return {((int64_t)unit * flat.unit_packets + start) * READ,
                ((int64_t)take_digit(thread, flat.kinds) * flat.row.value + column) * OWN,
                unit < flat.units ? flat.unit_packets - start : 0};
    }

    METHOD bool has(const cg_flat_args &flat, int p) const { return p * (int32_t)flat.span.value < left; }
    METHOD int64_t at(const cg_flat_args &flat, int p) const { return first + p * flat.span.value * READ; }
};

static __device__ __noinline__ void map_flat_exactly(const cg_norm_args &args, int32_t thread) {
    const flat_place self = flat_place::of(args.flat, thread);
#pragma unroll 1
    for (int k = 0; k < READ; k++) {
        const int64_t channel = self.channel + k % OWN;
        const channel_map own = {args.flat.maps[channel], activation_input::of(args, channel)};
#pragma unroll 1
        for (int p = 0; p < CG_FLAT_PACKETS && self.has(args.flat, p); p++) {
            const int64_t at = self.at(args.flat, p) + k;
            map_element(args, own, MAP_READS_X ? load<TYPE>(args.images[CG_X], at) : 0,
                        BACKWARD ? load<OUTER>(args.dy.data, at) : 0,
                        RESIDUAL ? load<OUTER>(args.images[CG_RESIDUAL], at) : (sum)-0.0, at, at);
        }
    }
}

extern "C" __global__ void __launch_bounds__(CG_FLAT_THREADS, FLAT_BLOCKS)
    norm_flat_map(const __grid_constant__ cg_norm_args args) {
    if (SAMPLES && BACKWARD && (int32_t)blockIdx.x < args.parameter_blocks) {
        join_stream();
        return add_shares(args.parameters);
    }
    const int32_t thread = (int32_t)((gridDim.x - 1 - blockIdx.x) * CG_FLAT_THREADS + threadIdx.x);
    const flat_place self = flat_place::of(args.flat, thread);
    if (self.left <= 0)
        return;
    fetched<TYPE, READ> x[CG_FLAT_PACKETS];
    fetched<OUTER, READ> dy[CG_FLAT_PACKETS], residual[CG_FLAT_PACKETS];
#pragma unroll
    for (int p = 0; p < CG_FLAT_PACKETS; p++) {
        const bool inside = self.has(args.flat, p);
        const int64_t at = self.at(args.flat, p);
        read_packet<false>(MAP_READS_X && inside, args.images[CG_X], at, x[p]);
        read_packet<false>(BACKWARD && inside, args.dy.data, at, dy[p]);
        read_packet<false>(RESIDUAL && inside, args.images[CG_RESIDUAL], at, residual[p]);
    }
    join_stream(); /* the kernel before this one has waited for the images, and writes none of them */
    factors own[OWN];
    fetch_factors(args, self.channel, own);
    bool serve = true;
#pragma unroll
    for (const factors &each : own)
        serve = serve && each.centre == each.centre;
    if (!serve)
        return map_flat_exactly(args, thread);
#pragma unroll
    for (int p = 0; p < CG_FLAT_PACKETS; p++) {
        sum gradients[READ];
#pragma unroll
        for (int k = 0; k < READ; k++)
            gradients[k] = dy[p][k];
        if (const int64_t at = self.at(args.flat, p); self.has(args.flat, p))
            map_packet(args, own, x[p], gradients, residual[p], at, at);
    }
}
