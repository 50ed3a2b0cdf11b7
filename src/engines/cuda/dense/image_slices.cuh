/* The images that the late steps read pass through the ring, after a tile's own stages. Each comes in SLICES
 * slices of SLICE_CHANNELS channels, copied in vectors of SLICE_VECTOR, with zeros beyond the edges. A slice
 * has the result's layout. Consumers have too few registers to load them ahead, and later loads would wait
 * behind the next stages. SLICE_GAPS is as a box's GAPS, for any of the images. */
#pragma once

#include "engines/cuda/dense/image_store.cuh"
#include "engines/cuda/device/late.cuh"
#include "engines/cuda/device/ring.cuh"

constexpr int TILE_H = CONSUMERS * 4 / WARPS_W * WARP_ROWS, TILE_W = WARPS_W * WARP_SEGMENTS * SEGMENT;
constexpr int SLICES = TILE_K / SLICE_CHANNELS,
              TILE_SLICES = (RESIDUAL + RELU_GRADIENT + GRADIENT_SUMS) * SLICES;
constexpr int SLICE_ROWS = TILE_H * rows_axis::UP, SLICE_COLUMNS = TILE_W * UP;

/* In bytes. */
DEVICE constexpr uint32_t place_in_slice(int channel, int row, int column) {
    constexpr int ELEMENT = sizeof(out_element);
    const int pixel = row * SLICE_COLUMNS + column;
    return OUT_CHANNELS_LAST
               ? (pixel * SLICE_CHANNELS + channel) * ELEMENT
               : channel * (SLICE_ROWS * SLICE_COLUMNS * ELEMENT + DENSE_IMAGE_SLICE_GAP) + pixel * ELEMENT;
}

/* How far a row of a slice is from its first one in the result. */
DEVICE constexpr int row_in_result(int row) {
    return row / rows_axis::UP * TILE_ROW_STEP * rows_axis::UP + row % rows_axis::UP;
}

/* For the producer, which has few instructions to spare. A thread keeps its place in a *sheet*, which is a
 * channel, or in channels-last a row. */
DEVICE void copy_slice(const dense_image_args &args, const out_corner &corner, int number, char *stage,
                       int thread) {
    constexpr int BYTES = SLICE_VECTOR * sizeof(out_element),
                  SHEETS = OUT_CHANNELS_LAST ? SLICE_ROWS : SLICE_CHANNELS;
    constexpr int ALONG = (OUT_CHANNELS_LAST ? SLICE_CHANNELS : SLICE_COLUMNS) / SLICE_VECTOR,
                  PLACES = ALONG * (OUT_CHANNELS_LAST ? SLICE_COLUMNS : SLICE_ROWS);
    constexpr int PARTS = !OUT_CHANNELS_LAST && 2 * PLACES <= PRODUCER_THREADS ? 2 : 1,
                  PART_SHEETS = SHEETS / PARTS;
    const tile_array &image = args.late_images[number / SLICES];
    const int first_channel = corner.channel + number % SLICES * SLICE_CHANNELS,
              first_row = corner.row * rows_axis::UP, first_column = corner.column * UP;
    const int channels = corner.channel_end - first_channel, rows = args.out_rows - first_row;
    const int64_t sheet_stride = OUT_CHANNELS_LAST ? image.row_stride : image.channel_stride;
#pragma unroll 1
    for (uint32_t i = thread; i < PLACES * PARTS; i += PRODUCER_THREADS) {
        const int along = i % ALONG * SLICE_VECTOR, line = i % PLACES / ALONG;
        const int channel = OUT_CHANNELS_LAST ? along : i / PLACES * PART_SHEETS,
                  row = OUT_CHANNELS_LAST ? 0 : line, column = OUT_CHANNELS_LAST ? line : along;
        const bool exists =
            column < args.out_columns - first_column && channel < channels && row_in_result(row) < rows;
        const int left = !exists ? 0 : (OUT_CHANNELS_LAST ? rows : channels - channel);
        const out_element *from = (const out_element *)image.data + corner.sample * image.sample_stride +
                                  (first_channel + channel) * image.channel_stride +
                                  corner.plane * image.plane_stride +
                                  (first_row + row_in_result(row)) * image.row_stride +
                                  (first_column + column) * image.column_stride;
        const uint32_t to = shared_address(stage) + place_in_slice(channel, row, column);
#pragma unroll
        for (int sheet = 0, before = 0; sheet < PART_SHEETS; sheet++) {
            const int further = OUT_CHANNELS_LAST ? row_in_result(sheet) : sheet;
            from = settled(from + (further - before) * sheet_stride);
            before = further;
            copy_async<(BYTES < 4 ? 4 : BYTES), SLICE_GAPS>(
                to + (OUT_CHANNELS_LAST ? place_in_slice(0, sheet, 0) : place_in_slice(sheet, 0, 0)), from,
                further < left);
        }
    }
}
