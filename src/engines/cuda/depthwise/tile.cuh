/* The depthwise kernels' load path: boxes of the operands stream through two stages of shared memory.
 *
 * A box keeps its tensor's type and layout, and holds zeros where it leaves the tensor. It is copied in
 * chunks of 16 bytes along the contiguous axis, each in as few accesses as alignment allows. A thread takes a
 * strip of chunks that differ only in the next axis, so it works out one address for several. It then edits
 * those same chunks in place. Box sizes are run-time values, so that they can fit any image without a new
 * compile.
 *
 * Constants: TYPE; LAST for channels-last; RANK, the spatial axes in use; SOURCE_EDITED and PATCHED_EDITED,
 * with SOURCE_ACTIVATION and PATCHED_ACTIVATION.
 */
#pragma once

#include "engines/cuda/depthwise/args.h"
#include "engines/cuda/device/edit.cuh"
#include "engines/cuda/device/index.cuh"
#include "engines/cuda/device/ptx_async.cuh"

enum { SAMPLE, CHANNEL, DEPTH, HEIGHT, WIDTH, AXES };

typedef stored_t<TYPE> element;
constexpr int ELEMENT = sizeof(element), CHUNK = CG_CHUNK_BYTES / ELEMENT;
constexpr int INNER = LAST ? CHANNEL : WIDTH, ALONG = LAST ? WIDTH : HEIGHT;

DEVICE constexpr bool in_use(int axis) { return axis < DEPTH || axis >= AXES - RANK; }

/* The axes from the fastest in memory to the slowest. */
DEVICE constexpr int axis_by_speed(int rank) {
    return !LAST ? WIDTH - rank : rank == 0 ? CHANNEL : rank == AXES - 1 ? SAMPLE : AXES - rank;
}

DEVICE int take_digit(int &number, cg_small_divisor radix) {
    const int whole = number;
    number = (int)__umulhi((uint32_t)whole << 1, radix.multiplier);
    return whole - number * (int)radix.value;
}

/* A tile's number along each axis. */
struct tile {
    int index[AXES];
};

DEVICE int start_of(const cg_box_args &box, const tile &at, int axis) {
    return box.origin[axis] + at.index[axis] * box.advance[axis];
}

/* ---- Edits ---- */

/* What is done to one channel of one sample. A box has a table of them. */
struct alignas(8) plane_edit : coefficients<float> {};

/* As a scale, it marks a plane that is not chosen. It is a signalling NaN, which arithmetic never gives. */
constexpr uint32_t LEFT_OUT = 0xff800001;

DEVICE bool is_selected(plane_edit edit) { return __float_as_uint(edit.at[CG_SCALE]) != LEFT_OUT; }

DEVICE plane_edit *table_of(const cg_box_args &box, int stage) {
    return (plane_edit *)(dynamic_shared() + box.table + stage * box.table_step);
}

DEVICE void fill_table(const cg_box_args &box, const tile &at, int stage) {
    const cg_plane_edits &edits = box.edits;
#pragma unroll 1
    for (int i = threadIdx.x; i < box.size[SAMPLE] * box.size[CHANNEL]; i += blockDim.x) {
        const int sample = start_of(box, at, SAMPLE) + i / box.size[CHANNEL];
        const int channel = start_of(box, at, CHANNEL) + i % box.size[CHANNEL];
        plane_edit edit = {};
        edit.at[CG_SCALE] = __uint_as_float(LEFT_OUT);
        if (sample < box.extent[SAMPLE] && channel < box.extent[CHANNEL] &&
            holds(edits.selections[SAMPLE], sample) && holds(edits.selections[CHANNEL], channel)) {
            for_coefficients<CG_ANY_EDIT>([&](auto each) {
                const int64_t *strides = edits.edit.coefficients[each.WHICH].strides;
                edit.at[each.WHICH] = each.template at<float>(edits.edit, sample * strides[SAMPLE] +
                                                                              channel * strides[CHANNEL]);
            });
            if (!is_selected(edit)) /* the caller's own NaN */
                edit.at[CG_SCALE] = __uint_as_float(~0u);
        }
        table_of(box, stage)[i] = edit;
    }
}

/* ---- Strips ---- */

struct strip {
    const element *from;
    int to;             /* bytes into shared memory */
    int elements;       /* of a chunk that are in the tensor and wanted, if its row is; may be any number */
    int row;            /* of the box, along ALONG */
    int first_position; /* of the box's row 0, in the tensor */
    int plane;          /* its place in the table */
};

