#include "engines/cuda/gemm/tiling.h"

#include "engines/cuda/device/epilogue.h"
#include "engines/cuda/device/index.h"
#include "engines/cuda/device/ring.h"
#include "tensor/backend.h"

enum {
    MOST_THREAD_COLUMNS = 256, /* of all its subtiles: 128 sums */
    MOST_FUSED_WIDTH = 128,
    MOST_WIDTH_OF_THREE = 192,  /* consumers: the assembler wants room for a product before registers move */
    MOST_LATE_COLUMNS = 128,    /* of each of three consumers, which have few registers for the late steps */
    MOST_MAPPING_COLUMNS = 192, /* likewise, of those that apply the prologue of a fused gradient */
    FACTOR_BYTES = 16,          /* of a norm_factors */
    EDIT_BYTES = 8,             /* of an edit_entry */
    LEAST_SLOTS = 2,
    MOST_SLOTS = 8,
    LEAST_PAIRED_WIDTH = 128,
    WIDTH_STEP = 16,
    NARROW_OUT_COLUMNS = 32,
    MORE_COLUMN_TILES = 5, /* counts that are tried, from the least on */
    LEAST_STAGES = 3,
    MOST_STAGES = 12,
    STAGE_BARRIER_BYTES = 16,
    LEAST_BUFFERS = 2,
    MOST_BUFFERS = 4,
    ENOUGH_RING_BYTES = 128
        << 10, /* to hide the memory's latency, with the stages that are being multiplied */
    LEAST_RING_BYTES = 64 << 10,
    LEAST_SPLIT_STAGES = 4,
    MOST_SPLIT_STAGES = 1024, /* see DENSE_WEIGHT_ROUND_STEPS */
    MOST_WAVES = 3,
    MOST_VARIANTS = 16,
    MOST_ELEMENTS = 1 << 30, /* of a weight gradient's tiles, and items of any product */
};

typedef struct search {
    size_t limit;
    int count, wanted;
    cg_gemm_tiling best[MOST_VARIANTS];
} search;

static bool is_better(const search *self, const cg_gemm_tiling *one, const cg_gemm_tiling *other) {
    const bool fits = one->workspace <= self->limit;
    return fits != (other->workspace <= self->limit) ? fits : one->seconds < other->seconds;
}

static void rank(search *self, const cg_gemm_tiling *tiling) {
    int at = self->count;
    for (; at > 0 && is_better(self, tiling, &self->best[at - 1]); at--)
        if (at < self->wanted)
            self->best[at] = self->best[at - 1];
    if (at < self->wanted)
        self->best[at] = *tiling;
    self->count += self->count < self->wanted;
}

static int64_t padded(const cg_gemm_product *product, cg_gemm_extent extent) {
    return extent.batches > 1 ? extent.batches * cg_round_up(extent.length, cg_gemm_line(product))
                              : extent.length;
}

/* Each storer's slots, so that the two kinds of ring hold as much of the work ahead. */
static int64_t choose_slots(const cg_gemm_product *product, const cg_gemm_tiling *t, int64_t storers,
                            int64_t slot_bytes, int64_t room) {
    const bool fused = cg_problem_fuses_x(product->problem);
    const int64_t images = slot_bytes * cg_ceil_div(t->width, t->out_columns) *
                           (fused ? 1 : cg_gemm_tile_rows(t) / GEMM_SUBTILE_ROWS),
                  operands = t->stage_bytes * (fused ? 1 : t->term_stages);
    const int64_t share = cg_min(room * images / (images + operands),
                                 room - LEAST_STAGES * (t->stage_bytes + STAGE_BARRIER_BYTES));
    return cg_clamp(share / (storers * (slot_bytes + STAGE_BARRIER_BYTES)), LEAST_SLOTS, MOST_SLOTS);
}

