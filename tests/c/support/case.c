#include "case.h"

#include "array.h"
#include "check.h"

#define LAYOUTS "first|last|shuffled|sliced|pitched|stepped|flipped|expanded|offset"
#define FACTORS "none|number|channel|sample|plane|full|mask|any"
#define CHOICES "all|slice|mask|int32|int64|quarter|nothing|stray"
#define WINDOWS "all|box|stepped"
#define TYPES "same|f32|f64|bf16|f16"

#define MEMBER(name) #name, offsetof(test_case, name)

const setting case_settings[] = {
    {MEMBER(pass), SETTING_NAME, "forward|input|weight|bias|norms|materialize"},
    {MEMBER(type), SETTING_NAME, TYPES},
    {MEMBER(result_type), SETTING_NAME, TYPES},
    {MEMBER(n)},
    {MEMBER(c)},
    {MEMBER(k)},
    {MEMBER(groups)},
    {MEMBER(unbatched)},
    {MEMBER(size), SETTING_AXES},
    {MEMBER(axes)},
    {MEMBER(taps), SETTING_AXES},
    {MEMBER(stride), SETTING_AXES},
    {MEMBER(dilation), SETTING_AXES},
    {MEMBER(before), SETTING_AXES},
    {MEMBER(after), SETTING_AXES},
    {MEMBER(output_padding), SETTING_AXES},
    {MEMBER(transposed)},
    {MEMBER(same)},
    {MEMBER(bias)},
    {MEMBER(accumulate)},
    {MEMBER(per_sample)},
    {MEMBER(compact)},
    {MEMBER(x_layout), SETTING_FLAGS, LAYOUTS},
    {MEMBER(w_layout), SETTING_FLAGS, LAYOUTS},
    {MEMBER(y_layout), SETTING_FLAGS, LAYOUTS},
    {MEMBER(x.scale), SETTING_NAME, FACTORS},
    {MEMBER(x.shift), SETTING_NAME, FACTORS},
    {MEMBER(x.channels), SETTING_NAME, CHOICES},
    {MEMBER(x.samples), SETTING_NAME, CHOICES},
    {MEMBER(x.window), SETTING_NAME, WINDOWS},
    {MEMBER(x.activation)},
    {MEMBER(dy.scale), SETTING_NAME, FACTORS},
    {MEMBER(dy.shift), SETTING_NAME, FACTORS},
    {MEMBER(dy.channels), SETTING_NAME, CHOICES},
    {MEMBER(dy.samples), SETTING_NAME, CHOICES},
    {MEMBER(dy.window), SETTING_NAME, WINDOWS},
    {MEMBER(dy.activation)},
    {MEMBER(limit)},
    {MEMBER(slice_bytes)},
    {MEMBER(threads)},
    {MEMBER(tf32)},
    {MEMBER(winograd)},
    {MEMBER(benchmark)},
    {MEMBER(deterministic)},
    {MEMBER(one_call)},
    {MEMBER(unguarded)},
    {MEMBER(real)},
    {MEMBER(plant), SETTING_FLAGS, "nothing|nan|inf|huge|zeros|flood"},
    {MEMBER(seed)},
    {NULL},
};

/* Keys that set other members than the one of their name. */
static const setting shorthands[][2] = {
    {{"pad", offsetof(test_case, before), SETTING_AXES}},
    {{"pad", offsetof(test_case, after), SETTING_AXES}},
    {{"layout", offsetof(test_case, x_layout), SETTING_FLAGS, LAYOUTS}},
    {{"layout", offsetof(test_case, w_layout), SETTING_FLAGS, LAYOUTS}},
    {{"layout", offsetof(test_case, y_layout), SETTING_FLAGS, LAYOUTS}},
};

const test_case default_case = {.pass = CG_GRAD_WEIGHT,
                                .type = CG_FLOAT32,
                                .n = 2,
                                .c = 1,
                                .k = 1,
                                .groups = 1,
                                .taps = {1, 1, 1},
                                .stride = {1, 1, 1},
                                .dilation = {1, 1, 1},
                                .limit = CG_DEFAULT_WORKSPACE_LIMIT};

static void read_word(test_case *t, const char *word) {
    bool known = settings_read(case_settings, t, word);
    for (size_t i = 0; i < COUNT_OF(shorthands); i++)
        known |= settings_read(shorthands[i], t, word);
    if (!known)
        DIE("'%s' is no known key=value; try --help", word);
    if (value_of(word, "size")) {
        t->axes = 1;
        for (const char *letter = word; *letter; letter++)
            t->axes += *letter == 'x';
    }
}

