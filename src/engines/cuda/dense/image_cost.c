/* The forecast of a dense-image tiling, and the number of blocks that it favours. */
#include "base/integer.h"
#include "engines/cuda/dense/image_tiling.h"
#include "engines/cuda/dense/search.h"
#include "engines/cuda/device/epilogue.h"
#include "nvidia/fitted.h"

#include <math.h>

/* Cycles of shared memory for a warpgroup to gather one A. */
static double gather_cycles(const cg_image_tiling *t, const cg_image_layer *layer) {
    const bool half = cg_dtype_bytes(layer->in->view.dtype) == 2;
    if (t->thin)
        return half ? 40 : 26;
    if (t->x.channels_last)
        return layer->columns.down % 2 == 0 ? 32 : 16;
    return (t->column_products > 1 ? 18.0 : 16.0) * (layer->columns.down > 1 ? 1.5 : 1);
}

/* Those of a tile, in which a thread has so many sums. Few warps share a scheduler, so more take no longer.
 */
static double late_cycles(const cg_image_tiling *t, const cg_image_layer *layer, double sums) {
    CG_FITTED(STATISTICS_CYCLES, 24);
    CG_FITTED(GRADIENT_SUM_CYCLES, 76);
    CG_FITTED(SUMMED_CHANNEL_CYCLES, 16);
    CG_FITTED(CURVED_ACTIVATION_CYCLES, 60);
    CG_FITTED(ELEMENTWISE_CYCLES, 20);
    const cg_late_steps *late = &layer->problem->epilogue.late;
    const bool gradient = late->sums == CG_EPILOGUE_GRADIENT_SUMS;
    const double summing =
        gradient ? GRADIENT_SUM_CYCLES + (late->activation > CG_LEAKY_RELU) * CURVED_ACTIVATION_CYCLES
                 : (late->sums != 0) * STATISTICS_CYCLES;
    return sums * (summing + ELEMENTWISE_CYCLES * (cg_late_reads(late) - gradient)) +
           (late->sums != 0) * SUMMED_CHANNEL_CYCLES * t->tile_k;
}

/* For one tile of pixels. */
static double tile_cycles(cg_image_tiling *t, const cg_image_layer *layer, double stages,
                          cg_stage_work *work) {
    CG_FITTED(STORE_CYCLES, 8);
    CG_FITTED(SUM_CYCLES, 1);
    CG_FITTED(TILE_CYCLES, 620);
    CG_FITTED(STACKED_TILE_CYCLES, 300);
    CG_FITTED(STORE_SHARE_IN_TURNS, 0.7); /* of a stacked tile of one stage; the others gain little */
    CG_FITTED(WEIGHT_COPY_INSTRUCTIONS, 3);
    CG_FITTED(BULK_SHARE, 0.3); /* what a byte weighs that the copy engine brings */
    const double tiles = t->warp_rows * t->warp_segments, consumers = t->ring.consumers;
    const int64_t reached_rows =
        ((int64_t)(t->warp_rows - 1) * layer->rows.down * t->row_step + layer->rows.span) / t->x.row_step + 1;
    const double box_rows = (double)cg_min((int64_t)t->warp_rows * t->row_products, reached_rows);
    const double gathers = t->steps * t->warp_segments * box_rows * t->column_products;
    *work = (cg_stage_work){.products = consumers * tiles * t->steps * t->row_products * t->column_products *
                                        cg_tf32x3_of(layer->problem).products,
                            .width = t->width,
                            .a_cycles = consumers * gathers * gather_cycles(t, layer),
                            .b_uses = 1,
                            .batches = gathers / cg_image_tiling_batch(t),
                            .edited = cg_operand_changes_values(layer->in),
                            .load = cg_box_share_out(&t->x.box, layer->in, t->ring.producers * CG_WARPGROUP)};
    if (!t->resident) {
        const bool bulk = layer->gpu->has_wgmma;
        const double copies = (double)t->weight_bytes / (CG_WIDEST_COPY * CG_WARPGROUP * t->ring.producers);
        work->load.bytes += t->weight_bytes * (bulk ? BULK_SHARE : 1);
        work->load.instructions += bulk ? 0 : WEIGHT_COPY_INSTRUCTIONS * copies;
    }
    const cg_stage_cycles stage = cg_ring_cycles(&t->ring, layer->gpu, work);
    const double sums = tiles * (double)(layer->rows.up * layer->columns.up) * t->tile_k / 2;
    const double stored = sums * fmin(1, (double)(t->bundle_groups * layer->group_out) / t->tile_k);
    const double store =
        fmax(consumers, 2) * (stored / t->out_vector * 4 * STORE_CYCLES + sums * t->planes * SUM_CYCLES) +
        TILE_CYCLES + (t->planes > 1) * STACKED_TILE_CYCLES + late_cycles(t, layer, sums);
    const double slices = /* as so many stages */
        cg_late_reads(&layer->problem->epilogue.late) * sums * consumers * CG_WARPGROUP *
        (double)cg_dtype_bytes(layer->out->dtype) / work->load.bytes;
    const double unhidden = t->in_turns && t->planes > 1 && stages <= 1 ? STORE_SHARE_IN_TURNS : 1;
    return cg_overlapped(stages * stage.consume + unhidden * store, (stages + slices) * stage.produce);
}

