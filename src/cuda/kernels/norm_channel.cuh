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

/* Out of line, as code size is compile time. */
static __device__ __noinline__ double value_of(const cg_vector_args &vector, int64_t channel) {
    return load_any<double>(vector.data, vector.type, channel * vector.stride);
}

/* One value from each vector that is present. Those in float32 are loaded side by side, as a block waits. */
template <int Count>
DEVICE void read_values(const cg_vector_args *const (&vectors)[Count], int64_t channel,
                        double (&values)[Count]) {
    float singles[Count];
#pragma unroll
    for (int i = 0; i < Count; i++)
        singles[i] =
            vectors[i]->type == FLOAT32 ? load<FLOAT32>(vectors[i]->data, channel * vectors[i]->stride) : 0;
#pragma unroll
    for (int i = 0; i < Count; i++)
        if (vectors[i]->type)
            values[i] = vectors[i]->type == FLOAT32 ? singles[i] : value_of(*vectors[i], channel);
}

/* Starts to bring what `conclude` reads into the L2 cache. */
DEVICE void foresee(const cg_norm_args &args, int64_t channel) {
    const cg_vector_args *const vectors[] = {&args.weight, &args.bias,
                                             BACKWARD ? &args.mean : &args.running_mean,
                                             BACKWARD ? &args.invstd : &args.running_var};
#pragma unroll
    for (const cg_vector_args *vector : vectors)
        if (vector->type == FLOAT32)
            prefetch((const float *)vector->data + channel * vector->stride);
}

static __device__ __noinline__ void publish_any(const cg_vector_args &vector, int64_t channel, double value) {
    store_any(vector.data, vector.type, channel * vector.stride, value);
}

/* A block waits for this too, and a call would first have to load its vector's description. */
DEVICE void publish(const cg_vector_args &vector, int64_t channel, double value) {
    if (vector.type == FLOAT32)
        store<FLOAT32>(vector.data, channel * vector.stride, value);
    else if (vector.type)
        publish_any(vector, channel, value);
}

/* What the sums subtract from x. */
DEVICE sum pivot_of(const cg_norm_args &args, int64_t channel) {
    if (BACKWARD) {
        double centre[] = {0};
        read_values({args.from_output ? &args.bias : &args.mean}, channel, centre);
        return (sum)centre[0];
    }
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
    const bool given = !args.sums && !args.running_mean.type;
    double values[] = {1, 0, 0, 0};
    read_values({&args.weight, &args.bias, given ? &args.mean : &args.running_mean,
                 given ? &args.invstd : &args.running_var},
                channel, values);
    const double weight = values[0], bias = values[1];
    if (given)
        return factors_of(values[2], weight * values[3], 0, bias);

    double mean = values[2], variance = values[3];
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
        if (channel == 0 && args.counter)
            ++*args.counter;
    }
    return factors_of(mean, weight * invstd, 0, bias);
}

DEVICE factors conclude_backward(const cg_norm_args &args, int64_t channel, pair<double> sums,
                                 bool publishes) {
    double values[] = {1, 0, 0};
    read_values({&args.weight, &args.invstd, args.from_output ? &args.bias : &args.mean}, channel, values);
    const double weight = values[0], invstd = values[1], centre = values[2];
    double unit = invstd; /* xhat = (x - centre) * unit */
    if (args.from_output)
        unit = weight == 0 ? 0 : 1 / weight;
    double gradients[] = {(sums.second + ((sum)centre - centre) * sums.first) * unit, sums.first};
    if (!args.sums)
        read_values({&args.grad_weight, &args.grad_bias}, channel, gradients);
    const double grad_weight = gradients[0], grad_bias = gradients[1];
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
