/* The twin of src/engines/cuda/device/ptx_async.cuh. A copy lands as late as it may, so a missing wait shows.
 */
#pragma once

#include "engines/cuda/device/ptx.cuh"

struct pending_copy {
    char *to;
    const void *from;
    int bytes, read, batch;
};

struct copy_queue {
    static constexpr int CAPACITY = 4096;
    pending_copy *copies;
    int begin, end, open_batch;
};

/* Kept out of the statics that stand for __shared__ arrays. */
DEVICE copy_queue &own_copies() {
    static thread_local copy_queue queues[EMULATOR_MOST_THREADS];
    copy_queue &queue = queues[threadIdx.x];
    if (!queue.copies)
        queue.copies = (pending_copy *)__builtin_malloc(copy_queue::CAPACITY * sizeof(pending_copy));
    return queue;
}

template <int BYTES> DEVICE void queue_copy(uint32_t to, const void *from, int read) {
    copy_queue &queue = own_copies();
    if (to % BYTES != 0 || (read > 0 && (uint64_t)from % BYTES != 0))
        emulator_fail("a misaligned asynchronous copy");
    if (queue.end - queue.begin == copy_queue::CAPACITY)
        emulator_fail("more copies under way than are emulated");
    char *place = shared_pointer(to, BYTES);
    __builtin_memset(place, EMULATOR_GARBAGE, BYTES);
    queue.copies[queue.end++ % copy_queue::CAPACITY] = {place, from, BYTES, read, queue.open_batch};
}

template <int BYTES, bool GAPS = false> DEVICE void copy_async(uint32_t to, const void *from, bool inside) {
    queue_copy<BYTES>(to, from, inside ? BYTES : 0);
}

DEVICE void copy_async_start(uint32_t to, const void *from, int bytes) { queue_copy<16>(to, from, bytes); }

DEVICE void copies_commit() { own_copies().open_batch++; }

template <int PENDING> DEVICE void copies_wait() {
    copy_queue &queue = own_copies();
    for (; queue.begin < queue.end; queue.begin++) {
        const pending_copy &copy = queue.copies[queue.begin % copy_queue::CAPACITY];
        if (copy.batch >= queue.open_batch - PENDING)
            return;
        __builtin_memset(copy.to, 0, copy.bytes);
        if (copy.read > 0)
            __builtin_memcpy(copy.to, copy.from, copy.read);
    }
    __builtin_free(queue.copies);
    queue = {};
}

struct phase_barrier {
    uint16_t arrivals, missing;
    uint32_t phase;
};

DEVICE phase_barrier &barrier_at(uint32_t address) {
    return *(phase_barrier *)shared_pointer(address, sizeof(phase_barrier));
}

/* A block's bulk copies, each of which lands when its barrier completes a phase. */
struct bulk_queue {
    static constexpr int CAPACITY = 256;
    struct {
        pending_copy copy; /* if `read`, from memory of its own */
        uint32_t barrier;
    } entries[CAPACITY];
    int count;
};

DEVICE bulk_queue &bulk_copies() {
    static thread_local bulk_queue queue;
    return queue;
}

DEVICE void copy_bulk(uint32_t to, const void *from, int bytes, uint32_t barrier, bool frees = false) {
    bulk_queue &queue = bulk_copies();
    if ((to | (uint64_t)from | bytes) % 16 != 0)
        emulator_fail("a misaligned bulk copy");
    if (queue.count == bulk_queue::CAPACITY)
        emulator_fail("more bulk copies under way than are emulated");
    char *place = shared_pointer(to, bytes);
    __builtin_memset(place, EMULATOR_GARBAGE, bytes);
    queue.entries[queue.count++] = {{place, from, bytes, frees}, barrier};
}

DEVICE void land_bulk_copies(uint32_t barrier) {
    bulk_queue &queue = bulk_copies();
    for (int i = queue.count - 1; i >= 0; i--) {
        if (queue.entries[i].barrier != barrier)
            continue;
        const pending_copy &copy = queue.entries[i].copy;
        __builtin_memcpy(copy.to, copy.from, copy.bytes);
        if (copy.read)
            __builtin_free((void *)copy.from);
        queue.entries[i] = queue.entries[--queue.count];
    }
}

DEVICE void phase_init(uint32_t barrier, int arrivals) {
    if (bulk_copies().count > 0) {
        bulk_copies().count = 0;
        emulator_fail("a bulk copy has outlived its block");
    }
    barrier_at(barrier) = {(uint16_t)arrivals, (uint16_t)arrivals, 0};
}

DEVICE void phase_arrive(uint32_t barrier) {
    phase_barrier &state = barrier_at(barrier);
    if (--state.missing > 0)
        return;
    land_bulk_copies(barrier);
    state = {state.arrivals, state.arrivals, state.phase + 1};
}

DEVICE void phase_arrive_after_copies(uint32_t barrier) {
    copies_commit();
    copies_wait<0>();
    phase_arrive(barrier);
}

DEVICE void fence_async_proxy() {}

DEVICE bool phase_completed(uint32_t barrier, uint32_t parity) {
    if (barrier_at(barrier).phase % 2 != parity)
        return true;
    emulator_yield();
    return false;
}

template <int COUNT> DEVICE void registers_shrink() { static_assert(COUNT % 8 == 0 && COUNT >= 24); }
template <int COUNT> DEVICE void registers_grow() { static_assert(COUNT % 8 == 0 && COUNT <= 256); }
