/* The values of the image that a prologue gives: a norm's map. Its constants are PROLOGUE_IMAGES, which
 * is 0 without one, PROLOGUE_BACKWARD, PROLOGUE_ACTIVATION, and the TYPE of its images. */
#pragma once

#include "engines/cuda/device/norm_terms.cuh"
#include "engines/cuda/gemm/place.cuh"
#include "norm/formulas.h"

enum { MAP_MEAN, MAP_GAIN, MAP_BIAS, MAP_SLOPE, MAP_SHIFT };
constexpr int MAP_FACTORS = PROLOGUE_BACKWARD ? GEMM_BACKWARD_FACTORS : GEMM_FORWARD_FACTORS;

/* A channel's, in double. */
struct wide_map {
    cg_map forward, backward;

    DEVICE wide_map of(const gemm_prologue &given, int64_t channel) {
        const auto read = [&](const cg_late_vector &vector, float absent) -> double {
            return vector.type ? load_any<float>(vector.data, vector.type, channel * vector.stride) : absent;
        };
        const cg_map own = cg_forward_map(read(given.mean, 0), read(given.invstd, 1), read(given.weight, 1),
                                          read(given.bias, 0));
        if (!PROLOGUE_BACKWARD)
            return {own};
        return {own,
                {own.xhat, read(given.grad_weight, 0) * given.share, read(given.grad_bias, 0) * given.share,
                 own.scale * own.xhat.unit, 1}};
    }

    METHOD double value(const gemm_prologue &given, double x, double second) const {
        const double z = cg_map_value(forward, x, 0);
        if (PROLOGUE_BACKWARD)
            return cg_map_value(backward, x,
                                cg_activate_backward(PROLOGUE_ACTIVATION, (double)given.slope, z, second));
        return cg_activate(PROLOGUE_ACTIVATION, (double)given.slope, z + second);
    }
};

/* The same in float32. A mean of NaN tells that these do not serve. */
struct map_factors {
    float at[GEMM_BACKWARD_FACTORS];

    DEVICE map_factors of(const wide_map &wide) {
        const cg_map &own = wide.forward;
        const bool serve =
            cg_factors_serve(own, false) && (!PROLOGUE_BACKWARD || cg_factors_serve(wide.backward, true));
        const cg_map_factors back = cg_factors_of_map(wide.backward, own.xhat.centre);
        return {{(float)(serve ? own.xhat.centre : CG_NAN), (float)(own.xhat.unit * own.scale),
                 (float)own.shift, (float)back.slope, (float)back.offset}};
    }

    METHOD bool serve() const { return at[MAP_MEAN] == at[MAP_MEAN]; }

    /* `second` is grad_output, or else a residual. */
    METHOD float value(const gemm_prologue &given, float x, float second) const {
        const float centred = x - at[MAP_MEAN];
        if (!PROLOGUE_BACKWARD)
            return cg_activate(PROLOGUE_ACTIVATION, given.slope,
                               fmaf(centred, at[MAP_GAIN], at[MAP_BIAS]) + second);
        const float dy =
            behind_activation<PROLOGUE_ACTIVATION>(given.slope, centred, at[MAP_GAIN], at[MAP_BIAS], second);
        return fmaf(centred, at[MAP_SLOPE], fmaf(dy, at[MAP_GAIN], at[MAP_SHIFT]));
    }
};

constexpr float NO_RESIDUAL = -0.0F;

/* Slowly, for any channel. One whose factors serve gets their bits. */
DEVICE float mapped_element(const gemm_prologue &given, int64_t channel, float x, float second) {
    const wide_map wide = wide_map::of(given, channel);
    const map_factors own = map_factors::of(wide);
    return round_to<TYPE>(own.serve() ? own.value(given, x, second) : wide.value(given, x, second));
}

/* For device/exact.cuh. The image may never be written, or not yet. But where it has replaced one of the
 * norm's, the block that asks has written it. */
struct source_values {
    const gemm_prologue &given;

    METHOD double operator()(const cg_exact_operand &operand, const element_index &index) const {
        if (PROLOGUE_IMAGES == 0 || given.overwrites)
            return edited_value_at(operand, index);
        const int64_t at = offset_of(index, operand.plain.strides);
        return mapped_element(given, index.at[1], load<TYPE>(given.input, at),
                              PROLOGUE_IMAGES > 1 ? load<TYPE>(given.second, at) : NO_RESIDUAL);
    }
};
