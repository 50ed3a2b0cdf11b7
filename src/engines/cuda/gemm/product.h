/* A pass as a matrix product D = A B for each group, whose matrices the copy engine can move. Cards without
 * one keep to the same limits.
 *
 * pass               rows                columns              terms
 * forward, data      pixels              channels of result   taps x channels
 * weight             channels of y       taps x channels      pixels
 * weight, `swapped`  taps x channels     channels of y        pixels
 *
 * Channels-last pixels are one run through all samples, which im2col gathers unless the layer is pointwise.
 * Channels-first ones come in a batch for each sample, and the layer must be pointwise. The input's gradient
 * of a strided pointwise layer has y's pixels as rows, which are `spread` over x. */
#ifndef CG_CUDA_GEMM_PRODUCT_H
#define CG_CUDA_GEMM_PRODUCT_H

#include "conv/problem.h"
#include "engines/cuda/device/tensor_map.h"
#include "engines/cuda/gemm/args.h"
#include "nvidia/gpu.h"

typedef struct cg_gemm_extent {
    int64_t batches, length;
} cg_gemm_extent;

/* Unless it is gathered, its tensor's axes are along a line, across the lines, the group and the batch. A
 * line of A or B runs along the terms, and one of D along the columns, unless it is `transposed`. */
typedef struct cg_gemm_matrix {
    cg_mapped_tensor tensor;
    bool transposed;
} cg_gemm_matrix;

typedef struct cg_gemm_product {
    const cg_problem *problem;
    cg_gemm_extent rows, columns, terms;
    cg_gemm_matrix a, b, d;
    cg_mapped_tensor filters; /* with a fused gradient of x, which is then `d` */
    bool swapped, spread;
    bool needs_partials; /* a result that the copy engine cannot store */
    cg_view repacked;    /* where B is a copy of the weights, in `workspace`; else absent */
} cg_gemm_product;

/* False if the problem is no such product. `workspace` is NULL while planning. */
bool cg_gemm_product_of(const cg_problem *problem, bool swapped, void *workspace, cg_gemm_product *product);

/* Gives the product the pixels that its kernel is chosen for, so that calls which are alike share one.
 * Batches and large images are rounded, and two lengths stand for all sequences. It then points to `problem`.
 * False if that changes nothing. */
bool cg_gemm_make_nominal(cg_gemm_product *product, cg_problem *problem);

static inline const cg_gpu *cg_gemm_gpu(const cg_gemm_product *product) {
    return cg_gpu_get(product->problem->device.index);
}

/* The operand that A is. It alone may be edited. */
static inline const cg_operand *cg_gemm_left(const cg_gemm_product *product) {
    const cg_problem *problem = product->problem;
    return problem->op == CG_OP_FORWARD || product->swapped ? &problem->x : &problem->y;
}

static inline bool cg_gemm_is_edited(const cg_gemm_product *product) {
    return !cg_operand_is_plain(cg_gemm_left(product));
}

/* Whether the prologue's result replaces one of its images, which one block alone may then read. */
static inline bool cg_gemm_overwrites(const cg_problem *problem) {
    return problem->prologue.in_place && cg_problem_writes_source(problem);
}

/* Whether the copy engine stores D. */
static inline bool cg_gemm_engine_stores(const cg_gemm_product *product) {
    return cg_gemm_gpu(product)->has_wgmma && !product->spread;
}

/* The elements of a line of A or B. */
static inline int64_t cg_gemm_line(const cg_gemm_product *product) {
    return GEMM_LINE_BYTES / cg_dtype_bytes(product->a.tensor.dtype);
}

/* Whether the copy engine brings that image for the late steps. */
static inline bool cg_gemm_loads_image(const cg_problem *problem, int image) {
    return problem->epilogue.late.images[image].dtype != CG_ABSENT &&
           !(image == CG_LATE_RELU_OUTPUT && problem->relu_output_is_x);
}

static inline int64_t cg_gemm_images(const cg_problem *problem) {
    return cg_late_reads(&problem->epilogue.late) - problem->relu_output_is_x;
}

/* Sets all of `args` that does not depend on the tiling. */
void cg_gemm_describe(const cg_gemm_product *product, gemm_args *args);

#endif
