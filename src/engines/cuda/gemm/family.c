/* The family "gemm": pointwise and wide dense layers as matrix products. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "engines/cuda/device/edit.h"
#include "engines/cuda/device/epilogue.h"
#include "engines/cuda/device/index.h"
#include "engines/cuda/families.h"
#include "engines/cuda/gemm/tiling.h"
#include "engines/cuda/jit/kernel.h"

enum { WARPGROUP = 128, STAGE_BARRIER_BYTES = 16 };

/* A thread's, by the count of consumers. One needs no change. The third of backward.cu takes the rest. */
static const struct {
    int producer, consumer, fused_producer, fused_consumer;
} registers[] = {[2] = {56, 224, 56, 224}, [3] = {32, 160, 40, 168}};

/* Consumers with few sums leave it more, for the late steps. */
enum { FEW_SUMS_WIDTH = 128, FEW_SUMS_REGISTERS = 136 };

/* Threads share a vector's splits until each loads its own at once, or enough are busy to fill a card. */
enum { MOST_TEAM_BITS = 4, ENOUGH_THREADS = 1 << 16, VECTOR_SUMS = 4 };

typedef struct state {
    cg_gemm_tiling tiling;
    const cg_kernel *multiply, *sum;
} state;

static bool estimate(const cg_problem *problem, size_t limit, cg_estimate *out) {
    cg_gemm_tiling tiling;
    if (!cg_gemm_tiling_search(problem, limit, 0, &tiling))
        return false;
    *out =
        (cg_estimate){tiling.seconds, tiling.workspace, .wants_copy_of_x = !cg_operand_is_plain(&problem->x),
                      .wants_copy_of_y = !cg_operand_is_plain(&problem->y)};
    return tiling.workspace <= limit;
}

static int64_t spatial_axes(const cg_gemm_matrix *matrix) {
    return matrix->tensor.im2col ? matrix->tensor.rank - 2 : 0;
}

static void define_ring(cg_defines *defines, const cg_gpu *gpu, const cg_gemm_tiling *t, int64_t consumers,
                        bool fused) {
    cg_define(defines, "USE_WGMMA", gpu->has_wgmma);
    cg_define(defines, "IN_PAIRS", t->paired);
    cg_define(defines, "CONSUMERS", consumers);
    cg_define(defines, "PRODUCERS", 1);
    cg_define(defines, "STAGES", t->stages);
    cg_define(defines, "STAGE_BYTES", t->stage_bytes);
    cg_define(defines, "RESIDENT_BYTES", t->resident_bytes);
    const int producer = fused ? registers[consumers].fused_producer : registers[consumers].producer;
    cg_define(defines, "PRODUCER_REGISTERS", gpu->has_wgmma ? producer : 0);
    cg_define(defines, "CONSUMER_REGISTERS",
              fused ? (consumers > 2 && t->subtiles * t->width <= FEW_SUMS_WIDTH
                           ? FEW_SUMS_REGISTERS
                           : registers[consumers].fused_consumer)
                    : registers[consumers].consumer);
}

static void define_prologue(cg_defines *defines, const cg_problem *problem) {
    const cg_prologue *prologue = &problem->prologue;
    cg_define(defines, "PROLOGUE_IMAGES", prologue->images);
    cg_define(defines, "PROLOGUE_BACKWARD", prologue->backward);
    cg_define(defines, "PROLOGUE_ACTIVATION", prologue->activation);
}

