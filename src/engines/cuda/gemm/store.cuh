/* How a consumer writes a band of D: into one of its OUT_BUFFERS buffers at a time, from which the copy
 * engine stores it while the next is prepared. */
#pragma once

#include "engines/cuda/gemm/late.cuh"

struct storer {
    char *buffers;
    int barrier;
    late_steps late;
    int turn = 0;

    DEVICE bool leads() { return threadIdx.x % WARPGROUP == 0; }

    /* `finish(sum, column)` gives the value that is rounded. `x` is as for late_steps::apply. */
    template <bool Paired, class Finish>
    METHOD void store(const gemm_args &args, const gemm_axis &rows, const float (&sums)[BAND_SUMS],
                      const item &corner, int first_row, Finish finish, const char *x = nullptr) {
#pragma unroll
        for (int first = 0; first < WIDTH; first += OUT_COLUMNS) {
            char *buffer = buffers + turn * GEMM_BAND_BYTES;
            turn = (turn + 1) % OUT_BUFFERS;
            const late_operands operands = late_operands::fetch(args, rows, corner, first_row, first);
#pragma unroll
            for (int column = first; column < lesser(first + OUT_COLUMNS, WIDTH); column += 16) {
                float values[8];
#pragma unroll
                for (int i = 0; i < 8; i++)
                    values[i] = finish(sums[column / 2 + i], column + column_of_sum(i));
                put_in_buffer<Paired>(buffer, column - first, values);
            }
            if (CHANGES) {
                barrier_sync(barrier, WARPGROUP);
                late.apply(args, buffer, first, operands, x);
            }
            expose_to_stores();
            if (leads())
                stores_wait<OUT_BUFFERS - 2>(); /* so the next buffer is free after the barrier */
            barrier_sync(barrier, WARPGROUP);
            if (leads())
                send(args, rows, corner.row + first_row, corner.column + first, corner.group,
                     shared_address(buffer));
            if (NORM_SUMS && !CHANGES)
                late.apply(args, buffer, first, operands, x);
        }
    }

    DEVICE void send(const gemm_args &args, const gemm_axis &rows, int row, int column, int group,
                     uint32_t buffer) {
        const position across = position::on(args.columns, column);
#pragma unroll
        for (int box = 0; box < OUT_BOXES; box++) {
            const position down = position::on(rows, row + box * OUT_LINE);
            store_box(args.d,
                      {(D_TRANSPOSED ? down : across).offset, (D_TRANSPOSED ? across : down).offset, group,
                       down.batch + across.batch},
                      buffer + box * OUT_BOX_BYTES);
        }
        stores_commit();
    }

    /* Shared memory must outlive the stores. It is the block's storer number `own` of `count`. */
    METHOD void end(const gemm_args &args, const item &corner, int own, int count) {
        if (leads())
            stores_wait<0>();
        if (NORM_SUMS)
            late.leave(args, corner, (int)quotient(blockIdx.x, args.kinds) * count + own, buffers, barrier);
    }
};
