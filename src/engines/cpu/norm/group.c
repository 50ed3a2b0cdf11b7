/* The CPU engine's group and instance norm. A *span* is some whole groups of one sample. With spans enough, a
 * task does both sweeps of one while it is in cache. Else a task is a split of a span, and the sums meet in
 * the workspace. Splits are added in order either way, so the bits do not depend on the threads. */
#include "base/interrupt.h"
#include "engines/cpu/norm/channel.h"
#include "engines/cpu/norm/exact.h"
#include "engines/cpu/norm/kinds.h"
#include "engines/cpu/threads/parallel.h"

typedef double pair[2];

/* What the map needs of a set. */
typedef union set_totals {
    cg_moments moments;
    cg_gradients weighted;
} set_totals;

typedef struct group_job {
    cg_pieces pieces;
    int64_t pivot_offsets[CG_PIVOT_SAMPLES];
    int64_t span, spans; /* its channels, and how many a sample has */
    int64_t splits;
    int workers;
    size_t plane_bytes, split_bytes; /* of the workspace; either may be 0 */
    cg_gradients *planes;            /* [sample][channel] */
    set_totals *sets;                /* [sample][group] */
    pair *partials;                  /* [sample][split][channel] */
} group_job;

typedef struct span {
    cg_norm_problem problem; /* its sample's */
    cg_pieces pieces;
    int64_t sample;
    cg_range channels;
    cg_channel_state state;
} span;

static bool adds_samples(const cg_norm_problem *problem) {
    return cg_norm_sums_parameters(problem) && !problem->per_sample;
}

static group_job job_for(const cg_norm_problem *problem, size_t limit) {
    group_job job = {cg_pieces_of(problem), .workers = cg_norm_workers(problem)};
    const int64_t samples = problem->shape[CG_N], planes = samples * problem->shape[CG_C];
    job.span = problem->group * cg_max(job.pieces.channels / problem->group, 1);
    job.spans = cg_ceil_div(problem->shape[CG_C], job.span);
    job.splits = cg_norm_splits(&job.pieces, job.span, samples * job.spans);
    cg_norm_pivot_offsets(problem, job.pivot_offsets);
    const size_t plane_bytes = adds_samples(problem) ? (size_t)planes * sizeof(cg_gradients) : 0;
    const size_t split_bytes =
        (size_t)(planes / problem->group) * sizeof(set_totals) + (size_t)(planes * job.splits) * sizeof(pair);
    job.plane_bytes = plane_bytes <= limit ? plane_bytes : 0;
    if (job.splits > 1 && !cg_norm_is_balanced(samples * job.spans, job.workers) &&
        split_bytes <= limit - job.plane_bytes)
        job.split_bytes = split_bytes;
    return job;
}

static void open_span(const group_job *job, int64_t number, span *self) {
    self->sample = number / job->spans;
    cg_norm_sample(job->pieces.problem, self->sample, &self->problem);
    self->pieces = job->pieces;
    self->pieces.problem = &self->problem;
    const int64_t first = number % job->spans * job->span;
    self->channels = (cg_range){first, cg_min(first + job->span, self->problem.shape[CG_C])};
}

/* The span's channels from `first` on that lie in one block. */
static cg_range block_from(const span *self, int64_t first) {
    return (cg_range){first, cg_min(cg_round_up(first + 1, self->pieces.channels), self->channels.end)};
}

#define FOR_EACH_BLOCK(self)                                                                                 \
    for (cg_range block = block_from(self, (self)->channels.first);                                          \
         block.first < block.end && !cg_interrupted(); block = block_from(self, block.end))

static void sum_split(const group_job *job, const span *self, cg_range block, int64_t split, pair *sums) {
    memset(sums, 0, (size_t)(block.end - block.first) * sizeof(pair));
    cg_pieces_sweep(&self->pieces, block, cg_norm_split(&self->pieces, split, job->splits),
                    &self->state.factors, sums);
}

static pair *partials_of(const group_job *job, const span *self, cg_range block, int64_t split) {
    return job->partials + (self->sample * job->splits + split) * self->problem.shape[CG_C] + block.first;
}

