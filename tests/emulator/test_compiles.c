/* Plans a spread of calls with the real NVRTC, for the emulated card. It shows that the kernels compile,
 * which the emulator cannot, as it replaces their PTX. */
#include "../c/support/call.h"
#include "../c/support/check.h"
#include "../c/support/device.h"
#include "../c/support/trial.h"

static const struct {
    const char *family; /* NULL for any */
    const char *call;
} spread[] = {
    /* The planner's own choice, on layers of real networks. */
    {NULL, "pass=weight type=f32 tf32=1 n=2 c=64 k=64 size=8x32x32 taps=3 pad=1"},
    {NULL, "pass=weight type=bf16 n=2 c=64 k=64 size=8x32x32 taps=3 pad=1"},
    {NULL, "pass=weight type=bf16 n=2 c=32 k=32 size=8x32x32 taps=3 pad=1 layout=last"},
    {NULL, "pass=weight type=f16 n=8 c=128 k=128 size=28x28 taps=3 pad=1 stride=2 layout=last"},
    {NULL, "pass=weight type=f16 n=8 c=24 k=40 size=27x29 taps=3 pad=1 dy.scale=channel dy.shift=channel"},
    {NULL, "pass=weight type=bf16 n=8 c=64 k=128 size=28x28 taps=3 pad=1 dy.channels=quarter layout=last"},
    {NULL, "pass=weight type=f32 tf32=1 n=8 c=64 k=64 size=28x28 taps=3 pad=1 per_sample=1"},
    {NULL, "pass=weight type=f32 tf32=1 n=8 c=3 k=64 size=64x64 taps=7 pad=3 stride=2"},
    {NULL, "pass=forward type=bf16 n=8 c=64 k=64 size=28x28 taps=3 pad=1 bias=1 layout=last"},
    {NULL, "pass=input type=f32 tf32=1 n=8 c=64 k=64 size=1000 taps=3 dilation=4"},
    {NULL, "pass=weight type=bf16 n=8 c=96 k=96 groups=96 size=28x28 taps=7 pad=3 layout=last"},
    {NULL, "pass=weight type=f32 n=8 c=32 k=64 groups=32 size=999 taps=4 dy.scale=sample dy.channels=mask"},
    {NULL, "pass=input type=f16 n=8 c=48 k=48 groups=48 size=56x56 taps=5 pad=2 stride=2"},
    {NULL, "pass=forward type=f32 c=32 k=32 groups=32 size=8x16x16 taps=3 pad=1 layout=last x.shift=channel"},
    {NULL, "pass=input type=bf16 n=32 c=64 k=64 groups=64 size=28x28 taps=13 pad=6"},
    {"dense-image", "pass=forward type=bf16 n=2 c=16 k=16 size=64x64x64 taps=3 pad=1"},
    {NULL, "pass=norms type=bf16 n=8 c=32 k=32 size=28x28 taps=3 pad=1"},

    {NULL, "pass=weight type=f32 n=8 c=32 k=32 size=28x28 taps=3 pad=1"},
    {NULL, "pass=forward type=f32 n=8 c=32 k=32 size=28x28 taps=3 pad=1"},
    {NULL, "pass=weight type=bf16 n=8 c=256 k=256 size=14x14 taps=3 pad=1 dy.channels=quarter layout=last"},

    {NULL, "pass=forward type=f32 tf32=1 n=64 c=3 k=32 size=299x299 taps=3 stride=2"}, /* odd rows */
    {NULL, "pass=input type=bf16 n=8 c=3 k=32 size=224x224 taps=3 stride=2 pad=1 layout=last"},

    {NULL, "pass=forward n=2 c=16 k=16 size=16x16 x.channels=nothing bias=1"}, /* a mere copy */

    {"gemm", "pass=forward type=f32 tf32=1 n=32 c=256 k=512 size=14x14 taps=1 bias=1"},
    {"gemm", "pass=input type=bf16 n=32 c=256 k=256 size=14x14 taps=3 pad=1 layout=last"},
    {"gemm", "pass=weight type=bf16 n=32 c=256 k=512 size=14x14 taps=1 layout=last"},
    {"gemm", "pass=input type=bf16 n=32 c=256 k=512 size=28x28 taps=1 stride=2 layout=last dy.scale=channel"},
    {"gemm", "pass=weight type=bf16 n=32 c=728 k=728 size=14x14 taps=1 layout=last"},

    {"head",
     "pass=forward type=bf16 c=32 k=3 size=64x64 taps=1 bias=1 layout=last x.scale=channel x.activation=1"},
    {"head", "pass=input type=f32 c=16 k=2 size=64x64 taps=1 layout=last"},
    {"head",
     "pass=weight type=f16 c=64 k=4 size=64x64 taps=1 x.scale=channel x.shift=channel x.activation=2"},

    {"depthwise-sliding",
     "pass=forward type=bf16 n=64 c=246 k=246 groups=246 size=28x28 taps=3 pad=1 layout=last"},
    {"depthwise-sliding",
     "pass=weight type=f16 n=64 c=96 k=96 groups=96 size=28x28 taps=3 pad=1 stride=2 layout=last"},

    {"depthwise-planes", "pass=forward type=f32 n=64 c=480 k=480 groups=480 size=14x14 taps=3 pad=1 bias=1"},
    {"depthwise-planes", "pass=weight type=bf16 n=64 c=512 k=512 groups=512 size=7x7 taps=5 pad=2"},

    {"direct", "pass=forward type=f64 c=8 k=8 size=9x9 taps=3 bias=1 x.scale=full x.window=stepped"},
    {"direct", "pass=input type=f16 c=8 k=8 groups=8 size=9x9 taps=3 stride=2"},
    {"direct", "pass=weight type=bf16 n=4 c=8 k=8 size=99x99 taps=3 dy.channels=int64 compact=1"},
    {"direct", "pass=norms type=f32 n=4 c=8 k=8 size=9x9 taps=3 limit=0"},

    {"gram", "pass=norms type=bf16 n=8 c=256 k=256 size=8x8 taps=3 pad=1"},

    {"bias", "pass=bias type=bf16 n=8 c=1 k=64 size=32x32 layout=last dy.scale=sample"},
    {"bias", "pass=bias type=f64 n=8 c=1 k=5 size=7x7 per_sample=1 dy.channels=mask"},
};

