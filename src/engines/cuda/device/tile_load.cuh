/* The load path of the tensor-core kernels: a box of an operand goes to shared memory, with zeros where it
 * leaves the tensor, and is then edited in place.
 *
 * One copy moves VECTOR neighbours along the operand's contiguous axis: channels or columns. An item is one
 * such place (channel, column) in every line of the box, or in every PARTS-th row where there are too few
 * places to occupy the threads. LANES threads lie along the contiguous axis, and the rest across it. A thread
 * steps through an item's lines, then on across that axis, so most of an address is worked out once.
 * It edits just the items that it copied, so no barrier lies between copy and edit.
 *
 * A Box gives, as constants:
 *   CHANNELS, PLANES, ROWS, COLUMNS   its extents; line = plane * ROWS + row
 *   PLANE_STEP, ROW_STEP              the distance of its planes and rows in the tensor
 *   VECTOR, ALONG_CHANNELS, PARTS, LANES   as above
 *   GATHERS                           whether its channels are entries of the source's `selected` list
 *   GAPS                              whether the cache's lines also hold much that is not the tensor's
 *   REALIGNS                          see tile_realign.cuh
 *   PADS_CHANNELS                     see box_corner
 *   EDIT                              see edit_args.h
 *   LINE_BYTES, offset(channel, column)   its layout in shared memory */
#pragma once

#include "engines/cuda/device/edit.cuh"
#include "engines/cuda/device/ptx_async.cuh"
#include "engines/cuda/device/tile_args.h"

typedef stored_t<TYPE> element;
constexpr int ELEMENT_BYTES = sizeof(element);

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

/* Where a box starts. Channels from `channel_end` on are zero if the box PADS_CHANNELS, and else left
 * alone: no result depends on them. */
struct box_corner {
    int sample, channel, channel_end, plane, row, column;
};

