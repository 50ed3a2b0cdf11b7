/* The twin of src/engines/cuda/device/ptx.cuh. */
#pragma once

#include "engines/cuda/device/integers.h"

#define DEVICE static inline

DEVICE char *dynamic_shared() { return emulator_shared; }

/* Static arrays are elsewhere in the host's memory, and get addresses of their own. */
constexpr uint32_t STATIC_SHARED_BASE = 1 << 20;

DEVICE uint32_t shared_address(const void *pointer) {
    const char *byte = (const char *)pointer;
    if (byte >= __bss_start && byte < _end)
        return STATIC_SHARED_BASE + (uint32_t)(byte - __bss_start);
    return EMULATOR_SHARED_BASE + (uint32_t)(byte - emulator_shared);
}

/* For the other twins: the memory that an instruction reaches at a shared address. */
DEVICE char *shared_pointer(uint32_t address, uint32_t bytes = 1) {
    if (address >= STATIC_SHARED_BASE && address - STATIC_SHARED_BASE + bytes <= _end - __bss_start)
        return __bss_start + (address - STATIC_SHARED_BASE);
    if (address < EMULATOR_SHARED_BASE ||
        address - EMULATOR_SHARED_BASE + (uint64_t)bytes > emulator_shared_bytes)
        emulator_fail("an address outside shared memory");
    return emulator_shared + (address - EMULATOR_SHARED_BASE);
}

template <int Words> DEVICE uint32_t shared_word(uint32_t address, int k) {
    if (address % (4 * Words) != 0)
        emulator_fail("a misaligned load from shared memory");
    return ((const uint32_t *)shared_pointer(address, 4 * Words))[k];
}

DEVICE uint32_t after_barrier(uint32_t address) { return address; }

DEVICE void join_stream() {}
DEVICE void prefetch(const void *) {}

DEVICE void barrier_sync(int id, int threads) { emulator_barrier(id, threads); }
DEVICE bool barrier_any(int id, int threads, bool vote) { return emulator_barrier_any(id, threads, vote); }

template <int BYTES> DEVICE void store_global_if(bool wanted, void *to, const uint32_t *words) {
    if (wanted && (uint64_t)to % BYTES != 0)
        emulator_fail("a misaligned vector store");
    if (wanted)
        __builtin_memcpy(to, words, BYTES);
}

template <class T> DEVICE T *settled(T *pointer) { return pointer; }

DEVICE float float16_to_float(uint16_t bits) {
    const uint32_t sign = (uint32_t)(bits & 0x8000) << 16, magnitude = (uint32_t)(bits & 0x7fff) << 13;
    if ((bits & 0x7c00) == 0x7c00)
        return __uint_as_float(sign | 0x7f800000 | magnitude);
    return __uint_as_float(sign | __float_as_uint(__uint_as_float(magnitude) * 0x1p112f));
}

DEVICE uint32_t round_off(uint32_t bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

DEVICE uint32_t float16_bits(float value) {
    const uint32_t sign = __float_as_uint(value) >> 16 & 0x8000;
    const float magnitude = fabsf(value);
    if (value != value)
        return 0x7fff;
    if (magnitude >= 65520)
        return sign | 0x7c00;
    if (magnitude < 0x1p-14f) /* adding a half rounds to the spacing of the subnormals */
        return sign | (__float_as_uint(magnitude + 0.5f) - __float_as_uint(0.5f));
    return sign | round_off(__float_as_uint(magnitude * 0x1p-112f), 13);
}

DEVICE uint32_t bfloat16_bits(float value) {
    return value != value ? 0x7fff : round_off(__float_as_uint(value), 16);
}

DEVICE uint32_t pack_float16(float low, float high) { return float16_bits(low) | float16_bits(high) << 16; }
DEVICE uint32_t pack_bfloat16(float low, float high) {
    return bfloat16_bits(low) | bfloat16_bits(high) << 16;
}

template <bool Bfloat> DEVICE float half_of(uint32_t pair, int shift) {
    return Bfloat ? __uint_as_float(pair >> shift << 16) : float16_to_float((uint16_t)(pair >> shift));
}

template <bool Bfloat> DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
    return (Bfloat ? pack_bfloat16 : pack_float16)(half_of<Bfloat>(a, 0) + half_of<Bfloat>(b, 0),
                                                   half_of<Bfloat>(a, 16) + half_of<Bfloat>(b, 16));
}

template <bool Bfloat> DEVICE uint32_t not_zero(uint32_t pair) {
    return (half_of<Bfloat>(pair, 0) == 0 ? 0 : 0xffffU) | (half_of<Bfloat>(pair, 16) == 0 ? 0 : 0xffff0000U);
}

template <bool Bfloat> DEVICE uint32_t extreme_pairs(uint32_t one, uint32_t other, float sign) {
    uint32_t both = 0;
    for (int shift = 0; shift < 32; shift += 16) {
        const float own = half_of<Bfloat>(one, shift), rival = half_of<Bfloat>(other, shift);
        both |= (own != own || sign * own >= sign * rival ? one : other) & 0xffffU << shift;
    }
    return both;
}

template <bool Bfloat> DEVICE uint32_t lesser_pairs(uint32_t one, uint32_t other) {
    return extreme_pairs<Bfloat>(one, other, -1);
}
template <bool Bfloat> DEVICE uint32_t greater_pairs(uint32_t one, uint32_t other) {
    return extreme_pairs<Bfloat>(one, other, 1);
}
