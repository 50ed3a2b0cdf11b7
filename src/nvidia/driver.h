/* The CUDA driver calls that convgrad makes, declared here so that building needs no CUDA headers. */
#ifndef CG_NVIDIA_DRIVER_H
#define CG_NVIDIA_DRIVER_H

#include "convgrad.h"

/* X(name, value), known here as CG_<name>. A test compares these and the calls below with cuda.h. */
#define CG_DRIVER_CONSTANTS(X)                                                                               \
    X(CUDA_SUCCESS, 0)                                                                                       \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                           \
    X(CUDA_ERROR_NOT_INITIALIZED, 3)                                                                         \
    X(CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 13)                                                                    \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                                                          \
    X(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 36)                                                             \
    X(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 37)                                                       \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                                      \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                                      \
    X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 81)                                          \
    X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)                                             \
    X(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, 1)                                                                \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                                                    \
    X(CU_STREAM_CAPTURE_STATUS_NONE, 0)                                                                      \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                                     \
    X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)                                              \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                                                                     \
    X(CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 7)                                                                    \
    X(CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, 11)                                                                  \
    X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                                                                      \
    X(CU_TENSOR_MAP_SWIZZLE_64B, 2)                                                                          \
    X(CU_TENSOR_MAP_SWIZZLE_128B, 3)                                                                         \
    X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                                                                 \
    X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)                                                                  \
    X(CU_EVENT_DEFAULT, 0)

#define CG_FOREIGN_CONSTANT(name, value) CG_##name = (value),
enum { CG_DRIVER_CONSTANTS(CG_FOREIGN_CONSTANT) };

/* CUlaunchAttribute, for those whose value is an int, and CUlaunchConfig. */
typedef struct cg_launch_attribute {
    int id;
    union {
        int number;
        uint64_t room[8];
    } value;
} cg_launch_attribute;

typedef struct cg_launch_config {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    const cg_launch_attribute *attributes;
    unsigned attribute_count;
} cg_launch_config;

/* X(name, symbol, parameters). Every call returns a CUresult. Handles and device pointers are void *, and
 * enumerations are int. */
#define CG_DRIVER_CALLS(X)                                                                                   \
    X(init, cuInit, (unsigned flags))                                                                        \
    X(version, cuDriverGetVersion, (int *version))                                                           \
    X(error_name, cuGetErrorName, (int result, const char **name))                                           \
    X(error_text, cuGetErrorString, (int result, const char **text))                                         \
    X(device_count, cuDeviceGetCount, (int *count))                                                          \
    X(device_get, cuDeviceGet, (int *device, int index))                                                     \
    X(device_name, cuDeviceGetName, (char *name, int length, int device))                                    \
    X(device_attribute, cuDeviceGetAttribute, (int *value, int attribute, int device))                       \
    X(context_retain, cuDevicePrimaryCtxRetain, (void **context, int device))                                \
    X(context_push, cuCtxPushCurrent_v2, (void *context))                                                    \
    X(context_pop, cuCtxPopCurrent_v2, (void **context))                                                     \
    X(module_load, cuModuleLoadData, (void **module, const void *image))                                     \
    X(module_unload, cuModuleUnload, (void *module))                                                         \
    X(module_function, cuModuleGetFunction, (void **function, void *module, const char *name))               \
    X(function_attribute, cuFuncGetAttribute, (int *value, int attribute, void *function))                   \
    X(function_set_attribute, cuFuncSetAttribute, (void *function, int attribute, int value))                \
    X(occupancy, cuOccupancyMaxActiveBlocksPerMultiprocessor,                                                \
      (int *blocks, void *function, int threads, size_t shared_bytes))                                       \
    X(launch, cuLaunchKernelEx, (const void *config, void *function, void **arguments, void **extra))        \
    X(launch_on_host, cuLaunchHostFunc, (void *stream, void (*function)(void *), void *argument))            \
    X(encode_tiled, cuTensorMapEncodeTiled,                                                                  \
      (void *map, int type, uint32_t rank, void *data, const uint64_t *shape, const uint64_t *strides,       \
       const uint32_t *box, const uint32_t *steps, int interleave, int swizzle, int promotion, int fill))    \
    X(encode_im2col, cuTensorMapEncodeIm2col,                                                                \
      (void *map, int type, uint32_t rank, void *data, const uint64_t *shape, const uint64_t *strides,       \
       const int *lower, const int *upper, uint32_t channels, uint32_t pixels, const uint32_t *steps,        \
       int interleave, int swizzle, int promotion, int fill))                                                \
    X(allocate, cuMemAllocAsync, (void **memory, size_t bytes, void *stream))                                \
    X(deallocate, cuMemFreeAsync, (void *memory, void *stream))                                              \
    X(event_create, cuEventCreate, (void **event, unsigned flags))                                           \
    X(event_record, cuEventRecord, (void *event, void *stream))                                              \
    X(event_wait, cuEventSynchronize, (void *event))                                                         \
    X(event_elapsed, cuEventElapsedTime, (float *milliseconds, void *start, void *stop))                     \
    X(event_destroy, cuEventDestroy_v2, (void *event))                                                       \
    X(stream_capturing, cuStreamIsCapturing, (void *stream, int *capture_status))                            \
    X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (int *mode))

/* NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are parts of a declaration */
#define CG_FOREIGN_CALL(name, symbol, parameters) int(*name) parameters;
typedef struct cg_driver_calls {
    CG_DRIVER_CALLS(CG_FOREIGN_CALL)
} cg_driver_calls;

/* Filled once cg_driver_open has succeeded. */
extern cg_driver_calls cg_driver;

/* Loads and starts the driver, once. Fails with the reason and the remedy. */
cg_status cg_driver_open(void);

/* Whether this process was forked from one that had started the driver. It must then leave the GPU alone. */
bool cg_driver_is_inherited(void);

/* CG_OK for success; else explains the result, as in "<action> failed: <reason>". */
cg_status cg_driver_check(int result, const char *action);

#endif
