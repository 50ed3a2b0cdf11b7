#include "call.h"

#include "check.h"
#include "device.h"
#include "plant.h"

enum { GUARD_BYTES = 4 * DEVICE_ALIGNMENT };

int64_t call_guard_bytes(const call *c) { return c->t.unguarded ? 0 : GUARD_BYTES; }

static void place(call *c, array *a, int64_t layout, int channel_axis) {
    const int fill = a == &c->result ? FILL_TINY : FILL_NAN;
    array_place(a, (placement){layout, channel_axis, call_guard_bytes(c), fill}, &c->r);
}

/* Small integers keep every sum exact in float32, in any order, and fit TF32. */
static void fill(call *c, array *a) {
    for (int64_t i = 0; i < a->count; i++)
        a->values[i] = c->t.real ? 2 * random_unit(&c->r) - 0.9 : (double)ONE_OF(&c->r, -3, -2, -1, 1, 2, 3);
}

static int64_t draw_vector_layout(rng *r) {
    return percent(r, 70) ? 0 : ONE_OF(r, LAYOUT_STEPPED, LAYOUT_FLIPPED, LAYOUT_OFFSET);
}

/* ---- Choices ---- */

static void select_nothing(selection *s, int64_t extent) {
    s->holds = allocate(extent, sizeof *s->holds);
    s->entries = allocate(2 * extent, sizeof *s->entries);
}

static void select_position(selection *s, int64_t position) {
    s->holds[position] = true;
    s->entries[s->count++] = position;
}

/* Most of the axis, so that the result is seldom zero. */
static cg_slice select_slice(selection *s, int64_t extent, bool stepped, rng *r) {
    const int64_t low = random_between(r, 0, extent / 3),
                  high = extent - 1 - random_between(r, 0, extent / 3);
    const int64_t step = stepped ? ONE_OF(r, 1, 2, 2, 3, -1, -2) : 1;
    const cg_slice slice = step > 0 ? (cg_slice){low, high + 1, step} : (cg_slice){high, low - 1, step};
    for (int64_t position = slice.start; position >= low && position <= high; position += step)
        select_position(s, position);
    return slice;
}

static void select_mask(selection *s, int64_t extent, rng *r) {
    s->values = array_create(CG_BOOL, 1, &extent);
    const int64_t certain = random_between(r, 0, extent - 1);
    for (int64_t position = 0; position < extent; position++) {
        if (position == certain || percent(r, 60)) {
            select_position(s, position);
            s->values.values[position] = (double)ONE_OF(r, 1, 1, 1, 2, 255);
        }
    }
}

static void select_indices(selection *s, int64_t kind, int64_t extent, rng *r) {
    int64_t count = kind == CHOICE_QUARTER ? (extent + 3) / 4 : random_between(r, extent / 2 + 1, 2 * extent);
    count = kind == CHOICE_NOTHING ? 0 : count;
    s->values = array_create(kind == CHOICE_INT32 ? CG_INT32 : CG_INT64, 1, &count);
    CHECK(s->values.values);
    while (s->count < count) {
        const int64_t position = random_between(r, 0, extent - 1);
        if (kind == CHOICE_QUARTER && s->holds[position])
            continue;
        const bool from_the_end = kind != CHOICE_QUARTER && percent(r, 20);
        s->values.values[s->count] = (double)(from_the_end ? position - extent : position);
        select_position(s, position);
    }
    if (kind == CHOICE_STRAY) {
        const int64_t stray = ONE_OF(r, extent, -extent - 1, INT64_C(1) << 32);
        s->values.values[random_between(r, 0, count - 1)] = (double)stray;
    }
}

static cg_choice choose(call *c, selection *s, int64_t kind, int64_t extent) {
    select_nothing(s, extent);
    c->has_stray_index |= kind == CHOICE_STRAY;
    if (kind == CHOICE_ALL) {
        for (int64_t position = 0; position < extent; position++)
            select_position(s, position);
        return (cg_choice){0};
    }
    if (kind == CHOICE_SLICE)
        return (cg_choice){.slice = select_slice(s, extent, percent(&c->r, 50), &c->r)};
    if (kind == CHOICE_NOTHING && percent(&c->r, 50))
        return (cg_choice){.slice = {.step = 1}};
    if (kind == CHOICE_MASK)
        select_mask(s, extent, &c->r);
    else
        select_indices(s, kind, extent, &c->r);
    place(c, &s->values, draw_vector_layout(&c->r), 0);
    return (cg_choice){.values = s->values.tensor};
}

