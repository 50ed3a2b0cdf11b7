/* A CUDA driver for made-up cards whose memory is the host's. Launches run at once, one at a time. */
#include "nvidia/driver.h"

#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "block.h"
#include "ledger.h"
#include "scratch.h"

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801
};
enum { MULTIPROCESSORS = 3, RESERVED_SHARED = 1024, THREADS_PER_MULTIPROCESSOR = 2048, ALIGNMENT = 256 };
enum { NAME_BYTES = 256, MOST_PUSHES = 8, MOST_FUNCTIONS = 16 };

#define DECLARE(name, symbol, parameters) CG_API int symbol parameters;
CG_DRIVER_CALLS(DECLARE)

/* ---- The cards ---- */

emulator_ledger ledger;

/* A card's context is its address here. */
static char contexts[EMULATOR_MOST_CARDS];

static _Thread_local int contexts_pushed, pushed_cards[MOST_PUSHES];

int emulator_current_card(void) { return contexts_pushed ? pushed_cards[contexts_pushed - 1] : -1; }

int emulator_setting(const char *variable, int usual) {
    const char *text = getenv(variable);
    return text ? (int)strtol(text, NULL, 10) : usual;
}

bool emulator_queue(void *handle) {
    emulator_stream *stream = handle;
    const int card = emulator_current_card();
    if (card < 0 || (stream && stream->card != card))
        return false;
    (stream ? stream : &ledger.default_streams[card])->queued++;
    return true;
}

/* A card that can be named in CONVGRAD_EMULATED_MODEL; the first is the default. Clocks are in MHz. */
typedef struct model {
    const char *name;
    int arch, multiprocessors, clock, memory_clock, bus_bits;
} model;

static const model models[] = {
    {"Emulated card", 90, MULTIPROCESSORS, 1980, 2619, 5120},
    {"NVIDIA H100 80GB HBM3", 90, 132, 1980, 2619, 5120},
    {"NVIDIA H200", 90, 132, 1980, 3201, 6016},
    {"NVIDIA H20", 90, 78, 1980, 2619, 6144},
    {"NVIDIA B200", 100, 148, 1965, 3996, 7680},
    {"NVIDIA A100-SXM4-80GB", 80, 108, 1410, 1593, 5120},
    {"NVIDIA GeForce RTX 3090", 86, 82, 1695, 9751, 384},
    {"NVIDIA GeForce RTX 4090", 89, 128, 2520, 10501, 384},
    {"NVIDIA L4", 89, 58, 2040, 6251, 192},
    {"Tesla T4", 75, 40, 1590, 5001, 256},
};

/* NULL for a name that is not listed. */
static const model *card_model(void) {
    const char *name = getenv("CONVGRAD_EMULATED_MODEL");
    for (size_t i = 0; i < sizeof models / sizeof *models; i++)
        if (!name || strcmp(name, models[i].name) == 0)
            return &models[i];
    return NULL;
}

static int arch(void) { return emulator_setting("CONVGRAD_EMULATED_ARCH", card_model()->arch); }
static int cards(void) { return card_model() ? emulator_setting("CONVGRAD_EMULATED_CARDS", 1) : 0; }

#define MAY_RUN_OUT()                                                                                        \
    if (emulator_runs_out())                                                                                 \
    return OUT_OF_MEMORY

static int shared_per_block(void) {
    return arch() >= 90 ? EMULATOR_MOST_SHARED : (arch() == 80 ? 163 : arch() == 75 ? 64 : 99) << 10;
}

static int answer(int *place, int value) {
    *place = value;
    return SUCCESS;
}

int cuInit(unsigned flags) {
    MAY_RUN_OUT();
    return flags ? INVALID_VALUE : SUCCESS;
}
int cuDriverGetVersion(int *version) { return answer(version, 13000); }
int cuDeviceGetCount(int *count) { return answer(count, cards()); }
int cuDeviceGet(int *device, int index) {
    MAY_RUN_OUT();
    return index < cards() ? answer(device, index) : INVALID_VALUE;
}

int cuDeviceGetName(char *name, int length, int device) {
    return snprintf(name, (size_t)length, "%s", card_model()->name) < length ? SUCCESS : INVALID_VALUE;
}

int cuGetErrorName(int result, const char **name) {
    static _Thread_local char text[NAME_BYTES];
    (void)snprintf(text, sizeof text, "emulated error %d", result);
    *name = text;
    return SUCCESS;
}

