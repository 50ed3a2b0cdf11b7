/* The instructions that CUDA C has no header-free spelling for.
 *
 * All inline PTX lives in the files named ptx*.cuh, each of which has a plain C++ twin in tests/emulator. */
#pragma once

#include "engines/cuda/device/integers.h"

#define DEVICE static __device__ __forceinline__

/* The launch's shared memory. It starts at a multiple of 1024 bytes if the kernel has no static arrays. */
DEVICE char *dynamic_shared() {
    extern __shared__ __align__(1024) char launch_shared[];
    return launch_shared;
}

DEVICE uint32_t shared_address(const void *pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }

/* Word k of an aligned vector of 1, 2 or 4 in shared memory. Written in C, the load would be split into
 * words, which conflict in the banks. Equal loads merge, so the address must come from `after_barrier`. */
template <int Words> DEVICE uint32_t shared_word(uint32_t address, int k) {
    uint32_t x, y = 0, z = 0, w = 0;
    if constexpr (Words == 4)
        asm("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(address));
    else if constexpr (Words == 2)
        asm("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(x), "=r"(y) : "r"(address));
    else
        asm("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(address));
    return k == 0 ? x : k == 1 ? y : k == 2 ? z : w;
}

/* The same address, but one that the compiler cannot know before this point. */
DEVICE uint32_t after_barrier(uint32_t address) {
    asm volatile("" : "+r"(address)::"memory");
    return address;
}

/* For a kernel that is launched early (jit/kernel.h). It waits for the stream's earlier work, and only then
 * lets the next kernel be launched. Before it, a kernel may only read what its predecessor does not write. */
DEVICE void join_stream() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* Barrier 1 to 15, which opens once `threads` threads, a multiple of 32, have reached it. */
DEVICE void barrier_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/* The same, and whether any of those threads votes true. */
DEVICE bool barrier_any(int id, int threads, bool vote) {
    uint32_t any;
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
                 : "=r"(any)
                 : "r"(id), "r"(threads), "r"((uint32_t)vote)
                 : "memory");
    return any;
}

/* Into the L2 cache, which is coherent: it may come before join_stream. */
DEVICE void prefetch(const void *place) { asm volatile("prefetch.global.L2 [%0];" ::"l"(place)); }

/* One store of 2, 4, 8 or 16 bytes to global memory. The compiler tends to split one written in C, and to
 * branch around it. */
template <int BYTES> DEVICE void store_global_if(bool wanted, void *to, const uint32_t *words) {
#define STORE_IF(kind, values, ...)                                                                          \
    asm volatile("{.reg .pred on; setp.ne.u32 on, %0, 0; @on st.global" kind " [%1], " values                \
                 ";}" ::"r"((uint32_t)wanted),                                                               \
                 "l"(to), __VA_ARGS__)
    if constexpr (BYTES == 2)
        STORE_IF(".b16", "%2", "h"((uint16_t)words[0]));
    else if constexpr (BYTES == 4)
        STORE_IF(".b32", "%2", "r"(words[0]));
    else if constexpr (BYTES == 8)
        STORE_IF(".v2.b32", "{%2, %3}", "r"(words[0]), "r"(words[1]));
    else
        STORE_IF(".v4.b32", "{%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
#undef STORE_IF
}

/* The same pointer, which the compiler can no longer work out anew from its parts. */
template <class T> DEVICE T *settled(T *pointer) {
    asm("" : "+l"(pointer));
    return pointer;
}

DEVICE float float16_to_float(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

/* Two floats rounded to nearest even, in one register. */
DEVICE uint32_t pack_float16(float low, float high) {
    uint32_t pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
}

DEVICE uint32_t pack_bfloat16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const auto round = [](float value) {
        const uint32_t bits = __float_as_uint(value);
        return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
#endif
}

/* The sums of two pairs of 16-bit floats, rounded to nearest even. */
template <bool Bfloat> DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
    if constexpr (Bfloat)
        asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else
        asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

/* Each half has all its bits set unless that of the pair is zero. */
template <bool Bfloat> DEVICE uint32_t not_zero(uint32_t pair) {
    if constexpr (Bfloat)
        asm("set.neu.u32.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
    else
        asm("set.neu.u32.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
    return pair;
}

/* Of each half of two pairs; NaN if either is. From sm_80 on. */
template <bool Bfloat> DEVICE uint32_t lesser_pairs(uint32_t one, uint32_t other) {
    if constexpr (Bfloat)
        asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(one) : "r"(other));
    else
        asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(one) : "r"(other));
    return one;
}

template <bool Bfloat> DEVICE uint32_t greater_pairs(uint32_t one, uint32_t other) {
    if constexpr (Bfloat)
        asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(one) : "r"(other));
    else
        asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(one) : "r"(other));
    return one;
}
