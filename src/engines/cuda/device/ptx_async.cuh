/* Asynchronous copies into shared memory, and the barriers that hand a tile from one warp to another.
 * For sm_80 and later; on older cards, copy_async and its batches copy at once. Addresses of type uint32_t
 * are in shared memory. */
#pragma once

#include "engines/cuda/device/ptx.cuh"

/* Starts a copy of 4, 8 or 16 aligned bytes. Unless `inside`, it writes zeros and reads nothing.
 * The widest brings its whole line into the L2 cache, as neighbouring boxes will want the rest, unless the
 * tensor has GAPS. */
template <int BYTES, bool GAPS = false> DEVICE void copy_async(uint32_t to, const void *from, bool inside) {
#if __CUDA_ARCH__ < 800
    struct alignas(BYTES) Piece {
        uint32_t words[BYTES / 4];
    };
    *(Piece *)__cvta_shared_to_generic(to) = inside ? *(const Piece *)from : Piece{};
#else
#define COPY_ASYNC(mode)                                                                                     \
    asm volatile("{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async" mode                                  \
                 " [%0], [%1], %3, skip;}" ::"r"(to),                                                        \
                 "l"(from), "r"((uint32_t)inside), "n"(BYTES))
    if constexpr (BYTES < 16)
        COPY_ASYNC(".ca.shared.global");
    else if constexpr (GAPS)
        COPY_ASYNC(".cg.shared.global");
    else
        COPY_ASYNC(".cg.shared.global.L2::128B");
#undef COPY_ASYNC
#endif
}

/* Starts a copy of the first `bytes` of 16 aligned ones, and writes zeros for the rest. */
DEVICE void copy_async_start(uint32_t to, const void *from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
}

/* Closes a batch of this thread's copies; waits until at most PENDING batches are under way. */
DEVICE void copies_commit() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING> DEVICE void copies_wait() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

/* A barrier of 8 bytes. It completes a phase after each `arrivals` arrivals. */
DEVICE void phase_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void phase_arrive(uint32_t barrier) {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier) : "memory");
}

/* Arrives once all of this thread's copies have landed. That says nothing of its plain stores. */
DEVICE void phase_arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/* sm_90: the copy engine moves a run of aligned 16-byte pieces, and keeps the current phase from completing
 * until it has landed. The thread must not have arrived yet. */
DEVICE void copy_bulk(uint32_t to, const void *from, int bytes, uint32_t barrier) {
    asm volatile(
        "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
}

/* sm_90: no barrier orders a thread's plain accesses to shared memory, phase_init included, with those of the
 * copy engine and of wgmma. This does, between the two. Loads need it too, unless their values have been
 * used: an arrival may overtake them, and the next copy then lands first. */
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* Whether the latest completed phase has this parity. A new barrier has completed an odd one. */
DEVICE bool phase_completed(uint32_t barrier, uint32_t parity) {
    uint32_t completed;
#if __CUDA_ARCH__ >= 900
#define PHASE_TEST "try_wait"
#else
#define PHASE_TEST "test_wait"
#endif
    asm volatile("{.reg .pred done; mbarrier." PHASE_TEST
                 ".parity.shared.b64 done, [%1], %2; selp.u32 %0, 1, 0, done;}"
                 : "=r"(completed)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return completed;
}

/* sm_90: a warpgroup gives up or takes registers, to COUNT a thread. */
template <int COUNT> DEVICE void registers_shrink() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> DEVICE void registers_grow() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
