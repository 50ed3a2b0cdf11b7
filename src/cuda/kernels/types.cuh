/* Elements of every type, named by their cg_dtype number. */
#pragma once

#include "ptx.cuh"

/* Macros, so that #if can compare them with a kernel's constants. */
#define FLOAT32 1
#define FLOAT64 2
#define BFLOAT16 3
#define FLOAT16 4
#define INT32 5
#define INT64 6
#define BOOL 7

constexpr int WARP = 32;
constexpr uint32_t ALL_LANES = 0xffffffff;

template <int TYPE> struct type_traits {
    typedef uint16_t stored;
    typedef float sum;
};
template <> struct type_traits<FLOAT32> {
    typedef float stored, sum;
};
template <> struct type_traits<FLOAT64> {
    typedef double stored, sum;
};

/* A float type in memory, and in arithmetic. */
template <int TYPE> using stored_t = typename type_traits<TYPE>::stored;
template <int TYPE> using sum_t = typename type_traits<TYPE>::sum;

/* Neighbours in memory, moved by one aligned access of at most 16 bytes. */
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) packet {
    T at[COUNT];
};

/* Two 16-bit elements in one register; `low` comes first in memory. */
template <int TYPE> DEVICE uint32_t pack(float low, float high) {
    return TYPE == BFLOAT16 ? pack_bfloat16(low, high) : pack_float16(low, high);
}

template <int TYPE> DEVICE float unpack_low(uint32_t pair) {
    return TYPE == BFLOAT16 ? __uint_as_float(pair << 16) : float16_to_float((uint16_t)pair);
}

template <int TYPE> DEVICE float unpack_high(uint32_t pair) {
    return TYPE == BFLOAT16 ? __uint_as_float(pair & 0xffff0000) : float16_to_float((uint16_t)(pair >> 16));
}

template <int TYPE> DEVICE sum_t<TYPE> widen(stored_t<TYPE> element) {
    if constexpr (sizeof element == 2)
        return unpack_low<TYPE>(element);
    else
        return element;
}

/* A float from which a 16-bit type rounds as it would from `value`: an inexact one is made odd. */
DEVICE float before_narrowing(float value) { return value; }
DEVICE float before_narrowing(double value) {
    const float nearest = (float)value;
    const uint32_t bits = __float_as_uint(nearest);
    if (nearest == value || value != value || bits & 1)
        return nearest;
    return __uint_as_float(fabs((double)nearest) > fabs(value) ? bits - 1 : bits + 1);
}

/* Rounds a float or a double once, to nearest even. */
template <int TYPE, class T> DEVICE stored_t<TYPE> narrow(T value) {
    if constexpr (sizeof(stored_t<TYPE>) == 2)
        return (uint16_t)pack<TYPE>(before_narrowing(value), 0);
    else
        return (stored_t<TYPE>)value;
}

template <int TYPE, class T> DEVICE sum_t<TYPE> round_to(T value) { return widen<TYPE>(narrow<TYPE>(value)); }

/* Offsets count elements. */
template <int TYPE> DEVICE sum_t<TYPE> load(const void *data, int64_t offset) {
    return widen<TYPE>(((const stored_t<TYPE> *)data)[offset]);
}

template <int TYPE, class T> DEVICE void store(void *data, int64_t offset, T value, bool accumulate = false) {
    stored_t<TYPE> *element = (stored_t<TYPE> *)data + offset;
    *element = accumulate ? narrow<TYPE>(value + widen<TYPE>(*element)) : narrow<TYPE>(value);
}

/* The same for a type that is known only at run time, which saves compiles where speed is no concern. */
template <class T> DEVICE T load_any(const void *data, int type, int64_t offset) {
    switch (type) {
    case FLOAT32:
        return (T)load<FLOAT32>(data, offset);
    case FLOAT64:
        return (T)load<FLOAT64>(data, offset);
    case BFLOAT16:
        return load<BFLOAT16>(data, offset);
    case FLOAT16:
        return load<FLOAT16>(data, offset);
    default:
        return ((const uint8_t *)data)[offset] != 0;
    }
}

template <class T>
DEVICE void store_any(void *data, int type, int64_t offset, T value, bool accumulate = false) {
    switch (type) {
    case FLOAT32:
        return store<FLOAT32>(data, offset, value, accumulate);
    case FLOAT64:
        return store<FLOAT64>(data, offset, value, accumulate);
    case BFLOAT16:
        return store<BFLOAT16>(data, offset, value, accumulate);
    default:
        return store<FLOAT16>(data, offset, value, accumulate);
    }
}

template <class T> DEVICE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T greater(T a, T b) { return a > b ? a : b; }
