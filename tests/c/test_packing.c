/* Packed activations, bytes as operands, and a ReLU's mask.
 *
 *     test_packing [cuda] */
#include <math.h>

#include "support/check.h"
#include "support/device.h"
#include "support/trial.h"

enum { BLOCK = 64 };

static rng generator;

static array placed(array a, int64_t layout) {
    array_place(&a, (placement){layout, a.tensor.rank > 1, DEVICE_ALIGNMENT, FILL_NAN}, &generator);
    return a;
}

static array codes_of(int64_t bytes) { return placed(array_create(CG_BOOL, 1, &bytes), 0); }

static array like(const array *model) {
    return placed(array_create(model->tensor.dtype, model->tensor.rank, model->tensor.shape), 0);
}

static bool are_same(double a, double b) { return a == b || (isnan(a) && isnan(b)); }

/* `tensor` then refers to the codes. */
static array pack(cg_tensor *tensor, int64_t count, cg_storage storage, int64_t seed) {
    array codes = codes_of(cg_packed_bytes(storage, count));
    CHECK_OK(cg_pack(tensor, storage, seed, NULL, &codes.tensor, NULL));
    CHECK(device_wait() && buffer_is_intact(&codes.storage, 0, codes.storage.start) &&
          buffer_is_intact(&codes.storage, codes.storage.start + codes.count, codes.storage.bytes));
    tensor->data = codes.tensor.data;
    return codes;
}

static void unpack(const cg_tensor *packed, cg_storage storage, array *result) {
    cg_edits edits = CG_EDITS_INIT;
    edits.storage = storage;
    CHECK_OK(cg_materialize(packed, &edits, true, &result->tensor, NULL));
    CHECK(array_fetch(result));
}

/* Each block spans -1 to 2, beside what is not finite in the second and third. */
static void test_levels(cg_dtype dtype, cg_storage storage, int64_t count, int64_t layout) {
    enum { SEEDS = 40 };
    array source = array_create(dtype, 3, (int64_t[]){1, 1, count});
    for (int64_t i = 0; i < count; i++)
        source.values[i] = i % BLOCK < 2 ? 3.0 * (double)(i % 2) - 1 : 0.3125;
    source.values[BLOCK + 5] = NAN;
    source.values[BLOCK + 9] = -INFINITY;
    source.values[2 * BLOCK + 63] = INFINITY;
    source = placed(source, layout);
    array result = like(&source);
    const double codes = 1 << (8 >> (storage - CG_PACKED_8)), slack = dtype == CG_BFLOAT16 ? 0x1p-7 : 1e-6;
    double error = 0;
    for (int seed = 0; seed < SEEDS; seed++) {
        cg_tensor packed = source.tensor;
        array held = pack(&packed, count, storage, seed);
        if (seed % 2)
            unpack(&packed, storage, &result);
        else
            CHECK(cg_unpack(&held.tensor, storage, &result.tensor, NULL) == CG_OK && array_fetch(&result));
        for (int64_t i = 0; i < count; i++) {
            const double given = source.values[i],
                         step = 3 / (codes - (i / BLOCK == 1 || i / BLOCK == 2 ? 3 : 1));
            CHECK(isfinite(given) ? fabs(result.values[i] - given) <= (i % BLOCK < 2 ? 0 : step) + slack
                                  : are_same(result.values[i], given));
            error += isfinite(given) ? (result.values[i] - given) / step / (double)(count * SEEDS) : 0;
        }
        array_destroy(&held);
    }
    CHECK(fabs(error) < 0.02);
    array_destroy(&source);
    array_destroy(&result);
}

