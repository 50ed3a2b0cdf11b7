/* The GPU's late steps (tensor/epilogue.h). A kernel has a constant for each: RESIDUAL, RELU_GRADIENT,
 * STATISTICS and GRADIENT_SUMS, the last with an ACTIVATION; NEGATIVE_PASSES; and BY_SAMPLE. */
#pragma once

#include "engines/cuda/device/index.cuh"
#include "engines/cuda/device/late_args.h"
#include "engines/cuda/device/norm_terms.cuh"

constexpr bool ELEMENTWISE = RESIDUAL || RELU_GRADIENT, NORM_SUMS = STATISTICS || GRADIENT_SUMS;

template <class T> DEVICE T before_relu(T gradient, T output) {
    return (NEGATIVE_PASSES ? output == 0 : output <= 0) ? 0 : gradient;
}

template <class T> DEVICE T elementwise_steps(T value, T residual, T relu_output) {
    const T total = RESIDUAL ? value + residual : value;
    return RELU_GRADIENT ? before_relu(total, relu_output) : total;
}

/* The same for the values of a word. Pairs of 16-bit ones take sm_90. */
template <int Type>
DEVICE uint32_t elementwise_steps_on_word(uint32_t word, uint32_t residual, uint32_t relu_output) {
    if constexpr (Type != FLOAT32) {
        const uint32_t total = RESIDUAL ? add_pairs<Type == BFLOAT16>(word, residual) : word;
        return RELU_GRADIENT
                   ? total & not_zero<Type == BFLOAT16>(NEGATIVE_PASSES
                                                            ? relu_output
                                                            : greater_pairs<Type == BFLOAT16>(relu_output, 0))
                   : total;
    }
    return __float_as_uint(
        elementwise_steps(__uint_as_float(word), __uint_as_float(residual), __uint_as_float(relu_output)));
}

/* What gradient sums need of a channel. */
struct alignas(16) norm_factors {
    float mean, slope, offset;

    DEVICE float read(const cg_late_vector &vector, int64_t sample, int64_t entry, float absent) {
        const int64_t offset = (BY_SAMPLE ? sample * vector.sample_stride : 0) + entry * vector.stride;
        return vector.type ? load_any<float>(vector.data, vector.type, offset) : absent;
    }

    DEVICE norm_factors of(const cg_late_args &args, int64_t sample, int64_t channel) {
        const int64_t set = BY_SAMPLE ? quotient(channel, args.group) : channel;
        return {read(args.mean, sample, set, 0),
                read(args.invstd, sample, set, 1) * read(args.weight, 0, channel, 1),
                read(args.bias, 0, channel, 0)};
    }
};

/* Where a channel's part goes. */
DEVICE float4 &part_of(const cg_late_args &args, int64_t sample, int64_t channel, int part) {
    return (
        (float4 *)args.partials)[((BY_SAMPLE ? sample * args.channels : 0) + channel) * args.parts + part];
}

/* A thread's share in a channel's cg_partial_sums. The caller keeps the count. */
struct channel_sums {
    float first = 0, second = 0, centre = 0;

    METHOD void add_gradient(const cg_late_args &args, const norm_factors &factors, float dy, float x) {
        const float centred = x - factors.mean;
        const float term =
            behind_activation<ACTIVATION>(args.slope, centred, factors.slope, factors.offset, dy);
        first += term;
        second = fmaf(term, centred, second);
    }

    /* Long sums are more accurate when they grow by a few terms at a time. */
    METHOD void add(const channel_sums &more) {
        first += more.first;
        second += more.second;
    }

    METHOD void move_to(float to, float count) {
        const pair<float> moved = recentred(first, second, count, to - centre);
        second = moved.second;
        first = moved.first;
        centre = to;
    }

    /* Adds value(0) to value(Count - 1), of which those that `exist` follow `before` others. The centre then
     * moves to the mean, so no placement of outliers makes the sums cancel. What its rounding leaves in
     * `first` matters only for values of more than 16 bits, and is otherwise dropped to save a register. */
    template <int Type, int Count, class Value, class Exists>
    METHOD void add_values(float before, float after, Value value, Exists exists) {
        centre = before > 0 ? centre : value(0);
        channel_sums more = {0, 0, centre};
#pragma unroll
        for (int i = 0; i < Count; i++)
            more.add_distance(exists(i) ? value(i) : centre);
        add_distances<Type>(more, after);
    }

    METHOD void add_distance(float value) {
        const float distance = value - centre;
        first += distance;
        second = fmaf(distance, distance, second);
    }

    /* The same for values that have been summed about its centre. */
    template <int Type> METHOD void add_distances(const channel_sums &more, float after) {
        add(more);
        move_to(fmaf(first, cg_reciprocal(greater(after, 1.0F)), centre), after);
        if (Type != FLOAT32)
            first = 0;
    }
};