int cuGetErrorString(int result, const char **text) {
    *text = result == LAUNCH_FAILED     ? "the kernel faulted"
            : result == INVALID_CONTEXT ? "no context is current"
            : result == OUT_OF_MEMORY   ? "out of memory"
                                        : "the emulator refuses the arguments";
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case CG_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return answer(value, arch() / 10);
    case CG_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return answer(value, arch() % 10);
    case CG_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return answer(value,
                      emulator_setting("CONVGRAD_EMULATED_MULTIPROCESSORS", card_model()->multiprocessors));
    case CG_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        return answer(value, shared_per_block());
    case CG_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
        return answer(value, shared_per_block() + RESERVED_SHARED);
    case CG_CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
        return answer(value, 1000 * card_model()->clock);
    case CG_CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
        return answer(value, 1000 * card_model()->memory_clock);
    case CG_CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
        return answer(value, card_model()->bus_bits);
    default:
        return INVALID_VALUE;
    }
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    MAY_RUN_OUT();
    *context = &contexts[device];
    return SUCCESS;
}

int cuCtxPushCurrent_v2(void *context) {
    MAY_RUN_OUT();
    if (!context || contexts_pushed == MOST_PUSHES)
        return INVALID_CONTEXT;
    return answer(&pushed_cards[contexts_pushed++], (int)((char *)context - contexts));
}

int cuCtxPopCurrent_v2(void **context) {
    return contexts_pushed ? answer(&contexts_pushed, contexts_pushed - 1) : INVALID_CONTEXT;
}

/* ---- Kernels ---- */

/* What builtins.cuh exports for each kernel. */
typedef struct kernel {
    void (*entry)(const void *);
    char *statics, *statics_end;
} kernel;

typedef struct loaded_function {
    struct loaded_module *module;
    const kernel *code;
} loaded_function;

/* Holds a shared object that the mock NVRTC made, or none for real machine code, which can be planned with
 * but not launched. */
typedef struct loaded_module {
    void *library;
    int card, count;
    bool used;
    loaded_function functions[MOST_FUNCTIONS];
} loaded_module;

static void *open_image(const Elf64_Ehdr *header) {
    scratch folder;
    if (!scratch_create(&folder))
        return NULL;
    const size_t size = header->e_shoff + (size_t)header->e_shnum * header->e_shentsize;
    const bool written = scratch_write(&folder, "kernel.so", header, size);
    void *library = written ? dlopen(scratch_path(&folder, "kernel.so"), RTLD_NOW | RTLD_LOCAL) : NULL;
    if (written && !library)
        (void)fprintf(stderr, "emulator: %s\n", dlerror());
    scratch_remove(&folder);
    return library;
}

int cuModuleLoadData(void **module, const void *image) {
    const Elf64_Ehdr *header = image;
    MAY_RUN_OUT();
    if (!contexts_pushed)
        return INVALID_CONTEXT;
    if (emulator_spoils_capture())
        return NOT_SUPPORTED;
    if (memcmp(header->e_ident, ELFMAG, SELFMAG) != 0)
        return INVALID_IMAGE;
    void *library = header->e_machine == EM_CUDA ? NULL : open_image(header);
    if (!library && header->e_machine != EM_CUDA)
        return INVALID_IMAGE;
    loaded_module *self = *module = malloc(sizeof *self);
    if (!self)
        return OUT_OF_MEMORY;
    *self = (loaded_module){library, emulator_current_card()};
    ledger.held++; /* until one of its kernels is ready */
    return SUCCESS;
}

int cuModuleUnload(void *module) {
    ledger.held -= !((loaded_module *)module)->used;
    free(module);
    return SUCCESS;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    MAY_RUN_OUT();
    loaded_module *self = module;
    char symbol[NAME_BYTES];
    (void)snprintf(symbol, sizeof symbol, "emulated_%s", name);
    const kernel *code = self->library ? dlsym(self->library, symbol) : NULL;
    if ((self->library && !code) || self->count == MOST_FUNCTIONS)
        return NOT_FOUND;
    self->functions[self->count] = (loaded_function){self, code};
    *function = &self->functions[self->count++];
    return SUCCESS;
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
    MAY_RUN_OUT();
    return attribute == CG_CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? answer(value, 0) : INVALID_VALUE;
}

/* The last step of loading a kernel. */
int cuFuncSetAttribute(void *function, int attribute, int value) {
    MAY_RUN_OUT();
    if (attribute != CG_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > shared_per_block())
        return INVALID_VALUE;
    loaded_module *module = ((loaded_function *)function)->module;
    ledger.held -= !module->used;
    module->used = true;
    ledger.kernels++;
    return SUCCESS;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, void *function, int threads,
                                                size_t shared_bytes) {
    const int by_shared = (shared_per_block() + RESERVED_SHARED) / ((int)shared_bytes + RESERVED_SHARED);
    const int by_threads = THREADS_PER_MULTIPROCESSOR / threads;
    return answer(blocks, by_shared < by_threads ? by_shared : by_threads);
}

