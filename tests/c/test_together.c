/* cg_plans_create and cg_plans_run: a layer's three gradients against the oracle, and their refusals.
 *
 *     test_together [cuda [random cases of each kind]] */
#include "support/check.h"
#include "support/device.h"
#include "support/draw.h"
#include "support/trial.h"

enum { INPUT, WEIGHT, BIAS, PASSES };
enum { DEFAULT_CASES = 6 };

typedef struct backward {
    call *calls[PASSES];
    operand own_grad_outputs[PASSES]; /* set aside, as all read the weight gradient's */
    const cg_conv *convs[PASSES];
    cg_plan *plans[PASSES];
    buffer workspace;
    int64_t bytes;
    int count; /* of the passes that are planned */
} backward;

static void backward_create(const test_case *t, int count, backward *b) {
    *b = (backward){.count = count};
    static const cg_pass passes[PASSES] = {CG_GRAD_INPUT, CG_GRAD_WEIGHT, CG_GRAD_BIAS};
    for (int i = 0; i < PASSES; i++) {
        test_case own = *t;
        own.pass = passes[i];
        own.result_type = i == INPUT ? 0 : t->result_type;
        case_settle(&own);
        b->calls[i] = call_create(&own);
        b->own_grad_outputs[i] = b->calls[i]->grad_output;
        b->convs[i] = &b->calls[i]->conv;
    }
    for (int i = 0; i < PASSES; i++) {
        b->calls[i]->grad_output = b->own_grad_outputs[WEIGHT];
        b->calls[i]->conv.grad_output = b->convs[WEIGHT]->grad_output;
        b->calls[i]->conv.grad_output_edits = b->convs[WEIGHT]->grad_output_edits;
    }
    CHECK_OK(cg_plans_create(count, b->convs, NULL, b->plans));
    for (int i = 0; i < count; i++)
        if ((int64_t)cg_plan_workspace(b->plans[i]) > b->bytes)
            b->bytes = (int64_t)cg_plan_workspace(b->plans[i]);
    CHECK(b->bytes <= t->limit);
    b->workspace = buffer_create(b->bytes, call_guard_bytes(b->calls[WEIGHT]), 0, FILL_TINY);
    memset(b->workspace.image + b->workspace.start, FILL_LARGE, b->bytes);
    buffer_upload(&b->workspace);
}

static void backward_destroy(backward *b) {
    for (int i = 0; i < PASSES; i++) {
        b->calls[i]->grad_output = b->own_grad_outputs[i];
        call_destroy(b->calls[i]);
        cg_plan_destroy(b->plans[i]);
    }
    buffer_destroy(&b->workspace);
}

static cg_status backward_run(const backward *b) {
    return cg_plans_run(b->count, b->plans, b->convs, b->workspace.memory + b->workspace.start, b->bytes,
                        NULL);
}

/* Returns a bit for each pass that shared the weight gradient's plan. */
static unsigned compare_with_oracle(const test_case *t, int count) {
    backward b;
    backward_create(t, count, &b);
    CHECK_OK(backward_run(&b));
    unsigned fused = 0;
    for (int i = 0; i < count; i++) {
        fused |= (unsigned)(i != WEIGHT && b.plans[i] == b.plans[WEIGHT]) << (unsigned)i;
        if (trial_judge(b.calls[i], b.plans[i]).verdict != PASSED) {
            case_write(stderr, &b.calls[i]->t);
            DIE("\nfailed in %s", cg_plan_kernel(b.plans[i]));
        }
    }
    CHECK(buffer_is_intact(&b.workspace, 0, b.workspace.start) &&
          buffer_is_intact(&b.workspace, b.workspace.start + b.bytes, b.workspace.bytes));
    backward_destroy(&b);
    return fused;
}

static test_case case_from(const char *line) {
    test_case t = default_case;
    case_read(&t, line);
    return t;
}

static bool on_gpu(void) { return device_in_use().kind == CG_DEVICE_CUDA; }

