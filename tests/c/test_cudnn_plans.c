/* A layer that meets ten thousand lengths keeps few of cuDNN's plans, which are large. The emulator counts
 * cuDNN's descriptors, of which a plan is one. */
#include "../emulator/ledger.h"
#include "support/check.h"

enum { LENGTHS = 10000, CHANNELS = 256, TAPS = 7, MOST_PLANS = 512 };

static cg_tensor tensor_of(int64_t outer, int64_t length) {
    cg_tensor tensor = cg_dense_tensor(NULL, CG_FLOAT32, 3, (const int64_t[]){outer, CHANNELS, length});
    tensor.device = (cg_device){CG_DEVICE_CUDA, 0};
    return tensor;
}

static void plan_for(cg_pass pass, int64_t length) {
    cg_conv conv = CG_CONV_INIT;
    conv.pass = pass;
    conv.engine = CG_ENGINE_CUDNN;
    conv.input = tensor_of(1, length + TAPS - 1);
    conv.weight = tensor_of(CHANNELS, TAPS);
    conv.grad_output = tensor_of(1, length);
    cg_tensor result;
    CHECK_OK(cg_conv_result(&conv, &result));
    conv.result = result;
    cg_plan *plan = NULL;
    CHECK_OK(cg_plan_create(&conv, NULL, &plan));
    cg_plan_destroy(plan);
}

int main(void) {
    plan_for(CG_FORWARD, 1);
    const int of_one_plan = ledger.held;
    CHECK(of_one_plan > 0);
    for (int64_t length = 1; length <= LENGTHS; length++) {
        for (int pass = CG_FORWARD; pass <= CG_GRAD_WEIGHT; pass++)
            plan_for((cg_pass)pass, length);
        CHECK(ledger.held <= MOST_PLANS * of_one_plan);
    }
    return EXIT_SUCCESS;
}
