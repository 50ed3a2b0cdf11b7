/* The families "depthwise" and "depthwise-band": layers whose groups have one input channel each. The first
 * serves all three passes, the gradients also together, and the second writes images on tensor cores. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "engines/cuda/depthwise/tiling.h"
#include "engines/cuda/device/edit.h"
#include "engines/cuda/device/epilogue.h"
#include "engines/cuda/device/exact.h"
#include "engines/cuda/device/index.h"
#include "engines/cuda/families.h"
#include "engines/cuda/reduce/split_k.h"

typedef struct plan {
    const cg_kernel *kernel, *adder;
    cg_depthwise_tiling tiling;
} plan;

static size_t workspace_of(const cg_problem *problem, const cg_depthwise_tiling *tiling) {
    return problem->op == CG_OP_WEIGHT ? cg_gradients_workspace(problem, tiling->splits) : 0;
}

static bool estimate(const cg_problem *problem, size_t limit, bool banded, cg_estimate *forecast) {
    cg_depthwise_tiling best[CG_MOST_CONFIGS];
    if (!cg_depthwise_search(problem, limit, banded, best))
        return false;
    *forecast = (cg_estimate){best->seconds, workspace_of(problem, best)};
    return true;
}

static cg_launch launch_of(const cg_depthwise_tiling *tiling) {
    return (cg_launch){(uint32_t)(tiling->jobs * tiling->splits), (uint32_t)tiling->threads,
                       (uint32_t)tiling->shared_bytes};
}

static void describe(const cg_depthwise_tiling *tiling, char detail[CG_DETAIL_BYTES]) {
    const cg_depthwise_axis *axes = tiling->config.axes;
    const int *size = tiling->patched.size;
    (void)snprintf(detail, CG_DETAIL_BYTES,
                   "tile %dx%dx%dx%dx%d, patch %dx%dx%d, %d parts, %d threads, %d splits", size[CG_N],
                   size[CG_C], size[CG_D], size[CG_H], size[CG_W], axes[CG_D].patch, axes[CG_H].patch,
                   axes[CG_W].patch, cg_config_parts(&tiling->config), tiling->threads, tiling->splits);
}

static cg_status prepare_tiling(const cg_problem *problem, size_t limit, const cg_depthwise_tiling *tiling,
                                cg_prepared *prepared) {
    const cg_gpu *gpu = cg_gpu_get(problem->device.index);
    const bool weight = problem->op == CG_OP_WEIGHT;
    plan self = {.tiling = *tiling};
    const cg_defines defines = cg_depthwise_defines(problem, &tiling->config);
    static const char *const sources[][2] = {{"engines/cuda/depthwise/image.cu", "depthwise_image"},
                                             {"engines/cuda/depthwise/weight.cu", "depthwise_weight"},
                                             {"engines/cuda/depthwise/backward.cu", "depthwise_backward"},
                                             {"engines/cuda/depthwise/band.cu", "depthwise_band"}};
    const char *const *source = sources[tiling->config.banded ? 3 : weight + cg_problem_fuses_x(problem)];
    CG_TRY(cg_kernel_get(gpu, source[0], source[1], &defines, &self.kernel));

    /* The compiler may have left room for more blocks than the allowance of registers promised. */
    self.tiling.resident = cg_kernel_residency(self.kernel, launch_of(tiling));
    cg_depthwise_forecast(problem, limit, &self.tiling);
    CG_TRY(cg_gradient_prepare(problem, weight ? self.tiling.splits : 1, &self.adder));

    CG_TRY(cg_prepared_keep(prepared, &self, sizeof self));
    prepared->workspace = workspace_of(problem, &self.tiling);
    describe(&self.tiling, prepared->detail);
    return CG_OK;
}

/* Each variant is another config, with its best tiling. */
static cg_status prepare(const cg_problem *problem, size_t limit, bool banded, int variant,
                         cg_prepared *prepared) {
    enum { MOST_VARIANTS = 6 };
    cg_depthwise_tiling best[CG_MOST_CONFIGS];
    if (variant >= MOST_VARIANTS || variant >= cg_depthwise_search(problem, limit, banded, best))
        return CG_FAIL(CG_UNSUPPORTED, "the depthwise kernel has no variant %d for this layer", variant);
    return prepare_tiling(problem, limit, &best[variant], prepared);
}

static cg_small_divisor small_divisor(int value) {
    return (cg_small_divisor){(uint32_t)value, (uint32_t)cg_ceil_div(INT64_C(1) << 31, value)};
}