static const char DEPTHWISE[] = "type=bf16 n=2 c=24 k=24 groups=24 size=14x15 taps=3 pad=1 layout=last";

static void test_which_gradients_fuse(void) {
    enum { X = 1U << INPUT, B = 1U << BIAS };
    static const struct {
        const char *line;
        unsigned fused;
    } layers[] = {
        {DEPTHWISE, X | B},
        {"type=f32 n=2 c=6 k=6 groups=6 size=17x20 taps=3 pad=1 stride=2 dy.scale=channel", X | B},
        {"type=f32 n=2 c=6 k=6 groups=6 size=99 taps=4 pad=3", X}, /* no tap meets all of grad_output */
        {"type=f16 n=2 c=4 k=8 groups=4 size=16x16 taps=3 pad=1", B},
        {"type=bf16 result_type=f32 n=2 c=3 k=32 size=20x32 taps=3 pad=1 layout=last", B},
        {"type=f32 n=2 c=8 k=16 size=20x32 taps=3", B},
        {"type=f32 tf32=1 n=2 c=8 k=16 size=20x32 taps=3", 0},
        {"type=f32 n=2 c=6 k=6 groups=6 size=9x9 taps=3 dy.channels=mask", 0},
        {"type=f32 n=2 c=6 k=6 groups=6 size=17x20 taps=3 pad=1 accumulate=1", 0},
    };
    for (size_t i = 0; i < COUNT_OF(layers); i++) {
        const test_case t = case_from(layers[i].line);
        const unsigned fused = compare_with_oracle(&t, PASSES);
        if (fused != (on_gpu() ? layers[i].fused : 0))
            DIE("%s: the fused gradients are %u", layers[i].line, fused);
    }
}

static bool has_gemm_family(void) {
    call *c = call_from("pass=weight type=bf16 c=8 k=8 size=8 taps=1 layout=last");
    cg_plan *plan = NULL;
    CHECK_OK(cg_override("kernel", "gemm"));
    const bool has = cg_plan_create(&c->conv, NULL, &plan) == CG_OK;
    CHECK_OK(cg_override("kernel", NULL));
    cg_plan_destroy(plan);
    call_destroy(c);
    return has;
}

/* Both gradients of a pointwise layer come from one kernel, whatever its tiles are. */
static void test_pointwise_layers(void) {
    static const char *const lines[] = {
        "type=bf16 c=24 k=40 size=30x31", "type=f16 c=72 k=200 size=15x16 plant=nan+inf",
        "type=bf16 c=288 k=64 size=500 result_type=f32",
        "type=bf16 c=96 k=384 groups=2 size=3x9x10 plant=inf", "type=bf16 c=32 k=256 size=37x37 real=1"};
    for (size_t i = 0; i < COUNT_OF(lines); i++) {
        test_case t = case_from("n=2 taps=1 layout=last");
        case_read(&t, lines[i]);
        if (compare_with_oracle(&t, BIAS) != 1U << INPUT)
            DIE("%s: the gradients are not fused", lines[i]);
    }
}

/* All three come from one kernel, whose threads go from sample to sample. */
static void test_depthwise_layers(void) {
    static const struct {
        const char *kernel, *line;
    } rows[] = {{"depthwise-sliding",
                 "layout=last type=bf16 c=50 k=50 groups=50 size=9x15 taps=3 pad=1 plant=nan+inf"},
                {"depthwise-sliding",
                 "layout=last type=f16 c=64 k=64 groups=64 size=13x18 taps=5 pad=2 stride=2 result_type=f32"},
                {"depthwise-sliding",
                 "layout=last type=f32 c=7 k=7 groups=7 size=12x11 taps=3 pad=1 stride=2 real=1"},
                {"depthwise-planes", "type=bf16 c=50 k=50 groups=50 size=9x14 taps=3 pad=1 plant=nan+inf"},
                {"depthwise-planes", "type=f32 c=61 k=61 groups=61 size=7x7 taps=5 pad=2 real=1"}};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        CHECK_OK(cg_override("kernel", rows[i].kernel));
        test_case t = case_from("n=40");
        case_read(&t, rows[i].line);
        if (compare_with_oracle(&t, PASSES) != (1U << INPUT | 1U << BIAS))
            DIE("%s: the gradients are not fused", rows[i].line);
    }
    CHECK_OK(cg_override("kernel", NULL));
}

