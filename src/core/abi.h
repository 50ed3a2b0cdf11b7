/* The public structs that may grow from one release to the next. */
#ifndef CG_CORE_ABI_H
#define CG_CORE_ABI_H

#include "convgrad.h"

/* Checks such a struct's `size`. */
cg_status cg_check_struct_size(size_t size, size_t ours, const char *type, const char *initializer);

#endif
