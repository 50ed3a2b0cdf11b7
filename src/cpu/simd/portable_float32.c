#define REAL_BYTES 4
#include "cpu/simd/portable.h"

#include "cpu/kernels/all.h"

const cg_simd cg_portable_float32 = KERNELS;