/* Its table, and a barrier for each stage. */
static int64_t prologue_bytes(const cg_prologue *prologue, int64_t channels) {
    return channels * (prologue->backward ? GEMM_BACKWARD_FACTORS : GEMM_FORWARD_FACTORS) *
               (int64_t)sizeof(float) +
           (int64_t)MOST_STAGES * STAGE_BARRIER_BYTES / 2;
}

/* Threads are done with a stage as soon as they have read it, and so need one less. A mapped one is freed as
 * soon. */
static int64_t least_stages(const cg_gemm_product *product) {
    return LEAST_STAGES - (!cg_gemm_gpu(product)->has_wgmma || product->problem->prologue.images);
}

/* Gives the ring what the rest leaves. False if that is too little. */
static bool lay_out(const cg_gemm_product *product, cg_gemm_tiling *t) {
    const bool fused = cg_problem_fuses_x(product->problem);
    const int64_t b_bytes =
        cg_round_up(t->width, product->b.transposed ? cg_gemm_line(product) : 1) * GEMM_LINE_BYTES;
    const cg_epilogue *epilogue = &product->problem->epilogue;
    const int64_t storers = cg_gemm_storers(t, product->problem);
    const int64_t starts = epilogue->bias.dtype != CG_ABSENT ? t->width * (int64_t)sizeof(float) : 0;
    const int64_t factors = epilogue->late.sums == CG_EPILOGUE_GRADIENT_SUMS
                                ? cg_round_up(t->width, t->out_columns) * FACTOR_BYTES
                                : 0;
    const bool weight = product->problem->op == CG_OP_WEIGHT;
    const cg_prologue *prologue = &product->problem->prologue;
    t->edit_channels =
        !cg_gemm_is_edited(product) && !prologue->images
            ? 0
            : (weight ? t->row_tiles * cg_gemm_tile_rows(t) : t->term_stages * cg_gemm_line(product));
    const int64_t edits = prologue->images ? prologue_bytes(prologue, t->edit_channels)
                                           : t->edit_channels * product->problem->groups * EDIT_BYTES,
                  tables = storers * (starts + factors) + edits,
                  turn_barriers = t->turns > 1 ? CG_TURN_BYTES : 0;
    t->stage_bytes = cg_max(prologue->images, 1) * cg_gemm_tile_rows(t) * GEMM_LINE_BYTES +
                     (t->resident_stages && !fused ? 0 : b_bytes);
    const int64_t slot_bytes = cg_gemm_images(product->problem) * GEMM_SUBTILE_ROWS * t->out_columns *
                               cg_dtype_bytes(product->d.tensor.dtype);
    const bool engine_stores = cg_gemm_engine_stores(product);
    const int64_t least_buffers = LEAST_BUFFERS - !engine_stores;
    for (t->out_buffers = slot_bytes || !engine_stores ? LEAST_BUFFERS : MOST_BUFFERS;; t->out_buffers /= 2) {
        t->resident_bytes = t->resident_stages * b_bytes + storers * t->out_buffers * GEMM_SUBTILE_BYTES +
                            tables + turn_barriers;
        t->slots = slot_bytes && storers
                       ? choose_slots(product, t, storers, slot_bytes,
                                      cg_gemm_gpu(product)->shared_per_block - t->resident_bytes)
                       : 0;
        t->resident_bytes += storers * t->slots * (slot_bytes + STAGE_BARRIER_BYTES);
        t->edits_at = edits ? t->resident_bytes - turn_barriers - edits : 0;
        t->stages = cg_min((cg_gemm_gpu(product)->shared_per_block - t->resident_bytes) /
                               (t->stage_bytes + STAGE_BARRIER_BYTES),
                           MOST_STAGES);
        const bool enough = t->stages > LEAST_STAGES &&
                            (t->stages * t->stage_bytes >= ENOUGH_RING_BYTES || t->term_stages < t->stages);
        if (enough || t->out_buffers == least_buffers)
            return t->stages >= least_stages(product) &&
                   t->stages * t->stage_bytes + storers * t->slots * slot_bytes >= LEAST_RING_BYTES;
    }
}

