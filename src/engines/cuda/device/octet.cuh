/* What the kernels that pack share. An octet's codes fill whole bytes, so a thread writes them alone.
 *
 * Constants: the values' TYPE and the STORAGE. */
#pragma once

#include "engines/cuda/device/decode.cuh"

constexpr int CODE_BITS =
    STORAGE > CG_CODES_PACKED_8 ? CG_BYTE_BITS >> (STORAGE - CG_CODES_PACKED_8) : CG_BYTE_BITS;

DEVICE void store_codes(const cg_packing &job, int64_t octet, uint64_t codes) {
    if (CODE_BITS == 8)
        ((uint64_t *)job.codes)[octet] = codes;
    else if (CODE_BITS == 4)
        ((uint32_t *)job.codes)[octet] = (uint32_t)codes;
    else
        ((uint16_t *)job.codes)[octet] = (uint16_t)codes;
}

/* `encode(k, noise)` gives element k's code. */
template <class Encode>
DEVICE void encode_octet(const cg_packing &job, cg_noise_key key, int64_t octet, Encode encode) {
    const unsigned draw = cg_noise(key, octet);
    uint32_t words[2] = {};
#pragma unroll
    for (int k = 0; k < CG_OCTET; k++)
        words[k * CODE_BITS / 32] += encode(k, cg_fraction_noise(draw, k)) << k * CODE_BITS % 32;
    store_codes(job, octet, (uint64_t)words[1] << 32 | words[0]);
}

/* The quick way to extremes, for values that are all finite. */
struct finite_range {
    float least, most;

    METHOD void add(const finite_range &other) {
        least = fminf(least, other.least);
        most = fmaxf(most, other.most);
    }

    METHOD finite_range of_lane_across(int distance) const {
        return {__shfl_xor_sync(ALL_LANES, least, distance), __shfl_xor_sync(ALL_LANES, most, distance)};
    }
};

/* Starts at 0, and stays so while it is shown finite values. */
DEVICE void watch(float &witness, float value) { witness = fmaf(value, 0, witness); }

DEVICE cg_extremes extremes_of_column(const cg_packing &job, int64_t block_row, int64_t column) {
    const int64_t columns = job.blocking.columns, first = block_row * CG_BLOCK_ELEMENTS * columns + column;
    cg_extremes block = cg_no_extremes();
#pragma unroll 8
    for (int row = 0; row < cg_block_row_height(&job, block_row); row++)
        block =
            cg_extremes_merge(block, cg_extremes_of((float)load<TYPE>(job.values, first + row * columns)));
    return block;
}