/* A backward pass with edits, and a forward pass. */
static void compile_norm(void) {
    cg_edits edits = CG_EDITS_INIT;
    edits.scale.number = 2;
    edits.channels.slice = (cg_slice){0, 8, 2};
    cg_norm norm = CG_NORM_INIT;
    norm.pass = CG_NORM_BACKWARD;
    norm.training = true;
    norm.input = cg_dense_tensor(NULL, CG_BFLOAT16, 2, (int64_t[]){100000, 64});
    norm.mean = cg_dense_tensor(NULL, CG_FLOAT32, 1, (int64_t[]){64});
    norm.input.device = norm.mean.device = device_in_use();
    norm.grad_output = norm.result = norm.input;
    norm.invstd = norm.mean;
    norm.grad_output_edits = &edits;
    cg_norm_plan plan;
    CHECK_OK(cg_norm_prepare(&norm, &plan));
    CHECK(plan.engine == CG_ENGINE_CUDA && plan.workspace > 0);

    cg_norm forward = CG_NORM_INIT;
    forward.training = true;
    forward.input = forward.result = norm.input;
    CHECK_OK(cg_norm_prepare(&forward, &plan));
}

/* With an activation, by sets and by tiles. */
static void compile_group_norm(void) {
    for (int backward = 0; backward < 2; backward++) {
        cg_norm norm = CG_NORM_INIT;
        norm.pass = backward ? CG_NORM_BACKWARD : CG_NORM_FORWARD;
        norm.groups = 32;
        norm.activation = CG_SILU;
        norm.input = cg_dense_tensor(NULL, CG_BFLOAT16, 3, (int64_t[]){8, 256, 4096});
        norm.mean = cg_dense_tensor(NULL, CG_FLOAT32, 2, (int64_t[]){8, 32});
        norm.weight = cg_dense_tensor(NULL, CG_FLOAT32, 1, (int64_t[]){256});
        norm.input.device = norm.mean.device = norm.weight.device = device_in_use();
        norm.invstd = norm.mean;
        norm.grad_weight = norm.weight;
        for (int last = 0; last < 2; last++) {
            norm.input.strides[1] = last ? 1 : 4096;
            norm.input.strides[2] = last ? 256 : 1;
            norm.grad_output = norm.result = norm.input;
            cg_norm_plan plan;
            CHECK_OK(cg_norm_prepare(&norm, &plan));
            CHECK(strstr(plan.kernel, last ? "columns" : "sets"));
        }
    }
}

