/* Memory on the device under test: the CPU, until device_use_cuda succeeds. */
#ifndef TESTS_DEVICE_H
#define TESTS_DEVICE_H

#include "convgrad.h"

enum { DEVICE_ALIGNMENT = 256 };

/* Opens the driver that CONVGRAD_CUDA_DRIVER names, or libcuda.so.1. False if it or a GPU is missing. */
bool device_use_cuda(void);

cg_device device_in_use(void);

void *device_allocate(size_t bytes);
void device_free(void *memory);
void device_write(void *memory, const void *host, size_t bytes);
void device_read(void *host, const void *memory, size_t bytes);

/* Waits for all queued work. False if any of it faulted. */
bool device_wait(void);

#endif