static cg_slice choose_window(call *c, selection *s, int64_t kind, int64_t extent) {
    if (kind == WINDOW_ALL || percent(&c->r, 20))
        return choose(c, s, CHOICE_ALL, extent).slice;
    select_nothing(s, extent);
    return select_slice(s, extent, kind == WINDOW_STEPPED, &c->r);
}

bool operand_holds(const operand *o, const int64_t *index) {
    for (int axis = 0; axis < o->data.tensor.rank; axis++)
        if (!o->axes[axis].holds[index[axis]])
            return false;
    return true;
}

/* ---- Scale and shift ---- */

int64_t broadcast_position(const array *factor, const operand *o, const int64_t *index) {
    const int64_t *own_index = index + o->data.tensor.rank - factor->tensor.rank;
    int64_t position = 0;
    for (int axis = 0; axis < factor->tensor.rank; axis++) {
        const int64_t extent = factor->tensor.shape[axis];
        position = position * extent + (extent == 1 ? 0 : own_index[axis]);
    }
    return position;
}

/* So few bits that a product with a 16-bit number is exact in float32, fused with the shift or not. */
static double draw_factor_value(call *c) {
    return c->t.real ? (double)random_between(&c->r, -15, 15) / 8 : (double)ONE_OF(&c->r, -2, -1, 1, 2, 2);
}

static bool factor_varies(int64_t kind, int axis, int channel_axis, rng *r) {
    switch (kind) {
    case FACTOR_CHANNEL:
        return axis == channel_axis;
    case FACTOR_SAMPLE:
        return axis < channel_axis;
    case FACTOR_PLANE:
        return axis <= channel_axis;
    default:
        return kind != FACTOR_ANY || percent(r, 50);
    }
}

static array create_factor_array(call *c, const operand *o, int64_t kind) {
    const cg_tensor *tensor = &o->data.tensor;
    int64_t shape[CG_MAX_RANK] = {0};
    for (int axis = 0; axis < tensor->rank; axis++)
        shape[axis] = factor_varies(kind, axis, o->channel_axis, &c->r) ? tensor->shape[axis] : 1;
    int dropped = 0;
    while (dropped < tensor->rank && shape[dropped] == 1 && percent(&c->r, 70))
        dropped++;
    if (dropped == tensor->rank - 1 && shape[dropped] == tensor->shape[o->channel_axis])
        dropped--; /* a vector as long as the channels is refused as ambiguous */
    int64_t dtype = percent(&c->r, 70) ? tensor->dtype : CG_FLOAT32;
    if (kind == FACTOR_ANY)
        dtype = ONE_OF(&c->r, CG_FLOAT32, CG_FLOAT64, CG_BFLOAT16, CG_FLOAT16, CG_BOOL);
    return array_create(kind == FACTOR_MASK ? CG_BOOL : (cg_dtype)dtype, tensor->rank - dropped,
                        shape + dropped);
}

static void create_factor(call *c, operand *o, int64_t kind, int64_t layout, array *a, cg_factor *factor) {
    if (kind == FACTOR_NUMBER)
        factor->number = draw_factor_value(c);
    if (kind == FACTOR_NONE || kind == FACTOR_NUMBER)
        return;
    *a = create_factor_array(c, o, kind);
    const bool is_mask = a->tensor.dtype == CG_BOOL;
    for (int64_t i = 0; i < a->count; i++)
        a->values[i] = is_mask ? (double)ONE_OF(&c->r, 0, 1, 1, 1, 128) : NAN;
    int64_t index[CG_MAX_RANK] = {0};
    for (int64_t i = 0; i < o->data.count; i++, next_index(&o->data.tensor, index)) {
        double *value = &a->values[broadcast_position(a, o, index)];
        if (isnan(*value) && operand_holds(o, index))
            *value = draw_factor_value(c);
    }
    const int channel_axis = o->channel_axis - (o->data.tensor.rank - a->tensor.rank);
    layout = kind == FACTOR_ANY ? LAYOUT_SHUFFLED | draw_vector_layout(&c->r) : layout & LAYOUT_LAST;
    place(c, a, layout, channel_axis < 0 ? 0 : channel_axis);
    factor->tensor = a->tensor;
}

/* ---- Tensors ---- */

