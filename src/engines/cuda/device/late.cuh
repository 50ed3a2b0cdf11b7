/* The GPU's late steps (tensor/epilogue.h). A kernel has a constant for each: RESIDUAL, RELU_GRADIENT,
 * STATISTICS and GRADIENT_SUMS, the last with an ACTIVATION; and NEGATIVE_PASSES. */
#pragma once

#include "engines/cuda/device/late_args.h"
#include "engines/cuda/device/norm_terms.cuh"

constexpr bool ELEMENTWISE = RESIDUAL || RELU_GRADIENT, NORM_SUMS = STATISTICS || GRADIENT_SUMS;

template <class T> DEVICE T elementwise_steps(T value, T residual, T relu_output) {
    const T total = RESIDUAL ? value + residual : value;
    return RELU_GRADIENT && (NEGATIVE_PASSES ? relu_output == 0 : relu_output <= 0) ? 0 : total;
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

    DEVICE float read(const cg_late_vector &vector, int64_t channel, float absent) {
        return vector.type ? load_any<float>(vector.data, vector.type, channel * vector.stride) : absent;
    }

    DEVICE norm_factors of(const cg_late_args &args, int64_t channel) {
        return {read(args.mean, channel, 0), read(args.invstd, channel, 1) * read(args.weight, channel, 1),
                read(args.bias, channel, 0)};
    }
};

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

    /* Gradient sums. Long ones are more accurate when they grow by a few terms at a time. */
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
        float sum = 0, squares = 0;
#pragma unroll
        for (int i = 0; i < Count; i++) {
            const float distance = exists(i) ? value(i) - centre : 0;
            sum += distance;
            squares = fmaf(distance, distance, squares);
        }
        first += sum;
        second += squares;
        move_to(fmaf(first, cg_reciprocal(greater(after, 1.0F)), centre), after);
        if (Type != FLOAT32)
            first = 0;
    }
};
