#include "engines/cuda/copy/copy.h"

#include "base/error.h"
#include "engines/cuda/copy/copy_args.h"
#include "engines/cuda/copy/simple.h"
#include "engines/cuda/copy/transpose.h"
#include "engines/cuda/device/reader.h"

/* Along a shorter axis most of a tile would be idle, and the cache serves strided accesses well enough. */
enum { SHORTEST_TILED_AXIS = 8 };

typedef struct copier {
    cg_copy_args args;
    cg_view source; /* never absent */
    cg_launch launch;
    bool transpose;
    int64_t read, written; /* elements in a packet */
} copier;

static void describe(const cg_copy *copy, copier *self) {
    const bool absent = copy->source.view.dtype == CG_ABSENT;
    const cg_operand stand_in = {.view = copy->target};
    const cg_operand *source = absent ? &stand_in : &copy->source;
    cg_reader_args *reader = &self->args.source;
    self->source = source->view;
    cg_reader_of(source, &self->launch.shared_bytes, reader);
    for (int axis = 0; axis < CG_AXES; axis++) {
        reader->axes[axis].length = copy->target.shape[axis];
        reader->axes[axis].target_stride = copy->target.strides[axis];
        if (!absent) {
            reader->axes[axis].offset = copy->offset[axis];
            cg_reader_gather(&reader->axes[axis], &copy->gather[axis]);
        }
    }
    cg_reader_simplify(reader, 0);
    if (absent) /* every position then lies outside */
        reader->axes[CG_LAST_SLOT].extent = 0;
}

/* If the source runs along another axis than the target, moves that one next to the last slot. */
static bool arrange_transposition(cg_axis_args *axes) {
    int fastest = CG_LAST_SLOT;
    for (int slot = 0; slot < CG_LAST_SLOT; slot++)
        if (axes[slot].length > 1 && axes[slot].stride &&
            cg_abs(axes[slot].stride) < cg_abs(axes[fastest].stride))
            fastest = slot;
    if (fastest == CG_LAST_SLOT ||
        cg_min(axes[fastest].length, axes[CG_LAST_SLOT].length) < SHORTEST_TILED_AXIS)
        return false;
    const cg_axis_args moved = axes[fastest];
    axes[fastest] = axes[CG_LAST_SLOT - 1];
    axes[CG_LAST_SLOT - 1] = moved;
    return true;
}

static void choose_packets(const cg_view *target, copier *self) {
    const cg_reader_args *reader = &self->args.source;
    int64_t read = CG_MAX_ALIGNMENT / cg_dtype_bytes(self->source.dtype);
    int64_t written = CG_MAX_ALIGNMENT / cg_dtype_bytes(target->dtype);
    if (!self->transpose)
        read = written = cg_min(read, written);
    self->read =
        cg_reader_reads_packets(reader, &self->source, CG_LAST_SLOT - self->transpose, read) ? read : 1;
    self->written = cg_reader_writes_packets(reader, target, CG_LAST_SLOT, written) ? written : 1;
    if (!self->transpose)
        self->read = cg_min(self->read, self->written);
}

static void count_work(const cg_gpu *gpu, copier *self) {
    self->args.count = 1;
    for (int slot = 0; slot < CG_SLOTS; slot++) {
        cg_axis_args *axis = &self->args.source.axes[slot];
        int64_t unit = slot == CG_LAST_SLOT ? self->written : 1;
        if (self->transpose && slot >= CG_LAST_SLOT - 1)
            unit = CG_COPY_TILE;
        if (axis->length) {
            axis->steps = cg_divisor_of(cg_ceil_div(axis->length, unit));
            self->args.count *= axis->steps.value;
        }
    }
    const int64_t packets = self->read < self->written ? 1 : CG_COPY_PACKETS;
    const int64_t per_block = self->transpose ? 1 : CG_COPY_THREADS * packets;
    self->launch.blocks = cg_looping_grid(gpu, cg_ceil_div(self->args.count, per_block));
}

cg_status cg_cuda_copy(const cg_queue *queue, const cg_copy *copy) {
    if (cg_cuda_transpose_serves(copy))
        return cg_cuda_transpose(queue, copy);
    const cg_gpu *gpu = cg_gpu_get(queue->device.index);
    copier self = {.args = {.target = copy->target.data, .accumulate = copy->accumulate},
                   .launch = {.threads = CG_COPY_THREADS, .early = true}};
    describe(copy, &self);
    if (cg_cuda_round_serves(copy, &self.args))
        return cg_cuda_round(queue, copy, &self.args);
    if (cg_cuda_gather_serves(copy, &self.args))
        return cg_cuda_gather(queue, copy, &self.args);
    self.transpose = arrange_transposition(self.args.source.axes);
    choose_packets(&copy->target, &self);
    count_work(gpu, &self);

    cg_defines defines = {0};
    cg_reader_define(&self.args.source, self.source.dtype, &defines);
    cg_define(&defines, "TARGET_TYPE", copy->target.dtype);
    cg_define(&defines, "TRANSPOSE", self.transpose);
    cg_define(&defines, "READ", self.read);
    cg_define(&defines, "WRITTEN", self.written);
    const cg_kernel *kernel = NULL;
    CG_TRY(cg_kernel_get(gpu, "engines/cuda/copy/copy.cu", "copy", &defines, &kernel));
    return queue->dry_run ? CG_OK : cg_kernel_launch(kernel, self.launch, &self.args, queue->stream);
}
