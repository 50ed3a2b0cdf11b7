/* Runs one case through the library and judges the outcome. */
#ifndef TESTS_TRIAL_H
#define TESTS_TRIAL_H

#include "call.h"

enum { KERNEL_NAME_BYTES = 256 };

typedef enum verdict { PASSED, DECLINED, FAILED } verdict;

typedef struct trial {
    verdict verdict;
    char kernel[KERNEL_NAME_BYTES];
    bool mostly_zero; /* of the expected result: such a case proves little */
} trial;

/* Explains a failure on standard output. */
trial trial_run(const test_case *t, cg_engine engine);

/* Judges the result of a call that `plan` (NULL for cg_materialize) has run, and the memory around it. */
trial trial_judge(call *c, const cg_plan *plan);

/* The call that a line describes. */
call *call_from(const char *line);

#endif
