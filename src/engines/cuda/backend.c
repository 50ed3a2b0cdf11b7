#include "tensor/backend.h"

#include <time.h>

#include "base/error.h"
#include "engines/cuda/copy/copy.h"
#include "engines/cuda/copy/epilogue.h"
#include "engines/cuda/copy/pack.h"
#include "engines/cuda/device/index.h"
#include "engines/cuda/direct/recompute.h"
#include "engines/cuda/families.h"
#include "engines/cuda/reduce/gram.h"
#include "engines/cuda/reduce/reduce.h"
#include "engines/cuda/selection/lists.h"
#include "nvidia/cudnn.h"
#include "nvidia/driver.h"
#include "nvidia/fitted.h"

/* Of the bandwidth, over copies with and without a change of layout. */
CG_FITTED(COPY_SHARE, 0.8);

static int32_t threads(int32_t requested) {
    (void)requested;
    return 0;
}

static cg_status allocate(const cg_queue *queue, size_t bytes, void **memory) {
    const cg_status status =
        cg_driver_check(cg_driver.allocate(memory, bytes ? bytes : 1, queue->stream), "allocating them");
    return status == CG_OK ? CG_OK : CG_FAIL(status, "%zu bytes of GPU memory: %s", bytes, cg_last_error());
}

static void deallocate(const cg_queue *queue, void *memory) {
    if (memory)
        (void)cg_driver.deallocate(memory, queue->stream);
}

static bool is_fitted(int device_index) { return cg_gpu_get(device_index)->fitted; }

static cg_hash identify(int device_index) {
    const cg_gpu *gpu = cg_gpu_get(device_index);
    const int64_t facts[] = {gpu->multiprocessors, gpu->has_wgmma,
                             cg_cudnn_open() == CG_OK ? (int64_t)cg_cudnn_version() : 0};
    return cg_hash_bytes(cg_hash_text(CG_HASH_START, gpu->name), facts, sizeof facts);
}

static bool is_capturing(const cg_queue *queue) {
    int capture = CG_CU_STREAM_CAPTURE_STATUS_NONE;
    return cg_driver.stream_capturing(queue->stream, &capture) != CG_CUDA_SUCCESS ||
           capture != CG_CU_STREAM_CAPTURE_STATUS_NONE;
}

static const char TIMING[] = "timing a kernel";

static double now(void) {
    struct timespec time;
    (void)clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Longer than a slow host takes to queue two runs. */
static void pause_stream(void *unused) {
    enum { NANOSECONDS = 250000 };
    (void)unused;
    (void)nanosleep(&(struct timespec){.tv_nsec = NANOSECONDS}, NULL);
}

/* Also tells how long the host took to queue the run. */
static cg_status time_once(void *events[2], void *stream, cg_status (*work)(void *), void *argument,
                           double *seconds, double *host_seconds) {
    CG_TRY(work(argument)); /* keeps the card busy while the host queues the run that counts */
    const double start = now();
    CG_TRY(cg_driver_check(cg_driver.event_record(events[0], stream), TIMING));
    CG_TRY(work(argument));
    CG_TRY(cg_driver_check(cg_driver.event_record(events[1], stream), TIMING));
    *host_seconds = now() - start;
    CG_TRY(cg_driver_check(cg_driver.event_wait(events[1]), TIMING));
    float milliseconds = 0;
    CG_TRY(cg_driver_check(cg_driver.event_elapsed(&milliseconds, events[0], events[1]), TIMING));
    *seconds = milliseconds * 1e-3;
    return CG_OK;
}

/* Unless the card took far longer than the host, it may have waited for it. */
static cg_status time_between(void *events[2], void *stream, cg_status (*work)(void *), void *argument,
                              double *seconds) {
    for (int i = 0; i < 2; i++)
        CG_TRY(cg_driver_check(cg_driver.event_create(&events[i], CG_CU_EVENT_DEFAULT), TIMING));
    double host_seconds = 0;
    CG_TRY(time_once(events, stream, work, argument, seconds, &host_seconds));
    if (*seconds >= 2 * host_seconds)
        return CG_OK;
    CG_TRY(cg_driver_check(cg_driver.launch_on_host(stream, pause_stream, NULL), TIMING));
    return time_once(events, stream, work, argument, seconds, &host_seconds);
}

static cg_status time_work(const cg_queue *queue, cg_status (*work)(void *), void *argument,
                           double *seconds) {
    void *events[2] = {NULL, NULL};
    const cg_status status = time_between(events, queue->stream, work, argument, seconds);
    for (int i = 0; i < 2; i++)
        if (events[i])
            (void)cg_driver.event_destroy(events[i]);
    return status;
}

static double copy_seconds(const cg_queue *queue, double bytes) {
    return CG_LAUNCH_SECONDS + bytes / (COPY_SHARE * cg_gpu_get(queue->device.index)->bytes_per_second);
}

const cg_backend cg_cuda_backend = {
    .enter = cg_gpu_enter,
    .leave = cg_gpu_leave,
    .threads = threads,
    .allocate = allocate,
    .deallocate = deallocate,
    .is_fitted = is_fitted,
    .identify = identify,
    .is_capturing = is_capturing,
    .time = time_work,
    .copy_seconds = copy_seconds,
    .copy = cg_cuda_copy,
    .apply_epilogue = cg_cuda_apply_epilogue,
    .pack = cg_cuda_pack,
    .row_norms = cg_cuda_row_norms,
    .gram_norms = cg_cuda_gram_norms,
    .resolve = cg_cuda_resolve,
    .poison = cg_cuda_poison,
    .recompute = cg_cuda_recompute,
};
