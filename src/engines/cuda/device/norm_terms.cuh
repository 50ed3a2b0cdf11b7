/* What a norm's own kernels share with the convolutions that take its sums. */
#pragma once

#include "engines/cuda/device/types.cuh"
#include "tensor/activation.h"

template <class T> struct alignas(2 * sizeof(T)) pair {
    T first, second;
};

/* The sums of `count` distances and of their squares, once the centre has moved on by `step`. */
template <class T> DEVICE pair<T> recentred(T first, T second, T count, T step) {
    const T moved = fma(-count, step, first);
    return {moved, fma(-step, first + moved, second)};
}

/* The gradient behind an activation whose input was not kept. `centred` is x less the rounded mean. */
template <int Activation, class T>
DEVICE T behind_activation(T negative_slope, T centred, T slope, T offset, T dy, T residual = -T()) {
    return cg_activate_backward(Activation, negative_slope, fma(centred, slope, offset) + residual, dy);
}
