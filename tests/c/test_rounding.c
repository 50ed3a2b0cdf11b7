/* Activations, thresholds, grids and noise: each family gives on a lazy operand what it gives on its copy.
 *
 *     test_rounding [cuda] */
#include <math.h>

#include "support/check.h"
#include "support/device.h"
#include "support/trial.h"

enum { ROW = 12 };

static rng generator;

static array placed(cg_dtype dtype, int rank, const int64_t *shape, const double *values, int64_t layout) {
    array a = array_create(dtype, rank, shape);
    for (int64_t i = 0; values && i < a.count; i++)
        a.values[i] = values[i];
    array_place(&a, (placement){layout, rank > 1, DEVICE_ALIGNMENT, FILL_NAN}, &generator);
    return a;
}

static bool are_same(double a, double b) { return a == b || (isnan(a) && isnan(b)); }

static void test_known_values(cg_dtype dtype) {
    static const double given[ROW] = {0, 0.25, -0.75, 1.25, 3, -9.5, 11, 100, 300, -1e6, INFINITY, NAN};
    static const struct {
        cg_grid grid;
        double threshold, step, expected[ROW];
    } rows[] = {
        {CG_NO_GRID, 1.25, 1, {0, 0, 0, 1.25, 3, -9.5, 11, 100, 300, -1e6, INFINITY, NAN}},
        {CG_GRID_INT8, 0, 0.5, {0, 0, -1, 1, 3, -9.5, 11, 63.5, 63.5, -63.5, 63.5, NAN}},
        {CG_GRID_INT4, 3.5, 2, {0, 0, 0, 0, 0, -10, 12, 14, 14, -14, 14, NAN}},
        {CG_GRID_E4M3, 0, 1, {0, 0.25, -0.75, 1.25, 3, -10, 11, 96, 288, -448, 448, NAN}},
        {CG_GRID_E4M3, 0, 256, {0, 0, -1, 1, 3, -10, 11, 96, 288, -114688, 114688, NAN}},
        {CG_GRID_E5M2, 0, 1, {0, 0.25, -0.75, 1.25, 3, -10, 12, 96, 320, -57344, 57344, NAN}},
        {CG_GRID_LOG4, 0, 1, {0, 0, -1, 1, 4, -8, 8, 64, 64, -64, 64, NAN}},
        {CG_GRID_INT8, 0, 0, {[ROW - 1] = NAN}},
    };
    const int64_t shape[] = {1, 1, ROW};
    array source = placed(dtype, 3, shape, given, 0), result = placed(dtype, 3, shape, NULL, 0);
    for (size_t r = 0; r < COUNT_OF(rows); r++) {
        cg_edits edits = CG_EDITS_INIT;
        edits.grid = rows[r].grid;
        edits.threshold.number = rows[r].threshold;
        edits.step.number = rows[r].step;
        CHECK_OK(cg_materialize(&source.tensor, &edits, true, &result.tensor, NULL));
        CHECK(array_fetch(&result));
        for (int i = 0; i < ROW; i++)
            if (!are_same(result.values[i], rows[r].expected[i]))
                DIE("row %zu makes %g of %g, not %g", r, result.values[i], given[i], rows[r].expected[i]);
    }
    array_destroy(&source);
    array_destroy(&result);
}

