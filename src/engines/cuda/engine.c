#include "base/error.h"
#include "engines/cuda/families.h"
#include "nvidia/nvrtc.h"
#include "plan/gram.h"

static cg_status probe(int device_index) {
    const cg_gpu *gpu = NULL;
    CG_TRY(cg_gpu_open(device_index, &gpu));
    return cg_nvrtc_open(gpu);
}

static const cg_family *const families[] = {
    &cg_cuda_dense_image_family,
    &cg_cuda_dense_weight_family,
    &cg_cuda_dense_norms_family,
    &cg_cuda_gemm_family,
    &cg_cuda_head_family,
    &cg_cuda_depthwise_family,
    &cg_cuda_depthwise_band_family,
    &cg_cuda_sliding_family,
    &cg_cuda_planes_family,
    &cg_cuda_bias_family,
    &cg_cuda_direct_family,
    &cg_gram_family,
    NULL,
};

const cg_engine_info cg_cuda_engine = {CG_ENGINE_CUDA, CG_DEVICE_CUDA, probe,
                                       families,       &cg_cuda_norm,  &cg_cuda_magnitudes};
