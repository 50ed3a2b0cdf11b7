#include "base/abi.h"

#include <string.h>

#include "base/error.h"

enum { MOST_RELEASES = 4 };

typedef struct history {
    const char *argument, *type, *initializer;
    const void *defaults;          /* like every such struct, they start with their size */
    size_t earlier[MOST_RELEASES]; /* a release that appends fields adds the offset of the first */
} history;

/* A field that is appended must not fit into padding, or the size would not tell of it. */
#define ENDS_WITH(type, field)                                                                               \
    _Static_assert(offsetof(type, field) + sizeof(((type *)NULL)->field) == sizeof(type),                    \
                   #type " has more at its end")
ENDS_WITH(cg_conv, relu_output);
ENDS_WITH(cg_norm, result_is_scratch);
ENDS_WITH(cg_edits, seed_tensor);

static const cg_conv conv_defaults = CG_CONV_INIT;
static const cg_norm norm_defaults = CG_NORM_INIT;
static const cg_edits edits_defaults = CG_EDITS_INIT;

static const history convs = {
    "conv", "cg_conv", "CG_CONV_INIT", &conv_defaults, {offsetof(cg_conv, allow_winograd)}};
static const history norms = {"norm",
                              "cg_norm",
                              "CG_NORM_INIT",
                              &norm_defaults,
                              {offsetof(cg_norm, batches), offsetof(cg_norm, groups)}};
static const history edits = {
    "edits", "cg_edits", "CG_EDITS_INIT", &edits_defaults, {offsetof(cg_edits, storage)}};

/* Sets `*widened` if the struct is now in `storage`. */
static cg_status widen(const history *kind, const void *given, void *storage, bool *widened) {
    if (!given)
        return CG_FAIL(CG_INVALID_VALUE, "%s is NULL", kind->argument);
    const size_t size = *(const size_t *)given, ours = *(const size_t *)kind->defaults;
    if (size == ours)
        return CG_OK;
    if (size > ours)
        return CG_FAIL(CG_UNSUPPORTED,
                       "%s.size is %zu, but convgrad " CG_VERSION
                       " knows %zu bytes; the program needs a newer "
                       "library, or did not start the struct from %s",
                       kind->type, size, ours, kind->initializer);
    for (int i = 0; i < MOST_RELEASES && kind->earlier[i]; i++)
        *widened = *widened || size == kind->earlier[i];
    if (!*widened)
        return CG_FAIL(CG_INVALID_VALUE, "%s.size is %zu, but must be %zu; start the struct from %s",
                       kind->type, size, ours, kind->initializer);
    memcpy(storage, kind->defaults, ours);
    memcpy((size_t *)storage + 1, (const size_t *)given + 1, size - sizeof size);
    return CG_OK;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type */
#define DEFINE_CURRENT(name, type, kind)                                                                     \
    cg_status name(const type **given, type *storage) {                                                      \
        bool widened = false;                                                                                \
        CG_TRY(widen(&(kind), *given, storage, &widened));                                                   \
        *given = widened ? storage : *given;                                                                 \
        return CG_OK;                                                                                        \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

DEFINE_CURRENT(cg_current_conv, cg_conv, convs)
DEFINE_CURRENT(cg_current_norm, cg_norm, norms)
DEFINE_CURRENT(cg_current_edits, cg_edits, edits)
