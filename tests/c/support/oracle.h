/* What a call should give, straight from the words of convgrad.h. It shares no code with the library. */
#ifndef TESTS_ORACLE_H
#define TESTS_ORACLE_H

#include "call.h"

typedef enum oracle_mode {
    ORACLE_VALUES,    /* the result before its rounding */
    ORACLE_MAGNITUDES /* the same from absolute values: the scale of the errors that summing may make */
} oracle_mode;

/* Row-major, like the values of the call's result, which must not have been fetched yet. The caller frees it.
 */
double *oracle_compute(const call *c, oracle_mode mode);

#endif
