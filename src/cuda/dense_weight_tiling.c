/* What follows from a tiling's choices: warps, layouts in shared memory, blocks and a forecast. */
#include "cuda/dense_weight_tiling.h"

#include "core/integer.h"

#include <math.h>

enum { PRODUCT_ROWS = 64, WIDEST_PRODUCT = 256, STEP_BYTES = 32, MOST_CONSUMERS = 4, MOST_ROW_TILES = 4 };
enum { MOST_STAGES = 4, BARRIERS_BYTES = 16 * MOST_STAGES, SWIZZLE_PERIOD = 1024, WIDEST_RUN = 128 };

/* Registers: what one thread of each warpgroup can have in all, and what a thread needs beside its sums. */
enum {
    REGISTER_POOL = 512,
    MOST_REGISTERS = 248,
    PRODUCER_REGISTERS = 56,
    CONSUMER_REGISTERS = 32,
    ROW_TILE_REGISTERS = 10
};

static bool assign_registers(cg_weight_tiling *t, const cg_gpu *gpu) {
    const int groups = t->consumers + t->producers;
    const int even = (int)cg_min(REGISTER_POOL / groups / 8 * 8, MOST_REGISTERS);
    const int needed =
        (int)cg_round_up(CONSUMER_REGISTERS + t->row_tiles * (t->matrix_columns / 2 + ROW_TILE_REGISTERS), 8);
    t->consumer_registers = t->producer_registers = 0;
    if (needed <= even)
        return true;
    if (t->matrix_columns / 2 + CONSUMER_REGISTERS > even)
        return false; /* the assembler wants room for one product before any registers move */
    t->consumer_registers = needed;
    t->producer_registers = (even * groups - needed * t->consumers) / t->producers / 8 * 8;
    return cg_has_wgmma(gpu) && needed <= MOST_REGISTERS && t->producer_registers >= PRODUCER_REGISTERS;
}

bool cg_weight_tiling_hold(cg_weight_tiling *t, const cg_gpu *gpu) {
    const int *taps = t->block_taps;
    const int64_t rows = (int64_t)taps[0] * (t->fused ? 1 : taps[1]) * taps[2] * t->tile_c;
    const int64_t columns = (int64_t)(t->fused ? taps[1] : 1) * t->tile_k;
    const int64_t tiles = cg_ceil_div(rows, PRODUCT_ROWS);
    if (columns > WIDEST_PRODUCT || tiles > (int64_t)MOST_CONSUMERS * MOST_ROW_TILES)
        return false;
    t->matrix_rows = (int)rows;
    t->matrix_columns = (int)columns;

    /* The fewest idle rows; then the most warps, which hide each other's loads. */
    cg_weight_tiling best = {0};
    for (t->consumers = MOST_CONSUMERS; t->consumers >= 1; t->consumers--) {
        t->row_tiles = (int)cg_ceil_div(tiles, t->consumers);
        if (t->row_tiles <= MOST_ROW_TILES && assign_registers(t, gpu) &&
            (best.consumers == 0 || t->consumers * t->row_tiles < best.consumers * best.row_tiles))
            best = *t;
    }
    if (best.consumers > 0)
        *t = best;
    return best.consumers > 0;
}

