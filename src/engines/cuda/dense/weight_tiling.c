/* What follows from a tiling's choices: warps, layouts in shared memory, blocks and a forecast. */
#include "engines/cuda/dense/weight_tiling.h"

#include "base/integer.h"
#include "engines/cuda/dense/search.h"
#include "engines/cuda/dense/weight_args.h"
#include "nvidia/fitted.h"
#include "plan/family.h"
#include "tensor/backend.h"

#include <math.h>

enum { MOST_ROW_TILES = 4, WIDEST_RUN = 128 };

/* What a consumer needs beside its sums, and for each row tile. */
enum { CONSUMER_REGISTERS = 32, ROW_TILE_REGISTERS = 10 };

bool cg_weight_tiling_hold(cg_weight_tiling *t, const cg_problem *problem, const cg_gpu *gpu) {
    const int *taps = t->block_taps;
    const int64_t rows =
        (int64_t)taps[0] * (t->fused ? 1 : taps[1]) * taps[2] * t->tile_c + cg_problem_fuses_bias(problem);
    const int64_t columns = (int64_t)(t->fused ? taps[1] : 1) * t->tile_k;
    const int64_t tiles = cg_ceil_div(rows, CG_PRODUCT_ROWS);
    if (columns > CG_WIDEST_PRODUCT || tiles > (int64_t)CG_MOST_CONSUMERS * MOST_ROW_TILES)
        return false;
    t->matrix_rows = (int)rows;
    t->matrix_columns = (int)columns;

    /* The fewest idle rows; then the most warps, which hide each other's loads. */
    const int64_t tile_registers = cg_tf32x3_of(problem).parts * (columns / 2 + ROW_TILE_REGISTERS);
    cg_ring ring = t->ring;
    t->row_tiles = 0;
    for (ring.consumers = CG_MOST_CONSUMERS; ring.consumers >= 1; ring.consumers--) {
        const int each = (int)cg_ceil_div(tiles, ring.consumers);
        if (each <= MOST_ROW_TILES &&
            (t->row_tiles == 0 || ring.consumers * each < t->ring.consumers * t->row_tiles) &&
            cg_ring_assign_registers(&ring, gpu, CONSUMER_REGISTERS + each * tile_registers, columns)) {
            t->ring = ring;
            t->row_tiles = each;
        }
    }
    return t->row_tiles > 0;
}

int64_t cg_weight_tiling_rows(const cg_weight_tiling *t, const cg_problem *problem, int64_t *first,
                              int *step) {
    /* Rows a dilation apart share their taps' rows, as neighbours do without one. */
    *step = problem->stride[1] == 1 && t->block_taps[1] > 1 ? (int)problem->dilation[1] : 1;
    *first = 0;
    const int64_t x_rows = problem->x.view.shape[CG_H], y_rows = problem->y.view.shape[CG_H];
    if (!t->fused)
        return y_rows;
    *first = cg_clamp(-problem->pad[1], 0, x_rows - 1);
    return cg_clamp(y_rows - problem->pad[1] + cg_problem_reach(problem, 1) - 1, *first + 1, x_rows) - *first;
}

int cg_weight_tiling_bias_column(const cg_weight_tiling *t, const cg_problem *problem) {
    if (!t->fused)
        return 0;
    int64_t first = 0;
    int step = 1;
    const int64_t rows = cg_weight_tiling_rows(t, problem, &first, &step);
    const int64_t top = first + problem->pad[1] - (cg_problem_reach(problem, 1) - 1);
    const int64_t tap = cg_min(cg_floor_div(-top, step), t->block_taps[1] - 1);
    return tap >= 0 && top + tap * step + rows >= problem->y.view.shape[CG_H] ? (int)tap * t->tile_k : -1;
}

static bool gathers(const cg_weight_tiling *t, const cg_operand *operand) {
    return t->gathers && operand->selections[CG_C].kind != CG_SELECTION_ALL;
}

bool cg_weight_can_pack(const cg_problem *problem) {
    const cg_view *y = &problem->y.view;
    return problem->y.selections[CG_C].kind != CG_SELECTION_ALL && cg_dtype_bytes(y->dtype) == 2 &&
           cg_view_count(y) <= INT32_MAX && y->shape[CG_C] % DENSE_WEIGHT_PACK_VECTOR == 0 &&
           cg_view_layout(y, CG_CHANNELS_FIRST) == CG_CHANNELS_LAST;
}

