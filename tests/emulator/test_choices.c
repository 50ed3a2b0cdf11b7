/* The planner's default engine, on layers where both the own kernels and cuDNN could serve. */
#include "../c/support/check.h"

typedef struct layer {
    cg_dtype dtype;
    int64_t batch, channels, image[2], filter[2];
    cg_engine faster, slower;
} layer;

static const layer layers[] = {
    {CG_FLOAT32, 4, 64, {1, 64000}, {1, 1024}, CG_ENGINE_CUDA, CG_ENGINE_CUDNN}, /* a long filter */
    {CG_BFLOAT16, 128, 512, {7, 7}, {3, 3}, CG_ENGINE_CUDNN, CG_ENGINE_CUDA},    /* small planes */
};

static cg_tensor tensor_of(const layer *l, int64_t outer, const int64_t *plane) {
    const int64_t shape[] = {outer, l->channels, plane[0], plane[1]};
    cg_tensor tensor = cg_dense_tensor(NULL, l->dtype, COUNT_OF(shape), shape);
    tensor.device = (cg_device){CG_DEVICE_CUDA, 0};
    return tensor;
}

static cg_engine engine_of(const layer *l, cg_pass pass, cg_engine asked) {
    cg_conv conv = CG_CONV_INIT;
    conv.pass = pass;
    conv.engine = asked;
    conv.allow_tf32 = true;
    conv.padding_before[0] = conv.padding_after[0] = l->filter[0] / 2;
    conv.padding_before[1] = conv.padding_after[1] = l->filter[1] / 2;
    conv.input = tensor_of(l, l->batch, l->image);
    conv.weight = tensor_of(l, l->channels, l->filter);
    const int64_t output[] = {l->image[0] + 1 - l->filter[0] % 2, l->image[1] + 1 - l->filter[1] % 2};
    conv.grad_output = tensor_of(l, l->batch, output);
    cg_tensor result;
    CHECK_OK(cg_conv_result(&conv, &result));
    conv.result = result;
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&conv, NULL, &plan));
    const cg_engine engine = cg_plan_engine(plan);
    cg_plan_destroy(plan);
    return engine;
}

int main(void) {
    for (const layer *l = layers; l < layers + COUNT_OF(layers); l++) {
        for (int pass = CG_FORWARD; pass <= CG_GRAD_WEIGHT; pass++) {
            CHECK(engine_of(l, (cg_pass)pass, l->slower) == l->slower);
            CHECK(engine_of(l, (cg_pass)pass, CG_ENGINE_ANY) == l->faster);
        }
    }
    return EXIT_SUCCESS;
}
