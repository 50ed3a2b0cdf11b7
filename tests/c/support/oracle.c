#include "oracle.h"

#include "check.h"
#include "number.h"

enum { AXES = CG_MAX_SPATIAL };

/* Every tensor of the convolution, dense and in double. The pass adds into one of them. */
typedef struct dense {
    const test_case *t;
    double *input, *weight, *output;
    bool *input_left_out, *output_left_out; /* by a choice: such an element is in no term */
    int64_t input_pixels, output_pixels, taps;
    int64_t output_size[AXES], padding[AXES];
} dense;

static double in_mode(double value, oracle_mode mode) {
    return mode == ORACLE_MAGNITUDES ? fabs(value) : value;
}

static double factor_at(const operand *o, const array *a, const cg_factor *factor, const int64_t *index) {
    return a->values ? a->values[broadcast_position(a, o, index)] : factor->number;
}

static double rectified(const cg_edits *edits, double value) {
    if (edits->activation && value < 0)
        return edits->activation == CG_LEAKY_RELU ? value * edits->negative_slope : 0;
    return edits->activation == CG_RELU6 && value > 6 ? 6 : value;
}

static void materialize(const operand *o, oracle_mode mode, double *values, bool *left_out) {
    const cg_dtype dtype = o->data.tensor.dtype;
    int64_t index[CG_MAX_RANK] = {0};
    for (int64_t i = 0; i < o->data.count; i++, next_index(&o->data.tensor, index)) {
        left_out[i] = !operand_holds(o, index);
        if (left_out[i])
            continue;
        const double scaled = o->data.values[i] * factor_at(o, &o->scale, &o->edits.scale, index);
        const double sum =
            in_mode(scaled, mode) + in_mode(factor_at(o, &o->shift, &o->edits.shift, index), mode);
        const double value = dtype == CG_FLOAT64 ? sum : (float)sum;
        values[i] = round_to(dtype, mode == ORACLE_MAGNITUDES ? value : rectified(&o->edits, value));
    }
}

/* The products of one weight with a row of pairs of input and output, which start at these offsets. */
static void multiply_row(const dense *d, double *weight, int64_t input, int64_t output, int64_t count) {
    const test_case *t = d->t;
    const int64_t input_step = t->transposed ? 1 : t->stride[2],
                  output_step = t->transposed ? t->stride[2] : 1;
    const double factor = *weight;
    double sum = 0;
    for (int64_t i = 0; i < count; i++, input += input_step, output += output_step) {
        if (d->input_left_out[input] || d->output_left_out[output])
            continue;
        if (t->pass == CG_FORWARD)
            d->output[output] += factor * d->input[input];
        else if (t->pass == CG_GRAD_INPUT)
            d->input[input] += factor * d->output[output];
        else
            sum += d->input[input] * d->output[output];
    }
    *weight += sum;
}

/* Along one axis, a tap pairs position `coarse + i` with `fine + i * stride`, for i below `count`. The coarse
 * side is the output of a convolution and the input of a transposed one. */
typedef struct pairing {
    int64_t coarse, fine, count;
} pairing;

static pairing pair_up(const dense *d, int axis, int64_t tap) {
    const test_case *t = d->t;
    const int64_t coarse_size = t->transposed ? t->size[axis] : d->output_size[axis];
    const int64_t fine_size = t->transposed ? d->output_size[axis] : t->size[axis];
    pairing p = {0};
    for (int64_t coarse = 0; coarse < coarse_size; coarse++) {
        const int64_t fine = coarse * t->stride[axis] + tap * t->dilation[axis] - d->padding[axis];
        if (fine >= 0 && fine < fine_size && p.count++ == 0)
            p.coarse = coarse, p.fine = fine;
    }
    return p;
}

/* One weight, with one channel of one sample on either side. */
static void multiply_planes(const dense *d, const pairing p[AXES], double *weight, int64_t input,
                            int64_t output) {
    const test_case *t = d->t;
    const int64_t *in = t->size, *out = d->output_size;
    for (int64_t i = 0; i < p[0].count; i++) {
        for (int64_t j = 0; j < p[1].count; j++) {
            const int64_t coarse[AXES] = {p[0].coarse + i, p[1].coarse + j, p[2].coarse};
            const int64_t fine[AXES] = {p[0].fine + i * t->stride[0], p[1].fine + j * t->stride[1],
                                        p[2].fine};
            const int64_t *a = t->transposed ? coarse : fine, *b = t->transposed ? fine : coarse;
            multiply_row(d, weight, input + (a[0] * in[1] + a[1]) * in[2] + a[2],
                         output + (b[0] * out[1] + b[1]) * out[2] + b[2], p[2].count);
        }
    }
}

/* Sample n has its weights at weight + n * weight_step. */
static void convolve(const dense *d, int64_t weight_step) {
    const test_case *t = d->t;
    const int64_t rows = t->transposed ? t->c : t->k, columns = (t->transposed ? t->k : t->c) / t->groups;
    for (int64_t tap = 0; tap < d->taps; tap++) {
        const pairing p[AXES] = {pair_up(d, 0, tap / t->taps[2] / t->taps[1]),
                                 pair_up(d, 1, tap / t->taps[2] % t->taps[1]),
                                 pair_up(d, 2, tap % t->taps[2])};
        for (int64_t filter = 0; filter < rows * columns; filter++) {
            const int64_t row = filter / columns,
                          partner = row / (rows / t->groups) * columns + filter % columns;
            const int64_t in = t->transposed ? row : partner, out = t->transposed ? partner : row;
            for (int64_t n = 0; n < t->n; n++)
                multiply_planes(d, p, d->weight + n * weight_step + filter * d->taps + tap,
                                (n * t->c + in) * d->input_pixels, (n * t->k + out) * d->output_pixels);
        }
    }
}

