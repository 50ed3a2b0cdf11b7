#include "core/abi.h"

#include "core/error.h"

cg_status cg_check_struct_size(size_t size, size_t ours, const char *type, const char *initializer) {
    if (size < ours)
        return CG_FAIL(CG_INVALID_VALUE, "%s.size is %zu, but must be %zu; start the struct from %s", type,
                       size, ours, initializer);
    if (size > ours)
        return CG_FAIL(CG_UNSUPPORTED,
                       "%s.size is %zu, but convgrad " CG_VERSION
                       " knows %zu bytes; the program needs a newer "
                       "library, or did not start the struct from %s",
                       type, size, ours, initializer);
    return CG_OK;
}