/* Where results are stored element by element, memory fetches the sectors that a warp writes in part. Where a
 * row of them is cut between two blocks, the parts may not even meet in the cache. */
static double single_store_bytes(const cg_image_tiling *t, const cg_image_layer *layer) {
    CG_FITTED(SINGLE_STORES, 2.0);
    CG_FITTED(CUT_BYTES, 64);
    const cg_view *out = layer->out;
    if (layer->out_channels_last)
        return SINGLE_STORES * (double)cg_view_bytes(out);
    const double cuts = (double)(t->column_tiles - 1) * (double)cg_view_count(out) / (double)out->shape[CG_W];
    return SINGLE_STORES * (double)cg_view_bytes(out) / t->warp_segments + CUT_BYTES * cuts;
}

/* A line of the cache that is read in several chunks costs more than one read at once. */
static double memory_bytes(const cg_image_tiling *t, const cg_image_layer *layer) {
    enum { LINE_BYTES = 128 };
    CG_FITTED(WHOLE_LINES, 0.96);
    CG_FITTED(SPLIT_LINES, 1.21);
    CG_FITTED(SCATTERED_RUNS, 0.8); /* of a strided gradient whose blocks have short runs of each pixel */
    const bool scattered = layer->out_channels_last && layer->columns.up > 1 && t->bundles > 1 &&
                           t->tile_k * cg_dtype_bytes(layer->out->dtype) < LINE_BYTES;
    const bool split = t->x.channels_last && t->chunks > 1 &&
                       t->chunk_channels * cg_dtype_bytes(layer->in->view.dtype) < LINE_BYTES;
    CG_FITTED(CUT_LINES, 2); /* of a run's result, whose other parts are written at other times */
    const double row_bytes = (double)(t->tile_w * cg_dtype_bytes(layer->out->dtype));
    const double cuts = t->planes > 1 && !layer->out_channels_last && t->column_tiles > 1
                            ? fmax(LINE_BYTES / row_bytes - 1, 0)
                            : 0;
    return (split ? SPLIT_LINES : WHOLE_LINES) * cg_problem_bytes(layer->problem) +
           (scattered * SCATTERED_RUNS + cuts * CUT_LINES + cg_late_reads(&layer->problem->epilogue.late)) *
               (double)cg_view_bytes(layer->out) +
           (t->out_vector == 1 ? single_store_bytes(t, layer) : 0);
}

/* Of the pairs of a result's plane and a depth tap, those that meet a plane of the operand. */
static double share_of_depth_taps(const cg_image_tiling *t, const cg_image_layer *layer) {
    const cg_problem *problem = layer->problem;
    const int64_t taps = problem->w.shape[CG_D], stride = problem->stride[0];
    if (t->thin || t->planes > 1)
        return 1;
    int64_t pairs = 0;
    for (int64_t tap = 0; tap < taps; tap++) {
        const int64_t first = tap * problem->dilation[0] - problem->pad[0]; /* in x, for y's first plane */
        const int64_t begin = cg_max(cg_ceil_div(-first, stride), 0);
        const int64_t end =
            cg_min(cg_ceil_div(problem->x.view.shape[CG_D] - first, stride), problem->y.view.shape[CG_D]);
        pairs += cg_max(end - begin, 0);
    }
    return (double)pairs / ((double)taps * (double)layer->out->shape[CG_D]);
}

