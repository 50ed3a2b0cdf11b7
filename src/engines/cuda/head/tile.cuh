/* How the warps of head.cu divide the images.
 *
 * A warp takes every parts-th *tile* of one sample: all channels of TILE_PIXELS pixels. A thread has CHANNELS
 * of them for PIXELS pixels, in packets along x's contiguous axis. TEAM lanes have the same pixels. They deal
 * those out for y, of which each moves only the pixels that it *owns*. */
#pragma once

#include "engines/cuda/device/index.cuh"
#include "engines/cuda/head/args.h"

typedef stored_t<TYPE> element;
constexpr int VECTOR = HEAD_PACKET_BYTES / sizeof(element);
typedef fetched<TYPE, VECTOR> x_packet;

constexpr int CHANNELS = CHANNELS_LAST ? VECTOR : HEAD_PACKETS,
              PIXELS = CHANNELS_LAST ? HEAD_PACKETS : VECTOR;
constexpr int TEAMS = WARP / TEAM, TILE_PIXELS = TEAMS * PIXELS;
constexpr int OWNERS = TEAM < PIXELS ? TEAM : PIXELS, OWNED = PIXELS / OWNERS;

/* In lanes. Neighbouring lanes have neighbouring packets. */
constexpr int MEMBER_STEP = CHANNELS_LAST ? 1 : TEAMS, TEAM_STEP = CHANNELS_LAST ? TEAM : 1;

/* Among a thread's, for an element of a packet. */
DEVICE constexpr int channel_in(int packet, int e) { return CHANNELS_LAST ? e : packet; }
DEVICE constexpr int pixel_in(int packet, int e) { return CHANNELS_LAST ? packet : e; }

struct thread_place {
    int32_t warp, sample, part; /* the first in the grid */
    int team, member;

    DEVICE thread_place of(const head_args &args) {
        const int32_t warp = blockIdx.x * HEAD_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
        int32_t sample = warp;
        const int32_t part = take_digit(sample, args.parts);
        return {warp, sample, part, lane / TEAM_STEP % TEAMS, lane / MEMBER_STEP % TEAM};
    }

    METHOD int channel(int c) const { return member * CHANNELS + c; }
    METHOD bool has_channels(const head_args &args) const { return channel(0) < args.channels; }

    /* These count from a tile's `start`. */
    METHOD int pixel(int p) const { return CHANNELS_LAST ? p * TEAMS + team : team * PIXELS + p; }
    METHOD int owned_pixel(int j) const { return pixel(j * OWNERS + member); }

    METHOD int32_t first_start() const { return part * TILE_PIXELS; }
    DEVICE int32_t step(const head_args &args) { return (int32_t)args.parts.value * TILE_PIXELS; }
};

DEVICE element *element_at(const tile_array &image, int sample, int channel, int32_t pixel) {
    return (element *)image.data + sample * image.sample_stride + channel * image.channel_stride +
           pixel * image.column_stride;
}

/* A thread's packets of a tile of x, or of an image with its strides. */
struct packet_places {
    int64_t first, spacing;
    int32_t pixels; /* from its first one to the end */

    DEVICE packet_places of(const head_args &args, const thread_place &self, int32_t start) {
        const tile_array &x = args.x;
        const int32_t pixel = start + self.pixel(0);
        return {self.sample * x.sample_stride + self.channel(0) * x.channel_stride + pixel * x.column_stride,
                CHANNELS_LAST ? TEAMS * x.column_stride : x.channel_stride,
                self.has_channels(args) ? args.pixels - pixel : 0};
    }

    METHOD bool has(int packet) const { return (CHANNELS_LAST ? packet * TEAMS : 0) < pixels; }
    METHOD int64_t offset(int packet) const { return first + packet * spacing; }

    METHOD x_packet fetch(const void *image, int packet) const {
        return has(packet) ? x_packet::from(image, offset(packet)) : x_packet{};
    }
};

/* Reads such an image one tile ahead, with zeros beyond its end. */
struct tile_reader {
    const void *image;
    x_packet held[HEAD_PACKETS];

    METHOD void begin(const head_args &args, const thread_place &self) {
        const packet_places places = packet_places::of(args, self, self.first_start());
#pragma unroll
        for (int packet = 0; packet < HEAD_PACKETS; packet++)
            held[packet] = places.fetch(image, packet);
    }

    METHOD x_packet take(const packet_places &next, int packet) {
        const x_packet own = held[packet];
        held[packet] = next.fetch(image, packet);
        return own;
    }
};

/* The same for y. */
struct y_reader {
    element ahead[OWNED][OUTPUTS];
    float owned[OWNED][OUTPUTS];

    METHOD void fetch(const head_args &args, const thread_place &self, int32_t start) {
#pragma unroll
        for (int i = 0; i < OWNED * OUTPUTS; i++) {
            const int32_t pixel = start + self.owned_pixel(i / OUTPUTS);
            ahead[i / OUTPUTS][i % OUTPUTS] = self.member < OWNERS && pixel < args.pixels
                                                  ? *element_at(args.y, self.sample, i % OUTPUTS, pixel)
                                                  : 0;
        }
    }

    /* The whole warp calls it. Gives the values of all the thread's pixels. */
    METHOD void take(const head_args &args, const thread_place &self, int32_t next_start,
                     float (&values)[PIXELS][OUTPUTS]) {
#pragma unroll
        for (int i = 0; i < OWNED * OUTPUTS; i++)
            owned[i / OUTPUTS][i % OUTPUTS] = widen<TYPE>(ahead[i / OUTPUTS][i % OUTPUTS]);
        fetch(args, self, next_start);
#pragma unroll
        for (int i = 0; i < PIXELS * OUTPUTS; i++) {
            const int p = i / OUTPUTS, k = i % OUTPUTS;
            values[p][k] = TEAM == 1 ? owned[p][k]
                                     : __shfl_sync(ALL_LANES, owned[p / OWNERS][k],
                                                   self.team * TEAM_STEP + p % OWNERS * MEMBER_STEP);
        }
    }
};

/* Adds up a team's sums. Each member is left with those of the pixels that it owns, in the first places. */
template <int Bit = 1> DEVICE void add_members(const thread_place &self, float (&sums)[PIXELS][OUTPUTS]) {
    if constexpr (Bit < TEAM) {
        constexpr bool HALVES = Bit < PIXELS;
        const bool upper = self.member & Bit;
#pragma unroll
        for (int i = 0; i < (HALVES ? PIXELS / Bit / 2 : 1) * OUTPUTS; i++) {
            const int j = i / OUTPUTS, k = i % OUTPUTS;
            const float even = sums[2 * j][k], odd = sums[2 * j + HALVES][k];
            sums[j][k] =
                (upper ? odd : even) + __shfl_xor_sync(ALL_LANES, upper ? even : odd, Bit * MEMBER_STEP);
        }
        add_members<2 * Bit>(self, sums);
    }
}

/* The total over Count lanes that lie Step apart. */
template <int Count, int Step> DEVICE float add_lanes(float sum) {
#pragma unroll
    for (int bit = 1; bit < Count; bit *= 2)
        sum += __shfl_xor_sync(ALL_LANES, sum, bit * Step);
    return sum;
}