static cg_status compile(const cg_gemm_product *product, state *self) {
    const cg_problem *problem = product->problem;
    const cg_gpu *gpu = cg_gpu_get(problem->device.index);
    const cg_gemm_tiling *t = &self->tiling;
    const bool fused = cg_problem_fuses_x(problem), stores = fused || !t->partials;
    cg_defines defines = {0};
    cg_define(&defines, "WEIGHT", problem->op == CG_OP_WEIGHT);
    cg_define(&defines, "DATA", problem->op == CG_OP_DATA);
    define_prologue(&defines, problem);
    if (t->partials) {
        cg_defines of_sum = defines;
        cg_define(&of_sum, "TYPE", problem->prologue.images ? product->a.tensor.dtype : CG_FLOAT32);
        cg_define(&of_sum, "RESULT_TYPE", cg_problem_result(problem)->dtype);
        cg_define(&of_sum, "EPILOGUE", cg_epilogue_code(&problem->epilogue));
        cg_define(&of_sum, "ADJACENT", product->a.transposed && product->a.tensor.dtype == CG_FLOAT32);
        CG_TRY(cg_kernel_get(gpu, "engines/cuda/gemm/sum.cu", "gemm_sum", &of_sum, &self->sum));
    }
    define_ring(&defines, gpu, t, cg_gemm_all_consumers(t, problem), fused);
    cg_define(&defines, "TYPE", product->a.tensor.dtype);
    cg_define(&defines, "SPREAD", product->spread);
    cg_define(&defines, "REPACKED", product->repacked.dtype != CG_ABSENT);
    cg_define(&defines, "WIDTH", t->width);
    cg_define(&defines, "SUBTILES", t->subtiles);
    cg_define(&defines, "TURNS", t->turns);
    cg_define(&defines, "RESIDENT_STAGES", t->resident_stages);
    cg_define(&defines, "PARTIALS", t->partials);
    cg_define(&defines, "A_TRANSPOSED", product->a.transposed);
    cg_define(&defines, "B_TRANSPOSED", product->b.transposed);
    cg_define(&defines, "A_SPATIAL", spatial_axes(&product->a));
    cg_define(&defines, "B_SPATIAL", spatial_axes(&product->b));
    cg_define(&defines, "D_TRANSPOSED", stores && product->d.transposed);
    cg_define(&defines, "OUT_TYPE", product->d.tensor.dtype);
    cg_define(&defines, "OUT_COLUMNS", t->out_columns);
    cg_define(&defines, "OUT_BUFFERS", t->out_buffers);
    cg_define(&defines, "EDIT", cg_edit_code(cg_gemm_left(product), false));
    cg_define(&defines, "EDIT_CHANNELS", t->edit_channels);
    cg_define(&defines, "EDITS_AT", t->edits_at);
    cg_define(&defines, "WRITES_SOURCE", cg_problem_writes_source(problem));
    cg_define(&defines, "EPILOGUE", stores ? cg_epilogue_code(&problem->epilogue) : 0);
    cg_late_define(&defines, &problem->epilogue.late);
    cg_define(&defines, "RELU_OUTPUT_IS_X", problem->relu_output_is_x);
    cg_define(&defines, "SLOTS", t->slots);
    return fused ? cg_kernel_get(gpu, "engines/cuda/gemm/backward.cu", "gemm_backward", &defines,
                                 &self->multiply)
                 : cg_kernel_get(gpu, "engines/cuda/gemm/product.cu", "gemm_product", &defines,
                                 &self->multiply);
}

static cg_status repack(const cg_gemm_product *product, bool dry_run, void *stream) {
    if (product->repacked.dtype == CG_ABSENT)
        return CG_OK;
    const cg_queue queue = {product->problem->device, .dry_run = dry_run, stream};
    return cg_cuda_backend.copy(&queue, &(cg_copy){product->repacked, {product->problem->w}});
}

static cg_status prepare(const cg_problem *problem, size_t limit, int variant, cg_prepared *prepared) {
    state self = {0};
    const cg_gemm_tiling *t = &self.tiling;
    cg_gemm_product product;
    if (!cg_gemm_tiling_search(problem, limit, variant, &self.tiling) || t->workspace > limit ||
        !cg_gemm_product_of(problem, t->swapped, NULL, &product))
        return CG_FAIL(CG_UNSUPPORTED, "it has no such tiling within workspace_limit");
    CG_TRY(compile(&product, &self));
    CG_TRY(repack(&product, true, NULL));
    CG_TRY(cg_prepared_keep(prepared, &self, sizeof self));
    prepared->workspace = t->workspace;
    prepared->parts = cg_gemm_parts(t, problem);
    (void)snprintf(prepared->detail, sizeof prepared->detail, "%dx%d s%d, %d tiles x %d splits%s%s%s%s%s%s",
                   (int)cg_gemm_tile_rows(t), (int)t->width, (int)t->stages, (int)t->tiles, (int)t->splits,
                   t->turns > 1 ? " in turns" : "", t->paired ? " in pairs" : "",
                   t->resident_stages ? " resident" : "", t->swapped ? " swapped" : "",
                   spatial_axes(&product.a) + spatial_axes(&product.b) ? " im2col" : "",
                   cg_gemm_gpu(&product)->has_wgmma ? "" : " mma.sync");
    return CG_OK;
}

static cg_status map_operand(const cg_gemm_product *product, const cg_gemm_matrix *matrix, int64_t tile,
                             bool shared, bool rounds, cg_tensor_map *map) {
    if (!cg_gemm_gpu(product)->has_wgmma) {
        map->plain = cg_plain_map_of(&matrix->tensor);
        return CG_OK;
    }
    const int64_t lines = matrix->transposed ? cg_gemm_line(product) : tile;
    return cg_tensor_map_encode(&matrix->tensor, GEMM_LINE_BYTES, (int)(shared ? lines / 2 : lines), rounds,
                                map);
}

/* Or an image with its strides. */
static cg_status map_result(const cg_gemm_product *product, const cg_gemm_tiling *t, char *data,
                            cg_tensor_map *map) {
    cg_mapped_tensor d = product->d.tensor;
    d.data = data;
    if (!cg_gemm_engine_stores(product)) {
        map->plain = cg_plain_map_of(&d);
        return CG_OK;
    }
    return product->d.transposed ? cg_tensor_map_encode(&d, GEMM_LINE_BYTES, (int)t->out_columns, false, map)
                                 : cg_tensor_map_encode(&d, (int)(t->out_columns * cg_dtype_bytes(d.dtype)),
                                                        GEMM_SUBTILE_ROWS, false, map);
}

