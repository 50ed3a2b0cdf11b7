/* A temporary folder, and whole files. */
#ifndef EMULATOR_SCRATCH_H
#define EMULATOR_SCRATCH_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct scratch {
    char folder[PATH_MAX / 2];
    char path[PATH_MAX];
} scratch;

bool scratch_create(scratch *self);
void scratch_remove(scratch *self); /* with its files */

/* Valid until the next call on `self`. */
const char *scratch_path(scratch *self, const char *name);

bool scratch_write(scratch *self, const char *name, const void *bytes, size_t size);

/* The file and a terminator, for the caller to free; NULL if it cannot be read. */
char *read_file(const char *path, size_t *size);

#endif
