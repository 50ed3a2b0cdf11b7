/* The prologue (tensor/prologue.h): consumers map the norm's images in a stage before they multiply it.
 *
 * A subtile of the norm's input arrives where A's belongs. With a second of the PROLOGUE_IMAGES, that arrives
 * further on. A thread maps the same MAPPED_CHANNELS channels of several rows, and if WRITES_SOURCE it also
 * stores them. The factors are a table with a row of EDIT_CHANNELS for each, which are zero beyond the last
 * channel. */
#pragma once

#include "engines/cuda/device/ring.cuh"
#include "engines/cuda/gemm/operand.cuh"
#include "engines/cuda/gemm/source.cuh"

constexpr int MAPPED_CHANNELS = 4, LINE_MAPPERS = LINE / MAPPED_CHANNELS,
              MAPPED_ROW_STEP = WARPGROUP / LINE_MAPPERS;

DEVICE float *map_table() { return (float *)(resident_memory() + EDITS_AT); }

/* The block's first `threads` threads call it together. */
DEVICE void fill_map_table(const gemm_args &args, int threads) {
#pragma unroll 1
    for (int channel = threadIdx.x; channel < EDIT_CHANNELS; channel += threads) {
        const map_factors own = channel < args.prologue.channels
                                    ? map_factors::of(wide_map::of(args.prologue, channel))
                                    : map_factors{};
#pragma unroll
        for (int i = 0; i < MAP_FACTORS; i++)
            map_table()[i * EDIT_CHANNELS + channel] = own.at[i];
    }
    barrier_sync(1 + CONSUMERS, threads);
}

/* A thread's part of a subtile, of which so many `rows` are left from `place` on. */
DEVICE void map_slowly(const gemm_prologue &given, char *place, int second_at, char *to, int channel,
                       int rows) {
#pragma unroll 1
    for (int i = 0; i / MAPPED_CHANNELS * MAPPED_ROW_STEP < rows; i++) {
        const int k = i % MAPPED_CHANNELS, row = i / MAPPED_CHANNELS * MAPPED_ROW_STEP;
        char *line = place + row * GEMM_LINE_BYTES;
        const float value =
            mapped_element(given, channel + k, load<TYPE>(line, k),
                           PROLOGUE_IMAGES > 1 ? load<TYPE>(line + second_at, k) : NO_RESIDUAL);
        if (to)
            store<TYPE>(to, row * given.pixel_stride + k, value);
        store<TYPE>(line, k,
                    TYPE == FLOAT32 ? __uint_as_float(round_to_tf32(__float_as_uint(value))) : value);
    }
}

/* A warpgroup calls it. Rows beyond the last pixel stay zero. */
DEVICE void map_subtile(const gemm_args &args, char *subtile, int second_at, int first_pixel,
                        int first_channel, bool writes) {
    typedef fetched<TYPE, MAPPED_CHANNELS> piece;
    constexpr int ROWS = GEMM_SUBTILE_ROWS / MAPPED_ROW_STEP, AT_ONCE = 4;
    const gemm_prologue &given = args.prologue;
    const int column = threadIdx.x % LINE_MAPPERS * MAPPED_CHANNELS, channel = first_channel + column;
    const int row = threadIdx.x % WARPGROUP / LINE_MAPPERS, left = given.pixels - first_pixel - row;
    map_factors own[MAPPED_CHANNELS];
#pragma unroll
    for (int i = 0; i < MAP_FACTORS; i++) {
        const auto factors =
            fetched<FLOAT32, MAPPED_CHANNELS>::from(map_table(), i * EDIT_CHANNELS + channel);
#pragma unroll
        for (int k = 0; k < MAPPED_CHANNELS; k++)
            own[k].at[i] = factors[k];
    }
    char *place = subtile + swizzled<GEMM_LINE_BYTES>(row, column * ELEMENT);
    char *to = given.result + ((first_pixel + row) * given.pixel_stride + channel) * ELEMENT;
    writes = WRITES_SOURCE && writes && channel < given.channels;
    bool serve = true;
#pragma unroll
    for (const map_factors &each : own)
        serve = serve && each.serve();
    if (!serve)
        return map_slowly(given, place, second_at, writes ? to : nullptr, channel,
                          lesser<int>(left, GEMM_SUBTILE_ROWS));
#pragma unroll
    for (int first = 0; first < ROWS; first += AT_ONCE) {
        piece inputs[AT_ONCE], seconds[AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const char *from = place + (first + i) * MAPPED_ROW_STEP * GEMM_LINE_BYTES;
            inputs[i] = piece::from(from, 0);
            if (PROLOGUE_IMAGES > 1)
                seconds[i] = piece::from(from + second_at, 0);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int further = (first + i) * MAPPED_ROW_STEP;
            float values[MAPPED_CHANNELS];
#pragma unroll
            for (int k = 0; k < MAPPED_CHANNELS; k++)
                values[k] =
                    own[k].value(given, inputs[i][k], PROLOGUE_IMAGES > 1 ? seconds[i][k] : NO_RESIDUAL);
            piece::words_t words;
#pragma unroll
            for (int w = 0; w < sizeof words / sizeof(uint32_t); w++)
                words.at[w] = TYPE == FLOAT32 ? __float_as_uint(values[w])
                                              : pack<TYPE>(values[2 * w % MAPPED_CHANNELS],
                                                           values[(2 * w + 1) % MAPPED_CHANNELS]);
            if (WRITES_SOURCE)
                store_global_if<sizeof words>(writes && further < left,
                                              to + further * given.pixel_stride * ELEMENT, words.at);
#pragma unroll
            for (uint32_t &word : words.at)
                word = TYPE == FLOAT32 ? round_to_tf32(word) : word;
            if (further < left)
                *(piece::words_t *)(place + further * GEMM_LINE_BYTES) = words;
        }
    }
}