/* Each channel holds one value of its own, which only a block of that channel alone can keep. */
static void test_channels(cg_dtype dtype, int64_t rows, int64_t channels, int64_t layout) {
    array source = array_create(dtype, 2, (int64_t[]){rows, channels});
    for (int64_t i = 0; i < source.count; i++)
        source.values[i] = (double)(i % channels * (i % channels) % 101);
    source.values[source.count - 1] = NAN;
    source = placed(source, layout);
    array results[] = {like(&source), like(&source)};
    cg_tensor packed = source.tensor;
    array held = pack(&packed, source.count, CG_PACKED_2, 1);
    unpack(&packed, CG_PACKED_2, &results[0]);
    CHECK(cg_unpack(&held.tensor, CG_PACKED_2, &results[1].tensor, NULL) == CG_OK &&
          array_fetch(&results[1]));
    for (int64_t i = 0; i < source.count; i++)
        CHECK(are_same(results[0].values[i], source.values[i]) &&
              are_same(results[1].values[i], source.values[i]));
    array *const all[] = {&source, &results[0], &results[1], &held};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        array_destroy(all[i]);
}

/* Several block rows, of which the second has a NaN and the last is higher. */
static void test_same_as_the_host(cg_dtype dtype, cg_storage storage, int64_t rows, int64_t channels) {
    array source = array_create(dtype, 2, (int64_t[]){rows, channels});
    for (int64_t i = 0; i < source.count; i++)
        source.values[i] = (double)random_between(&generator, -999, 999) / (double)(1 + i % channels);
    source.values[BLOCK * channels] = NAN;
    source = placed(source, 0);
    cg_tensor packed = source.tensor;
    array held = pack(&packed, source.count, storage, 7), result = like(&source), expected = like(&source);
    CHECK(cg_unpack(&held.tensor, storage, &result.tensor, NULL) == CG_OK && array_fetch(&result));

    cg_tensor on_host[] = {source.tensor, held.tensor};
    const buffer *const images[] = {&source.storage, &held.storage};
    for (size_t i = 0; i < COUNT_OF(on_host); i++) {
        on_host[i].device = (cg_device){CG_DEVICE_CPU};
        on_host[i].data = images[i]->image + images[i]->start;
    }
    CHECK_OK(cg_pack(&on_host[0], storage, 7, NULL, &on_host[1], NULL));
    CHECK(buffer_is_intact(&held.storage, 0, held.storage.bytes));
    unpack(&packed, storage, &expected);
    for (int64_t i = 0; i < source.count; i++)
        CHECK(are_same(result.values[i], expected.values[i]));
    array *const all[] = {&source, &held, &result, &expected};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        array_destroy(all[i]);
}

static void test_mask(cg_dtype dtype, int64_t count, int64_t layout) {
    static const double outputs[] = {0, 1, 6, NAN, 0.5, -2, 7};
    array output = array_create(dtype, 1, &count), gradient = array_create(dtype, 1, &count);
    for (int64_t i = 0; i < count; i++) {
        output.values[i] = outputs[i % COUNT_OF(outputs)];
        gradient.values[i] = i % 5 ? (double)(i % 11) : NAN;
    }
    output = placed(output, layout);
    gradient = placed(gradient, layout);
    array result = like(&gradient), mask = codes_of((count + 7) / 8);
    for (int leaky = 0; leaky < 2; leaky++) {
        CHECK_OK(cg_mask_save(&output.tensor, leaky ? NAN : 6, &mask.tensor, NULL));
        CHECK_OK(cg_mask_apply(&mask.tensor, leaky * 0.25, &gradient.tensor, &result.tensor, NULL));
        CHECK(array_fetch(&result));
        for (int64_t i = 0; i < count; i++) {
            const bool flat = output.values[i] <= 0 || (!leaky && output.values[i] >= 6);
            CHECK(are_same(result.values[i], !flat   ? gradient.values[i]
                                             : leaky ? gradient.values[i] / 4
                                                     : 0));
        }
    }
    array *const all[] = {&output, &gradient, &result, &mask};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        array_destroy(all[i]);
}

static cg_saving saving_for(const array *values, cg_storage storage, array codes[3]) {
    for (int i = 0; i < 3; i++)
        codes[i] = codes_of(i < 2 ? cg_packed_bytes(storage, values->count) : (values->count + 7) / 8);
    return (cg_saving){storage, 5, {0}, codes[0].tensor, codes[1].tensor, codes[2].tensor};
}

