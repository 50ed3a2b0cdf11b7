/* From the caller's cg_norm to a problem. */
#ifndef CG_NORM_CHECK_H
#define CG_NORM_CHECK_H

#include "norm/problem.h"
#include "tensor/tensor.h"

/* Checks all of `norm`. Leaves the problem's axes as the caller's, and sets only the device of its queue. */
cg_status cg_norm_check(const cg_norm *norm, cg_site *site, cg_packing saved[CG_SAVED],
                        cg_norm_problem *problem);

/* Refuses gradients from an output that cannot give them. It reads the vectors, so is for the CPU only. */
cg_status cg_norm_check_output(const cg_norm_problem *problem);

#endif
