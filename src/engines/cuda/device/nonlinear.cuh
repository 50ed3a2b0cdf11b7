/* The steps of an edit before and after its scale and shift, as tensor/scalar.c defines them.
 *
 * A kernel that may meet them has the constant NONLINEAR: its operand's `steps`, or CG_ANY_STEPS to look at
 * those when it runs. */
#pragma once

#include "engines/cuda/device/decode.cuh"
#include "engines/cuda/device/edit.cuh"

#ifndef NONLINEAR
#define NONLINEAR 0
#endif

/* The greatest power of two that is not above a normal number, and its inverse. */
DEVICE float power_below(float size) { return __uint_as_float(__float_as_uint(size) & 0x7f800000U); }
DEVICE float inverse_of_power(float power) { return __uint_as_float(0x7f000000U - __float_as_uint(power)); }
DEVICE double power_below(double size) {
    return __longlong_as_double(__double_as_longlong(size) & 0x7ffLL << 52);
}
DEVICE double inverse_of_power(double power) { return 1 / power; }

/* A grid's step, for one element. */
template <class T> struct own_step {
    T step;

    METHOD T fits_in(T value) const { return value == 0 ? 0 : fabs(value / step); }
};

/* The same for many. A division branches for extreme operands, which keeps neighbours from overlapping. This
 * one corrects a product with the inverse, and gives the same quotient as far as any grid reaches. */
struct shared_step {
    float step, size, inverse;

    METHOD explicit shared_step(float given) : step(given), size(fabs(given)), inverse(1 / size) {}

    METHOD bool is_usable() const { return size > 0x1p-60F && size < 0x1p60F; }

    METHOD float fits_in(float value) const {
        const float rough = __saturatef(fabs(value) * (inverse * 0x1p-20F)) * 0x1p20F; /* which is finite */
        return fma(fma(-size, rough, fabs(value)), inverse, rough);
    }
};

/* Rounds up if the draw is below the count's fraction, and else down. */
DEVICE float round_by(float count, float draw) { return ceil(__fadd_ru(count, -draw)); }
DEVICE double round_by(double count, double draw) {
    return floor(count) + (draw < count - floor(count) ? 1 : 0);
}

template <class T, class Step>
DEVICE T on_grid(T value, cg_grid_format grid, Step step, bool stochastic, T draw) {
    const T steps = step.fits_in(value), size = steps > grid.largest ? grid.largest : steps;
    const bool is_even = grid.largest < grid.least_normal;
    const T spacing =
        power_below(!is_even && size > grid.least_normal ? size : (T)grid.least_normal) * grid.spacing;
    const T count = size * inverse_of_power(spacing);
    const T rounded = stochastic ? round_by(count, draw) : rint(count);
    return copysign(rounded * spacing * step.step, value);
}

DEVICE int steps_of(const cg_nonlinear_args &args) {
    return NONLINEAR == CG_ANY_STEPS ? args.steps : NONLINEAR;
}
DEVICE int storage_of(const cg_nonlinear_args &args) { return steps_of(args) / CG_STORAGE_UNIT; }

constexpr int64_t NO_OFFSET = 1LL << 62;

/* What is the same for all elements, and the step that it has read last. */
struct nonlinear_edit {
    const cg_nonlinear_args &args;
    int steps;
    cg_noise_key key;
    shared_step shared{1};
    int64_t shared_offset = NO_OFFSET;

    METHOD explicit nonlinear_edit(const cg_nonlinear_args &given)
        : args(given), steps(steps_of(given) % CG_STORAGE_UNIT),
          key(cg_noise_key_of((uint64_t)given.seed + (given.added_seed ? (uint64_t)*given.added_seed : 0))) {}

    template <class T> METHOD T threshold_at(int64_t offset) const {
        return steps & CG_HAS_THRESHOLD ? value_of<T>(args.threshold, args.threshold.type, offset) : 0;
    }

    template <class T> METHOD T step_at(int64_t offset) const {
        return steps >= CG_GRID_UNIT ? value_of<T>(args.step, args.step.type, offset) : 1;
    }

    /* `index` is the element's in the whole operand, in row-major order. */
    template <class T, class Step>
    METHOD T operator()(T value, T threshold, Step step, uint64_t index) const {
        const bool stochastic = steps & CG_IS_STOCHASTIC;
        const unsigned noise = cg_noise(key, index);
        value = cg_activate(steps % CG_GRID_UNIT / CG_ACTIVATION_UNIT, value_of<T>(args.slope, 0, 0), value);
        if ((steps & CG_HAS_THRESHOLD) && fabs(value) < threshold)
            value = stochastic && cg_uniform(cg_next_noise(noise)) * threshold < fabs(value)
                        ? copysign(threshold, value)
                        : 0;
        if (steps < CG_GRID_UNIT)
            return value;
        return on_grid(value, cg_grid_format_of(steps / CG_GRID_UNIT), step, stochastic,
                       (T)cg_uniform(noise));
    }

    /* Edits neighbours, from their coefficients' first offsets and strides. */
    template <class T, int Count, class Index>
    METHOD void operator()(T (&values)[Count], const Index *offsets, const int64_t *strides) {
        T threshold = threshold_at<T>(offsets[CG_THRESHOLD]), step = 0;
        const uint64_t first = args.first_index + offsets[CG_INDEX];
        if constexpr (Count > 1 && sizeof(T) == sizeof(float)) {
            if (offsets[CG_STEP] != shared_offset)
                shared = shared_step(step_at<T>(offsets[CG_STEP]));
            shared_offset = offsets[CG_STEP];
            const uint64_t high = first >> 32, last = first + (Count - 1) * strides[CG_INDEX];
            if (!strides[CG_THRESHOLD] && !strides[CG_STEP] && shared.is_usable() && last >> 32 == high) {
#pragma unroll
                for (int k = 0; k < Count; k++)
                    values[k] = (*this)(values[k], threshold, shared,
                                        high << 32 | (uint32_t)(first + k * strides[CG_INDEX]));
                return;
            }
        }
#pragma unroll
        for (int k = 0; k < Count; k++) {
            const auto along = [&](int which) { return k ? k * (Index)strides[which] : 0; };
            if (k > 0 && strides[CG_THRESHOLD] != 0)
                threshold = threshold_at<T>(offsets[CG_THRESHOLD] + along(CG_THRESHOLD));
            if (k == 0 || strides[CG_STEP] != 0)
                step = step_at<T>(offsets[CG_STEP] + along(CG_STEP));
            values[k] = (*this)(values[k], threshold, own_step<T>{step}, first + along(CG_INDEX));
        }
    }
};
