#include "tensor/edits.h"

#include "base/abi.h"
#include "base/error.h"
#include "base/integer.h"
#include "tensor/overlap.h"
#include "tensor/packing.h"

#include <inttypes.h>
#include <math.h>

static cg_status check_broadcast(const cg_tensor *factor, const cg_tensor *tensor, bool batched,
                                 const char *name) {
    const int channel_axis = batched ? 1 : 0;
    const int64_t channels = tensor->shape[channel_axis];
    if (factor->rank == 1 && factor->shape[0] == channels && channels > 1 &&
        tensor->rank > channel_axis + 1) {
        const int64_t per_channel[] = {channels, 1, 1, 1}, per_column[] = {1, channels};
        const cg_text spelling = cg_shape_text(tensor->rank - channel_axis, per_channel);
        if (tensor->shape[tensor->rank - 1] != channels)
            return CG_FAIL(CG_INVALID_VALUE,
                           "%s has shape [%" PRId64 "], which does not broadcast to %s; for one value per "
                           "channel, reshape it to %s",
                           name, channels, cg_shape_text(tensor->rank, tensor->shape).text, spelling.text);
        return CG_FAIL(CG_INVALID_VALUE,
                       "%s has shape [%" PRId64
                       "], which would broadcast along the last axis of %s; reshape it "
                       "to %s for one value per channel, or to %s for the last axis",
                       name, channels, cg_shape_text(tensor->rank, tensor->shape).text, spelling.text,
                       cg_shape_text(2, per_column).text);
    }
    bool fits = factor->rank <= tensor->rank;
    for (int axis = 0; fits && axis < factor->rank; axis++)
        fits = factor->shape[axis] == 1 ||
               factor->shape[axis] == tensor->shape[axis + tensor->rank - factor->rank];
    if (!fits)
        return CG_FAIL(CG_INVALID_VALUE, "%s has shape %s, which does not broadcast to %s", name,
                       cg_shape_text(factor->rank, factor->shape).text,
                       cg_shape_text(tensor->rank, tensor->shape).text);
    return CG_OK;
}

static cg_status coefficient_from(const cg_factor *factor, const cg_tensor *tensor, bool batched,
                                  const char *name, cg_site *site, cg_coefficient *coefficient) {
    const cg_tensor *array = &factor->tensor;
    if (array->dtype == CG_ABSENT) {
        *coefficient = (cg_coefficient){.kind = CG_COEFFICIENT_NUMBER, .number = factor->number};
        return CG_OK;
    }
    CG_TRY(cg_tensor_check(array, name, site));
    if (!cg_dtype_is_float(array->dtype) && array->dtype != CG_BOOL)
        return CG_FAIL(CG_INVALID_TYPE, "%s is %s, but must hold floats or booleans", name,
                       cg_dtype_name(array->dtype));
    CG_TRY(check_broadcast(array, tensor, batched, name));
    cg_tensor expanded = *tensor;
    expanded.data = array->data;
    expanded.dtype = array->dtype;
    for (int axis = 0; axis < tensor->rank; axis++) {
        const int own = axis - (tensor->rank - array->rank);
        expanded.strides[axis] = own >= 0 && array->shape[own] > 1 ? array->strides[own] : 0;
    }
    *coefficient =
        (cg_coefficient){.kind = CG_COEFFICIENT_ARRAY, .array = cg_tensor_view(&expanded, batched)};
    return CG_OK;
}

static cg_status selection_from_slice(cg_slice slice, int64_t extent, const char *name,
                                      cg_selection *selection) {
    if (slice.step == 0) {
        if (slice.start != 0 || slice.stop != 0)
            return CG_FAIL(CG_INVALID_VALUE,
                           "%s is the slice %" PRId64 ":%" PRId64 " with step 0, but needs a step", name,
                           slice.start, slice.stop);
        return CG_OK;
    }
    const int64_t before = slice.step > 0 ? 0 : -1; /* a falling slice stops at -1 at the latest */
    if (cg_min(slice.start, slice.stop) < before || cg_max(slice.start, slice.stop) > extent + before)
        return CG_FAIL(CG_INVALID_VALUE,
                       "%s is the slice %" PRId64 ":%" PRId64 ":%" PRId64
                       ", which leaves an axis of size %" PRId64,
                       name, slice.start, slice.stop, slice.step, extent);
    const int64_t step = cg_clamp(slice.step, -extent - 1, extent + 1);
    const int64_t distance = step > 0 ? slice.stop - slice.start : slice.start - slice.stop;
    const int64_t count = cg_max(cg_ceil_div(distance, cg_max(cg_abs(step), 1)), 0);
    if (count < extent || (count > 1 && step < 0))
        *selection = (cg_selection){.kind = CG_SELECTION_RANGE,
                                    .start = count > 0 ? slice.start : 0,
                                    .step = count > 1 ? step : 1,
                                    .count = count,
                                    .extent = extent};
    return CG_OK;
}

