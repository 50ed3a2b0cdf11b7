#include "cpu/chains.h"

/* The cells, counted from the site's first, at which a tap meets the source. */
static cg_range cells_met(const cg_axis *axis, int64_t first_cell, int64_t tap) {
    const int64_t shift = cg_axis_shift(axis, tap);
    return (cg_range){cg_ceil_div(-shift, axis->advance) - first_cell,
                      cg_ceil_div(axis->source_extent - shift, axis->advance) - first_cell};
}

/* Taps one stride apart meet source positions one cell apart, and so form a chain. Backward, later taps meet
 * earlier positions, so a chain starts from its last tap. */
static int64_t list_row(const cg_tiling *t, const cg_site *site, int64_t phase, int64_t a_step,
                        cg_chain *chains) {
    const cg_axis *axis = &t->pairing.axes[CG_W];
    const int64_t stride = axis->advance * axis->divisor;
    int64_t count = 0;
    for (int64_t i = 0; i < cg_min(stride, axis->taps); i++) {
        const int64_t tap = t->pairing.backward ? axis->taps - 1 - i : i,
                      taps = cg_ceil_div(axis->taps - i, stride);
        cg_range width = cells_met(axis, site->first[CG_W], tap);
        width.end = cg_min(width.end, site->cells[CG_W] + taps - 1);
        if (cg_axis_phase(axis, tap) == phase && width.first < width.end)
            chains[count++] = (cg_chain){cg_tap_position(t, CG_W, tap) * a_step, tap * t->pairing.panel_width,
                                         taps, .width = width};
    }
    return count;
}

void cg_site_chains(const cg_tiling *t, const cg_site *site, int64_t phase, const cg_tile *source,
                    const cg_tile *dense, cg_chain *chains, cg_slide *slide) {
    const cg_pairing *p = &t->pairing;
    const cg_axis *depth = &p->axes[CG_D], *height = &p->axes[CG_H], *width = &p->axes[CG_W];
    const cg_grid grid = cg_site_grid(t, site, phase, source, dense);
    for (int i = 0; i < CG_AXES; i++) {
        slide->cells[i] = grid.cells[i];
        slide->a_steps[i] = grid.steps[i].a;
        slide->c_steps[i] = grid.steps[i].other;
    }
    slide->a = source->data;
    slide->c = dense->data + grid.origin * p->simd->bytes;
    slide->b_step = width->tap_step * width->advance * width->divisor * p->panel_width;

    /* The chains of one row of taps come first, as the pattern for every row. */
    const int64_t pattern = list_row(t, site, grid.phases[CG_W], source->strides[CG_W], chains);
    cg_chain *next = chains + pattern;
    for (int64_t d = 0; d < depth->taps; d++)
        for (int64_t h = 0; h < height->taps; h++) {
            if (cg_axis_phase(depth, d) != grid.phases[CG_D] || cg_axis_phase(height, h) != grid.phases[CG_H])
                continue;
            for (int64_t i = 0; i < pattern; i++, next++) {
                *next = chains[i];
                next->a += cg_tap_position(t, CG_D, d) * source->strides[CG_D] +
                           cg_tap_position(t, CG_H, h) * source->strides[CG_H];
                next->b += (d * height->taps + h) * width->taps * p->panel_width;
                next->depth = cells_met(depth, site->first[CG_D], d);
                next->height = cells_met(height, site->first[CG_H], h);
            }
        }
    slide->chains = chains + pattern;
    slide->chain_count = next - slide->chains;
}
