/* Turns a kernel's source into machine code, through the disk cache and NVRTC. */
#ifndef CG_CUDA_COMPILER_H
#define CG_CUDA_COMPILER_H

#include "cuda/disk_cache.h"
#include "cuda/kernel.h"

/* Loads NVRTC, once, and checks that it knows the card. Fails with the reason and the remedy. */
cg_status cg_compiler_open(const cg_gpu *gpu);

/* Once NVRTC is open: writes its major and minor version, and returns one of its functions. */
const void *cg_compiler_identify(int major_minor[2]);

cg_status cg_compile(const cg_gpu *gpu, const char *file, const cg_defines *defines, cg_image *image);

#endif
