/* The CPU's kernel families. Those for convolutions share their drivers, and differ in what the lanes of a
 * vector stand for and in how they multiply. */
#include "plan/family.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engines/cpu/conv/epilogue.h"
#include "engines/cpu/conv/passes.h"
#include "engines/cpu/conv/winograd.h"
#include "engines/cpu/norm/run.h"
#include "engines/cpu/pack/magnitudes.h"
#include "plan/gram.h"

/* The model misses that a strided weight pass walks through its tiles in leaps when it is mapped backward. */
static const double BACKWARD_HANDICAP = 1.15;

cg_status cg_keep_state(const void *state, size_t bytes, int variant, cg_prepared *prepared) {
    if (variant > 0)
        return CG_FAIL(CG_UNSUPPORTED, "a CPU kernel family has one variant");
    return cg_prepared_keep(prepared, state, bytes);
}

/* Lists of chosen channels up to this length live on the stack, so that selections need no workspace. */
enum { SHORT_LIST = 4096 };

static int64_t list_bytes(const cg_operand *operand, int64_t groups) {
    const size_t bytes = cg_selected_bytes(operand, groups);
    return bytes > SHORT_LIST * sizeof(int32_t) ? (int64_t)bytes : 0;
}

static bool model(cg_schedule *s, const cg_problem *problem) {
    const cg_tiling *t = &s->tiling;
    const cg_axis_map *p = &t->axis_map;
    s->bytes[CG_SOURCE_TILE] = p->points * t->source_size * p->simd->bytes;
    s->bytes[CG_DENSE_TILE] = p->points * t->dense_size * p->simd->bytes;
    s->bytes[CG_PIXELS] = t->pixels_size * p->simd->bytes;
    s->bytes[CG_TAPS] = p->taps * (int64_t)sizeof(cg_offsets);
    s->bytes[CG_LINES] = t->lines * (int64_t)sizeof(cg_offsets);
    s->bytes[CG_SOURCE_SELECTED] = list_bytes(cg_axis_map_source(p, problem), p->groups);
    s->bytes[CG_DENSE_SELECTED] = list_bytes(cg_axis_map_dense(p, problem), p->groups);
    return problem->op == CG_OP_WEIGHT ? cg_weight_model(s, problem) : cg_sweep_model(s, problem);
}

static bool schedule_way(const cg_problem *problem, size_t limit, cg_approach approach, bool backward,
                         cg_schedule *s) {
    cg_axis_map axis_map;
    return cg_axis_map_init(&axis_map, problem, approach, backward) &&
           cg_schedule_search(s, &axis_map, problem, limit, model);
}

static cg_problem trimmed(const cg_problem *problem) {
    cg_problem narrow = *problem;
    if (!cg_problem_reduces(problem))
        cg_trim_taps(&narrow);
    return narrow;
}

static bool schedule(const cg_problem *whole, size_t limit, cg_approach approach, cg_schedule *s) {
    const cg_problem problem = trimmed(whole);
    if (problem.op == CG_OP_BIAS || !cg_axis_map_serves(&problem))
        return false;
    if (problem.op != CG_OP_WEIGHT)
        return schedule_way(&problem, limit, approach, problem.op == CG_OP_DATA, s);
    if (!schedule_way(&problem, limit, approach, false, s))
        return false;
    /* Backward, the lanes are x's channels, which pays where y has few. */
    cg_schedule backward;
    if (approach.lanes == CG_LANES_CHANNELS && schedule_way(&problem, limit, approach, true, &backward) &&
        BACKWARD_HANDICAP * backward.seconds < s->seconds &&
        (backward.workspace <= limit || backward.workspace <= s->workspace))
        *s = backward;
    return true;
}

typedef struct plan {
    cg_schedule first;
    cg_schedule direct; /* for the weights that a guarded run of Winograd's method declines */
    size_t workspace;
} plan;

static bool make_plan(const cg_problem *problem, size_t limit, cg_approach approach, plan *made) {
    if (!schedule(problem, limit, approach, &made->first))
        return false;
    made->workspace = made->first.workspace;
    if (!cg_winograd_is_guarded(&made->first.tiling.axis_map, problem))
        return true;
    if (!schedule(problem, limit, (cg_approach){approach.lanes, CG_DIRECT}, &made->direct))
        return false;
    made->workspace = made->direct.workspace > made->workspace ? made->direct.workspace : made->workspace;
    return true;
}

static bool estimate(const cg_problem *problem, size_t limit, cg_approach approach, cg_estimate *forecast) {
    plan made;
    if (!make_plan(problem, limit, approach, &made))
        return false;
    *forecast = (cg_estimate){made.first.seconds, made.workspace};
    return true;
}

