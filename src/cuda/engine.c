#include "core/engine.h"
#include "core/backend.h"
#include "core/error.h"
#include "cuda/compiler.h"

static cg_status probe(int device_index) {
    const cg_gpu *gpu = NULL;
    CG_TRY(cg_gpu_open(device_index, &gpu));
    return cg_compiler_open(gpu);
}

static const cg_family *const families[] = {
    NULL,
};

const cg_engine_info cg_cuda_engine = {CG_ENGINE_CUDA, CG_DEVICE_CUDA, probe, families};
const cg_backend cg_cuda_backend = {.enter = cg_gpu_enter, .leave = cg_gpu_leave};
