/* Overwrites the packed weights that image.cu reads: [bundle][channel tile][depth tap][chunk][part]
 * stages, each as image_taps.cuh lays it out. A thread writes 16 bytes. Where a product has no weight,
 * it gets zero. */
#include "engines/cuda/dense/image_taps.cuh"
#include "engines/cuda/selection/list.cuh"

/* The bits of one weight. `out` and `in` count within the bundle, or `in` among the chosen channels. */
DEVICE uint32_t weight_bits(const dense_image_args &args, int bundle, int out, int in, int d, int h, int w) {
    if (X_GATHERS) {
        if (in >= args.in.selected[0])
            return 0;
        in = args.in.selected[1 + in];
    }
    const int member = out / args.group_out_channels, group = bundle * args.bundle_groups + member;
    out -= member * args.group_out_channels;
    in -= member * args.group_in_channels;
    if (member >= args.bundle_groups || group >= args.groups || in < 0 || in >= args.group_in_channels ||
        h < 0 || w < 0)
        return 0;
    const int64_t *strides = args.weight_strides;
    const int64_t offset = group * strides[0] + out * strides[1] + in * strides[2] + d * strides[3] +
                           h * strides[4] + w * strides[5];
    return TYPE == FLOAT32 ? ((const uint32_t *)args.weight)[offset]
                           : ((const uint16_t *)args.weight)[offset];
}

DEVICE uint32_t part_of(uint32_t bits, int part) {
    if (TYPE != FLOAT32)
        return bits;
    if (!TF32X3)
        return round_to_tf32(bits);
    return part == HIGH ? high_part(bits) : round_to_tf32(low_part(bits, high_part(bits)));
}

/* The vector that a thread takes if a filter's taps are neighbours in memory. A warp then loads from few
 * lines of the cache, and each two threads still fill a sector. */
DEVICE uint32_t with_taps_first(const dense_image_args &args, uint32_t number) {
    constexpr int TAPS = rows_axis::PRODUCTS * columns_axis::PRODUCTS,
                  VECTORS = FACTOR_PARTS * MATRIX_BYTES / 16;
    const int steps = STEPS * TAP_PARTS * args.chunks;
    const int odd = next_digit(number, 2), tap = next_digit(number, TAPS),
              d = next_digit(number, STAGE_TAPS_D);
    const int pair = next_digit(number, VECTORS / 2), step = next_digit(number, steps);
    return (((number * STAGE_TAPS_D + d) * steps + step) * TAPS + tap) * VECTORS + 2 * pair + odd;
}

extern "C" __global__ void __launch_bounds__(DENSE_IMAGE_PACK_THREADS)
    dense_image_pack(const dense_image_args args) {
    join_stream();
    const uint32_t number = blockIdx.x * DENSE_IMAGE_PACK_THREADS + threadIdx.x;
    if (number >= args.packed_vectors)
        return;
    const uint32_t index = args.weight_strides[5] == 1 ? with_taps_first(args, number) : number;
    uint32_t rest = index;
    const int within = next_digit(rest, 8), half = next_digit(rest, 2);
    const int column = next_digit(rest, WIDTH / 8) * 8 + within, phase = column / TILE_K;
    const int part = next_digit(rest, FACTOR_PARTS);
    int w = columns_axis::tap_of(next_digit(rest, columns_axis::PRODUCTS), phase % columns_axis::UP);
    const int h = rows_axis::tap_of(next_digit(rest, rows_axis::PRODUCTS), phase / columns_axis::UP);
    int step = next_digit(rest, STEPS);
    w += next_digit(rest, TAP_PARTS) * PART_TAPS;
    step += next_digit(rest, args.chunks) * STEPS;
    const int d = next_digit(rest, STAGE_TAPS_D);
    const int out = next_digit(rest, args.channel_tiles) * TILE_K + channel_of_column(column % TILE_K),
              bundle = rest;

    packet<uint32_t, 4> words = {};
#pragma unroll
    for (int e = 0; e < STEP_CHANNELS / 2; e++) {
        const int summed = step * STEP_CHANNELS + half * (STEP_CHANNELS / 2) + e;
        const thin_index at = THIN ? thin_index_of(summed) : thin_index{summed, d, h, w};
        const uint32_t bits = weight_bits(args, bundle, out, at.channel, at.d, at.h, at.w);
        words.at[e / WORD_ELEMENTS] |= part_of(bits, part) << 16 * (e % WORD_ELEMENTS);
    }
    ((decltype(words) *)args.packed)[index] = words;
}
