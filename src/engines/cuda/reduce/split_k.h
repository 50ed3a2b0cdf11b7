/* Weight and bias gradients whose sums are split across blocks, and added up by a second kernel. */
#ifndef CG_CUDA_REDUCE_SPLIT_K_H
#define CG_CUDA_REDUCE_SPLIT_K_H

#include "conv/problem.h"
#include "engines/cuda/jit/kernel.h"
#include "engines/cuda/reduce/split_k_args.h"

/* The elements that the problem writes, or for CG_OP_WEIGHT_NORMS its norms. */
int64_t cg_gradient_count(const cg_problem *problem);

/* The nearest number of splits to `wanted` whose workspace is within `limit`; at least 1, which needs none.
 */
int cg_gradient_splits(const cg_problem *problem, int64_t wanted, size_t limit);
size_t cg_gradient_workspace(const cg_problem *problem, int splits);

/* What the partials and the second kernel cost. */
double cg_gradient_seconds(const cg_problem *problem, int splits);

/* `adder` is NULL for one split. */
cg_status cg_gradient_prepare(const cg_problem *problem, int splits, const cg_kernel **adder);

cg_gradient_args cg_gradient_of(const cg_problem *problem, int splits, void *workspace);

/* Follows the kernel that delivered the partials. `args` may be those of a gradient that is fused with
 * `problem`. */
cg_status cg_gradient_finish(const cg_kernel *adder, const cg_problem *problem, const cg_gradient_args *args,
                             void *stream);

/* The same for a weight's gradient and the bias's, if that is fused. Its partials follow the weight's. */
size_t cg_gradients_workspace(const cg_problem *problem, int splits);
void cg_gradients_of(const cg_problem *problem, int splits, void *workspace, cg_gradient_args *weight,
                     cg_gradient_args *bias);
cg_status cg_gradients_finish(const cg_kernel *adder, const cg_problem *problem,
                              const cg_gradient_args *weight, const cg_gradient_args *bias, void *stream);

#endif
