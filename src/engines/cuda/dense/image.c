/* The family "dense-image": forward passes and inputs' gradients on tensor cores (image.cu). */
#include "base/error.h"
#include "base/integer.h"
#include "engines/cuda/dense/image_args.h"
#include "engines/cuda/dense/image_tiling.h"
#include "engines/cuda/dense/search.h"
#include "engines/cuda/device/epilogue.h"
#include "engines/cuda/device/exact.h"
#include "engines/cuda/families.h"
#include "engines/cuda/selection/lists.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_DEPTH_TAPS = 32 };

typedef struct state {
    cg_image_tiling tiling;
    const cg_kernel *pack, *multiply, *resolve;
} state;

static cg_selection_lists lists_of(const cg_problem *problem) {
    const cg_operand *in = problem->op == CG_OP_DATA ? &problem->y : &problem->x;
    return (cg_selection_lists){
        2, {{&in->selections[CG_C], in->view.shape[CG_C]}, {&in->selections[CG_N], in->view.shape[CG_N]}}};
}

/* A bundle's channels must stay in place, so a selection among them is left to staging. */
static bool find_tiling(const cg_problem *given, int variant, cg_image_tiling *tiling, size_t *workspace) {
    cg_problem folded = *given;
    cg_fold_channels(&folded);
    const cg_problem *problem = &folded;
    const cg_selection_lists selected = lists_of(problem);
    if (cg_problem_reduces(problem) || !cg_tile_serves(problem) ||
        (cg_problem_late_steps(problem) && problem->accumulate) ||
        cg_problem_result(problem)->dtype == CG_FLOAT64 || problem->w.shape[CG_D] > MOST_DEPTH_TAPS ||
        (problem->groups > 1 && selected.lists[0].selection->kind != CG_SELECTION_ALL) ||
        !cg_image_tiling_search(problem, variant, tiling))
        return false;
    *workspace = cg_late_sums_bytes(problem, tiling->parts) + cg_selection_lists_bytes(&selected) +
                 tiling->packed_bytes;
    return true;
}

/* Slicing would not shrink the packed weights. */
static bool estimate(const cg_problem *problem, size_t limit, cg_estimate *out) {
    cg_image_tiling tiling;
    if (!find_tiling(problem, 0, &tiling, &out->workspace))
        return false;
    out->seconds = tiling.seconds;
    const bool backward = problem->op == CG_OP_DATA;
    *(backward ? &out->wants_copy_of_y : &out->wants_copy_of_x) =
        tiling.channel_tiles > 1 && cg_box_wants_copy(&tiling.x.box, backward ? &problem->y : &problem->x);
    return out->workspace <= limit;
}

/* What image_taps.cuh needs, but for WIDTH. */
static void define_taps(cg_defines *defines, const cg_image_tiling *t, const cg_image_layer *layer) {
    cg_tile_define_filter(defines, layer->problem);
    cg_tile_define_geometry(defines, layer->problem);
    cg_define(defines, "BACKWARD", layer->backward);
    cg_define(defines, "PAD_PHASE_H", layer->rows.pad_phase);
    cg_define(defines, "PAD_PHASE_W", layer->columns.pad_phase);
    cg_define(defines, "TAP_PARTS", t->tap_parts);
    cg_define(defines, "FOLDED", t->folded);
    cg_define(defines, "STACKED", t->planes > 1);
    cg_define(defines, "THIN", t->thin);
    cg_define(defines, "TILE_K", t->tile_k);
    cg_define(defines, "STEPS", t->steps);
    cg_define(defines, "RUN_BLOCKS", t->run_blocks);
    cg_define(defines, "PIXEL_CHANNELS", t->pixel_channels);
    cg_define(defines, "X_GATHERS", layer->gathers);
}