/* The first `count` gradients of a layer. Returns whether they share a kernel of their own. */
static bool compile_together(const char *kernel, int count, const char *layer) {
    call *c = call_from(layer);
    CHECK_OK(cg_override("kernel", kernel));
    c->conv.engine = CG_ENGINE_CUDA;
    cg_conv input = c->conv, bias = c->conv;
    input.pass = CG_GRAD_INPUT;
    bias.pass = CG_GRAD_BIAS;
    input.weight = c->conv.result;
    c->conv.result.data = NULL;
    CHECK_OK(cg_conv_result(&input, &input.result));
    CHECK_OK(cg_conv_result(&bias, &bias.result));
    cg_plan *plans[CG_MAX_TOGETHER];
    CHECK_OK(cg_plans_create(count, (const cg_conv *[]){&input, &c->conv, &bias}, NULL, plans));
    const bool shared =
        strstr(cg_plan_kernel(plans[1]), "with grad_input") || strstr(cg_plan_kernel(plans[1]), "direct");
    CHECK_OK(cg_override("kernel", NULL));
    for (int i = 0; i < count; i++)
        cg_plan_destroy(plans[i]);
    call_destroy(c);
    return shared;
}

/* A convolution with the batch norm that reads its result. A pointwise input gradient has all the late steps.
 * cuDNN applies none, and leaves them to sweeps. */
static void compile_late(const char *kernel, const char *pass, int groups) {
    char line[KERNEL_NAME_BYTES];
    snprintf(line, sizeof line, "pass=%s type=bf16 n=32 c=128 k=128 groups=%d size=28x28 taps=%d layout=last",
             pass, groups, groups > 1 ? 3 : 1);
    call *c = call_from(line);
    CHECK_OK(cg_override("kernel", kernel));
    c->conv.result.data = NULL;
    cg_norm norm = CG_NORM_INIT;
    norm.training = true;
    norm.input = norm.result = c->conv.result;
    if (c->conv.pass == CG_GRAD_INPUT) {
        if (groups == 1)
            c->conv.residual = c->conv.relu_output = c->conv.result;
        norm.pass = CG_NORM_BACKWARD;
        norm.activation = groups == 1 ? CG_NO_ACTIVATION : CG_SILU;
        norm.grad_output = c->conv.result;
        norm.mean = cg_dense_tensor(NULL, CG_FLOAT32, 1, (int64_t[]){128});
        norm.mean.device = device_in_use();
        norm.invstd = norm.mean;
    }
    cg_plan *plan = NULL;
    cg_norm_plan whole;
    CHECK_OK(cg_conv_norm_prepare(NULL, 1, (const cg_conv *[]){&c->conv}, &norm, NULL, &plan, &whole));
    CHECK(!strstr(cg_plan_kernel(plan), "the norm's sums") == (strcmp(kernel, "cudnn") == 0));
    CHECK_OK(cg_override("kernel", NULL));
    cg_plan_destroy(plan);
    call_destroy(c);
}