template <class Box, int THREADS> struct box_loader {
    static constexpr int ALONG = Box::ALONG_CHANNELS ? Box::CHANNELS : Box::COLUMNS;
    static constexpr int ACROSS = Box::ALONG_CHANNELS ? Box::COLUMNS : Box::CHANNELS;
    static constexpr int GROUPS = Box::REALIGNS ? THREADS / WARP * (WARP / Box::LANES) : THREADS / Box::LANES;
    static constexpr int ITEMS = ceil_div(ACROSS * Box::PARTS, GROUPS); /* a thread's items across the axis */
    static constexpr int ITEM_ROWS = ceil_div(Box::ROWS, Box::PARTS);
    static constexpr int ITEM_LINES = Box::PLANES * ITEM_ROWS;
    static constexpr int COPY_BYTES = Box::VECTOR * ELEMENT_BYTES;
    static constexpr bool EDITED = Box::EDIT != 0;
    static_assert(ALONG % Box::VECTOR == 0, "whole vectors");

    const tile_source &source;
    const box_corner corner;

    struct item {
        bool wanted, exists, inside; /* in the box; with its channel in the tensor; with its column too */
        int across;
        int part, channel, row, column; /* the last three in the tensor */
        uint32_t offset;                /* in the box */
    };

    /* Calls visit(position) for each of the thread's positions along the contiguous axis. */
    template <class Visit> static METHOD void for_positions(uint32_t thread, Visit visit) {
        if (thread >= GROUPS * Box::LANES)
            return;
#pragma unroll 1
        for (int along = thread % Box::LANES * Box::VECTOR; along < ALONG; along += Box::LANES * Box::VECTOR)
            visit(along);
    }

    METHOD item item_at(uint32_t thread, int along, int nth) const {
        const uint32_t index = thread / Box::LANES + nth * GROUPS;
        const int across = Box::PARTS > 1 ? index % ACROSS : index;
        const int channel = Box::ALONG_CHANNELS ? along : across,
                  column = Box::ALONG_CHANNELS ? across : along;
        item it;
        it.part = Box::PARTS > 1 ? index / ACROSS : 0;
        it.channel = corner.channel + channel;
        it.across = across;
        it.exists = index < ACROSS * Box::PARTS && it.channel < corner.channel_end;
        it.wanted = Box::PADS_CHANNELS ? index < ACROSS * Box::PARTS : it.exists;
        if (Box::GATHERS && it.exists)
            it.channel = __ldg(source.selected + 1 + it.channel);
        it.row = corner.row + it.part * Box::ROW_STEP;
        it.column = corner.column + column;
        it.inside = it.exists && (uint32_t)it.column < (uint32_t)source.columns;
        it.offset = Box::offset(channel, column) + it.part * Box::LINE_BYTES;
        return it;
    }

    METHOD int64_t start_of(const item &it, const tile_array &array) const {
        return corner.sample * array.sample_stride + corner.plane * array.plane_stride +
               it.channel * array.channel_stride + it.row * array.row_stride +
               it.column * array.column_stride;
    }

    METHOD bool has_line(const item &it, int planes, int rows) const {
        return (uint32_t)(corner.plane + planes) < (uint32_t)source.planes &&
               (uint32_t)(it.row + rows) < (uint32_t)source.rows;
    }

    /* Calls visit(line of the item, planes and rows from its start, offset in the box, inside the tensor). */
    template <class Visit> METHOD void for_lines(const item &it, Visit visit) const {
#pragma unroll
        for (int line = 0; line < ITEM_LINES; line++) {
            const int plane = line / ITEM_ROWS, row = line % ITEM_ROWS * Box::PARTS;
            const int planes = plane * Box::PLANE_STEP, rows = row * Box::ROW_STEP;
            if (row + Box::PARTS <= Box::ROWS || row + it.part < Box::ROWS)
                visit(line, planes, rows, it.offset + (plane * Box::ROWS + row) * Box::LINE_BYTES,
                      it.inside && has_line(it, planes, rows));
        }
    }

    static METHOD int64_t step(const tile_array &array, int planes, int rows) {
        return planes * array.plane_stride + rows * array.row_stride;
    }

    METHOD void copy_vectors(char *box, int thread, int along) const {
        constexpr int UNROLL = ITEM_LINES < 8 ? 8 / ITEM_LINES : 1;
        /* Short of registers elsewhere in the kernel, the compiler would work out each address from scratch.
         */
        constexpr bool EVENLY_SPACED = Box::PARTS == 1 && !Box::GATHERS;
        const tile_array &array = source.array;
        const int64_t spacing = GROUPS * (Box::ALONG_CHANNELS ? array.column_stride : array.channel_stride);
        const element *next = (const element *)array.data + start_of(item_at(thread, along, 0), array);
#pragma unroll UNROLL
        for (int nth = 0; nth < ITEMS; nth++) {
            const item it = item_at(thread, along, nth);
            const element *from =
                EVENLY_SPACED ? settled(next) : (const element *)array.data + start_of(it, array);
            next = from + spacing;
            if (it.wanted)
                for_lines(it, [&](int, int planes, int rows, uint32_t offset, bool inside) {
                    copy_async<COPY_BYTES, Box::GAPS>(shared_address(box) + offset,
                                                      from + step(array, planes, rows), inside);
                });
        }
    }

    /* There is no asynchronous copy of two bytes, so a thread loads a batch before it stores any. */
    METHOD void copy_elements(char *box, int thread, int along) const {
        constexpr int BATCHES =
            ceil_div(ITEMS, ITEM_LINES < TILE_LOADS_IN_FLIGHT ? TILE_LOADS_IN_FLIGHT / ITEM_LINES : 1);
        constexpr int BATCH = ceil_div(ITEMS, BATCHES);
#pragma unroll 1
        for (int first = 0; first < ITEMS; first += BATCH) {
            element held[BATCH][ITEM_LINES];
#pragma unroll
            for (int b = 0; b < BATCH; b++) {
                const item it = item_at(thread, along, first + b);
                const element *from = (const element *)source.array.data + start_of(it, source.array);
                for_lines(it, [&](int line, int planes, int rows, uint32_t, bool inside) {
                    held[b][line] = inside ? __ldg(from + step(source.array, planes, rows)) : 0;
                });
            }
#pragma unroll
            for (int b = 0; b < BATCH; b++) {
                const item it = item_at(thread, along, first + b);
                if (it.wanted)
                    for_lines(it, [&](int line, int, int, uint32_t offset, bool) {
                        *(element *)(box + offset) = held[b][line];
                    });
            }
        }
    }

    /* Starts the copies, as part of the thread's open batch. */
    METHOD void copy(char *box, int thread) const {
        for_positions(thread, [&](int along) {
            if constexpr (COPY_BYTES >= 4)
                copy_vectors(box, thread, along);
            else
                copy_elements(box, thread, along);
        });
    }

    struct vector_coefficients {
        coefficients<float> of[Box::VECTOR];
    };

    /* Sets those of one vector of an item that are PerPixel, or else all the others. */
    template <bool PerPixel>
    METHOD void read_coefficients(const item &it, int planes, int rows, vector_coefficients &given) const {
        for_coefficients<Box::EDIT>([&](auto each) {
            typedef decltype(each) own;
            if constexpr ((own::KIND == CG_COEFFICIENT_ARRAY) == PerPixel) {
                const int64_t *strides = source.edit.coefficients[own::WHICH].strides;
                const tile_array array = {nullptr,    strides[0], strides[1],
                                          strides[2], strides[3], strides[4]};
                const int64_t start = start_of(it, array) + step(array, planes, rows);
                const int64_t stride = Box::ALONG_CHANNELS ? array.channel_stride : array.column_stride;
#pragma unroll
                for (int e = 0; e < Box::VECTOR; e++)
                    given.of[e].at[own::WHICH] =
                        !PerPixel && !Box::ALONG_CHANNELS && e > 0
                            ? given.of[0].at[own::WHICH]
                            : own::template at<float>(source.edit, start + e * stride);
            }
        });
    }

    /* Those that hold for all of an item. */
    METHOD vector_coefficients coefficients_of(const item &it) const {
        vector_coefficients given = {};
        if (it.exists)
            read_coefficients<false>(it, 0, 0, given);
        return given;
    }

    METHOD void edit_item(char *box, const item &it, vector_coefficients given) const {
        for_lines(it, [&](int, int planes, int rows, uint32_t offset, bool inside) {
            if (!inside)
                return;
            read_coefficients<true>(it, planes, rows, given);
            const auto old = *(const packet<element, Box::VECTOR> *)(box + offset);
            float values[Box::VECTOR];
#pragma unroll
            for (int e = 0; e < Box::VECTOR; e++)
                values[e] = rectified<Box::EDIT>(source.edit, widen<TYPE>(old.at[e]), given.of[e]);
            store_packet<TYPE>(box + offset, 0, values);
        });
    }

    /* Applies the edit, once the thread's copies have landed. The zeros around the tensor stay. Along the
     * channels a thread's items share their coefficients; else each is read while the item before is edited.
     */
    METHOD void edit(char *box, int thread) const {
        if constexpr (EDITED)
            for_positions(thread, [&](int along) {
                vector_coefficients next = coefficients_of(item_at(thread, along, 0));
#pragma unroll 1
                for (int nth = 0; nth < ITEMS; nth++) {
                    const vector_coefficients given = next;
                    if (!Box::ALONG_CHANNELS && ITEMS > 1)
                        next = coefficients_of(item_at(thread, along, nth + 1));
                    edit_item(box, item_at(thread, along, nth), given);
                }
            });
    }

    /* Calls visit(offset in the box) for each vector that the thread has copied. */
    template <class Visit> METHOD void for_own_vectors(int thread, Visit visit) const {
        constexpr int UNROLL = ITEM_LINES < 4 ? 4 / ITEM_LINES : 1;
        for_positions(thread, [&](int along) {
#pragma unroll UNROLL
            for (int nth = 0; nth < ITEMS; nth++) {
                const item it = item_at(thread, along, nth);
                if (it.wanted)
                    for_lines(it, [&](int, int, int, uint32_t offset, bool) { visit(offset); });
            }
        });
    }
};
