/* The twin of src/engines/cuda/device/ptx_tensor.cuh. A load lands, and a store reads, as late as it may. */
#pragma once

#include "engines/cuda/device/ptx_async.cuh"
#include "engines/cuda/device/tensor_map_args.h"

DEVICE const emulator_tensor_map &opened(const cg_tensor_map &map) {
    return (const emulator_tensor_map &)map;
}

DEVICE bool is_elected() { return threadIdx.x % 32 == 0; }

DEVICE void prefetch_map(const cg_tensor_map &) {}
DEVICE void prefetch_box(const cg_tensor_map &, const int (&)[4]) {}

/* Calls visit(place in the box, element) for a line's elements that are inside the tensor. */
template <class Visit>
DEVICE void for_line(const emulator_tensor_map &map, uint32_t box, int line, const int *at, Visit visit) {
    if (box % (8 * map.line_bytes) != 0 || at[0] * map.strides[0] % 16 != 0)
        emulator_fail("a misaligned box");
    char *first = map.data;
    for (int axis = 1; axis < map.rank; axis++) {
        if (at[axis] < 0 || at[axis] >= map.shape[axis])
            return;
        first += at[axis] * map.strides[axis];
    }
    for (int i = 0; i * map.strides[0] < map.line_bytes && at[0] + i < map.shape[0]; i++) {
        const uint32_t plain = line * map.line_bytes + i * map.strides[0];
        visit(plain ^ (plain >> 3 & (map.line_bytes - 16)), first + (at[0] + i) * map.strides[0]);
    }
}

/* `line_at(line)` gives the position of each line in turn. */
template <class LineAt>
DEVICE void load_lines(uint32_t to, const emulator_tensor_map &map, uint32_t barrier, LineAt line_at) {
    char *box = (char *)__builtin_calloc(map.lines, map.line_bytes);
    for (int line = 0; line < map.lines; line++)
        for_line(map, to, line, line_at(line), [&](uint32_t place, const char *element) {
            __builtin_memcpy(box + place, element, map.strides[0]);
            uint32_t &bits = *(uint32_t *)(box + place / 4 * 4);
            if (map.rounds)
                bits =
                    __uint_as_float(bits) != __uint_as_float(bits) ? 0x7fffe000 : round_off(bits, 13) << 13;
        });
    copy_bulk(to, box, map.lines * map.line_bytes, barrier, true);
}

template <bool ForPair = false>
DEVICE void load_box(uint32_t to, const cg_tensor_map &map, const int (&at)[4], uint32_t barrier) {
    if (opened(map).im2col || opened(map).rank != 4)
        emulator_fail("a map of another kind");
    int now[4] = {at[0], at[1], at[2], at[3]};
    load_lines(to, opened(map), barrier, [&](int line) {
        now[1] = at[1] + line;
        return now;
    });
}

template <int Spatial, bool ForPair>
DEVICE void load_im2col(uint32_t to, const cg_tensor_map &opaque, const int (&at)[Spatial + 2],
                        const uint16_t (&shifts)[Spatial], uint32_t barrier) {
    const emulator_tensor_map &map = opened(opaque);
    if (!map.im2col || map.rank != Spatial + 2)
        emulator_fail("a map of another kind");
    int next[Spatial + 2], now[Spatial + 2];
    __builtin_memcpy(next, at, sizeof next);
    for (int s = 0; s < Spatial; s++)
        if (at[1 + s] < map.lower[s] || at[1 + s] >= map.shape[1 + s] + map.upper[s] ||
            shifts[s] >> 16 / Spatial)
            emulator_fail("an im2col load outside its bounding box");
    load_lines(to, map, barrier, [&](int) {
        __builtin_memcpy(now, next, sizeof now);
        bool carry = true;
        for (int s = 0; s < Spatial; s++) {
            now[1 + s] += shifts[s];
            next[1 + s] += carry ? map.steps[s] : 0;
            carry = next[1 + s] >= map.shape[1 + s] + map.upper[s];
            next[1 + s] = carry ? map.lower[s] : next[1 + s];
        }
        next[1 + Spatial] += carry;
        return now;
    });
}

DEVICE void phase_arrive_after_loads(uint32_t barrier, int bytes) {
    for (int i = 0; i < bulk_copies().count; i++)
        bytes -= bulk_copies().entries[i].barrier == barrier ? bulk_copies().entries[i].copy.bytes : 0;
    if (bytes != 0)
        emulator_fail("a barrier expects other bytes than are loaded");
    phase_arrive(barrier);
}

struct store_queue {
    static constexpr int CAPACITY = 16;
    struct {
        const emulator_tensor_map *map;
        int at[4], batch;
        uint32_t from;
    } stores[CAPACITY];
    unsigned begin, end;
    int open_batch;
};

/* A warpgroup has one thread that stores. */
DEVICE store_queue &own_stores() {
    static thread_local store_queue queues[EMULATOR_MOST_THREADS / 128];
    return queues[threadIdx.x / 128];
}

DEVICE void store_box(const cg_tensor_map &map, const int (&at)[4], uint32_t from) {
    store_queue &queue = own_stores();
    if (queue.end - queue.begin == store_queue::CAPACITY)
        emulator_fail("more stores under way than are emulated");
    queue.stores[queue.end++ % store_queue::CAPACITY] = {
        &opened(map), {at[0], at[1], at[2], at[3]}, queue.open_batch, from};
}

DEVICE void stores_commit() { own_stores().open_batch++; }

template <int Pending> DEVICE void stores_wait() {
    for (store_queue &queue = own_stores(); queue.begin != queue.end; queue.begin++) {
        auto &store = queue.stores[queue.begin % store_queue::CAPACITY];
        if (store.batch >= queue.open_batch - Pending)
            return;
        const emulator_tensor_map &map = *store.map;
        const char *box = shared_pointer(store.from, map.lines * map.line_bytes);
        for (int line = 0; line < map.lines; line++, store.at[1]++)
            for_line(map, store.from, line, store.at, [&](uint32_t place, char *element) {
                __builtin_memcpy(element, box + place, map.strides[0]);
            });
    }
}
