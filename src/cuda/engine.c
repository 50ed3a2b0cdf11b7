#include "core/backend.h"
#include "core/engine.h"

static const cg_family *const families[] = {NULL};

const cg_engine_info cg_cuda_engine = {CG_ENGINE_CUDA, CG_DEVICE_CUDA, NULL, families};
const cg_backend cg_cuda_backend = {0};
