/* The images that the late steps read. Each consumer that stores has a ring of SLOTS slots for them, which a
 * producer thread of its own has the copy engine fill. A slot holds a buffer's worth of each image, laid out
 * as the buffer is, with zeros beyond the edges. Plain loads would have to wait for memory in every buffer.
 */
#pragma once

#include "engines/cuda/device/late.cuh"
#include "engines/cuda/gemm/buffer.cuh"

constexpr bool READS_RELU_OUTPUT = RELU_GRADIENT && !RELU_OUTPUT_IS_X;

/* Their order in a slot and among the argument's maps. */
constexpr int RESIDUAL_IMAGE = 0, RELU_IMAGE = RESIDUAL, NORM_IMAGE = RELU_IMAGE + READS_RELU_OUTPUT,
              IMAGES = NORM_IMAGE + GRADIENT_SUMS;

/* Of a ring: its slots, and two barriers for each. */
constexpr int SLOTS_BYTES = SLOTS * IMAGES * BUFFER_BYTES, SLOT_BARRIERS_BYTES = SLOTS * 2 * BARRIER_BYTES;

struct image_ring {
    char *slots;
    uint32_t barriers;
    int slot = 0;
    uint32_t parity = 0;

    METHOD uint32_t full() const { return barriers + 2 * slot * BARRIER_BYTES; }
    METHOD uint32_t free() const { return full() + BARRIER_BYTES; }
    METHOD char *memory() const { return slots + slot * IMAGES * BUFFER_BYTES; }

    METHOD void advance() {
        if (++slot == SLOTS) {
            slot = 0;
            parity ^= 1;
        }
    }

    /* One thread calls it, before ring_start. */
    METHOD void start() const {
#pragma unroll
        for (int i = 0; i < 2 * SLOTS; i++)
            phase_init(barriers + i * BARRIER_BYTES, 1);
        fence_async_proxy();
    }

    /* For its producer: all the buffers of a subtile. */
    METHOD void fill(const gemm_args &args, const gemm_axis &rows, const item &corner, int first_row) {
        const subtile_boxes boxes = subtile_boxes::of(rows, corner, first_row);
#pragma unroll 1
        for (int first = 0; first < WIDTH; first += OUT_COLUMNS, advance()) {
            while (!phase_completed(free(), parity ^ 1)) {
            }
            boxes.for_each(args, first, [&](const int (&at)[4], int offset) {
#pragma unroll
                for (int i = 0; i < IMAGES; i++)
                    load_box(shared_address(memory()) + i * BUFFER_BYTES + offset, args.images[i], at,
                             full());
            });
            phase_arrive_after_loads(full(), IMAGES * BUFFER_BYTES);
        }
    }

    /* For its consumer. */
    METHOD const char *acquire() const {
        while (IMAGES > 0 && !phase_completed(full(), parity)) {
        }
        return memory();
    }

    /* After fence_async_proxy and a barrier of all the consumer's threads. */
    METHOD void release(bool leads) {
        if (IMAGES > 0 && leads)
            phase_arrive(free());
        advance();
    }
};
