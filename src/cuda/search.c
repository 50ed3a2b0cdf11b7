#include "cuda/search.h"

#include "core/integer.h"
#include "cuda/tile.h"

int cg_ranking_enter(cg_ranking *ranking, double seconds) {
    if (ranking->count < CG_RANKS) {
        ranking->slots[ranking->count] = ranking->count;
        ranking->count++;
    } else if (seconds >= ranking->seconds[CG_RANKS - 1]) {
        return -1;
    }
    int at = ranking->count - 1;
    const int slot = ranking->slots[at];
    for (; at > 0 && ranking->seconds[at - 1] > seconds; at--) {
        ranking->slots[at] = ranking->slots[at - 1];
        ranking->seconds[at] = ranking->seconds[at - 1];
    }
    ranking->slots[at] = slot;
    ranking->seconds[at] = seconds;
    return slot;
}

int cg_tile_sizes(int64_t channels, int unit, int sizes[CG_MOST_TILE_SIZES]) {
    static const int bounds[] = {256, 128, 96, 64, 32, 16, 8};
    int count = 0;
    for (size_t i = 0; i < CG_COUNT_OF(bounds); i++) {
        const int size = (int)cg_round_up(cg_ceil_div(channels, cg_ceil_div(channels, bounds[i])), unit);
        if (count == 0 || size != sizes[count - 1])
            sizes[count++] = size;
    }
    return count;
}

bool cg_is_sequence(const cg_problem *problem) {
    return cg_view_pixels(&problem->x.view) == problem->x.view.shape[CG_W] &&
           cg_view_pixels(&problem->y.view) == problem->y.view.shape[CG_W];
}

int cg_sequence_vector(int vector, cg_dtype dtype) {
    const int element = (int)cg_dtype_bytes(dtype);
    return vector * element == CG_WIDEST_COPY ? vector : (int)cg_min(vector, 4 / element);
}

enum { NOMINAL_LENGTH = 6144, NOMINAL_BATCH = 16 };

static void resize(cg_view *view, int64_t length) {
    const int64_t shape[CG_AXES] = {NOMINAL_BATCH, view->shape[CG_C], 1, 1, length};
    *view = cg_view_dense(NULL, view->dtype, shape, cg_view_layout(view, CG_CHANNELS_FIRST));
}

cg_problem cg_nominal_sequence(const cg_problem *problem) {
    cg_problem nominal = *problem;
    resize(&nominal.x.view, NOMINAL_LENGTH * problem->stride[2]);
    resize(&nominal.y.view, NOMINAL_LENGTH);
    return nominal;
}
