/* The CUDA engine's norms: compiles and launches norm.cu, set.cu, merge.cu and parameters.cu. */
#include <inttypes.h>
#include <stdio.h>

#include "base/error.h"
#include "engines/cuda/device/reader.h"
#include "engines/cuda/families.h"
#include "engines/cuda/norm/args.h"
#include "engines/cuda/norm/tiling.h"
#include "norm/formulas.h"

enum { WARP_BITS = 5, WARP = 1 << WARP_BITS };

/* Of shared memory, in the kernels that pack: an image's next share for each thread, and all else. */
enum { STAGE_BYTES = CG_NORM_THREADS * CG_BLOCK_ELEMENTS * 2, MOST_STATIC_BYTES = 48 << 10 };

static const char NORM_FILE[] = "engines/cuda/norm/norm.cu", MERGE_FILE[] = "engines/cuda/norm/merge.cu";

typedef struct job {
    const cg_norm_problem *problem;
    cg_norm_tiling tiling;
    cg_norm_args args;
    cg_defines defines;
    uint32_t shared_bytes;
} job;

static void describe_axes(job *self) {
    const cg_norm_problem *problem = self->problem;
    const int64_t fold = self->tiling.fold;
    cg_reader_args plain;
    cg_reader_of(&problem->dy, &self->shared_bytes, &plain);
    cg_norm_args *args = &self->args;
    args->dy = (cg_reader_args){plain.data, plain.edit, plain.edit_code, plain.nonlinear};

    /* Folded columns use up CG_W, and a group CG_N, which leaves one slot of positions empty. */
    static const int axis_of_slot[][CG_SLOTS] = {{CG_C, CG_N, CG_D, CG_H, CG_W, -1},
                                                 {CG_W, -1, CG_N, CG_D, CG_H, -1},
                                                 {CG_C, -1, CG_D, CG_H, CG_W, CG_N}};
    const cg_view *const others[CG_OTHER_IMAGES] = {&problem->x, &problem->residual, &problem->grad_residual};
    for (int image = 0; image < CG_OTHER_IMAGES; image++)
        args->images[image] = others[image]->data;
    for (int slot = 0; slot < CG_SLOTS; slot++) {
        const int own = axis_of_slot[problem->group ? 2 : fold > 1][slot];
        cg_axis_args *axis = &args->dy.axes[slot];
        int64_t length = 1;
        if (own >= 0) {
            *axis = plain.axes[own];
            axis->target_stride = problem->result.strides[own];
            for (int image = 0; image < CG_OTHER_IMAGES; image++)
                args->strides[image][slot] = others[image]->strides[own];
            length = slot == CG_COLUMN_SLOT ? problem->shape[CG_C] * fold : problem->shape[own];
        }
        axis->length = axis->extent = length;
        const int64_t unit = slot == CG_FASTEST_SLOT && !self->tiling.across ? self->tiling.read : 1;
        axis->steps = cg_divisor_of(cg_max(length / unit, 1));
    }
}

static cg_vector_args vector_of(const cg_norm_problem *problem, cg_norm_vector which) {
    const cg_vector *vector = &problem->vectors[which];
    return (cg_vector_args){vector->data, vector->stride, vector->sample_stride, (int32_t)vector->dtype,
                            which == CG_MEANS || which == CG_INVSTDS};
}

