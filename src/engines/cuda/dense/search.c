#include "engines/cuda/dense/search.h"

#include "base/integer.h"
#include "engines/cuda/device/index.h"
#include "engines/cuda/device/tile_load.h"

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

int cg_sequence_vector(int vector, cg_dtype dtype) {
    const int element = (int)cg_dtype_bytes(dtype);
    return vector * element == CG_WIDEST_COPY ? vector : (int)cg_min(vector, 4 / element);
}

int64_t cg_expected_channels(const cg_selection *selection, int64_t channels) {
    return selection->kind == CG_SELECTION_MASK ? cg_ceil_div(channels, 2)
                                                : cg_selection_bound(selection, channels);
}

enum { NOMINAL_LENGTH = 6144, NOMINAL_BATCH = 16 };

/* An image's extent counts exactly up to the first, then in steps up to the second, and then as the third. A
 * volume's needs no steps: its sizes seldom vary, and its tiles make so few waves that one more matters. */
enum { MOST_EXACT = 64, EXTENT_STEP = 32, MOST_STEPPED = 256, NOMINAL_EXTENT = 768 };

static void make_sequence(cg_view *view, int64_t length) {
    const int64_t shape[CG_AXES] = {NOMINAL_BATCH, view->shape[CG_C], 1, 1, length};
    *view = cg_view_dense(NULL, view->dtype, shape, cg_view_layout(view, CG_CHANNELS_FIRST));
}

/* The strides stay, as they tell how rows are aligned. */
static void round_image(cg_problem *problem) {
    int64_t *x = problem->x.view.shape, *y = problem->y.view.shape;
    const bool one_row = cg_problem_is_sequence(problem); /* a pointwise layer's pixels */
    x[CG_N] = y[CG_N] = cg_power_of_two_above(y[CG_N]);
    for (int axis = CG_D; axis < CG_AXES; axis++) {
        if (y[axis] <= (problem->w.shape[CG_D] > 1 ? MOST_STEPPED : MOST_EXACT))
            continue;
        if (problem->op == CG_OP_DATA) /* its tiles cover x, which is the longer where there is no padding */
            y[axis] = cg_ceil_div(x[axis], problem->stride[axis - CG_D]);
        if (y[axis] <= MOST_STEPPED)
            y[axis] = cg_round_up(y[axis], EXTENT_STEP);
        else
            y[axis] = one_row ? cg_power_of_two_above(y[axis]) / 4 * 3 : NOMINAL_EXTENT;
        x[axis] = y[axis] * problem->stride[axis - CG_D];
    }
}

static void make_nominal_selections(cg_operand *operand) {
    operand->selections[CG_N] = (cg_selection){0};
    if (operand->selections[CG_C].kind != CG_SELECTION_ALL)
        operand->selections[CG_C] =
            (cg_selection){.kind = CG_SELECTION_INDICES, .count = cg_ceil_div(operand->view.shape[CG_C], 4)};
}

cg_problem cg_nominal_problem(const cg_problem *merged, bool sequence) {
    cg_problem nominal = *merged;
    make_nominal_selections(&nominal.x);
    make_nominal_selections(&nominal.y);
    if (sequence) {
        make_sequence(&nominal.x.view, NOMINAL_LENGTH * merged->stride[2]);
        make_sequence(&nominal.y.view, NOMINAL_LENGTH);
    } else {
        round_image(&nominal);
    }
    return nominal;
}

static void fold(cg_view *view) {
    view->shape[CG_W] *= view->shape[CG_C];
    view->strides[CG_W] = view->strides[CG_C];
    view->shape[CG_C] = 1;
    view->strides[CG_C] = 0;
}

int cg_fold_channels(cg_problem *problem) {
    enum { MOST_CHANNELS = 7 };
    cg_view *x = &problem->x.view, *w = &problem->w;
    const int64_t channels = x->shape[CG_C];
    if ((problem->op != CG_OP_FORWARD && problem->op != CG_OP_WEIGHT) || channels > MOST_CHANNELS ||
        problem->groups > 1 || problem->dilation[2] > 1 || !cg_operand_is_plain(&problem->x) ||
        x->strides[CG_C] != 1 || x->strides[CG_W] != channels || w->shape[CG_W] == 1 ||
        w->strides[CG_W] != channels * w->strides[CG_C])
        return 1;
    fold(x);
    fold(w);
    problem->stride[2] *= channels;
    problem->pad[2] *= channels;
    return (int)channels;
}