/* For sums of each sample, whose rows must be whole tiles. */
static bool count_sample_tiles(const cg_gemm_product *product, cg_gemm_tiling *t) {
    const int64_t samples = product->problem->y.view.shape[CG_N],
                  rows = padded(product, product->rows) / samples;
    t->sample_tiles = cg_ceil_div(rows, cg_gemm_tile_rows(t));
    return samples == 1 || rows % cg_gemm_tile_rows(t) == 0;
}

static bool suits_prologue(const cg_problem *problem, const cg_gemm_tiling *t) {
    if (cg_gemm_overwrites(problem) && t->column_tiles > 1)
        return false;
    return cg_problem_fuses_x(problem) ? t->subtiles * t->width <= MOST_MAPPING_COLUMNS
                                       : !t->partials && t->consumers <= 2;
}

static void try_tiling(search *self, const cg_gemm_product *product, cg_gemm_tiling t) {
    const int64_t tile_sums = cg_gemm_tile_rows(&t) * t.width;
    const cg_problem *problem = product->problem;
    if (problem->epilogue.late.group && !count_sample_tiles(product, &t))
        return;
    if (problem->prologue.images && !suits_prologue(problem, &t))
        return;
    if (t.blocks == 0 || !lay_out(product, &t) ||
        t.tiles * cg_max(t.splits, t.partials ? tile_sums : 1) > MOST_ELEMENTS)
        return;
    t.repacked_at = cg_late_sums_bytes(problem, cg_gemm_parts(&t, problem));
    t.partials_at =
        t.repacked_at + (size_t)cg_round_up(cg_view_bytes(&product->repacked), CG_WORKSPACE_ALIGNMENT);
    t.workspace = t.partials_at + (t.partials ? (size_t)(t.tiles * t.splits * tile_sums) * sizeof(float) : 0);
    t.seconds = cg_gemm_seconds(product, &t);
    rank(self, &t);
}

static void count_tiles(const cg_gemm_product *product, cg_gemm_tiling *t) {
    t->row_tiles = cg_ceil_div(padded(product, product->rows), cg_gemm_tile_rows(t));
    t->row_tiles += t->paired && t->row_tiles % 2;
    t->column_tiles = cg_ceil_div(padded(product, product->columns), t->width);
    t->tiles = t->row_tiles * t->column_tiles * product->problem->groups;
    t->split_stages = t->term_stages = cg_ceil_div(padded(product, product->terms), cg_gemm_line(product));
}

/* A block that keeps or shares B, or sums for a norm, must meet the same columns in all its tiles. */
static int64_t most_blocks(const cg_gemm_product *product, const cg_gemm_tiling *t, bool keeps_columns) {
    const int64_t together = t->paired ? 2 * cg_gemm_kinds(t) : (keeps_columns ? cg_gemm_kinds(t) : 1);
    return cg_gemm_gpu(product)->multiprocessors / together * together;
}

/* Of an image. */
static cg_gemm_tiling with_blocks(const cg_gemm_product *product, cg_gemm_tiling t, bool resident) {
    t.splits = 1;
    t.partials = false;
    t.resident_stages = resident ? t.term_stages : 0;
    t.blocks = cg_min(t.tiles, most_blocks(product, &t, resident || product->problem->epilogue.late.sums));
    return t;
}

/* Where an image's tiles would leave half of the card idle, several blocks share the terms of each. */
static void try_split_image(search *self, const cg_gemm_product *product, cg_gemm_tiling t) {
    const int64_t most =
        cg_min(cg_gemm_gpu(product)->multiprocessors / t.tiles, t.term_stages / LEAST_SPLIT_STAGES);
    if (most < 2 || t.turns > 1 || t.paired || product->spread || cg_problem_late_steps(product->problem))
        return;
    t.split_stages = cg_ceil_div(t.term_stages, most);
    t.splits = cg_ceil_div(t.term_stages, t.split_stages);
    t.blocks = t.tiles * t.splits;
    t.partials = true;
    try_tiling(self, product, t);
}

