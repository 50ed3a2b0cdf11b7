/* wgmma, the tensor cores' instruction for a warpgroup of four warps (sm_90). Each warp holds its A and its
 * sums as in ptx_matrix.cuh, and B is read from shared memory.
 *
 * The includer defines WIDTH, the number of columns of a product. */
#pragma once

#include "engines/cuda/device/ptx_matrix.cuh"

/* An asm statement must spell out each operand's number. For each width, these list the sums in fours, the
 * FIRST and the NEXT ones, and LAST the numbers that follow them: A's four words and B's descriptor. */
// clang-format off
#define WGMMA_8(FIRST, NEXT, LAST) FIRST(0, 1, 2, 3) LAST(4, 5, 6, 7, 8)
#define WGMMA_16(FIRST, NEXT, LAST) WGMMA_8(FIRST, NEXT, NEXT) LAST(8, 9, 10, 11, 12)
#define WGMMA_24(FIRST, NEXT, LAST) WGMMA_16(FIRST, NEXT, NEXT) LAST(12, 13, 14, 15, 16)
#define WGMMA_32(FIRST, NEXT, LAST) WGMMA_24(FIRST, NEXT, NEXT) LAST(16, 17, 18, 19, 20)
#define WGMMA_40(FIRST, NEXT, LAST) WGMMA_32(FIRST, NEXT, NEXT) LAST(20, 21, 22, 23, 24)
#define WGMMA_48(FIRST, NEXT, LAST) WGMMA_40(FIRST, NEXT, NEXT) LAST(24, 25, 26, 27, 28)
#define WGMMA_56(FIRST, NEXT, LAST) WGMMA_48(FIRST, NEXT, NEXT) LAST(28, 29, 30, 31, 32)
#define WGMMA_64(FIRST, NEXT, LAST) WGMMA_56(FIRST, NEXT, NEXT) LAST(32, 33, 34, 35, 36)
#define WGMMA_72(FIRST, NEXT, LAST) WGMMA_64(FIRST, NEXT, NEXT) LAST(36, 37, 38, 39, 40)
#define WGMMA_80(FIRST, NEXT, LAST) WGMMA_72(FIRST, NEXT, NEXT) LAST(40, 41, 42, 43, 44)
#define WGMMA_88(FIRST, NEXT, LAST) WGMMA_80(FIRST, NEXT, NEXT) LAST(44, 45, 46, 47, 48)
#define WGMMA_96(FIRST, NEXT, LAST) WGMMA_88(FIRST, NEXT, NEXT) LAST(48, 49, 50, 51, 52)
#define WGMMA_104(FIRST, NEXT, LAST) WGMMA_96(FIRST, NEXT, NEXT) LAST(52, 53, 54, 55, 56)
#define WGMMA_112(FIRST, NEXT, LAST) WGMMA_104(FIRST, NEXT, NEXT) LAST(56, 57, 58, 59, 60)
#define WGMMA_120(FIRST, NEXT, LAST) WGMMA_112(FIRST, NEXT, NEXT) LAST(60, 61, 62, 63, 64)
#define WGMMA_128(FIRST, NEXT, LAST) WGMMA_120(FIRST, NEXT, NEXT) LAST(64, 65, 66, 67, 68)
#define WGMMA_136(FIRST, NEXT, LAST) WGMMA_128(FIRST, NEXT, NEXT) LAST(68, 69, 70, 71, 72)
#define WGMMA_144(FIRST, NEXT, LAST) WGMMA_136(FIRST, NEXT, NEXT) LAST(72, 73, 74, 75, 76)
#define WGMMA_152(FIRST, NEXT, LAST) WGMMA_144(FIRST, NEXT, NEXT) LAST(76, 77, 78, 79, 80)
#define WGMMA_160(FIRST, NEXT, LAST) WGMMA_152(FIRST, NEXT, NEXT) LAST(80, 81, 82, 83, 84)
#define WGMMA_168(FIRST, NEXT, LAST) WGMMA_160(FIRST, NEXT, NEXT) LAST(84, 85, 86, 87, 88)
#define WGMMA_176(FIRST, NEXT, LAST) WGMMA_168(FIRST, NEXT, NEXT) LAST(88, 89, 90, 91, 92)
#define WGMMA_184(FIRST, NEXT, LAST) WGMMA_176(FIRST, NEXT, NEXT) LAST(92, 93, 94, 95, 96)
#define WGMMA_192(FIRST, NEXT, LAST) WGMMA_184(FIRST, NEXT, NEXT) LAST(96, 97, 98, 99, 100)
#define WGMMA_200(FIRST, NEXT, LAST) WGMMA_192(FIRST, NEXT, NEXT) LAST(100, 101, 102, 103, 104)
#define WGMMA_208(FIRST, NEXT, LAST) WGMMA_200(FIRST, NEXT, NEXT) LAST(104, 105, 106, 107, 108)
#define WGMMA_216(FIRST, NEXT, LAST) WGMMA_208(FIRST, NEXT, NEXT) LAST(108, 109, 110, 111, 112)
#define WGMMA_224(FIRST, NEXT, LAST) WGMMA_216(FIRST, NEXT, NEXT) LAST(112, 113, 114, 115, 116)
#define WGMMA_232(FIRST, NEXT, LAST) WGMMA_224(FIRST, NEXT, NEXT) LAST(116, 117, 118, 119, 120)
#define WGMMA_240(FIRST, NEXT, LAST) WGMMA_232(FIRST, NEXT, NEXT) LAST(120, 121, 122, 123, 124)
#define WGMMA_248(FIRST, NEXT, LAST) WGMMA_240(FIRST, NEXT, NEXT) LAST(124, 125, 126, 127, 128)
#define WGMMA_256(FIRST, NEXT, LAST) WGMMA_248(FIRST, NEXT, NEXT) LAST(128, 129, 130, 131, 132)
// clang-format on
#define WGMMA_OPERANDS(width, ...) WGMMA_OPERANDS_OF(width, __VA_ARGS__)
#define WGMMA_OPERANDS_OF(width, ...) WGMMA_##width(__VA_ARGS__)
#define WGMMA_SHAPE(width) WGMMA_SHAPE_OF(width)
#define WGMMA_SHAPE_OF(width) "m64n" #width
#define TEXT_FIRST(a, b, c, d) " {%" #a ", %" #b ", %" #c ", %" #d
#define TEXT_NEXT(a, b, c, d, e) ", %" #a ", %" #b ", %" #c ", %" #d
#define TEXT_LAST(a, b, c, d, e) "}, {%" #a ", %" #b ", %" #c ", %" #d "}, %" #e
#define BIND_FIRST(a, b, c, d) "+f"(sums[a]), "+f"(sums[b]), "+f"(sums[c]), "+f"(sums[d])
#define BIND_NEXT(a, b, c, d, e) , BIND_FIRST(a, b, c, d)
#define BIND_LAST(a, b, c, d, e)
#define WGMMA(flags)                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned." WGMMA_SHAPE(WIDTH)                                          \
                     MATRIX_TYPES WGMMA_OPERANDS(WIDTH, TEXT_FIRST, TEXT_NEXT, TEXT_LAST) ", 1, 1, 1" flags  \
                                                                                          ";"                \
                 : WGMMA_OPERANDS(WIDTH, BIND_FIRST, BIND_NEXT, BIND_LAST)                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

