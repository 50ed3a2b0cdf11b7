#include "core/backend.h"
#include "core/engine.h"

static const cg_family *const families[] = {NULL};

const cg_engine_info cg_reference_engine = {CG_ENGINE_REFERENCE, CG_DEVICE_CPU, NULL, families};