/* B stays in shared memory wherever it fits and is used again. */
static void try_image(search *self, const cg_gemm_product *product, cg_gemm_tiling t) {
    const int64_t multiprocessors = cg_gemm_gpu(product)->multiprocessors;
    try_split_image(self, product, t);
    if (product->needs_partials || (t.turns > 1 && t.tiles <= multiprocessors))
        return;
    cg_gemm_tiling resident = with_blocks(product, t, true);
    const bool stays =
        !t.paired && t.tiles > multiprocessors && resident.blocks > 0 && lay_out(product, &resident);
    if (stays)
        try_tiling(self, product, resident);
    if (!stays || resident.blocks < multiprocessors ||
        resident.stages * resident.stage_bytes < ENOUGH_RING_BYTES)
        try_tiling(self, product, with_blocks(product, t, false));
}

static void try_weight(search *self, const cg_gemm_product *product, cg_gemm_tiling t) {
    const bool fused = cg_problem_fuses_x(product->problem);
    const int64_t multiprocessors = most_blocks(product, &t, false);
    if (multiprocessors == 0)
        return;
    const int64_t least = cg_ceil_div(t.term_stages, MOST_SPLIT_STAGES),
                  most = cg_max(t.term_stages / LEAST_SPLIT_STAGES, 1);
    t.resident_stages = fused ? cg_ceil_div(product->rows.length, cg_gemm_line(product)) : 0;
    const int64_t least_waves = cg_ceil_div(least * t.tiles, multiprocessors);
    for (int64_t waves = least_waves; waves < least_waves + MOST_WAVES; waves++) {
        const int64_t before = waves > least_waves ? t.splits : 0;
        t.split_stages = cg_ceil_div(t.term_stages, cg_clamp(waves * multiprocessors / t.tiles, least, most));
        t.splits = cg_ceil_div(t.term_stages, t.split_stages);
        t.blocks = fused ? t.tiles * t.splits : cg_min(t.tiles * t.splits, multiprocessors);
        t.partials = t.splits > 1 || product->needs_partials;
        if (t.splits != before && (waves == least_waves || !fused))
            try_tiling(self, product, t);
        if (t.tiles * t.splits * WIDTH_STEP > waves * multiprocessors * (WIDTH_STEP - 1))
            break; /* it fills the card */
    }
}

/* A stored box must not reach into the next tile, nor a loaded one into the next batch. */
static void try_widths(search *self, const cg_gemm_product *product, int64_t consumers, int64_t subtiles,
                       int64_t turns) {
    const bool fused = cg_problem_fuses_x(product->problem);
    const int64_t rows = padded(product, product->rows), columns = padded(product, product->columns),
                  line = cg_gemm_line(product);
    const bool crowded = consumers > 2 && cg_problem_late_steps(product->problem);
    const int64_t widest =
        cg_min((crowded ? MOST_LATE_COLUMNS : MOST_THREAD_COLUMNS) / subtiles,
               fused ? MOST_FUSED_WIDTH : (consumers > 2 ? MOST_WIDTH_OF_THREE : MOST_THREAD_COLUMNS));
    const int64_t out_line = GEMM_LINE_BYTES / cg_dtype_bytes(product->d.tensor.dtype),
                  least = cg_ceil_div(columns, widest);
    cg_gemm_tiling t = {
        .swapped = product->swapped, .consumers = consumers, .subtiles = subtiles, .turns = turns};
    if ((fused && rows > cg_gemm_tile_rows(&t)) ||
        (cg_gemm_tile_rows(&t) > GEMM_SUBTILE_ROWS && 2 * rows <= cg_gemm_tile_rows(&t)))
        return;
    for (int64_t count = least, tried = 0;
         tried < MORE_COLUMN_TILES && (tried == 0 || t.width > GEMM_SUBTILE_ROWS);
         count += 1 + count / WIDTH_STEP) {
        const int64_t step =
            product->columns.batches > 1 ? line : (count > 1 ? NARROW_OUT_COLUMNS : WIDTH_STEP);
        const int64_t width = cg_round_up(cg_ceil_div(columns, count), step);
        if (width == t.width || width > widest)
            continue;
        tried++;
        t.width = width;
        t.out_columns = width % out_line == 0 || (columns <= width && width > NARROW_OUT_COLUMNS)
                            ? out_line
                            : NARROW_OUT_COLUMNS;
        const bool pairs =
            cg_gemm_gpu(product)->has_wgmma && rows > cg_gemm_tile_rows(&t) && width >= LEAST_PAIRED_WIDTH;
        for (int paired = 0; paired <= pairs; paired++) {
            t.paired = paired;
            count_tiles(product, &t);
            (product->problem->op == CG_OP_WEIGHT ? try_weight : try_image)(self, product, t);
        }
    }
}

