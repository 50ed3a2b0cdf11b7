/* What follows from a tiling's choices: products, the layout of a stage, blocks and a forecast. */
#include "cuda/dense/image_tiling.h"

#include "core/integer.h"
#include "cuda/dense/search.h"

#include <math.h>

/* A stage's products are unrolled, so this bounds the code. */
enum { MOST_PRODUCTS = 160 };

/* What a consumer needs beside its sums, its two batches of A and THIN's offsets. */
enum { CONSUMER_REGISTERS = 40 };

static cg_image_axis axis_of(const cg_problem *problem, int spatial, const cg_view *out) {
    const int64_t stride = problem->stride[spatial], pad = problem->pad[spatial];
    const int64_t last_tap = cg_problem_reach(problem, spatial) - 1, extent = out->shape[CG_D + spatial];
    if (problem->op == CG_OP_FORWARD)
        return (cg_image_axis){
            .up = 1, .down = stride, .span = last_tap, .origin = -pad, .positions = extent};
    const int64_t origin = cg_ceil_div(pad - last_tap, stride);
    return (cg_image_axis){.up = stride,
                           .down = 1,
                           .span = cg_ceil_div(pad, stride) - origin,
                           .origin = origin,
                           .pad_phase = pad - cg_floor_div(pad, stride) * stride,
                           .positions = cg_ceil_div(extent, stride)};
}

cg_image_layer cg_image_layer_of(const cg_problem *problem) {
    const bool backward = problem->op == CG_OP_DATA;
    const cg_operand *in = backward ? &problem->y : &problem->x;
    const cg_view *out = cg_problem_result(problem);
    return (cg_image_layer){.problem = problem,
                            .gpu = cg_gpu_get(problem->device.index),
                            .in = in,
                            .out = out,
                            .rows = axis_of(problem, 1, out),
                            .columns = axis_of(problem, 2, out),
                            .group_in = in->view.shape[CG_C] / problem->groups,
                            .group_out = out->shape[CG_C] / problem->groups,
                            .backward = backward,
                            .gathers = in->picks[CG_C].kind != CG_PICK_ALL,
                            .out_channels_last = cg_view_layout(out, CG_CHANNELS_FIRST) == CG_CHANNELS_LAST};
}

static int64_t products_along(const cg_image_tiling *t, const cg_image_axis *axis, int64_t taps) {
    if (t->thin)
        return 1;
    return t->folded && axis->up > 1 ? axis->span + 1 : taps;
}

static int batch_of(const cg_image_tiling *t) {
    if (t->thin)
        return 2;
    return t->column_products <= 4 ? t->column_products : 3;
}

bool cg_image_tiling_hold(cg_image_tiling *t, const cg_image_layer *layer) {
    const cg_view *w = &layer->problem->w;
    const int64_t element = cg_dtype_bytes(w->dtype), phases = layer->rows.up * layer->columns.up;
    const int64_t rows = products_along(t, &layer->rows, w->shape[CG_H]),
                  columns = products_along(t, &layer->columns, w->shape[CG_W] / t->tap_parts);
    const int64_t steps =
        cg_ceil_div(t->chunk_channels * (t->thin ? cg_view_pixels(w) : 1) * element, CG_STEP_BYTES);
    const int64_t tiles = (int64_t)t->warp_rows * t->warp_segments,
                  width = (t->folded ? phases : 1) * t->tile_k;
    const cg_split split = cg_split_of(layer->problem);
    const double products = (double)steps * (double)rows * (double)columns;
    if (products * (double)tiles > MOST_PRODUCTS || phases > CG_WIDEST_PRODUCT ||
        (split.parts > 1 && steps > 1 && !t->thin && products * split.products > CG_MOST_SPLIT_PRODUCTS))
        return false;
    t->width = (int)width;
    t->steps = (int)steps;
    t->row_products = (int)rows;
    t->column_products = (int)columns;
    t->weight_bytes = (int)(steps * rows * columns * width * CG_STEP_BYTES * split.parts);
    const int64_t offsets = t->thin ? steps * 8 / element : 0;
    const int64_t held = split.parts * (tiles * phases * t->tile_k / 2 + (int64_t)8 * batch_of(t));
    return cg_ring_assign_registers(&t->ring, layer->gpu, held + offsets + CONSUMER_REGISTERS, width);
}

