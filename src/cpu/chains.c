#include "cpu/chains.h"

/* The cells, counted from the site's first, at which a tap meets the source. */
static cg_range cells_met(const cg_axis *axis, int64_t first_cell, int64_t tap) {
    const cg_range cells = cg_axis_cells_met(axis, tap);
    return (cg_range){cells.first - first_cell, cells.end - first_cell};
}

/* Backward, later taps meet earlier positions, so a chain starts from its last tap. */
static int64_t list_chains(const cg_tiling *t, const cg_site *site, int64_t phase, int64_t a_step,
                           cg_chain *chains) {
    const cg_axis *axis = &t->pairing.axes[CG_W];
    const int64_t stride = cg_chain_step(axis);
    int64_t count = 0;
    for (int64_t i = 0; i < cg_min(stride, axis->taps); i++) {
        const int64_t tap = t->pairing.backward ? axis->taps - 1 - i : i,
                      taps = cg_ceil_div(axis->taps - i, stride);
        cg_range width = cells_met(axis, site->first[CG_W], tap);
        width.end = cg_min(width.end, site->cells[CG_W] + taps - 1);
        if (cg_axis_phase(axis, tap) == phase && width.first < width.end)
            chains[count++] = (cg_chain){
                {cg_tap_position(t, CG_W, tap) * a_step, tap * t->pairing.panel_width}, taps, width};
    }
    return count;
}

static int64_t list_rows(const cg_tiling *t, const cg_site *site, const int64_t phases[CG_AXES],
                         const cg_tile *source, cg_tap_row *rows) {
    const cg_pairing *p = &t->pairing;
    const cg_axis *depth = &p->axes[CG_D], *height = &p->axes[CG_H];
    int64_t count = 0;
    for (int64_t d = 0; d < depth->taps; d++)
        for (int64_t h = 0; h < height->taps; h++)
            if (cg_axis_phase(depth, d) == phases[CG_D] && cg_axis_phase(height, h) == phases[CG_H])
                rows[count++] = (cg_tap_row){{cg_tap_position(t, CG_D, d) * source->strides[CG_D] +
                                                  cg_tap_position(t, CG_H, h) * source->strides[CG_H],
                                              (d * height->taps + h) * p->axes[CG_W].taps * p->panel_width},
                                             cells_met(depth, site->first[CG_D], d),
                                             cells_met(height, site->first[CG_H], h)};
    return count;
}

void cg_site_chains(const cg_tiling *t, const cg_site *site, int64_t phase, const cg_tile *source,
                    const cg_tile *dense, cg_chain *chains, cg_tap_row *rows, cg_slide *slide) {
    const cg_pairing *p = &t->pairing;
    const cg_axis *width = &p->axes[CG_W];
    const cg_grid grid = cg_site_grid(t, site, phase, source, dense);
    for (int i = 0; i < CG_AXES; i++) {
        slide->cells[i] = grid.cells[i];
        slide->a_steps[i] = grid.steps[i].a;
        slide->c_steps[i] = grid.steps[i].other;
    }
    slide->a = source->data;
    slide->c = dense->data + grid.origin * p->simd->bytes;
    slide->b_step = (p->backward ? -1 : 1) * cg_chain_step(width) * p->panel_width;
    slide->chains = chains;
    slide->chain_count = list_chains(t, site, grid.phases[CG_W], source->strides[CG_W], chains);
    slide->rows = rows;
    slide->row_count = list_rows(t, site, grid.phases, source, rows);
}
