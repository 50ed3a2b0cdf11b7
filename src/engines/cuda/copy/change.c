#include "engines/cuda/copy/change.h"

#include "base/error.h"
#include "engines/cuda/copy/change_args.h"
#include "engines/cuda/device/epilogue.h"
#include "engines/cuda/device/index.h"

cg_status cg_cuda_change(const cg_queue *queue, const cg_view *result, const cg_late_steps *steps) {
    static const int orders[][CG_AXES] = {[CG_CHANNELS_FIRST] = {CG_W, CG_H, CG_D, CG_C, CG_N},
                                          [CG_CHANNELS_LAST] = {CG_C, CG_W, CG_H, CG_D, CG_N}};
    const cg_layout layout = cg_view_layout(result, CG_CHANNELS_FIRST);
    cg_change_args args;
    const cg_view *const views[] = {result, &steps->images[CG_LATE_RESIDUAL],
                                    &steps->images[CG_LATE_RELU_OUTPUT]};
    cg_change_image *const images[] = {&args.result, &args.residual, &args.relu_output};
    bool flat = cg_view_is_dense(result, layout) && cg_view_bytes(result) % CG_MAX_ALIGNMENT == 0;
    for (size_t i = 0; i < CG_COUNT_OF(views); i++) {
        images[i]->data = views[i]->data;
        for (int k = 0; k < CG_AXES; k++)
            images[i]->strides[k] = views[i]->strides[orders[layout][k]];
        flat = flat && (views[i]->dtype == CG_ABSENT || (views[i]->alignment == CG_MAX_ALIGNMENT &&
                                                         cg_views_have_same_strides(views[i], result)));
    }
    for (int k = 0; k < CG_AXES; k++)
        args.lengths[k] = cg_divisor_of(result->shape[orders[layout][k]]);
    const int64_t read = flat ? CG_MAX_ALIGNMENT / cg_dtype_bytes(result->dtype) : 1;
    args.packets = cg_view_count(result) / read;

    cg_late_steps changes = *steps;
    changes.sums = changes.activation = 0;
    cg_defines defines = {0};
    cg_late_define(&defines, &changes);
    cg_define(&defines, "TYPE", result->dtype);
    cg_define(&defines, "READ", read);
    const cg_gpu *gpu = cg_gpu_get(queue->device.index);
    const cg_kernel *kernel = NULL;
    CG_TRY(cg_kernel_get(gpu, "engines/cuda/copy/change.cu", "change", &defines, &kernel));
    const cg_launch launch = {cg_looping_grid(gpu, cg_ceil_div(args.packets, CG_CHANGE_THREADS)),
                              CG_CHANGE_THREADS, .early = true};
    return queue->dry_run ? CG_OK : cg_kernel_launch(kernel, launch, &args, queue->stream);
}
