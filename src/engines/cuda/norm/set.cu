/* Group and instance norm in one launch, with a block for each set, whose second sweep finds it in the
 * caches.
 *
 * A *team* of threads takes one channel at a time, and reads its neighbouring packets. The constants are
 * those of norm.cu, with SAMPLES and without ACROSS. It serves any strides without a workspace. */
#if BACKWARD
#include "engines/cuda/norm/backward.cuh"
#else
#include "engines/cuda/norm/forward.cuh"
#endif
#include "engines/cuda/norm/map.cuh"

/* The channels whose factors are worked out at a time, by a thread each. No block is smaller. */
constexpr int CHUNK = CG_NORM_LEAST_THREADS;

DEVICE int chunk_at(const cg_norm_args &args, index_t done) {
    return (int)lesser<int64_t>(args.group.value - done, CHUNK);
}

/* Calls `visit(place, number)` for the channels from `first` on. Whole warps make each call, busy or not. */
template <class Visit>
DEVICE void for_each_channel(const cg_norm_args &args, int64_t first, index_t count, Visit visit) {
    const index_t own = (index_t)take_digit(first, args.sample_channels);
    const int team = threadIdx.x >> args.team_bits, teams = blockDim.x >> args.team_bits;
#pragma unroll 1
    for (index_t done = 0; done < count; done += teams) {
        thread_place self;
        self.lane = {team, (int)threadIdx.x & (args.members - 1), args.members, 1};
        self.busy = done + team < count;
        const index_t number = self.busy ? done + team : 0;
        self.go_to(args, (index_t)first, own + number);
        visit(self, number);
    }
}

/* A thread's share of a channel's two sums. */
DEVICE pair<double> sum_channel(const cg_norm_args &args, const thread_place &self, sum pivot,
                                activation_factors input) {
    pair<double> total = {0, 0};
#pragma unroll 1
    for (index_t number = 0; number < (index_t)args.batches; number++) {
        batch<SUMS_X> packets;
        sum sums[2] = {};
        packets.fetch<false>(args, self, number);
        add_batch(args, packets, {pivot}, {input}, sums);
        total = {total.first + sums[0], total.second + sums[1]};
    }
    return total;
}

#if BACKWARD

/* The whole block calls it. */
static __device__ __noinline__ totals sum_set_exactly(const cg_norm_args &args, int64_t first) {
    const cg_parameter_args &kept = args.parameters;
    cg_gradients total = {0, 0};
#pragma unroll 1
    for (int64_t channel = first; channel < first + args.group.value; channel++) {
        const cg_gradients own = exact_gradients(args, channel, 0);
        total = cg_add_weighted(total, own, parameters::of(args, channel).weight);
        if (kept.shares && threadIdx.x < kept.parts)
            kept.shares[channel * kept.parts + threadIdx.x] = threadIdx.x == 0 ? own : cg_gradients{};
    }
    return {total.bias, total.weight, true};
}

/* Each warp of a team leaves one part of its channel's share of the parameters' gradients. */
DEVICE totals sum_set(const cg_norm_args &args, int64_t first) {
    struct row {
        parameters given;
        activation_factors input;
        sum pivot;
    };
    __shared__ row table[CHUNK];
    const cg_parameter_args &kept = args.parameters;
    pair<double> weighted = {0, 0};
#pragma unroll 1
    for (index_t done = 0; done < (index_t)args.group.value; done += CHUNK) {
        if ((int)threadIdx.x < chunk_at(args, done)) {
            const int64_t channel = first + done + threadIdx.x;
            const activation_input input = activation_input::of(args, channel);
            table[threadIdx.x] = {parameters::of(args, channel), activation_factors::of(input),
                                  SUMS_X ? pivot_of(args, channel, input) : 0};
        }
        __syncthreads();
        for_each_channel(
            args, first + done, chunk_at(args, done), [&](const thread_place &self, index_t number) {
                const row &own = table[number];
                const pair<double> sums =
                    add_lanes(sum_channel(args, self, own.pivot, own.input), lesser(args.members, WARP));
                if (!self.busy || self.lane.member % WARP != 0)
                    return;
                weighted = {weighted.first + sums.first * own.given.weight,
                            weighted.second + sums.second * own.given.weight};
                if (kept.shares)
                    kept.shares[(first + done + number) * kept.parts + self.lane.member / WARP] =
                        totals{sums.first, sums.second}.gradients(own.given.xhat);
            });
        __syncthreads();
    }
    weighted = add_block(weighted);
    const totals own = {weighted.first, weighted.second};
    return own.fits() ? own : sum_set_exactly(args, first);
}