static void define_pixel_tile(cg_defines *defines, const cg_image_tiling *t, const cg_image_layer *layer) {
    cg_gathered_box_define(defines, &t->x, layer->in);
    cg_define(defines, "X_BYTES", t->x.bytes);
    cg_define(defines, "RESIDENT", t->resident);
    cg_define(defines, "PACKS", t->packs);
    cg_define(defines, "TURNS", t->in_turns ? t->ring.consumers : 1);
    cg_define(defines, "BLOCK_WEIGHT_BYTES",
              cg_image_tiling_stages(t, layer) * (t->resident ? t->weight_bytes : 0));
    cg_define(defines, "TILE_ROW_STEP", t->row_step);
    cg_define(defines, "WARPS_W", t->warps_w);
    cg_define(defines, "WARP_ROWS", t->warp_rows);
    cg_define(defines, "WARP_SEGMENTS", t->warp_segments);
    cg_define(defines, "OUT_TYPE", layer->out->dtype);
    cg_define(defines, "OUT_CHANNELS_LAST", layer->out_channels_last);
    cg_define(defines, "OUT_VECTOR", t->out_vector);
    cg_define(defines, "EPILOGUE", cg_epilogue_code(&layer->problem->epilogue));
    cg_define(defines, "SLICE_CHANNELS", t->slice_channels);
    cg_define(defines, "SLICE_VECTOR", t->slice_vector);
    bool gaps = false;
    for (int i = 0; i < CG_LATE_IMAGES; i++)
        gaps = gaps || cg_tile_has_gaps(&layer->problem->epilogue.late.images[i]);
    cg_define(defines, "SLICE_GAPS", gaps);
    cg_late_define(defines, &layer->problem->epilogue.late);
    cg_define(defines, "ACCUMULATE", layer->problem->accumulate);
}

static cg_status compile(state *s, const cg_problem *problem) {
    cg_problem merged = *problem;
    cg_fold_channels(&merged);
    cg_tile_merge_pixels(&merged);
    const cg_image_layer layer = cg_image_layer_of(&merged);
    cg_defines defines = {0};
    define_taps(&defines, &s->tiling, &layer);
    cg_defines pack_defines = defines;
    cg_define(&pack_defines, "WIDTH", s->tiling.width);
    if (!s->tiling.packs)
        CG_TRY(cg_kernel_get(layer.gpu, "engines/cuda/dense/image_pack.cu", "dense_image_pack", &pack_defines,
                             &s->pack));
    cg_ring_define(&defines, &s->tiling.ring, layer.gpu, s->tiling.width);
    define_pixel_tile(&defines, &s->tiling, &layer);
    CG_TRY(cg_kernel_get(layer.gpu, "engines/cuda/dense/image.cu", "dense_image", &defines, &s->multiply));
    return cg_operand_has_selections(layer.in) ? cg_selection_lists_prepare(layer.gpu, &s->resolve) : CG_OK;
}

static cg_status prepare(const cg_problem *problem, size_t limit, int variant, cg_prepared *prepared) {
    state s = {0};
    const cg_image_tiling *t = &s.tiling;
    if (!find_tiling(problem, variant, &s.tiling, &prepared->workspace) || prepared->workspace > limit)
        return CG_FAIL(CG_UNSUPPORTED, "no tiling keeps its packed weights within workspace_limit");
    CG_TRY(compile(&s, problem));
    CG_TRY(cg_prepared_keep(prepared, &s, sizeof s));
    prepared->parts = t->parts;
    (void)snprintf(prepared->detail, sizeof prepared->detail, "k%d c%d%s%s%s%s%s%s p%dx%d m%d s%d w%d+%d%s%s",
                   t->tile_k, t->chunk_channels, t->thin ? " thin" : "", t->folded ? " folded" : "",
                   t->planes > 1 ? " stacked" : "", t->resident ? " resident" : "",
                   t->packs ? " packing" : "", t->pixel_channels ? " interleaved" : "", t->tile_h, t->tile_w,
                   t->warp_rows * t->warp_segments, t->ring.stages, t->ring.consumers, t->ring.producers,
                   t->in_turns ? " in turns" : "", cg_tf32x3_of(problem).parts > 1 ? " 3xtf32" : "");
    return CG_OK;
}