static cg_status prepare(const cg_problem *problem, size_t limit, cg_approach approach, int variant,
                         cg_prepared *prepared) {
    plan made;
    if (!make_plan(problem, limit, approach, &made))
        return CG_FAIL(CG_UNSUPPORTED, "no tiling suits the problem");
    const cg_schedule s = made.first;
    const int64_t *sizes = s.tiling.sizes;
    prepared->workspace = made.workspace;
    (void)snprintf(prepared->detail, sizeof(prepared->detail),
                   "%s%s tile %" PRId64 "x%" PRId64 "x%" PRId64 "x%" PRId64 "x%" PRId64 " panels %" PRId64
                   " units %" PRId64 " threads %d",
                   s.tiling.axis_map.simd->name,
                   problem->op == CG_OP_WEIGHT ? (s.tiling.axis_map.backward ? " backward" : "")
                                               : (s.shares ? "" : " unshared"),
                   sizes[CG_N], sizes[CG_C], sizes[CG_D], sizes[CG_H], sizes[CG_W], sizes[CG_CUT_PANELS],
                   sizes[CG_CUT_UNITS], s.workers);
    return cg_keep_state(&made, sizeof(made), variant, prepared);
}

/* False if it declines the weights. */
static bool follow(const cg_schedule *s, const cg_problem *whole, void *workspace) {
    const cg_problem narrow = trimmed(whole), *problem = &narrow;
    const cg_axis_map *p = &s->tiling.axis_map;
    atomic_bool declined = false;
    cg_job job = {s,
                  &s->tiling,
                  p,
                  problem,
                  workspace,
                  .whole = whole,
                  .declined = cg_winograd_is_guarded(p, problem) ? &declined : NULL};
    int32_t lists[2][SHORT_LIST];
    void *source = s->bytes[CG_SOURCE_SELECTED] ? (void *)cg_job_region(&job, CG_SOURCE_SELECTED) : lists[0];
    void *dense = s->bytes[CG_DENSE_SELECTED] ? (void *)cg_job_region(&job, CG_DENSE_SELECTED) : lists[1];
    job.source = cg_selected_resolve(cg_axis_map_source(p, problem), p->groups, source);
    job.dense = cg_selected_resolve(cg_axis_map_dense(p, problem), p->groups, dense);
    (problem->op == CG_OP_WEIGHT ? cg_weight_run : cg_sweep_run)(&job);
    return !cg_job_is_declined(&job);
}

static cg_status run(const void *state, const cg_problem *problem, void *workspace, void *stream) {
    (void)stream;
    const plan *made = state;
    if (!follow(&made->first, problem, workspace))
        follow(&made->direct, problem, workspace);
    return CG_OK;
}

#define FAMILY(name, lanes, method)                                                                          \
    static bool estimate_##name(const cg_problem *problem, size_t limit, cg_estimate *forecast) {            \
        return estimate(problem, limit, (cg_approach){lanes, method}, forecast);                             \
    }                                                                                                        \
    static cg_status prepare_##name(const cg_problem *problem, size_t limit, int variant,                    \
                                    cg_prepared *prepared) {                                                 \
        return prepare(problem, limit, (cg_approach){lanes, method}, variant, prepared);                     \
    }                                                                                                        \
    static const cg_family name = {#name,                                                                    \
                                   true,                                                                     \
                                   estimate_##name,                                                          \
                                   prepare_##name,                                                           \
                                   run,                                                                      \
                                   free,                                                                     \
                                   .edits =                                                                  \
                                       CG_EDIT_COEFFICIENTS | CG_EDIT_NONLINEAR | CG_EDIT_PLANE_SELECTION,   \
                                   .epilogue = CG_CPU_EPILOGUE}

FAMILY(cpu_dense, CG_LANES_CHANNELS, CG_DIRECT);
FAMILY(cpu_winograd, CG_LANES_CHANNELS, CG_WINOGRAD);
FAMILY(cpu_grouped, CG_LANES_GROUPS, CG_DIRECT);
FAMILY(cpu_depthwise, CG_LANES_GROUPS, CG_SLIDING);
FAMILY(cpu_thin, CG_LANES_PIXELS, CG_DIRECT);

static const cg_family *const families[] = {&cpu_dense,          &cpu_winograd,   &cpu_grouped,
                                            &cpu_depthwise,      &cpu_thin,       &cg_cpu_col2im_family,
                                            &cg_cpu_bias_family, &cg_gram_family, NULL};

const cg_engine_info cg_cpu_engine = {CG_ENGINE_CPU, CG_DEVICE_CPU, NULL,
                                      families,      &cg_cpu_norm,  &cg_cpu_magnitudes};