cg_operand cg_weight_tiling_y(const cg_weight_tiling *t, const cg_problem *problem, void *packed) {
    if (!t->packs)
        return problem->y;
    cg_view view = problem->y.view;
    view.shape[CG_C] = cg_round_up(cg_selection_bound(&problem->y.selections[CG_C], view.shape[CG_C]),
                                   DENSE_WEIGHT_PACK_VECTOR);
    return (cg_operand){.view = cg_view_dense(packed, view.dtype, view.shape, CG_CHANNELS_LAST)};
}

static void choose_vectors(cg_weight_tiling *t, const cg_problem *problem, const cg_operand *loaded_y) {
    const cg_view *x = &problem->x.view, *y = &loaded_y->view;
    cg_box *x_box = &t->x.box;
    *x_box = (cg_box){.channels = t->tile_c, .gathers = gathers(t, &problem->x)};
    t->y = (cg_box){.channels = t->tile_k, .gathers = gathers(t, loaded_y)};
    x_box->along_channels = cg_view_layout(x, CG_CHANNELS_FIRST) == CG_CHANNELS_LAST;
    t->y.along_channels = cg_view_layout(y, CG_CHANNELS_FIRST) == CG_CHANNELS_LAST;
    t->x.channels_last = x_box->along_channels && t->tile_c % 8 == 0;
    t->y_channels_last = t->y.along_channels && cg_dtype_bytes(y->dtype) == 2;

    const int64_t x_bundle = t->bundle_groups * problem->w.shape[CG_C];
    const int64_t y_bundle = t->bundle_groups * (y->shape[CG_C] / problem->groups);
    const int64_t tap_group =
        t->block_taps[2] < problem->w.shape[CG_W] ? t->block_taps[2] * problem->dilation[2] : 0;
    x_box->vector = cg_box_vector(x_box, x, t->x.channels_last, t->x.channels_last ? x_bundle : tap_group);
    t->y.vector = cg_box_vector(&t->y, y, t->y_channels_last, t->y_channels_last ? y_bundle : 0);
    if (cg_problem_is_sequence(problem) && !x_box->along_channels && !t->y.along_channels) {
        const int64_t narrower = cg_sequence_vector((int)cg_min(x_box->vector, t->y.vector), x->dtype);
        const int64_t widest = CG_WIDEST_COPY / cg_dtype_bytes(x->dtype);
        x_box->vector = (int)(x_box->vector == widest ? widest : narrower);
        t->y.vector = (int)(t->y.vector == widest ? widest : narrower);
    }
    cg_box_try_realigning(x_box, &problem->x);
    cg_box_try_realigning(&t->y, loaded_y);
}

static int64_t lay_out_x(cg_weight_tiling *t, const cg_problem *problem) {
    const cg_dtype dtype = problem->x.view.dtype;
    const int64_t row_taps = t->fused ? 1 : t->block_taps[1], row_stride = problem->stride[1] * t->row_step;
    t->x.row_step = (int)cg_gcd(row_stride, row_taps > 1 ? problem->dilation[1] : 0);
    t->x.box.planes = t->block_taps[0];
    const int64_t rows =
        ((t->tile_h - 1) * row_stride + (row_taps - 1) * problem->dilation[1]) / t->x.row_step + 1;
    const int64_t reach =
        (t->tile_w - 1) * problem->stride[2] + (t->block_taps[2] - 1) * problem->dilation[2] + 1;
    const bool reads_columns_of_words =
        t->x.channels_last && dtype == CG_FLOAT32 && problem->stride[2] % 2 != 0;
    return cg_gathered_box_lay_out(&t->x, dtype, rows, -problem->pad[2], reach,
                                   reads_columns_of_words ? 32 : 16);
}

static void lay_out_y(cg_weight_tiling *t, const cg_problem *problem) {
    const int element = (int)cg_dtype_bytes(problem->y.view.dtype), parts = cg_tf32x3_of(problem).parts;
    t->y.planes = 1;
    t->y.rows = t->tile_h + (t->fused ? t->block_taps[1] - 1 : 0);
    t->y.columns = t->tile_w;
    t->y_run_bytes = (int)cg_gcd((int64_t)(t->y_channels_last ? t->tile_k : t->tile_w) * element, WIDEST_RUN);
    t->y_bytes = parts * t->y.rows * t->tile_k * t->tile_w * element + (int)cg_box_spare_bytes(&t->y);
}

/* Of each producer, to write the low parts of y's box. */
static double tf32x3_instructions(const cg_weight_tiling *t) {
    CG_FITTED(VECTOR_COST, 12);
    CG_FITTED(ELEMENT_COST, 2);
    const double elements = (double)(t->y.rows * t->tile_k * t->tile_w) / (t->ring.producers * CG_WARPGROUP);
    return elements * (VECTOR_COST / t->y.vector + ELEMENT_COST);
}