static cg_norm_args arguments_of(const cg_norm_problem *problem, const cg_norm_tiling *tiling) {
    const int64_t helpers =
        tiling->by_set ? tiling->members
                       : cg_min(cg_power_of_two_below(CG_NORM_THREADS / tiling->tile_channels), WARP);
    cg_norm_args args = {
        .result = problem->result.data,
        .channels = problem->shape[CG_C],
        .positions = tiling->positions,
        .batches = tiling->batches,
        .values = cg_norm_values(problem),
        .batch_values = tiling->members * tiling->packets * (tiling->across ? tiling->fold : tiling->read),
        .channel_stride = problem->x.strides[CG_C],
        .tiles = cg_divisor_of(cg_max(tiling->tiles, 1)),
        .lanes = cg_divisor_of(tiling->lanes),
        .fold = cg_divisor_of(tiling->fold),
        .tile_channels = (int32_t)tiling->tile_channels,
        .members = (int32_t)tiling->members,
        .splits = (int32_t)tiling->splits,
        .team_bits = __builtin_ctzll((uint64_t)helpers),
        .given_sums = (const cg_partial_sums *)problem->partial_sums,
        .given_parts = (int32_t)problem->parts,
        .sums = problem->sums,
        .maps = cg_norm_maps(problem),
        .slope = problem->slope,
        .from_output = problem->from_output,
        .momentum = problem->momentum,
        .eps = problem->eps,
        .count = problem->count,
        .precision = problem->precision,
        .counter = problem->batches,
        .codes = problem->packed.codes,
        .blocking = problem->packed.blocking,
        .columns =
            problem->packed.storage ? cg_divisor_of(problem->packed.blocking.columns) : (cg_divisor){0},
        .weight = vector_of(problem, CG_WEIGHTS),
        .bias = vector_of(problem, CG_BIASES),
        .running_mean = vector_of(problem, CG_RUNNING_MEANS),
        .running_var = vector_of(problem, CG_RUNNING_VARS),
        .mean = vector_of(problem, CG_MEANS),
        .invstd = vector_of(problem, CG_INVSTDS),
        .variance = vector_of(problem, CG_VARIANCES),
        .grad_weight = vector_of(problem, CG_WEIGHT_SUMS),
        .grad_bias = vector_of(problem, CG_BIAS_SUMS),
    };
    if (problem->saved) {
        args.saved_input = problem->saved[CG_SAVED_INPUT];
        args.saved_result = problem->saved[CG_SAVED_RESULT];
        args.saved_mask = problem->saved[CG_SAVED_MASK];
    }
    cg_norm_pivot_offsets(problem, args.pivot_offsets);
    if (problem->group) {
        args.sample_tiles = cg_divisor_of(cg_ceil_div(args.channels, args.tile_channels));
        args.sample_channels = cg_divisor_of(args.channels);
        args.group = cg_divisor_of(problem->group);
        args.parameters = (cg_parameter_args){NULL,          problem->shape[CG_N], args.channels,
                                              tiling->parts, problem->per_sample,  args.grad_weight,
                                              args.grad_bias};
    }
    return args;
}

/* Those that are walked. Few counts are compiled: the kernel for more axes serves fewer too. */
static int axes_of(const job *self) {
    const cg_axis_args *axes = self->args.dy.axes;
    int count = self->tiling.across || self->problem->group ? 1 : 2;
    for (int k = count; k < CG_FASTEST_SLOT; k++)
        if (axes[CG_FASTEST_SLOT - k].length != 1 || axes[CG_FASTEST_SLOT - k].selection.kind != CG_ARGS_ALL)
            count = k < 2 ? 2 : CG_FASTEST_SLOT;
    return count;
}

static void define(job *self) {
    const cg_norm_problem *problem = self->problem;
    const cg_norm_tiling *tiling = &self->tiling;
    cg_defines *defines = &self->defines;

    /* The reader judges whether offsets are narrow, and knows nothing of the other images. */
    cg_reader_args widest = self->args.dy;
    for (int slot = 0; slot < CG_SLOTS; slot++)
        for (int image = 0; image < CG_OTHER_IMAGES; image++)
            widest.axes[slot].target_stride =
                cg_max(cg_abs(widest.axes[slot].target_stride), cg_abs(self->args.strides[image][slot]));
    cg_reader_define(&widest, problem->dtype, defines);

    const bool reads_x = problem->x.dtype != CG_ABSENT;
    cg_define(defines, "OUTER", problem->outer);
    cg_define(defines, "BACKWARD", problem->backward);
    cg_define(defines, "SAMPLES", problem->group > 0);
    cg_define(defines, "ACTIVATION", problem->activation);
    cg_define(defines, "RESIDUAL", problem->residual.dtype != CG_ABSENT);
    cg_define(defines, "GRAD_RESIDUAL", problem->grad_residual.dtype != CG_ABSENT);
    cg_define(defines, "SUMS_X", reads_x);
    cg_define(defines, "MAP_X", cg_norm_maps(problem) ? cg_norm_maps_x(problem) : reads_x);
    cg_define(defines, "X_STORAGE", problem->packed.storage);
    cg_define(defines, "X_COLUMNS", problem->packed.storage && problem->packed.blocking.columns > 1);
    cg_define(defines, "ACROSS", tiling->across);
    cg_define(defines, "READ", tiling->read);
    cg_define(defines, "PACKETS", tiling->packets);
    cg_define(defines, "BLOCKS", tiling->blocks);
    cg_define(defines, "AXES", axes_of(self));
}

