/* The NVRTC calls that convgrad makes, declared in the manner of runtime/driver.h. */
#ifndef CG_CUDA_NVRTC_H
#define CG_CUDA_NVRTC_H

#include "runtime/driver.h"

#define CG_NVRTC_CONSTANTS(X)                                                                                \
    X(NVRTC_SUCCESS, 0)                                                                                      \
    X(NVRTC_ERROR_OUT_OF_MEMORY, 1)                                                                          \
    X(NVRTC_ERROR_COMPILATION, 6)

enum { CG_NVRTC_CONSTANTS(CG_FOREIGN_CONSTANT) };

/* Each returns an nvrtcResult. */
#define CG_NVRTC_CALLS(X)                                                                                    \
    X(version, nvrtcVersion, (int *major, int *minor))                                                       \
    X(arch_count, nvrtcGetNumSupportedArchs, (int *count))                                                   \
    X(archs, nvrtcGetSupportedArchs, (int *archs))                                                           \
    X(create, nvrtcCreateProgram,                                                                            \
      (void **program, const char *source, const char *name, int header_count, const char *const *headers,   \
       const char *const *header_names))                                                                     \
    X(compile, nvrtcCompileProgram, (void *program, int option_count, const char *const *options))           \
    X(log_size, nvrtcGetProgramLogSize, (void *program, size_t *size))                                       \
    X(log, nvrtcGetProgramLog, (void *program, char *log))                                                   \
    X(cubin_size, nvrtcGetCUBINSize, (void *program, size_t *size))                                          \
    X(cubin, nvrtcGetCUBIN, (void *program, char *cubin))                                                    \
    X(destroy, nvrtcDestroyProgram, (void **program))

typedef struct cg_nvrtc_calls {
    CG_NVRTC_CALLS(CG_FOREIGN_CALL)
    const char *(*error_text)(int result); /* nvrtcGetErrorString */
} cg_nvrtc_calls;

#endif
