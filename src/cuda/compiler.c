#include "cuda/compiler.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/integer.h"
#include "cuda/nvrtc.h"
#include "cuda/sources.h"
#include "runtime/library.h"
#include "runtime/once.h"

enum {
    CUDA_13 = 13000,
    HOPPER = 90,
    MOST_ARCHS = 128,
    OPTION_BYTES = 48,
    SONAME_BYTES = 48,
    INCLUDE_BYTES = 128
};

static cg_nvrtc_calls nvrtc;
static int version[2];
static int arch_count, archs[MOST_ARCHS];

static cg_status check(int result, const char *action) {
    if (result == CG_NVRTC_SUCCESS)
        return CG_OK;
    return CG_FAIL(result == CG_NVRTC_ERROR_OUT_OF_MEMORY ? CG_OUT_OF_MEMORY : CG_DEVICE_FAILURE,
                   "NVRTC %d.%d failed to %s: %s", version[0], version[1], action, nvrtc.error_text(result));
}

/* NVRTC opens its built-ins by bare name, which fails in a wheel unless they are loaded already. */
static void preload_builtins(void) {
    char soname[SONAME_BYTES];
    (void)snprintf(soname, sizeof soname, "libnvrtc-builtins.so.%d.%d", version[0], version[1]);
    (void)cg_library_open_companion((const void *)nvrtc.version, soname);
}

#define SYMBOL(name, symbol, parameters) {#symbol, offsetof(cg_nvrtc_calls, name)},

static cg_status load(void *unused) {
    (void)unused;
    static const char *const sonames[] = {"libnvrtc.so.13", "libnvrtc.so.12", NULL};
    static const char *const wheel_dirs[] = {"nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", NULL};
    static const cg_symbol symbols[] = {CG_NVRTC_CALLS(SYMBOL)
                                            SYMBOL(error_text, nvrtcGetErrorString, ){NULL}};

    /* A driver cannot load the code of a later major version. */
    int driver = 0;
    CG_TRY(cg_driver_check(cg_driver.version(&driver), "reading the CUDA driver's version"));
    const cg_library library = {
        .title = "NVRTC",
        .variable = "CONVGRAD_NVRTC",
        .sonames = driver >= CUDA_13 ? sonames : sonames + 1,
        .wheel_dirs = wheel_dirs,
        .remedy = driver >= CUDA_13
                      ? "install a CUDA build of PyTorch or the package nvidia-cuda-nvrtc"
                      : "install a CUDA 12 build of PyTorch or the package nvidia-cuda-nvrtc-cu12",
        .symbols = symbols,
    };
    CG_TRY(cg_library_open(&library, &nvrtc));
    CG_TRY(check(nvrtc.version(&version[0], &version[1]), "tell its version"));
    preload_builtins();
    CG_TRY(check(nvrtc.arch_count(&arch_count), "count its architectures"));
    if (arch_count > MOST_ARCHS)
        return CG_FAIL(CG_UNSUPPORTED, "NVRTC lists more than %d architectures: upgrade convgrad",
                       MOST_ARCHS);
    return check(nvrtc.archs(archs), "list its architectures");
}

/* Code for a lower minor version runs too. 0 if NVRTC has no target for the card. */
static int target_of(const cg_gpu *gpu) {
    int target = 0;
    for (int i = 0; i < arch_count; i++)
        if (archs[i] / 10 == gpu->arch / 10 && archs[i] <= gpu->arch && archs[i] > target)
            target = archs[i];
    return target;
}

cg_status cg_compiler_open(const cg_gpu *gpu) {
    static cg_once once;
    CG_TRY(cg_once_run(&once, load, NULL));
    if (!target_of(gpu))
        return CG_FAIL(
            CG_UNSUPPORTED,
            "NVRTC %d.%d cannot compile for compute capability %d.%d: set CONVGRAD_NVRTC to the file "
            "of a release that can",
            version[0], version[1], gpu->arch / 10, gpu->arch % 10);
    return CG_OK;
}

const void *cg_compiler_identify(int major_minor[2]) {
    memcpy(major_minor, version, sizeof version);
    return (const void *)nvrtc.version;
}

/* Everything that decides the machine code. */
typedef struct job {
    const char *file;
    char program[CG_DEFINES_BYTES + INCLUDE_BYTES];
    cg_includes includes;
    const char *options[2];
} job;

static cg_hash key_of(const job *work) {
    cg_hash key = cg_hash_text(cg_hash_bytes(CG_HASH_START, version, sizeof version), work->program);
    for (size_t i = 0; i < CG_COUNT_OF(work->options); i++)
        key = cg_hash_text(key, work->options[i]);
    for (int i = 0; i < work->includes.count; i++)
        key = cg_hash_text(key, work->includes.texts[i]);
    return key;
}

/* Adds the compiler's log to the current message. */
static void append_log(void *program, const char *file) {
    size_t size = 0;
    char *log = nvrtc.log_size(program, &size) == CG_NVRTC_SUCCESS ? calloc(size + 1, 1) : NULL;
    if (log && nvrtc.log(program, log) == CG_NVRTC_SUCCESS)
        cg_set_message("%s, in %s:\n%s", cg_last_error(), file, log);
    free(log);
}

static cg_status build(void *program, const job *work, cg_image *image) {
    cg_status status =
        check(nvrtc.compile(program, CG_COUNT_OF(work->options), work->options), "compile a kernel");
    if (status != CG_OK) {
        append_log(program, work->file);
        return status;
    }
    CG_TRY(check(nvrtc.cubin_size(program, &image->size), "measure a kernel"));
    image->bytes = malloc(image->size);
    if (!image->bytes)
        return CG_FAIL(CG_OUT_OF_MEMORY, "no host memory for a kernel of %zu bytes", image->size);
    status = check(nvrtc.cubin(program, image->bytes), "hand over a kernel");
    if (status != CG_OK)
        free(image->bytes);
    return status;
}

cg_status cg_compile(const cg_gpu *gpu, const char *file, const cg_defines *defines, cg_image *image) {
    CG_TRY(cg_compiler_open(gpu));
    char target[OPTION_BYTES];
    (void)snprintf(target, sizeof target, "--gpu-architecture=sm_%d%s", target_of(gpu),
                   gpu->arch == HOPPER ? "a" : ""); /* wgmma needs the "a" */
    job work = {.file = file, .options = {target, "--std=c++17"}};
    (void)snprintf(work.program, sizeof work.program, "%s#include \"%s\"\n", defines->text, file);
    CG_TRY(cg_sources_collect(work.program, &work.includes));

    const cg_hash key = key_of(&work);
    if (cg_disk_cache_read(file, key, image))
        return CG_OK;

    void *program = NULL;
    CG_TRY(check(nvrtc.create(&program, work.program, "program.cu", work.includes.count, work.includes.texts,
                              work.includes.names),
                 "take a kernel's source"));
    const cg_status status = build(program, &work, image);
    (void)nvrtc.destroy(&program);
    if (status == CG_OK)
        cg_disk_cache_write(file, key, *image);
    return status;
}
