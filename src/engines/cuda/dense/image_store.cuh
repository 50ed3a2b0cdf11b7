/* How a consumer of image.cu starts a tile's sums, and writes them straight from its registers.
 *
 * A thread's sums make runs along the result's contiguous axis: 2 * RUN_BLOCKS channels, or two pixels with
 * all their phases. A run is stored OUT_VECTOR elements at a time, and its warp's runs fill whole sectors.
 * The tensor cores idle meanwhile, so each instruction counts. */
#pragma once

#include "engines/cuda/dense/image_multiply.cuh"
#include "engines/cuda/device/epilogue.cuh"

typedef stored_t<OUT_TYPE> out_element;
typedef float sums_of_segment[PLANES * SEGMENT_SUMS];

constexpr int UP = columns_axis::UP, SEGMENT_COLUMNS = SEGMENT * UP;

/* Where a tile starts; its row and column count in q. */
struct out_corner {
    int sample, channel, channel_end, plane, row, column;
};

/* Those of the last plane. The others each move one place forward. */
DEVICE void start_sums(consumer &self, const dense_image_args &args, const out_corner &corner) {
    constexpr int LAST = (PLANES - 1) * SEGMENT_SUMS;
#pragma unroll
    for (sums_of_segment &sums : self.sums)
#pragma unroll
        for (int i = 0; i < LAST; i++)
            sums[i] = sums[i + SEGMENT_SUMS];
#pragma unroll
    for (int column = 0; column < PHASES * TILE_K / 4; column++) {
        const int phase = column % PHASES, i = column / PHASES;
        const int channel =
            corner.channel + content_of_column(phase, i / 2 * 8 + i % 2, threadIdx.x % 4).channel;
        const float start =
            channel < corner.channel_end ? epilogue<EPILOGUE>::start<float>(args.epilogue, channel) : 0;
#pragma unroll
        for (int j = 0; j < ROW_TILES * 2; j++)
            self.sums[j / 2][LAST + phase * PHASE_SUMS + i / 2 * 4 + j % 2 * 2 + i % 2] = start;
    }
}

DEVICE void store_vector(bool wanted, out_element *to, float *values) {
    if (ACCUMULATE && wanted) {
        const auto old = *(const packet<out_element, OUT_VECTOR> *)to;
#pragma unroll
        for (int e = 0; e < OUT_VECTOR; e++)
            values[e] += widen<OUT_TYPE>(old.at[e]);
    }
    constexpr int BYTES = OUT_VECTOR * sizeof(out_element);
    uint32_t words[ceil_div(BYTES, 4)];
#pragma unroll
    for (int w = 0; w < ceil_div(BYTES, 4); w++)
        words[w] = OUT_TYPE == FLOAT32 ? __float_as_uint(values[w])
                                       : pack<OUT_TYPE>(values[2 * w], BYTES > 2 ? values[2 * w + 1] : 0);
    store_global_if<BYTES>(wanted, to, words);
}

/* store_row takes one row of the warp's segments. Its phases along the width start at `first_sum` of each,
 * `to` is its first channel at column 0, and `column` is the thread's first. */
#if PIXEL_CHANNELS > 0

DEVICE void store_row(const sums_of_segment *sums, int first_sum, out_element *to,
                      const dense_image_args &args, int column, int) {
    static_assert(OUT_VECTOR == 2 && TILE_K == 8, "each phase's columns are one pair of each thread");
    const int own = threadIdx.x % 4 * 2, first = column * PIXEL_CHANNELS + own;
#pragma unroll
    for (int element = 0; element < UP * PIXEL_CHANNELS; element += TILE_K) {
        const int room = element + own < UP * PIXEL_CHANNELS ? args.out_columns * PIXEL_CHANNELS - first : 0;
#pragma unroll
        for (int i = 0; i < WARP_SEGMENTS * 2; i++) {
            const int further =
                (i / 2 * SEGMENT_COLUMNS + pixel_of_row(0, i % 2) * UP) * PIXEL_CHANNELS + element;
            const float *pair = &sums[i / 2][first_sum + element / TILE_K * PHASE_SUMS + i % 2 * 2];
            float values[] = {pair[0], pair[1]};
            store_vector(further < room, to + first + further, values);
        }
    }
}

#elif OUT_CHANNELS_LAST

DEVICE void store_row(const sums_of_segment *sums, int first_sum, out_element *to,
                      const dense_image_args &args, int column, int channels) {
    const int own_channel = threadIdx.x % 4 * 2 * RUN_BLOCKS;
    const int64_t stride = OUT_VECTOR > 1 ? 1 : args.out.channel_stride;
    to += own_channel * stride + column * args.out.column_stride;
#pragma unroll
    for (int pixel = 0; pixel < WARP_SEGMENTS * 2 * UP; pixel++) {
        const int segment = pixel / (2 * UP), half = pixel / UP % 2, phase = pixel % UP;
        const int further = segment * SEGMENT_COLUMNS + pixel_of_row(0, half) * UP + phase;
        const int room = column + further < args.out_columns ? channels - own_channel : 0;
        const float *own = &sums[segment][first_sum + phase * PHASE_SUMS + half * 2];
#pragma unroll
        for (int first = 0; first < TILE_K / 4; first += OUT_VECTOR) {
            const int channel = channel_of_column(first / 2 * 8 + first % 2);
            float values[OUT_VECTOR];
#pragma unroll
            for (int e = first; e < first + OUT_VECTOR; e++)
                values[e - first] = own[e / 2 * 4 + e % 2];
            store_vector(channel < room, to + further * args.out.column_stride + channel * stride, values);
        }
    }
}