static void add_channel(const group_job *job, const span *self, int64_t channel, const pair sums,
                        set_totals *set) {
    const cg_norm_problem *problem = &self->problem;
    if (!problem->backward) {
        set->moments =
            cg_moments_merge(set->moments, cg_channel_moments(&self->pieces, channel, sums, &self->state));
        return;
    }
    const cg_gradients own = cg_channel_gradients(&self->pieces, channel, sums, &self->state);
    set->weighted = cg_add_weighted(set->weighted, own, cg_norm_load(problem, CG_WEIGHTS, channel, 1));
    if (job->planes)
        job->planes[self->sample * problem->shape[CG_C] + channel] = own;
    if (problem->per_sample) {
        cg_norm_store(problem, CG_WEIGHT_SUMS, channel, own.weight);
        cg_norm_store(problem, CG_BIAS_SUMS, channel, own.bias);
    }
}

/* Adds the splits, from the workspace or as it sweeps them. `sets` are the span's. */
static void add_up(const group_job *job, span *self, set_totals *sets) {
    const int64_t group = self->problem.group;
    memset(sets, 0, (size_t)((self->channels.end - self->channels.first) / group) * sizeof *sets);
    if (!self->problem.sums)
        return;
    FOR_EACH_BLOCK(self) {
        const int64_t count = block.end - block.first;
        pair totals[CG_SHEET_CHANNELS], swept[CG_SHEET_CHANNELS];
        memset(totals, 0, (size_t)count * sizeof(pair));
        cg_channels_begin(&self->pieces, job->pivot_offsets, block, &self->state);
        for (int64_t split = 0; split < job->splits; split++) {
            pair *sums = job->partials ? partials_of(job, self, block, split) : swept;
            if (!job->partials)
                sum_split(job, self, block, split, sums);
            for (int64_t i = 0; i < count; i++) {
                totals[i][0] += sums[i][0];
                totals[i][1] += sums[i][1];
            }
        }
        for (int64_t c = block.first; c < block.end; c++)
            add_channel(job, self, c, totals[c - block.first], &sets[(c - self->channels.first) / group]);
    }
}

static double invstd_of(const cg_norm_problem *problem, const set_totals *set) {
    return cg_invstd_of(set->moments.m2 / problem->count, problem->eps);
}

static void store_statistics(const span *self, const set_totals *sets) {
    const cg_norm_problem *problem = &self->problem;
    const int64_t first = self->channels.first / problem->group, end = self->channels.end / problem->group;
    for (int64_t set = first; set < end && !cg_interrupted(); set++) {
        cg_norm_store(problem, CG_MEANS, set, sets[set - first].moments.mean);
        cg_norm_store(problem, CG_INVSTDS, set, invstd_of(problem, &sets[set - first]));
    }
}

static cg_map map_of(const cg_norm_problem *problem, int64_t channel, const set_totals *set) {
    const double weight = cg_norm_load(problem, CG_WEIGHTS, channel, 1);
    if (problem->backward)
        return problem->training ? cg_group_backward_map(cg_channel_xhat(problem, channel), set->weighted,
                                                         problem->count, weight)
                                 : cg_eval_backward_map(1); /* only grad_residual is written */
    return cg_forward_map(set->moments.mean, invstd_of(problem, set), weight,
                          cg_norm_load(problem, CG_BIASES, channel, 0));
}

/* Of the tasks that share a span, the `first` does what is done once. */
static void map_pieces(span *self, const set_totals *sets, cg_range range, bool first) {
    const cg_norm_problem *problem = &self->problem;
    if (first && !problem->backward)
        store_statistics(self, sets);
    if (!cg_norm_maps(problem))
        return;
    FOR_EACH_BLOCK(self) {
        cg_channels_begin(&self->pieces, NULL, block, &self->state);
        for (int64_t c = block.first; c < block.end; c++) {
            const cg_map map = map_of(problem, c, &sets[(c - self->channels.first) / problem->group]);
            if (!cg_channel_set_map(&self->pieces, c, map, &self->state) && first)
                cg_exact_map(problem, c, map);
        }
        cg_channels_map(&self->pieces, block, range, &self->state);
    }
}

