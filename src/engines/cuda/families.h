/* The CUDA engine's general kernel families. */
#ifndef CG_CUDA_FAMILIES_H
#define CG_CUDA_FAMILIES_H

#include "norm/problem.h"
#include "plan/family.h"
#include "tensor/magnitudes.h"

extern const cg_family cg_cuda_dense_image_family, cg_cuda_dense_weight_family, cg_cuda_dense_norms_family,
    cg_cuda_gemm_family, cg_cuda_head_family;
extern const cg_family cg_cuda_bias_family, cg_cuda_depthwise_family, cg_cuda_depthwise_band_family,
    cg_cuda_sliding_family, cg_cuda_planes_family, cg_cuda_direct_family;

extern const cg_norm_kernels cg_cuda_norm;
extern const cg_magnitudes_kernels cg_cuda_magnitudes;

#endif
