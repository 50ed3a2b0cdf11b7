/* Describes one phase of a site to the sliding kernels. */
#ifndef CG_CPU_CHAINS_H
#define CG_CPU_CHAINS_H

#include "cpu/tiling.h"

/* Without dilation, taps one stride apart meet source positions one cell apart, and so form a chain. */
static inline int64_t cg_chain_step(const cg_axis *axis) {
    return cg_abs(axis->tap_step) == 1 ? axis->advance * axis->divisor : axis->taps;
}

/* In the longest chain. */
static inline int64_t cg_chain_taps(const cg_axis *axis) {
    return cg_ceil_div(axis->taps, cg_chain_step(axis));
}

static inline int64_t cg_chains_bytes(const cg_pairing *pairing) {
    return pairing->axes[CG_W].taps * (int64_t)sizeof(cg_chain);
}

static inline int64_t cg_tap_rows_bytes(const cg_pairing *pairing) {
    return pairing->taps / pairing->axes[CG_W].taps * (int64_t)sizeof(cg_tap_row);
}

/* Fills in the cells, steps, chains and rows of `slide`, and its `a` and `c`. `chains` and `rows` have the
 * sizes above. */
void cg_site_chains(const cg_tiling *tiling, const cg_site *site, int64_t phase, const cg_tile *source,
                    const cg_tile *dense, cg_chain *chains, cg_tap_row *rows, cg_slide *slide);

#endif
