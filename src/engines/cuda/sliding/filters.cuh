/* How the filters of sliding.cu get into a thread's registers, and their gradients out of them. */
#pragma once

#include "engines/cuda/reduce/split_k.cuh"
#include "engines/cuda/sliding/strip.cuh"

constexpr int TAPS = TAPS_H * TAPS_W;
typedef float filter_values[TAPS_H][TAPS_W][VECTOR];

/* Through shared memory, so that neighbouring threads load neighbouring taps. The whole block calls it. */
DEVICE void read_filters(const sliding_args &args, const thread_place &self, filter_values &filter) {
    constexpr int PITCH = SLIDING_PITCH(VECTOR * TAPS);
    constexpr int BATCH = TAPS > 9 ? 12 : 6; /* loads that are in flight together */
    float *table = (float *)dynamic_shared();
    const int count = lesser((int)args.lanes.value, args.words - self.first_word) * VECTOR * TAPS;
    const int64_t *strides = args.filter_strides;
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < (uint32_t)count; first += BATCH * blockDim.x) {
        float taps[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            const uint32_t i = lesser(first + b * blockDim.x, (uint32_t)count - 1);
            taps[b] = load<TYPE>(args.filters, (self.first_word * VECTOR + i / TAPS) * strides[0] +
                                                   i % TAPS / TAPS_W * strides[1] + i % TAPS_W * strides[2]);
        }
#pragma unroll
        for (int b = 0; b < BATCH; b++)
            if (const uint32_t i = first + b * blockDim.x; i < (uint32_t)count)
                table[i / (VECTOR * TAPS) * PITCH + i % (VECTOR * TAPS)] = taps[b];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < VECTOR * TAPS; i++)
        filter[i % TAPS / TAPS_W][i % TAPS_W][i / TAPS] = table[self.lane * PITCH + i];
}

/* Adds up the members' sums, and leaves Count of each channel's `elements`, from `first` on, as the block's
 * partials. The whole block calls it. */
template <int Count>
DEVICE void leave_sums(const sliding_args &args, const thread_place &self, const float (&sums)[Count][VECTOR],
                       const cg_gradient_args &gradient, int elements, int first) {
    constexpr int PITCH = SLIDING_PITCH(VECTOR * Count);
    float *table = (float *)dynamic_shared();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < VECTOR * Count; i++)
        table[threadIdx.x * PITCH + i] = sums[i % Count][i / Count];
    __syncthreads();
    const int lanes = (int)args.lanes.value,
              count = lesser(lanes, args.words - self.first_word) * VECTOR * Count;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < (uint32_t)count; i += blockDim.x) {
        const float *terms = table + i / (VECTOR * Count) * PITCH + i % (VECTOR * Count);
        float total = 0;
#pragma unroll 4
        for (int member = 0; member < args.members; member++)
            total += terms[member * lanes * PITCH];
        ((float *)gradient.partials)[self.split * gradient.count +
                                     (self.first_word * VECTOR + i / Count) * elements + first + i % Count] =
            total;
    }
}
