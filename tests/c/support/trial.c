#include "trial.h"

#include <inttypes.h>

#include "check.h"
#include "device.h"
#include "number.h"
#include "oracle.h"

enum { DIFFERENCES_SHOWN = 8, NUMBER_BYTES = 24 };

/* The error allowed to a sum, in roundings of its type, relative to the sum of its terms' magnitudes. */
static const double SUM_ROUNDINGS = 64;

/* Equal terms, as from two expanded tensors, all round the same way: half of the 1,024 that a register adds.
 */
static const double EQUAL_TERM_ROUNDINGS = 512;

/* In Winograd's method a pixel also meets the larger taps of its filter, in terms that cancel. */
static const double WINOGRAD_LOSS = 64;

static const double TF32_ERROR = 0x1p-9;       /* both factors cut to 10 bits */
static const double UNDERFLOW_ERROR = 0x1p-24; /* float16's least step */

/* The oracle adds in plain doubles, and the equal terms of an expanded tensor all round the same way. */
static const double ORACLE_ERROR = 1e-11;

#define FAIL(...) (printf(__VA_ARGS__), putchar('\n'), FAILED)

static double largest(const double *values, int64_t count) {
    double most = 0;
    for (int64_t i = 0; i < count; i++)
        most = isfinite(values[i]) ? fmax(most, fabs(values[i])) : most;
    return most;
}

/* A staged sum may be rounded to a narrower result before the bias or the old result is added to it. */
static bool may_round_twice(const call *c, const cg_plan *plan) {
    const int64_t sum_bytes = c->t.type == CG_FLOAT64 ? 8 : 4;
    return (c->t.bias || c->t.accumulate) && (int64_t)element_bytes(c->result.tensor.dtype) < sum_bytes &&
           strstr(cg_plan_kernel(plan), "staged");
}

static double sum_roundings(const test_case *t) {
    const int64_t x = t->x_layout, w = t->w_layout, y = t->y_layout;
    return ((x & w) | (x & y) | (w & y)) & LAYOUT_EXPANDED ? EQUAL_TERM_ROUNDINGS : SUM_ROUNDINGS;
}

/* How far each element may be from `expected`, or NULL if it must be that value rounded once. cuDNN gets
 * more room, as it may transform its operands and round partial sums to their type. */
static double *tolerances(const call *c, const double *expected, const cg_plan *plan) {
    const test_case *t = &c->t;
    const bool cudnn = plan && cg_plan_engine(plan) == CG_ENGINE_CUDNN, twice = may_round_twice(c, plan);
    const bool inexact = t->real || t->plant & PLANT_HUGE;
    if (!inexact && t->pass != CG_WEIGHT_NORMS && !cudnn && !twice)
        return NULL;
    const cg_dtype dtype = (cg_dtype)t->type, result_dtype = c->result.tensor.dtype;
    const bool tf32 = t->tf32 && dtype == CG_FLOAT32 && device_in_use().kind == CG_DEVICE_CUDA;
    const bool winograd = plan && strstr(cg_plan_kernel(plan), "winograd");
    const double sum_error = sum_roundings(t) * (winograd ? WINOGRAD_LOSS : 1) *
                                 unit_roundoff(dtype == CG_FLOAT64 ? dtype : CG_FLOAT32) +
                             ORACLE_ERROR;
    const double result_error = unit_roundoff(result_dtype) * (twice ? 3 : 1);
    double *room = oracle_compute(c, ORACLE_MAGNITUDES), extra = twice ? result_error * LARGEST_VALUE : 0;
    if (result_dtype == CG_FLOAT16)
        extra += UNDERFLOW_ERROR;
    /* A transform spreads the errors of large elements over their neighbours. */
    if (cudnn || (winograd && t->winograd))
        extra += sum_error * largest(room, c->result.count);
    if (cudnn)
        extra += 2 * (tf32 ? TF32_ERROR : unit_roundoff(dtype)) * largest(expected, c->result.count);
    for (int64_t i = 0; i < c->result.count; i++) {
        const bool only_zeros = room[i] == 0 && !cudnn && !(winograd && t->winograd);
        room[i] = room[i] * (tf32 && inexact ? TF32_ERROR : sum_error) + result_error * fabs(expected[i]);
        room[i] += only_zeros ? 0 : extra;
    }
    return room;
}

static void print_difference(const array *result, const int64_t *index, double got, double expected) {
    for (int axis = 0; axis < result->tensor.rank; axis++)
        printf("%s%" PRId64, axis ? ", " : "  [", index[axis]);
    printf("] is %.9g, expected %.9g\n", got, expected);
}

/* An infinity is also right for a number that overflows within its room. */
static bool is_right(cg_dtype dtype, double got, double expected, double room) {
    if (!isfinite(expected))
        return isnan(expected) ? isnan(got) : got == expected;
    if (isinf(got))
        return got == round_to(dtype, expected + copysign(room, got));
    return got == round_to(dtype, expected) || (room > 0 && fabs(got - expected) <= room);
}

/* cuDNN multiplies its padding as zeros. Its results are recomputed only where convgrad has staged a choice.
 */
static bool may_spread_nan(const test_case *t, const cg_plan *plan) {
    const bool chooses = t->x.channels > CHOICE_SLICE || t->x.samples > CHOICE_SLICE ||
                         t->dy.channels > CHOICE_SLICE || t->dy.samples > CHOICE_SLICE;
    return plan && cg_plan_engine(plan) == CG_ENGINE_CUDNN && t->plant & ~PLANT_ZEROS && !chooses;
}

