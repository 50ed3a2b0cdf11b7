/* The load path of the general kernels: bounds, gathers, selections and the edit. */
#pragma once

#include "engines/cuda/device/index.cuh"
#include "engines/cuda/device/nonlinear.cuh"
#include "engines/cuda/device/reader_args.h"

/* A kernel's constant NARROW tells that all positions and offsets fit in 32 bits. */
#if NARROW
typedef int32_t index_t;
#else
typedef int64_t index_t;
#endif

/* A place in an operand, built up one axis at a time. What a kernel does not use is compiled away. */
struct cursor {
    index_t source = 0, target = 0, coefficients[CG_COEFFICIENTS] = {};
    bool live = true; /* else the operand is zero there, and the offsets must not be read */
};

/* It may wrap around, for a position outside the operand. */
DEVICE index_t moved(index_t offset, index_t position, int64_t stride) {
    return (index_t)(offset + (uint64_t)position * stride);
}

/* Sets one coefficient of each element of a packet, by one load where that can be. */
template <class Coefficient, class T, int Count>
DEVICE void read_along(const cg_edit_args &args, index_t offset, index_t stride,
                       coefficients<T> (&each)[Count]) {
    constexpr int WHICH = Coefficient::WHICH, ARRAY = Coefficient::ARRAY_TYPE;
    if constexpr (Count > 1 && ARRAY >= FLOAT32 && ARRAY <= FLOAT16) {
        const char *data = args.coefficients[WHICH].data;
        if (stride == 1 &&
            (uint64_t)((const stored_t<ARRAY> *)data + offset) % alignof(fetched<ARRAY, Count>) == 0) {
            const auto neighbours = fetched<ARRAY, Count>::from(data, offset);
#pragma unroll
            for (int k = 0; k < Count; k++)
                each[k].at[WHICH] = (T)neighbours[k];
            return;
        }
    }
#pragma unroll
    for (int k = 0; k < Count; k++)
        each[k].at[WHICH] =
            k > 0 && stride == 0 ? each[0].at[WHICH] : Coefficient::template at<T>(args, offset + k * stride);
}

/* Type: of the elements in memory. Edit: see edit_args.h. Selections: whether any axis has one, or a gather.
 */
