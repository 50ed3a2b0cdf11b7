/* A consumer's sums: Subtiles of GEMM_SUBTILE_ROWS rows and WIDTH columns, and the products that add to them.
 */
#pragma once

#include "engines/cuda/device/ptx_wgmma.cuh"
#include "engines/cuda/device/ring.cuh"
#include "engines/cuda/gemm/operand.cuh"

constexpr int SUBTILE_SUMS = WIDTH / 2; /* of a thread */

/* The tensor cores cannot transpose TF32, so such an A goes through registers. */
template <class A> constexpr bool IN_REGISTERS = TYPE == FLOAT32 && A::TRANSPOSED;

DEVICE int consumer_number() { return __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0); }

/* The row in its subtile of a thread's sum. If Paired, a thread's two rows are neighbours, and so dealt out
 * that neither loading A nor storing a transposed D makes conflicts in the banks. */
template <bool Paired> DEVICE int row_of_sum(int i) {
    const int warp = threadIdx.x / WARP % 4, g = threadIdx.x % WARP / 4, half = i / 2 % 2;
    if (!Paired)
        return 16 * warp + 8 * half + g;
    const int piece = (g / 2 % 2 * 5) ^ (g / 4) ^ (warp % 2 * 2);
    return warp / 2 * 32 + piece * 4 + g % 2 * 2 + half;
}

DEVICE int column_of_sum(int i) { return i / 4 * 8 + (int)threadIdx.x % 4 * 2 + i % 2; }

/* One thread of each warp frees a stage, once its products have read it. */
DEVICE void release_stage(const ring &stage) {
    if (threadIdx.x % WARP == 0)
        phase_arrive(stage.free());
}

template <int Subtiles> struct tile_sums {
    float at[Subtiles][SUBTILE_SUMS] = {};

    METHOD void pin_all() {
#pragma unroll
        for (int i = 0; i < Subtiles * SUBTILE_SUMS; i++)
            pin(at[i / SUBTILE_SUMS][i % SUBTILE_SUMS]);
    }

    /* Starts the products of Count steps of a stage as one batch. `a` is the address of its first subtile. */
    template <class A, class B, int Count = STEPS> METHOD void add(uint32_t a, uint32_t b, int first = 0) {
        uint32_t words[Count][Subtiles][4];
        if constexpr (IN_REGISTERS<A>) {
            const int row = row_of_sum<true>(0);
#pragma unroll
            for (int i = 0; i < Count * Subtiles * 4; i++) {
                const int step = i / 4 / Subtiles, subtile = i / 4 % Subtiles,
                          term = (int)threadIdx.x % 4 + i / 2 % 2 * 4;
                const uint32_t place =
                    row / LINE * A::BOX_BYTES + swizzled<GEMM_LINE_BYTES>(term, row % LINE * sizeof(float));
                words[step][subtile][i % 4] = shared_word<2>(a + place + subtile * GEMM_SUBTILE_BYTES +
                                                                 (first + step) * (A::BOX_BYTES / STEPS),
                                                             i % 2);
            }
#pragma unroll
            for (int i = 0; i < Count * Subtiles * 4; i++)
                pin((float &)words[i / 4 / Subtiles][i / 4 % Subtiles][i % 4]);
        }
        products_begin();
#pragma unroll
        for (int i = 0; i < Count * Subtiles; i++) {
            const int step = first + i / Subtiles, subtile = i % Subtiles;
            if constexpr (IN_REGISTERS<A>)
                group_multiply<false>(at[subtile], words[i / Subtiles][subtile], B::descriptor(b, step));
            else
                group_multiply<A::TRANSPOSED, B::TRANSPOSED>(
                    at[subtile], A::descriptor(a + subtile * GEMM_SUBTILE_BYTES, step),
                    B::descriptor(b, step));
        }
        products_commit();
    }

    /* Adds the ring's next `count` stages, and frees them. `b_of(address of the stage, its number)` finds B.
     * It calls `started` once the last product has. */
    template <class A, class B, class FindB, class Started>
    METHOD void add_stages(ring &next, int count, uint32_t a_offset, FindB b_of, Started started) {
        constexpr int BATCH =
            IN_REGISTERS<A> ? STEPS / 2 : STEPS; /* one half is loaded while the other runs */
        ring before;
        pin_all();
#pragma unroll 1
        for (int number = 0; number < count; number++) {
            const uint32_t stage = after_barrier(shared_address(next.acquire()));
#pragma unroll
            for (int first = 0; first < STEPS; first += BATCH) {
                add<A, B, BATCH>(first ? after_barrier(stage + a_offset) : stage + a_offset,
                                 b_of(stage, number), first);
                products_wait<1>();
                if (first == 0 && number > 0)
                    release_stage(before);
            }
            before = next;
            next.advance();
        }
        started();
        products_wait<0>();
        pin_all();
        release_stage(before);
    }

    /* If any of the warp's sums may not be finite, each becomes `exact(sum, row, column)`. The whole warp
     * calls that together. */
    template <bool Paired, class Exact> METHOD void make_exact(Exact exact) {
        if (!__any_sync(ALL_LANES, are_suspect(at)))
            return;
        float sums[Subtiles * SUBTILE_SUMS]; /* in local memory, which frees the registers */
#pragma unroll
        for (int i = 0; i < Subtiles * SUBTILE_SUMS; i++)
            sums[i] = at[i / SUBTILE_SUMS][i % SUBTILE_SUMS];
#pragma unroll 1
        for (int i = 0; i < Subtiles * SUBTILE_SUMS; i++)
            sums[i] = exact(sums[i], i / SUBTILE_SUMS * GEMM_SUBTILE_ROWS + row_of_sum<Paired>(i),
                            column_of_sum(i % SUBTILE_SUMS));
#pragma unroll
        for (int i = 0; i < Subtiles * SUBTILE_SUMS; i++)
            at[i / SUBTILE_SUMS][i % SUBTILE_SUMS] = sums[i];
    }

    /* For sum.cu, as the rows from `first_row` on of an item's partial tile. */
    METHOD void leave(const gemm_args &args, int number, int first_row) const {
        float *tile = args.partials + (number * args.tile_rows.value + first_row) * WIDTH;
#pragma unroll
        for (int i = 0; i < Subtiles * SUBTILE_SUMS; i += 2) {
            const int subtile = i / SUBTILE_SUMS, own = i % SUBTILE_SUMS;
            *(float2 *)&tile[(subtile * GEMM_SUBTILE_ROWS + row_of_sum<false>(own)) * WIDTH +
                             column_of_sum(own)] = {at[subtile][own], at[subtile][own + 1]};
        }
    }
};
