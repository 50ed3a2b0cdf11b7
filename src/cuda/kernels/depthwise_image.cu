/* The forward pass of a depthwise layer or, with DATA, its data gradient; overwrites the result.
 *
 * A block streams tiles of the source for a few channels. A thread sums a patch of the result in registers
 * and writes it straight to global memory. Its filter stays in registers too, unless it comes in several
 * turns: the parts of a large one, and for the data gradient the filters of a channel multiplier. */
#include "depthwise_result.cuh"

constexpr int TURNS = PARTS * (DATA ? MULTIPLIER : 1);

/* The floats of a turn's filters in shared memory. An odd number of chunks keeps owners in different banks.
 */
constexpr int FILTER_FLOATS = PART_TAPS * VECTOR, FILTER_PITCH = ((FILTER_FLOATS + 3) / 4 | 1) * 4;

DEVICE float *filter_at(const cg_depthwise_args &args, int owner, int turn) {
    return (float *)(dynamic_shared() + args.filters) + (turn * args.owners + owner) * FILTER_PITCH;
}

DEVICE void stage_filters(const cg_depthwise_args &args, int first_channel) {
#pragma unroll 1
    for (int i = threadIdx.x; i < args.owners * TURNS * FILTER_FLOATS; i += blockDim.x) {
        const int number = i % FILTER_FLOATS, turn = i / FILTER_FLOATS % TURNS,
                  owner = i / FILTER_FLOATS / TURNS;
        const int channel = first_channel + owner * VECTOR + number % VECTOR, tap = number / VECTOR,
                  part = turn % PARTS;
        const int d = part / height::parts * PART_D + tap / (PART_H * TAPS_W);
        const int h = part % height::parts * PART_H + tap / TAPS_W % PART_H, w = tap % TAPS_W;
        const bool exists = channel < args.patched.extent[CHANNEL] && d < TAPS_D && h < TAPS_H;
        const int filter = DATA ? channel * MULTIPLIER + turn / PARTS : channel;
        filter_at(args, owner, turn)[number] = exists ? widen<TYPE>(tap_at(args, filter, d, h, w)) : 0;
    }
    __syncthreads();
}

DEVICE void read_filter(uint32_t address, part_values &filter) {
#pragma unroll
    for (int number = 0; number < FILTER_FLOATS; number++) {
        const int tap = number / VECTOR;
        filter[tap / (PART_H * TAPS_W)][tap / TAPS_W % PART_H][tap % TAPS_W][number % VECTOR] =
            __uint_as_float(shared_word<4>(address + number / 4 * CG_CHUNK_BYTES, number % 4));
    }
}

/* Taps beyond the filter are skipped, as their zeros would turn an infinity nearby into NaN. */
DEVICE void add_part(const cg_box_args &box, uint32_t window, int part, const part_values &filter,
                     patch_values &sums) {
    for_window_rows(box, window, [&](const window_row &row, int d, int h, int tap_d, int tap_h) {
        if (depth::has(part / height::parts, tap_d) && height::has(part % height::parts, tap_h))
            row.sweep([&](int w, int tap, int v, float value) {
                sums[d][h][w][v] = fmaf(value, filter[tap_d][tap_h][tap][v], sums[d][h][w][v]);
            });
    });
}

/* A row that starts anywhere. Most are whole, and then take as few stores as their own address allows. */
DEVICE void store_unaligned(element *to, const float *values, int count) {
    constexpr int WORD = 4 / ELEMENT;
    if (count < PATCH_W) {
        store_pieces<1, PATCH_W>(to, values, count);
    } else if ((uint64_t)to % 8 == 0) {
        store_pieces<2 * WORD, PATCH_W>(to, values, PATCH_W);
    } else if (ELEMENT == 4 || (uint64_t)to % 4 == 0) {
        store_pieces<WORD, PATCH_W>(to, values, PATCH_W);
    } else {
        store<TYPE>(to, 0, values[0]);
        store_pieces<WORD, PATCH_W - WORD>(to + 1, values + 1, PATCH_W);
        store<TYPE>(to, PATCH_W - 1, values[PATCH_W - 1]);
    }
}

/* Calls store(where, values) for each row of the patch that lies in the result. */
template <bool Whole, class Store>
DEVICE void for_result_rows(const cg_box_args &box, const patch &place, int channel, const patch_values &sums,
                            Store store) {
    element *corner = corner_of(box, place, channel);
#pragma unroll
    for (int d = 0; d < PATCH_D; d++, corner += box.stride[DEPTH]) {
        element *to = corner;
#pragma unroll
        for (int h = 0; h < PATCH_H; h++, to += box.stride[HEIGHT])
            if (Whole || ((d == 0 || place.position[DEPTH] + d < box.extent[DEPTH]) &&
                          (h == 0 || place.position[HEIGHT] + h < box.extent[HEIGHT])))
                store(to, &sums[d][h][0][0]);
    }
}

