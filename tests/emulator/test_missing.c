/* A machine whose driver, NVRTC or cuDNN is missing or no good. Each is a process of its own, in which a
 * large call is planned twice: it is refused with the remedy, or served, with advice if that is much slower.
 */
#include "../c/support/check.h"
#include "../c/support/process.h"
#include "../c/support/trial.h"

#define NO_DRIVER "CONVGRAD_CUDA_DRIVER=/no/such/file"
#define NO_NVRTC "CONVGRAD_NVRTC=/no/such/file"
#define NO_CUDNN "CONVGRAD_CUDNN=/no/such/file"
#define BAD_CUDNN "CONVGRAD_EMULATED_CUDNN=91002"
#define TURING "CONVGRAD_EMULATED_ARCH=75"
#define CUDNN "cudnn engine 0"

typedef struct layer {
    cg_dtype dtype;
    int64_t batch, channels, depth, side, taps, groups;
} layer;

static const layer dense = {CG_FLOAT64, 32, 64, 1, 56, 3, 1}, tiny = {CG_FLOAT64, 1, 64, 1, 8, 3, 1},
                   volume = {CG_FLOAT16, 2, 64, 32, 56, 3, 1},
                   depthwise = {CG_FLOAT32, 256, 64, 1, 56, 7, 64},
                   small_planes = {CG_BFLOAT16, 128, 512, 1, 7, 3, 1};

typedef struct machine {
    char *settings[2];
    const layer *layer;
    cg_engine engine;
    const char *kernel; /* NULL if the call is refused */
    cg_fallback fallback;
    const char *words; /* of the refusal or the advice */
} machine;

static const machine machines[] = {
    {{NULL}, &dense, .kernel = CUDNN},
    {{NO_DRIVER},
     &dense,
     .words = "CONVGRAD_CUDA_DRIVER names a copy of the CUDA driver that cannot be loaded"},
    {{"CONVGRAD_CUDA_DRIVER=libm.so.6"}, &dense, .words = "lacks cuInit: install an NVIDIA driver"},
    {{NO_NVRTC, NO_CUDNN}, &dense, .words = "NVRTC that cannot be loaded"},
    {{NO_NVRTC}, &dense, CG_ENGINE_CUDA, .words = "NVRTC that cannot be loaded"},
    {{"CONVGRAD_EMULATED_ARCH=70"},
     &dense,
     CG_ENGINE_CUDA,
     .words = "cannot compile for compute capability 7.0"},
    {{NO_NVRTC}, &dense, .kernel = CUDNN},
    {{"CONVGRAD_EMULATED_ARCH=80"}, &small_planes, .kernel = CUDNN ", staged"}, /* in channels-last */
    {{NO_NVRTC}, &small_planes, .kernel = CUDNN},
    {{NO_NVRTC}, &depthwise, CG_ENGINE_ANY, CUDNN, CG_FALLBACK_NO_NVRTC, "NVRTC that cannot be loaded"},
    {{NO_NVRTC}, &depthwise, CG_ENGINE_CUDNN, CUDNN},
    {{NO_CUDNN}, &dense, CG_ENGINE_CUDNN, .words = "cuDNN 9 that cannot be loaded"},
    {{NO_CUDNN}, &dense, CG_ENGINE_ANY, "direct", CG_FALLBACK_NO_CUDNN, "cuDNN 9 that cannot be loaded"},
    {{"CONVGRAD_CUDNN=libm.so.6"},
     &dense,
     CG_ENGINE_ANY,
     "direct",
     CG_FALLBACK_NO_CUDNN,
     "install nvidia-cudnn"},
    {{"CONVGRAD_EMULATED_CUDNN=0"}, &dense, CG_ENGINE_ANY, "direct", CG_FALLBACK_NO_CUDNN, "failed to start"},
    {{NO_CUDNN}, &dense, CG_ENGINE_CUDA, "direct"},
    {{NO_CUDNN}, &tiny, .kernel = "direct"},
    {{TURING}, &volume, .kernel = CUDNN},
    {{TURING, BAD_CUDNN}, &volume, .kernel = CUDNN ", staged"}, /* as float32 */
    {{TURING, BAD_CUDNN}, &dense, .kernel = CUDNN},
};

static cg_conv conv_of(const layer *l) {
    const int64_t image[] = {l->batch, l->channels, l->depth, l->side, l->side};
    const int64_t filter[] = {l->channels, l->channels / l->groups, l->depth > 1 ? l->taps : 1, l->taps,
                              l->taps};
    cg_conv conv = CG_CONV_INIT;
    conv.pass = CG_GRAD_WEIGHT;
    conv.same_padding = true;
    conv.groups = l->groups;
    conv.input = cg_dense_tensor(NULL, l->dtype, COUNT_OF(image), image);
    conv.weight = cg_dense_tensor(NULL, l->dtype, COUNT_OF(filter), filter);
    conv.input.device.kind = conv.weight.device.kind = CG_DEVICE_CUDA;
    conv.grad_output = conv.input;
    conv.result = conv.weight;
    return conv;
}

static bool plans_as_expected(const machine *m) {
    cg_conv conv = conv_of(m->layer);
    conv.engine = m->engine;
    cg_plan *plan = NULL;
    const cg_status status = cg_plan_create(&conv, NULL, &plan);
    const char *words = cg_last_error();
    const cg_fallback fallback = cg_plan_fallback(plan, plan ? &words : NULL);
    printf("%s: %s\n", plan ? cg_plan_kernel(plan) : "refused", words);
    const bool served = plan && m->kernel && strcmp(cg_plan_kernel(plan), m->kernel) == 0;
    const bool explained = m->words ? strstr(words, m->words) != NULL : words[0] == '\0';
    cg_plan_destroy(plan);
    return (m->kernel ? served : status == CG_UNSUPPORTED) && fallback == m->fallback && explained;
}

static int try_machine(const void *argument) {
    const machine *m = argument;
    for (size_t i = 0; i < COUNT_OF(m->settings) && m->settings[i]; i++)
        CHECK(putenv(m->settings[i]) == 0);
    for (int i = 0; i < 2; i++)
        CHECK(plans_as_expected(m));
    test_case on_cpu = default_case;
    case_read(&on_cpu, "pass=weight size=9 taps=3");
    case_settle(&on_cpu);
    CHECK(trial_run(&on_cpu, CG_ENGINE_ANY).verdict == PASSED);
    return EXIT_SUCCESS;
}

int main(void) {
    int failures = 0;
    for (size_t i = 0; i < COUNT_OF(machines); i++) {
        if (process_run(try_machine, &machines[i]) != EXIT_SUCCESS) {
            printf("machine %zu FAILED\n", i);
            failures++;
        }
    }
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
