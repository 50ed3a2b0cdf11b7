/* The host's side of ring.cuh: a block's warps and stages. */
#ifndef CG_CUDA_DEVICE_RING_H
#define CG_CUDA_DEVICE_RING_H

#include "engines/cuda/device/tile_load.h"

enum {
    CG_PRODUCT_ROWS = 64,
    CG_WIDEST_PRODUCT = 256,
    CG_STEP_BYTES = 32,
    CG_MOST_CONSUMERS = 4,
    CG_MOST_PRODUCERS = 2,
    CG_TURN_BYTES = 16 /* of resident memory, for turn.cuh */
};

typedef struct cg_ring {
    int consumers, producers;                   /* warpgroups */
    int consumer_registers, producer_registers; /* 0 where all threads have as many */
    int stages, stage_bytes, resident_bytes;
} cg_ring;

/* Gives each consumer `needed` registers, for products of `width` columns. False if there are too few. */
bool cg_ring_assign_registers(cg_ring *ring, const cg_gpu *gpu, int64_t needed, int64_t width);

/* Takes as many stages as fit. False if that is not two. */
bool cg_ring_assign_stages(cg_ring *ring, const cg_gpu *gpu, int64_t stage_bytes, int64_t resident_bytes);

/* Grows the resident memory until it makes `bytes` with the stages. False, with no change, if it cannot. */
bool cg_ring_reserve(cg_ring *ring, const cg_gpu *gpu, int64_t bytes);

void cg_ring_define(cg_defines *defines, const cg_ring *ring, const cg_gpu *gpu, int width);
cg_launch cg_ring_launch(const cg_ring *ring, int64_t blocks);

#endif
