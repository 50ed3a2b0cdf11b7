/* The table in which the kernel that concludes leaves each channel's map for flat.cuh: the maps in double,
 * and then a row for each float of `factors`. A centre of NaN tells that those may not serve. */
#pragma once

#include "engines/cuda/norm/map.cuh"

DEVICE sum *row_of_factors(const cg_norm_args &args, int which) {
    return (sum *)(args.flat.maps + args.flat.channels) + which * args.flat.channels;
}

DEVICE void leave_map(const cg_norm_args &args, int64_t channel, const cg_map &map) {
    const channel_map own = {map, activation_input::of(args, channel)};
    const factors narrow = factors::of(own);
    const sum values[CG_FLAT_FACTORS] = {own.has_factors() ? narrow.centre : (sum)CG_NAN,
                                         narrow.slope,
                                         narrow.gain,
                                         narrow.offset,
                                         narrow.input.slope,
                                         narrow.input.offset};
    args.flat.maps[channel] = map;
#pragma unroll
    for (int i = 0; i < CG_FLAT_FACTORS; i++)
        row_of_factors(args, i)[channel] = values[i];
}

/* Those of a thread's columns, from `channel` on. */
DEVICE void fetch_factors(const cg_norm_args &args, int64_t channel, factors (&own)[OWN]) {
    packet<sum, OWN> rows[CG_FLAT_FACTORS];
#pragma unroll
    for (int i = 0; i < CG_FLAT_FACTORS; i++)
        rows[i] = *(const packet<sum, OWN> *)(row_of_factors(args, i) + channel);
#pragma unroll
    for (int k = 0; k < OWN; k++)
        own[k] = {rows[0].at[k], rows[1].at[k], rows[2].at[k], rows[3].at[k], {rows[4].at[k], rows[5].at[k]}};
}
