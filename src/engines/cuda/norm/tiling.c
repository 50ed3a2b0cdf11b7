#include "engines/cuda/norm/tiling.h"

#include "engines/cuda/device/index.h"
#include "engines/cuda/norm/args.h"

enum {
    LOADS_IN_FLIGHT =
        8, /* for each of a block's threads: 64 KiB a multiprocessor, twice what hides the latency */
    NARROW_PACKET_BYTES = 4, /* a thread has twice as many of such in flight */
    SHORT_ROW_PACKETS = 16,  /* a shorter row shares its tile with its neighbours */

    /* A wide tile reads long runs of memory. A narrow one has few partial sums, which saves a launch. */
    WIDE_LANES = 32,
    NARROW_LANES = 8,
    MEDIUM_TENSOR_BYTES = 32 << 20,
    LARGE_TENSOR_BYTES = 64 << 20,
    SMALL_PLANE_PIXELS = 256, /* fewer leave threads of a narrow tile idle */

    LEAST_SPLIT_BATCHES = 2,
    SHORT_TILE_BATCHES = 2,        /* one block is through with these before a second launch would be */
    SHORT_ROWS_BATCHES = 8,        /* the same where a tile is few channels of few samples */
    CACHED_TILE_BYTES = 512 << 10, /* up to here, a tile's second sweep finds it in the caches */
    MOST_PARTIALS = 20000,         /* that each block of the map adds for itself */

    FLAT_MAP_BYTES = 128 << 20, /* a map that moves so many gains more by being flat than a launch takes */
    MOST_FLAT_PACKETS = 1 << 30,

    MANY_SETS = 4,           /* for each multiprocessor; smaller blocks then fill each other's pauses */
    LEAST_THREAD_BYTES = 96, /* of a set, for each thread of those */
};

/* Of the blocks that the card holds at once, in all waves together. */
static const double LEAST_FILLING = 0.8;

/* What one multiprocessor moves when it has the memory to itself, and what a block takes beside its sweep. */
static const double LONE_BYTES_PER_SECOND = 6e10, BLOCK_SECONDS = 3e-6;

/* Whether every tensor has aligned packets of `count` along `inner`. With `folded`, rows of CG_W must follow
 * each other from channel to channel, and count as one. */
static bool has_packets(const cg_norm_problem *problem, int inner, bool folded, int64_t count) {
    const cg_view *views[] = CG_NORM_IMAGES_OF(problem);
    const int64_t *shape = problem->shape;
    bool fits = shape[inner] * (folded ? shape[CG_C] : 1) % count == 0;
    for (size_t i = 0; fits && i < CG_COUNT_OF(views); i++) {
        const int64_t *strides = views[i]->strides;
        if (views[i]->dtype == CG_ABSENT)
            continue;
        fits = views[i]->alignment >= count * cg_dtype_bytes(views[i]->dtype) && strides[inner] == 1 &&
               (!folded || strides[CG_C] == shape[CG_W]);
        for (int axis = 0; axis < CG_AXES; axis++)
            fits = fits && (axis == inner || (folded && axis == CG_C) || (strides[axis] & (count - 1)) == 0);
    }
    return fits;
}