/* Every device draws the CPU's noise, and its mean is the value. */
static void test_noise(void) {
    enum { SIDE = 64, COUNT = SIDE * SIDE };
    static const double VALUE = 0.3;
    const int64_t shape[] = {1, SIDE, SIDE};
    static double values[COUNT], on_host[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = VALUE;
    array source = placed(CG_FLOAT64, 3, shape, values, LAYOUT_LAST),
          result = placed(CG_FLOAT64, 3, shape, NULL, 0),
          seed = placed(CG_INT64, 1, (int64_t[]){1}, (double[]){5}, 0);
    cg_edits edits = CG_EDITS_INIT;
    edits.threshold.number = 0.5;
    edits.grid = CG_GRID_INT4;
    edits.stochastic = true;
    edits.seed = 7;
    const cg_tensor from = cg_dense_tensor(values, CG_FLOAT64, 3, shape),
                    to = cg_dense_tensor(on_host, CG_FLOAT64, 3, shape);
    CHECK_OK(cg_materialize(&from, &edits, true, &to, NULL));
    edits.seed = 2;
    edits.seed_tensor = seed.tensor;
    CHECK_OK(cg_materialize(&source.tensor, &edits, true, &result.tensor, NULL));
    CHECK(array_fetch(&result));
    double mean = 0;
    for (int i = 0; i < COUNT; i++) {
        CHECK(result.values[i] == on_host[i] && (on_host[i] == 0 || on_host[i] == 1));
        mean += on_host[i] / COUNT;
    }
    CHECK(fabs(mean - VALUE) < 0.025);
    array_destroy(&source);
    array_destroy(&result);
    array_destroy(&seed);
}

/* Neighbours that share a step, as a GPU edits them together. Near ties, a quotient's last bit shows. */
static void test_shared_steps(cg_grid grid, bool stochastic) {
    enum { SAMPLES = 6, LENGTH = 2048, COUNT = SAMPLES * LENGTH };
    static float steps[SAMPLES] = {0.37F, -1.9999999F, 3e-17F, 1e-36F, 0, 7e30F}, given[COUNT],
                 on_host[COUNT];
    static const float odd[] = {0, INFINITY, NAN, -3e38F, 1e-40F};
    static double values[COUNT], wide_steps[SAMPLES];
    for (int i = 0; i < COUNT; i++) {
        const int place = i % LENGTH;
        const float tie = steps[i / LENGTH] * ((float)(place % 257) / 2 - 64);
        given[i] = place < (int)COUNT_OF(odd) ? odd[place] : place % 3 ? tie : nextafterf(tie, 0);
        values[i] = given[i];
        wide_steps[i / LENGTH] = steps[i / LENGTH];
    }
    const int64_t shape[] = {SAMPLES, 1, LENGTH}, of_steps[] = {SAMPLES, 1, 1};
    array source = array_create(CG_FLOAT32, 3, shape), result = array_create(CG_FLOAT32, 3, shape);
    array step = placed(CG_FLOAT32, 3, of_steps, wide_steps, 0);
    memcpy(source.values, values, sizeof values);
    array_place(&source, (placement){.guard = DEVICE_ALIGNMENT, .fill = FILL_NAN}, &generator);
    array_place(&result, (placement){.guard = DEVICE_ALIGNMENT, .fill = FILL_NAN}, &generator);
    const cg_tensor from = cg_dense_tensor(given, CG_FLOAT32, 3, shape),
                    to = cg_dense_tensor(on_host, CG_FLOAT32, 3, shape);
    cg_edits edits = CG_EDITS_INIT;
    edits.grid = grid;
    edits.stochastic = stochastic;
    edits.step.tensor = cg_dense_tensor(steps, CG_FLOAT32, 3, of_steps);
    CHECK_OK(cg_materialize(&from, &edits, true, &to, NULL));
    edits.step.tensor = step.tensor;
    CHECK_OK(cg_materialize(&source.tensor, &edits, true, &result.tensor, NULL));
    CHECK(array_fetch(&result));
    for (int i = 0; i < COUNT; i++)
        if (!are_same(result.values[i], on_host[i]))
            DIE("grid %d makes %g of %g, not %g", grid, result.values[i], values[i], (double)on_host[i]);
    array_destroy(&source);
    array_destroy(&result);
    array_destroy(&step);
}

/* A GPU has a kernel of its own for a dense operand whose elements all share their coefficients. */
static void test_one_step(cg_dtype dtype, cg_grid grid, double threshold, double step) {
    enum { COUNT = 3 * 24 * 125, CHANNELS = 24 };
    static float given[COUNT], expected[COUNT];
    static const float odd[] = {0, INFINITY, NAN, -0x1p15F};
    const int64_t shape[] = {3, CHANNELS, 125};
    array source = array_create(dtype, 3, shape), result = array_create(dtype, 3, shape);
    for (int i = 0; i < COUNT; i++)
        source.values[i] = given[i] = i < (int)COUNT_OF(odd) ? odd[i] : (float)(i % 251 - 125) / 8;
    const placement last = {.guard = DEVICE_ALIGNMENT, .fill = FILL_NAN, .layout = LAYOUT_LAST};
    array_place(&source, last, &generator);
    array_place(&result, last, &generator);
    const cg_tensor from = cg_dense_tensor(given, CG_FLOAT32, 3, shape),
                    to = cg_dense_tensor(expected, CG_FLOAT32, 3, shape);
    cg_edits edits = CG_EDITS_INIT;
    edits.scale.number = -2;
    edits.threshold.number = threshold;
    edits.grid = grid;
    edits.step.number = step;
    edits.stochastic = true;
    CHECK_OK(cg_materialize(&from, &edits, true, &to, NULL));
    CHECK_OK(cg_materialize(&source.tensor, &edits, true, &result.tensor, NULL));
    CHECK(array_fetch(&result));
    for (int i = 0; i < COUNT; i++)
        if (!are_same(result.values[i], expected[i]))
            DIE("grid %d makes %g of %g, not %g", grid, result.values[i], (double)given[i],
                (double)expected[i]);
    array_destroy(&source);
    array_destroy(&result);
}

/* Its results are small integers too, so every kernel is exact on them. */
static void add_steps(cg_edits *edits, const array *steps) {
    edits->activation = CG_LEAKY_RELU;
    edits->negative_slope = 0.5;
    edits->threshold.number = 1.5;
    edits->grid = CG_GRID_INT4;
    edits->step.tensor = steps->tensor;
    edits->stochastic = true;
    edits->seed = -3;
}

/* 1 and 2 by turns along the second axis. */
static array steps_for(const cg_tensor *tensor) {
    array steps = array_create(CG_FLOAT32, tensor->rank - 1, (int64_t[]){tensor->shape[1], 1, 1, 1});
    for (int64_t i = 0; i < steps.count; i++)
        steps.values[i] = (double)(1 + i % 2);
    array_place(&steps, (placement){.guard = DEVICE_ALIGNMENT, .fill = FILL_NAN}, &generator);
    return steps;
}

/* Makes an operand of a call stand for the same values, built, with the same selections. */
static array build(cg_tensor *tensor, cg_edits *edits) {
    array built = placed(tensor->dtype, tensor->rank, tensor->shape, NULL, 0);
    CHECK_OK(cg_materialize(tensor, edits, true, &built.tensor, NULL));
    *tensor = built.tensor;
    cg_edits chosen = CG_EDITS_INIT;
    chosen.channels = edits->channels;
    chosen.samples = edits->samples;
    memcpy(chosen.window, edits->window, sizeof chosen.window);
    *edits = chosen;
    return built;
}

static void check_same(array *one, array *other, const char *line) {
    CHECK(array_fetch(one) && array_fetch(other));
    bool informative = false;
    for (int64_t i = 0; i < one->count; i++) {
        if (!are_same(one->values[i], other->values[i]))
            DIE("%s: element %d is %g, not %g", line, (int)i, one->values[i], other->values[i]);
        informative = informative || (isfinite(one->values[i]) && one->values[i] != 0);
    }
    CHECK(informative);
}

/* Every operand that the pass reads is edited. */
static void compare_with_built(const char *kernel, const char *layer, const char *pass) {
    char line[KERNEL_NAME_BYTES];
    snprintf(line, sizeof line, "pass=%s %s", pass, layer);
    call *calls[2] = {call_from(line), call_from(line)};
    for (int built = 0; built < 2; built++) {
        cg_conv conv = calls[built]->conv;
        const bool images = conv.pass == CG_FORWARD || conv.pass == CG_GRAD_INPUT;
        const bool read[] = {conv.pass != CG_GRAD_INPUT && conv.pass != CG_GRAD_BIAS, conv.pass != CG_FORWARD,
                             images && conv.workspace_limit > 0};
        cg_tensor *tensors[] = {&conv.input, &conv.grad_output, &conv.weight};
        const cg_edits **places[] = {&conv.input_edits, &conv.grad_output_edits, &conv.weight_edits};
        cg_edits edits[3];
        array held[6];
        int count = 0;
        for (int i = 0; i < 3; i++) {
            if (!read[i])
                continue;
            edits[i] = *places[i] ? **places[i] : (cg_edits)CG_EDITS_INIT;
            *places[i] = &edits[i];
            held[count] = steps_for(tensors[i]);
            add_steps(&edits[i], &held[count++]);
            if (built)
                held[count++] = build(tensors[i], &edits[i]);
        }
        CHECK_OK(cg_override("kernel", kernel));
        if (cg_conv_run(&conv, NULL) != CG_OK)
            DIE("%s with %s: %s", line, kernel, cg_last_error());
        CHECK(device_wait());
        while (count > 0)
            array_destroy(&held[--count]);
    }
    check_same(&calls[0]->result, &calls[1]->result, line);
    call_destroy(calls[0]);
    call_destroy(calls[1]);
}

static void test_families(void) {
    static const struct {
        cg_device_kind kind;
        const char *kernel, *passes, *layer;
    } rows[] = {
#define ALL "forward input weight"
#define DENSE "n=3 c=8 k=16 size=9x10 taps=3 pad=1 "
#define DEPTHWISE "n=2 c=16 k=16 groups=16 size=9x8 taps=3 pad=1 "
#define CHOSEN "x.channels=mask dy.channels=quarter "
#define SLICED "slice_bytes=1500"
        {CG_DEVICE_CPU, "reference", ALL " bias norms", DENSE "type=f64 dy.window=stepped"},
        {CG_DEVICE_CPU, "reference", ALL, DENSE "type=bf16 " CHOSEN},
        {CG_DEVICE_CPU, "cpu_dense", ALL, DENSE "type=f32 layout=last x.scale=channel " CHOSEN},
        {CG_DEVICE_CPU, "cpu_dense", ALL, DENSE "type=f16 stride=2 plant=nan " SLICED},
        {CG_DEVICE_CPU, "cpu_dense", ALL, DENSE "type=f64 limit=0 dy.window=stepped"},
        {CG_DEVICE_CPU, "cpu_winograd", ALL, DENSE "type=f32 winograd=1"},
        {CG_DEVICE_CPU, "cpu_depthwise", ALL, DEPTHWISE "type=bf16 layout=last dilation=2"},
        {CG_DEVICE_CPU, "cpu_col2im", "input", DENSE "type=f32 stride=3"},
        {CG_DEVICE_CPU, "cpu_bias", "bias", DENSE "type=bf16 layout=last"},
        {CG_DEVICE_CUDA, "direct", ALL " bias", DENSE "type=f32 limit=0 plant=nan " CHOSEN},
        {CG_DEVICE_CUDA, "direct", "weight", "n=9 c=2 k=2 size=40x40 taps=2 type=f64 plant=nan"},
        {CG_DEVICE_CUDA, "bias", "bias", DENSE "type=bf16 layout=last plant=nan"},
        {CG_DEVICE_CUDA, "dense-image", "forward input", DENSE "type=bf16 plant=nan " SLICED},
        {CG_DEVICE_CUDA, "dense-weight", "weight", DENSE "type=f16 layout=last plant=nan " CHOSEN},
        {CG_DEVICE_CUDA, "depthwise", "forward weight", DEPTHWISE "type=f32 layout=last plant=nan"},
    };
    static const char *const passes[] = {"forward", "input", "weight", "bias", "norms"};
    for (size_t r = 0; r < COUNT_OF(rows); r++) {
        CHECK_OK(cg_override("slice_bytes", strstr(rows[r].layer, SLICED) ? strchr(SLICED, '=') + 1 : NULL));
        for (size_t p = 0; rows[r].kind == device_in_use().kind && p < COUNT_OF(passes); p++)
            if (strstr(rows[r].passes, passes[p]))
                compare_with_built(rows[r].kernel, rows[r].layer, passes[p]);
    }
    CHECK_OK(cg_override("kernel", NULL));
    CHECK_OK(cg_override("slice_bytes", NULL));
}

static bool lend(size_t bytes, void **workspace, void *context) {
    *workspace = *(void **)context = device_allocate(bytes + 1);
    return true;
}

/* On a GPU they share one copy, so that none is staged. */
static void test_together(const char *layer) {
    static const char *const passes[CG_MAX_TOGETHER] = {"input", "weight", "bias"};
    call *alone[CG_MAX_TOGETHER], *joint[CG_MAX_TOGETHER];
    const cg_conv *convs[CG_MAX_TOGETHER];
    cg_edits edits = CG_EDITS_INIT;
    array steps = {0};
    for (int i = 0; i < CG_MAX_TOGETHER; i++) {
        char line[KERNEL_NAME_BYTES];
        snprintf(line, sizeof line, "pass=%s %s", passes[i], layer);
        alone[i] = call_from(line);
        joint[i] = call_from(line);
        if (i == 0) {
            steps = steps_for(&joint[0]->conv.grad_output);
            add_steps(&edits, &steps);
        }
        alone[i]->conv.grad_output = joint[i]->conv.grad_output = joint[0]->conv.grad_output;
        alone[i]->conv.grad_output_edits = joint[i]->conv.grad_output_edits = &edits;
        CHECK_OK(cg_conv_run(&alone[i]->conv, NULL));
        convs[i] = &joint[i]->conv;
    }
    cg_plan *plans[CG_MAX_TOGETHER];
    void *workspace = NULL;
    CHECK_OK(cg_plans_perform(CG_MAX_TOGETHER, convs, lend, (void *)&workspace, NULL, plans));
    for (int i = 0; i < CG_MAX_TOGETHER; i++) {
        CHECK(!strstr(cg_plan_kernel(plans[i]), "staged"));
        check_same(&joint[i]->result, &alone[i]->result, layer);
        cg_plan_destroy(plans[i]);
    }
    for (int i = 0; i < CG_MAX_TOGETHER; i++) {
        call_destroy(alone[i]);
        call_destroy(joint[i]);
    }
    device_free(workspace);
    array_destroy(&steps);
}

int main(int argc, char **argv) {
    device_choose(argc, argv);
    test_known_values(CG_FLOAT32);
    test_known_values(CG_FLOAT64);
    test_noise();
    if (argc > 1) {
        test_shared_steps(CG_GRID_INT8, false);
        test_shared_steps(CG_GRID_INT8, true);
        test_shared_steps(CG_GRID_E5M2, true);
        test_one_step(CG_BFLOAT16, CG_GRID_INT8, 0, 1);
        test_one_step(CG_BFLOAT16, CG_GRID_INT8, 0, 0x1p-70);
        test_one_step(CG_FLOAT32, CG_GRID_E4M3, 3, 0.37);
    }
    test_families();
    test_together(DEPTHWISE "type=bf16 layout=last");
    test_together(DENSE "type=bf16 transposed=1");
    return EXIT_SUCCESS;
}
