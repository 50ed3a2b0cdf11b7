#define REAL_BYTES 8
#include "cpu/simd/avx512.h"

#include "cpu/kernels/all.h"

const cg_simd cg_avx512_float64 = KERNELS;
