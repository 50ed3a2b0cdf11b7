/* The planner's default engine, on layers where both the own kernels and cuDNN could serve. */
#include "../c/support/check.h"
#include "../c/support/device.h"
#include "../c/support/trial.h"

#include <stdio.h>

typedef struct layer {
    const char *line;
    cg_engine faster, slower;
} layer;

static const layer layers[] = {
    {"type=f32 tf32=1 n=4 c=64 k=64 size=64000 taps=1024 pad=512", CG_ENGINE_CUDA, CG_ENGINE_CUDNN},
    {"type=bf16 n=128 c=512 k=512 size=7x7 taps=3 pad=1", CG_ENGINE_CUDNN, CG_ENGINE_CUDA},
};

static cg_engine engine_of(cg_conv conv, cg_engine asked) {
    conv.engine = asked;
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&conv, NULL, &plan));
    const cg_engine engine = cg_plan_engine(plan);
    cg_plan_destroy(plan);
    return engine;
}

static void check_choice(const layer *l, const char *pass) {
    char line[128];
    (void)snprintf(line, sizeof line, "pass=%s %s", pass, l->line);
    call *c = call_from(line);
    CHECK(engine_of(c->conv, l->slower) == l->slower);
    CHECK(engine_of(c->conv, CG_ENGINE_ANY) == l->faster);
    call_destroy(c);
}

int main(void) {
    static const char *const passes[] = {"forward", "input", "weight"};
    device_use_cuda();
    for (size_t i = 0; i < COUNT_OF(layers); i++)
        for (size_t k = 0; k < COUNT_OF(passes); k++)
            check_choice(&layers[i], passes[k]);
    return EXIT_SUCCESS;
}
