/* What a consumer warp of image.cu does with one stage.
 *
 * The warps form a grid, WARPS_W across. Each holds WARP_ROWS x WARP_SEGMENTS segments of 16 pixels, one for
 * each row tile of its warpgroup's products. A is gathered from the box of `in`, and a row of it that is in
 * registers serves every row of the output that it reaches. B is the packed weights. */
#pragma once

#include "engines/cuda/dense/image_taps.cuh"
#include "engines/cuda/device/gathered_box.cuh"
#include "engines/cuda/device/mma_batch.cuh"

constexpr int SEGMENT = 16, ROW_TILES = WARP_ROWS * WARP_SEGMENTS, PHASE_SUMS = TILE_K / 2;

/* Channels first, a thread's two rows of a product are neighbouring pixels, to be loaded and stored together.
 */
constexpr bool PAIRED = !OUT_CHANNELS_LAST || (!x_box::CHANNELS_LAST && !THIN);
DEVICE constexpr int pixel_of_row(int g, int half) { return PAIRED ? 2 * g + half : g + 8 * half; }

constexpr int PIXEL_BYTES = columns_axis::DOWN * x_box::COLUMN_BYTES;
DEVICE constexpr int box_row(int row, int reach) {
    return (row * rows_axis::DOWN * TILE_ROW_STEP + reach) / X_ROW_STEP;
}

/* The products whose A is loaded together. Two such batches are in registers at once. */
constexpr int BATCH = THIN ? 2 : (columns_axis::PRODUCTS <= 4 ? columns_axis::PRODUCTS : 3);

struct warp_place {
    int row, column; /* of its first segment in the tile */

    METHOD warp_place()
        : row(threadIdx.x / WARP / WARPS_W * WARP_ROWS),
          column(threadIdx.x / WARP % WARPS_W * WARP_SEGMENTS * SEGMENT) {}
};

/* Of a segment in one plane. The first plane's are those that are stored. */
constexpr int SEGMENT_SUMS = PHASES * PHASE_SUMS;
typedef float tile_sums[ROW_TILES][PLANES * SEGMENT_SUMS];

struct consumer {
    tile_sums sums = {};
    uint32_t x_offset;
    uint32_t thin_offsets[THIN ? STEPS : 1][2]
                         [WORD_ELEMENTS]; /* of the thread's summed indices, x_offset included */

    METHOD consumer() {
        const warp_place place;
        const int lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
        x_offset = box_row(place.row, 0) * X_LINE_BYTES + place.column * PIXEL_BYTES;
        if (x_box::CHANNELS_LAST)
            x_offset += pixel_of_row(lane % 8, lane / 8 % 2) * PIXEL_BYTES + lane / 16 * 16;
        else
            x_offset += pixel_of_row(g, 0) * PIXEL_BYTES + (THIN ? 0 : t * WORD_ELEMENTS * X_PITCH);
#pragma unroll
        for (int i = 0; THIN && i < STEPS * 2 * WORD_ELEMENTS; i++) {
            /* An index beyond the filter has a zero weight, and reads a pixel that the filter reads anyway.
             */
            const int summed = (i / WORD_ELEMENTS * 4 + t) * WORD_ELEMENTS + i % WORD_ELEMENTS;
            const thin_index at = thin_index_of(lesser(summed, X_CHANNELS * TAPS_D * TAPS_H * TAPS_W - 1));
            thin_offsets[i / (2 * WORD_ELEMENTS)][i / WORD_ELEMENTS % 2][i % WORD_ELEMENTS] =
                x_offset + x_box::offset(at.channel, X_PHASE + columns_axis::reach(at.w)) +
                ((BACKWARD ? TAPS_D - 1 - at.d : at.d) * X_ROWS + box_row(0, rows_axis::reach(at.h))) *
                    X_LINE_BYTES;
        }
    }

    /* Channels first, elements are read as halves of aligned pairs, so that neighbouring taps share loads.
     * One tap's odd word is then another's even word. It is worked out in another way, as a `twin`: the
     * assembler would otherwise copy it into place late, and then make every product wait for the one before.
     */
    static METHOD uint32_t load_word(const char *x, int channel, int column, bool twin) {
        const char *pair = x + x_box::offset(channel, column / 2 * 2);
        if constexpr (ELEMENT_BYTES == 4) {
            return column % 2 ? ((const uint2 *)pair)->y : ((const uint2 *)pair)->x;
        } else {
            const uint32_t low = *(const uint32_t *)pair, high = *(const uint32_t *)(pair + X_PITCH);
            const uint32_t bytes = column % 2 ? 0x7632 : 0x5410;
            return twin ? __byte_perm(high, low, bytes ^ 0x4444) : __byte_perm(low, high, bytes);
        }
    }

    METHOD void load_a(const char *x, int step, int row, int column, a_words &a) const {
        x += x_offset + row * X_LINE_BYTES;
        if constexpr (x_box::CHANNELS_LAST) {
            load_matrices<false>(a[HIGH], shared_address(x) + x_box::offset(step * STEP_CHANNELS, column));
        } else {
#pragma unroll
            for (int word = 0; word < 4; word++)
                a[HIGH][word] = load_word(x, step * STEP_CHANNELS + word / 2 * (STEP_CHANNELS / 2),
                                          X_PHASE + column + word % 2 * columns_axis::DOWN, word % 2);
        }
        ready_a<true>(a);
    }

