/* cg_set_interrupt_check, on calls that would take hours. Their operands are one number, expanded. */
#include <pthread.h>
#include <unistd.h>

#include "support/check.h"
#include "support/trial.h"

enum { CHANNELS = 16, PATIENCE = 2, MOST_SECONDS = 120 };

static pthread_t caller;
static int checks;
static bool exempt; /* on a busy machine, even a small call may last long enough to be checked */

static void make_a_small_call(void) {
    test_case t = default_case;
    case_read(&t, "pass=weight n=4 c=16 k=16 size=16x16 taps=3 threads=3");
    case_settle(&t);
    exempt = true;
    CHECK(trial_run(&t, CG_ENGINE_ANY).verdict == PASSED);
    exempt = false;
}

static bool loses_patience(void) {
    CHECK(pthread_equal(pthread_self(), caller));
    if (exempt)
        return false;
    make_a_small_call();
    return ++checks == PATIENCE;
}

static void check_stopped(cg_status status) {
    CHECK(status == CG_INTERRUPTED && strstr(cg_last_error(), "interrupted"));
    make_a_small_call();
    CHECK(checks == PATIENCE);
    checks = 0;
}

int main(void) {
    static float one = 1, weight[CHANNELS][CHANNELS], mean[CHANNELS], variance[CHANNELS];
    const cg_tensor image = {&one, CG_FLOAT32, 3, .shape = {1 << 16, CHANNELS, 1 << 24}};
    cg_conv conv = CG_CONV_INIT;
    conv.pass = CG_GRAD_WEIGHT;
    conv.input = conv.grad_output = image;
    conv.weight = conv.result =
        cg_dense_tensor(weight, CG_FLOAT32, 3, (const int64_t[]){CHANNELS, CHANNELS, 1});
    cg_norm norm = CG_NORM_INIT;
    norm.pass = CG_NORM_STATISTICS;
    norm.input = image;
    norm.mean = cg_dense_tensor(mean, CG_FLOAT32, 1, &image.shape[1]);
    norm.variance = cg_dense_tensor(variance, CG_FLOAT32, 1, &image.shape[1]);
    conv.threads = norm.threads = 3;

    alarm(MOST_SECONDS);
    caller = pthread_self();
    cg_set_interrupt_check(loses_patience);
    check_stopped(cg_conv_run(&conv, NULL));
    check_stopped(cg_norm_run(&norm, NULL));

    /* A timing that was cut short is not remembered, so the second is stopped too. */
    conv.benchmark = true;
    for (int i = 0; i < 2; i++) {
        cg_plan *plan = NULL;
        check_stopped(cg_plan_create(&conv, NULL, &plan));
        CHECK(!plan);
    }
    return EXIT_SUCCESS;
}
