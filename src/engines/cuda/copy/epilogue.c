#include "engines/cuda/copy/epilogue.h"

#include "base/error.h"
#include "engines/cuda/copy/epilogue_args.h"
#include "engines/cuda/device/epilogue.h"
#include "engines/cuda/device/index.h"

enum { IMAGES = 3 };

/* An absent image has strides of 0, which continue any axis. */
static bool continues(cg_elementwise_image *const *images, const cg_view *const *views, int last,
                      int64_t length, int axis) {
    for (int i = 0; i < IMAGES; i++)
        if (views[i]->strides[axis] != images[i]->strides[last] * length)
            return false;
    return true;
}

/* Takes the axes in the result's order, joined where all images allow it. Returns how many are left. */
static int join_axes(cg_elementwise_image *const *images, const cg_view *const *views,
                     int64_t lengths[CG_AXES]) {
    static const int orders[][CG_AXES] = {[CG_CHANNELS_FIRST] = {CG_W, CG_H, CG_D, CG_C, CG_N},
                                          [CG_CHANNELS_LAST] = {CG_C, CG_W, CG_H, CG_D, CG_N}};
    const int *order = orders[cg_view_layout(views[0], CG_CHANNELS_FIRST)];
    int count = 0;
    lengths[0] = 1;
    for (int k = 0; k < CG_AXES; k++) {
        const int64_t length = views[0]->shape[order[k]];
        if (length == 1)
            continue;
        if (count > 0 && continues(images, views, count - 1, lengths[count - 1], order[k])) {
            lengths[count - 1] *= length;
            continue;
        }
        for (int i = 0; i < IMAGES; i++)
            images[i]->strides[count] = views[i]->strides[order[k]];
        lengths[count++] = length;
    }
    return count ? count : 1;
}

static bool has_packets(const cg_elementwise_image *image, const cg_view *view, int axes, int64_t packet) {
    bool aligned = image->strides[0] == 1 && view->alignment == CG_MAX_ALIGNMENT;
    for (int k = 1; k < axes; k++)
        aligned = aligned && image->strides[k] % packet == 0;
    return aligned || view->dtype == CG_ABSENT;
}

cg_status cg_cuda_apply_epilogue(const cg_queue *queue, const cg_view *result, const cg_late_steps *steps) {
    cg_elementwise_args args = {0};
    const cg_view *const views[IMAGES] = {result, &steps->images[CG_LATE_RESIDUAL],
                                          &steps->images[CG_LATE_RELU_OUTPUT]};
    cg_elementwise_image *const images[IMAGES] = {&args.result, &args.residual, &args.relu_output};
    int64_t lengths[CG_AXES], read = CG_MAX_ALIGNMENT / cg_dtype_bytes(result->dtype);
    const int axes = join_axes(images, views, lengths);
    for (int i = 0; i < IMAGES; i++) {
        images[i]->data = views[i]->data;
        read = lengths[0] % read == 0 && has_packets(images[i], views[i], axes, read) ? read : 1;
    }
    for (int k = 0; k < axes; k++)
        args.lengths[k] = cg_divisor_of(k == 0 ? lengths[k] / read : lengths[k]);
    args.packets = cg_view_count(result) / read;

    cg_late_steps elementwise = *steps;
    elementwise.sums = elementwise.activation = 0;
    cg_defines defines = {0};
    cg_late_define(&defines, &elementwise);
    cg_define(&defines, "TYPE", result->dtype);
    cg_define(&defines, "READ", read);
    cg_define(&defines, "AXES", axes);
    const cg_gpu *gpu = cg_gpu_get(queue->device.index);
    const cg_kernel *kernel = NULL;
    CG_TRY(cg_kernel_get(gpu, "engines/cuda/copy/epilogue.cu", "epilogue", &defines, &kernel));
    const cg_launch launch = {cg_looping_grid(gpu, cg_ceil_div(args.packets, CG_ELEMENTWISE_THREADS)),
                              CG_ELEMENTWISE_THREADS, .early = true};
    return queue->dry_run ? CG_OK : cg_kernel_launch(kernel, launch, &args, queue->stream);
}
