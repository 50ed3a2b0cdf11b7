#include "plan/norm_call.h"

#include "base/abi.h"
#include "base/error.h"
#include "base/integer.h"
#include "base/interrupt.h"
#include "plan/registry.h"

/* A sweep reads all its tensors along one axis. A grad_output that runs along another is first copied, edits
 * and all, to where the result will overwrite it, or else into the workspace. */
static void stage_grad_output(cg_norm_call *self) {
    cg_norm_problem *problem = &self->problem;
    const cg_view *lead = cg_norm_lead(problem), *result = &problem->result;
    const cg_layout layout = cg_view_layout(lead, CG_CHANNELS_FIRST);
    if (!self->engine->norm->stages || cg_view_count(lead) == 0)
        return;
    bool astray = false;
    for (int axis = 0; axis < CG_AXES; axis++)
        astray = astray || (lead->strides[axis] == 1 && problem->dy.view.strides[axis] != 1);
    if (!astray)
        return;

    const size_t bytes = (size_t)cg_round_up(cg_view_bytes(&problem->dy.view), CG_WORKSPACE_ALIGNMENT);
    if (result->dtype == problem->outer && !self->in_place && cg_view_layout(result, layout) == layout) {
        self->staging = (cg_copy){*result, problem->dy};
    } else if (bytes <= self->limit / 2) {
        self->staging = (cg_copy){cg_view_dense(NULL, problem->outer, problem->shape, layout), problem->dy};
        self->staged_bytes = bytes;
        self->limit -= bytes;
    } else {
        return;
    }
    self->staged = true;
    problem->dy = (cg_operand){.view = self->staging.target};
}

static cg_status reserve_unpacked(cg_norm_call *self) {
    self->unpacked_bytes = (size_t)cg_round_up(cg_view_bytes(&self->problem.x), CG_WORKSPACE_ALIGNMENT);
    if (self->unpacked_bytes > self->limit)
        return CG_FAIL(CG_UNSUPPORTED,
                       "input is packed, and workspace_limit does not hold its %zu bytes once unpacked",
                       self->unpacked_bytes);
    self->limit -= self->unpacked_bytes;
    return CG_OK;
}

cg_status cg_norm_call_check(const cg_norm *norm, void *stream, cg_norm_call *self) {
    CG_TRY(cg_current_norm(&norm, &self->widened));
    self->norm = norm;
    cg_norm_problem *problem = &self->problem;
    CG_TRY(cg_norm_check(norm, &self->site, self->saved, problem));
    problem->batches =
        norm->pass == CG_NORM_FORWARD && norm->training && !norm->groups ? norm->batches : NULL;
    if ((uintptr_t)problem->batches % sizeof(int64_t) != 0)
        return CG_FAIL(CG_INVALID_VALUE, "batches is misaligned, but must point to an int64_t");
    CG_TRY(cg_engine_without_plans(norm->engine, self->site.device, &self->engine));
    self->backend = cg_backend_of(self->site.device);
    problem->queue.threads = self->backend->threads(norm->threads);
    problem->queue.stream = stream;
    memcpy(self->selected, problem->dy.selections, sizeof self->selected);
    self->idle = problem->shape[CG_C] == 0 || !(problem->sums || cg_norm_maps(problem));
    self->limit = norm->workspace_limit > CG_WORKSPACE_SLACK ? norm->workspace_limit - CG_WORKSPACE_SLACK : 0;
    self->staged = false;
    self->in_place = cg_norm_is_in_place(problem);
    self->workspace = self->staged_bytes = self->unpacked_bytes = 0;
    if (self->idle)
        return CG_OK;
    if (problem->packed.storage && !self->engine->norm->reads_codes)
        CG_TRY(reserve_unpacked(self));
    if (problem->backward)
        stage_grad_output(self);
    cg_norm_arrange(problem);
    const cg_norm_kernels *kernels = self->engine->norm;
    self->saves_apart = problem->saved && !(kernels->saves && kernels->saves(problem, self->limit));
    problem->saved = self->saves_apart ? NULL : problem->saved;
    self->workspace = self->unpacked_bytes + self->staged_bytes + kernels->workspace(problem, self->limit);
    return CG_OK;
}

size_t cg_norm_call_workspace(const cg_norm_call *self) {
    return self->workspace ? self->workspace + CG_WORKSPACE_SLACK : 0;
}

