/* Copies a dense operand with a threshold or a grid, whose coefficients are the same for all elements.
 * copy.cu would spend as long on finding each packet's coefficients as on the edit, which is all that memory
 * waits for.
 *
 * Constants: TYPE, EDIT and NONLINEAR of the source, and the elements in a packet, READ. */
#include "engines/cuda/copy/copy_args.h"
#include "engines/cuda/device/index.cuh"
#include "engines/cuda/device/nonlinear.cuh"

typedef fetched<TYPE, READ> packet_values;

/* That of a packet's first element in row-major order. */
DEVICE uint32_t index_of(const cg_reader_args &args, int32_t number) {
    uint32_t index = (uint32_t)args.nonlinear.first_index;
#pragma unroll
    for (int k = 0; k < CG_ROUND_AXES; k++) {
        const cg_axis_args &axis = args.axes[CG_LAST_SLOT - k];
        const int32_t digit = k == CG_ROUND_AXES - 1 ? number : take_digit(number, axis.steps);
        index += digit * (k ? 1U : READ) * (uint32_t)axis.coefficient_strides[CG_INDEX];
    }
    return index;
}

extern "C" __global__ void __launch_bounds__(CG_COPY_THREADS)
    round_dense(const __grid_constant__ cg_copy_args args) {
    const int32_t count = (int32_t)args.count,
                  first = blockIdx.x * (CG_COPY_THREADS * CG_COPY_PACKETS) + threadIdx.x;
    join_stream();
    packet_values plain[CG_COPY_PACKETS];
#pragma unroll
    for (int p = 0; p < CG_COPY_PACKETS; p++)
        plain[p] =
            packet_values::from(args.source.data, lesser(first + p * CG_COPY_THREADS, count - 1) * READ);

    coefficients<float> given;
    for_coefficients<EDIT>(
        [&](auto each) { given.at[each.WHICH] = each.template at<float>(args.source.edit, 0); });
    const nonlinear_edit rest(args.source.nonlinear);
    const float threshold = rest.threshold_at<float>(0);
    const uint32_t stride = (uint32_t)args.source.axes[CG_LAST_SLOT].coefficient_strides[CG_INDEX];
    const auto edit_packets = [&](auto step) {
#pragma unroll
        for (int p = 0; p < CG_COPY_PACKETS; p++) {
            const int32_t number = first + p * CG_COPY_THREADS;
            if (number >= count)
                return;
            const uint32_t index = index_of(args.source, number);
            float values[READ];
#pragma unroll
            for (int k = 0; k < READ; k++)
                values[k] = rest(edited(plain[p][k], given), threshold, step, index + k * stride);
            store_packet<TYPE>(args.target, number * READ, values);
        }
    };
    const shared_step shared(rest.step_at<float>(0));
    if (shared.is_usable())
        edit_packets(shared);
    else
        edit_packets(own_step<float>{shared.step});
}
