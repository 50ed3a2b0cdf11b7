#include "engines/cuda/device/tile_load.h"

#include "base/integer.h"
#include "engines/cuda/device/edit.h"
#include "nvidia/fitted.h"

#include <math.h>
#include <stdio.h>

enum { FIRST_TENSOR_ARCH = 80, WARP = 32, SECTOR_BYTES = 32, BANKS_BYTES = 128 };

/* In instructions: those of the compiled loader, and more where it waits for them. */
enum {
    POSITION_COST = 30,
    ITEM_COST = 10,
    PART_COST = 12,
    COPY_COST = 5,
    NARROW_COPY_COST = 7, /* it goes through the L1 cache */
    ELEMENT_COST = 14,
    REALIGN_COST = 45,
    EDIT_COST = 16,
    EDIT_ELEMENT_COST = 3
};

/* What a run of neighbouring bytes, and a copy that is not the widest, weigh on the way from the L2 cache. */
CG_FITTED(RUN_BYTES, 20);
CG_FITTED(NARROW_COPY_BYTES, 6);

/* Fewer lanes than this would split a line of the cache among a warp's requests. */
enum { LEAST_RUN_BYTES = 128 };

bool cg_tile_serves(const cg_problem *problem) {
    const cg_dtype dtype = cg_problem_dtype(problem);
    if (cg_gpu_get(problem->device.index)->arch < FIRST_TENSOR_ARCH || dtype == CG_FLOAT64)
        return false;
    int64_t largest = 0;
    for (int axis = 0; axis < CG_AXES; axis++)
        largest = cg_max(largest, cg_max(problem->x.view.shape[axis], problem->y.view.shape[axis]));
    for (int spatial = 0; spatial < CG_MAX_SPATIAL; spatial++) {
        largest = cg_max(largest, cg_max(cg_abs(problem->pad[spatial]), cg_problem_reach(problem, spatial)));
        /* A tile may overhang the tensor by a few hundred strides or dilations. */
        largest = cg_max(largest, cg_max(problem->stride[spatial], problem->dilation[spatial]) * 256);
    }
    return largest <= CG_TILE_MOST_EXTENT;
}

static bool is_pointwise(const cg_problem *problem, int axis) {
    return problem->w.shape[axis] == 1 && problem->stride[axis - CG_D] == 1 &&
           problem->pad[axis - CG_D] == 0 && problem->x.view.shape[axis] == problem->y.view.shape[axis];
}

void cg_tile_merge_pixels(cg_problem *problem) {
    cg_view *views[2 * CG_OPERAND_VIEWS + CG_LATE_IMAGES];
    cg_operand_views(&problem->x, views);
    cg_operand_views(&problem->y, views + CG_OPERAND_VIEWS);
    for (int i = 0; i < CG_LATE_IMAGES; i++)
        views[2 * CG_OPERAND_VIEWS + i] = &problem->epilogue.late.images[i];
    for (int axis = CG_H; axis >= CG_D && is_pointwise(problem, axis) && is_pointwise(problem, CG_W);
         axis--) {
        const int64_t width = problem->x.view.shape[CG_W], lines = problem->x.view.shape[axis];
        bool merges = width * lines <= CG_TILE_MOST_EXTENT;
        for (size_t i = 0; i < CG_COUNT_OF(views); i++)
            merges = merges &&
                     (lines == 1 || width == 1 || views[i]->strides[axis] == width * views[i]->strides[CG_W]);
        if (!merges)
            return;
        for (size_t i = 0; i < CG_COUNT_OF(views); i++) {
            if (width == 1)
                views[i]->strides[CG_W] = views[i]->strides[axis];
            views[i]->shape[CG_W] = width * lines;
            views[i]->shape[axis] = 1;
            views[i]->strides[axis] = 0;
        }
    }
}

