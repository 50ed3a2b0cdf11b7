/* The weight gradient of a 1D convolution from an edited grad_output: halved, and of one channel only. */
#include <convgrad.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCH = 1, IN = 1, OUT = 2, LENGTH = 8, TAPS = 3 };

/* A plan can be run any number of times, on new data. cg_conv_run does all of this in one call. */
static cg_status plan_and_run(const cg_conv *conv) {
    cg_plan *plan = NULL;
    cg_status status = cg_plan_create(conv, NULL, &plan);
    if (status != CG_OK)
        return status;
    const size_t bytes = cg_plan_workspace(plan);
    printf("kernel %s, workspace %zu bytes\n", cg_plan_kernel(plan), bytes);
    void *workspace = bytes ? malloc(bytes) : NULL;
    status = cg_plan_run(plan, conv, workspace, bytes, NULL); /* which refuses a missing workspace */
    free(workspace);
    cg_plan_destroy(plan);
    return status;
}

int main(void) {
    float input[LENGTH] = {1, 2, 3, 4, 5, 6, 7, 8};
    float grad_output[OUT][LENGTH] = {{2, 2, 2, 2, 2, 2, 2, 2}, {9, 9, 9, 9, 9, 9, 9, 9}};
    float grad_weight[OUT][TAPS];

    cg_edits edits = CG_EDITS_INIT;
    edits.scale.number = 0.5;
    edits.channels.slice = (cg_slice){.start = 0, .stop = 1, .step = 1};

    cg_conv conv = CG_CONV_INIT;
    conv.pass = CG_GRAD_WEIGHT;
    conv.input = cg_dense_tensor(input, CG_FLOAT32, 3, (int64_t[]){BATCH, IN, LENGTH});
    conv.grad_output = cg_dense_tensor(grad_output, CG_FLOAT32, 3, (int64_t[]){BATCH, OUT, LENGTH});
    conv.grad_output_edits = &edits;
    conv.result = cg_dense_tensor(grad_weight, CG_FLOAT32, 3, (int64_t[]){OUT, IN, TAPS});
    conv.weight = conv.result; /* only its shape is read */
    conv.padding_before[0] = conv.padding_after[0] = 1;

    if (plan_and_run(&conv) != CG_OK) {
        fprintf(stderr, "%s\n", cg_last_error());
        return EXIT_FAILURE;
    }
    for (int k = 0; k < OUT; k++)
        printf("filter %d: %g %g %g\n", k, grad_weight[k][0], grad_weight[k][1], grad_weight[k][2]);
    return EXIT_SUCCESS;
}
