/* A's scale and shift, which differ only from channel to channel, and its rectifier. They are applied in
 * registers, from a table in shared memory that has EDIT_CHANNELS entries for each group. Entries beyond the
 * last channel are zero. The constant EDIT is as in device/edit_args.h. */
#pragma once

#include "engines/cuda/device/edit.cuh"
#include "engines/cuda/gemm/operand.cuh"

typedef coefficients<float> edit_entry;

/* All consumers call it together. */
DEVICE void fill_edits(const gemm_args &args, edit_entry *table) {
    const int channels = (WEIGHT ? args.rows : args.terms).length;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < args.groups.value * EDIT_CHANNELS; i += CONSUMER_THREADS) {
        const int group = i / greater(EDIT_CHANNELS, 1), channel = i - group * EDIT_CHANNELS;
        edit_entry own = {};
        if (channel < channels)
            for_coefficients<EDIT>([&](auto each) {
                const int64_t stride = args.edit.coefficients[each.WHICH].strides[1];
                own.at[each.WHICH] =
                    each.template at<float>(args.edit, (group * channels + channel) * stride);
            });
        table[i] = own;
    }
    barrier_sync(1 + CONSUMERS, CONSUMER_THREADS);
}

/* A warp's words of a step (ptx_matrix.cuh). `table` is the address of the entry of the stage's first term,
 * or in a weight gradient of the warp's first row. */
DEVICE void edit_words(const cg_edit_args &edit, uint32_t (&words)[4], uint32_t table, int step) {
    constexpr int VALUES = sizeof(uint32_t) / ELEMENT, ENTRIES = WEIGHT ? 1 : VALUES;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int entry =
            WEIGHT ? i % 2 * 8 + threadIdx.x % WARP / 4 : (step * 8 + i / 2 * 4 + threadIdx.x % 4) * VALUES;
        const auto value = [&](float plain, int which) {
            const uint32_t at = table + entry * sizeof(edit_entry);
            const int first = which % ENTRIES * CG_LINEAR_COEFFICIENTS;
            return rectified<EDIT>(
                edit, plain,
                edit_entry{{__uint_as_float(shared_word<2 * ENTRIES>(at, first + CG_SCALE)),
                            __uint_as_float(shared_word<2 * ENTRIES>(at, first + CG_SHIFT))}});
        };
#if TYPE == FLOAT32
        words[i] = __float_as_uint(value(__uint_as_float(words[i]), 0));
#else
        words[i] = pack<TYPE>(value(unpack_low<TYPE>(words[i]), 0), value(unpack_high<TYPE>(words[i]), 1));
#endif
    }
}