static const cg_edits *create_operand(call *c, operand *o, const edit_kinds *kinds, int64_t layout) {
    const cg_tensor *tensor = &o->data.tensor;
    const int channel_axis = o->channel_axis = !c->t.unbatched;
    o->edits = (cg_edits)CG_EDITS_INIT;
    if (!c->t.unbatched)
        o->edits.samples = choose(c, &o->axes[0], kinds->samples, tensor->shape[0]);
    o->edits.channels = choose(c, &o->axes[channel_axis], kinds->channels, tensor->shape[channel_axis]);
    for (int i = 0, axis = channel_axis + 1; axis < tensor->rank; i++, axis++)
        o->edits.window[i] = choose_window(c, &o->axes[axis], kinds->window, tensor->shape[axis]);
    create_factor(c, o, kinds->scale, layout, &o->scale, &o->edits.scale);
    create_factor(c, o, kinds->shift, layout, &o->shift, &o->edits.shift);
    o->edits.activation = (cg_activation)kinds->activation;
    o->edits.negative_slope = 0.25;

    fill(c, &o->data);
    plant(&c->t, &o->data, o == &c->input ? ROLE_INPUT : ROLE_GRAD_OUTPUT, &c->r);
    int64_t index[CG_MAX_RANK] = {0};
    const bool has_choice = kinds->channels || kinds->samples || kinds->window;
    /* In an expanded tensor, an element left out may be one that is chosen too. */
    for (int64_t i = 0; has_choice && !(layout & LAYOUT_EXPANDED) && i < o->data.count; i++) {
        o->data.values[i] = operand_holds(o, index) ? o->data.values[i] : NAN;
        next_index(tensor, index);
    }
    place(c, &o->data, layout, channel_axis);
    return has_choice || kinds->scale || kinds->shift || kinds->activation ? &o->edits : NULL;
}

static void create_shapes(call *c) {
    const test_case *t = &c->t;
    int64_t input[CG_MAX_RANK] = {t->n, t->c}, output[CG_MAX_RANK] = {t->n, t->k};
    int64_t weight[CG_MAX_RANK] = {t->transposed ? t->c : t->k, (t->transposed ? t->k : t->c) / t->groups};
    for (int axis = 0; axis < t->axes; axis++) {
        input[2 + axis] = t->size[axis];
        output[2 + axis] = case_output_size(t, axis);
        weight[2 + axis] = t->taps[axis];
    }
    const int rank = 2 + (int)t->axes, skipped = t->unbatched != 0;
    c->input.data = array_create((cg_dtype)t->type, rank - skipped, input + skipped);
    c->grad_output.data = array_create((cg_dtype)t->type, rank - skipped, output + skipped);
    c->weight = array_create((cg_dtype)t->type, rank, weight);
}

/* The shape of a weight or bias gradient. */
static cg_tensor gradient_shape(const call *c) {
    const test_case *t = &c->t;
    const bool is_bias = t->pass == CG_GRAD_BIAS;
    cg_tensor gradient = is_bias ? (cg_tensor){.rank = 1, .shape = {t->k}} : c->weight.tensor;
    const int outputs_axis = t->transposed && !is_bias;
    if (t->compact && t->dy.channels)
        gradient.shape[outputs_axis] = c->grad_output.axes[c->grad_output.channel_axis].count;
    if (t->compact && t->x.channels)
        gradient.shape[!outputs_axis] = c->input.axes[c->input.channel_axis].count;
    if (t->per_sample) {
        memmove(gradient.shape + 1, gradient.shape, gradient.rank++ * sizeof(int64_t));
        gradient.shape[0] = t->n;
    }
    return gradient;
}

static void create_result(call *c) {
    const test_case *t = &c->t;
    cg_tensor like = t->pass == CG_FORWARD ? c->grad_output.data.tensor : c->input.data.tensor;
    int64_t layout = t->pass == CG_GRAD_INPUT ? t->x_layout : t->y_layout;
    int channel_axis = !t->unbatched;
    if (t->pass == CG_GRAD_WEIGHT || t->pass == CG_GRAD_BIAS || t->pass == CG_WEIGHT_NORMS) {
        like = t->pass == CG_WEIGHT_NORMS ? (cg_tensor){.rank = 1, .shape = {t->n}} : gradient_shape(c);
        layout = t->w_layout;
        channel_axis = t->per_sample ? 2 : 1;
    }
    c->result = array_create((cg_dtype)(t->result_type ? t->result_type : t->type), like.rank, like.shape);
    fill(c, &c->result);
    plant(t, &c->result, ROLE_ADDEND, &c->r);
    for (int64_t i = 0; !t->accumulate && i < c->result.count; i++)
        c->result.values[i] = NAN;
    place(c, &c->result, layout, channel_axis);
}

