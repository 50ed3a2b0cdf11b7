#include "plan/registry.h"

#include "base/error.h"
#include "base/integer.h"
#include "tensor/tensor.h"

const cg_engine_info *const cg_engines[] = {&cg_cudnn_engine, &cg_cuda_engine, &cg_cpu_engine,
                                            &cg_reference_engine, NULL};

const cg_backend *cg_backend_of(cg_device device) {
    return device.kind == CG_DEVICE_CUDA ? &cg_cuda_backend : &cg_cpu_backend;
}

const char *cg_engine_name(cg_engine engine) {
    static const char *const names[] = {[CG_ENGINE_REFERENCE] = "reference",
                                        [CG_ENGINE_CPU] = "cpu",
                                        [CG_ENGINE_CUDA] = "cuda",
                                        [CG_ENGINE_CUDNN] = "cudnn"};
    return (size_t)engine < CG_COUNT_OF(names) ? names[engine] : NULL;
}

cg_status cg_engine_probe(cg_engine engine, cg_device device) {
    for (const cg_engine_info *const *info = cg_engines; *info; info++) {
        if ((*info)->id != engine)
            continue;
        if ((*info)->device_kind != device.kind)
            return CG_FAIL(CG_UNSUPPORTED, "engine \"%s\" runs on %s, not on %s", cg_engine_name(engine),
                           (*info)->device_kind == CG_DEVICE_CPU ? "the CPU" : "a GPU",
                           cg_device_text(device).text);
        return (*info)->probe ? (*info)->probe(device.index) : CG_OK;
    }
    return CG_FAIL(CG_INVALID_VALUE, "engine is %d, which names no engine", (int)engine);
}

cg_status cg_engine_without_plans(cg_engine wanted, cg_device device, const cg_engine_info **engine) {
    for (const cg_engine_info *const *info = cg_engines; *info; info++) {
        if ((*info)->norm && (wanted ? (*info)->id == wanted : (*info)->device_kind == device.kind)) {
            *engine = *info;
            return cg_engine_probe((*info)->id, device);
        }
    }
    if (!cg_engine_name(wanted))
        return cg_engine_probe(wanted, device);
    return CG_FAIL(CG_UNSUPPORTED, "engine \"%s\" has no norms or magnitudes", cg_engine_name(wanted));
}
