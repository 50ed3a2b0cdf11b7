/* Tries the tilings that could suit a layer, and ranks them by their forecasts. */
#include "base/integer.h"
#include "engines/cuda/dense/image_tiling.h"
#include "engines/cuda/dense/search.h"

#include <math.h>

enum {
    MOST_WARP_TILES = 4,
    WIDEST_BUNDLE = 64,
    MOST_THIN_CHANNELS = 8,
    MOST_FOLDED_CHANNELS = 16,
    MOST_STACKED_COLUMNS = 144
};

typedef struct search {
    cg_image_layer layer;
    cg_ranking ranking;
    cg_image_tiling kept[CG_RANKS];
} search;

static void try_grids(const search *s, cg_image_tiling t, cg_image_tiling *best) {
    const int warps = 4 * t.ring.consumers;
    for (t.warps_w = 1; t.warps_w <= warps; t.warps_w++) {
        const int64_t half_h = (int64_t)warps / t.warps_w * t.warp_rows / 2,
                      half_w = (int64_t)t.warps_w / 2 * t.warp_segments * CG_SEGMENT;
        if (warps % t.warps_w != 0 ||
            (half_w >= s->layer.columns.positions && half_h >= s->layer.rows.positions && t.warps_w > 1))
            continue;
        t.resident = true;
        const bool resides = cg_image_tiling_lay_out(&t, &s->layer);
        if (resides && t.seconds < best->seconds)
            *best = t;
        if (resides && t.ring.stages > 2)
            continue;
        t.resident = false;
        if (cg_image_tiling_lay_out(&t, &s->layer) && t.seconds < best->seconds)
            *best = t;
    }
}

static void try_producers(const search *s, cg_image_tiling t, int rows, int segments, cg_image_tiling *best) {
    t.warp_rows = rows;
    t.warp_segments = segments;
    for (t.ring.producers = 1; t.ring.producers <= CG_MOST_PRODUCERS; t.ring.producers++)
        if (cg_image_tiling_hold(&t, &s->layer))
            try_grids(s, t, best);
}

/* Ranks the best tiling for each number of consumers, so that the ranks differ in more than details.
 * A warp's segments share loads if they lie above each other, and sectors of odd rows if side by side. */
static void try_warps(search *s, cg_image_tiling t) {
    const bool one_row = s->layer.rows.positions == 1;
    const bool odd_rows = !s->layer.out_channels_last && cg_tile_vector(s->layer.out, CG_W) == 1;
    for (t.ring.consumers = 2; t.ring.consumers <= CG_MOST_CONSUMERS; t.ring.consumers++) {
        cg_image_tiling best = {.seconds = INFINITY};
        for (int tiles = 1; tiles <= MOST_WARP_TILES; tiles++) {
            if (!one_row)
                try_producers(s, t, tiles, 1, &best);
            if (one_row || (odd_rows && tiles > 1))
                try_producers(s, t, 1, tiles, &best);
        }
        const int slot = isfinite(best.seconds) ? cg_ranking_enter(&s->ranking, best.seconds) : -1;
        if (slot >= 0)
            s->kept[slot] = best;
    }
}

/* A long filter goes in equal parts of at most this many taps. */
static int fewest_tap_parts(const cg_image_layer *layer) {
    enum { MOST_PART_TAPS = 16, LEAST_PART_TAPS = 3 };
    const int64_t taps = layer->problem->w.shape[CG_W];
    for (int part = MOST_PART_TAPS;
         layer->columns.up == 1 && taps > MOST_PART_TAPS && part >= LEAST_PART_TAPS; part--)
        if (taps % part == 0)
            return (int)(taps / part);
    return 1;
}

static bool can_stack(const cg_image_layer *layer, int tile_k) {
    const cg_problem *problem = layer->problem;
    const int64_t taps = problem->w.shape[CG_D];
    return taps > 1 && taps * tile_k <= MOST_STACKED_COLUMNS && layer->out->shape[CG_D] > taps &&
           problem->stride[0] == 1 && problem->dilation[0] == 1 && layer->gpu->has_wgmma &&
           cg_tf32x3_of(problem).parts == 1;
}

static void try_chunks(search *s, cg_image_tiling t) {
    const cg_image_layer *layer = &s->layer;
    const bool phased = layer->rows.up * layer->columns.up > 1;
    const int64_t channels =
        cg_selection_bound(&layer->in->selections[CG_C], t.bundle_groups * layer->group_in);
    int sizes[CG_MOST_TILE_SIZES];
    const int count =
        cg_tile_sizes(channels, CG_STEP_BYTES / (int)cg_dtype_bytes(layer->in->view.dtype), sizes);
    t.tap_parts = fewest_tap_parts(layer);
    t.planes = (int)layer->problem->w.shape[CG_D];
    for (int i = 0; !phased && can_stack(layer, t.tile_k) && i < count; i++) {
        t.chunk_channels = sizes[i];
        try_warps(s, t);
    }
    t.planes = 1;
    for (int folded = 0; folded <= (phased && t.tile_k <= MOST_FOLDED_CHANNELS); folded++) {
        t.folded = folded;
        for (int i = 0; i < count; i++) {
            t.chunk_channels = sizes[i];
            try_warps(s, t);
        }
    }
    if (!phased && !(layer->backward && layer->problem->stride[0] > 1) && !layer->gathers &&
        layer->problem->groups == 1 && channels < MOST_THIN_CHANNELS) {
        t.thin = true;
        t.tap_parts = 1;
        t.chunk_channels = (int)channels;
        try_warps(s, t);
    }
}

static void try_channels(search *s) {
    const cg_problem *problem = s->layer.problem;
    int sizes[CG_MOST_TILE_SIZES];
    const int count = cg_tile_sizes(s->layer.group_out, 8, sizes);
    for (int i = 0; i < count; i++)
        try_chunks(s, (cg_image_tiling){.tile_k = sizes[i], .bundle_groups = 1});
    const int64_t group = cg_max(s->layer.group_in, s->layer.group_out);
    for (int64_t groups = 2; groups < 2 * problem->groups && groups * group <= WIDEST_BUNDLE; groups *= 2) {
        const int64_t bundle = cg_min(groups, problem->groups);
        try_chunks(s, (cg_image_tiling){.tile_k = (int)cg_round_up(bundle * s->layer.group_out, 8),
                                        .bundle_groups = (int)bundle});
    }
}

bool cg_image_tiling_search(const cg_problem *problem, int rank, cg_image_tiling *found) {
    cg_problem merged = *problem;
    cg_tile_merge_pixels(&merged);
    const cg_problem nominal = cg_nominal_problem(&merged, cg_problem_is_sequence(problem));
    search s = {.layer = cg_image_layer_of(&nominal)};
    try_channels(&s);

    /* Poorly aligned rows need more shared memory than the nominal ones did. */
    const cg_image_layer layer = cg_image_layer_of(&merged);
    for (int i = 0; i < s.ranking.count; i++) {
        *found = s.kept[s.ranking.slots[i]];
        if (cg_image_tiling_lay_out(found, &layer) && rank-- == 0)
            return true;
    }
    return false;
}
