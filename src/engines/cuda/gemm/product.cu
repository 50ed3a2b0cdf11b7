/* D = A B, for any of the three passes (product.h). A block stays for many items. Its producer fills the
 * ring, and each consumer multiplies SUBTILES subtiles of the item's tile. With two TURNS, two consumers take
 * the items in turn instead, so that one multiplies while the other stores.
 *
 * With RESIDENT_STAGES, all of a block's items have one B, which comes with the first and then stays. If
 * IN_PAIRS, two blocks are a cluster that loads each B once. With PARTIALS, the sums are left for sum.cu. If
 * SPREAD, the rows are y's pixels and D is x's gradient. Other constants: TYPE; WEIGHT and DATA, which name
 * the pass; A_TRANSPOSED, B_TRANSPOSED, A_SPATIAL and B_SPATIAL (operand.cuh); REPACKED; EPILOGUE; and those
 * of buffer.cuh, edit.cuh, late.cuh, prologue.cuh and ring.cuh. */
#include "engines/cuda/device/epilogue.cuh"
#include "engines/cuda/device/turn.cuh"
#include "engines/cuda/gemm/store.cuh"

constexpr int TILE_ROWS = CONSUMERS / TURNS * SUBTILES * GEMM_SUBTILE_ROWS;
typedef operand<A_TRANSPOSED, TILE_ROWS, A_SPATIAL> left;
typedef operand<B_TRANSPOSED, WIDTH, B_SPATIAL, IN_PAIRS> right;

/* A stage holds A, then B unless that is resident, and then a prologue's second image. */
constexpr int SECOND_AT = left::BYTES + (RESIDENT_STAGES ? 0 : right::BYTES),
              SECOND_BYTES = PROLOGUE_IMAGES > 1 ? left::BYTES : 0;

/* Resident memory holds B, then what the consumers store with, what each one's sums start from, the table
 * of edits or of the prologue from EDITS_AT on, and the turns' barriers. */
typedef storers<RESIDENT_STAGES * right::BYTES, CONSUMERS> stores;
constexpr int STARTS_AT = stores::END;
constexpr int THREAD_STARTS = (WIDTH + WARPGROUP - 1) / WARPGROUP;

static_assert(IN_PAIRS == 0 || RESIDENT_STAGES == 0);
static_assert(TURNS == 1 || (CONSUMERS == TURNS && !PARTIALS));
static_assert(STAGE_BYTES == SECOND_AT + SECOND_BYTES);
static_assert(PARTIALS || RESIDENT_BYTES >= STARTS_AT + (EPILOGUE ? CONSUMERS * WIDTH * sizeof(float) : 0));

DEVICE uint32_t right_of(uint32_t stage, int number) {
    return RESIDENT_STAGES ? shared_address(resident_memory()) + number * right::BYTES : stage + left::BYTES;
}

DEVICE void produce(const gemm_args &args) {
    ring next;
#pragma unroll 1
    for (int number = block_number(args); number < args.tiles * args.splits; number += gridDim.x) {
        const item self = item::of(args, number, TILE_ROWS, WIDTH);
        const bool loads_right = !RESIDENT_STAGES || number == (int)blockIdx.x;
#pragma unroll 1
        for (int stage = self.first_stage; stage < self.end_stage; stage++, next.advance()) {
            const position term = position::on(args.terms, stage * LINE);
            const uint32_t to = shared_address(next.claim());
            left::load(args, args.a, to, next.full(), self.group, args.rows, self.row, term);
            if (SECOND_BYTES > 0)
                left::load(args, args.second, to + SECOND_AT, next.full(), self.group, args.rows, self.row,
                           term);
            if (loads_right)
                right::load(args, args.b, right_of(to, stage), next.full(), self.group, args.columns,
                            self.column, term);
            if constexpr (USE_WGMMA)
                phase_arrive_after_loads(next.full(),
                                         left::BYTES + SECOND_BYTES + (loads_right ? right::BYTES : 0));
            else
                phase_arrive_after_copies(next.full());
        }
    }
    if constexpr (!USE_WGMMA) { /* no copy may outlive its thread */
        copies_commit();
        copies_wait<0>();
    }
#pragma unroll 1
    for (int stage = 0; IN_PAIRS && stage < STAGES; stage++, next.advance())
        next.claim(); /* the block must outlive its partner's arrivals */
}