static array random_matrix(cg_dtype dtype, int64_t rows, int64_t channels, double planted) {
    array a = array_create(dtype, rows ? 2 : 1, rows ? (int64_t[]){rows, channels} : &channels);
    for (int64_t i = 0; i < a.count; i++)
        a.values[i] = i == a.count / 2 ? planted : (double)random_between(&generator, -99, 99) / 32;
    return placed(a, 0);
}

/* A norm that saves gives the result of one that does not, and the codes of the separate calls. */
static void test_saving(cg_dtype dtype, cg_storage storage, int64_t rows, int64_t channels, bool has_residual,
                        double planted) {
    array x = random_matrix(dtype, rows, channels, planted),
          residual = random_matrix(dtype, rows, channels, planted), plain = like(&x), result = like(&x),
          together[3], apart[3];
    cg_norm norm = CG_NORM_INIT;
    norm.training = true;
    norm.activation = CG_RELU;
    norm.input = x.tensor;
    norm.residual = has_residual ? residual.tensor : (cg_tensor){0};
    norm.result = plain.tensor;
    CHECK_OK(cg_norm_run(&norm, NULL));
    cg_saving saving = saving_for(&x, storage, together);
    const cg_saving separate = saving_for(&x, storage, apart);
    saving.result = has_residual ? saving.result : (cg_tensor){0};
    norm.saving = &saving;
    norm.result = result.tensor;
    CHECK_OK(cg_norm_run(&norm, NULL));
    CHECK_OK(cg_pack(&x.tensor, storage, saving.seed, NULL, &separate.input, NULL));
    if (has_residual)
        CHECK_OK(cg_pack(&plain.tensor, storage, saving.seed ^ INT64_MIN, NULL, &separate.result, NULL));
    CHECK_OK(cg_mask_save(&plain.tensor, NAN, &separate.mask, NULL));
    CHECK(array_fetch(&plain) && array_fetch(&result));
    for (int64_t i = 0; i < x.count; i++)
        CHECK(are_same(result.values[i], plain.values[i]));
    for (int i = 0; i < 3; i++) {
        const buffer *own = &together[i].storage;
        device_read(own->image + own->start, apart[i].tensor.data, (size_t)together[i].count);
        CHECK(buffer_is_intact(own, 0, own->bytes));
    }
    saving.mask.data = x.tensor.data;
    CHECK(cg_norm_run(&norm, NULL) == CG_INVALID_VALUE && strstr(cg_last_error(), "overlaps"));
    array *const all[] = {&x,           &residual,    &plain, &result,   together,
                          together + 1, together + 2, apart,  apart + 1, apart + 2};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        array_destroy(all[i]);
}

/* A norm's gradients from a packed input are those from its unpacked copy. */
static void test_norm_gradients(cg_dtype dtype, cg_storage storage, const int64_t shape[3], bool last,
                                int64_t groups) {
    array images[5], vectors[4];
    for (int i = 0; i < 5; i++) {
        images[i] = array_create(dtype, 3, shape);
        for (int64_t j = 0; j < images[i].count; j++)
            images[i].values[j] = i == 0 && j == 70 ? NAN : (double)random_between(&generator, -99, 99) / 32;
        images[i] = placed(images[i], last ? LAYOUT_LAST : 0);
    }
    const array *x = &images[0], *dy = &images[1];
    array *unpacked = &images[2], *gradients = &images[3];
    for (int i = 0; i < 4; i++)
        vectors[i] = i < 2 ? random_matrix(CG_FLOAT32, groups ? shape[0] : 0, groups ? groups : shape[1], 1)
                           : random_matrix(CG_FLOAT32, 0, shape[1], 0);
    cg_tensor packed = x->tensor;
    array codes = pack(&packed, x->count, storage, 1);
    CHECK_OK(cg_unpack(&codes.tensor, storage, &unpacked->tensor, NULL));
    for (int i = 0; i < 2; i++) {
        cg_norm norm = CG_NORM_INIT;
        norm.pass = CG_NORM_BACKWARD;
        norm.training = true;
        norm.groups = groups;
        norm.input = i ? packed : unpacked->tensor;
        norm.input_storage = i ? storage : CG_STORED_PLAIN;
        norm.grad_output = dy->tensor;
        norm.result = gradients[i].tensor;
        norm.mean = vectors[0].tensor;
        norm.invstd = vectors[1].tensor;
        norm.grad_weight = vectors[2 + i].tensor;
        CHECK_OK(cg_norm_run(&norm, NULL));
        CHECK(array_fetch(&gradients[i]) && array_fetch(&vectors[2 + i]));
    }
    const array *const pairs[] = {gradients, vectors + 2};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        int64_t finite = 0;
        for (int64_t j = 0; j < pairs[i]->count; j++) {
            const double one = pairs[i][0].values[j], other = pairs[i][1].values[j];
            CHECK(are_same(one, other) || fabs(one - other) <= 0x1p-7 * fabs(one) + 1e-3);
            finite += isfinite(one);
        }
        CHECK(finite >= pairs[i]->count / 2 && finite < pairs[i]->count);
    }
    for (int i = 0; i < 9; i++)
        array_destroy(i < 5 ? &images[i] : &vectors[i - 5]);
    array_destroy(&codes);
}

