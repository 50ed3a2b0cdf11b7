#include "cuda/norm/tiling.h"

#include "core/override.h"
#include "cuda/arguments.h"
#include "cuda/kernels/norm_args.h"

enum {
    SHORT_ROW_PACKETS = 16,  /* a shorter row shares its tile with its neighbours */
    NARROW_PACKET_BYTES = 4, /* a thread has twice as many of such in flight */
    LEAST_SPLIT_BATCHES = 2,
    CACHED_TILE_BYTES = 512 << 10, /* up to here, a tile's second sweep finds it in the caches */
};

/* Of the blocks that the card holds at once, in all waves together. */
static const double LEAST_FILLING = 0.8;

typedef struct tuning {
    int64_t threads, resident, loads, lanes, gather_above;
    int64_t streams;
    bool never_whole;
} tuning;

static tuning tuning_of(void) {
    static const int64_t blocks[][3] = {{512, 2, 4}, {512, 1, 8}, {256, 3, 4},
                                        {256, 2, 8}, {256, 4, 4}, {256, 3, 8}};
    static const int64_t lanes[] = {8, 32, 16}, gather[] = {4096, 0, 1 << 30};
    const int64_t variant = cg_current_overrides().variant;
    const int64_t *block = blocks[variant % 10 % 6];
    return (tuning){block[0],
                    block[1],
                    block[2],
                    lanes[variant / 10 % 10 % 3],
                    gather[variant / 100 % 10 % 3],
                    (variant / 1000 % 10 + 1) % 3,
                    variant / 10000 == 1};
}

/* Whether every tensor has aligned packets of `count` along `inner`. With `folded`, rows of CG_W must follow
 * each other from channel to channel, and count as one. */
static bool has_packets(const cg_norm_problem *problem, int inner, bool folded, int64_t count) {
    const cg_view *views[] = {&problem->x, &problem->dy.view, &problem->result};
    const int64_t *shape = problem->shape;
    bool fits = shape[inner] * (folded ? shape[CG_C] : 1) % count == 0;
    for (size_t i = 0; fits && i < CG_COUNT_OF(views); i++) {
        const int64_t *strides = views[i]->strides;
        if (views[i]->dtype == CG_ABSENT)
            continue;
        fits = views[i]->alignment >= count * cg_dtype_bytes(problem->dtype) && strides[inner] == 1 &&
               (!folded || strides[CG_C] == shape[CG_W]);
        for (int axis = 0; axis < CG_AXES; axis++)
            fits = fits && (axis == inner || (folded && axis == CG_C) || (strides[axis] & (count - 1)) == 0);
    }
    return fits;
}

static bool try_folding(const cg_norm_problem *problem, int64_t read, cg_norm_tiling *self) {
    const int64_t row = problem->shape[CG_W];
    if (row == 0 || (row % read == 0 && row >= SHORT_ROW_PACKETS * read) ||
        !cg_operand_is_plain(&problem->dy) || !has_packets(problem, CG_W, true, read))
        return false;
    const int64_t group = read / cg_gcd(row, read), lanes = group * row / read;
    if (lanes > CG_NORM_MOST_LANES)
        return false;
    const int64_t groups = cg_min(cg_ceil_div(SHORT_ROW_PACKETS, lanes), problem->shape[CG_C] / group);
    *self = (cg_norm_tiling){
        .across = true, .read = read, .fold = row, .lanes = lanes * groups, .tile_channels = group * groups};
    return true;
}

static cg_norm_tiling choose_packets(const cg_norm_problem *problem, int64_t most_lanes) {
    cg_norm_tiling self = {.across = cg_norm_runs_across(problem), .fold = 1, .lanes = 1, .tile_channels = 1};
    const int64_t widest = CG_MAX_ALIGNMENT / cg_dtype_bytes(problem->dtype);
    for (self.read = widest; self.read > 1; self.read /= 2) {
        if (!self.across && try_folding(problem, self.read, &self))
            return self;
        if (has_packets(problem, self.across ? CG_C : CG_W, false, self.read))
            break;
    }
    if (self.across) { /* in equal parts */
        const int64_t row = problem->shape[CG_C] / self.read;
        const int64_t most = cg_min(most_lanes * widest / self.read, CG_NORM_MOST_LANES);
        self.lanes = row % most == 0 ? most : cg_ceil_div(row, cg_ceil_div(row, cg_max(most, 32)));
        self.tile_channels = self.lanes * self.read;
    }
    return self;
}

/* The fewest that fill the card. */
static int64_t choose_splits(const cg_norm_problem *problem, const cg_norm_tiling *self, bool never_whole) {
    const int64_t multiprocessors = cg_gpu_get(problem->queue.device.index)->multiprocessors;
    const int64_t room = multiprocessors * self->resident;
    const int64_t most = cg_max(self->batches / LEAST_SPLIT_BATCHES, 1);
    const int64_t tile_bytes = cg_norm_values(problem) * self->tile_channels * cg_dtype_bytes(problem->dtype);
    if (problem->sums && tile_bytes <= CACHED_TILE_BYTES &&
        self->tiles * (cg_current_overrides().variant >= 20000 ? 4 : 1) >= multiprocessors && !never_whole)
        return 1;
    int64_t splits = cg_clamp(room / self->tiles, 1 + never_whole, most);
    while (splits < most &&
           (double)(self->tiles * splits) < LEAST_FILLING * (double)cg_round_up(self->tiles * splits, room))
        splits++;
    return splits;
}

cg_norm_tiling cg_norm_tiling_of(const cg_norm_problem *problem, size_t limit) {
    const tuning tuned = tuning_of();
    cg_norm_tiling self = choose_packets(problem, tuned.lanes);
    const int64_t channels = problem->shape[CG_C];
    self.threads = tuned.threads;
    self.resident = tuned.resident;
    self.streams = tuned.streams;
    const bool narrow = self.read * cg_dtype_bytes(problem->dtype) <= NARROW_PACKET_BYTES;
    self.packets = tuned.loads * (narrow ? 2 : 1) / (problem->backward ? 2 : 1);
    self.members = self.threads / self.lanes;
    self.tiles = cg_ceil_div(channels, self.tile_channels);
    self.positions = cg_norm_values(problem) / (self.across ? self.fold : self.read);
    self.batches = cg_ceil_div(self.positions, self.members * self.packets);
    self.splits = choose_splits(problem, &self, tuned.never_whole);
    if (!problem->sums)
        return self;

    /* The workspace holds a pair for each split, one for the total, and the pivot. */
    const size_t pair_bytes = (size_t)(2 * channels * cg_dtype_bytes(cg_dtype_of_sums(problem->dtype)));
    const int64_t pairs = (int64_t)(limit / pair_bytes);
    self.splits = cg_clamp(pairs - 2, 1, self.splits);
    self.whole = self.splits == 1;
    if (self.whole)
        return self;
    self.gathers = !cg_norm_maps(problem) || self.splits * self.tile_channels > tuned.gather_above;
    self.totals_at = (size_t)self.splits * pair_bytes;
    self.pivots_at = self.totals_at + pair_bytes;
    self.workspace = self.pivots_at + pair_bytes / 2;
    return self;
}
