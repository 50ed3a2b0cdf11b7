/* The magnitude of parts' magnitudes is that of the whole, so reduce.cu runs twice. */
#include "base/error.h"
#include "engines/cuda/device/index.h"
#include "engines/cuda/families.h"
#include "engines/cuda/reduce/reduce.h"

enum { BLOCKS_PER_MULTIPROCESSOR = 4, LEAST_PACKETS_PER_THREAD = 2 * CG_REDUCE_PACKETS, SECTOR_PACKETS = 2 };

typedef struct stage {
    cg_problem problem;
    cg_reduction reduction;
} stage;

static stage stage_of(const cg_magnitudes_job *job, cg_view values, cg_view result) {
    stage self = {{.op = CG_OP_BIAS, .device = job->queue.device, .y = {values}, .w = result}};
    self.reduction = cg_reduction_of(&self.problem);
    self.reduction.magnitude = (int)job->kind;
    return self;
}

/* What the first stage leaves: [splits, channels], without memory. */
static cg_view partials_of(const cg_magnitudes_job *job) {
    const cg_reduction first = stage_of(job, job->values, job->result).reduction;
    const int64_t wanted =
        (int64_t)cg_gpu_get(job->queue.device.index)->multiprocessors * BLOCKS_PER_MULTIPROCESSOR;
    const int64_t splits = cg_min(wanted / cg_reduction_blocks(&first),
                                  first.args.terms / ((int64_t)first.args.team * LEAST_PACKETS_PER_THREAD));
    return cg_view_dense(NULL, job->kind == CG_L2_NORM ? CG_FLOAT64 : cg_dtype_of_sums(job->values.dtype),
                         (int64_t[]){cg_max(splits, 1), job->values.shape[CG_C], 1, 1, 1}, CG_CHANNELS_FIRST);
}

static size_t workspace_of(const cg_magnitudes_job *job) {
    const cg_view partials = partials_of(job);
    return (size_t)cg_view_bytes(&partials);
}

static cg_status run_stage(const cg_magnitudes_job *job, cg_view values, cg_view result, int splits,
                           void *partials) {
    const stage self = stage_of(job, values, result);
    return cg_reduction_measure(&job->queue, &self.problem, self.reduction, splits, partials);
}

static cg_status run(const cg_magnitudes_job *job, void *workspace) {
    cg_view partials = partials_of(job);
    partials.data = workspace;
    const int splits = (int)partials.shape[CG_N];
    if (splits == 1 && !cg_magnitudes_join_channels(job))
        return run_stage(job, job->values, job->result, 1, NULL);
    const int64_t of_split[CG_AXES] = {partials.shape[CG_C], 1, 1, 1, 1},
                  row[CG_AXES] = {1, 1, 1, 1, cg_view_count(&partials)};
    CG_TRY(run_stage(job, job->values, cg_view_dense(workspace, partials.dtype, of_split, CG_CHANNELS_FIRST),
                     splits, workspace));
    if (cg_magnitudes_join_channels(job))
        partials = cg_view_dense(workspace, partials.dtype, row, CG_CHANNELS_FIRST);
    stage second = stage_of(job, partials, job->result);
    if (second.reduction.across) { /* there is little to read, so it is spread over many blocks */
        second.reduction.args.teams = SECTOR_PACKETS;
        second.reduction.args.team = CG_REDUCE_THREADS / SECTOR_PACKETS;
    }
    return cg_reduction_measure(&job->queue, &second.problem, second.reduction, 1, NULL);
}

const cg_magnitudes_kernels cg_cuda_magnitudes = {workspace_of, run};
