/* The load path of the tensor-core kernels: a box of an operand goes to shared memory, with zeros where it
 * leaves the tensor, and is then scaled and shifted in place.
 *
 * One copy moves VECTOR neighbours along the operand's contiguous axis: channels or columns. An item is one
 * such place (channel, column) in every line of the box, or in every PARTS-th row where there are too few
 * places to occupy the threads. A thread works out an item's address once and then steps through its lines.
 * It edits just the items that it copied, so no barrier lies between copy and edit.
 *
 * A Box gives, as constants:
 *   CHANNELS, PLANES, ROWS, COLUMNS   its extents; line = plane * ROWS + row
 *   PLANE_STEP, ROW_STEP              the distance of its planes and rows in the tensor
 *   VECTOR, ALONG_CHANNELS, PARTS     as above
 *   GATHERS                           whether its channels are entries of the source's `chosen` list
 *   PADS_CHANNELS                     see box_corner
 *   SCALE, SHIFT                      a TILE_TERM kind each; SCALE_TYPE and SHIFT_TYPE for arrays
 *   LINE_BYTES, offset(channel, column)   its layout in shared memory */
#pragma once

#include "ptx_async.cuh"
#include "tile_args.h"
#include "types.cuh"

typedef stored_t<TYPE> element;
constexpr int ELEMENT_BYTES = sizeof(element);

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

/* Rounds COUNT floats and stores them with one aligned access. */
template <int STORED, int COUNT> DEVICE void store_packed(void *to, const float *values) {
    constexpr bool PAIRS = sizeof(stored_t<STORED>) == 2 && COUNT > 1;
    if constexpr (PAIRS) {
        packet<uint32_t, COUNT / 2> words;
#pragma unroll
        for (int e = 0; e < COUNT; e += 2)
            words.at[e / 2] = pack<STORED>(values[e], values[e + 1]);
        *(decltype(words) *)to = words;
    } else {
        packet<stored_t<STORED>, COUNT> elements;
#pragma unroll
        for (int e = 0; e < COUNT; e++)
            elements.at[e] = narrow<STORED>(values[e]);
        *(decltype(elements) *)to = elements;
    }
}

/* Where a box starts. Channels from `channel_end` on are zero if the box PADS_CHANNELS, and else left
 * alone: no result depends on them. */
struct box_corner {
    int sample, channel, channel_end, plane, row, column;
};

