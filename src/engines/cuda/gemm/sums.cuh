/* A consumer's sums: Subtiles of GEMM_SUBTILE_ROWS rows and WIDTH columns, and the products that add to them.
 */
#pragma once

#include "engines/cuda/device/ptx_wgmma.cuh"
#include "engines/cuda/device/ring.cuh"
#include "engines/cuda/gemm/edit.cuh"
#include "engines/cuda/gemm/prologue.cuh"

constexpr int SUBTILE_SUMS = WIDTH / 2; /* of a thread */

/* The tensor cores cannot transpose TF32, so the threads do that. An A that is edited passes through their
 * registers too. */
template <class A> constexpr bool THREADS_TRANSPOSE = TYPE == FLOAT32 && A::TRANSPOSED;
template <class A> constexpr bool IN_REGISTERS = THREADS_TRANSPOSE<A> || EDIT != 0;

DEVICE int consumer_number() { return __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0); }

/* One thread of the producers' first warp brings the operands. One of each later warp fills a ring of images.
 */
DEVICE int producer_warp() { return __shfl_sync(ALL_LANES, (threadIdx.x - CONSUMER_THREADS) / WARP, 0); }

/* That of its first item. The blocks of a pair take tiles that lie one above the other, and so have one B. */
DEVICE int block_number(const gemm_args &args) {
    if (!IN_PAIRS)
        return (int)blockIdx.x;
    int32_t pair = (int32_t)blockIdx.x / 2;
    const int kind = take_digit(pair, args.kinds);
    return (2 * pair + (int)blockIdx.x % 2) * (int)args.kinds.value + kind;
}

/* A warp frees a stage with so many arrivals, once its products have read it. In a pair of blocks, a stage is
 * free when it is in both. */
constexpr int WARP_ARRIVALS = !USE_WGMMA ? WARP : 1 + IN_PAIRS;

DEVICE void release_stage(const ring &stage) {
    if (threadIdx.x % WARP >= WARP_ARRIVALS)
        return;
    if constexpr (IN_PAIRS)
        phase_arrive_in(threadIdx.x % WARP, stage.free());
    else
        phase_arrive(stage.free());
}

/* The copy engine does this as it loads, unless the operand is edited. */
DEVICE void round_factors(uint32_t (&words)[4]) {
#pragma unroll
    for (int i = 0; TYPE == FLOAT32 && i < 4; i++)
        words[i] = round_to_tf32(words[i]);
}

/* Where a consumer finds a stage's operands, and its edits (edit_words). */
struct stage_places {
    uint32_t a, b, edits;
    const cg_edit_args *edit;
};

/* Brings a step of a subtile of A into the warp's registers. */
template <class A> DEVICE void fetch_rows(uint32_t (&words)[4], stage_places from, int subtile, int step) {
    const uint32_t a = from.a + subtile * GEMM_SUBTILE_BYTES;
    const int first_row = threadIdx.x / WARP % 4 * 16;
    if constexpr (THREADS_TRANSPOSE<A>) {
        const int row = row_of_sum<true>(0);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int term = (int)threadIdx.x % 4 + i / 2 * 4;
            const uint32_t place =
                row / LINE * A::BOX_BYTES + swizzled<GEMM_LINE_BYTES>(term, row % LINE * sizeof(float));
            words[i] = shared_word<2>(a + place + step * (A::BOX_BYTES / STEPS), i % 2);
        }
    } else {
        A::template fetch<true>(words, a, first_row, step);
    }
    if (EDIT != 0)
        edit_words(*from.edit, words,
                   from.edits + (WEIGHT ? subtile * GEMM_SUBTILE_ROWS + first_row : 0) * sizeof(edit_entry),
                   step);
    if (EDIT != 0 || !USE_WGMMA)
        round_factors(words);
}