template <bool Edited>
DEVICE strip strip_at(const cg_box_args &box, const tile &at, int stage, int base, int number) {
    strip self = {(const element *)box.data, 0, 0, 0, 0, 0};
    int64_t offset = 0;
    bool inside = true;
#pragma unroll
    for (int rank = 0; rank < AXES; rank++) {
        const int axis = axis_by_speed(rank);
        if (!in_use(axis))
            continue;
        const int i =
            axis == SAMPLE ? number : take_digit(number, box.lanes[axis]) * (axis == INNER ? CHUNK : 1);
        const int position = start_of(box, at, axis) + i;
        offset += axis == INNER ? position : (int64_t)position * box.stride[axis];
        self.to += i * (axis == INNER ? ELEMENT : box.pitch[axis]);
        self.plane += axis == CHANNEL ? i : axis == SAMPLE ? i * box.size[CHANNEL] : 0;
        if (axis == INNER)
            self.elements = box.extent[axis] - position;
        if (axis == ALONG)
            self.row = i, self.first_position = position - i;
        else
            inside = inside && within(position, box.extent[axis]);
    }
    if (Edited && !LAST)
        inside = inside && is_selected(table_of(box, stage)[self.plane]);
    self.from += offset;
    self.elements = inside ? self.elements : 0;
    self.to += base + box.offset;
    return self;
}

/* Whether the strip has more than `chunks` left. */
DEVICE bool has_more(const cg_box_args &box, const strip &self, int chunks = 0) {
    return self.row + chunks * (int)box.lanes[ALONG].value < (in_use(ALONG) ? box.size[ALONG] : 1);
}

/* Of the strip's current chunk. */
DEVICE int elements_of(const cg_box_args &box, const strip &self) {
    return !in_use(ALONG) || within(self.first_position + self.row, box.extent[ALONG]) ? self.elements : 0;
}

DEVICE void advance(const cg_box_args &box, strip &self) {
    self.from = (const element *)((const char *)self.from + box.strip_stride);
    self.to += box.strip_pitch;
    self.row += in_use(ALONG) ? (int)box.lanes[ALONG].value : 1;
}

template <int Bytes> DEVICE void copy_chunk(const cg_box_args &box, strip &self) {
#pragma unroll
    for (int byte = 0; byte < CG_CHUNK_BYTES; byte += Bytes)
        copy_async<Bytes>(shared_address(dynamic_shared()) + self.to + byte, self.from + byte / ELEMENT,
                          byte / ELEMENT < elements_of(box, self));
    advance(box, self);
}

template <int Bytes> DEVICE void copy_strip(const cg_box_args &box, strip self) {
#pragma unroll 1
    while (in_use(ALONG) && Bytes > 4 && has_more(box, self, 1)) {
        copy_chunk<Bytes>(box, self);
        copy_chunk<Bytes>(box, self);
    }
#pragma unroll 1
    while (has_more(box, self))
        copy_chunk<Bytes>(box, self);
}

/* There is no asynchronous copy of two bytes, so the thread waits for these, once for a batch of chunks. */
DEVICE void copy_odd_strip(const cg_box_args &box, strip self) {
    constexpr int BATCH = in_use(ALONG) ? CG_ODD_BATCH : 1;
    if (!in_use(ALONG) && (uint64_t)self.from % 4 == 0 && (self.elements >= CHUNK || self.elements == 0))
        return copy_chunk<4>(box, self); /* as in every other row of an odd length */
#pragma unroll 1
    while (has_more(box, self)) {
        uint32_t held[BATCH][CG_CHUNK_BYTES / 2];
        strip ahead = self;
#pragma unroll
        for (int b = 0; b < BATCH; b++, advance(box, ahead)) {
            const int elements = has_more(box, ahead) ? elements_of(box, ahead) : 0;
#pragma unroll
            for (int k = 0; k < CG_CHUNK_BYTES / 2; k++)
                held[b][k] = k < elements ? __ldg((const uint16_t *)ahead.from + k) : 0;
        }
#pragma unroll
        for (int b = 0; b < BATCH; b++, advance(box, self)) {
            packet_words<element, CHUNK> words;
#pragma unroll
            for (int k = 0; k < CG_CHUNK_BYTES / 4; k++)
                words.at[k] = held[b][2 * k] | held[b][2 * k + 1] << 16;
            if (has_more(box, self))
                *(decltype(words) *)(dynamic_shared() + self.to) = words;
        }
    }
}

template <bool Edited> DEVICE void copy_box(const cg_box_args &box, const tile &at, int stage, int base) {
#pragma unroll 1
    for (int number = threadIdx.x; number < box.strips; number += blockDim.x) {
        const strip self = strip_at<Edited>(box, at, stage, base, number);
        if (box.access_bytes == 16)
            copy_strip<16>(box, self);
        else if (box.access_bytes == 8)
            copy_strip<8>(box, self);
        else if (ELEMENT == 4 || box.access_bytes == 4)
            copy_strip<4>(box, self);
        else
            copy_odd_strip(box, self);
    }
}

