/* The skeleton of the tensor-core kernels: the last PRODUCERS warpgroups of a block fill a ring of STAGES
 * stages of STAGE_BYTES each, and the first CONSUMERS warpgroups multiply them.
 *
 * Shared memory holds the stages, then RESIDENT_BYTES that stay for the whole launch, then two barriers a
 * stage: one tells that it is full, the other that it is free. */
#pragma once

#include "engines/cuda/device/ptx_async.cuh"
#include "engines/cuda/device/types.cuh"

constexpr int WARPGROUP = 4 * WARP;
constexpr int CONSUMER_THREADS = CONSUMERS * WARPGROUP, PRODUCER_THREADS = PRODUCERS * WARPGROUP;
constexpr int BARRIER_BYTES = 8;

static_assert(STAGE_BYTES % 1024 == 0, "the tensor cores' swizzle repeats every 1024 bytes");

DEVICE char *resident_memory() { return dynamic_shared() + STAGES * STAGE_BYTES; }

/* A position in the ring. */
struct ring {
    int stage = 0;
    uint32_t parity = 0;

    METHOD char *memory() const { return dynamic_shared() + stage * STAGE_BYTES; }
    METHOD uint32_t full() const {
        return shared_address(resident_memory()) + RESIDENT_BYTES + 2 * stage * BARRIER_BYTES;
    }
    METHOD uint32_t free() const { return full() + BARRIER_BYTES; }

    METHOD void advance() {
        if (++stage == STAGES) {
            stage = 0;
            parity ^= 1;
        }
    }

    METHOD void skip(int stages) {
        parity ^= (uint32_t)(stage + stages) / STAGES % 2;
        stage = (int)((uint32_t)(stage + stages) % STAGES);
    }

    /* For a consumer: waits for the stage; is done with it. */
    METHOD const char *acquire() const {
        while (!phase_completed(full(), parity)) {
        }
        return memory();
    }

    METHOD void release() { pass(free()); }

    /* For a producer, likewise. */
    METHOD char *claim() const {
        while (!phase_completed(free(), parity ^ 1)) {
        }
        return memory();
    }

    METHOD void hand_over() { pass(full()); }

    /* Every thread arrives itself: one lane after __syncwarp would do, but racecheck cannot follow that. */
    METHOD void pass(uint32_t barrier) {
        phase_arrive(barrier);
        advance();
    }
};

/* Called by the whole block. Tells whether the thread is a producer. So many threads pass each barrier. */
DEVICE bool ring_start(int fillers, int emptiers = CONSUMER_THREADS) {
    if (threadIdx.x < STAGES) {
        const ring at = {(int)threadIdx.x};
        phase_init(at.full(), fillers);
        phase_init(at.free(), emptiers);
        if constexpr (USE_WGMMA)
            fence_async_proxy();
    }
    __syncthreads();
    return __shfl_sync(ALL_LANES, threadIdx.x, 0) >=
           CONSUMER_THREADS; /* tells the compiler that warps agree */
}

/* Each side calls its own first, as one branch of a single if. */
DEVICE void become_producer() {
    if constexpr (PRODUCER_REGISTERS > 0)
        registers_shrink<PRODUCER_REGISTERS>();
}

DEVICE void become_consumer() {
    if constexpr (PRODUCER_REGISTERS > 0)
        registers_grow<CONSUMER_REGISTERS>();
}

/* The copies themselves tell the consumers that a stage is full. */
template <class Cursor> DEVICE void fill_plain(Cursor ahead, int thread) {
#pragma unroll 1
    for (ring filling; !ahead.done(); ahead.advance()) {
        ahead.copy(filling.claim(), filling.full(), thread);
        phase_arrive_after_copies(filling.full());
        filling.hand_over();
    }
}

/* A stage is edited and handed over while the copies of the next LAG stages are under way. */
template <class Cursor> DEVICE void fill_edited(Cursor ahead, int thread) {
    constexpr int LAG = STAGES - 2;
    Cursor behind = ahead;
    ring filling, landing;
#pragma unroll 1
    for (int lead = LAG; !behind.done();) {
        if (!ahead.done()) {
            ahead.copy(filling.claim(), filling.full(), thread);
            ahead.advance();
            filling.advance();
        }
        copies_commit();
        if (lead > 0) {
            lead--;
            continue;
        }
        copies_wait<LAG>();
        behind.edit(landing.memory(), thread);
        behind.advance();
        landing.hand_over();
    }
}

/* The arrivals that fill a stage: each thread's own, and for a plain one that of its copies. */
template <class Cursor> constexpr int FILLERS = (Cursor::EDITED ? 1 : 2) * PRODUCER_THREADS;

/* A producer's whole work. A Cursor walks the block's stages with done() and advance(); copy(memory, its
 * barrier, thread) starts a stage's copies, and if it is EDITED, edit(memory, thread) follows once the
 * thread's own have landed. */
template <class Cursor> DEVICE void ring_fill(Cursor first) {
    if constexpr (Cursor::EDITED)
        fill_edited(first, threadIdx.x - CONSUMER_THREADS);
    else
        fill_plain(first, threadIdx.x - CONSUMER_THREADS);
    copies_commit();
    copies_wait<0>(); /* no copy may outlive its thread */
}
