#include "scratch.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

bool scratch_create(scratch *self) {
    const char *base = getenv("TMPDIR");
    (void)snprintf(self->folder, sizeof self->folder, "%s/convgrad-XXXXXX", base ? base : "/tmp");
    return mkdtemp(self->folder) != NULL;
}

void scratch_remove(scratch *self) {
    DIR *listing = opendir(self->folder);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        (void)unlink(scratch_path(self, entry->d_name));
    closedir(listing);
    (void)rmdir(self->folder);
}

const char *scratch_path(scratch *self, const char *name) {
    (void)snprintf(self->path, sizeof self->path, "%s/%s", self->folder, name);
    return self->path;
}

bool scratch_write(scratch *self, const char *name, const void *bytes, size_t size) {
    FILE *file = fopen(scratch_path(self, name), "wbe");
    if (!file)
        return false;
    const bool written = fwrite(bytes, 1, size, file) == size;
    return fclose(file) == 0 && written;
}

char *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rbe");
    if (!file)
        return NULL;
    struct stat status;
    char *bytes = fstat(fileno(file), &status) == 0 ? calloc((size_t)status.st_size + 1, 1) : NULL;
    if (bytes)
        *size = fread(bytes, 1, (size_t)status.st_size, file);
    (void)fclose(file);
    return bytes;
}
