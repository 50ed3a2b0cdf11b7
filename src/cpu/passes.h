/* The drivers of the passes. A model tells what a tiling costs, and a run follows the schedule it led to. */
#ifndef CG_CPU_PASSES_H
#define CG_CPU_PASSES_H

#include "cpu/channels.h"
#include "cpu/schedule.h"

/* One run, as its tasks see it. */
typedef struct cg_job {
    const cg_schedule *schedule;
    const cg_tiling *tiling;
    const cg_pairing *pairing;
    const cg_problem *problem;
    void *workspace;
    cg_chosen source, dense;
} cg_job;

static inline void *cg_job_region(const cg_job *job, cg_region region, int worker) {
    return cg_schedule_region(job->schedule, job->workspace, region, worker);
}

/* The source channels of a block, and the dense channels of some panels, in `units` units. */
static inline cg_channels cg_job_block(const cg_job *job, int64_t unit, int64_t units, int64_t block) {
    const int64_t size = job->tiling->sizes[CG_C];
    return cg_channels_of(job->pairing, &job->source, unit, units, block * size, size);
}

static inline cg_channels cg_job_panels(const cg_job *job, int64_t unit, int64_t units, int64_t panel,
                                        int64_t panels) {
    const int64_t size = job->pairing->panel_columns * job->pairing->column_channels;
    return cg_channels_of(job->pairing, &job->dense, unit, units, panel * size, panels * size);
}

/* CG_OP_FORWARD and CG_OP_DATA. */
bool cg_sweep_model(cg_schedule *schedule, const cg_problem *problem);
void cg_sweep_run(const cg_job *job);

/* CG_OP_WEIGHT. */
bool cg_weight_model(cg_schedule *schedule, const cg_problem *problem);
void cg_weight_run(const cg_job *job);

/* Ends a family's `prepare`: copies `state` to memory that `free` releases. */
cg_status cg_keep_state(const void *state, size_t bytes, int variant, cg_prepared *prepared);

/* CG_OP_BIAS. */
extern const cg_family cg_cpu_bias_family;

#endif
