/* A cluster of two blocks (sm_90), which reach each other's shared memory. */
#pragma once

#include "engines/cuda/device/ptx_async.cuh"

#define CLUSTERS_OF_TWO __cluster_dims__(2, 1, 1)

/* Calls load(0) in the first block and load(1) in the second. Each loads its half for both. */
template <class Load> DEVICE void load_in_halves(Load load) { load((int)blockIdx.x % 2); }

/* The high bits of a shared address name the block, which a wgmma descriptor has no room for. */
DEVICE uint32_t within_block(uint32_t address) { return address % (1 << 18); }

/* All threads of both blocks call it, before either uses the other's barriers. */
DEVICE void share_phases() {
    asm volatile(
        "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
            : "memory");
}

/* On that barrier of block 0 or 1, which must not end before. */
DEVICE void phase_arrive_in(uint32_t block, uint32_t barrier) {
    asm volatile("{.reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [theirs];}" ::"r"(barrier),
                 "r"(block)
                 : "memory");
}
