/* Elements of every type, named by their cg_dtype number.
 *
 * Template parameters in shared headers are not in capitals, which would clash with the constants of kernels.
 */
#pragma once

#include "engines/cuda/device/ptx.cuh"

/* Macros, so that #if can compare them with a kernel's constants. */
#define FLOAT32 1
#define FLOAT64 2
#define BFLOAT16 3
#define FLOAT16 4
#define INT64 6
#define BOOL 7

/* As DEVICE, for a member of a struct. */
#define METHOD __device__ __forceinline__

constexpr int WARP = 32;
constexpr uint32_t ALL_LANES = 0xffffffff;

template <int Type> struct type_traits; /* so a type that is not listed does not compile */
template <> struct type_traits<BFLOAT16> {
    typedef uint16_t stored;
    typedef float sum;
};
template <> struct type_traits<FLOAT16> : type_traits<BFLOAT16> {};
template <> struct type_traits<FLOAT32> {
    typedef float stored, sum;
};
template <> struct type_traits<FLOAT64> {
    typedef double stored, sum;
};

/* A float type in memory, and in arithmetic. */
template <int Type> using stored_t = typename type_traits<Type>::stored;
template <int Type> using sum_t = typename type_traits<Type>::sum;

/* Neighbours in memory, moved by one aligned access of at most 16 bytes. */
template <class T, int Count> struct alignas(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16) packet {
    T at[Count];
};

/* The same as whole words, or the compiler would split 16-bit elements apart as soon as they are loaded. */
template <class T, int Count> using packet_words = packet<uint32_t, (sizeof(T) * Count + 3) / 4>;

/* Two 16-bit elements in one register; `low` comes first in memory. */
template <int Type> DEVICE uint32_t pack(float low, float high) {
    return Type == BFLOAT16 ? pack_bfloat16(low, high) : pack_float16(low, high);
}

template <int Type> DEVICE float unpack_low(uint32_t pair) {
    return Type == BFLOAT16 ? __uint_as_float(pair << 16) : float16_to_float((uint16_t)pair);
}

template <int Type> DEVICE float unpack_high(uint32_t pair) {
    return Type == BFLOAT16 ? __uint_as_float(pair & 0xffff0000) : float16_to_float((uint16_t)(pair >> 16));
}

template <int Type> DEVICE sum_t<Type> widen(stored_t<Type> element) {
    if constexpr (sizeof element == 2)
        return unpack_low<Type>(element);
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
template <int Type, class T> DEVICE stored_t<Type> narrow(T value) {
    if constexpr (sizeof(stored_t<Type>) == 2)
        return (uint16_t)pack<Type>(before_narrowing(value), 0);
    else
        return (stored_t<Type>)value;
}

template <int Type, class T> DEVICE sum_t<Type> round_to(T value) { return widen<Type>(narrow<Type>(value)); }

/* Neighbours that have been loaded by one aligned access, and not yet looked at. */
template <int Type, int Count> struct fetched {
    typedef packet_words<stored_t<Type>, Count> words_t;
    words_t words;

    DEVICE fetched from(const void *data, int64_t offset) {
        const stored_t<Type> *first = (const stored_t<Type> *)data + offset;
        if constexpr (sizeof *first * Count == 2)
            return {{{*first}}};
        else
            return {*(const words_t *)first};
    }

    __device__ __forceinline__ sum_t<Type> operator[](int k) const {
        if constexpr (Type == FLOAT64)
            return __hiloint2double((int)words.at[2 * k + 1], (int)words.at[2 * k]);
        else if constexpr (Type == FLOAT32)
            return __uint_as_float(words.at[k]);
        else
            return k % 2 ? unpack_high<Type>(words.at[k / 2]) : unpack_low<Type>(words.at[k / 2]);
    }
};

/* A float32 that the tensor cores' truncation to TF32 rounds: it has grown by 0.35 to 0.7 of a TF32 step.
 * `twin` picks one of two factors that are as good, for a caller that needs the result in two registers. */
DEVICE uint32_t round_to_tf32(uint32_t bits, bool twin = false) {
    return __float_as_uint(__uint_as_float(bits) * (twin ? 1 + 0x1.668p-12f : 1 + 0x1.666p-12f));
}

/* Offsets count elements. */
template <int Type> DEVICE sum_t<Type> load(const void *data, int64_t offset) {
    return widen<Type>(((const stored_t<Type> *)data)[offset]);
}

template <int Type, class T> DEVICE void store(void *data, int64_t offset, T value, bool accumulate = false) {
    stored_t<Type> *element = (stored_t<Type> *)data + offset;
    *element = accumulate ? narrow<Type>(value + widen<Type>(*element)) : narrow<Type>(value);
}

template <int Type, int Count, class T>
DEVICE void store_packet(void *data, int64_t offset, const T (&values)[Count], bool accumulate = false) {
    typedef stored_t<Type> stored;
    decltype(T() + sum_t<Type>()) totals[Count];
#pragma unroll
    for (int k = 0; k < Count; k++)
        totals[k] = values[k];
    if (accumulate) {
        const auto old = fetched<Type, Count>::from(data, offset);
#pragma unroll
        for (int k = 0; k < Count; k++)
            totals[k] += old[k];
    }
    if constexpr (sizeof(stored) == 2 && Count > 1) {
        packet_words<stored, Count> words;
#pragma unroll
        for (int k = 0; k < Count; k += 2)
            words.at[k / 2] = pack<Type>(before_narrowing(totals[k]), before_narrowing(totals[k + 1]));
        *(packet_words<stored, Count> *)((stored *)data + offset) = words;
    } else {
        packet<stored, Count> narrowed;
#pragma unroll
        for (int k = 0; k < Count; k++)
            narrowed.at[k] = narrow<Type>(totals[k]);
        *(packet<stored, Count> *)((stored *)data + offset) = narrowed;
    }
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
    case BOOL:
        return ((const uint8_t *)data)[offset] != 0;
    default:
        return __uint_as_float(~0U); /* NaN, so that a type that is not listed shows */
    }
}

DEVICE double round_to_any(int type, double value) {
    switch (type) {
    case FLOAT32:
        return round_to<FLOAT32>(value);
    case BFLOAT16:
        return round_to<BFLOAT16>(value);
    case FLOAT16:
        return round_to<FLOAT16>(value);
    default:
        return type == FLOAT64 ? value : __uint_as_float(~0U);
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
    case FLOAT16:
        return store<FLOAT16>(data, offset, value, accumulate);
    default:
        __trap();
    }
}

template <class T> DEVICE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T greater(T a, T b) { return a > b ? a : b; }
