#include "process.h"

#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { MOST_SECONDS = 300, MORE_THAN_THE_CACHE_HOLDS = 600 };

int process_run(int (*step)(const void *argument), const void *argument) {
    CHECK(fflush(NULL) == 0);
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        alarm(MOST_SECONDS);
        const int outcome = step(argument);
        CHECK(fflush(NULL) == 0);
        _exit(outcome);
    }
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
    return WEXITSTATUS(status);
}

void process_flood_plans(void) {
    static size_t limit;
    cg_conv conv = CG_CONV_INIT;
    conv.pass = CG_GRAD_BIAS;
    conv.engine = CG_ENGINE_REFERENCE;
    conv.grad_output = cg_dense_tensor(NULL, CG_FLOAT32, 3, (const int64_t[]){1, 2, 4});
    conv.result = cg_dense_tensor(NULL, CG_FLOAT32, 1, (const int64_t[]){2});
    for (int i = 0; i < MORE_THAN_THE_CACHE_HOLDS; i++) {
        cg_plan *plan = NULL;
        conv.workspace_limit = CG_DEFAULT_WORKSPACE_LIMIT + limit++;
        CHECK_OK(cg_plan_create(&conv, NULL, &plan));
        cg_plan_destroy(plan);
    }
}
