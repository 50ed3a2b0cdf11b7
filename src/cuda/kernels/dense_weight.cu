/* The weight gradient on tensor cores: each block overwrites one partial tile, which dense_weight_sum.cu adds
 * up.
 *
 * A block keeps its tile of weights in registers (dense_weight_split.cuh) and walks through its share of the
 * tiles of pixels. Each is read once, in place, and serves all the block's taps. The last PRODUCERS
 * warpgroups fill a ring of STAGES pairs of boxes (dense_weight_tiles.cuh, tile_load.cuh); the first
 * CONSUMERS warpgroups multiply them (dense_weight_multiply.cuh). Two barriers a stage tell that it is full,
 * and that it is free. */
#include "dense_weight_multiply.cuh"

constexpr int CONSUMER_THREADS = CONSUMERS * 128, PRODUCER_THREADS = PRODUCERS * 128;
constexpr int BARRIER_BYTES = 8;

/* Tiles whose copies are still under way when a producer hands over an earlier one. */
constexpr int LAG = STAGES - 2;

/* The tensor cores round each addition towards zero, by 2^-24 of the sum or so. Moving the sums to memory
 * after this many products keeps that bias near 1e-4 however many pixels there are. */
constexpr int ROUND_STEPS = 4096, ROUND_TILES = ceil_div(ROUND_STEPS, STEPS);

static_assert(CONSUMERS * ROW_TILES * 64 >= MATRIX_ROWS, "the consumers hold every row");
static_assert(STAGE_BYTES % 1024 == 0, "the swizzle repeats every 1024 bytes");

/* A position in the ring of stages. */
struct ring {
    int stage = 0;
    uint32_t parity = 0;

    METHOD char *y() const { return dynamic_shared() + stage * STAGE_BYTES; }
    METHOD char *x() const { return y() + Y_BYTES; }
    METHOD uint32_t full() const {
        return shared_address(dynamic_shared() + STAGES * STAGE_BYTES) + 2 * stage * BARRIER_BYTES;
    }
    METHOD uint32_t free() const { return full() + BARRIER_BYTES; }

    METHOD void advance() {
        if (++stage == STAGES) {
            stage = 0;
            parity ^= 1;
        }
    }
};

DEVICE void wait_for(uint32_t barrier, uint32_t parity) {
    while (!phase_completed(barrier, parity)) {
    }
}

DEVICE void arrive_as_warp(uint32_t barrier) {
    __syncwarp();
    if (threadIdx.x % WARP == 0)
        phase_arrive(barrier);
}

/* A block's tile of weights, and its pixel tiles: first, first + step, ... */
struct share {
    box_corner x, y; /* of the sample's first tile */
    uint32_t first, step, count;
};

DEVICE share share_of_block(const dense_weight_args &args, const weight_split &split) {
    uint32_t rest = blockIdx.x;
    const auto digit = [&](uint32_t base) {
        const uint32_t value = rest % base;
        rest /= base;
        return (int)value;
    };
    share mine = {};
    mine.x.column = args.x_column + digit(TAP_GROUPS_W) * BLOCK_W * DILATION_W - X_PHASE;
    mine.x.row = args.x_row + digit(TAP_GROUPS_H) * BLOCK_H * DILATION_H;
    mine.x.plane = args.x_plane + digit(TAP_GROUPS_D) * BLOCK_D * DILATION_D;
    mine.y.row = args.y_row;
    const int x_tile = digit(split.x_tiles), y_tile = digit(split.y_tiles), bundle = digit(args.bundles);
    mine.x.channel = bundle * split.x_channels + x_tile * TILE_C;
    mine.y.channel = bundle * split.y_channels + y_tile * TILE_K;
    mine.x.channel_end = lesser<int>((bundle + 1) * split.x_channels, args.x.channels);
    mine.y.channel_end = lesser<int>((bundle + 1) * split.y_channels, args.y.channels);
    mine.x.sample = digit(split.results);
    mine.first = rest;
    mine.step = split.splits;
    const uint32_t tiles = split.samples * args.plane_tiles * args.row_tiles * args.column_tiles;
    mine.count = (tiles + mine.step - 1 - mine.first) / mine.step;
    return mine;
}

