/* The activations, for one value. The host computes them in double, and the GPU's kernels in the value's
 * type. At an infinity each gives what its formula does, as in PyTorch. */
#ifndef CG_TENSOR_ACTIVATION_H
#define CG_TENSOR_ACTIVATION_H

/* As cg_activation, which kernels cannot include. */
enum {
    CG_ACT_NONE,
    CG_ACT_RELU,
    CG_ACT_RELU6,
    CG_ACT_LEAKY_RELU,
    CG_ACT_SILU,
    CG_ACT_GELU,
    CG_ACT_HARDSWISH
};

#define CG_SQRT_HALF 0.70710678118654752
#define CG_NORMAL_PEAK 0.39894228040143268

#ifdef __CUDACC__
#define CG_PLAIN static __device__ __forceinline__
#define CG_GENERIC template <class cg_real> CG_PLAIN
CG_PLAIN float cg_exp(float z) { return __expf(z); }
CG_PLAIN float cg_erf(float z) { return erff(z); }
CG_PLAIN float cg_reciprocal(float z) { return __fdividef(1, z); }
#else
#include <math.h>
#define CG_PLAIN static inline
#define CG_GENERIC static inline
typedef double cg_real;
#endif

CG_PLAIN double cg_exp(double z) { return exp(z); }
CG_PLAIN double cg_erf(double z) { return erf(z); }
CG_PLAIN double cg_reciprocal(double z) { return 1 / z; }

/* These two keep a NaN. */
CG_GENERIC cg_real cg_at_least(cg_real z, int least) { return z < (cg_real)least ? (cg_real)least : z; }
CG_GENERIC cg_real cg_at_most(cg_real z, int most) { return z > (cg_real)most ? (cg_real)most : z; }

CG_GENERIC cg_real cg_sigmoid(cg_real z) { return cg_reciprocal(1 + cg_exp(-z)); }
CG_GENERIC cg_real cg_normal_cdf(cg_real z) { return (1 + cg_erf(z * (cg_real)CG_SQRT_HALF)) / 2; }

CG_GENERIC cg_real cg_activate(int kind, cg_real slope, cg_real z) {
    switch (kind) {
    case CG_ACT_RELU:
        return cg_at_least(z, 0);
    case CG_ACT_RELU6:
        return cg_at_most(cg_at_least(z, 0), 6);
    case CG_ACT_LEAKY_RELU:
        return z > 0 ? z : z * slope;
    case CG_ACT_SILU:
        return z * cg_sigmoid(z);
    case CG_ACT_GELU:
        return z * cg_normal_cdf(z);
    case CG_ACT_HARDSWISH:
        return z * (cg_at_most(cg_at_least(z + 3, 0), 6) * (cg_real)(1.0 / 6));
    default:
        return z;
    }
}

/* The gradient of z, from that of its activation. Where the curve is flat it is zero, whatever dy is. */
CG_GENERIC cg_real cg_activate_backward(int kind, cg_real slope, cg_real z, cg_real dy) {
    switch (kind) {
    case CG_ACT_RELU:
        return z <= 0 ? 0 : dy;
    case CG_ACT_RELU6:
        return z <= 0 || z >= 6 ? 0 : dy;
    case CG_ACT_LEAKY_RELU:
        return z > 0 ? dy : dy * slope;
    case CG_ACT_SILU: {
        const cg_real s = cg_sigmoid(z);
        return dy * (s * (1 + z * (1 - s)));
    }
    case CG_ACT_GELU:
        return dy * (cg_normal_cdf(z) + z * (cg_real)CG_NORMAL_PEAK * cg_exp(z * z / -2));
    case CG_ACT_HARDSWISH:
        return z <= -3 ? 0 : z >= 3 ? dy : dy * (z * (cg_real)(1.0 / 3) + (cg_real)0.5);
    default:
        return dy;
    }
}

#endif
