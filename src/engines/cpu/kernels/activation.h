/* The activations of tensor/activation.h on runs of reals. */
#ifndef CG_CPU_KERNELS_ACTIVATION_H
#define CG_CPU_KERNELS_ACTIVATION_H

#include "engines/cpu/kernels/convert.h"
#include "tensor/activation.h"

#if REAL_BYTES == 4

INLINE vec at_least(vec z, real least) { return where(z < least, vec_splat(least), z); }
INLINE vec at_most(vec z, real most) { return where(z > most, vec_splat(most), z); }

INLINE vec polynomial(vec x, const real *coefficients, int count) {
    vec sum = vec_splat(coefficients[count - 1]);
    UNROLL for (int i = count - 2; i >= 0; i--) sum = vec_fma(sum, x, vec_splat(coefficients[i]));
    return sum;
}

/* Of z <= 0, as 2^n times Taylor's series of the rest. What would be subnormal is zero. */
INLINE vec exp_of_negative(vec z) {
    static const real series[] = {1, 1, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040};
    const real least = -87, rounder = 0x1.8p23F, ln2_high = 0x1.62e4p-1F, ln2_low = 0x1.7f7d1cp-20F;
    const vec t = at_least(z, least), shifted = vec_fma(t, vec_splat(0x1.715476p0F), vec_splat(rounder));
    const vec n = shifted - rounder,
              rest = vec_fma(n, vec_splat(-ln2_low), vec_fma(n, vec_splat(-ln2_high), t));
    const vec power = (vec)(((bits_vec)shifted + 127) << 23);
    return where(z < least, (vec){0}, polynomial(rest, series, CG_COUNT_OF(series)) * power);
}

INLINE vec sigmoid(vec z) {
    const vec e = exp_of_negative(-magnitude(z));
    return where(z < 0, e, vec_splat(1)) / (1 + e);
}

/* `bell` is exp(-z^2 / 2). This is formula 7.1.26 of Abramowitz and Stegun, whose error is below 1e-7. */
INLINE vec normal_cdf(vec z, vec bell) {
    static const real series[] = {0, 0.254829592F, -0.284496736F, 1.421413741F, -1.453152027F, 1.061405429F};
    const vec t = 1 / (1 + magnitude(z) * (real)(0.3275911 * CG_SQRT_HALF));
    const vec tail = polynomial(t, series, CG_COUNT_OF(series)) * bell * 0.5F;
    return where(z < 0, tail, 1 - tail);
}

INLINE vec activated(int kind, real slope, vec z) {
    switch (kind) {
    case CG_ACT_RELU:
        return at_least(z, 0);
    case CG_ACT_RELU6:
        return at_most(at_least(z, 0), 6);
    case CG_ACT_LEAKY_RELU:
        return where(z > 0, z, z * slope);
    case CG_ACT_SILU:
        return z * sigmoid(z);
    case CG_ACT_GELU:
        return z * normal_cdf(z, exp_of_negative(z * z * -0.5F));
    case CG_ACT_HARDSWISH:
        return z * (at_most(at_least(z + 3, 0), 6) * (1.0F / 6));
    default:
        return z;
    }
}

INLINE vec activated_backward(int kind, real slope, vec z, vec dy) {
    const vec zero = {0};
    switch (kind) {
    case CG_ACT_RELU:
        return where(z <= 0, zero, dy);
    case CG_ACT_RELU6:
        return where((z <= 0) | (z >= 6), zero, dy);
    case CG_ACT_LEAKY_RELU:
        return where(z > 0, dy, dy * slope);
    case CG_ACT_SILU: {
        const vec s = sigmoid(z);
        return dy * (s * (1 + z * (1 - s)));
    }
    case CG_ACT_GELU: {
        const vec bell = exp_of_negative(z * z * -0.5F);
        return dy * (normal_cdf(z, bell) + z * (real)CG_NORMAL_PEAK * bell);
    }
    case CG_ACT_HARDSWISH:
        return where(z <= -3, zero, where(z >= 3, dy, dy * (z * (1.0F / 3) + 0.5F)));
    default:
        return dy;
    }
}

#else

INLINE vec activated(int kind, real slope, vec z) {
    for (int i = 0; i < LANES; i++)
        z[i] = cg_activate(kind, slope, z[i]);
    return z;
}

INLINE vec activated_backward(int kind, real slope, vec z, vec dy) {
    for (int i = 0; i < LANES; i++)
        dy[i] = cg_activate_backward(kind, slope, z[i], dy[i]);
    return dy;
}

#endif

INLINE void activate_lanes(const cg_activation_run *r, int kind, int64_t i, int64_t lanes) {
    vec z = vec_load_first((const real *)r->z + i, lanes);
    if (r->residual)
        z += vec_load_first((const real *)r->residual + i, lanes);
    z = r->dy ? activated_backward(kind, (real)r->slope, z, vec_load_first((const real *)r->dy + i, lanes))
              : activated(kind, (real)r->slope, z);
    vec_store_first((real *)r->z + i, z, lanes);
}

INLINE void activate_as(const cg_activation_run *r, int kind) {
    int64_t i = 0;
    for (; i + LANES <= r->count; i += LANES)
        activate_lanes(r, kind, i, LANES);
    if (i < r->count)
        activate_lanes(r, kind, i, r->count - i);
}

/* The usual kinds have loops of their own. */
static void activate(const cg_activation_run *run) {
    const cg_activation_run r = *run; /* a copy, which the stores cannot alias */
    if (REAL_BYTES == 4 && r.kind == CG_ACT_RELU)
        activate_as(&r, CG_ACT_RELU);
    else if (REAL_BYTES == 4 && r.kind == CG_ACT_SILU)
        activate_as(&r, CG_ACT_SILU);
    else
        activate_as(&r, r.kind);
}

#endif