#else

/* A run of several vectors would leave gaps in each store. So this many neighbouring threads, each with a
 * channel of its own, trade vectors first. */
constexpr int RUN = 2 * UP, RUN_VECTORS = RUN / OUT_VECTOR;
constexpr int TRADERS = RUN_VECTORS % 4 == 0 ? 4 : (RUN_VECTORS % 2 == 0 ? 2 : 1);

/* Memory has to fetch a sector that a store fills in part. Where rows start anywhere, the threads whose
 * element shares a sector with the next segment LAG, and store it together with that one. */
constexpr bool LAGS = OUT_VECTOR == 1 && RUN_VECTORS == TRADERS && WARP_SEGMENTS > 1;
constexpr int SECTOR_BYTES = 32;

/* Transposes each TRADERS vectors of a run among those threads: afterwards a thread has the vector of its own
 * number from each of them. */
DEVICE void trade_vectors(float (&run)[RUN]) {
#pragma unroll
    for (int bit = 1; bit < TRADERS; bit *= 2) {
        const bool upper = threadIdx.x & bit;
#pragma unroll
        for (int low = 0; low < RUN; low++) {
            const int high = low + bit * OUT_VECTOR;
            if (low / OUT_VECTOR & bit)
                continue;
            const float got = __shfl_xor_sync(ALL_LANES, upper ? run[low] : run[high], bit);
            run[low] = upper ? got : run[low];
            run[high] = upper ? run[high] : got;
        }
    }
}

/* Stores vector v of each segment's run. `to` and `column` are where that of the first one goes. */
DEVICE void store_along_row(float (&runs)[WARP_SEGMENTS][RUN], int v, bool wanted, out_element *to,
                            const dense_image_args &args, int column) {
    const int64_t step = SEGMENT_COLUMNS * (OUT_VECTOR > 1 ? 1 : args.out.column_stride);
    /* The bytes from the element to the end of its segment. It lags if no sector starts among them. */
    const uint32_t rest = (SEGMENT_COLUMNS - (uint32_t)column % SEGMENT_COLUMNS) * sizeof(out_element);
    const bool lags = LAGS && ((uint32_t)(uint64_t)to + rest) % SECTOR_BYTES >= rest;
    const int room = args.out_columns - column + (lags ? SEGMENT_COLUMNS : 0);
    to -= lags ? step : 0;
#pragma unroll
    for (int segment = 0; segment < WARP_SEGMENTS + LAGS; segment++) {
        float *own = &runs[segment < WARP_SEGMENTS ? segment : segment - 1][v * OUT_VECTOR];
        float late = lags && segment > 0 ? runs[segment - 1][v] : *own;
        const bool has_one = lags ? segment > 0 : segment < WARP_SEGMENTS;
        store_vector(wanted && has_one && segment * SEGMENT_COLUMNS < room, to + segment * step,
                     LAGS ? &late : own);
    }
}

DEVICE void store_row(const sums_of_segment *sums, int first_sum, out_element *to,
                      const dense_image_args &args, int column, int channels) {
    const int trader = threadIdx.x % TRADERS, first_channel = (threadIdx.x % 4 - trader) * 2;
    const int64_t stride = OUT_VECTOR > 1 ? 1 : args.out.column_stride, next = args.out.channel_stride;
    column += trader * OUT_VECTOR;
    to += first_channel * next + column * stride;
#pragma unroll
    for (int i = 0; i < TILE_K / 4; i++) {
        float runs[WARP_SEGMENTS][RUN];
#pragma unroll
        for (int segment = 0; segment < WARP_SEGMENTS; segment++) {
#pragma unroll
            for (int e = 0; e < RUN; e++)
                runs[segment][e] =
                    sums[segment][first_sum + e % UP * PHASE_SUMS + i / 2 * 4 + e / UP * 2 + i % 2];
            trade_vectors(runs[segment]);
        }
#pragma unroll
        for (int v = 0; v < RUN_VECTORS; v++) {
            const int other = v % TRADERS * 2, further = (v - v % TRADERS) * OUT_VECTOR;
            store_along_row(runs, v, i / 2 * 8 + i % 2 + other < channels - first_channel,
                            to + other * next + further * stride, args, column + further);
        }
        to = settled(to + (i % 2 ? 8 - 1 : 1) * next); /* its channels are two of every eight */
    }
}

#endif

DEVICE void store_sums(const consumer &self, const dense_image_args &args, const out_corner &corner) {
    const warp_place place;
    out_element *plane = (out_element *)args.out.data + corner.sample * args.out.sample_stride +
                         corner.channel * args.out.channel_stride + corner.plane * args.out.plane_stride;
    const int column = (corner.column + place.column + pixel_of_row(threadIdx.x % WARP / 4, 0)) * UP;
#pragma unroll
    for (int i = 0; i < WARP_ROWS * rows_axis::UP; i++) {
        const int m = i / rows_axis::UP, phase = i % rows_axis::UP;
        const int row = (corner.row + (place.row + m) * TILE_ROW_STEP) * rows_axis::UP + phase;
        if (row < args.out_rows)
            store_row(&self.sums[m * WARP_SEGMENTS], phase * UP * PHASE_SUMS,
                      plane + row * args.out.row_stride, args, column, corner.channel_end - corner.channel);
    }
}