static int64_t lay_out_box(cg_image_tiling *t, const cg_image_layer *layer) {
    const cg_problem *problem = layer->problem;
    const cg_view *in = &layer->in->view;
    const bool spread = problem->w.shape[CG_H] > 1, half = cg_dtype_bytes(in->dtype) == 2;
    t->row_step = problem->stride[1] == 1 && spread ? (int)problem->dilation[1] : 1;
    const int64_t row_stride = layer->rows.down * t->row_step;
    const int64_t tap_stride = layer->rows.up > 1 ? 1 : problem->dilation[1];

    cg_box *box = &t->x.box;
    *box = (cg_box){.channels = t->chunk_channels, .gathers = layer->gathers, .pads_channels = true};
    box->along_channels = cg_view_layout(in, CG_CHANNELS_FIRST) == CG_CHANNELS_LAST;
    box->planes = t->thin ? (int)problem->w.shape[CG_D] : 1;
    t->x.channels_last = box->along_channels && !t->thin;
    const int64_t part_reach =
        t->tap_parts > 1 ? problem->w.shape[CG_W] / t->tap_parts * problem->dilation[2] : 0;
    const int64_t span = layer->columns.span - (t->tap_parts - 1) * part_reach;
    box->vector = cg_box_vector(box, in, t->x.channels_last,
                                t->x.channels_last ? t->bundle_groups * layer->group_in : part_reach);
    if (cg_is_sequence(problem) && !box->along_channels)
        box->vector = cg_sequence_vector(box->vector, in->dtype);
    cg_box_try_realigning(box, layer->in);
    t->x.row_step = (int)cg_gcd(row_stride, spread ? tap_stride : 0);
    return cg_gathered_box_lay_out(&t->x, in->dtype,
                                   ((t->tile_h - 1) * row_stride + layer->rows.span) / t->x.row_step + 1,
                                   layer->columns.origin, (t->tile_w - 1) * layer->columns.down + span + 1,
                                   half || t->x.channels_last ? 16 : 32);
}

static void choose_stores(cg_image_tiling *t, const cg_image_layer *layer) {
    const int widest = CG_WIDEST_COPY / (int)cg_dtype_bytes(layer->out->dtype);
    t->run_blocks = layer->out_channels_last ? (int)cg_gcd(t->tile_k / 8, widest / 2) : 1;
    const int64_t run = layer->out_channels_last
                            ? cg_gcd((int64_t)2 * t->run_blocks, t->bundle_groups * layer->group_out)
                            : 2 * layer->columns.up;
    t->out_vector = (int)cg_gcd(run, cg_tile_vector(layer->out, layer->out_channels_last ? CG_C : CG_W));
}

/* Cycles of shared memory for a warpgroup to gather one A. */
static double gather_cycles(const cg_image_tiling *t, const cg_image_layer *layer) {
    const bool half = cg_dtype_bytes(layer->in->view.dtype) == 2;
    if (t->thin)
        return half ? 40 : 26;
    if (t->x.channels_last)
        return layer->columns.down % 2 == 0 ? 32 : 16;
    return (t->column_products > 1 ? 18.0 : 16.0) * (layer->columns.down > 1 ? 1.5 : 1);
}

/* For one tile of pixels. */
static double tile_cycles(cg_image_tiling *t, const cg_image_layer *layer, double stages,
                          cg_stage_work *work) {
    static const double STORE_CYCLES = 8, SUM_CYCLES = 1, TILE_CYCLES = 620, WEIGHT_COPY_INSTRUCTIONS = 3;
    static const double BULK_SHARE = 0.3; /* what a byte weighs that the copy engine brings */
    const double tiles = t->warp_rows * t->warp_segments, consumers = t->ring.consumers;
    const int64_t reached_rows =
        ((int64_t)(t->warp_rows - 1) * layer->rows.down * t->row_step + layer->rows.span) / t->x.row_step + 1;
    const double box_rows = (double)cg_min((int64_t)t->warp_rows * t->row_products, reached_rows);
    const double gathers = t->steps * t->warp_segments * box_rows * t->column_products;
    *work = (cg_stage_work){.products = consumers * tiles * t->steps * t->row_products * t->column_products *
                                        cg_split_of(layer->problem).products,
                            .width = t->width,
                            .a_cycles = consumers * gathers * gather_cycles(t, layer),
                            .b_uses = 1,
                            .batches = gathers / batch_of(t),
                            .edited = cg_operand_has_terms(layer->in),
                            .load = cg_box_share_out(&t->x.box, layer->in, t->ring.producers * CG_WARPGROUP)};
    if (!t->resident) {
        const bool bulk = cg_has_wgmma(layer->gpu);
        const double copies = (double)t->weight_bytes / (CG_WIDEST_COPY * CG_WARPGROUP * t->ring.producers);
        work->load.bytes += t->weight_bytes * (bulk ? BULK_SHARE : 1);
        work->load.instructions += bulk ? 0 : WEIGHT_COPY_INSTRUCTIONS * copies;
    }
    const cg_stage_cycles stage = cg_ring_cycles(&t->ring, layer->gpu, work);
    const double sums = tiles * (double)(layer->rows.up * layer->columns.up) * t->tile_k / 2;
    const double stored = sums * fmin(1, (double)(t->bundle_groups * layer->group_out) / t->tile_k);
    const double store =
        fmax(consumers, 2) * (stored / t->out_vector * 4 * STORE_CYCLES + sums * SUM_CYCLES) + TILE_CYCLES;
    return cg_overlapped(stages * stage.consume + store, stages * stage.produce);
}

