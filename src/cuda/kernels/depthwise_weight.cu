/* The weight gradient of a depthwise layer; overwrites the result, adds to it, or leaves partial sums.
 *
 * A block streams tiles of x and y for a few channels. A thread keeps the sums of one part of its channels'
 * filters in registers throughout, and the block adds its threads' up once, at the end. */
#include "depthwise_patch.cuh"
#include "gradient.cuh"

constexpr int SUMS = PART_TAPS * VECTOR;

DEVICE void add_patch(const cg_depthwise_args &args, uint32_t x, uint32_t y, part_values &sums) {
    patch_values gradients;
    for_window_rows(args.source, x, [&](const window_row &row, int d, int h, int tap_d, int tap_h) {
        if (tap_d == 0 && tap_h == 0) {
            const box_row<PATCHED_PIXEL, PATCH_W> line = {y + d * args.patched.pitch[DEPTH] +
                                                          h * args.patched.pitch[HEIGHT]};
#pragma unroll
            for (int w = 0; w < PATCH_W; w++)
#pragma unroll
                for (int v = 0; v < VECTOR; v++)
                    gradients[d][h][w][v] = line.at(w, v);
        }
        row.sweep([&](int w, int tap, int v, float value) {
            sums[tap_d][tap_h][tap][v] = fmaf(value, gradients[d][h][w][v], sums[tap_d][tap_h][tap][v]);
        });
    });
}

/* Hands over entry `number` of an owner's part_values, unless it lies beyond the channels or the filter. */
DEVICE void deliver_sum(const cg_depthwise_args &args, job self, int owner, int number, float value) {
    const int in_tile = take_digit(owner, args.patches[CHANNEL]) * VECTOR + number % VECTOR;
    const int channel = self.channel_tile * args.patched.size[CHANNEL] + in_tile;
    const int tap = number / VECTOR;
    const int tap_d = owner / height::parts * PART_D + tap / (PART_H * TAPS_W);
    const int tap_h = owner % height::parts * PART_H + tap / TAPS_W % PART_H;
    const int64_t filter = (int64_t)self.sample * args.patched.extent[CHANNEL] + channel;
    if (channel < args.patched.extent[CHANNEL] && tap_d < TAPS_D && tap_h < TAPS_H)
        deliver(args.result, self.split, ((filter * TAPS_D + tap_d) * TAPS_H + tap_h) * TAPS_W + tap % TAPS_W,
                value);
}

/* Adds up each team's entries of one round, which lie in shared memory by thread. A few lanes share each. */
static __device__ __noinline__ void finish_round(const cg_depthwise_args &args, job self, int first) {
    const float *shared = (const float *)(dynamic_shared() + args.scratch);
    const int totals = lesser<int>(CG_DEPTHWISE_ROUND, SUMS - first) * args.owners;
    int lanes = 1;
    while (lanes < WARP && lanes < args.team && 2 * lanes * totals <= (int)blockDim.x)
        lanes *= 2;
    for (int start = 0; start < totals; start += blockDim.x / lanes) {
        const int total = start + threadIdx.x / lanes, owner = total % args.owners,
                  entry = total / args.owners;
        float sum = 0;
        for (int member = threadIdx.x % lanes; total < totals && member < args.team; member += lanes)
            sum += shared[entry * (blockDim.x + 1) +
                          (LAST ? member * args.owners + owner : owner * args.team + member)];
        for (int distance = lanes / 2; distance; distance /= 2)
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        if (total < totals && threadIdx.x % lanes == 0)
            deliver_sum(args, self, owner, first + entry, sum);
    }
}

DEVICE void finish(const cg_depthwise_args &args, job self, const part_values &sums) {
    float *shared = (float *)(dynamic_shared() + args.scratch);
#pragma unroll
    for (int first = 0; first < SUMS; first += CG_DEPTHWISE_ROUND) {
        __syncthreads();
#pragma unroll
        for (int entry = 0; entry < CG_DEPTHWISE_ROUND; entry++) {
            const int number = first + entry, tap = number / VECTOR;
            if (number < SUMS)
                shared[entry * (blockDim.x + 1) + threadIdx.x] =
                    sums[tap / (PART_H * TAPS_W)][tap / TAPS_W % PART_H][tap % TAPS_W][number % VECTOR];
        }
        __syncthreads();
        finish_round(args, self, first);
    }
}

DEVICE bool any_channel_is_chosen(const cg_box_args &y, job self) {
    const int first = self.channel_tile * y.size[CHANNEL],
              end = lesser(first + y.size[CHANNEL], y.extent[CHANNEL]);
#pragma unroll 1
    for (int channel = first; channel < end; channel++)
        if (holds(y.edits.picks[CHANNEL], channel))
            return true;
    return false;
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1)
    depthwise_weight(const __grid_constant__ cg_depthwise_args args) {
    const job self = job_of(args);
    const role me = role_of(args);
    int part = me.owner;
    const int channel = take_digit(part, args.patches[CHANNEL]) * VECTOR;
    const int x_offset = args.source.offset + window_offset(args.source, channel / MULTIPLIER, part);
    const int y_offset = args.patched.offset + channel * args.patched.pitch[CHANNEL];

    part_values sums = {};
    mark_picks(args);
    if (!PATCHED_EDITED || any_channel_is_chosen(args.patched, self))
        for_tiles<true>(args, self, [&](const tile &at, uint32_t stage) {
#pragma unroll 1
            for (int number = me.member; me.busy && number < args.patch_count; number += args.team) {
                const patch place = patch_at(args, at, number);
                if (place.inside)
                    add_patch(args, stage + x_offset + place.source, stage + y_offset + place.patched, sums);
            }
        });
    finish(args, self, sums);
}