/* The parameters' gradients where no workspace holds the shares. A block writes one element of each. */
extern "C" __global__ void __launch_bounds__(CG_NORM_THREADS *BLOCKS)
    set_parameters(const __grid_constant__ cg_norm_args args) {
    join_stream();
    source::begin(args.dy);
    cg_gradients total = {0, 0};
    for (int64_t sample = 0; sample < (args.parameters.per_sample ? 1 : args.parameters.samples); sample++)
        total = cg_add_weighted(total, exact_gradients(args, sample * args.channels + blockIdx.x, 0), 1);
    if (threadIdx.x == 0) {
        publish(args, args.grad_weight, blockIdx.x, total.weight);
        publish(args, args.grad_bias, blockIdx.x, total.bias);
    }
}

#else

/* The whole block calls it. */
static __device__ __noinline__ totals sum_set_exactly(const cg_norm_args &args, int64_t first) {
    return {0, exact_moments(args, first, args.group.value, 0)};
}

/* About zero, and where that cancels, again about the mean that it gave. */
DEVICE totals sum_set(const cg_norm_args &args, int64_t first) {
    sum pivot = 0;
#pragma unroll 1
    for (int tries = 0; tries < 2; tries++) {
        pair<double> sums = {0, 0};
        for_each_channel(args, first, (index_t)args.group.value, [&](const thread_place &self, index_t) {
            const pair<double> more = sum_channel(args, self, pivot, {});
            sums = {sums.first + more.first, sums.second + more.second};
        });
        sums = add_block(sums);
        if (cg_sums_give_moments(args.count, sums.first, sums.second))
            return {pivot, cg_moments_of_sums(args.count, 0, sums.first, sums.second)};
        pivot = (sum)(sums.first / args.count);
    }
    return sum_set_exactly(args, first);
}

#endif

DEVICE channel_map map_of(const cg_norm_args &args, int64_t channel, const totals &sums, bool publishes) {
    return {conclude(args, channel, sums, publishes), activation_input::of(args, channel)};
}

/* The whole block calls it. */
static __device__ __noinline__ void map_chunk_exactly(const cg_norm_args &args, int64_t first, int count,
                                                      totals sums) {
#pragma unroll 1
    for (int64_t channel = first; channel < first + count; channel++)
        map_channel(args, channel, 0, map_of(args, channel, sums, false));
}

extern "C" __global__ void __launch_bounds__(CG_NORM_THREADS *BLOCKS)
    set_whole(const __grid_constant__ cg_norm_args args) {
    __shared__ factors table[CHUNK];
    __shared__ totals sums; /* not in registers, which the map needs */
    const int64_t first = blockIdx.x * args.group.value;
    if ((int)threadIdx.x < chunk_at(args, 0))
        prefetch_vectors(args, first + threadIdx.x);
    join_stream();
    source::begin(args.dy);
    const totals found = sum_set(args, first);
    if (threadIdx.x == 0)
        sums = found;
    if (!BACKWARD && !args.maps && threadIdx.x == 0)
        conclude(args, first, found, true);
#pragma unroll 1
    for (index_t done = 0; args.maps && done < (index_t)args.group.value; done += CHUNK) {
        const int count = chunk_at(args, done);
        bool serve = true;
        __syncthreads();
        if ((int)threadIdx.x < count) {
            const channel_map own = map_of(args, first + done + threadIdx.x, sums, true);
            table[threadIdx.x] = factors::of(own);
            serve = own.has_factors();
        }
        if (__syncthreads_or(!serve)) {
            map_chunk_exactly(args, first + done, count, sums);
            continue;
        }
        for_each_channel(args, first + done, count, [&](const thread_place &self, index_t number) {
            const factors own[] = {table[number]};
#pragma unroll 1
            for (index_t left = (index_t)args.batches - 1; left >= 0; left--) {
                batch<MAP_READS_X> packets;
                packets.fetch<true>(args, self, left);
                map_batch(args, packets, own);
            }
        });
    }
}
