/* The right to multiply, which a ring's two consumers pass back and forth (ring.cuh). Left to themselves
 * they would multiply at the same time, and the tensor cores would idle while both store.
 *
 * Its barriers end the resident memory. With a Count of 1 it does nothing. */
#pragma once

#include "engines/cuda/device/ring.cuh"

template <int Count> struct turn {
    static_assert(Count <= 2);

    int consumer;
    uint32_t parity = consumer == 0;

    DEVICE uint32_t barrier_of(int consumer) {
        return shared_address(resident_memory()) + RESIDENT_BYTES - (1 + consumer) * BARRIER_BYTES;
    }

    /* The whole block calls it, before ring_start. */
    DEVICE void start() {
        if (Count > 1 && threadIdx.x < Count)
            phase_init(barrier_of(threadIdx.x), WARPGROUP / WARP);
    }

    METHOD void take() {
        while (Count > 1 && !phase_completed(barrier_of(consumer), parity)) {
        }
        parity ^= 1;
    }

    METHOD void pass() const {
        if (Count > 1 && threadIdx.x % WARP == 0)
            phase_arrive(barrier_of(1 - consumer));
    }
};