template <int Activation> DEVICE void edit_box(const cg_box_args &box, const tile &at, int stage, int base) {
    constexpr int PLANES = LAST ? CHUNK : 1;
#pragma unroll 1
    for (int number = threadIdx.x; number < box.strips; number += blockDim.x) {
        strip self = strip_at<true>(box, at, stage, base, number);
        plane_edit edits[PLANES];
#pragma unroll
        for (int k = 0; k < PLANES; k++)
            edits[k] = table_of(box, stage)[self.plane + k];
#pragma unroll 1
        for (; has_more(box, self); advance(box, self)) {
            const int elements = elements_of(box, self);
            if (elements <= 0)
                continue;
            const auto chunk = fetched<TYPE, CHUNK>::from(dynamic_shared() + self.to, 0);
            float values[CHUNK];
#pragma unroll
            for (int k = 0; k < CHUNK; k++) {
                const plane_edit edit = edits[k % PLANES];
                const bool kept = LAST ? is_selected(edit) : k < elements;
                values[k] =
                    kept ? cg_activate(Activation, box.edits.edit.slope, edited<float>(chunk[k], edit)) : 0;
            }
            store_packet<TYPE>(dynamic_shared() + self.to, 0, values);
        }
    }
}

/* ---- The pipeline ---- */

/* A job is a tile's worth of channels, of all samples or of one. Neighbouring blocks take neighbouring jobs,
 * which share cache lines. */
struct job {
    int channel_tile, sample, split;
};

DEVICE job job_of(const cg_depthwise_args &args) {
    int64_t rest = blockIdx.x;
    const int channel_tile = (int)take_digit(rest, args.tiles[CHANNEL]);
    return {channel_tile, (int)rest / args.splits, (int)rest % args.splits};
}

DEVICE tile tile_at(const cg_depthwise_args &args, job self, int64_t number) {
    tile at = {};
#pragma unroll
    for (int axis = WIDTH; axis >= DEPTH; axis--)
        if (in_use(axis))
            at.index[axis] = (int)take_digit(number, args.tiles[axis]);
    at.index[CHANNEL] = self.channel_tile;
    at.index[SAMPLE] = self.sample + (int)number;
    return at;
}

/* The whole block calls this first. */
DEVICE void mark_selections(const cg_depthwise_args &args) {
#pragma unroll 1
    for (int axis = SAMPLE; axis <= CHANNEL; axis++) {
        if (SOURCE_EDITED)
            mark_indices(args.source.edits.selections[axis]);
        if (PATCHED_EDITED)
            mark_indices(args.patched.edits.selections[axis]);
    }
}

/* Calls compute(tile, its stage's address) for each of the block's tiles, while the next one is on its way.
 * One barrier a tile does for both directions: it also shows that the other stage is no longer being read. */
template <bool LoadsPatched, class Compute>
DEVICE void for_tiles(const cg_depthwise_args &args, job self, Compute compute) {
    tile landed = {}, next = {};
    bool has_landed = false;
    int stage = 0; /* the next tile's */
#pragma unroll 1
    for (int64_t number = self.split;; number += args.splits, stage ^= 1) {
        const bool has_next = number < args.tile_count;
        const int next_base = args.scratch + stage * args.stage_bytes;
        const int landed_base = args.scratch + (stage ^ 1) * args.stage_bytes;
        next = tile_at(args, self, number);
        if (SOURCE_EDITED && has_next)
            fill_table(args.source, next, stage);
        if (PATCHED_EDITED && has_next)
            fill_table(args.patched, next, stage);
        copies_wait<0>();
        if (SOURCE_EDITED && has_landed)
            edit_box<SOURCE_ACTIVATION>(args.source, landed, stage ^ 1, landed_base);
        if (PATCHED_EDITED && has_landed)
            edit_box<PATCHED_ACTIVATION>(args.patched, landed, stage ^ 1, landed_base);
        __syncthreads();

        if (has_next) {
            copy_box<SOURCE_EDITED>(args.source, next, stage, next_base);
            if (LoadsPatched)
                copy_box<PATCHED_EDITED>(args.patched, next, stage, next_base);
            copies_commit();
        }
        if (has_landed)
            compute(landed, after_barrier(shared_address(dynamic_shared()) + landed_base));
        if (!has_next)
            return;
        landed = next;
        has_landed = true;
    }
}
