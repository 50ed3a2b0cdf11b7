/* The GPU's scale and shift. Each load path finds an element's coefficients in its own way, and then calls
 * `edited`. */
#pragma once

#include "engines/cuda/device/edit_args.h"
#include "engines/cuda/device/types.cuh"
#include "tensor/activation.h"

/* Those of one element. */
template <class T> struct coefficients {
    T at[CG_LINEAR_COEFFICIENTS];
};

/* As tensor/scalar.c defines it, but for the rounding to the operand's type, which is mostly a store's. */
template <class T> DEVICE T edited(T value, const coefficients<T> &given) {
    return fma(value, given.at[CG_SCALE], given.at[CG_SHIFT]);
}

/* `type` is 0 for a number. Where it is a constant, one load is all that is left. */
template <class T> DEVICE T value_of(const cg_values_args &values, int type, int64_t offset) {
    if (type != 0)
        return load_any<T>(values.data, type, offset);
    return sizeof(T) == sizeof(float) ? (T)values.single : (T)values.number;
}

DEVICE constexpr int edit_field(int64_t code, int number) {
    return number == 0 ? (int)(code % CG_EDIT_FIELD) : edit_field(code / CG_EDIT_FIELD, number - 1);
}

/* `edited`, and then the activation of a kernel that applies no other nonlinear step. */
template <int64_t Code>
DEVICE float rectified(const cg_edit_args &args, float value, const coefficients<float> &given) {
    return cg_activate(edit_field(Code, 2 * CG_LINEAR_COEFFICIENTS), args.slope, edited(value, given));
}

/* One coefficient, as far as a kernel's constant tells of it. */
template <int64_t Code, int Which> struct coefficient {
    static constexpr int WHICH = Which,
                         ARRAY_TYPE = Code == CG_ANY_EDIT ? 0 : edit_field(Code, 1 + 2 * Which);
    static constexpr int KIND = Code == CG_ANY_EDIT ? CG_COEFFICIENT_ARRAY : edit_field(Code, 2 * Which);

    template <class T> DEVICE T at(const cg_edit_args &args, int64_t offset) {
        const cg_values_args &values = args.coefficients[Which];
        return value_of<T>(values, Code == CG_ANY_EDIT ? values.type : ARRAY_TYPE, offset);
    }
};

/* Calls visit(coefficient<Code, Which>) for each. */
template <int64_t Code, int Which = 0, class Visit> DEVICE void for_coefficients(Visit visit) {
    if constexpr (Which < CG_LINEAR_COEFFICIENTS) {
        visit(coefficient<Code, Which>{});
        for_coefficients<Code, Which + 1>(visit);
    }
}
