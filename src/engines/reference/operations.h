/* The definition of every operation: plain loops in double, one element of the result at a time. */
#ifndef CG_REFERENCE_OPERATIONS_H
#define CG_REFERENCE_OPERATIONS_H

#include "conv/problem.h"
#include "norm/problem.h"
#include "tensor/magnitudes.h"

/* Computes any problem on the CPU, without a workspace. Each element is rounded once, as it is stored. */
void cg_reference_compute(const cg_problem *problem);

extern const cg_norm_kernels cg_reference_norm;
extern const cg_magnitudes_kernels cg_reference_magnitudes;

#endif
