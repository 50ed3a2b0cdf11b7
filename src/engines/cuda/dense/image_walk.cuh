/* The tiles of a block of image.cu, one after another.
 *
 * A block takes every splits-th *run*, which is a tile, or if STACKED the tiles at one place of `run_planes`
 * neighbouring planes. Such a run starts early, with planes whose sums are incomplete and are not stored. */
#pragma once

#include "engines/cuda/dense/image_slices.cuh"
#include "engines/cuda/selection/list.cuh"

static_assert(STAGE_TAPS_D <= 32, "one bit a depth tap");

/* The plane of `in` that depth tap d brings to a plane of the result; negative for none. */
DEVICE int plane_of_tap(const dense_image_args &args, int out_plane, int d) {
    if (!BACKWARD)
        return out_plane * STRIDE_D + d * DILATION_D - args.plane_pad;
    const int spread = out_plane + args.plane_pad - d * DILATION_D;
    return spread % STRIDE_D == 0 ? spread / STRIDE_D : -1;
}

struct tile_walk {
    const dense_image_args &args;
    uint32_t weight_tile, index, count; /* of runs */
    int in_channel, in_channel_end;
    int chunks; /* the stages of one depth tap: chunk * TAP_PARTS + part */
    out_corner out;
    int first_plane; /* that the run stores */
    uint32_t taps;   /* a bit for each depth tap that has a stage; none for a sample that is not chosen */

    METHOD tile_walk(const dense_image_args &arguments) : args(arguments), index(blockIdx.x) {
        weight_tile = next_digit(index, args.bundles * args.channel_tiles);
        count = args.samples * sample_runs();
        const int bundle = weight_tile / args.channel_tiles;
        const int in_channels = X_GATHERS ? args.in.selected[0] : args.bundle_groups * args.group_in_channels;
        const int out_channels = args.bundle_groups * args.group_out_channels;
        in_channel = bundle * in_channels;
        in_channel_end = lesser(in_channel + in_channels, args.in.channels);
        chunks = ceil_div(in_channel_end - in_channel, X_CHANNELS) * TAP_PARTS;
        out.channel = bundle * out_channels + weight_tile % args.channel_tiles * TILE_K;
        out.channel_end = lesser((bundle + 1) * out_channels, args.out_channels);
        enter_run();
    }

    METHOD uint32_t sample_runs() const { return args.plane_runs * args.row_tiles * args.column_tiles; }
    METHOD bool done() const { return index >= count; }
    METHOD bool stores() const { return !STACKED || out.plane >= first_plane; }
    METHOD bool ends_run() const {
        return !STACKED || out.plane + 1 == lesser(first_plane + args.run_planes, args.out_planes);
    }

    METHOD void find_taps() {
        taps = THIN;
#pragma unroll
        for (int d = 0; !THIN && d < STAGE_TAPS_D; d++)
            taps |=
                (uint32_t)within(plane_of_tap(args, out.plane, STACKED ? stacked_tap(0) : d), args.in.planes)
                << d;
        if (uint32_t sample = out.sample; chunks == 0 || !find_selected<false>(args.selected_samples, sample))
            taps = 0;
    }

    METHOD void enter_run() {
        if (done())
            return;
        uint32_t rest = index;
        out.column = next_digit(rest, args.column_tiles) * TILE_W;
        const uint32_t row_tile = next_digit(rest, args.row_tiles);
        out.row = row_tile / TILE_ROW_STEP * TILE_ROW_STEP * TILE_H + row_tile % TILE_ROW_STEP;
        first_plane = next_digit(rest, args.plane_runs) * (STACKED ? args.run_planes : 1);
        out.plane = first_plane - (PLANES - 1);
        out.sample = rest;
        find_taps();
    }

    METHOD void advance() {
        if (ends_run()) {
            index += args.splits;
            enter_run();
        } else {
            out.plane++;
            find_taps();
        }
    }

    /* The run's place among those whose sums for a norm belong together. */
    METHOD uint32_t summed_index() const { return BY_SAMPLE ? index - out.sample * sample_runs() : index; }
    METHOD bool begins_sums() const {
        return summed_index() < (uint32_t)args.splits && (!STACKED || out.plane == first_plane);
    }
    METHOD bool ends_sums() const {
        return summed_index() + args.splits >= (BY_SAMPLE ? sample_runs() : count) && ends_run();
    }

    METHOD int tap() const { return STAGE_TAPS_D > 1 ? __ffs(taps) - 1 : 0; }
    METHOD bool is_last_stage(int chunk) const {
        return chunk + 1 == chunks && (STAGE_TAPS_D == 1 || (taps & (taps - 1)) == 0);
    }
    METHOD int weight_stage(int chunk) const { return tap() * args.chunks * TAP_PARTS + chunk; }
};