template <class Box, int THREADS> struct box_loader {
    static constexpr int CHANNEL_VECTOR = Box::ALONG_CHANNELS ? Box::VECTOR : 1;
    static constexpr int COLUMN_VECTOR = Box::ALONG_CHANNELS ? 1 : Box::VECTOR;
    static constexpr int CHANNEL_PLACES = Box::CHANNELS / CHANNEL_VECTOR;
    static constexpr int COLUMN_PLACES = Box::COLUMNS / COLUMN_VECTOR;
    static constexpr int PLACES = CHANNEL_PLACES * COLUMN_PLACES;
    static constexpr int ITEMS = PLACES * Box::PARTS;
    static constexpr int ITEM_ROWS = ceil_div(Box::ROWS, Box::PARTS);
    static constexpr int ITEM_LINES = Box::PLANES * ITEM_ROWS;
    static constexpr int COPY_BYTES = Box::VECTOR * ELEMENT_BYTES;
    static constexpr bool EDITED = Box::SCALE != TILE_TERM_NONE || Box::SHIFT != TILE_TERM_NONE;
    static_assert(Box::CHANNELS % CHANNEL_VECTOR == 0 && Box::COLUMNS % COLUMN_VECTOR == 0, "whole vectors");

    const tile_source &source;
    const box_corner corner;

    struct item {
        bool wanted, inside;
        int part, channel, row, column; /* the last three in the tensor */
        uint32_t offset;                /* in the box */
    };

    METHOD item item_at(uint32_t index) const {
        const uint32_t place = Box::PARTS > 1 ? index % PLACES : index;
        const int channel =
            (Box::ALONG_CHANNELS ? place % CHANNEL_PLACES : place / COLUMN_PLACES) * CHANNEL_VECTOR;
        const int column =
            (Box::ALONG_CHANNELS ? place / CHANNEL_PLACES : place % COLUMN_PLACES) * COLUMN_VECTOR;
        item it;
        it.part = Box::PARTS > 1 ? index / PLACES : 0;
        it.channel = corner.channel + channel;
        const bool exists = index < ITEMS && it.channel < corner.channel_end;
        it.wanted = Box::PADS_CHANNELS ? index < ITEMS : exists;
        if (Box::GATHERS && exists)
            it.channel = __ldg(source.chosen + 1 + it.channel);
        it.row = corner.row + it.part * Box::ROW_STEP;
        it.column = corner.column + column;
        it.inside = exists && (uint32_t)it.column < (uint32_t)source.columns;
        it.offset = Box::offset(channel, column) + it.part * Box::LINE_BYTES;
        return it;
    }

    METHOD int64_t start_of(const item &it, const tile_array &array) const {
        return corner.sample * array.sample_stride + corner.plane * array.plane_stride +
               it.channel * array.channel_stride + it.row * array.row_stride +
               it.column * array.column_stride;
    }

    /* Calls visit(line of the item, planes and rows from its start, offset in the box, inside the tensor). */
    template <class Visit> METHOD void for_lines(const item &it, Visit visit) const {
#pragma unroll
        for (int line = 0; line < ITEM_LINES; line++) {
            const int plane = line / ITEM_ROWS, row = line % ITEM_ROWS * Box::PARTS;
            const int planes = plane * Box::PLANE_STEP, rows = row * Box::ROW_STEP;
            if (row + Box::PARTS <= Box::ROWS || row + it.part < Box::ROWS)
                visit(line, planes, rows, it.offset + (plane * Box::ROWS + row) * Box::LINE_BYTES,
                      it.inside && (uint32_t)(corner.plane + planes) < (uint32_t)source.planes &&
                          (uint32_t)(it.row + rows) < (uint32_t)source.rows);
        }
    }

    static METHOD int64_t step(const tile_array &array, int planes, int rows) {
        return planes * array.plane_stride + rows * array.row_stride;
    }

    METHOD void copy_vectors(char *box, int thread) const {
        constexpr int UNROLL = ITEM_LINES < 4 ? 4 / ITEM_LINES : 1;
#pragma unroll UNROLL
        for (int index = thread; index < ITEMS; index += THREADS) {
            const item it = item_at(index);
            const element *from = (const element *)source.array.data + start_of(it, source.array);
            if (it.wanted)
                for_lines(it, [&](int, int planes, int rows, uint32_t offset, bool inside) {
                    copy_async<COPY_BYTES>(shared_address(box) + offset,
                                           from + step(source.array, planes, rows), inside);
                });
        }
    }

    /* There is no asynchronous copy of two bytes, so a thread loads a batch before it stores any. */
    METHOD void copy_elements(char *box, int thread) const {
        constexpr int LOADS_IN_FLIGHT = 16;
        constexpr int BATCH =
            ITEM_LINES < LOADS_IN_FLIGHT / 2 ? ceil_div(LOADS_IN_FLIGHT, ITEM_LINES + 1) : 1;
#pragma unroll 1
        for (int first = thread; first < ITEMS; first += BATCH * THREADS) {
            item items[BATCH];
            element held[BATCH][ITEM_LINES];
#pragma unroll
            for (int b = 0; b < BATCH; b++) {
                const item &it = items[b] = item_at(first + b * THREADS);
                const element *from = (const element *)source.array.data + start_of(it, source.array);
                for_lines(it, [&](int line, int planes, int rows, uint32_t, bool inside) {
                    held[b][line] = inside ? __ldg(from + step(source.array, planes, rows)) : 0;
                });
            }
#pragma unroll
            for (int b = 0; b < BATCH; b++)
                if (items[b].wanted)
                    for_lines(items[b], [&](int line, int, int, uint32_t offset, bool) {
                        *(element *)(box + offset) = held[b][line];
                    });
        }
    }

    /* Starts the copies, as part of the thread's open batch. */
    METHOD void copy(char *box, int thread) const {
        if constexpr (COPY_BYTES >= 4)
            copy_vectors(box, thread);
        else
            copy_elements(box, thread);
    }

    /* A term's values for one vector of an item. */
    template <int KIND, int TERM_TYPE>
    METHOD void read_term(const tile_term &term, const item &it, int planes, int rows, float none,
                          float (&values)[Box::VECTOR]) const {
        const int64_t start = start_of(it, term.array) + step(term.array, planes, rows);
        const int64_t stride = Box::ALONG_CHANNELS ? term.array.channel_stride : term.array.column_stride;
#pragma unroll
        for (int e = 0; e < Box::VECTOR; e++) {
            if (KIND == TILE_TERM_NONE || KIND == TILE_TERM_NUMBER)
                values[e] = KIND == TILE_TERM_NONE ? none : term.number;
            else if (KIND == TILE_TERM_PER_CHANNEL && !Box::ALONG_CHANNELS && e > 0)
                values[e] = values[0];
            else
                values[e] = load_any<float>(term.array.data, TERM_TYPE, start + e * stride);
        }
    }

    static METHOD void apply(char *place, const float (&scale)[Box::VECTOR],
                             const float (&shift)[Box::VECTOR]) {
        const auto old = *(const packet<element, Box::VECTOR> *)place;
        float values[Box::VECTOR];
#pragma unroll
        for (int e = 0; e < Box::VECTOR; e++)
            values[e] = fmaf(widen<TYPE>(old.at[e]), scale[e], shift[e]);
        store_packed<TYPE, Box::VECTOR>(place, values);
    }

    /* Applies scale and shift, once the thread's copies have landed. The zeros around the tensor stay. */
    METHOD void edit(char *box, int thread) const {
        if constexpr (EDITED) {
#pragma unroll 1
            for (int index = thread; index < ITEMS; index += THREADS) {
                const item it = item_at(index);
                if (!it.inside)
                    continue;
                float scale[Box::VECTOR], shift[Box::VECTOR];
                if (Box::SCALE != TILE_TERM_PER_PIXEL)
                    read_term<Box::SCALE, Box::SCALE_TYPE>(source.scale, it, 0, 0, 1, scale);
                if (Box::SHIFT != TILE_TERM_PER_PIXEL)
                    read_term<Box::SHIFT, Box::SHIFT_TYPE>(source.shift, it, 0, 0, 0, shift);
                for_lines(it, [&](int, int planes, int rows, uint32_t offset, bool inside) {
                    if (!inside)
                        return;
                    if (Box::SCALE == TILE_TERM_PER_PIXEL)
                        read_term<Box::SCALE, Box::SCALE_TYPE>(source.scale, it, planes, rows, 1, scale);
                    if (Box::SHIFT == TILE_TERM_PER_PIXEL)
                        read_term<Box::SHIFT, Box::SHIFT_TYPE>(source.shift, it, planes, rows, 0, shift);
                    apply(box + offset, scale, shift);
                });
            }
        }
    }
};
