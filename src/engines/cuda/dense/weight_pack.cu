/* Overwrites the packed y that weight.cu reads in place of a channels-last one: the chosen channels
 * side by side, and edited. A thread writes 16 bytes of one pixel.
 *
 * Constants: TYPE, of 16 bits; Y_EDIT. */
#include "engines/cuda/dense/weight_args.h"
#include "engines/cuda/device/edit.cuh"
#include "engines/cuda/selection/list.cuh"

constexpr int VECTOR = DENSE_WEIGHT_PACK_VECTOR;

struct pixel {
    int column, row, plane, sample;

    METHOD int64_t offset_in(const tile_array &array, int channel) const {
        return sample * array.sample_stride + plane * array.plane_stride + row * array.row_stride +
               column * array.column_stride + channel * array.channel_stride;
    }
};

DEVICE coefficients<float> coefficients_at(const cg_edit_args &edit, pixel at, int channel) {
    coefficients<float> given;
    for_coefficients<Y_EDIT>([&](auto each) {
        const int64_t *strides = edit.coefficients[each.WHICH].strides;
        const tile_array array = {nullptr, strides[0], strides[1], strides[2], strides[3], strides[4]};
        given.at[each.WHICH] = each.template at<float>(edit, at.offset_in(array, channel));
    });
    return given;
}

extern "C" __global__ void __launch_bounds__(DENSE_WEIGHT_PACK_THREADS)
    dense_weight_pack(const __grid_constant__ dense_weight_pack_args args) {
    const tile_source &y = args.y;
    const uint32_t index = blockIdx.x * DENSE_WEIGHT_PACK_THREADS + threadIdx.x;
    uint32_t rest = index;
    const int first = next_digit(rest, args.pixel_vectors) * VECTOR;
    const pixel at = {next_digit(rest, y.columns), next_digit(rest, y.rows), next_digit(rest, y.planes),
                      (int)rest};
    join_stream();
    if (index >= args.vectors)
        return;
    float values[VECTOR];
#pragma unroll
    for (int e = 0; e < VECTOR; e++) {
        const int channel =
            greater(y.selected[1 + first + e], 0); /* no result depends on those after the last */
        values[e] = load<TYPE>(y.array.data, at.offset_in(y.array, channel));
        if (Y_EDIT != 0)
            values[e] = rectified<Y_EDIT>(y.edit, values[e], coefficients_at(y.edit, at, channel));
    }
    store_packet<TYPE>(args.packed, (int64_t)index * VECTOR, values);
}