void case_read(test_case *t, const char *line) {
    char *copy = strdup(line), *rest = NULL;
    CHECK(copy);
    for (char *word = strtok_r(copy, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        read_word(t, word);
    free(copy);
}

void case_write(FILE *file, const test_case *t) {
    test_case unwritten = default_case;
    unwritten.pass = unwritten.type = unwritten.n = -1; /* always worth reading */
    unwritten.axes = t->axes;
    settings_write(file, case_settings, t, &unwritten, (int)t->axes);
}

static int64_t reach(const test_case *t, int axis) { return (t->taps[axis] - 1) * t->dilation[axis] + 1; }

int64_t case_output_size(const test_case *t, int axis) {
    const int64_t size = t->size[axis], stride = t->stride[axis], padding = t->before[axis] + t->after[axis];
    if (t->same)
        return t->transposed ? size * stride : (size + stride - 1) / stride;
    if (t->transposed)
        return (size - 1) * stride + reach(t, axis) - padding + t->output_padding[axis];
    return size + padding < reach(t, axis) ? 0 : (size + padding - reach(t, axis)) / stride + 1;
}

int64_t case_padding_before(const test_case *t, int axis) {
    if (!t->same)
        return t->before[axis];
    const int64_t input = t->size[axis], output = case_output_size(t, axis);
    const int64_t coarse = t->transposed ? input : output, fine = t->transposed ? output : input;
    const int64_t total = (coarse - 1) * t->stride[axis] + reach(t, axis) - fine;
    return total > 0 ? total / 2 : 0;
}

sample_cost case_sample_cost(const test_case *t) {
    double input_pixels = 1, output_pixels = 1, weight = (double)t->c * (double)t->k / (double)t->groups;
    for (int axis = 0; axis < t->axes; axis++) {
        input_pixels *= (double)t->size[axis];
        output_pixels *= (double)case_output_size(t, axis);
        weight *= (double)t->taps[axis];
    }
    return (sample_cost){.input = input_pixels * (double)t->c,
                         .output = output_pixels * (double)t->k,
                         .weight = weight,
                         .multiply_adds = weight * (t->transposed ? input_pixels : output_pixels)};
}

static void settle_geometry(test_case *t) {
    CHECK(t->axes >= 1 && t->axes <= CG_MAX_SPATIAL && t->groups >= 1);
    t->c = (t->c + t->groups - 1) / t->groups * t->groups;
    t->k = (t->k + t->groups - 1) / t->groups * t->groups;
    for (int axis = 0; axis < CG_MAX_SPATIAL; axis++) {
        const bool used = axis < t->axes;
        if (!used)
            t->size[axis] = t->taps[axis] = t->stride[axis] = t->dilation[axis] = 1;
        if (!used || t->same)
            t->before[axis] = t->after[axis] = t->output_padding[axis] = 0;
        const int64_t extra = t->output_padding[axis];
        if (!t->transposed || (extra >= t->stride[axis] && extra >= t->dilation[axis]))
            t->output_padding[axis] = 0;
        while (case_output_size(t, axis) < 1)
            t->size[axis]++;
    }
}

static void settle_compact(test_case *t) {
    edit_kinds *rows = t->transposed && t->pass == CG_GRAD_WEIGHT ? &t->x : &t->dy;
    edit_kinds *columns = rows == &t->x ? &t->dy : &t->x;
    if (t->groups > 1)
        columns->channels = CHOICE_ALL;
    if (columns->channels == CHOICE_MASK)
        columns->channels = CHOICE_INT32;
    if (rows->channels == CHOICE_MASK || (rows->channels == CHOICE_ALL && columns->channels == CHOICE_ALL))
        rows->channels = CHOICE_INT64;
}

/* Expanding the tensor that is written would make it overlap itself. */
static void settle_result(test_case *t) {
    if (t->pass == CG_GRAD_INPUT)
        t->x_layout &= ~LAYOUT_EXPANDED;
    if (!case_reads_weight(t))
        t->w_layout &= ~LAYOUT_EXPANDED;
    if (!case_reads_grad_output(t))
        t->y_layout &= ~LAYOUT_EXPANDED;
    if (t->pass == PASS_MATERIALIZE)
        t->accumulate = 0;
    if (t->result_type == t->type)
        t->result_type = 0;
}

/* Sums over narrower types are float32, so they do not fit a float64 result beyond that range. An expanded
 * tensor would repeat a huge value, and the slices of one sum could then overflow in opposite directions. */
static void settle_huge(test_case *t) {
    if (t->result_type == CG_FLOAT64)
        t->result_type = 0;
    t->x_layout &= ~LAYOUT_EXPANDED;
    t->y_layout &= ~LAYOUT_EXPANDED;
}

void case_settle(test_case *t) {
    settle_geometry(t);
    if (t->plant & PLANT_HUGE)
        settle_huge(t);
    settle_result(t);
    if (t->pass != CG_GRAD_WEIGHT && t->pass != CG_GRAD_BIAS)
        t->per_sample = t->compact = 0;
    if (t->pass != CG_FORWARD)
        t->bias = 0;
    if (t->per_sample || t->pass == CG_WEIGHT_NORMS)
        t->unbatched = 0;
    if (t->unbatched)
        t->n = 1;
    if (t->unbatched || t->n == 0)
        t->x.samples = t->dy.samples = CHOICE_ALL;
    if (!case_reads_input(t))
        t->x = (edit_kinds){0};
    if (!case_reads_grad_output(t))
        t->dy = (edit_kinds){0};
    if (t->compact)
        settle_compact(t);
}
