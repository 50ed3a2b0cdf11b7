/* The late steps (device/late.cuh), on a warp's sums of a tile while they lie in registers.
 *
 * A thread has OWN_PIXELS pixels of OWN_CHANNELS channels, and SHARERS lanes have the same channels. Those
 * add up their sums after each tile, so that each keeps only every SHARERS-th channel's. A warp leaves one
 * part. */
#pragma once

#include "engines/cuda/dense/image_slices.cuh"

constexpr bool LATE = ELEMENTWISE || NORM_SUMS;
constexpr int SHARERS = WARP / 4, OWN_CHANNELS = TILE_K / 4, KEPT_CHANNELS = ceil_div(OWN_CHANNELS, SHARERS);
constexpr int ROW_PIXELS = 2 * UP,
              OWN_PIXELS = ROW_TILES * rows_axis::UP * ROW_PIXELS; /* of a segment's row; all */

/* The images are read in the vectors of the store. */
constexpr int VECTOR_CHANNELS = OUT_CHANNELS_LAST ? OUT_VECTOR : 1,
              VECTOR_PIXELS = OUT_VECTOR / VECTOR_CHANNELS;

static_assert(!LATE || (PIXEL_CHANNELS == 0 && !ACCUMULATE));

DEVICE int sharer() { return threadIdx.x % WARP / 4; }
DEVICE int from_sharer(int number) { return number * 4 + (int)threadIdx.x % 4; }
DEVICE int own_channel(int i) { return content_of_column(0, i / 2 * 8 + i % 2, threadIdx.x % 4).channel; }

DEVICE float &sum_at(consumer &self, int i, int pixel) {
    const int line = pixel / ROW_PIXELS, phase = line % rows_axis::UP * UP + pixel % UP;
    return self.sums[line / rows_axis::UP][phase * PHASE_SUMS + i / 2 * 4 + pixel / UP % 2 * 2 + i % 2];
}

/* Where a thread's pixel lies from its first one on, in a slice. */
DEVICE constexpr int row_of_pixel(int pixel) {
    const int line = pixel / ROW_PIXELS;
    return line / rows_axis::UP / WARP_SEGMENTS * rows_axis::UP + line % rows_axis::UP;
}

DEVICE constexpr int column_of_pixel(int pixel) {
    const int segment = pixel / ROW_PIXELS / rows_axis::UP % WARP_SEGMENTS;
    return segment * SEGMENT_COLUMNS + pixel_of_row(0, pixel / UP % 2) * UP + pixel % UP;
}

/* A warp's part of a tile. */
struct warp_tile {
    int rows, columns; /* of the result, that are left */

    DEVICE warp_tile of(const dense_image_args &args, const out_corner &corner) {
        const warp_place place;
        return {args.out_rows - (corner.row + place.row * TILE_ROW_STEP) * rows_axis::UP,
                args.out_columns - (corner.column + place.column) * UP};
    }

    METHOD bool has_pixel(int pixel) const {
        return row_in_result(row_of_pixel(pixel)) < rows &&
               column_of_pixel(pixel) < columns - pixel_of_row(sharer(), 0) * UP;
    }

    METHOD int pixels() const {
        int total = 0;
#pragma unroll
        for (int row = 0; row < WARP_ROWS * rows_axis::UP; row++)
            total += row_in_result(row) < rows;
        return total * lesser(greater(columns, 0), WARP_SEGMENTS * SEGMENT_COLUMNS);
    }
};

/* Reads an image from the ring, through a thread's channels in order. */
struct image_reader {
    static constexpr int CHANNELS = OWN_CHANNELS / SLICES; /* of a thread, in a slice */

    ring &slices;
    const char *first;
    fetched<OUT_TYPE, OUT_VECTOR> vectors[OWN_PIXELS / VECTOR_PIXELS];

    METHOD void begin(int i) {
        if (i % CHANNELS == 0) {
            const warp_place place;
            first = slices.acquire() + place_in_slice(own_channel(0), place.row * rows_axis::UP,
                                                      (place.column + pixel_of_row(sharer(), 0)) * UP);
        }
        const int channel = channel_of_column(i % CHANNELS / 2 * 8 + i % 2);
#pragma unroll
        for (int pixel = 0; i % VECTOR_CHANNELS == 0 && pixel < OWN_PIXELS; pixel += VECTOR_PIXELS)
            vectors[pixel / VECTOR_PIXELS] = fetched<OUT_TYPE, OUT_VECTOR>::from(
                first + place_in_slice(channel, row_of_pixel(pixel), column_of_pixel(pixel)), 0);
        if (i % CHANNELS < CHANNELS - 1)
            return;
        if constexpr (USE_WGMMA && !RESIDENT) /* the copy engine will put weights there */
            fence_async_proxy();
        slices.release();
    }

    METHOD float at(int i, int pixel) const {
        return vectors[pixel / VECTOR_PIXELS][i % VECTOR_CHANNELS + pixel % VECTOR_PIXELS];
    }
};

/* Each sum becomes step(sum, the image's value). */
template <class Step> DEVICE void combine(consumer &self, ring &slices, Step step) {
    image_reader image = {slices};
#pragma unroll
    for (int i = 0; i < OWN_CHANNELS; i++) {
        image.begin(i);
#pragma unroll
        for (int pixel = 0; pixel < OWN_PIXELS; pixel++)
            sum_at(self, i, pixel) = step(sum_at(self, i, pixel), image.at(i, pixel));
    }
}

