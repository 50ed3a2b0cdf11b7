/* One element of a result, summed in double from just the terms that it has (conv/problem.h).
 *
 * The fast kernels multiply zeros for padding, for what is not chosen and between groups, and they round and
 * add in float32. Whatever harm that does with a NaN, an infinity or a huge value leaves a sum that is not
 * finite. So they test their sums, and replace those from here. Nothing here is specialised or unrolled: it
 * is part of every kernel, and should cost neither registers nor time to compile. A sum stops once it is NaN,
 * so data that is full of NaN takes few steps. */
#pragma once

#include "engines/cuda/device/exact_args.h"
#include "engines/cuda/device/index.cuh"
#include "engines/cuda/device/nonlinear.cuh"

DEVICE bool is_finite(float value) { return fabsf(value) <= 0x1.fffffep127f; }
DEVICE bool is_finite(double value) { return fabs(value) <= 0x1.fffffffffffffp1023; }

template <class T, int Count> DEVICE bool all_finite(const T (&values)[Count]) {
    bool finite = true;
#pragma unroll
    for (int i = 0; i < Count; i++)
        finite = finite && is_finite(values[i]);
    return finite;
}

/* Whether any of the floats in an array of any rank may not be finite, at one instruction for two. It also
 * suspects a few that are merely very large. */
template <class Sums> DEVICE bool are_suspect(const Sums &array) {
    constexpr int COUNT = sizeof array / sizeof(float), CHAINS = COUNT > 32 ? 4 : 2;
    const float *sums = (const float *)&array;
    float chains[CHAINS] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i += 2)
        chains[i / 2 % CHAINS] = fmaf(sums[i], sums[i + 1 < COUNT ? i + 1 : i], chains[i / 2 % CHAINS]);
#pragma unroll
    for (int i = 1; i < CHAINS; i++)
        chains[0] += chains[i];
    return !is_finite(chains[0]);
}

/* Sample, channel, depth, height and width; for a weight, its row, column and taps. */
struct element_index {
    int64_t at[CG_EXACT_AXES];
};

DEVICE int64_t offset_of(const element_index &index, const int64_t (&strides)[CG_EXACT_AXES]) {
    int64_t offset = 0;
#pragma unroll
    for (int axis = 0; axis < CG_EXACT_AXES; axis++)
        offset += index.at[axis] * strides[axis];
    return offset;
}

/* The host may have merged planes and rows into one long row. */
DEVICE element_index unmerged(const cg_exact_operand &result, element_index index) {
#pragma unroll
    for (int axis = 4; axis > 2; axis--) {
        const uint32_t whole = (uint32_t)index.at[axis], extent = (uint32_t)result.extent[axis];
        index.at[axis] = whole % extent;
        index.at[axis - 1] = (uint32_t)index.at[axis - 1] + whole / extent;
    }
    return index;
}

DEVICE double value_at(const cg_values_args &values, const element_index &index) {
    return value_of<double>(values, values.type, offset_of(index, values.strides));
}

template <class T>
DEVICE T after_nonlinear(const cg_nonlinear_args &args, const element_index &index, T value) {
    if (args.steps == 0)
        return value;
    if (NONLINEAR == 0) { /* a rectifier is all that it can be */
        const T above = cg_at_least(value, 0);
        const int activation = args.steps / CG_ACTIVATION_UNIT;
        return activation == CG_ACT_LEAKY_RELU ? cg_activate(CG_ACT_LEAKY_RELU, (T)args.slope.number, value)
                                               : (activation == CG_ACT_RELU6 ? cg_at_most(above, 6) : above);
    }
    return nonlinear_edit(args)(value, (T)value_at(args.threshold, index),
                                own_step<T>{(T)value_at(args.step, index)},
                                args.first_index + offset_of(index, args.index_strides));
}

DEVICE double edited_value_at(const cg_exact_operand &operand, const element_index &index) {
    const cg_nonlinear_args &rest = operand.nonlinear;
    const double plain =
        storage_of(rest)
            ? cg_decode(rest.codes, rest.blocking, rest.first_code + offset_of(index, operand.plain.strides),
                        storage_of(rest))
            : value_at(operand.plain, index);
    if (!operand.edited_type)
        return plain;
    coefficients<double> wide = {};
#pragma unroll 1
    for (const cg_values_args &values : operand.edit.coefficients) { /* moved along, to stay in registers */
#pragma unroll
        for (int i = 1; i < CG_LINEAR_COEFFICIENTS; i++)
            wide.at[i - 1] = wide.at[i];
        wide.at[CG_LINEAR_COEFFICIENTS - 1] = value_at(values, index);
    }
    coefficients<float> narrow;
#pragma unroll
    for (int i = 0; i < CG_LINEAR_COEFFICIENTS; i++)
        narrow.at[i] = (float)wide.at[i];
    const double value = operand.plain.type == FLOAT64
                             ? after_nonlinear(operand.nonlinear, index, edited(plain, wide))
                             : after_nonlinear(operand.nonlinear, index, edited((float)plain, narrow));
    return round_to_any(operand.edited_type, value);
}

/* How a sum gets the values of an image, unless a kernel knows better. */
struct edited_values {
    METHOD double operator()(const cg_exact_operand &operand, const element_index &index) const {
        return edited_value_at(operand, index);
    }
};

