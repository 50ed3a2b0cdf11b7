/* Sizes and strides beyond 32 bits, with little memory behind them. With the argument "cuda", plans for a
 * GPU. */
#include <sys/mman.h>
#include <unistd.h>

#include "support/check.h"
#include "support/device.h"
#include "support/draw.h"
#include "support/number.h"
#include "support/trial.h"

enum { SPREAD_CASES = TRIALS(300), PLANNED_CASES = TRIALS(10000), MOST_SPREAD_POSITIONS = 40 };

/* ---- Small tensors, spread far apart ---- */

typedef struct spread {
    const array *home;
    cg_tensor far;
    char *reserved;
    size_t bytes;
} spread;

static char *element_of(const cg_tensor *tensor, const int64_t *index) {
    char *element = tensor->data;
    for (int axis = 0; axis < tensor->rank; axis++)
        element += index[axis] * tensor->strides[axis] * element_bytes(tensor->dtype);
    return element;
}

static void copy_elements(const cg_tensor *to, const cg_tensor *from, int64_t count) {
    int64_t index[CG_MAX_RANK] = {0};
    for (int64_t i = 0; i < count; i++, next_index(to, index))
        memcpy(element_of(to, index), element_of(from, index), element_bytes(to->dtype));
}

/* Moves a dense tensor so that one of its axes reaches past 2^32 elements. Between its positions lies
 * address space that faults when touched. */
