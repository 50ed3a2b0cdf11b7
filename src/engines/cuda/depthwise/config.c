#include "engines/cuda/depthwise/config.h"

#include <stdio.h>

#include "base/integer.h"
#include "engines/cuda/depthwise/args.h"

enum {
    OLDEST_ARCH = 75,
    OLDEST_BAND_ARCH = 80,
    MOST_STRIDE = 4,
    MOST_TAPS = 128,
    MOST_REACH = 1 << 14,
    MOST_MULTIPLIER = 64
};
enum {
    MOST_WINDOW_ROWS = 128,
    MOST_PRODUCTS = 2048,
    MOST_BAND_PRODUCTS = 2400
}; /* the unrolled code must stay small */
enum { CROWDED = 4 }; /* threads that share a channel of x */
enum { REGISTER_FILE = 64 << 10, WARPS_AT_ONCE = 128, BOOKKEEPING_REGISTERS = 36 };

/* Positions are 32-bit, with room for a box that sticks out. */
static const int64_t MOST_EXTENT = INT64_C(1) << 30;

/* By layout and rank, as depth, height and width; channels-first widths are in chunks. Sevens divide the
 * usual image sizes, and odd heights keep rows in different banks. */
static const int PATCHES[2][CG_MAX_SPATIAL][4][CG_MAX_SPATIAL] = {
    {{{1, 1, 1}}, {{1, 4, 1}, {1, 7, 1}, {1, 2, 1}, {1, 1, 1}}, {{2, 2, 1}, {2, 3, 1}, {1, 3, 1}, {1, 1, 1}}},
    {{{1, 1, 16}, {1, 1, 8}},
     {{1, 4, 4}, {1, 2, 7}, {1, 2, 4}, {1, 1, 7}},
     {{2, 2, 4}, {1, 2, 4}, {1, 1, 4}}},
};

static const int PART_BUDGETS[] = {100, 64}; /* the most values of a part */
static const int PIXEL_BYTES[] = {64, 96, 128, 32, 16};
static const int ALLOWANCES[] = {64, 72, 80, 96, 128, 168, 255}; /* each the most for some number of warps */

/* ---- What is served ---- */

static bool is_served(const cg_operand *operand) {
    for (int axis = 0; axis < CG_AXES; axis++)
        if (operand->view.shape[axis] > MOST_EXTENT || cg_abs(operand->view.strides[axis]) > INT32_MAX)
            return false;
    return true;
}

/* The first tap of an axis that meets no padding before x. */
static int64_t first_inner_tap(const cg_problem *problem, int spatial) {
    return cg_max(cg_ceil_div(problem->pad[spatial], problem->dilation[spatial]), 0);
}

/* backward.cu writes x's gradient as if it were x, and sums y along one tap. */
static bool can_write_all(const cg_problem *problem) {
    const cg_view *x = &problem->x.view, *result = &problem->fused.x;
    for (int s = 0; cg_problem_fuses_bias(problem) && s < CG_MAX_SPATIAL; s++) {
        const int64_t tap = first_inner_tap(problem, s), last = problem->y.view.shape[CG_D + s] - 1;
        if (tap >= problem->w.shape[CG_D + s] ||
            last * problem->stride[s] + tap * problem->dilation[s] - problem->pad[s] >= x->shape[CG_D + s])
            return false;
    }
    return problem->w.shape[CG_N] == problem->groups && result->dtype == x->dtype &&
           result->alignment >= x->alignment && cg_same_bytes(result->strides, x->strides, sizeof x->strides);
}

