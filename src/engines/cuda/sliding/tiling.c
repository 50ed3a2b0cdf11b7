#include "engines/cuda/sliding/tiling.h"

#include <math.h>
#include <stdlib.h>

#include "engines/cuda/device/epilogue.h"
#include "engines/cuda/reduce/split_k.h"
#include "engines/cuda/sliding/args.h"
#include "nvidia/fitted.h"
#include "tensor/backend.h"

enum {
    WARP = 32,
    SCHEDULERS = 4,
    SECTOR_BYTES = 32,
    WORD_BYTES = 4,
    REGISTER_FILE = 64 << 10,
    BOOKKEEPING_REGISTERS = 34,
    MOST_REACH = 16,
    MOST_STRIDE = 2,
    MOST_COLUMNS = 31,
    MOST_PRODUCTS = 2000, /* of the unrolled loop */
    MOST_LANES = 256,
    LEAST_LANES = 8,
    MOST_POSITIONS = 1 << 28,
};

static const int STRIPS[] = {8, 7, 4, 2}, AHEADS[] = {2, 3};
static const int BLOCK_THREADS[] = {1024, 768, 640, 512, 384, 256}; /* a multiprocessor holds one block */

enum { KERNELS = CG_COUNT_OF(STRIPS) * CG_COUNT_OF(AHEADS) };

/* ---- The layer ---- */

static bool has_words(const cg_view *view, int64_t vector) {
    bool has = view->shape[CG_D] == 1 && view->strides[CG_C] == 1 &&
               view->alignment >= vector * cg_dtype_bytes(view->dtype);
    for (int axis = 0; axis < CG_AXES; axis++)
        has = has && (axis == CG_C || view->shape[axis] == 1 || view->strides[axis] % vector == 0) &&
              view->shape[axis] < MOST_POSITIONS;
    return has;
}

static bool is_of_the_kind(const cg_problem *problem) {
    const int64_t *filter = problem->w.shape;
    bool is = problem->op <= CG_OP_WEIGHT && filter[CG_C] == 1 && filter[CG_N] == problem->groups &&
              filter[CG_D] == 1 && filter[CG_H] > 1 && problem->pad[0] == 0 && !problem->per_sample &&
              !cg_problem_is_compact(problem) && (problem->op == CG_OP_WEIGHT || !problem->accumulate) &&
              cg_problem_dtype(problem) != CG_FLOAT64;
    for (int spatial = 1; spatial < CG_MAX_SPATIAL; spatial++)
        is = is && cg_problem_reach(problem, spatial) <= MOST_REACH &&
             problem->stride[spatial] <= MOST_STRIDE && cg_abs(problem->pad[spatial]) < MOST_POSITIONS;
    return is;
}

/* Whether each position of y is the same distance from one of q. */
static bool covers(const cg_tap_axis *axis, int64_t extent) {
    return axis->origin <= 0 && -axis->origin <= axis->span && extent <= axis->positions;
}

bool cg_sliding_layer_of(const cg_problem *problem, cg_sliding_layer *layer) {
    if (!is_of_the_kind(problem))
        return false;
    const cg_view *x = &problem->x.view, *y = &problem->y.view;
    const bool data = problem->op != CG_OP_FORWARD, sums = problem->op == CG_OP_WEIGHT;
    const cg_dtype dtype = cg_problem_dtype(problem);
    *layer = (cg_sliding_layer){.problem = problem,
                                .source = data ? y : x,
                                .rows = cg_tap_axis_of(problem, 1, data),
                                .columns = cg_tap_axis_of(problem, 2, data),
                                .data = data,
                                .sums = sums,
                                .vector = cg_ceil_div(WORD_BYTES, cg_dtype_bytes(dtype))};
    if (!sums || cg_problem_fuses_x(problem)) {
        layer->result = sums ? &problem->fused.x : cg_problem_result(problem);
        layer->filters = sums ? &problem->fused.filters : &problem->w;
    }
    if (problem->groups % layer->vector != 0 || !has_words(x, layer->vector) ||
        !has_words(y, layer->vector) ||
        (layer->result && (layer->result->dtype != dtype || !has_words(layer->result, layer->vector) ||
                           !cg_late_images_follow(&problem->epilogue.late, layer->result))))
        return false;
    layer->words = problem->groups / layer->vector;
    layer->ages = layer->rows.span / layer->rows.down + 1;
    layer->period = layer->rows.positions + layer->ages - 1;
    layer->all_rows = y->shape[CG_N] * layer->period - (layer->ages - 1);
    return layer->all_rows < MOST_POSITIONS &&
           (!cg_problem_fuses_bias(problem) ||
            (covers(&layer->rows, y->shape[CG_H]) && covers(&layer->columns, y->shape[CG_W])));
}

/* ---- The forecast ---- */

/* What a thread handles in a step. */
typedef struct step {
    int64_t window, patch; /* words */
    int64_t passes, products;
    int64_t norm_words; /* that gradient sums load */
} step;

