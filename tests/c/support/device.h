/* Memory on the device under test: the CPU, until device_use_cuda is called. */
#ifndef TESTS_DEVICE_H
#define TESTS_DEVICE_H

#include "convgrad.h"

enum { DEVICE_ALIGNMENT = 256 };

/* Opens the driver that CONVGRAD_CUDA_DRIVER names, or libcuda.so.1. Ends the program as skipped if it or a
 * GPU is missing. */
void device_use_cuda(void);

/* Follows a program's one optional argument, "cuda". Ends the program as skipped if there is no GPU. */
void device_choose(int argc, char **argv);

/* Lets a new thread use the device. */
void device_enter(void);

cg_device device_in_use(void);

void *device_allocate(size_t bytes);
void device_free(void *memory);
void device_write(void *memory, const void *host, size_t bytes);
void device_read(void *host, const void *memory, size_t bytes);

/* Waits for all queued work. False if any of it faulted. */
bool device_wait(void);

#endif
