/* Overwrites a dense tensor of small planes with the same one in the other layout. Constants: TYPE, and
 * whether it ROUNDS to that from channels-first float32.
 *
 * A group is the channels of one packet, with all their pixels. Channels first, a block's groups are one
 * aligned run of memory whatever the size of a plane, so both sides move whole packets. Shared memory holds
 * that run, with the groups an odd number of packets apart, which spreads them over the banks. */
#include "engines/cuda/copy/transpose_args.h"
#include "engines/cuda/device/index.cuh"

typedef stored_t<TYPE> element;
typedef packet<uint32_t, CG_TRANSPOSE_PACKET_BYTES / 4> words;
constexpr int GROUP_CHANNELS = CG_TRANSPOSE_PACKET_BYTES / sizeof(element);

/* The same elements in the channels-first tensor. */
#if ROUNDS
typedef packet<float, GROUP_CHANNELS> first_words;

DEVICE words rounded(const first_words &wide) {
    words narrow;
#pragma unroll
    for (int i = 0; i < GROUP_CHANNELS / 2; i++)
        narrow.at[i] = pack<TYPE>(wide.at[2 * i], wide.at[2 * i + 1]);
    return narrow;
}
#else
typedef words first_words;

DEVICE words rounded(const words &same) { return same; }
#endif

/* A block's groups. Its threads number their packets in the order of the side at hand. */
struct tile {
    const cg_transpose_args &args;
    first_words *first;
    words *last, *shared;
    int pixels, pitch, groups;

    METHOD tile(const cg_transpose_args &arguments, words *memory)
        : args(arguments), shared(memory), pixels((int)args.pixels.value), pitch(pixels | 1) {
        int32_t sample = blockIdx.x;
        const int group = take_digit(sample, args.sample_blocks) << args.group_bits;
        const int64_t start = (int64_t)sample * args.groups * pixels;
        first = (first_words *)args.first + start + (int64_t)group * pixels;
        last = (words *)args.last + start + group;
        groups = lesser(1 << args.group_bits, args.groups - group);
    }

    /* These call visit(the thread's turn, a packet in the tensor, its first element in shared memory). */
    template <class Visit> METHOD void for_first(Visit visit) const {
#pragma unroll
        for (int turn = 0; turn < CG_TRANSPOSE_PACKETS; turn++) {
            const int32_t number = turn * CG_TRANSPOSE_THREADS + threadIdx.x;
            int32_t group = number;
            const int within = take_digit(group, args.pixels);
            if (group < groups)
                visit(turn, first[number], (element *)&shared[group * pitch + within]);
        }
    }

    template <class Visit> METHOD void for_last(Visit visit) const {
#pragma unroll
        for (int turn = 0; turn < CG_TRANSPOSE_PACKETS; turn++) {
            const int number = turn * CG_TRANSPOSE_THREADS + threadIdx.x;
            const int pixel = number >> args.group_bits, group = number - (pixel << args.group_bits);
            if (group < groups && pixel < pixels)
                visit(turn, last[(int64_t)pixel * args.groups + group],
                      (element *)&shared[group * pitch] + pixel);
        }
    }
};

union channels {
    words whole;
    element each[GROUP_CHANNELS];
};

DEVICE void transpose_to_last(const tile &own) {
    first_words held[CG_TRANSPOSE_PACKETS];
    own.for_first([&](int turn, const first_words &from, element *) { held[turn] = from; });
    own.for_first(
        [&](int turn, const first_words &, element *place) { *(words *)place = rounded(held[turn]); });
    __syncthreads();
    own.for_last([&](int, words &to, const element *place) {
        channels pixel;
#pragma unroll
        for (int c = 0; c < GROUP_CHANNELS; c++)
            pixel.each[c] = place[c * own.pixels];
        to = pixel.whole;
    });
}

DEVICE void transpose_to_first(const tile &own) {
    channels held[CG_TRANSPOSE_PACKETS];
    own.for_last([&](int turn, const words &from, element *) { held[turn].whole = from; });
    own.for_last([&](int turn, const words &, element *place) {
#pragma unroll
        for (int c = 0; c < GROUP_CHANNELS; c++)
            place[c * own.pixels] = held[turn].each[c];
    });
    __syncthreads();
    own.for_first([&](int, first_words &to, const element *place) { to = *(const first_words *)place; });
}

extern "C" __global__ void __launch_bounds__(CG_TRANSPOSE_THREADS)
    transpose(const __grid_constant__ cg_transpose_args args) {
    __shared__ words memory[CG_TRANSPOSE_THREADS * (CG_TRANSPOSE_PACKETS + 1)];
    const tile own(args, memory);
    join_stream();
    if (ROUNDS || args.to_last)
        transpose_to_last(own);
    else
        transpose_to_first(own);
}
