/* The element types, written apart from the library's conversions so that each checks the other. */
#ifndef TESTS_NUMBER_H
#define TESTS_NUMBER_H

#include "convgrad.h"

int64_t element_bytes(cg_dtype dtype);

/* The largest relative error of one rounding to a float type. */
double unit_roundoff(cg_dtype dtype);

/* To nearest even. Other types than floats leave the value as it is. */
double round_to(cg_dtype dtype, double value);

double read_element(const void *element, cg_dtype dtype);
void write_element(void *element, cg_dtype dtype, double value);

#endif
