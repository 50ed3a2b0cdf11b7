/* The block z = relu(norm(conv(x)) + x), and the backward pass of a second such block into it. */
#include <convgrad.h>
#include <stdio.h>
#include <stdlib.h>

enum { PIXELS = 4 };

static cg_tensor image(float *values) {
    return cg_dense_tensor(values, CG_FLOAT32, 3, (int64_t[]){1, 1, PIXELS});
}

static cg_tensor vector(float *value) { return cg_dense_tensor(value, CG_FLOAT32, 1, (int64_t[]){1}); }

/* On a GPU this would be cudaMallocAsync. */
static bool allocate(size_t bytes, void **workspace, void *context) {
    *workspace = *(void **)context = malloc(bytes + 1);
    return *workspace != NULL;
}

static bool run(const cg_norm *before, const cg_conv *conv, const cg_norm *after) {
    void *workspace = NULL;
    cg_plan *plan = NULL;
    const cg_status status =
        cg_conv_norm_perform(before, 1, &conv, after, allocate, (void *)&workspace, NULL, &plan);
    if (status != CG_OK)
        (void)fprintf(stderr, "%s\n", cg_last_error());
    cg_plan_destroy(plan);
    free(workspace);
    return status == CG_OK;
}

int main(void) {
    float x[PIXELS] = {-1, 1, -1, 1}, weight = 3, y[PIXELS] = {0}, z[PIXELS] = {0}, mean = 0, invstd = 0;
    cg_conv conv = CG_CONV_INIT;
    conv.input = image(x);
    conv.weight = cg_dense_tensor(&weight, CG_FLOAT32, 3, (int64_t[]){1, 1, 1});
    conv.result = image(y);

    cg_norm norm = CG_NORM_INIT;
    norm.training = true;
    norm.input = conv.result;
    norm.residual = conv.input;
    norm.activation = CG_RELU;
    norm.result = image(z);
    norm.mean = vector(&mean);
    norm.invstd = vector(&invstd);
    if (!run(NULL, &conv, &norm))
        return EXIT_FAILURE;
    printf("z: %.0f %.0f %.0f %.0f\n", z[0], z[1], z[2], z[3]);

    /* The second block's gradients: of its convolution's output, and along its skip path. */
    float next[PIXELS] = {1, 1, 2, 2}, skip[PIXELS] = {5, 5, 5, 5}, g[PIXELS] = {0}, dx[PIXELS] = {0},
          gain = 0, shift = 0;
    conv.pass = CG_GRAD_INPUT;
    conv.grad_output = image(next);
    conv.residual = image(skip);
    conv.relu_output = image(z);
    conv.result = image(g);

    norm.pass = CG_NORM_BACKWARD_SUMS;
    norm.activation = CG_NO_ACTIVATION; /* the convolution has gone through it */
    norm.grad_output = conv.result;
    norm.residual = (cg_tensor){0};
    norm.grad_weight = vector(&gain);
    norm.grad_bias = vector(&shift);
    if (!run(NULL, &conv, &norm))
        return EXIT_FAILURE;
    printf("behind the ReLU: %.0f %.0f %.0f %.0f, in all %.0f\n", g[0], g[1], g[2], g[3], shift);

    /* The rest of that norm's backward pass goes with the first block's convolution. */
    float scratch[PIXELS];
    norm.pass = CG_NORM_BACKWARD_APPLY;
    norm.result = image(scratch);
    norm.result_is_scratch = true;
    conv.grad_output = norm.result;
    conv.residual = image(g);
    conv.relu_output = (cg_tensor){0};
    conv.result = image(dx);
    if (!run(&norm, &conv, NULL))
        return EXIT_FAILURE;
    printf("dx, where z is positive: %.1f %.1f\n", dx[1], dx[3]);
    return EXIT_SUCCESS;
}
