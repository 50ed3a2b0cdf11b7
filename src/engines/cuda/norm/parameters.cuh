/* Adds up the shares of a group norm's grad_weight and grad_bias. Each warp of a grid's first blocks writes
 * one element of both. */
#pragma once

#include "engines/cuda/device/index.cuh"
#include "engines/cuda/norm/args.h"

DEVICE void publish_sum(const cg_vector_args &vector, int64_t sample, int64_t channel, double value) {
    if (vector.type)
        store_any(vector.data, vector.type, sample * vector.sample_stride + channel * vector.stride, value);
}

static __device__ __noinline__ void add_shares(const cg_parameter_args &args) {
    const int64_t element = (int64_t)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (element >= args.channels * (args.per_sample ? args.samples : 1))
        return;
    const int64_t count = args.parts * (args.per_sample ? 1 : args.samples);
    const uint32_t parts = (uint32_t)args.parts;
    cg_gradients total = {0, 0};
    int64_t sample = 0;
#pragma unroll 4
    for (int64_t i = threadIdx.x % WARP; i < count; i += WARP) {
        const uint32_t beyond = (uint32_t)(i - sample * parts);
        sample += beyond / parts;
        total = cg_add_weighted(total,
                                args.shares[(sample * args.channels + element) * parts + beyond % parts], 1);
    }
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        total = {total.weight + __shfl_xor_sync(ALL_LANES, total.weight, distance),
                 total.bias + __shfl_xor_sync(ALL_LANES, total.bias, distance)};
    if (threadIdx.x % WARP == 0) {
        const int64_t row = args.per_sample ? element / args.channels : 0;
        publish_sum(args.grad_weight, row, element - row * args.channels, total.weight);
        publish_sum(args.grad_bias, row, element - row * args.channels, total.bias);
    }
}