struct tile_loaders {
    box_loader<x_box, PRODUCER_THREADS> x;
    box_loader<y_box, PRODUCER_THREADS> y;
};

/* For the block's i-th tile of pixels. */
DEVICE tile_loaders loaders_of(const dense_weight_args &args, const share &mine, uint32_t i) {
    const uint32_t tile = mine.first + i * mine.step;
    const uint32_t band = tile / args.column_tiles, slab = band / args.row_tiles,
                   sample = slab / args.plane_tiles;
    const uint32_t row_tile = band - slab * args.row_tiles;
    const int plane = slab - sample * args.plane_tiles;
    const int row = row_tile / TILE_ROW_STEP * TILE_ROW_STEP * TILE_H + row_tile % TILE_ROW_STEP;
    const int column = (tile - band * args.column_tiles) * TILE_W;

    box_corner x = mine.x, y = mine.y;
    x.sample += sample;
    if (args.chosen_samples)
        x.sample = args.chosen_samples[1 + x.sample];
    y.sample = x.sample;
    x.plane += plane * args.plane_stride;
    y.plane += plane;
    x.row += row * STRIDE_H;
    y.row += row;
    x.column += column * STRIDE_W;
    y.column += column;
    return {{args.x, x}, {args.y, y}};
}

DEVICE void produce(const dense_weight_args &args, const share &mine) {
    const int thread = threadIdx.x - CONSUMER_THREADS;
    ring filling, landing;
#pragma unroll 1
    for (uint32_t i = 0; i < mine.count + LAG; i++) {
        if (i < mine.count) {
            wait_for(filling.free(), filling.parity ^ 1);
            const tile_loaders next = loaders_of(args, mine, i);
            next.y.copy(filling.y(), thread);
            next.x.copy(filling.x(), thread);
            filling.advance();
        }
        copies_commit();
        if ((int)i < LAG)
            continue;
        copies_wait<LAG>();
        const tile_loaders landed = loaders_of(args, mine, i - LAG);
        landed.y.edit(landing.y(), thread);
        landed.x.edit(landing.x(), thread);
        arrive_as_warp(landing.full());
        landing.advance();
    }
}

DEVICE void consume(const dense_weight_args &args, const share &mine) {
    consumer self(threadIdx.x);
    float *partial = args.partials + (int64_t)blockIdx.x * PARTIAL_FLOATS;
    ring at;
    uint32_t done = 0;
    do {
        const uint32_t round_end = lesser<uint32_t>(done + ROUND_TILES, mine.count);
        self.clear();
#pragma unroll 1
        for (; done < round_end; done++) {
            wait_for(at.full(), at.parity);
            self.multiply(at.x(), at.y());
            arrive_as_warp(at.free());
            at.advance();
        }
        if (done > ROUND_TILES)
            self.store<true>(partial);
        else
            self.store<false>(partial);
    } while (done < mine.count);
}

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + PRODUCER_THREADS, 1)
    dense_weight(const __grid_constant__ dense_weight_args args) {
    const weight_split split = split_weights(args);
    if (blockIdx.x >= split.tiles * split.results * split.splits)
        return;
    if (threadIdx.x < STAGES) {
        const ring at = {(int)threadIdx.x};
        phase_init(at.full(), PRODUCER_THREADS / WARP);
        phase_init(at.free(), CONSUMER_THREADS / WARP);
    }
    __syncthreads();

    /* The shuffle tells the compiler that a warp takes one side. */
    if (__shfl_sync(ALL_LANES, threadIdx.x, 0) >= CONSUMER_THREADS) {
        if constexpr (PRODUCER_REGISTERS > 0)
            registers_shrink<PRODUCER_REGISTERS>();
        produce(args, share_of_block(args, split));
    } else {
        if constexpr (PRODUCER_REGISTERS > 0)
            registers_grow<CONSUMER_REGISTERS>();
        consume(args, share_of_block(args, split));
    }
}
