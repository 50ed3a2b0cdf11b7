#include "core/backend.h"
#include "core/engine.h"

static const cg_family *const families[] = {NULL};

const cg_engine_info cg_cudnn_engine = {CG_ENGINE_CUDNN, CG_DEVICE_CUDA, NULL, families};
