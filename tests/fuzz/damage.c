#include "damage.h"

#include "../c/support/call.h"
#include "../c/support/check.h"

enum { MOST_WOUNDS = 4 };

/* At or beside a power of two, of either sign. */
static int64_t take_number(bytes *b) {
    const uint64_t power = (uint64_t)1
                           << TAKE_ONE_OF(b, 0, 1, 2, 3, 8, 16, 24, 30, 31, 32, 40, 47, 48, 62, 63);
    const uint64_t number = power + (uint64_t)TAKE_ONE_OF(b, 0, -1, 1);
    return (int64_t)(take(b, 0, 3) == 3 ? -number : number);
}

static void damage_tensor(cg_tensor *tensor, bytes *b) {
    const int64_t axis = take(b, 0, CG_MAX_RANK - 1), part = take(b, 0, 5);
    if (part == 0)
        tensor->rank = (int32_t)take(b, -1, CG_MAX_RANK + 1);
    else if (part == 1)
        tensor->dtype = (cg_dtype)take(b, -1, CG_BOOL + 1);
    else
        (part == 2 ? tensor->strides : tensor->shape)[axis] = take_number(b);
}

/* Lists of indices are left alone, since checking reads them. */
static void damage_edits(cg_edits *edits, bytes *b) {
    cg_slice *const slices[] = {&edits->channels.slice, &edits->samples.slice, &edits->window[0],
                                &edits->window[1], &edits->window[2]};
    cg_slice *slice = slices[take(b, 0, COUNT_OF(slices) - 1)];
    int64_t *const numbers[] = {&slice->start, &slice->stop, &slice->step};
    const int64_t part = take(b, 0, COUNT_OF(numbers) + 1);
    if (part < 2)
        damage_tensor(part ? &edits->shift.tensor : &edits->scale.tensor, b);
    else
        *numbers[part - 2] = take_number(b);
}

static void damage_call(call *c, bytes *b) {
    cg_conv *conv = &c->conv;
    cg_tensor *const tensors[] = {&conv->input, &conv->weight, &conv->bias, &conv->grad_output,
                                  &conv->result};
    const int64_t axis = take(b, 0, CG_MAX_SPATIAL - 1), part = take(b, 0, 2);
    int64_t *const numbers[] = {
        &conv->stride[axis],         &conv->dilation[axis],      &conv->groups,
        &conv->padding_before[axis], &conv->padding_after[axis], &conv->output_padding[axis]};
    const int64_t which = take(b, 0, UINT8_MAX);
    if (part == 0)
        *numbers[which % COUNT_OF(numbers)] = take_number(b);
    else if (part == 1)
        damage_tensor(tensors[which % COUNT_OF(tensors)], b);
    else
        damage_edits(which % 2 ? &c->input.edits : &c->grad_output.edits, b);
}

static bool is_planned_or_refused(cg_conv *conv, bool refit) {
    cg_tensor fitting;
    if (refit && cg_conv_result(conv, &fitting) == CG_OK)
        conv->result = fitting;
    cg_plan *plan = NULL;
    const cg_status status = cg_plan_create(conv, NULL, &plan);
    const bool refused = status == CG_INVALID_VALUE || status == CG_INVALID_TYPE;
    const bool sound = status == CG_OK ? plan && cg_plan_workspace(plan) <= conv->workspace_limit
                                       : refused && !plan && cg_last_error()[0];
    if (!sound)
        printf("status %d: %s\n", status, cg_last_error());
    cg_plan_destroy(plan);
    return sound;
}

bool survives_damage(const test_case *t, bytes *b) {
    call *c = call_create(t);
    for (int64_t wounds = take(b, 1, MOST_WOUNDS); wounds > 0; wounds--)
        damage_call(c, b);
    const bool sound = is_planned_or_refused(&c->conv, take(b, 0, 1)) &&
                       buffer_is_intact(&c->result.storage, 0, c->result.storage.bytes);
    call_destroy(c);
    return sound;
}
