#ifndef CG_CPU_PACK_MAGNITUDES_H
#define CG_CPU_PACK_MAGNITUDES_H

#include "tensor/magnitudes.h"

extern const cg_magnitudes_kernels cg_cpu_magnitudes;

#endif
