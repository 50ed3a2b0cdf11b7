/* Kernels that read a selection on the device, so that the host never waits for it. */
#ifndef CG_CUDA_SELECTION_LISTS_H
#define CG_CUDA_SELECTION_LISTS_H

#include "engines/cuda/jit/kernel.h"
#include "engines/cuda/selection/lists_args.h"
#include "tensor/backend.h"

/* Resolving writes list[0], the number of chosen positions of the view's axis; then those positions, sorted
 * and unique; then -1 up to list[length]. Any kind of selection will do, and an index outside the view is
 * ignored.
 */
typedef struct cg_selection_list {
    const cg_selection *selection;
    int64_t length;  /* of the axis; below 2^31 */
    int32_t *list;   /* cg_selection_list_bytes(length) bytes on the device */
    int32_t *places; /* NULL, or [length]: each position's place among the chosen, or -1 */
} cg_selection_list;

/* A multiple of CG_WORKSPACE_ALIGNMENT. */
size_t cg_selection_list_bytes(int64_t length);

cg_status cg_selection_lists_prepare(const cg_gpu *gpu, const cg_kernel **kernel);

/* One launch for up to CG_MOST_LISTS lists, and none for a count of 0. */
cg_status cg_selection_list_resolve(const cg_kernel *kernel, const cg_selection_list *lists, int count,
                                    void *stream);

/* The selections that a kernel reads as lists, where one that chooses everything has none. */
typedef struct cg_selection_lists {
    int count;
    cg_selection_list lists[CG_MOST_LISTS];
} cg_selection_lists;

size_t cg_selection_lists_bytes(const cg_selection_lists *selected);

/* Puts the lists at the start of the workspace, and resolves them. */
cg_status cg_selection_lists_resolve(const cg_kernel *kernel, cg_selection_lists *selected, char *workspace,
                                     void *stream);

/* As cg_backend's `resolve` and `poison`. */
cg_status cg_cuda_resolve(const cg_queue *queue, const cg_selection *selection, int64_t length, int32_t *list,
                          int32_t *places);
cg_status cg_cuda_poison(const cg_queue *queue, const cg_selection *selection, const cg_view *target);

#endif