static double runs_of(const cg_image_tiling *t, const cg_image_layer *layer, int64_t run_planes) {
    const int64_t *shape = layer->out->shape;
    return (double)(shape[CG_N] * cg_ceil_div(shape[CG_D], run_planes)) * (double)t->row_tiles *
           (double)t->column_tiles;
}

/* The length of a run that leaves the busiest of so many blocks the fewest tiles. */
static int64_t choose_run_planes(const cg_image_tiling *t, const cg_image_layer *layer, double blocks) {
    enum { MOST_RUNS = 16 };
    int64_t best = 1;
    double fewest = INFINITY;
    for (int runs = 1; t->planes > 1 && runs <= MOST_RUNS; runs++) {
        const int64_t planes = cg_ceil_div(layer->out->shape[CG_D], runs);
        const double tiles = ceil(runs_of(t, layer, planes) / blocks) * (double)(planes + t->planes - 1);
        best = tiles < fewest ? planes : best;
        fewest = fmin(tiles, fewest);
    }
    return best;
}

/* Each warp leaves one, which is written and then read. */
static void count_parts(cg_image_tiling *t, const cg_image_layer *layer) {
    CG_FITTED(FACTORS_SECONDS, 4e-6); /* to read a norm's vectors, each time that a block starts its sums */
    const cg_late_steps *late = &layer->problem->epilogue.late;
    const int64_t sample_runs =
        cg_ceil_div(layer->out->shape[CG_D], t->run_planes) * t->row_tiles * t->column_tiles;
    t->parts =
        !late->sums ? 0 : (late->group ? cg_min(t->splits, sample_runs) : t->splits) * 4 * t->ring.consumers;
    const double starts =
        late->group ? (double)layer->out->shape[CG_N] * fmin((double)sample_runs / (double)t->splits, 1) : 1;
    t->seconds += cg_late_seconds(late) +
                  (late->sums == CG_EPILOGUE_GRADIENT_SUMS) * starts * FACTORS_SECONDS +
                  2 * (double)cg_late_sums_bytes(layer->problem, t->parts) / layer->gpu->bytes_per_second;
}

bool cg_image_tiling_share(cg_image_tiling *t, const cg_image_layer *layer) {
    CG_FITTED(PACKED_BYTES, 4); /* the traffic that a byte of packed weights is worth */
    t->row_tiles = cg_ceil_div(layer->rows.positions, (int64_t)t->tile_h * t->row_step) * t->row_step;
    t->column_tiles = cg_ceil_div(layer->columns.positions, t->tile_w);
    const double pixel_tiles = (double)(layer->out->shape[CG_N] * layer->out->shape[CG_D]) *
                               (double)t->row_tiles * (double)t->column_tiles;
    const double weight_tiles = (double)t->bundles * (double)t->channel_tiles;
    const double tile_stages = (double)cg_image_tiling_stages(t, layer);
    const double packed = weight_tiles * tile_stages * t->weight_bytes;
    if (pixel_tiles > INT32_MAX / 2.0 || packed > INT32_MAX)
        return false;
    t->packed_bytes = t->packs ? 0 : (size_t)packed;

    cg_stage_work work;
    const int64_t channels =
        cg_expected_channels(&layer->in->selections[CG_C], t->bundle_groups * layer->group_in);
    const double stages = tile_stages * (double)cg_ceil_div(channels, t->chunk_channels) / (double)t->chunks *
                          share_of_depth_taps(t, layer);
    const double tile = tile_cycles(t, layer, stages, &work), cards = layer->gpu->multiprocessors;
    t->seconds = INFINITY;
    /* More than one wave of blocks pays only where a single one would leave multiprocessors idle. */
    for (int waves = 1; waves <= 3; waves++) {
        const double blocks = fmax(floor(waves * cards / weight_tiles), 1);
        const int64_t run_planes = choose_run_planes(t, layer, blocks);
        const double runs = runs_of(t, layer, run_planes), splits = fmin(blocks, runs);
        const double seconds =
            cg_ring_seconds(layer->gpu, ceil(splits * weight_tiles / cards),
                            ceil(runs / splits) * (double)(run_planes + t->planes - 1) * tile,
                            work.load.bytes + t->ring.resident_bytes, memory_bytes(t, layer)) +
            PACKED_BYTES * packed / layer->gpu->bytes_per_second;
        if (seconds < 0.9 * t->seconds) {
            t->seconds = seconds;
            t->splits = (int64_t)splits;
            t->run_planes = run_planes;
        }
    }
    count_parts(t, layer);
    return true;
}
