/* The host's side of epilogue.cuh and late.cuh. */
#ifndef CG_CUDA_DEVICE_EPILOGUE_H
#define CG_CUDA_DEVICE_EPILOGUE_H

#include "conv/problem.h"
#include "engines/cuda/device/epilogue_args.h"
#include "engines/cuda/device/late_args.h"
#include "engines/cuda/jit/kernel.h"

static inline cg_epilogue_args cg_epilogue_args_of(const cg_epilogue *epilogue) {
    return (cg_epilogue_args){epilogue->bias.data, epilogue->bias.strides[CG_C],
                              (int32_t)epilogue->bias.dtype};
}

static inline int64_t cg_epilogue_code(const cg_epilogue *epilogue) { return epilogue->bias.dtype; }

void cg_late_define(cg_defines *defines, const cg_late_steps *late);

/* The sums go to the start of the workspace, which is so large. */
size_t cg_late_sums_bytes(const cg_problem *problem, int64_t parts);
cg_late_args cg_late_args_of(const cg_problem *problem, int64_t parts, void *workspace);

/* What the norm then takes to merge the parts. */
double cg_late_seconds(const cg_late_steps *late);

/* Whether every image that they read has the result's strides, and is as well aligned. */
bool cg_late_images_follow(const cg_late_steps *late, const cg_view *result);

#endif
