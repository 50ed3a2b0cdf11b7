/* The boxes of ptx_tensor.cuh, moved by a warpgroup's threads where there is no copy engine. A box has Lines
 * lines of LineBytes, and a thread takes one piece of several lines. */
#pragma once

#include "engines/cuda/device/ring.cuh"
#include "engines/cuda/device/tensor_map_args.h"

constexpr int PIECE_BYTES = 16, SWIZZLE_LINES = 8;

/* Where a byte of a box lies, whose lines have so many bytes. */
template <int LineBytes> DEVICE uint32_t swizzled(uint32_t line, uint32_t byte) {
    return line * LineBytes + (byte ^ (line * LineBytes / SWIZZLE_LINES & (LineBytes - PIECE_BYTES)));
}

template <int Lines, int LineBytes, int ElementBytes> struct thread_copy {
    static constexpr int LINE_PIECES = LineBytes / PIECE_BYTES, PASS_LINES = WARPGROUP / LINE_PIECES,
                         PASSES = Lines / PASS_LINES;
    static constexpr int64_t OUTSIDE = -1;

    DEVICE int line(int pass) { return (int)threadIdx.x % WARPGROUP / LINE_PIECES + pass * PASS_LINES; }
    DEVICE int byte() { return (int)threadIdx.x % LINE_PIECES * PIECE_BYTES; }
    DEVICE uint32_t place(int pass) {
        return swizzled<LineBytes>(line(0), byte()) + pass * PASS_LINES * LineBytes;
    }

    /* Of the thread's piece of a line that starts at element `first`. */
    DEVICE bool is_inside(const cg_plain_map &map, int first) {
        return first + byte() / ElementBytes < map.shape[0];
    }
    DEVICE char *piece_of(const cg_plain_map &map, int first) {
        return map.data + (int64_t)first * ElementBytes + byte();
    }

    /* Calls visit(place in the box, address, whether that is inside the tensor) for the thread's pieces. */
    template <class Visit> DEVICE void for_pieces(const cg_plain_map &map, const int (&at)[4], Visit visit) {
        const int lines_left =
            is_inside(map, at[0]) && at[3] < map.shape[3] ? map.shape[1] - at[1] - line(0) : 0;
        char *piece = piece_of(map, at[0]) + (at[1] + line(0)) * map.strides[1] + at[2] * map.strides[2] +
                      at[3] * map.strides[3];
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++, piece += PASS_LINES * map.strides[1])
            visit(place(pass), piece, pass * PASS_LINES < lines_left);
    }

    DEVICE void load(uint32_t to, const cg_plain_map &map, const int (&at)[4]) {
        for_pieces(map, at, [&](uint32_t place, const char *piece, bool inside) {
            copy_async<PIECE_BYTES>(to + place, piece, inside);
        });
    }

    DEVICE void store(const cg_plain_map &map, const int (&at)[4], const char *from) {
        for_pieces(map, at, [&](uint32_t place, char *piece, bool inside) {
            const uint4 own = *(const uint4 *)(from + place);
            const uint32_t words[] = {own.x, own.y, own.z, own.w};
            store_global_if<PIECE_BYTES>(inside, piece, words);
        });
    }

    /* `offset_of(line)` is in bytes, or OUTSIDE. The threads of a line each ask it for another pass. */
    template <class OffsetOf>
    DEVICE void gather(uint32_t to, const cg_plain_map &map, int first, OffsetOf offset_of) {
        const bool inside = is_inside(map, first);
        const char *piece = piece_of(map, first);
#pragma unroll
        for (int passes = 0; passes < PASSES; passes += LINE_PIECES) {
            const int64_t own = offset_of(line(passes + (int)threadIdx.x % LINE_PIECES));
#pragma unroll
            for (int pass = passes; pass < lesser(passes + LINE_PIECES, PASSES); pass++) {
                const int64_t offset = __shfl_sync(ALL_LANES, own, pass - passes, LINE_PIECES);
                copy_async<PIECE_BYTES>(to + place(pass), piece + offset, inside && offset >= 0);
            }
        }
    }
};