static bool is_depthwise(const cg_problem *problem) {
    const cg_dtype dtype = cg_problem_dtype(problem);
    if (problem->op == CG_OP_BIAS || problem->op == CG_OP_WEIGHT_NORMS || problem->w.shape[CG_C] != 1 ||
        problem->w.shape[CG_N] / problem->groups > MOST_MULTIPLIER || dtype == CG_FLOAT64 ||
        cg_problem_is_compact(problem) || cg_gpu_get(problem->device.index)->arch < OLDEST_ARCH)
        return false;
    if (problem->op != CG_OP_WEIGHT && (problem->accumulate || cg_problem_result(problem)->dtype != dtype))
        return false;
    for (int s = 0; s < CG_MAX_SPATIAL; s++)
        if (problem->stride[s] > MOST_STRIDE || problem->w.shape[CG_D + s] > MOST_TAPS ||
            problem->dilation[s] > MOST_REACH || cg_problem_reach(problem, s) > MOST_REACH ||
            cg_abs(problem->pad[s]) > MOST_EXTENT / 2)
            return false;
    return is_served(&problem->x) && is_served(&problem->y) &&
           (!cg_problem_fuses_x(problem) || can_write_all(problem));
}

static bool runs_along(const cg_problem *problem, int axis) {
    const cg_view *x = &problem->x.view, *y = &problem->y.view;
    return (x->shape[axis] == 1 || x->strides[axis] == 1) && (y->shape[axis] == 1 || y->strides[axis] == 1);
}

/* ---- Geometry ---- */

static cg_depthwise_axis axis_of(const cg_problem *problem, int axis) {
    if (axis < CG_D)
        return (cg_depthwise_axis){1, 1, 1, 1, 1, 0, 1, 0};
    const int s = axis - CG_D, taps = (int)problem->w.shape[axis], stride = (int)problem->stride[s];
    const bool data = cg_depthwise_is_data(problem);
    const int up = data ? stride : 1;
    const int64_t start = data ? problem->pad[s] + 1 - cg_problem_reach(problem, s) : -problem->pad[s];
    const int origin = (int)cg_floor_div(start, up);
    return (cg_depthwise_axis){.taps = taps,
                               .part = taps,
                               .dilation = taps > 1 ? (int)problem->dilation[s] : 1,
                               .down = data ? 1 : stride,
                               .up = up,
                               .phase = (int)start - origin * up,
                               .patch = 1,
                               .origin = origin};
}

static bool is_unused(const cg_problem *problem, int axis) {
    return problem->x.view.shape[axis] == 1 && problem->y.view.shape[axis] == 1 &&
           problem->w.shape[axis] == 1 && problem->pad[axis - CG_D] == 0;
}

static cg_depthwise_config plain_config(const cg_problem *problem, bool last) {
    cg_depthwise_config config = {.last = last,
                                  .rank = !is_unused(problem, CG_D)   ? 3
                                          : !is_unused(problem, CG_H) ? 2
                                                                      : 1,
                                  .element_bytes = (int)cg_dtype_bytes(cg_problem_dtype(problem)),
                                  .multiplier = (int)(problem->w.shape[CG_N] / problem->groups)};
    for (int axis = 0; axis < CG_AXES; axis++)
        config.axes[axis] = axis_of(problem, axis < CG_AXES - config.rank ? CG_N : axis);
    config.vector = last && config.multiplier == 1 ? (int)sizeof(uint32_t) / config.element_bytes : 1;
    if (!last) {
        const int chunk = CG_CHUNK_BYTES / config.element_bytes, origin = config.axes[CG_W].origin;
        config.lead = origin - (int)cg_floor_div(origin, chunk) * chunk;
    }
    return config;
}

int cg_config_parts(const cg_depthwise_config *config) {
    return cg_axis_parts(&config->axes[CG_D]) * cg_axis_parts(&config->axes[CG_H]);
}

int cg_config_part_values(const cg_depthwise_config *config) {
    return config->vector * config->axes[CG_D].part * config->axes[CG_H].part * config->axes[CG_W].part;
}

int cg_config_patch_values(const cg_depthwise_config *config) {
    return config->vector * config->axes[CG_D].patch * config->axes[CG_H].patch * config->axes[CG_W].patch;
}

