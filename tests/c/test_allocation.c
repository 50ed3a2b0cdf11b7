/* Makes each step of a call that needs memory fail in turn: the library's own allocations and, with "cuda",
 * the calls of the emulated driver, NVRTC and cuDNN. The call must say so or cope, work when it is repeated,
 * and leave nothing behind. The linker sends the allocator's functions here. */
#include <dlfcn.h>
#include <errno.h>
#include <math.h>

#include "../emulator/ledger.h"
#include "support/check.h"
#include "support/device.h"
#include "support/process.h"
#include "support/trial.h"

/* ---- The allocator ---- */

/* Anything larger is a kernel's machine code, whose loss costs a compile. */
enum { LARGEST_PLAN = 12 << 10 };

static long steps, doomed = -1, blocks;
static size_t largest_doomed = SIZE_MAX;

static bool runs_out(void) { return steps++ == doomed; }
static bool refuses(size_t size) { return size <= largest_doomed && runs_out(); }

static void *counted(void *block) {
    blocks += block != NULL;
    return block;
}

void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
int __real_posix_memalign(void **memory, size_t alignment, size_t size);
void __real_free(void *block);

void *__wrap_malloc(size_t size) { return refuses(size) ? NULL : counted(__real_malloc(size)); }

void *__wrap_calloc(size_t count, size_t size) {
    return refuses(count * size) ? NULL : counted(__real_calloc(count, size));
}

int __wrap_posix_memalign(void **memory, size_t alignment, size_t size) {
    const int result = runs_out() ? ENOMEM : __real_posix_memalign(memory, alignment, size);
    blocks += result == 0;
    return result;
}

void __wrap_free(void *block) {
    blocks -= block != NULL;
    __real_free(block);
}

/* ---- Calls ---- */

typedef struct scene {
    const char *line;
    cg_engine engine;
    const char *kernel; /* that must serve it */
    bool cold;          /* the disk cache is out of reach, until the call is repeated */
    bool together;      /* it is first planned with its bias gradient */
} scene;

#define LAYER "n=3 c=16 k=16 size=12x16 taps=3 pad=1 "
#define BIAS "pass=bias type=f32 n=2 c=1 k=3 size=5 "

/* A line that materializes stands for the batch norm of its input. */
#define NORM "pass=materialize threads=2 n=8 c=1 size=64x128"

static const scene cpu_scenes[] = {
    {LAYER "pass=forward bias=1", CG_ENGINE_CPU, "cpu_"},
    {LAYER "pass=input stride=2 layout=last slice_bytes=7000", CG_ENGINE_CPU, "slices"},
    {LAYER "pass=weight type=bf16 dy.channels=quarter x.scale=channel slice_bytes=7000", CG_ENGINE_CPU,
     "slices"},
    {LAYER "pass=weight groups=16 benchmark=1", CG_ENGINE_CPU, "cpu_"},
    {LAYER "pass=norms", CG_ENGINE_CPU, "staged"},
    {LAYER "pass=bias", CG_ENGINE_CPU, "cpu_bias"},
    {NORM, CG_ENGINE_CPU},
    {NULL},
};

static const scene gpu_scenes[] = {
    {BIAS, CG_ENGINE_CUDA, "bias", .cold = true},
    {BIAS "benchmark=1", CG_ENGINE_CUDA, ""},
    {LAYER "pass=forward type=bf16", CG_ENGINE_CUDA, "dense-image"},
    {LAYER "pass=weight type=bf16 dy.channels=quarter", CG_ENGINE_CUDA, "dense-weight"},
    {LAYER "pass=weight groups=16 n=1", CG_ENGINE_CUDA, "depthwise", .together = true},
    {"pass=norms type=f64 n=2 c=2 k=2 size=9 taps=3", CG_ENGINE_CUDA, "direct"},
    {LAYER "pass=forward", CG_ENGINE_CUDNN, "cudnn"},
    {NORM, CG_ENGINE_CUDA},
    {NULL},
};

static cg_status plan_together(cg_conv weight) {
    weight.result.data = NULL;
    cg_conv bias = weight;
    bias.pass = CG_GRAD_BIAS;
    CHECK_OK(cg_conv_result(&bias, &bias.result));
    cg_plan *plans[2];
    const cg_status status = cg_plans_create(2, (const cg_conv *const[]){&weight, &bias}, NULL, plans);
    CHECK(plans[0] == plans[1] || steps > doomed); /* after a failure they may go apart */
    for (int i = 0; i < 2; i++)
        cg_plan_destroy(plans[i]);
    return status;
}

static cg_status run(call *c, const scene *s) {
    const cg_status planned = s->together ? plan_together(c->conv) : CG_OK;
    if (planned != CG_OK)
        return planned;
    if (c->t.pass != PASS_MATERIALIZE)
        return cg_conv_run(&c->conv, NULL);
    cg_norm norm = CG_NORM_INIT;
    norm.input = c->conv.input;
    norm.result = c->conv.result;
    norm.threads = c->conv.threads;
    norm.training = true;
    return cg_norm_run(&norm, NULL);
}

