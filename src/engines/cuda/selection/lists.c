#include "engines/cuda/selection/lists.h"

#include "base/error.h"
#include "engines/cuda/device/index.h"
#include "plan/family.h"

static const cg_defines NO_DEFINES;

size_t cg_selection_list_bytes(int64_t length) {
    return (size_t)cg_round_up((1 + length) * (int64_t)sizeof(int32_t), CG_WORKSPACE_ALIGNMENT);
}

cg_status cg_selection_lists_prepare(const cg_gpu *gpu, const cg_kernel **kernel) {
    return cg_kernel_get(gpu, "engines/cuda/selection/lists.cu", "resolve_selections", &NO_DEFINES, kernel);
}

cg_status cg_selection_list_resolve(const cg_kernel *kernel, const cg_selection_list *lists, int count,
                                    void *stream) {
    cg_resolve_args args = {0};
    cg_launch launch = {.blocks = (uint32_t)count, .threads = CG_LIST_THREADS, .early = true};
    for (int i = 0; i < count; i++) {
        uint32_t shared_bytes = 0; /* each selection has a block to itself */
        args.selections[i] = cg_selection_members(lists[i].selection, lists[i].length, &shared_bytes);
        args.lists[i] = lists[i].list;
        args.places[i] = lists[i].places;
        args.lengths[i] = (int32_t)lists[i].length;
        launch.shared_bytes = (uint32_t)cg_max(launch.shared_bytes, shared_bytes);
    }
    return count ? cg_kernel_launch(kernel, launch, &args, stream) : CG_OK;
}

static size_t list_bytes(const cg_selection_list *list) {
    return list->selection->kind == CG_SELECTION_ALL ? 0 : cg_selection_list_bytes(list->length);
}

size_t cg_selection_lists_bytes(const cg_selection_lists *selected) {
    size_t bytes = 0;
    for (int i = 0; i < selected->count; i++)
        bytes += list_bytes(&selected->lists[i]);
    return bytes;
}

cg_status cg_selection_lists_resolve(const cg_kernel *kernel, cg_selection_lists *selected, char *workspace,
                                     void *stream) {
    cg_selection_list needed[CG_MOST_LISTS] = {0};
    int count = 0;
    for (int i = 0; i < selected->count; i++) {
        cg_selection_list *list = &selected->lists[i];
        if (list_bytes(list) == 0)
            continue;
        list->list = (int32_t *)workspace;
        workspace += list_bytes(list);
        needed[count++] = *list;
    }
    return cg_selection_list_resolve(kernel, needed, count, stream);
}

cg_status cg_cuda_resolve(const cg_queue *queue, const cg_selection *selection, int64_t length, int32_t *list,
                          int32_t *places) {
    const cg_kernel *kernel = NULL;
    CG_TRY(cg_selection_lists_prepare(cg_gpu_get(queue->device.index), &kernel));
    return cg_selection_list_resolve(kernel, &(cg_selection_list){selection, length, list, places}, 1,
                                     queue->stream);
}

cg_status cg_cuda_poison(const cg_queue *queue, const cg_selection *selection, const cg_view *target) {
    const cg_gpu *gpu = cg_gpu_get(queue->device.index);
    const cg_kernel *kernel = NULL;
    CG_TRY(cg_kernel_get(gpu, "engines/cuda/selection/lists.cu", "poison", &NO_DEFINES, &kernel));
    if (queue->dry_run)
        return CG_OK;

    cg_poison_args args = {.selection = cg_selection_entries(selection),
                           .data = target->data,
                           .type = (int32_t)target->dtype,
                           .count = cg_view_count(target)};
    for (int axis = 0; axis < CG_AXES; axis++) {
        args.shape[axis] = cg_divisor_of(target->shape[axis]);
        args.strides[axis] = target->strides[axis];
    }
    /* A small grid, as the usual outcome is that there is nothing to write. */
    const int64_t blocks = cg_min(cg_ceil_div(args.count, CG_LIST_THREADS), gpu->multiprocessors);
    return cg_kernel_launch(kernel, (cg_launch){(uint32_t)blocks, CG_LIST_THREADS, .early = true}, &args,
                            queue->stream);
}