/* The channels that a compact result keeps, or NULL where it keeps all. */
static const selection *kept_channels(const test_case *t, const operand *o, const edit_kinds *kinds) {
    return t->compact && kinds->channels ? &o->axes[o->channel_axis] : NULL;
}

/* Copies from `full`, which is [samples, rows, columns, taps], what the result keeps of it. */
static void keep_gradient(const call *c, const double *full, const int64_t shape[4], double *result) {
    const selection *outputs = kept_channels(&c->t, &c->grad_output, &c->t.dy);
    const selection *inputs = kept_channels(&c->t, &c->input, &c->t.x);
    const bool swapped = c->t.transposed && c->t.pass == CG_GRAD_WEIGHT;
    const selection *rows = swapped ? inputs : outputs, *columns = swapped ? outputs : inputs;
    for (int64_t n = 0; n < shape[0]; n++) {
        for (int64_t i = 0; i < (rows ? rows->count : shape[1]); i++) {
            for (int64_t j = 0; j < (columns ? columns->count : shape[2]); j++, result += shape[3]) {
                const int64_t row = rows ? rows->entries[i] : i, column = columns ? columns->entries[j] : j;
                memcpy(result, full + ((n * shape[1] + row) * shape[2] + column) * shape[3],
                       shape[3] * sizeof *full);
            }
        }
    }
}

static void compute_weight_gradient(const call *c, dense *d, double *result) {
    const bool apart = c->t.per_sample || c->t.pass == CG_WEIGHT_NORMS;
    const int64_t count = c->weight.count, *shape = c->weight.tensor.shape, samples = apart ? c->t.n : 1;
    d->weight = allocate(samples * count, sizeof(double));
    convolve(d, apart ? count : 0);
    if (c->t.pass == CG_GRAD_WEIGHT) {
        keep_gradient(c, d->weight, (const int64_t[]){samples, shape[0], shape[1], d->taps}, result);
        return;
    }
    for (int64_t n = 0; n < samples; n++) {
        for (int64_t i = n * count; i < (n + 1) * count; i++)
            result[n] += d->weight[i] * d->weight[i];
        result[n] = sqrt(result[n]);
    }
}

static void compute_bias_gradient(const call *c, const dense *d, double *result) {
    const int64_t samples = c->t.per_sample ? c->t.n : 1;
    double *full = allocate(samples * c->t.k, sizeof *full);
    const double *value = d->output;
    for (int64_t n = 0; n < c->t.n; n++)
        for (int64_t k = 0; k < c->t.k; k++)
            for (int64_t pixel = 0; pixel < d->output_pixels; pixel++)
                full[(c->t.per_sample ? n : 0) * c->t.k + k] += *value++;
    keep_gradient(c, full, (const int64_t[]){samples, c->t.k, 1, 1}, result);
    free(full);
}

static void compute_image(const call *c, dense *d, oracle_mode mode, double *result) {
    d->weight = allocate(c->weight.count, sizeof(double));
    for (int64_t i = 0; i < c->weight.count; i++)
        d->weight[i] = in_mode(c->weight.values[i], mode);
    if (case_reads_weight(&c->t))
        convolve(d, 0);
    memcpy(result, c->t.pass == CG_FORWARD ? d->output : d->input, c->result.count * sizeof *result);
    for (int64_t i = 0; c->t.bias && i < c->result.count; i++)
        result[i] += in_mode(c->bias.values[i / d->output_pixels % c->t.k], mode);
}

/* The same case with its unused axes first, so that the innermost loop is a long one. */
static test_case with_three_axes(test_case t) {
    int64_t *const members[] = {t.size, t.taps, t.stride, t.dilation, t.before, t.after, t.output_padding};
    for (; t.axes < AXES; t.axes++) {
        for (size_t i = 0; i < COUNT_OF(members); i++) {
            const int64_t unused = members[i][AXES - 1];
            memmove(members[i] + 1, members[i], (AXES - 1) * sizeof unused);
            members[i][0] = unused;
        }
    }
    return t;
}

double *oracle_compute(const call *c, oracle_mode mode) {
    const test_case t = with_three_axes(c->t);
    dense d = {.t = &t, .input_pixels = 1, .output_pixels = 1, .taps = 1};
    for (int axis = 0; axis < AXES; axis++) {
        d.padding[axis] = case_padding_before(&t, axis);
        d.output_pixels *= d.output_size[axis] = case_output_size(&t, axis);
        d.input_pixels *= t.size[axis];
        d.taps *= t.taps[axis];
    }
    d.input = allocate(c->input.data.count, sizeof(double));
    d.output = allocate(c->grad_output.data.count, sizeof(double));
    d.input_left_out = allocate(c->input.data.count, sizeof(bool));
    d.output_left_out = allocate(c->grad_output.data.count, sizeof(bool));
    if (case_reads_input(&t))
        materialize(&c->input, mode, d.input, d.input_left_out);
    if (case_reads_grad_output(&t))
        materialize(&c->grad_output, mode, d.output, d.output_left_out);

    double *result = allocate(c->result.count, sizeof *result);
    if (t.pass == CG_GRAD_WEIGHT || t.pass == CG_WEIGHT_NORMS)
        compute_weight_gradient(c, &d, result);
    else if (t.pass == CG_GRAD_BIAS)
        compute_bias_gradient(c, &d, result);
    else
        compute_image(c, &d, mode, result);
    for (int64_t i = 0; t.accumulate && i < c->result.count; i++)
        result[i] += in_mode(c->result.values[i], mode);
    free(d.input);
    free(d.weight);
    free(d.output);
    free(d.input_left_out);
    free(d.output_left_out);
    return result;
}
