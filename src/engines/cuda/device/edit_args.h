/* An operand's edit, as kernels take it. See edit.h and edit.cuh. */
#ifndef CG_CUDA_DEVICE_EDIT_ARGS_H
#define CG_CUDA_DEVICE_EDIT_ARGS_H

#include "engines/cuda/device/integers.h"
#include "tensor/coefficient.h"
#include "tensor/packing.h"

enum { CG_ARRAY_AXES = 5 };

/* An array of any type, or a number. */
typedef struct cg_values_args {
    const char *data;
    int64_t strides[CG_ARRAY_AXES];
    double number;
    float single; /* the same, as a GPU is slow to convert */
    int32_t type; /* 0 for a number */
} cg_values_args;

typedef struct cg_edit_args {
    cg_values_args coefficients[CG_LINEAR_COEFFICIENTS];
    float slope; /* of a leaky ReLU */
} cg_edit_args;

/* The steps after the scale and shift, of which all but the general kernels apply only a rectifier. See
 * nonlinear.cuh. */
typedef struct cg_nonlinear_args {
    cg_values_args threshold, step, slope;
    int64_t first_index, index_strides[CG_ARRAY_AXES];
    int64_t seed;
    const int64_t *added_seed;
    const unsigned char *codes;
    int64_t first_code;
    cg_blocking blocking;
    int32_t steps; /* a set of those below, and the activation, grid and storage in their units; 0 for none */
} cg_nonlinear_args;

enum {
    CG_HAS_THRESHOLD = 1,
    CG_IS_STOCHASTIC = 2,
    CG_ACTIVATION_UNIT = 4,
    CG_GRID_UNIT = 32,
    CG_STORAGE_UNIT = 256,
    CG_ANY_STEPS = 4096
};

/* One constant tells a kernel all that it is compiled for. It is 0 for no edit, or CG_ANY_EDIT for a kernel
 * that looks at the coefficients' types when it runs. Any other has fields of CG_EDIT_FIELD values: for the
 * scale and the shift its cg_coefficient_kind and its array's type, and then the activation. */
enum { CG_ANY_EDIT = -1, CG_EDIT_FIELD = 16 };

#endif