static void check_normalised(array *result) {
    CHECK(array_fetch(result));
    double squares = 0;
    for (int64_t i = 0; i < result->count; i++)
        squares += result->values[i] * result->values[i];
    CHECK(fabs(squares / (double)result->count - 1) < 1e-3);
}

/* Also that a plan runs without allocating. The emulated cuDNN computes nothing that could be judged. */
static void check_convolution(call *c, const scene *s) {
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&c->conv, NULL, &plan));
    if (!strstr(cg_plan_kernel(plan), s->kernel))
        DIE("%s: served by %s", s->line, cg_plan_kernel(plan));
    CHECK(s->engine == CG_ENGINE_CUDNN || trial_judge(c, plan).verdict == PASSED);
    void *workspace = device_allocate(cg_plan_workspace(plan));
    steps = 0;
    CHECK_OK(cg_plan_run(plan, &c->conv, workspace, cg_plan_workspace(plan), NULL));
    CHECK(steps == 0);
    device_free(workspace);
    cg_plan_destroy(plan);
}

/* ---- Failures ---- */

enum { SURVIVED = 0, NOT_REACHED = 2 };

typedef struct attempt {
    const scene *scene;
    long step;
} attempt;

static emulator_ledger no_gpu, *books = &no_gpu;

static cg_status run_failing(call *c, const attempt *a) {
    static char cache[FILENAME_MAX];
    if (a->scene->cold) {
        const char *usual = getenv("CONVGRAD_CACHE_DIR");
        CHECK(usual);
        snprintf(cache, sizeof cache, "%s", usual);
        CHECK(setenv("CONVGRAD_CACHE_DIR", "/dev/null", 1) == 0);
    }
    largest_doomed = strncmp(a->scene->line, BIAS, strlen(BIAS)) == 0 ? SIZE_MAX : LARGEST_PLAN;
    books->runs_out = runs_out;
    steps = 0;
    doomed = a->step;
    const cg_status status = run(c, a->scene);
    doomed = -1;
    books->runs_out = NULL;
    CHECK(!a->scene->cold || setenv("CONVGRAD_CACHE_DIR", cache, 1) == 0);
    return status;
}

static int try_failure(const void *argument) {
    const attempt *a = argument;
    const scene *s = a->scene;
    if (s->engine != CG_ENGINE_CPU) {
        device_use_cuda();
        books = dlsym(dlopen(getenv("CONVGRAD_CUDA_DRIVER"), RTLD_NOW), "ledger");
        CHECK(books);
    }
    process_flood_plans();
    call *c = call_from(s->line);
    const long blocks_before = blocks;
    c->conv.engine = s->engine;
    CHECK_OK(cg_override("slice_bytes", c->t.slice_bytes ? "7000" : NULL));

    const cg_status status = run_failing(c, a);
    /* From its first kernel on, a cold call is like any other. */
    const bool reached = steps > a->step && !(s->cold && books->kernels > 0);
    if (status != CG_OK) {
        const bool explained = strstr(cg_last_error(), "memory") || strstr(cg_last_error(), "allocate");
        if (steps <= a->step || status != CG_OUT_OF_MEMORY || !explained)
            DIE("%s: step %ld gives status %d: %s", s->line, a->step, status, cg_last_error());
        CHECK(books->launches > 0 || buffer_is_intact(&c->result.storage, 0, c->result.storage.bytes));
        CHECK_OK(run(c, s));
    }
    if (s->kernel)
        check_convolution(c, s);
    else
        check_normalised(&c->result);

    CHECK_OK(cg_override("slice_bytes", NULL));
    process_flood_plans();
    if (blocks - blocks_before != books->kernels || books->held != 0) /* a kernel keeps one block for good */
        DIE("%s: step %ld leaves %ld blocks, %d kernels and %d foreign objects", s->line, a->step,
            blocks - blocks_before, books->kernels, books->held);
    call_destroy(c);
    return reached ? SURVIVED : NOT_REACHED;
}

int main(int argc, char **argv) {
    const bool gpu = argc > 1 && strcmp(argv[1], "cuda") == 0;
    for (const scene *s = gpu ? gpu_scenes : cpu_scenes; s->line; s++) {
        /* A GPU's libraries and kernels are loaded once in a process. A child's CPU has one thread. */
        attempt a = {s, 0};
        int outcome = SURVIVED;
        for (; (outcome = gpu ? process_run(try_failure, &a) : try_failure(&a)) == SURVIVED; a.step++)
            continue;
        printf("%3ld steps: %s\n", a.step, s->line);
        CHECK(outcome == NOT_REACHED && a.step > 0);
    }
    return EXIT_SUCCESS;
}