static set_totals *sets_of(const group_job *job, const span *self) {
    return job->sets +
           (self->sample * self->problem.shape[CG_C] + self->channels.first) / self->problem.group;
}

static void whole_span(const void *context, int64_t index, int worker) {
    (void)worker;
    span self;
    set_totals sets[CG_SHEET_CHANNELS];
    open_span(context, index, &self);
    add_up(context, &self, sets);
    map_pieces(&self, sets, (cg_range){0, self.pieces.count}, true);
}

static void sum_task(const void *context, int64_t index, int worker) {
    (void)worker;
    const group_job *job = context;
    span self;
    open_span(job, index / job->splits, &self);
    FOR_EACH_BLOCK(&self) {
        pair sums[CG_SHEET_CHANNELS]; /* its place in the workspace shares cache lines with other tasks' */
        cg_channels_begin(&self.pieces, job->pivot_offsets, block, &self.state);
        sum_split(job, &self, block, index % job->splits, sums);
        memcpy(partials_of(job, &self, block, index % job->splits), sums,
               (size_t)(block.end - block.first) * sizeof(pair));
    }
}

static void add_task(const void *context, int64_t index, int worker) {
    (void)worker;
    span self;
    open_span(context, index, &self);
    add_up(context, &self, sets_of(context, &self));
}

static void map_task(const void *context, int64_t index, int worker) {
    (void)worker;
    const group_job *job = context;
    const int64_t split = index % job->splits;
    span self;
    open_span(job, index / job->splits, &self);
    map_pieces(&self, sets_of(job, &self), cg_norm_split(&self.pieces, split, job->splits), split == 0);
}

static cg_gradients exact_plane(const cg_norm_problem *problem, int64_t sample, int64_t channel) {
    cg_norm_problem part;
    cg_norm_sample(problem, sample, &part);
    return cg_exact_gradients(&part, channel, cg_channel_xhat(&part, channel));
}

/* Adds the samples' shares of a channel's two gradients. Without a workspace it computes them too. */
static void parameter_task(const void *context, int64_t channel, int worker) {
    (void)worker;
    const group_job *job = context;
    const cg_norm_problem *problem = job->pieces.problem;
    cg_gradients total = {0};
    for (int64_t sample = 0; sample < problem->shape[CG_N]; sample++)
        total = cg_add_weighted(total,
                                job->planes ? job->planes[sample * problem->shape[CG_C] + channel]
                                            : exact_plane(problem, sample, channel),
                                1);
    cg_norm_store(problem, CG_WEIGHT_SUMS, channel, total.weight);
    cg_norm_store(problem, CG_BIAS_SUMS, channel, total.bias);
}

void cg_cpu_group_norm(const cg_norm_problem *problem, size_t limit, void *workspace) {
    group_job job = job_for(problem, limit);
    const int64_t spans = problem->shape[CG_N] * job.spans, channels = problem->shape[CG_C];
    job.planes = job.plane_bytes ? workspace : NULL;
    if (adds_samples(problem) && !job.plane_bytes) /* first, as the result may overwrite an operand */
        cg_parallel_for(job.workers, channels, parameter_task, &job);
    if (job.split_bytes && workspace) {
        job.sets = (set_totals *)((char *)workspace + job.plane_bytes);
        job.partials = (pair *)(job.sets + problem->shape[CG_N] * channels / problem->group);
        cg_parallel_for(job.workers, problem->sums * spans * job.splits, sum_task, &job);
        cg_parallel_for(1, spans, add_task, &job);
        cg_parallel_for(job.workers, spans * job.splits, map_task, &job);
    } else {
        cg_parallel_for(job.workers, spans, whole_span, &job);
    }
    if (job.planes)
        cg_parallel_for(1, channels, parameter_task, &job);
}

cg_norm_schedule cg_cpu_group_norm_schedule(const cg_norm_problem *problem, size_t limit) {
    const group_job job = job_for(problem, limit);
    return (cg_norm_schedule){job.plane_bytes + job.split_bytes, job.split_bytes > 0};
}
