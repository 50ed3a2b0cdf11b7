/* Channels-last depthwise layers, straight from global memory to registers and back.
 *
 * A thread has one *word* of VECTOR channels, with their filters, and a STRIP of columns. It slides down a
 * run of rows, from one sample into the next. Each step brings new rows of the source, and adds them to the
 * patches of the result that they reach; the oldest is then complete. Neighbouring threads have neighbouring
 * words, so any even count of 16-bit channels is read in whole sectors.
 *
 * It WRITES y or, with DATA, x's gradient. With DATA it also, or only, SUMS the weight's gradient: each pair
 * that meets is multiplied with x's patch as well. With BIAS, the part of the source that is BIAS_AGE steps
 * and BIAS_COLUMN columns from a patch's first is added up too. Those sums are left for reduce/split_k.cu. */
#include "engines/cuda/device/epilogue.cuh"
#include "engines/cuda/sliding/filters.cuh"
#include "engines/cuda/sliding/norm_sums.cuh"

static_assert(DATA || !SUMS, "the weight's gradient comes with the patches of x");

typedef float patch_values[PATCH_H][PATCH_W][VECTOR];

DEVICE word word_of(const float (&values)[VECTOR]) {
    return {{{VECTOR > 1 ? pack<TYPE>(values[0], values[VECTOR - 1]) : __float_as_uint(values[0])}}};
}

struct slider {
    filter_values filter, filter_sums = {};
    float start[VECTOR], bias_sums[1][VECTOR] = {};
    patch_values sums[AGES] = {}, x[AGES] = {};

    METHOD void begin_patch(const step_words &words) {
#pragma unroll
        for (int age = AGES - 1; age >= 0; age--)
#pragma unroll
            for (int i = 0; i < PATCH_H * PATCH_W * VECTOR; i++) {
                const int h = i / (PATCH_W * VECTOR), w = i / VECTOR % PATCH_W, v = i % VECTOR;
                if (WRITES)
                    sums[age][h][w][v] = age > 0 ? sums[age - 1][h][w][v] : start[v];
                if (SUMS)
                    x[age][h][w][v] = age > 0 ? x[age - 1][h][w][v] : words.x[h][w][v];
            }
    }

    METHOD void add(int row, int column, int v, float value) {
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) {
            const int tap_w = tap / TAPS_H,
                      tap_h = DATA ? tap % TAPS_H : TAPS_H - 1 - tap % TAPS_H; /* oldest first */
            const int distance = column - columns_axis::reach(tap_w);
            if (rows_axis::reach(tap_h) % WINDOW_H != row || distance < 0 ||
                distance % columns_axis::DOWN != 0 || distance / columns_axis::DOWN >= STRIP)
                continue;
            const int age = rows_axis::reach(tap_h) / WINDOW_H, h = rows_axis::phase(tap_h);
            const int w = distance / columns_axis::DOWN * columns_axis::UP + columns_axis::phase(tap_w);
            if (WRITES)
                sums[age][h][w][v] = fmaf(value, filter[tap_h][tap_w][v], sums[age][h][w][v]);
            if (SUMS)
                filter_sums[tap_h][tap_w][v] = fmaf(value, x[age][h][w][v], filter_sums[tap_h][tap_w][v]);
        }
    }

    METHOD void step(const step_words &words, bool owns_source) {
        begin_patch(words);
        if (!words.has_source)
            return;
#pragma unroll
        for (int i = 0; i < WINDOW_H * WINDOW_W * VECTOR; i++) {
            const int row = i / (WINDOW_W * VECTOR), column = i / VECTOR % WINDOW_W, v = i % VECTOR;
            const float value = words.source[row][column][v];
            add(row, column, v, value);
            if (BIAS && column >= BIAS_COLUMN && column < BIAS_COLUMN + STRIP && owns_source)
                bias_sums[0][v] += value;
        }
    }
};

/* Goes over the thread's part of the result again, and replaces what is not finite from device/exact.cuh. */
static __device__ __noinline__ void recompute(const sliding_args &args) {
    const thread_place self = thread_place::of(args);
    const sliding_image &image = args.result;
#pragma unroll 1
    for (int64_t i = 0; i < (int64_t)(self.end - self.begin) * PATCH_H * PATCH_W * VECTOR; i++) {
        const cursor at = cursor::at(args, self.begin + (int32_t)(i / (PATCH_H * PATCH_W * VECTOR)));
        const int own = (int)(i % (PATCH_H * PATCH_W * VECTOR)), channel = self.channel + own % VECTOR;
        const int row = at.step * PATCH_H + own / (PATCH_W * VECTOR),
                  column = self.column * columns_axis::UP + own / VECTOR % PATCH_W;
        if (row >= image.rows || column >= image.columns)
            continue;
        char *pixel = image.data + at.sample * image.sample_stride + row * image.row_stride +
                      column * image.column_stride;
        if (!is_finite(load<TYPE>(pixel, channel)))
            store<TYPE>(pixel, channel,
                        epilogue<EPILOGUE>::apply(
                            args.epilogue, channel,
                            exact_image<DATA>(args.exact, {{at.sample, channel, 0, row, column}})));
    }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1)
    depthwise_sliding(const __grid_constant__ sliding_args args) {
    const thread_place self = thread_place::of(args);
    const strip<PATCH_W> result =
        strip<PATCH_W>::of(args.result, self.channel, self.column * columns_axis::UP);
    step_loader loader = step_loader::of(args, self);
    cursor oldest = loader.at;
    oldest.step -= AGES - 1;
    const int32_t rows = self.end - self.begin;
    join_stream();

    step_words ring[AHEAD];
#pragma unroll
    for (step_words &words : ring)
        loader.fetch(args, words);
    slider own;
#pragma unroll
    for (int v = 0; v < VECTOR; v++)
        own.start[v] = rows > 0 ? epilogue<EPILOGUE>::start<float>(args.epilogue, self.channel + v) : 0;
    if (WRITES)
        read_filters(args, self, own.filter);

    norm_sums for_norm;
    for_norm.begin(args, self);

    bool suspect = false;
#pragma unroll 1
    for (int32_t done = 0; rows > 0 && done < rows + AGES - 1;) {
#pragma unroll
        for (step_words &words : ring) {
            own.step(words, within(done - BIAS_AGE, rows));
            if (!GRADIENT_SUMS)
                loader.fetch(args, words);
            const patch_values &complete = own.sums[AGES - 1];
#pragma unroll
            for (int h = 0; WRITES && h < PATCH_H; h++) {
                word row[PATCH_W];
                const bool stored =
                    result.for_row(args.result, within(done - (AGES - 1), rows), oldest.sample,
                                   oldest.step * PATCH_H + h, [&](int w, char *to, bool exists) {
                                       row[w] = word_of(complete[h][w]);
                                       if (exists)
                                           *(word::words_t *)to = row[w].words;
                                   });
                if (NORM_SUMS && stored)
                    for_norm.add(args, row, words.norm_input[h], result.inside);
            }
            if (GRADIENT_SUMS)
                loader.fetch(args, words);
            suspect |= WRITES && are_suspect(complete);
            oldest.advance(args);
            done++;
        }
    }

#pragma unroll
    for (int h = 0; SUMS && h < TAPS_H; h++)
        leave_sums(args, self, own.filter_sums[h], args.weight_gradient, TAPS, h * TAPS_W);
    if (BIAS)
        leave_sums(args, self, own.bias_sums, args.bias_gradient, 1, 0);
    if (NORM_SUMS)
        for_norm.leave(args, self);
    if (suspect)
        recompute(args);
}