/* Channels-last, Piece channels at a time. */
template <int Piece>
DEVICE void store_pixels(const cg_box_args &box, const patch &place, int channel, const patch_values &sums) {
    const int columns = box.extent[WIDTH] - place.position[WIDTH], channels = box.extent[CHANNEL] - channel;
    for_result_rows<false>(box, place, channel, sums, [&](element *to, const float *values) {
#pragma unroll
        for (int w = 0; w < PATCH_W; w++, to += box.stride[WIDTH])
            store_pieces<Piece, VECTOR>(to, values + w * VECTOR, w < columns ? channels : 0);
    });
}

/* Most patches are aligned and inside the result, and get a path without a test. */
DEVICE void store_patch(const cg_box_args &box, const patch &place, int channel, const patch_values &sums) {
    constexpr int PIECE = LAST ? VECTOR : CHUNK;
    const int columns = box.extent[WIDTH] - place.position[WIDTH];
    const bool whole = columns >= PATCH_W && place.position[HEIGHT] + PATCH_H <= box.extent[HEIGHT] &&
                       place.position[DEPTH] + PATCH_D <= box.extent[DEPTH];
    const bool aligned = box.access_bytes >= PIECE * ELEMENT;
    if (whole && aligned) {
        for_result_rows<true>(box, place, channel, sums, [&](element *to, const float *values) {
#pragma unroll
            for (int first = 0; first < PATCH_W * VECTOR;
                 first += PIECE, to += LAST ? box.stride[WIDTH] : PIECE)
                store_pieces<PIECE, PIECE>(to, values + first, PIECE);
        });
    } else if constexpr (LAST) {
        if (aligned)
            store_pixels<VECTOR>(box, place, channel, sums);
        else
            store_pixels<1>(box, place, channel, sums);
    } else if (box.access_bytes >= CG_CHUNK_BYTES / 2) {
        for_result_rows<false>(box, place, channel, sums, [&](element *to, const float *values) {
            store_pieces<CHUNK / 2, PATCH_W>(to, values, columns);
        });
    } else {
        for_result_rows<false>(box, place, channel, sums, [&](element *to, const float *values) {
            store_unaligned(to, values, columns);
        });
    }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1)
    depthwise_image(const __grid_constant__ cg_depthwise_args args) {
    const job self = job_of(args);
    const role me = role_of(args);
    const int first_channel = self.channel_tile * args.patched.size[CHANNEL],
              channel = first_channel + me.owner * VECTOR;
    const int source_channel = DATA ? me.owner * VECTOR * MULTIPLIER : me.owner * VECTOR / MULTIPLIER;
    const bool busy = me.busy && channel < args.patched.extent[CHANNEL];
    mark_picks(args);
    stage_filters(args, first_channel);

    const uint32_t filters = after_barrier(shared_address(filter_at(args, busy ? me.owner : 0, 0)));
    part_values filter;
    if (TURNS == 1)
        read_filter(filters, filter);
    float bias[VECTOR];
#pragma unroll
    for (int v = 0; v < VECTOR; v++)
        bias[v] = bias_at(args, channel + v);

    for_tiles<false>(args, self, [&](const tile &at, uint32_t stage) {
#pragma unroll 1
        for (int number = me.member; busy && number < args.patch_count; number += args.team) {
            const patch place = patch_at(args, at, number);
            if (!place.inside)
                continue;
            patch_values sums;
#pragma unroll
            for (int i = 0; i < PATCH_D * PATCH_H * PATCH_W * VECTOR; i++)
                sums[i / (PATCH_H * PATCH_W * VECTOR)][i / (PATCH_W * VECTOR) % PATCH_H][i / VECTOR % PATCH_W]
                    [i % VECTOR] = bias[i % VECTOR];
#pragma unroll 1
            for (int turn = 0; turn < TURNS; turn++) {
                if (TURNS > 1)
                    read_filter(filters + turn * args.owners * FILTER_PITCH * 4, filter);
                const int window =
                    place.source + window_offset(args.source, source_channel + turn / PARTS, turn % PARTS);
                add_part(args.source, stage + window, turn % PARTS, filter, sums);
            }
            store_patch(args.patched, place, channel, sums);
        }
    });
}
