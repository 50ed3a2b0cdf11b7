/* The families "dense-weight" and "dense-norms": weight gradients on tensor cores (weight.cu), and their
 * norms. */
#include "base/error.h"
#include "base/integer.h"
#include "engines/cuda/dense/search.h"
#include "engines/cuda/dense/weight_sum.h"
#include "engines/cuda/device/edit.h"
#include "engines/cuda/device/exact.h"
#include "engines/cuda/device/index.h"
#include "engines/cuda/families.h"
#include "engines/cuda/reduce/reduce.h"
#include "engines/cuda/selection/lists.h"

#include <stdio.h>
#include <stdlib.h>

/* Below this, not even the smallest tile's partial fits. */
enum { LEAST_WORKSPACE = 4096 };

enum { MOST_STEP_PIXELS = 16 }; /* that one product of the tensor cores sums */

typedef struct state {
    cg_weight_tiling tiling;
    const cg_kernel *resolve, *pack, *multiply, *sum;
} state;

static cg_selection_lists lists_of(const cg_problem *problem) {
    const cg_operand *x = &problem->x, *y = &problem->y;
    const cg_selection *samples =
        x->selections[CG_N].kind != CG_SELECTION_ALL ? &x->selections[CG_N] : &y->selections[CG_N];
    return (cg_selection_lists){3,
                                {{&x->selections[CG_C], x->view.shape[CG_C]},
                                 {&y->selections[CG_C], y->view.shape[CG_C]},
                                 {samples, y->view.shape[CG_N]}}};
}

static size_t lists_bytes(const cg_problem *problem) {
    const cg_selection_lists selected = lists_of(problem);
    return cg_selection_lists_bytes(&selected);
}

static int64_t result_count(const cg_problem *problem) {
    return cg_view_count(&problem->w) * (problem->per_sample ? problem->y.view.shape[CG_N] : 1);
}

/* With a selection of channels there are two tilings, and the number chosen decides. Returns how many there
 * are, the better one first. */
static int find_tilings(const cg_problem *problem, size_t limit, int variant, cg_weight_tiling tilings[2]) {
    const cg_operand *x = &problem->x, *y = &problem->y;
    const size_t lists = lists_bytes(problem);
    /* A bias gradient is a plain sum, which nobody expects TF32 to round. */
    if (cg_problem_fuses_x(problem) || (cg_problem_fuses_bias(problem) && problem->allow_tf32))
        return 0;
    if (problem->op != CG_OP_WEIGHT || cg_problem_is_compact(problem) || !cg_tile_serves(problem) ||
        (x->selections[CG_N].kind != CG_SELECTION_ALL && y->selections[CG_N].kind != CG_SELECTION_ALL) ||
        (result_count(problem) > INT32_MAX && !cg_weight_is_squared(problem)) ||
        limit < lists + LEAST_WORKSPACE)
        return 0;
    int count = cg_weight_tiling_search(problem, limit - lists, false, variant, &tilings[0]);
    if (problem->groups == 1 &&
        (x->selections[CG_C].kind != CG_SELECTION_ALL || y->selections[CG_C].kind != CG_SELECTION_ALL))
        count += cg_weight_tiling_search(problem, limit - lists, true, variant, &tilings[count]);
    if (count == 2 && cg_weight_tiling_merit(&tilings[1], limit - lists) <
                          cg_weight_tiling_merit(&tilings[0], limit - lists)) {
        const cg_weight_tiling other = tilings[0];
        tilings[0] = tilings[1];
        tilings[1] = other;
    }
    return count;
}

static bool estimate(const cg_problem *given, size_t limit, cg_estimate *out) {
    cg_problem folded = *given;
    cg_fold_channels(&folded);
    const cg_problem *problem = &folded;
    cg_weight_tiling tilings[2];
    if (find_tilings(problem, limit, 0, tilings) == 0)
        return false;
    const cg_weight_tiling *t = &tilings[0];
    *out = (cg_estimate){t->seconds, lists_bytes(problem) + cg_weight_tiling_bytes(t),
                         t->rereads_x && cg_box_wants_copy(&t->x.box, &problem->x),
                         t->rereads_y && cg_box_wants_copy(&t->y, &problem->y)};
    return true;
}

