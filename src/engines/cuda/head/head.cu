/* Pointwise layers with a few OUTPUTS, straight from global memory to registers and back.
 *
 * A thread keeps its channels, and with them their weights, edits and sums (tile.cuh). The kernel overwrites
 * y if FORWARD, and x's gradient if DATA. Otherwise each warp leaves its share of the weight's gradient for
 * reduce/split_k.cu, and with BIAS of the bias's. */
#include "engines/cuda/device/epilogue.cuh"
#include "engines/cuda/device/late.cuh"
#include "engines/cuda/head/tile.cuh"
#include "engines/cuda/reduce/split_k.cuh"

static_assert(!ELEMENTWISE && !STATISTICS && (DATA || !GRADIENT_SUMS));

typedef float channel_weights[CHANNELS][OUTPUTS];

DEVICE void read_weights(const head_args &args, const thread_place &self, channel_weights &weights) {
#pragma unroll
    for (int i = 0; i < CHANNELS * OUTPUTS; i++)
        weights[i / OUTPUTS][i % OUTPUTS] =
            self.has_channels(args)
                ? widen<TYPE>(*element_at(args.weight, i % OUTPUTS, self.channel(i / OUTPUTS), 0))
                : 0;
}

/* The values of a packet as they are stored. */
DEVICE x_packet rounded(const float (&values)[VECTOR]) {
    x_packet packet;
#pragma unroll
    for (int word = 0; word < HEAD_PACKET_BYTES / 4; word++)
        packet.words.at[word] = TYPE == FLOAT32
                                    ? __float_as_uint(values[word])
                                    : pack<TYPE>(values[2 * word % VECTOR], values[2 * word % VECTOR + 1]);
    return packet;
}

struct x_reader : tile_reader {
    coefficients<float> given[CHANNELS] = {};

    METHOD x_reader(const head_args &args, const thread_place &self) : tile_reader{args.x.data} {
        begin(args, self);
        if (EDIT == 0 || !self.has_channels(args))
            return;
        for_coefficients<EDIT>([&](auto each) {
            const int64_t *strides = args.edit.coefficients[each.WHICH].strides;
#pragma unroll
            for (int c = 0; c < CHANNELS; c++)
                given[c].at[each.WHICH] = each.template at<float>(
                    args.edit, self.sample * strides[0] + self.channel(c) * strides[1]);
        });
    }

    METHOD x_packet edited(const head_args &args, const x_packet &plain, int packet) const {
        float values[VECTOR];
#pragma unroll
        for (int e = 0; e < VECTOR; e++)
            values[e] = rectified<EDIT>(args.edit, plain[e], given[channel_in(packet, e)]);
        return rounded(values);
    }

    /* Calls visit(channel, pixel, value) for the thread's part of a tile. */
    template <class Visit>
    METHOD void for_values(const head_args &args, const packet_places &next, Visit visit) {
#pragma unroll
        for (int packet = 0; packet < HEAD_PACKETS; packet++) {
            const x_packet plain = take(next, packet), values = EDIT ? edited(args, plain, packet) : plain;
#pragma unroll
            for (int e = 0; e < VECTOR; e++)
                visit(channel_in(packet, e), pixel_in(packet, e), values[e]);
        }
    }
};

/* Goes over the warp's part of the result again, and replaces what is not finite from device/exact.cuh. */
static __device__ __noinline__ void recompute(const head_args &args) {
    const thread_place self = thread_place::of(args);
    const int channels = DATA ? args.channels : OUTPUTS;
    __syncwarp();
#pragma unroll 1
    for (int32_t start = self.first_start(); start < args.pixels; start += self.step(args))
#pragma unroll 1
        for (int i = threadIdx.x % WARP; i < lesser(TILE_PIXELS, args.pixels - start) * channels; i += WARP) {
            const int32_t channel = i % channels, pixel = start + i / channels;
            element *place = element_at(DATA ? args.x : args.y, self.sample, channel, pixel);
            if (is_finite(widen<TYPE>(*place)))
                continue;
            const element_index index =
                unmerged(DATA ? args.exact.x : args.exact.y, {{self.sample, channel, 0, 0, pixel}});
            *place = narrow<TYPE>(
                epilogue<EPILOGUE>::apply(args.epilogue, channel, exact_image<DATA>(args.exact, index)));
        }
}

/* These two tell whether a sum may not be finite. */
DEVICE bool write_y(const head_args &args, const thread_place &self) {
    x_reader x(args, self);
    channel_weights weights;
    read_weights(args, self, weights);
    float starts[OUTPUTS];
#pragma unroll
    for (int k = 0; k < OUTPUTS; k++)
        starts[k] = self.member == 0 ? epilogue<EPILOGUE>::start<float>(args.epilogue, k) : 0;
    bool suspect = false;
#pragma unroll 1
    for (int32_t start = self.first_start(); start < args.pixels; start += self.step(args)) {
        float sums[PIXELS][OUTPUTS];
#pragma unroll
        for (int i = 0; i < PIXELS * OUTPUTS; i++)
            sums[i / OUTPUTS][i % OUTPUTS] = starts[i % OUTPUTS];
        x.for_values(args, packet_places::of(args, self, start + self.step(args)),
                     [&](int c, int p, float value) {
#pragma unroll
                         for (int k = 0; k < OUTPUTS; k++)
                             sums[p][k] = fmaf(value, weights[c][k], sums[p][k]);
                     });
        add_members(self, sums);
#pragma unroll
        for (int i = 0; i < OWNED * OUTPUTS; i++) {
            const int32_t pixel = start + self.owned_pixel(i / OUTPUTS);
            const float sum = sums[i / OUTPUTS][i % OUTPUTS];
            suspect |= !is_finite(sum);
            if (self.member < OWNERS && pixel < args.pixels)
                *element_at(args.y, self.sample, i % OUTPUTS, pixel) = narrow<TYPE>(sum);
        }
    }
    return suspect;
}

