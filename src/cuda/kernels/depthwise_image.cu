/* The forward pass of a depthwise layer or, with DATA, its data gradient; overwrites the result.
 *
 * A block streams tiles of the source for a few channels. A thread sums a patch of the result in registers
 * and writes it straight to global memory. Its filter stays in registers too, unless it comes in several
 * turns: the parts of a large one, and for the data gradient the filters of a channel multiplier. */
#include "depthwise_patch.cuh"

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
        const int64_t *strides = args.weight_strides;
        const int64_t offset =
            DATA ? (channel * MULTIPLIER + turn / PARTS) * strides[0] + (TAPS_D - 1 - d) * strides[DEPTH] +
                       (TAPS_H - 1 - h) * strides[HEIGHT] + (TAPS_W - 1 - w) * strides[WIDTH]
                 : channel * strides[0] + d * strides[DEPTH] + h * strides[HEIGHT] + w * strides[WIDTH];
        const bool exists = channel < args.patched.extent[CHANNEL] && d < TAPS_D && h < TAPS_H;
        filter_at(args, owner, turn)[number] = exists ? load<TYPE>(args.weight, offset) : 0;
    }
    __syncthreads();
}

DEVICE void read_filter(const float *staged, part_values &filter) {
#pragma unroll
    for (int number = 0; number < FILTER_FLOATS; number++) {
        const packet<float, 4> four = *(const packet<float, 4> *)(staged + number / 4 * 4);
        const int tap = number / VECTOR;
        filter[tap / (PART_H * TAPS_W)][tap / TAPS_W % PART_H][tap % TAPS_W][number % VECTOR] =
            four.at[number % 4];
    }
}

/* Taps beyond the filter are skipped, as their zeros would turn an infinity nearby into NaN. */
DEVICE void add_part(const cg_box_args &box, const element *window, int part, const part_values &filter,
                     patch_values &sums) {
    for_window_rows(box, window, [&](const window_row &row, int d, int h, int tap_d, int tap_h) {
        if (depth::has(part / height::parts, tap_d) && height::has(part % height::parts, tap_h))
            row.sweep([&](int w, int tap, int v, float value) {
                sums[d][h][w][v] = fmaf(value, filter[tap_d][tap_h][tap][v], sums[d][h][w][v]);
            });
    });
}

/* Writes the first `count` of some neighbours, Piece at a time. */
template <int Piece, int Count> DEVICE void store_pieces(element *to, const float *values, int count) {
#pragma unroll
    for (int first = 0; first < Count; first += Piece) {
        float piece[Piece];
#pragma unroll
        for (int k = 0; k < Piece; k++)
            piece[k] = values[first + k];
        if (first < count)
            store_packet<TYPE>(to, first, piece);
    }
}

DEVICE void store_row(const cg_box_args &box, element *to, const float (&row)[PATCH_W][VECTOR], int columns,
                      int channels) {
    constexpr int WORD = 4 / ELEMENT;
    if constexpr (LAST) {
#pragma unroll
        for (int w = 0; w < PATCH_W; w++, to += box.stride[WIDTH]) {
            if (VECTOR == 1 || box.access_bytes >= VECTOR * ELEMENT)
                store_pieces<VECTOR, VECTOR>(to, row[w], w < columns ? VECTOR : 0);
            else
                store_pieces<1, VECTOR>(to, row[w], w < columns ? channels : 0);
        }
    } else {
        float values[PATCH_W];
#pragma unroll
        for (int w = 0; w < PATCH_W; w++)
            values[w] = row[w][0];
        const bool whole = columns >= PATCH_W;
        if (box.access_bytes == CG_CHUNK_BYTES || (whole && (uint64_t)to % CG_CHUNK_BYTES == 0)) {
            store_pieces<CHUNK, PATCH_W>(to, values, columns);
        } else if (box.access_bytes == CG_CHUNK_BYTES / 2 ||
                   (whole && (uint64_t)to % (CG_CHUNK_BYTES / 2) == 0)) {
            store_pieces<CHUNK / 2, PATCH_W>(to, values, columns);
        } else if (box.access_bytes == 4 || (whole && (uint64_t)to % 4 == 0)) {
            store_pieces<WORD, PATCH_W>(to, values, columns);
        } else if (whole) {
            store<TYPE>(to, 0, values[0]);
            store_pieces<WORD, PATCH_W - WORD>(to + 1, values + 1, PATCH_W);
            store<TYPE>(to, PATCH_W - 1, values[PATCH_W - 1]);
        } else {
            store_pieces<1, PATCH_W>(to, values, columns);
        }
    }
}

DEVICE void store_patch(const cg_box_args &box, const patch &place, int channel, const patch_values &sums) {
    element *corner = (element *)box.data + (int64_t)channel * box.stride[CHANNEL];
#pragma unroll
    for (int a = SAMPLE; a < AXES; a++)
        if (a != CHANNEL && in_use(a))
            corner += (int64_t)place.position[a] * box.stride[a];
#pragma unroll
    for (int d = 0; d < PATCH_D; d++)
#pragma unroll
        for (int h = 0; h < PATCH_H; h++)
            if ((d == 0 || place.position[DEPTH] + d < box.extent[DEPTH]) &&
                (h == 0 || place.position[HEIGHT] + h < box.extent[HEIGHT]))
                store_row(box, corner + (int64_t)d * box.stride[DEPTH] + (int64_t)h * box.stride[HEIGHT],
                          sums[d][h], box.extent[WIDTH] - place.position[WIDTH],
                          box.extent[CHANNEL] - channel);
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

    part_values filter;
    if (TURNS == 1)
        read_filter(filter_at(args, busy ? me.owner : 0, 0), filter);
    float bias[VECTOR] = {};
#pragma unroll
    for (int v = 0; v < VECTOR; v++)
        if (args.bias && channel + v < args.patched.extent[CHANNEL])
            bias[v] = load_any<float>(args.bias, args.bias_type, (channel + v) * args.bias_stride);

    for_tiles<false>(args, self, [&](const tile &at, const char *stage) {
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
                    read_filter(filter_at(args, me.owner, turn), filter);
                const int window =
                    place.source + window_offset(args.source, source_channel + turn / PARTS, turn % PARTS);
                add_part(args.source, (const element *)stage + window, turn % PARTS, filter, sums);
            }
            store_patch(args.patched, place, channel, sums);
        }
    });
}
