/* How a consumer of dense_image.cu starts a tile's sums, and writes them straight from its registers.
 *
 * A thread's sums make runs along the result's contiguous axis: 2 * RUN_BLOCKS channels, or two pixels with
 * all their phases. A run is stored OUT_VECTOR elements at a time, and its warp's runs fill whole sectors. */
#pragma once

#include "dense_image_multiply.cuh"

typedef stored_t<OUT_TYPE> out_element;

/* Where a tile starts; its row and column count in q. */
struct out_corner {
    int sample, channel, channel_end, plane, row, column;
};

DEVICE void start_sums(consumer &self, const dense_image_args &args, const out_corner &corner) {
#pragma unroll
    for (int i = 0; i < TILE_K / 4; i++) {
        const int channel =
            corner.channel + channel_of_column(i / 2 * 8 + i % 2) + threadIdx.x % 4 * 2 * RUN_BLOCKS;
        const float bias =
            HAS_BIAS && channel < corner.channel_end ? load<TYPE>(args.bias, channel * args.bias_stride) : 0;
#pragma unroll
        for (int j = 0; j < ROW_TILES * PHASES * 2; j++)
            self.sums[j / (2 * PHASES)][j / 2 % PHASES * PHASE_SUMS + i / 2 * 4 + j % 2 * 2 + i % 2] = bias;
    }
}

template <int COUNT> DEVICE void store_vector(out_element *to, float *values) {
    if constexpr (ACCUMULATE) {
        const auto old = *(const packet<out_element, COUNT> *)to;
#pragma unroll
        for (int e = 0; e < COUNT; e++)
            values[e] += widen<OUT_TYPE>(old.at[e]);
    }
    constexpr int WORDS = COUNT * sizeof(out_element) / 4;
    if constexpr (WORDS > 1) {
        uint32_t words[WORDS];
#pragma unroll
        for (int w = 0; w < WORDS; w++)
            words[w] = OUT_TYPE == FLOAT32 ? __float_as_uint(values[w])
                                           : pack<OUT_TYPE>(values[2 * w], values[2 * w + 1]);
        store_global_words(to, words);
    } else {
        store_packed<OUT_TYPE, COUNT>(to, values);
    }
}

/* Stores those of a run's LENGTH values that are below `room`. */
template <int LENGTH>
DEVICE void store_run(out_element *to, int64_t stride, float (&values)[LENGTH], int room) {
    static_assert(LENGTH % OUT_VECTOR == 0, "whole vectors");
#pragma unroll
    for (int first = 0; first < LENGTH; first += OUT_VECTOR)
        if (first < room)
            store_vector<OUT_VECTOR>(to + (OUT_VECTOR > 1 ? first : first * stride), values + first);
}

/* One row of a segment: `sums` are its phases along the width, and `to` is its first channel at column 0. */
DEVICE void store_segment(const float *sums, out_element *to, const dense_image_args &args, int first_q,
                          int channels) {
    constexpr int UP = columns_axis::UP;
    const int g = threadIdx.x % WARP / 4, own_channel = threadIdx.x % 4 * 2 * RUN_BLOCKS;
    const int column = (first_q + pixel_of_row(g, 0)) * UP;
    to += own_channel * args.out.channel_stride + column * args.out.column_stride;
    channels -= own_channel;
    if constexpr (OUT_CHANNELS_LAST) {
#pragma unroll
        for (int pixel = 0; pixel < 2 * UP; pixel++) {
            const int half = pixel / UP, phase = pixel % UP, further = pixel_of_row(0, half) * UP + phase;
#pragma unroll
            for (int block = 0; block < TILE_K / 8; block += RUN_BLOCKS) {
                float run[2 * RUN_BLOCKS];
#pragma unroll
                for (int e = 0; e < 2 * RUN_BLOCKS; e++)
                    run[e] = sums[phase * PHASE_SUMS + (block + e / 2) * 4 + half * 2 + e % 2];
                store_run(to + further * args.out.column_stride +
                              block * 8 * (OUT_VECTOR > 1 ? 1 : args.out.channel_stride),
                          args.out.channel_stride, run,
                          column + further < args.out_columns ? channels - block * 8 : 0);
            }
        }
    } else {
#pragma unroll
        for (int i = 0; i < TILE_K / 4; i++) {
            const int channel = i / 2 * 8 + i % 2;
            float run[2 * UP];
#pragma unroll
            for (int e = 0; e < 2 * UP; e++)
                run[e] = sums[e % UP * PHASE_SUMS + i / 2 * 4 + e / UP * 2 + i % 2];
            store_run(to + channel * args.out.channel_stride, args.out.column_stride, run,
                      channel < channels ? args.out_columns - column : 0);
        }
    }
}

DEVICE void store_sums(const consumer &self, const dense_image_args &args, const out_corner &corner) {
    const warp_place place;
    out_element *plane = (out_element *)args.out.data + corner.sample * args.out.sample_stride +
                         corner.channel * args.out.channel_stride + corner.plane * args.out.plane_stride;
#pragma unroll
    for (int i = 0; i < ROW_TILES * rows_axis::UP; i++) {
        const int tile = i / rows_axis::UP, phase = i % rows_axis::UP;
        const int row =
            (corner.row + (place.row + tile / WARP_SEGMENTS) * TILE_ROW_STEP) * rows_axis::UP + phase;
        if (row < args.out_rows)
            store_segment(&self.sums[tile][phase * columns_axis::UP * PHASE_SUMS],
                          plane + row * args.out.row_stride, args,
                          corner.column + place.column + tile % WARP_SEGMENTS * SEGMENT,
                          corner.channel_end - corner.channel);
    }
}