/* What weight_split.cuh needs. */
static void define_weight_tile(cg_defines *defines, const cg_weight_tiling *t, const cg_problem *problem) {
    cg_tile_define_filter(defines, problem);
    cg_define(defines, "BLOCK_D", t->block_taps[0]);
    cg_define(defines, "BLOCK_H", t->block_taps[1]);
    cg_define(defines, "BLOCK_W", t->block_taps[2]);
    cg_define(defines, "TILE_K", t->tile_k);
    cg_define(defines, "TILE_C", t->tile_c);
    cg_define(defines, "FUSED", t->fused);
    cg_define(defines, "BIAS", cg_problem_fuses_bias(problem));
    cg_define(defines, "X_GATHERS", t->x.box.gathers);
    cg_define(defines, "Y_GATHERS", t->y.gathers || t->packs);
}

static void define_pixel_tile(cg_defines *defines, const cg_weight_tiling *t, const cg_problem *problem) {
    cg_tile_define_geometry(defines, problem);
    cg_define(defines, "DELIVERS", t->delivers);
    cg_define(defines, "SQUARES", cg_weight_is_squared(problem));
    cg_define(defines, "RESULT_TYPE", t->delivers ? problem->w.dtype : CG_FLOAT32);
    cg_define(defines, "TAPS_FASTEST", t->delivers && cg_weight_has_taps_fastest(problem));
    cg_define(defines, "ROW_TILES", t->row_tiles);
    cg_define(defines, "TILE_H", t->tile_h);
    cg_define(defines, "TILE_W", t->tile_w);
    cg_define(defines, "TILE_ROW_STEP", t->row_step);

    cg_gathered_box_define(defines, &t->x, &problem->x);
    cg_define(defines, "X_ROWS_PER_ROW", problem->stride[1] * t->row_step / t->x.row_step);
    cg_define(defines, "X_ROWS_PER_TAP", problem->dilation[1] / t->x.row_step);

    const cg_operand y = cg_weight_tiling_y(t, problem, NULL);
    cg_box_define(defines, "Y", &t->y, &y);
    cg_define(defines, "Y_PACKED", t->packs);
    cg_define(defines, "Y_CHANNELS_LAST", t->y_channels_last);
    cg_define(defines, "Y_RUN_BYTES", t->y_run_bytes);
    cg_define(defines, "Y_BYTES", t->y_bytes);
}

static cg_status compile_pack(state *s, const cg_problem *problem) {
    cg_defines defines = {0};
    cg_define(&defines, "TYPE", cg_problem_dtype(problem));
    cg_define(&defines, "Y_EDIT", cg_edit_code(&problem->y, false));
    return cg_kernel_get(cg_gpu_get(problem->device.index), "engines/cuda/dense/weight_pack.cu",
                         "dense_weight_pack", &defines, &s->pack);
}

static cg_status compile(state *s, const cg_problem *problem) {
    const cg_gpu *gpu = cg_gpu_get(problem->device.index);
    cg_defines defines = {0};
    define_weight_tile(&defines, &s->tiling, problem);
    if (!s->tiling.delivers)
        CG_TRY(cg_weight_sum_prepare(problem, defines, &s->sum));
    cg_ring_define(&defines, &s->tiling.ring, gpu, s->tiling.matrix_columns);
    define_pixel_tile(&defines, &s->tiling, problem);
    CG_TRY(cg_kernel_get(gpu, "engines/cuda/dense/weight.cu", "dense_weight", &defines, &s->multiply));
    if (s->tiling.packs)
        CG_TRY(compile_pack(s, problem));
    return lists_bytes(problem) > 0 ? cg_selection_lists_prepare(gpu, &s->resolve) : CG_OK;
}

