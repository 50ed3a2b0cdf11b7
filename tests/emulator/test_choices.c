/* The planner's default engine, on layers where both the own kernels and cuDNN could serve. */
#include "../c/support/check.h"
#include "../c/support/device.h"
#include "../c/support/trial.h"

#include <stdio.h>

static const struct {
    const char *passes, *layer;
    cg_engine faster;
} choices[] = {
    {"forward input weight", "type=f32 tf32=1 n=4 c=64 k=64 size=64000 taps=1024 pad=512", CG_ENGINE_CUDA},
    {"forward input weight", "type=bf16 n=128 c=512 k=512 size=7x7 taps=3 pad=1", CG_ENGINE_CUDNN},

    /* Few channels slow cuDNN where they are written, but not where they are summed over. */
    {"forward", "type=bf16 n=128 c=64 k=64 size=56x56 taps=3 pad=1 layout=last", CG_ENGINE_CUDA},
    {"forward", "type=bf16 n=32 c=64 k=128 size=128x128 taps=4 pad=1 stride=2 layout=last", CG_ENGINE_CUDNN},

    /* Its best depthwise kernel is for float16 alone. */
    {"weight", "type=f16 n=128 c=144 k=144 groups=144 size=56x56 taps=3 pad=1 layout=last", CG_ENGINE_CUDNN},
    {"weight", "type=bf16 n=128 c=144 k=144 groups=144 size=56x56 taps=3 pad=1 layout=last", CG_ENGINE_CUDA},
};

static cg_engine engine_of(cg_conv conv, cg_engine asked) {
    conv.engine = asked;
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&conv, NULL, &plan));
    const cg_engine engine = cg_plan_engine(plan);
    cg_plan_destroy(plan);
    return engine;
}

static void check_choice(const char *pass, const char *layer, cg_engine faster) {
    char line[128];
    (void)snprintf(line, sizeof line, "pass=%s %s", pass, layer);
    call *c = call_from(line);
    const cg_engine slower = faster == CG_ENGINE_CUDA ? CG_ENGINE_CUDNN : CG_ENGINE_CUDA;
    CHECK(engine_of(c->conv, slower) == slower);
    if (engine_of(c->conv, CG_ENGINE_ANY) != faster)
        DIE("%s: not planned for %s", line, cg_engine_name(faster));
    call_destroy(c);
}

int main(void) {
    static const char *const passes[] = {"forward", "input", "weight"};
    device_use_cuda();
    for (size_t i = 0; i < COUNT_OF(choices); i++)
        for (size_t k = 0; k < COUNT_OF(passes); k++)
            if (strstr(choices[i].passes, passes[k]))
                check_choice(passes[k], choices[i].layer, choices[i].faster);
    return EXIT_SUCCESS;
}
