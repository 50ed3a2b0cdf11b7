/* What NVRTC offers without a header, as far as the kernels use it. */
#pragma once

#include "block.h"
#include "tensor_map.h"

#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#if __CUDA_ARCH__ == 900
#define __CUDA_ARCH_FEAT_SM90_ALL 1
#endif

#define __global__ __attribute__((used, nothrow))
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

typedef decltype(sizeof 0) size_t;

/* ---- Entry points ---- */

/* The linker's bounds of the uninitialised statics, which are the __shared__ arrays. */
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

struct emulator_kernel {
    void (*entry)(const void *);
    char *statics, *statics_end;
};

template <class Argument> static void emulator_call(void (*kernel)(Argument), const void *bytes) {
    Argument argument;
    __builtin_memcpy(&argument, bytes, sizeof argument);
    kernel(argument);
}

template <auto KERNEL>
static constexpr emulator_kernel emulator_describe = {[](const void *bytes) { emulator_call(KERNEL, bytes); },
                                                      __bss_start, _end};

/* ---- Vectors ---- */

#define VECTORS(name, T)                                                                                     \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                                       \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };                                                 \
    static inline name##2 make_##name##2(T x, T y) { return {x, y}; }                                        \
    static inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(float, float)
#undef VECTORS

/* ---- Threads ---- */

/* The values of the caller's warp or warpgroup, by lane. */
template <int GROUP = 32, class T> static inline const T *gather(const T &value) {
    return (const T *)emulator_gather(&value, sizeof value, GROUP);
}

template <class T> static inline const T *gather_warp(unsigned mask, const T &value) {
    if (mask != 0xffffffff)
        emulator_fail("only whole warps are emulated");
    return gather(value);
}

static inline bool emulator_barrier_any(int id, int threads, bool vote) {
    static bool any[16];
    any[id] = false;
    emulator_barrier(id, threads);
    any[id] = any[id] || vote;
    emulator_barrier(id, threads);
    const bool outcome = any[id];
    emulator_barrier(id, threads);
    return outcome;
}

static inline void __syncthreads() { emulator_barrier(0, 0); }
static inline int __syncthreads_or(int vote) { return emulator_barrier_any(0, 0, vote); }
static inline void __syncwarp(unsigned mask = 0xffffffff) { gather_warp(mask, 0); }
static inline void __threadfence() {}
static inline void __threadfence_block() {}
static inline void __nanosleep(unsigned) { emulator_yield(); }
static inline void __trap() { emulator_fail("the kernel trapped"); }

/* Lane `source` of the caller's segment, or the caller's own value if there is no such lane. */
template <class T> static inline T shuffle(unsigned mask, T value, int source, int width) {
    const T *all = gather_warp(mask, value);
    return source >= 0 && source < width ? all[threadIdx.x % 32 / width * width + source] : value;
}
template <class T> static inline T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
    return shuffle(mask, value, lane & (width - 1), width);
}
template <class T> static inline T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
    return shuffle(mask, value, (int)(threadIdx.x % width) ^ bits, width);
}
template <class T> static inline T __shfl_up_sync(unsigned mask, T value, int delta, int width = 32) {
    return shuffle(mask, value, (int)(threadIdx.x % width) - delta, width);
}
template <class T> static inline T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32) {
    return shuffle(mask, value, (int)(threadIdx.x % width) + delta, width);
}

static inline unsigned __ballot_sync(unsigned mask, int vote) {
    const int *votes = gather_warp(mask, vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++)
        bits |= (unsigned)(votes[lane] != 0) << lane;
    return bits;
}
static inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
static inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

/* Threads only ever switch when they wait. */
template <class T, class U> static inline T atomicAdd(T *place, U value) { return (*place += value) - value; }
template <class T, class U> static inline T atomicOr(T *place, U bits) {
    return __atomic_fetch_or(place, bits, __ATOMIC_RELAXED);
}

/* ---- Arithmetic ---- */

template <class T> static inline T __ldg(const T *place) { return *place; }
template <class T> static inline T __ldcs(const T *place) { return *place; }
template <class T, class U> static inline auto min(T a, U b) { return a < b ? a : b; }
template <class T, class U> static inline auto max(T a, U b) { return a > b ? a : b; }

static inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
static inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
static inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
static inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }

static inline double __hiloint2double(int high, int low) {
    return __builtin_bit_cast(double, (unsigned long)high << 32 | (unsigned)low);
}

static inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
static inline int __ffs(int bits) { return __builtin_ffs(bits); }
static inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
static inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long)a * b >> 32; }
static inline unsigned long __umul64hi(unsigned long a, unsigned long b) {
    return (unsigned __int128)a * b >> 64;
}

static inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long)high << 32 | low) >> (shift & 31);
}

static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= (unsigned)(((unsigned long)high << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff)
                  << 8 * i;
    return result;
}

static inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
static inline float fminf(float a, float b) { return __builtin_fminf(a, b); }
static inline float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
static inline float fabsf(float value) { return __builtin_fabsf(value); }
static inline float fabs(float value) { return __builtin_fabsf(value); }
static inline float floor(float value) { return __builtin_floorf(value); }
static inline double floor(double value) { return __builtin_floor(value); }
static inline float ceil(float value) { return __builtin_ceilf(value); }
static inline float __saturatef(float value) { return fminf(fmaxf(value, 0), 1); }

static inline float __fadd_ru(float a, float b) {
    const float sum = a + b, of_b = sum - a, error = (a - (sum - of_b)) + (b - of_b);
    return error > 0 ? __builtin_nextafterf(sum, __builtin_inff()) : sum;
}

static inline float rint(float value) { return __builtin_rintf(value); }
static inline double rint(double value) { return __builtin_rint(value); }
static inline float copysign(float size, float sign) { return __builtin_copysignf(size, sign); }
static inline double copysign(double size, double sign) { return __builtin_copysign(size, sign); }
static inline double fabs(double value) { return __builtin_fabs(value); }
static inline float sqrtf(float value) { return __builtin_sqrtf(value); }
static inline double sqrt(double value) { return __builtin_sqrt(value); }
static inline float __expf(float value) { return __builtin_expf(value); }
static inline double exp(double value) { return __builtin_exp(value); }
static inline float erff(float value) { return __builtin_erff(value); }
static inline double erf(double value) { return __builtin_erf(value); }
static inline float __fdividef(float a, float b) { return a / b; }
