#include "core/engine.h"

static const cg_family *const families[] = {NULL};

const cg_engine_info cg_cpu_engine = {CG_ENGINE_CPU, CG_DEVICE_CPU, NULL, families};