static cg_status launch_from(const job *self, const char *file, const char *entry, const cg_defines *defines,
                             int64_t blocks, int64_t threads, const void *args) {
    const cg_queue *queue = &self->problem->queue;
    if (blocks > INT32_MAX)
        return CG_FAIL(CG_UNSUPPORTED,
                       "input has %" PRId64 " channels, which is more than a GPU's grid covers",
                       cg_norm_samples(self->problem) * self->args.channels);
    const cg_kernel *kernel = NULL;
    CG_TRY(cg_kernel_get(cg_gpu_get(queue->device.index), file, entry, defines, &kernel));
    const cg_launch shape = {(uint32_t)blocks, (uint32_t)threads, self->shared_bytes, .early = true};
    return queue->dry_run || blocks == 0 ? CG_OK : cg_kernel_launch(kernel, shape, args, queue->stream);
}

/* Only the map has these, so the other kernels, and the statistics' bits, are those of a norm that keeps
 * nothing. */
static cg_status launch_saving(job *self, const char *entry, int64_t blocks) {
    const int64_t room = cg_gpu_get(self->problem->queue.device.index)->shared_per_block - MOST_STATIC_BYTES;
    const int64_t staged = cg_min(1 + (self->problem->residual.dtype != CG_ABSENT), room / STAGE_BYTES);
    self->shared_bytes = (uint32_t)(staged * STAGE_BYTES);
    cg_defines defines = self->defines;
    cg_define(&defines, "STAGED", staged);
    cg_define(&defines, "STORAGE", self->args.saved_input.storage);
    cg_define(&defines, "SAVES_RESULT", self->args.saved_result.count > 0);
    cg_define(&defines, "SAVES_MASK", self->args.saved_mask.count > 0);
    return launch_from(self, NORM_FILE, entry, &defines, blocks, self->tiling.threads, &self->args);
}

static cg_status launch(const job *self, const char *entry, int64_t blocks, const cg_norm_args *args) {
    const char *file = self->tiling.by_set ? "engines/cuda/norm/set.cu" : NORM_FILE;
    return launch_from(self, file, entry, &self->defines, blocks, self->tiling.threads, args);
}

/* Gives a warp to each of so many channels or sets, or with `alone` a block. Few share a block, so that many
 * multiprocessors add. */
static cg_status launch_by_warps(const job *self, const char *file, const char *entry, int64_t count,
                                 bool alone, cg_norm_args args) {
    args.channels = count;
    args.tile_channels = alone ? 1 : CG_FLAT_THREADS / WARP;
    args.team_bits = WARP_BITS;
    const int64_t blocks = cg_ceil_div(count, args.tile_channels);
    args.sample_tiles = cg_divisor_of(cg_max(blocks, 1));
    return launch_from(self, file, entry, &self->defines, blocks, CG_FLAT_THREADS << alone, &args);
}

/* The map then reads each set's total as its one partial sum. */
static void read_totals(cg_norm_args *args) {
    args->partials = args->totals;
    args->wide_partials = args->wide_totals;
    args->partial_count = 1;
}

static cg_status merge(job *self) {
    if (!self->problem->group)
        read_totals(&self->args);
    cg_norm_args args = self->args;
    args.splits = 1;
    return launch_by_warps(self, MERGE_FILE, "norm_merge", cg_norm_samples(self->problem) * args.channels,
                           args.given_parts > CG_MERGED_AT_ONCE * WARP, args);
}

