/* What one thread does for a channel of a batch norm, between the sweeps of norm.cu. The formulas are those
 * of core/norm/problem.h. */
#pragma once

#include "norm_args.h"
#include "types.cuh"

typedef sum_t<TYPE> sum;

template <class T> struct alignas(2 * sizeof(T)) pair {
    T first, second;
};

/* result = (x - centre) * slope + dy * gain + offset */
struct factors {
    sum centre, slope, gain, offset;
};

DEVICE double value_of(const cg_vector_args &vector, int64_t channel, double absent) {
    return vector.type ? load_any<double>(vector.data, vector.type, channel * vector.stride) : absent;
}

/* Out of line, as code size is compile time. */
static __device__ __noinline__ void publish(const cg_vector_args &vector, int64_t channel, double value) {
    if (vector.type)
        store_any(vector.data, vector.type, channel * vector.stride, value);
}

DEVICE double backward_centre(const cg_norm_args &args, int64_t channel) {
    return args.from_output ? value_of(args.bias, channel, 0) : value_of(args.mean, channel, 0);
}

/* What the sums subtract from x. */
DEVICE sum pivot_of(const cg_norm_args &args, int64_t channel) {
    if (BACKWARD)
        return (sum)backward_centre(args, channel);
    if (args.positions == 0)
        return 0;
    const int64_t first = channel * args.channel_stride;
    const sum a = load<TYPE>(args.x, first + args.pivot_offsets[0]),
              b = load<TYPE>(args.x, first + args.pivot_offsets[1]),
              c = load<TYPE>(args.x, first + args.pivot_offsets[2]);
    return greater(lesser(a, b), lesser(greater(a, b), c));
}

/* What the centre loses by rounding goes into the offset. */
DEVICE factors factors_of(double centre, double slope, double gain, double offset) {
    const sum rounded = (sum)centre;
    return {rounded, (sum)slope, (sum)gain, (sum)(offset + (rounded - centre) * slope)};
}

DEVICE factors conclude_forward(const cg_norm_args &args, int64_t channel, sum pivot, pair<double> sums,
                                bool publishes) {
    const double weight = value_of(args.weight, channel, 1), bias = value_of(args.bias, channel, 0);
    if (!args.sums && !args.running_mean.type)
        return factors_of(value_of(args.mean, channel, 0), weight * value_of(args.invstd, channel, 0), 0,
                          bias);

    const bool reads_running = publishes || !args.sums;
    double mean = reads_running ? value_of(args.running_mean, channel, 0) : 0;
    double variance = reads_running ? value_of(args.running_var, channel, 0) : 0;
    if (args.sums) {
        const double old_mean = mean, old_variance = variance, drift = sums.first / args.count;
        mean = pivot + drift;
        variance = sums.second / args.count - drift * drift;
        variance = variance < 0 ? 0 : variance;
        if (publishes && args.count > 1) {
            const double kept = 1 - args.momentum, unbiased = variance * args.count / (args.count - 1);
            publish(args.running_mean, channel, kept * old_mean + args.momentum * mean);
            publish(args.running_var, channel, kept * old_variance + args.momentum * unbiased);
        }
    }
    const double invstd = 1 / sqrt(variance + args.eps);
    if (publishes) {
        publish(args.mean, channel, mean);
        publish(args.variance, channel, variance);
        publish(args.invstd, channel, invstd);
    }
    return factors_of(mean, weight * invstd, 0, bias);
}

DEVICE factors conclude_backward(const cg_norm_args &args, int64_t channel, pair<double> sums,
                                 bool publishes) {
    const double weight = value_of(args.weight, channel, 1), invstd = value_of(args.invstd, channel, 0);
    const double centre = backward_centre(args, channel);
    double unit = invstd; /* xhat = (x - centre) * unit */
    if (args.from_output)
        unit = weight == 0 ? 0 : 1 / weight;
    const double grad_bias = args.sums ? sums.first : value_of(args.grad_bias, channel, 0);
    const double grad_weight = args.sums ? (sums.second + ((sum)centre - centre) * sums.first) * unit
                                         : value_of(args.grad_weight, channel, 0);
    if (publishes && args.sums) {
        publish(args.grad_weight, channel, grad_weight);
        publish(args.grad_bias, channel, grad_bias);
    }
    const double gain = weight * invstd, share = -gain / args.count;
    return factors_of(centre, share * grad_weight * unit, gain, share * grad_bias);
}

/* Of the blocks that share a channel, one `publishes` its statistics or gradients. */
DEVICE factors conclude(const cg_norm_args &args, int64_t channel, sum pivot, pair<double> sums,
                        bool publishes) {
    return BACKWARD ? conclude_backward(args, channel, sums, publishes)
                    : conclude_forward(args, channel, pivot, sums, publishes);
}
