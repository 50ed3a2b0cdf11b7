/* A call keeps to its operands' card and its stream, whichever card is current, and a forked child keeps off
 * the cards. The emulator refuses a kernel, a cuDNN plan or a stream of any card but the current one. */
#include <pthread.h>
#include <semaphore.h>

#include "../c/support/check.h"
#include "../c/support/device.h"
#include "../c/support/process.h"
#include "../c/support/trial.h"
#include "ledger.h"

enum { CARDS = 2, ROUNDS = 10 };

static const char BIAS[] = "pass=bias type=f32 n=2 c=1 k=3 size=5";

/* The cards share the host's memory, so a tensor moves by its label alone. */
static call *call_on(cg_device device, const char *line) {
    call *c = call_from(line);
    cg_conv *conv = &c->conv;
    cg_tensor *tensors[] = {&conv->input, &conv->weight, &conv->grad_output, &conv->result};
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        tensors[i]->device = device;
    return c;
}

static void run_convolution(const char *line, cg_engine engine, emulator_stream *stream) {
    call *c = call_on((cg_device){CG_DEVICE_CUDA, stream->card}, line);
    c->conv.engine = engine;
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&c->conv, stream, &plan));
    const int before = stream->queued;
    CHECK_OK(cg_conv_run(&c->conv, stream));
    CHECK(stream->queued > before);
    CHECK(engine == CG_ENGINE_CUDNN || trial_judge(c, plan).verdict == PASSED);
    cg_plan_destroy(plan);
    call_destroy(c);
}

static void run_others(emulator_stream *stream) {
    call *c = call_on((cg_device){CG_DEVICE_CUDA, stream->card}, "pass=materialize n=8 c=1 size=64x128");
    CHECK_OK(cg_materialize(&c->conv.input, NULL, true, &c->conv.result, stream));
    CHECK(trial_judge(c, NULL).verdict == PASSED);
    cg_norm norm = CG_NORM_INIT;
    norm.input = c->conv.input;
    norm.result = c->conv.result;
    norm.training = true;
    const int before = stream->queued;
    CHECK_OK(cg_norm_run(&norm, stream));
    CHECK(stream->queued > before);
    call_destroy(c);
}

/* With card 0 current, whatever the stream's is. */
static void *work(void *stream) {
    device_enter();
    for (int round = 0; round < ROUNDS; round++) {
        run_convolution("pass=bias type=f32 n=2 c=1 k=3 size=5 benchmark=1", CG_ENGINE_CUDA, stream);
        run_convolution("pass=norms type=f64 n=2 c=2 k=2 size=9 taps=3", CG_ENGINE_CUDA, stream);
        run_convolution("pass=forward n=2 c=4 k=4 size=9 taps=3", CG_ENGINE_CUDNN, stream);
        CHECK(emulator_current_card() == 0);
    }
    run_others(stream);
    CHECK(emulator_current_card() == 0);
    return NULL;
}

static void test_threads_on_every_card(void) {
    emulator_stream streams[2 * CARDS] = {{1}, {0}, {1}, {0}};
    pthread_t threads[COUNT_OF(streams)];
    ledger.capturing = true;
    work(&(emulator_stream){1}); /* compiles, once for all */
    for (size_t i = 0; i < COUNT_OF(streams); i++)
        CHECK(pthread_create(&threads[i], NULL, work, &streams[i]) == 0);
    for (size_t i = 0; i < COUNT_OF(streams); i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    for (int card = 0; card < CARDS; card++)
        CHECK(ledger.default_streams[card].queued == 0);
}

static void test_wrong_cards(void) {
    call *c = call_on((cg_device){CG_DEVICE_CUDA, 1}, BIAS);
    CHECK(cg_conv_run(&c->conv, &(emulator_stream){0}) == CG_DEVICE_FAILURE);
    c->conv.result.device.index = 0;
    CHECK(cg_conv_run(&c->conv, NULL) == CG_INVALID_VALUE);
    CHECK(strstr(cg_last_error(), "out is on cuda:0, but grad_output is on cuda:1"));
    c->conv.result.device.index = c->conv.grad_output.device.index = CARDS;
    CHECK(cg_conv_run(&c->conv, NULL) == CG_INVALID_VALUE && strstr(cg_last_error(), "there is no GPU 2"));
    CHECK(emulator_current_card() == 0 && buffer_is_intact(&c->result.storage, 0, c->result.storage.bytes));
    call_destroy(c);
}

static int be_a_child(const void *unused) {
    (void)unused;
    const int held = ledger.held, launches = ledger.launches;
    call *on_gpu = call_on((cg_device){CG_DEVICE_CUDA, 0}, BIAS), *on_cpu = call_on((cg_device){0}, BIAS);
    CHECK(cg_conv_run(&on_gpu->conv, NULL) == CG_DEVICE_FAILURE &&
          strstr(cg_last_error(), "spawn it instead"));
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&on_cpu->conv, NULL, &plan));
    CHECK_OK(cg_conv_run(&on_cpu->conv, NULL));
    CHECK(trial_judge(on_cpu, plan).verdict == PASSED);
    process_flood_plans();
    CHECK(ledger.held == held && ledger.launches == launches);
    return EXIT_SUCCESS;
}

static sem_t inside, forked;

static bool linger(void) {
    ledger.runs_out = NULL;
    CHECK(sem_post(&inside) == 0 && sem_wait(&forked) == 0);
    return false;
}

static void *start_the_driver(void *unused) {
    CHECK_OK(cg_engine_probe(CG_ENGINE_CUDA, device_in_use()));
    return unused;
}

/* The other thread holds the library's lock, which the child inherits without anyone to release it. */
static void test_fork_while_the_driver_starts(void) {
    pthread_t thread;
    CHECK(sem_init(&inside, 0, 0) == 0 && sem_init(&forked, 0, 0) == 0);
    ledger.runs_out = linger;
    CHECK(pthread_create(&thread, NULL, start_the_driver, NULL) == 0 && sem_wait(&inside) == 0);
    CHECK(process_run(be_a_child, NULL) == EXIT_SUCCESS);
    CHECK(sem_post(&forked) == 0 && pthread_join(thread, NULL) == 0);
}

int main(void) {
    device_use_cuda();
    test_fork_while_the_driver_starts();
    test_threads_on_every_card();
    test_wrong_cards();
    CHECK(ledger.held > 0); /* cuDNN's plans */
    CHECK(process_run(be_a_child, NULL) == EXIT_SUCCESS);
    run_convolution(BIAS, CG_ENGINE_CUDA, &(emulator_stream){1});
    return EXIT_SUCCESS;
}
