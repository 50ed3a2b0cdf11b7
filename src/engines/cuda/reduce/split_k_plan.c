#include "engines/cuda/reduce/split_k_plan.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

cg_status cg_split_k_plan_create(const cg_problem *problem, int variant, const char *file, const char *entry,
                                 const cg_defines *defines, int splits, cg_prepared *prepared) {
    if (variant != 0)
        return CG_FAIL(CG_UNSUPPORTED, "the kernel %s has no variant %d", entry, variant);
    const cg_gpu *gpu = cg_gpu_get(problem->device.index);
    cg_split_k_plan plan = {.splits = splits};
    CG_TRY(cg_kernel_get(gpu, file, entry, defines, &plan.kernel));
    CG_TRY(cg_gradient_prepare(problem, splits, &plan.adder));
    CG_TRY(cg_prepared_keep(prepared, &plan, sizeof plan));
    prepared->workspace = cg_gradient_workspace(problem, splits);
    if (splits > 1)
        (void)snprintf(prepared->detail, sizeof prepared->detail, "%d splits", splits);
    return CG_OK;
}
