/* The planner's default choices on large layers: between the own kernels and cuDNN, and among tilings. */
#include "../c/support/check.h"
#include "../c/support/device.h"
#include "../c/support/trial.h"

#include <stdio.h>

#define BF16_LAST "type=bf16 layout=last "
#define DEPTHWISE "layout=last c=144 k=144 groups=144 size=56x56 taps=3 pad=1 "
#define PRUNED_SEQUENCE BF16_LAST "c=512 k=512 taps=3 dy.channels=quarter "

typedef struct choice {
    const char *passes, *layer;
    int batch;
    const char *kernel; /* a part of its name, or after a '!' what is no part of it */
} choice;

static const choice choices[] = {
    {"forward input weight", "type=f32 tf32=1 c=64 k=64 size=64000 taps=1024 pad=512", 4, "dense"},
    {"forward input weight", "type=bf16 c=512 k=512 size=7x7 taps=3 pad=1", 128, "!dense"},

    /* Few channels slow cuDNN where they are written, but not where they are summed over. */
    {"forward input", BF16_LAST "c=64 k=64 size=56x56 taps=3 pad=1", 128, "!cudnn"},
    {"forward", BF16_LAST "c=64 k=256 size=56x56 taps=3 pad=1", 64, "!dense"},
    {"input", BF16_LAST "c=256 k=64 size=56x56 taps=3 pad=1", 64, "!dense"},

    {"forward input weight", BF16_LAST "c=256 k=256 groups=4 size=28x28 taps=1", 128, "!cudnn"},

    /* Causal video layers, where most depth taps meet no plane. Its 3D kernels are no matrix products. */
    {"input", "type=bf16 c=192 k=192 size=3x98x98 taps=3", 1, "dense"},
    {"input", BF16_LAST "c=384 k=384 size=3x50x50 taps=3", 1, "dense"},
    {"weight", "type=bf16 c=32 k=6 size=64x64x64 taps=1", 16, "dense"},

    /* It is slow on pixels that are shorter than a vector. */
    {"forward input weight", BF16_LAST "c=32 k=3 size=64x64x64 taps=1", 16, "head teams"},

    /* Its large tiles leave much of the card idle, and it splits their sums among few blocks. */
    {"forward input", BF16_LAST "c=384 k=384 size=20x20 taps=3 pad=1", 16, "gemm"},
    {"forward input", BF16_LAST "c=1280 k=1280 size=8x8 taps=3 pad=1", 2, "x 13 splits"},
    {"forward", BF16_LAST "c=384 k=32 size=3x26x26 taps=3", 1, "gemm"},

    /* Its sums are written channels-last and then transposed, and so not scattered. */
    {"weight", "type=bf16 c=384 k=384 size=4x50x50 taps=3", 1, "gemm"},
    {"weight", "type=bf16 result_type=f32 c=1280 k=1280 size=10x10 taps=3", 2, "!t1x1x3"},

    /* Its best depthwise kernel is for float16 without a stride. */
    {"weight", DEPTHWISE "type=f16", 512, "cudnn"},
    {"weight", DEPTHWISE "type=f16 stride=2", 512, "!cudnn"},
    {"weight", DEPTHWISE "type=bf16", 128, "!cudnn"},

    /* Narrower bundles would multiply fewer zeros, but read memory in short runs. */
    {"weight", BF16_LAST "c=128 k=128 groups=32 size=56x56 taps=3 pad=1", 128, "k32 c32"},

    /* The faster tiling, unless only the slower one's workspace is frugal. */
    {"weight", PRUNED_SEQUENCE "size=16000 stride=2", 16, "k128 c64"},
    {"weight", PRUNED_SEQUENCE "size=3000", 32, "k64 c64"},
};

/* The case has two samples, so that its data is small. Planning needs none. */
static cg_conv with_batch(cg_conv conv, int batch) {
    cg_tensor *const tensors[] = {&conv.input, &conv.grad_output, &conv.result, &conv.weight};
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        tensors[i]->data = NULL;
    conv.input.shape[0] = conv.grad_output.shape[0] = batch;
    if (conv.pass != CG_GRAD_WEIGHT)
        conv.result.shape[0] = batch;
    return conv;
}

static void check_choice(const choice *expected, const char *pass) {
    char line[160];
    (void)snprintf(line, sizeof line, "pass=%s n=2 %s", pass, expected->layer);
    call *c = call_from(line);
    cg_conv conv = with_batch(c->conv, expected->batch);
    cg_plan *plan = NULL, *rival = NULL;
    CHECK_OK(cg_plan_create(&conv, NULL, &plan));
    const bool unwanted = expected->kernel[0] == '!';
    if ((strstr(cg_plan_kernel(plan), expected->kernel + unwanted) != NULL) == unwanted)
        DIE("%s: got \"%s\", not \"%s\"", line, cg_plan_kernel(plan), expected->kernel);

    conv.engine = cg_plan_engine(plan) == CG_ENGINE_CUDA ? CG_ENGINE_CUDNN : CG_ENGINE_CUDA;
    CHECK_OK(cg_plan_create(&conv, NULL, &rival));
    CHECK(cg_plan_engine(rival) == conv.engine); /* so there was a choice */
    cg_plan_destroy(rival);
    cg_plan_destroy(plan);
    call_destroy(c);
}

int main(void) {
    static const char *const passes[] = {"forward", "input", "weight"};
    device_use_cuda();
    for (size_t i = 0; i < COUNT_OF(choices); i++)
        for (size_t k = 0; k < COUNT_OF(passes); k++)
            if (strstr(choices[i].passes, passes[k]))
                check_choice(&choices[i], passes[k]);
    return EXIT_SUCCESS;
}
