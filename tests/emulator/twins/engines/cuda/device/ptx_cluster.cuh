/* The twin of src/engines/cuda/device/ptx_cluster.cuh. Blocks run one after another, so each does for itself
 * what its partner would do for it. */
#pragma once

#include "engines/cuda/device/ptx_async.cuh"

#define CLUSTERS_OF_TWO

template <class Load> DEVICE void load_in_halves(Load load) {
    load(0);
    load(1);
}

DEVICE uint32_t within_block(uint32_t address) { return address; }

DEVICE void share_phases() {
    if (gridDim.x % 2 != 0)
        emulator_fail("a block without a partner");
}

DEVICE void phase_arrive_in(uint32_t, uint32_t barrier) { phase_arrive(barrier); }
