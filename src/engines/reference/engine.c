/* The reference engine: one family that serves every problem on the CPU, slowly. */
#include "base/error.h"
#include "engines/reference/operations.h"
#include "plan/family.h"

static const double SECONDS_PER_FLOP = 5e-9;

/* Not a real cost: it keeps the reference the last resort, on the smallest calls too. */
static const double HANDICAP_SECONDS = 1e-3;

static bool estimate(const cg_problem *problem, size_t limit, cg_estimate *result) {
    (void)limit;
    *result = (cg_estimate){.seconds = HANDICAP_SECONDS + SECONDS_PER_FLOP * cg_problem_flops(problem)};
    return true;
}

static cg_status prepare(const cg_problem *problem, size_t limit, int variant, cg_prepared *prepared) {
    (void)problem, (void)limit, (void)prepared;
    return variant == 0 ? CG_OK : CG_FAIL(CG_UNSUPPORTED, "the reference has one variant");
}

static cg_status run(const void *state, const cg_problem *problem, void *workspace, void *stream) {
    (void)state, (void)workspace, (void)stream;
    const cg_problem unstaged = cg_problem_unstaged(problem);
    cg_reference_compute(&unstaged);
    return CG_OK;
}

static const cg_family reference = {.name = "reference",
                                    .wide = true,
                                    .estimate = estimate,
                                    .prepare = prepare,
                                    .run = run,
                                    .last_resort = true,
                                    .edits = CG_EDIT_COEFFICIENTS | CG_EDIT_NONLINEAR | CG_EDIT_SELECTIONS,
                                    .epilogue = CG_EPILOGUE_BIAS};

static const cg_family *const families[] = {&reference, NULL};

const cg_engine_info cg_reference_engine = {CG_ENGINE_REFERENCE, CG_DEVICE_CPU,           NULL, families,
                                            &cg_reference_norm,  &cg_reference_magnitudes};