static cg_status prepare(const cg_problem *given, size_t limit, int variant, cg_prepared *prepared) {
    cg_problem folded = *given;
    cg_fold_channels(&folded);
    const cg_problem *problem = &folded;
    state s = {0};
    const cg_weight_tiling *t = &s.tiling;
    cg_weight_tiling tilings[2];
    int count = find_tilings(problem, limit, variant, tilings);
    if (count == 0 || lists_bytes(problem) + cg_weight_tiling_bytes(&tilings[0]) > limit)
        return CG_FAIL(CG_UNSUPPORTED, "no tiling keeps its partial sums within workspace_limit");
    while (count-- > 0) { /* the other one too, so that no later selection waits for the compiler */
        s.tiling = tilings[count];
        CG_TRY(compile(&s, problem));
    }
    CG_TRY(cg_prepared_keep(prepared, &s, sizeof s));
    prepared->workspace = lists_bytes(problem) + cg_weight_tiling_bytes(t);
    (void)snprintf(prepared->detail, sizeof prepared->detail, "k%d c%d t%dx%dx%d%s%s%s p%dx%d s%d w%d+%d%s",
                   t->tile_k, t->tile_c, t->block_taps[0], t->block_taps[1], t->block_taps[2],
                   t->fused ? " fused" : "", t->packs ? " packed" : (t->gathers ? " gathered" : ""),
                   t->delivers ? " delivered" : "", t->tile_h, t->tile_w, t->ring.stages, t->ring.consumers,
                   t->ring.producers, cg_tf32x3_of(problem).parts > 1 ? " 3xtf32" : "");
    return CG_OK;
}

static dense_weight_args arguments_for(const cg_weight_tiling *t, const cg_problem *problem, void *packed) {
    const cg_operand loaded_y = cg_weight_tiling_y(t, problem, packed);
    tile_source y_source = cg_tile_source(&loaded_y);
    y_source.channels = (int32_t)problem->y.view.shape[CG_C];
    const cg_view *w = &problem->w, *y = &problem->y.view;
    const int64_t halo = cg_problem_reach(problem, 1) - 1;
    return (dense_weight_args){.x = cg_tile_source(&problem->x),
                               .y = y_source,
                               .samples = (int32_t)y->shape[CG_N],
                               .per_sample = problem->per_sample,
                               .bundles = (int32_t)t->bundles,
                               .bundle_groups = t->bundle_groups,
                               .group_x_channels = (int32_t)w->shape[CG_C],
                               .group_y_channels = (int32_t)(y->shape[CG_C] / problem->groups),
                               .plane_tiles = (int32_t)y->shape[CG_D],
                               .row_tiles = (int32_t)t->row_tiles_of_plane,
                               .column_tiles = (int32_t)t->column_tiles,
                               .plane_stride = (int32_t)problem->stride[0],
                               .x_plane = (int32_t)-problem->pad[0],
                               .x_row = (int32_t)(t->fused ? t->first_row : -problem->pad[1]),
                               .x_column = (int32_t)-problem->pad[2],
                               .y_row = (int32_t)(t->fused ? t->first_row + problem->pad[1] - halo : 0),
                               .blocks = (int32_t)t->blocks,
                               .result_type = w->dtype,
                               .accumulate = problem->accumulate,
                               .result = w->data,
                               .result_strides = {problem->sample_stride, w->strides[0], w->strides[1],
                                                  w->strides[CG_D], w->strides[CG_H], w->strides[CG_W]},
                               .bias = problem->fused.bias.data,
                               .bias_stride = problem->fused.bias.strides[0],
                               .bias_type = problem->fused.bias.dtype,
                               .bias_column = cg_weight_tiling_bias_column(t, problem)};
}

static cg_status pack(const state *s, const cg_problem *problem, const int32_t *selected, void *packed,
                      void *stream) {
    const cg_view view = cg_weight_tiling_y(&s->tiling, problem, packed).view;
    dense_weight_pack_args args = {cg_tile_source(&problem->y), packed,
                                   (uint32_t)(cg_view_count(&view) / DENSE_WEIGHT_PACK_VECTOR),
                                   (uint32_t)(view.shape[CG_C] / DENSE_WEIGHT_PACK_VECTOR)};
    args.y.selected = selected;
    const cg_launch launch = {(uint32_t)cg_ceil_div(args.vectors, DENSE_WEIGHT_PACK_THREADS),
                              DENSE_WEIGHT_PACK_THREADS, .early = true};
    return cg_kernel_launch(s->pack, launch, &args, stream);
}