static void describe(call *c) {
    const test_case *t = &c->t;
    cg_conv *conv = &c->conv;
    conv->pass = (cg_pass)t->pass;
    conv->input = t->pass == CG_GRAD_BIAS ? (cg_tensor){0} : c->input.data.tensor;
    conv->grad_output = t->pass == CG_FORWARD ? (cg_tensor){0} : c->grad_output.data.tensor;
    conv->weight = t->pass == CG_GRAD_BIAS && !t->unbatched ? (cg_tensor){0} : c->weight.tensor;
    conv->bias = c->bias.tensor;
    conv->result = c->result.tensor;
    memcpy(conv->stride, t->stride, sizeof t->stride);
    memcpy(conv->dilation, t->dilation, sizeof t->dilation);
    memcpy(conv->padding_before, t->before, sizeof t->before);
    memcpy(conv->padding_after, t->after, sizeof t->after);
    memcpy(conv->output_padding, t->output_padding, sizeof t->output_padding);
    conv->groups = t->groups;
    conv->transposed = t->transposed;
    conv->same_padding = t->same;
    conv->accumulate = t->accumulate;
    conv->per_sample = t->per_sample;
    conv->compact = t->compact;
    conv->allow_tf32 = t->tf32;
    conv->allow_winograd = t->winograd;
    conv->deterministic = t->deterministic;
    conv->benchmark = t->benchmark;
    conv->threads = (int32_t)t->threads;
    conv->workspace_limit = (size_t)t->limit;
}

call *call_create(const test_case *t) {
    call *c = allocate(1, sizeof *c);
    *c = (call){.t = *t, .conv = CG_CONV_INIT, .r = {(uint64_t)t->seed}};
    create_shapes(c);
    if (case_reads_input(t))
        c->conv.input_edits = create_operand(c, &c->input, &t->x, t->x_layout);
    if (case_reads_grad_output(t))
        c->conv.grad_output_edits = create_operand(c, &c->grad_output, &t->dy, t->y_layout);
    if (case_reads_weight(t)) {
        fill(c, &c->weight);
        plant(t, &c->weight, ROLE_WEIGHT, &c->r);
        place(c, &c->weight, t->w_layout, 1);
    }
    if (t->bias) {
        c->bias = array_create((cg_dtype)t->type, 1, &t->k);
        fill(c, &c->bias);
        plant(t, &c->bias, ROLE_ADDEND, &c->r);
        place(c, &c->bias, t->w_layout, 0);
    }
    create_result(c);
    describe(c);
    return c;
}

enum { OPERAND_ARRAYS = 5, READ_ARRAYS = 2 + 2 * OPERAND_ARRAYS };

static void list_read_arrays(call *c, array *arrays[READ_ARRAYS]) {
    operand *x = &c->input, *dy = &c->grad_output;
    array *const all[READ_ARRAYS] = {
        &c->weight,         &c->bias,  &x->data,   &x->scale,  &x->shift,           &x->axes[0].values,
        &x->axes[1].values, &dy->data, &dy->scale, &dy->shift, &dy->axes[0].values, &dy->axes[1].values};
    memcpy(arrays, all, sizeof all);
}

bool call_operands_are_intact(call *c) {
    array *arrays[READ_ARRAYS];
    list_read_arrays(c, arrays);
    for (int i = 0; i < READ_ARRAYS; i++)
        if (!buffer_is_intact(&arrays[i]->storage, 0, arrays[i]->storage.bytes))
            return false;
    return true;
}

void call_destroy(call *c) {
    array *arrays[READ_ARRAYS];
    list_read_arrays(c, arrays);
    for (int i = 0; i < READ_ARRAYS; i++)
        array_destroy(arrays[i]);
    for (int axis = 0; axis < CG_MAX_RANK; axis++) {
        free(c->input.axes[axis].holds);
        free(c->input.axes[axis].entries);
        free(c->grad_output.axes[axis].holds);
        free(c->grad_output.axes[axis].entries);
    }
    array_destroy(&c->result);
    free(c);
}
