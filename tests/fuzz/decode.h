/* Turns any bytes into a legal case, small enough to be checked at once. */
#ifndef TESTS_FUZZ_DECODE_H
#define TESTS_FUZZ_DECODE_H

#include "../c/support/case.h"
#include "bytes.h"

/* False if the case is too large. */
bool decode_case(bytes *b, test_case *t);

#endif