static bool try_folding(const cg_norm_problem *problem, int64_t read, cg_norm_tiling *self) {
    const int64_t row = problem->shape[CG_W];
    if (problem->group || row == 0 || (row % read == 0 && row >= SHORT_ROW_PACKETS * read) ||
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

static cg_norm_tiling choose_packets(const cg_norm_problem *problem, bool across) {
    cg_norm_tiling self = {.across = across, .fold = 1, .lanes = 1, .tile_channels = 1};
    const int64_t widest = CG_MAX_ALIGNMENT / cg_dtype_bytes(problem->outer);
    for (self.read = widest; self.read > 1; self.read /= 2) {
        if (!self.across && try_folding(problem, self.read, &self))
            return self;
        if (has_packets(problem, self.across ? CG_C : CG_W, false, self.read))
            break;
    }
    if (self.across) { /* in equal parts */
        const int64_t row = problem->shape[CG_C] / self.read;
        const int64_t wide_tiles = cg_norm_samples(problem) * (row * self.read / widest / WIDE_LANES);
        const bool fills =
            (double)wide_tiles >= LEAST_FILLING * cg_gpu_get(problem->queue.device.index)->multiprocessors;
        const bool wide = fills || (problem->group && cg_norm_values(problem) < SMALL_PLANE_PIXELS) ||
                          cg_view_bytes(cg_norm_lead(problem)) >= LARGE_TENSOR_BYTES;
        const int64_t most =
            cg_min((wide ? WIDE_LANES : NARROW_LANES) * widest / self.read, CG_NORM_MOST_LANES);
        self.lanes = row % most == 0 ? most : cg_ceil_div(row, cg_ceil_div(row, cg_max(most, WIDE_LANES)));
        self.tile_channels = self.lanes * self.read;
    }
    return self;
}

/* The fewest that fill the card. */
static int64_t choose_splits(const cg_norm_problem *problem, const cg_norm_tiling *self) {
    const int64_t multiprocessors = cg_gpu_get(problem->queue.device.index)->multiprocessors;
    /* A block of columns takes long to start and to end, so a second one pays only on large tensors. */
    const bool is_small = self->across && cg_view_bytes(cg_norm_lead(problem)) < MEDIUM_TENSOR_BYTES;
    const int64_t room = multiprocessors * (is_small ? 1 : self->blocks);
    const int64_t most = cg_max(self->batches / LEAST_SPLIT_BATCHES, 1);
    const int64_t tile_bytes = cg_norm_values(problem) * self->tile_channels * cg_dtype_bytes(problem->dtype);
    const bool cached =
        tile_bytes <= CACHED_TILE_BYTES && (double)self->tiles >= LEAST_FILLING * (double)multiprocessors;
    if (cg_norm_sweeps_sums(problem) &&
        (cached ||
         self->batches <= (self->across && self->fold == 1 ? SHORT_TILE_BATCHES : SHORT_ROWS_BATCHES)))
        return 1;
    int64_t splits = cg_clamp(room / self->tiles, 1, most);
    while (splits < most &&
           (double)(self->tiles * splits) < LEAST_FILLING * (double)cg_round_up(self->tiles * splits, room))
        splits++;
    return splits;
}

/* A thread has 64 registers where two blocks share a multiprocessor. */
static int64_t blocks_for(const cg_norm_problem *problem, const cg_norm_tiling *self) {
    const bool has_residual =
        problem->residual.dtype != CG_ABSENT || problem->grad_residual.dtype != CG_ABSENT;
    const bool heavy =
        problem->activation == CG_ACT_GELU || (self->across && problem->backward && problem->activation);
    return cg_operand_is_plain(&problem->dy) && !has_residual && !heavy && !problem->packed.storage ? 2 : 1;
}

static cg_norm_tiling choose_batches(const cg_norm_problem *problem, bool across) {
    cg_norm_tiling self = choose_packets(problem, across);
    const bool narrow = self.read * cg_dtype_bytes(problem->outer) <= NARROW_PACKET_BYTES;
    const int64_t images = 1 + problem->backward + (problem->residual.dtype != CG_ABSENT);
    self.blocks = blocks_for(problem, &self);
    const int64_t loads = LOADS_IN_FLIGHT / self.blocks * (narrow ? 2 : 1);
    self.packets = cg_min(loads / images, LOADS_IN_FLIGHT);
    self.positions = cg_norm_values(problem) / (self.across ? self.fold : self.read);
    return self;
}

static size_t share_bytes(const cg_norm_problem *problem) {
    const int64_t planes = problem->shape[CG_N] * problem->shape[CG_C];
    return problem->group && cg_norm_sums_parameters(problem) ? (size_t)planes * sizeof(cg_gradients) : 0;
}

static bool suits_flat_map(const cg_norm_problem *problem, const cg_norm_tiling *self) {
    const cg_view *lead = cg_norm_lead(problem), *views[] = CG_NORM_IMAGES_OF(problem);
    bool suits = cg_norm_maps(problem) && !self->whole && self->fold == 1 && problem->dtype != CG_FLOAT64 &&
                 self->read * cg_dtype_bytes(problem->outer) == CG_MAX_ALIGNMENT &&
                 cg_operand_is_plain(&problem->dy) && !problem->saved && !problem->packed.storage &&
                 cg_view_count(lead) > 0 && cg_view_count(lead) / self->read < MOST_FLAT_PACKETS;
    for (size_t i = 0; i < CG_COUNT_OF(views); i++)
        suits = suits && (views[i]->dtype == CG_ABSENT || cg_views_have_same_strides(views[i], lead));
    const bool is_matrix = lead->shape[CG_D] == 1 && (lead->shape[CG_H] == 1 || !problem->group);
    cg_view planes = *lead; /* a batch norm's samples have become its CG_H, if they are not joined */
    if (!problem->group) {
        planes.shape[CG_N] = lead->shape[CG_H];
        planes.strides[CG_N] = lead->strides[CG_H];
        planes.shape[CG_H] = 1;
        planes.strides[CG_H] = 0;
    }
    return suits && is_matrix && lead->shape[CG_N] == cg_norm_samples(problem) &&
           cg_view_is_dense(&planes, self->across ? CG_CHANNELS_LAST : CG_CHANNELS_FIRST);
}

/* It needs a launch before it that concludes. */
static void try_flat_map(const cg_norm_problem *problem, size_t limit, cg_norm_tiling *self) {
    const bool merges = problem->parts && problem->group <= 1;
    const int64_t images = 2 + (problem->backward || problem->residual.dtype != CG_ABSENT);
    const size_t at = (size_t)cg_round_up((int64_t)self->workspace, CG_MAX_ALIGNMENT),
                 bytes = (size_t)(cg_norm_samples(problem) * problem->shape[CG_C]) *
                         (sizeof(cg_map) + CG_FLAT_FACTORS * sizeof(float));
    if (!(problem->parts || self->gathers ||
          images * cg_view_bytes(cg_norm_lead(problem)) >= FLAT_MAP_BYTES) ||
        at + bytes > limit || !suits_flat_map(problem, self))
        return;
    self->flat = true;
    self->gathers = !merges;
    self->maps_at = at;
    self->workspace = at + bytes;
}

/* For norm.cu. With a group it needs its workspace, whatever the limit is. */
static cg_norm_tiling by_tile(const cg_norm_problem *problem, size_t limit) {
    cg_norm_tiling self = choose_batches(problem, cg_norm_runs_across(problem));
    const int64_t samples = cg_norm_samples(problem), channels = samples * problem->shape[CG_C];
    self.threads = CG_NORM_THREADS;
    self.members = self.threads / self.lanes;
    self.tiles = samples * cg_ceil_div(problem->shape[CG_C], self.tile_channels);
    self.batches = cg_ceil_div(self.positions, self.members * self.packets);
    self.splits = choose_splits(problem, &self);

    /* The workspace holds sums for each split and for the total, as a pair and in double, and the pivot. */
    const size_t pair_bytes = (size_t)(2 * channels * cg_dtype_bytes(cg_dtype_of_sums(problem->dtype)));
    const size_t wide_bytes = (size_t)channels * sizeof(cg_moments), shares = share_bytes(problem);
    const int64_t group = cg_max(problem->group, 1);
    if (cg_norm_sweeps_sums(problem))
        self.splits = cg_clamp((int64_t)(limit / (pair_bytes + wide_bytes + shares)) - 2, 1, self.splits);
    const size_t kept = (size_t)cg_norm_partials(problem, &self);
    self.whole = cg_norm_sweeps_sums(problem) && kept == 1 &&
                 (self.tile_channels % group == 0 || self.tiles == samples);
    if (self.whole && !problem->group)
        return self;
    if (problem->sums) {
        const bool are_many = (int64_t)kept * self.tile_channels * group > MOST_PARTIALS;
        const bool concludes = !problem->group || !problem->backward; /* else only the shares are wanted */
        self.gathers = !self.whole && kept > 0 && (cg_norm_maps(problem) ? are_many : concludes);
        self.parts = shares ? (int64_t)kept : 0;
        self.totals_at = kept * pair_bytes;
        self.wide_partials_at = self.totals_at + pair_bytes;
        self.wide_totals_at = self.wide_partials_at + kept * wide_bytes;
        self.shares_at = self.wide_totals_at + wide_bytes;
        self.pivots_at = self.shares_at + kept * shares;
        self.workspace = self.pivots_at + pair_bytes / 2;
    }
    try_flat_map(problem, limit, &self);
    return self;
}

/* For set.cu, whose tiles are the sets. */
static cg_norm_tiling by_set(const cg_norm_problem *problem, size_t limit) {
    enum { WARP = 32 };
    cg_norm_tiling self = choose_batches(problem, false);
    self.by_set = self.whole = true;
    self.splits = 1;
    self.tiles = problem->shape[CG_N] * problem->shape[CG_C] / problem->group;
    const int64_t multiprocessors = cg_gpu_get(problem->queue.device.index)->multiprocessors;
    const int64_t bytes_of_set = cg_norm_values(problem) * problem->group * cg_dtype_bytes(problem->dtype);
    int64_t most = CG_NORM_THREADS * (self.tiles > multiprocessors ? 1 : self.blocks);
    if (self.tiles >= MANY_SETS * multiprocessors)
        most = cg_clamp(cg_power_of_two_below(bytes_of_set / LEAST_THREAD_BYTES), CG_NORM_LEAST_THREADS,
                        CG_NORM_THREADS * self.blocks / 2);
    self.members = cg_min(cg_power_of_two_above(cg_ceil_div(self.positions, self.packets)), most);
    self.threads =
        cg_clamp(cg_power_of_two_above(self.members * problem->group), CG_NORM_LEAST_THREADS, most);
    self.batches = cg_ceil_div(self.positions, self.members * self.packets);
    const int64_t parts = cg_ceil_div(self.members, WARP);
    const size_t bytes = (size_t)parts * share_bytes(problem);
    self.parts = bytes > 0 && bytes <= limit ? parts : 0;
    self.workspace = self.parts ? bytes : 0;
    return self;
}

/* A block for each set saves a launch and wastes no threads on small planes, but few sets leave the card
 * idle. */
static bool prefers_sets(const cg_norm_problem *problem, const cg_norm_tiling *tiles, int64_t sets) {
    const cg_gpu *gpu = cg_gpu_get(problem->queue.device.index);
    const double bytes = (double)cg_view_bytes(cg_norm_lead(problem)) * (problem->backward ? 5 : 3);
    const double moving = bytes / gpu->bytes_per_second;
    const double alone =
        (double)cg_ceil_div(sets, gpu->multiprocessors) * bytes / (double)sets / LONE_BYTES_PER_SECOND;
    const int64_t waves = cg_ceil_div(tiles->tiles * tiles->splits, gpu->multiprocessors * tiles->blocks);
    return !tiles->across && alone <= moving + (double)(2 * waves - 1) * BLOCK_SECONDS;
}

cg_norm_tiling cg_norm_tiling_of(const cg_norm_problem *problem, size_t limit) {
    if (!problem->group)
        return by_tile(problem, limit);
    const cg_norm_tiling sets = by_set(problem, limit);
    if (cg_view_count(cg_norm_lead(problem)) == 0)
        return sets;
    const cg_norm_tiling tiles = by_tile(problem, limit);
    return !problem->parts && (tiles.workspace > limit || prefers_sets(problem, &tiles, sets.tiles)) ? sets
                                                                                                     : tiles;
}
