/* What follows from a tiling's choices: its products, and the layout of a stage. */
#include "engines/cuda/dense/image_tiling.h"

#include "base/integer.h"
#include "engines/cuda/dense/image_args.h"
#include "engines/cuda/dense/search.h"

/* A stage's products are unrolled, so this bounds the code. */
enum { MOST_PRODUCTS = 160 };

/* What a consumer needs beside its sums, its two batches of A and THIN's offsets. */
enum { CONSUMER_REGISTERS = 40 };

cg_image_layer cg_image_layer_of(const cg_problem *problem) {
    const bool backward = problem->op == CG_OP_DATA;
    const cg_operand *in = backward ? &problem->y : &problem->x;
    const cg_view *out = cg_problem_result(problem);
    return (cg_image_layer){.problem = problem,
                            .gpu = cg_gpu_get(problem->device.index),
                            .in = in,
                            .out = out,
                            .rows = cg_tap_axis_of(problem, 1, backward),
                            .columns = cg_tap_axis_of(problem, 2, backward),
                            .group_in = in->view.shape[CG_C] / problem->groups,
                            .group_out = out->shape[CG_C] / problem->groups,
                            .backward = backward,
                            .gathers = in->selections[CG_C].kind != CG_SELECTION_ALL,
                            .out_channels_last = cg_view_layout(out, CG_CHANNELS_FIRST) == CG_CHANNELS_LAST};
}

static int64_t products_along(const cg_image_tiling *t, const cg_tap_axis *axis, int64_t taps) {
    if (t->thin)
        return 1;
    return t->folded && axis->up > 1 ? axis->span + 1 : taps;
}

/* What stays from tile to tile: a run's place, and a norm's sums. For the rest the late steps use the
 * registers of A. */
static int64_t further_registers(const cg_image_tiling *t, const cg_image_layer *layer) {
    enum { WARP = 32, FOR_STACKING = 16, FOR_SUMS = 11, FOR_EACH_CHANNEL = 5 };
    const int32_t sums = layer->problem->epilogue.late.sums;
    const int64_t stacking = t->planes > 1 ? FOR_STACKING : 0,
                  summing = sums ? FOR_SUMS + FOR_EACH_CHANNEL * cg_ceil_div(t->tile_k, WARP) : 0;
    /* A few spills between tiles cost less than a smaller tile, where they can hide behind products. */
    const bool may_spill =
        t->ring.consumers == 2 || (sums == CG_EPILOGUE_STATISTICS && layer->group_in > t->tile_k);
    return may_spill ? cg_max(stacking, summing) : stacking + summing;
}

bool cg_image_tiling_hold(cg_image_tiling *t, const cg_image_layer *layer) {
    const cg_view *w = &layer->problem->w;
    const int64_t element = cg_dtype_bytes(w->dtype), phases = layer->rows.up * layer->columns.up;
    const int64_t rows = products_along(t, &layer->rows, w->shape[CG_H]),
                  columns = products_along(t, &layer->columns, w->shape[CG_W] / t->tap_parts);
    const int64_t steps =
        cg_ceil_div(t->chunk_channels * (t->thin ? cg_view_pixels(w) : 1) * element, CG_STEP_BYTES);
    const int64_t tiles = (int64_t)t->warp_rows * t->warp_segments,
                  width = (t->folded ? phases : t->planes) * t->tile_k;
    const cg_tf32x3 split = cg_tf32x3_of(layer->problem);
    const double products = (double)steps * (double)rows * (double)columns;
    if (products * (double)tiles > MOST_PRODUCTS || phases > CG_WIDEST_PRODUCT ||
        (split.parts > 1 && steps > 1 && !t->thin && products * split.products > CG_MOST_TF32X3_PRODUCTS))
        return false;
    t->width = (int)width;
    t->steps = (int)steps;
    t->row_products = (int)rows;
    t->column_products = (int)columns;
    t->weight_bytes = (int)(steps * rows * columns * width * CG_STEP_BYTES * split.parts);
    const int64_t offsets = t->thin ? steps * 8 / element : 0;
    const int64_t held =
        split.parts * (tiles * phases * t->planes * t->tile_k / 2 + (int64_t)8 * cg_image_tiling_batch(t));
    return cg_ring_assign_registers(&t->ring, layer->gpu,
                                    held + offsets + further_registers(t, layer) + CONSUMER_REGISTERS, width);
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
    if (cg_problem_is_sequence(problem) && !box->along_channels)
        box->vector = cg_sequence_vector(box->vector, in->dtype);
    cg_box_try_realigning(box, layer->in);
    t->x.row_step = (int)cg_gcd(row_stride, spread ? tap_stride : 0);
    return cg_gathered_box_lay_out(&t->x, in->dtype,
                                   ((t->tile_h - 1) * row_stride + layer->rows.span) / t->x.row_step + 1,
                                   layer->columns.origin, (t->tile_w - 1) * layer->columns.down + span + 1,
                                   half || t->x.channels_last ? 16 : 32);
}

