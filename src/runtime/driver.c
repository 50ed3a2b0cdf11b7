#include "runtime/driver.h"

#include "runtime/library.h"
#include "runtime/once.h"

cg_driver_calls cg_driver;

#define SYMBOL(name, symbol, parameters) {#symbol, offsetof(cg_driver_calls, name)},

static const cg_library library = {
    .title = "the CUDA driver",
    .variable = "CONVGRAD_CUDA_DRIVER",
    .sonames = (const char *const[]){"libcuda.so.1", NULL},
    .wheel_dirs = (const char *const[]){NULL},
    .remedy = "install an NVIDIA driver for CUDA 12 or later",
    .symbols = (const cg_symbol[]){CG_DRIVER_CALLS(SYMBOL){NULL}},
};

cg_status cg_driver_check(int result, const char *action) {
    if (result == CG_CUDA_SUCCESS)
        return CG_OK;
    const char *name = NULL, *text = NULL;
    if (cg_driver.error_name(result, &name) != CG_CUDA_SUCCESS ||
        cg_driver.error_text(result, &text) != CG_CUDA_SUCCESS)
        return CG_FAIL(CG_DEVICE_FAILURE, "%s failed with code %d, which the CUDA driver does not explain",
                       action, result);
    const char *hint = result == CG_CUDA_ERROR_NOT_INITIALIZED
                           ? "; a forked process cannot use a GPU once its parent has, so spawn it instead"
                           : "";
    return CG_FAIL(result == CG_CUDA_ERROR_OUT_OF_MEMORY ? CG_OUT_OF_MEMORY : CG_DEVICE_FAILURE,
                   "%s failed: %s (%s)%s", action, text, name, hint);
}

static cg_status start(void *unused) {
    (void)unused;
    CG_TRY(cg_library_open(&library, &cg_driver));
    return cg_driver_check(cg_driver.init(0), "starting the CUDA driver") == CG_OK ? CG_OK : CG_UNSUPPORTED;
}

cg_status cg_driver_open(void) {
    static cg_once once;
    return cg_once_run(&once, start, NULL);
}