    METHOD void load_thin_a(const char *x, int step, int tile, a_words &a) const {
        x += box_row(tile / WARP_SEGMENTS, 0) * X_LINE_BYTES + tile % WARP_SEGMENTS * SEGMENT * PIXEL_BYTES;
#pragma unroll
        for (int word = 0; word < 4; word++) {
            const char *pixel = x + pixel_of_row(0, word % 2) * PIXEL_BYTES;
            const auto &offsets = thin_offsets[step][word / 2];
            if constexpr (ELEMENT_BYTES == 4)
                a[HIGH][word] = *(const uint32_t *)(pixel + offsets[0]);
            else
                a[HIGH][word] = __byte_perm(*(const uint16_t *)(pixel + offsets[0]),
                                            *(const uint16_t *)(pixel + offsets[WORD_ELEMENTS - 1]), 0x5410);
        }
        ready_a<true>(a);
    }

    /* Adds A times the stage's matrix number `matrix`. */
    static METHOD void add_matrix(float *to, const uint32_t (&a)[4], uint32_t weights, int matrix) {
#if USE_WGMMA
        constexpr uint64_t NEXT_HALF = 128, NEXT_COLUMNS = 256;
        const uint64_t first = NEXT_COLUMNS / 16 << 32 | NEXT_HALF / 16 << 16 | weights / 16;
        group_multiply<false>(to, a, first + matrix * (MATRIX_BYTES / 16));
#else
#pragma unroll
        for (int column = 0; column < WIDTH; column += 8) {
            uint32_t b[2];
            load_matrices<false>(b, weights + matrix * MATRIX_BYTES + column * 32 + threadIdx.x % 16 * 16);
            warp_multiply(to + column / 2, a, b);
        }
#endif
    }

    static METHOD void add_product(float *to, const a_words &a, uint32_t weights, int product) {
        for_part_products(a, [&](const uint32_t (&words)[4], int part) {
            add_matrix(to, words, weights, product * FACTOR_PARTS + part);
        });
    }

    /* The products of one row of the box and one column tap. */
    static METHOD void add_products(tile_sums &to, const a_words &a, uint32_t weights, int step, int row,
                                    int segment, int w) {
#pragma unroll
        for (int m = 0; m < WARP_ROWS; m++)
#pragma unroll
            for (int h = 0; h < rows_axis::PRODUCTS; h++) {
                const int phase =
                    rows_axis::product_phase(h) * columns_axis::UP + columns_axis::product_phase(w);
                if (box_row(m, rows_axis::product_reach(h)) == row)
                    add_product(&to[m * WARP_SEGMENTS + segment][phase * PHASE_SUMS], a, weights,
                                (step * rows_axis::PRODUCTS + h) * columns_axis::PRODUCTS + w);
            }
    }

    static METHOD constexpr bool is_reached(int row) {
        bool reached = false;
        for (int i = 0; i < WARP_ROWS * rows_axis::PRODUCTS; i++)
            reached = reached || box_row(i % WARP_ROWS, rows_axis::product_reach(i / WARP_ROWS)) == row;
        return reached;
    }

    template <class Hook>
    METHOD void multiply_dense(tile_sums &to, const char *x, uint32_t weights, Hook near_end) const {
        constexpr int ROWS = box_row(WARP_ROWS - 1, rows_axis::SPAN) + 1, TAPS = columns_axis::PRODUCTS;
        a_words a[2][BATCH];
        int batch = 0;
#pragma unroll
        for (int i = 0; i < STEPS * WARP_SEGMENTS * ROWS; i++) {
            const int step = i / (WARP_SEGMENTS * ROWS), segment = i / ROWS % WARP_SEGMENTS, row = i % ROWS;
            if (i == STEPS * WARP_SEGMENTS * ROWS - 1)
                near_end();
            if (!is_reached(row))
                continue;
#pragma unroll
            for (int first = 0; first < TAPS; first += BATCH, batch ^= 1) {
#pragma unroll
                for (int w = first; w < first + BATCH && w < TAPS; w++)
                    load_a(x, step, row,
                           segment * SEGMENT * columns_axis::DOWN + columns_axis::product_reach(w),
                           a[batch][w - first]);
                batch_begin();
#pragma unroll
                for (int w = first; w < first + BATCH && w < TAPS; w++)
                    add_products(to, a[batch][w - first], weights, step, row, segment, w);
                batch_end();
            }
        }
    }

    METHOD void multiply_thin(tile_sums &to, const char *x, uint32_t weights) const {
        constexpr int COUNT = STEPS * ROW_TILES;
        a_words a[2 * BATCH];
#pragma unroll
        for (int first = 0; first < COUNT; first += BATCH) {
#pragma unroll
            for (int i = first; i < first + BATCH && i < COUNT; i++)
                load_thin_a(x, i / ROW_TILES, i % ROW_TILES, a[i % (2 * BATCH)]);
            batch_begin();
#pragma unroll
            for (int i = first; i < first + BATCH && i < COUNT; i++)
                add_product(to[i % ROW_TILES], a[i % (2 * BATCH)], weights, i / ROW_TILES);
            batch_end();
        }
    }

    /* Unless THIN, it calls near_end() once few products are left. */
    template <class Hook> METHOD void multiply(const char *x, const char *weights, Hook near_end) {
        run_batches(sums, [&](tile_sums &to) {
            if constexpr (THIN)
                multiply_thin(to, x, shared_address(weights));
            else
                multiply_dense(to, x, shared_address(weights), near_end);
        });
    }
};
