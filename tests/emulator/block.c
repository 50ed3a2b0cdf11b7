/* A thread runs until it has to wait, and those that a barrier releases run next. So one warp gets as far
 * ahead of the others as the kernel's barriers let it, which turns a missing barrier into a wrong result.
 * Odd blocks start their threads in reverse, to try the other order too. */
#include "block.h"

#include <setjmp.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { WARP = 32, WARPGROUP = 128, BARRIERS = 16, STACK_BYTES = 128 << 10, MOST_IDLE_YIELDS = 1 << 24 };
enum { SHARED_GUARD_BYTES = 1024 };

/* swapcontext makes a system call each time, so it only starts the coroutines. */
#ifdef __x86_64__
typedef void *jump_target[5];
#define SAVE(target) __builtin_setjmp(target)
#define RESUME(target) __builtin_longjmp(target, 1)
#else
typedef jmp_buf jump_target;
#define SAVE(target) _setjmp(target)
#define RESUME(target) _longjmp(target, 1)
#endif

typedef struct thread {
    jump_target place;
    struct thread *next;
} thread;

typedef struct queue {
    thread *first, *last;
} queue;

typedef struct meeting {
    int expected, arrived;
    unsigned round;
    queue waiting;
} meeting;

emulator_dim threadIdx, blockIdx, blockDim, gridDim;
_Alignas(EMULATOR_SHARED_BASE) char emulator_shared[EMULATOR_MOST_SHARED + SHARED_GUARD_BYTES];
unsigned emulator_shared_bytes;

static thread threads[EMULATOR_MOST_THREADS], scheduler, *current;
static unsigned threads_made;

static struct {
    void (*entry)(const void *);
    const void *argument;
    const char *failure;
    int alive, idle_yields;
    queue ready;
    meeting all, barriers[BARRIERS];
    meeting warps[EMULATOR_MOST_THREADS / WARP], warpgroups[EMULATOR_MOST_THREADS / WARPGROUP];
} block;

static void append(queue *line, thread *member) {
    member->next = NULL;
    *(line->first ? &line->last->next : &line->first) = member;
    line->last = member;
}

static __attribute__((noinline, noreturn)) void resume(thread *target) { RESUME(target->place); }

/* Weak, or the compiler would let callers keep values in the registers that this body seems to spare. */
__attribute__((weak)) void switch_to(thread *target) {
    thread *self = current;
    current = target;
    if (target != &scheduler)
        threadIdx.x = (unsigned)(target - threads);
    if (!SAVE(self->place))
        resume(target);
}

static void run_next(void) {
    thread *next = block.ready.first;
    if (next)
        block.ready.first = next->next;
    switch_to(next ? next : &scheduler);
}

static void release_if_complete(meeting *place) {
    if (place->arrived == 0 || place->arrived < place->expected)
        return;
    if (!block.ready.first)
        block.ready.last = place->waiting.last;
    place->waiting.last->next = block.ready.first;
    block.ready.first = place->waiting.first;
    *place = (meeting){.expected = place->expected, .round = place->round + 1};
    block.idle_yields = 0;
}

static void meet(meeting *place) {
    place->arrived++;
    append(&place->waiting, current);
    release_if_complete(place);
    run_next();
}

void emulator_fail(const char *reason) {
    block.failure = reason;
    threads_made = 0; /* they are stuck in the middle of the kernel */
    resume(&scheduler);
}

void emulator_barrier(int id, int count) {
    if (id < 0 || id >= BARRIERS || count % WARP != 0)
        emulator_fail("a barrier's number or thread count is not legal");
    meeting *place = count ? &block.barriers[id] : &block.all;
    if (count && place->arrived && place->expected != count)
        emulator_fail("the threads at a barrier disagree about their count");
    if (count)
        place->expected = count;
    meet(place);
}

const void *emulator_gather(const void *value, unsigned bytes, int group) {
    /* Two rounds are kept, as one thread may enter the next while the others still read this one. */
    static _Alignas(16) char values[2][2][EMULATOR_MOST_THREADS * EMULATOR_GATHER_BYTES];
    if (bytes > EMULATOR_GATHER_BYTES || (group != WARP && group != WARPGROUP))
        emulator_fail("a gather's size or group is not legal");
    const size_t index = threadIdx.x / (unsigned)group, member = threadIdx.x % (unsigned)group;
    meeting *place = group == WARP ? &block.warps[index] : &block.warpgroups[index];
    char *all = values[group == WARP][place->round % 2] + index * (size_t)group * EMULATOR_GATHER_BYTES;
    memcpy(all + member * bytes, value, bytes);
    meet(place);
    return all;
}

void emulator_yield(void) {
    if (++block.idle_yields > MOST_IDLE_YIELDS)
        emulator_fail("deadlock: threads spin and none gets further");
    append(&block.ready, current);
    run_next();
}

static void count_member(unsigned index, int change) {
    meeting *places[] = {&block.all, &block.warpgroups[index / WARPGROUP], &block.warps[index / WARP]};
    for (int i = 0; i < 3; i++) {
        places[i]->expected += change;
        release_if_complete(places[i]);
    }
    block.alive += change;
}

static void thread_main(void) {
    switch_to(&scheduler);
    for (;;) {
        block.entry(block.argument);
        count_member(threadIdx.x, -1);
        run_next();
    }
}

/* Weak for the same reason. */
__attribute__((weak)) bool make_thread(unsigned index) {
    static char *stacks[EMULATOR_MOST_THREADS];
    if (!stacks[index]) {
        char *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (stack == MAP_FAILED)
            return false;
        stacks[index] = stack;
    }
    ucontext_t context;
    getcontext(&context);
    /* Stacks that all began at the same offset in a page would evict each other from the cache. */
    context.uc_stack = (stack_t){.ss_sp = stacks[index], .ss_size = STACK_BYTES - index % 64 * 192};
    makecontext(&context, thread_main, 0);
    current = &threads[index];
    if (!SAVE(scheduler.place))
        setcontext(&context);
    return true;
}

const char *run_block(void (*entry)(const void *), const void *argument) {
    for (; threads_made < blockDim.x; threads_made++)
        if (!make_thread(threads_made))
            return "no memory for a thread's stack";
    memset(&block, 0, sizeof block);
    block.entry = entry;
    block.argument = argument;
    for (unsigned i = 0; i < blockDim.x; i++) {
        count_member(i, 1);
        append(&block.ready, &threads[blockIdx.x % 2 ? blockDim.x - 1 - i : i]);
    }
    memset(emulator_shared, EMULATOR_GARBAGE, emulator_shared_bytes + SHARED_GUARD_BYTES);

    current = &scheduler;
    run_next();

    if (block.failure)
        return block.failure;
    if (block.alive) {
        threads_made = 0;
        return "deadlock: threads wait at a barrier or shuffle that the others never reach";
    }
    for (unsigned i = 0; i < SHARED_GUARD_BYTES; i++)
        if ((unsigned char)emulator_shared[emulator_shared_bytes + i] != EMULATOR_GARBAGE)
            return "a write beyond the launch's shared memory";
    return NULL;
}