static void test_relu_output(cg_dtype dtype, int64_t rows, int64_t channels, bool maps) {
    array x = random_matrix(dtype, rows, channels, NAN), output = random_matrix(dtype, rows, channels, 1),
          scale = random_matrix(CG_FLOAT32, 0, channels, 0),
          shift = random_matrix(CG_FLOAT32, 0, channels, 0),
          decoded = placed(array_create(CG_FLOAT32, 2, x.tensor.shape), 0), result = like(&x),
          mask = codes_of((x.count + 7) / 8);
    cg_tensor packed = x.tensor;
    array codes = pack(&packed, x.count, CG_PACKED_4, 3);
    CHECK_OK(cg_mask_save(&output.tensor, NAN, &mask.tensor, NULL));
    CHECK_OK(cg_unpack(&codes.tensor, CG_PACKED_4, &decoded.tensor, NULL));
    CHECK_OK(cg_unpack_relu(&codes.tensor, CG_PACKED_4, &mask.tensor, maps ? &scale.tensor : NULL,
                            maps ? &shift.tensor : NULL, &result.tensor, NULL));
    CHECK(array_fetch(&decoded) && array_fetch(&result));
    for (int64_t i = 0; i < x.count; i++) {
        const double value = decoded.values[i], found = result.values[i],
                     mapped = maps ? value * scale.values[i % channels] + shift.values[i % channels] : value;
        CHECK((found != 0) == (output.values[i] > 0));
        CHECK(found == 0 || are_same(found, mapped) || fabs(found - mapped) <= 0x1p-8 * fabs(mapped) + 1e-6);
    }
    CHECK(cg_unpack_relu(&codes.tensor, CG_PACKED_4, &mask.tensor, &scale.tensor, NULL, &result.tensor,
                         NULL) == CG_INVALID_VALUE);
    array *const all[] = {&x, &output, &scale, &shift, &decoded, &result, &mask, &codes};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        array_destroy(all[i]);
}

/* A weight gradient from a packed input is that from its unpacked copy. */
static void test_gradient(const char *kernel, const char *line, const char *slice_bytes) {
    call *calls[] = {call_from(line), call_from(line)};
    cg_conv packed = calls[0]->conv, built = calls[1]->conv;
    array codes = pack(&packed.input, calls[0]->input.data.count, CG_PACKED_4, 1),
          copy = like(&calls[0]->input.data);
    unpack(&packed.input, CG_PACKED_4, &copy);
    built.input = copy.tensor;
    cg_edits edits = packed.input_edits ? *packed.input_edits : (cg_edits)CG_EDITS_INIT;
    edits.storage = CG_PACKED_4;
    packed.input_edits = &edits;
    CHECK_OK(cg_override("kernel", kernel));
    CHECK_OK(cg_override("slice_bytes", slice_bytes));
    CHECK_OK(cg_conv_run(&packed, NULL));
    CHECK_OK(cg_conv_run(&built, NULL));
    CHECK(array_fetch(&calls[0]->result) && array_fetch(&calls[1]->result));
    double largest = 0;
    for (int64_t i = 0; i < calls[0]->result.count; i++) {
        const double one = calls[0]->result.values[i], other = calls[1]->result.values[i];
        CHECK(are_same(one, other) || fabs(one - other) < 1e-3);
        largest = fmax(largest, fabs(other));
    }
    CHECK(largest > 10);
    array_destroy(&codes);
    array_destroy(&copy);
    call_destroy(calls[0]);
    call_destroy(calls[1]);
}