static cg_status check_indices(const cg_selection *selection, const char *name) {
    for (int64_t j = 0; j < selection->count; j++) {
        const int64_t position = cg_selection_entry(selection, j);
        if (position < 0 || position >= selection->extent)
            return CG_FAIL(
                CG_INVALID_VALUE,
                "%s has index %" PRId64 " at entry %" PRId64 ", which is out of range for an axis of "
                "size %" PRId64,
                name, position < 0 ? position - selection->extent : position, j, selection->extent);
    }
    return CG_OK;
}

static cg_status selection_from(const cg_choice *choice, int64_t extent, const char *name, cg_site *site,
                                cg_selection *selection) {
    const cg_tensor *values = &choice->values;
    if (values->dtype == CG_ABSENT)
        return selection_from_slice(choice->slice, extent, name, selection);
    CG_TRY(cg_tensor_check(values, name, site));
    if (cg_dtype_is_float(values->dtype))
        return CG_FAIL(CG_INVALID_TYPE, "%s is %s, but must hold int32 or int64 indices, or booleans", name,
                       cg_dtype_name(values->dtype));
    if (values->rank != 1)
        return CG_FAIL(CG_INVALID_VALUE, "%s has shape %s, but must have one axis", name,
                       cg_shape_text(values->rank, values->shape).text);
    const bool mask = values->dtype == CG_BOOL;
    if (mask && values->shape[0] != extent)
        return CG_FAIL(CG_INVALID_VALUE, "%s is a mask of length %" PRId64 ", but the axis has size %" PRId64,
                       name, values->shape[0], extent);
    *selection = (cg_selection){.kind = mask ? CG_SELECTION_MASK : CG_SELECTION_INDICES,
                                .dtype = values->dtype,
                                .data = values->data,
                                .step = values->shape[0] > 1 ? values->strides[0] : 1,
                                .count = values->shape[0],
                                .extent = extent};
    return !mask && selection->data && site->device.kind == CG_DEVICE_CPU ? check_indices(selection, name)
                                                                          : CG_OK;
}

static bool is_set(cg_slice slice) { return slice.start != 0 || slice.stop != 0 || slice.step != 0; }

static cg_status add_window(const cg_slice window[CG_MAX_SPATIAL], int spatial, const char *name,
                            cg_operand *operand) {
    for (int i = spatial; i < CG_MAX_SPATIAL; i++)
        if (is_set(window[i]))
            return CG_FAIL(CG_INVALID_VALUE, "%s has %d slices, but there are %d spatial axes", name, i + 1,
                           spatial);
    for (int i = 0; i < spatial; i++) {
        const int axis = CG_AXES - spatial + i;
        CG_TRY(selection_from_slice(window[i], operand->view.shape[axis], name, &operand->selections[axis]));
    }
    return CG_OK;
}

cg_status cg_activation_check(cg_activation activation, double negative_slope) {
    if ((unsigned)activation > CG_HARDSWISH)
        return CG_FAIL(CG_INVALID_VALUE, "activation is %d, which is no cg_activation", (int)activation);
    if (activation == CG_LEAKY_RELU && !isfinite((float)negative_slope))
        return CG_FAIL(CG_INVALID_VALUE, "the slope of leaky_relu is %g, but must be finite", negative_slope);
    return CG_OK;
}

static cg_status magnitude_from(const cg_factor *factor, const cg_tensor *tensor, bool batched,
                                const char *name, cg_site *site, cg_coefficient *coefficient) {
    if (factor->tensor.dtype == CG_ABSENT && !(factor->number >= 0 && isfinite(factor->number)))
        return CG_FAIL(CG_INVALID_VALUE, "%s is %g, but must be finite and not negative", name,
                       factor->number);
    return coefficient_from(factor, tensor, batched, name, site, coefficient);
}

