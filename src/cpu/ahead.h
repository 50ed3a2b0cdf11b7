/* Memory that a task will need next. The kernels ask for it a few cache lines at a time while they compute,
 * so that packing finds it in cache: a tile is many short pieces, which no hardware prefetcher follows. */
#ifndef CG_CPU_AHEAD_H
#define CG_CPU_AHEAD_H

#include "cpu/tile.h"

void cg_ahead_clear(cg_ahead *ahead);

/* Adds the part of the box that lies within the view, unless the view is small enough to stay in cache. */
void cg_ahead_add(cg_ahead *ahead, const cg_view *view, const cg_box *box);

/* Shares what has been added among this many kernel calls. */
void cg_ahead_share(cg_ahead *ahead, int64_t calls);

/* Sets the pace for a call that will ask `turns` times, and that fetches `bytes` at `first` before its share.
 */
void cg_ahead_pace(cg_ahead *ahead, int64_t turns, const char *first, int64_t bytes);

/* Sets the product's turn and the pace, and calls the kernel for `columns` columns. */
void cg_multiply(const cg_simd *simd, cg_lanes lanes, int64_t columns, cg_product *product, const char *first,
                 int64_t bytes);

#endif
