/* The parameters' gradients after a kernel that does both sweeps. */
#define TYPE FLOAT64 /* for norm/formulas.h */
#include "engines/cuda/norm/parameters.cuh"

extern "C" __global__ void norm_parameters(const __grid_constant__ cg_parameter_args args) {
    join_stream();
    add_shares(args);
}