cg_status cg_seed_from(const cg_tensor *seed, const char *name, cg_site *site, const int64_t **place) {
    if (seed->dtype == CG_ABSENT)
        return CG_OK;
    CG_TRY(cg_tensor_check(seed, name, site));
    const bool single = cg_tensor_count(seed) == 1;
    if (seed->dtype != CG_INT64 || !single)
        return CG_FAIL(single ? CG_INVALID_TYPE : CG_INVALID_VALUE,
                       "%s is %s of shape %s, but must be one int64", name, cg_dtype_name(seed->dtype),
                       cg_shape_text(seed->rank, seed->shape).text);
    *place = seed->data;
    return CG_OK;
}

static cg_status add_noise(const cg_edits *edits, const cg_operand_names *names, cg_site *site,
                           cg_operand *operand) {
    static const int64_t MOST_INDICES = INT64_C(1) << 53; /* that a double holds */
    CG_TRY(cg_seed_from(&edits->seed_tensor, names->seed, site, &operand->nonlinear.added_seed));
    if (cg_view_count(&operand->view) > MOST_INDICES)
        return CG_FAIL(CG_UNSUPPORTED, "%s has too many elements to draw noise for", names->tensor);
    operand->nonlinear.seed = edits->seed;
    operand->coefficients[CG_INDEX] =
        (cg_coefficient){CG_COEFFICIENT_OFFSET,
                         .array = cg_view_dense(NULL, CG_ABSENT, operand->view.shape, CG_CHANNELS_FIRST)};
    return CG_OK;
}

/* With a seed there is a threshold even if it is 0, so that a schedule that passes through 0 keeps its
 * kernel. */
static cg_status add_nonlinear(const cg_tensor *tensor, const cg_edits *edits, bool batched,
                               const cg_operand_names *names, cg_site *site, cg_operand *operand) {
    CG_TRY(cg_activation_check(edits->activation, edits->negative_slope));
    if ((unsigned)edits->grid > CG_GRID_LOG4)
        return CG_FAIL(CG_INVALID_VALUE, "grid is %d, which is no cg_grid", (int)edits->grid);
    operand->nonlinear = (cg_nonlinear){(int32_t)edits->activation, (int32_t)edits->grid,
                                        edits->activation == CG_LEAKY_RELU ? edits->negative_slope : 0};
    if (edits->threshold.tensor.dtype != CG_ABSENT || edits->threshold.number != 0 ||
        (edits->stochastic && !edits->grid))
        CG_TRY(magnitude_from(&edits->threshold, tensor, batched, names->threshold, site,
                              &operand->coefficients[CG_THRESHOLD]));
    if (edits->grid)
        CG_TRY(magnitude_from(&edits->step, tensor, batched, names->step, site,
                              &operand->coefficients[CG_STEP]));
    else if (edits->step.tensor.dtype != CG_ABSENT || (edits->step.number != 1 && edits->step.number != 0))
        return CG_FAIL(CG_INVALID_VALUE, "%s is given, but no grid", names->step);
    return edits->stochastic ? add_noise(edits, names, site, operand) : CG_OK;
}

_Static_assert((int)CG_STORED_E5M2 == CG_CODES_E5M2 && (int)CG_PACKED_2 == CG_CODES_PACKED_2,
               "the two lists of storages differ");

int64_t cg_packed_bytes(cg_storage storage, int64_t elements) {
    const bool is_packed = storage >= CG_PACKED_8 && storage <= CG_PACKED_2;
    return is_packed ? cg_ceil_div(cg_clamp(elements, 0, CG_MAX_ELEMENTS), CG_BLOCK_ELEMENTS) *
                           (cg_block_code_bytes((int)storage) + (int64_t)sizeof(cg_block_levels))
                     : 0;
}

cg_blocking cg_blocking_of(const cg_tensor *tensor) {
    const int64_t count = cg_tensor_count(tensor), slots = cg_ceil_div(count, CG_BLOCK_ELEMENTS),
                  channels = tensor->rank > 1 && tensor->strides[1] == 1 ? tensor->shape[1] : 1;
    return channels > 1 && count / channels >= CG_BLOCK_ELEMENTS
               ? (cg_blocking){slots, channels, count / channels / CG_BLOCK_ELEMENTS}
               : (cg_blocking){slots, 1, slots};
}

/* A struct of a size that no release had is refused later. */
static cg_storage storage_of(const cg_edits *edits) {
    return edits && edits->size == sizeof *edits ? edits->storage : CG_STORED_PLAIN;
}