static int64_t gcd(int64_t a, int64_t b) {
    while (b != 0) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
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

/* An odd number of `unit` bytes, so that eight such strides meet every bank once. */
static int64_t odd_pitch(int64_t bytes, int64_t unit) { return (cg_ceil_div(bytes, unit) | 1) * unit; }

/* `start` is a number that divides every box's first position along the axis. */
static int vector_along(const cg_box *box, const cg_view *view, bool kept_last, int64_t start) {
    if (box->along_channels != kept_last || (box->gathers && kept_last))
        return 1;
    return (int)gcd(cg_tile_vector(view, kept_last ? CG_C : CG_W), start);
}

static bool gathers(const cg_weight_tiling *t, const cg_operand *operand) {
    return t->gathers && operand->picks[CG_C].kind != CG_PICK_ALL;
}

static bool is_one_row(const cg_problem *problem) {
    return cg_view_pixels(&problem->x.view) == problem->x.view.shape[CG_W] &&
           cg_view_pixels(&problem->y.view) == problem->y.view.shape[CG_W];
}

static void choose_vectors(cg_weight_tiling *t, const cg_problem *problem) {
    const cg_view *x = &problem->x.view, *y = &problem->y.view;
    const bool half = cg_dtype_bytes(x->dtype) == 2;
    t->x = (cg_box){.channels = t->tile_c, .gathers = gathers(t, &problem->x)};
    t->y = (cg_box){.channels = t->tile_k, .gathers = gathers(t, &problem->y)};
    t->x.along_channels = cg_view_layout(x, CG_CHANNELS_FIRST) == CG_CHANNELS_LAST;
    t->y.along_channels = cg_view_layout(y, CG_CHANNELS_FIRST) == CG_CHANNELS_LAST;
    t->x_channels_last = t->x.along_channels && t->tile_c % 8 == 0;
    t->y_channels_last = t->y.along_channels && half;

    const int64_t x_bundle = t->bundle_groups * problem->w.shape[CG_C];
    const int64_t y_bundle = t->bundle_groups * (y->shape[CG_C] / problem->groups);
    const int64_t tap_group =
        t->block_taps[2] < problem->w.shape[CG_W] ? t->block_taps[2] * problem->dilation[2] : 0;
    t->x.vector = vector_along(&t->x, x, t->x_channels_last, t->x_channels_last ? x_bundle : tap_group);
    t->y.vector = vector_along(&t->y, y, t->y_channels_last, t->y_channels_last ? y_bundle : 0);
    /* Sequences come in every length: one width of copy for both keeps their kernels few. */
    if (is_one_row(problem) && !t->x.along_channels && !t->y.along_channels)
        t->x.vector = t->y.vector = (int)cg_min(t->x.vector, t->y.vector);
}

/* Returns the bytes of x's box, or more than any card has. */
static int64_t lay_out_x(cg_weight_tiling *t, const cg_problem *problem) {
    const int64_t element = cg_dtype_bytes(problem->x.view.dtype);
    const int64_t row_taps = t->fused ? 1 : t->block_taps[1], row_stride = problem->stride[1] * t->row_step;
    t->x_row_step = (int)gcd(row_stride, row_taps > 1 ? problem->dilation[1] : 0);
    const int64_t rows =
        ((t->tile_h - 1) * row_stride + (row_taps - 1) * problem->dilation[1]) / t->x_row_step + 1;
    const int64_t vector = t->x_channels_last ? 1 : t->x.vector;
    t->x_phase = (int)(-problem->pad[2] - cg_floor_div(-problem->pad[2], vector) * vector);
    const int64_t reach =
        (t->tile_w - 1) * problem->stride[2] + (t->block_taps[2] - 1) * problem->dilation[2] + 1;
    const int64_t columns = cg_round_up(t->x_phase + reach, vector);
    if (rows > INT16_MAX || columns > INT16_MAX)
        return INT32_MAX;
    t->x.planes = t->block_taps[0];
    t->x.rows = (int)rows;
    t->x.columns = (int)columns;

    const int64_t lines = t->x.planes * rows;
    if (t->x_channels_last) {
        t->x_pitch = (int)odd_pitch(t->tile_c * element, element == 4 && problem->stride[2] % 2 ? 32 : 16);
        t->x_line_bytes = (int)cg_min(columns * t->x_pitch, INT32_MAX);
        return lines * t->x_line_bytes;
    }
    t->x_line_bytes = (int)cg_round_up(columns * element, 4);
    const int64_t pitch = odd_pitch(lines * t->x_line_bytes, CG_WIDEST_COPY);
    t->x_pitch = (int)cg_min(pitch, INT32_MAX);
    return t->tile_c * pitch;
}

static void lay_out_y(cg_weight_tiling *t, int element) {
    t->y.planes = 1;
    t->y.rows = t->tile_h + (t->fused ? t->block_taps[1] - 1 : 0);
    t->y.columns = t->tile_w;
    t->y_run_bytes = (int)gcd((int64_t)(t->y_channels_last ? t->tile_k : t->tile_w) * element, WIDEST_RUN);
    t->y_bytes = t->y.rows * t->tile_k * t->tile_w * element;
}

bool cg_weight_tiling_lay_out(cg_weight_tiling *t, const cg_problem *problem, const cg_gpu *gpu) {
    cg_weight_tiling_rows(t, problem, &t->first_row, &t->row_step);
    choose_vectors(t, problem);
    lay_out_y(t, (int)cg_dtype_bytes(problem->y.view.dtype));
    const int64_t stage_bytes = cg_round_up(t->y_bytes + lay_out_x(t, problem), SWIZZLE_PERIOD);
    t->stages = (int)cg_min((gpu->shared_per_block - BARRIERS_BYTES) / stage_bytes, MOST_STAGES);
    if (t->stages < 2)
        return false;
    t->stage_bytes = (int)stage_bytes;
    const cg_box_cost x = cg_box_share_out(&t->x, &problem->x, t->producers * CG_WARPGROUP);
    const cg_box_cost y = cg_box_share_out(&t->y, &problem->y, t->producers * CG_WARPGROUP);
    t->load = (cg_box_cost){x.instructions + y.instructions, x.waits + y.waits, x.bytes + y.bytes};
    return true;
}

/* ---- The forecast, in cycles of one multiprocessor. The rates are an H100's. ---- */

#define CYCLE_SECONDS (1 / 1.7e9)
#define SHARED_BYTES_PER_CYCLE 128.0
#define L2_BYTES_PER_CYCLE 24.0
#define MEMORY_LATENCY 1200.0
#define PRODUCER_CYCLES_PER_INSTRUCTION 3.0
#define TILE_CYCLES 150.0
#define TILE_INSTRUCTIONS 120.0
#define LAUNCHES_SECONDS 7e-6

/* Cycles of shared memory for a warpgroup to gather one product's A. */
static double gather_cycles(const cg_weight_tiling *t, const cg_problem *problem) {
    const bool half = cg_dtype_bytes(problem->x.view.dtype) == 2, strided = problem->stride[2] > 1;
    if (t->x_channels_last)
        return half && problem->stride[2] % 2 == 0 ? 32 : 16;
    if (half && !strided)
        return t->block_taps[2] > 1 ? 28 : 16;
    return strided ? (half ? 64 : 32) : 16;
}

static double tile_cycles(const cg_weight_tiling *t, const cg_problem *problem, const cg_gpu *gpu) {
    const double steps = (double)(cg_dtype_bytes(problem->x.view.dtype) * t->tile_h * t->tile_w) / STEP_BYTES;
    const double products = steps * t->consumers * t->row_tiles, width = t->matrix_columns;
    const double flops_per_cycle = gpu->tensor_flops * CYCLE_SECONDS / gpu->multiprocessors;
    const bool wgmma = cg_has_wgmma(gpu);
    const double math =
        products * fmax(width, 32) * PRODUCT_ROWS * STEP_BYTES / flops_per_cycle * (wgmma ? 1 : 1.2);
    const double b_cycles = width * STEP_BYTES / SHARED_BYTES_PER_CYCLE * (wgmma ? 1 : 4.0 / t->row_tiles);
    const bool edited = cg_operand_has_terms(&problem->x) || cg_operand_has_terms(&problem->y);
    const double shared = products * (gather_cycles(t, problem) + b_cycles) +
                          t->stage_bytes / SHARED_BYTES_PER_CYCLE * (edited ? 3 : 1.5);
    const double latency =
        steps * (t->row_tiles == 1 ? 40 : 70); /* of one warpgroup's chain of loads and products */
    const double consume = fmax(fmax(math, shared), latency) + 0.2 * fmin(math, shared) + TILE_CYCLES;

    const double issue = (t->load.instructions + TILE_INSTRUCTIONS) * PRODUCER_CYCLES_PER_INSTRUCTION +
                         t->load.waits * MEMORY_LATENCY * 0.7;
    const double flight = t->load.bytes / L2_BYTES_PER_CYCLE;
    const double produce =
        fmax(fmax(issue, flight), (fmax(issue, flight) + MEMORY_LATENCY) / (t->stages - 1)) +
        0.2 * fmin(issue, flight);
    return fmax(consume, produce) + 0.15 * fmin(consume, produce);
}

static int64_t channel_tiles(const cg_box *box, const cg_operand *operand, int64_t bundle) {
    return cg_ceil_div(box->gathers ? cg_pick_bound(&operand->picks[CG_C], bundle) : bundle, box->channels);
}

bool cg_weight_tiling_share(cg_weight_tiling *t, const cg_problem *problem, const cg_gpu *gpu, size_t limit) {
    const cg_view *y = &problem->y.view, *w = &problem->w;
    const int64_t rows = cg_weight_tiling_rows(t, problem, &t->first_row, &t->row_step);
    t->row_tiles_of_plane = cg_ceil_div(rows, (int64_t)t->tile_h * t->row_step) * t->row_step;
    t->column_tiles = cg_ceil_div(y->shape[CG_W], t->tile_w);
    t->bundles = cg_ceil_div(problem->groups, t->bundle_groups);

    const int64_t samples = cg_min(cg_pick_bound(&problem->x.picks[CG_N], y->shape[CG_N]),
                                   cg_pick_bound(&problem->y.picks[CG_N], y->shape[CG_N]));
    double weight_tiles =
        (double)t->bundles * (double)channel_tiles(&t->x, &problem->x, t->bundle_groups * w->shape[CG_C]) *
        (double)channel_tiles(&t->y, &problem->y, t->bundle_groups * (y->shape[CG_C] / problem->groups));
    for (int spatial = 0; spatial < CG_MAX_SPATIAL; spatial++)
        weight_tiles *= (double)cg_ceil_div(w->shape[CG_D + spatial], t->block_taps[spatial]);
    double pixel_tiles = (double)y->shape[CG_D] * (double)t->row_tiles_of_plane * (double)t->column_tiles;
    *(problem->per_sample ? &weight_tiles : &pixel_tiles) *= (double)samples;
    if (weight_tiles > INT32_MAX / 4.0 || pixel_tiles > INT32_MAX / 2.0)
        return false;

    const double partial = (double)(cg_round_up(t->matrix_rows, 8) * t->matrix_columns) * sizeof(float);
    const double tile = tile_cycles(t, problem, gpu), cards = gpu->multiprocessors;
    const double start = t->load.bytes / L2_BYTES_PER_CYCLE + 3 * MEMORY_LATENCY,
                 finish = partial / L2_BYTES_PER_CYCLE;
    const double memory = cg_problem_bytes(problem) / gpu->bytes_per_second * (double)samples /
                          (double)y->shape[CG_N] * (t->x.gathers || t->y.gathers ? 0.6 : 1.05);
    const double most_splits = fmin(pixel_tiles, floor((double)limit / (weight_tiles * partial)));
    t->seconds = INFINITY;
    /* More than one wave of blocks pays only where a single one would leave multiprocessors idle. */
    for (int waves = 1; waves <= 3; waves++) {
        const double splits = fmax(fmin(floor(waves * cards / weight_tiles), most_splits), 1),
                     blocks = splits * weight_tiles;
        const double each = ceil(pixel_tiles / splits), rounds = ceil(blocks / cards);
        const double busy = rounds * each * tile * CYCLE_SECONDS;
        const double seconds = fmax(busy, memory) + 0.15 * fmin(busy, memory) +
                               rounds * (start + finish) * CYCLE_SECONDS +
                               (blocks * partial + 4.0 * (double)cg_view_bytes(w) *
                                                       (problem->per_sample ? (double)samples : 1)) /
                                   gpu->bytes_per_second +
                               LAUNCHES_SECONDS;
        if (seconds < 0.9 * t->seconds) {
            t->seconds = seconds;
            t->blocks = (int64_t)blocks;
            t->splits = (int64_t)splits;
            t->partial_bytes = (size_t)(blocks * partial);
        }
    }
    return true;
}
