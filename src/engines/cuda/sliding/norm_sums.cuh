/* The sums that sliding.cu takes for a norm (device/late.cuh). Each block leaves one part. */
#pragma once

#include "engines/cuda/device/late.cuh"
#include "engines/cuda/device/partials.cuh"
#include "engines/cuda/sliding/strip.cuh"

static_assert(!ELEMENTWISE);

struct norm_sums {
    channel_sums of[VECTOR];
    norm_factors factors[VECTOR];
    float count = 0;

    METHOD void begin(const sliding_args &args, const thread_place &self) {
#pragma unroll
        for (int v = 0; GRADIENT_SUMS && v < VECTOR; v++)
            factors[v] = norm_factors::of(args.late, 0, lesser(self.channel, (args.words - 1) * VECTOR) + v);
    }

    /* A row of the result as it is stored, of which the `inside` columns exist. They start with the first. */
    METHOD void add(const sliding_args &args, const word (&row)[PATCH_W], const word (&norm_input)[PATCH_W],
                    uint32_t inside) {
        const auto exists = [&](int w) { return (inside & 1U << w) != 0; };
        const float after = count + (float)__popc(inside);
#pragma unroll
        for (int v = 0; v < VECTOR; v++) {
            channel_sums own;
#pragma unroll
            for (int w = 0; GRADIENT_SUMS && w < PATCH_W; w++)
                own.add_gradient(args.late, factors[v], exists(w) ? row[w][v] : 0, norm_input[w][v]);
            if (STATISTICS)
                of[v].add_values<TYPE, PATCH_W>(count, after, [&](int w) { return row[w][v]; }, exists);
            else
                of[v].add(own);
        }
        count = after;
    }

    /* The whole block calls it. The members are merged in double, as any of them may have few values. */
    METHOD void leave(const sliding_args &args, const thread_place &self) const {
        float4 *table = (float4 *)dynamic_shared();
        __syncthreads();
#pragma unroll
        for (int v = 0; v < VECTOR; v++)
            table[threadIdx.x * VECTOR + v] = {of[v].first, of[v].second, of[v].centre, count};
        __syncthreads();
        const int lanes = (int)args.lanes.value;
#pragma unroll 1
        for (int i = threadIdx.x; i < lesser(lanes, args.words - self.first_word) * VECTOR; i += blockDim.x) {
            merged_sums total = {table[i].z};
#pragma unroll 2
            for (int member = 0; member < args.members; member++)
                total.add(table[member * lanes * VECTOR + i]);
            part_of(args.late, 0, self.first_word * VECTOR + i, self.split) = total.as_part(STATISTICS);
        }
    }
};