static cg_status run(const void *opaque, const cg_problem *given, void *workspace, void *stream) {
    cg_problem folded = *given;
    const int folded_channels = cg_fold_channels(&folded);
    const cg_problem *problem = &folded;
    const state *s = opaque;
    const cg_weight_tiling *t = &s->tiling;
    cg_problem merged = *problem;
    cg_tile_merge_pixels(&merged);
    cg_selection_lists selected = lists_of(problem);
    char *packed = workspace ? (char *)workspace + cg_selection_lists_bytes(&selected) : NULL;
    dense_weight_args args = arguments_for(t, &merged, packed);
    cg_exact_of(given, &args.exact);
    args.exact.per_sample |= cg_weight_is_squared(problem);
    args.folded_channels = folded_channels;

    CG_TRY(cg_selection_lists_resolve(s->resolve, &selected, workspace, stream));
    args.x.selected = selected.lists[0].list;
    args.y.selected = selected.lists[1].list;
    args.selected_samples = selected.lists[2].list;
    args.partials = packed ? (float *)(packed + t->packed_bytes) : NULL;
    if (t->packs)
        CG_TRY(pack(s, problem, args.y.selected, packed, stream));

    const cg_launch sums = cg_weight_sum_launch(t, problem, &args);
    CG_TRY(cg_kernel_launch(s->multiply, cg_ring_launch(&t->ring, t->blocks), &args, stream));
    return t->delivers ? CG_OK : cg_kernel_launch(s->sum, sums, &args, stream);
}

const cg_family cg_cuda_dense_weight_family = {.name = "dense-weight",
                                               .wide = true,
                                               .estimate = estimate,
                                               .prepare = prepare,
                                               .run = run,
                                               .release = free,
                                               .fuses_gradients = true,
                                               .edits = CG_EDIT_COEFFICIENTS | CG_EDIT_RECTIFIER |
                                                        CG_EDIT_PLANE_SELECTION};

/* ---- Norms ---- */

static cg_problem as_gradients(const cg_problem *norms) {
    cg_problem problem = *norms;
    problem.op = CG_OP_WEIGHT;
    problem.w =
        cg_view_dense(NULL, CG_FLOAT32, norms->w.shape, cg_view_layout(&norms->x.view, CG_CHANNELS_FIRST));
    problem.per_sample = true;
    problem.accumulate = false;
    return problem;
}

static cg_status join_tiles(const state *s, const cg_problem *problem, const cg_queue *queue,
                            void *workspace) {
    const int64_t samples = problem->y.view.shape[CG_N];
    const cg_view rows = cg_view_dense(
        workspace, CG_FLOAT64, (int64_t[]){samples, 1, 1, 1, s->tiling.blocks / samples}, CG_CHANNELS_FIRST);
    return cg_cuda_row_norms(queue, &rows, &problem->norms, problem->accumulate);
}

static bool estimate_norms(const cg_problem *norms, size_t limit, cg_estimate *out) {
    if (norms->op != CG_OP_WEIGHT_NORMS || norms->y.view.shape[CG_N] < 2 ||
        cg_view_pixels(&norms->y.view) > (int64_t)DENSE_WEIGHT_ROUND_STEPS * MOST_STEP_PIXELS)
        return false;
    const cg_problem problem = as_gradients(norms);
    if (!estimate(&problem, limit, out))
        return false;
    out->seconds += 2 * CG_LAUNCH_SECONDS;
    return true;
}

static cg_status prepare_norms(const cg_problem *norms, size_t limit, int variant, cg_prepared *prepared) {
    const cg_problem problem = as_gradients(norms);
    CG_TRY(prepare(&problem, limit, variant, prepared));
    const cg_status status =
        join_tiles(prepared->state, norms, &(cg_queue){norms->device, .dry_run = true}, NULL);
    if (status != CG_OK)
        free(prepared->state);
    return status;
}

static cg_status run_norms(const void *opaque, const cg_problem *norms, void *workspace, void *stream) {
    const cg_problem problem = as_gradients(norms);
    CG_TRY(run(opaque, &problem, workspace, stream));
    return join_tiles(opaque, norms, &(cg_queue){norms->device, .stream = stream}, workspace);
}

const cg_family cg_cuda_dense_norms_family = {.name = "dense-norms",
                                              .wide = true,
                                              .estimate = estimate_norms,
                                              .prepare = prepare_norms,
                                              .run = run_norms,
                                              .release = free,
                                              .edits = CG_EDIT_COEFFICIENTS | CG_EDIT_RECTIFIER};