static cg_status gather(job *self) {
    const int64_t sets =
        cg_norm_samples(self->problem) * self->args.channels / cg_max(self->problem->group, 1);
    CG_TRY(launch_by_warps(self, NORM_FILE, "norm_gather", sets, false, self->args));
    read_totals(&self->args);
    return CG_OK;
}

static cg_flat_args flat_arguments_of(const cg_norm_problem *problem, const cg_norm_tiling *tiling) {
    enum { ALIGNED_ROWS = 8 };
    const int64_t channels = cg_norm_samples(problem) * problem->shape[CG_C];
    const int64_t row = tiling->across ? problem->shape[CG_C] / tiling->read : 1;
    const int64_t rows = problem->shape[CG_W] / (tiling->across ? 1 : tiling->read);
    const int64_t chunks = cg_ceil_div(rows, CG_FLAT_PACKETS * cg_ceil_div(CG_FLAT_THREADS, row));
    const int64_t span =
        cg_round_up(cg_ceil_div(rows, chunks * CG_FLAT_PACKETS), ALIGNED_ROWS / cg_gcd(row, ALIGNED_ROWS));
    return (cg_flat_args){NULL,
                          channels,
                          cg_divisor_of(span * row),
                          cg_divisor_of(cg_ceil_div(rows, span * CG_FLAT_PACKETS)),
                          cg_divisor_of(row),
                          cg_divisor_of(tiling->across ? cg_norm_samples(problem) : channels),
                          (int32_t)(cg_view_count(cg_norm_lead(problem)) / (rows * row * tiling->read)),
                          (int32_t)(rows * row)};
}

static void use_workspace(job *self, char *workspace) {
    const cg_norm_tiling *tiling = &self->tiling;
    cg_norm_args *args = &self->args;
    args->partials = workspace;
    args->totals = workspace + tiling->totals_at;
    args->wide_partials = workspace + tiling->wide_partials_at;
    args->wide_totals = workspace + tiling->wide_totals_at;
    args->pivots = workspace + tiling->pivots_at;
    args->partial_count =
        (int32_t)(cg_norm_partials(self->problem, tiling) * cg_max(self->problem->group, 1));
    args->parameters.shares = tiling->parts ? (cg_gradients *)(workspace + tiling->shares_at) : NULL;
    args->flat.maps = tiling->flat ? (cg_map *)(workspace + tiling->maps_at) : NULL;
}

static int64_t parameter_count(const cg_norm_problem *problem) {
    return problem->shape[CG_C] * (problem->per_sample ? problem->shape[CG_N] : 1);
}

static int64_t parameter_blocks(const job *self, int64_t threads) {
    return self->tiling.parts ? cg_ceil_div(parameter_count(self->problem), threads / WARP) : 0;
}

static cg_status launch_flat_map(job *self) {
    const cg_flat_args *flat = &self->args.flat;
    const int64_t blocks = cg_ceil_div(flat->units * flat->chunks.value * flat->span.value, CG_FLAT_THREADS);
    self->args.parameter_blocks = (int32_t)parameter_blocks(self, CG_FLAT_THREADS);
    return launch_from(self, MERGE_FILE, "norm_flat_map", &self->defines,
                       self->args.parameter_blocks + blocks, CG_FLAT_THREADS, &self->args);
}

static bool has_map_launch(const cg_norm_problem *problem, const cg_norm_tiling *tiling) {
    return !tiling->whole && cg_norm_maps(problem);
}

static cg_status sweep(job *self) {
    const cg_norm_tiling *tiling = &self->tiling;
    const int64_t blocks = tiling->tiles * tiling->splits;
    if (tiling->whole && self->problem->saved)
        return launch_saving(self, "norm_whole", blocks);
    if (tiling->whole)
        return launch(self, tiling->by_set ? "set_whole" : "norm_whole", blocks, &self->args);
    if (cg_norm_sweeps_sums(self->problem))
        CG_TRY(launch(self, "norm_sums", blocks, &self->args));
    if (self->problem->parts)
        CG_TRY(merge(self));
    if (tiling->gathers)
        CG_TRY(gather(self));
    if (!cg_norm_maps(self->problem))
        return CG_OK;
    if (self->problem->saved)
        return launch_saving(self, "norm_map", blocks);
    if (tiling->flat)
        return launch_flat_map(self);
    const int64_t further = parameter_blocks(self, tiling->threads);
    self->args.parameter_blocks = (int32_t)further;
    return launch(self, "norm_map", further + blocks, &self->args);
}

