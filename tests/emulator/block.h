/* Runs the threads of one block as coroutines. Kernels call the emulator_* functions, through builtins.cuh.
 */
#ifndef EMULATOR_BLOCK_H
#define EMULATOR_BLOCK_H

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* The bytes of unwritten memory. A kernel would repair the sums that a NaN had spoilt, and so hide the read.
 */
enum { EMULATOR_GARBAGE = 0x4b };

enum {
    EMULATOR_MOST_THREADS = 1024,
    EMULATOR_MOST_SHARED = 227 << 10,
    EMULATOR_SHARED_BASE = 1024, /* the shared address of emulator_shared[0], as on a card */
    EMULATOR_GATHER_BYTES = 256
};

typedef struct emulator_dim {
    unsigned x, y, z;
} emulator_dim;

extern emulator_dim threadIdx, blockIdx, blockDim, gridDim;

/* The launch's dynamic shared memory. Each block finds it full of NaN. */
extern char emulator_shared[];
extern unsigned emulator_shared_bytes;

/* Barrier 0 to 15, for a count of threads; 0 means all that have not returned. */
void emulator_barrier(int id, int count);

/* Waits for the caller's warp (a `group` of 32) or warpgroup (128), and gives the array of their values. It
 * stays valid until this thread's next gather over that group. */
const void *emulator_gather(const void *value, unsigned bytes, int group);

/* Lets the other threads run. Every spin wait must call it. */
void emulator_yield(void);

/* Prints the reason and fails the launch. */
__attribute__((noreturn)) void emulator_fail(const char *reason);

#pragma GCC visibility pop

/* For the driver: runs `entry(argument)` in each thread of block `blockIdx`. Returns why it failed, or 0. */
const char *run_block(void (*entry)(const void *), const void *argument);

#ifdef __cplusplus
}
#endif

#endif
