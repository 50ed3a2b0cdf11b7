/* An NVRTC whose "cubin" is a shared object for this machine, made by its C++ compiler. */
#include "nvidia/nvrtc.h"

#include <ctype.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/hash.h"
#include "ledger.h"
#include "scratch.h"

#define DECLARE(name, symbol, parameters) CG_API int symbol parameters;
CG_NVRTC_CALLS(DECLARE)
CG_API const char *nvrtcGetErrorString(int result);

#define COMMON_FLAGS EMULATOR_COMPILER, "-x", "c++", "-std=c++17", "-w"

/* What builtins.cuh turns __global__ into. */
static const char KERNEL_MARK[] = "__attribute__((used, nothrow))";

static const int ARCHS[] = {75, 80, 86, 89, 90, 100};

typedef struct job {
    scratch files;
    char *log, *image;
    size_t log_size, image_size;
} job;

/* The version is part of the disk cache's key, so it follows the emulator's own headers. */
int nvrtcVersion(int *major, int *minor) {
    cg_hash hash = cg_hash_text(CG_HASH_START, EMULATOR_COMPILER);
    glob_t found;
    if (glob("{" EMULATOR_FOLDER "," TWINS_FOLDER "/engines/cuda/device}/*h", GLOB_BRACE, NULL, &found) != 0)
        return CG_NVRTC_ERROR_COMPILATION;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        size_t size = 0;
        char *text = read_file(found.gl_pathv[i], &size);
        hash = cg_hash_bytes(hash, text, size);
        free(text);
    }
    globfree(&found);
    *major = 0;
    *minor = (int)(hash >> 97);
    return CG_NVRTC_SUCCESS;
}

const char *nvrtcGetErrorString(int result) {
    return result == CG_NVRTC_ERROR_COMPILATION ? "the host compiler failed"
                                                : "out of memory, or of room for files";
}

int nvrtcGetNumSupportedArchs(int *count) {
    *count = sizeof ARCHS / sizeof ARCHS[0];
    return CG_NVRTC_SUCCESS;
}

int nvrtcGetSupportedArchs(int *archs) {
    if (emulator_runs_out())
        return CG_NVRTC_ERROR_OUT_OF_MEMORY;
    memcpy(archs, ARCHS, sizeof ARCHS);
    return CG_NVRTC_SUCCESS;
}

int nvrtcCreateProgram(void **program, const char *source, const char *name, int header_count,
                       const char *const *headers, const char *const *header_names) {
    if (emulator_runs_out())
        return CG_NVRTC_ERROR_OUT_OF_MEMORY;
    job *self = *program = calloc(1, sizeof *self);
    if (!self)
        return CG_NVRTC_ERROR_OUT_OF_MEMORY;
    ledger.held++;
    bool written =
        scratch_create(&self->files) && scratch_write(&self->files, "main", source, strlen(source));

    for (int i = 0; i < header_count && written; i++)
        written = scratch_write(&self->files, header_names[i], headers[i], strlen(headers[i]));
    if (!written)
        nvrtcDestroyProgram(program);
    return written ? CG_NVRTC_SUCCESS : CG_NVRTC_ERROR_OUT_OF_MEMORY;
}

/* Runs a command in the job's folder, with its errors going to the log. */
static bool run(job *self, const char *const *command) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addchdir_np(&actions, self->files.folder);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "log", O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
    pid_t child = 0;
    int status = 0;
    const bool ran = posix_spawnp(&child, command[0], &actions, NULL, (char *const *)command, environ) == 0 &&
                     waitpid(child, &status, 0) == child;
    posix_spawn_file_actions_destroy(&actions);
    return ran && status == 0;
}

/* The driver cannot call a kernel without knowing its argument's type, so each gets an entry point that does.
 * After preprocessing, a kernel's name is what precedes the first parenthesis after the mark. */
static bool append_entries(job *self) {
    size_t size = 0;
    const char *path = scratch_path(&self->files, "expanded");
    char *text = read_file(path, &size);
    FILE *file = text ? fopen(path, "ae") : NULL;
    for (const char *at = file ? strstr(text, KERNEL_MARK) : NULL; at; at = strstr(at + 1, KERNEL_MARK)) {
        const char *end = strchr(at + strlen(KERNEL_MARK), '('), *start = end;
        while (isalnum(start[-1]) || start[-1] == '_')
            start--;
        (void)fprintf(file, "extern \"C\" const emulator_kernel emulated_%.*s = emulator_describe<%.*s>;\n",
                      (int)(end - start), start, (int)(end - start), start);
    }
    free(text);
    return file && fclose(file) == 0;
}

int nvrtcCompileProgram(void *program, int option_count, const char *const *options) {
    if (emulator_runs_out())
        return CG_NVRTC_ERROR_OUT_OF_MEMORY;
    job *self = program;
    char arch[sizeof "-D__CUDA_ARCH__=" + 24] = "";
    for (int i = 0; i < option_count; i++)
        if (strstr(options[i], "=sm_"))
            (void)snprintf(arch, sizeof arch, "-D__CUDA_ARCH__=%ld0",
                           strtol(strchr(options[i], '_') + 1, NULL, 10));
    Dl_info emulator;
    dladdr((void *)nvrtcCompileProgram, &emulator);

    /* clang-format off */
    const char *const expand[] = {COMMON_FLAGS, "-E", arch, "-I", TWINS_FOLDER, "-I.",
                                  "-I", EMULATOR_FOLDER, "-include", "builtins.cuh",
                                  "main", "-o", "expanded", NULL};
    const char *const compile[] = {COMMON_FLAGS, "-Og", "-pipe", "-fPIC", "-shared", "-nostdlib",
                                   "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing", "-ffp-contract=off",
                                   "-fsanitize=alignment,integer-divide-by-zero",
                                   "-fsanitize-undefined-trap-on-error", "-Wl,-Bsymbolic",
                                   "expanded", "-x", "none", emulator.dli_fname, "-lm", "-lgcc", "-o", "kernel", NULL};
    /* clang-format on */
    if (run(self, expand) && append_entries(self) && run(self, compile))
        self->image = read_file(scratch_path(&self->files, "kernel"), &self->image_size);
    self->log = read_file(scratch_path(&self->files, "log"), &self->log_size);
    return self->image ? CG_NVRTC_SUCCESS : CG_NVRTC_ERROR_COMPILATION;
}

int nvrtcGetProgramLogSize(void *program, size_t *size) {
    *size = ((job *)program)->log_size + 1;
    return CG_NVRTC_SUCCESS;
}

int nvrtcGetProgramLog(void *program, char *log) {
    const job *self = program;
    memcpy(log, self->log ? self->log : "", self->log_size + 1);
    return CG_NVRTC_SUCCESS;
}

int nvrtcGetCUBINSize(void *program, size_t *size) {
    *size = ((job *)program)->image_size;
    return CG_NVRTC_SUCCESS;
}

int nvrtcGetCUBIN(void *program, char *cubin) {
    if (emulator_runs_out())
        return CG_NVRTC_ERROR_OUT_OF_MEMORY;
    const job *self = program;
    memcpy(cubin, self->image, self->image_size);
    return CG_NVRTC_SUCCESS;
}

int nvrtcDestroyProgram(void **program) {
    job *self = *program;
    scratch_remove(&self->files);
    ledger.held--;
    free(self->log);
    free(self->image);
    free(self);
    *program = NULL;
    return CG_NVRTC_SUCCESS;
}