static step step_of(const cg_sliding_layer *layer, int64_t strip) {
    const int64_t passes = layer->sums + (layer->result != NULL);
    const int64_t patch = layer->rows.up * strip * layer->columns.up;
    return (step){layer->rows.down * ((strip - 1) * layer->columns.down + layer->columns.span + 1), patch,
                  passes, passes * strip * cg_view_pixels(&layer->problem->w) * layer->vector,
                  patch * cg_late_reads(&layer->problem->epilogue.late)};
}

static double step_instructions(const cg_sliding_layer *layer, const step *work, const cg_gpu *gpu) {
    CG_FITTED(STEP_INSTRUCTIONS, 34.4);
    CG_FITTED(WORD_INSTRUCTIONS, 1.05);
    CG_FITTED(STATISTICS_INSTRUCTIONS, 6); /* for each value */
    CG_FITTED(GRADIENT_SUM_INSTRUCTIONS, 10);
    const double summing = work->norm_words
                               ? GRADIENT_SUM_INSTRUCTIONS
                               : (layer->problem->epilogue.late.sums ? STATISTICS_INSTRUCTIONS : 0);
    const double unpacking = cg_dtype_bytes(layer->source->dtype) == 2 ? (double)layer->vector : 0;
    const double with_source =
        fmin((double)layer->source->shape[CG_H] / (double)(layer->rows.down * layer->period), 1);
    return STEP_INSTRUCTIONS + summing * (double)(work->patch * layer->vector) +
           (WORD_INSTRUCTIONS + unpacking) * (double)(work->window + work->passes * work->patch) +
           with_source * (double)work->products * WARP * SCHEDULERS / gpu->float32_lanes;
}

static double seconds_of(const cg_sliding_layer *layer, const cg_sliding_tiling *t) {
    CG_FITTED(START_SECONDS, 4.4e-06);
    CG_FITTED(SUM_SECONDS, 1.2e-06);
    CG_FITTED(FILTER_CYCLES, 1.06e+03); /* for each tap that a thread brings into shared memory, or adds up */
    CG_FITTED(LATENCY_CYCLES, 2.13e+03);
    CG_FITTED(ISSUE_WEIGHT, 1.44);
    CG_FITTED(IDLE_WARPS, 0.39); /* few warps leave a scheduler waiting */
    CG_FITTED(BYTE_WEIGHT, 1.18);
    CG_FITTED(RESULT_WEIGHT, 1.19);
    CG_FITTED(HALO_WEIGHT, 1.78); /* of the rows that two runs read */
    CG_FITTED(RUN_BYTES, 27.8);   /* for each tile's part of a pixel */
    CG_FITTED(CUT_SECTOR_BYTES, 27.1);
    CG_FITTED(CUT_RESULT_WEIGHT, 0.402);
    const cg_problem *problem = layer->problem;
    const cg_gpu *gpu = cg_gpu_get(problem->device.index);
    const step work = step_of(layer, t->strip);
    const double waves = (double)cg_ceil_div(t->tiles * t->splits, gpu->multiprocessors);
    const double steps = waves * (double)cg_round_up(t->run_rows + layer->ages - 1, t->ahead);
    const double issue = ISSUE_WEIGHT * steps * step_instructions(layer, &work, gpu) *
                         ((double)cg_ceil_div(t->threads, (int64_t)WARP * SCHEDULERS) + IDLE_WARPS);
    const double latency = steps / (double)t->ahead * LATENCY_CYCLES;

    const int64_t run = t->lanes * WORD_BYTES;
    const bool cut_pixels = layer->words * WORD_BYTES % SECTOR_BYTES, cuts = cut_pixels || run % SECTOR_BYTES;
    const double result = layer->result ? (double)cg_view_bytes(layer->result) : 0;
    const double bytes =
        cg_problem_bytes(problem) +
        result *
            (RESULT_WEIGHT - (work.passes == 1) + (work.norm_words > 0) + cut_pixels * CUT_RESULT_WEIGHT) +
        HALO_WEIGHT * (double)cg_view_bytes(layer->source) * (double)(layer->ages - 1) / (double)t->run_rows;
    const double memory = BYTE_WEIGHT * bytes / gpu->bytes_per_second * gpu->cycles_per_second *
                          (t->tiles > 1 ? 1 + (RUN_BYTES + cuts * CUT_SECTOR_BYTES) / (double)run : 1);
    const double filters = waves * FILTER_CYCLES *
                           (double)(work.passes * cg_view_pixels(&problem->w) * layer->vector) /
                           (double)t->members;
    const double cycles = filters + sqrt(hypot(hypot(issue * issue, latency * latency), memory * memory));
    return START_SECONDS + cg_late_seconds(&problem->epilogue.late) + cycles / gpu->cycles_per_second +
           (layer->sums ? SUM_SECONDS + cg_gradient_seconds(problem, (int)t->splits) : 0);
}

/* ---- The search ---- */

