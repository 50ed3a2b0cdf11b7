/* The libFuzzer target. It drives a described call through check, plan and run, and compares the result with
 * the oracle's; or it damages the description first. */
#include "../c/support/check.h"
#include "../c/support/trial.h"
#include "damage.h"
#include "decode.h"

static const char *const isas[] = {"avx512", "avx2", "portable"};
static const char *const kernels[] = {NULL,       "cpu_dense",   "cpu_winograd",  "cpu_thin",
                                      "cpu_bias", "cpu_grouped", "cpu_depthwise", "reference"};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) { // NOLINT(readability-identifier-naming)
    bytes b = {data, size};
    const bool damaged = take(&b, 0, 2) == 2;
    const char *isa = isas[take(&b, 0, COUNT_OF(isas) - 1)];
    const char *kernel = kernels[take(&b, 0, COUNT_OF(kernels) - 1)];
    test_case t;
    if (!decode_case(&b, &t) || (damaged && t.pass == PASS_MATERIALIZE))
        return 0;
    CHECK_OK(cg_override("isa", isa));
    CHECK_OK(cg_override("kernel", damaged ? NULL : kernel));
    CHECK_OK(cg_override("slice_bytes", NULL));
    if (damaged) {
        CHECK(survives_damage(&t, &b));
        return 0;
    }
    const verdict outcome = trial_run(&t, CG_ENGINE_ANY).verdict;
    if (outcome == PASSED || (outcome == DECLINED && kernel))
        return 0;
    printf("replay: test_random isa=%s%s%s", isa, kernel ? " kernel=" : "", kernel ? kernel : "");
    case_write(stdout, &t);
    putchar('\n');
    fflush(stdout);
    abort();
}
