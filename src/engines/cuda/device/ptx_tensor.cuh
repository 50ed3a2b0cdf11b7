/* The copy engine of sm_90 (TMA) on boxes of a tensor. One thread starts a whole copy. A map must be part of
 * a __grid_constant__ argument. */
#pragma once

#include "engines/cuda/device/ptx_async.cuh"
#include "engines/cuda/device/tensor_map_args.h"

/* True in one lane, always the same, of a warp that calls it together. The compiler then knows that a copy is
 * started once. For any other choice of thread it puts each in a loop, across which it schedules nothing. */
DEVICE bool is_elected() {
    uint32_t elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
    return elected;
}

DEVICE void prefetch_map(const cg_tensor_map &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

#define LOAD_BOX_TO(multicast, blocks, mode, operands, ...)                                                  \
    asm volatile("cp.async.bulk.tensor." mode ".mbarrier::complete_tx::bytes" multicast                      \
                 " [%0], " operands blocks ";" ::"r"(to),                                                    \
                 "l"(&map), "r"(barrier), "h"((uint16_t)3), __VA_ARGS__                                      \
                 : "memory")
#define LOAD_BOX(rank, mode, ...)                                                                            \
    if constexpr (ForPair)                                                                                   \
        LOAD_BOX_TO(".multicast::cluster", ", %3", rank ".shared::cluster.global" mode, __VA_ARGS__);        \
    else                                                                                                     \
        LOAD_BOX_TO("", "", rank ".shared::cluster.global" mode, __VA_ARGS__)

/* ForPair, it lands in both blocks of a cluster, at the same address and on the same barrier. */
template <bool ForPair = false>
DEVICE void load_box(uint32_t to, const cg_tensor_map &map, const int (&at)[4], uint32_t barrier) {
    LOAD_BOX("4d", "", "[%1, {%4, %5, %6, %7}], [%2]", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
}

/* Into the L2 cache, so it may come before join_stream. */
DEVICE void prefetch_box(const cg_tensor_map &map, const int (&at)[4]) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at[0]),
                 "r"(at[1]), "r"(at[2]), "r"(at[3]));
}

/* The pixels from `at` on, each moved by `shifts`. */
template <int Spatial, bool ForPair>
DEVICE void load_im2col(uint32_t to, const cg_tensor_map &map, const int (&at)[Spatial + 2],
                        const uint16_t (&shifts)[Spatial], uint32_t barrier) {
    if constexpr (Spatial == 2) {
        LOAD_BOX("4d", ".im2col", "[%1, {%4, %5, %6, %7}], [%2], {%8, %9}", "r"(at[0]), "r"(at[1]),
                 "r"(at[2]), "r"(at[3]), "h"(shifts[0]), "h"(shifts[1]));
    } else {
        LOAD_BOX("5d", ".im2col", "[%1, {%4, %5, %6, %7, %8}], [%2], {%9, %10, %11}", "r"(at[0]), "r"(at[1]),
                 "r"(at[2]), "r"(at[3]), "r"(at[4]), "h"(shifts[0]), "h"(shifts[1]), "h"(shifts[2]));
    }
}

/* Arrives, and keeps the phase from completing until loads of so many bytes have landed. They may have
 * started. */
DEVICE void phase_arrive_after_loads(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

/* Each thread that wrote a part of the box has called fence_async_proxy, and then passed a barrier. */
DEVICE void store_box(const cg_tensor_map &map, const int (&at)[4], uint32_t from) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
        "r"(from), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
        : "memory");
}

/* Closes a batch of this thread's stores; waits until at most Pending batches still read shared memory. */
DEVICE void stores_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <int Pending> DEVICE void stores_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}
