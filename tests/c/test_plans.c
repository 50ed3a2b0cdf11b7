/* Plans: reuse, mismatch, workspace, the cache, threads and fork. With the argument "cuda", on a GPU. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/check.h"
#include "support/device.h"
#include "support/process.h"
#include "support/trial.h"

#define LAYER "pass=weight n=3 c=16 k=16 size=12x16 taps=3 pad=1 "

enum { THREADS = 6, ROUNDS = 8, REPEATS = 5, FORK_SECONDS = 60 };

static cg_plan *plan_for(const char *line) {
    call *c = call_from(line);
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&c->conv, NULL, &plan));
    call_destroy(c);
    return plan;
}

static cg_status run(const cg_plan *plan, const call *c) {
    void *workspace = device_allocate(cg_plan_workspace(plan));
    const cg_status status = cg_plan_run(plan, &c->conv, workspace, cg_plan_workspace(plan), NULL);
    CHECK(device_wait());
    device_free(workspace);
    return status;
}

/* These two destroy the call. */
static void check_runs(const cg_plan *plan, call *c) {
    CHECK_OK(run(plan, c));
    CHECK(trial_judge(c, plan).verdict == PASSED);
    call_destroy(c);
}

static void check_refuses(const cg_plan *plan, call *c, const char *text) {
    CHECK(run(plan, c) == CG_INVALID_VALUE && strstr(cg_last_error(), text));
    CHECK(buffer_is_intact(&c->result.storage, 0, c->result.storage.bytes));
    call_destroy(c);
}

static void test_new_pointers(void) {
    cg_plan *plan = plan_for(LAYER);
    call *first = call_from(LAYER "seed=1"), *second = call_from(LAYER "seed=2 threads=3");
    check_runs(plan, first);
    check_runs(plan, second);
    cg_plan_destroy(plan);
}

static void test_planning_without_pointers(void) {
    call *c = call_from(LAYER "benchmark=1");
    cg_conv outline = c->conv;
    outline.input.data = outline.grad_output.data = NULL;
    CHECK_OK(cg_conv_result(&outline, &outline.result));
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&outline, NULL, &plan));
    CHECK(cg_plan_run(plan, &outline, NULL, 0, NULL) == CG_INVALID_VALUE && strstr(cg_last_error(), "NULL"));
    check_runs(plan, c);
    cg_plan_destroy(plan);
}

static void test_new_numbers(void) {
    static const char line[] = LAYER "dy.scale=number dy.shift=number";
    static const double pairs[][2] = {{2, -1}, {0, 3}, {1, 2}, {-2, 0}, {1, 0}};
    cg_plan *plan = plan_for(line);
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        call *c = call_from(line);
        c->grad_output.edits.scale.number = pairs[i][0];
        c->grad_output.edits.shift.number = pairs[i][1];
        check_runs(plan, c);
    }
    cg_plan_destroy(plan);
}

/* Indices are read by each run. */
static void test_new_choice(void) {
    call *first = call_from(LAYER "dy.channels=quarter seed=1"),
         *second = call_from(LAYER "dy.channels=quarter");
    const array *indices = &second->grad_output.axes[1].values;
    array *planned = &first->grad_output.axes[1].values;
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&first->conv, NULL, &plan));
    CHECK(memcmp(planned->values, indices->values, indices->count * sizeof(double)) != 0);
    for (int64_t i = 0; i < indices->count; i++)
        device_write((int64_t *)planned->tensor.data + i * planned->tensor.strides[0],
                     &(int64_t){(int64_t)indices->values[i]}, sizeof(int64_t));
    second->grad_output.edits.channels.values = planned->tensor;
    check_runs(plan, second);
    call_destroy(first);
    cg_plan_destroy(plan);
}

static void test_mismatch(void) {
    static const char *const others[] = {
        LAYER "n=2",          LAYER "pass=input",   LAYER "type=bf16",        LAYER "result_type=f64",
        LAYER "layout=last",  LAYER "accumulate=1", LAYER "before=2 after=0", LAYER "dy.scale=channel",
        LAYER "per_sample=1", LAYER "groups=2",     LAYER "dy.channels=mask", LAYER "dilation=2 pad=2"};
    cg_plan *plan = plan_for(LAYER);
    for (size_t i = 0; i < COUNT_OF(others); i++)
        check_refuses(plan, call_from(others[i]), "differs from the call");
    cg_plan_destroy(plan);
}

