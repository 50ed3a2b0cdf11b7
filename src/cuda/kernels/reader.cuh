/* The load path of the general kernels: bounds, gathers, picks, scale and shift, with 64-bit offsets. */
#pragma once

#include "index.cuh"
#include "reader_args.h"

/* A place in an operand, built up one axis at a time. What a kernel does not use is compiled away. */
struct cursor {
    int64_t source = 0, scale = 0, shift = 0, target = 0;
    bool live = true; /* else the operand is zero there, and the offsets must not be read */
};

template <int Kind, class T> DEVICE T term_at(const cg_term_args &term, int64_t offset) {
    const int kind = Kind == CG_ANY_TERM ? term.kind : Kind;
    return kind == CG_NO_TERM || kind == CG_NUMBER_TERM ? (T)term.number
                                                        : load_any<T>(term.data, kind, offset);
}

/* Picks: whether any axis has a pick or a gather. */
template <int Type, int Scale, int Shift, bool Picks> struct reader {
    typedef sum_t<Type> sum;
    template <int Count> using elements = packet<stored_t<Type>, Count>;

    /* The whole block calls this first. */
    DEVICE void begin(const cg_reader_args &args) {
#pragma unroll 1
        for (int slot = 0; Picks && slot < CG_SLOTS; slot++)
            mark_indices(args.axes[slot].pick);
    }

    DEVICE int64_t position(const cg_axis_args &axis, int64_t i) {
        return Picks && axis.gather.kind != CG_ARGS_ALL ? entry(axis.gather, i) : i - axis.offset;
    }

    /* For the axis of a packet, whose pick `expand` applies. */
    DEVICE cursor step_unpicked(cursor at, const cg_axis_args &axis, int64_t i) {
        const int64_t j = position(axis, i);
        const uint64_t wrapping = (uint64_t)j;
        return {(int64_t)(at.source + wrapping * axis.stride),
                (int64_t)(at.scale + wrapping * axis.scale_stride),
                (int64_t)(at.shift + wrapping * axis.shift_stride), at.target + i * axis.target_stride,
                at.live && within(j, axis.extent)};
    }

    DEVICE cursor step(cursor at, const cg_axis_args &axis, int64_t i) {
        at = step_unpicked(at, axis, i);
        at.live = at.live && (!Picks || holds(axis.pick, position(axis, i)));
        return at;
    }

    /* Steps along slots First to Last by the digits of `index`, the last slot's being the lowest. */
    template <int First, int Last> DEVICE cursor walk(cursor at, const cg_reader_args &args, int64_t index) {
#pragma unroll
        for (int slot = Last; slot >= First; slot--)
            if (args.axes[slot].length)
                at = step(at, args.axes[slot], take_digit(index, args.axes[slot].steps));
        return at;
    }

    DEVICE sum edit(const cg_reader_args &args, sum value, int64_t scale, int64_t shift) {
        if (Scale == CG_NO_TERM && Shift == CG_NO_TERM)
            return value;
        return round_to<Type>(
            fma(value, term_at<Scale, sum>(args.scale, scale), term_at<Shift, sum>(args.shift, shift)));
    }

    DEVICE sum value(const cg_reader_args &args, cursor at) {
        return at.live ? edit(args, load<Type>(args.data, at.source), at.scale, at.shift) : 0;
    }

    /* A packet is read in two halves, so that a thread can have several loads in flight. */
    template <int Count> DEVICE elements<Count> fetch(const cg_reader_args &args, cursor at) {
        return at.live ? load_packet<stored_t<Type>, Count>(args.data, at.source) : elements<Count>{};
    }

    /* `i` is where the packet starts along `axis`. */
    template <int Count>
    DEVICE void expand(const cg_reader_args &args, cursor at, const cg_axis_args &axis, int64_t i,
                       const elements<Count> &fetched, sum (&values)[Count]) {
#pragma unroll
        for (int k = 0; k < Count; k++)
            values[k] = widen<Type>(fetched.at[k]);
        if (!at.live)
            return;
        if (axis.scale_stride == 0 && axis.shift_stride == 0) {
#pragma unroll
            for (int k = 0; k < Count; k++)
                values[k] = edit(args, values[k], at.scale, at.shift);
        } else {
#pragma unroll
            for (int k = 0; k < Count; k++)
                values[k] =
                    edit(args, values[k], at.scale + k * axis.scale_stride, at.shift + k * axis.shift_stride);
        }
        if (Picks && axis.pick.kind != CG_ARGS_ALL) {
            const int64_t first = position(axis, i);
#pragma unroll
            for (int k = 0; k < Count; k++)
                values[k] = holds(axis.pick, first + k) ? values[k] : 0;
        }
    }
};
