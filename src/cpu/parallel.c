#include "cpu/parallel.h"

#include "core/integer.h"

static const double LEAST_SECONDS_PER_WORKER = 8e-6;

int cg_parallel_workers(int threads, double serial_seconds) {
    const double useful = serial_seconds / LEAST_SECONDS_PER_WORKER;
    return useful >= threads ? (int)cg_max(threads, 1) : (int)cg_max((int64_t)useful, 1);
}

static void run_serially(int64_t count, cg_task *task, const void *context) {
    for (int64_t index = 0; index < count; index++)
        task(context, index, 0);
}

#ifdef _OPENMP

#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { MOST_THREADS = 1024, BATCHES_PER_WORKER = 16 };

/* GNU OpenMP waits for ever in a child, for pool threads that the fork did not copy. */
static bool serial;

static void become_serial(void) { serial = true; }

__attribute__((constructor)) static void watch_forks(void) {
    serial = pthread_atfork(NULL, NULL, become_serial) != 0;
}

int32_t cg_parallel_threads(int32_t requested) {
    return serial ? 1 : (int32_t)cg_min(requested > 0 ? requested : omp_get_max_threads(), MOST_THREADS);
}

void cg_parallel_for(int workers, int64_t count, cg_task *task, const void *context) {
    if (workers <= 1 || count <= 1 || serial) {
        run_serially(count, task, context);
        return;
    }
    /* Neighbouring tasks share cache lines and pages, so a worker takes several at a time. */
    const int64_t batch = cg_max(count / ((int64_t)workers * BATCHES_PER_WORKER), 1);
    atomic_int_fast64_t next = 0;

    /* A team below the usual size would make GNU OpenMP end its spare threads, and start them again later. */
#pragma omp parallel num_threads((int)cg_max(workers, omp_get_max_threads()))
    {
        const int worker = omp_get_thread_num();
        for (int64_t first; worker < workers && (first = atomic_fetch_add(&next, batch)) < count;)
            for (int64_t index = first; index < cg_min(first + batch, count); index++)
                task(context, index, worker);
    }
}

#else

int32_t cg_parallel_threads(int32_t requested) {
    (void)requested;
    return 1;
}

void cg_parallel_for(int workers, int64_t count, cg_task *task, const void *context) {
    (void)workers;
    run_serially(count, task, context);
}

#endif