static bool adds_shares(const cg_norm_problem *problem) {
    return problem->group && cg_norm_sums_parameters(problem);
}

static cg_status run(const cg_norm_problem *problem, size_t limit, void *workspace) {
    job self = {problem, cg_norm_tiling_of(problem, limit)};
    self.args = arguments_of(problem, &self.tiling);
    describe_axes(&self);
    define(&self);
    if (self.tiling.flat)
        self.args.flat = flat_arguments_of(problem, &self.tiling);
    if (workspace)
        use_workspace(&self, workspace);

    if (adds_shares(problem) && !self.tiling.parts) /* first, as the result may overwrite an operand */
        CG_TRY(launch(&self, "set_parameters", parameter_count(problem), &self.args));
    CG_TRY(sweep(&self));
    if (!self.tiling.parts || has_map_launch(problem, &self.tiling))
        return CG_OK;
    return launch_from(&self, "engines/cuda/norm/parameters.cu", "norm_parameters", &(cg_defines){0},
                       parameter_blocks(&self, self.tiling.threads), self.tiling.threads,
                       &self.args.parameters);
}

static cg_status prepare(const cg_norm_problem *problem, size_t limit, cg_norm_plan *plan) {
    const cg_norm_tiling tiling = cg_norm_tiling_of(problem, limit);
    const char *across = tiling.fold > 1 ? "folded" : "columns", *along = tiling.by_set ? "sets" : "rows";
    const int launches = (tiling.whole ? 1 : problem->sums + tiling.gathers + cg_norm_maps(problem)) +
                         (adds_shares(problem) && !has_map_launch(problem, &tiling));
    (void)snprintf(plan->kernel, sizeof plan->kernel, "norm %s, %d bytes, %d x %d blocks, %d launch%s%s",
                   tiling.across ? across : along, (int)(tiling.read * cg_dtype_bytes(problem->dtype)),
                   (int)tiling.tiles, (int)tiling.splits, launches, launches > 1 ? "es" : "",
                   tiling.flat ? ", flat" : "");
    return run(problem, limit, NULL);
}

static size_t workspace_of(const cg_norm_problem *problem, size_t limit) {
    return cg_norm_tiling_of(problem, limit).workspace;
}

static bool takes_parts(const cg_norm_problem *problem, size_t limit) {
    cg_norm_problem given = *problem;
    given.parts = 1;
    return cg_view_count(cg_norm_lead(problem)) > 0 && workspace_of(&given, limit) <= limit;
}

/* saving.cuh takes matrices of whole blocks, in tiles whose rows are shared by whole warps. */
static bool saves(const cg_norm_problem *problem, size_t limit) {
    enum { WARP_OCTETS = WARP / CG_OCTET };
    const cg_packing *input = &problem->saved[CG_SAVED_INPUT];
    const int64_t channels = problem->shape[CG_C], rows = cg_norm_values(problem);
    if (problem->group || input->count == 0 || input->blocking.columns != channels ||
        rows % CG_BLOCK_ELEMENTS || cg_dtype_bytes(problem->outer) != 2 || cg_norm_is_in_place(problem) ||
        problem->activation > CG_ACT_LEAKY_RELU ||
        !cg_views_have_same_strides(&problem->x, &problem->result) ||
        (problem->residual.dtype != CG_ABSENT &&
         !cg_views_have_same_strides(&problem->x, &problem->residual)))
        return false;
    const cg_norm_tiling tiling = cg_norm_tiling_of(problem, limit);
    return tiling.across && tiling.fold == 1 && tiling.read == CG_OCTET && tiling.lanes % WARP_OCTETS == 0 &&
           channels % tiling.tile_channels == 0;
}

const cg_norm_kernels cg_cuda_norm = {prepare, workspace_of,       run, .stages = true, takes_parts,
                                      saves,   .reads_codes = true};
