#include "plan/family.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

cg_status cg_prepared_keep(cg_prepared *prepared, const void *state, size_t bytes) {
    prepared->state = malloc(bytes);
    if (!prepared->state)
        return CG_FAIL(CG_OUT_OF_MEMORY, "cannot allocate %zu bytes for a plan", bytes);
    memcpy(prepared->state, state, bytes);
    return CG_OK;
}