static int64_t stages_of_tile(const cg_image_tiling *t, const cg_image_layer *layer) {
    return (t->thin ? 1 : layer->problem->w.shape[CG_D]) * t->chunks * t->tap_parts;
}

/* Where results are stored element by element, memory fetches the sectors that a warp writes in part. Where a
 * row of them is cut between two blocks, the parts may not even meet in the cache. */
static double single_store_bytes(const cg_image_tiling *t, const cg_image_layer *layer) {
    static const double SINGLE_STORES = 2.0, CUT_BYTES = 64;
    const cg_view *out = layer->out;
    if (layer->out_channels_last)
        return SINGLE_STORES * (double)cg_view_bytes(out);
    const double cuts = (double)(t->column_tiles - 1) * (double)cg_view_count(out) / (double)out->shape[CG_W];
    return SINGLE_STORES * (double)cg_view_bytes(out) / t->warp_segments + CUT_BYTES * cuts;
}

/* A line of the cache that is read in several chunks costs more than one read at once. */
static double memory_bytes(const cg_image_tiling *t, const cg_image_layer *layer) {
    enum { LINE_BYTES = 128 };
    static const double WHOLE_LINES = 0.96, SPLIT_LINES = 1.21;
    const bool split = t->x.channels_last && t->chunks > 1 &&
                       t->chunk_channels * cg_dtype_bytes(layer->in->view.dtype) < LINE_BYTES;
    return (split ? SPLIT_LINES : WHOLE_LINES) * cg_problem_bytes(layer->problem) +
           (t->out_vector == 1 ? single_store_bytes(t, layer) : 0);
}

static bool share(cg_image_tiling *t, const cg_image_layer *layer) {
    static const double PACKED_BYTES = 5; /* the traffic that a byte of packed weights is worth */
    const cg_problem *problem = layer->problem;
    t->row_tiles = cg_ceil_div(layer->rows.positions, (int64_t)t->tile_h * t->row_step) * t->row_step;
    t->column_tiles = cg_ceil_div(layer->columns.positions, t->tile_w);
    const double pixel_tiles = (double)(layer->out->shape[CG_N] * layer->out->shape[CG_D]) *
                               (double)t->row_tiles * (double)t->column_tiles;
    const double weight_tiles = (double)t->bundles * (double)t->channel_tiles;
    const double tile_stages = (double)stages_of_tile(t, layer);
    const double packed = weight_tiles * tile_stages * t->weight_bytes;
    if (pixel_tiles > INT32_MAX / 2.0 || packed > INT32_MAX)
        return false;
    t->packed_bytes = (size_t)packed;

    cg_stage_work work;
    const int64_t channels =
        cg_expected_channels(&layer->in->picks[CG_C], t->bundle_groups * layer->group_in);
    const double stages = tile_stages * (double)cg_ceil_div(channels, t->chunk_channels) / (double)t->chunks /
                          (layer->backward ? (double)problem->stride[0] : 1);
    const double tile = tile_cycles(t, layer, stages, &work), cards = layer->gpu->multiprocessors;
    t->seconds = INFINITY;
    /* More than one wave of blocks pays only where a single one would leave multiprocessors idle. */
    for (int waves = 1; waves <= 3; waves++) {
        const double splits = fmax(fmin(floor(waves * cards / weight_tiles), pixel_tiles), 1);
        const double seconds =
            cg_ring_seconds(layer->gpu, ceil(splits * weight_tiles / cards),
                            ceil(pixel_tiles / splits) * tile, work.load.bytes + t->ring.resident_bytes,
                            memory_bytes(t, layer)) +
            PACKED_BYTES * packed / layer->gpu->bytes_per_second;
        if (seconds < 0.9 * t->seconds) {
            t->seconds = seconds;
            t->splits = (int64_t)splits;
        }
    }
    return true;
}

bool cg_image_tiling_lay_out(cg_image_tiling *t, const cg_image_layer *layer) {
    t->tile_h = t->ring.consumers * 4 / t->warps_w * t->warp_rows;
    t->tile_w = t->warps_w * t->warp_segments * CG_SEGMENT;
    t->bundles = cg_ceil_div(layer->problem->groups, t->bundle_groups);
    t->channel_tiles = cg_ceil_div(t->bundle_groups * layer->group_out, t->tile_k);
    t->chunks = cg_ceil_div(t->bundle_groups * layer->group_in, t->chunk_channels);
    choose_stores(t, layer);
    const int64_t box_bytes = lay_out_box(t, layer);
    const int64_t block_weights = stages_of_tile(t, layer) * t->weight_bytes;
    return cg_ring_assign_stages(&t->ring, layer->gpu, box_bytes + (t->resident ? 0 : t->weight_bytes),
                                 t->resident ? block_weights : 0) &&
           share(t, layer);
}
