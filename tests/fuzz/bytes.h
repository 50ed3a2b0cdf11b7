/* The fuzzer's input, taken a byte at a time. Past its end come zeros, for the plainest choice. */
#ifndef TESTS_FUZZ_BYTES_H
#define TESTS_FUZZ_BYTES_H

#include <stddef.h>
#include <stdint.h>

typedef struct bytes {
    const uint8_t *next;
    size_t left;
} bytes;

/* Both ends are included, and at most 255 apart. */
static inline int64_t take(bytes *b, int64_t low, int64_t high) {
    if (b->left == 0)
        return low;
    b->left--;
    return low + *b->next++ % (high - low + 1);
}

#define TAKE_ONE_OF(b, ...)                                                                                  \
    ((const int64_t[]){__VA_ARGS__}[take(b, 0, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t) - 1)])

#endif