DEVICE bool is_selected(const cg_selection_args &selection, int64_t position) {
    return selection.kind == CG_ARGS_ALL || search_selection(selection, position);
}

DEVICE bool x_has_pixel(const cg_exact_args &args, const element_index &x) {
    bool has = true;
#pragma unroll
    for (int axis = 2; axis < CG_EXACT_AXES; axis++)
        has = has && within(x.at[axis], args.x.extent[axis]);
#pragma unroll 1
    for (int s = 0; args.windowed && s < CG_EXACT_SPATIAL; s++)
        has = has && (args.windows[s].kind == CG_ARGS_ALL ||
                      range_holds(args.windows[s], s == 0 ? x.at[2] : (s == 1 ? x.at[3] : x.at[4])));
    return has;
}

/* Sets the pixel of x that a pixel of y meets through a tap. False if there is none. */
DEVICE bool locate_x(const cg_exact_args &args, const element_index &y, const element_index &w,
                     element_index &x) {
#pragma unroll
    for (int s = 0; s < CG_EXACT_SPATIAL; s++)
        x.at[2 + s] = y.at[2 + s] * args.stride[s] + w.at[2 + s] * args.dilation[s] - args.pad[s];
    return x_has_pixel(args, x);
}

/* The converse. */
DEVICE bool locate_y(const cg_exact_args &args, const element_index &x, const element_index &w,
                     element_index &y) {
    bool exists = true;
#pragma unroll
    for (int s = 0; s < CG_EXACT_SPATIAL; s++) {
        const int64_t distance = x.at[2 + s] + args.pad[s] - w.at[2 + s] * args.dilation[s];
        y.at[2 + s] = (uint32_t)distance / (uint32_t)args.stride[s];
        exists = exists && y.at[2 + s] * args.stride[s] == distance && y.at[2 + s] < args.y.extent[2 + s];
    }
    return exists;
}

/* False once `w` is back at the first tap. */
DEVICE bool next_tap(const cg_exact_args &args, element_index &w) {
    bool carry = true;
#pragma unroll
    for (int s = CG_EXACT_SPATIAL - 1; s >= 0; s--) {
        const int tap = (int)w.at[2 + s] + carry;
        carry = tap == args.taps[s];
        w.at[2 + s] = carry ? 0 : tap;
    }
    return !carry;
}

/* An element of y or, with Data, of x's gradient, without the bias. One thread sums it. The axes, padding
 * included, must be shorter than 2^31. */
template <bool Data, class Values = edited_values>
DEVICE double exact_image(const cg_exact_args &args, const element_index &result, Values values = {}) {
    const cg_exact_operand &source = Data ? args.y : args.x;
    const int channel = (int)result.at[1];
    const int own = (int)(Data ? args.group_x_channels : args.group_y_channels);
    const int summed = (int)(Data ? args.group_y_channels : args.group_x_channels);
    const int group = channel / own;
    double sum = 0;
    if (!is_selected(source.samples, result.at[0]))
        return sum;
#pragma unroll 1
    for (int c = 0; c < summed && sum == sum; c++) {
        element_index from = {{result.at[0], group * summed + c}};
        element_index w = {{Data ? from.at[1] : channel, Data ? channel - group * own : c}};
        if (!is_selected(source.channels, from.at[1]))
            continue;
#pragma unroll 1
        do {
            if (Data ? locate_y(args, result, w, from) : locate_x(args, result, w, from))
                sum = fma(values(source, from), value_at(args.weight, w), sum);
        } while (sum == sum && next_tap(args, w));
    }
    return sum;
}

/* An element of the weight's gradient, or with `bias` the sum of y's channel `w.at[0]`. `sample` counts only
 * for per-sample results. The whole warp calls it with the same arguments, and each lane gets the sum. */
template <class Values = edited_values>
DEVICE double exact_gradient(const cg_exact_args &args, int64_t sample, const element_index &w, bool bias,
                             Values of_y = {}) {
    element_index y = {{-1, w.at[0]}};
    element_index x = {{0, quotient(w.at[0], args.group_rows) * args.group_x_channels + w.at[1]}};
    if (!is_selected(args.y.channels, y.at[1]) || (!bias && !is_selected(args.x.channels, x.at[1])))
        return 0;
    const int64_t pixels = args.y.extent[2] * args.y.extent[3] * args.y.extent[4];
    const int64_t end = pixels * (args.per_sample ? sample + 1 : args.y.extent[0]);
    double sum = 0;
    bool selected = false;
#pragma unroll 1
    for (int64_t first = args.per_sample ? pixels * sample : 0; first < end; first += WARP) {
        int64_t rest = first + threadIdx.x % WARP;
        const bool exists = rest < end;
#pragma unroll
        for (int s = CG_EXACT_SPATIAL - 1; s >= 0; s--)
            y.at[2 + s] = take_digit(rest, args.y_extent[s]);
        if (exists && rest != y.at[0]) {
            x.at[0] = y.at[0] = rest;
            selected = is_selected(args.y.samples, rest) && (bias || is_selected(args.x.samples, rest));
        }
        if (exists && selected && (bias || locate_x(args, y, w, x)))
            sum = fma(bias ? 1 : edited_value_at(args.x, x), of_y(args.y, y), sum);
        if (__any_sync(ALL_LANES, sum != sum))
            break;
    }
#pragma unroll 1
    for (int distance = WARP / 2; distance; distance /= 2)
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return sum;
}