/* The sums of the norm that reads x's gradient. Each warp leaves one part. */
struct gradient_sums {
    tile_reader inputs;
    norm_factors factors[CHANNELS];
    channel_sums of[CHANNELS];

    METHOD void begin(const head_args &args, const thread_place &self) {
        inputs.image = args.late.norm_input;
        inputs.begin(args, self);
#pragma unroll
        for (int c = 0; c < CHANNELS; c++)
            factors[c] = norm_factors::of(args.late, self.sample, lesser(self.channel(c), args.channels - 1));
    }

    METHOD void add(const head_args &args, const packet_places &next, int packet, const x_packet &gradients) {
        const x_packet values = inputs.take(next, packet);
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            const int c = channel_in(packet, e);
            of[c].add_gradient(args.late, factors[c], gradients[e], values[e]);
        }
    }

    METHOD void leave(const head_args &args, const thread_place &self) const {
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) {
            const float4 part = {add_lanes<TEAMS, TEAM_STEP>(of[c].first),
                                 add_lanes<TEAMS, TEAM_STEP>(of[c].second), 0, 1};
            if (self.team == 0 && self.has_channels(args))
                part_of(args.late, self.sample, self.channel(c), BY_SAMPLE ? self.part : self.warp) = part;
        }
    }
};

DEVICE bool write_x(const head_args &args, const thread_place &self) {
    y_reader y;
    y.fetch(args, self, self.first_start());
    gradient_sums for_norm;
    if (GRADIENT_SUMS)
        for_norm.begin(args, self);
    channel_weights weights;
    read_weights(args, self, weights);
    bool suspect = false;
#pragma unroll 1
    for (int32_t start = self.first_start(); start < args.pixels; start += self.step(args)) {
        float given[PIXELS][OUTPUTS];
        y.take(args, self, start + self.step(args), given);
        const packet_places own = packet_places::of(args, self, start),
                            next = packet_places::of(args, self, start + self.step(args));
#pragma unroll
        for (int packet = 0; packet < HEAD_PACKETS; packet++) {
            float sums[VECTOR] = {};
#pragma unroll
            for (int i = 0; i < VECTOR * OUTPUTS; i++) {
                const int e = i / OUTPUTS, k = i % OUTPUTS;
                sums[e] = fmaf(given[pixel_in(packet, e)][k], weights[channel_in(packet, e)][k], sums[e]);
            }
            suspect |= are_suspect(sums);
            const x_packet gradients = rounded(sums);
            store_global_if<HEAD_PACKET_BYTES>(own.has(packet), (element *)args.x.data + own.offset(packet),
                                               gradients.words.at);
            if (GRADIENT_SUMS)
                for_norm.add(args, next, packet, gradients);
        }
    }
    if (GRADIENT_SUMS)
        for_norm.leave(args, self);
    return suspect;
}

DEVICE void sum_gradients(const head_args &args, const thread_place &self) {
    x_reader x(args, self);
    y_reader y;
    y.fetch(args, self, self.first_start());
    channel_weights sums = {};
    float bias_sums[OUTPUTS] = {};
#pragma unroll 1
    for (int32_t start = self.first_start(); start < args.pixels; start += self.step(args)) {
        float given[PIXELS][OUTPUTS];
        y.take(args, self, start + self.step(args), given);
        x.for_values(args, packet_places::of(args, self, start + self.step(args)),
                     [&](int c, int p, float value) {
#pragma unroll
                         for (int k = 0; k < OUTPUTS; k++)
                             sums[c][k] = fmaf(value, given[p][k], sums[c][k]);
                     });
#pragma unroll
        for (int i = 0; BIAS && i < OWNED * OUTPUTS; i++)
            bias_sums[i % OUTPUTS] += y.owned[i / OUTPUTS][i % OUTPUTS];
    }
#pragma unroll
    for (int k = 0; k < OUTPUTS; k++) {
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) {
            const float total = add_lanes<TEAMS, TEAM_STEP>(sums[c][k]);
            if (self.team == 0 && self.has_channels(args))
                deliver(args.weight_gradient, self.warp, k * args.channels + self.channel(c), total);
        }
        if (const float total = BIAS ? add_lanes<WARP, 1>(bias_sums[k]) : 0; BIAS && threadIdx.x % WARP == 0)
            deliver(args.bias_gradient, self.warp, k, total);
    }
}

extern "C" __global__ void __launch_bounds__(HEAD_WARPS *WARP, HEAD_BLOCKS)
    head(const __grid_constant__ head_args args) {
    const thread_place self = thread_place::of(args);
    join_stream();
    if (self.sample >= args.samples)
        return;
    if constexpr (!FORWARD && !DATA)
        sum_gradients(args, self);
    else if (__any_sync(ALL_LANES, DATA ? write_x(args, self) : write_y(args, self)))
        recompute(args);
}
