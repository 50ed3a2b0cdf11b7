/* A forecast is the longest of three times, and a share of the others: the busiest block's, the L2 cache's
 * and the memory's. */
#include <math.h>

#include "engines/cuda/device/epilogue.h"
#include "engines/cuda/device/index.h"
#include "engines/cuda/device/tile_load.h"
#include "engines/cuda/gemm/tiling.h"
#include "nvidia/fitted.h"
#include "tensor/backend.h"

CG_FITTED(START_SECONDS, 7.42e-06);
CG_FITTED(LEAST_STAGE_CYCLES, 226);
CG_FITTED(RING_CYCLES, 2.17e+03); /* from one load of a stage to the next, if only A is loaded */
CG_FITTED(ITEM_CYCLES, 600);
CG_FITTED(BUFFER_CYCLES, 39.6); /* for each one that a consumer fills */
CG_FITTED(STORED_LINE_CYCLES, 3.49);
CG_FITTED(RAGGED_STORE_CYCLES, 0.482);
CG_FITTED(MOVED_LINE_CYCLES, 0.713);
CG_FITTED(LOADED_LINE_CYCLES, 1.61);
CG_FITTED(RAGGED_LINE_CYCLES, 1.78);   /* more, where lines are not the cache's */
CG_FITTED(GATHERED_LINE_CYCLES, 0.36); /* more, for im2col */
CG_FITTED(MULTIPLY_WEIGHT, 0.87);
CG_FITTED(THROUGH_REGISTERS_WEIGHT, 1.11); /* for an A that is edited, or float32 and transposed */
CG_FITTED(EDITED_SUBTILE_CYCLES, 80);
CG_FITTED(MAPPED_SUBTILE_CYCLES, 200);
CG_FITTED(MAPPED_STAGE_CYCLES, 200); /* whose products overlap nothing */
CG_FITTED(TURN_WEIGHT, 1.18);
CG_FITTED(SHORT_RING_WEIGHT, 1.04);
CG_FITTED(PAIRED_WEIGHT, 1.1);       /* each block waits for the other */
CG_FITTED(RAGGED_TILE_WEIGHT, 1.03); /* where neighbouring tiles share lines */
CG_FITTED(SWAPPED_WEIGHT, 0.949);
CG_FITTED(PAIRED_LINE_SHARE, 0.511);
CG_FITTED(PAIR_SECONDS, 1.34e-06);
CG_FITTED(SPREAD_LINE_CYCLES, 4.19); /* for each line of x */

/* With mma.sync. Each warp reads all of B, and a stage cannot be filled sooner than memory answers. */
CG_FITTED(WARP_MULTIPLY_WEIGHT, 1.02);
CG_FITTED(WARP_LINE_CYCLES, 0.743);
CG_FITTED(COPIED_LINE_CYCLES, 2.82);
CG_FITTED(THREAD_STORE_WEIGHT, 1.07);
CG_FITTED(LATENCY_CYCLES, 1.51e+03);

CG_FITTED(READ_WEIGHT, 1.09);
CG_FITTED(WRITE_WEIGHT, 0.95);
CG_FITTED(CACHE_OVER_MEMORY, 6);

/* What a consumer's late steps take for each line of D: to sum it, and for each image that they read. */
CG_FITTED(SUMMED_LINE_CYCLES, 3);
CG_FITTED(LATE_IMAGE_CYCLES, 3);
CG_FITTED(SAMPLE_CYCLES, 1500); /* to leave a sample's sums */

CG_FITTED(SUM_SECONDS, 1.58e-06);
CG_FITTED(PARTIAL_WEIGHT, 1.58);
CG_FITTED(SCATTERED_WEIGHT_BYTES, 35.8); /* where neighbouring sums lie apart in the result */
CG_FITTED(SCATTERED_PIXEL_BYTES, 10);

enum { SHORT_RING = 3 }; /* stages */

/* The power of the norm that stands for the longest of the times. */
static const double OVERLAP = 4;

static double longest_of(double one, double other, double third) {
    return pow(pow(one, OVERLAP) + pow(other, OVERLAP) + pow(third, OVERLAP), 1 / OVERLAP);
}

/* For a stage of so many columns of one subtile. */
static double multiply_cycles(const cg_gemm_product *product, int64_t columns) {
    const cg_gpu *gpu = cg_gemm_gpu(product);
    const double flops = (double)(columns * GEMM_SUBTILE_ROWS * GEMM_LINE_BYTES);
    return flops * gpu->cycles_per_second * gpu->multiprocessors / gpu->own_tensor_peak;
}

static bool has_ragged_lines(const cg_gemm_product *product, const cg_gemm_matrix *matrix) {
    const cg_problem *problem = product->problem;
    const int64_t *strides = matrix->tensor.strides;
    const bool are_short = matrix->tensor.im2col && matrix->tensor.shape[0] < cg_gemm_line(product);
    return (strides[1] % cg_gemm_line(product)) || are_short ||
           (problem->groups > 1 && problem->w.shape[CG_C] % cg_gemm_line(product));
}

