/* The family "depthwise-sliding": all passes of 2D channels-last depthwise layers with plain operands. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "engines/cuda/device/epilogue.h"
#include "engines/cuda/device/exact.h"
#include "engines/cuda/device/index.h"
#include "engines/cuda/device/tile_load.h"
#include "engines/cuda/families.h"
#include "engines/cuda/reduce/split_k.h"
#include "engines/cuda/sliding/args.h"
#include "engines/cuda/sliding/tiling.h"

typedef struct state {
    cg_sliding_tiling tiling;
    const cg_kernel *kernel, *adder;
} state;

static bool estimate(const cg_problem *problem, size_t limit, cg_estimate *out) {
    cg_sliding_tiling tiling;
    if (!cg_sliding_tiling_search(problem, limit, 0, &tiling))
        return false;
    *out = (cg_estimate){tiling.seconds, tiling.workspace};
    return true;
}

static cg_defines defines_of(const cg_sliding_layer *layer, const cg_sliding_tiling *t) {
    const bool bias = cg_problem_fuses_bias(layer->problem);
    cg_defines defines = {0};
    cg_tile_define_filter(&defines, layer->problem);
    cg_tile_define_geometry(&defines, layer->problem);
    cg_define(&defines, "PAD_PHASE_H", layer->rows.pad_phase);
    cg_define(&defines, "PAD_PHASE_W", layer->columns.pad_phase);
    cg_define(&defines, "DATA", layer->data);
    cg_define(&defines, "WRITES", layer->result != NULL);
    cg_define(&defines, "SUMS", layer->sums);
    cg_define(&defines, "BIAS", bias);
    cg_define(&defines, "BIAS_AGE", bias ? -layer->rows.origin : 0);
    cg_define(&defines, "BIAS_COLUMN", bias ? -layer->columns.origin : 0);
    cg_define(&defines, "EPILOGUE", cg_epilogue_code(&layer->problem->epilogue));
    cg_late_define(&defines, &layer->problem->epilogue.late);
    cg_define(&defines, "VECTOR", layer->vector);
    cg_define(&defines, "STRIP", t->strip);
    cg_define(&defines, "AHEAD", t->ahead);
    cg_define(&defines, "MOST_THREADS", t->most_threads);
    return defines;
}

static cg_status prepare(const cg_problem *problem, size_t limit, int variant, cg_prepared *prepared) {
    state self = {0};
    const cg_sliding_tiling *t = &self.tiling;
    cg_sliding_layer layer;
    if (!cg_sliding_tiling_search(problem, limit, variant, &self.tiling) ||
        !cg_sliding_layer_of(problem, &layer))
        return CG_FAIL(CG_UNSUPPORTED, "it has no such tiling within workspace_limit");
    const cg_defines defines = defines_of(&layer, t);
    CG_TRY(cg_kernel_get(cg_gpu_get(problem->device.index), "engines/cuda/sliding/sliding.cu",
                         "depthwise_sliding", &defines, &self.kernel));
    CG_TRY(cg_gradient_prepare(problem, layer.sums ? (int)t->splits : 1, &self.adder));
    CG_TRY(cg_prepared_keep(prepared, &self, sizeof self));
    prepared->workspace = t->workspace;
    prepared->parts = problem->epilogue.late.sums ? t->splits : 0;
    (void)snprintf(prepared->detail, sizeof prepared->detail,
                   "p%d, %d ahead, %dx%d threads, %dx%d blocks, %d rows", (int)t->strip, (int)t->ahead,
                   (int)t->lanes, (int)t->members, (int)t->tiles, (int)t->splits, (int)t->run_rows);
    return CG_OK;
}

static int32_t stride_bytes(const cg_view *view, int axis) {
    return view->shape[axis] > 1 ? (int32_t)(view->strides[axis] * cg_dtype_bytes(view->dtype)) : 0;
}

static sliding_image image_of(const cg_view *view) {
    return (sliding_image){view->data,
                           stride_bytes(view, CG_N),
                           stride_bytes(view, CG_H),
                           stride_bytes(view, CG_W),
                           (int32_t)view->shape[CG_H],
                           (int32_t)view->shape[CG_W]};
}

static cg_status run(const void *opaque, const cg_problem *problem, void *workspace, void *stream) {
    const state *self = opaque;
    const cg_sliding_tiling *t = &self->tiling;
    cg_sliding_layer layer;
    (void)cg_sliding_layer_of(problem, &layer);
    const cg_view *filters = layer.filters ? layer.filters : &problem->w;
    sliding_args args = {
        .source = image_of(layer.source),
        .result = image_of(layer.result ? layer.result : &problem->x.view),
        .x = image_of(&problem->x.view),
        .row_origin = (int32_t)layer.rows.origin,
        .column_origin = (int32_t)layer.columns.origin,
        .lanes = cg_divisor_of(t->lanes),
        .tiles = cg_divisor_of(t->tiles),
        .strips = cg_divisor_of(t->strips),
        .members = (int32_t)t->members,
        .words = (int32_t)layer.words,
        .period = cg_divisor_of(layer.period),
        .run_rows = (int32_t)t->run_rows,
        .all_rows = (int32_t)layer.all_rows,
        .filters = filters->data,
        .filter_strides = {filters->strides[CG_N], filters->strides[CG_H], filters->strides[CG_W]},
        .epilogue = cg_epilogue_args_of(&problem->epilogue),
        .late = cg_late_args_of(problem, t->splits, workspace)};
    cg_exact_of(problem, &args.exact);
    if (layer.sums)
        cg_gradients_of(problem, (int)t->splits, (char *)workspace + t->gradients_at, &args.weight_gradient,
                        &args.bias_gradient);
    const cg_launch launch = {(uint32_t)(t->tiles * t->splits), (uint32_t)t->threads,
                              (uint32_t)t->shared_bytes, .early = true};
    CG_TRY(cg_kernel_launch(self->kernel, launch, &args, stream));
    return cg_gradients_finish(self->adder, problem, &args.weight_gradient, &args.bias_gradient, stream);
}

const cg_family cg_cuda_sliding_family = {.name = "depthwise-sliding",
                                          .estimate = estimate,
                                          .prepare = prepare,
                                          .run = run,
                                          .release = free,
                                          .epilogue = CG_EPILOGUE_BIAS | CG_EPILOGUE_STATISTICS |
                                                      CG_EPILOGUE_GRADIENT_SUMS,
                                          .fuses_gradients = true};