/* Or the images from which the prologue makes it. */
static cg_status map_left(const cg_gemm_product *product, const cg_gemm_tiling *t, gemm_args *args) {
    const int images = product->problem->prologue.images;
    cg_gemm_matrix a = product->a;
    if (images > 0)
        a.tensor.data = (char *)args->prologue.input;
    CG_TRY(map_operand(product, &a, cg_gemm_tile_rows(t), false, images == 0 && !cg_gemm_is_edited(product),
                       &args->a));
    a.tensor.data = (char *)args->prologue.second;
    return images > 1 ? map_operand(product, &a, cg_gemm_tile_rows(t), false, false, &args->second) : CG_OK;
}

static cg_status map_tensors(const cg_gemm_product *product, const cg_gemm_tiling *t, gemm_args *args) {
    CG_TRY(map_left(product, t, args));
    CG_TRY(map_operand(product, &product->b, t->width, t->paired, true, &args->b));
    if (cg_problem_fuses_x(product->problem))
        CG_TRY(map_operand(product, &(cg_gemm_matrix){product->filters, true}, t->width, false, true,
                           &args->filters));
    else if (t->partials)
        return CG_OK;
    CG_TRY(map_result(product, t, product->d.tensor.data, &args->d));
    cg_tensor_map *next = args->images;
    for (int i = 0; i < CG_LATE_IMAGES; i++)
        if (cg_gemm_loads_image(product->problem, i))
            CG_TRY(map_result(product, t, product->problem->epilogue.late.images[i].data, next++));
    return CG_OK;
}

static cg_status run(const void *opaque, const cg_problem *problem, void *workspace, void *stream) {
    const state *self = opaque;
    const cg_gemm_tiling *t = &self->tiling;
    cg_gemm_product product;
    (void)cg_gemm_product_of(problem, t->swapped, workspace ? (char *)workspace + t->repacked_at : NULL,
                             &product);
    gemm_args args = {.column_tiles = cg_divisor_of(t->column_tiles),
                      .row_tiles = cg_divisor_of(t->row_tiles),
                      .tiles = (int32_t)t->tiles,
                      .splits = (int32_t)t->splits,
                      .stages = (int32_t)t->term_stages,
                      .split_stages = (int32_t)t->split_stages,
                      .late = cg_late_args_of(problem, cg_gemm_parts(t, problem), workspace),
                      .kinds = cg_divisor_of(cg_gemm_kinds(t)),
                      .sample_tiles = cg_divisor_of(cg_max(t->sample_tiles, 1)),
                      .samples = (int32_t)problem->y.view.shape[CG_N],
                      .partials =
                          workspace && t->partials ? (float *)((char *)workspace + t->partials_at) : NULL,
                      .subtiles = cg_divisor_of(cg_gemm_tile_rows(t) / GEMM_SUBTILE_ROWS),
                      .thread_vectors = cg_divisor_of(t->width / 2 / VECTOR_SUMS),
                      .split_vectors = t->tiles * cg_gemm_tile_rows(t) * t->width / VECTOR_SUMS};
    cg_gemm_describe(&product, &args);
    CG_TRY(map_tensors(&product, t, &args));
    CG_TRY(repack(&product, false, stream));
    const cg_launch launch = {
        (uint32_t)t->blocks, (uint32_t)(cg_gemm_all_consumers(t, problem) + 1) * WARPGROUP,
        (uint32_t)(t->stages * (t->stage_bytes + STAGE_BARRIER_BYTES) + t->resident_bytes), .early = true};
    CG_TRY(cg_kernel_launch(self->multiply, launch, &args, stream));
    if (!t->partials)
        return CG_OK;
    int64_t threads = args.split_vectors;
    for (; args.team_bits < MOST_TEAM_BITS && threads < ENOUGH_THREADS &&
           t->splits > GEMM_SUM_LOADS << args.team_bits;
         threads *= 2)
        args.team_bits++;
    return cg_kernel_launch(
        self->sum, (cg_launch){(uint32_t)(threads / GEMM_SUM_THREADS), GEMM_SUM_THREADS, .early = true},
        &args, stream);
}

const cg_family cg_cuda_gemm_family = {.name = "gemm",
                                       .wide = true,
                                       .estimate = estimate,
                                       .prepare = prepare,
                                       .run = run,
                                       .release = free,
                                       .edits = CG_EDIT_PER_PLANE | CG_EDIT_RECTIFIER,
                                       .epilogue = CG_EPILOGUE_BIAS | CG_EPILOGUE_RESIDUAL |
                                                   CG_EPILOGUE_RELU_GRADIENT | CG_EPILOGUE_STATISTICS |
                                                   CG_EPILOGUE_GRADIENT_SUMS | CG_EPILOGUE_BY_SAMPLE,
                                       .applies_prologue = true,
                                       .fuses_gradients = true};
