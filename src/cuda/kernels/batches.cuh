/* Brackets for a consumer's products. With wgmma they run behind the thread: it loads the next batch's A into
 * other registers while one batch is under way. With mma.sync these do nothing. */
#pragma once

#include "ptx_wgmma.cuh"

template <int TILES, int SUMS> DEVICE void pin_all(float (&sums)[TILES][SUMS]) {
#pragma unroll
    for (int i = 0; i < TILES * SUMS; i++)
        pin(sums[i / SUMS][i % SUMS]);
}

/* Around all the batches of a stage. */
template <int TILES, int SUMS> DEVICE void batches_begin(float (&sums)[TILES][SUMS]) {
    if constexpr (USE_WGMMA) {
        expose_to_products(); /* not by the producers, whose later copies it would wait for */
        pin_all(sums);
    }
}

template <int TILES, int SUMS> DEVICE void batches_end(float (&sums)[TILES][SUMS]) {
    if constexpr (USE_WGMMA) {
        products_wait<0>();
        pin_all(sums);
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
