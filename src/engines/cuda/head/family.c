/* The family "head": all passes of pointwise layers with a few outputs, such as a segmentation's last
 * (head.cu). Tensor cores would multiply mostly zeros, and could not copy y in packets. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "engines/cuda/device/edit.h"
#include "engines/cuda/device/epilogue.h"
#include "engines/cuda/device/exact.h"
#include "engines/cuda/device/index.h"
#include "engines/cuda/device/tile_load.h"
#include "engines/cuda/families.h"
#include "engines/cuda/head/args.h"
#include "engines/cuda/reduce/split_k.h"
#include "nvidia/fitted.h"

enum {
    WARP = 32,
    MOST_OUTPUTS = 4,
    LARGEST_FIRST_TEAM = 16, /* a larger one would read less than a sector from each channel */
    MOST_WARP_TILES = 256,   /* keeps its float32 sums short */
    MOST_WARPS = 1 << 20
};

/* See tile.cuh. */
typedef struct head_tiling {
    bool channels_last;
    int64_t team, tiles, parts, warps; /* the middle two of a sample */
    int64_t norm_parts;
    size_t workspace;
} head_tiling;

typedef struct state {
    head_tiling tiling;
    const cg_kernel *kernel, *adder;
} state;

static cg_problem merged_pixels(const cg_problem *problem) {
    cg_problem merged = *problem;
    cg_tile_merge_pixels(&merged);
    return merged;
}

static bool is_head(const cg_problem *merged) {
    const cg_view *x = &merged->x.view, *y = &merged->y.view;
    return merged->op != CG_OP_BIAS && merged->op != CG_OP_WEIGHT_NORMS && merged->groups == 1 &&
           y->shape[CG_C] <= MOST_OUTPUTS && cg_view_pixels(&merged->w) == 1 &&
           cg_problem_is_sequence(merged) && x->shape[CG_W] == y->shape[CG_W] && merged->stride[2] == 1 &&
           !(merged->pad[0] || merged->pad[1] || merged->pad[2]);
}

static bool serves(const cg_problem *merged) {
    if (!is_head(merged) || cg_problem_dtype(merged) == CG_FLOAT64 ||
        merged->x.view.shape[CG_W] > CG_TILE_MOST_EXTENT || !cg_operand_is_plain(&merged->y) ||
        merged->per_sample || cg_problem_is_compact(merged) || cg_problem_fuses_x(merged))
        return false;
    if (merged->op == CG_OP_WEIGHT)
        return true;
    const bool has_own_epilogue = merged->op == CG_OP_DATA
                                      ? merged->epilogue.bias.dtype == CG_ABSENT &&
                                            cg_late_images_follow(&merged->epilogue.late, &merged->x.view)
                                      : !cg_problem_late_steps(merged);
    return has_own_epilogue && !merged->accumulate &&
           cg_problem_result(merged)->dtype == cg_problem_dtype(merged);
}

static bool find_tiling(const cg_problem *problem, size_t limit, head_tiling *t) {
    const cg_problem merged = merged_pixels(problem);
    if (!serves(&merged))
        return false;
    const cg_view *x = &merged.x.view;
    const int64_t vector = HEAD_PACKET_BYTES / cg_dtype_bytes(x->dtype), samples = x->shape[CG_N];
    t->channels_last = cg_tile_vector(x, CG_C) >= vector;
    const int64_t channels = t->channels_last ? vector : HEAD_PACKETS;
    t->team = cg_power_of_two_above(cg_ceil_div(x->shape[CG_C], channels));
    if (t->team > (t->channels_last ? WARP : LARGEST_FIRST_TEAM) || x->shape[CG_C] % channels != 0 ||
        (!t->channels_last && cg_tile_vector(x, CG_W) < vector))
        return false;

    t->tiles = cg_ceil_div(x->shape[CG_W], WARP / t->team * (HEAD_PACKETS * vector / channels));
    const int64_t resident =
        (int64_t)cg_gpu_get(problem->device.index)->multiprocessors * HEAD_BLOCKS * HEAD_WARPS;
    t->parts = cg_clamp(resident / samples, cg_ceil_div(t->tiles, MOST_WARP_TILES), t->tiles);
    if (samples * t->parts == 1) /* only the second kernel makes a gradient exact */
        t->parts = 2;
    t->warps = samples * t->parts;
    if (t->warps > MOST_WARPS)
        return false;
    const cg_late_steps *late = &problem->epilogue.late;
    t->norm_parts = !late->sums ? 0 : (late->group ? t->parts : t->warps);
    t->workspace = problem->op == CG_OP_WEIGHT ? cg_gradients_workspace(problem, (int)t->warps)
                                               : cg_late_sums_bytes(problem, t->norm_parts);
    return t->workspace <= limit;
}

