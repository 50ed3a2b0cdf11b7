/* Brackets for a consumer's products. With wgmma they run behind the thread: it loads the next batch's A into
 * other registers while one batch is under way. With mma.sync these do nothing. */
#pragma once

#include "engines/cuda/device/ptx_async.cuh"
#include "engines/cuda/device/ptx_wgmma.cuh"
#include "engines/cuda/device/tf32x3.cuh"

template <int TILES, int SUMS> DEVICE void pin_all(float (&sums)[TILES][SUMS]) {
#pragma unroll
    for (int i = 0; i < TILES * SUMS; i++)
        pin(sums[i / SUMS][i % SUMS]);
}

template <int TILES, int SUMS, class Batches>
DEVICE void bracket(float (&sums)[TILES][SUMS], Batches batches) {
    if constexpr (USE_WGMMA) {
        fence_async_proxy(); /* not by the producers, whose later copies it would wait for */
        pin_all(sums);
    }
    batches(sums);
    if constexpr (USE_WGMMA) {
        products_wait<0>();
        pin_all(sums);
    }
}

/* Calls batches(the sums to add to), for all the batches of a stage. The tensor cores round each addition
 * towards zero, so if TF32X3 they get fresh sums for each stage, which are then added with proper rounding.
 */
template <int TILES, int SUMS, class Batches>
DEVICE void run_batches(float (&sums)[TILES][SUMS], Batches batches) {
    if constexpr (TF32X3) {
        float fresh[TILES][SUMS] = {};
        bracket(fresh, batches);
#pragma unroll
        for (int i = 0; i < TILES * SUMS; i++)
            sums[i / SUMS][i % SUMS] += fresh[i / SUMS][i % SUMS];
    } else {
        bracket(sums, batches);
    }
}

/* Around one batch, once its A is loaded. Afterwards the batch before it is complete. */
DEVICE void batch_begin() {
    if constexpr (USE_WGMMA)
        products_begin();
}

DEVICE void batch_end() {
    if constexpr (USE_WGMMA) {
        products_commit();
        products_wait<1>();
    }
}