template <int Subtiles> struct tile_sums {
    float at[Subtiles][SUBTILE_SUMS] = {};

    METHOD void pin_all() {
#pragma unroll
        for (int i = 0; i < Subtiles * SUBTILE_SUMS; i++)
            pin(at[i / SUBTILE_SUMS][i % SUBTILE_SUMS]);
    }

    /* Starts the products of Count steps of a stage as one batch. */
    template <class A, class B, int Count = STEPS> METHOD void add(stage_places from, int first = 0) {
        uint32_t words[Count][Subtiles][4];
        if constexpr (IN_REGISTERS<A>) {
#pragma unroll
            for (int i = 0; i < Count * Subtiles; i++)
                fetch_rows<A>(words[i / Subtiles][i % Subtiles], from, i % Subtiles, first + i / Subtiles);
#pragma unroll
            for (int i = 0; i < Count * Subtiles * 4; i++)
                pin((float &)words[i / 4 / Subtiles][i / 4 % Subtiles][i % 4]);
        }
        products_begin();
#pragma unroll
        for (int i = 0; i < Count * Subtiles; i++) {
            const int step = first + i / Subtiles, subtile = i % Subtiles;
            if constexpr (IN_REGISTERS<A>)
                group_multiply<B::TRANSPOSED>(at[subtile], words[i / Subtiles][subtile],
                                              B::descriptor(from.b, step));
            else
                group_multiply<A::TRANSPOSED, B::TRANSPOSED>(
                    at[subtile], A::descriptor(from.a + subtile * GEMM_SUBTILE_BYTES, step),
                    B::descriptor(from.b, step));
        }
        products_commit();
    }

    /* A whole stage's, with mma.sync. */
    template <class A, class B> METHOD void add_by_warps(stage_places from) {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint32_t rows[Subtiles][4];
#pragma unroll
            for (int subtile = 0; subtile < Subtiles; subtile++)
                fetch_rows<A>(rows[subtile], from, subtile, step);
#pragma unroll
            for (int column = 0; column < WIDTH; column += 16) {
                uint32_t columns[4];
                B::template fetch<false>(columns, from.b, column, step);
                round_factors(columns);
#pragma unroll
                for (int i = 0; i < 2 * Subtiles; i++)
                    warp_multiply(&at[i / 2][column / 2 + i % 2 * 4], rows[i / 2],
                                  {columns[i % 2 * 2], columns[i % 2 * 2 + 1]});
            }
        }
    }

    /* Adds the ring's next `count` stages, and frees them. `places_of(address of the stage, its number)`
     * gives its stage_places. It calls `started` once the last product has. */
    template <class A, class B, class Places, class Started>
    METHOD void add_stages(ring &next, int count, Places places_of, Started started) {
        if constexpr (!USE_WGMMA) {
#pragma unroll 1
            for (int number = 0; number < count; number++, next.advance()) {
                const uint32_t stage = after_barrier(shared_address(next.acquire()));
                add_by_warps<A, B>(places_of(stage, number));
                pin_all();
                release_stage(next);
            }
            return;
        }
        constexpr int BATCH =
            IN_REGISTERS<A> ? STEPS / 2 : STEPS; /* one half is loaded while the other runs */
        ring before;
        pin_all();
#pragma unroll 1
        for (int number = 0; number < count; number++) {
            const uint32_t stage = after_barrier(shared_address(next.acquire()));
#pragma unroll
            for (int first = 0; first < STEPS; first += BATCH) {
                stage_places from = places_of(stage, number);
                from.a = first ? after_barrier(from.a) : from.a;
                add<A, B, BATCH>(from, first);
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

    /* The same where `places_of` first maps the stage (prologue.cuh). Such stages are large and few, and
     * memory sets the pace, so each is freed as soon as it can be. */
    template <class A, class B, class Places, class Started>
    METHOD void add_mapped_stages(ring &next, int count, Places places_of, Started started) {
#pragma unroll 1
        for (int number = 0; number < count; number++, next.advance()) {
            next.acquire();
            if (number == count - 1)
                started();
            const stage_places from = places_of(next, number);
            pin_all();
            add<A, B>(from);
            products_wait<0>();
            pin_all();
            release_stage(next);
        }
    }

    /* If any of the warp's sums may not be finite, each becomes `exact(sum, row, column)`. The whole warp
     * calls that together. */
    template <bool Adjacent, class Exact> METHOD void make_exact(Exact exact) {
        if (!__any_sync(ALL_LANES, are_suspect(at)))
            return;
        float sums[Subtiles * SUBTILE_SUMS]; /* in local memory, which frees the registers */
#pragma unroll
        for (int i = 0; i < Subtiles * SUBTILE_SUMS; i++)
            sums[i] = at[i / SUBTILE_SUMS][i % SUBTILE_SUMS];
#pragma unroll 1
        for (int i = 0; i < Subtiles * SUBTILE_SUMS; i++)
            sums[i] = exact(sums[i], i / SUBTILE_SUMS * GEMM_SUBTILE_ROWS + row_of_sum<Adjacent>(i),
                            column_of_sum(i % SUBTILE_SUMS));
#pragma unroll
        for (int i = 0; i < Subtiles * SUBTILE_SUMS; i++)
            at[i / SUBTILE_SUMS][i % SUBTILE_SUMS] = sums[i];
    }

    /* For sum.cu, as the rows from `first_row` on of an item's partial tile. */
    METHOD void leave(const gemm_args &args, int number, int first_row) const {
        float4 *vectors = (float4 *)args.partials + threadIdx.x % WARPGROUP +
                          (number * args.subtiles.value * GEMM_SUBTILE_ROWS + first_row) * (WIDTH / 4);
#pragma unroll
        for (int i = 0; i < Subtiles * SUBTILE_SUMS; i += 4) {
            const float *own = &at[i / SUBTILE_SUMS][i % SUBTILE_SUMS];
            vectors[i / 4 * WARPGROUP] = {own[0], own[1], own[2], own[3]};
        }
    }
};
