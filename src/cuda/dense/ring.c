#include "cuda/dense/ring.h"

#include "core/integer.h"

#include <math.h>

enum { MOST_STAGES = 4, BARRIERS_BYTES = 16 * MOST_STAGES, SWIZZLE_PERIOD = 1024 };

/* Registers: what one thread of each warpgroup can have in all, and what a product needs beside its sums. */
enum { REGISTER_POOL = 512, MOST_REGISTERS = 248, PRODUCER_REGISTERS = 56, PRODUCT_REGISTERS = 32 };

bool cg_ring_assign_registers(cg_ring *ring, const cg_gpu *gpu, int64_t needed, int64_t width) {
    const int groups = ring->consumers + ring->producers;
    const int even = (int)cg_min((int64_t)REGISTER_POOL / groups / 8 * 8, MOST_REGISTERS);
    ring->consumer_registers = ring->producer_registers = 0;
    /* The assembler wants room for one product before any registers have moved. */
    if (width > CG_WIDEST_PRODUCT || width / 2 + PRODUCT_REGISTERS > even || needed > MOST_REGISTERS)
        return false;
    if (needed <= even)
        return true;
    ring->consumer_registers = (int)cg_round_up(needed, 8);
    ring->producer_registers =
        (even * groups - ring->consumer_registers * ring->consumers) / ring->producers / 8 * 8;
    return cg_has_wgmma(gpu) && ring->producer_registers >= PRODUCER_REGISTERS;
}

bool cg_ring_assign_stages(cg_ring *ring, const cg_gpu *gpu, int64_t stage_bytes, int64_t resident_bytes) {
    stage_bytes = cg_round_up(stage_bytes, SWIZZLE_PERIOD);
    const int64_t stages = (gpu->shared_per_block - BARRIERS_BYTES - resident_bytes) / stage_bytes;
    if (stages < 2)
        return false;
    ring->stages = (int)cg_min(stages, MOST_STAGES);
    ring->stage_bytes = (int)stage_bytes;
    ring->resident_bytes = (int)resident_bytes;
    return true;
}

bool cg_ring_reserve(cg_ring *ring, const cg_gpu *gpu, int64_t bytes) {
    if (bytes > gpu->shared_per_block - BARRIERS_BYTES)
        return false;
    ring->resident_bytes =
        (int)cg_max(ring->resident_bytes, bytes - (int64_t)ring->stages * ring->stage_bytes);
    return true;
}

void cg_ring_define(cg_defines *defines, const cg_ring *ring, const cg_gpu *gpu, int width) {
    cg_define(defines, "USE_WGMMA", cg_has_wgmma(gpu));
    cg_define(defines, "WIDTH", width);
    cg_define(defines, "CONSUMERS", ring->consumers);
    cg_define(defines, "PRODUCERS", ring->producers);
    cg_define(defines, "CONSUMER_REGISTERS", ring->consumer_registers);
    cg_define(defines, "PRODUCER_REGISTERS", ring->producer_registers);
    cg_define(defines, "STAGES", ring->stages);
    cg_define(defines, "STAGE_BYTES", ring->stage_bytes);
    cg_define(defines, "RESIDENT_BYTES", ring->resident_bytes);
}

cg_launch cg_ring_launch(const cg_ring *ring, int64_t blocks) {
    return (cg_launch){(uint32_t)blocks, (uint32_t)((ring->consumers + ring->producers) * CG_WARPGROUP),
                       (uint32_t)(ring->stages * ring->stage_bytes + ring->resident_bytes + BARRIERS_BYTES),
                       .early = true};
}

static const double CYCLE_SECONDS = 1 / 1.7e9, LAUNCHES_SECONDS = 6e-6;
static const double SHARED_BYTES_PER_CYCLE = 128, L2_BYTES_PER_CYCLE = 23, MEMORY_LATENCY = 1200;
static const double NARROWEST_PRODUCT = 32; /* a narrower one takes as long */
static const double BATCH_CYCLES = 100, STAGE_CYCLES = 125;
static const double STAGE_INSTRUCTIONS = 130, PRODUCER_CYCLES_PER_INSTRUCTION = 6.7;
static const double LONE_CONSUMER_SHARE = 0.4; /* what a consumer waits, with no others to fill the gaps */
static const double ISSUE_SHARE = 0.75; /* of the producers' instructions, which hold up the consumers */
static const double PLAIN_LEAD = 0.6;   /* stages more that are under way where none needs editing */
static const double WAIT_SHARE = 1.4, START_CYCLES = 3250;
static const double UNHIDDEN_SHARE = 0.27;
static const double BUSY_SHARE = 0.61; /* the parts of a stage's forecast overlap more than they count on */

double cg_overlapped(double a, double b) { return fmax(a, b) + UNHIDDEN_SHARE * fmin(a, b); }

cg_stage_cycles cg_ring_cycles(const cg_ring *ring, const cg_gpu *gpu, const cg_stage_work *work) {
    const bool wgmma = cg_has_wgmma(gpu);
    const double flops_per_cycle = gpu->tensor_flops * CYCLE_SECONDS / gpu->multiprocessors;
    const double math = work->products * (wgmma ? fmax(work->width, NARROWEST_PRODUCT) : work->width) *
                        CG_PRODUCT_ROWS * CG_STEP_BYTES / flops_per_cycle;
    const double b_bytes = work->products * work->width * CG_STEP_BYTES * (wgmma ? 1 : 4 / work->b_uses);
    const double shared =
        work->a_cycles + (b_bytes + ring->stage_bytes * (work->edited ? 3 : 1.5)) / SHARED_BYTES_PER_CYCLE;

    const double issue = (work->load.instructions + STAGE_INSTRUCTIONS) * PRODUCER_CYCLES_PER_INSTRUCTION +
                         work->load.waits * MEMORY_LATENCY * WAIT_SHARE;
    const double load = cg_overlapped(issue, work->load.bytes / L2_BYTES_PER_CYCLE);
    const double busy = fmax(cg_overlapped(math, shared), work->batches * BATCH_CYCLES) *
                        (1 + LONE_CONSUMER_SHARE / (ring->consumers * ring->consumers));
    const double depth = ring->stages - 1 + (work->edited ? 0 : PLAIN_LEAD);
    return (cg_stage_cycles){busy + ISSUE_SHARE * ring->producers * work->load.instructions + STAGE_CYCLES,
                             fmax(load, (load + MEMORY_LATENCY) / depth)};
}

double cg_ring_seconds(const cg_gpu *gpu, double rounds, double cycles, double lead_bytes, double bytes) {
    const double lead = lead_bytes / L2_BYTES_PER_CYCLE + START_CYCLES;
    return cg_overlapped(BUSY_SHARE * rounds * cycles * CYCLE_SECONDS, bytes / gpu->bytes_per_second) +
           rounds * lead * CYCLE_SECONDS + LAUNCHES_SECONDS;
}