/* `shared_bytes` grows by the bitmaps of its selections. */
static cg_box_args box_of(const cg_operand *operand, const cg_box_layout *layout, bool last,
                          uint32_t *shared_bytes) {
    const int bytes = (int)cg_dtype_bytes(operand->view.dtype), along = last ? CG_W : CG_H;
    cg_box_args box = {.data = operand->view.data,
                       .strip_stride = layout->lanes[along] * operand->view.strides[along] * bytes,
                       .strip_pitch = layout->lanes[along] * layout->pitch[along] * bytes,
                       .strips = layout->strips,
                       .access_bytes = cg_depthwise_access_bytes(&operand->view, last),
                       .table_step = layout->table_bytes,
                       .edits = {cg_edit_args_of(operand)}};
    for (int axis = 0; axis < CG_AXES; axis++) {
        box.extent[axis] = (int32_t)operand->view.shape[axis];
        box.stride[axis] = (int32_t)operand->view.strides[axis];
        box.size[axis] = box.advance[axis] = layout->size[axis];
        box.pitch[axis] = layout->pitch[axis] * bytes;
        box.lanes[axis] = small_divisor(layout->lanes[axis]);
    }
    for (int axis = CG_N; axis <= CG_C; axis++)
        box.edits.selections[axis] =
            cg_selection_members(&operand->selections[axis], operand->view.shape[axis], shared_bytes);
    return box;
}

static void place_boxes(const cg_problem *problem, const cg_depthwise_tiling *tiling,
                        cg_depthwise_args *args) {
    const cg_depthwise_config *config = &tiling->config;
    uint32_t bitmap_bytes = 0;
    args->source = box_of(cg_depthwise_source(problem), &tiling->source, config->last, &bitmap_bytes);
    args->patched = box_of(cg_depthwise_patched(problem), &tiling->patched, config->last, &bitmap_bytes);
    for (int axis = CG_D; axis < CG_AXES; axis++) {
        args->source.origin[axis] = config->axes[axis].origin - (axis == CG_W ? config->lead : 0);
        args->source.advance[axis] = tiling->patches[axis] * cg_axis_step(&config->axes[axis]);
    }
    args->source.table = (int32_t)cg_round_up(bitmap_bytes, CG_CHUNK_BYTES);
    args->patched.table = args->source.table + CG_DEPTHWISE_STAGES * tiling->source.table_bytes;
    args->filters = args->patched.table + CG_DEPTHWISE_STAGES * tiling->patched.table_bytes;
    args->scratch = args->filters + tiling->filter_bytes;
    args->patched.offset = tiling->source.bytes;
}

static cg_status run(const void *state, const cg_problem *problem, void *workspace, void *stream) {
    const plan *self = state;
    const cg_depthwise_tiling *tiling = &self->tiling;
    const cg_view *filters = cg_problem_fuses_x(problem) ? &problem->fused.filters : &problem->w;
    cg_depthwise_args args = {.tile_count = tiling->tile_count,
                              .patch_count = tiling->patch_count,
                              .owners = tiling->owners,
                              .team = tiling->team,
                              .splits = tiling->splits,
                              .stage_bytes = tiling->stage_bytes,
                              .weight = filters->data,
                              .epilogue = cg_epilogue_args_of(&problem->epilogue),
                              .x_result = problem->fused.x.data};
    place_boxes(problem, tiling, &args);
    cg_exact_of(problem, &args.exact);
    for (int axis = 0; axis < CG_AXES; axis++) {
        args.tiles[axis] = cg_divisor_of(tiling->tiles[axis]);
        args.patches[axis] = small_divisor(axis == CG_C ? tiling->patched.size[CG_C] / tiling->config.vector
                                                        : tiling->patches[axis]);
        args.weight_strides[axis] = filters->strides[axis];
    }
    if (problem->op == CG_OP_WEIGHT)
        cg_gradients_of(problem, tiling->splits, workspace, &args.result, &args.bias_result);
    CG_TRY(cg_kernel_launch(self->kernel, launch_of(tiling), &args, stream));
    return cg_gradients_finish(self->adder, problem, &args.result, &args.bias_result, stream);
}

static bool estimate_plain(const cg_problem *problem, size_t limit, cg_estimate *forecast) {
    return estimate(problem, limit, false, forecast);
}

static bool estimate_banded(const cg_problem *problem, size_t limit, cg_estimate *forecast) {
    return estimate(problem, limit, true, forecast);
}

static cg_status prepare_plain(const cg_problem *problem, size_t limit, int variant, cg_prepared *prepared) {
    return prepare(problem, limit, false, variant, prepared);
}

static cg_status prepare_banded(const cg_problem *problem, size_t limit, int variant, cg_prepared *prepared) {
    return prepare(problem, limit, true, variant, prepared);
}

const cg_family cg_cuda_depthwise_family = {.name = "depthwise",
                                            .wide = true,
                                            .estimate = estimate_plain,
                                            .prepare = prepare_plain,
                                            .run = run,
                                            .release = free,
                                            .fuses_gradients = true,
                                            .edits = CG_EDIT_PER_PLANE | CG_EDIT_RECTIFIER |
                                                     CG_EDIT_PLANE_SELECTION,
                                            .epilogue = CG_EPILOGUE_BIAS};
const cg_family cg_cuda_depthwise_band_family = {.name = "depthwise-band",
                                                 .wide = true,
                                                 .estimate = estimate_banded,
                                                 .prepare = prepare_banded,
                                                 .run = run,
                                                 .release = free,
                                                 .edits = CG_EDIT_PER_PLANE | CG_EDIT_RECTIFIER |
                                                          CG_EDIT_PLANE_SELECTION,
                                                 .epilogue = CG_EPILOGUE_BIAS};
