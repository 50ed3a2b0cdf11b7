/* One stage of weight.cu: y's box, laid out here, then x's (device/gathered_box.cuh).
 *
 * A tile of pixels is TILE_H rows, ROW_STEP apart, of TILE_W columns. Its box of x has the halo that the
 * block's taps need. If FUSED, the rows are counted in x, and it is y's box that has a halo along the height.
 */
#pragma once

#include "engines/cuda/dense/weight_split.cuh"
#include "engines/cuda/device/gathered_box.cuh"

/* y is read by the tensor cores, in their swizzled layout. The contiguous axis is cut into runs of
 * Y_RUN_BYTES:
 *   channels first   [run of columns][line][channel][run]
 *   channels last    [line][run of channels][column][run]
 * Either way the next line continues the channels at the same stride, so one product can span several.
 * If TF32X3, the tensor cores take its elements' high parts by themselves, and the low parts follow the box.
 */
struct y_box {
    static constexpr int CHANNELS = TILE_K, PLANES = 1, ROWS = TILE_H + (FUSED ? BLOCK_H - 1 : 0),
                         COLUMNS = TILE_W;
    static constexpr int PLANE_STEP = 1, ROW_STEP = TILE_ROW_STEP;
    static constexpr int VECTOR = Y_VECTOR, PARTS = Y_PARTS, LANES = Y_LANES;
    static constexpr bool ALONG_CHANNELS = Y_ALONG_CHANNELS, GATHERS = Y_GATHERS && !Y_PACKED,
                          PADS_CHANNELS = false;
    static constexpr bool REALIGNS = Y_REALIGNS, GAPS = Y_GAPS;
    static constexpr int BYTES = ROWS * TILE_K * TILE_W * ELEMENT_BYTES, SPARE_OFFSET = BYTES;
    static constexpr int64_t EDIT = Y_EDIT;

    static constexpr bool CHANNELS_LAST = Y_CHANNELS_LAST;
    static constexpr int RUN_BYTES = Y_RUN_BYTES, RUN = RUN_BYTES / ELEMENT_BYTES;
    static constexpr int LINE_BYTES = CHANNELS_LAST ? TILE_K * TILE_W * ELEMENT_BYTES : TILE_K * RUN_BYTES;
    static constexpr int NEXT_RUN_BYTES = CHANNELS_LAST ? TILE_W * RUN_BYTES : ROWS * LINE_BYTES;
    static_assert((CHANNELS_LAST ? TILE_K : TILE_W) % RUN == 0, "whole runs");
    static_assert(!CHANNELS_LAST || ELEMENT_BYTES == 2, "the tensor cores transpose 16-bit elements only");

    static METHOD constexpr uint32_t unswizzled(uint32_t channel, uint32_t column) {
        const uint32_t along = CHANNELS_LAST ? channel : column, across = CHANNELS_LAST ? column : channel;
        return along / RUN * NEXT_RUN_BYTES + across * RUN_BYTES + along % RUN * ELEMENT_BYTES;
    }

    /* The 16-byte pieces of a run are permuted by the number of the 128-byte row that they lie in. */
    static METHOD uint32_t offset(int channel, int column) {
        const uint32_t plain = unswizzled(channel, column);
        return plain ^ (plain >> 3 & (RUN_BYTES - 16));
    }

    /* Describes the box to wgmma, from a shared address on. */
    static METHOD uint64_t descriptor(uint32_t address) {
        constexpr uint64_t SWIZZLE = RUN_BYTES == 128 ? 1 : RUN_BYTES == 64 ? 2 : RUN_BYTES == 32 ? 3 : 0;
        constexpr uint64_t EIGHT_RUNS = 8 * RUN_BYTES;
        constexpr uint64_t LEADING = SWIZZLE ? NEXT_RUN_BYTES : EIGHT_RUNS,
                           STRIDE = SWIZZLE ? EIGHT_RUNS : NEXT_RUN_BYTES;
        return SWIZZLE << 62 | STRIDE / 16 << 32 | (CHANNELS_LAST ? LEADING / 16 : 1) << 16 | address / 16;
    }
};