static void try_kernels(search *self, const cg_gemm_product *product) {
    const bool weight = product->problem->op == CG_OP_WEIGHT,
               edited = cg_gemm_is_edited(product); /* takes registers */
    if (padded(product, product->rows) <= GEMM_SUBTILE_ROWS)
        try_widths(self, product, 1, 1, 1);
    for (int64_t subtiles = 1; subtiles <= (weight && product->a.transposed && !edited ? 4 : 2); subtiles++) {
        try_widths(self, product, 2, subtiles, 1);
        /* Without wgmma, registers cannot move, and one warpgroup would leave the tensor cores idle. */
        if (!cg_gemm_gpu(product)->has_wgmma)
            continue;
        const bool fits_box = subtiles <= (product->a.transposed ? 2 : 1); /* of 256 lines */
        if (fits_box && !edited && !cg_problem_fuses_x(product->problem))
            try_widths(self, product, 3, subtiles, 1);
        if (!weight)
            try_widths(self, product, 2, subtiles, 2);
    }
}

/* The kernel of `tiling`, with the tiles and splits of the real product. */
static bool resize(const cg_gemm_product *product, size_t limit, cg_gemm_tiling *tiling) {
    search self = {.limit = limit, .wanted = 1};
    count_tiles(product, tiling);
    const bool weight = product->problem->op == CG_OP_WEIGHT;
    if (weight || tiling->partials)
        (weight ? try_weight : try_split_image)(&self, product, *tiling);
    if (!weight && self.count == 0 && !product->needs_partials)
        try_tiling(&self, product, with_blocks(product, *tiling, tiling->resident_stages > 0));
    *tiling = self.best[0];
    return self.count > 0;
}

bool cg_gemm_tiling_search(const cg_problem *problem, size_t limit, int variant, cg_gemm_tiling *tiling) {
    search self;
    self.limit = limit;
    self.count = 0;
    self.wanted = MOST_VARIANTS;
    cg_gemm_product products[2];
    bool rounded = false;
    for (int swapped = 0; swapped <= (problem->op == CG_OP_WEIGHT); swapped++) {
        if (!cg_gemm_product_of(problem, swapped, NULL, &products[swapped]))
            continue;
        cg_problem nominal_problem;
        cg_gemm_product nominal = products[swapped];
        rounded = cg_gemm_make_nominal(&nominal, &nominal_problem);
        try_kernels(&self, &nominal);
    }
    for (int fitting = 1; fitting >= 0; fitting--)
        for (int i = 0; i < self.count; i++) {
            *tiling = self.best[i];
            if ((!rounded || resize(&products[tiling->swapped], limit, tiling)) &&
                (tiling->workspace <= limit) == fitting && variant-- == 0)
                return true;
        }
    return false;
}
