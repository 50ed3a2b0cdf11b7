#include "engines/cuda/reduce/reduce.h"

#include "base/error.h"
#include "engines/cuda/device/exact.h"
#include "engines/cuda/device/reader.h"

enum { WARP = 32, LEAST_PART = 8192 /* elements of a row that are worth a block */ };

static void arrange_axes(const cg_problem *problem, cg_reduction *self) {
    cg_reader_args *reader = &self->args.source;
    cg_axis_args *axes = reader->axes;
    cg_reader_of(&problem->y, &self->launch.shared_bytes, reader);
    if (problem->compact_rows) {
        cg_reader_gather(&axes[CG_C], &problem->y.selections[CG_C]);
        axes[CG_C].length = problem->y.selections[CG_C].count;
    }
    if (!problem->per_sample && problem->op != CG_OP_WEIGHT_NORMS) {
        axes[CG_LAST_SLOT] = axes[CG_N];
        axes[CG_SAMPLE_SLOT] = (cg_axis_args){0};
    }
    /* Terms are taken in the order of their memory. */
    for (int slot = CG_FIRST_SUMMED_SLOT; slot < CG_SLOTS; slot++)
        axes[slot].target_stride = axes[slot].stride;
    cg_reader_simplify(reader, CG_FIRST_SUMMED_SLOT);
    cg_reader_count_steps(reader);

    const cg_axis_args *channels = &axes[CG_CHANNEL_SLOT], *terms = &axes[CG_LAST_SLOT];
    self->across =
        channels->length > 1 && (terms->length == 1 || cg_abs(channels->stride) < cg_abs(terms->stride));
    const int inner = self->across ? CG_CHANNEL_SLOT : CG_LAST_SLOT;
    const int64_t packet = CG_MAX_ALIGNMENT / cg_dtype_bytes(problem->y.view.dtype);
    self->read = cg_reader_reads_packets(reader, &problem->y.view, inner, packet) ? packet : 1;
    axes[inner].steps = cg_divisor_of(axes[inner].length / self->read);
}

static void form_teams(cg_reduction *self) {
    cg_reduce_args *args = &self->args;
    args->jobs = args->terms = 1;
    for (int slot = 0; slot < CG_SLOTS; slot++)
        if (args->source.axes[slot].length)
            *(slot < CG_FIRST_SUMMED_SLOT ? &args->jobs : &args->terms) *=
                args->source.axes[slot].steps.value;

    int64_t team = cg_min(cg_power_of_two_below(args->terms / CG_REDUCE_PACKETS), CG_REDUCE_THREADS);
    int64_t teams = CG_REDUCE_THREADS / team;
    if (self->across) { /* a warp's width of channels at most, in equal parts */
        const int64_t row = args->source.axes[CG_CHANNEL_SLOT].steps.value;
        teams = cg_max(teams, cg_ceil_div(row, cg_ceil_div(row, WARP)));
        team = CG_REDUCE_THREADS / teams;
    }
    args->team = (int32_t)team;
    args->teams = (int32_t)teams;
}

cg_reduction cg_reduction_of(const cg_problem *problem) {
    cg_reduction self = {.launch = {.threads = CG_REDUCE_THREADS, .early = true}};
    arrange_axes(problem, &self);
    form_teams(&self);
    return self;
}

int64_t cg_reduction_blocks(const cg_reduction *self) {
    return cg_ceil_div(self->args.jobs, self->args.teams);
}

static bool recomputes(const cg_reduction *self, int splits) { return !self->magnitude && splits == 1; }

cg_defines cg_reduction_defines(const cg_problem *problem, const cg_reduction *self, int splits) {
    cg_defines defines = {0};
    cg_reader_define(&self->args.source, problem->y.view.dtype, &defines);
    cg_define(&defines, "ACROSS", self->across);
    cg_define(&defines, "READ", self->read);
    cg_define(&defines, "MAGNITUDE", self->magnitude);
    cg_define(&defines, "RECOMPUTES", recomputes(self, splits));
    return defines;
}

static cg_status launch(const cg_kernel *kernel, const cg_problem *problem, cg_reduction *self, int splits,
                        void *workspace, void *stream) {
    self->args.result = cg_gradient_of(problem, splits, workspace);
    self->args.per_split = cg_ceil_div(self->args.terms, splits);
    if (recomputes(self, splits))
        cg_exact_of(problem, &self->args.exact);
    self->launch.blocks =
        cg_looping_grid(cg_gpu_get(problem->device.index), cg_reduction_blocks(self)) * (uint32_t)splits;
    return cg_kernel_launch(kernel, self->launch, &self->args, stream);
}

cg_status cg_reduction_run(const void *state, const cg_problem *problem, void *workspace, void *stream) {
    const cg_split_k_plan *plan = state;
    cg_reduction self = cg_reduction_of(problem);
    CG_TRY(launch(plan->kernel, problem, &self, plan->splits, workspace, stream));
    return cg_gradient_finish(plan->adder, problem, &self.args.result, stream);
}

cg_status cg_reduction_measure(const cg_queue *queue, const cg_problem *problem, cg_reduction self,
                               int splits, void *partials) {
    const cg_defines defines = cg_reduction_defines(problem, &self, splits);
    const cg_kernel *kernel = NULL;
    CG_TRY(cg_kernel_get(cg_gpu_get(queue->device.index), "engines/cuda/reduce/reduce.cu", "reduce", &defines,
                         &kernel));
    return queue->dry_run ? CG_OK : launch(kernel, problem, &self, splits, partials, queue->stream);
}

static cg_status whole_row_norms(const cg_queue *queue, const cg_view *rows, const cg_view *norms,
                                 bool accumulate) {
    const cg_problem problem = {.op = CG_OP_WEIGHT_NORMS,
                                .device = queue->device,
                                .y = {*rows},
                                .norms = *norms,
                                .accumulate = accumulate};
    cg_reduction self = cg_reduction_of(&problem);
    self.magnitude = CG_L2_NORM;
    return cg_reduction_measure(queue, &problem, self, 1, NULL);
}

/* A block takes a whole row. So long rows are cut into parts, whose norms replace their first elements. A
 * wider result could hold a norm that those cannot. */
cg_status cg_cuda_row_norms(const cg_queue *queue, const cg_view *rows, const cg_view *norms,
                            bool accumulate) {
    const int64_t length = rows->shape[CG_W];
    const int64_t count = cg_gcd(length, cg_power_of_two_below(length / LEAST_PART));
    if (count <= 2 || cg_dtype_bytes(norms->dtype) > cg_dtype_bytes(rows->dtype))
        return whole_row_norms(queue, rows, norms, accumulate);
    const int64_t shape[CG_AXES] = {rows->shape[CG_N] * count, 1, 1, 1, length / count};
    const cg_view parts = cg_view_dense(rows->data, rows->dtype, shape, CG_CHANNELS_FIRST);
    cg_view of_parts = parts, by_row = *rows;
    cg_view_narrow(&of_parts, CG_W, 0, 1, 1);
    cg_view_narrow(&by_row, CG_W, 0, count, length / count);
    CG_TRY(whole_row_norms(queue, &parts, &of_parts, false));
    return whole_row_norms(queue, &by_row, norms, accumulate);
}
