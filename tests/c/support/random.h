/* Seeded random numbers (SplitMix64), the same on every machine. */
#ifndef TESTS_RANDOM_H
#define TESTS_RANDOM_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct rng {
    uint64_t state;
} rng;

static inline uint64_t random_bits(rng *r) {
    uint64_t bits = r->state += 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
}

/* In [0, 1). */
static inline double random_unit(rng *r) { return (double)(random_bits(r) >> 11) * 0x1p-53; }

/* Both ends are included. */
static inline int64_t random_between(rng *r, int64_t low, int64_t high) {
    return low + (int64_t)(random_unit(r) * (double)(high - low + 1));
}

static inline double random_log_uniform(rng *r, double low, double high) {
    return low * pow(high / low, random_unit(r));
}

static inline bool percent(rng *r, int chance) { return random_between(r, 0, 99) < chance; }

/* One of the integers listed. Repeat an entry to make it likelier. */
#define ONE_OF(r, ...)                                                                                       \
    ((const int64_t[]){__VA_ARGS__}[random_bits(r) % (sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))])

#endif
