#define REAL_BYTES 8
#include "cpu/simd/portable.h"

#include "cpu/kernels/all.h"

const cg_simd cg_portable_float64 = KERNELS;
