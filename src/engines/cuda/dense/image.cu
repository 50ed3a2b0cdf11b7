/* The forward pass or the input's gradient on tensor cores. It overwrites the result, or adds to it.
 *
 * A block takes one tile of out channels and every splits-th tile of pixels, whose sums it keeps in
 * registers. A tile needs one stage of the ring (device/ring.cuh) for each depth tap and chunk of in
 * channels: a box of the operand, read in place with its halo, and that stage's packed weights. If all the
 * block's weights fit in shared memory they are RESIDENT instead, and if they are few, the block PACKS them
 * itself. image_taps.cuh tells what is multiplied. With two TURNS, the consumers multiply a tile's last stage
 * one after the other, so that each stores while the other multiplies. */
#include "engines/cuda/dense/image_exact.cuh"
#include "engines/cuda/dense/image_late.cuh"
#include "engines/cuda/dense/image_walk.cuh"
#include "engines/cuda/dense/image_weights.cuh"
#include "engines/cuda/device/turn.cuh"

static_assert(TURNS == 1 || (CONSUMERS == TURNS && !THIN));

/* They have landed once the barrier `full` has completed its phase. */
DEVICE void copy_weights(char *to, const tile_walk &walk, int stage, int bytes, uint32_t full, int thread) {
    const char *from =
        (const char *)walk.args.packed +
        ((int64_t)walk.weight_tile * STAGE_TAPS_D * walk.args.chunks * TAP_PARTS + stage) * WEIGHT_BYTES;
    if constexpr (USE_WGMMA) {
        if (thread == 0)
            copy_bulk(shared_address(to), from, bytes, full);
    } else {
#pragma unroll 4
        for (int offset = thread * 16; offset < bytes; offset += PRODUCER_THREADS * 16)
            copy_async<16>(shared_address(to) + offset, from + offset, true);
    }
}

/* The block's stages. A stage is its box, then its weights. */
struct stage_cursor {
    typedef loader_of<x_box, PRODUCER_THREADS>::type loader;
    static constexpr bool EDITED = loader::EDITED;

    tile_walk walk;
    int chunk; /* once the tile has no taps left, its slice */

    METHOD bool has_slices() const { return TILE_SLICES > 0 && walk.stores(); }
    METHOD bool is_slice() const { return TILE_SLICES > 0 && walk.taps == 0; }
    METHOD bool done() const { return walk.done(); }

    METHOD void find_tile() {
        while (!done() && walk.taps == 0 && !has_slices())
            walk.advance();
    }

    METHOD void advance() {
        const bool was_slice = is_slice();
        if (++chunk < (was_slice ? TILE_SLICES : walk.chunks))
            return;
        chunk = 0;
        walk.taps &= walk.taps - 1;
        if (walk.taps == 0 && (was_slice || !has_slices())) {
            walk.advance();
            find_tile();
        }
    }

    METHOD loader box() const {
        const dense_image_args &args = walk.args;
        const int first_tap = STACKED ? stacked_tap(0) : (THIN && BACKWARD ? TAPS_D - 1 : walk.tap());
        const int part = BACKWARD ? TAP_PARTS - 1 - chunk % TAP_PARTS : chunk % TAP_PARTS;
        return {args.in,
                {walk.out.sample, walk.in_channel + chunk / TAP_PARTS * X_CHANNELS, walk.in_channel_end,
                 plane_of_tap(args, walk.out.plane, first_tap), args.in_row + walk.out.row * rows_axis::DOWN,
                 args.in_column + walk.out.column * columns_axis::DOWN + part * PART_TAPS * DILATION_W -
                     X_PHASE}};
    }

    METHOD void copy(char *stage, uint32_t full, int thread) const {
        if (is_slice())
            return copy_slice(walk.args, walk.out, chunk, stage, thread);
        if (!RESIDENT)
            copy_weights(stage + X_BYTES, walk, walk.weight_stage(chunk), WEIGHT_BYTES, full, thread);
        box().copy(stage, thread);
    }

    METHOD void edit(char *stage, int thread) const {
        if (!is_slice())
            box().edit(stage, thread);
    }
};

DEVICE void produce(const dense_image_args &args) {
    stage_cursor first = {tile_walk(args), 0};
    first.find_tile();
    if (RESIDENT && !PACKS && !first.done())
        copy_weights(resident_memory(), first.walk, 0, BLOCK_WEIGHT_BYTES, ring().full(),
                     threadIdx.x - CONSUMER_THREADS);
    ring_fill(first);
}

/* By the consumers, who would otherwise wait for the first box. */
DEVICE void pack_weights(const dense_image_args &args) {
    constexpr int VECTORS = BLOCK_WEIGHT_BYTES / sizeof(weight_vector);
    const uint32_t first = blockIdx.x % (args.bundles * args.channel_tiles) * VECTORS;
#pragma unroll 1
    for (int vector = threadIdx.x; vector < VECTORS; vector += CONSUMER_THREADS)
        ((weight_vector *)resident_memory())[vector] = vector_source::of(args, first + vector).load(args);
    barrier_sync(1, CONSUMER_THREADS);
}

DEVICE void consume(const dense_image_args &args) {
    if (PACKS)
        pack_weights(args);
    consumer self;
    late_steps late;
    ring at;
    turn<TURNS> own = {(int)threadIdx.x / WARPGROUP};
    for (tile_walk walk(args); !walk.done(); walk.advance()) {
        start_sums(self, args, walk.out);
        for (; walk.taps != 0; walk.taps &= walk.taps - 1) {
#pragma unroll 1
            for (int chunk = 0; chunk < walk.chunks; chunk++) {
                const char *stage = at.acquire();
                const char *weights =
                    RESIDENT ? resident_memory() + walk.weight_stage(chunk) * WEIGHT_BYTES : stage + X_BYTES;
                const bool is_last = walk.is_last_stage(chunk);
                if (is_last)
                    own.take();
                self.multiply(stage, weights, [&] {
                    if (is_last)
                        own.pass();
                });
                at.release();
            }
        }
        if (!walk.stores())
            continue;
        if (has_suspect_sums(self))
            make_sums_exact(self, args, walk.out);
        if (NORM_SUMS && walk.begins_sums())
            late.begin(args, walk.out);
        if (LATE)
            late.apply(self, args, walk.out, at);
        store_sums(self, args, walk.out);
        if (NORM_SUMS && walk.ends_sums())
            late.leave(args, walk.out, (int)(walk.summed_index() % args.splits));
    }
}

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + PRODUCER_THREADS, 1)
    dense_image(const __grid_constant__ dense_image_args args) {
    turn<TURNS>::start();
    const bool produces = ring_start(FILLERS<stage_cursor>);
    join_stream();
    if (produces) {
        become_producer();
        produce(args);
    } else {
        become_consumer();
        consume(args);
    }
}
