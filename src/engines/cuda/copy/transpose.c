#include "engines/cuda/copy/transpose.h"

#include "base/error.h"
#include "engines/cuda/copy/transpose_args.h"
#include "engines/cuda/device/index.h"
#include "engines/cuda/jit/kernel.h"

enum { BLOCK_PACKETS = CG_TRANSPOSE_THREADS * CG_TRANSPOSE_PACKETS };
_Static_assert((int)CG_SMALL_PLANE_PIXELS <= (int)BLOCK_PACKETS, "a block holds at least one group");

/* Fewer would leave a block next to no work. */
enum { LEAST_SAMPLE_PACKETS = CG_TRANSPOSE_THREADS / 4 };

static bool goes_to(const cg_copy *copy, cg_layout layout) {
    return cg_view_is_dense(&copy->target, layout) &&
           cg_view_is_dense(&copy->source.view,
                            layout == CG_CHANNELS_LAST ? CG_CHANNELS_FIRST : CG_CHANNELS_LAST);
}

static bool is_verbatim(const cg_copy *copy) {
    const cg_view *source = &copy->source.view, *target = &copy->target;
    for (int axis = 0; axis < CG_AXES; axis++)
        if (copy->offset[axis] != 0 || copy->gather[axis].kind != CG_SELECTION_ALL ||
            source->shape[axis] != target->shape[axis])
            return false;
    const bool rounds =
        source->dtype == CG_FLOAT32 && cg_dtype_bytes(target->dtype) == 2 && goes_to(copy, CG_CHANNELS_LAST);
    return !copy->accumulate && (source->dtype == target->dtype || rounds) &&
           cg_operand_is_plain(&copy->source);
}

bool cg_cuda_transpose_serves(const cg_copy *copy) {
    const cg_view *target = &copy->target;
    const int64_t packets = cg_view_bytes(target) / CG_TRANSPOSE_PACKET_BYTES;
    return cg_view_has_small_planes(target) && is_verbatim(copy) &&
           cg_min(target->alignment, copy->source.view.alignment) >= CG_TRANSPOSE_PACKET_BYTES &&
           packets >= target->shape[CG_N] * LEAST_SAMPLE_PACKETS && packets <= INT32_MAX &&
           (goes_to(copy, CG_CHANNELS_LAST) || goes_to(copy, CG_CHANNELS_FIRST));
}

cg_status cg_cuda_transpose(const cg_queue *queue, const cg_copy *copy) {
    const cg_view *target = &copy->target;
    const int64_t pixels = cg_view_pixels(target);
    const int64_t groups = target->shape[CG_C] * cg_dtype_bytes(target->dtype) / CG_TRANSPOSE_PACKET_BYTES;
    const int64_t block_groups =
        cg_power_of_two_below(cg_min(cg_min(BLOCK_PACKETS / pixels, CG_TRANSPOSE_THREADS), 2 * groups - 1));
    const bool to_last = goes_to(copy, CG_CHANNELS_LAST);
    const cg_transpose_args args = {.first = to_last ? copy->source.view.data : target->data,
                                    .last = to_last ? target->data : copy->source.view.data,
                                    .pixels = cg_divisor_of(pixels),
                                    .sample_blocks = cg_divisor_of(cg_ceil_div(groups, block_groups)),
                                    .groups = (int32_t)groups,
                                    .group_bits = __builtin_ctzll((uint64_t)block_groups),
                                    .to_last = to_last};

    cg_defines defines = {0};
    cg_define(&defines, "TYPE", target->dtype);
    cg_define(&defines, "ROUNDS", copy->source.view.dtype != target->dtype);
    const cg_kernel *kernel = NULL;
    CG_TRY(cg_kernel_get(cg_gpu_get(queue->device.index), "engines/cuda/copy/transpose.cu", "transpose",
                         &defines, &kernel));
    const cg_launch launch = {(uint32_t)(target->shape[CG_N] * args.sample_blocks.value),
                              CG_TRANSPOSE_THREADS, .early = true};
    return queue->dry_run ? CG_OK : cg_kernel_launch(kernel, launch, &args, queue->stream);
}