DEVICE void round_sums(consumer &self) {
#pragma unroll
    for (int i = 0; OUT_TYPE != FLOAT32 && i < ROW_TILES * SEGMENT_SUMS; i += 2) {
        float *two = &self.sums[i / SEGMENT_SUMS][i % SEGMENT_SUMS];
        const uint32_t word = pack<OUT_TYPE>(two[0], two[1]);
        two[0] = unpack_low<OUT_TYPE>(word);
        two[1] = unpack_high<OUT_TYPE>(word);
    }
}

/* Gives each sharer the total of the terms with its own number. */
DEVICE float add_sharers(float (&terms)[SHARERS]) {
#pragma unroll
    for (int half = SHARERS / 2; half > 0; half /= 2) {
        const bool upper = sharer() & half;
#pragma unroll
        for (int i = 0; i < half; i++)
            terms[i] = (upper ? terms[i + half] : terms[i]) +
                       __shfl_xor_sync(ALL_LANES, upper ? terms[i] : terms[i + half], 4 * half);
    }
    return terms[0];
}

struct late_steps {
    channel_sums kept[KEPT_CHANNELS];
    norm_factors factors[KEPT_CHANNELS];
    float count = 0;

    DEVICE int kept_channel(int k) { return own_channel(k * SHARERS + sharer()); }

    METHOD void begin(const dense_image_args &args, const out_corner &corner) {
        count = 0;
#pragma unroll
        for (int k = 0; k < KEPT_CHANNELS; k++) {
            kept[k] = {};
            if (GRADIENT_SUMS)
                factors[k] =
                    norm_factors::of(args.late, corner.sample,
                                     lesser(corner.channel + kept_channel(k), corner.channel_end - 1));
        }
    }

    /* Of a thread's channel i. The first one is the warp's first value. */
    METHOD float centre_of(consumer &self, int i) {
        channel_sums &keeper = kept[i / SHARERS];
        const float centre = __shfl_sync(ALL_LANES, count > 0 ? keeper.centre : sum_at(self, i, 0),
                                         from_sharer(count > 0 ? i % SHARERS : 0));
        keeper.centre = sharer() == i % SHARERS ? centre : keeper.centre;
        return centre;
    }

    METHOD void add_terms(consumer &self, const dense_image_args &args, int i, image_reader &inputs,
                          channel_sums &own) const {
        const auto shared = [&](float value) {
            return __shfl_sync(ALL_LANES, value, from_sharer(i % SHARERS));
        };
        const norm_factors &given = factors[i / SHARERS];
        norm_factors mine = {};
        if (GRADIENT_SUMS) {
            inputs.begin(i);
            mine = {shared(given.mean), ACTIVATION ? shared(given.slope) : 0,
                    ACTIVATION ? shared(given.offset) : 0};
        }
#pragma unroll
        for (int pixel = 0; pixel < OWN_PIXELS; pixel++) {
            if (GRADIENT_SUMS)
                own.add_gradient(args.late, mine, sum_at(self, i, pixel), inputs.at(i, pixel));
            else
                own.add_distance(sum_at(self, i, pixel));
        }
    }

    /* For the sharers' k-th channels. What lies outside is first given a value that adds nothing. */
    METHOD void add_sums(consumer &self, const dense_image_args &args, const warp_tile &tile, int k,
                         int pixels, image_reader &inputs) {
        const int first = k * SHARERS, channels = lesser(SHARERS, OWN_CHANNELS - first);
        channel_sums own[SHARERS];
#pragma unroll
        for (int i = 0; STATISTICS && i < channels; i++)
            own[i].centre = centre_of(self, first + i);
        if (pixels < SHARERS * OWN_PIXELS) {
#pragma unroll
            for (int i = 0; i < channels * OWN_PIXELS; i++)
                if (!tile.has_pixel(i % OWN_PIXELS))
                    sum_at(self, first + i / OWN_PIXELS, i % OWN_PIXELS) = own[i / OWN_PIXELS].centre;
        }
        float firsts[SHARERS] = {}, seconds[SHARERS] = {};
#pragma unroll
        for (int i = 0; i < channels; i++) {
            add_terms(self, args, first + i, inputs, own[i]);
            firsts[i] = own[i].first;
            seconds[i] = own[i].second;
        }
        const channel_sums totals = {add_sharers(firsts), add_sharers(seconds)};
        if (STATISTICS && pixels > 0)
            kept[k].add_distances<OUT_TYPE>(totals, count + (float)pixels);
        if (GRADIENT_SUMS)
            kept[k].add(totals);
    }

    /* All consumers call it. */
    METHOD void apply(consumer &self, const dense_image_args &args, const out_corner &corner, ring &slices) {
        if (RESIDUAL) {
            round_sums(self);
            combine(self, slices, [](float sum, float residual) { return sum + residual; });
        }
        if (RELU_GRADIENT)
            combine(self, slices, [](float sum, float output) { return before_relu(sum, output); });
        if (!NORM_SUMS)
            return;
        round_sums(self);
        const warp_tile tile = warp_tile::of(args, corner);
        const int pixels = tile.pixels();
        image_reader inputs = {slices};
#pragma unroll
        for (int k = 0; k < KEPT_CHANNELS; k++)
            add_sums(self, args, tile, k, pixels, inputs);
        count += (float)pixels;
    }

    METHOD void leave(const dense_image_args &args, const out_corner &corner, int block) const {
#pragma unroll
        for (int k = 0; k < KEPT_CHANNELS; k++) {
            const int channel = corner.channel + kept_channel(k);
            if (k * SHARERS + sharer() < OWN_CHANNELS && channel < corner.channel_end)
                part_of(args.late, corner.sample, channel,
                        block * (CONSUMER_THREADS / WARP) + threadIdx.x / WARP) =
                    count > 0 ? float4{kept[k].first, kept[k].second, kept[k].centre, count} : float4{};
        }
    }
};
