/* Fails each of a call's allocations in turn, by standing in for the C library's allocator. */
#include <errno.h>

#include "support/check.h"
#include "support/trial.h"

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_memalign(size_t alignment, size_t size);

#define EXPORTED __attribute__((visibility("default")))

/* Volatile, as the compiler takes allocation to touch no variable. */
static volatile int allocations, doomed = -1;

static bool fails(void) { return allocations++ == doomed; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's names are reserved
EXPORTED void *malloc(size_t size) { return fails() ? NULL : __libc_malloc(size); }
EXPORTED void *calloc(size_t count, size_t size) { return fails() ? NULL : __libc_calloc(count, size); }
EXPORTED void *aligned_alloc(size_t alignment, size_t size) {
    return fails() ? NULL : __libc_memalign(alignment, size);
}

EXPORTED int posix_memalign(void **memory, size_t alignment, size_t size) {
    void *block = aligned_alloc(alignment, size);
    if (!block)
        return ENOMEM;
    *memory = block;
    return 0;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

/* One thread, as OpenMP's runtime ends the process when it has no memory. */
#define LAYER "threads=1 n=3 c=16 k=16 size=12x16 taps=3 pad=1 "

static const char *const lines[] = {
    LAYER "pass=forward bias=1",
    LAYER "pass=input stride=2 layout=last",
    LAYER "pass=weight type=bf16 dy.channels=quarter x.scale=channel",
    LAYER "pass=weight groups=16 benchmark=1",
    LAYER "pass=norms",
};

/* False once the call makes too few allocations to reach this one. */
static bool survives_failure_of(int allocation, const char *line) {
    static size_t calls;
    call *c = call_from(line);
    c->conv.workspace_limit += ++calls; /* so that no cached plan serves */
    allocations = 0;
    doomed = allocation;
    const cg_status status = cg_conv_run(&c->conv, NULL);
    const bool reached = allocations > allocation;
    doomed = -1;
    if (status != CG_OK) {
        const bool explained = strstr(cg_last_error(), "memory") || strstr(cg_last_error(), "allocate");
        if (!reached || status != CG_OUT_OF_MEMORY || !explained)
            DIE("%s: allocation %d gives status %d: %s", line, allocation, status, cg_last_error());
        CHECK(buffer_is_intact(&c->result.storage, 0, c->result.storage.bytes));
        CHECK_OK(cg_conv_run(&c->conv, NULL));
    }
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&c->conv, NULL, &plan));
    CHECK(trial_judge(c, plan).verdict == PASSED);
    cg_plan_destroy(plan);
    call_destroy(c);
    return reached;
}

static void check_run_allocates_nothing(const char *line) {
    call *c = call_from(line);
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&c->conv, NULL, &plan));
    void *workspace = allocate(cg_plan_workspace(plan), 1);
    allocations = 0;
    CHECK_OK(cg_plan_run(plan, &c->conv, workspace, cg_plan_workspace(plan), NULL));
    CHECK(allocations == 0);
    free(workspace);
    cg_plan_destroy(plan);
    call_destroy(c);
}

int main(void) {
    /* The loader allocates for the message at its first use, and cannot fail gently. */
    CHECK(cg_override(NULL, NULL) != CG_OK);
    for (int sliced = 0; sliced < 2; sliced++) {
        CHECK_OK(cg_override("slice_bytes", sliced ? "7000" : NULL));
        for (size_t i = 0; i < COUNT_OF(lines); i++) {
            check_run_allocates_nothing(lines[i]);
            int allocation = 0;
            while (survives_failure_of(allocation, lines[i]))
                allocation++;
            CHECK(allocation > 0);
        }
    }
    return EXIT_SUCCESS;
}