/* Both gradients of a pointwise layer, and the input's alone, whose load applies a norm's backward map. */
static void compile_mapped(void) {
    call *c = call_from("pass=weight type=bf16 n=32 c=64 k=256 size=56x56 taps=1 layout=last");
    cg_conv input = c->conv;
    input.pass = CG_GRAD_INPUT;
    input.weight = c->conv.result;
    c->conv.result.data = NULL;
    CHECK_OK(cg_conv_result(&input, &input.result));
    cg_norm norm = CG_NORM_INIT;
    norm.pass = CG_NORM_BACKWARD_APPLY;
    norm.activation = CG_RELU;
    norm.input = norm.grad_output = norm.result = c->conv.grad_output;
    norm.input.data = norm.grad_output.data = NULL;
    norm.mean = cg_dense_tensor(NULL, CG_FLOAT32, 1, (int64_t[]){256});
    norm.mean.device = device_in_use();
    norm.invstd = norm.grad_weight = norm.grad_bias = norm.mean;
    CHECK_OK(cg_override("kernel", "gemm"));
    for (int count = 1; count <= 2; count++) {
        cg_plan *plans[2] = {0};
        cg_norm_plan whole;
        CHECK_OK(cg_conv_norm_prepare(&norm, count, (const cg_conv *[]){&input, &c->conv}, NULL, NULL, plans,
                                      &whole));
        CHECK(strstr(cg_plan_kernel(plans[0]), "the norm's map"));
        cg_plan_destroy(plans[0]);
        cg_plan_destroy(plans[1]);
    }
    CHECK_OK(cg_override("kernel", NULL));
    call_destroy(c);
}

/* No plan of this engine holds the copy between layouts. It is compiled, and the emulator refuses its launch.
 */
static void compile_transpose(void) {
    call *c = call_from("pass=materialize type=bf16 n=2 c=64 size=7x7 x_layout=first y_layout=last");
    CHECK(cg_materialize(&c->conv.input, NULL, true, &c->conv.result, NULL) != CG_OK);
    CHECK(strstr(cg_last_error(), "kernel transpose: ") && strstr(cg_last_error(), "launching"));
    call_destroy(c);
}

/* cuDNN has no way to leave out what is not chosen, so its results are recomputed. */
static void compile_recompute(void) {
    static const char *const calls[] = {"pass=input dy.channels=mask", "pass=weight x.samples=mask"};
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        char line[KERNEL_NAME_BYTES];
        snprintf(line, sizeof line, "type=f64 c=8 k=8 size=9x9 taps=3 %s", calls[i]);
        call *c = call_from(line);
        c->conv.engine = CG_ENGINE_CUDNN;
        cg_plan *plan = NULL;
        CHECK_OK(cg_plan_create(&c->conv, NULL, &plan));
        cg_plan_destroy(plan);
        call_destroy(c);
    }
}

/* The copy that stages such an operand, and the last resort. */
static void compile_nonlinear(void) {
    call *c = call_from("pass=weight type=bf16 n=8 c=8 k=8 size=16x16 taps=3 layout=last");
    cg_edits edits = CG_EDITS_INIT;
    edits.threshold.number = 1;
    edits.grid = CG_GRID_INT8;
    edits.stochastic = true;
    c->conv.grad_output_edits = &edits;
    for (int direct = 0; direct < 2; direct++) {
        cg_plan *plan = NULL;
        CHECK_OK(cg_override("kernel", direct ? "direct" : "cudnn"));
        CHECK_OK(cg_plan_create(&c->conv, NULL, &plan));
        cg_plan_destroy(plan);
    }
    CHECK_OK(cg_override("kernel", "cudnn"));
    edits.step.tensor = c->conv.grad_output; /* not the same for all elements */
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&c->conv, NULL, &plan));
    cg_plan_destroy(plan);
    call_destroy(c);
}

