/* How a consumer writes a subtile of D: into one of its BUFFERS buffers at a time, from which the copy
 * engine stores it while the next is prepared. The threads store it themselves where there is no such engine,
 * and if SPREAD. */
#pragma once

#include "engines/cuda/gemm/late.cuh"

constexpr bool ENGINE_STORES = USE_WGMMA && !SPREAD;
typedef thread_copy<OUT_BOX_BYTES / OUT_LINE_BYTES, OUT_LINE_BYTES, OUT_ELEMENT> out_box;

/* A strided pointwise layer reads one pixel of each cell of x. Those get the rows, and the others zeros. */
DEVICE void spread(const gemm_args &args, const char *buffer, int row, int column, int group) {
    const cg_plain_map &map = args.d.plain;
    const bool inside = column + out_box::byte() / OUT_ELEMENT < args.columns.length;
#pragma unroll
    for (int pass = 0; pass < out_box::PASSES; pass++) {
        int at[CG_EXACT_AXES], cell[CG_EXACT_SPATIAL];
        locate_window<CG_EXACT_SPATIAL>(args, row + out_box::line(pass), at);
        if (!inside || at[4] >= map.shape[4])
            continue;
        char *corner = out_box::piece_of(map, group * args.columns.length + column) + at[4] * map.strides[4];
#pragma unroll
        for (int s = 0; s < CG_EXACT_SPATIAL; s++) {
            corner += at[1 + s] * map.strides[1 + s];
            cell[s] = lesser(args.windows[s].step, map.shape[1 + s] - at[1 + s]);
        }
        uint4 piece = *(const uint4 *)(buffer + out_box::place(pass));
#pragma unroll 1
        for (int d = 0; d < cell[2]; d++)
#pragma unroll 1
            for (int h = 0; h < cell[1]; h++) {
                char *to = corner + d * map.strides[3] + h * map.strides[2];
#pragma unroll 1
                for (int w = 0; w < cell[0]; w++, to += map.strides[1], piece = {})
                    *(uint4 *)to = piece;
            }
    }
}

struct storer {
    char *buffers;
    int barrier;
    late_steps late;
    image_ring images;
    uint32_t turn = 0;

    DEVICE bool leads() { return threadIdx.x % WARPGROUP == 0; }

    METHOD void store_by_threads(const gemm_args &args, const subtile_boxes &boxes, const char *buffer,
                                 int row, int first) const {
        barrier_sync(barrier, WARPGROUP);
        if (SPREAD)
            spread(args, buffer, row, boxes.column + first, boxes.group);
        else
            boxes.for_each(args, first, [&](const int (&at)[4], int offset) {
                out_box::store(args.d.plain, at, buffer + offset);
            });
        if (BUFFERS == 1)
            barrier_sync(barrier, WARPGROUP);
    }

    /* `finish(sum, column)` gives the value that is rounded. `x` is as for late_steps::apply. */
    template <bool Adjacent, class Finish>
    METHOD void store(const gemm_args &args, const gemm_axis &rows, const float (&sums)[SUBTILE_SUMS],
                      const item &corner, int first_row, Finish finish, const char *x = nullptr) {
        constexpr bool BEFORE_STORE = ELEMENTWISE || IMAGES > 0;
        const int inside = STATISTICS ? pieces_inside(rows, corner.row + first_row) : 0;
        const subtile_boxes boxes = subtile_boxes::of(rows, corner, first_row);
#pragma unroll
        for (int first = 0; first < WIDTH; first += OUT_COLUMNS) {
            char *buffer = buffers + turn * BUFFER_BYTES;
            turn = (turn + 1) % BUFFERS;
#pragma unroll
            for (int column = first; column < lesser(first + OUT_COLUMNS, WIDTH); column += 16) {
                float values[8];
#pragma unroll
                for (int i = 0; i < 8; i++)
                    values[i] = finish(sums[column / 2 + i], column + column_of_sum(i));
                put_in_buffer<Adjacent>(buffer, column - first, values);
            }
            if (!ENGINE_STORES) {
                store_by_threads(args, boxes, buffer, corner.row + first_row, first);
                continue;
            }
            if (BEFORE_STORE) {
                const char *slot = images.acquire();
                barrier_sync(barrier, WARPGROUP);
                late.apply(args, buffer, first, inside, slot, x);
            }
            fence_async_proxy();
            if (leads()) /* so the next buffer is free after the barrier */
                stores_wait<ENGINE_STORES ? BUFFERS - 2 : 0>();
            barrier_sync(barrier, WARPGROUP);
            images.release(leads());
            if (leads()) {
                boxes.for_each(args, first, [&](const int (&at)[4], int offset) {
                    store_box(args.d, at, shared_address(buffer) + offset);
                });
                stores_commit();
            }
            if (STATISTICS && !BEFORE_STORE)
                late.apply(args, buffer, first, inside, nullptr, x);
        }
    }

    DEVICE void wait_for_stores() {
        if (ENGINE_STORES && leads())
            stores_wait<0>();
    }

    METHOD void leave_sums(const gemm_args &args, const item &corner, int sample, int part) {
        wait_for_stores();
        late.leave(args, corner, sample, part, buffers, barrier);
    }

    /* Shared memory must outlive the stores. It is the block's storer number `own` of `count`. */
    METHOD void end(const gemm_args &args, const item &corner, int own, int count) {
        if (NORM_SUMS && !BY_SAMPLE)
            leave_sums(args, corner, 0, (int)quotient(block_number(args), args.kinds) * count + own);
        else
            wait_for_stores();
    }
};

/* Where a block's Count storers keep their things in resident memory, from byte First on. */
template <int First, int Count> struct storers {
    static constexpr int SLOTS_AT = First + Count * STORER_BYTES, TABLES_AT = SLOTS_AT + Count * SLOTS_BYTES,
                         TABLE_BYTES = SLOT_BARRIERS_BYTES + FACTORS_BYTES,
                         END = TABLES_AT + Count * TABLE_BYTES;

    DEVICE char *table(int own) { return resident_memory() + TABLES_AT + own * TABLE_BYTES; }

    DEVICE image_ring images(int own) {
        return {resident_memory() + SLOTS_AT + own * SLOTS_BYTES, shared_address(table(own))};
    }

    /* The whole block calls it, before ring_start. */
    DEVICE void start() {
        if (IMAGES > 0 && threadIdx.x < Count)
            images(threadIdx.x).start();
    }

    /* A consumer's threads call it together. */
    DEVICE storer begin(const gemm_args &args, const item &corner, int own) {
        storer self = {resident_memory() + First + own * STORER_BYTES,
                       1 + own,
                       {(norm_factors *)(table(own) + SLOT_BARRIERS_BYTES)},
                       images(own)};
        if (!BY_SAMPLE)
            self.late.begin(args, corner, 0, self.barrier);
        return self;
    }
};
