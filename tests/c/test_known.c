/* Results known beforehand, and calls of the kinds that other libraries have got wrong.
 * With the argument "cuda", on a GPU. */
#include "support/check.h"
#include "support/device.h"
#include "support/trial.h"

static void set_values(array *a, const double *values, int64_t count) {
    for (int64_t i = 0; i < a->count; i++)
        a->values[i] = values[i % count];
}

/* Dense, holding `values` over and over. */
static array tensor_of(cg_dtype dtype, int rank, const int64_t *shape, const double *values, int64_t count) {
    array a = array_create(dtype, rank, shape);
    set_values(&a, values, count);
    array_place(&a, (placement){.guard = DEVICE_ALIGNMENT, .fill = FILL_TINY}, &(rng){0});
    return a;
}

#define LIST(type, ...)                                                                                      \
    (const type[]) { __VA_ARGS__ }
#define LENGTH(type, ...) (int)(sizeof(LIST(type, __VA_ARGS__)) / sizeof(type))
#define SHAPE(...) LENGTH(int64_t, __VA_ARGS__), LIST(int64_t, __VA_ARGS__)
#define VALUES(...) LIST(double, __VA_ARGS__), LENGTH(double, __VA_ARGS__)

/* Checks that `result` holds `values` over and over, and destroys it. */
static void check_values(array *result, const double *values, int64_t count) {
    CHECK(device_wait() && array_fetch(result) && result->count >= count);
    for (int64_t i = 0; i < result->count; i++) {
        const double got = result->values[i], wanted = values[i % count];
        if (got != wanted && !(isnan(got) && isnan(wanted)))
            DIE("element %d is %a, expected %a", (int)i, got, wanted);
    }
    array_destroy(result);
}

static void check_gives(cg_conv *conv, const double *values, int64_t count) {
    cg_tensor fitting;
    CHECK_OK(cg_conv_result(conv, &fitting));
    array result = tensor_of(fitting.dtype, fitting.rank, fitting.shape, VALUES(NAN));
    conv->result = result.tensor;
    CHECK_OK(cg_conv_run(conv, NULL));
    check_values(&result, values, count);
}

/* Anchors the oracle's conventions too: no flip of the filter, and which side is padded. */
static void test_each_pass_by_hand(void) {
    array x = tensor_of(CG_FLOAT32, SHAPE(1, 1, 4), VALUES(1, 2, 3, 4));
    array w = tensor_of(CG_FLOAT32, SHAPE(1, 1, 2), VALUES(10, 1));
    array dy = tensor_of(CG_FLOAT32, SHAPE(1, 1, 4), VALUES(0, 1, 0, -1));
    cg_conv conv = CG_CONV_INIT;
    conv.input = x.tensor, conv.weight = w.tensor, conv.grad_output = dy.tensor;
    conv.same_padding = true;
    check_gives(&conv, VALUES(12, 23, 34, 40));
    conv.pass = CG_GRAD_INPUT;
    check_gives(&conv, VALUES(0, 10, 1, -10));
    conv.pass = CG_GRAD_WEIGHT;
    check_gives(&conv, VALUES(-2, 3));
    conv.pass = CG_FORWARD, conv.same_padding = false, conv.transposed = true, conv.stride[0] = 2;
    conv.padding_before[0] = conv.output_padding[0] = 1;
    check_gives(&conv, VALUES(1, 20, 2, 30, 3, 40, 4, 0));
    array_destroy(&x), array_destroy(&w), array_destroy(&dy);
}

static void test_strided_depthwise_ones(int64_t channels) {
    array x = tensor_of(CG_FLOAT32, SHAPE(1, channels, 6, 6), VALUES(1));
    array dy = tensor_of(CG_FLOAT32, SHAPE(1, channels, 3, 3), VALUES(1));
    cg_conv conv = CG_CONV_INIT;
    conv.pass = CG_GRAD_WEIGHT, conv.input = x.tensor, conv.grad_output = dy.tensor, conv.groups = channels;
    conv.weight = cg_dense_tensor(NULL, CG_FLOAT32, SHAPE(channels, 1, 3, 3));
    for (int axis = 0; axis < 2; axis++)
        conv.stride[axis] = 2, conv.padding_before[axis] = conv.padding_after[axis] = 1;
    check_gives(&conv, VALUES(4, 6, 6, 6, 9, 9, 6, 9, 9));
    array_destroy(&x), array_destroy(&dy);
}

/* A sum kept in bfloat16 would stop at 256. The second call reads one scalar, expanded. */
static void test_bias_of_ones(void) {
    array dy = tensor_of(CG_BFLOAT16, SHAPE(1, 2, 40, 40), VALUES(1));
    cg_conv conv = CG_CONV_INIT;
    conv.pass = CG_GRAD_BIAS, conv.grad_output = dy.tensor;
    check_gives(&conv, VALUES(1600));
    memset(conv.grad_output.strides, 0, sizeof conv.grad_output.strides);
    check_gives(&conv, VALUES(1600));
    array_destroy(&dy);
}

