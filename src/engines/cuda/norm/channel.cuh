/* Which threads of norm.cu work for a channel between the sweeps, and how they reach its vectors.
 *
 * With SAMPLES, channels are numbered through all samples. */
#pragma once

#include "engines/cuda/device/norm_terms.cuh"
#include "engines/cuda/norm/batch.cuh"

constexpr int TILE_CHANNELS = ACROSS ? CG_NORM_MOST_CHANNELS : 1;

DEVICE int64_t set_of(const cg_norm_args &args, int64_t channel) {
    return SAMPLES ? quotient(channel, args.group) : channel;
}

DEVICE int64_t first_of_set(const cg_norm_args &args, int64_t channel) {
    return SAMPLES ? set_of(args, channel) * args.group.value : channel;
}

DEVICE int64_t offset_in(const cg_norm_args &args, const cg_vector_args &vector, int64_t channel) {
    if (!SAMPLES)
        return channel * vector.stride;
    const int64_t own = take_digit(channel, args.sample_channels);
    return channel * vector.sample_stride + (vector.by_set ? quotient(own, args.group) : own) * vector.stride;
}

/* Out of line, as code size is compile time. */
static __device__ __noinline__ double vector_value(const cg_vector_args &vector, int64_t offset) {
    return load_any<double>(vector.data, vector.type, offset);
}

/* One value from each vector that is present. Those in float32 are loaded side by side, as a block waits. */
template <int Count>
DEVICE void read_values(const cg_norm_args &args, const cg_vector_args *const (&vectors)[Count],
                        int64_t channel, double (&values)[Count]) {
    float singles[Count];
#pragma unroll
    for (int i = 0; i < Count; i++)
        singles[i] = vectors[i]->type == FLOAT32
                         ? load<FLOAT32>(vectors[i]->data, offset_in(args, *vectors[i], channel))
                         : 0;
#pragma unroll
    for (int i = 0; i < Count; i++)
        if (vectors[i]->type)
            values[i] = vectors[i]->type == FLOAT32
                            ? singles[i]
                            : vector_value(*vectors[i], offset_in(args, *vectors[i], channel));
}

/* Starts to bring what `conclude` reads into the L2 cache. */
DEVICE void prefetch_vectors(const cg_norm_args &args, int64_t channel) {
    const cg_vector_args *const vectors[] = {&args.weight, &args.bias,
                                             BACKWARD ? &args.mean : &args.running_mean,
                                             BACKWARD ? &args.invstd : &args.running_var};
#pragma unroll
    for (const cg_vector_args *vector : vectors)
        if (vector->type == FLOAT32)
            prefetch((const float *)vector->data + offset_in(args, *vector, channel));
}

static __device__ __noinline__ void publish_any(const cg_vector_args &vector, int64_t offset, double value) {
    store_any(vector.data, vector.type, offset, value);
}

/* A block waits for this too, and a call would first have to load its vector's description. */
DEVICE void publish(const cg_norm_args &args, const cg_vector_args &vector, int64_t channel, double value) {
    if (vector.type == FLOAT32)
        store<FLOAT32>(vector.data, offset_in(args, vector, channel), value);
    else if (vector.type)
        publish_any(vector, offset_in(args, vector, channel), value);
}

/* What RECOMPUTES needs of a channel: the forward's map. */
struct activation_input {
    cg_map map;

    DEVICE activation_input of(const cg_norm_args &args, int64_t channel) {
        double values[] = {0, 0, 1, 0};
        if (RECOMPUTES)
            read_values(args, {&args.mean, &args.invstd, &args.weight, &args.bias}, channel, values);
        return {cg_forward_map(values[0], values[1], values[2], values[3])};
    }

    METHOD bool has_factors() const { return !RECOMPUTES || cg_factors_serve(map, false); }

    METHOD double gradient(const cg_norm_args &args, double x, double residual, double dy) const {
        return RECOMPUTES
                   ? cg_activate_backward(ACTIVATION, args.slope, cg_map_value(map, x, 0) + residual, dy)
                   : dy;
    }
};

