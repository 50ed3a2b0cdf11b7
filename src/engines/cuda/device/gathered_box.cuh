/* The box (see tile_load.cuh) of the operand that consumers gather into registers, tap by tap.
 *
 * Any layout will do for that, so it keeps the source's, padded against bank conflicts:
 *   channels first   [channel][line][column], X_PITCH bytes a channel
 *   channels last    [line][column][channel], X_PITCH bytes a column
 * Copies start at aligned columns, which puts the first column that is needed at X_PHASE. */
#pragma once

#include "engines/cuda/device/tile_realign.cuh"

struct x_box {
    static constexpr int CHANNELS = X_CHANNELS, PLANES = X_PLANES, ROWS = X_ROWS, COLUMNS = X_COLUMNS;
    static constexpr int PLANE_STEP = DILATION_D, ROW_STEP = X_ROW_STEP;
    static constexpr int VECTOR = X_VECTOR, PARTS = X_PARTS, LANES = X_LANES, LINE_BYTES = X_LINE_BYTES;
    static constexpr bool ALONG_CHANNELS = X_ALONG_CHANNELS, GATHERS = X_GATHERS,
                          PADS_CHANNELS = X_PADS_CHANNELS;
    static constexpr bool REALIGNS = X_REALIGNS, GAPS = X_GAPS;
    static constexpr int SPARE_OFFSET = X_CHANNELS * X_PITCH;
    static constexpr int64_t EDIT = X_EDIT;

    static constexpr bool CHANNELS_LAST = X_CHANNELS_LAST;
    static constexpr int CHANNEL_BYTES = CHANNELS_LAST ? ELEMENT_BYTES : X_PITCH;
    static constexpr int COLUMN_BYTES = CHANNELS_LAST ? X_PITCH : ELEMENT_BYTES;

    static METHOD constexpr uint32_t offset(int channel, int column) {
        return channel * CHANNEL_BYTES + column * COLUMN_BYTES;
    }
};