static spread spread_out(const array *home, cg_tensor *in_call, rng *r) {
    spread s = {home, home->tensor};
    const int axis = (int)random_between(r, 0, s.far.rank - 1);
    if (!s.far.data || home->count == 0 || s.far.shape[axis] < 2 || s.far.shape[axis] > MOST_SPREAD_POSITIONS)
        return s;
    const int64_t positions = s.far.shape[axis], size = element_bytes(s.far.dtype),
                  page = sysconf(_SC_PAGESIZE);
    s.far.strides[axis] = ((INT64_C(1) << 32) / (positions - 1) / page + 1) * page;
    const int64_t pitch = s.far.strides[axis] * size;
    s.bytes = positions * pitch;
    s.far.data = s.reserved =
        mmap(NULL, s.bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(s.reserved != MAP_FAILED);
    for (int64_t i = 0; i < positions; i++)
        CHECK(mprotect(s.reserved + i * pitch, home->count * size, PROT_READ | PROT_WRITE) == 0);
    copy_elements(&s.far, &home->tensor, home->count);
    *in_call = s.far;
    return s;
}

static void bring_home(const spread *s) {
    if (!s->reserved)
        return;
    copy_elements(&s->home->tensor, &s->far, s->home->count);
    CHECK(munmap(s->reserved, s->bytes) == 0);
}

static void fail_on(const test_case *t, const char *why) {
    case_write(stdout, t);
    DIE("\n%s: %s", why, cg_last_error());
}

static void test_spread_tensors(void) {
    const draw_options options = {.plain = true, .scale = 5, .pinned = ""};
    rng r = {1};
    int far_tensors = 0;
    for (int i = 0; i < SPREAD_CASES; i++) {
        const test_case t = draw_case(&options, &r);
        call *c = call_create(&t);
        cg_conv *conv = &c->conv;
        spread tensors[4];
        tensors[0] = spread_out(&c->input.data, &conv->input, &r);
        tensors[1] = spread_out(&c->weight, &conv->weight, &r);
        tensors[2] = spread_out(&c->grad_output.data, &conv->grad_output, &r);
        tensors[3] = spread_out(&c->result, &conv->result, &r);
        cg_plan *plan = NULL;
        if (cg_plan_create(conv, NULL, &plan) != CG_OK || cg_conv_run(conv, NULL) != CG_OK)
            fail_on(&t, "refused when spread out");
        for (size_t j = 0; j < COUNT_OF(tensors); j++) {
            far_tensors += tensors[j].reserved != NULL;
            bring_home(&tensors[j]);
        }
        if (trial_judge(c, plan).verdict != PASSED)
            fail_on(&t, cg_plan_kernel(plan));
        cg_plan_destroy(plan);
        call_destroy(c);
    }
    CHECK(far_tensors > SPREAD_CASES);
}

/* ---- Huge calls, planned without memory ---- */

static int64_t draw_size(rng *r, int64_t usual) {
    if (percent(r, 75))
        return usual;
    return (INT64_C(1) << ONE_OF(r, 4, 8, 12, 16, 16, 20, 24, 30, 31, 32, 40, 47, 62)) - percent(r, 50);
}

static cg_conv draw_huge_forward(rng *r) {
    cg_conv conv = CG_CONV_INIT;
    const int axes = (int)random_between(r, 1, CG_MAX_SPATIAL);
    const cg_dtype dtype = (cg_dtype)random_between(r, CG_FLOAT32, CG_FLOAT16);
    int64_t input[CG_MAX_RANK] = {draw_size(r, 2)}, weight[CG_MAX_RANK] = {0};
    input[1] = draw_size(r, 8);
    conv.groups = percent(r, 30) ? input[1] : 1;
    conv.transposed = percent(r, 20);
    const int64_t outputs = conv.groups > 1 ? 1 : draw_size(r, 8);
    weight[0] = conv.transposed ? input[1] : outputs * conv.groups;
    weight[1] = conv.transposed ? outputs : input[1] / conv.groups;
    for (int axis = 0; axis < axes; axis++) {
        input[2 + axis] = draw_size(r, 9);
        weight[2 + axis] = percent(r, 20) ? draw_size(r, 1) : 3;
        conv.stride[axis] = percent(r, 40) ? draw_size(r, 2) : 1;
        conv.dilation[axis] = percent(r, 30) ? draw_size(r, 2) : 1;
        conv.padding_before[axis] = percent(r, 30) ? draw_size(r, 0) : 1;
        conv.padding_after[axis] = percent(r, 30) ? draw_size(r, 0) : 1;
    }
    conv.same_padding = percent(r, 30);
    conv.input = cg_dense_tensor(NULL, dtype, 2 + axes, input);
    conv.weight = cg_dense_tensor(NULL, dtype, 2 + axes, weight);
    conv.input.device = conv.weight.device = device_in_use();
    conv.engine = conv.input.device.kind == CG_DEVICE_CUDA ? CG_ENGINE_CUDA : CG_ENGINE_ANY;
    conv.allow_tf32 = percent(r, 50);
    conv.workspace_limit = (size_t)ONE_OF(r, 0, 1 << 20, CG_DEFAULT_WORKSPACE_LIMIT, -1);
    return conv;
}

/* For a tensor that passed the checks. */
static void make_channels_last(cg_tensor *tensor) {
    tensor->strides[1] = 1;
    for (int axis = 2; axis < tensor->rank; axis++)
        tensor->strides[axis] *= tensor->shape[1];
}

static cg_slice draw_slice(rng *r, int64_t extent) {
    return percent(r, 60) ? (cg_slice){0} : (cg_slice){extent / 4, extent, draw_size(r, 1)};
}

static const cg_edits *draw_edits(rng *r, const cg_tensor *tensor, cg_edits *edits) {
    *edits = (cg_edits)CG_EDITS_INIT;
    edits->scale.number = (double)ONE_OF(r, 1, 2);
    edits->samples.slice = draw_slice(r, tensor->shape[0]);
    edits->channels.slice = draw_slice(r, tensor->shape[1]);
    for (int axis = 2; axis < tensor->rank; axis++)
        edits->window[axis - 2] = draw_slice(r, tensor->shape[axis]);
    return percent(r, 30) ? edits : NULL;
}

/* Turns a forward call into any other. */
static cg_status draw_pass(rng *r, cg_conv *conv, cg_edits edits[2]) {
    cg_tensor output;
    const cg_status status = cg_conv_result(conv, &output);
    if (status != CG_OK)
        return status;
    conv->grad_output = cg_dense_tensor(NULL, output.dtype, output.rank, output.shape);
    conv->grad_output.device = output.device;
    if (percent(r, 40)) {
        make_channels_last(&conv->input);
        make_channels_last(&conv->grad_output);
    }
    conv->input_edits = draw_edits(r, &conv->input, &edits[0]);
    conv->grad_output_edits = draw_edits(r, &conv->grad_output, &edits[1]);
    conv->pass = (cg_pass)random_between(r, CG_FORWARD, CG_WEIGHT_NORMS);
    conv->per_sample = conv->pass == CG_GRAD_WEIGHT && percent(r, 30);
    conv->compact = conv->pass == CG_GRAD_WEIGHT && percent(r, 20);
    return cg_conv_result(conv, &conv->result);
}

static void print_call(const cg_conv *conv) {
    test_case t = default_case;
    t.pass = conv->pass, t.type = conv->input.dtype, t.axes = conv->input.rank - 2;
    t.n = conv->input.shape[0], t.c = conv->input.shape[1], t.k = conv->grad_output.shape[1];
    t.groups = conv->groups, t.transposed = conv->transposed, t.same = conv->same_padding;
    t.per_sample = conv->per_sample, t.tf32 = conv->allow_tf32, t.limit = (int64_t)conv->workspace_limit;
    for (int axis = 0; axis < t.axes; axis++) {
        t.size[axis] = conv->input.shape[2 + axis], t.taps[axis] = conv->weight.shape[2 + axis];
        t.stride[axis] = conv->stride[axis], t.dilation[axis] = conv->dilation[axis];
        t.before[axis] = conv->padding_before[axis], t.after[axis] = conv->padding_after[axis];
    }
    case_write(stderr, &t);
    fputc('\n', stderr);
}

/* Whatever passes the checks gets a plan within its limit. UndefinedBehaviorSanitizer sees any overflow. */
static void test_huge_plans(void) {
    rng r = {2};
    int planned = 0;
    for (int i = 0; i < PLANNED_CASES; i++) {
        cg_conv conv = draw_huge_forward(&r);
        cg_edits edits[2];
        const cg_status status = draw_pass(&r, &conv, edits);
        CHECK(status == CG_OK || status == CG_INVALID_VALUE);
        if (status != CG_OK)
            continue;
        cg_plan *plan = NULL;
        if (cg_plan_create(&conv, NULL, &plan) != CG_OK) {
            print_call(&conv);
            DIE("no plan: %s", cg_last_error());
        }
        CHECK(cg_plan_workspace(plan) <= conv.workspace_limit);
        cg_plan_destroy(plan);
        planned++;
    }
    CHECK(planned > PLANNED_CASES / 4);
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IONBF, 0);
    device_choose(argc, argv);
    if (device_in_use().kind == CG_DEVICE_CPU)
        test_spread_tensors();
    test_huge_plans();
    return EXIT_SUCCESS;
}
