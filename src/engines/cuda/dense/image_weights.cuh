/* The packed weights that image.cu multiplies: [bundle][channel tile][depth tap][chunk][part] stages, each as
 * image_taps.cuh lays it out. Where a product has no weight, it gets zero. */
#pragma once

#include "engines/cuda/dense/image_taps.cuh"
#include "engines/cuda/selection/list.cuh"

typedef packet<uint32_t, 4> weight_vector;
constexpr int VECTOR_WEIGHTS = STEP_CHANNELS / 2;

DEVICE uint32_t part_of(stored_t<TYPE> weight, int part) {
    if (TYPE != FLOAT32)
        return (uint32_t)weight;
    const uint32_t bits = __float_as_uint((float)weight);
    if (!TF32X3)
        return round_to_tf32(bits);
    return part == HIGH ? high_part(bits) : round_to_tf32(low_part(bits, high_part(bits)));
}

/* Where a vector's weights come from. They belong to one filter, and to neighbouring summed indices. */
struct vector_source {
    int64_t offset;    /* of the filter, at the vector's tap unless it is THIN */
    int summed, first; /* the vector's first index, and the filter's first channel in the bundle */
    int part;
    bool exists;

    DEVICE vector_source of(const dense_image_args &args, uint32_t rest) {
        const int within = next_digit(rest, 8), half = next_digit(rest, 2);
        const int column = next_digit(rest, WIDTH / 8) * 8 + within;
        const auto [phase, channel] = content_of_column(STACKED ? 0 : column / TILE_K, column % TILE_K);
        const int part = next_digit(rest, FACTOR_PARTS);
        int w = columns_axis::tap_of(next_digit(rest, columns_axis::PRODUCTS), phase % columns_axis::UP);
        const int h = rows_axis::tap_of(next_digit(rest, rows_axis::PRODUCTS), phase / columns_axis::UP);
        int step = next_digit(rest, STEPS);
        w += next_digit(rest, TAP_PARTS) * PART_TAPS;
        step += next_digit(rest, args.chunks) * STEPS;
        const int d = STACKED ? stacked_tap(column / TILE_K) : next_digit(rest, STAGE_TAPS_D);
        uint32_t member = next_digit(rest, args.channel_tiles) * TILE_K + channel;
        const int out = next_digit(member, args.group_out_channels),
                  group = rest * args.bundle_groups + member;
        const int64_t *strides = args.weight_strides;
        return {group * strides[0] + out * strides[1] + d * strides[3] + h * strides[4] + w * strides[5],
                step * STEP_CHANNELS + half * VECTOR_WEIGHTS, (int)member * args.group_in_channels, part,
                (int)member < args.bundle_groups && group < args.groups && h >= 0 && w >= 0};
    }

    /* Where there is no weight, the layer's first is loaded and dropped. A branch would make each load wait
     * for the one before. */
    METHOD weight_vector load(const dense_image_args &args) const {
        const int64_t *strides = args.weight_strides;
        const stored_t<TYPE> *weights = (const stored_t<TYPE> *)args.weight;
        const uint32_t channels = exists ? args.group_in_channels : 0;
        weight_vector words = {};
#pragma unroll
        for (int e = 0; e < VECTOR_WEIGHTS; e++) {
            thin_index at = THIN ? thin_index_of(summed + e) : thin_index{summed + e};
            if (X_GATHERS)
                at.channel = at.channel < args.in.selected[0] ? args.in.selected[1 + at.channel] : -1;
            const bool inside = (uint32_t)(at.channel - first) < channels;
            const stored_t<TYPE> *own = weights + offset + ((int64_t)at.channel - first) * strides[2] +
                                        at.d * strides[3] + at.h * strides[4] + at.w * strides[5];
            const stored_t<TYPE> weight = *(inside ? own : weights);
            words.at[e / WORD_ELEMENTS] |= part_of(inside ? weight : 0, part) << 16 * (e % WORD_ELEMENTS);
        }
        return words;
    }
};