static double seconds_of(const cg_problem *problem, const head_tiling *t) {
    CG_FITTED(HEAD_START_SECONDS, 4e-6);
    CG_FITTED(HEAD_TILE_SECONDS, 1.8e-6);
    CG_FITTED(HEAD_BYTES, 1.1);
    const cg_gpu *gpu = cg_gpu_get(problem->device.index);
    const cg_late_steps *late = &problem->epilogue.late;
    const double bytes =
        cg_problem_bytes(problem) + cg_late_reads(late) * (double)cg_view_bytes(&problem->x.view);
    const int64_t rounds = cg_ceil_div(t->warps, (int64_t)gpu->multiprocessors * HEAD_BLOCKS * HEAD_WARPS) *
                           cg_ceil_div(t->tiles, t->parts);
    const double adding = problem->op == CG_OP_WEIGHT ? (1 + cg_problem_fuses_bias(problem)) *
                                                            cg_gradient_seconds(problem, (int)t->warps)
                                                      : cg_late_seconds(late);
    return HEAD_START_SECONDS + adding +
           fmax(HEAD_BYTES * bytes / gpu->bytes_per_second, (double)rounds * HEAD_TILE_SECONDS);
}

static bool estimate(const cg_problem *problem, size_t limit, cg_estimate *out) {
    head_tiling tiling;
    if (!find_tiling(problem, limit, &tiling))
        return false;
    *out = (cg_estimate){seconds_of(problem, &tiling), tiling.workspace};
    return true;
}

static cg_defines defines_of(const cg_problem *problem, const head_tiling *t) {
    cg_defines defines = {0};
    cg_define(&defines, "TYPE", cg_problem_dtype(problem));
    cg_define(&defines, "FORWARD", problem->op == CG_OP_FORWARD);
    cg_define(&defines, "DATA", problem->op == CG_OP_DATA);
    cg_define(&defines, "BIAS", cg_problem_fuses_bias(problem));
    cg_define(&defines, "CHANNELS_LAST", t->channels_last);
    cg_define(&defines, "TEAM", t->team);
    cg_define(&defines, "OUTPUTS", problem->w.shape[CG_N]);
    cg_define(&defines, "EDIT", cg_edit_code(&problem->x, false));
    cg_define(&defines, "EPILOGUE", cg_epilogue_code(&problem->epilogue));
    cg_late_define(&defines, &problem->epilogue.late);
    return defines;
}

static cg_status prepare(const cg_problem *problem, size_t limit, int variant, cg_prepared *prepared) {
    state self = {0};
    const head_tiling *t = &self.tiling;
    if (variant != 0 || !find_tiling(problem, limit, &self.tiling))
        return CG_FAIL(CG_UNSUPPORTED, "it has no such tiling within workspace_limit");
    const cg_defines defines = defines_of(problem, t);
    CG_TRY(cg_kernel_get(cg_gpu_get(problem->device.index), "engines/cuda/head/head.cu", "head", &defines,
                         &self.kernel));
    CG_TRY(cg_gradient_prepare(problem, problem->op == CG_OP_WEIGHT ? (int)t->warps : 1, &self.adder));
    CG_TRY(cg_prepared_keep(prepared, &self, sizeof self));
    prepared->workspace = t->workspace;
    prepared->parts = t->norm_parts;
    (void)snprintf(prepared->detail, sizeof prepared->detail, "teams of %d, %d warps", (int)t->team,
                   (int)t->warps);
    return CG_OK;
}

static cg_status run(const void *opaque, const cg_problem *problem, void *workspace, void *stream) {
    const state *self = opaque;
    const head_tiling *t = &self->tiling;
    const cg_problem merged = merged_pixels(problem);
    const int64_t *shape = merged.x.view.shape;
    head_args args = {.x = cg_tile_array(&merged.x.view),
                      .y = cg_tile_array(&merged.y.view),
                      .weight = cg_tile_array(&problem->w),
                      .edit = cg_edit_args_of(&problem->x),
                      .samples = (int32_t)shape[CG_N],
                      .channels = (int32_t)shape[CG_C],
                      .pixels = (int32_t)shape[CG_W],
                      .parts = cg_divisor_of(t->parts),
                      .epilogue = cg_epilogue_args_of(&problem->epilogue),
                      .late = cg_late_args_of(problem, t->norm_parts, workspace)};
    cg_exact_of(problem, &args.exact);
    if (self->adder)
        cg_gradients_of(problem, (int)t->warps, workspace, &args.weight_gradient, &args.bias_gradient);
    const cg_launch launch = {(uint32_t)cg_ceil_div(t->warps, HEAD_WARPS), HEAD_WARPS * WARP, .early = true};
    CG_TRY(cg_kernel_launch(self->kernel, launch, &args, stream));
    return cg_gradients_finish(self->adder, problem, &args.weight_gradient, &args.bias_gradient, stream);
}

const cg_family cg_cuda_head_family = {.name = "head",
                                       .wide = true,
                                       .estimate = estimate,
                                       .prepare = prepare,
                                       .run = run,
                                       .release = free,
                                       .edits = CG_EDIT_PER_PLANE | CG_EDIT_RECTIFIER,
                                       .epilogue = CG_EPILOGUE_BIAS | CG_EPILOGUE_GRADIENT_SUMS |
                                                   CG_EPILOGUE_BY_SAMPLE,
                                       .fuses_gradients = true};
