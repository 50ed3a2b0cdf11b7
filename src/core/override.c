#include "core/override.h"

#include "core/error.h"
#include "core/integer.h"
#include "core/lock.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static cg_overrides current = {.widest_isa = CG_ISA_AVX512};

static cg_status set_kernel(const char *value) {
    const size_t length = value ? strlen(value) : 0;
    if (length >= sizeof current.kernel)
        return CG_FAIL(CG_INVALID_VALUE, "kernel is \"%s\", which is longer than any family's name", value);
    memset(current.kernel, 0, sizeof current.kernel);
    if (value)
        memcpy(current.kernel, value, length);
    return CG_OK;
}

static cg_status set_isa(const char *value) {
    static const char *const names[] = {
        [CG_ISA_PORTABLE] = "portable", [CG_ISA_AVX2] = "avx2", [CG_ISA_AVX512] = "avx512"};
    for (size_t isa = 0; isa < CG_COUNT_OF(names); isa++) {
        if (strcmp(value ? value : names[CG_ISA_AVX512], names[isa]) == 0) {
            current.widest_isa = (int64_t)isa;
            return CG_OK;
        }
    }
    return CG_FAIL(CG_INVALID_VALUE, "isa is \"%s\", but must be \"portable\", \"avx2\" or \"avx512\"",
                   value);
}

static cg_status set_slice_bytes(const char *value) {
    char *end = NULL;
    const int64_t bytes = value ? strtoll(value, &end, 10) : 0;
    if (value && (*end != '\0' || bytes <= 0))
        return CG_FAIL(CG_INVALID_VALUE, "slice_bytes is \"%s\", but must be a positive integer", value);
    current.slice_bytes = bytes;
    return CG_OK;
}

static cg_status set_variant(const char *value) {
    char *end = NULL;
    const int64_t variant = value ? strtoll(value, &end, 10) : 0;
    if (value && (*end != '\0' || variant < 0 || variant > INT32_MAX))
        return CG_FAIL(CG_INVALID_VALUE, "variant is \"%s\", but must be 0 or a positive integer", value);
    current.variant = variant;
    return CG_OK;
}

static const struct {
    const char *name, *variable;
    cg_status (*set)(const char *value);
} switches[] = {
    {"kernel", "CONVGRAD_KERNEL", set_kernel},
    {"isa", "CONVGRAD_ISA", set_isa},
    {"slice_bytes", "CONVGRAD_SLICE_BYTES", set_slice_bytes},
    {"variant", "CONVGRAD_VARIANT", set_variant},
};

enum { SWITCHES = CG_COUNT_OF(switches), REFUSAL_BYTES = 160 };

/* A bit for each switch that has refused its variable and has not been set since, and the reasons. */
static atomic_uint refused;
static char refusals[SWITCHES][REFUSAL_BYTES];

static void read_environment(void) {
    for (unsigned i = 0; i < SWITCHES; i++) {
        const char *value = getenv(switches[i].variable);
        if (value && *value && switches[i].set(value) != CG_OK) {
            (void)snprintf(refusals[i], REFUSAL_BYTES, "%s", cg_last_error());
            refused |= 1U << i;
        }
    }
}

static void start_switches(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_environment);
}

static void lock_switches(void) {
    start_switches();
    cg_core_lock();
}

cg_status cg_overrides_check(void) {
    start_switches();
    const unsigned wrong = refused;
    if (!wrong)
        return CG_OK;
    const int first = __builtin_ctz(wrong);
    return CG_FAIL(CG_INVALID_VALUE, "the environment variable %s is wrong: %s", switches[first].variable,
                   refusals[first]);
}

cg_overrides cg_current_overrides(void) {
    lock_switches();
    const cg_overrides copy = current;
    cg_core_unlock();
    return copy;
}

cg_status cg_override(const char *name, const char *value) {
    for (unsigned i = 0; name && i < SWITCHES; i++) {
        if (strcmp(name, switches[i].name) == 0) {
            lock_switches();
            const cg_status status = switches[i].set(value);
            if (status == CG_OK)
                refused &= ~(1U << i);
            cg_core_unlock();
            return status;
        }
    }
    return CG_FAIL(CG_INVALID_VALUE,
                   "name is \"%s\", but must be \"kernel\", \"variant\", \"isa\" or \"slice_bytes\"",
                   name ? name : "");
}