static double late_line_cycles(const cg_problem *problem) {
    const cg_late_steps *late = &problem->epilogue.late;
    return (late->sums ? SUMMED_LINE_CYCLES : 0) + LATE_IMAGE_CYCLES * cg_late_reads(late);
}

static double warp_stage_cycles(const cg_gemm_product *product, const cg_gemm_tiling *t) {
    enum { WARPS = 4 };
    const int64_t rows = cg_gemm_tile_rows(t);
    const double lines = (double)t->stage_bytes / GEMM_LINE_BYTES;
    const double multiplying =
        WARP_MULTIPLY_WEIGHT * multiply_cycles(product, rows / GEMM_SUBTILE_ROWS * t->width);
    const double moving = WARP_LINE_CYCLES * ((double)(rows + t->consumers * WARPS * t->width) + lines);
    return fmax(longest_of(multiplying, moving, COPIED_LINE_CYCLES * lines),
                LATENCY_CYCLES / (double)(t->stages - 1));
}

static double stage_cycles(const cg_gemm_product *product, const cg_gemm_tiling *t) {
    if (!cg_gemm_gpu(product)->has_wgmma)
        return warp_stage_cycles(product, t);
    const int64_t subtiles =
        cg_gemm_tile_rows(t) / GEMM_SUBTILE_ROWS * (cg_problem_fuses_x(product->problem) ? 2 : 1);
    const double lines = (double)t->stage_bytes / GEMM_LINE_BYTES;
    const bool through_registers =
        (product->a.transposed && product->a.tensor.dtype == CG_FLOAT32) || cg_gemm_is_edited(product);
    const bool ragged_a = has_ragged_lines(product, &product->a),
               ragged_b = has_ragged_lines(product, &product->b);
    const double at_peak = cg_gemm_gpu(product)->tensor_share / (t->swapped ? SWAPPED_WEIGHT : 1);
    const double weight = fmax(MULTIPLY_WEIGHT, at_peak);
    const double multiplying = weight * (through_registers ? THROUGH_REGISTERS_WEIGHT : 1) *
                               multiply_cycles(product, subtiles * t->width);
    const double moving = MOVED_LINE_CYCLES * ((double)(subtiles * (GEMM_SUBTILE_ROWS + t->width)) + lines);
    const int64_t gathered =
        product->a.tensor.im2col ? cg_gemm_tile_rows(t) : product->b.tensor.im2col * t->width;
    const double a_lines = (double)(cg_max(product->problem->prologue.images, 1) * cg_gemm_tile_rows(t)),
                 b_lines = (lines - a_lines) * (t->paired ? PAIRED_LINE_SHARE : 1);
    const double loading = LOADED_LINE_CYCLES * (a_lines + b_lines) +
                           RAGGED_LINE_CYCLES * (ragged_a * a_lines + ragged_b * b_lines) +
                           GATHERED_LINE_CYCLES * (double)gathered;
    const double late =
        cg_problem_fuses_x(product->problem) ? 2 * late_line_cycles(product->problem) * (double)t->width : 0;
    const bool only_a =
        t->resident_stages && product->problem->op != CG_OP_WEIGHT && !cg_gemm_images(product->problem);
    const double least = fmax(LEAST_STAGE_CYCLES + late, only_a * RING_CYCLES / (double)t->stages);
    return (t->paired ? PAIRED_WEIGHT : 1) * (t->stages <= SHORT_RING ? SHORT_RING_WEIGHT : 1) *
           fmax(fmax(multiplying, moving), fmax(loading, least));
}

static double stored_line_cycles(const cg_gemm_product *product, const cg_gemm_tiling *t) {
    const cg_problem *problem = product->problem;
    if (t->partials)
        return STORED_LINE_CYCLES;
    if (product->spread)
        return SPREAD_LINE_CYCLES * (double)cg_view_pixels(&problem->x.view) /
               (double)cg_view_pixels(&problem->y.view);
    return STORED_LINE_CYCLES * (cg_gemm_engine_stores(product) ? 1 : THREAD_STORE_WEIGHT) +
           has_ragged_lines(product, &product->d) * RAGGED_STORE_CYCLES + late_line_cycles(problem);
}

static double block_cycles(const cg_gemm_product *product, const cg_gemm_tiling *t) {
    const int64_t element = t->partials ? (int64_t)sizeof(float) : cg_dtype_bytes(product->d.tensor.dtype);
    const int64_t buffers = t->partials ? 0 : t->subtiles * cg_ceil_div(t->width, t->out_columns);
    const double samples = /* that an item ends */
        t->sample_tiles
            ? fmin((double)(t->turns * t->blocks) / (double)(cg_gemm_kinds(t) * t->sample_tiles), 1)
            : 0;
    const double storing = ITEM_CYCLES + SAMPLE_CYCLES * samples + BUFFER_CYCLES * (double)buffers +
                           stored_line_cycles(product, t) *
                               (double)(cg_gemm_tile_rows(t) * t->width * element) / GEMM_LINE_BYTES;
    const double subtiles = (double)cg_gemm_tile_rows(t) / GEMM_SUBTILE_ROWS;
    const double editing = product->problem->prologue.images
                               ? MAPPED_STAGE_CYCLES + MAPPED_SUBTILE_CYCLES * subtiles
                               : cg_gemm_is_edited(product) * EDITED_SUBTILE_CYCLES * subtiles;
    const double products = (double)t->split_stages * (stage_cycles(product, t) + editing);
    const double items = (double)cg_ceil_div(t->tiles * t->splits, t->blocks);
    if (t->turns == 1)
        return items * (products + storing);
    return products + storing + (items - 1) * fmax(TURN_WEIGHT * products, (products + storing) / 2);
}