template <int Type, int64_t Edit, bool Selections> struct reader {
    typedef sum_t<Type> sum;
    static constexpr bool EDITS = Edit != 0;

    /* Codes are read by the edit. */
    DEVICE bool loads(const cg_reader_args &args, cursor at) {
        return at.live && !storage_of(args.nonlinear);
    }

    /* Edits neighbours along an axis with these strides of the coefficients, from the cursor on. */
    template <int Count>
    DEVICE void edit_all(const cg_reader_args &args, cursor at, const int64_t *strides,
                         const coefficients<sum> (&given)[Count], nonlinear_edit &rest,
                         sum (&values)[Count]) {
        if (storage_of(args.nonlinear))
            decode_packet(args.nonlinear.codes, args.nonlinear.blocking,
                          args.nonlinear.first_code + at.source, storage_of(args.nonlinear), values);
#pragma unroll
        for (int k = 0; k < Count; k++)
            values[k] = edited(values[k], given[k]);
        if constexpr (NONLINEAR != 0)
            rest(values, at.coefficients, strides);
#pragma unroll
        for (int k = 0; k < Count; k++)
            values[k] = (sum)round_to<Type>(values[k]);
    }

    /* The whole block calls this first. */
    DEVICE void begin(const cg_reader_args &args) {
#pragma unroll 1
        for (int slot = 0; Selections && slot < CG_SLOTS; slot++)
            mark_indices(args.axes[slot].selection);
    }

    DEVICE index_t position(const cg_axis_args &axis, index_t i) {
        return Selections && axis.gather.kind != CG_ARGS_ALL ? (index_t)entry(axis.gather, i)
                                                             : i - (index_t)axis.offset;
    }

    /* For the axis of a packet, whose selection `filter` applies. */
    DEVICE cursor step_unfiltered(cursor at, const cg_axis_args &axis, index_t i) {
        const index_t j = position(axis, i);
        at.source = moved(at.source, j, axis.stride);
        at.target = moved(at.target, i, axis.target_stride);
#pragma unroll
        for (int k = 0; k < CG_COEFFICIENTS; k++)
            at.coefficients[k] = moved(at.coefficients[k], j, axis.coefficient_strides[k]);
        at.live = at.live && within(j, (index_t)axis.extent);
        return at;
    }

    DEVICE cursor step(cursor at, const cg_axis_args &axis, index_t i) {
        at = step_unfiltered(at, axis, i);
        at.live = at.live && (!Selections || holds(axis.selection, position(axis, i)));
        return at;
    }

    /* Steps several cursors along slots First to Last by the digits of their indices, the last slot's being
     * the lowest. Together, as they then share the reading of each slot. */
    template <int First, int Last, int Count>
    DEVICE void walk(const cg_reader_args &args, cursor (&at)[Count], index_t (&index)[Count]) {
#pragma unroll
        for (int slot = Last; slot >= First; slot--) {
            if (!args.axes[slot].length)
                continue;
#pragma unroll
            for (int p = 0; p < Count; p++)
                at[p] = step(at[p], args.axes[slot], take_digit(index[p], args.axes[slot].steps));
        }
    }

    template <int First, int Last> DEVICE cursor walk(const cg_reader_args &args, index_t index) {
        cursor at[1];
        index_t indices[] = {index};
        walk<First, Last>(args, at, indices);
        return at[0];
    }

    DEVICE sum edited_at(const cg_reader_args &args, cursor at, sum plain) {
        if (!EDITS)
            return plain;
        coefficients<sum> given[1];
        sum values[] = {plain};
        for_coefficients<Edit>([&](auto each) {
            given[0].at[each.WHICH] = each.template at<sum>(args.edit, at.coefficients[each.WHICH]);
        });
        nonlinear_edit rest(args.nonlinear);
        edit_all(args, at, nullptr, given, rest, values);
        return values[0];
    }

    DEVICE sum value(const cg_reader_args &args, cursor at) {
        return at.live ? edited_at(args, at, loads(args, at) ? load<Type>(args.data, at.source) : 0) : 0;
    }

    /* The values from position `i` of `axis` on, wherever they lie. All loads start before the first use. */
    template <int Count>
    DEVICE void collect(const cg_reader_args &args, cursor row, const cg_axis_args &axis, index_t i,
                        sum (&values)[Count]) {
        cursor at[Count];
        stored_t<Type> plain[Count];
#pragma unroll
        for (int k = 0; k < Count; k++)
            at[k] = step(row, axis, i + k);
#pragma unroll
        for (int k = 0; k < Count; k++)
            plain[k] = loads(args, at[k]) ? ((const stored_t<Type> *)args.data)[at[k].source] : 0;
#pragma unroll
        for (int k = 0; k < Count; k++)
            values[k] = EDITS && !at[k].live ? 0 : edited_at(args, at[k], widen<Type>(plain[k]));
    }

    /* A packet is read in two halves, so that a thread can have several loads in flight. */
    template <int Count> DEVICE fetched<Type, Count> fetch(const cg_reader_args &args, cursor at) {
        return loads(args, at) ? fetched<Type, Count>::from(args.data, at.source) : fetched<Type, Count>{};
    }

    /* A packet's values, but for the selection along `axis`. A thread may keep one `rest` for all its
     * packets. */
    template <int Count>
    DEVICE void expand_unfiltered(const cg_reader_args &args, cursor at, const cg_axis_args &axis,
                                  const fetched<Type, Count> &plain, nonlinear_edit &rest,
                                  sum (&values)[Count]) {
#pragma unroll
        for (int k = 0; k < Count; k++)
            values[k] = plain[k];
        if (EDITS && at.live) {
            coefficients<sum> given[Count];
            for_coefficients<Edit>([&](auto each) {
                read_along<decltype(each)>(args.edit, at.coefficients[each.WHICH],
                                           (index_t)axis.coefficient_strides[each.WHICH], given);
            });
            edit_all(args, at, axis.coefficient_strides, given, rest, values);
        }
    }

    /* Applies that selection to values from position `i` on, or to sums of such. */
    template <class T, int Count>
    DEVICE void filter(cursor at, const cg_axis_args &axis, index_t i, T (&values)[Count]) {
        if (Selections && at.live && axis.selection.kind != CG_ARGS_ALL) {
            const index_t first = position(axis, i);
#pragma unroll
            for (int k = 0; k < Count; k++)
                values[k] = holds(axis.selection, first + k) ? values[k] : 0;
        }
    }

    template <int Count>
    DEVICE void expand(const cg_reader_args &args, cursor at, const cg_axis_args &axis, index_t i,
                       const fetched<Type, Count> &plain, sum (&values)[Count]) {
        nonlinear_edit rest(args.nonlinear);
        expand_unfiltered(args, at, axis, plain, rest, values);
        filter(at, axis, i, values);
    }
};
