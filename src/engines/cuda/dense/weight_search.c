/* Tries the tilings that could suit a layer, and ranks them by their forecasts. */
#include "base/integer.h"
#include "engines/cuda/dense/search.h"
#include "engines/cuda/dense/weight_tiling.h"

#include <math.h>

enum { MOST_TILE_H = 16 };

/* The products of a tile are unrolled, and its lines too: these bound the code. */
enum { MOST_PRODUCTS = 96, MOST_LINES = 48 };

typedef struct search {
    const cg_problem *problem;
    const cg_gpu *gpu;
    size_t limit;
    bool sequence;
    cg_ranking ranking;
    cg_weight_tiling kept[CG_RANKS];
} search;

/* A sequence's length is made up, so its partials must not tip a packed copy over what counts as frugal. */
static double merit(const search *s, const cg_weight_tiling *t) {
    if (!s->sequence || cg_weight_tiling_bytes(t) > s->limit)
        return cg_weight_tiling_merit(t, s->limit);
    cg_weight_tiling without_partials = *t;
    without_partials.partial_bytes = 0;
    return cg_weight_tiling_merit(&without_partials, s->limit);
}

/* Ranks the best tile of pixels for each depth of the ring, so that the ranks differ in more than details. */
static void try_pixel_tiles(search *s, cg_weight_tiling t) {
    static const int widths[] = {1, 2, 3, 4, 6, 7, 8, 12, 16}; /* in steps */
    const int step_pixels = CG_STEP_BYTES / (int)cg_dtype_bytes(s->problem->x.view.dtype);
    const cg_tf32x3 split = cg_tf32x3_of(s->problem);
    int64_t first = 0;
    int row_step = 1;
    const int64_t all_rows = cg_weight_tiling_rows(&t, s->problem, &first, &row_step),
                  rows = cg_ceil_div(all_rows, row_step);
    cg_weight_tiling best[2] = {{.seconds = INFINITY}, {.seconds = INFINITY}};
    for (size_t i = 0; i < CG_COUNT_OF(widths); i++) {
        t.tile_w = widths[i] * step_pixels;
        for (t.tile_h = 1; t.tile_h <= cg_min(rows, MOST_TILE_H); t.tile_h++) {
            if (t.tile_h != cg_ceil_div(rows, cg_ceil_div(rows, t.tile_h)))
                continue; /* a lower tile covers the rows as often */
            const int steps = t.tile_h * widths[i];
            if (steps * t.row_tiles > MOST_PRODUCTS ||
                (split.parts > 1 && steps * split.products > CG_MOST_TF32X3_PRODUCTS) ||
                !cg_weight_tiling_lay_out(&t, s->problem, s->gpu) ||
                t.x.box.planes * cg_ceil_div(t.x.box.rows, t.x.box.parts) > MOST_LINES)
                break;
            cg_weight_tiling *kept = &best[t.ring.stages > 2];
            if (cg_weight_tiling_share(&t, s->problem, s->gpu, s->limit) && merit(s, &t) < merit(s, kept))
                *kept = t;
        }
        if (t.tile_w >= s->problem->y.view.shape[CG_W])
            break;
    }
    for (int i = 0; i < 2; i++) {
        const int slot = isfinite(best[i].seconds) ? cg_ranking_enter(&s->ranking, merit(s, &best[i])) : -1;
        if (slot >= 0)
            s->kept[slot] = best[i];
    }
}

static void try_warps(search *s, cg_weight_tiling t) {
    const bool can_fuse = t.block_taps[1] > 1 && s->problem->stride[1] == 1;
    for (int fused = 0; fused <= can_fuse; fused++) {
        t.fused = fused;
        for (t.ring.producers = 1; t.ring.producers <= CG_MOST_PRODUCERS; t.ring.producers++)
            if (cg_weight_tiling_hold(&t, s->problem, s->gpu))
                try_pixel_tiles(s, t);
    }
}

