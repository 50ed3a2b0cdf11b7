/* Fills and empties the tiles of a site, and the blocks of filters that go with them. */
#ifndef CG_CPU_PACK_H
#define CG_CPU_PACK_H

#include "cpu/channels.h"

/* Each returns the tile to read: packed at `scratch`, or the tensor itself where that serves as well. */
cg_tile cg_pack_source(const cg_tiling *tiling, const cg_site *site, const cg_chosen *chosen,
                       const cg_channels *channels, char *scratch);
cg_tile cg_pack_dense(const cg_tiling *tiling, const cg_site *site, const cg_chosen *chosen,
                      const cg_channels *channels, char *scratch);

/* The tile to sum into: at `scratch`, for cg_unpack_dense to write out, or the result itself. */
cg_tile cg_result_tile(const cg_tiling *tiling, const cg_site *site, const cg_problem *problem,
                       const cg_channels *channels, char *scratch);
void cg_unpack_dense(const cg_tiling *tiling, const cg_site *site, const cg_problem *problem,
                     const cg_channels *channels, const cg_tile *tile);

/* A block of filters joins source channels to one panel of one unit, as [tap][source channel][panel_width].
 */
typedef struct cg_filters {
    cg_channels source, dense;
    char *data;
} cg_filters;

void cg_pack_filters(const cg_pairing *pairing, const cg_view *w, const cg_filters *filters);
void cg_unpack_filters(const cg_pairing *pairing, const cg_view *w, const cg_filters *filters,
                       bool accumulate);

/* One panel_width of elements. */
void cg_pack_bias(const cg_pairing *pairing, const cg_view *bias, const cg_channels *dense, char *data);

#endif
