#include "device.h"

#include <dlfcn.h>

#include "check.h"

/* Each function returns 0 for success. */
static struct {
    int (*init)(unsigned flags);
    int (*get_device)(int *device, int ordinal);
    int (*retain_context)(void **context, int device);
    int (*push_context)(void *context);
    int (*allocate)(void **memory, size_t bytes);
    int (*free)(void *memory);
    int (*write)(void *memory, const void *host, size_t bytes);
    int (*read)(void *host, const void *memory, size_t bytes);
    int (*wait)(void);
} driver;

static bool on_gpu;
static void *context;

static void skip(void) {
    puts("skipped: no GPU");
    exit(EXIT_SKIPPED);
}

static void load(void *library, const char *name, void *function) {
    void *address = dlsym(library, name);
    if (!address)
        DIE("the CUDA driver lacks %s", name);
    memcpy(function, &address, sizeof address);
}

void device_use_cuda(void) {
    const char *file = getenv("CONVGRAD_CUDA_DRIVER");
    void *library = dlopen(file ? file : "libcuda.so.1", RTLD_NOW);
    if (!library && file)
        DIE("%s", dlerror());
    if (!library)
        skip();
    load(library, "cuInit", &driver.init);
    load(library, "cuDeviceGet", &driver.get_device);
    load(library, "cuDevicePrimaryCtxRetain", &driver.retain_context);
    load(library, "cuCtxPushCurrent_v2", &driver.push_context);
    load(library, "cuMemAlloc_v2", &driver.allocate);
    load(library, "cuMemFree_v2", &driver.free);
    load(library, "cuMemcpyHtoD_v2", &driver.write);
    load(library, "cuMemcpyDtoH_v2", &driver.read);
    load(library, "cuCtxSynchronize", &driver.wait);

    int device = 0;
    if (driver.init(0) != 0 || driver.get_device(&device, 0) != 0)
        skip();
    CHECK(driver.retain_context(&context, device) == 0);
    on_gpu = true;
    device_enter();
}

void device_choose(int argc, char **argv) {
    if (argc > 2 || (argc == 2 && strcmp(argv[1], "cuda") != 0))
        DIE("usage: %s [cuda]", argv[0]);
    if (argc == 2)
        device_use_cuda();
}

void device_enter(void) { CHECK(!on_gpu || driver.push_context(context) == 0); }

cg_device device_in_use(void) { return (cg_device){.kind = on_gpu ? CG_DEVICE_CUDA : CG_DEVICE_CPU}; }

void *device_allocate(size_t bytes) {
    void *memory = NULL;
    bytes = bytes ? bytes : 1;
    CHECK((on_gpu ? driver.allocate(&memory, bytes) : posix_memalign(&memory, DEVICE_ALIGNMENT, bytes)) == 0);
    return memory;
}

void device_free(void *memory) {
    if (!on_gpu)
        free(memory);
    else if (memory)
        CHECK(driver.free(memory) == 0);
}

void device_write(void *memory, const void *host, size_t bytes) {
    if (!on_gpu)
        memcpy(memory, host, bytes);
    else if (bytes)
        CHECK(driver.write(memory, host, bytes) == 0);
}

void device_read(void *host, const void *memory, size_t bytes) {
    if (!on_gpu)
        memcpy(host, memory, bytes);
    else if (bytes)
        CHECK(driver.read(host, memory, bytes) == 0);
}

bool device_wait(void) { return !on_gpu || driver.wait() == 0; }