/* The same as the sweeps compute it, from x less the rounded mean. */
struct activation_factors {
    sum slope, offset;

    DEVICE activation_factors of(const activation_input &input) {
        const cg_map_factors wide = cg_factors_of_map(input.map, (sum)input.map.xhat.centre);
        return {(sum)wide.slope, (sum)wide.offset};
    }

    METHOD sum gradient(const cg_norm_args &args, sum centred, sum residual, sum dy) const {
        return RECOMPUTES
                   ? behind_activation<ACTIVATION>((sum)args.slope, centred, slope, offset, dy, residual)
                   : dy;
    }
};

/* The channel whose sums a thread helps to finish. The first of its team owns it. */
struct channel_role {
    int slot, helper, helpers;
    int64_t channel;
    bool real, owner;

    /* How many channels a tile has. It sets `first` to the first of them. */
    DEVICE int count_in(const cg_norm_args &args, int32_t tile, int64_t &first) {
        const int64_t own =
            (int64_t)(SAMPLES ? take_digit(tile, args.sample_tiles) : tile) * args.tile_channels;
        first = SAMPLES ? tile * args.channels + own : own;
        return (int)lesser<int64_t>(args.channels - own, args.tile_channels);
    }

    DEVICE channel_role of(const cg_norm_args &args, int32_t tile) {
        const int helpers = 1 << args.team_bits, slot = threadIdx.x >> args.team_bits;
        const int helper = threadIdx.x & (helpers - 1);
        int64_t first;
        const bool real = slot < count_in(args, tile, first);
        return {slot, helper, helpers, first + slot, real, real && helper == 0};
    }

    /* Whole warps call it. */
    METHOD pair<sum> add(const pair<sum> *terms, int count) const {
        constexpr int AT_ONCE = 32 / sizeof(sum); /* an unrolled loop would wait for each of its last few */
        pair<sum> total = {0, 0};
#pragma unroll 1
        for (int i = helper; i < (real ? count : 0); i += AT_ONCE * helpers) {
            pair<sum> loaded[AT_ONCE];
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++)
                loaded[k] = i + k * helpers < count ? terms[i + k * helpers] : pair<sum>{};
#pragma unroll
            for (const pair<sum> &term : loaded)
                total = {total.first + term.first, total.second + term.second};
        }
        for (int distance = helpers / 2; distance > 0; distance /= 2)
            total = {total.first + __shfl_xor_sync(ALL_LANES, total.first, distance),
                     total.second + __shfl_xor_sync(ALL_LANES, total.second, distance)};
        return total;
    }

    METHOD pair<sum> add_partials(const cg_norm_args &args) const {
        return add((const pair<sum> *)args.partials + (real ? set_of(args, channel) * args.partial_count : 0),
                   args.partial_count);
    }
};

/* A thread's entries of a table that has one for each channel of the tile. */
template <class T>
DEVICE void take_own(const cg_norm_args &args, const thread_place &self, const T (&table)[TILE_CHANNELS],
                     T (&own)[OWN]) {
    /* Otherwise the slots would be worked out once, and kept through the sweeps. */
    const int32_t first = ACROSS ? (int32_t)after_barrier(self.lane.number * OWN) : 0;
#pragma unroll
    for (int k = 0; k < OWN; k++) {
        int32_t slot = ACROSS && self.busy ? first + k : 0;
        if (ACROSS)
            take_digit(slot, args.fold);
        own[k] = table[slot];
    }
}

/* Hands each owner's value to the threads that have columns of its channel. The whole block calls it. */
template <class T>
DEVICE void share(const cg_norm_args &args, const thread_place &self, const channel_role &task, T value,
                  T (&own)[OWN]) {
    __shared__ T table[TILE_CHANNELS];
    if (task.owner)
        table[task.slot] = value;
    __syncthreads();
    take_own(args, self, table, own);
}