int cg_config_products(const cg_depthwise_config *config) {
    const int ups = config->axes[CG_D].up * config->axes[CG_H].up * config->axes[CG_W].up;
    return cg_config_patch_values(config) / config->vector / ups * cg_config_part_values(config);
}

static int band_step(const cg_depthwise_config *config) { return 2 * CG_CHUNK_BYTES / config->element_bytes; }

int cg_band_unit_steps(const cg_depthwise_config *config) {
    const cg_depthwise_axis *w = &config->axes[CG_W];
    return (int)cg_ceil_div(config->lead + CG_BAND_COLUMNS + (w->taps - 1) * w->dilation, band_step(config));
}

int cg_band_row_steps(const cg_depthwise_config *config) {
    return (config->axes[CG_W].patch - CG_BAND_COLUMNS) / band_step(config) + cg_band_unit_steps(config);
}

int cg_band_products(const cg_depthwise_config *config) {
    const cg_depthwise_axis *h = &config->axes[CG_H];
    return config->axes[CG_D].taps * h->taps * h->patch / h->up * config->axes[CG_W].patch / CG_BAND_COLUMNS *
           2 * cg_band_unit_steps(config);
}

int cg_band_filter_bytes(const cg_depthwise_config *config) {
    const int words = cg_band_unit_steps(config) * band_step(config) + CG_BAND_COLUMNS;
    return config->axes[CG_D].taps * config->axes[CG_H].taps * words * (int)sizeof(uint32_t);
}

int cg_config_most_threads(const cg_depthwise_config *config) {
    return REGISTER_FILE / config->registers / WARPS_AT_ONCE * WARPS_AT_ONCE;
}

/* Into equal parts, depth first. Parts start at multiples of `up`, so that they share one phase. */
static void cut_filter(cg_depthwise_config *config, int budget) {
    for (int a = CG_D; a <= CG_H; a++) {
        cg_depthwise_axis *axis = &config->axes[a];
        for (int parts = 2; cg_config_part_values(config) > budget && axis->part > axis->up; parts++)
            axis->part = (int)cg_round_up(cg_ceil_div(axis->taps, parts), axis->up);
    }
}

static void set_patch(cg_depthwise_config *config, const int patch[CG_MAX_SPATIAL]) {
    for (int a = CG_D; a < CG_AXES; a++) {
        cg_depthwise_axis *axis = &config->axes[a];
        const int unit = a == CG_W && !config->last ? CG_CHUNK_BYTES / config->element_bytes : 1;
        for (axis->patch = patch[a - CG_D] * unit; axis->patch % axis->up;)
            axis->patch += unit;
    }
}

static bool allow(cg_depthwise_config *config, int registers) {
    for (size_t i = 0; i < CG_COUNT_OF(ALLOWANCES); i++) {
        config->registers = ALLOWANCES[i];
        if (registers + BOOKKEEPING_REGISTERS <= config->registers)
            return true;
    }
    return false;
}

/* False if the config would not fit in registers, or be too much code. */
static bool allow_registers(const cg_problem *problem, cg_depthwise_config *config) {
    const cg_depthwise_axis *d = &config->axes[CG_D], *h = &config->axes[CG_H], *w = &config->axes[CG_W];
    if (cg_config_part_values(config) > MOST_PRODUCTS || cg_config_products(config) > MOST_PRODUCTS ||
        cg_axis_window(d) * cg_axis_window(h) > MOST_WINDOW_ROWS)
        return false;
    int patch = cg_config_patch_values(config);
    const int row = config->vector * (int)cg_min(cg_axis_window(w), w->patch * w->taps);
    if (cg_problem_fuses_x(problem)) /* x's patch is held beside the result's if several rows meet it */
        return cg_config_parts(config) == 1 &&
               allow(config, 2 * cg_config_part_values(config) + (config->rank > 1 ? 2 : 1) * patch + row);
    if (problem->op == CG_OP_WEIGHT) /* a row of y is held only while the taps pass over it */
        patch = patch / h->patch *
                (int)cg_min(h->patch, d->part > 1 ? h->patch : (h->part - 1) * h->dilation / h->down + 1);
    return allow(config, cg_config_part_values(config) + patch + row);
}

