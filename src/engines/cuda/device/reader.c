#include "engines/cuda/device/reader.h"

#include <string.h>

#include "base/override.h"
#include "engines/cuda/device/edit.h"

void cg_reader_of(const cg_operand *operand, uint32_t *shared_bytes, cg_reader_args *reader) {
    const cg_view *view = &operand->view;
    *reader = (cg_reader_args){view->data, cg_edit_args_of(operand), cg_edit_code(operand, false),
                               cg_nonlinear_args_of(operand)};
    for (int axis = 0; axis < CG_AXES; axis++) {
        reader->axes[axis] = (cg_axis_args){
            .length = view->shape[axis],
            .extent = view->shape[axis],
            .stride = view->strides[axis],
            .selection = cg_selection_members(&operand->selections[axis], view->shape[axis], shared_bytes),
        };
        for (int i = 0; i < CG_COEFFICIENTS; i++)
            reader->axes[axis].coefficient_strides[i] = operand->coefficients[i].array.strides[axis];
    }
}

void cg_reader_gather(cg_axis_args *axis, const cg_selection *gather) {
    if (gather->kind == CG_SELECTION_ALL)
        return;
    axis->gather = cg_selection_entries(gather);
    axis->offset = 0;
}

static bool is_selected(const cg_axis_args *axis) {
    return axis->selection.kind != CG_ARGS_ALL || axis->gather.kind != CG_ARGS_ALL;
}

static bool is_whole(const cg_axis_args *axis) {
    return !is_selected(axis) && axis->offset == 0 && axis->extent == axis->length;
}

/* The outer axis may still be shifted or cut: that moves the joined one by whole rows. */
static bool can_join(const cg_axis_args *outer, const cg_axis_args *inner) {
    const int64_t length = inner->length;
    for (int i = 0; i < CG_COEFFICIENTS; i++)
        if (outer->coefficient_strides[i] != inner->coefficient_strides[i] * length)
            return false;
    int64_t unused = 0;
    return is_whole(inner) && !is_selected(outer) && outer->stride == inner->stride * length &&
           outer->target_stride == inner->target_stride * length &&
           !__builtin_mul_overflow(outer->offset, length, &unused);
}

/* Axes of one position go outside, wherever their stride of 0 would put them. */
static uint64_t slowness(const cg_axis_args *axis) {
    return axis->length == 1 ? UINT64_MAX : (uint64_t)cg_abs(axis->target_stride);
}

void cg_reader_simplify(cg_reader_args *reader, int first) {
    cg_axis_args sorted[CG_SLOTS]; /* the fastest first */
    int count = 0;
    for (int slot = CG_LAST_SLOT; slot >= first; slot--) {
        const cg_axis_args *axis = &reader->axes[slot];
        if (axis->length == 0 || (axis->length == 1 && is_whole(axis)))
            continue;
        int place = count++;
        for (; place > 0 && slowness(&sorted[place - 1]) > slowness(axis); place--)
            sorted[place] = sorted[place - 1];
        sorted[place] = *axis;
    }

    memset(&reader->axes[first], 0, (size_t)(CG_SLOTS - first) * sizeof(cg_axis_args));
    cg_axis_args *inner = &reader->axes[CG_LAST_SLOT];
    *inner = count ? sorted[0] : (cg_axis_args){.length = 1, .extent = 1};
    for (int i = 1; i < count; i++) {
        if (can_join(&sorted[i], inner)) {
            inner->offset = sorted[i].offset * inner->length;
            inner->extent = sorted[i].extent * inner->length;
            inner->length *= sorted[i].length;
        } else {
            *--inner = sorted[i];
        }
    }
}

void cg_reader_count_steps(cg_reader_args *reader) {
    for (int slot = 0; slot < CG_SLOTS; slot++)
        if (reader->axes[slot].length)
            reader->axes[slot].steps = cg_divisor_of(reader->axes[slot].length);
}

static bool has_packets(const cg_reader_args *reader, const cg_view *view, bool target, int slot,
                        int64_t count) {
    const int64_t bytes = cg_dtype_bytes(view->dtype), alignment = cg_min(count * bytes, CG_MAX_ALIGNMENT);
    for (int other = 0; other < CG_SLOTS; other++) {
        const int64_t stride = target ? reader->axes[other].target_stride : reader->axes[other].stride;
        if (other == slot ? stride != 1 : stride * bytes % alignment != 0)
            return false;
    }
    return view->alignment >= alignment && reader->axes[slot].length % count == 0;
}

bool cg_reader_reads_packets(const cg_reader_args *reader, const cg_view *source, int slot, int64_t count) {
    const cg_axis_args *axis = &reader->axes[slot];
    return has_packets(reader, source, false, slot, count) && axis->gather.kind == CG_ARGS_ALL &&
           axis->offset % count == 0 && axis->extent % count == 0;
}

bool cg_reader_writes_packets(const cg_reader_args *reader, const cg_view *target, int slot, int64_t count) {
    return has_packets(reader, target, true, slot, count);
}

bool cg_reader_is_narrow(const cg_reader_args *reader) {
    const double limit = 1 << 30;
    const int64_t slice_bytes = cg_current_overrides().slice_bytes; /* lets tests reach the wide kernels */
    double count = 1, reach = 0;
    for (int slot = 0; slot < CG_SLOTS; slot++) {
        const cg_axis_args *axis = &reader->axes[slot];
        int64_t stride = cg_abs(axis->stride);
        for (int i = 0; i < CG_COEFFICIENTS; i++)
            stride = cg_max(stride, cg_abs(axis->coefficient_strides[i]));
        count *= (double)cg_max(axis->length, 1);
        reach += (double)axis->extent * (double)cg_max(stride, 1) +
                 (double)axis->length * (double)cg_abs(axis->target_stride) + (double)cg_abs(axis->offset) +
                 (double)axis->gather.extent;
    }
    return count < limit && reach < limit && !slice_bytes;
}

void cg_reader_define(const cg_reader_args *reader, cg_dtype dtype, cg_defines *defines) {
    bool selections = false;
    for (int slot = 0; slot < CG_SLOTS; slot++)
        selections = selections || is_selected(&reader->axes[slot]);
    cg_define(defines, "TYPE", dtype);
    cg_define(defines, "EDIT", reader->edit_code);
    if (reader->nonlinear.steps)
        cg_define(defines, "NONLINEAR", reader->nonlinear.steps);
    cg_define(defines, "SELECTS", selections);
    cg_define(defines, "NARROW", cg_reader_is_narrow(reader));
}
