/* Where a thread of sliding.cu works, and what it loads in a step. */
#pragma once

#include "engines/cuda/device/index.cuh"
#include "engines/cuda/device/tap_axis.cuh"
#include "engines/cuda/sliding/args.h"

typedef tap_axis<DATA, TAPS_H, STRIDE_H, DILATION_H, PAD_PHASE_H> rows_axis;
typedef tap_axis<DATA, TAPS_W, STRIDE_W, DILATION_W, PAD_PHASE_W> columns_axis;

typedef fetched<TYPE, VECTOR> word;

/* A step brings so many rows and columns of the source, and begins a patch, which AGES steps add to. */
constexpr int WINDOW_H = rows_axis::DOWN,
              WINDOW_W = (STRIP - 1) * columns_axis::DOWN + columns_axis::SPAN + 1;
constexpr int PATCH_H = rows_axis::UP, PATCH_W = STRIP * columns_axis::UP;
constexpr int AGES = rows_axis::SPAN / rows_axis::DOWN + 1;

struct thread_place {
    int32_t lane, member, first_word, split;
    int32_t channel, column; /* its first; the column counts in q */
    int32_t begin, end;      /* its rows; none if it is idle */

    DEVICE thread_place of(const sliding_args &args) {
        thread_place self;
        self.member = threadIdx.x;
        self.lane = take_digit(self.member, args.lanes);
        self.split = blockIdx.x;
        self.first_word = take_digit(self.split, args.tiles) * (int32_t)args.lanes.value;
        self.channel = (self.first_word + self.lane) * VECTOR;
        int32_t run = self.split * args.members + self.member;
        self.column = take_digit(run, args.strips) * STRIP;
        const bool busy = self.member < args.members && self.first_word + self.lane < args.words;
        self.begin = busy ? lesser(run * args.run_rows, args.all_rows) : args.all_rows;
        self.end = lesser(self.begin + args.run_rows, args.all_rows);
        return self;
    }
};

/* A step of one sample. */
struct cursor {
    int32_t sample, step;

    DEVICE cursor at(const sliding_args &args, int32_t number) {
        const int32_t step = take_digit(number, args.period);
        return {number, step};
    }

    METHOD void advance(const sliding_args &args) {
        if (++step == (int32_t)args.period.value) {
            step = 0;
            sample++;
        }
    }
};

/* A thread's word of Count neighbouring pixels, in any row of an image. */
template <int Count> struct strip {
    static_assert(Count < 32, "one bit a column");
    char *first;
    uint32_t inside;

    DEVICE strip of(const sliding_image &image, int32_t channel, int32_t column) {
        const int before = lesser(greater(-column, 0), Count),
                  end = lesser(greater(image.columns - column, 0), Count);
        return {image.data + (int64_t)column * image.column_stride + channel * sizeof(stored_t<TYPE>),
                ((1U << end) - 1) & ~((1U << before) - 1)};
    }

    /* Calls visit(column, its address, whether it exists and is wanted). Returns whether the row does. */
    template <class Visit>
    METHOD bool for_row(const sliding_image &image, bool wanted, int32_t sample, int32_t row,
                        Visit visit) const {
        wanted = wanted && within(row, image.rows);
        const uint32_t columns = wanted ? inside : 0;
        char *start =
            first + (int32_t)((uint32_t)sample * image.sample_stride + (uint32_t)row * image.row_stride);
#pragma unroll
        for (int c = 0; c < Count; c++)
            visit(c, start + (int64_t)c * image.column_stride, (columns & 1U << c) != 0);
        return wanted;
    }

    METHOD bool fetch(const sliding_image &image, bool wanted, int32_t sample, int32_t row,
                      word (&to)[Count]) const {
        return for_row(image, wanted, sample, row, [&](int c, const char *from, bool exists) {
            to[c] = exists ? word::from(from, 0) : word{};
        });
    }
};

/* The loads of a step, which are waited for when they are used. */
struct step_words {
    word source[WINDOW_H][WINDOW_W], x[PATCH_H][PATCH_W];
    word norm_input[PATCH_H][PATCH_W]; /* of the patch that the step completes */
    bool has_source;
};

/* It runs AHEAD steps before the arithmetic. */
struct step_loader {
    strip<WINDOW_W> source;
    strip<PATCH_W> x, norm_input;
    cursor at;
    int32_t left; /* of the run's rows; negative while its last ones are completed */

    DEVICE step_loader of(const sliding_args &args, const thread_place &self) {
        sliding_image beside = args.result;
        beside.data = (char *)args.late.norm_input;
        return {strip<WINDOW_W>::of(args.source, self.channel,
                                    args.column_origin + self.column * columns_axis::DOWN),
                strip<PATCH_W>::of(args.x, self.channel, self.column * columns_axis::UP),
                strip<PATCH_W>::of(beside, self.channel, self.column * columns_axis::UP),
                cursor::at(args, self.begin), self.end > self.begin ? self.end - self.begin : -AGES};
    }

    METHOD void fetch(const sliding_args &args, step_words &to) {
        to.has_source = false;
#pragma unroll
        for (int h = 0; h < WINDOW_H; h++)
            to.has_source |= source.fetch(args.source, left > 1 - AGES, at.sample,
                                          args.row_origin + at.step * WINDOW_H + h, to.source[h]);
#pragma unroll
        for (int h = 0; SUMS && h < PATCH_H; h++)
            x.fetch(args.x, left > 0, at.sample, at.step * PATCH_H + h, to.x[h]);
#pragma unroll
        for (int h = 0; GRADIENT_SUMS && h < PATCH_H; h++)
            norm_input.fetch(args.result, left > 1 - AGES, at.sample, (at.step - (AGES - 1)) * PATCH_H + h,
                             to.norm_input[h]);
        at.advance(args);
        left--;
    }
};
