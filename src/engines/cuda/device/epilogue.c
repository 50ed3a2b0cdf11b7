#include "engines/cuda/device/epilogue.h"

#include "base/integer.h"
#include "engines/cuda/device/index.h"
#include "tensor/backend.h"

void cg_late_define(cg_defines *defines, const cg_late_steps *late) {
    cg_define(defines, "RESIDUAL", late->images[CG_LATE_RESIDUAL].dtype != CG_ABSENT);
    cg_define(defines, "RELU_GRADIENT", late->images[CG_LATE_RELU_OUTPUT].dtype != CG_ABSENT);
    cg_define(defines, "NEGATIVE_PASSES", late->negative_passes);
    cg_define(defines, "STATISTICS", late->sums == CG_EPILOGUE_STATISTICS);
    cg_define(defines, "GRADIENT_SUMS", late->sums == CG_EPILOGUE_GRADIENT_SUMS);
    cg_define(defines, "BY_SAMPLE", late->group > 0);
    cg_define(defines, "ACTIVATION", late->activation);
}

size_t cg_late_sums_bytes(const cg_problem *problem, int64_t parts) {
    const cg_late_steps *late = &problem->epilogue.late;
    const int64_t *shape = cg_problem_image(problem)->shape;
    const int64_t channels = shape[CG_C] * (late->group ? shape[CG_N] : 1);
    const int64_t bytes = late->sums ? channels * parts * (int64_t)sizeof(cg_partial_sums) : 0;
    return (size_t)cg_round_up(bytes, CG_WORKSPACE_ALIGNMENT);
}

double cg_late_seconds(const cg_late_steps *late) {
    /* On its own a group norm would often do both sweeps in one launch, and it adds up its groups in a
     * further one. */
    return CG_LAUNCH_SECONDS * ((late->sums != 0) + (late->group > 0) + (late->group > 1));
}

static cg_late_vector vector_of(const cg_late_steps *late, int which) {
    const cg_view *view = &late->vectors[which];
    return (cg_late_vector){view->data, view->strides[CG_C], view->strides[CG_N], (int32_t)view->dtype};
}

cg_late_args cg_late_args_of(const cg_problem *problem, int64_t parts, void *workspace) {
    const cg_late_steps *late = &problem->epilogue.late;
    return (cg_late_args){late->images[CG_LATE_NORM_INPUT].data,
                          vector_of(late, CG_LATE_MEAN),
                          vector_of(late, CG_LATE_INVSTD),
                          vector_of(late, CG_LATE_WEIGHT),
                          vector_of(late, CG_LATE_BIAS),
                          workspace,
                          cg_divisor_of(cg_max(late->group, 1)),
                          cg_problem_image(problem)->shape[CG_C],
                          (int32_t)parts,
                          (float)late->slope};
}

bool cg_late_images_follow(const cg_late_steps *late, const cg_view *result) {
    bool follow = true;
    for (const cg_view *image = late->images; image < late->images + CG_LATE_IMAGES; image++)
        follow = follow && (image->dtype == CG_ABSENT || (image->alignment >= result->alignment &&
                                                          cg_views_have_same_strides(image, result)));
    return follow;
}