/* The emulator refuses the launches, once they have compiled. */
static void compile_packing(void) {
    enum { COUNT = 64 * 8 };
    static _Alignas(16) char memory[COUNT * 2], room[COUNT];
    cg_tensor values,
        codes = cg_dense_tensor(room, CG_BOOL, 1, (int64_t[]){cg_packed_bytes(CG_PACKED_4, COUNT)});
    for (int64_t channels = 4; channels <= 8; channels *= 2) {
        values = cg_dense_tensor(memory, CG_BFLOAT16, 2, (int64_t[]){COUNT / channels, channels});
        values.device = codes.device = device_in_use();
        CHECK(cg_pack(&values, CG_PACKED_4, 0, NULL, &codes, NULL) != CG_OK &&
              strstr(cg_last_error(), "launching"));
    }
    static char bits[COUNT / 8];
    cg_saving saving = {CG_PACKED_4, .input = codes,
                        .mask = cg_dense_tensor(bits, CG_BOOL, 1, (int64_t[]){sizeof bits})};
    saving.mask.device = device_in_use();
    CHECK(cg_unpack_relu(&codes, CG_PACKED_4, &saving.mask, NULL, NULL, &values, NULL) != CG_OK &&
          strstr(cg_last_error(), "launching"));
    cg_norm norm = CG_NORM_INIT;
    cg_norm_plan plan;
    norm.training = true;
    norm.activation = CG_RELU;
    norm.input = cg_dense_tensor(NULL, CG_BFLOAT16, 2, (int64_t[]){64 * 64, 64});
    norm.input.device = device_in_use();
    norm.result = norm.input;
    saving.input.data = saving.mask.data = NULL;
    saving.input.shape[0] = cg_packed_bytes(CG_PACKED_4, 64L * 64 * 64);
    saving.mask.shape[0] = 64L * 64 * 8;
    norm.saving = &saving;
    CHECK_OK(cg_norm_prepare(&norm, &plan));
    cg_tensor packed = values;
    packed.data = room;
    cg_edits edits = CG_EDITS_INIT;
    edits.storage = CG_PACKED_4;
    CHECK(cg_materialize(&packed, &edits, true, &values, NULL) != CG_OK &&
          strstr(cg_last_error(), "launching"));
}

int main(void) {
    enum { AMPERE = 80, HOPPER = 90 };
    const char *named = getenv("CONVGRAD_EMULATED_ARCH");
    const size_t arch = named ? strtoul(named, NULL, 10) : HOPPER;
    device_use_cuda();
    CHECK_OK(cg_engine_probe(CG_ENGINE_CUDA, device_in_use()));
    compile_norm();
    compile_group_norm();
    CHECK(compile_together(NULL, 3, "pass=weight type=bf16 n=8 c=32 k=32 groups=32 size=28x28 taps=3 pad=1"));
    if (arch == HOPPER) {
        CHECK(!compile_together(
            "gemm", 2,
            "pass=weight type=bf16 n=32 c=64 k=512 size=56x56 taps=1 layout=last dy.channels=quarter"));
        CHECK(compile_together("gemm", 2,
                               "pass=weight type=bf16 n=32 c=64 k=128 size=56x56 taps=1 layout=last"));
        compile_late("gemm", "forward", 1);
        compile_late("gemm", "input", 1);
        compile_late("dense-image", "forward", 1);
        compile_late("dense-image", "input", 1);
        compile_mapped();
        compile_late("depthwise-sliding", "forward", 128);
        compile_late("depthwise-sliding", "input", 128);
    }
    compile_late("cudnn", "input", 1);
    compile_transpose();
    compile_recompute();
    compile_packing();
    compile_nonlinear();
    for (size_t i = 0; i < COUNT_OF(spread); i++) {
        const bool unserved =
            arch < AMPERE && spread[i].family &&
            (strcmp(spread[i].family, "gemm") == 0 || strcmp(spread[i].family, "dense-image") == 0);
        const bool optional = !spread[i].family && i % 2 != arch % 2;
        if (unserved || (optional && arch != HOPPER)) /* the other cards take turns, for time's sake */
            continue;
        test_case t = default_case;
        case_read(&t, spread[i].call);
        case_settle(&t);
        call *c = call_create(&t);
        c->conv.engine = CG_ENGINE_CUDA;
        CHECK_OK(cg_override("kernel", spread[i].family));
        cg_plan *plan = NULL;
        if (cg_plan_create(&c->conv, NULL, &plan) != CG_OK)
            DIE("%s: %s", spread[i].call, cg_last_error());
        printf("%s: %s\n", spread[i].call, cg_plan_kernel(plan));
        CHECK(!spread[i].family ||
              strncmp(cg_plan_kernel(plan), spread[i].family, strlen(spread[i].family)) == 0);
        cg_plan_destroy(plan);
        call_destroy(c);
    }
    return EXIT_SUCCESS;
}
