/* Turns the planner's descriptions into those that kernels take, and sizes their grids. */
#ifndef CG_CUDA_DEVICE_INDEX_H
#define CG_CUDA_DEVICE_INDEX_H

#include "base/integer.h"
#include "engines/cuda/device/index_args.h"
#include "nvidia/gpu.h"
#include "tensor/operand.h"

#define CG_LAUNCH_SECONDS 3e-6

/* `value` is positive. */
cg_divisor cg_divisor_of(int64_t value);

/* For a selection whose entries a kernel reads. */
cg_selection_args cg_selection_entries(const cg_selection *selection);

/* For one that it asks about the positions of a view's axis. Adds what that takes to `shared_bytes`. */
cg_selection_args cg_selection_members(const cg_selection *selection, int64_t length, uint32_t *shared_bytes);

/* The grid of a kernel whose blocks loop over their work: enough to balance the load, and no more. */
static inline uint32_t cg_looping_grid(const cg_gpu *gpu, int64_t blocks) {
    enum { PER_MULTIPROCESSOR = 64 };
    return (uint32_t)cg_min(blocks, (int64_t)gpu->multiprocessors * PER_MULTIPROCESSOR);
}

/* The largest power of two up to `value`, and at least 1. */
static inline int64_t cg_power_of_two_below(int64_t value) {
    return value < 2 ? 1 : INT64_C(1) << (63 - __builtin_clzll((uint64_t)value));
}

static inline int64_t cg_power_of_two_above(int64_t value) { return cg_power_of_two_below(2 * value - 1); }

#endif
