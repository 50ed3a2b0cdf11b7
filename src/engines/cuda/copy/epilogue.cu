/* The late steps that change a result, for the families that do not apply them. A thread takes a packet of
 * READ elements of TYPE, along the first of AXES axes. */
#include "engines/cuda/copy/epilogue_args.h"
#include "engines/cuda/device/index.cuh"
#include "engines/cuda/device/late.cuh"

DEVICE int64_t offset_in(const cg_elementwise_args &args, const cg_elementwise_image &image, int64_t number) {
    int64_t offset = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) {
        const int64_t digit = axis + 1 < AXES ? take_digit(number, args.lengths[axis]) : number;
        offset += digit * (axis == 0 && READ > 1 ? READ : image.strides[axis]);
    }
    return offset;
}

DEVICE fetched<TYPE, READ> read(const cg_elementwise_args &args, const cg_elementwise_image &image,
                                int64_t number) {
    return fetched<TYPE, READ>::from(image.data, offset_in(args, image, number));
}

extern "C" __global__ void __launch_bounds__(CG_ELEMENTWISE_THREADS)
    epilogue(const __grid_constant__ cg_elementwise_args args) {
    join_stream();
    for (int64_t number = (int64_t)blockIdx.x * CG_ELEMENTWISE_THREADS + threadIdx.x; number < args.packets;
         number += (int64_t)gridDim.x * CG_ELEMENTWISE_THREADS) {
        const fetched<TYPE, READ> own = read(args, args.result, number),
                                  residual = RESIDUAL ? read(args, args.residual, number) : own,
                                  output = RELU_GRADIENT ? read(args, args.relu_output, number) : own;
        sum_t<TYPE> values[READ];
#pragma unroll
        for (int k = 0; k < READ; k++)
            values[k] = elementwise_steps(own[k], residual[k], output[k]);
        store_packet<TYPE>(args.result.data, offset_in(args, args.result, number), values);
    }
}