bool cg_weight_tiling_lay_out(cg_weight_tiling *t, const cg_problem *problem, const cg_gpu *gpu) {
    cg_weight_tiling_rows(t, problem, &t->first_row, &t->row_step);
    const cg_operand loaded_y = cg_weight_tiling_y(t, problem, NULL);
    choose_vectors(t, problem, &loaded_y);
    lay_out_y(t, problem);
    if (!cg_ring_assign_stages(&t->ring, gpu, t->y_bytes + lay_out_x(t, problem), 0))
        return false;
    const cg_box_cost x = cg_box_share_out(&t->x.box, &problem->x, t->ring.producers * CG_WARPGROUP);
    const cg_box_cost y = cg_box_share_out(&t->y, &loaded_y, t->ring.producers * CG_WARPGROUP);
    const double splitting = cg_tf32x3_of(problem).parts > 1 ? tf32x3_instructions(t) : 0;
    t->load =
        (cg_box_cost){x.instructions + y.instructions + splitting, x.waits + y.waits, x.bytes + y.bytes};
    return true;
}

/* Cycles of shared memory for a warpgroup to gather one product's A. */
static double gather_cycles(const cg_weight_tiling *t, const cg_problem *problem) {
    const bool half = cg_dtype_bytes(problem->x.view.dtype) == 2, strided = problem->stride[2] > 1;
    if (t->x.channels_last)
        return half && problem->stride[2] % 2 == 0 ? 32 : 16;
    if (half && !strided)
        return t->block_taps[2] > 1 ? 28 : 16;
    return strided ? (half ? 64 : 32) : 16;
}

static double tile_steps(const cg_weight_tiling *t, const cg_problem *problem) {
    return (double)(cg_dtype_bytes(problem->x.view.dtype) * t->tile_h * t->tile_w) / CG_STEP_BYTES;
}

/* Beyond the instructions that apply them: the producers wait for each term, and for each stage's copies. */
CG_FITTED(TERMS_SLOWDOWN, 1.2);

static double tile_cycles(const cg_weight_tiling *t, const cg_problem *problem, const cg_gpu *gpu) {
    const double steps = tile_steps(t, problem);
    const double products = steps * t->ring.consumers * t->row_tiles;
    const cg_tf32x3 split = cg_tf32x3_of(problem);
    const bool terms =
        cg_operand_changes_values(&problem->x) || (cg_operand_changes_values(&problem->y) && !t->packs);
    const cg_stage_work work = {.products = products * split.products,
                                .width = t->matrix_columns,
                                .a_cycles = products * gather_cycles(t, problem),
                                .b_uses = t->row_tiles,
                                .batches = t->row_tiles == 1 ? steps / 2 : steps,
                                .edited = terms || split.parts > 1,
                                .load = t->load};
    const cg_stage_cycles cycles = cg_ring_cycles(&t->ring, gpu, &work);
    return cg_overlapped(cycles.consume, cycles.produce) * (terms ? TERMS_SLOWDOWN : 1);
}

/* The tiles of an operand's channels that there may be, and the share of them that is expected. */
static double channel_tiles(const cg_weight_tiling *t, const cg_box *box, const cg_operand *operand,
                            int64_t bundle, double *expected) {
    const cg_selection *selection = t->gathers ? &operand->selections[CG_C] : &(const cg_selection){0};
    const double most = (double)cg_ceil_div(cg_selection_bound(selection, bundle), box->channels);
    *expected *= (double)cg_ceil_div(cg_expected_channels(selection, bundle), box->channels) / most;
    return most;
}

static double count_weight_tiles(cg_weight_tiling *t, const cg_problem *problem, double *expected) {
    const int64_t *w = problem->w.shape;
    const double x_tiles = channel_tiles(t, &t->x.box, &problem->x, t->bundle_groups * w[CG_C], expected);
    const double y_tiles =
        channel_tiles(t, &t->y, &problem->y, t->bundle_groups * (w[0] / problem->groups), expected);
    double tap_groups = 1;
    for (int spatial = 0; spatial < CG_MAX_SPATIAL; spatial++)
        tap_groups *= (double)cg_ceil_div(w[CG_D + spatial], t->block_taps[spatial]);
    t->rereads_x = y_tiles * tap_groups > 1;
    t->rereads_y = x_tiles * tap_groups > 1;
    return (double)t->bundles * x_tiles * y_tiles * tap_groups;
}