/* ---- The list ---- */

static int add_config(const cg_depthwise_config *config, cg_depthwise_config *configs, int count) {
    for (int i = 0; i < count; i++)
        if (configs[i].channels == config->channels &&
            cg_same_bytes(configs[i].axes, config->axes, sizeof config->axes))
            return count;
    if (count < CG_MOST_CONFIGS)
        configs[count++] = *config;
    return count;
}

/* The width of pixel that wastes the least, on padded channels and on the ends of short runs. */
static int best_width(int64_t all_bytes) {
    int best = 0;
    int64_t least = INT64_MAX;
    for (size_t i = 0; i < CG_COUNT_OF(PIXEL_BYTES); i++) {
        const int64_t cost = cg_ceil_div(all_bytes, PIXEL_BYTES[i]) * (PIXEL_BYTES[i] + CG_CHUNK_BYTES);
        if (cost < least) {
            least = cost;
            best = PIXEL_BYTES[i];
        }
    }
    return best;
}

/* Pixels narrower than a memory sector serve only layers with few channels or huge filters. A 1D layer meets
 * many lengths, so it gets just two widths, lest the choice between them cause many compiles. */
static int add_widths(const cg_problem *problem, cg_depthwise_config config, cg_depthwise_config *configs,
                      int count) {
    if (!config.last)
        return add_config(&config, configs, count);
    const int64_t all_bytes = cg_round_up(problem->groups * config.element_bytes, CG_CHUNK_BYTES);
    const int narrowest = (cg_config_parts(&config) * config.multiplier > CROWDED ? 1 : 2) * CG_CHUNK_BYTES;
    for (size_t i = 0; i < CG_COUNT_OF(PIXEL_BYTES); i++) {
        const int bytes = PIXEL_BYTES[i];
        config.channels = (int)cg_min(bytes, all_bytes) / config.element_bytes;
        if (bytes == narrowest || (config.rank > 1 ? bytes > narrowest : bytes == best_width(all_bytes)))
            count = add_config(&config, configs, count);
    }
    return count;
}

/* Narrow filters would leave a band almost empty. */
static int add_bands(const cg_problem *problem, cg_depthwise_config config, cg_depthwise_config *configs) {
    enum { LEAST_TAPS = 5, MOST_STEPS = 12 };
    static const int patches[][2] = {{3, 32}, {1, 32}, {3, 16}, {1, 16}};
    cg_depthwise_axis *h = &config.axes[CG_H], *w = &config.axes[CG_W];
    if (config.last || config.rank < 2 || config.multiplier > 1 || w->taps < LEAST_TAPS ||
        problem->op == CG_OP_WEIGHT || w->down * w->up * h->up * config.axes[CG_D].up > 1 ||
        (config.element_bytes == 4 && !problem->allow_tf32) || cg_band_unit_steps(&config) > MOST_STEPS)
        return 0;
    config.banded = true;
    int count = 0;
    for (size_t i = 0; i < CG_COUNT_OF(patches); i++) {
        h->patch = patches[i][0];
        w->patch = patches[i][1];
        const int sums = h->patch * w->patch / 2, bands = h->patch * 4 * cg_band_unit_steps(&config);
        if (cg_band_products(&config) / config.axes[CG_D].taps <= MOST_BAND_PRODUCTS &&
            cg_axis_window(h) <= MOST_WINDOW_ROWS &&
            allow(&config, sums + bands + 4 * cg_band_row_steps(&config)))
            count = add_config(&config, configs, count);
    }
    return count;
}