/* An index on a GPU that is out of range makes all that the call writes NaN. */
static cg_status poison(const cg_norm_call *self, const cg_selection *selection) {
    const cg_norm_problem *problem = &self->problem;
    if (!self->backend->poison || selection->kind != CG_SELECTION_INDICES)
        return CG_OK;
    const cg_view *const written[] = {&problem->result, &problem->grad_residual};
    for (size_t i = 0; i < CG_COUNT_OF(written); i++)
        if (written[i]->dtype != CG_ABSENT && cg_view_count(written[i]) > 0)
            CG_TRY(self->backend->poison(&problem->queue, selection, written[i]));
    for (int i = CG_WEIGHT_SUMS; problem->sums && i <= CG_BIAS_SUMS; i++) {
        const cg_vector *sums = &problem->vectors[i];
        const cg_view view = {
            sums->data, sums->dtype, (int32_t)cg_dtype_bytes(sums->dtype),
            .shape = {problem->per_sample ? problem->shape[CG_N] : 1, problem->shape[CG_C], 1, 1, 1},
            .strides = {sums->sample_stride, sums->stride}};
        if (sums->dtype != CG_ABSENT && view.shape[CG_N] > 0)
            CG_TRY(self->backend->poison(&problem->queue, selection, &view));
    }
    return CG_OK;
}

static cg_status save(const cg_norm_call *self, int which) {
    const bool saves = self->saves_apart && self->saved[which].count > 0;
    return saves ? self->backend->pack(&self->problem.queue, &self->saved[which]) : CG_OK;
}

/* With a plan, it is a dry run. The device has been entered. */
static cg_status perform(cg_norm_call *self, char *workspace, cg_norm_plan *plan) {
    cg_norm_problem *problem = &self->problem;
    const cg_norm_kernels *kernels = self->engine->norm;
    problem->queue.dry_run = plan != NULL;
    if (self->idle)
        return CG_OK;
    if (workspace && self->unpacked_bytes) {
        problem->packed.result = problem->x.data = workspace;
        workspace += self->unpacked_bytes;
        CG_TRY(self->backend->pack(&problem->queue, &problem->packed));
    }
    if (workspace && self->staged_bytes) {
        self->staging.target.data = problem->dy.view.data = workspace;
        workspace += self->staged_bytes;
    }
    if (self->staged)
        CG_TRY(self->backend->copy(&problem->queue, &self->staging));
    CG_TRY(save(self, CG_SAVED_INPUT)); /* the result may overwrite it */
    CG_TRY(plan ? kernels->prepare(problem, self->limit, plan)
                : kernels->run(problem, self->limit, workspace));
    CG_TRY(save(self, CG_SAVED_RESULT));
    CG_TRY(save(self, CG_SAVED_MASK));
    CG_TRY(cg_interrupt_status());
    if (!plan && problem->batches && self->site.device.kind == CG_DEVICE_CPU)
        ++*problem->batches;
    CG_TRY(poison(self, &self->selected[CG_N]));
    return poison(self, &self->selected[CG_C]);
}

static cg_status enter_and_perform(cg_norm_call *self, char *workspace, cg_norm_plan *plan) {
    CG_TRY(self->backend->enter(self->site.device.index));
    const cg_status status = perform(self, workspace, plan);
    self->backend->leave();
    return status;
}

cg_status cg_norm_call_check_run(const cg_norm *norm, void *stream, cg_norm_call *self) {
    CG_TRY(cg_norm_call_check(norm, stream, self));
    CG_TRY(cg_site_check_bound(&self->site));
    return self->site.device.kind == CG_DEVICE_CPU ? cg_norm_check_output(&self->problem) : CG_OK;
}

cg_status cg_norm_call_run(cg_norm_call *self, char *workspace) {
    char *aligned = self->workspace ? cg_align_workspace(workspace) : NULL;
    return enter_and_perform(self, aligned, NULL);
}

void cg_norm_call_expect_parts(cg_norm_call *self, int64_t parts) {
    self->problem.parts = parts;
    self->workspace = self->engine->norm->workspace(&self->problem, self->limit);
}

cg_status cg_norm_call_prepare(cg_norm_call *self, cg_norm_plan *plan) {
    *plan = (cg_norm_plan){self->engine->id, cg_norm_call_workspace(self), "nothing"};
    return enter_and_perform(self, NULL, plan);
}

cg_status cg_norm_call_run_allocating(cg_norm_call *self) {
    void *workspace = NULL;
    CG_TRY(self->backend->enter(self->site.device.index));
    cg_status status =
        self->workspace ? self->backend->allocate(&self->problem.queue, self->workspace, &workspace) : CG_OK;
    if (status == CG_OK)
        status = perform(self, workspace, NULL);
    if (workspace)
        self->backend->deallocate(&self->problem.queue, workspace);
    self->backend->leave();
    return status;
}
