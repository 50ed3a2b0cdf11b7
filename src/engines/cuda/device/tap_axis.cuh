/* A forward pass and an input's gradient in one form, along a spatial axis. See tap_axis.h. */
#pragma once

#include "engines/cuda/device/types.cuh"

template <bool Backward, int Taps, int Stride, int Dilation, int PadPhase> struct tap_axis {
    static constexpr int UP = Backward ? Stride : 1, DOWN = Backward ? 1 : Stride;
    static constexpr int SPAN =
        Backward ? ((Taps - 1) * Dilation + Stride - PadPhase) / Stride - (Stride - PadPhase) / Stride
                 : (Taps - 1) * Dilation;

    /* t * Dilation - pad, plus a multiple of Stride that makes it positive. */
    static METHOD constexpr int shifted(int t) { return t * Dilation + Stride - PadPhase; }
    static METHOD constexpr int reach(int t) {
        return Backward ? shifted(Taps - 1) / Stride - shifted(t) / Stride : t * Dilation;
    }
    static METHOD constexpr int phase(int t) { return shifted(t) % UP; }
};