/* The first stages of A can come from memory while an earlier kernel still repacks B. */
DEVICE void prefetch_stages(const gemm_args &args) {
    int left_over = STAGES;
#pragma unroll 1
    for (int number = block_number(args); number < args.tiles && left_over > 0; number += gridDim.x) {
        const item self = item::of(args, number, TILE_ROWS, WIDTH);
#pragma unroll 1
        for (int stage = 0; stage < args.stages && left_over > 0; stage++, left_over--)
            left::prefetch(args.a, self.group, args.rows, self.row, position::on(args.terms, stage * LINE));
    }
}

DEVICE float exact_sum(const gemm_args &args, float sum, int group, int row, int column) {
    element_index index;
    if constexpr (!WEIGHT) {
        const bool inside = locate_pixel(args, args.rows, args.columns, group, row, column, index);
#pragma unroll
        for (int s = 0; SPREAD && s < CG_EXACT_SPATIAL; s++)
            index.at[CG_EXACT_AXES - 1 - s] *= args.windows[s].step;
        return inside && !is_finite(sum)
                   ? (float)exact_image<DATA>(args.exact, index, source_values{args.prologue})
                   : sum;
    }
    uint32_t lanes =
        __ballot_sync(ALL_LANES, !is_finite(sum) && locate_weight(args, group, row, column, index));
#pragma unroll 1
    for (; lanes; lanes &= lanes - 1) {
        const int lane = __ffs((int)lanes) - 1;
        locate_weight(args, group, __shfl_sync(ALL_LANES, row, lane), __shfl_sync(ALL_LANES, column, lane),
                      index);
        const float exact = (float)exact_gradient(args.exact, 0, index, false);
        sum = lane == (int)threadIdx.x % WARP ? exact : sum;
    }
    return sum;
}

/* Its loads are waited for only after the item's products. */
DEVICE void fetch_starts(const gemm_args &args, const item &self, float (&starts)[THREAD_STARTS]) {
#pragma unroll
    for (int i = 0; i < THREAD_STARTS; i++) {
        const int column =
            lesser(self.column + i * WARPGROUP + (int)threadIdx.x % WARPGROUP, args.columns.length - 1);
        starts[i] =
            epilogue<EPILOGUE>::start<float>(args.epilogue, self.group * args.columns.length + column);
    }
}

DEVICE void share_starts(const float (&starts)[THREAD_STARTS], float *table, int barrier) {
#pragma unroll
    for (int i = 0; i < THREAD_STARTS; i++)
        if (const int column = i * WARPGROUP + (int)threadIdx.x % WARPGROUP; column < WIDTH)
            table[column] = starts[i];
    barrier_sync(barrier, WARPGROUP);
}

DEVICE int first_row_of(int consumer) { return consumer / TURNS * SUBTILES * GEMM_SUBTILE_ROWS; }
DEVICE int first_item_of(const gemm_args &args, int consumer) {
    return block_number(args) + consumer % TURNS * gridDim.x;
}

DEVICE void produce_images(const gemm_args &args, int consumer) {
    image_ring images = stores::images(consumer);
#pragma unroll 1
    for (int number = first_item_of(args, consumer); number < args.tiles; number += TURNS * gridDim.x)
#pragma unroll 1
        for (int subtile = 0; subtile < SUBTILES; subtile++)
            images.fill(args, args.rows, item::of(args, number, TILE_ROWS, WIDTH),
                        first_row_of(consumer) + subtile * GEMM_SUBTILE_ROWS);
}

/* An item's place among its sample's row tiles, of which a consumer takes every `step`-th. A pair's last tile
 * may belong to no sample. */
struct sample_place {
    int sample, tile, step;

    DEVICE sample_place of(const gemm_args &args, const item &self) {
        int32_t sample = self.row / TILE_ROWS;
        const int tile = take_digit(sample, args.sample_tiles);
        return {sample, tile, TURNS * (int)quotient(gridDim.x, args.kinds)};
    }

    METHOD bool begins(const gemm_args &args) const { return sample < args.samples && tile < step; }
    METHOD bool ends(const gemm_args &args) const {
        return sample < args.samples && tile + step >= args.sample_tiles.value;
    }
};