cg_tensor cg_operand_memory(const cg_tensor *tensor, const cg_edits *edits) {
    const cg_storage storage = storage_of(edits);
    cg_tensor memory = *tensor;
    if (storage != CG_STORED_PLAIN)
        memory.dtype = CG_BOOL;
    if (storage >= CG_PACKED_8) {
        memory.shape[0] = cg_packed_bytes(storage, cg_tensor_count(tensor));
        memory.strides[0] = memory.rank = 1;
    }
    return memory;
}

bool cg_edits_overlap(const cg_edits *edits, const cg_tensor *other) {
    cg_edits widened;
    if (!edits || cg_current_edits(&edits, &widened) != CG_OK)
        return false;
    const cg_tensor *const parts[] = {&edits->scale.tensor,    &edits->shift.tensor, &edits->channels.values,
                                      &edits->samples.values,  &edits->step.tensor,  &edits->seed_tensor,
                                      &edits->threshold.tensor};
    for (size_t i = 0; i < CG_COUNT_OF(parts); i++)
        if (cg_tensors_overlap(parts[i], other))
            return true;
    return false;
}

cg_status cg_operand_check(const cg_tensor *tensor, const cg_edits *edits, const char *name, cg_site *site) {
    const cg_storage storage = storage_of(edits);
    if (storage == CG_STORED_PLAIN)
        return cg_tensor_check_floats(tensor, name, site);
    if ((unsigned)storage > CG_PACKED_2)
        return CG_FAIL(CG_INVALID_VALUE, "the storage of %s is %d, which is no cg_storage", name,
                       (int)storage);
    cg_tensor outline = *tensor;
    outline.data = NULL;
    CG_TRY(cg_tensor_check_floats(&outline, name, &(cg_site){0}));
    if (storage >= CG_PACKED_8 &&
        (!cg_tensor_is_dense(tensor) || (uintptr_t)tensor->data % sizeof(cg_block_levels)))
        return CG_FAIL(CG_INVALID_VALUE,
                       "%s is packed, so it must be dense, and start at a multiple of 8 bytes", name);
    const cg_tensor memory = cg_operand_memory(tensor, edits);
    return cg_tensor_check(&memory, name, site);
}

cg_status cg_operand_from(const cg_tensor *tensor, const cg_edits *edits, bool batched,
                          const cg_operand_names *names, cg_site *site, cg_operand *operand) {
    *operand = (cg_operand){.view = cg_tensor_view(tensor, batched)};
    if (!edits)
        return CG_OK;
    cg_edits widened;
    CG_TRY(cg_current_edits(&edits, &widened));

    operand->storage = edits->storage;
    operand->codes = edits->storage ? tensor->data : NULL;
    if (edits->storage >= CG_PACKED_8)
        operand->blocking = cg_blocking_of(tensor);

    /* Numbers come as a pair or not at all, so that a schedule passing through 1 or 0 keeps its kernel. */
    const bool numbers = (edits->scale.tensor.dtype == CG_ABSENT && edits->scale.number != 1) ||
                         (edits->shift.tensor.dtype == CG_ABSENT && edits->shift.number != 0);
    if (numbers || edits->scale.tensor.dtype != CG_ABSENT)
        CG_TRY(coefficient_from(&edits->scale, tensor, batched, names->scale, site,
                                &operand->coefficients[CG_SCALE]));
    if (numbers || edits->shift.tensor.dtype != CG_ABSENT)
        CG_TRY(coefficient_from(&edits->shift, tensor, batched, names->shift, site,
                                &operand->coefficients[CG_SHIFT]));

    CG_TRY(add_nonlinear(tensor, edits, batched, names, site, operand));

    if (!batched && (edits->samples.values.dtype != CG_ABSENT || is_set(edits->samples.slice)))
        return CG_FAIL(CG_INVALID_VALUE, "%s is given, but %s has no batch axis", names->samples,
                       names->tensor);
    const int64_t *shape = operand->view.shape;
    CG_TRY(selection_from(&edits->samples, shape[CG_N], names->samples, site, &operand->selections[CG_N]));
    CG_TRY(selection_from(&edits->channels, shape[CG_C], names->channels, site, &operand->selections[CG_C]));
    return add_window(edits->window, tensor->rank - (batched ? 2 : 1), names->window, operand);
}