static verdict compare(const call *c, const double *expected, const double *room, bool spreads_nan) {
    const array *result = &c->result;
    int64_t wrong = 0, index[CG_MAX_RANK] = {0};
    for (int64_t i = 0; i < result->count; i++, next_index(&result->tensor, index)) {
        const double got = result->values[i], wanted = c->has_stray_index ? NAN : expected[i];
        if (spreads_nan && !isfinite(got))
            continue;
        if (!is_right(result->tensor.dtype, got, wanted, room ? room[i] : 0) && wrong++ < DIFFERENCES_SHOWN)
            print_difference(result, index, got, round_to(result->tensor.dtype, wanted));
    }
    return wrong ? FAIL("%" PRId64 " of %" PRId64 " elements are wrong", wrong, result->count) : PASSED;
}

trial trial_judge(call *c, const cg_plan *plan) {
    if (!device_wait())
        return (trial){FAIL("a kernel faulted")};
    double *expected = oracle_compute(c, ORACLE_VALUES), *room = tolerances(c, expected, plan);
    int64_t zeros = 0;
    for (int64_t i = 0; i < c->result.count; i++)
        zeros += expected[i] == 0;
    trial outcome = {.mostly_zero = 2 * zeros >= c->result.count};
    const bool guarded = array_fetch(&c->result);
    outcome.verdict = compare(c, expected, room, may_spread_nan(&c->t, plan));
    if (!guarded)
        outcome.verdict = FAIL("memory around or between the result's elements was written");
    if (!call_operands_are_intact(c))
        outcome.verdict = FAIL("an operand, or memory around one, was written");
    free(expected);
    free(room);
    return outcome;
}

static bool describes_result(const call *c) {
    cg_tensor told;
    const cg_tensor *own = &c->result.tensor;
    return cg_conv_result(&c->conv, &told) == CG_OK && told.rank == own->rank &&
           memcmp(told.shape, own->shape, own->rank * sizeof(int64_t)) == 0;
}

static bool must_be_refused(const call *c) {
    return c->has_stray_index && device_in_use().kind == CG_DEVICE_CPU;
}

/* Judges a call that has been made and has returned `status`. */
static trial conclude(call *c, cg_status status, const cg_plan *plan) {
    if (must_be_refused(c) && status == CG_INVALID_VALUE) {
        const bool untouched = buffer_is_intact(&c->result.storage, 0, c->result.storage.bytes);
        return (trial){untouched ? PASSED : FAIL("a refused call wrote its result"), "(refused)", true};
    }
    if (status != CG_OK)
        return (trial){FAIL("status %d: %s", status, cg_last_error())};
    if (must_be_refused(c))
        return (trial){FAIL("an index out of range was accepted")};
    return trial_judge(c, plan);
}

static trial run_plan(call *c, const cg_plan *plan) {
    const int64_t bytes = (int64_t)cg_plan_workspace(plan);
    if (bytes > c->t.limit)
        return (trial){FAIL("the plan wants %" PRId64 " bytes, above the limit", bytes)};
    if (!c->has_stray_index && !describes_result(c))
        return (trial){FAIL("cg_conv_result fails or gives another shape")};
    if (c->t.one_call)
        return conclude(c, cg_conv_run(&c->conv, NULL), plan);

    buffer workspace = buffer_create(bytes, call_guard_bytes(c), ONE_OF(&c->r, 0, 0, 1, 16, 255), FILL_TINY);
    memset(workspace.image + workspace.start, FILL_LARGE, bytes);
    buffer_upload(&workspace);
    const cg_status status = cg_plan_run(plan, &c->conv, workspace.memory + workspace.start, bytes, NULL);
    trial outcome = conclude(c, status, plan);
    if (!device_wait())
        return outcome; /* its memory can no longer be read or freed */
    if (!buffer_is_intact(&workspace, 0, workspace.start) ||
        !buffer_is_intact(&workspace, workspace.start + bytes, workspace.bytes))
        outcome.verdict = FAIL("memory around the workspace was written");
    buffer_destroy(&workspace);
    return outcome;
}

static trial run_convolution(call *c) {
    cg_plan *plan = NULL;
    const cg_status status = cg_plan_create(&c->conv, NULL, &plan);
    if (status == CG_UNSUPPORTED)
        return (trial){DECLINED};
    if (status != CG_OK)
        return conclude(c, status, NULL);
    trial outcome = run_plan(c, plan);
    if (!outcome.kernel[0])
        snprintf(outcome.kernel, sizeof outcome.kernel, "%s", cg_plan_kernel(plan));
    cg_plan_destroy(plan);
    return outcome;
}

static trial run_materialize(call *c) {
    const cg_status status =
        cg_materialize(&c->conv.input, &c->input.edits, !c->t.unbatched, &c->conv.result, NULL);
    trial outcome = conclude(c, status, NULL);
    snprintf(outcome.kernel, sizeof outcome.kernel, "(materialize)");
    return outcome;
}

trial trial_run(const test_case *t, cg_engine engine) {
    char slice_bytes[NUMBER_BYTES];
    snprintf(slice_bytes, sizeof slice_bytes, "%" PRId64, t->slice_bytes);
    CHECK_OK(cg_override("slice_bytes", t->slice_bytes ? slice_bytes : NULL));
    call *c = call_create(t);
    c->conv.engine = engine;
    const trial outcome = t->pass == PASS_MATERIALIZE ? run_materialize(c) : run_convolution(c);
    if (device_wait())
        call_destroy(c);
    return outcome;
}

call *call_from(const char *line) {
    test_case t = default_case;
    case_read(&t, line);
    case_settle(&t);
    return call_create(&t);
}
