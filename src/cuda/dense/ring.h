/* The host's side of kernels/ring.cuh: a block's warps and stages, and a forecast of their pace.
 *
 * Forecasts count cycles of one multiprocessor, with rates fitted to Hopper. */
#ifndef CG_CUDA_DENSE_RING_H
#define CG_CUDA_DENSE_RING_H

#include "cuda/dense/tile.h"

enum {
    CG_PRODUCT_ROWS = 64,
    CG_WIDEST_PRODUCT = 256,
    CG_STEP_BYTES = 32,
    CG_MOST_CONSUMERS = 4,
    CG_MOST_PRODUCERS = 2
};

typedef struct cg_ring {
    int consumers, producers;                   /* warpgroups */
    int consumer_registers, producer_registers; /* 0 where all threads have as many */
    int stages, stage_bytes, resident_bytes;
} cg_ring;

static inline bool cg_has_wgmma(const cg_gpu *gpu) { return gpu->arch == 90; }

/* Gives each consumer `needed` registers, for products of `width` columns. False if there are too few. */
bool cg_ring_assign_registers(cg_ring *ring, const cg_gpu *gpu, int64_t needed, int64_t width);

/* Takes as many stages as fit. False if that is not two. */
bool cg_ring_assign_stages(cg_ring *ring, const cg_gpu *gpu, int64_t stage_bytes, int64_t resident_bytes);

/* Grows the resident memory until it makes `bytes` with the stages. False, with no change, if it cannot. */
bool cg_ring_reserve(cg_ring *ring, const cg_gpu *gpu, int64_t bytes);

void cg_ring_define(cg_defines *defines, const cg_ring *ring, const cg_gpu *gpu, int width);
cg_launch cg_ring_launch(const cg_ring *ring, int64_t blocks);

/* What the block does with one stage. */
typedef struct cg_stage_work {
    double products, width;
    double a_cycles; /* of shared memory, to gather every A */
    double b_uses;   /* mma.sync: products that share one load of B */
    double batches;  /* that each consumer waits for in turn */
    bool edited;
    cg_box_cost load;
} cg_stage_work;

typedef struct cg_stage_cycles {
    double consume, produce;
} cg_stage_cycles;

cg_stage_cycles cg_ring_cycles(const cg_ring *ring, const cg_gpu *gpu, const cg_stage_work *work);

/* The time of two things that mostly hide each other. */
double cg_overlapped(double a, double b);

/* A launch whose blocks come in `rounds`, each busy for `cycles` after its first `lead_bytes` have arrived,
 * and which moves `bytes` through the card's memory. */
double cg_ring_seconds(const cg_gpu *gpu, double rounds, double cycles, double lead_bytes, double bytes);

#endif