int cg_tile_vector(const cg_view *view, int axis) {
    if (view->strides[axis] != 1)
        return 1;
    int64_t multiples = view->alignment / cg_dtype_bytes(view->dtype) | view->shape[axis];
    for (int other = 0; other < CG_AXES; other++)
        multiples |= other == axis ? 0 : view->strides[other];
    return (int)(multiples & -multiples);
}

bool cg_tile_has_gaps(const cg_view *view) {
    enum { LINE_BYTES = 128 };
    if (view->strides[CG_C] != 1)
        return false;
    const int64_t element = cg_dtype_bytes(view->dtype), channels = view->shape[CG_C];
    return channels * element % LINE_BYTES != 0 &&
           (view->strides[CG_W] - channels) * element >= LINE_BYTES / 2;
}

int cg_box_vector(const cg_box *box, const cg_view *view, bool kept_last, int64_t start) {
    if (box->along_channels != kept_last || (box->gathers && kept_last))
        return 1;
    return (int)cg_gcd(cg_tile_vector(view, kept_last ? CG_C : CG_W), start);
}

void cg_box_try_realigning(cg_box *box, const cg_operand *operand) {
    box->realigns = box->vector == 1 && !box->along_channels && cg_dtype_bytes(operand->view.dtype) == 2 &&
                    operand->view.strides[CG_W] == 1 && !cg_operand_changes_values(operand);
    if (box->realigns)
        box->vector = CG_WIDEST_COPY / 2;
}

/* The runs into which a box that realigns cuts a row: as few as fit in a warp, with its spare lane. */
static int realigned_runs(const cg_box *box) {
    return (int)cg_ceil_div(box->columns / box->vector, WARP - 1);
}

int64_t cg_box_spare_bytes(const cg_box *box) {
    return box->realigns
               ? (int64_t)box->planes * box->rows * box->channels * realigned_runs(box) * CG_WIDEST_COPY
               : 0;
}

static int64_t odd_pitch(int64_t bytes, int64_t unit) { return (cg_ceil_div(bytes, unit) | 1) * unit; }

int64_t cg_gathered_box_lay_out(cg_gathered_box *x, cg_dtype dtype, int64_t rows, int64_t origin,
                                int64_t reach, int unit) {
    const int64_t element = cg_dtype_bytes(dtype), vector = x->channels_last ? 1 : x->box.vector;
    x->phase = x->box.realigns ? 0 : (int)(origin - cg_floor_div(origin, vector) * vector);
    const int64_t columns = cg_round_up(x->phase + reach, vector);
    if ((double)rows * x->box.planes * (double)columns * x->box.channels > INT32_MAX / 64.0)
        return INT32_MAX;
    const int lines = x->box.planes * (int)rows;
    x->box.rows = (int)rows;
    x->box.columns = (int)columns;
    if (x->channels_last) {
        x->pitch = (int)odd_pitch(x->box.channels * element, unit);
        x->line_bytes = (int)columns * x->pitch;
    } else {
        x->line_bytes = (int)(cg_round_up(columns, 2) * element); /* elements are read in aligned pairs */
        x->pitch = (int)odd_pitch((int64_t)lines * x->line_bytes, unit);
    }
    x->bytes =
        (int)cg_round_up(x->channels_last ? lines * x->line_bytes
                                          : (int64_t)x->box.channels * x->pitch + cg_box_spare_bytes(&x->box),
                         BANKS_BYTES);
    return x->bytes;
}

static double box_traffic(const cg_box *box, const cg_view *view) {
    const int64_t element = cg_dtype_bytes(view->dtype);
    const int64_t channels = cg_min(box->channels, view->shape[CG_C]),
                  columns = cg_min(box->columns, view->shape[CG_W]);
    const int64_t lines = cg_min(box->planes, view->shape[CG_D]) * cg_min(box->rows, view->shape[CG_H]);
    const int axis = box->along_channels ? CG_C : CG_W;
    const int64_t run = box->along_channels ? channels : columns,
                  runs = box->along_channels ? columns : channels;
    const int64_t apart =
        box->gathers && box->along_channels ? SECTOR_BYTES : cg_abs(view->strides[axis]) * element;
    /* A run that covers its whole axis shares its outer sectors with the next one. */
    const int64_t bytes =
        cg_min(cg_round_up(run * cg_clamp(apart, 1, SECTOR_BYTES), SECTOR_BYTES),
               view->shape[axis] * cg_clamp(cg_abs(view->strides[axis]) * element, 1, SECTOR_BYTES));
    const int64_t narrow_copies = box->vector * element < CG_WIDEST_COPY ? run / box->vector : 0;
    return ((double)bytes + RUN_BYTES + NARROW_COPY_BYTES * (double)narrow_copies) * (double)(runs * lines);
}

