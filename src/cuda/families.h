/* The CUDA engine's general kernel families. */
#ifndef CG_CUDA_FAMILIES_H
#define CG_CUDA_FAMILIES_H

#include "core/backend.h"
#include "core/engine.h"
#include "core/norm/problem.h"

extern const cg_family cg_cuda_dense_image_family, cg_cuda_dense_weight_family;
extern const cg_family cg_cuda_bias_family, cg_cuda_depthwise_family, cg_cuda_depthwise_band_family,
    cg_cuda_direct_family;

/* As cg_backend's `row_norms`. It shares the bias family's kernel. */
cg_status cg_cuda_row_norms(const cg_queue *queue, const cg_view *rows, const cg_view *norms,
                            bool accumulate);

extern const cg_norm_kernels cg_cuda_norm;

#endif