static dense_image_args arguments_for(const cg_image_tiling *t, const cg_image_layer *layer) {
    const cg_problem *problem = layer->problem;
    const int64_t *shape = layer->out->shape, *w = problem->w.strides;
    const int64_t group_rows = problem->w.shape[0] / problem->groups;
    return (dense_image_args){.in = cg_tile_source(layer->in),
                              .out = cg_tile_array(layer->out),
                              .samples = (int32_t)shape[CG_N],
                              .out_channels = (int32_t)shape[CG_C],
                              .out_planes = (int32_t)shape[CG_D],
                              .out_rows = (int32_t)shape[CG_H],
                              .out_columns = (int32_t)shape[CG_W],
                              .epilogue = cg_epilogue_args_of(&problem->epilogue),
                              .bundles = (int32_t)t->bundles,
                              .bundle_groups = t->bundle_groups,
                              .groups = (int32_t)problem->groups,
                              .group_in_channels = (int32_t)layer->group_in,
                              .group_out_channels = (int32_t)layer->group_out,
                              .channel_tiles = (int32_t)t->channel_tiles,
                              .chunks = (int32_t)t->chunks,
                              .row_tiles = (int32_t)t->row_tiles,
                              .column_tiles = (int32_t)t->column_tiles,
                              .plane_pad = (int32_t)problem->pad[0],
                              .in_row = (int32_t)layer->rows.origin,
                              .in_column = (int32_t)layer->columns.origin,
                              .plane_runs = (int32_t)cg_ceil_div(shape[CG_D], t->run_planes),
                              .run_planes = (int32_t)t->run_planes,
                              .splits = (int32_t)t->splits,
                              .weight = problem->w.data,
                              .weight_strides = {group_rows * w[0], w[layer->backward], w[!layer->backward],
                                                 w[CG_D], w[CG_H], w[CG_W]},
                              .packed_vectors = (uint32_t)(t->packed_bytes / CG_WIDEST_COPY)};
}

static cg_status run(const void *opaque, const cg_problem *problem, void *workspace, void *stream) {
    const state *s = opaque;
    const cg_image_tiling *t = &s->tiling;
    cg_problem merged = *problem;
    cg_fold_channels(&merged);
    cg_tile_merge_pixels(&merged);
    const cg_image_layer layer = cg_image_layer_of(&merged);
    dense_image_args args = arguments_for(t, &layer);
    cg_exact_of(problem, &args.exact);

    args.late = cg_late_args_of(problem, t->parts, workspace);
    for (int i = 0, next = 0; i < CG_LATE_IMAGES; i++)
        if (merged.epilogue.late.images[i].dtype != CG_ABSENT)
            args.late_images[next++] = cg_tile_array(&merged.epilogue.late.images[i]);
    if (t->parts)
        workspace = (char *)workspace + cg_late_sums_bytes(problem, t->parts);
    cg_selection_lists selected = lists_of(problem);
    CG_TRY(cg_selection_lists_resolve(s->resolve, &selected, workspace, stream));
    args.in.selected = selected.lists[0].list;
    args.selected_samples = selected.lists[1].list;
    if (!t->packs) {
        args.packed = (uint32_t *)((char *)workspace + cg_selection_lists_bytes(&selected));
        const cg_launch pack = {(uint32_t)cg_ceil_div(args.packed_vectors, DENSE_IMAGE_PACK_THREADS),
                                DENSE_IMAGE_PACK_THREADS, .early = true};
        CG_TRY(cg_kernel_launch(s->pack, pack, &args, stream));
    }
    return cg_kernel_launch(s->multiply, cg_ring_launch(&t->ring, t->splits * t->bundles * t->channel_tiles),
                            &args, stream);
}

const cg_family cg_cuda_dense_image_family = {
    .name = "dense-image",
    .wide = true,
    .estimate = estimate,
    .prepare = prepare,
    .run = run,
    .release = free,
    .edits = CG_EDIT_COEFFICIENTS | CG_EDIT_RECTIFIER | CG_EDIT_PLANE_SELECTION,
    .epilogue = CG_EPILOGUE_BIAS | CG_EPILOGUE_RESIDUAL | CG_EPILOGUE_RELU_GRADIENT | CG_EPILOGUE_STATISTICS |
                CG_EPILOGUE_GRADIENT_SUMS | CG_EPILOGUE_BY_SAMPLE};