static cg_box_cost threads_cost(const cg_box *box, const cg_operand *operand, int threads) {
    const bool by_elements = box->vector * cg_dtype_bytes(operand->view.dtype) < 4;
    const int along = box->along_channels ? box->channels : box->columns,
              across = box->along_channels ? box->columns : box->channels;
    const int64_t positions = cg_ceil_div(along / box->vector, box->lanes - box->realigns);
    const int groups = box->realigns ? threads / WARP * (WARP / box->lanes) : threads / box->lanes;
    const int64_t items = cg_ceil_div((int64_t)across * box->parts, groups);
    const int64_t lines = box->planes * cg_ceil_div(box->rows, box->parts);
    const bool widest = box->vector * cg_dtype_bytes(operand->view.dtype) == CG_WIDEST_COPY;
    int64_t item = ITEM_COST + (box->parts > 1 ? PART_COST : 0) +
                   lines * (by_elements ? ELEMENT_COST : (widest ? COPY_COST : NARROW_COPY_COST));
    if (cg_operand_changes_values(operand))
        item += POSITION_COST + (box->along_channels ? 4 * box->vector : 0) +
                lines * (EDIT_COST +
                         (EDIT_ELEMENT_COST + 2 * (operand->nonlinear.activation != 0)) * box->vector);
    if (box->realigns)
        item += 2 * POSITION_COST + lines * REALIGN_COST;
    if (by_elements && lines > TILE_LOADS_IN_FLIGHT)
        item *= 4; /* registers would spill */
    const int64_t batches = cg_ceil_div(items, cg_max(TILE_LOADS_IN_FLIGHT / lines, 1));
    return (cg_box_cost){(double)(positions * (POSITION_COST + items * item)),
                         by_elements ? (double)(positions * batches) : 0};
}

cg_box_cost cg_box_share_out(cg_box *box, const cg_operand *operand, int threads) {
    enum { WAIT_COST = 250 };
    const int places = (box->along_channels ? box->channels : box->columns) / box->vector;
    const int across = box->along_channels ? box->columns : box->channels;
    const int64_t least_lanes =
        cg_min(LEAST_RUN_BYTES / (box->vector * cg_dtype_bytes(operand->view.dtype)), 32);
    cg_box_cost best = {.instructions = INFINITY};
    cg_box trial = *box;
    for (int positions = (places + threads - 1) / threads, tried = 0; tried < (box->realigns ? 1 : 3);
         positions++, tried++) {
        trial.lanes = box->realigns ? (int)cg_ceil_div(places, realigned_runs(box)) + 1
                                    : (places + positions - 1) / positions;
        if (tried > 0 && trial.lanes < least_lanes)
            break;
        for (trial.parts = 1; trial.parts <= box->rows;
             trial.parts += trial.parts < 4 ? 1 : trial.parts / 2) {
            const cg_box_cost cost = threads_cost(&trial, operand, threads);
            if (cost.instructions + WAIT_COST * cost.waits < best.instructions + WAIT_COST * best.waits) {
                best = cost;
                *box = trial;
            }
            if (across * trial.parts >= 4 * (threads / trial.lanes) &&
                box->planes * box->rows <= TILE_LOADS_IN_FLIGHT * trial.parts)
                break; /* the threads are busy as it is */
        }
    }
    best.bytes = box_traffic(box, &operand->view);
    return best;
}

