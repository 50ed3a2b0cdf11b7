/* Both gradients of a pointwise, channels-last layer of 16 bits, from one reading of y's.
 *
 * It is product.cu's weight gradient with PARTIALS, whose tile has all of y's channels, and whose block has
 * one item. A further consumer multiplies each stage's A, untransposed, with the resident filters, and stores
 * those pixels' gradient. With a prologue, the others first map the channels that each multiplies. */
#include "engines/cuda/gemm/store.cuh"

constexpr int WEIGHT_CONSUMERS = CONSUMERS - 1, TILE_ROWS = WEIGHT_CONSUMERS * SUBTILES * GEMM_SUBTILE_ROWS;
typedef operand<true, TILE_ROWS> y_by_channel;
typedef operand<false, GEMM_SUBTILE_ROWS> y_by_pixel; /* each box of the same */
typedef operand<true, WIDTH> right;                   /* x, and the filters */

constexpr int FILTER_BYTES = RESIDENT_STAGES * right::BYTES;
typedef storers<FILTER_BYTES, 1> stores;
constexpr int PIXEL_REGISTERS = /* what the others leave */
    WEIGHT_CONSUMERS > 1 ? 512 - PRODUCER_REGISTERS - 2 * CONSUMER_REGISTERS : CONSUMER_REGISTERS;

constexpr int SECOND_AT = y_by_channel::BYTES + right::BYTES,
              SECOND_BYTES = PROLOGUE_IMAGES > 1 ? y_by_channel::BYTES : 0;

static_assert(LINE == GEMM_SUBTILE_ROWS && STAGE_BYTES == SECOND_AT + SECOND_BYTES);
static_assert(RESIDENT_BYTES >= stores::END);

DEVICE uint32_t filters_at(int box) { return shared_address(resident_memory()) + box * right::BYTES; }

/* The barrier that tells that a stage has been mapped. These follow the prologue's table. */
DEVICE uint32_t mapped(int stage) {
    return shared_address(map_table() + MAP_FACTORS * EDIT_CHANNELS) + stage * BARRIER_BYTES;
}

DEVICE void wait_until_mapped(const ring &stage) {
    while (PROLOGUE_IMAGES > 0 && !phase_completed(mapped(stage.stage), stage.parity)) {
    }
}

DEVICE void produce(const gemm_args &args, const item &self) {
    ring next;
#pragma unroll 1
    for (int box = 0; box < RESIDENT_STAGES; box++)
        right::load(args, args.filters, filters_at(box), next.full(), self.group, args.columns, self.column,
                    {0, box * LINE});
    int further_bytes = FILTER_BYTES;
#pragma unroll 1
    for (int stage = self.first_stage; stage < self.end_stage; stage++, next.advance(), further_bytes = 0) {
        const uint32_t to = shared_address(next.claim());
        y_by_channel::load(args, args.a, to, next.full(), self.group, args.rows, 0, {0, stage * LINE});
        right::load(args, args.b, to + y_by_channel::BYTES, next.full(), self.group, args.columns,
                    self.column, {0, stage * LINE});
        if (SECOND_BYTES > 0)
            y_by_channel::load(args, args.second, to + SECOND_AT, next.full(), self.group, args.rows, 0,
                               {0, stage * LINE});
        phase_arrive_after_loads(next.full(), STAGE_BYTES + further_bytes);
    }
}

DEVICE void sum_weights(const gemm_args &args, const item &self, int first_row) {
    ring next;
    tile_sums<SUBTILES> sums;
    const auto places_of = [&](uint32_t stage, int) {
        return stage_places{stage + first_row * GEMM_LINE_BYTES, stage + y_by_channel::BYTES};
    };
    const auto map = [&](const ring &stage, int count) {
#pragma unroll 1
        for (int channel = first_row; channel < lesser(first_row + SUBTILES * LINE, args.rows.length);
             channel += LINE)
            map_subtile(args, stage.memory() + channel * GEMM_LINE_BYTES, SECOND_AT,
                        (self.first_stage + count) * LINE, channel, self.column == 0);
        fence_async_proxy();
        phase_arrive(mapped(stage.stage));
        wait_until_mapped(stage);
        return places_of(shared_address(stage.memory()), count);
    };
    if constexpr (PROLOGUE_IMAGES > 0) {
        fill_map_table(args, WEIGHT_CONSUMERS * WARPGROUP);
        sums.add_mapped_stages<y_by_channel, right>(next, self.end_stage - self.first_stage, map, [] {});
    } else {
        sums.add_stages<y_by_channel, right>(next, self.end_stage - self.first_stage, places_of, [] {});
    }
    sums.leave(args, blockIdx.x, first_row);
}

DEVICE void produce_images(const gemm_args &args, const item &self) {
    image_ring images = stores::images(0);
#pragma unroll 1
    for (int stage = self.first_stage; stage < self.end_stage; stage++)
        images.fill(args, args.terms, self, stage * LINE);
}

DEVICE void store_pixels(const gemm_args &args, const item &self) {
    storer out = stores::begin(args, self, 0);
    ring next;
#pragma unroll 1
    for (int stage = self.first_stage; stage < self.end_stage; stage++, next.advance()) {
        const uint32_t y = shared_address(next.acquire());
        wait_until_mapped(next);
        tile_sums<1> sums;
        sums.pin_all();
#pragma unroll 1
        for (int box = 0; box * LINE < args.rows.length; box++)
            sums.add<y_by_pixel, right>({y + box * y_by_pixel::BYTES, filters_at(box)});
        products_wait<0>();
        sums.pin_all();
        if (!RELU_OUTPUT_IS_X)
            release_stage(next);
        sums.make_exact<false>([&](float sum, int row, int column) {
            element_index index;
            const bool inside = locate_pixel(args, args.terms, args.columns, self.group, stage * LINE + row,
                                             self.column + column, index);
            return inside && !is_finite(sum)
                       ? (float)exact_image<true>(args.exact, index, source_values{args.prologue})
                       : sum;
        });
        out.store<false>(
            args, args.terms, sums.at[0], self, stage * LINE, [](float sum, int) { return sum; },
            next.memory() + y_by_channel::BYTES);
        if (RELU_OUTPUT_IS_X) /* its last barrier has come after every reading of x */
            release_stage(next);
    }
    out.end(args, self, 0, 1);
}

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + PRODUCER_THREADS, 1)
    gemm_backward(const __grid_constant__ gemm_args args) {
    stores::start();
    if (PROLOGUE_IMAGES > 0 && threadIdx.x < STAGES)
        phase_init(mapped(threadIdx.x), WEIGHT_CONSUMERS * WARPGROUP);
    const bool produces = ring_start(1, CONSUMER_THREADS / WARP * WARP_ARRIVALS);
    join_stream();
    const item self = item::of(args, blockIdx.x, TILE_ROWS, WIDTH);
    if (produces) {
        become_producer();
        const int warp = producer_warp();
        if (warp == 0 && is_elected())
            produce(args, self);
        else if (IMAGES > 0 && warp == 1 && is_elected())
            produce_images(args, self);
    } else if (const int consumer = consumer_number(); consumer < WEIGHT_CONSUMERS) {
        become_consumer();
        sum_weights(args, self, consumer * SUBTILES * GEMM_SUBTILE_ROWS);
    } else {
        registers_grow<PIXEL_REGISTERS>();
        store_pixels(args, self);
    }
}