int cg_depthwise_configs(const cg_problem *problem, bool banded,
                         cg_depthwise_config configs[CG_MOST_CONFIGS]) {
    if (!is_depthwise(problem))
        return 0;
    const bool first = runs_along(problem, CG_W), last = runs_along(problem, CG_C);
    if (!first && !last)
        return 0;
    const bool has_columns = problem->x.view.shape[CG_W] > 1 || problem->y.view.shape[CG_W] > 1;
    const cg_depthwise_config plain = plain_config(problem, last && !(first && has_columns));
    if (banded && cg_gpu_get(problem->device.index)->arch < OLDEST_BAND_ARCH)
        return 0;
    if (banded)
        return add_bands(problem, plain, configs);
    int count = 0;
    for (size_t budget = 0; budget < CG_COUNT_OF(PART_BUDGETS); budget++)
        for (size_t i = 0; i < CG_COUNT_OF(PATCHES[0][0]) && PATCHES[plain.last][plain.rank - 1][i][0]; i++) {
            cg_depthwise_config config = plain;
            cut_filter(&config, PART_BUDGETS[budget]);
            set_patch(&config, PATCHES[plain.last][plain.rank - 1][i]);
            if (allow_registers(problem, &config))
                count = add_widths(problem, config, configs, count);
        }
    return count;
}

static void define_axis(cg_defines *defines, char letter, const cg_depthwise_axis *axis) {
    static const char *const names[] = {"TAPS", "PART", "DILATION", "DOWN", "UP", "PHASE", "PATCH"};
    const int values[] = {axis->taps, axis->part,  axis->dilation, axis->down,
                          axis->up,   axis->phase, axis->patch};
    for (size_t i = 0; i < CG_COUNT_OF(names); i++) {
        char name[sizeof "DILATION_D"];
        (void)snprintf(name, sizeof name, "%s_%c", names[i], letter);
        cg_define(defines, name, values[i]);
    }
}

cg_defines cg_depthwise_defines(const cg_problem *problem, const cg_depthwise_config *config) {
    const bool data = cg_depthwise_is_data(problem);
    cg_defines defines = {0};
    cg_define(&defines, "TYPE", cg_problem_dtype(problem));
    cg_define(&defines, "DATA", data);
    cg_define(&defines, "LAST", config->last);
    cg_define(&defines, "RANK", config->rank);
    cg_define(&defines, "VECTOR", config->vector);
    cg_define(&defines, "MULTIPLIER", config->multiplier);
    cg_define(&defines, "LEAD", config->lead);
    cg_define(&defines, "SOURCE_PIXEL", config->channels * (data ? config->multiplier : 1));
    cg_define(&defines, "PATCHED_PIXEL", config->channels * (data ? 1 : config->multiplier));
    cg_define(&defines, "SOURCE_EDITED", !cg_operand_is_plain(cg_depthwise_source(problem)));
    cg_define(&defines, "SOURCE_ACTIVATION", cg_depthwise_source(problem)->nonlinear.activation);
    cg_define(&defines, "PATCHED_ACTIVATION", cg_depthwise_patched(problem)->nonlinear.activation);
    cg_define(&defines, "PATCHED_EDITED", !cg_operand_is_plain(cg_depthwise_patched(problem)));
    cg_define(&defines, "MOST_THREADS", cg_config_most_threads(config));
    for (int s = 0; s < CG_MAX_SPATIAL; s++)
        define_axis(&defines, "DHW"[s], &config->axes[CG_D + s]);
    static const char *const bias_taps[] = {"BIAS_D", "BIAS_H", "BIAS_W"};
    const bool bias = cg_problem_fuses_bias(problem);
    cg_define(&defines, "BIAS", bias);
    for (int s = 0; cg_problem_fuses_x(problem) && s < CG_MAX_SPATIAL; s++)
        cg_define(&defines, bias_taps[s],
                  bias ? problem->w.shape[CG_D + s] - 1 - first_inner_tap(problem, s) : 0);
    return defines;
}