static void test_heads(void) {
    static const char *const lines[] = {"type=bf16 c=32 k=3 size=30x31 layout=last plant=nan+inf",
                                        "type=f32 c=40 k=2 size=20x22"};
    CHECK_OK(cg_override("kernel", "head"));
    for (size_t i = 0; i < COUNT_OF(lines); i++) {
        test_case t = case_from("n=3 taps=1");
        case_read(&t, lines[i]);
        if (compare_with_oracle(&t, PASSES) != 1U << BIAS)
            DIE("%s: the bias's gradient is not fused", lines[i]);
    }
    CHECK_OK(cg_override("kernel", NULL));
}

/* On a GPU they share a copy of the chosen channels, so their plans do not run apart. */
static void test_gathered_channels(void) {
    static const char *const lines[] = {
        "type=bf16 c=16 k=64 size=9x10 taps=3 pad=1 dy.channels=quarter plant=nan+inf",
        "type=f16 c=24 k=72 size=11x12 taps=1 dy.channels=quarter dy.scale=channel result_type=f32",
        "type=f32 c=8 k=44 size=7x9 taps=1 dy.channels=quarter",
        "type=f32 c=5 k=40 size=4x5x6 taps=2 stride=2 dy.channels=quarter dy.samples=mask"};
    for (size_t i = 0; i < COUNT_OF(lines); i++) {
        test_case t = case_from("n=3 layout=last");
        case_read(&t, lines[i]);
        compare_with_oracle(&t, PASSES);
        backward b;
        backward_create(&t, PASSES, &b);
        const cg_status alone = cg_plan_run(b.plans[INPUT], b.convs[INPUT],
                                            b.workspace.memory + b.workspace.start, b.bytes, NULL);
        CHECK((alone == CG_INVALID_VALUE) == on_gpu() && device_wait());
        backward_destroy(&b);
    }
}

static void test_random_layers(int64_t layer, const char *pinned, int count) {
    const draw_options options = {.layer = layer, .plain = true, .scale = 4, .pinned = pinned};
    rng r = {(uint64_t)layer};
    int shared = 0, drawn = 0;
    for (; drawn < count || (on_gpu() && shared == 0 && drawn < 10 * count); drawn++) {
        const test_case t = draw_case(&options, &r);
        shared += compare_with_oracle(&t, PASSES) != 0;
    }
    printf("%s: %d of %d shared a kernel\n", pinned, shared, drawn);
    CHECK((shared > 0) == on_gpu());
}

static void expect_no_writes(const backward *b) {
    CHECK(device_wait());
    for (int i = 0; i < PASSES; i++)
        CHECK(buffer_is_intact(&b->calls[i]->result.storage, 0, b->calls[i]->result.storage.bytes));
}

static void expect_refusal(const backward *b, cg_status status, const char *words) {
    if (status != CG_INVALID_VALUE || !strstr(cg_last_error(), words))
        DIE("status %d and '%s', instead of '%s'", status, cg_last_error(), words);
    expect_no_writes(b);
}

