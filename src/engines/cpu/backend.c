/* Memory, clock and small kernels of the CPU. */
#include "tensor/backend.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "base/error.h"
#include "base/interrupt.h"
#include "engines/cpu/conv/gram.h"
#include "engines/cpu/pack/codes.h"
#include "engines/cpu/pack/copy.h"
#include "engines/cpu/pack/epilogue.h"
#include "engines/cpu/threads/parallel.h"
#include "plan/family.h"
#include "tensor/scalar.h"

static const double SECONDS_PER_SQUARE = 1e-9;

static cg_status enter(int device_index) {
    (void)device_index;
    return CG_OK;
}

static cg_status allocate(const cg_queue *queue, size_t bytes, void **memory) {
    (void)queue;
    if (posix_memalign(memory, CG_WORKSPACE_ALIGNMENT, bytes ? bytes : 1) != 0)
        return CG_FAIL(CG_OUT_OF_MEMORY, "cannot allocate %zu bytes of host memory", bytes);
    return CG_OK;
}

static void deallocate(const cg_queue *queue, void *memory) {
    (void)queue;
    free(memory);
}

static double now(void) {
    struct timespec moment;
    clock_gettime(CLOCK_MONOTONIC, &moment);
    return (double)moment.tv_sec + 1e-9 * (double)moment.tv_nsec;
}

static cg_status time_work(const cg_queue *queue, cg_status (*work)(void *), void *argument,
                           double *seconds) {
    (void)queue;
    const double start = now();
    CG_TRY(work(argument));
    *seconds = now() - start;
    return CG_OK;
}

typedef struct norms_job {
    const cg_view *rows, *norms;
    bool accumulate;
} norms_job;

static void norm_of_row(const void *context, int64_t n, int worker) {
    (void)worker;
    const norms_job *job = context;
    const cg_view *rows = job->rows, *norms = job->norms;
    const int64_t first = n * rows->strides[CG_N], place = n * norms->strides[CG_N];
    double squares = 0;
    for (int64_t i = first; i < first + rows->shape[CG_W]; i++) {
        const double value =
            rows->dtype == CG_FLOAT64 ? ((const double *)rows->data)[i] : ((const float *)rows->data)[i];
        squares += value * value;
    }
    const double old = job->accumulate ? cg_scalar_load(norms->data, norms->dtype, place) : 0;
    cg_scalar_store(norms->data, norms->dtype, place, old + sqrt(squares));
}

static cg_status row_norms(const cg_queue *queue, const cg_view *rows, const cg_view *norms,
                           bool accumulate) {
    if (queue->dry_run)
        return CG_OK;
    const norms_job job = {rows, norms, accumulate};
    const int workers = cg_parallel_workers(queue->threads, SECONDS_PER_SQUARE * (double)cg_view_count(rows));
    cg_parallel_for(workers, rows->shape[CG_N], norm_of_row, &job);
    return CG_OK;
}

static bool is_fitted(int device_index) {
    (void)device_index;
    return true;
}

const cg_backend cg_cpu_backend = {
    .enter = enter,
    .leave = cg_interrupt_reset,
    .threads = cg_parallel_threads,
    .allocate = allocate,
    .deallocate = deallocate,
    .is_fitted = is_fitted,
    .time = time_work,
    .copy_seconds = cg_cpu_copy_seconds,
    .copy = cg_cpu_copy,
    .apply_epilogue = cg_cpu_apply_epilogue,
    .pack = cg_cpu_pack,
    .row_norms = row_norms,
    .gram_norms = cg_cpu_gram_norms,
};