/* Starts a product. `b` is a descriptor; TRANSPOSED, for 16-bit types alone, tells that B's columns and not
 * its summed index are contiguous. The sums and A must be left alone until it has been waited for. */
template <bool TRANSPOSED> DEVICE void group_multiply(float *sums, const uint32_t (&a)[4], uint64_t b) {
#if TYPE == FLOAT32
    WGMMA("");
#else
    if constexpr (TRANSPOSED)
        WGMMA(", 1");
    else
        WGMMA(", 0");
#endif
}

#define TEXT_DESCRIPTORS(a, b, c, d, e) "}, %" #a ", %" #b ", 1, 1, 1" TEXT_TRANSPOSES(c, d)
#if TYPE == FLOAT32
#define TEXT_TRANSPOSES(c, d) ";"
#else
#define TEXT_TRANSPOSES(c, d) ", %" #c ", %" #d ";"
#endif

/* The same with A in shared memory too. */
template <bool TransposedA, bool TransposedB>
DEVICE void group_multiply(float *sums, uint64_t a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned." WGMMA_SHAPE(WIDTH)
                     MATRIX_TYPES WGMMA_OPERANDS(WIDTH, TEXT_FIRST, TEXT_NEXT, TEXT_DESCRIPTORS)
                 : WGMMA_OPERANDS(WIDTH, BIND_FIRST, BIND_NEXT, BIND_LAST)
                 : "l"(a), "l"(b), "n"((int)TransposedA), "n"((int)TransposedB));
}

/* The converse of load_matrices. */
template <bool TRANSPOSED> DEVICE void store_matrices(uint32_t row, const uint32_t (&words)[4]) {
#define STORE_MATRICES(mode)                                                                                 \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),      \
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])                                  \
                 : "memory")
    if constexpr (TRANSPOSED)
        STORE_MATRICES(".trans");
    else
        STORE_MATRICES("");
}

/* Lets products read the registers written so far. */
DEVICE void products_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/* Closes a batch of products; waits until at most PENDING batches are under way. */
DEVICE void products_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void products_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving a use of `sum` across the statements above. */
DEVICE void pin(float &sum) { asm volatile("" : "+f"(sum)::"memory"); }