static const char *run_grid(const kernel *code, const void *argument) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
        memset(code->statics, EMULATOR_GARBAGE, (size_t)(code->statics_end - code->statics));
        const char *failure = run_block(code->entry, argument);
        if (failure)
            return failure;
    }
    return NULL;
}

int cuLaunchKernelEx(const void *config, void *function, void **arguments, void **extra) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const cg_launch_config *launch = config;
    const unsigned grid_x = launch->grid[0], block_x = launch->block[0], shared_bytes = launch->shared_bytes;
    const loaded_function *self = function;
    MAY_RUN_OUT();
    if (!emulator_queue(launch->stream))
        return INVALID_CONTEXT;
    if (self->module->card != emulator_current_card())
        return INVALID_HANDLE;
    if (!self->code || launch->grid[1] * launch->grid[2] * launch->block[1] * launch->block[2] != 1)
        return NOT_SUPPORTED;
    if (!grid_x || grid_x > INT32_MAX || !block_x || block_x > EMULATOR_MOST_THREADS ||
        shared_bytes > (unsigned)shared_per_block())
        return INVALID_VALUE;

    ledger.launches++;
    pthread_mutex_lock(&lock);
    gridDim = (emulator_dim){grid_x, 1, 1};
    blockDim = (emulator_dim){block_x, 1, 1};
    emulator_shared_bytes = shared_bytes;
    const char *failure = run_grid(self->code, arguments[0]);
    if (failure)
        (void)fprintf(stderr, "emulator: block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, failure);
    pthread_mutex_unlock(&lock);
    return failure ? LAUNCH_FAILED : SUCCESS;
}

int cuLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    MAY_RUN_OUT();
    if (!emulator_queue(stream))
        return INVALID_CONTEXT;
    function(argument);
    return SUCCESS;
}

/* ---- Memory, streams and events ---- */

static int allocate(void **memory, size_t bytes) {
    if (!contexts_pushed)
        return INVALID_CONTEXT;
    if (posix_memalign(memory, ALIGNMENT, bytes) != 0)
        return OUT_OF_MEMORY;
    memset(*memory, EMULATOR_GARBAGE, bytes);
    return SUCCESS;
}

int cuMemAllocAsync(void **memory, size_t bytes, void *stream) {
    MAY_RUN_OUT();
    const int result = emulator_queue(stream) ? allocate(memory, bytes) : INVALID_CONTEXT;
    ledger.held += result == SUCCESS;
    return result;
}

int cuMemFreeAsync(void *memory, void *stream) {
    if (!emulator_queue(stream))
        return INVALID_CONTEXT;
    ledger.held--;
    free(memory);
    return SUCCESS;
}

/* The tests' own calls. */
CG_API int cuMemAlloc_v2(void **memory, size_t bytes) { return allocate(memory, bytes); }

CG_API int cuMemFree_v2(void *memory) {
    free(memory);
    return SUCCESS;
}

CG_API int cuCtxSynchronize(void) { return SUCCESS; }

CG_API int cuMemcpyHtoD_v2(void *target, const void *source, size_t bytes) {
    memcpy(target, source, bytes);
    return SUCCESS;
}

CG_API int cuMemcpyDtoH_v2(void *target, const void *source, size_t bytes) {
    return cuMemcpyHtoD_v2(target, source, bytes);
}

int cuStreamIsCapturing(void *stream, int *capture_status) {
    return answer(capture_status, stream && ((emulator_stream *)stream)->capturing);
}

static _Thread_local int capture_mode;

bool emulator_spoils_capture(void) {
    return ledger.capturing && capture_mode != CG_CU_STREAM_CAPTURE_MODE_RELAXED;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    const int before = capture_mode;
    capture_mode = *mode;
    return answer(mode, before);
}

/* The clock counts launches, a millisecond each, and cuDNN's runs, so that timing always has the same winner.
 */
int cuEventCreate(void **event, unsigned flags) {
    MAY_RUN_OUT();
    *event = calloc(1, sizeof(long));
    ledger.held += *event != NULL;
    return *event ? SUCCESS : OUT_OF_MEMORY;
}

int cuEventRecord(void *event, void *stream) {
    MAY_RUN_OUT();
    *(long *)event = ledger.launches + ledger.cudnn_runs * ledger.cudnn_milliseconds;
    return emulator_queue(stream) ? SUCCESS : INVALID_CONTEXT;
}

int cuEventSynchronize(void *event) {
    ledger.waits++;
    return SUCCESS;
}

int cuEventDestroy_v2(void *event) {
    ledger.held--;
    return cuMemFree_v2(event);
}

int cuEventElapsedTime(float *milliseconds, void *start, void *stop) {
    *milliseconds = (float)(*(const long *)stop - *(const long *)start);
    return SUCCESS;
}
