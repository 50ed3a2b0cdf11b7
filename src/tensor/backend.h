/* What the planner needs of a kind of device, whichever engine convolves: memory, a clock and a few small
 * kernels.
 */
#ifndef CG_TENSOR_BACKEND_H
#define CG_TENSOR_BACKEND_H

#include "base/hash.h"
#include "tensor/epilogue.h"
#include "tensor/operand.h"

enum { CG_WORKSPACE_ALIGNMENT = 256 };

/* The caller's workspace may start anywhere, so this much of it may go unused. */
enum { CG_WORKSPACE_SLACK = CG_WORKSPACE_ALIGNMENT - 1 };

static inline char *cg_align_workspace(char *workspace) {
    return workspace ? workspace + -(uintptr_t)workspace % CG_WORKSPACE_ALIGNMENT : NULL;
}

struct cg_gram_job;
struct cg_packing;
struct cg_problem;

/* Where work goes. */
typedef struct cg_queue {
    cg_device device;
    int32_t threads;
    bool dry_run; /* while planning: compile what the call would need, and touch no memory */
    void *stream;
} cg_queue;

/* target[i] = source[j], or += with `accumulate`, converting the type with one rounding.
 * Along each axis j is i - offset, or entry i of that axis's `gather` (a range or indices) if it has one.
 * The source is zero outside its view. If its view is absent it is zero everywhere. */
typedef struct cg_copy {
    cg_view target;
    cg_operand source;
    int64_t offset[CG_AXES];
    cg_selection gather[CG_AXES];
    bool accumulate;
} cg_copy;

typedef struct cg_backend {
    /* Makes the device current for this thread, and undoes that. Engines are called between the two. */
    cg_status (*enter)(int device_index);
    void (*leave)(void);

    /* The thread count that a problem gets when the caller asks for `requested` (0: the default). */
    int32_t (*threads)(int32_t requested);

    /* Memory aligned to 256 bytes, in the order of the queue's stream. */
    cg_status (*allocate)(const cg_queue *queue, size_t bytes, void **memory);
    void (*deallocate)(const cg_queue *queue, void *memory);

    /* Whether the forecasts were fitted to timings on a device like this one. */
    bool (*is_fitted)(int device_index);

    /* Tells apart the devices and libraries whose timings differ. NULL on the CPU, whose timings cost no
     * compiles and are not kept. */
    cg_hash (*identify)(int device_index);

    /* Whether work on the queue is being captured into a graph, and so cannot be timed. NULL on the CPU. */
    bool (*is_capturing)(const cg_queue *queue);

    /* Waits for `work` and tells how long the device spent on it. It may be done more than once. */
    cg_status (*time)(const cg_queue *queue, cg_status (*work)(void *), void *argument, double *seconds);

    /* Rough cost of moving this many bytes with `copy`, reads and writes together. */
    double (*copy_seconds)(const cg_queue *queue, double bytes);

    /* The views passed to the rest have no extent of 0. */
    cg_status (*copy)(const cg_queue *queue, const cg_copy *copy);

    /* Applies those of the late steps that change the result, in place. */
    cg_status (*apply_epilogue)(const cg_queue *queue, const cg_view *result, const cg_late_steps *steps);

    cg_status (*pack)(const cg_queue *queue, const struct cg_packing *job);

    /* norms[n] = (or +=) the L2 norm of sample n of `rows`, a dense [N, 1, 1, 1, length] in a type of sums,
     * which it may overwrite. */
    cg_status (*row_norms)(const cg_queue *queue, const cg_view *rows, const cg_view *norms, bool accumulate);

    cg_status (*gram_norms)(const cg_queue *queue, const struct cg_gram_job *job);

    /* For a selection of `length` positions, writes their count and then each once, in rising order, to
     * `list`, and each position's place among those to `places`. What is left is -1. NULL on the CPU. */
    cg_status (*resolve)(const cg_queue *queue, const cg_selection *selection, int64_t length, int32_t *list,
                         int32_t *places);

    /* Fills `target` with NaN if the selection, of indices, has one outside its extent. NULL on the CPU,
     * where such a call is refused. */
    cg_status (*poison)(const cg_queue *queue, const cg_selection *selection, const cg_view *target);

    /* Replaces each element of the problem's dense result that is not finite by its exact sum, for a family
     * that `keeps_nan`. NULL on the CPU, which has none. */
    cg_status (*recompute)(const cg_queue *queue, const struct cg_problem *problem);
} cg_backend;

extern const cg_backend cg_cpu_backend, cg_cuda_backend;

#endif