static void test_alignment(void) {
    cg_plan *aligned = plan_for(LAYER), *misaligned = plan_for(LAYER "layout=offset");
    check_refuses(aligned, call_from(LAYER "x_layout=offset"), "less aligned");
    check_runs(misaligned, call_from(LAYER));
    cg_plan_destroy(aligned);
    cg_plan_destroy(misaligned);
}

static void test_short_workspace(void) {
    /* Slices of a 16-bit gradient are summed in the workspace, whatever the kernel. */
    CHECK_OK(cg_override("slice_bytes", "7000"));
    call *c = call_from(LAYER "type=bf16");
    cg_plan *plan = plan_for(LAYER "type=bf16");
    CHECK_OK(cg_override("slice_bytes", NULL));
    const size_t bytes = cg_plan_workspace(plan);
    CHECK(bytes > 0);
    void *workspace = device_allocate(bytes - 1);
    CHECK(cg_plan_run(plan, &c->conv, workspace, bytes - 1, NULL) == CG_INVALID_VALUE);
    CHECK(strstr(cg_last_error(), "workspace has"));
    CHECK(cg_plan_run(plan, &c->conv, NULL, bytes, NULL) == CG_INVALID_VALUE);
    CHECK(buffer_is_intact(&c->result.storage, 0, c->result.storage.bytes));
    device_free(workspace);
    check_runs(plan, c);
    cg_plan_destroy(plan);
}

static void test_benchmark_leaves_the_result_alone(void) {
    call *c = call_from(LAYER "benchmark=1 accumulate=1");
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&c->conv, NULL, &plan));
    CHECK(buffer_is_intact(&c->result.storage, 0, c->result.storage.bytes));
    check_runs(plan, c);
    cg_plan_destroy(plan);
}

static void test_same_bits(void) {
    call *c = call_from(LAYER "real=1 deterministic=1 threads=3");
    for (int i = 0; i < REPEATS; i++) {
        CHECK_OK(cg_conv_run(&c->conv, NULL));
        CHECK(device_wait());
        CHECK(i == 0 ? array_fetch(&c->result)
                     : buffer_is_intact(&c->result.storage, 0, c->result.storage.bytes));
    }
    call_destroy(c);
}

static void test_eviction(void) {
    cg_plan *held = plan_for(LAYER), *cached = plan_for(LAYER);
    CHECK(cached == held);
    cg_plan_destroy(cached);
    process_flood_plans();
    cg_plan *fresh = plan_for(LAYER);
    CHECK(fresh != held && strcmp(cg_plan_kernel(fresh), cg_plan_kernel(held)) == 0);
    check_runs(held, call_from(LAYER));
    cg_plan_destroy(held);
    check_runs(fresh, call_from(LAYER));
    cg_plan_destroy(fresh);
}

static void *share_and_make_plans(void *shared) {
    static const char *const lines[] = {LAYER "pass=forward", LAYER "pass=input", LAYER "groups=16",
                                        LAYER "n=1"};
    device_enter();
    for (size_t round = 0; round < ROUNDS; round++) {
        const char *line = lines[round % COUNT_OF(lines)];
        check_runs(shared, call_from(LAYER));
        cg_plan *own = plan_for(line);
        check_runs(own, call_from(line));
        cg_plan_destroy(own);
    }
    return NULL;
}

static void test_threads(void) {
    cg_plan *shared = plan_for(LAYER);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, share_and_make_plans, shared) == 0);
    process_flood_plans();
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    cg_plan_destroy(shared);
}

/* Large enough to use threads, which a child does not inherit. */
static void test_fork(void) {
    static const char before[] = LAYER "n=8 size=32x32 threads=2", after[] = LAYER "n=9 size=32x32 threads=2";
    cg_plan *inherited = plan_for(before);
    check_runs(inherited, call_from(before));
    const pid_t child = fork();
    CHECK(child >= 0);
    alarm(FORK_SECONDS);
    cg_plan *own = plan_for(after);
    check_runs(inherited, call_from(before));
    check_runs(own, call_from(after));
    if (child == 0)
        _exit(EXIT_SUCCESS);
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    alarm(0);
    cg_plan_destroy(inherited);
    cg_plan_destroy(own);
}

int main(int argc, char **argv) {
    device_choose(argc, argv);
    test_new_pointers();
    test_planning_without_pointers();
    test_new_numbers();
    test_new_choice();
    test_mismatch();
    test_alignment();
    test_short_workspace();
    test_benchmark_leaves_the_result_alone();
    test_same_bits();
    test_eviction();
    test_threads();
    if (device_in_use().kind == CG_DEVICE_CPU) /* CUDA does not survive a fork */
        test_fork();
    return EXIT_SUCCESS;
}
