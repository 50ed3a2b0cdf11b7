#include "engines/cuda/copy/simple.h"

#include "base/error.h"
#include "engines/cuda/device/reader.h"

enum { WORD_BYTES = 4 };

/* Of one type, in so many axes, with 32-bit offsets, and with nothing cut off but by the last axis's gather.
 */
static bool is_simple(const cg_copy *copy, const cg_reader_args *reader, int axes) {
    const cg_dtype dtype = copy->target.dtype;
    if (copy->accumulate || copy->source.view.dtype != dtype || dtype == CG_FLOAT64 || copy->source.storage ||
        cg_operand_has_selections(&copy->source) || !cg_reader_is_narrow(reader))
        return false;
    for (int slot = 0; slot < CG_SLOTS; slot++) {
        const cg_axis_args *axis = &reader->axes[slot];
        const bool gathers = axis->gather.kind != CG_ARGS_ALL;
        if (slot < CG_SLOTS - axes ? axis->length != 0
            : gathers              ? slot != CG_LAST_SLOT
                                   : axis->offset != 0 || axis->extent != axis->length)
            return false;
    }
    return true;
}

static cg_status launch(const cg_queue *queue, const char *file, const char *entry, const cg_defines *defines,
                        int64_t threads, const cg_copy_args *args) {
    const cg_kernel *kernel = NULL;
    CG_TRY(cg_kernel_get(cg_gpu_get(queue->device.index), file, entry, defines, &kernel));
    const cg_launch shape = {(uint32_t)cg_ceil_div(threads, CG_COPY_THREADS), CG_COPY_THREADS, .early = true};
    return queue->dry_run ? CG_OK : cg_kernel_launch(kernel, shape, args, queue->stream);
}

static int64_t packet_of(const cg_copy *copy, int64_t bytes) {
    return cg_max(bytes / cg_dtype_bytes(copy->target.dtype), 1);
}

bool cg_cuda_round_serves(const cg_copy *copy, const cg_copy_args *args) {
    const cg_reader_args *reader = &args->source;
    if (!reader->nonlinear.steps || !is_simple(copy, reader, CG_ROUND_AXES))
        return false;
    int64_t count = 1, last_index = reader->nonlinear.first_index;
    for (int slot = CG_LAST_SLOT; slot >= 0 && reader->axes[slot].length; slot--) {
        const cg_axis_args *axis = &reader->axes[slot];
        for (int i = 0; i < CG_INDEX; i++)
            if (axis->coefficient_strides[i])
                return false;
        if (axis->stride != count || axis->target_stride != count || axis->coefficient_strides[CG_INDEX] < 0)
            return false;
        count *= axis->length;
        last_index += (axis->length - 1) * axis->coefficient_strides[CG_INDEX];
    }
    const int64_t packet = packet_of(copy, CG_MAX_ALIGNMENT);
    return last_index <= UINT32_MAX &&
           cg_reader_reads_packets(reader, &copy->source.view, CG_LAST_SLOT, packet) &&
           cg_reader_writes_packets(reader, &copy->target, CG_LAST_SLOT, packet);
}

cg_status cg_cuda_round(const cg_queue *queue, const cg_copy *copy, cg_copy_args *args) {
    const int64_t packet = packet_of(copy, CG_MAX_ALIGNMENT);
    for (int slot = CG_SLOTS - CG_ROUND_AXES; slot < CG_SLOTS; slot++) {
        cg_axis_args *axis = &args->source.axes[slot];
        axis->steps = cg_divisor_of(cg_max(axis->length / (slot == CG_LAST_SLOT ? packet : 1), 1));
    }
    args->count = cg_view_count(&copy->target) / packet;

    cg_defines defines = {0};
    cg_reader_define(&args->source, copy->target.dtype, &defines);
    cg_define(&defines, "READ", packet);
    const int64_t threads = cg_ceil_div(args->count, CG_COPY_PACKETS);
    return launch(queue, "engines/cuda/copy/round.cu", "round_dense", &defines, threads, args);
}

bool cg_cuda_gather_serves(const cg_copy *copy, const cg_copy_args *args) {
    const cg_reader_args *reader = &args->source;
    return reader->axes[CG_LAST_SLOT].gather.kind != CG_ARGS_ALL && reader->axes[CG_LAST_SLOT].stride == 1 &&
           reader->axes[CG_LAST_SLOT - 1].length >= CG_GATHER_ROWS && cg_operand_is_plain(&copy->source) &&
           is_simple(copy, reader, 2) &&
           cg_reader_writes_packets(reader, &copy->target, CG_LAST_SLOT, packet_of(copy, WORD_BYTES));
}

cg_status cg_cuda_gather(const cg_queue *queue, const cg_copy *copy, cg_copy_args *args) {
    cg_axis_args *columns = &args->source.axes[CG_LAST_SLOT], *rows = columns - 1;
    const int64_t word = packet_of(copy, WORD_BYTES);
    columns->steps = cg_divisor_of(columns->length / word);
    rows->steps = cg_divisor_of(cg_ceil_div(rows->length, CG_GATHER_ROWS));

    cg_defines defines = {0};
    cg_define(&defines, "TYPE", copy->target.dtype);
    cg_define(&defines, "WRITTEN", word);
    const int64_t threads = columns->steps.value * rows->steps.value;
    return launch(queue, "engines/cuda/copy/gather.cu", "gather_columns", &defines, threads, args);
}