static double bytes_of(const cg_gemm_product *product, cg_gemm_extent one, cg_gemm_extent other,
                       cg_dtype dtype) {
    return (double)(one.batches * one.length) * (double)(other.batches * other.length) *
           (double)(product->problem->groups * cg_dtype_bytes(dtype));
}

static double cache_bytes(const cg_gemm_product *product, const cg_gemm_tiling *t) {
    const cg_dtype dtype = product->a.tensor.dtype;
    const bool fused = cg_problem_fuses_x(product->problem);
    const double b_reads = t->resident_stages && !fused
                               ? (double)(t->blocks * t->row_tiles) / (double)t->tiles
                               : (double)(t->row_tiles + fused) / (1 + t->paired);
    return bytes_of(product, product->rows, product->terms, dtype) *
               (double)(t->column_tiles * cg_max(product->problem->prologue.images, 1)) +
           bytes_of(product, product->columns, product->terms, dtype) * b_reads +
           bytes_of(product, product->rows, product->columns, product->d.tensor.dtype);
}

/* Beside the one reading of the source. */
static double prologue_bytes(const cg_problem *problem) {
    return (READ_WEIGHT * (problem->prologue.images > 1) + WRITE_WEIGHT * cg_problem_writes_source(problem)) *
           (double)cg_view_bytes(cg_problem_source(problem));
}

/* A stride beyond the filter leaves some of x unread. The copy engine fetches whole lines, gaps and all. */
static double memory_bytes(const cg_problem *problem) {
    const double x = (double)cg_view_bytes(&problem->x.view);
    double read = 1 + cg_tile_has_gaps(&problem->x.view);
    for (int s = 0; s < CG_MAX_SPATIAL; s++)
        read *= fmin(1, (double)problem->w.shape[CG_D + s] / (double)problem->stride[s]);
    const double y = (double)cg_view_bytes(&problem->y.view), w = (double)cg_view_bytes(&problem->w);
    const double late = (double)cg_gemm_images(problem) * (double)cg_view_bytes(cg_problem_image(problem));
    if (problem->op == CG_OP_WEIGHT)
        return READ_WEIGHT * (x * read + y + w + late) + WRITE_WEIGHT * x * cg_problem_fuses_x(problem);
    const bool data = problem->op == CG_OP_DATA;
    return READ_WEIGHT * ((data ? y : x * read) + w + late) + WRITE_WEIGHT * (data ? x : y);
}

static double sum_bytes(const cg_problem *problem, const cg_gemm_tiling *t) {
    const cg_view *result = cg_problem_result(problem);
    const bool scattered = result->strides[t->swapped ? CG_N : CG_C] != 1;
    const double each = problem->op == CG_OP_WEIGHT ? SCATTERED_WEIGHT_BYTES : SCATTERED_PIXEL_BYTES;
    return PARTIAL_WEIGHT * (double)(t->workspace - t->partials_at) +
           scattered * each * (double)cg_view_count(result);
}

double cg_gemm_seconds(const cg_gemm_product *product, const cg_gemm_tiling *t) {
    const cg_problem *problem = product->problem;
    const cg_gpu *gpu = cg_gemm_gpu(product);
    const double block = block_cycles(product, t) / (gpu->tensor_share * gpu->cycles_per_second);
    const double cache = cache_bytes(product, t) / (CACHE_OVER_MEMORY * gpu->bytes_per_second),
                 memory = (memory_bytes(problem) + prologue_bytes(problem)) / gpu->bytes_per_second;
    const bool ragged_tile = t->column_tiles > 1 && t->width % cg_gemm_line(product);
    double seconds = START_SECONDS + t->paired * PAIR_SECONDS +
                     (ragged_tile ? RAGGED_TILE_WEIGHT : 1) * (t->swapped ? SWAPPED_WEIGHT : 1) *
                         longest_of(block, cache, memory);
    if (t->partials)
        seconds += SUM_SECONDS + sum_bytes(problem, t) / gpu->bytes_per_second;
    seconds += cg_late_seconds(&problem->epilogue.late);
    if (product->repacked.dtype != CG_ABSENT)
        seconds += cg_cuda_backend.copy_seconds(&(cg_queue){problem->device},
                                                2 * (double)(t->partials_at - t->repacked_at));
    return seconds;
}