/* Timing gives plans of its own, writes to no result, and never decides for a deterministic call. */
static void test_benchmark(void) {
    test_case t = case_from(DEPTHWISE);
    backward guessed, timed;
    backward_create(&t, PASSES, &guessed);
    t.benchmark = true;
    backward_create(&t, PASSES, &timed);
    CHECK(timed.plans[WEIGHT] != guessed.plans[WEIGHT]);
    if (!on_gpu() || getenv("CONVGRAD_EMULATED_ARCH")) /* the emulator's clock counts launches */
        CHECK((timed.plans[BIAS] == timed.plans[WEIGHT]) == on_gpu());
    expect_no_writes(&timed);

    cg_plan *mixed[PASSES];
    timed.calls[BIAS]->conv.deterministic = true;
    CHECK_OK(cg_plans_create(PASSES, timed.convs, NULL, mixed));
    CHECK(mixed[BIAS] != mixed[WEIGHT]);
    for (int i = 0; i < PASSES; i++)
        cg_plan_destroy(mixed[i]);
    backward_destroy(&guessed);
    backward_destroy(&timed);
    compare_with_oracle(&t, PASSES);
}

/* Without data, this layer's input and grad_output look alike. */
static void test_transposed_layer_planned_without_data(void) {
    const test_case t = case_from("type=bf16 n=2 c=16 k=16 size=16x16 taps=3 pad=1 transposed=1");
    backward b;
    backward_create(&t, PASSES, &b);
    cg_conv blank[PASSES];
    for (int i = 0; i < PASSES; i++) {
        blank[i] = *b.convs[i];
        blank[i].input.data = blank[i].weight.data = blank[i].grad_output.data = blank[i].result.data = NULL;
        cg_plan_destroy(b.plans[i]);
    }
    CHECK_OK(cg_plans_create(PASSES, (const cg_conv *[]){&blank[0], &blank[1], &blank[2]}, NULL, b.plans));
    CHECK_OK(backward_run(&b));
    CHECK(trial_judge(b.calls[BIAS], b.plans[BIAS]).verdict == PASSED);
    backward_destroy(&b);
}

static void test_refusals(void) {
    const test_case t = case_from(DEPTHWISE);
    backward b;
    backward_create(&t, PASSES, &b);
    cg_conv *input = &b.calls[INPUT]->conv, *bias = &b.calls[BIAS]->conv;
    const cg_conv right_input = *input, right_bias = *bias;
    cg_plan *none[PASSES + 1] = {0};

    expect_refusal(&b, cg_plans_create(PASSES + 1, b.convs, NULL, none), "count is 4");
    expect_refusal(&b, cg_plans_create(PASSES, NULL, NULL, none), "convs is NULL");
    expect_refusal(&b, cg_plans_run(PASSES, none, b.convs, NULL, 0, NULL), "plans[0] is NULL");
    input->result.data = b.convs[WEIGHT]->input.data;
    expect_refusal(&b, backward_run(&b), "convs[0] overlaps a tensor of convs[1]");
    *input = right_input;
    bias->accumulate = true;
    expect_refusal(&b, backward_run(&b), "differs");
    *bias = right_bias;
    bias->result.data = NULL;
    expect_refusal(&b, backward_run(&b), "data");
    *bias = right_bias;
    if (on_gpu()) {
        input->grad_output = b.own_grad_outputs[INPUT].data.tensor;
        expect_refusal(&b, backward_run(&b), "convs[0] was planned to share a kernel");
        expect_refusal(&b, cg_plan_run(b.plans[WEIGHT], b.convs[WEIGHT], NULL, 0, NULL), "differs");
    }
    backward_destroy(&b);
}

int main(int argc, char **argv) {
    device_choose(argc > 2 ? 2 : argc, argv);
    const int count = argc > 2 ? (int)strtol(argv[2], NULL, 10) : DEFAULT_CASES;
    test_which_gradients_fuse();
    if (has_gemm_family()) {
        CHECK_OK(cg_override("kernel", "gemm"));
        test_pointwise_layers();
        CHECK_OK(cg_override("kernel", NULL));
    }
    if (on_gpu()) {
        test_depthwise_layers();
        test_heads();
    }
    test_gathered_channels();
    test_benchmark();
    test_transposed_layer_planned_without_data();
    test_refusals();
    test_random_layers(LAYER_DEPTHWISE, "pass=weight", count);
    test_random_layers(LAYER_ANY, "pass=weight type=bf16 result_type=f32", count);
    return EXIT_SUCCESS;
}