/* Sets `packed_bytes`, and tells how long packing takes. */
static double pack(cg_weight_tiling *t, const cg_problem *problem) {
    t->packed_bytes = 0;
    if (!t->packs)
        return 0;
    const cg_operand packed = cg_weight_tiling_y(t, problem, NULL);
    t->packed_bytes = (size_t)cg_round_up(cg_view_bytes(&packed.view), CG_WORKSPACE_ALIGNMENT);
    return cg_cuda_backend.copy_seconds(&(cg_queue){problem->device},
                                        (double)cg_view_bytes(&problem->y.view) + (double)t->packed_bytes);
}

/* The traffic with the card's memory: for a byte of the operands or of the partials, and for a weight's sum.
 */
CG_FITTED(ALL_BYTES, 0.926);
CG_FITTED(GATHERED_BYTES, 0.878);
CG_FITTED(PARTIAL_BYTES, 1.05);
CG_FITTED(RESULT_BYTES, 10);

/* Memory is slower where a box takes short runs of it. Each costs as much as so many bytes more. */
CG_FITTED(RUN_BYTES, 6);

static double run_overhead(const cg_box *box, const cg_view *view) {
    const int64_t run = box->along_channels ? box->channels : box->columns;
    const bool whole =
        box->along_channels ? box->gathers || run >= view->shape[CG_C] : run >= view->shape[CG_W];
    return whole ? 0 : RUN_BYTES * (double)cg_view_count(view) / (double)run;
}

/* The share more that a pointwise layer's operand costs whose pixels end within the cache's sectors. */
CG_FITTED(CUT_SECTOR_SHARE, 0.55);

static double cut_overhead(const cg_box *box, const cg_view *view, const cg_problem *problem) {
    enum { SECTOR_BYTES = 32 };
    const bool cut =
        box->along_channels && view->strides[CG_W] * cg_dtype_bytes(view->dtype) % SECTOR_BYTES != 0;
    return cut && cg_view_pixels(&problem->w) == 1 ? CUT_SECTOR_SHARE * (double)cg_view_bytes(view) : 0;
}

static double operand_traffic(const cg_weight_tiling *t, const cg_problem *problem) {
    const cg_operand loaded_y = cg_weight_tiling_y(t, problem, NULL);
    const double runs = run_overhead(&t->x.box, &problem->x.view) + run_overhead(&t->y, &loaded_y.view);
    const double cuts =
        cut_overhead(&t->x.box, &problem->x.view, problem) + cut_overhead(&t->y, &loaded_y.view, problem);
    return (cg_problem_bytes(problem) + runs + cuts) * (t->gathers ? GATHERED_BYTES : ALL_BYTES);
}

/* What the launch of the sum costs the card or the host, whichever a small call waits for. */
CG_FITTED(SUM_LAUNCH_SECONDS, 4e-6);

/* What a byte of a block's sums weighs that it delivers, beside one that it leaves as a partial. */
CG_FITTED(DELIVERED_BYTES, 1.5);

/* A block that has some of a filter's taps delivers short runs, each of which costs as much as so many bytes.
 */
CG_FITTED(DELIVERED_RUN_BYTES, 47);

static double scattered_bytes(const cg_weight_tiling *t, const cg_problem *problem, double results) {
    const int64_t taps = (int64_t)t->block_taps[0] * t->block_taps[1] * t->block_taps[2];
    const bool scatters = taps < cg_view_pixels(&problem->w) && cg_weight_has_taps_fastest(problem);
    return scatters && !cg_weight_is_squared(problem) ? DELIVERED_RUN_BYTES * results / (double)taps : 0;
}

/* What is not chosen gets its zeros from the sum of the partials, and so does the bias its gradient. A whole
 * batch's gradient is not delivered for a sequence, whose short lengths would each need a second compile. Nor
 * is it for groups, as the launch that it saves would win small layers over from the depthwise family. */
static bool may_deliver(const cg_problem *problem) {
    return !cg_operand_has_selections(&problem->x) && !cg_operand_has_selections(&problem->y) &&
           !cg_problem_fuses_bias(problem) &&
           (problem->per_sample || (!cg_problem_is_sequence(problem) && problem->groups == 1));
}

static bool try_delivering(cg_weight_tiling *t, const cg_problem *problem, const cg_gpu *gpu,
                           double pixel_tiles) {
    const int64_t weights = (int64_t)t->block_taps[0] * t->block_taps[1] * t->block_taps[2] * t->tile_c;
    return may_deliver(problem) && pixel_tiles * tile_steps(t, problem) <= DENSE_WEIGHT_ROUND_STEPS &&
           cg_ring_reserve(&t->ring, gpu,
                           t->tile_k * DENSE_WEIGHT_FILTER_PITCH(weights) * (int64_t)sizeof(float));
}

