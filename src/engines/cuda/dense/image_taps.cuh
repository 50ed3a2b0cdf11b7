/* The forward pass and the input's gradient as one product, and the order of its packed weights.
 *
 * Along the height and the width, taps meet positions q as device/tap_axis.h says. Going BACKWARD, each phase
 * of the output has sums of its own.
 *
 * A product's rows are 64 values of q, its columns TILE_K out channels, and it sums STEP_CHANNELS in
 * channels. Three variants keep products from being nearly empty:
 * - FOLDED, for few out channels: the phases lie side by side in the columns, and taps of one reach share a
 *   product.
 * - THIN, for few in channels: the summed index runs over channels and taps together, and UP is 1.
 * - STACKED, for few out channels of a volume: the depth taps lie side by side in the columns. A plane of the
 * operand is then loaded once, and adds to the sums of PLANES neighbouring planes of the result.
 *
 * A long filter's taps along the width come in TAP_PARTS parts of PART_TAPS, with a stage each.
 *
 * The weights of a stage, for one depth tap and one chunk of STEPS * STEP_CHANNELS in channels, are
 * [step][row tap][column tap][part] matrices, each [8 columns][half of the summed index][column][16 bytes].
 */
#pragma once

#include "engines/cuda/dense/image_args.h"
#include "engines/cuda/device/tap_axis.cuh"
#include "engines/cuda/device/tf32x3.cuh"

constexpr int STEP_CHANNELS = 32 / sizeof(stored_t<TYPE>), WORD_ELEMENTS = STEP_CHANNELS / 8;

template <int TAPS, int STRIDE, int DILATION, int PAD_PHASE>
struct product_axis : tap_axis<BACKWARD, TAPS, STRIDE, DILATION, PAD_PHASE> {
    typedef tap_axis<BACKWARD, TAPS, STRIDE, DILATION, PAD_PHASE> base;
    using base::phase, base::reach, base::SPAN, base::UP;

    /* The products along this axis: how many, how far each reaches, and whose sums it adds to. */
    static constexpr bool FOLDS = FOLDED && UP > 1;
    static constexpr int PRODUCTS = THIN ? 1 : (FOLDS ? SPAN + 1 : TAPS);
    static METHOD constexpr int product_reach(int j) { return FOLDS ? j : reach(j); }
    static METHOD constexpr int product_phase(int j) { return FOLDS ? 0 : phase(j); }

    /* The tap in product j for a phase of its columns; -1 for none. */
    static METHOD int tap_of(int j, int column_phase) {
        for (int t = 0; FOLDS && t < TAPS; t++)
            if (reach(t) == j && phase(t) == column_phase)
                return t;
        return FOLDS ? -1 : j;
    }
};

constexpr int PART_TAPS = TAPS_W / TAP_PARTS;
typedef product_axis<TAPS_H, STRIDE_H, DILATION_H, PAD_PHASE_H> rows_axis;
typedef product_axis<PART_TAPS, STRIDE_W, DILATION_W, PAD_PHASE_W> columns_axis;

static_assert(TAP_PARTS == 1 || (columns_axis::UP == 1 && !THIN), "parts differ in their start alone");

constexpr int PHASES = rows_axis::UP * columns_axis::UP;
constexpr int MATRIX_BYTES = WIDTH * 32;
constexpr int WEIGHT_BYTES =
    STEPS * rows_axis::PRODUCTS * columns_axis::PRODUCTS * FACTOR_PARTS * MATRIX_BYTES; /* a stage's */
constexpr int STAGE_TAPS_D = THIN || STACKED ? 1 : TAPS_D; /* these have all the depth taps in one stage */
constexpr int PLANES = STACKED ? TAPS_D : 1;

/* The depth tap of the columns that add to the `plane`-th of those. */
DEVICE constexpr int stacked_tap(int plane) { return BACKWARD ? plane : TAPS_D - 1 - plane; }

static_assert(!STACKED || (PHASES == 1 && !THIN && STRIDE_D == 1 && DILATION_D == 1));
static_assert(WIDTH == (FOLDED ? PHASES : PLANES) * TILE_K && WIDTH % 8 == 0, "the columns of a product");

/* Of every 8 * RUN_BLOCKS columns, a thread's are 2 * RUN_BLOCKS neighbouring channels, for one wide store.
 */
DEVICE constexpr int channel_of_column(int column) {
    return column / (8 * RUN_BLOCKS) * 8 * RUN_BLOCKS + column % 8 / 2 * 2 * RUN_BLOCKS +
           column / 8 % RUN_BLOCKS * 2 + column % 2;
}

struct phase_and_channel {
    int phase, channel;
};

/* What a phase's column holds, or the one that is `pair` pairs later among the same eight. A result with
 * PIXEL_CHANNELS is so narrow that the phases of a row are stored as one run. They then lie in the columns as
 * they do in memory, and a column that is left over has the channel TILE_K, which does not exist. */
DEVICE phase_and_channel content_of_column(int phase, int column, int pair = 0) {
    if constexpr (PIXEL_CHANNELS == 0)
        return {phase, channel_of_column(column) + pair * 2 * RUN_BLOCKS};
    constexpr int UP = columns_axis::UP, CHANNELS = PIXEL_CHANNELS > 0 ? PIXEL_CHANNELS : 1;
    const int first_phase = phase / UP * UP, element = phase % UP * TILE_K + column + 2 * pair;
    return element < UP * CHANNELS ? phase_and_channel{first_phase + element / CHANNELS, element % CHANNELS}
                                   : phase_and_channel{first_phase, TILE_K};
}

/* THIN's summed index. */
struct thin_index {
    int channel, d, h, w;
};

DEVICE thin_index thin_index_of(uint32_t summed) {
    return {(int)(summed / (TAPS_D * TAPS_H * TAPS_W)), (int)(summed / (TAPS_H * TAPS_W) % TAPS_D),
            (int)(summed / TAPS_W % TAPS_H), (int)(summed % TAPS_W)};
}