/* A block takes all the taps, or those of one plane, or of one row, or a part of a row. */
static void try_taps(search *s, cg_weight_tiling t) {
    static const int row_parts[] = {32, 8, 1};
    const int64_t *taps = s->problem->w.shape + CG_D;
    for (int spatial = 0; spatial < CG_MAX_SPATIAL; spatial++)
        t.block_taps[spatial] = (int)cg_min(taps[spatial], INT16_MAX / 64);
    try_warps(s, t);
    for (int spatial = 0; spatial < 2; spatial++) {
        t.block_taps[spatial] = 1;
        if (taps[spatial] > 1)
            try_warps(s, t);
    }
    for (size_t i = 0; i < CG_COUNT_OF(row_parts); i++) {
        t.block_taps[2] = row_parts[i];
        if (taps[2] > row_parts[i])
            try_warps(s, t);
    }
}

static void try_channels(search *s, bool gathers, bool packs) {
    const cg_problem *problem = s->problem;
    int64_t x_channels = problem->w.shape[CG_C], y_channels = problem->w.shape[0] / problem->groups;
    if (gathers) {
        x_channels = cg_selection_bound(&problem->x.selections[CG_C], x_channels);
        y_channels = cg_selection_bound(&problem->y.selections[CG_C], y_channels);
    }
    int x_sizes[CG_MOST_TILE_SIZES], y_sizes[CG_MOST_TILE_SIZES];
    const int x_count = cg_tile_sizes(x_channels, x_channels < 8 ? 1 : 8, x_sizes);
    const int y_count = cg_tile_sizes(y_channels, 8, y_sizes);
    for (int c = 0; c < x_count; c++)
        for (int k = 0; k < y_count; k++)
            try_taps(s, (cg_weight_tiling){.tile_k = y_sizes[k],
                                           .tile_c = x_sizes[c],
                                           .bundle_groups = 1,
                                           .gathers = gathers,
                                           .packs = packs});
}

static void try_bundles(search *s) {
    enum { WIDEST_BUNDLE = 64 };
    const int64_t x_group = s->problem->w.shape[CG_C], y_group = s->problem->w.shape[0] / s->problem->groups;
    for (int64_t groups = 2;
         groups < 2 * s->problem->groups && groups * cg_max(x_group, y_group) <= WIDEST_BUNDLE; groups *= 2) {
        const int64_t bundle = cg_min(groups, s->problem->groups), x_channels = bundle * x_group;
        try_taps(s,
                 (cg_weight_tiling){.tile_k = (int)cg_round_up(bundle * y_group, 8),
                                    .tile_c = (int)(x_channels < 8 ? x_channels : cg_round_up(x_channels, 8)),
                                    .bundle_groups = (int)bundle});
    }
}

/* A ranked tiling for the real problem, whose rows may be poorly aligned and so need more shared memory. */
static bool adapt(const search *s, int place, const cg_problem *merged, cg_weight_tiling *t) {
    *t = s->kept[s->ranking.slots[place]];
    return !(cg_problem_fuses_bias(merged) && cg_weight_tiling_bias_column(t, merged) < 0) &&
           cg_weight_tiling_lay_out(t, merged, s->gpu) && cg_weight_tiling_share(t, merged, s->gpu, s->limit);
}

bool cg_weight_tiling_search(const cg_problem *problem, size_t limit, bool gathers, int rank,
                             cg_weight_tiling *found) {
    cg_problem merged = *problem;
    cg_tile_merge_pixels(&merged);
    const bool sequence = cg_problem_is_sequence(problem);
    const cg_problem nominal = cg_nominal_problem(&merged, sequence);
    search s = {&nominal, cg_gpu_get(problem->device.index), limit, sequence};
    try_channels(&s, gathers, false);
    if (gathers && cg_weight_can_pack(problem))
        try_channels(&s, true, true);
    try_bundles(&s);

    int place = 0;
    while (place < s.ranking.count && !(adapt(&s, place, &merged, found) && rank-- == 0))
        place++;
    if (place == s.ranking.count)
        return false;

    /* Only a sequence's real length tells whether a slower tiling would be frugal where this one is not. */
    cg_weight_tiling other;
    while (sequence && cg_weight_tiling_is_wasteful(found) && ++place < s.ranking.count)
        if (adapt(&s, place, &merged, &other) && !cg_weight_tiling_is_wasteful(&other) &&
            cg_weight_tiling_merit(&other, limit) < cg_weight_tiling_merit(found, limit))
            *found = other;
    return true;
}