bool cg_box_wants_copy(const cg_box *box, const cg_operand *operand) {
    const bool narrow = box->realigns || box->vector * cg_dtype_bytes(operand->view.dtype) < CG_WIDEST_COPY;
    return !cg_operand_has_selections(operand) &&
           (cg_operand_changes_values(operand) || (narrow && !box->along_channels));
}

static void define_prefixed(cg_defines *defines, const char *prefix, const char *name, int64_t value) {
    char full[48];
    (void)snprintf(full, sizeof full, "%s_%s", prefix, name);
    cg_define(defines, full, value);
}

void cg_box_define(cg_defines *defines, const char *prefix, const cg_box *box, const cg_operand *operand) {
    define_prefixed(defines, prefix, "VECTOR", box->vector);
    define_prefixed(defines, prefix, "PARTS", box->parts);
    define_prefixed(defines, prefix, "LANES", box->lanes);
    define_prefixed(defines, prefix, "REALIGNS", box->realigns);
    define_prefixed(defines, prefix, "GAPS", cg_tile_has_gaps(&operand->view));
    define_prefixed(defines, prefix, "ALONG_CHANNELS", box->along_channels);
    define_prefixed(defines, prefix, "EDIT", cg_edit_code(operand, true));
}

void cg_gathered_box_define(cg_defines *defines, const cg_gathered_box *x, const cg_operand *operand) {
    cg_box_define(defines, "X", &x->box, operand);
    cg_define(defines, "X_CHANNELS", x->box.channels);
    cg_define(defines, "X_PLANES", x->box.planes);
    cg_define(defines, "X_ROWS", x->box.rows);
    cg_define(defines, "X_COLUMNS", x->box.columns);
    cg_define(defines, "X_PADS_CHANNELS", x->box.pads_channels);
    cg_define(defines, "X_CHANNELS_LAST", x->channels_last);
    cg_define(defines, "X_ROW_STEP", x->row_step);
    cg_define(defines, "X_PHASE", x->phase);
    cg_define(defines, "X_PITCH", x->pitch);
    cg_define(defines, "X_LINE_BYTES", x->line_bytes);
}

static void define_per_axis(cg_defines *defines, const char *prefix, const int64_t values[CG_MAX_SPATIAL]) {
    static const char *const axes[] = {"D", "H", "W"};
    for (int spatial = 0; spatial < CG_MAX_SPATIAL; spatial++)
        define_prefixed(defines, prefix, axes[spatial], values[spatial]);
}

void cg_tile_define_filter(cg_defines *defines, const cg_problem *problem) {
    define_per_axis(defines, "TAPS", problem->w.shape + CG_D);
}

void cg_tile_define_geometry(cg_defines *defines, const cg_problem *problem) {
    cg_define(defines, "TYPE", cg_problem_dtype(problem));
    cg_define(defines, "TF32X3", cg_tf32x3_of(problem).parts > 1);
    define_per_axis(defines, "STRIDE", problem->stride);
    define_per_axis(defines, "DILATION", problem->dilation);
}

tile_array cg_tile_array(const cg_view *view) {
    const int64_t *strides = view->strides;
    return (tile_array){view->data,    strides[CG_N], strides[CG_C],
                        strides[CG_D], strides[CG_H], strides[CG_W]};
}

tile_source cg_tile_source(const cg_operand *operand) {
    const int64_t *shape = operand->view.shape;
    int64_t elements = 1;
    for (int axis = 0; axis < CG_AXES; axis++)
        elements += (shape[axis] - 1) * cg_max(operand->view.strides[axis], 0);
    return (tile_source){.array = cg_tile_array(&operand->view),
                         .end = (const char *)operand->view.data +
                                elements * cg_dtype_bytes(operand->view.dtype),
                         .edit = cg_edit_args_of(operand),
                         .channels = (int32_t)shape[CG_C],
                         .planes = (int32_t)shape[CG_D],
                         .rows = (int32_t)shape[CG_H],
                         .columns = (int32_t)shape[CG_W]};
}