/* The largest block that leaves a thread its registers; 0 if there is none. */
static int64_t most_threads(const cg_sliding_layer *layer, int64_t strip, int64_t ahead) {
    const step work = step_of(layer, strip);
    const int64_t held =
        work.passes * layer->vector * (cg_view_pixels(&layer->problem->w) + layer->ages * work.patch);
    const int64_t for_norm =
        layer->problem->epilogue.late.sums ? (work.norm_words ? 6 : 4) * layer->vector + 2 : 0;
    const int64_t registers = BOOKKEEPING_REGISTERS + held + for_norm +
                              ahead * (work.window + layer->sums * work.patch + work.norm_words);
    if (work.products * ahead > MOST_PRODUCTS || work.window / layer->rows.down > MOST_COLUMNS)
        return 0;
    for (size_t i = 0; i < CG_COUNT_OF(BLOCK_THREADS); i++)
        if (registers * BLOCK_THREADS[i] <= REGISTER_FILE)
            return BLOCK_THREADS[i];
    return 0;
}

/* With sums there are at least two splits, as it is their adder that replaces what is not finite. */
static bool share_out(const cg_sliding_layer *layer, size_t limit, cg_sliding_tiling *t) {
    const cg_problem *problem = layer->problem;
    const cg_gpu *gpu = cg_gpu_get(problem->device.index);
    t->tiles = cg_ceil_div(layer->words, t->lanes);
    t->members = t->most_threads / t->lanes;
    const int64_t splits = cg_max(gpu->multiprocessors / t->tiles, 1);
    t->run_rows = cg_ceil_div(layer->all_rows, cg_max(splits * t->members / t->strips, 1));
    const int64_t teams = t->strips * cg_ceil_div(layer->all_rows, t->run_rows);
    t->members = cg_min(cg_ceil_div(teams, splits), t->members);
    t->splits = cg_max(cg_ceil_div(teams, t->members), 1 + layer->sums);
    t->threads = cg_round_up(t->lanes * t->members, WARP);
    const int64_t taps = cg_view_pixels(&problem->w), row_taps = problem->w.shape[CG_W];
    t->shared_bytes = (int64_t)sizeof(float) *
                      cg_max(layer->result ? t->lanes * SLIDING_PITCH(layer->vector * taps) : 0,
                             layer->sums ? t->threads * SLIDING_PITCH(layer->vector * row_taps) : 0);
    const cg_late_steps *late = &problem->epilogue.late;
    if (late->sums)
        t->shared_bytes =
            cg_max(t->shared_bytes, t->threads * layer->vector * (int64_t)sizeof(cg_partial_sums));
    t->gradients_at = cg_late_sums_bytes(problem, t->splits);
    t->workspace = t->gradients_at + (layer->sums ? cg_gradients_workspace(problem, (int)t->splits) : 0);
    return t->workspace <= limit && t->shared_bytes <= gpu->shared_per_block &&
           t->tiles * t->splits < MOST_POSITIONS;
}

static cg_sliding_tiling best_for_kernel(const cg_sliding_layer *layer, size_t limit, cg_sliding_tiling t) {
    cg_sliding_tiling best = {.seconds = INFINITY};
    t.strips = cg_ceil_div(layer->columns.positions, t.strip);
    for (t.lanes = cg_min(layer->words, MOST_LANES); t.lanes >= cg_min(layer->words, LEAST_LANES);
         t.lanes--) {
        const int64_t even = cg_ceil_div(layer->words, cg_ceil_div(layer->words, t.lanes));
        if ((t.lanes != even && t.lanes != cg_round_up(even, LEAST_LANES)) || !share_out(layer, limit, &t))
            continue;
        t.seconds = seconds_of(layer, &t);
        best = t.seconds < best.seconds ? t : best;
    }
    return best;
}

static int by_seconds(const void *a, const void *b) {
    const double first = ((const cg_sliding_tiling *)a)->seconds,
                 second = ((const cg_sliding_tiling *)b)->seconds;
    return (first > second) - (first < second);
}

bool cg_sliding_tiling_search(const cg_problem *problem, size_t limit, int variant,
                              cg_sliding_tiling *tiling) {
    cg_sliding_tiling best[KERNELS];
    cg_sliding_layer layer;
    if (!cg_sliding_layer_of(problem, &layer))
        return false;
    int count = 0;
    for (size_t i = 0; i < KERNELS; i++) {
        cg_sliding_tiling t = {STRIPS[i / CG_COUNT_OF(AHEADS)], AHEADS[i % CG_COUNT_OF(AHEADS)]};
        t.most_threads = most_threads(&layer, t.strip, t.ahead);
        if (t.most_threads)
            best[count] = best_for_kernel(&layer, limit, t);
        count += t.most_threads && isfinite(best[count].seconds);
    }
    qsort(best, (size_t)count, sizeof *best, by_seconds);
    if (variant < count)
        *tiling = best[variant];
    return variant < count;
}