bool cg_weight_tiling_share(cg_weight_tiling *t, const cg_problem *problem, const cg_gpu *gpu, size_t limit) {
    const cg_view *y = &problem->y.view, *w = &problem->w;
    const int64_t rows = cg_weight_tiling_rows(t, problem, &t->first_row, &t->row_step);
    t->row_tiles_of_plane = cg_ceil_div(rows, (int64_t)t->tile_h * t->row_step) * t->row_step;
    t->column_tiles = cg_ceil_div(y->shape[CG_W], t->tile_w);
    t->bundles = cg_ceil_div(problem->groups, t->bundle_groups);

    const int64_t samples = cg_min(cg_selection_bound(&problem->x.selections[CG_N], y->shape[CG_N]),
                                   cg_selection_bound(&problem->y.selections[CG_N], y->shape[CG_N]));
    double expected = 1;
    double weight_tiles = count_weight_tiles(t, problem, &expected);
    double pixel_tiles = (double)y->shape[CG_D] * (double)t->row_tiles_of_plane * (double)t->column_tiles;
    *(problem->per_sample ? &weight_tiles : &pixel_tiles) *= (double)samples;
    if (weight_tiles > INT32_MAX / 4.0 || pixel_tiles > INT32_MAX / 2.0)
        return false;

    const double partial = (double)(cg_round_up(t->matrix_rows, 8) * t->matrix_columns) * sizeof(float);
    if (partial * (weight_tiles / (double)(problem->per_sample ? samples : 1)) > INT32_MAX * 4.0)
        return false; /* places within one result's partials are 32-bit */
    const double tile = tile_cycles(t, problem, gpu), cards = gpu->multiprocessors;
    const double bytes = operand_traffic(t, problem) * (double)samples / (double)y->shape[CG_N];
    const double results = (double)cg_view_count(w) * (problem->per_sample ? (double)samples : 1);
    const double packing = pack(t, problem), room = (double)limit - (double)t->packed_bytes;
    const double most_splits = fmin(pixel_tiles, floor(room / (weight_tiles * partial)));
    t->seconds = INFINITY;
    /* More than one wave of blocks pays only where a single one would leave multiprocessors idle. */
    for (int waves = 1; waves <= 3; waves++) {
        const double splits = fmax(fmin(floor(waves * cards / weight_tiles), most_splits), 1),
                     blocks = splits * weight_tiles;
        const double seconds =
            cg_ring_seconds(gpu, ceil(blocks / cards), ceil(pixel_tiles / splits) * tile * expected,
                            t->load.bytes + partial, bytes) +
            (PARTIAL_BYTES * blocks * partial + RESULT_BYTES * results) / gpu->bytes_per_second;
        if (seconds < 0.9 * t->seconds) {
            t->seconds = seconds;
            t->blocks = (int64_t)blocks;
            t->splits = (int64_t)splits;
            t->partial_bytes = (size_t)(blocks * partial);
        }
    }
    const double alone =
        cg_ring_seconds(gpu, ceil(weight_tiles / cards), pixel_tiles * tile,
                        t->load.bytes + (cg_weight_is_squared(problem) ? 0 : DELIVERED_BYTES * partial),
                        bytes) +
        scattered_bytes(t, problem, results) / gpu->bytes_per_second - SUM_LAUNCH_SECONDS;
    const bool squares = cg_weight_is_squared(problem);
    t->delivers = (squares || alone < t->seconds || t->partial_bytes > limit) &&
                  try_delivering(t, problem, gpu, pixel_tiles);
    if (t->delivers) {
        t->seconds = alone;
        t->blocks = (int64_t)weight_tiles;
        t->splits = 1;
        t->partial_bytes = squares ? (size_t)t->blocks * sizeof(double) : 0;
    }
    t->seconds += packing;
    return t->delivers || !squares;
}

bool cg_weight_tiling_is_wasteful(const cg_weight_tiling *t) {
    return t->packs && cg_weight_tiling_bytes(t) > (size_t)CG_LAZY_COPY_BYTES;
}

double cg_weight_tiling_merit(const cg_weight_tiling *t, size_t limit) {
    static const double OVER_LIMIT_SECONDS = 1e6;
    if (cg_weight_tiling_bytes(t) > limit)
        return OVER_LIMIT_SECONDS + t->seconds;
    return t->seconds * (cg_weight_tiling_is_wasteful(t) ? CG_LAZY_COPY_SLOWDOWN : 1);
}