static void test_refusals(void) {
    array source = placed(array_create(CG_FLOAT32, 2, (int64_t[]){4, 16}), 0),
          codes = codes_of(cg_packed_bytes(CG_PACKED_2, BLOCK));
    CHECK(cg_pack(&source.tensor, CG_PACKED_4, 0, NULL, &codes.tensor, NULL) == CG_INVALID_VALUE &&
          strstr(cg_last_error(), "40 bytes"));
    CHECK(cg_pack(&source.tensor, CG_STORED_INT8, 0, NULL, &codes.tensor, NULL) == CG_INVALID_VALUE);
    source.tensor.shape[1] = 15;
    CHECK(cg_pack(&source.tensor, CG_PACKED_2, 0, NULL, &codes.tensor, NULL) == CG_INVALID_VALUE &&
          strstr(cg_last_error(), "dense"));
    array_destroy(&source);
    array_destroy(&codes);
}

int main(int argc, char **argv) {
    device_choose(argc, argv);
    test_levels(CG_FLOAT32, CG_PACKED_8, 256, 0);
    test_levels(CG_BFLOAT16, CG_PACKED_4, 2312, 0);
    test_levels(CG_FLOAT64, CG_PACKED_2, 203, LAYOUT_OFFSET);
    test_channels(CG_BFLOAT16, 191, 24, 0);
    test_channels(CG_BFLOAT16, 64, 12, 0);
    test_channels(CG_FLOAT64, 130, 19, LAYOUT_OFFSET);
    test_same_as_the_host(CG_BFLOAT16, CG_PACKED_4, 7 * BLOCK + 11, 24);
    test_same_as_the_host(CG_FLOAT32, CG_PACKED_8, 4L * BLOCK, 40);
    test_same_as_the_host(CG_BFLOAT16, CG_PACKED_4, 13 * BLOCK + 3, 1);
    test_mask(CG_FLOAT16, 2101, 0);
    test_mask(CG_FLOAT64, 19, LAYOUT_OFFSET);
    test_saving(CG_BFLOAT16, CG_PACKED_4, 37L * BLOCK, 128, true, 1);
    test_saving(CG_BFLOAT16, CG_PACKED_4, 2L * BLOCK, 128, true, INFINITY);
    test_saving(CG_FLOAT16, CG_PACKED_8, 21L * BLOCK, 96, false, NAN);
    test_saving(CG_FLOAT32, CG_PACKED_2, 70, 12, true, 1);
    test_relu_output(CG_BFLOAT16, 3 * BLOCK + 5, 24, true);
    test_relu_output(CG_FLOAT16, 2L * BLOCK, 16, false);
    test_relu_output(CG_FLOAT16, 67, 5, true);
    test_norm_gradients(CG_BFLOAT16, CG_PACKED_4, (int64_t[]){3, 24, 71}, true, 0);
    test_norm_gradients(CG_FLOAT32, CG_PACKED_2, (int64_t[]){2, 6, 67}, true, 3);
    test_norm_gradients(CG_FLOAT32, CG_PACKED_8, (int64_t[]){2, 8, 100}, false, 4);
    test_refusals();
#define LAYER "pass=weight n=3 c=8 k=8 size=9x10 taps=3 pad=1 result_type=f32 plant=nan "
    const bool on_gpu = device_in_use().kind == CG_DEVICE_CUDA;
    test_gradient(on_gpu ? "direct" : "reference", LAYER "type=f32 limit=0 x.channels=mask", NULL);
    test_gradient(on_gpu ? "dense-weight" : "cpu_dense", LAYER "type=bf16 layout=last x.window=stepped",
                  "1500");
    return EXIT_SUCCESS;
}