/* Such as an image's three. The pixels of a row's phases are then stored in pairs of elements. */
static bool has_narrow_pixels(const cg_image_tiling *t, const cg_image_layer *layer) {
    enum { CHANNELS = 3, MOST_ELEMENTS = 1 << 30 };
    cg_view rows = *layer->out;
    if (cg_problem_late_steps(layer->problem) || !t->folded || layer->columns.up % 2 != 0 ||
        layer->problem->groups > 1 || t->tile_k != 8 || rows.shape[CG_C] != CHANNELS ||
        rows.strides[CG_C] != 1 || rows.strides[CG_W] != CHANNELS)
        return false;
    rows.shape[CG_W] *= CHANNELS;
    rows.strides[CG_W] = 1;
    rows.strides[CG_C] = 0;
    return rows.shape[CG_W] < MOST_ELEMENTS && cg_tile_vector(&rows, CG_W) > 1;
}

static void choose_stores(cg_image_tiling *t, const cg_image_layer *layer) {
    const int widest = CG_WIDEST_COPY / (int)cg_dtype_bytes(layer->out->dtype);
    t->run_blocks = layer->out_channels_last ? (int)cg_gcd(t->tile_k / 8, widest / 2) : 1;
    const int64_t run = layer->out_channels_last
                            ? cg_gcd((int64_t)2 * t->run_blocks, t->bundle_groups * layer->group_out)
                            : 2 * layer->columns.up;
    t->out_vector = (int)cg_gcd(run, cg_tile_vector(layer->out, layer->out_channels_last ? CG_C : CG_W));
    t->pixel_channels = has_narrow_pixels(t, layer) ? (int)layer->group_out : 0;
    if (t->pixel_channels)
        t->out_vector = 2;
}

/* The images of the late steps may have strides of their own, as parts of a concatenation do. False if they
 * cannot be copied in words along the result's contiguous axis. */
static bool choose_slice_vector(cg_image_tiling *t, const cg_image_layer *layer) {
    const int axis = layer->out_channels_last ? CG_C : CG_W;
    const int64_t element = cg_dtype_bytes(layer->out->dtype);
    t->slice_vector = layer->out_channels_last ? t->out_vector : (int)(CG_WIDEST_COPY / element);
    const cg_view *images = layer->problem->epilogue.late.images;
    for (const cg_view *image = images; image < images + CG_LATE_IMAGES; image++) {
        if (image->dtype == CG_ABSENT)
            continue;
        t->slice_vector = (int)cg_min(t->slice_vector, cg_tile_vector(image, axis));
        if (t->slice_vector * element < (int64_t)sizeof(uint32_t) ||
            (image->strides[axis] != 1 && image->shape[axis] > 1))
            return false;
    }
    return true;
}

/* The largest slices that a stage of so many bytes holds, or else the smallest. Returns the stage's bytes. */
static int64_t choose_slices(cg_image_tiling *t, const cg_image_layer *layer, int64_t stage_bytes) {
    t->slice_channels = t->tile_k;
    if (!cg_late_reads(&layer->problem->epilogue.late))
        return stage_bytes;
    const int64_t channel_bytes =
        t->tile_h * layer->rows.up * t->tile_w * layer->columns.up * cg_dtype_bytes(layer->out->dtype) +
        (layer->out_channels_last ? 0 : DENSE_IMAGE_SLICE_GAP);
    const int least = 8 * t->run_blocks;
    while (t->slice_channels > least &&
           (t->tile_k % t->slice_channels || t->slice_channels * channel_bytes > stage_bytes))
        t->slice_channels -= least;
    return cg_max(stage_bytes, t->slice_channels * channel_bytes);
}

/* A thread that packs more takes longer than a launch. */
enum { MOST_PACKED_VECTORS = 4 };

bool cg_image_tiling_lay_out(cg_image_tiling *t, const cg_image_layer *layer) {
    t->tile_h = t->ring.consumers * 4 / t->warps_w * t->warp_rows;
    t->tile_w = t->warps_w * t->warp_segments * CG_SEGMENT;
    t->bundles = cg_ceil_div(layer->problem->groups, t->bundle_groups);
    t->channel_tiles = cg_ceil_div(t->bundle_groups * layer->group_out, t->tile_k);
    t->chunks = cg_ceil_div(t->bundle_groups * layer->group_in, t->chunk_channels);
    choose_stores(t, layer);
    const int64_t box_bytes = lay_out_box(t, layer);
    const int64_t block_weights = cg_image_tiling_stages(t, layer) * t->weight_bytes;
    t->packs = t->resident && block_weights <= (int64_t)MOST_PACKED_VECTORS * CG_WIDEST_COPY *
                                                   t->ring.consumers * CG_WARPGROUP;
    /* Three consumers have narrow products, with which one alone cannot keep the tensor cores busy. */
    t->in_turns = t->ring.consumers == 2 && !t->thin && layer->gpu->has_wgmma;
    const int64_t resident_bytes = (t->resident ? block_weights : 0) + (t->in_turns ? CG_TURN_BYTES : 0);
    const int64_t stage_bytes = choose_slices(t, layer, box_bytes + (t->resident ? 0 : t->weight_bytes));
    return choose_slice_vector(t, layer) &&
           cg_ring_assign_stages(&t->ring, layer->gpu, stage_bytes, resident_bytes) &&
           cg_image_tiling_share(t, layer);
}
