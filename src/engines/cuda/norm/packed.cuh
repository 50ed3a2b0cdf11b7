/* Reads an x that has an X_STORAGE. Its blocks are columns if X_COLUMNS, and else runs of its memory. */
#pragma once

#include "engines/cuda/device/reader.cuh"
#include "engines/cuda/norm/args.h"

DEVICE sum_t<TYPE> x_value(const cg_norm_args &args, int64_t offset) {
    return X_STORAGE ? round_to<TYPE>(cg_decode(args.codes, args.blocking, offset, X_STORAGE))
                     : load<TYPE>(args.images[CG_X], offset);
}

/* A packet's codes, whose load has started. */
struct packet_codes {
    uint64_t codes;

    DEVICE packet_codes at(const cg_norm_args &args, index_t offset) {
        const int bits = cg_code_bits(X_STORAGE);
        const uint64_t bit = (uint64_t)offset * bits;
        const uint64_t bytes =
            load_bytes(args.codes + bit / CG_BYTE_BITS, greater(READ * bits / CG_BYTE_BITS, 1));
        return {READ * bits < CG_BYTE_BITS ? bytes >> bit % CG_BYTE_BITS : bytes};
    }

    METHOD fetched<TYPE, READ> decoded(const cg_norm_args &args, index_t offset) const {
        const cg_block_levels *table = cg_level_table(args.codes, args.blocking, X_STORAGE);
        const int bits = cg_code_bits(X_STORAGE);
        index_t row = offset;
        const index_t column = X_COLUMNS ? take_digit(row, args.columns) : 0,
                      apart =
                          args.blocking.columns % CG_OCTET ? 1 : (index_t)args.blocking.columns / CG_OCTET;
        table += X_COLUMNS ? (index_t)cg_block_at(args.blocking, row, column) : offset / CG_BLOCK_ELEMENTS;
        const auto code = [&](int k) { return (unsigned)(codes >> k * bits) & ((1U << bits) - 1); };
        sum_t<TYPE> values[READ];
        cg_block_levels levels[READ];
        uint32_t steps = 0;
#pragma unroll
        for (int k = 0; k < READ; k++) {
            levels[k] = table[X_COLUMNS ? k * apart : 0];
            steps |= cg_bits_of(levels[k].step);
            values[k] = cg_decode_finite(code(k), levels[k]);
        }
        if (__builtin_expect(cg_has_others({0, cg_float_of(steps)}), false)) {
#pragma unroll
            for (int k = 0; k < READ; k++)
                values[k] = cg_decode_level(code(k), levels[k], X_STORAGE);
        }
        fetched<TYPE, READ> packet = {};
        store_packet<TYPE>(&packet, 0, values);
        return packet;
    }
};