static void test_materialize_by_hand(void) {
    array x = tensor_of(CG_FLOAT16, SHAPE(3, 3), VALUES(1, 2, NAN, NAN, NAN, NAN, 7, 8, INFINITY));
    array scale = tensor_of(CG_FLOAT32, SHAPE(3, 1), VALUES(2, NAN, -1));
    array channels = tensor_of(CG_INT32, SHAPE(3), VALUES(-1, 0, 2));
    array result = tensor_of(CG_FLOAT16, SHAPE(3, 3), VALUES(NAN));
    cg_edits edits = CG_EDITS_INIT;
    edits.scale.tensor = scale.tensor, edits.shift.number = 0.5, edits.channels.values = channels.tensor;
    edits.window[0] = (cg_slice){0, 2, 1};
    CHECK_OK(cg_materialize(&x.tensor, &edits, false, &result.tensor, NULL));
    check_values(&result, VALUES(2.5, 4.5, 0, 0, 0, 0, -6.5, -7.5, 0));
    array_destroy(&x), array_destroy(&scale), array_destroy(&channels);
}

static void check_rounding(cg_dtype dtype, double value, double rounded) {
    array x = tensor_of(CG_FLOAT64, SHAPE(1, 2), VALUES(value, -value));
    array result = tensor_of(dtype, SHAPE(1, 2), VALUES(1));
    CHECK_OK(cg_materialize(&x.tensor, NULL, false, &result.tensor, NULL));
    check_values(&result, VALUES(rounded, -rounded));
    array_destroy(&x);
}

static void test_rounding(void) {
    check_rounding(CG_FLOAT16, 2049, 2048);           /* a tie, to even */
    check_rounding(CG_FLOAT16, 2051, 2052);           /* and upwards */
    check_rounding(CG_FLOAT16, 2049 + 0x1p-30, 2050); /* a tie only if first rounded to float32 */
    check_rounding(CG_FLOAT16, 65519, 65504);
    check_rounding(CG_FLOAT16, 65520, INFINITY);
    check_rounding(CG_FLOAT16, 0x1.8p-24, 0x1p-23);
    check_rounding(CG_FLOAT16, 0x1p-25, 0);
    check_rounding(CG_FLOAT16, NAN, NAN);
    check_rounding(CG_BFLOAT16, 257, 256);
    check_rounding(CG_BFLOAT16, 257 + 0x1p-30, 258);
    check_rounding(CG_BFLOAT16, 0x1.ffp127, INFINITY);
    check_rounding(CG_BFLOAT16, 0x1p-130, 0x1p-130);
    check_rounding(CG_BFLOAT16, NAN, NAN);
}

static const char *const awkward_calls[] = {
    "n=32 c=4 k=8 size=32x32 stride=2 layout=last threads=1",
    "n=32 c=4 k=8 size=32x32 stride=2 layout=last threads=2",
    "n=32 c=4 k=8 size=32x32 stride=2 layout=last threads=4",
    "transposed=1 c=2 k=4 groups=2 size=4x4 taps=4x5 stride=3x2 pad=1x2 dilation=4 output_padding=2x3",
    "n=5 c=2 k=3 size=11x14 taps=3 pad=4",
    "n=4 c=3 k=8 size=11x10 taps=4x2 dilation=1x3 same=1",
    "n=1 c=1 k=64 size=100x100 taps=3 w_layout=last",
    "c=8 k=8 size=9x9 taps=3 y_layout=expanded",
    /* Empty, or with nothing chosen. */
    "n=0 c=4 k=4 size=5x5 taps=3",
    "n=0 c=4 k=4 size=5x5 taps=3 per_sample=1",
    "c=0 k=4 size=5x5 taps=3 bias=1",
    "c=4 k=0 size=5x5 taps=3",
    "c=4 k=4 size=5x5 taps=3 x.samples=nothing dy.samples=nothing bias=1 accumulate=1",
    "c=4 k=4 size=5x5 taps=3 dy.channels=nothing compact=1",
    /* Past the 65,535 blocks of a grid's second and third axes. */
    "n=1 c=65536 k=65536 groups=65536 size=4 taps=2",
    "n=65536 size=4 taps=2",
    /* Slices that must be summed in float32, and limits that leave no room. */
    "type=f16 n=41 c=2 k=2 size=16x16 taps=3 pad=1 slice_bytes=2048 real=1",
    "type=bf16 n=1 c=8 k=8 size=6x18x12 taps=1x3x3 slice_bytes=1024",
    "type=bf16 n=1 c=16 k=8 size=5x10x12 taps=3 limit=0 deterministic=1 dy.scale=channel x.shift=number",
    "type=f16 n=64 size=16x16 transposed=1 limit=4096",
    "n=1 c=2 k=2 size=1500 taps=1024",
};

static void test_awkward_calls(void) {
    for (size_t i = 0; i < COUNT_OF(awkward_calls); i++) {
        for (int64_t pass = CG_FORWARD; pass <= CG_WEIGHT_NORMS; pass++) {
            test_case t = default_case;
            case_read(&t, awkward_calls[i]);
            t.pass = pass;
            case_settle(&t);
            const trial outcome = trial_run(&t, CG_ENGINE_ANY);
            if (outcome.verdict != PASSED) {
                case_write(stdout, &t);
                DIE("\nfailed with kernel %s: %s", outcome.kernel, cg_last_error());
            }
        }
    }
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IONBF, 0);
    device_choose(argc, argv);
    test_each_pass_by_hand();
    for (int64_t channels = 23; channels <= 25; channels++)
        test_strided_depthwise_ones(channels);
    test_bias_of_ones();
    test_materialize_by_hand();
    test_rounding();
    test_awkward_calls();
    return EXIT_SUCCESS;
}