DEVICE void consume(const gemm_args &args) {
    const int consumer = consumer_number(), first_row = first_row_of(consumer);
    storer out = stores::begin(args, item::of(args, block_number(args), TILE_ROWS, WIDTH), consumer);
    float *table = (float *)(resident_memory() + STARTS_AT) + consumer * WIDTH;
    if (EDIT != 0)
        fill_edits(args, (edit_entry *)(resident_memory() + EDITS_AT));
    if (PROLOGUE_IMAGES > 0)
        fill_map_table(args, CONSUMER_THREADS);
    const uint32_t edits = EDIT != 0 ? after_barrier(shared_address(resident_memory()) + EDITS_AT) : 0;
    turn<TURNS> own = {consumer};
    ring next;
    next.skip(consumer % TURNS * args.stages);
#pragma unroll 1
    for (int number = first_item_of(args, consumer); number < args.tiles * args.splits;
         number += TURNS * gridDim.x) {
        const item self = item::of(args, number, TILE_ROWS, WIDTH);
        float starts[THREAD_STARTS];
        fetch_starts(args, self, starts);
        const int first_stage = PARTIALS ? self.first_stage : 0;
        const auto places_of = [&](uint32_t stage, int count) {
            const int entry =
                self.group * EDIT_CHANNELS + (WEIGHT ? self.row + first_row : (first_stage + count) * LINE);
            return stage_places{stage + first_row * GEMM_LINE_BYTES, right_of(stage, count),
                                edits + entry * (int)sizeof(edit_entry), &args.edit};
        };
        if (const sample_place at = sample_place::of(args, self); BY_SAMPLE && at.begins(args))
            out.late.begin(args, self, at.sample, out.barrier);
        tile_sums<SUBTILES> sums;
        own.take(); /* or it could wait for a stage a whole round too early, and get an old one */
        const auto mapped = [&](const ring &stage, int count) {
#pragma unroll
            for (int row = first_row, subtile = 0; subtile < SUBTILES; subtile++, row += GEMM_SUBTILE_ROWS)
                map_subtile(args, stage.memory() + row * GEMM_LINE_BYTES, SECOND_AT, self.row + row,
                            count * LINE, self.column == 0);
            fence_async_proxy();
            barrier_sync(out.barrier, WARPGROUP);
            return places_of(shared_address(stage.memory()), count);
        };
        if constexpr (PROLOGUE_IMAGES > 0)
            sums.add_mapped_stages<left, right>(next, args.stages, mapped, [&] { own.pass(); });
        else
            sums.add_stages<left, right>(next, self.end_stage - self.first_stage, places_of,
                                         [&] { own.pass(); });
        next.skip((TURNS - 1) * args.stages);
        if constexpr (PARTIALS) {
            sums.leave(args, number, first_row);
            continue;
        }
        sums.make_exact<THREADS_TRANSPOSE<left>>([&](float sum, int row, int column) {
            return exact_sum(args, sum, self.group, self.row + first_row + row, self.column + column);
        });
        if (EPILOGUE)
            share_starts(starts, table, out.barrier);
#pragma unroll
        for (int subtile = 0; subtile < SUBTILES; subtile++)
            out.store<THREADS_TRANSPOSE<left>>(
                args, args.rows, sums.at[subtile], self, first_row + subtile * GEMM_SUBTILE_ROWS,
                [&](float sum, int column) { return EPILOGUE ? sum + table[column] : sum; });
        if (const sample_place at = sample_place::of(args, self); BY_SAMPLE && at.ends(args))
            out.leave_sums(args, self, at.sample, at.tile % at.step * (CONSUMERS / TURNS) + consumer / TURNS);
    }
    out.end(args, item::of(args, after_barrier(block_number(args)), TILE_ROWS, WIDTH), consumer, CONSUMERS);
}

#if IN_PAIRS
#define CLUSTERS CLUSTERS_OF_TWO
#else
#define CLUSTERS
#endif

extern "C" __global__ void CLUSTERS __launch_bounds__(CONSUMER_THREADS + PRODUCER_THREADS, 1)
    gemm_product(const __grid_constant__ gemm_args args) {
    if (USE_WGMMA && threadIdx.x == CONSUMER_THREADS) {
        prefetch_map(args.a);
        prefetch_map(args.b);
        if (!PARTIALS && ENGINE_STORES)
            prefetch_map(args.d);
    }
    turn<TURNS>::start();
    stores::start();
    const bool produces =
        ring_start(USE_WGMMA ? 1 : PRODUCER_THREADS, CONSUMER_THREADS / TURNS / WARP * WARP_ARRIVALS);
    if (IN_PAIRS)
        share_phases();
    if constexpr (USE_WGMMA && REPACKED && A_SPATIAL == 0 && !PARTIALS)
        if (produces && producer_warp() == 1 && is_elected())
            prefetch_stages(args);
    join_stream();
    if (produces) {
        become_producer();
        const int warp = producer_warp();
        if (!USE_WGMMA || (warp == 0 && is_elected()))
            produce(args);
        else if (IMAGES > 0 && within(warp - 1, CONSUMERS) && is_elected())
            produce_images(args, warp - 1);
    } else {
        become_consumer();
        consume(args);
    }
}
